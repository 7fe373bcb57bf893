"""Separable linear operators on volumes: blurs, interpolation and B-splines, as one matrix product per axis."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from brainsweep.utils import hardware


def apply_along_axes(volume: torch.Tensor, matrices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    """Multiply each of the last three axes of a volume by a matrix.

    Parameters
    ----------
    volume : Tensor of shape (..., x, y, z)
        The volume, or a batch of volumes.
    matrices : three Tensors of shape (output_size, input_size)
        One matrix for each of x, y and z. None leaves that axis unchanged.

    Returns
    -------
    Tensor of shape (..., output_x, output_y, output_z)
        The transformed volume.
    """
    x_matrix, y_matrix, z_matrix = matrices
    if x_matrix is not None:
        volume = (x_matrix @ volume.flatten(-2)).unflatten(-1, volume.shape[-2:])
    if y_matrix is not None:
        volume = y_matrix @ volume
    if z_matrix is not None:
        volume = volume @ z_matrix.T
    return volume


def apply_gaussian_blur(volume: torch.Tensor, sigmas: np.ndarray) -> torch.Tensor:
    """Blur a volume or a mask with a Gaussian kernel.

    Parameters
    ----------
    volume : Tensor of shape (x, y, z)
        The volume, of any dtype, on the compute device.
    sigmas : ndarray of shape (3,)
        The standard deviation along each axis, in voxels.

    Returns
    -------
    Tensor of shape (x, y, z)
        The blurred volume, in float32.
    """
    matrices = [build_gaussian_matrix(size, float(sigma)) for size, sigma in zip(volume.shape, sigmas, strict=True)]
    return apply_along_axes(volume.float(), [hardware.to_tensor(matrix) for matrix in matrices])


def compute_bounding_box(mask: torch.Tensor) -> tuple[slice, ...]:
    """Compute the smallest box that contains every true voxel of a mask.

    Parameters
    ----------
    mask : boolean Tensor of shape (x, y, z)
        The mask, which must have at least one true voxel.

    Returns
    -------
    tuple of slice
        One slice per axis, with which to index the mask.
    """
    byte_mask = mask.view(torch.uint8)  # `amax` of bytes is far faster than `any` of booleans
    yz_projection = byte_mask.amax(0)
    axis_projections = (byte_mask.amax((1, 2)), yz_projection.amax(1), yz_projection.amax(0))
    occupied_indices = [projection.nonzero() for projection in axis_projections]
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in occupied_indices)


@lru_cache(maxsize=64)
def build_gaussian_matrix(size: int, sigma: float) -> np.ndarray:
    """Build the matrix of a 1D Gaussian blur, truncated at 4 `sigma` and reflected at the ends, as in scipy.ndimage.

    Parameters
    ----------
    size
        The length of the axis, in voxels.
    sigma
        The standard deviation, in voxels.

    Returns
    -------
    ndarray of shape (size, size)
        The matrix. It is cached, so it must not be modified.
    """
    radius = int(4 * sigma + 0.5)
    if radius == 0:
        return np.eye(size)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    reflected_indices = np.pad(np.arange(size), radius, "symmetric")
    input_indices = np.lib.stride_tricks.sliding_window_view(reflected_indices, len(kernel))
    output_indices = np.arange(size)[:, None]
    matrix = np.zeros((size, size))
    np.add.at(matrix, (output_indices, input_indices), kernel / kernel.sum())
    return matrix


def build_interpolation_matrix(size: int, positions: np.ndarray) -> np.ndarray:
    """Build the matrix of a 1D linear interpolation.

    The value of an end voxel extends for half a voxel beyond its centre. Further out, the result is zero.

    Parameters
    ----------
    size
        The length of the input axis, in voxels.
    positions : ndarray of shape (n_positions,)
        The coordinates to sample, as fractional voxel indices.

    Returns
    -------
    ndarray of shape (n_positions, size)
        The weight of each input voxel at each position.
    """
    is_inside = np.abs(positions - (size - 1) / 2) <= size / 2
    distances = np.abs(positions.clip(0, size - 1)[:, None] - np.arange(size))
    return np.maximum(0, 1 - distances) * is_inside[:, None]


def build_bspline_matrix(positions: np.ndarray, span_count: int) -> np.ndarray:
    """Evaluate the uniform cubic B-spline basis over the interval [0, 1].

    Parameters
    ----------
    positions : ndarray of shape (n_positions,)
        The coordinates at which to evaluate the basis, in [0, 1].
    span_count
        The number of intervals between knots.

    Returns
    -------
    ndarray of shape (n_positions, span_count + 3)
        The value of each basis function at each position.
    """
    distances = np.abs(positions[:, None] * span_count - np.arange(-1, span_count + 2))
    return (np.maximum(0, 2 - distances) ** 3 - 4 * np.maximum(0, 1 - distances) ** 3) / 6


def build_bspline_refinement_matrix(span_count: int) -> np.ndarray:
    """Build the matrix that converts a cubic B-spline's coefficients to those of the same curve with twice the spans.

    Parameters
    ----------
    span_count
        The number of intervals between knots before refinement.

    Returns
    -------
    ndarray of shape (2 * span_count + 3, span_count + 3)
        The subdivision matrix.
    """
    fine_knots = np.arange(-1, 2 * span_count + 2)
    coarse_knots = 2 * np.arange(-1, span_count + 2)
    offsets = np.abs(fine_knots[:, None] - coarse_knots)
    return np.array([6, 4, 1, 0])[np.minimum(offsets, 3)] / 8
