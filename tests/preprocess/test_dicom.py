"""However a DICOM series stores its slices, it is read as the same voxels at the same positions, or rejected."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from pydicom import Dataset, dcmread, uid

from brainsweep.preprocess.io.formats import read_header
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.utils.errors import ScanError
from tests.preprocess.scan_files import (
    AFFINE,
    SLICE_INDICES,
    TILTED_AFFINE,
    VOXELS,
    Frame,
    assert_dicom_equals,
    create_dataset,
    create_frames,
    truncate_file,
    write_classic_series,
    write_enhanced_series,
)

SLICE_ORDERS = {
    "ascending": SLICE_INDICES,
    "descending": SLICE_INDICES[::-1],
    "interleaved": SLICE_INDICES[1::2] + SLICE_INDICES[::2],
    "shuffled": np.random.default_rng(1).permutation(SLICE_INDICES).tolist(),
}
SAGITTAL_AFFINE = np.array([[0, 0, 1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]]) @ AFFINE
COMPONENT_NAMES = {"M": "MAGNITUDE", "P": "PHASE", "R": "REAL", "I": "IMAGINARY"}
GE_COMPONENT_CODES = {"M": 0, "P": 1, "R": 2, "I": 3}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
for_each_series_type = pytest.mark.parametrize("write_series", [write_classic_series, write_enhanced_series])


def list_by_instance_number(directory):
    return sorted(directory.iterdir(), key=lambda path: dcmread(path).InstanceNumber)


@for_each_series_type
@pytest.mark.parametrize("order", SLICE_ORDERS)
def test_volume_is_independent_of_slice_order(tmp_path, write_series, order):
    geometries = [(AFFINE, 5), (SAGITTAL_AFFINE, 2), (AFFINE, 1), (TILTED_AFFINE, 5)]
    for index, (affine, decimals) in enumerate(geometries):
        frames = create_frames(SLICE_ORDERS[order], affine, decimals=decimals)
        assert_dicom_equals(write_series(tmp_path / str(index), frames), affine)


@for_each_series_type
@pytest.mark.parametrize("order", SLICE_ORDERS)
def test_each_slice_is_scaled_by_its_own_slope(tmp_path, write_series, order):
    assert_dicom_equals(write_series(tmp_path, create_frames(SLICE_ORDERS[order], slopes=(1, 0.5, 0.25))))


@for_each_series_type
@pytest.mark.parametrize("codec", ["JPEG", "JPEG2000"])
def test_compressed_pixels_are_decoded(tmp_path, write_series, codec):
    directory = write_series(tmp_path / "a", create_frames(SLICE_ORDERS["interleaved"], slopes=(1, 0.5)))
    compressed_path = tmp_path / "compressed.dcm"
    for path in directory.iterdir():
        dataset = dcmread(path)
        sitk.WriteImage(sitk.GetImageFromArray(dataset.pixel_array), compressed_path, True, compressor=codec)
        compressed = dcmread(compressed_path)
        assert compressed.file_meta.TransferSyntaxUID.is_compressed
        dataset.file_meta.TransferSyntaxUID = compressed.file_meta.TransferSyntaxUID
        dataset.add(compressed["PixelData"])
        dataset.save_as(path)
    assert_dicom_equals(directory)


def test_files_without_preamble_are_read(tmp_path):
    for path in write_classic_series(tmp_path, create_frames()).iterdir():
        Dataset(dcmread(path)).save_as(path, implicit_vr=True)
        assert b"DICM" not in path.read_bytes()
    assert_dicom_equals(tmp_path)


def test_enhanced_file_is_read_by_path_or_from_directory_with_special_characters(tmp_path):
    directory = write_enhanced_series(tmp_path / "-o $(ü) %s", create_frames())
    (path,) = directory.iterdir()
    (directory / "README.txt").write_text("not an image")
    original_paths = sorted(directory.iterdir())
    assert_dicom_equals(directory)
    assert_dicom_equals(path)
    assert sorted(directory.iterdir()) == original_paths


@for_each_series_type
@pytest.mark.parametrize(
    ("create_invalid_frames", "expected_cause"),
    [
        (lambda: create_frames(SLICE_INDICES[:1] + SLICE_INDICES[2:]), "may be missing"),
        (lambda: create_frames(SLICE_INDICES[:7] + SLICE_INDICES[8:]), "may be missing"),
        (lambda: create_frames(SLICE_INDICES + SLICE_INDICES), "at one place"),
        (lambda: create_frames(np.repeat(SLICE_INDICES, 2), echo_times=(3, 9)), "2 echoes"),
        (lambda: create_frames() + create_frames([0], SAGITTAL_AFFINE), "differ in size or direction"),
        (lambda: create_frames([0]), "one slice"),
    ],
)
def test_series_that_is_not_one_uniform_stack_is_rejected(
    tmp_path, write_series, create_invalid_frames, expected_cause
):
    directory = write_series(tmp_path / "a", create_invalid_frames())
    with pytest.raises(ScanError, match=expected_cause):
        read_scan(directory)


@for_each_series_type
def test_truncated_file_is_rejected(tmp_path, write_series):
    directory = write_series(tmp_path / "a", create_frames())
    truncate_file(min(directory.iterdir()), 0.9)
    with pytest.raises(ScanError, match="damaged"):
        read_scan(directory)


@pytest.mark.parametrize(
    ("count_tag", "removed_index", "expected_warning"),
    [("ImagesInAcquisition", -1, "count 14 images"), ("Philips", -1, "count 14 images"), (None, 0, "numbered from 2")],
)
def test_missing_end_slice_gives_warning_when_tags_show_it(tmp_path, count_tag, removed_index, expected_warning):
    paths = list_by_instance_number(write_classic_series(tmp_path, create_frames()))
    for path in paths:
        dataset = dcmread(path)
        if count_tag == "Philips":
            dataset.private_block(0x2001, "Philips Imaging DD 001", create=True).add_new(0x18, "SL", len(paths))
        elif count_tag == "ImagesInAcquisition":
            dataset.ImagesInAcquisition = len(paths)
        dataset.save_as(path)
    assert read_header(tmp_path).warnings == []
    paths[removed_index].unlink()
    assert expected_warning in read_header(tmp_path).warnings[0]


def write_components(directory, vendor, components):
    """Write one series with a volume for each component: `VOXELS` for the last, and other values for the rest."""
    frames = []
    for component in components:
        if vendor == "enhanced":
            frame_type = create_dataset(ComplexImageComponent=COMPONENT_NAMES[component])
        else:
            frame_type = create_dataset(ImageType=["ORIGINAL", "PRIMARY", f"{component}_FFE", component, "FFE"])
        voxels = VOXELS if component == components[-1] else 200 - VOXELS
        for frame in create_frames(voxels=voxels):
            frames.append(Frame(frame.pixels, frame.groups | {"MRImageFrameType": frame_type}))

    if vendor == "enhanced":
        return write_enhanced_series(directory, frames)
    write_classic_series(directory, frames)
    if vendor == "GE":
        for path in directory.iterdir():
            dataset = dcmread(path)
            code = GE_COMPONENT_CODES[dataset.ImageType[3]]
            dataset.private_block(0x0043, "GEMS_PARM_01", create=True).add_new(0x2F, "SS", code)
            dataset.ImageType = ["ORIGINAL", "PRIMARY", "OTHER"]
            dataset.save_as(path)
    return directory


@pytest.mark.parametrize("vendor", ["enhanced", "Philips", "GE"])
def test_magnitude_is_preferred_and_phase_is_never_read(tmp_path, vendor):
    for components in (["P", "M"], ["R", "I", "P", "M"], ["R"], ["P", "R"]):
        directory = write_components(tmp_path / "".join(components), vendor, components)
        assert_dicom_equals(directory)
        assert read_header(directory).warnings == []
    with pytest.raises(ScanError, match="only phase images"):
        read_header(write_components(tmp_path / "P", vendor, ["P"]))
    with pytest.raises(ScanError, match="at one place"):
        read_header(write_components(tmp_path / "RI", vendor, ["R", "I"]))


def test_magnitude_with_fewer_slices_than_phase_gives_warning(tmp_path):
    list_by_instance_number(write_components(tmp_path, "Philips", ["P", "M"]))[-1].unlink()
    assert "count 14 images, and only 13" in read_header(tmp_path).warnings[0]


def test_anonymised_tags_are_tolerated(tmp_path):
    for path in list(write_classic_series(tmp_path, create_frames(), ImagesInAcquisition=987654).iterdir()):
        dataset = dcmread(path)
        dataset.Modality = "ANONYMOUS"
        dataset.save_as(path)
        path.write_bytes(path.read_bytes().replace(b"987654", b"REMOVE"))
    assert_dicom_equals(tmp_path)
    assert read_header(tmp_path).warnings == []


@pytest.mark.parametrize(
    ("modality", "sop_class", "expected_cause"),
    [
        ("CT", uid.CTImageStorage, "modality is CT"),
        ("PT", uid.PositronEmissionTomographyImageStorage, "modality is PT"),
        ("", uid.EnhancedCTImageStorage, "class is Enhanced CT"),
    ],
)
def test_series_of_other_modality_is_rejected(tmp_path, modality, sop_class, expected_cause):
    (path,) = write_enhanced_series(tmp_path, create_frames()).iterdir()
    dataset = dcmread(path)
    dataset.Modality = modality
    dataset.SOPClassUID = sop_class
    dataset.save_as(path)
    with pytest.raises(ScanError, match=expected_cause):
        read_header(tmp_path)


def test_philips_export_matches_dcm2niix(data_directory):
    directory = data_directory / "formats/philips-enhanced"
    image, warnings = read_scan(directory / "series")
    actual = image.reorient()
    expected = nib.as_closest_canonical(nib.load(directory / "reference.nii.gz"))
    assert warnings == []
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-3)
    # dcm2niix divides by the standard RescaleSlope and by Philips' private ScaleSlope, which is one factor here.
    np.testing.assert_allclose(actual.data / (37000.3436 * 0.119170703), expected.get_fdata(), rtol=1e-6)
