"""The segmentation network: a light decoder on an encoder's dense features, applied in sliding windows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from brainsweep.config.tasks import DecoderSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.factory import create_dense_network
from brainsweep.utils import hardware
from brainsweep.utils.separable import compute_bounding_box

WINDOW_BATCH_SIZES = {"cpu": 1, "cuda": 4}  # by device type
MIN_DECODER_CHANNELS = 8
INITIAL_LOGIT_OFFSET = -4.0  # masks are small, and from 0 the first epochs would be spent learning that prior
SPATIAL_AXES = (1, 2, 3)  # of a tensor of shape (n_modalities, x, y, z)


class Segmenter(nn.Module):
    """An encoder and a convolutional decoder that predict one mask from a visit's scans.

    The decoder sees only the encoder's features, and never the image itself.

    Parameters
    ----------
    artefacts
        The method that gives the dense encoder, with its pretrained weights.
    modality_count
        The number of scans in a visit. Each is encoded separately, and their features are concatenated.
    settings
        The task's `decoder` settings.

    Attributes
    ----------
    encoder
        The method's dense network. It stays in evaluation mode during training.
    decoder
        The layers that upsample the features to logits.
    offset
        A scalar that is added to every logit.
    """

    def __init__(self, artefacts: Artefacts, modality_count: int, settings: DecoderSettings) -> None:
        super().__init__()
        device = hardware.get_device()
        self.encoder = create_dense_network(artefacts, artefacts.method.get_fold_key(0)).eval().to(device)
        self.settings = settings
        self.precision = artefacts.precision

        with torch.no_grad():
            blank_crop = torch.zeros(1, 1, settings.crop, settings.crop, settings.crop, device=device)
            _, feature_channels, *feature_shape = self.encoder(blank_crop, blank_crop > 0).shape
        upsampling_count = max(1, round(math.log2(settings.crop / min(feature_shape))))
        self.decoder_input_size = math.ceil(settings.crop / 2**upsampling_count)
        decoder = _build_decoder(modality_count * feature_channels, settings.channels, upsampling_count)
        self.decoder = decoder.to(device)
        self.offset = nn.Parameter(torch.tensor(INITIAL_LOGIT_OFFSET, device=device))

    def forward(self, crops: torch.Tensor, background: torch.Tensor) -> torch.Tensor:
        """Compute the logits of a batch of cubic crops.

        Parameters
        ----------
        crops : Tensor of shape (n_crops, n_modalities, size, size, size)
            Crops of volumes that `prepare_volumes` returned.
        background : Tensor of shape (n_modalities,)
            The background intensity of each modality.

        Returns
        -------
        Tensor of shape (n_crops, size, size, size)
        """
        foreground = (crops > background[:, None, None, None]) | self.settings.attend_background
        with hardware.create_autocast(self.precision):
            features = self.encoder(crops.flatten(0, 1)[:, None], foreground.flatten(0, 1)[:, None])
            features = _resize_to_cube(features, self.decoder_input_size)
            logits = self.decoder(features.reshape(len(crops), -1, *features.shape[2:]))
        return _resize_to_cube(logits.float(), crops.shape[-1])[:, 0] + self.offset

    def prepare_volumes(self, volumes: torch.Tensor) -> tuple[torch.Tensor, tuple[slice, ...]]:
        """Convert a visit's volumes to the encoder's intensities, and crop them to their foreground.

        Parameters
        ----------
        volumes : Tensor of shape (n_modalities, x, y, z)
            Preprocessed volumes on one grid.

        Returns
        -------
        prepared_volumes : Tensor of shape (n_modalities, box_x, box_y, box_z)
        bounding_box : tuple of slice
            The voxels of `volumes` that were kept.
        """
        foreground = (volumes > volumes.amin(SPATIAL_AXES, keepdim=True)).any(0)
        bounding_box = compute_bounding_box(foreground)
        prepared_volumes = torch.stack([self.encoder.prepare_volume(volume)[bounding_box] for volume in volumes])
        return prepared_volumes, bounding_box

    @torch.no_grad()
    def predict_prepared(self, prepared_volumes: torch.Tensor) -> torch.Tensor:
        """Return the mask probability of each voxel of the volumes that `prepare_volumes` returned."""
        model = partial(self, background=prepared_volumes.amin(SPATIAL_AXES))
        logits = compute_sliding_window_logits(model, prepared_volumes, self.settings.crop, self.settings.overlap)
        return logits.sigmoid_()

    def predict_probabilities(self, volumes: torch.Tensor) -> torch.Tensor:
        """Predict the mask of one visit.

        Parameters
        ----------
        volumes : Tensor of shape (n_modalities, x, y, z)
            Preprocessed volumes on one grid.

        Returns
        -------
        Tensor of shape (x, y, z)
            The probability that each voxel is in the mask. Outside the foreground's bounding box it is 0.
        """
        prepared_volumes, bounding_box = self.prepare_volumes(volumes)
        probabilities = torch.zeros_like(volumes[0])
        probabilities[bounding_box] = self.predict_prepared(prepared_volumes)
        return probabilities


def compute_sliding_window_logits(
    model: Callable[[torch.Tensor], torch.Tensor], volumes: torch.Tensor, window_size: int, overlap: float
) -> torch.Tensor:
    """Average a model's logits over overlapping cubic windows that cover a volume.

    Parameters
    ----------
    model
        Maps windows of shape (n_windows, n_modalities, size, size, size) to logits without the modality axis.
    volumes : Tensor of shape (n_modalities, x, y, z)
        The input. An axis shorter than `window_size` is padded with each modality's minimum.
    window_size
        The side of a window, in voxels.
    overlap
        The fraction of its side that a window shares with the next, in [0, 1).

    Returns
    -------
    Tensor of shape (x, y, z)
        Each voxel's mean logit over the windows that contain it.
    """
    size_x, size_y, size_z = volumes.shape[1:]
    volumes = pad_volumes(volumes, window_size, volumes.amin(SPATIAL_AXES))
    stride = max(1, int(window_size * (1 - overlap)))
    starts_by_axis = [[*range(0, size - window_size, stride), size - window_size] for size in volumes.shape[1:]]
    windows = [tuple(slice(start, start + window_size) for start in corner) for corner in product(*starts_by_axis)]

    logit_sums = torch.zeros_like(volumes[0])
    batch_size = WINDOW_BATCH_SIZES[volumes.device.type]
    for batch_start in range(0, len(windows), batch_size):
        batch_windows = windows[batch_start : batch_start + batch_size]
        batch_logits = model(torch.stack([volumes[:, *window] for window in batch_windows]))
        for window, logits in zip(batch_windows, batch_logits, strict=True):
            logit_sums[window] += logits

    counts_x, counts_y, counts_z = (_count_covering_windows(starts, window_size) for starts in starts_by_axis)
    mean_logits = logit_sums.div_(counts_x[:, None, None]).div_(counts_y[:, None] * counts_z)
    return mean_logits[:size_x, :size_y, :size_z]


def pad_volumes(volumes: torch.Tensor, min_size: int, fill_values: torch.Tensor) -> torch.Tensor:
    """Pad each spatial axis at its far end, to at least `min_size` voxels.

    Parameters
    ----------
    volumes : Tensor of shape (n_modalities, x, y, z)
        The volumes to pad.
    min_size
        The minimum length of each axis.
    fill_values : Tensor of shape (n_modalities,)
        The value of each volume's added voxels.

    Returns
    -------
    Tensor
        The padded volumes, or `volumes` itself if no axis is too short.
    """
    shape = volumes.shape[1:]
    if min(shape) >= min_size:
        return volumes
    padded_shape = [max(size, min_size) for size in shape]
    padded_volumes = fill_values[:, None, None, None].repeat(1, *padded_shape)
    padded_volumes[:, : shape[0], : shape[1], : shape[2]] = volumes
    return padded_volumes


def _count_covering_windows(starts: Sequence[int], window_size: int) -> torch.Tensor:
    """Return the number of windows that contain each position along one axis."""
    return hardware.to_tensor(np.convolve(np.bincount(starts), np.ones(window_size)))


def _build_decoder(input_channels: int, channels: int, upsampling_count: int) -> nn.Sequential:
    """Build layers that double the resolution `upsampling_count` times, halving the channels, and give one logit."""
    layers = _add_norm_and_activation(nn.Conv3d(input_channels, channels, 1))
    layers += _add_norm_and_activation(nn.Conv3d(channels, channels, 3, padding=1))
    for upsampling_index in range(upsampling_count - 1):
        previous_channels = channels
        channels = max(MIN_DECODER_CHANNELS, channels // 2)
        layers += _add_norm_and_activation(nn.ConvTranspose3d(previous_channels, channels, 2, 2))
        # At half the output's resolution, a 3 × 3 × 3 convolution would cost more than all other layers together.
        if upsampling_index < upsampling_count - 2:
            layers += _add_norm_and_activation(nn.Conv3d(channels, channels, 3, padding=1))
    return nn.Sequential(*layers, nn.ConvTranspose3d(channels, 1, 2, 2, bias=False))


def _add_norm_and_activation(convolution: nn.Conv3d | nn.ConvTranspose3d) -> list[nn.Module]:
    """Return `convolution`, followed by a group normalisation and a GELU."""
    return [convolution, nn.GroupNorm(1, convolution.out_channels), nn.GELU()]


def _resize_to_cube(feature_maps: torch.Tensor, size: int) -> torch.Tensor:
    """Interpolate maps of shape (n, channels, x, y, z) to `size` along each spatial axis."""
    if set(feature_maps.shape[2:]) == {size}:
        return feature_maps
    return F.interpolate(feature_maps, (size,) * 3, mode="trilinear")
