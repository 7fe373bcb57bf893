"""The `tissue` method: smoothed maps of nine intensity bands, from fluid to white matter.

The maps amount to a histogram of each neighbourhood. Unlike a local mean, a histogram distinguishes thinner cortex
from darker white matter.
"""

from typing import override

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from brainsweep.config.methods.classical import TissueSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.pooling import (
    COMMON_RESOLUTION_MM,
    build_pooling_matrix,
    compute_smoothing_variances,
    shrink_asymmetry,
)
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import apply_along_axes, build_interpolation_matrix

BAND_CENTRES = np.linspace(-1, 0.6, 9)  # relative to the foreground's median, in units of its 10–90 % range
REGION_SIGMA_MM = 14.0  # the scale of the regional contrast that the robust maps subtract
BRIGHTNESS_SIGMA_MM = 7.0  # wide enough to reach white matter from anywhere in the cortex
# Voxels below this fraction of the local brightness are ignored, because a brain mask may or may not include them.
FLUID_THRESHOLD = 0.25


class TissueMethod(StatelessMethod[TissueSettings]):
    """The method that maps the local fraction of each intensity band. Its features have the shape (band, x, y, z)."""

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        compute_maps = _compute_robust_maps if self.settings.robust else _compute_plain_maps
        return compute_maps(volume, artefacts.preprocessing.spacing, self.settings.spacing)


def _compute_plain_maps(volume: Volume, voxel_mm: float, map_spacing_mm: float) -> np.ndarray:
    """Compute the band maps of the volume's own intensities, subsampled to about `COMMON_RESOLUTION_MM`."""
    stride = max(1, int(COMMON_RESOLUTION_MM / voxel_mm))
    subsampled = volume.data[::stride, ::stride, ::stride]
    foreground = subsampled > volume.data.amin()
    return _compute_band_maps(subsampled, foreground, map_spacing_mm / (stride * voxel_mm))


def _compute_robust_maps(volume: Volume, voxel_mm: float, map_spacing_mm: float) -> np.ndarray:
    """Compute band maps that are insensitive to the scan's resolution, shading and regional contrast."""
    working_spacing_mm = max(COMMON_RESOLUTION_MM, voxel_mm)
    sigmas = np.sqrt(1 + compute_smoothing_variances(volume.sidecar["voxel_mm"])) / voxel_mm
    step = working_spacing_mm / voxel_mm
    matrices = [build_pooling_matrix(len(volume.data), step, sigma) for sigma in sigmas.tolist()]
    smoothed = apply_along_axes(volume.data - volume.data.amin(), matrices)
    relative = _divide_by_local_brightness(smoothed, BRIGHTNESS_SIGMA_MM / working_spacing_mm)
    fractions = _compute_band_maps(relative, relative > FLUID_THRESHOLD, map_spacing_mm / working_spacing_mm)
    maps = np.sqrt(shrink_asymmetry(fractions))  # the square root stabilises the fractions' variances
    # The field strength and the transmit field change the contrast of whole regions, so regional means are removed.
    return maps - gaussian_filter(maps, REGION_SIGMA_MM / map_spacing_mm, axes=(1, 2, 3))


def _divide_by_local_brightness(values: torch.Tensor, sigma: float) -> torch.Tensor:
    """Divide a cubic volume by its local mean within `sigma` voxels, weighted towards the brightest tissue.

    The shading that N4 leaves differs between two scans of one subject about as much as two subjects' anatomy does.
    """
    size = len(values)
    values = values / values[values > values.mean()].mean()
    # The local mean is smooth, so it is computed at half the resolution.
    downsampling = build_pooling_matrix(size, 2, sigma)
    coarse_size = len(downsampling)
    coarse_positions = (np.arange(size) - (size - 1) / 2) / 2 + (coarse_size - 1) / 2
    upsampling = hardware.to_tensor(build_interpolation_matrix(coarse_size, coarse_positions))
    for _ in range(2):
        weights = values**3
        local_sums = apply_along_axes(torch.stack([weights * values, weights]), [downsampling] * 3) + 1e-6
        weighted_sum, weight_sum = local_sums
        local_mean = apply_along_axes(weighted_sum / weight_sum, [upsampling] * 3).clamp_(min=0.2)
        values = values / local_mean
    return values


def _compute_band_maps(values: torch.Tensor, foreground: torch.Tensor, step: float) -> np.ndarray:
    """Compute each band's smoothed membership map, of shape (band, x, y, z), at points `step` voxels apart.

    A band is a range of standardised intensities around one of `BAND_CENTRES`. Raise `ScanError` if the foreground's
    10th and 90th percentiles are equal.
    """
    low, median, high = np.quantile(hardware.to_numpy(values[foreground]), [0.1, 0.5, 0.9]).tolist()
    if high <= low:
        raise ScanError("its foreground is nearly constant")
    standardised = (values - median) / (high - low)
    distances = (standardised - hardware.to_tensor(BAND_CENTRES)[:, None, None, None]).abs_()
    # Membership falls linearly from 1 at a band's centre to 0 at the neighbouring centres.
    band_width = float(BAND_CENTRES[1] - BAND_CENTRES[0])
    memberships = distances.div_(-band_width).add_(1).clamp_(min=0).mul_(foreground)
    pooling = build_pooling_matrix(len(values), step, step / 2)
    return hardware.to_numpy(apply_along_axes(memberships, [pooling] * 3))
