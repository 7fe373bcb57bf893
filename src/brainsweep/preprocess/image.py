"""Represent a 3D image as a tensor and an affine.

Throughout the package, world coordinates are RAS millimetres: x increases to the subject's right, y to the anterior
and z to the superior. A matrix named `a_to_b` has shape (4, 4), and maps homogeneous column vectors from the
coordinates of a to those of b. An image is in RAS order if its voxel axes are the nearest possible to x, y and z.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import inv_ornt_aff, io_orientation, ornt_transform

RAS = np.array([[0, 1], [1, 1], [2, 1]])  # as a nibabel orientation array


@dataclass(frozen=True)
class Image:
    """A 3D image with its position in world coordinates.

    Attributes
    ----------
    data : Tensor of shape (x, y, z)
        The voxels: float32, or bool for a mask.
    affine : ndarray of shape (4, 4)
        Maps voxel indices to RAS mm.
    """

    data: torch.Tensor
    affine: np.ndarray

    @property
    def shape(self) -> np.ndarray:
        """The number of voxels along each axis, as an array."""
        return np.array(self.data.shape)

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along each axis, in mm."""
        return voxel_sizes(self.affine)

    @property
    def orientation(self) -> np.ndarray:
        """The nibabel orientation array, of shape (3, 2): the nearest world axis and direction of each voxel axis."""
        return io_orientation(self.affine)

    @property
    def voxel_volume_ml(self) -> float:
        """The volume of one voxel, in ml."""
        return abs(float(np.linalg.det(self.affine))) / 1000

    @property
    def nonzero_volume_ml(self) -> float:
        """The total volume of the non-zero voxels, in ml."""
        return int(self.data.count_nonzero()) * self.voxel_volume_ml

    def with_data(self, data: torch.Tensor) -> Image:
        """Return an image with the voxels `data` and this image's affine."""
        return Image(data, self.affine)

    def reorient(self, orientation: np.ndarray = RAS) -> Image:
        """Return the image with its axes permuted and flipped. Every voxel keeps its world position.

        Parameters
        ----------
        orientation : ndarray of shape (3, 2)
            The nibabel orientation array of the result.

        Returns
        -------
        Image
            An image with contiguous data.
        """
        transform = ornt_transform(self.orientation, orientation)
        flipped_axes = [axis for axis in range(3) if transform[axis, 1] < 0]
        data = self.data.flip(flipped_axes) if flipped_axes else self.data
        axis_order = np.argsort(transform[:, 0]).tolist()
        affine = self.affine @ inv_ornt_aff(transform, self.data.shape)
        return Image(make_contiguous(data.permute(axis_order)), affine)

    def compute_voxel_positions(self) -> np.ndarray:
        """Compute the world position of every voxel, in mm, as an array of shape (x, y, z, 3)."""
        return apply_affine(self.affine, create_index_grid(self.data.shape))


def create_index_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Create an array of shape (*shape, 3) that holds the three indices of each voxel."""
    return np.moveaxis(np.indices(shape), 0, -1)


def list_corner_indices(shape: tuple[int, ...]) -> np.ndarray:
    """List the indices of the corner voxels of a 3D array of `shape`, as an array of shape (8, 3)."""
    return np.array(list(np.ndindex(2, 2, 2))) * (np.array(shape) - 1)


def make_contiguous(volume: torch.Tensor) -> torch.Tensor:
    """Return `volume.contiguous()`, computed twice as fast for a transposed 3D tensor.

    Each of the copies either moves whole rows or stays within one plane, which suits the processor's cache.
    """
    if volume.ndim != 3:
        return volume.contiguous()
    fastest_axis = int(np.argmin(volume.stride()))
    if fastest_axis == 2:
        return volume.contiguous()
    planes = volume.permute(1 - fastest_axis, 2, fastest_axis).contiguous().mT.contiguous()
    return planes.movedim(1, fastest_axis).contiguous()
