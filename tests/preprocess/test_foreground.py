"""The head mask, on a synthetic sphere and on a real head with simulated shading."""

import numpy as np
import pytest
import torch

from brainsweep.preprocess.foreground import compute_head_mask
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.pipeline import run_steps
from brainsweep.preprocess.source import ScanSource
from tests.preprocess.heads import COARSE_SETTINGS


def test_head_mask_is_one_filled_component():
    radius = np.linalg.norm(np.indices((50,) * 3).T - 25, axis=-1).T
    is_skull = (radius > 14) & (radius < 17)
    voxels = np.where((radius < 20) & ~is_skull, 100.0, 0.0)
    voxels[24:26, 24:26, :11] = 0  # an ear canal that connects the dark skull to the air
    voxels[:3, :3, :3] = 100  # a marker beside the head
    mask = compute_head_mask(Image(torch.tensor(voxels).float(), np.eye(4))).numpy()
    assert mask[radius < 18].all()
    assert not mask[radius >= 20].any()


@pytest.mark.parametrize(
    "compute_gain",
    [
        lambda head: np.exp(head.template_positions[..., 2] / 55).clip(max=3),
        lambda head: 0.2 + np.exp(-((head.template_positions - [10, -30, 25]) ** 2).sum(-1) / 50**2),
        lambda head: np.where(head.brain_mask, 1, 0.15),
        lambda head: head.brain_mask * np.exp(-head.template_positions[..., 1] / 90),
    ],
    ids=["dark base", "bright centre", "dark scalp", "stripped and shaded"],
)
def test_head_mask_contains_brain_that_otsu_threshold_loses(real_head, compute_gain):
    scan = real_head.create_image(real_head.voxels * compute_gain(real_head))
    whole_brain_mask = compute_head_mask(scan).numpy()
    otsu_mask = compute_head_mask(scan, include_whole_brain=False).numpy()
    assert 1 - whole_brain_mask[real_head.brain_mask].mean() < 0.002
    assert 1 - otsu_mask[real_head.brain_mask].mean() > 0.02


def test_native_head_setting_changes_only_native_level(real_head, tmp_path):
    default_source = ScanSource(real_head.path, tmp_path, COARSE_SETTINGS)
    source = ScanSource(real_head.path, tmp_path, COARSE_SETTINGS.model_copy(update={"native_head": "otsu"}))
    native_state = run_steps(source, "native")
    assert torch.equal(native_state.foreground.data, compute_head_mask(native_state.raw, include_whole_brain=False))
    assert run_steps(source, "P2").foreground.data.sum() > native_state.foreground.data.sum()
    assert source.compute_volume_key("P2") == default_source.compute_volume_key("P2")
    assert source.compute_volume_key("native") != default_source.compute_volume_key("native")
