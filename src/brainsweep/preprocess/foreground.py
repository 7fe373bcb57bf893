"""Separate the head from the background of a scan, and locate the brain approximately within it."""

import cc3d
import fill_voids
import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from brainsweep.preprocess.image import Image, create_index_grid
from brainsweep.preprocess.resample import SamplingGrid, coarsen_image
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import apply_gaussian_blur, compute_bounding_box

CRANIUM_RADIUS_MM = 95.0


def compute_head_mask(image: Image, *, include_whole_brain: bool = True) -> torch.Tensor:
    """Compute a head mask: the voxels above Otsu's threshold, with holes filled, reduced to the largest component.

    Parameters
    ----------
    image
        A scan in RAS order.
    include_whole_brain
        Whether to add a rough brain mask with a margin. A single threshold loses brain under a strong bias field, and
        wherever a dark scalp does not enclose the cortex and its fluid.

    Returns
    -------
    Tensor of shape (x, y, z)
        A boolean mask on the voxels of `image`.

    Raises
    ------
    ScanError
        If no voxel is above the threshold.
    """
    mask = image.data > compute_otsu_threshold(hardware.to_numpy(image.data[::2, ::2, ::2]))
    if not mask.any():
        raise ScanError("no foreground was found")
    if include_whole_brain:
        mask |= _estimate_brain_with_margin(image) & ~is_blank(image.data, image)
    box = compute_bounding_box(mask)
    mask[box] = select_largest_component(fill_holes_by_slice(hardware.to_numpy(mask[box])))
    return mask


def compute_otsu_threshold(values: np.ndarray, bin_count: int = 256) -> float:
    """Compute the threshold that maximises the variance between two classes of `values`.

    The values are first clipped at their 1st and 95th percentiles, so that fat and vessels do not form one class.
    """
    values = values.ravel()
    low, high = np.quantile(values, [0.01, 0.95])
    if high == low:
        low = values.min()
        high = values.max()
    counts, edges = np.histogram(values.clip(low, high), bin_count)
    count_below = np.cumsum(counts, dtype=float)[:-1]
    count_above = values.size - count_below
    cumulative_sums = np.cumsum(counts * edges[:-1].astype(float))
    sum_deficit = cumulative_sums[-1] * count_below / values.size - cumulative_sums[:-1]
    between_class_variance = sum_deficit**2 / np.maximum(count_below * count_above, 1)
    return float(edges[1 + between_class_variance.argmax()])


def fill_holes_by_slice(mask: np.ndarray) -> np.ndarray:
    """Fill the holes in every 2D slice of a 3D boolean mask, along each axis in turn.

    The dark skull opens to the air at the ears, the nose and the neck, so it is a hole in a slice but not in 3D.
    """
    for axis in (2, 1, 0):
        planes = np.ascontiguousarray(np.moveaxis(mask, axis, 0))
        filled_planes = np.stack([fill_voids.fill(plane.T).T for plane in planes])
        mask = np.moveaxis(filled_planes, 0, axis)
    return mask


def select_largest_component(mask: np.ndarray) -> torch.Tensor:
    """Return the largest 6-connected component of a 3D boolean mask, on the current device. It may be empty."""
    labels = cc3d.connected_components(mask, connectivity=6)
    component_sizes = cc3d.statistics(labels, no_slice_conversion=True)["voxel_counts"][1:]
    largest_label = 1 + int(component_sizes.argmax()) if component_sizes.size else 1
    return torch.from_numpy(labels == largest_label).to(hardware.get_device())


def is_blank(values: torch.Tensor, scan: Image) -> torch.Tensor:
    """Return, for each of `values` taken from `scan`, whether it is 0 or the scan's minimum, as erased voxels are.

    The minimum is taken over every fourth voxel along each axis, and any lower value is blank too.
    """
    minimum = float(scan.data[::4, ::4, ::4].amin())
    return (values == 0) | (values <= minimum + 1e-6 * abs(minimum))


def estimate_brain_centres(mask: Image) -> np.ndarray:
    """Estimate candidate positions of the brain's centre from a mask of the head or the brain.

    A neck pulls the centre of mass down, so the centres of up to two of the mask's deepest regions come before it.

    Parameters
    ----------
    mask
        A boolean mask.

    Returns
    -------
    ndarray of shape (candidates, 3)
        World positions in mm, the most likely first.
    """
    coarse_mask = coarsen_image(mask.with_data(mask.data.float()), 6.0)
    solid = np.pad(hardware.to_numpy(coarse_mask.data) > 0.5 * float(coarse_mask.data.amax()), 1)
    solid = ndimage.binary_closing(np.pad(solid, 2), iterations=2)[2:-2, 2:-2, 2:-2]
    depth_mm = ndimage.distance_transform_edt(solid, sampling=coarse_mask.spacing)

    core_labels, core_count = ndimage.label(depth_mm > 0.8 * depth_mm.max())
    core_sizes = np.bincount(core_labels.ravel())[1:]
    largest_labels = 1 + np.argsort(-core_sizes, kind="stable")[: min(core_count, 2)]
    padded_indices = [*ndimage.center_of_mass(depth_mm, core_labels, largest_labels), ndimage.center_of_mass(solid)]
    return apply_affine(coarse_mask.affine, np.array(padded_indices) - 1)


def select_cranium(head_mask: Image) -> Image:
    """Return the part of a head mask around the brain, at 2 mm. It moves rigidly, unlike the neck and the jaw."""
    coarse_mask = coarsen_image(head_mask.with_data(head_mask.data.float()), 2.0)
    centre = estimate_brain_centres(head_mask)[0]
    is_near_centre = np.linalg.norm(coarse_mask.compute_voxel_positions() - centre, axis=-1) < CRANIUM_RADIUS_MM
    return coarse_mask.with_data(coarse_mask.data * hardware.to_tensor(is_near_centre) > 0.5)


def _estimate_brain_with_margin(image: Image) -> torch.Tensor:
    """Return a rough boolean mask of the brain and about 13 mm around it, on the voxels of `image`."""
    thumbnail = _create_thumbnail(image)
    solid = _find_solid_tissue(thumbnail)
    if solid.any():
        # A neck may be solid too, so only tissue within 100 mm of the centre of the top 100 mm is kept.
        positions = hardware.to_numpy(solid.nonzero()) * thumbnail.spacing
        heights = positions[:, 2]
        centre = positions[heights > heights.max() - 100].mean(0)
        offsets = create_index_grid(thumbnail.data.shape) * thumbnail.spacing - centre
        solid &= hardware.to_tensor(np.linalg.norm(offsets, axis=-1)) < 100
    blurred_mask = thumbnail.with_data(apply_gaussian_blur(solid, 8.0 / thumbnail.spacing))
    return SamplingGrid.from_image(image).resample(blurred_mask).data > 0.05


def _create_thumbnail(image: Image) -> Image:
    """Resample the image to 4 mm. Subsampling it to about 2 mm first saves most of the time."""
    x_stride, y_stride, z_stride = np.maximum(1, 2.01 // image.spacing).astype(int).tolist()
    data = image.data[::x_stride, ::y_stride, ::z_stride]
    return coarsen_image(Image(data, image.affine @ np.diag([x_stride, y_stride, z_stride, 1])), 4.0)


def _find_solid_tissue(thumbnail: Image) -> torch.Tensor:
    """Return a mask of the largest thick mass of tissue, which contains the brain. The threshold is local."""
    voxels = hardware.to_numpy(thumbnail.data)
    threshold = compute_otsu_threshold(voxels)
    dark_values = voxels[(voxels < threshold) & (voxels > voxels.min())]
    air_intensity = float(np.quantile(dark_values, 0.25) if dark_values.size else voxels.min())
    signal = thumbnail.data - air_intensity
    is_body = signal > (threshold - air_intensity) / 6

    window_sigmas = 12.0 / thumbnail.spacing
    local_sum = apply_gaussian_blur(signal * is_body, window_sigmas)
    local_mean = local_sum / apply_gaussian_blur(is_body, window_sigmas).clamp(min=1e-6)
    is_bright = is_body & (signal > 0.7 * local_mean)
    is_thick = apply_gaussian_blur(is_bright, 4.5 / thumbnail.spacing) > 0.8
    return select_largest_component(hardware.to_numpy(is_thick))
