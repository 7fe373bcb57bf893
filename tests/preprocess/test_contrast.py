"""Identifying the contrast of a raw scan."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine

from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.qc.contrast import identify_contrast, list_contrast_flags, read_contrast
from brainsweep.preprocess.qc.contrast_names import get_named_contrast
from tests.preprocess.contrast_heads import make_head_with_contrast


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("clinical/patient01_T1W.nii.gz", "T1"),  # thick slices, with lesions
        ("sites/guys/IXI017.nii.gz", "T1"),  # 1.5 T, at 4 mm
        ("ds004302/sub-02.nii.gz", "T1"),  # without the skull
        ("clinical/patient01_T2W.nii.gz", "T2"),
        ("lesions/patient19_FLAIR.nii.gz", "FLAIR"),  # of all the FLAIR scans, the nearest to a T1
    ],
)
def test_real_scan_is_identified(data_directory, path, expected):
    assert read_contrast(data_directory / path) == expected


def test_t1_with_a_large_infarct_is_not_taken_for_another_contrast(data_directory):
    scan = read_scan(data_directory / "ixi/t1/IXI015.nii.gz").image
    positions = scan.compute_voxel_positions()
    bright_indices = np.argwhere((scan.data > scan.data.mean()).numpy())
    centre = apply_affine(scan.affine, bright_indices.mean(axis=0)) + np.array([35, 0, 35])
    is_infarct = torch.from_numpy(np.linalg.norm((positions - centre) / [28, 50, 35], axis=-1) < 1)
    assert list_contrast_flags(scan.with_data(torch.where(is_infarct, 0.35 * scan.data, scan.data))) == []


def test_ct_is_flagged_by_name():
    assert list_contrast_flags(make_head_with_contrast("CT")) == ["it has the contrast of a CT scan, not of a T1 scan"]


def test_t1_with_negative_intensities_is_not_taken_for_a_ct():
    head = make_head_with_contrast("T1")
    assert identify_contrast(head.with_data(head.data - 1000)) == "T1"


def test_unreadable_file_has_no_contrast(tmp_path):
    (tmp_path / "bad.nii").write_bytes(b"no image")
    assert read_contrast(tmp_path / "bad.nii") is None


@pytest.mark.parametrize(
    ("modality", "expected"),
    [("T1w", "T1"), ("t1ce", "T1"), ("inplaneT2", "T2"), ("T2-FLAIR", "FLAIR"), ("T1map", None), ("T2starw", None)],
)
def test_modality_name_stands_for_a_contrast(modality, expected):
    assert get_named_contrast(modality) == expected
