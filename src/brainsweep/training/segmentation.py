"""Training a `Segmenter` on random crops, and scoring its masks.

A *training pair* is one case's prepared volumes and mask. It is stored as a safetensors file, so that a crop can be
read without the rest.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.training.decoder import SPATIAL_AXES, Segmenter, pad_volumes
from brainsweep.training.supervised import (
    ParameterGroup,
    StepLosses,
    SupervisedConfig,
    SupervisedObjective,
    ValidationResult,
)
from brainsweep.utils import hardware, store
from brainsweep.utils.folds import sample_evenly
from brainsweep.utils.store import Arrays

MAX_POSITIVE_VOXELS = 2048  # of a mask, stored as the candidate locations of positive crops
EPOCH_TIE_BREAK = 1e-9  # while no voxel passes the threshold, Dice is constant, and this selects the latest epoch


class MaskOverlap(NamedTuple):
    """The Dice coefficient and the intersection over union of two masks."""

    dice: float
    iou: float


class CropRequest(NamedTuple):
    """The random choices that define one training crop.

    Attributes
    ----------
    pair_path
        The training pair's file.
    size
        The side of the crop, in voxels.
    is_positive
        Whether the crop must contain a voxel of the mask, if the mask has any.
    uniform_draws : ndarray of shape (4,)
        Values in [0, 1). The first three set the position along each axis, and the last selects the mask voxel.
    """

    pair_path: Path
    size: int
    is_positive: bool
    uniform_draws: np.ndarray


class TrainingCrop(NamedTuple):
    """One crop of a training pair, as a batch of one on the device.

    Attributes
    ----------
    images : Tensor of shape (1, n_modalities, size, size, size)
    background : Tensor of shape (n_modalities,)
        The background intensity of each modality.
    mask : Tensor of shape (1, size, size, size), float32
    """

    images: torch.Tensor
    background: torch.Tensor
    mask: torch.Tensor


class SegmentationObjective(SupervisedObjective[Segmenter]):
    """The loss of a `Segmenter` on one random crop of each training case per epoch.

    The validation error is minus the mean Dice coefficient of whole volumes.

    Parameters
    ----------
    model
        The network to train.
    training_paths, validation_paths
        The files of the training pairs, as `build_training_pair` makes them.
    """

    def __init__(self, model: Segmenter, training_paths: Sequence[Path], validation_paths: Sequence[Path]) -> None:
        settings = model.settings
        self.model = model
        self.training_paths = training_paths
        self.validation_paths = validation_paths
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.config = SupervisedConfig(
            parameter_groups=[ParameterGroup(parameters, settings.learning_rate)],
            max_epochs=settings.epochs,
            weight_decay=settings.weight_decay,
            max_gradient_norm=settings.clip,
        )

    @override
    def iterate_steps(self, epoch: int, rng: np.random.Generator) -> Iterator[StepLosses]:
        settings = self.model.settings
        requests = []
        for index in rng.permutation(len(self.training_paths)).tolist():
            is_positive = rng.random() < settings.positive_share
            requests.append(CropRequest(self.training_paths[index], settings.crop, is_positive, rng.random(4)))
        for crop in self.prefetch(load_crop, requests):
            logits = self.model(crop.images, crop.background)
            yield [compute_segmentation_loss(logits, crop.mask)]

    @override
    def validate(self, epoch: int) -> ValidationResult:
        dice_scores = []
        for pair in self.prefetch(store.load_arrays, self.validation_paths):
            probabilities = self.model.predict_prepared(hardware.to_tensor(pair["images"]))
            predicted_mask = probabilities >= self.model.settings.threshold
            true_mask = hardware.to_tensor(pair["mask"]) > 0
            dice_scores.append(compute_overlap(predicted_mask, true_mask).dice)
        error = -float(np.mean(dice_scores)) - EPOCH_TIE_BREAK * epoch
        return ValidationResult(error, fitted_arrays={})


def stack_modalities(volumes: Sequence[Image]) -> torch.Tensor:
    """Resample a visit's volumes onto the grid of the first, and stack them.

    Parameters
    ----------
    volumes
        The preprocessed volume of each modality.

    Returns
    -------
    Tensor of shape (n_modalities, x, y, z)
        Voxels outside a volume's field of view have that volume's minimum.
    """
    grid = SamplingGrid.from_image(volumes[0])
    resampled_volumes = [volumes[0].data]
    for volume in volumes[1:]:
        background = volume.data.amin()
        resampled = grid.resample(volume.with_data(volume.data - background))
        resampled_volumes.append(resampled.data + background)
    return torch.stack(resampled_volumes)


def build_training_pair(model: Segmenter, volumes: torch.Tensor, mask: torch.Tensor) -> Arrays:
    """Prepare one case for training.

    Parameters
    ----------
    model
        The network, whose encoder determines the intensity scale.
    volumes : Tensor of shape (n_modalities, x, y, z)
        The result of `stack_modalities`.
    mask : Tensor of shape (x, y, z), bool
        The true mask, on the same grid.

    Returns
    -------
    Arrays
        "images" and "mask", both cropped to the foreground; "background", the minimum of each modality; and
        "positives", the indices of up to `MAX_POSITIVE_VOXELS` mask voxels, of shape (n_voxels, 3).
    """
    images, bounding_box = model.prepare_volumes(volumes)
    cropped_mask = hardware.to_numpy(mask[bounding_box])
    positive_voxels = np.argwhere(cropped_mask)
    sampled_indices = sample_evenly(range(len(positive_voxels)), min(len(positive_voxels), MAX_POSITIVE_VOXELS))
    return {
        "images": hardware.to_numpy(images),
        "background": hardware.to_numpy(images.amin(SPATIAL_AXES)),
        "mask": cropped_mask,
        "positives": positive_voxels[sampled_indices],
    }


def load_crop(request: CropRequest) -> TrainingCrop:
    """Read one crop from a training pair's file. An axis shorter than the crop is padded with background."""
    size = request.size
    with safe_open(request.pair_path, "pt") as pair:
        min_corner = np.zeros(3, int)
        max_corner = np.maximum(np.array(pair.get_slice("mask").get_shape()) - size, 0)
        if request.is_positive:
            positive_voxels = pair.get_tensor("positives").numpy()
            if len(positive_voxels):
                # The voxel is to lie in the central half of the crop, as far as the volume's bounds allow.
                voxel = positive_voxels[int(request.uniform_draws[3] * len(positive_voxels))]
                corner_limits = np.stack([voxel - 3 * size // 4, voxel - size // 4])
                min_corner, max_corner = corner_limits.clip(min_corner, max_corner)
        corner = (min_corner + request.uniform_draws[:3] * (max_corner - min_corner + 1)).astype(int)
        window = [slice(start, start + size) for start in corner.tolist()]

        background = pair.get_tensor("background")
        images = pad_volumes(pair.get_slice("images")[:, *window], size, background)
        mask = pad_volumes(pair.get_slice("mask")[*window][None].float(), size, torch.zeros(1))
    device = hardware.get_device()
    return TrainingCrop(images[None].to(device), background.to(device), mask.to(device))


def compute_segmentation_loss(logits: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return the soft Dice loss plus the binary cross-entropy, for `logits` and a float `mask` of the same shape."""
    probabilities = logits.sigmoid()
    soft_dice = (2 * (probabilities * mask).sum() + 1) / (probabilities.sum() + mask.sum() + 1)
    return 1 - soft_dice + F.binary_cross_entropy_with_logits(logits, mask)


def compute_overlap(predicted_mask: torch.Tensor, true_mask: torch.Tensor) -> MaskOverlap:
    """Compute the agreement of two masks.

    Parameters
    ----------
    predicted_mask, true_mask : Tensor, bool
        Masks of the same shape.

    Returns
    -------
    MaskOverlap
        Both scores are 1 if both masks are empty.
    """
    intersection = int((predicted_mask & true_mask).count_nonzero())
    total = int(predicted_mask.count_nonzero() + true_mask.count_nonzero())
    if total == 0:
        return MaskOverlap(dice=1.0, iou=1.0)
    return MaskOverlap(dice=2 * intersection / total, iou=intersection / (total - intersection))
