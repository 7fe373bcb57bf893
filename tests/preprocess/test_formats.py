"""One image, saved in many formats, is read as the same voxels at the same world positions."""

import gzip
import shutil

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk  # noqa: N813
from nibabel.affines import from_matvec
from nibabel.testing import data_path as nibabel_data_directory
from scipy.io import netcdf_file

from brainsweep.preprocess.io.header import NO_ORIENTATION_WARNING
from brainsweep.preprocess.io.nifti import MIRRORED_FORMS_WARNING
from brainsweep.preprocess.io.volumes import CT_WARNING, read_scan
from brainsweep.utils.errors import ScanError
from brainsweep.utils.files import list_source_files
from tests.preprocess.scan_files import (
    AFFINE,
    DIRECTIONS,
    SPACING,
    VOXELS,
    create_nifti,
    save_with_sform,
    truncate_file,
)
from tests.support import save_nifti


def assert_scan_equals(path, affine=AFFINE, expected_warnings=()):
    image, warnings = read_scan(path)
    image = image.reorient()
    np.testing.assert_allclose(image.data, VOXELS, atol=1e-3)
    np.testing.assert_allclose(image.affine, affine, atol=1e-3)
    assert warnings == list(expected_warnings)


def create_nifti_with_slope():
    image = create_nifti((VOXELS - 10) * 4)
    image.header.set_slope_inter(0.25, 10)
    return image


def create_nifti_in_unit(unit, units_per_mm):
    affine = from_matvec(units_per_mm * np.eye(3)) @ AFFINE
    return create_nifti(sform=affine, qform=affine, unit=unit)


IMAGE_FACTORIES = {
    "plain.nii": create_nifti,
    "upper.NII.GZ": create_nifti,
    "two.nii.gz": lambda: nib.Nifti2Image(VOXELS, AFFINE),
    "pair.img": lambda: nib.Nifti1Pair(VOXELS, AFFINE),
    "pair.hdr.gz": lambda: nib.Nifti1Pair(VOXELS, AFFINE),
    "freesurfer.mgz": lambda: nib.MGHImage(VOXELS, AFFINE),
    "spm.img": lambda: nib.Spm2AnalyzeImage(VOXELS, AFFINE),
    "big-endian.nii": lambda: create_nifti(endianness=">"),
    "double.nii": lambda: create_nifti(VOXELS.astype(float)),
    "byte.nii": lambda: create_nifti(VOXELS.astype(np.uint8)),
    "slope.nii": create_nifti_with_slope,
    "nan.nii": lambda: create_nifti(np.where(VOXELS == 0, np.nan, VOXELS)),
    "trailing.nii": lambda: create_nifti(VOXELS[..., None]),
    "qform.nii": lambda: create_nifti(sform=None),
    "sform.nii": lambda: create_nifti(qform=None),
    "disagreeing.nii": lambda: create_nifti(qform=np.diag([*SPACING, 1])),
    "metres.nii": lambda: create_nifti_in_unit("meter", 1e-3),
    "microns.nii": lambda: create_nifti_in_unit("micron", 1e3),
    "permuted.nii": lambda: nib.Nifti1Image(VOXELS, AFFINE).as_reoriented(np.array([[2, -1], [0, -1], [1, 1]])),
}


@pytest.mark.parametrize("file_name", IMAGE_FACTORIES)
def test_read_scan_reads_nibabel_formats(tmp_path, file_name):
    nib.save(IMAGE_FACTORIES[file_name](), tmp_path / file_name)
    assert_scan_equals(tmp_path / file_name)
    assert set(list_source_files(tmp_path / file_name)) == set(tmp_path.iterdir())


def test_read_scan_replaces_nan_with_minimum_of_signed_image(tmp_path):
    path = save_nifti(tmp_path / "a.nii", np.where(VOXELS == 0, np.nan, VOXELS - 100.0))
    np.testing.assert_array_equal(read_scan(path).image.data, np.maximum(VOXELS, 1) - 100)


def test_read_scan_preserves_shear(tmp_path):
    sheared_affine = AFFINE @ from_matvec(np.eye(3) + np.eye(3, k=1) / 5)
    assert_scan_equals(save_nifti(tmp_path / "a.nii", VOXELS, sheared_affine), sheared_affine)


def test_read_scan_warns_of_missing_orientation(tmp_path):
    nib.save(create_nifti(sform=None, qform=None), tmp_path / "none.nii")
    nib.save(nib.AnalyzeImage(VOXELS, AFFINE), tmp_path / "analyze.hdr")
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 10 12 14\nspacings: 4 5 6\nendian: little\nencoding: raw\n\n"
    (tmp_path / "none.nrrd").write_bytes(header.encode() + VOXELS.T.tobytes())
    for file_name in ("none.nii", "analyze.hdr", "none.nrrd"):
        assert read_scan(tmp_path / file_name).warnings == [NO_ORIENTATION_WARNING]


def test_read_scan_warns_of_mirrored_qform_and_uses_sform(tmp_path):
    nib.save(create_nifti(qform=np.diag([-1, 1, 1, 1]) @ AFFINE), tmp_path / "mirrored.nii")
    assert_scan_equals(tmp_path / "mirrored.nii", expected_warnings=[MIRRORED_FORMS_WARNING])


@pytest.mark.parametrize("scales", [(1 / 4, 1 / 5, 1 / 6), (1, 1, 1.05), (5 / 4, 4 / 5, 1)])
def test_sform_that_contradicts_voxel_size_is_never_used_silently(tmp_path, scales):
    sform = AFFINE @ np.diag([*scales, 1])
    for sform_code, qform_code in [(1, 1), (2, 1), (4, 4)]:
        with pytest.raises(ScanError, match="in its sform, but 4 × 5 × 6 in pixdim, as in its qform"):
            read_scan(save_with_sform(tmp_path / "a.nii", sform, sform_code, qform_code))
    image, (warning,) = read_scan(save_with_sform(tmp_path / "a.nii", sform, sform_code=4, qform_code=1))
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-3)
    assert "The qform was used" in warning


def test_sole_affine_is_used_with_warning_when_pixdim_contradicts_it(tmp_path):
    affine = AFFINE @ np.diag([1, 1, 2, 1])
    nib.save(nib.Spm2AnalyzeImage(VOXELS, affine), tmp_path / "a.hdr")
    nib.save(nib.Spm2AnalyzeImage(VOXELS, AFFINE), tmp_path / "b.hdr")
    shutil.copy(tmp_path / "a.mat", tmp_path / "b.mat")
    for path in (save_with_sform(tmp_path / "a.nii", affine, sform_code=1, qform_code=0), tmp_path / "b.hdr"):
        image, (warning,) = read_scan(path)
        np.testing.assert_allclose(image.affine, affine, atol=1e-3)
        assert "4 × 5 × 12 in its" in warning


@pytest.mark.parametrize("change", [np.diag([1.004, 1, 0.996]), np.eye(3) + 0.7 * np.eye(3, k=2)])
def test_rounding_and_gantry_tilt_are_not_voxel_size_conflicts(tmp_path, change):
    sform = AFFINE @ from_matvec(change)
    assert_scan_equals(save_with_sform(tmp_path / "a.nii", sform, sform_code=1, qform_code=1), sform)


def test_read_scan_warns_of_hounsfield_units_but_not_of_mri_with_offset(tmp_path, phantom):
    voxels = phantom.image.data.numpy()[::3, ::3, ::3]
    mri = voxels / np.quantile(voxels, 0.95)
    ct = np.select([mri < 0.15, mri < 0.3], [-1000, 900], 20 + 20 * mri)
    assert read_scan(save_nifti(tmp_path / "ct.nii", ct)).warnings == [CT_WARNING]
    for scale in (500, 1050, 1500, 3000):
        assert read_scan(save_nifti(tmp_path / "mri.nii", scale * mri - 1024)).warnings == []


@pytest.mark.parametrize(
    "file_names",
    [("a.b.PAR", "a.b.REC"), ("a.par", "a.rec"), ("a+orig.HEAD", "a+orig.BRIK.gz"), ("a.hdr.bz2", "a.img.bz2")],
)
def test_list_source_files_lists_both_files_of_pair(tmp_path, file_names):
    paths = [tmp_path / file_name for file_name in file_names]
    for path in (*paths, tmp_path / "other.REC"):
        path.touch()
    for path in paths:
        assert list_source_files(path) == paths


@pytest.mark.parametrize("data_file", ["s%02d.raw 1 3 1", "LIST\ns01.raw\ns02.raw\ns03.raw"])
def test_list_source_files_lists_slices_of_detached_nrrd(tmp_path, data_file):
    paths = [tmp_path / file_name for file_name in ("a.nhdr", "s01.raw", "s02.raw", "s03.raw")]
    for path in paths:
        path.write_text(f"NRRD0004\ndata file: {data_file}\n")
    assert list_source_files(paths[0]) == paths


@pytest.mark.filterwarnings("ignore:Multiple")
def test_read_scan_selects_magnitude_of_par_rec_with_phase_images(tmp_path):
    path = shutil.copy(nibabel_data_directory / "fieldmap.PAR", tmp_path / "a.PAR")
    with path.open() as stream:
        slice_rows = nib.parrec.PARRECHeader.from_fileobj(stream).image_defs
    is_magnitude = slice_rows["image_type_mr"] == 0
    stored_values = np.random.default_rng(0).integers(1, 1000, (len(slice_rows), 80, 80), np.uint16)
    stored_values[~is_magnitude] = 0
    stored_values.tofile(tmp_path / "a.REC")
    expected = stored_values[is_magnitude].T * slice_rows["rescale slope"][is_magnitude]
    np.testing.assert_allclose(read_scan(path).image.data, expected, rtol=1e-6)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_read_scan_reports_archive(tmp_path, archive_format):
    save_nifti(tmp_path / "scans/a.nii", VOXELS)
    archive_path = tmp_path / shutil.make_archive(tmp_path / "download/scans", archive_format, tmp_path / "scans")
    for path in (archive_path, archive_path.parent):
        with pytest.raises(ScanError, match=r"archive.*Unpack"):
            read_scan(path)


@pytest.mark.parametrize("file_name", ["a.nrrd", "a.nhdr"])
def test_read_scan_reads_nrrd(tmp_path, file_name):
    image = sitk.ReadImage(save_nifti(tmp_path / "nifti/a.nii", VOXELS, AFFINE))
    sitk.WriteImage(image, tmp_path / file_name)
    assert_scan_equals(tmp_path / file_name)
    assert set(list_source_files(tmp_path / file_name)) == set(tmp_path.glob("a.*"))


def iterate_minc_dimensions():
    """Yield the name, the length and the attributes of each MINC dimension, slowest first."""
    starts = DIRECTIONS.T @ AFFINE[:3, 3]
    for axis, name in [(2, "zspace"), (1, "yspace"), (0, "xspace")]:
        attributes = {
            "step": SPACING[axis],
            "start": starts[axis],
            "direction_cosines": DIRECTIONS[:, axis],
            "spacing": np.bytes_("regular__"),
        }
        yield name, VOXELS.shape[axis], attributes


def test_read_scan_reads_minc1(tmp_path):
    with netcdf_file(tmp_path / "a.mnc", "w") as file:
        for name, length, attributes in iterate_minc_dimensions():
            file.createDimension(name, length)
            variable = file.createVariable(name, "i", ())
            for key, value in attributes.items():
                setattr(variable, key, bytes(value) if key == "spacing" else value)
        file.createVariable("image", "f", ("zspace", "yspace", "xspace"))[:] = VOXELS.T
        file.createVariable("image-min", "d", ())
        file.createVariable("image-max", "d", ())
    assert_scan_equals(tmp_path / "a.mnc")


def test_read_scan_reads_minc2(tmp_path):
    with h5py.File(tmp_path / "a.mnc", "w") as file:
        for name, length, attributes in iterate_minc_dimensions():
            file.create_dataset(f"minc-2.0/dimensions/{name}", data=0).attrs.update(attributes | {"length": length})
        image = file.create_dataset("minc-2.0/image/0/image", data=VOXELS.T.astype(np.float32))
        image.attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")
        file["minc-2.0/image/0/image-min"] = 0.0
        file["minc-2.0/image/0/image-max"] = 200.0
    assert_scan_equals(tmp_path / "a.mnc")


def write_oversized_header(directory):
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    path = directory / "a.nii.gz"
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    return path


def write_gzip_with_flipped_bit(directory):
    content = bytearray(gzip.compress(create_nifti().to_bytes(), compresslevel=0))
    content[1000] ^= 0x40
    path = directory / "a.nii.gz"
    path.write_bytes(content)
    return path


def write_pair_without_voxels(directory):
    nib.save(nib.Nifti1Pair(VOXELS, AFFINE), directory / "a.hdr")
    (directory / "a.img").unlink()
    return directory / "a.hdr"


@pytest.mark.parametrize(
    ("write_file", "expected_cause"),
    [
        (lambda directory: truncate_file(save_nifti(directory / "a.nii.gz", VOXELS)), "cut off"),
        (lambda directory: truncate_file(save_nifti(directory / "a.nii", VOXELS)), "cut off"),
        (lambda directory: truncate_file(save_nifti(directory / "a.nii", VOXELS), 0), "cut off"),
        (write_gzip_with_flipped_bit, "damaged"),
        (write_pair_without_voxels, "a.img"),
        (lambda directory: save_nifti(directory / "a.nii", np.full_like(VOXELS, 7)), "constant"),
        (lambda directory: save_nifti(directory / "a.nii", np.full(VOXELS.shape, np.nan)), "constant"),
        (lambda directory: save_nifti(directory / "a.nii", np.stack([VOXELS] * 3, -1)), "time series"),
        (lambda directory: save_nifti(directory / "a.nii", VOXELS[..., :1]), "one slice"),
        (lambda directory: save_nifti(directory / "a.nii", VOXELS[..., 0], AFFINE), "one slice"),
        (lambda directory: save_nifti(directory / "a.nii", VOXELS * 1j), "not real numbers"),
        (lambda directory: save_nifti(directory / "a.nii", VOXELS, spacing=0.001), "units"),
        (write_oversized_header, "too large"),
    ],
)
def test_read_scan_reports_path_and_cause_of_invalid_file(tmp_path, write_file, expected_cause):
    path = write_file(tmp_path)
    with pytest.raises(ScanError) as exception_info:
        read_scan(path)
    message = str(exception_info.value)
    assert message.startswith(f"{path}: ")
    assert expected_cause in message.removeprefix(str(path))


@pytest.mark.parametrize(
    "file_names",
    [
        ("niivue/FLAIR.nii.gz", "niivue/FLAIR.nrrd"),
        ("orient48/RAS.nii.gz", "orient48/LPI.nii.gz", "orient48/PSR.nii.gz"),
        ("nifti-reader-js/avg152T1_LR_nifti.nii.gz", "nifti-reader-js/avg152T1_LR_nifti2.nii.gz"),
    ],
)
def test_real_files_of_one_image_are_equal(data_directory, file_names):
    expected, *others = (read_scan(data_directory / "formats" / name).image.reorient() for name in file_names)
    for actual in others:
        np.testing.assert_allclose(actual.data, expected.data, atol=1e-3)
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-2)
