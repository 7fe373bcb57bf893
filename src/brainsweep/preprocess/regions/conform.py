"""Put a scan on the grid and the intensity scale that the regions network was trained on, as FreeSurfer does."""

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import axcodes2ornt
from scipy.linalg import polar

from brainsweep.preprocess.image import Image, list_corner_indices
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import compute_bounding_box

CUBE_SIDE = 256  # voxels of 1 mm
LIA = axcodes2ornt("LIA")
MIN_FACE_DISTANCE_MM = 16  # between the brain and a face of the cube, where the field of view is off centre
MAX_INTENSITY = 255


def build_cube_grid(brain_mask: Image) -> SamplingGrid:
    """Build the network's grid for a scan: a cube of 1 mm voxels in LIA order, along the scan's own axes.

    The cube is centred on a voxel in the middle of the field of view, so a 1 mm scan is not interpolated. It is moved
    only as far as is needed to contain the brain.

    Parameters
    ----------
    brain_mask
        A non-empty mask on the scan's grid, in any voxel order.

    Returns
    -------
    SamplingGrid
        The cube, in the scan's world coordinates.

    Raises
    ------
    ScanError
        If the brain does not fit in the cube.
    """
    mask = brain_mask.reorient(LIA)
    axes, _ = polar(mask.affine[:3, :3] / mask.spacing)  # the nearest perpendicular axes, if the scan is sheared
    centre = apply_affine(mask.affine, mask.shape // 2)

    box = compute_bounding_box(mask.data)
    corner_indices = list_corner_indices(mask.data[box].shape) + [axis.start for axis in box]
    corner_offsets = (apply_affine(mask.affine, corner_indices) - centre) @ axes
    max_offset = CUBE_SIDE // 2 - MIN_FACE_DISTANCE_MM
    min_shift = corner_offsets.max(axis=0) - max_offset
    max_shift = corner_offsets.min(axis=0) + max_offset
    if (min_shift > max_shift).any():
        length_mm = np.ptp(corner_offsets, axis=0).max()
        raise ScanError(f"its brain is {length_mm:.0f} mm long, which is too large. Check the voxel size in its header")
    shift = np.clip(0, min_shift, max_shift).round()
    return SamplingGrid((CUBE_SIDE,) * 3, from_matvec(axes, centre + axes @ (shift - CUBE_SIDE // 2)))


def conform_scan(scan: Image, grid: SamplingGrid) -> Image:
    """Resample a scan onto the cube, and normalise its intensities as the network's authors do.

    Parameters
    ----------
    scan
        A raw scan, which is not constant.
    grid
        The result of `build_cube_grid`.

    Returns
    -------
    Image
        The cube, whose 5th percentile is 0 and whose 95th is 1.
    """
    scan = scan.reorient(LIA)
    # The network expects air at 0, as is the space outside the field of view. A z-scored scan has it lower.
    air_intensity = min(0.0, float(np.percentile(hardware.to_numpy(scan.data[::3, ::3, ::3]), 5)))
    cube = grid.resample(scan.with_data(scan.data - air_intensity))

    values = hardware.to_numpy(cube.data)
    bright_intensity = float(np.percentile(values[values > 0], 98))
    quantised = (cube.data * (MAX_INTENSITY / bright_intensity)).clamp_(0, MAX_INTENSITY).round_()

    counts = torch.bincount(quantised.byte().flatten(), minlength=MAX_INTENSITY + 1)
    low, high = np.searchsorted(hardware.to_numpy(counts).cumsum() / quantised.numel(), [0.05, 0.95]).tolist()
    # A small brain without a skull fills under 5 % of the cube. The first instance norm removes the scale anyway.
    return cube.with_data((quantised - low) / max(high - low, 1))
