"""The position of the output cube, and the removal of a gantry tilt's shear."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.header import has_shear
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.pipeline import preprocess_scan, run_steps
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.steps.cube import create_centred_cube, remove_shear
from tests.preprocess.heads import COARSE_SETTINGS
from tests.support import save_nifti


def compute_mask_centroid(mask):
    return apply_affine(mask.affine, mask.data.nonzero().double().mean(0).numpy())


def preprocess_at_p2(image, directory):
    path = save_nifti(directory / "scan.nii", image.data.numpy(), image.affine)
    source = ScanSource(path, directory, PreprocessingSettings(size=48, spacing=6))
    preprocess_scan(source, "P2", directory / "volume.nii.gz")
    return read_volume(directory / "volume.nii.gz")


def test_cube_crops_long_neck_and_keeps_top_of_head():
    voxels = torch.zeros(60, 60, 110, dtype=torch.bool)
    voxels[10:50, 8:52, 65:105] = True  # the head
    voxels[20:40, 15:35, :65] = True  # the neck
    mask = Image(voxels, np.diag([4.0, 4, 4, 1]))
    cropped_mask = create_centred_cube(mask, 48, np.full(3, 4.0)).resample_mask(mask)
    assert int(cropped_mask.data.sum()) == 40 * 44 * 40 + 20 * 20 * 8


def test_cube_crops_nose_rather_than_back_of_brain(real_head, tmp_path):
    def compute_cut_off_fraction(head_method):
        settings = COARSE_SETTINGS.model_copy(update={"head": head_method})
        grid = run_steps(ScanSource(real_head.path, tmp_path, settings), "P2").grid
        cube = Image(torch.ones(grid.shape), grid.affine)
        is_in_cube = SamplingGrid.from_image(real_head.image).resample_mask(cube).data
        return 1 - is_in_cube[real_head.brain_mask].float().mean()

    assert compute_cut_off_fraction("whole-brain") < 0.001
    assert compute_cut_off_fraction("otsu") > 0.005


def test_tilted_scan_gives_same_volume_as_untilted_scan(tmp_path, phantom):
    grid = SamplingGrid((80, 110, 80), from_matvec(3 * np.eye(3), [-120, -180, -110]), phantom.to_scan)
    head = grid.resample(phantom.image)
    tilt = from_matvec(np.array([[1, 0, 0], [0, 1, 0.4], [0, 0, 1]]), [0, -16, 0])
    tilted_head = SamplingGrid(head.data.shape, head.affine @ tilt).resample(head)
    expected = preprocess_at_p2(head, tmp_path / "untilted")
    actual = preprocess_at_p2(tilted_head, tmp_path / "tilted")
    np.testing.assert_allclose(actual.affine[:3, :3], 6 * np.eye(3), atol=1e-4)
    np.testing.assert_allclose(actual.affine[:3, 3], expected.affine[:3, 3], atol=3.01)
    assert np.corrcoef(actual.data.flatten(), expected.data.flatten())[0, 1] > 0.95


@pytest.mark.parametrize("seed", range(6))
def test_remove_shear_preserves_volume_position_and_axis_order(seed):
    rng = np.random.default_rng(seed)
    axes = (np.eye(3) + rng.uniform(-0.2, 0.2, (3, 3))) * rng.uniform(1, 4, 3)
    mask = Image(torch.ones(30, 34, 38, dtype=torch.bool), from_matvec(axes, rng.normal(0, 50, 3)))
    actual = remove_shear(mask)
    assert not has_shear(actual.affine)
    assert actual.nonzero_volume_ml == pytest.approx(mask.nonzero_volume_ml, rel=0.01)
    np.testing.assert_array_equal(actual.orientation, mask.orientation)
    np.testing.assert_allclose(compute_mask_centroid(actual), compute_mask_centroid(mask), atol=0.5)
    assert remove_shear(actual) is actual
