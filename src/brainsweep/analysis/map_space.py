"""The voxels that a map covers, and the regions of an atlas among them."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage, sparse

from brainsweep.preprocess.image import Image
from brainsweep.tables.atlas import Atlas
from brainsweep.utils import hardware

SAMPLES_PER_SIDE = 5  # of a map's voxel; at 4 mm the points are 0.8 mm apart, so a 1 mm atlas loses no region


@dataclass(frozen=True, eq=False)
class MapSpace:
    """The brain's voxels on a map's grid. An array of shape (voxel_count,) follows the C order of `mask`.

    Attributes
    ----------
    mask : bool ndarray of shape (x, y, z)
        The voxels that are mapped.
    affine : ndarray of shape (4, 4)
        Maps voxel indices to the template's RAS mm.
    region_names
        The name of each region that overlaps `mask`, by its number in the atlas.
    region_fractions : sparse array of shape (region_count, voxel_count)
        The fraction of each voxel that lies in each region, in the order of `region_names`.
    """

    mask: np.ndarray
    affine: np.ndarray
    region_names: dict[int, str]
    region_fractions: sparse.csr_array

    @classmethod
    def from_mask(cls, mask: np.ndarray, affine: np.ndarray, atlas: Atlas | None = None) -> Self:
        """Create the space of `mask`, with the named regions of `atlas`, which may be on any grid.

        A map's voxel is larger than many structures, so it is divided among all the regions that it overlaps.
        """
        voxel_indices = np.argwhere(mask)
        if atlas is None:
            return cls(mask, affine, {}, sparse.csr_array((0, len(voxel_indices))))

        offsets = (np.arange(SAMPLES_PER_SIDE) + 0.5) / SAMPLES_PER_SIDE - 0.5
        points = voxel_indices[:, None] + np.array(list(product(offsets, repeat=3)))
        atlas_points = apply_affine(np.linalg.inv(atlas.affine) @ affine, points)
        labels = ndimage.map_coordinates(atlas.labels, np.moveaxis(atlas_points, -1, 0), order=0, mode="grid-constant")

        is_named = np.isin(labels, list(atlas.names))
        numbers, rows = np.unique(labels[is_named], return_inverse=True)
        columns, _ = np.nonzero(is_named)
        point_fractions = np.full(len(rows), 1 / SAMPLES_PER_SIDE**3)
        fractions = sparse.csr_array((point_fractions, (rows, columns)), shape=(len(numbers), len(voxel_indices)))
        return cls(mask, affine, {number: atlas.names[number] for number in numbers.tolist()}, fractions)

    @property
    def region_weights(self) -> sparse.csr_array:
        """The matrix of shape (region_count, voxel_count) that averages the voxels of each region."""
        return sparse.csr_array(self.region_fractions / self.region_fractions.sum(axis=1)[:, None])

    def create_image(self, voxels: np.ndarray) -> Image:
        """Place one value per voxel on the grid, with zero outside the mask."""
        data = np.zeros(self.mask.shape, np.float32)
        data[self.mask] = voxels
        return Image(hardware.to_tensor(data), self.affine)
