"""Measures of whether pretraining learns anything: the diagnosis of table A3 in arXiv 2606.08164.

They run eagerly, since they are too rare to repay compiling the transformer blocks again for float32.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from brainsweep.methods.vit.network import pool_tokens
from brainsweep.methods.vit.tokens import assemble_volume
from brainsweep.training.pretraining.data import MaskedBatch
from brainsweep.training.pretraining.objectives import MaskedAutoencoder, PretrainingObjective
from brainsweep.utils import hardware

MIN_TOKEN_SPREAD = 1e-2  # below this, every patch gets the same output token
MIN_VOLUME_SPREAD = 1e-4  # below this, every volume gets the same features
PREVIEW_SLICE_POSITION = 0.54  # as a fraction of the volume's last axis


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def compute_spreads(objective: PretrainingObjective, batch: MaskedBatch) -> torch.Tensor:
    """Measure how much the encoder's outputs vary, without masking.

    A spread is the root-mean-square distance of unit-length vectors from their mean, from 0 (collapsed) to 1.

    Parameters
    ----------
    objective
        The networks in training.
    batch
        The volumes to encode.

    Returns
    -------
    Tensor of shape (2,)
        The spread of the output tokens, and that of the volumes' pooled features.
    """
    tokens = objective.encoder(batch.tokens, batch.patch_indices, batch.packing)
    volume_features = pool_tokens(tokens, batch.lengths)
    return torch.stack([_compute_spread(tokens), _compute_spread(volume_features)])


def detect_collapse(token_spread: float, volume_spread: float) -> str | None:
    """Return a failure message if either spread is below its minimum or is NaN, and otherwise None."""
    if token_spread >= MIN_TOKEN_SPREAD and volume_spread >= MIN_VOLUME_SPREAD:
        return None
    return (
        f"the features collapsed: their spread was {token_spread:.2g} over tokens and {volume_spread:.2g} over volumes"
    )


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def compute_context_gain(objective: PretrainingObjective, batch: MaskedBatch) -> float:
    """Measure how much the predictions depend on the visible patches.

    The loss is computed twice with the same targets: from each volume's own patches, and with the patches of the next
    volume of the batch substituted wherever both have foreground.

    Parameters
    ----------
    objective
        The trained networks.
    batch
        The masked volumes.

    Returns
    -------
    float
        The fraction of the loss that a volume's own patches save. It is 0 for a model that has learnt only the usual
        content of each position.
    """
    volume_count = len(batch.lengths)
    start_rows = np.cumsum([0, *batch.lengths[:-1]])
    patch_indices = [hardware.to_numpy(indices) for indices in batch.patch_indices.split(batch.lengths)]
    swapped_tokens = batch.tokens.clone()
    for volume in range(volume_count):
        next_volume = (volume + 1) % volume_count
        _, rows, next_rows = np.intersect1d(patch_indices[volume], patch_indices[next_volume], return_indices=True)
        swapped_tokens[start_rows[volume] + rows] = batch.tokens[start_rows[next_volume] + next_rows]

    targets = objective.compute_targets(batch)
    loss = objective.compute_loss(batch, targets)
    swapped_loss = objective.compute_loss(replace(batch, tokens=swapped_tokens), targets)
    return 1 - float(loss / swapped_loss)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def compute_preview_slices(
    objective: PretrainingObjective, batch: MaskedBatch, volume_size: int, patch_size: int
) -> np.ndarray:
    """Take the axial slices that the report shows of one masked volume.

    Parameters
    ----------
    objective
        The trained networks.
    batch
        A batch of one volume.
    volume_size, patch_size
        The side of the volume and of a patch, in voxels.

    Returns
    -------
    ndarray of shape (2 or 3, volume_size, volume_size)
        The slice unmasked, masked and, for MAE only, reconstructed.
    """
    background = batch.tokens.amin()
    token_versions = [batch.tokens, batch.tokens.index_fill(0, batch.hidden_indices, background)]
    if isinstance(objective, MaskedAutoencoder):
        # MAE predicts normalised patches, so each is given the mean and standard deviation of the true patch.
        deviation, mean = torch.std_mean(batch.tokens[batch.hidden_indices], 1, keepdim=True)
        reconstructed_tokens = mean + deviation * objective.predict_hidden(batch)
        token_versions.append(batch.tokens.index_copy(0, batch.hidden_indices, reconstructed_tokens))

    slice_index = round(PREVIEW_SLICE_POSITION * volume_size)
    slices = []
    for tokens in token_versions:
        volume = assemble_volume(tokens, batch.patch_indices, volume_size // patch_size, background)
        slices.append(hardware.to_numpy(volume[..., slice_index]))
    return np.stack(slices)


def _compute_spread(vectors: torch.Tensor) -> torch.Tensor:
    """Return the root-mean-square distance of the normalised rows of `vectors` from their mean."""
    return F.normalize(vectors).var(0, correction=0).sum().sqrt()
