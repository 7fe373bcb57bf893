"""Cache keys: a change to the reader recomputes only the volumes that it changes."""

import numpy as np
import pytest

from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.levels import LEVELS
from brainsweep.preprocess import source
from brainsweep.preprocess.io import formats
from tests.preprocess.scan_files import AFFINE, TILTED_AFFINE, VOXELS, save_with_sform
from tests.support import save_nifti


def compute_volume_keys(path):
    scan_source = source.ScanSource(path, path.parent, PreprocessingSettings())
    return {level: scan_source.compute_volume_key(level) for level in LEVELS}


def test_reader_version_changes_job_parameters_but_not_volume_keys(tmp_path, monkeypatch):
    path = save_nifti(tmp_path / "a.nii", VOXELS, AFFINE)
    volume_keys = compute_volume_keys(path)
    job_parameters = source.get_preprocessing_parameters("P2", PreprocessingSettings())
    monkeypatch.setattr(source, "READER_VERSION", 0)
    assert source.get_preprocessing_parameters("P2", PreprocessingSettings()) != job_parameters
    assert compute_volume_keys(path) == volume_keys


@pytest.mark.parametrize(
    ("sform", "sform_code", "expected_levels"),
    [
        (AFFINE, 1, []),
        (TILTED_AFFINE, 1, ["P1", "P2", "P3", "P4"]),
        (AFFINE @ np.diag([1, 1, 2, 1]), 4, list(LEVELS)),
        (AFFINE @ np.diag([1, 1, 2, 1]), 1, list(LEVELS)),
    ],
    ids=["intact", "tilted", "corrected", "rejected"],
)
def test_header_correction_changes_keys_of_affected_levels_only(
    tmp_path, monkeypatch, sform, sform_code, expected_levels
):
    path = save_with_sform(tmp_path / "a.nii", sform, sform_code, qform_code=1)
    keys = compute_volume_keys(path)
    # Simulate a reader that accepts every file and finds nothing to correct.
    intact_header = formats.read_header(save_nifti(tmp_path / "intact.nii", VOXELS, AFFINE))
    monkeypatch.setattr(formats, "read_header", lambda *_: intact_header)
    uncorrected_keys = compute_volume_keys(path)
    assert [level for level in LEVELS if keys[level] != uncorrected_keys[level]] == expected_levels
