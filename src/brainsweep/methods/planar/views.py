"""A volume's foreground, and its slices in the three anatomical views.

Volumes are cubes in RAS order whose background has the minimum value. A *view* is an index into `VIEW_AXES`. A
*through-plane vector* is the line of voxels along a view's axis, at one in-plane *location*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from brainsweep.utils import hardware
from brainsweep.utils.separable import build_gaussian_matrix, compute_bounding_box

VIEW_AXES = (2, 1, 0)  # the through-plane axis of the axial, the coronal and the sagittal view
VIEW_COUNT = len(VIEW_AXES)


@dataclass(frozen=True)
class Foreground:
    """A volume cropped to the bounding box of its foreground, with the background's value subtracted.

    Everything outside the box is then zero, and a blur preserves a constant, so blurs can be computed within the box.

    Attributes
    ----------
    values
        The voxels inside the box, minus `background`.
    box
        The box's extent along each axis of the volume.
    background
        The volume's minimum.
    volume_size
        The side of the whole volume, in voxels.
    """

    values: torch.Tensor
    box: tuple[slice, ...]
    background: float
    volume_size: int

    @classmethod
    def from_volume(cls, volume: torch.Tensor) -> Self:
        """Crop a cubic volume to its foreground."""
        background = float(volume.amin())
        box = compute_bounding_box(volume > background)
        return cls(volume[box] - background, box, background, len(volume))

    def build_blur_matrices(self, sigmas: Sequence[float]) -> list[list[torch.Tensor]]:
        """Build the box's Gaussian blur matrices for `sigmas` in voxels, indexed by axis and then by scale."""
        matrices = [build_gaussian_matrix(self.volume_size, sigma) for sigma in sigmas]
        return [[hardware.to_tensor(matrix[extent, extent]) for matrix in matrices] for extent in self.box]

    def compute_location_mask(self, axis: int) -> torch.Tensor:
        """Compute the 2D mask of the box's locations whose vector along `axis` contains any foreground."""
        return self.values.amax(axis) > 0


def get_in_plane_axes(axis: int) -> list[int]:
    """Return the row axis and the column axis of the slices that are perpendicular to `axis`."""
    return [other_axis for other_axis in range(3) if other_axis != axis]


def extract_foreground_slices(
    volume: torch.Tensor, views: Sequence[int], slice_count: int | None
) -> list[torch.Tensor]:
    """Extract evenly spaced slices through a volume's own foreground.

    Parameters
    ----------
    volume : Tensor of shape (size, size, size)
        The intensities.
    views
        The views to slice.
    slice_count
        The number of slices per view, or None for every slice in the foreground's box.

    Returns
    -------
    list of Tensor of shape (slices, size, size)
        Each view's slices, with the volume's range of intensities mapped to [0, 1].
    """
    box = Foreground.from_volume(volume).box
    minimum, maximum = volume.aminmax()
    slices_by_view = []
    for view in views:
        axis = VIEW_AXES[view]
        slices = volume.movedim(axis, 0)[_compute_slice_indices(box[axis], slice_count)]
        slices_by_view.append((slices - minimum) / (maximum - minimum))
    return slices_by_view


def _compute_slice_indices(extent: slice, slice_count: int | None) -> list[int]:
    """Return the centres of `slice_count` equal parts of `extent`, as in equation 24 of the MVR paper."""
    length = extent.stop - extent.start
    slice_count = slice_count or length
    return [extent.start + (2 * index + 1) * length // (2 * slice_count) for index in range(slice_count)]
