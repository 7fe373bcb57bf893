"""Represent the header of a scan in any format, and validate it before the voxels are read."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from nibabel.affines import voxel_sizes

from brainsweep.utils.errors import ScanError

MAX_VOXEL_COUNT = 512**3
MAX_AXIS_LENGTH = 2048
MIN_AXIS_LENGTH = 8
# A field of view outside this range, along any axis, means that the header's units are wrong.
MIN_EXTENT_MM = 30
MAX_EXTENT_MM = 1000
SHEAR_TOLERANCE = 0.002  # the cosine between two axes: about 0.1°, which is more than rounding causes

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse. DICOM and ITK use LPS coordinates.
ARCHIVE_NAME_PATTERN = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?|(dcm|ima)\.(gz|bz2))$", re.IGNORECASE)
DICOM_PREAMBLE_LENGTH = 128
DICOM_MAGIC = b"DICM"  # follows the preamble

CHECK_SIDES_ADVICE = "Compare its picture with the scanner's original"
NO_ORIENTATION_WARNING = f"the file states no orientation, so left and right may be swapped. {CHECK_SIDES_ADVICE}"


@dataclass(frozen=True)
class Header:
    """The geometry of a scan, with a function that reads its voxels.

    Attributes
    ----------
    shape
        The number of voxels along each axis, in the file's order. Axes after the third are time or channels.
    affine : ndarray of shape (4, 4)
        Maps voxel indices to RAS mm.
    read_voxels
        Reads an array of `shape`, with any slope and intercept applied.
    warnings
        Reasons to distrust the geometry, which become the volume's quality flags.
    revision
        The last `source.READER_VERSION` that changed this file's geometry or warnings, or 0. It is part of the cache
        keys of the file's volumes.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    read_voxels: Callable[[], np.ndarray]
    warnings: list[str] = field(default_factory=list)
    revision: int = 0

    @property
    def is_sheared(self) -> bool:
        """Whether the voxel axes are not perpendicular."""
        return has_shear(self.affine)


def has_shear(affine: np.ndarray) -> bool:
    """Return whether the voxel axes of a (4, 4) affine are not perpendicular, as with a gantry tilt."""
    directions = affine[:3, :3] / voxel_sizes(affine)
    return bool(np.abs(directions.T @ directions - np.eye(3)).max() > SHEAR_TOLERANCE)


def is_invertible(affine: np.ndarray) -> bool:
    """Return whether a (4, 4) affine is finite, and its linear part has full rank."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def validate_header(header: Header) -> None:
    """Raise a ScanError unless `header` describes one 3D volume with a plausible size for a head."""
    shape_text = " × ".join(map(str, header.shape))
    if math.prod(header.shape[3:]) > 1:
        raise ScanError(f"it is a time series or has several channels ({shape_text}); give one 3D volume")
    if len(header.shape) < 3 or min(header.shape[:3]) < MIN_AXIS_LENGTH:
        raise ScanError(f"it is one slice or a few ({shape_text}); a volume needs {MIN_AXIS_LENGTH} along each axis")
    if math.prod(header.shape) > MAX_VOXEL_COUNT or max(header.shape) > MAX_AXIS_LENGTH:
        raise ScanError(
            f"it is too large ({shape_text}); the limit is 512³ voxels, and {MAX_AXIS_LENGTH} along an axis"
        )
    if not is_invertible(header.affine):
        raise ScanError("its affine is not invertible")
    extents_mm = voxel_sizes(header.affine) * header.shape[:3]
    if extents_mm.min() < MIN_EXTENT_MM or extents_mm.max() > MAX_EXTENT_MM:
        extent_text = " × ".join(f"{extent_mm:.4g}" for extent_mm in extents_mm)
        raise ScanError(
            f"its field of view is {extent_text} mm, which is no head's; check the voxel size and its units"
        )
