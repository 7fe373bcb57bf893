"""Repair the faults in a scan's intensities that would mislead every later step."""

import numpy as np
import torch

from brainsweep.preprocess.foreground import fill_holes_by_slice, select_largest_component
from brainsweep.preprocess.image import Image
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_gaussian_blur

HOT_VOXEL_RATIO = 5.0  # a hot voxel is this many times brighter than both bright tissue and its own neighbours
# The typical difference between neighbours above which a region is noise, as a fraction of the intensity range.
# Uniform noise has 1/3, and ordinary air about 0.01.
NOISE_ROUGHNESS_THRESHOLD = 0.15
MIN_NOISY_FRACTION = 0.15  # of the field of view


def repair_intensities(scan: Image) -> tuple[Image, dict[str, int | bool]]:
    """Repair integer overflow, hot voxels and a noise-filled background. A scan with none of them is unchanged.

    Parameters
    ----------
    scan
        A raw scan in RAS order, which is not modified.

    Returns
    -------
    scan : Image
        The repaired scan.
    metrics : dict
        The counts "wrapped_voxels" and "hot_voxels", and the boolean "noisy_air".
    """
    data, wrapped_count = _unwrap_overflow(scan.data)
    data, hot_count = _replace_hot_voxels(data)
    scan = scan.with_data(data)
    has_noisy_air = _has_noisy_air(data)
    if has_noisy_air:
        scan = _remove_noisy_air(scan)
    return scan, {"wrapped_voxels": wrapped_count, "hot_voxels": hot_count, "noisy_air": has_noisy_air}


def _unwrap_overflow(data: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Restore unsigned values that were stored as signed integers. Return the data and the number of changed voxels.

    Such values jump from the top of the range to its bottom, whereas truly signed values change sign near zero.
    """
    minimum, maximum = map(float, data.aminmax())
    is_range_symmetric = 0.8 * maximum < -minimum < 1.25 * maximum
    if not is_range_symmetric:
        return data, 0
    period = 2 * max(-minimum, maximum)
    is_negative = data < 0
    mean_jump_at_sign_change = data.diff().abs()[is_negative.diff()].mean()  # NaN if the sign never changes
    if not mean_jump_at_sign_change > period / 2:
        return data, 0
    if 0.9 * 2**16 < period <= 2**16:  # int16 with no slope, whose period is known exactly
        period = 2**16
    return data + period * is_negative, int(is_negative.count_nonzero())


def _replace_hot_voxels(data: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Replace isolated, very bright voxels with the median of their six neighbours. Return the data and their count."""
    dark, bright = np.quantile(hardware.to_numpy(data[::4, ::4, ::4]), [0.01, 0.97]).tolist()
    threshold = dark + HOT_VOXEL_RATIO * (bright - dark)
    if bright == dark or data.amax() <= threshold:
        return data, 0

    indices = (data > threshold).nonzero()  # (candidates, 3)
    unit_offsets = torch.eye(3, dtype=torch.long, device=data.device)
    neighbour_indices = indices[:, None] + torch.cat([unit_offsets, -unit_offsets])
    neighbour_indices = neighbour_indices.clamp(min=0).minimum(indices.new_tensor(data.shape) - 1)
    neighbour_medians = data[neighbour_indices.unbind(-1)].median(-1).values

    exceeds_neighbours = data[indices.unbind(-1)] - dark > HOT_VOXEL_RATIO * (neighbour_medians - dark)
    has_normal_neighbours = neighbour_medians <= bright + (bright - dark)
    is_hot = exceeds_neighbours & has_normal_neighbours
    return data.index_put(indices[is_hot].unbind(-1), neighbour_medians[is_hot]), int(is_hot.count_nonzero())


def _has_noisy_air(data: torch.Tensor) -> bool:
    """Return whether much of the image is noise that spans the whole intensity range, as the air of an MP2RAGE is."""
    lines_by_axis = [data.movedim(axis, -1)[2::8, 2::8] for axis in range(3)]
    low, high = np.quantile(hardware.to_numpy(lines_by_axis[2]), [0.01, 0.99]).tolist()
    for lines in lines_by_axis:
        differences = lines.diff().abs()
        window_length = min(differences.shape[-1], 15)
        window_medians = differences.unfold(-1, window_length, 4).median(-1).values  # which an edge does not affect
        noisy_fraction = (window_medians > NOISE_ROUGHNESS_THRESHOLD * (high - low)).float().mean()
        if noisy_fraction < MIN_NOISY_FRACTION:
            return False
    return True


def _remove_noisy_air(scan: Image) -> Image:
    """Set the voxels outside the head to the scan's minimum. The head is the largest smooth region.

    If there is no smooth region, `scan` is returned unchanged.
    """
    data = scan.data
    sigmas = np.maximum(2.0 / scan.spacing, 1.2)
    roughness = _compute_roughness(data, sigmas)
    air_roughness = float(roughness[roughness > NOISE_ROUGHNESS_THRESHOLD].median())
    is_varying = apply_gaussian_blur(data != data.roll(1, 2), sigmas) > 0.5  # excludes padding, which is smooth too
    is_smooth = (roughness < 0.7 * air_roughness) & is_varying
    is_mostly_smooth = apply_gaussian_blur(is_smooth, sigmas) > 0.5
    head_mask = hardware.to_numpy(select_largest_component(hardware.to_numpy(is_mostly_smooth)))
    if not head_mask.any():
        return scan
    # The skull is noise too. Closing the mask over it keeps the scalp and the brain in one piece.
    closed_mask = apply_gaussian_blur(hardware.to_tensor(fill_holes_by_slice(head_mask)), 4.0 / scan.spacing) > 0.3
    return scan.with_data(torch.where(closed_mask, data, data.amin()))


def _compute_roughness(data: torch.Tensor, sigmas: np.ndarray) -> torch.Tensor:
    """Compute the local mean difference between neighbours, relative to the intensity range. `sigmas` are in voxels.

    Each voxel takes the value of its smoothest axis, because an edge is smooth along itself.
    """
    low, high = np.quantile(hardware.to_numpy(data[::2, ::2, ::2]), [0.01, 0.99]).tolist()
    roughness = torch.full_like(data, torch.inf)
    for axis in range(3):
        backward_differences = data.diff(dim=axis, prepend=data.narrow(axis, 1, 1)).abs()
        forward_differences = data.diff(dim=axis, append=data.narrow(axis, -2, 1)).abs()
        axis_roughness = apply_gaussian_blur(backward_differences + forward_differences, sigmas) / (2 * (high - low))
        roughness = roughness.minimum(axis_roughness)
    return roughness
