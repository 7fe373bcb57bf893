"""Comparisons with MONAI. They need the `monai` extra, and `make test-ants` runs them."""

from functools import partial

import pytest
import torch
from torch import nn

from brainsweep.config.methods.base import LoraSettings
from brainsweep.config.methods.external import PublishedEncoderSettings
from brainsweep.methods.external.checkpoint import build_encoder
from brainsweep.methods.lora import add_adapters
from brainsweep.training.decoder import compute_sliding_window_logits

monai = pytest.importorskip("monai")


def make_monai_resnet(depth):
    """Build MONAI's ResNet with the last two stages dilated, as release 0.3.0 did."""
    block, counts, shortcut, *_ = monai.networks.nets.resnet.resnet_params[f"resnet{depth}"]
    options = {"n_input_channels": 1, "conv1_t_stride": 2, "feed_forward": False, "bias_downsample": False}
    net = monai.networks.nets.ResNet(block, counts, [64, 128, 256, 512], shortcut_type=shortcut, **options)
    for stage, dilation in ((net.layer3, 2), (net.layer4, 4)):
        if isinstance(stage[0].downsample, partial):
            stage[0].downsample = partial(stage[0].downsample, stride=1)
        for layer in stage.modules():
            if isinstance(layer, nn.Conv3d):
                layer.stride = (1, 1, 1)
                layer.dilation = (dilation,) * 3
                layer.padding = (dilation * (layer.kernel_size[0] // 2),) * 3
    return net


def make_monai_vit():
    net = monai.networks.nets.ViT(1, (32, 48, 16), 16, 48, 192, 12, 12)
    for block in net.blocks:
        block.norm_cross_attn = None
    return net


@pytest.mark.parametrize("depth", [10, 18, 50, None], ids=["resnet10", "resnet18", "resnet50", "vit"])
def test_encoder_with_adapters_equals_monai(depth):
    torch.manual_seed(0)
    reference = make_monai_resnet(depth) if depth else make_monai_vit()
    settings = PublishedEncoderSettings(
        kind="medicalnet" if depth else "brainiac", weights="w", input={"shape": (32, 48, 16)}
    )
    encoder = build_encoder(settings, reference.state_dict())
    add_adapters(reference, LoraSettings(rank=2))
    add_adapters(encoder.net, LoraSettings(rank=2))
    for parameter in reference.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.02)
    assert list(encoder.net.state_dict()) == list(reference.state_dict())
    encoder.net.load_state_dict(reference.state_dict())

    volumes = torch.randn(1, 1, 32, 48, 16)
    expected = reference(volumes) if depth else reference(volumes)[0][:, 0]
    actual = encoder.pool_features(encoder(volumes))
    torch.testing.assert_close(actual, expected)
    for features in (actual, expected):
        features[:, ::2].sum().backward()
    actual_gradients = [parameter.grad for parameter in encoder.net.parameters()]
    expected_gradients = [parameter.grad for parameter in reference.parameters()]
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", [(20, 33, 16), (40, 17, 25)])
def test_sliding_windows_equal_monai(shape):
    torch.manual_seed(0)
    model = nn.Conv3d(2, 1, 5, padding=2).requires_grad_(False)
    volumes = torch.randn(2, *shape)
    expected = monai.inferers.sliding_window_inference(volumes[None], (16,) * 3, 1, model, overlap=0.5)[0, 0]
    actual = compute_sliding_window_logits(lambda crops: model(crops)[:, 0], volumes, 16, 0.5)
    torch.testing.assert_close(actual, expected)
