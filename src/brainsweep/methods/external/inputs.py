"""Conversion of a preprocessed volume to the input format that an external encoder was trained on."""

import numpy as np
import torch
import torch.nn.functional as F

from brainsweep.config.methods.external import InputSettings
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import compute_bounding_box


def convert_volume(volume: torch.Tensor, settings: InputSettings) -> torch.Tensor:
    """Crop, resize and normalise a whole volume.

    Parameters
    ----------
    volume : Tensor of shape (size, size, size)
        The intensities, in RAS order, with the background at the minimum.
    settings
        The encoder's input format.

    Returns
    -------
    Tensor of shape (1, X, Y, Z)
        The volume, still in RAS order and with one channel. `arrange_axes` completes the conversion.
    """
    volume = volume - volume.amin()  # a background of zero stays exactly constant under interpolation
    if settings.crop:
        volume = volume[compute_bounding_box(volume > 0)]
    resized = resize_volumes(volume[None, None], settings)[0, 0]
    return normalise_intensities(resized, settings)[None]


def resize_volumes(volumes: torch.Tensor, settings: InputSettings) -> torch.Tensor:
    """Resize (batch, 1, X, Y, Z) volumes to `settings.shape` by trilinear interpolation, if a shape is set."""
    if settings.shape is None:
        return volumes
    return F.interpolate(volumes, settings.shape, mode="trilinear")


def normalise_intensities(volume: torch.Tensor, settings: InputSettings) -> torch.Tensor:
    """Standardise a volume's foreground, or map its percentiles to a range, as `settings.intensity` specifies.

    Standardisation sets the background to zero. The percentiles are those of all voxels, including the background, and
    values beyond them are clipped.

    Raises
    ------
    ScanError
        If the two percentiles are equal.
    """
    if settings.intensity == "zscore":
        foreground = volume > volume.amin()
        std, mean = torch.std_mean(volume[foreground], correction=0)
        return (volume - mean) / std * foreground
    low, high = np.percentile(hardware.to_numpy(volume), settings.percentiles).tolist()
    if high <= low:
        raise ScanError(f"its percentiles {settings.percentiles} are equal")
    lower_bound, upper_bound = settings.bounds
    return ((volume - low) / (high - low)).clamp(0, 1) * (upper_bound - lower_bound) + lower_bound


def arrange_axes(volumes: torch.Tensor, settings: InputSettings) -> torch.Tensor:
    """Give (batch, 1, R, A, S) volumes the encoder's order of spatial axes and its number of channels."""
    spatial_dimensions = [2 + axis for axis in settings.axes]
    return volumes.permute(0, 1, *spatial_dimensions).repeat(1, settings.channels, 1, 1, 1)


def restore_axis_order(maps: torch.Tensor, axis_order: tuple[int, int, int]) -> torch.Tensor:
    """Undo the permutation `axis_order` of the spatial axes of (batch, channels, x, y, z) maps."""
    spatial_dimensions = [2 + axis_order.index(axis) for axis in range(3)]
    return maps.permute(0, 1, *spatial_dimensions)
