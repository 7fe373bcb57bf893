"""Interpolate an image onto any grid in one pass, with anti-aliasing where the grid is coarser than the image.

Normalised coordinates are those of `torch.nn.functional.grid_sample`: the voxel axes in reverse order, each running
from −1 to 1 between the outer faces of the image.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import from_matvec

from brainsweep.preprocess.image import Image
from brainsweep.utils import hardware
from brainsweep.utils.separable import (
    apply_along_axes,
    build_bspline_matrix,
    build_gaussian_matrix,
    build_interpolation_matrix,
    compute_bounding_box,
)

FWHM_PER_SIGMA = 2.355
SLAB_PLANE_COUNT = 8  # planes interpolated at once, so that their coordinates stay in the processor's cache
BLOCK_SIZE = 4  # the side, in voxels, of the blocks that are interpolated or skipped as a whole


@dataclass(frozen=True)
class BSplineWarp:
    """A cubic B-spline displacement field over a box in template space.

    Outside the box, the displacement is that of the nearest point of the box.

    Attributes
    ----------
    lattice : Tensor of shape (3, nx, ny, nz)
        The control points' displacements along x, y and z, in mm.
    box : ndarray of shape (2, 3)
        The low and the high corner of the box, in mm.
    """

    lattice: torch.Tensor
    box: np.ndarray

    def build_basis_matrices(self, axis_coordinates: list[np.ndarray]) -> list[torch.Tensor]:
        """Build the matrices that evaluate the field on a rectilinear grid.

        Parameters
        ----------
        axis_coordinates
            The grid's coordinates along x, y and z, in mm.

        Returns
        -------
        list of Tensor of shape (coordinate count, control point count)
            One matrix for each axis, to pass to `apply_along_axes` with `lattice`.
        """
        matrices = []
        axes = zip(axis_coordinates, *self.box, self.lattice.shape[1:], strict=True)
        for coordinates, low, high, control_point_count in axes:
            fractions = ((coordinates - low) / (high - low)).clip(0, 1)
            matrices.append(hardware.to_tensor(build_bspline_matrix(fractions, control_point_count - 3)))
        return matrices


@dataclass(frozen=True)
class SamplingGrid:
    """An output grid, with the position in a scan from which each of its voxels is sampled.

    The voxel at `index` is sampled at `to_scan @ (p + warp(p))` in the scan's mm, where `p = affine @ index`.

    Attributes
    ----------
    shape
        The number of voxels along each axis.
    affine : ndarray of shape (4, 4)
        Maps the grid's voxel indices to output mm.
    to_scan : ndarray of shape (4, 4)
        Maps output mm to the scan's mm. By default, the identity.
    warp
        A displacement in output mm. With a warp, `affine[:3, :3]` must be diagonal.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    to_scan: np.ndarray = field(default_factory=lambda: np.eye(4))
    warp: BSplineWarp | None = None

    @classmethod
    def from_image(cls, image: Image) -> SamplingGrid:
        """Create the grid of the voxels of `image`, for resampling other images of the same world space."""
        return cls(image.data.shape, image.affine)

    @property
    def axis_coordinates(self) -> list[np.ndarray]:
        """The voxels' coordinates along x, y and z, in output mm. `affine[:3, :3]` must be diagonal."""
        return _compute_axis_coordinates(self.affine, self.shape)

    def resample(self, image: Image) -> Image:
        """Interpolate `image` linearly onto this grid. Voxels outside its field of view are 0.

        `image` is first blurred along any axis on which this grid is coarser. The result is float32, even for a mask.
        """
        return Image(self._interpolate([image])[0], self.affine)

    def resample_mask(self, mask: Image) -> Image:
        """Interpolate `mask` onto this grid, and threshold the result at 0.5."""
        return Image(self.resample(mask).data > 0.5, self.affine)

    def resample_within_mask(self, image: Image, mask: Image) -> tuple[Image, Image]:
        """Resample an image and its mask, skipping the background, which fills most of a grid.

        Parameters
        ----------
        image
            The scan.
        mask
            A boolean mask in the scan's world space. Background is skipped only if it shares the voxels of `image`.

        Returns
        -------
        resampled_image : Image
            Equal to `resample(image)` inside the mask. Voxels outside the mask may be left at 0.
        resampled_mask : Image
            Equal to `resample_mask(mask)`.
        """
        if image.data.shape != mask.data.shape or not np.array_equal(image.affine, mask.affine):
            return self.resample(image), self.resample_mask(mask)
        required_voxels = self._find_voxels_near(mask) if self.warp is None else None
        values, mask_fraction = self._interpolate([image, mask], required_voxels)
        return Image(values, self.affine), Image(mask_fraction > 0.5, self.affine)

    def _interpolate(self, images: list[Image], required_voxels: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Interpolate `images`, which share one grid. Voxels outside the mask `required_voxels` may be left at 0."""
        mm_to_source_index = np.linalg.inv(images[0].affine) @ self.to_scan
        # Rounding makes a plain crop land exactly on the source voxels.
        index_to_source_index = (mm_to_source_index @ self.affine).round(6)
        linear_part = index_to_source_index[:3, :3]
        steps = np.linalg.norm(linear_part, axis=1)
        blurs = [_build_antialiasing_matrix(size, step) for size, step in zip(images[0].shape, steps, strict=True)]

        is_separable = self.warp is None and np.count_nonzero(linear_part * (1 - np.eye(3))) == 0
        if is_separable:
            source_indices = _compute_axis_coordinates(index_to_source_index, self.shape)
            matrices = [
                hardware.to_tensor(build_interpolation_matrix(len(blur), indices) @ blur)
                for blur, indices in zip(blurs, source_indices, strict=True)
            ]
            return [apply_along_axes(image.data.float(), matrices) for image in images]

        significant_blurs = [hardware.to_tensor(blur) if blur[0, 0] < 0.999 else None for blur in blurs]
        volumes = torch.stack([apply_along_axes(image.data.float(), significant_blurs) for image in images])
        return list(self._interpolate_by_slab(volumes, index_to_source_index, mm_to_source_index, required_voxels))

    def _find_voxels_near(self, mask: Image) -> torch.Tensor:
        """Return a mask of this grid's voxels that lie in a block which the resampled `mask` may overlap."""
        block_to_voxel = from_matvec(BLOCK_SIZE * np.eye(3), [(BLOCK_SIZE - 1) / 2] * 3)
        block_counts = tuple(math.ceil(size / BLOCK_SIZE) for size in self.shape)
        block_grid = SamplingGrid(block_counts, self.affine @ block_to_voxel, self.to_scan)

        padding = [width for size in mask.shape[::-1] for width in (0, -size % BLOCK_SIZE)]
        occupied_blocks = F.pad(mask.data.view(torch.uint8), padding)
        for axis in range(3):
            occupied_blocks = occupied_blocks.unflatten(axis, (-1, BLOCK_SIZE)).amax(axis + 1)

        occupancy = block_grid.resample(Image(occupied_blocks, mask.affine @ block_to_voxel)).data
        is_near = F.max_pool3d(occupancy[None], kernel_size=3, stride=1, padding=1)[0] > 0
        for axis in (2, 1, 0):
            is_near = is_near.repeat_interleave(BLOCK_SIZE, axis).narrow(axis, 0, self.shape[axis])
        return is_near

    def _interpolate_by_slab(
        self,
        volumes: torch.Tensor,
        index_to_source_index: np.ndarray,
        mm_to_source_index: np.ndarray,
        required_voxels: torch.Tensor | None,
    ) -> torch.Tensor:
        """Interpolate `volumes`, of shape (channels, x, y, z), onto a rotated or warped grid, a few planes at a time.

        Finding a point's neighbours is most of the work, so a second channel costs little.
        """
        source_index_to_normalised = build_index_to_normalised(volumes.shape[1:])
        index_to_normalised = hardware.to_tensor(source_index_to_normalised @ index_to_source_index)
        x_offsets, y_offsets, z_offsets = (
            torch.arange(size, device=volumes.device)[:, None] * index_to_normalised[:3, axis]
            for axis, size in enumerate(self.shape)
        )
        first_plane_points = y_offsets[:, None] + z_offsets + index_to_normalised[:3, 3]

        if self.warp is not None:
            # The displacements are evaluated along y and z here, and along x for each slab.
            x_basis, y_basis, z_basis = self.warp.build_basis_matrices(self.axis_coordinates)
            mm_to_normalised = hardware.to_tensor(source_index_to_normalised @ mm_to_source_index)
            lattice = torch.einsum("ij,jxyz->ixyz", mm_to_normalised[:3, :3], self.warp.lattice)
            plane_displacements = apply_along_axes(lattice, [None, y_basis, z_basis]).permute(1, 2, 3, 0).flatten(1)

        output = volumes.new_zeros(len(volumes), *self.shape)
        for start in range(0, self.shape[0], SLAB_PLANE_COUNT):
            slab = slice(start, start + SLAB_PLANE_COUNT)
            plane_box: tuple[slice, ...] = (slice(None), slice(None))
            if required_voxels is not None:
                if not required_voxels[slab].view(torch.uint8).amax():  # much faster than `any`
                    continue
                plane_box = compute_bounding_box(required_voxels[slab])[1:]
            points = x_offsets[slab, None, None] + first_plane_points[plane_box]
            if self.warp is not None:
                displacements = (x_basis[slab] @ plane_displacements).view(-1, *first_plane_points.shape)
                points += displacements[:, *plane_box]
            output[:, slab, *plane_box] = sample_points(volumes, points)
        return output


def build_index_to_normalised(shape: tuple[int, ...]) -> np.ndarray:
    """Build the (4, 4) matrix that maps the voxel indices of a volume of `shape` to its normalised coordinates."""
    sizes = np.array(shape)
    return from_matvec(np.diag(2 / sizes), 1 / sizes - 1)[[2, 1, 0, 3]]


def build_world_to_normalised(image: Image) -> np.ndarray:
    """Build the (4, 4) matrix that maps world mm to the normalised coordinates of `image`."""
    return build_index_to_normalised(image.data.shape) @ np.linalg.inv(image.affine)


def sample_points(volumes: torch.Tensor, points: torch.Tensor, padding_mode: str = "zeros") -> torch.Tensor:
    """Interpolate volumes linearly at arbitrary points.

    Parameters
    ----------
    volumes : Tensor of shape (channels, x, y, z)
        The values to interpolate.
    points : Tensor of shape (..., 3)
        Normalised coordinates.
    padding_mode
        The value outside the field of view: "zeros", or "border" for that of the nearest voxel.

    Returns
    -------
    Tensor of shape (channels, ...)
        The interpolated values.
    """
    grid = points.reshape(1, 1, 1, -1, 3)
    values = F.grid_sample(volumes[None], grid, padding_mode=padding_mode, align_corners=False)
    return values.view(len(volumes), *points.shape[:-1])


def coarsen_image(image: Image, spacing: float) -> Image:
    """Resample an image to another voxel size, keeping its axes and its whole field of view.

    Parameters
    ----------
    image
        An image or a mask.
    spacing
        The approximate voxel size, in mm. It is adjusted so that each axis has a whole number of voxels, at least 2.

    Returns
    -------
    Image
        A float32 image.
    """
    shape = np.maximum(2, np.round(image.shape * image.spacing / spacing)).astype(int)
    steps = image.shape / shape
    affine = image.affine @ from_matvec(np.diag(steps), (steps - 1) / 2)
    return SamplingGrid(tuple(shape), affine).resample(image)


def _compute_axis_coordinates(affine: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """Apply an affine whose linear part is diagonal to the indices along each axis of an array of `shape`."""
    return [affine[axis, 3] + affine[axis, axis] * np.arange(size) for axis, size in enumerate(shape)]


def _build_antialiasing_matrix(size: int, step: float) -> np.ndarray:
    """Build the (size, size) Gaussian blur that widens a voxel to `step` voxels: the identity if `step` <= 1."""
    fwhm = float(np.sqrt(max(step**2 - 1, 0)))
    return build_gaussian_matrix(int(size), fwhm / FWHM_PER_SIGMA)
