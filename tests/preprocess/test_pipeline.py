"""The levels from file to file, through `brainsweep preprocess`."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

from brainsweep import Model
from brainsweep.cli.app import app
from brainsweep.config.base import SEGMENTED_LEVEL, PreprocessingSettings
from brainsweep.config.levels import LEVELS
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.phantom import make_head
from brainsweep.preprocess.pipeline import preload_level, preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.steps.engines import TORCH_ENGINE
from tests.released import RELEASED_DIRECTORY
from tests.support import compute_mean_displacement, make_ellipsoid, save_nifti

GRID_OPTIONS = ("--size", "96", "--spacing", "2")
VOXEL_VOLUME_ML = 0.008
ALIGNED_LEVELS = ("P5", "P6", "P7")
MARKER_POSITION = np.array([-40.0, -20, 20])  # in template mm, in the left hemisphere
MARKER_LABEL = 5
SHELL_LABEL = 1  # of the tissue around the marker


@dataclass(frozen=True)
class MarkedHead:
    """A synthetic head with a dark marker, which was preprocessed at every level with a label map of the marker."""

    scan_path: Path
    scan: nib.Nifti1Image
    to_scan: np.ndarray
    output_directory: Path


def run_preprocess_command(*arguments, expect_success=True):
    result = CliRunner().invoke(app, ["preprocess", *map(str, arguments)], catch_exceptions=False)
    assert (result.exit_code == 0) == expect_success, result.output
    return result


def read_sidecar(directory, name):
    return json.loads((directory / f"{name}.json").read_text())


def read_template_to_scan(directory, name):
    return np.linalg.inv(read_sidecar(directory, name)["to_template"])


def read_foreground_mask(path):
    voxels = nib.load(path).get_fdata()
    return voxels > voxels.min()


@pytest.fixture(scope="module")
def marked_head(tmp_path_factory):
    directory = tmp_path_factory.mktemp("levels")
    head, to_scan = make_head(25, is_patient=False, seed=3)
    distance = np.linalg.norm(head.compute_voxel_positions() - apply_affine(to_scan, MARKER_POSITION), axis=-1)
    voxels = np.where(distance < 7, 100, head.data.numpy()).astype(np.int16)
    labels = np.select([distance < 7, distance < 12], [MARKER_LABEL, SHELL_LABEL]).astype(np.uint8)
    scan_path = save_nifti(directory / "head.nii.gz", voxels, head.affine)
    mask_path = save_nifti(directory / "labels.nii", labels, head.affine)

    output_directory = directory / "out"
    options = ["--mask", mask_path, "--level", "all", "--out", output_directory, *GRID_OPTIONS]
    result = run_preprocess_command(scan_path, *options)
    assert result.stdout.split() == [str(output_directory / f"head_{level}.nii.gz") for level in LEVELS]
    assert len(list(output_directory.iterdir())) == 3 * len(LEVELS)
    return MarkedHead(scan_path, nib.load(scan_path), to_scan, output_directory)


@pytest.mark.parametrize("level", LEVELS)
def test_volume_matches_level_definition(marked_head, level):
    scan = marked_head.scan
    volume = nib.load(marked_head.output_directory / f"head_{level}.nii.gz")
    sidecar = read_sidecar(marked_head.output_directory, f"head_{level}")
    voxels = volume.get_fdata()
    foreground = voxels[voxels > voxels.min()]
    assert volume.shape == (96, 96, 96)
    assert volume.header.get_zooms() == (2, 2, 2)
    assert sidecar["flags"] == []
    expected_axis_codes = nib.aff2axcodes(scan.affine) if level == "P0" else ("R", "A", "S")
    assert nib.aff2axcodes(volume.affine) == expected_axis_codes
    has_brain_size = foreground.size * VOXEL_VOLUME_ML < 2100
    assert has_brain_size == (level in ("P4", "P7"))

    if level in ("P0", "P1"):
        indices = np.argwhere(voxels > 0)
        scan_indices = apply_affine(np.linalg.inv(scan.affine) @ volume.affine, indices).round().astype(int)
        assert np.array_equal(voxels[tuple(indices.T)], scan.get_fdata()[tuple(scan_indices.T)])
    else:
        assert foreground.mean() == pytest.approx(0, abs=1e-4)
        assert foreground.std() == pytest.approx(1, abs=1e-4)
        for clipping_level in (foreground.min(), foreground.max()):
            assert (foreground == clipping_level).mean() > 0.0049

    if level in ALIGNED_LEVELS:
        assert compute_mean_displacement(np.linalg.inv(sidecar["to_template"]), marked_head.to_scan) < 2
    else:
        assert "to_template" not in sidecar


@pytest.mark.parametrize("level", LEVELS)
def test_marker_stays_in_left_hemisphere_and_label_map_matches_it(marked_head, level):
    volume = nib.load(marked_head.output_directory / f"head_{level}.nii.gz")
    label_map = nib.load(marked_head.output_directory / f"head_{level}_mask.nii.gz")
    voxels = volume.get_fdata()
    labels = label_map.get_fdata()
    assert np.array_equal(label_map.affine, volume.affine)
    assert np.unique(labels).tolist() == [0, SHELL_LABEL, MARKER_LABEL]

    is_marker = labels == MARKER_LABEL
    actual_centre = apply_affine(label_map.affine, ndimage.center_of_mass(is_marker))
    expected_centre = MARKER_POSITION if level in ALIGNED_LEVELS else apply_affine(marked_head.to_scan, MARKER_POSITION)
    assert np.linalg.norm(actual_centre - expected_centre) < 3

    threshold = (np.median(voxels[is_marker]) + np.median(voxels[labels == SHELL_LABEL])) / 2
    assert (voxels[is_marker] < threshold).mean() > 0.9


def test_shared_step_runs_once_and_its_time_counts_at_each_level(marked_head):
    seconds = {level: read_sidecar(marked_head.output_directory, f"head_{level}")["seconds"] for level in LEVELS}
    for step, first_level, second_level in [("head", "P0", "P6"), ("brain", "P4", "P7"), ("affine", "P5", "P6")]:
        assert seconds[first_level][step] == seconds[second_level][step] > 0
    assert "brain" not in seconds["P5"]
    assert "brain" not in seconds["P6"]


def test_output_bytes_are_reproducible_and_independent_of_voxel_order(marked_head, tmp_path):
    nib.save(marked_head.scan.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), tmp_path / "head.nii")
    run_preprocess_command(tmp_path / "head.nii", "--level", "P3,P6", "--level", "P7", "--out", tmp_path, *GRID_OPTIONS)
    for name in ("head_P3.nii.gz", "head_P6.nii.gz", "head_P7.nii.gz"):
        assert (tmp_path / name).read_bytes() == (marked_head.output_directory / name).read_bytes()


def test_second_modality_is_aligned_through_anchor(marked_head, tmp_path):
    t1 = marked_head.scan.get_fdata()
    t2 = np.interp(t1 / np.quantile(t1, 0.99), [0, 0.1, 0.2, 0.7, 1], [0, 0.05, 1, 0.5, 0.3])  # fluid is bright
    motion = from_matvec(Rotation.from_euler("xz", [9, -14], degrees=True).as_matrix(), [6, -11, 8])
    t2_path = save_nifti(tmp_path / "t2.nii", t2, motion @ marked_head.scan.affine)
    options = ["--same-visit", "--level", "P5,P6,P7", "--out", tmp_path, *GRID_OPTIONS]
    run_preprocess_command(marked_head.scan_path, t2_path, *options)

    for level in ALIGNED_LEVELS:
        expected = motion @ read_template_to_scan(tmp_path, f"head_{level}")
        assert compute_mean_displacement(read_template_to_scan(tmp_path, f"t2_{level}"), expected) < 0.5
    expected_min_jacobian = read_sidecar(tmp_path, "head_P6")["qc"]["least_jacobian"]
    assert read_sidecar(tmp_path, "t2_P6")["qc"]["least_jacobian"] == expected_min_jacobian
    t1_brain = read_foreground_mask(tmp_path / "head_P7.nii.gz")
    t2_brain = read_foreground_mask(tmp_path / "t2_P7.nii.gz")
    assert (t1_brain != t2_brain).sum() < 0.02 * t1_brain.sum()


@pytest.mark.parametrize("content", ["noise", "sphere", "textured sphere"])
def test_image_that_is_not_head_is_flagged_or_fails(tmp_path, content):
    noise = np.random.default_rng(0).uniform(0, 100, (64,) * 3)
    is_in_sphere = np.linalg.norm(np.indices(noise.shape).T - 32, axis=-1) < 25
    voxels_by_content = {
        "noise": noise,
        "sphere": noise / 10 + 100 * is_in_sphere,
        "textured sphere": is_in_sphere * (ndimage.gaussian_filter(noise, 2) - 45),
    }
    path = save_nifti(tmp_path / "a.nii", voxels_by_content[content], spacing=3)
    command = ["preprocess", str(path), "--level", "P5,P7", "--out", str(tmp_path), *GRID_OPTIONS]
    status_lines = [line for line in CliRunner().invoke(app, command).stderr.splitlines() if line.startswith("1/1")]
    assert len(status_lines) == 2
    assert all("flagged" in line or "failed" in line for line in status_lines)


def test_input_that_is_already_stripped_and_aligned_is_detected(marked_head, tmp_path):
    preprocessed_path = marked_head.output_directory / "head_P7.nii.gz"
    run_preprocess_command(preprocessed_path, "--level", "P5", "--out", tmp_path, *GRID_OPTIONS)
    preprocessed_metrics = read_sidecar(tmp_path, "head_P7_P5")["qc"]
    raw_metrics = read_sidecar(marked_head.output_directory, "head_P5")["qc"]
    for name in ("arrived_stripped", "arrived_aligned"):
        assert preprocessed_metrics[name] is True
        assert raw_metrics[name] is False


def test_cube_smaller_than_brain_is_flagged(marked_head, tmp_path):
    run_preprocess_command(marked_head.scan_path, "--level", "P2,P5", "--out", tmp_path, "--size", 64, "--spacing", 2)
    for level in ("P2", "P5"):
        assert "the cube cuts off" in read_sidecar(tmp_path, f"head_{level}")["flags"][0]


def test_corrupt_scan_and_invalid_arguments_do_not_affect_other_outputs(marked_head, working_directory):
    valid_path = marked_head.scan_path
    options = ["--level", "P2", "--out", "out"]
    Path("corrupt.nii").write_text("text")
    result = run_preprocess_command("corrupt.nii", valid_path, *options, *GRID_OPTIONS, expect_success=False)
    assert "corrupt.nii: it is cut off, damaged or not an image" in result.stderr
    assert sorted(path.name for path in Path("out").iterdir()) == ["head_P2.json", "head_P2.nii.gz"]

    Path("head.nii").touch()
    for arguments, expected_message in [
        ((valid_path, "head.nii"), "would both be written as head_P2.nii.gz"),
        ((valid_path, "out/head_P2.nii.gz"), "is an input, and would be overwritten"),
        (("none.nii",), "do not exist: none.nii"),
        ((valid_path, "--level", "P9"), "no level P9"),
        ((valid_path, "--engine", "ants"), "not 'ants'"),
    ]:
        assert expected_message in run_preprocess_command(*arguments, *options, expect_success=False).stderr
    assert Path("out/head_P2.nii.gz").exists()


def test_invalid_mask_leaves_no_volume(working_directory):
    scan_path = save_nifti(working_directory / "scan.nii", make_ellipsoid(0))
    options = ["--level", "P2", "--out", "out", "--size", "24", "--spacing", "6"]
    result = run_preprocess_command(scan_path, "--mask", scan_path, *options, expect_success=False)
    assert "must hold whole numbers" in result.stderr
    assert list(Path("out").iterdir()) == []


def test_parallel_command_equals_serial_preprocessing_and_reports_failed_scan(working_directory):
    paths = [save_nifti(working_directory / f"{seed}.nii.gz", make_ellipsoid(seed)) for seed in range(3)]
    Path("corrupt.nii.gz").write_text("not an image")
    options = ["--out", "out", "--level", "P2", "--size", "24", "--spacing", "6", "--threads", "2"]
    command = [sys.executable, "-m", "brainsweep", "preprocess", *paths, "corrupt.nii.gz", *options]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "All the others are done.\n  corrupt.nii.gz" in process.stderr
    assert sorted(process.stdout.split()) == [f"out/{seed}_P2.nii.gz" for seed in range(3)]

    source = ScanSource(paths[2], working_directory / "cache", PreprocessingSettings(size=24, spacing=6))
    preprocess_scan(source, "P2", Path("serial.nii.gz"))
    torch.testing.assert_close(read_volume(Path("out/2_P2.nii.gz")).data, read_volume(Path("serial.nii.gz")).data)


def test_no_tensor_is_created_on_default_device(marked_head, tmp_path):
    """Such a tensor would fail when combined with a volume on a GPU. With `meta` as default, it fails on a CPU too."""
    TORCH_ENGINE.load_networks()
    source = ScanSource(marked_head.scan_path, tmp_path, PreprocessingSettings(size=96, spacing=2))
    output_path = tmp_path / "out.nii.gz"
    with torch.device("meta"):
        for level in ("P0", "P6", "P7"):
            preprocess_scan(source, level, output_path)
            assert output_path.read_bytes() == (marked_head.output_directory / f"head_{level}.nii.gz").read_bytes()


@pytest.mark.parametrize("subject", ["IXI014", "IXI048"])
def test_real_scan_overlaps_template(data_directory, tmp_path, subject):
    path = data_directory / f"ixi/t1/{subject}.nii.gz"
    run_preprocess_command(path, "--level", "P5,P7", "--out", tmp_path, *GRID_OPTIONS)
    assert read_sidecar(tmp_path, f"{subject}_P7")["qc"]["template_dice"] > 0.93
    head_alignment = read_template_to_scan(tmp_path, f"{subject}_P5")
    brain_alignment = read_template_to_scan(tmp_path, f"{subject}_P7")
    assert compute_mean_displacement(head_alignment, brain_alignment) < 3


def test_real_scan_in_three_voxel_orders_gives_identical_volumes(data_directory, tmp_path):
    paths = (data_directory / "formats/orient48").glob("*.nii.gz")
    run_preprocess_command(*paths, "--level", "P2,P6", "--out", tmp_path, *GRID_OPTIONS)
    for level in ("P2", "P6"):
        first, second, third = (nib.load(path).get_fdata() for path in tmp_path.glob(f"*_{level}.nii.gz"))
        assert np.array_equal(first, second)
        assert np.array_equal(first, third)


def test_saved_model_keeps_masking_methods_that_it_was_trained_with():
    description = Model(RELEASED_DIRECTORY / "format-2/ensemble").description
    default_settings = PreprocessingSettings()
    assert description.preprocessing.head == "otsu" != default_settings.head
    assert description.preprocessing.brain == "deepbet" != default_settings.brain
    saved_json = description.model_copy(update={"preprocessing": default_settings}).model_dump_json()
    assert type(description).model_validate_json(saved_json).preprocessing == default_settings


def test_segmented_level_preloads_deepbet_and_mni152_under_any_settings():
    with (
        patch("brainsweep.preprocess.steps.brain_extraction.load_networks") as load_networks,
        patch("brainsweep.preprocess.pipeline.load_template") as load_template,
    ):
        preload_level(SEGMENTED_LEVEL, PreprocessingSettings(template=Path("template.nii.gz")))
    load_networks.assert_called_once_with()
    load_template.assert_called_once_with(None)
