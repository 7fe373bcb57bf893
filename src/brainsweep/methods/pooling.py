"""Smoothing and downsampling for the methods whose features are spatial maps."""

from collections.abc import Sequence

import numpy as np
import torch

from brainsweep.utils import hardware
from brainsweep.utils.separable import build_gaussian_matrix, build_interpolation_matrix

ASYMMETRY_WEIGHT = 0.3  # the fraction of a map's left–right difference that is kept
COMMON_RESOLUTION_MM = 2.0  # finer scans are smoothed to this resolution


def compute_smoothing_variances(voxel_size_mm: Sequence[float]) -> np.ndarray:
    """Compute the Gaussian blur that makes a scan as smooth as one with voxels of `COMMON_RESOLUTION_MM`.

    A voxel and its interpolation act as a blur whose standard deviation is about half the voxel's side.

    Parameters
    ----------
    voxel_size_mm
        The raw scan's voxel size along each axis.

    Returns
    -------
    ndarray of shape (3,)
        The variance along each axis, in mm². It is zero where the scan is already coarser.
    """
    return (COMMON_RESOLUTION_MM**2 - np.square(voxel_size_mm)).clip(min=0) / 4


def build_pooling_matrix(size: int, step: float, sigma: float) -> torch.Tensor:
    """Build the matrix that smooths one axis and samples it at regular points, symmetrically about its centre.

    Parameters
    ----------
    size
        The axis's length, in voxels.
    step
        The distance between the points, in voxels.
    sigma
        The Gaussian's standard deviation, in voxels.

    Returns
    -------
    Tensor of shape (points, size)
    """
    point_count = max(1, int(size / step))
    points = (size - 1) / 2 + step * (np.arange(point_count) - (point_count - 1) / 2)
    return hardware.to_tensor(build_interpolation_matrix(size, points) @ build_gaussian_matrix(size, sigma))


def shrink_asymmetry(maps: np.ndarray) -> np.ndarray:
    """Scale the maps' left–right differences by `ASYMMETRY_WEIGHT`.

    The differences mostly reflect individual cortical folding. A part is kept, so that a probe can still learn an
    effect in one hemisphere.

    Parameters
    ----------
    maps : ndarray of shape (..., x, y, z)
        Maps in RAS order, centred on the midline.

    Returns
    -------
    ndarray of shape (..., x, y, z)
    """
    mirrored = np.flip(maps, -3)
    return (maps + mirrored + ASYMMETRY_WEIGHT * (maps - mirrored)) / 2
