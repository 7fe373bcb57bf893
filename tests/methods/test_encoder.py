"""The 2D encoder, against the forward pass of transformers, and the validation of its weights.

The comparisons also check the adapters' assumptions about the private parts of transformers and torch.
"""

import json
import shutil
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.plain_encoder import PlainEncoder
from brainsweep.config.study import Study
from brainsweep.execution.encoder_weights import fetch_encoder_weights
from brainsweep.methods.planar.encoder import ImageEncoder
from brainsweep.utils import hardware, paths
from brainsweep.utils.errors import UserError
from brainsweep.utils.timing import clock
from tests.studies import SmallStudy
from tests.support import save_tiny_encoder

IMAGES = torch.rand(2, 3, 40, 40, generator=torch.Generator().manual_seed(0))


def fetch_weights(model, **encoder_settings):
    study = Study(cohorts={"a": {"table": "a"}}, encoder={"model": str(model), **encoder_settings})
    return fetch_encoder_weights(study)


@pytest.mark.parametrize("image_size", [32, 64])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("DINOv3ViT", {}),
        ("DINOv3ViT", {"use_gated_mlp": True, "hidden_act": "silu"}),
        ("Dinov2", {}),
        ("Dinov2", {"use_swiglu_ffn": True}),
        ("Dinov2WithRegisters", {}),
    ],
)
def test_encoder_equals_the_models_own_forward_pass(tmp_path, family, settings, image_size):
    directory = save_tiny_encoder(tmp_path, family, **settings)
    actual = ImageEncoder(directory, image_size, "float32").encode(IMAGES)
    assert actual.shape == (2, 3, 2, 32)
    np.testing.assert_allclose(actual, PlainEncoder(directory, image_size).encode(IMAGES), atol=5e-5)


@pytest.mark.parametrize(
    ("processor_config", "mean", "std"),
    [
        ({"image_mean": [0.5307] * 3, "image_std": [0.2583] * 3}, [0.5307] * 3, [0.2583] * 3),
        ({"image_mean": 0.5, "image_std": [0.2, 0.3, 0.4]}, [0.5] * 3, [0.2, 0.3, 0.4]),
        ({"do_normalize": False, "image_mean": None}, [0.0] * 3, [1.0] * 3),
    ],
)
def test_encoder_normalises_with_the_models_statistics(tiny_dinov3, working_directory, processor_config, mean, std):
    directory = shutil.copytree(tiny_dinov3, working_directory / "model")
    imagenet_revision = fetch_weights(directory).revision
    (directory / "preprocessor_config.json").unlink()
    assert fetch_weights(directory).revision == imagenet_revision

    (directory / "preprocessor_config.json").write_text(json.dumps(processor_config))
    assert fetch_weights(directory).revision != imagenet_revision
    actual = ImageEncoder(directory, 32, "float32").encode(IMAGES)
    reference = PlainEncoder(directory, 32)
    np.testing.assert_allclose(actual, reference.encode(IMAGES, mean=mean, std=std), atol=5e-5)
    assert np.abs(actual - reference.encode(IMAGES)).max() > 1e-2


def test_bfloat16_features_are_close_to_float32(tiny_dinov3):
    expected = ImageEncoder(tiny_dinov3, 64, "float32").encode(IMAGES)
    actual = ImageEncoder(tiny_dinov3, 64, "bfloat16").encode(IMAGES)
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_encoder_compiles_as_one_graph(tiny_dinov3, precision):
    encoder = ImageEncoder(tiny_dinov3, 32, precision, frozen=False)
    expected = encoder.encode(IMAGES)
    encoder.compile(fullgraph=True, backend="eager")
    np.testing.assert_allclose(encoder.encode(IMAGES), expected, atol=1e-5)


def test_failed_compilation_runs_eagerly_with_a_warning_and_is_not_timed(tiny_dinov3, monkeypatch, caplog):
    encoder = ImageEncoder(tiny_dinov3, 32, "float32", frozen=False)
    expected = encoder.encode(IMAGES)
    failing_backend = Mock(side_effect=RuntimeError("fatal error: Python.h: No such file or directory"))
    monkeypatch.setattr("torch._dynamo.lookup_backend", lambda name: failing_backend)
    encoder.compile_layers()

    encode_images = Mock(side_effect=lambda: encoder.encode(IMAGES))
    actual, _ = clock.time_call(encode_images)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert encode_images.call_count == 2  # the call that compiled is repeated for the timing
    assert "runs eagerly, which is slower: fatal error: Python.h" in caplog.text


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_layers_give_the_same_features(tiny_dinov3, monkeypatch):
    monkeypatch.setattr(hardware, "has_avx512", lambda: True)
    encoder = ImageEncoder(tiny_dinov3, 64, "float32")
    assert not any(isinstance(layer, torch.nn.Linear) for layer in encoder.blocks.modules())
    np.testing.assert_allclose(encoder.encode(IMAGES), PlainEncoder(tiny_dinov3, 64).encode(IMAGES), atol=5e-5)


def test_hub_weights_are_pinned_downloaded_once_and_encode_correctly(working_directory, monkeypatch):
    fetch_open_model = partial(fetch_weights, "facebook/dinov2-small", image_size=224)
    weights = fetch_open_model()
    assert len(weights.revision) == 40
    actual = ImageEncoder(working_directory / weights.directory, 224, "float32").encode(IMAGES[0])
    np.testing.assert_allclose(actual, PlainEncoder(weights.directory, 224).encode(IMAGES[0]), atol=2e-3)

    failing_download = Mock(side_effect=RuntimeError("download failed"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", failing_download)
    assert fetch_open_model() == weights
    failing_download.assert_not_called()

    shutil.rmtree(weights.directory)
    with pytest.raises(UserError, match="ask for access"):
        fetch_open_model()
    assert [call.kwargs["revision"] for call in failing_download.call_args_list] == [weights.revision]


def remove_first_tensor(directory):
    path = directory / "model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)


def truncate_weights(directory):
    path = directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:9000])


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (remove_first_tensor, "lack 1 tensors"),
        (truncate_weights, "cannot be loaded"),
        (lambda directory: (directory / "model.safetensors").unlink(), "cannot be loaded"),
        (lambda directory: (directory / "config.json").unlink(), "no readable config.json"),
        (shutil.rmtree, "is no directory"),
        (lambda directory: (directory / "preprocessor_config.json").write_text('{"image_std": 0}'), "positive ones"),
        (partial(edit_config, hidden_size=64), "cannot be loaded"),
        (partial(edit_config, model_type="bert"), "is a 'bert'"),
        (partial(edit_config, patch_size=14), "multiple of 14, such as 252"),
    ],
)
def test_unusable_weights_are_rejected(tiny_dinov3, working_directory, corrupt, message):
    directory = shutil.copytree(tiny_dinov3, working_directory / "model")
    corrupt(directory)
    with pytest.raises(UserError, match=message):
        fetch_weights(directory)


def test_exported_model_includes_the_encoders_licence_and_statistics(tiny_dinov3, working_directory):
    directory = shutil.copytree(tiny_dinov3, working_directory / "model")
    (directory / "LICENSE.md").write_text("The terms.")
    study = SmallStudy(working_directory / "study", directory)
    study.run_in_process(study.directory)
    description_path = study.directory / paths.get_model_description_path("group", "mvr", "P2", "linear")
    exported_directory = description_path.with_name("encoder")
    assert (exported_directory / "LICENSE.md").read_text() == "The terms."
    assert (exported_directory / "preprocessor_config.json").exists()
