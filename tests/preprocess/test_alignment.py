"""Affine registration of synthetic and real heads, in unusual poses and with unusual anatomy."""

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from tests.preprocess.heads import COARSE_SETTINGS, align_head, move_image
from tests.support import compute_mean_displacement, save_nifti

T1_PATH = "ds000011/sub-02/anat/sub-02_T1w.nii.gz"
T2_PATH = "ds000011/sub-02/anat/sub-02_inplaneT2.nii.gz"


def align_file(path, directory, level="P5", anchor=None):
    """Preprocess a scan at an aligned level, and return its template-to-scan matrix and its sidecar."""
    sidecar = preprocess_scan(ScanSource(path, directory, COARSE_SETTINGS, anchor), level, directory / "out.nii.gz")
    return np.linalg.inv(sidecar["to_template"]), sidecar


@pytest.fixture(scope="module")
def aligned_real_scan(data_directory):
    image = read_scan(data_directory / "ixi/t1/IXI033.nii.gz").image.reorient()
    return image, align_head(image).to_scan


@pytest.fixture(scope="module")
def template_to_t2(data_directory, tmp_path_factory):
    to_scan, _ = align_file(data_directory / T2_PATH, tmp_path_factory.mktemp("t2"))
    return to_scan


@pytest.mark.parametrize("seed", range(3))
def test_affine_registration_recovers_random_rigid_transform(phantom, seed):
    rng = np.random.default_rng(seed)
    transform = from_matvec(Rotation.random(random_state=rng).as_matrix(), rng.normal(0, 80, 3))
    actual = align_head(move_image(phantom.image, transform)).to_scan
    assert compute_mean_displacement(actual, transform @ phantom.to_scan) < 1.5


@pytest.mark.parametrize("scale", [0.75, 1.1])
def test_affine_registration_recovers_head_size(phantom, scale):
    transform = from_matvec(scale * np.eye(3))
    actual = align_head(move_image(phantom.image, transform)).to_scan
    assert compute_mean_displacement(actual, transform @ phantom.to_scan) < 1.5


@pytest.mark.parametrize("axis", ["x", "y", "z"])
def test_affine_registration_recovers_rigid_transform_of_real_head(aligned_real_scan, axis):
    image, to_scan = aligned_real_scan
    transform = from_matvec(Rotation.from_euler(axis, 30, degrees=True).as_matrix(), [20, -40, 40])
    actual = align_head(move_image(image, transform)).to_scan
    assert compute_mean_displacement(actual, transform @ to_scan) < 0.5


def test_contrasts_of_one_patient_align_consistently_without_anchor(data_directory):
    """These are whole heads with thick slices, whose scalp is a far stronger edge than their brain."""
    to_scan_by_contrast = {}
    for contrast in ("T1W", "T2W", "FLAIR"):
        image = read_scan(data_directory / f"clinical/patient01_{contrast}.nii.gz").image.reorient()
        to_scan_by_contrast[contrast] = align_head(image).to_scan
    for contrast in ("T2W", "FLAIR"):
        assert compute_mean_displacement(to_scan_by_contrast["T1W"], to_scan_by_contrast[contrast]) < 5


@pytest.mark.parametrize("level", ["P5", "P7"])
def test_deep_defacing_does_not_shift_alignment_and_is_flagged(real_head, tmp_path, level):
    is_erased = real_head.template_positions @ [0.1, 0.85, -0.5] > 28
    path = save_nifti(tmp_path / "a.nii", real_head.voxels * ~is_erased, real_head.image.affine)
    to_scan, sidecar = align_file(path, tmp_path, level)
    assert compute_mean_displacement(to_scan, real_head.to_scan) < 2.5
    assert sidecar["qc"]["unseen"] == pytest.approx(is_erased[real_head.brain_mask].mean(), rel=0.25)
    assert any("blank in the scan" in flag for flag in sidecar["flags"])


@pytest.mark.parametrize("level", ["P5", "P7"])
def test_large_ventricles_do_not_shift_alignment_and_are_not_flagged(real_head, tmp_path, level):
    relative_radius = np.linalg.norm((real_head.template_positions - [0, -20, 18]) / [46, 60, 28], axis=-1)
    is_ventricle = real_head.brain_mask & (relative_radius < 1)
    fluid = np.random.default_rng(0).normal(0.15, 0.02, is_ventricle.shape)
    path = save_nifti(tmp_path / "a.nii", np.where(is_ventricle, fluid, real_head.voxels), real_head.image.affine)
    to_scan, sidecar = align_file(path, tmp_path, level)
    assert compute_mean_displacement(to_scan, real_head.to_scan) < 3
    assert sidecar["flags"] == []


def test_infant_head_with_inverted_contrast_is_aligned(real_head, tmp_path):
    is_white_matter = real_head.brain_mask & (real_head.voxels > 0.7)
    unmyelinated = np.where(is_white_matter, 0.7 - 0.6 * (real_head.voxels.clip(max=1) - 0.7), real_head.voxels)
    scaling = from_matvec(0.65 * np.eye(3))
    path = save_nifti(tmp_path / "a.nii", unmyelinated, scaling @ real_head.image.affine)
    to_scan, sidecar = align_file(path, tmp_path)
    assert compute_mean_displacement(to_scan, scaling @ real_head.to_scan) < 2
    assert sidecar["flags"] == []


def test_t2_with_very_thick_slices_is_aligned_without_anchor(data_directory, tmp_path, template_to_t2):
    t2 = read_scan(data_directory / T2_PATH).image.reorient()
    thick_slices = ndimage.uniform_filter1d(t2.data.numpy(), 2, axis=2)[..., 1::2]
    path = save_nifti(tmp_path / "a.nii", thick_slices, t2.affine @ from_matvec(np.diag([1, 1, 2]), [0, 0, 0.5]))
    to_scan, _ = align_file(path, tmp_path)
    assert compute_mean_displacement(to_scan, template_to_t2) < 3


def test_t2_with_dark_scalp_is_aligned_through_t1_anchor(data_directory, tmp_path, template_to_t2):
    anchor = ScanSource(data_directory / T1_PATH, tmp_path / "t1", COARSE_SETTINGS)
    to_scan, sidecar = align_file(data_directory / T2_PATH, tmp_path / "t2", anchor=anchor)
    assert compute_mean_displacement(to_scan, template_to_t2) < 5
    assert sidecar["flags"] == []


def test_low_contrast_t2_is_not_reversed_front_to_back(data_directory, tmp_path):
    path = data_directory / "ds000011/sub-03/anat/sub-03_inplaneT2.nii.gz"
    head_alignment, _ = align_file(path, tmp_path, "P5")
    brain_alignment, _ = align_file(path, tmp_path, "P7")
    assert compute_mean_displacement(head_alignment, brain_alignment) < 5
