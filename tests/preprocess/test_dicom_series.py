"""Selecting a series in a DICOM directory, and detecting the files that an interrupted copy left corrupt."""

from typing import NamedTuple

import nibabel as nib
import pytest
from pydicom import Dataset, dcmread, uid
from pydicom.fileset import FileSet
from typer.testing import CliRunner

from brainsweep import predict
from brainsweep.cli.app import app
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.study import Study
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.readers.volumes import create_scan_source
from brainsweep.preprocess.io.formats import read_header
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.utils.errors import ScanError, UserError
from tests.preprocess.scan_files import (
    VOXELS,
    assert_dicom_equals,
    create_frames,
    truncate_file,
    write_classic_series,
    write_enhanced_series,
)
from tests.released import RELEASED_DIRECTORY

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def write_named_series(directory, name_format="IM{:04}"):
    """Write a classic series with numbered file names, and return its paths in the order of their slices."""
    write_classic_series(directory, create_frames())
    paths = sorted(directory.iterdir(), key=lambda path: dcmread(path).InstanceNumber)
    return [path.rename(directory / name_format.format(7919 * index + 10)) for index, path in enumerate(paths)]


def write_two_series(directory):
    write_classic_series(directory, create_frames(), number=2, description="t1_MPRAGE [sag]")
    return write_enhanced_series(directory, create_frames(voxels=VOXELS + 1), number=11, description="t2_flair")


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize("has_preamble", [True, False])
def test_end_slice_truncated_at_any_length_is_reported(tmp_path, index, has_preamble):
    paths = write_named_series(tmp_path)
    if not has_preamble:
        for path in paths:
            Dataset(dcmread(path)).save_as(path, implicit_vr=True)
    truncated_path = paths[index]
    content = truncated_path.read_bytes()
    for length in [*range(index % 2, len(content), 13), len(content) - 2]:
        truncated_path.write_bytes(content[:length])
        with pytest.raises(ScanError, match=truncated_path.name):
            read_scan(tmp_path)


@pytest.mark.parametrize("name_format", ["slice{:03}.dcm", "{:08}", "1.2.840.{}", "MR.{}.IMA", "{:08X}", "i{}.MRDC.1"])
@pytest.mark.parametrize("content", [b"", bytes(4096), None], ids=["empty", "zeros", "dangling link"])
def test_blank_end_slice_is_reported_under_any_naming_scheme(tmp_path, name_format, content):
    path = write_named_series(tmp_path, name_format)[-1]
    path.unlink()
    if content is None:
        path.symlink_to("absent")
    else:
        path.write_bytes(content)
    with pytest.raises(ScanError, match=f"damaged DICOM files: {path.name}"):
        read_header(tmp_path)


def test_markers_sidecars_and_objects_without_pixels_are_ignored(tmp_path):
    header = dcmread(write_named_series(tmp_path)[0], stop_before_pixels=True)
    sop_classes = (uid.RawDataStorage, uid.GrayscaleSoftcopyPresentationStateStorage, "1.3.46.670589.11.0.0.12.2")
    for index, sop_class in enumerate(sop_classes):
        header.SOPClassUID = sop_class
        header.file_meta.MediaStorageSOPClassUID = sop_class
        header.save_as(tmp_path / f"XX_{index}")
    FileSet().write(tmp_path)
    for name in ("LOCKFILE", "VERSION", "notes1.txt"):
        (tmp_path / name).touch()
    for name in ("SHA256SUMS", "IM0010.json", "series.dcm.zip"):
        (tmp_path / name).write_text("no image")
    assert (tmp_path / "DICOMDIR").exists()
    assert_dicom_equals(tmp_path)
    assert read_header(tmp_path).warnings == []


def test_truncated_file_fails_only_its_own_series(tmp_path):
    (path,) = write_enhanced_series(tmp_path, create_frames(), number=2).iterdir()
    truncate_file(path, 0.9)
    write_classic_series(tmp_path, create_frames(), number=3)
    assert_dicom_equals(tmp_path, series="3")
    with pytest.raises(ScanError, match=path.name):
        read_header(tmp_path, "2")
    with pytest.raises(ScanError, match="2 DICOM series"):
        read_header(tmp_path)


def test_deflated_series_is_not_reported_as_truncated(tmp_path):
    for path in write_named_series(tmp_path):
        dataset = dcmread(path)
        dataset.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        dataset.save_as(path)
    assert_dicom_equals(tmp_path)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(ScanError, match="no DICOM image"):
        read_scan(tmp_path)


def test_series_is_selected_by_number_description_or_uid(tmp_path):
    write_two_series(tmp_path)
    voxels_by_selector = {"2": VOXELS, "T1_mprage [sag]": VOXELS, "*flair*": VOXELS + 1, "1.2.11": VOXELS + 1}
    for selector, expected_voxels in voxels_by_selector.items():
        assert_dicom_equals(tmp_path, voxels=expected_voxels, series=selector)


@pytest.mark.parametrize("selector", ["", "t*", "dwi"])
def test_selector_without_unique_match_lists_all_series(tmp_path, selector):
    write_two_series(tmp_path)
    with pytest.raises(ScanError, match=r"2 't1_MPRAGE \[sag\]' \(14 images\), 11 't2_flair' \(14 images\)"):
        read_scan(tmp_path, selector)


def test_preprocess_command_selects_series(working_directory):
    directory = write_two_series(working_directory / "a")
    command = ["preprocess", str(directory), "--level", "P0", "--size", "16", "--out", "out"]
    assert CliRunner().invoke(app, command).exit_code == 1
    assert CliRunner().invoke(app, [*command, "--series", "11"]).exit_code == 0
    assert nib.load("out/a_P0.nii.gz").get_fdata().max() == VOXELS.max() + 1


def test_predict_selects_series(tmp_path):
    model_directory = RELEASED_DIRECTORY / "format-2/ensemble"
    two_series_directory = write_two_series(tmp_path / "a")
    one_series_directory = write_classic_series(tmp_path / "b", create_frames())
    assert "2 DICOM series" in predict(model_directory, two_series_directory)[0]["reason"]
    expected = predict(model_directory, one_series_directory)[0]["prediction"]
    assert expected is not None
    assert predict(model_directory, two_series_directory, series="2")[0]["prediction"] == expected


class ResolvedScan(NamedTuple):
    max_intensity: float
    volume_key: str
    job_key: str


def resolve_flair_scan(series):
    """Resolve a study of scans.csv whose cohort has the setting `series`, and describe its FLAIR scan."""
    plan = resolve_study(Study.model_validate({"cohorts": {"a": {"table": "scans.csv", "series": series}}})).plan
    (scan_name,) = (scan.name for scan in plan.cohorts["a"].scans.values() if scan.modality == "FLAIR")
    source = create_scan_source(plan, "a", scan_name)
    return ResolvedScan(
        max_intensity=float(PreprocessingState(source).raw.data.max()),
        volume_key=source.compute_volume_key("P2"),
        job_key=JobGraph(plan).get_key(PreprocessBatch(plan, "a", "P2", 0)),
    )


def test_study_selects_series_and_another_selection_changes_keys(working_directory):
    write_two_series(working_directory / "a")
    (working_directory / "scans.csv").write_text("subject,modality,image,number\n1,T1w,a,2\n1,FLAIR,a,11\n")
    flair = resolve_flair_scan("{number}")
    assert resolve_flair_scan({"t1w": "2", "FLAIR": "11"}) == flair
    assert flair.max_intensity == VOXELS.max() + 1

    mprage = resolve_flair_scan("*mprage*")
    assert mprage.max_intensity == VOXELS.max()
    assert {flair.volume_key, flair.job_key}.isdisjoint({mprage.volume_key, mprage.job_key})
    with pytest.raises(UserError, match="the column 'protocol'"):
        resolve_flair_scan("{protocol}")
