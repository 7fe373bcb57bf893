"""Tests of `brainsweep regions`."""

from unittest.mock import patch

import nibabel as nib
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from nibabel.affines import apply_affine

from brainsweep.config.regions import REGION_LABELS, VOLUME_NAMES
from brainsweep.preprocess.regions.segmentation import RegionSegmentation
from tests.cli.support import invoke_command
from tests.support import make_ellipsoid, save_nifti


def segment_by_threshold(scan):
    """Stand in for the network: label the bright voxels as the left hippocampus."""
    is_bright = scan.data > scan.data.mean()
    labels = scan.with_data(is_bright.short() * REGION_LABELS["Left-Hippocampus"])
    return RegionSegmentation(labels, dict.fromkeys(VOLUME_NAMES, labels.nonzero_volume_ml), [])


@pytest.fixture
def segment_mock():
    with (
        patch("brainsweep.cli.regions.fetch_weights"),
        patch("brainsweep.cli.regions.segment_regions", side_effect=segment_by_threshold) as mock,
    ):
        yield mock


def test_real_scan_has_plausible_volumes_and_correct_sides(data_directory, region_weights, tmp_path):
    scan_path = data_directory / "ixi/t1/IXI014.nii.gz"

    result = invoke_command("regions", scan_path, "--out", tmp_path)

    assert result.exit_code == 0, result.output
    row = pd.read_csv(tmp_path / "regions.tsv", sep="\t").iloc[0]
    assert list(row.index) == ["image", "qc", *VOLUME_NAMES, "reason"]
    assert row["qc"] == "ok"
    # Another segmenter, DLMUSE, gives 3.75, 3.99 and 1,244 ml.
    assert row["Left-Hippocampus"] == pytest.approx(3.75, rel=0.15)
    assert row["Right-Hippocampus"] == pytest.approx(3.99, rel=0.15)
    assert row["Total-Brain"] == pytest.approx(1244, rel=0.2)

    scan = nib.load(scan_path)
    label_map = nib.load(tmp_path / "IXI014_dseg.nii.gz")
    assert label_map.shape == scan.shape
    np.testing.assert_allclose(label_map.affine, scan.affine, atol=1e-4)
    labels = np.asarray(label_map.dataobj)
    x_by_name = {
        name: apply_affine(label_map.affine, np.argwhere(labels == label).mean(axis=0))[0]
        for name, label in REGION_LABELS.items()
    }
    for name in REGION_LABELS:
        if name.startswith(("Left-", "ctx-lh-")):
            assert x_by_name[name] < x_by_name[name.replace("Left-", "Right-").replace("-lh-", "-rh-")], name
    assert PIL.Image.open(tmp_path / "IXI014_dseg.jpg").size == (1200, 800)


def test_rerun_segments_only_changed_scans_and_failure_spares_others(segment_mock, tmp_path):
    scan_paths = [tmp_path / f"{name}.nii.gz" for name in ("kept", "changed", "broken")]
    for seed, path in enumerate(scan_paths):
        save_nifti(path, make_ellipsoid(seed))
    output_directory = tmp_path / "out"
    assert invoke_command("regions", *scan_paths, "--out", output_directory).exit_code == 0
    first_table = pd.read_csv(output_directory / "regions.tsv", sep="\t")

    save_nifti(scan_paths[1], make_ellipsoid(1), spacing=3.0)
    scan_paths[2].write_bytes(b"not an image")
    result = invoke_command("regions", *scan_paths, "--out", output_directory)

    assert result.exit_code == 1
    assert segment_mock.call_count == 4
    table = pd.read_csv(output_directory / "regions.tsv", sep="\t")
    assert list(table["qc"]) == ["ok", "ok", "failed"]
    np.testing.assert_allclose(table["Total-Brain"], first_table["Total-Brain"] * [1, 1 / 8, np.nan])
    assert "broken.nii.gz" in table["reason"][2]
    assert not list(output_directory.glob("broken*"))


def test_numerical_error_is_a_failed_row(segment_mock, tmp_path):
    segment_mock.side_effect = IndexError("index -1 is out of bounds")
    scan_path = save_nifti(tmp_path / "a.nii.gz", make_ellipsoid(0))

    result = invoke_command("regions", scan_path, "--out", tmp_path / "out")

    assert result.exit_code == 1
    row = pd.read_csv(tmp_path / "out/regions.tsv", sep="\t").iloc[0]
    assert row["qc"] == "failed"
    assert row["reason"].startswith(f"{scan_path}: it could not be processed")


def test_output_that_is_an_input_is_refused(segment_mock, tmp_path):
    scan_paths = [tmp_path / "a.nii.gz", tmp_path / "a_dseg.nii.gz"]
    for path in scan_paths:
        save_nifti(path, make_ellipsoid(0))

    result = invoke_command("regions", *scan_paths, "--out", tmp_path)

    assert result.exit_code == 1
    assert "is an input" in result.output
    segment_mock.assert_not_called()


def test_missing_weights_stop_command_before_any_output(tmp_path):
    save_nifti(tmp_path / "a.nii.gz", make_ellipsoid(0))

    result = invoke_command("regions", tmp_path / "a.nii.gz", "--out", tmp_path / "out")

    assert result.exit_code == 1
    assert "BRAINSWEEP_WEIGHTS" in result.output
    assert not (tmp_path / "out").exists()
