"""Load the template to which scans are aligned: a brain without its skull, on a background of zeros."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import fill_voids
import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.linalg import polar
from scipy.spatial.transform import Rotation

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.assets import locate_mni152
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.registration_target import RegistrationTarget
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError, UserError
from brainsweep.utils.separable import compute_bounding_box

MAX_BRAIN_ML = 2600
BRAIN_THRESHOLD_FRACTION = 0.02  # of the template's maximum intensity
STANDARD_POSE_TOLERANCE_DEGREES = 3.0
STANDARD_POSE_TOLERANCE_MM = 5.0


@dataclass(frozen=True, eq=False)
class Template:
    """A template brain and its mask.

    Attributes
    ----------
    image
        The intensities, in RAS order. Its world coordinates are called template mm.
    mask
        The boolean brain mask, on the voxels of `image`.
    """

    image: Image
    mask: Image

    @cached_property
    def bounding_box(self) -> np.ndarray:
        """The low and the high corner of the brain in template mm, as an array of shape (2, 3)."""
        index_ranges = [[extent.start, extent.stop - 1] for extent in compute_bounding_box(self.mask.data)]
        corner_indices = np.stack(np.meshgrid(*index_ranges), -1).reshape(-1, 3)
        corners = apply_affine(self.mask.affine, corner_indices)
        return np.stack([corners.min(0), corners.max(0)])

    @cached_property
    def brain_points(self) -> np.ndarray:
        """A regular sample of positions in the brain, in template mm, as an array of shape (points, 3)."""
        return sample_mask_positions(self.mask)

    @cached_property
    def target(self) -> RegistrationTarget:
        """The template, prepared as the fixed image of an affine registration."""
        return RegistrationTarget.from_image(self.image, self.mask)

    def create_grid(self, shape: tuple[int, ...], spacing: float) -> SamplingGrid:
        """Create a grid in template space, along x, y and z, that is centred on the brain.

        Parameters
        ----------
        shape
            The number of voxels along each axis.
        spacing
            The voxel size, in mm.

        Returns
        -------
        SamplingGrid
            A grid whose origin is rounded to whole millimetres, on which the template's voxels also lie.
        """
        origin = np.round(self.bounding_box.mean(0) - spacing * (np.array(shape) - 1) / 2)
        return SamplingGrid(shape, from_matvec(spacing * np.eye(3), origin))

    def create_bounding_grid(self, spacing: float, margin: float) -> SamplingGrid:
        """Create the smallest grid in template space that covers the brain and a margin.

        Parameters
        ----------
        spacing
            The voxel size, in mm.
        margin
            The distance to add on each side of the brain's bounding box, in mm.

        Returns
        -------
        SamplingGrid
            A grid as `create_grid` returns it.
        """
        low, high = self.bounding_box
        shape = np.ceil((high - low + 2 * margin) / spacing).astype(int) + 1
        return self.create_grid(tuple(shape.tolist()), spacing)

    def is_in_standard_pose(self, to_scan: np.ndarray) -> bool:
        """Return whether a scan already has the template's rotation and position, as after an earlier alignment.

        The tolerances are `STANDARD_POSE_TOLERANCE_DEGREES` and `STANDARD_POSE_TOLERANCE_MM`. Scale is ignored.

        Parameters
        ----------
        to_scan : ndarray of shape (4, 4)
            Maps template mm to the scan's mm.
        """
        rotation, _ = polar(to_scan[:3, :3])
        if not np.linalg.det(rotation) > 0:
            return False
        angle_degrees = np.degrees(Rotation.from_matrix(rotation).magnitude())
        centre = self.target.centre
        shift_mm = np.linalg.norm(apply_affine(to_scan, centre) - centre)
        return bool(angle_degrees < STANDARD_POSE_TOLERANCE_DEGREES and shift_mm < STANDARD_POSE_TOLERANCE_MM)


class CoarseTemplate(NamedTuple):
    """A template at a reduced resolution.

    Attributes
    ----------
    grid
        A grid that covers the brain with a margin of one voxel.
    image
        The template's intensities on `grid`.
    brain_fraction : Tensor of shape grid.shape
        The fraction of each voxel that is brain.
    """

    grid: SamplingGrid
    image: Image
    brain_fraction: torch.Tensor


@cache
def load_template(path: Path | None = None) -> Template:
    """Read a template, and derive its brain mask by thresholding. The result is memoised.

    Parameters
    ----------
    path
        An image of a brain without skull. By default, the symmetric MNI152 2009a brain.

    Returns
    -------
    Template
        The template in RAS order.

    Raises
    ------
    UserError
        If the file cannot be read, or its foreground is too large to be a brain.
    """
    try:
        image = read_scan(path or locate_mni152()).image.reorient()
    except ScanError as error:
        raise UserError(f"The template cannot be used. {error}") from None
    is_brain = fill_voids.fill(hardware.to_numpy(image.data > BRAIN_THRESHOLD_FRACTION * image.data.amax()))
    mask = image.with_data(torch.from_numpy(is_brain).to(image.data.device))
    if mask.nonzero_volume_ml > MAX_BRAIN_ML:
        raise UserError(
            f"The template {path} fills {mask.nonzero_volume_ml:.0f} ml. Name one that has no skull and scalp."
        )
    return Template(image, mask)


@lru_cache(maxsize=4)
def coarsen_template(template: Template, spacing: float) -> CoarseTemplate:
    """Resample `template` and its mask to voxels of `spacing` mm. The result is memoised."""
    grid = template.create_bounding_grid(spacing, margin=spacing)
    return CoarseTemplate(grid, grid.resample(template.image), grid.resample(template.mask).data)


def get_template_mask(settings: PreprocessingSettings) -> torch.Tensor:
    """Return the template's brain mask on the grid of the aligned volumes.

    Parameters
    ----------
    settings
        The settings that give the template, and the grid's `size` and `spacing`.

    Returns
    -------
    Tensor of shape (size, size, size)
        A boolean mask. It is memoised, so the caller must not modify it.
    """
    return _resample_template_mask(settings.template, settings.size, settings.spacing)


def sample_mask_positions(mask: Image, stride: int = 3) -> np.ndarray:
    """Return the world positions of every `stride`th voxel of `mask` along each axis, in mm, with shape (points, 3)."""
    subsampled_mask = hardware.to_numpy(mask.data[::stride, ::stride, ::stride])
    return apply_affine(mask.affine, stride * np.argwhere(subsampled_mask))


@cache
def _resample_template_mask(path: Path | None, size: int, spacing: float) -> torch.Tensor:
    """Resample the mask of the template at `path` to a cube of `size` voxels of `spacing` mm."""
    template = load_template(path)
    return template.create_grid((size,) * 3, spacing).resample_mask(template.mask).data
