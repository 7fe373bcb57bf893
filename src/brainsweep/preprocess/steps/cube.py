"""Position the output cube around the foreground, at the levels that stay in the scanner's space."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec

from brainsweep.preprocess.image import Image, list_corner_indices
from brainsweep.preprocess.io.header import has_shear
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.utils.separable import compute_bounding_box

# Depths below the top of the head.
BRAIN_DEPTH_MM = 140.0
CRANIUM_DEPTH_MM = 70.0  # includes nearly the skull's full length, and excludes the nose of a head that is tilted back


def select_upper_part(mask: Image, depth_mm: float = BRAIN_DEPTH_MM) -> Image:
    """Return the part of a boolean `mask` in RAS order that is within `depth_mm` of its top."""
    top_index = compute_bounding_box(mask.data)[2].stop
    bottom_index = max(0, top_index - round(depth_mm / mask.spacing[2]))
    upper_part = mask.data.clone()
    upper_part[..., :bottom_index] = False
    return mask.with_data(upper_part)


def remove_shear(mask: Image) -> Image:
    """Resample a sheared mask to a grid with perpendicular axes. Return any other mask unchanged.

    The two finest axes keep their plane, and the third becomes its normal, so the slices of a tilted stack stay slices.
    """
    if not has_shear(mask.affine):
        return mask
    axes_by_spacing = np.argsort(mask.spacing.round(4), kind="stable")
    directions, triangular_factor = np.linalg.qr(mask.affine[:3, axes_by_spacing])
    orthogonal_axes = (directions * np.diag(triangular_factor))[:, np.argsort(axes_by_spacing)]
    affine = from_matvec(orthogonal_axes, mask.affine[:3, 3])

    corners = apply_affine(np.linalg.inv(affine) @ mask.affine, list_corner_indices(mask.data.shape))
    start = np.floor(corners.min(0).round(3))
    shape = np.ceil(corners.max(0).round(3)) - start + 1
    grid = SamplingGrid(tuple(map(int, shape)), affine @ from_matvec(np.eye(3), start))
    return grid.resample_mask(mask)


def create_centred_cube(
    foreground: Image, size: int, spacing: np.ndarray, depth_mm: float = BRAIN_DEPTH_MM
) -> SamplingGrid:
    """Create a cubic grid along a scan's axes, centred on its foreground.

    Along an axis on which the foreground does not fit, the cube is centred on the foreground's upper part instead,
    as far as that is possible without extending beyond the foreground.

    Parameters
    ----------
    foreground
        A boolean mask in RAS order, with at least one voxel.
    size
        The number of voxels along each side.
    spacing : ndarray of shape (3,)
        The cube's voxel size along each axis, in mm.
    depth_mm
        The height of the upper part.

    Returns
    -------
    SamplingGrid
        A grid in the scan's world space, whose first voxel lies on the scan's voxel lattice.
    """
    # All lengths below are in the scan's voxels.
    steps = spacing / foreground.spacing
    steps = np.where(np.abs(steps - 1) < 1e-4, 1.0, steps)
    cube_extent = steps * (size - 1)
    low, high = _compute_index_bounds(foreground)
    upper_low, upper_high = _compute_index_bounds(select_upper_part(foreground, depth_mm))

    centred_start = (low + high - cube_extent) / 2
    upper_centred_start = np.clip((upper_low + upper_high - cube_extent) / 2, low, high - cube_extent)
    start = np.where(high - low <= cube_extent, centred_start, upper_centred_start)
    return SamplingGrid((size,) * 3, foreground.affine @ from_matvec(np.diag(steps), np.ceil(start)))


def _compute_index_bounds(mask: Image) -> np.ndarray:
    """Compute the first and the last index that `mask` occupies along each axis, as an array of shape (2, 3)."""
    return np.array([[extent.start, extent.stop - 1] for extent in compute_bounding_box(mask.data)]).T
