"""Prepare the fixed image of an affine registration, and find the parts of it that a scan has had erased.

The fixed image, called the target, is the template or a visit's anchor scan. A pose is a (4, 4) matrix that maps mm
relative to the target's centre to the moving scan's mm. Erased voxels are those that defacing set to a blank value:
they are missing data, and do not show where the brain ends.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brainsweep.preprocess.foreground import is_blank
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import SamplingGrid, build_world_to_normalised, coarsen_image, sample_points
from brainsweep.utils import hardware
from brainsweep.utils.separable import compute_bounding_box


class PointSampling(NamedTuple):
    """The number of target points at one resolution, and their maximum distance from the target's mask."""

    point_count: int
    margin_mm: float


COARSE_RESOLUTION_MM = 8.0
MEDIUM_RESOLUTION_MM = 4.0
FINE_RESOLUTION_MM = 2.0
# At a coarse resolution, the skull, the scalp and the air around them help to locate the brain. At a fine one they
# would only bias its position.
SAMPLING_BY_RESOLUTION = {
    COARSE_RESOLUTION_MM: PointSampling(point_count=2_000, margin_mm=32.0),
    MEDIUM_RESOLUTION_MM: PointSampling(point_count=8_000, margin_mm=8.0),
    FINE_RESOLUTION_MM: PointSampling(point_count=30_000, margin_mm=4.0),
}
MASK_SPACING_MM = 2.0  # of the grid on which points are drawn
INTENSITY_BIN_COUNT = 8
NUISANCE_COLUMN_COUNT = 4
# If at least this fraction of the brain's surroundings is blank, the scan is skull-stripped rather than defaced.
MIN_STRIPPED_FRACTION = 0.6


@dataclass(frozen=True)
class TargetPoints:
    """A random sample of points in and around the target's mask.

    Attributes
    ----------
    positions : Tensor of shape (points, 4)
        Homogeneous coordinates, in mm relative to the target's centre.
    inside_weights : Tensor of shape (points,)
        1 for a point inside the mask, and 0 for one outside.
    design : Tensor of shape (points, regressors)
        The regressors for the moving image's intensities. The first `NUISANCE_COLUMN_COUNT` are a constant and a
        linear drift. The others are soft bins of the target's intensity and of the distance from its mask, so that
        they can explain any contrast.
    """

    positions: torch.Tensor
    inside_weights: torch.Tensor
    design: torch.Tensor


class DenseGrid(NamedTuple):
    """The target at `MEDIUM_RESOLUTION_MM`, cropped to its mask.

    Attributes
    ----------
    image
        The target's intensities.
    mask : Tensor of shape (x, y, z)
        The target's boolean mask.
    positions : Tensor of shape (x, y, z, 4)
        The voxels' homogeneous coordinates, in mm relative to the target's centre.
    """

    image: Image
    mask: torch.Tensor
    positions: torch.Tensor


class ErasedFractions(NamedTuple):
    """The fraction of the target's mask that is erased in a scan, and that of the 8 mm around the mask."""

    inside: float
    around: float


@dataclass(frozen=True)
class RegistrationTarget:
    """The fixed image of an affine registration.

    Attributes
    ----------
    image
        The intensities. Its world coordinates are called target mm.
    mask
        The boolean mask of the region to match.
    centre : ndarray of shape (3,)
        The mask's centroid, in target mm.
    points
        The sampled points, by resolution in mm.
    """

    image: Image
    mask: Image
    centre: np.ndarray
    points: dict[float, TargetPoints]

    @classmethod
    def from_image(cls, image: Image, mask: Image) -> RegistrationTarget:
        """Sample a target's points at each resolution, with a fixed seed.

        Parameters
        ----------
        image
            The fixed image.
        mask
            The boolean mask of the region to match, in the same world space.

        Returns
        -------
        RegistrationTarget
            The target.
        """
        coarse_mask = coarsen_image(mask.with_data(mask.data.float()), MASK_SPACING_MM)
        max_margin_mm = max(sampling.margin_mm for sampling in SAMPLING_BY_RESOLUTION.values())
        padding = int(max_margin_mm / MASK_SPACING_MM)
        padded_mask = np.pad(hardware.to_numpy(coarse_mask.data) > 0.5, padding)
        padded_affine = coarse_mask.affine @ from_matvec(np.eye(3), [-padding] * 3)
        distance_map = ndimage.distance_transform_edt(~padded_mask, sampling=coarse_mask.spacing)
        centre = apply_affine(padded_affine, np.argwhere(padded_mask).mean(0))

        rng = np.random.default_rng(0)
        points = {}
        for resolution, sampling in SAMPLING_BY_RESOLUTION.items():
            indices = _draw_indices(distance_map, sampling, rng)
            distances = ndimage.map_coordinates(distance_map, indices.T, order=1, mode="nearest")
            positions = apply_affine(padded_affine, indices)
            points[resolution] = _create_points(image, positions, distances, centre, resolution)
        return cls(image, mask, centre, points)

    def convert_to_pose(self, to_scan: np.ndarray) -> np.ndarray:
        """Convert a (4, 4) matrix from target mm to the scan's mm into a pose, whose origin is the target's centre."""
        return to_scan @ from_matvec(np.eye(3), self.centre)

    def convert_from_pose(self, pose: np.ndarray) -> np.ndarray:
        """Convert a pose into the (4, 4) matrix from target mm to the scan's mm."""
        return from_matvec(pose[:3, :3], pose[:3, 3] - pose[:3, :3] @ self.centre)

    @cached_property
    def dense_grid(self) -> DenseGrid:
        """The target on a regular grid, for computing local correlations."""
        image = coarsen_image(self.image, MEDIUM_RESOLUTION_MM)
        mask = SamplingGrid.from_image(image).resample(self.mask).data > 0.1
        box = compute_bounding_box(mask)
        positions = apply_affine(image.affine, np.moveaxis(np.mgrid[box], 0, -1)) - self.centre
        homogeneous_positions = hardware.to_tensor(np.insert(positions, 3, 1, axis=-1))
        cropped_affine = image.affine @ from_matvec(np.eye(3), [extent.start for extent in box])
        return DenseGrid(Image(image.data[box], cropped_affine), mask[box], homogeneous_positions)


def measure_erased_fractions(scan: Image, to_scan: np.ndarray, target: RegistrationTarget) -> ErasedFractions:
    """Measure how much of the target, and of its surroundings, is erased in an aligned scan.

    Parameters
    ----------
    scan
        The scan, before any masking or bias correction.
    to_scan : ndarray of shape (4, 4)
        Maps target mm to the scan's mm.
    target
        The target to which the scan is aligned.

    Returns
    -------
    ErasedFractions
        Both are 0 for a skull-stripped scan, whose blank voxels do mark the edge of the brain.
    """
    points = target.points[MEDIUM_RESOLUTION_MM]
    centred_to_normalised = build_world_to_normalised(scan) @ target.convert_to_pose(to_scan)
    normalised_points = points.positions @ hardware.to_tensor(centred_to_normalised[:3]).T
    is_in_view = normalised_points.abs().amax(-1) < 1
    is_inside = points.inside_weights > 0
    # An interpolated value is blank only if all its neighbours are, and dark bone is not that uniform.
    is_erased = is_in_view & is_blank(sample_points(scan.data[None], normalised_points, "border")[0], scan)
    inside_fraction = float(is_erased[is_inside].float().mean())
    around_fraction = float(is_erased[is_in_view & ~is_inside].float().mean())
    if around_fraction < MIN_STRIPPED_FRACTION:
        return ErasedFractions(inside_fraction, around_fraction)
    return ErasedFractions(0.0, 0.0)


def find_erased_regions(scan: Image) -> Image:
    """Return an image with 2 mm voxels that is 1 in the solid blank regions of `scan`, and 0 elsewhere.

    Blank air around the head is included. Blank regions thinner than about 6 mm are not.
    """
    blank_fraction = coarsen_image(scan.with_data(is_blank(scan.data, scan)), 2.0)
    eroded = torch.max_pool3d(1 - blank_fraction.data[None], kernel_size=3, stride=1, padding=1) < 0.05
    # The dilation undoes the erosion, and also covers the blurred edge.
    dilated = torch.max_pool3d(eroded.float(), kernel_size=5, stride=1, padding=2)
    return blank_fraction.with_data(dilated[0])


def _draw_indices(distance_map: np.ndarray, sampling: PointSampling, rng: np.random.Generator) -> np.ndarray:
    """Draw fractional voxel indices, of shape (points, 3), at which `distance_map` is within the sampling's margin."""
    candidates = np.argwhere(distance_map <= sampling.margin_mm + 0.5)
    selection = rng.choice(len(candidates), min(sampling.point_count, len(candidates)), replace=False)
    indices = candidates[np.sort(selection)]
    # Without jitter, the registration would be biased towards poses that align the two images' voxel grids.
    return indices + rng.uniform(-0.5, 0.5, indices.shape)


def _create_points(
    image: Image, positions: np.ndarray, distances: np.ndarray, centre: np.ndarray, resolution: float
) -> TargetPoints:
    """Create the points at `positions`, in target mm, which are `distances` mm from the mask.

    A point that is inside the mask and outside the field of view of `image` has no intensity, and is dropped.
    """
    coarse_image = coarsen_image(image, resolution)
    normalised_points = apply_affine(build_world_to_normalised(coarse_image), positions)
    intensities = sample_points(coarse_image.data[None], hardware.to_tensor(normalised_points), "border")[0]
    is_in_view = np.abs(normalised_points).max(1) < 1
    is_kept = is_in_view | (distances > 0)

    offsets = positions[is_kept] - centre
    design = _build_design_matrix(offsets, hardware.to_numpy(intensities)[is_kept], distances[is_kept], resolution)
    return TargetPoints(
        positions=hardware.to_tensor(np.column_stack([offsets, np.ones(len(offsets))])),
        inside_weights=hardware.to_tensor(distances[is_kept] == 0),
        design=hardware.to_tensor(design),
    )


def _build_design_matrix(
    offsets: np.ndarray, intensities: np.ndarray, distances: np.ndarray, resolution: float
) -> np.ndarray:
    """Build `TargetPoints.design` for points at `offsets` mm from the centre and `distances` mm from the mask."""
    low, high = np.quantile(intensities, [0.005, 0.995])
    intensity_bins = _encode_soft_bins((intensities - low) / max(high - low, 1e-20), INTENSITY_BIN_COUNT)
    margin_mm = SAMPLING_BY_RESOLUTION[resolution].margin_mm
    distance_bins = _encode_soft_bins(distances / margin_mm, round(margin_mm / resolution))
    return np.column_stack([np.ones(len(intensities)), offsets / 100, intensity_bins, distance_bins])


def _encode_soft_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Evaluate `bin_count` hat functions at `values` in [0, 1]. The hat at 0 is omitted: the constant replaces it."""
    return np.maximum(0, 1 - np.abs(values.clip(0, 1)[:, None] * bin_count - np.arange(1, bin_count + 1)))
