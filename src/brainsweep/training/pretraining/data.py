"""Batches of masked volumes for pretraining.

A volume is stored as its *tokens*: the voxels of its foreground patches. A *patch index* is a patch's row-major
position in the volume's cubic grid of patches. A *sample* is one volume under one mask.

A sample's volume, augmentation and mask depend only on the seed and the sample's number. So there is no sampler state
to save, and neither the number of processes nor a resumption changes the training data.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from brainsweep.config.methods.vit import PretrainingSettings
from brainsweep.methods.vit.attention import Packing
from brainsweep.methods.vit.tokens import PATCH_INDICES_KEY, TOKEN_BITS_KEY, assemble_volume, tokenise
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError

PADDING_MULTIPLE = 256  # of a padded batch's counts of visible and of hidden tokens
MIN_PATCHES_PER_BLOCK = 4
MAX_BLOCK_STRETCH = 1.5  # the greatest factor by which a mask block is stretched or shrunk along an axis


@dataclass(frozen=True)
class MaskedBatch:
    """The tokens of several masked volumes, concatenated, on the device.

    Attributes
    ----------
    tokens : Tensor of shape (n_tokens, patch_size**3), float32
        The voxels of every volume's foreground patches.
    patch_indices : Tensor of shape (n_tokens,)
        The patch index of each token in its own volume.
    visible_indices : Tensor of shape (n_visible,)
        The rows of `tokens` that the encoder sees.
    hidden_indices : Tensor of shape (n_hidden,)
        The rows of `tokens` to predict.
    loss_weights : Tensor of shape (n_hidden,)
        The weight of each hidden token in the loss. They sum to 1 in each volume, and to 0 in a padding volume.
    packing
        The volumes' boundaries among all tokens.
    visible_packing
        The volumes' boundaries among the visible tokens.
    """

    tokens: torch.Tensor
    patch_indices: torch.Tensor
    visible_indices: torch.Tensor
    hidden_indices: torch.Tensor
    loss_weights: torch.Tensor
    packing: Packing
    visible_packing: Packing

    @property
    def lengths(self) -> list[int]:
        """The token count of each volume."""
        return self.packing.lengths


class MaskedVolume(NamedTuple):
    """One sample, before it is collated into a batch.

    Attributes
    ----------
    tokens : Tensor of shape (n_tokens, patch_size**3), bfloat16
        The foreground patches, on the device.
    patch_indices : ndarray of shape (n_tokens,)
    is_hidden : ndarray of shape (n_tokens,), bool
    loss_weight
        1 for a real volume, and 0 for padding.
    """

    tokens: torch.Tensor
    patch_indices: np.ndarray
    is_hidden: np.ndarray
    loss_weight: float = 1.0


class BatchLoader:
    """A loader of masked batches from a corpus's token files.

    Parameters
    ----------
    token_paths
        The token file of each volume.
    settings
        The method's settings, of which the patch size, masking, augmentation and seed are used.
    volume_size
        The side of a preprocessed volume, in voxels.

    Attributes
    ----------
    grid_size
        The number of patches along each axis of a volume.
    """

    def __init__(self, token_paths: Sequence[Path], settings: PretrainingSettings, volume_size: int) -> None:
        self.token_paths = token_paths
        self.settings = settings
        self.grid_size = volume_size // settings.patch

    def load_batch(self, samples: Sequence[int], *, mirrored: bool = False, padded: bool = False) -> MaskedBatch:
        """Load, augment and mask some samples.

        Parameters
        ----------
        samples
            The sample numbers. Sample n is the (n mod N)th volume of the (n div N)th shuffled pass over the N volumes.
        mirrored
            Whether to mirror every volume. With the `augment` setting, each is mirrored at random instead.
        padded
            Whether to append a blank volume of zero weight, so that batches have only a few distinct shapes.

        Returns
        -------
        MaskedBatch
        """
        volumes = [self._load_sample(sample, mirrored) for sample in samples]
        if padded:
            volumes.append(_create_padding_volume(volumes))
        return _collate_volumes(volumes)

    def _load_sample(self, sample: int, mirrored: bool) -> MaskedVolume:
        """Load, augment and mask the volume of sample number `sample`."""
        settings = self.settings
        volume_count = len(self.token_paths)
        epoch, position = divmod(sample, volume_count)
        volume_index = _shuffle_indices(settings.seed, epoch, volume_count)[position]
        stored_tensors = load_file(self.token_paths[volume_index])
        tokens = _move_to_device(stored_tensors[TOKEN_BITS_KEY]).view(torch.bfloat16)
        patch_indices = stored_tensors[PATCH_INDICES_KEY]

        rng = np.random.default_rng([settings.seed, 1, sample])
        if mirrored or settings.augment:
            tokens, patch_indices = self._augment_volume(tokens, _move_to_device(patch_indices), mirrored, rng)
        index_array = hardware.to_numpy(patch_indices)
        is_hidden = draw_block_mask(index_array, self.grid_size, settings.mask_ratio, settings.mask_blocks, rng)
        return MaskedVolume(tokens, index_array, is_hidden)

    def _augment_volume(
        self, tokens: torch.Tensor, patch_indices: torch.Tensor, mirrored: bool, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Mirror and shift a volume, so that a patch's index no longer determines its content.

        With `settings.augment`, the shift and the mirroring are random and `mirrored` is ignored. Otherwise there is no
        shift. Return the new tokens and patch indices, or the original ones if fewer than two tokens would remain.
        """
        background = tokens.amin()
        volume = assemble_volume(tokens, patch_indices, self.grid_size, background)
        if self.settings.augment:
            mirrored = rng.random() < 0.5
            max_shift = self.settings.patch // 2
            padding = []
            for shift in rng.integers(-max_shift, max_shift + 1, 3).tolist():
                padding += [shift, -shift]
            volume = F.pad(volume, padding, value=float(background))
        if mirrored:
            volume = volume.flip(0)
        with suppress(ScanError):  # a volume of very few patches can lose them, and is then left unaugmented
            tokens, patch_indices = tokenise(volume, self.settings.patch)
        return tokens, patch_indices


def draw_block_mask(
    patch_indices: np.ndarray, grid_size: int, mask_ratio: float, max_block_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Select the patches to hide, as a few contiguous blocks.

    Each block is a box of random proportions. It grows around a random visible patch until it hides an equal part of
    the total.

    Parameters
    ----------
    patch_indices : ndarray of shape (n_patches,)
        The patch indices of a volume's foreground.
    grid_size
        The number of patches along each axis of the volume.
    mask_ratio
        The fraction of the patches to hide. At least one patch is hidden, and at least one stays visible.
    max_block_count
        The number of blocks. It is reduced if a block would have fewer than `MIN_PATCHES_PER_BLOCK` patches.
    rng
        The source of the blocks' centres and proportions.

    Returns
    -------
    ndarray of shape (n_patches,), bool
        True for a hidden patch.
    """
    patch_count = len(patch_indices)
    coordinates = np.column_stack(np.unravel_index(patch_indices, (grid_size,) * 3))
    hidden_count = int(np.clip(round(mask_ratio * patch_count), 1, patch_count - 1))
    block_count = max(1, min(max_block_count, hidden_count // MIN_PATCHES_PER_BLOCK))
    block_sizes = np.diff(np.arange(block_count + 1) * hidden_count // block_count)

    is_hidden = np.zeros(patch_count, bool)
    for block_size in block_sizes:
        visible_indices = np.flatnonzero(~is_hidden)
        centre = coordinates[rng.choice(visible_indices)]
        axis_scales = MAX_BLOCK_STRETCH ** rng.uniform(-1, 1, 3)
        offsets = (coordinates[visible_indices] - centre) * axis_scales
        # The Chebyshev distance gives the box, and the Euclidean distance breaks ties on its surface.
        nearest_first = np.lexsort((np.square(offsets).sum(axis=1), np.abs(offsets).max(axis=1)))
        is_hidden[visible_indices[nearest_first[:block_size]]] = True
    return is_hidden


def _create_padding_volume(volumes: Sequence[MaskedVolume]) -> MaskedVolume:
    """Create a blank volume that raises the visible and the hidden token counts to multiples of `PADDING_MULTIPLE`.

    A count that is already a multiple increases by `PADDING_MULTIPLE`, so the volume always has tokens of both kinds.
    """
    is_hidden = np.concatenate([volume.is_hidden for volume in volumes])
    visible_count, hidden_count = PADDING_MULTIPLE - np.bincount(is_hidden) % PADDING_MULTIPLE
    token_count = int(visible_count + hidden_count)
    return MaskedVolume(
        tokens=volumes[0].tokens.new_zeros(token_count, volumes[0].tokens.shape[1]),
        patch_indices=np.zeros(token_count, int),
        is_hidden=np.arange(token_count) >= visible_count,
        loss_weight=0.0,
    )


def _collate_volumes(volumes: Sequence[MaskedVolume]) -> MaskedBatch:
    """Concatenate masked volumes into one batch."""
    patch_indices = np.concatenate([volume.patch_indices for volume in volumes])
    is_hidden = np.concatenate([volume.is_hidden for volume in volumes])
    lengths = np.array([len(volume.is_hidden) for volume in volumes])
    hidden_counts = np.array([volume.is_hidden.sum() for volume in volumes])
    token_weights = np.array([volume.loss_weight for volume in volumes]) / hidden_counts
    return MaskedBatch(
        tokens=torch.cat([volume.tokens for volume in volumes]).float(),
        patch_indices=_move_to_device(torch.from_numpy(patch_indices)),
        visible_indices=_move_to_device(torch.from_numpy(np.flatnonzero(~is_hidden))),
        hidden_indices=_move_to_device(torch.from_numpy(np.flatnonzero(is_hidden))),
        loss_weights=hardware.to_tensor(token_weights.repeat(hidden_counts)),
        packing=Packing.from_lengths(lengths.tolist()),
        visible_packing=Packing.from_lengths((lengths - hidden_counts).tolist()),
    )


def _move_to_device(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a CPU tensor to the GPU asynchronously, if there is one."""
    device = hardware.get_device()
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


@lru_cache(maxsize=4)
def _shuffle_indices(seed: int, epoch: int, volume_count: int) -> np.ndarray:
    """Return the order of the volumes in `epoch`."""
    return np.random.default_rng([seed, 0, epoch]).permutation(volume_count)
