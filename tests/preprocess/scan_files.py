"""One small oblique image, and helpers that save it as NIfTI and as DICOM."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec
from pydicom import Dataset, uid
from scipy.spatial.transform import Rotation

from brainsweep.preprocess.io.header import LPS_TO_RAS
from brainsweep.preprocess.io.volumes import read_scan

VOXELS = np.random.default_rng(0).integers(0, 200, (10, 12, 14)).astype(np.int16)
SPACING = np.array([4.0, 5, 6])
DIRECTIONS = Rotation.from_euler("xyz", [10, -15, 20], degrees=True).as_matrix()
AFFINE = from_matvec(DIRECTIONS * SPACING, [-20, -31, 12])
TILTED_AFFINE = AFFINE @ from_matvec(np.eye(3) + 0.2 * np.eye(3, k=2))
SLICE_INDICES = list(range(VOXELS.shape[2]))


class Frame(NamedTuple):
    """One DICOM slice: its stored values, and its attributes by functional group."""

    pixels: np.ndarray
    groups: dict[str, Dataset]


def create_nifti(voxels=VOXELS, sform=AFFINE, qform=AFFINE, unit="mm", **header_options):
    """Create a NIfTI-1 image whose pixdim is `SPACING`. A form that is None gets the code 0."""
    image = nib.Nifti1Image(voxels, None, nib.Nifti1Header(**header_options))
    image.set_data_dtype(voxels.dtype)
    image.header.set_zooms((*SPACING, 1)[: voxels.ndim])
    image.header.set_sform(sform, int(sform is not None))
    image.header.set_qform(qform, int(qform is not None))
    image.header.set_xyzt_units(unit)
    return image


def save_with_sform(path, sform, sform_code, qform_code):
    """Save `VOXELS` with the qform and pixdim of `AFFINE` and another sform, and return `path`."""
    image = create_nifti()
    image.header.set_sform(sform, sform_code)
    image.header["qform_code"] = qform_code
    nib.save(image, path)
    return path


def truncate_file(path, fraction=0.6):
    """Keep the first `fraction` of a file's bytes, and return `path`."""
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    return path


def create_dataset(**attributes):
    """Create a DICOM dataset from keywords."""
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def create_frames(order=SLICE_INDICES, affine=AFFINE, voxels=VOXELS, decimals=5, slopes=(1,), echo_times=(3,)):
    """Create a frame for each slice index in `order`. The frames cycle through `slopes` and `echo_times`."""
    index_to_lps = LPS_TO_RAS @ affine
    pixel_spacing = np.linalg.norm(index_to_lps[:3, :2], axis=0)
    direction_cosines = (index_to_lps[:3, :2] / pixel_spacing).T.round(7).ravel()
    frames = []
    for frame_index, slice_index in enumerate(order):
        slope = slopes[frame_index % len(slopes)]
        position = (index_to_lps @ [0, 0, slice_index, 1])[:3].round(decimals)
        groups = {
            "PlanePosition": create_dataset(ImagePositionPatient=position.tolist()),
            "PlaneOrientation": create_dataset(ImageOrientationPatient=direction_cosines.tolist()),
            "PixelMeasures": create_dataset(PixelSpacing=pixel_spacing[::-1].round(6).tolist(), SliceThickness=1),
            "PixelValueTransformation": create_dataset(RescaleSlope=slope, RescaleIntercept=-8),
            "MREcho": create_dataset(EffectiveEchoTime=echo_times[frame_index % len(echo_times)]),
        }
        pixels = ((voxels[..., slice_index].T + 8) / slope).astype(np.uint16, order="C")
        frames.append(Frame(pixels, groups))
    return frames


def write_classic_series(directory, frames, **series_attributes):
    """Write one DICOM file for each of `frames`, and return `directory`."""
    for instance_number, frame in enumerate(frames, 1):
        attributes = {element.keyword: element.value for group in frame.groups.values() for element in group}
        attributes["EchoTime"] = attributes.pop("EffectiveEchoTime")
        attributes["SOPClassUID"] = uid.MRImageStorage
        attributes["InstanceNumber"] = instance_number
        _write_dicom_file(directory, frame.pixels, **attributes, **series_attributes)
    return directory


def write_enhanced_series(directory, frames, **series_attributes):
    """Write all of `frames` into one enhanced DICOM file, and return `directory`."""
    groups_by_frame = []
    for frame_number, frame in enumerate(frames, 1):
        groups = create_dataset(**{f"{name}Sequence": [group] for name, group in frame.groups.items()})
        groups.FrameContentSequence = [
            create_dataset(StackID="1", InStackPositionNumber=frame_number, DimensionIndexValues=[1, frame_number])
        ]
        groups_by_frame.append(groups)
    _write_dicom_file(
        directory,
        np.stack([frame.pixels for frame in frames]),
        SOPClassUID=uid.EnhancedMRImageStorage,
        PerFrameFunctionalGroupsSequence=groups_by_frame,
        **series_attributes,
    )
    return directory


def assert_dicom_equals(path, affine=AFFINE, voxels=VOXELS, series=""):
    """Assert that the series at `path` has `voxels` at the world positions that `affine` gives."""
    actual = read_scan(path, series).image.reorient()
    expected = nib.as_closest_canonical(nib.Nifti1Image(voxels, affine))
    np.testing.assert_allclose(actual.data, expected.get_fdata(), atol=1e-3)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=0.05)


def _write_dicom_file(directory, pixels, number=1, description="mprage", **attributes):
    """Write a file that is named after its random instance UID, so that the names are in no order."""
    dataset = create_dataset(Modality="MR", SeriesDescription=description, SeriesNumber=number, **attributes)
    dataset.SeriesInstanceUID = f"1.2.{number}"
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    directory.mkdir(parents=True, exist_ok=True)
    dataset.save_as(directory / dataset.SOPInstanceUID, enforce_file_format=True)
