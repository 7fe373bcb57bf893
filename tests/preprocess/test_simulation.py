"""Simulated scanners."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.simulation import perturb_brain_mask, simulate_scanner
from brainsweep.preprocess.source import MIXED_CHANGES, SCANNER_CHANGES, SimulatedScanner
from tests.support import make_ellipsoid

HEAD = Image(torch.from_numpy(make_ellipsoid(0, 64)).clamp(min=0), from_matvec(np.diag([1.0, 1.2, 1.5]), [-30, 7, 0]))


def compute_centre_of_mass(image):
    return apply_affine(image.affine, ndimage.center_of_mass(image.data.numpy()))


@pytest.mark.parametrize("change", [*SCANNER_CHANGES, MIXED_CHANGES])
def test_simulation_is_seeded_and_does_not_modify_input(change):
    original = HEAD.data.clone()
    first, repeated, *others = (simulate_scanner(HEAD, SimulatedScanner(change, seed)).data for seed in (1, 1, 2, 3, 4))
    assert torch.equal(first, repeated)
    assert not torch.equal(first, original)
    assert any(not torch.equal(first, other) for other in others)
    assert first.isfinite().all()
    assert torch.equal(HEAD.data, original)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("change", "expected_spacing"), [("resolution", 4), ("thickness", 5)])
def test_downsampling_preserves_head_position(change, expected_spacing, seed):
    actual = simulate_scanner(HEAD, SimulatedScanner(change, seed))
    assert actual.spacing.max() == pytest.approx(expected_spacing)
    np.testing.assert_allclose(compute_centre_of_mass(actual), compute_centre_of_mass(HEAD), atol=0.5)


@pytest.mark.parametrize("seed", range(10))
def test_contrast_change_is_monotonic(seed):
    intensities = simulate_scanner(HEAD, SimulatedScanner("contrast", seed)).data.flatten()
    assert intensities[HEAD.data.flatten().argsort()].diff().min() > -1e-4


def test_perturb_brain_mask_both_erodes_and_dilates():
    mask = HEAD.with_data(HEAD.data > 0)
    volume_ratios = [
        perturb_brain_mask(mask, SimulatedScanner(MIXED_CHANGES, seed)).nonzero_volume_ml / mask.nonzero_volume_ml
        for seed in range(20)
    ]
    assert 0.8 < min(volume_ratios) < 0.97
    assert 1.03 < max(volume_ratios) < 1.2
