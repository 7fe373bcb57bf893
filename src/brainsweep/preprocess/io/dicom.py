"""Assemble one DICOM series, classic or enhanced, into a volume.

Each slice is placed by its position, and scaled by its own slope. Neither the order of storage nor the slice numbers
are used for that. Readers that trust them, as ITK and dcm2niix do for some scanners, silently mirror or shuffle a head.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from pydicom import Dataset, dcmread, uid
from pydicom.multival import MultiValue

from brainsweep.preprocess.io.dicom_series import count_frames, select_series
from brainsweep.preprocess.io.header import LPS_TO_RAS, Header
from brainsweep.utils.errors import ScanError
from brainsweep.utils.text import format_truncated_list

POSITION_TOLERANCE = 0.2  # of the step between slices: more than rounding causes, and less than one missing slice does
AXES_RELATIVE_TOLERANCE = 0.01
PIXEL_LAYOUT_TAGS = slice(0x00280000, 0x00280104)  # up to PixelRepresentation

# This is a denylist, because converters and anonymisers write OT or any other text as the modality of an MRI.
REJECTED_MODALITIES = ("CT", "PT", "PET", "NM", "US", "XA", "CR", "DX", "MG", "RF", "OPT", "RTDOSE", "RTIMAGE")
REJECTED_SOP_CLASSES = ("CT Image", "PET Image", "Positron Emission")
COMPONENT_BY_IMAGE_TYPE = {
    "M": "MAGNITUDE",
    "MAGNITUDE": "MAGNITUDE",
    "P": "PHASE",
    "PHASE": "PHASE",
    "PHASE MAP": "PHASE",
    "R": "REAL",
    "CR": "REAL",  # Philips' phase-corrected inversion recovery
    "REAL": "REAL",
    "I": "IMAGINARY",
    "IMAGINARY": "IMAGINARY",
}
COMPONENT_BY_GE_CODE = {0: "MAGNITUDE", 1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
# A private tag is identified by its group, its offset and its creator.
GE_COMPONENT_TAG = (0x0043, 0x2F, "GEMS_PARM_01")
PHILIPS_SLICE_COUNT_TAG = (0x2001, 0x18, "Philips Imaging DD 001")

CONVERT_ADVICE = "Convert the series with dcm2niix, and give the one volume that you want"
CHECK_ENDS_ADVICE = "Check in the picture that the brain is complete, or copy the series again"


@dataclass(frozen=True)
class _Frame:
    """One 2D image of a DICOM file, without its pixels."""

    path: Path
    index: int  # within its file
    shape: tuple[int, int]  # columns, rows
    axes: np.ndarray  # (3, 2): the steps from one column to the next and from one row to the next, in LPS mm
    position: np.ndarray  # (3,): of the first pixel, in LPS mm
    component: str  # of the complex signal: MAGNITUDE, PHASE, REAL or IMAGINARY
    echo_time_ms: float
    slope: float
    intercept: float


def read_dicom_header(path: Path, series: str = "") -> Header:
    """Read the geometry of one DICOM series.

    Parameters
    ----------
    path
        A DICOM directory, or one enhanced DICOM file.
    series
        The number, UID or description of the series to read, if there are several.

    Returns
    -------
    Header
        A header whose voxel axes are the columns, the rows, and the slices in their order along the normal.

    Raises
    ------
    ScanError
        If the series is not an MRI, or its magnitude images do not form one evenly spaced stack.
    """
    headers = select_series(path, series).headers
    for header in headers.values():
        _require_mri(header)
    frames = [frame for file, header in headers.items() for frame in _iterate_frames(file, header)]
    slices = _select_component(frames)
    if len(slices) == 1:
        raise ScanError("it is one slice. Give the directory that holds its whole series")
    normal = np.cross(*slices[0].axes.T)
    slices.sort(key=lambda frame: frame.position @ normal)

    shape: tuple[int, ...] = (*slices[0].shape, len(slices))
    channel_count = max(int(header.get("SamplesPerPixel") or 1) for header in headers.values())
    if channel_count > 1:
        shape = (*shape, channel_count)
    component_counts = Counter(frame.component for frame in frames)
    warnings = _detect_missing_ends(list(headers.values()), len(slices), max(component_counts.values()))
    _validate_uniform_slices(slices)
    return Header(shape, _fit_affine(slices), partial(_read_voxels, slices), warnings, revision=1 if warnings else 0)


def _require_mri(header: Dataset) -> None:
    """Raise a ScanError if the modality or the SOP class is that of another kind of scanner."""
    modality = str(header.get("Modality") or "").upper()
    sop_class = uid.UID(str(header.get("SOPClassUID") or "")).name
    if modality in REJECTED_MODALITIES:
        raise ScanError(f"its DICOM modality is {modality}, not MR. Give an MRI series")
    if modality != "MR" and any(name in sop_class for name in REJECTED_SOP_CLASSES):
        raise ScanError(f"its DICOM class is {sop_class}, not MR. Give an MRI series")


def _iterate_frames(path: Path, header: Dataset) -> Iterator[_Frame]:
    """Yield the frames of one file. Raise a ScanError if any lacks its position, orientation or pixel spacing."""
    groups_by_frame = header.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    for index, frame_groups in enumerate(groups_by_frame):
        get_value = partial(_get_frame_value, header, frame_groups)
        position = get_value("PlanePositionSequence", "ImagePositionPatient")
        direction_cosines = get_value("PlaneOrientationSequence", "ImageOrientationPatient")
        pixel_spacing = get_value("PixelMeasuresSequence", "PixelSpacing")  # between rows, then between columns
        has_geometry = position and direction_cosines and pixel_spacing
        if not has_geometry or len(groups_by_frame) != count_frames(header):
            raise ScanError("its DICOM files do not say where their slices lie. Export the original series again")
        echo_time = get_value("MREchoSequence", "EffectiveEchoTime") or header.get("EchoTime")
        yield _Frame(
            path,
            index,
            shape=(header.Columns, header.Rows),
            axes=np.array(direction_cosines, float).reshape(2, 3).T * np.array(pixel_spacing, float)[::-1],
            position=np.array(position, float),
            component=_get_complex_component(header, frame_groups),
            echo_time_ms=round(float(echo_time or 0), 1),
            slope=float(get_value("PixelValueTransformationSequence", "RescaleSlope") or 1),
            intercept=float(get_value("PixelValueTransformationSequence", "RescaleIntercept") or 0),
        )


def _get_frame_value(header: Dataset, frame_groups: Dataset, group: str, keyword: str) -> Any:
    """Return the value of a frame's attribute `keyword`, or None.

    An enhanced file states it in the functional `group` of the frame or of all frames, a classic file at its top level.
    """
    datasets = []
    for functional_groups in (frame_groups, *header.get("SharedFunctionalGroupsSequence", [])):
        datasets.extend(functional_groups.get(group, []))
    for dataset in (*datasets, header):
        value = dataset.get(keyword)
        if value not in (None, ""):
            return value
    return None


def _get_complex_component(header: Dataset, frame_groups: Dataset) -> str:
    """Return MAGNITUDE, PHASE, REAL or IMAGINARY. A frame that states none of them is a magnitude."""
    get_value = partial(_get_frame_value, header, frame_groups, "MRImageFrameTypeSequence")
    image_type = get_value("FrameType") or get_value("ImageType")
    labels = [get_value("ComplexImageComponent")]
    if isinstance(image_type, MultiValue):
        labels.extend(image_type)
    for label in labels:
        if str(label) in COMPONENT_BY_IMAGE_TYPE:
            return COMPONENT_BY_IMAGE_TYPE[label]
    return COMPONENT_BY_GE_CODE.get(_get_integer(header, GE_COMPONENT_TAG), "MAGNITUDE")


def _get_integer(header: Dataset, tag: str | tuple[int, int, str]) -> int:
    """Return the value of a keyword or a private tag, or 0 if it is absent or an anonymiser made it invalid."""
    try:
        element = header[tag] if isinstance(tag, str) else header.get_private_item(*tag)
        return int(element.value)
    except (KeyError, TypeError, ValueError):
        return 0


def _select_component(frames: list[_Frame]) -> list[_Frame]:
    """Keep the magnitude frames. A series with none, such as a real-valued inversion recovery, loses only its phase.

    Raise a ScanError if all of `frames` are phase images.
    """
    magnitude_frames = [frame for frame in frames if frame.component == "MAGNITUDE"]
    selected_frames = magnitude_frames or [frame for frame in frames if frame.component != "PHASE"]
    if not selected_frames:
        raise ScanError("its DICOM series holds only phase images. Give the series of the magnitude")
    return selected_frames


def _detect_missing_ends(headers: Sequence[Dataset], slice_count: int, max_component_count: int) -> list[str]:
    """Return a warning if the tags suggest that files are missing at an end of the stack, where they leave no gap.

    This is not an error, since the tags also count slices that a user cropped, and some scanners' discarded ones.

    Parameters
    ----------
    headers
        The headers of all the series' images, of any complex component.
    slice_count
        The number of slices in the volume.
    max_component_count
        The largest number of slices of any one complex component, such as the phase.

    Returns
    -------
    list of str
        One warning, or none.
    """
    image_count = sum(count_frames(header) for header in headers)
    stated_image_count = max(_get_integer(header, "ImagesInAcquisition") for header in headers)
    stated_slice_count = max(_get_integer(headers[0], PHILIPS_SLICE_COUNT_TAG), max_component_count)
    for actual_count, stated_count in ((image_count, stated_image_count), (slice_count, stated_slice_count)):
        if actual_count < stated_count:
            cause = f"its DICOM headers count {stated_count} images, and only {actual_count} are there"
            return [f"{cause}. {CHECK_ENDS_ADVICE}"]

    instance_numbers = sorted(_get_integer(header, "InstanceNumber") for header in headers)
    first_number = instance_numbers[0]
    # A later echo that was sorted into a directory of its own starts beyond `slice_count`, or skips numbers.
    if 1 < first_number <= slice_count and instance_numbers == list(range(first_number, first_number + image_count)):
        cause = f"its DICOM images are numbered from {first_number}, so the first ones may be missing"
        return [f"{cause}. {CHECK_ENDS_ADVICE}"]
    return []


def _validate_uniform_slices(slices: list[_Frame]) -> None:
    """Raise a ScanError unless all slices have the same echo time, shape and in-plane axes."""
    echo_times = sorted({frame.echo_time_ms for frame in slices})
    if len(echo_times) > 1:
        raise ScanError(
            f"its DICOM series holds {len(echo_times)} echoes, at {format_truncated_list(echo_times)} ms. "
            f"{CONVERT_ADVICE}"
        )
    first_slice = slices[0]
    tolerance_mm = AXES_RELATIVE_TOLERANCE * abs(first_slice.axes).max()
    for frame in slices:
        if frame.shape != first_slice.shape or abs(frame.axes - first_slice.axes).max() > tolerance_mm:
            raise ScanError(f"its DICOM slices differ in size or direction, as a localiser's do. {CONVERT_ADVICE}")


def _fit_affine(slices: list[_Frame]) -> np.ndarray:
    """Fit the (4, 4) affine from voxel indices to RAS mm to `slices`, which are sorted along their normal.

    A tilted stack keeps its tilt, as a shear. Raise a ScanError if the slices are not evenly spaced.
    """
    in_plane_axes = slices[0].axes
    normal = np.cross(*in_plane_axes.T)
    positions = np.array([frame.position for frame in slices])
    gaps_mm = np.diff(positions @ normal) / np.linalg.norm(normal)
    tolerance_mm = POSITION_TOLERANCE * gaps_mm.mean()
    if gaps_mm.min() <= tolerance_mm:
        raise ScanError(
            f"several DICOM slices lie at one place, as with copies, echoes or a time series. {CONVERT_ADVICE}"
        )

    # Each position is rounded, so a line is fitted through all of them.
    indices = np.arange(len(slices))
    slice_step, origin = np.polyfit(indices, positions, 1)
    residuals_mm = np.linalg.norm(origin + indices[:, None] * slice_step - positions, axis=1)
    if residuals_mm.max() > tolerance_mm:
        raise ScanError(
            f"its DICOM slices lie from {gaps_mm.min():.2f} to {gaps_mm.max():.2f} mm apart, so some may be missing or "
            "cut off. Export the whole series again"
        )
    return LPS_TO_RAS @ from_matvec(np.column_stack([in_plane_axes, slice_step]), origin)


def _read_voxels(slices: list[_Frame]) -> np.ndarray:
    """Read and rescale the pixels of `slices`, into a float32 array of shape (columns, rows, slices)."""
    pixels_by_path = {}
    for path in dict.fromkeys(frame.path for frame in slices):
        try:
            pixels_by_path[path] = _read_stored_pixels(path)
        except Exception as error:
            error.add_note(f"in {path.name}")
            raise
    planes = [
        pixels_by_path[frame.path][frame.index].astype(np.float32) * frame.slope + frame.intercept for frame in slices
    ]
    return np.stack(planes).T


def _read_stored_pixels(path: Path) -> np.ndarray:
    """Read a file's pixels without rescaling, with shape (frames, rows, columns). Higher values are brighter."""
    dataset = dcmread(path, force=True)
    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)  # old files have no preamble
    is_compressed = dataset.file_meta.TransferSyntaxUID.is_compressed
    pixels = _decompress_pixels(dataset) if is_compressed else dataset.pixel_array
    if dataset.PhotometricInterpretation == "MONOCHROME1":  # in which higher values are darker
        max_unsigned_value = 2**dataset.BitsStored - 1
        is_signed = bool(dataset.PixelRepresentation)
        offset = 0 if is_signed else max_unsigned_value
        pixels = offset - pixels.astype(np.float32)
    return pixels.reshape(-1, dataset.Rows, dataset.Columns)


def _decompress_pixels(dataset: Dataset) -> np.ndarray:
    """Decode compressed pixel data with SimpleITK's GDCM, since pydicom has no decoder for lossless JPEG.

    GDCM receives a file with only the pixels and their layout, so that it rescales nothing.
    """
    import SimpleITK as sitk  # noqa: N813 (deferred: it is slow to import, and few series are compressed)

    pixel_dataset = Dataset(dataset[PIXEL_LAYOUT_TAGS])
    pixel_dataset.file_meta = dataset.file_meta
    pixel_dataset.PhotometricInterpretation = "MONOCHROME2"
    pixel_dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    pixel_dataset.SOPInstanceUID = "1"
    pixel_dataset.add(dataset["PixelData"])
    with TemporaryDirectory(prefix="brainsweep-") as directory:
        path = f"{directory}/bare.dcm"
        pixel_dataset.save_as(path, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))
