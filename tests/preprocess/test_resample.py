"""Properties of reorientation and interpolation, on seeded random geometries."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from tests.preprocess.heads import move_image

SEEDS = range(8)


def compute_positions(shape, affine):
    return apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def create_linear_image(rng):
    """Create an oblique, sheared image whose value is `position @ gradient`. Return the image and the gradient."""
    rotation = Rotation.random(random_state=rng).as_matrix()
    linear_part = rotation @ (np.diag(rng.uniform(2, 3, 3)) + np.eye(3, k=1) / 4)
    affine = from_matvec(linear_part, -linear_part @ [20, 22, 24])
    gradient = rng.normal(size=3)
    voxels = compute_positions((40, 44, 48), affine) @ gradient
    return Image(torch.tensor(voxels, dtype=torch.float32), affine), gradient


@pytest.mark.parametrize("seed", SEEDS)
def test_reorient_preserves_world_positions(seed):
    rng = np.random.default_rng(seed)
    image, gradient = create_linear_image(rng)
    actual = image.reorient(np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)]))
    np.testing.assert_allclose(actual.data, compute_positions(actual.shape, actual.affine) @ gradient, atol=1e-4)
    assert torch.equal(actual.reorient().data, image.reorient().data)


@pytest.mark.parametrize("seed", SEEDS)
def test_resample_samples_positions_that_grid_specifies(seed):
    rng = np.random.default_rng(seed)
    image, gradient = create_linear_image(rng)
    shape = (5, 6, 7)
    grid_affine = from_matvec(rng.uniform(1, 3.5) * np.eye(3), [-8, -9, -7])
    to_scan = from_matvec(Rotation.random(random_state=rng).as_matrix(), rng.normal(size=3))
    shift = rng.normal(size=3)
    constant_lattice = torch.tensor(shift).float().view(3, 1, 1, 1).expand(3, 5, 6, 7)
    warp = BSplineWarp(constant_lattice, np.array([[-5] * 3, [5] * 3]))
    parallel_affine = image.affine @ from_matvec(np.diag(rng.uniform(0.5, 2, 3)), [14.3] * 3)
    for grid, displacement in [
        (SamplingGrid(shape, grid_affine, to_scan), 0),
        (SamplingGrid(shape, grid_affine, to_scan, warp), shift),
        (SamplingGrid(shape, parallel_affine), 0),
    ]:
        expected = apply_affine(grid.to_scan, compute_positions(shape, grid.affine) + displacement) @ gradient
        np.testing.assert_allclose(grid.resample(image).data, expected, atol=2e-3)


@pytest.mark.parametrize("degrees", [0, 5])
def test_downsampling_does_not_alias(degrees):
    stripes = Image((torch.arange(60) % 2).float().view(-1, 1, 1).expand(60, 60, 60), np.eye(4))
    rotation = from_matvec(Rotation.from_euler("z", degrees, degrees=True).as_matrix())
    actual = SamplingGrid((8, 8, 8), from_matvec(4 * np.eye(3), [14] * 3), rotation).resample(stripes).data
    assert (actual - 0.5).abs().max() < 0.01


@pytest.mark.parametrize("seed", SEEDS)
def test_resample_within_mask_equals_resample_inside_mask(seed):
    rng = np.random.default_rng(seed)
    image = Image(torch.rand(31, 22, 27), np.diag([*rng.uniform(0.5, 5, 3), 1]))
    mask = image.with_data(torch.zeros(31, 22, 27, dtype=torch.bool))
    for x, y, z in rng.integers(0, 21, (4, 3)):
        mask.data[x : x + rng.integers(2, 12), y : y + 3, z : z + 6] = True
    to_scan = from_matvec(Rotation.from_rotvec(rng.normal(0, 0.2, 3)).as_matrix())
    grid = SamplingGrid((50, 45, 41), np.diag([*image.shape * image.spacing / 40, 1]), to_scan)

    actual_image, actual_mask = grid.resample_within_mask(image, mask)
    assert actual_mask.data.any()
    assert torch.equal(actual_mask.data, grid.resample_mask(mask).data)
    assert torch.equal(actual_image.data[actual_mask.data], grid.resample(image).data[actual_mask.data])

    # A step may leave the image and its mask on different grids.
    shifted_mask = move_image(mask, from_matvec(np.eye(3), [5, 0, 0]))
    _, actual_mask = grid.resample_within_mask(image, shifted_mask)
    assert torch.equal(actual_mask.data, grid.resample_mask(shifted_mask).data)
