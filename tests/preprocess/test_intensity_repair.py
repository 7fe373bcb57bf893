"""Intensity repair, on a real head to which each fault is added."""

import numpy as np
import pytest
import torch

from brainsweep.preprocess.foreground import compute_head_mask
from brainsweep.preprocess.steps.intensity_repair import repair_intensities


def test_noisy_air_is_excluded_from_head_mask(real_head):
    expected_mask = compute_head_mask(real_head.image).numpy()
    is_tissue = real_head.brain_mask | ((real_head.voxels > 0.2) & expected_mask)
    noise = np.random.default_rng(0).uniform(0, 1.5, expected_mask.shape)
    noisy_scan = real_head.create_image(np.where(is_tissue, real_head.voxels.clip(max=1.5), noise))
    scan, metrics = repair_intensities(noisy_scan)
    actual_mask = compute_head_mask(scan).numpy()
    assert metrics["noisy_air"]
    assert actual_mask[real_head.brain_mask].mean() > 0.998
    assert actual_mask.sum() == pytest.approx(expected_mask.sum(), rel=0.25)


@pytest.mark.parametrize("white_matter_intensity", [22_000, 40_000])
def test_overflowed_values_are_restored(real_head, white_matter_intensity):
    expected = (real_head.voxels * white_matter_intensity).clip(0, 2**16 - 1).astype(np.uint16)
    scan, metrics = repair_intensities(real_head.create_image(expected.view(np.int16)))
    assert metrics["wrapped_voxels"] == (expected >= 2**15).sum() > 0
    np.testing.assert_array_equal(scan.data, expected)


def test_hot_voxels_are_replaced(real_head):
    is_hot = (np.random.default_rng(0).random(real_head.brain_mask.shape) < 0.002) & real_head.brain_mask
    scan, metrics = repair_intensities(real_head.create_image(np.where(is_hot, 60, real_head.voxels)))
    assert metrics["hot_voxels"] == is_hot.sum() > 100
    assert np.abs(scan.data.numpy() - real_head.voxels)[is_hot].mean() < 0.1


def test_scan_without_faults_is_unchanged(real_head):
    signed_voxels = real_head.voxels.clip(max=1) - 0.5
    stripped_voxels = real_head.voxels * real_head.brain_mask
    for voxels in (real_head.voxels, signed_voxels, stripped_voxels):
        scan, metrics = repair_intensities(real_head.create_image(voxels))
        assert not any(metrics.values())
        assert torch.equal(scan.data, real_head.create_image(voxels).data)
