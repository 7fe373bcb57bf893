"""Read raw scans into images, and read and write preprocessed volumes.

A preprocessed volume is a NIfTI file compressed by ISA-L, whose gzip is several times faster than zlib's.
"""

from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
from isal import igzip

from brainsweep.preprocess.image import Image, make_contiguous
from brainsweep.preprocess.io.formats import read_header, translate_read_errors
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.files import get_sidecar_path, write_atomically

# Ranges of Hounsfield units.
CT_AIR_RANGE = (-1100, -900)
CT_GAP_RANGE = (-800, -200)  # between air and soft tissue, where a CT of a head has few voxels
CT_SOFT_TISSUE_RANGE = (-20, 100)
CT_WARNING = "its values look like a CT's Hounsfield units, with air near −1000. Check that it is an MRI"


class LoadedImage(NamedTuple):
    """An image as it was read from a user's file.

    Attributes
    ----------
    image
        The float32 voxels on the current device, in the file's voxel order.
    warnings
        Reasons to distrust the file's geometry or values.
    """

    image: Image
    warnings: list[str]


def read_image(path: Path, series: str = "") -> LoadedImage:
    """Read a 3D image in any supported format, without changing its values.

    Parameters
    ----------
    path
        An image file or a DICOM directory.
    series
        The number, UID or description of the series to read, if a DICOM directory holds several.

    Returns
    -------
    LoadedImage
        The image, and the warnings about its geometry.

    Raises
    ------
    ScanError
        If `read_header` rejects the file, or its voxels are corrupt or not real numbers.
    """
    header = read_header(path, series)
    with translate_read_errors(path):
        voxels = header.read_voxels()
        if voxels.dtype.kind not in "buif":
            raise ScanError(f"its voxels are {voxels.dtype}, not real numbers")
        voxels = voxels.reshape(header.shape[:3]).astype(np.float32, copy=False)
    # Files are in Fortran order, so converting the transpose to a tensor needs no copy.
    data = hardware.to_tensor(voxels.T).permute(2, 1, 0)
    return LoadedImage(Image(data, header.affine), header.warnings)


def read_scan(path: Path, series: str = "") -> LoadedImage:
    """Read an MRI scan, and replace its non-finite voxels with the background value.

    The background value is 0, or the image's minimum if that is negative.

    Parameters
    ----------
    path
        An image file or a DICOM directory.
    series
        The number, UID or description of the series to read, if a DICOM directory holds several.

    Returns
    -------
    LoadedImage
        The image, with the warnings of `read_image`, and `CT_WARNING` if its values resemble a CT's.

    Raises
    ------
    ScanError
        If `read_image` fails, or the image is constant.
    """
    image, warnings = read_image(path, series)
    background = float(image.data.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0).amin().clamp(max=0))
    image = image.with_data(image.data.nan_to_num(nan=background, posinf=background, neginf=background))
    if image.data.amin() == image.data.amax():
        raise ScanError(f"{path}: the image is constant")
    if background < CT_AIR_RANGE[1] and _has_hounsfield_units(image):
        warnings = [*warnings, CT_WARNING]
    return LoadedImage(image, warnings)


def write_volume(path: Path, image: Image, *, space: str = "scanner", description: str = "") -> None:
    """Write an image atomically as compressed NIfTI. The same image always gives the same bytes.

    Parameters
    ----------
    path
        The file to write, which ends in ".nii.gz".
    image
        The image. Its data keeps its dtype, and may have a fourth axis.
    space
        The name of the NIfTI code of the affine's world space: "scanner", "aligned" or "mni".
    description
        The text of the header's `descrip` field.
    """
    reversed_axes = list(reversed(range(image.data.ndim)))
    fortran_voxels = hardware.to_numpy(make_contiguous(image.data.permute(reversed_axes))).T
    nifti = nib.Nifti1Image(fortran_voxels, image.affine)
    nifti.set_sform(image.affine, space)
    # A qform cannot represent a shear, and a wrong qform is worse than none.
    is_qform_accurate = np.allclose(nifti.get_qform(), image.affine, atol=1e-3)
    nifti.set_qform(image.affine, space if is_qform_accurate else "unknown")
    nifti.header.set_xyzt_units("mm")
    nifti.header["descrip"] = description
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        igzip.IGzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as stream,
    ):
        nifti.to_stream(stream)


def read_volume(path: Path) -> Image:
    """Read a 3D file that `write_volume` wrote, as a contiguous float32 image on the current device."""
    nifti = nib.Nifti1Image.from_bytes(igzip.decompress(path.read_bytes()))
    data = hardware.to_tensor(np.asarray(nifti.dataobj).T).permute(2, 1, 0)
    return Image(make_contiguous(data), nifti.affine)


def remove_volume(path: Path) -> None:
    """Delete the sidecar of the volume at `path`, and then the volume. Either may be absent."""
    get_sidecar_path(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)


def _has_hounsfield_units(image: Image) -> bool:
    """Return whether most voxels are a CT's air or soft tissue. An MRI with an offset has tissue between the two."""
    values = hardware.to_numpy(image.data[::4, ::4, ::4])
    air_fraction, gap_fraction, tissue_fraction = (
        np.mean((low <= values) & (values <= high)) for low, high in (CT_AIR_RANGE, CT_GAP_RANGE, CT_SOFT_TISSUE_RANGE)
    )
    return bool(air_fraction > 0.1 and tissue_fraction > 0.05 and gap_fraction < 0.5 * tissue_fraction)
