"""External encoders, with random weights in the layouts of the published checkpoints."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import brainsweep
from brainsweep.config.methods.base import EVERY_FOLD, LoraSettings
from brainsweep.config.methods.external import CustomEncoderSettings, InputSettings, PublishedEncoderSettings
from brainsweep.methods import network_cache
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.external.checkpoint import load_published_arrays, load_published_encoder
from brainsweep.methods.external.inputs import arrange_axes, convert_volume
from brainsweep.methods.external.vit import VisionTransformer
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.lora import add_adapters
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from tests.studies import SHORT_TRAINING, read_result_table
from tests.support import make_ellipsoid
from tests.training.lesion_studies import DECODER_SETTINGS, create_lesion_study

WIDTH = 24
# The entry that holds each kind's tensors, and the prefix of their names.
CHECKPOINT_LAYOUTS = {
    "medicalnet": ("state_dict", "module."),
    "brainiac": ("state_dict", "backbone."),
    "mri-core": ("teacher", "backbone."),
    "brainmvp": ("state_dict", "module.encoder.uniformer."),
}


def save_checkpoint(path, kind, state):
    """Save tensors in the published layout of `kind`, with a head that loading must ignore, and return `path`."""
    entry, prefix = CHECKPOINT_LAYOUTS[kind]
    tensors = {prefix + name: tensor for name, tensor in state.items()}
    torch.save({entry: tensors | {"head.weight": torch.ones(1)}}, path)
    return path


def save_and_load_encoder(directory, kind, state):
    settings = PublishedEncoderSettings(kind=kind, weights=save_checkpoint(directory / "weights.pth", kind, state))
    return load_published_encoder("method", settings)


def create_random_state(shapes):
    generator = torch.Generator().manual_seed(0)
    state = {}
    for name, shape in shapes.items():
        tensor = torch.randn(shape, generator=generator) / np.prod(shape[1:]) ** 0.5
        state[name] = 1 + tensor.abs() / 4 if name.endswith("running_var") else tensor
    return state


def create_medicalnet_state(blocks_per_stage):
    """Create ResNet-10's tensors (one block per stage), or ResNet-18's (two), whose shortcuts have no weights."""
    convolution_shapes = {}
    norm_shapes = {}

    def add_layer(convolution_name, norm_name, input_channels, output_channels, kernel_size):
        convolution_shapes[f"{convolution_name}.weight"] = (output_channels, input_channels, *[kernel_size] * 3)
        for parameter in ("weight", "bias", "running_mean", "running_var"):
            norm_shapes[f"{norm_name}.{parameter}"] = (output_channels,)

    add_layer("conv1", "bn1", 1, 64, 7)
    input_channels = 64
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for index in range(blocks_per_stage):
            block = f"layer{stage}.{index}"
            add_layer(f"{block}.conv1", f"{block}.bn1", input_channels, width, 3)
            add_layer(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if input_channels != width and blocks_per_stage == 1:
                add_layer(f"{block}.downsample.0", f"{block}.downsample.1", input_channels, width, 1)
            input_channels = width
    return create_random_state(convolution_shapes | norm_shapes)


def run_reference_resnet(state, volumes, blocks_per_stage):
    """Compute MedicalNet's feature map with torch's functional operations."""

    def apply_layer(inputs, convolution_name, norm_name, **options):
        statistics = [state[f"{norm_name}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv3d(inputs, state[f"{convolution_name}.weight"], **options), *statistics)

    features = F.max_pool3d(apply_layer(volumes, "conv1", "bn1", stride=2, padding=3).relu(), 3, 2, 1)
    for stage, (stage_stride, dilation) in enumerate([(1, 1), (2, 1), (1, 2), (1, 4)], 1):
        for index in range(blocks_per_stage):
            block = f"layer{stage}.{index}"
            stride = stage_stride if index == 0 else 1
            options = {"dilation": dilation, "padding": dilation}
            residual = apply_layer(features, f"{block}.conv1", f"{block}.bn1", stride=stride, **options).relu()
            residual = apply_layer(residual, f"{block}.conv2", f"{block}.bn2", **options)
            if f"{block}.downsample.0.weight" in state:
                features = apply_layer(features, f"{block}.downsample.0", f"{block}.downsample.1", stride=stride)
            elif features.shape != residual.shape:
                padding = [0] * 7 + [residual.shape[1] - features.shape[1]]
                features = F.pad(features[..., ::stride, ::stride, ::stride], padding)
            features = (features + residual).relu()
    return features


def create_mri_core_state():
    """Create MRI-CORE's tensors, whose 12 blocks are grouped in chunks of three."""
    block_weight_shapes = {
        "norm1": (WIDTH,),
        "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH),
        "norm2": (WIDTH,),
        "mlp.fc1": (4 * WIDTH, WIDTH),
        "mlp.fc2": (WIDTH, 4 * WIDTH),
    }
    weight_shapes = {"patch_embed.proj": (WIDTH, 3, 16, 16), "norm": (WIDTH,)}
    for index in range(12):
        weight_shapes |= {f"blocks.{index // 3}.{index}.{name}": shape for name, shape in block_weight_shapes.items()}
    shapes = {"cls_token": (1, 1, WIDTH), "mask_token": (1, WIDTH), "pos_embed": (1, 197, WIDTH)}
    for name, shape in weight_shapes.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return create_random_state(shapes)


def create_brainiac_network(input_size=96):
    torch.manual_seed(0)
    network = VisionTransformer([input_size] * 3, WIDTH).eval()
    nn.init.normal_(network.patch_embedding.position_embeddings)
    return network


def encode_with_torch_layers(network, volumes):
    """Run the weights of a `VisionTransformer` through torch's own encoder layers."""
    embedding = network.patch_embedding
    tokens = embedding.patch_embeddings(volumes).flatten(2).mT + embedding.position_embeddings
    for block in network.blocks:
        layer = nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
        layer.self_attn.in_proj_weight = block.attn.qkv.weight
        layer.self_attn.out_proj = block.attn.out_proj
        layer.linear1 = block.mlp["linear1"]
        layer.linear2 = block.mlp["linear2"]
        tokens = layer(tokens)
    return network.norm(tokens)


class CustomNetwork(nn.Module):
    """A user's own network, which moves the last spatial axis to the front and returns several maps."""

    def __init__(self, width):
        super().__init__()
        self.patches = nn.Conv3d(1, width, 2, 2)

    def forward(self, volumes):
        return volumes, self.patches(volumes.permute(0, 1, 4, 2, 3)).relu()


@pytest.mark.parametrize("blocks_per_stage", [1, 2])
def test_medicalnet_dilates_as_the_original_does(tmp_path, blocks_per_stage):
    state = create_medicalnet_state(blocks_per_stage)
    volumes = torch.from_numpy(make_ellipsoid(0, 40))[None, None]
    actual = save_and_load_encoder(tmp_path, "medicalnet", state)(volumes)
    assert actual.shape == (1, 512, 5, 5, 5)
    torch.testing.assert_close(actual, run_reference_resnet(state, volumes, blocks_per_stage), rtol=1e-3, atol=1e-3)


def test_brainiac_features_are_its_first_token(tmp_path):
    network = create_brainiac_network()
    volumes = torch.from_numpy(make_ellipsoid(0, 96))[None, None]
    encoder = save_and_load_encoder(tmp_path, "brainiac", network.state_dict())
    expected = encode_with_torch_layers(network, volumes)[:, 0]
    torch.testing.assert_close(encoder.pool_features(encoder(volumes)), expected)


def test_mri_core_encodes_each_axial_slice_independently_with_the_checkpoints_positions(tmp_path):
    def compute_feature_map(state, volume):
        return save_and_load_encoder(tmp_path, "mri-core", state)(volume[None, None])[0]

    state = create_mri_core_state()
    volume = torch.rand(48, 32, 5)
    feature_map = compute_feature_map(state, volume)
    assert feature_map.shape == (WIDTH, 3, 2, 5)
    rescaled_slice_map = compute_feature_map(state, 3 * volume[..., 2:3] + 1)
    torch.testing.assert_close(rescaled_slice_map[..., 0], feature_map[..., 2], rtol=1e-3, atol=1e-3)
    for name in ("pos_embed", "blocks.3.11.mlp.fc2.bias"):
        zeroed_state = state | {name: torch.zeros_like(state[name])}
        assert not torch.allclose(compute_feature_map(zeroed_state, volume), feature_map, atol=1e-3)


def test_mri_core_with_adapters_saves_no_activations(tmp_path):
    encoder = save_and_load_encoder(tmp_path, "mri-core", create_mri_core_state())
    add_adapters(encoder.net, LoraSettings())
    volumes = torch.rand(1, 1, 64, 64, 8)
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        features = encoder(volumes)
    features.square().sum().backward()
    assert sum(saved_sizes) < 2 * volumes.numel()
    assert any(parameter.grad.any() for parameter in encoder.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state.pop("blocks.11.norm2.bias"), "it lacks blocks.11.norm2.bias"),
        (lambda state: state.pop("norm.weight"), "it lacks the tensor 'norm.weight'"),
        (lambda state: state.update(cls_token=torch.ones(1)), "it has the extra cls_token"),
        (lambda state: state.update({"norm.bias": torch.ones(3)}), "it has another shape for norm.bias"),
        (lambda state: state.clear(), "it has no tensor whose name starts with 'backbone.'"),
        (lambda state: state.update(options=re.compile("x")), "holds objects besides tensors"),
    ],
)
def test_loading_rejects_a_mismatched_checkpoint(tmp_path, corrupt, message):
    state = dict(create_brainiac_network().state_dict())
    corrupt(state)
    with pytest.raises(UserError, match=message):
        save_and_load_encoder(tmp_path, "brainiac", state)


def test_worker_shares_a_network_only_between_equal_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(network_cache, "_is_enabled", True)
    checkpoint_path = save_checkpoint(tmp_path / "weights.pth", "mri-core", create_mri_core_state())
    arrays, _ = load_published_arrays("method", PublishedEncoderSettings(kind="mri-core", weights=checkpoint_path))
    fits = {EVERY_FOLD: tmp_path / "encoder.safetensors"}
    store.save_arrays(fits[EVERY_FOLD], "", arrays)
    networks = []
    for side in (32, 32, 48):
        settings = PublishedEncoderSettings(kind="mri-core", weights=checkpoint_path, input={"shape": [side, side, 2]})
        extractor = create_extractor(Artefacts(method=settings, preprocessing={}, encoder={}, fits=fits))
        extractor.load_networks()
        networks.append(extractor.network)
    assert networks[0] is networks[1]
    assert networks[2].input_settings.shape == (48, 48, 2)


def test_default_input_standardises_the_foreground():
    volume = torch.from_numpy(make_ellipsoid(0)) - 2
    actual = convert_volume(volume, InputSettings())[0]
    std, mean = torch.std_mean(actual[volume > -2], correction=0)
    assert float(std) == pytest.approx(1, abs=1e-5)
    assert float(mean) == pytest.approx(0, abs=1e-5)
    assert not actual[volume == -2].any()


def test_3dino_input_is_resized_and_mapped_to_its_bounds():
    settings = CustomEncoderSettings(kind="3dino", weights="weights.pth", build="a:b").input
    actual = convert_volume(torch.from_numpy(make_ellipsoid(0)) - 2, settings)
    assert actual.shape == (1, 112, 112, 112)
    assert actual.min() == -1
    assert actual.max() == 1


def test_input_is_cropped_permuted_and_repeated():
    volume = torch.from_numpy(make_ellipsoid(0)) - 2
    settings = InputSettings(crop=True, axes=(2, 0, 1), channels=3)
    actual = arrange_axes(convert_volume(volume, settings)[None], settings)
    foreground_extents = [int((volume > -2).movedim(axis, 0).flatten(1).any(1).sum()) for axis in (2, 0, 1)]
    assert actual.shape == (1, 3, *foreground_extents)


def test_external_encoders_serve_probes_adapters_and_segmentation(tmp_path):
    study = create_lesion_study(tmp_path, subject_count=15)
    study.settings["tasks"]["spot"]["decoder"] = DECODER_SETTINGS | {"epochs": 6}
    study.settings["tasks"]["group"] = {"cohort": "main", "target": "group", "kind": "classification"}
    torch.manual_seed(0)
    custom = {
        "kind": "brainmvp",
        "build": "tests.methods.test_external:CustomNetwork",
        "arguments": {"width": 8},
        "input": {"shape": None, "crop": False, "percentiles": [0, 100]},
        "weights": str(save_checkpoint(tmp_path / "custom.pt", "brainmvp", CustomNetwork(8).state_dict())),
    }
    vit = {
        "kind": "brainiac",
        "input": {"shape": [32, 32, 32]},
        "tasks": ["group"],
        "weights": str(save_checkpoint(tmp_path / "vit.ckpt", "brainiac", create_brainiac_network(32).state_dict())),
    }
    vit_with_adapters = vit | {"lora": {}, "training": SHORT_TRAINING}
    study.settings["methods"] = {"custom": custom, "vit": vit, "vit-lora": vit_with_adapters}
    study.run_in_process(tmp_path)

    metrics = read_result_table(tmp_path, paths.METRICS_PATH)
    assert metrics.query("metric == 'dice'").value.item() > 0.6  # fails if the map's axes are in the wrong order
    assert metrics.groupby("method").native_level.first().to_dict() == {"custom": "P4", "vit": "P7", "vit-lora": "P7"}
    assert "(not its native level, P7)" in (tmp_path / paths.INDEX_PATH).read_text()
    assert sorted(path.name for path in (tmp_path / "results/pretrained").iterdir()) == ["custom", "vit"]

    model_directory = (tmp_path / paths.get_model_description_path("group", "custom", "P2", "linear")).parent
    scan_path = tmp_path / "scans/1.nii.gz"
    with pytest.raises(UserError, match="add --trust-code"):
        brainsweep.predict(model_directory, scan_path)
    assert 0 < brainsweep.predict(model_directory, scan_path, trust_code=True)[0]["prediction"] < 1
