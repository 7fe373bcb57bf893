"""B-spline registration by both engines, and the removal of folding."""

import numpy as np
import pytest
import torch

from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from brainsweep.preprocess.steps import deformable, stock_tools
from brainsweep.preprocess.template import load_template


def compute_min_jacobian(warp):
    """Compute the minimum Jacobian determinant with numpy's finite differences, on a 1 mm grid around the box."""
    bases = warp.build_basis_matrices([np.arange(-10.0, 60)] * 3)
    displacements = torch.einsum("cijk,xi,yj,zk->cxyz", warp.lattice, *bases).numpy()
    gradients = np.array([np.gradient(component) for component in displacements]).T
    return np.linalg.det(np.eye(3) + gradients).min()


@pytest.mark.parametrize("seed", range(3))
def test_remove_folding_makes_jacobian_positive(seed):
    lattice = torch.tensor(np.random.default_rng(seed).normal(0, 15, (3, 8, 8, 8))).float()
    folded_warp = BSplineWarp(lattice, np.array([[0] * 3, [50] * 3]))
    warp, reported_min_jacobian = deformable.remove_folding(folded_warp)
    expected_min_jacobian = compute_min_jacobian(warp)
    assert compute_min_jacobian(folded_warp) < 0 < expected_min_jacobian
    assert reported_min_jacobian == pytest.approx(expected_min_jacobian, abs=0.05)


@pytest.mark.parametrize(
    ("estimate_warp", "is_contrast_inverted"),
    [(deformable.estimate_warp, False), (deformable.estimate_warp, True), (stock_tools.estimate_warp, False)],
    ids=["torch", "torch with inverted contrast", "SimpleITK"],
)
def test_estimate_warp_inverts_known_warp(estimate_warp, is_contrast_inverted, monkeypatch):
    monkeypatch.setattr(stock_tools, "BSPLINE_SPAN_COUNT", 3)
    monkeypatch.setattr(stock_tools, "BSPLINE_SAMPLING_FRACTION", 0.001)
    template = load_template()
    grid = template.create_bounding_grid(2.0, 12.0)
    lattice = torch.tensor(np.random.default_rng(0).normal(0, 6, (3, 6, 6, 6))).float()
    known_warp = BSplineWarp(lattice, template.bounding_box)
    warped_template = SamplingGrid(grid.shape, grid.affine, warp=known_warp).resample(template.image)
    moving = warped_template.with_data(300 - warped_template.data) if is_contrast_inverted else warped_template

    estimated_warp, min_jacobian = deformable.remove_folding(estimate_warp(moving, np.eye(4), template))

    is_brain = grid.resample_mask(template.mask).data
    expected = grid.resample(template.image).data

    def compute_mean_error(warp):
        actual = SamplingGrid(grid.shape, grid.affine, warp=warp).resample(warped_template).data
        return (actual - expected)[is_brain].abs().mean()

    assert min_jacobian >= deformable.MIN_JACOBIAN
    assert compute_mean_error(estimated_warp) < 0.4 * compute_mean_error(None)
