"""The MAE and JEPA objectives. They share the encoder and the kind of head, and differ in their targets and loss."""

from abc import ABC, abstractmethod
from copy import deepcopy
from typing import override

import torch
import torch.nn.functional as F
from torch import nn

from brainsweep.config.methods.vit import PAPER_STEP_COUNT, JepaSettings, PretrainingSettings
from brainsweep.methods.vit.network import PackedTransformer
from brainsweep.training.pretraining.data import MaskedBatch

MASK_TOKEN_INITIAL_SD = 0.02


class PretrainingObjective(nn.Module, ABC):
    """An encoder and a head that predict a target at each hidden patch.

    The encoder sees the visible patches. The head sees the encoder's output, and a mask token at each hidden patch.

    Parameters
    ----------
    settings
        The method's settings.
    volume_size
        The side of a preprocessed volume, in voxels.
    target_width
        The number of values to predict at each hidden patch.
    """

    def __init__(self, settings: PretrainingSettings, volume_size: int, target_width: int) -> None:
        super().__init__()
        grid_size = volume_size // settings.patch
        self.encoder = build_encoder(settings, volume_size)
        self.head = PackedTransformer(
            settings.width, settings.head_width, settings.head_depth, settings.head_heads, grid_size
        )
        self.mask_token = nn.Parameter(MASK_TOKEN_INITIAL_SD * torch.randn(settings.head_width))
        self.output = nn.Linear(settings.head_width, target_width)

    def forward(self, batch: MaskedBatch) -> torch.Tensor:
        """Return the loss of `batch`, summed over its volumes."""
        return self.compute_loss(batch, self.compute_targets(batch))

    def compute_loss(self, batch: MaskedBatch, targets: torch.Tensor) -> torch.Tensor:
        """Return the sum over volumes of the mean error at their hidden patches, against the given `targets`."""
        errors = self.compute_errors(self.predict_hidden(batch).float(), targets)
        return (errors.mean(1) * batch.loss_weights).sum()

    def predict_hidden(self, batch: MaskedBatch) -> torch.Tensor:
        """Predict the hidden patches' targets from the visible patches, with shape (n_hidden, target_width)."""
        visible_indices = batch.visible_indices
        context = self.encoder(
            batch.tokens[visible_indices], batch.patch_indices[visible_indices], batch.visible_packing
        )
        mask_tokens = self.mask_token.expand(len(batch.patch_indices), -1)
        head_inputs = mask_tokens.index_copy(0, visible_indices, self.head.embed(context).float())
        head_outputs = self.head.encode_embedded(head_inputs, batch.patch_indices, batch.packing)
        # Unlike that of plain indexing, the backward pass of index_select does not sort.
        return self.output(head_outputs.index_select(0, batch.hidden_indices))

    @abstractmethod
    def compute_targets(self, batch: MaskedBatch) -> torch.Tensor:
        """Return the values to predict, with shape (n_hidden, target_width)."""

    @abstractmethod
    def compute_errors(self, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Return the error of each element of `predictions`."""

    def update_after_step(self, step_count: int) -> None:
        """Update any weights that the optimiser does not train. `step_count` is the length of the whole run."""


class MaskedAutoencoder(PretrainingObjective):
    """MAE: the squared error on the hidden voxels, with each patch normalised."""

    def __init__(self, settings: PretrainingSettings, volume_size: int) -> None:
        super().__init__(settings, volume_size, target_width=settings.patch**3)

    @override
    def compute_targets(self, batch: MaskedBatch) -> torch.Tensor:
        return F.layer_norm(batch.tokens[batch.hidden_indices], batch.tokens.shape[1:], eps=1e-6)

    @override
    def compute_errors(self, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (predictions - targets).square()


class JointEmbeddingPredictor(PretrainingObjective):
    """JEPA: the absolute error on the output tokens of a teacher.

    The teacher is an exponential moving average of the encoder, and sees the whole volume.
    """

    def __init__(self, settings: JepaSettings, volume_size: int) -> None:
        super().__init__(settings, volume_size, target_width=settings.width)
        self.teacher = deepcopy(self.encoder).requires_grad_(False)
        self.momentum = settings.momentum

    @override
    @torch.no_grad()
    def compute_targets(self, batch: MaskedBatch) -> torch.Tensor:
        return self.teacher(batch.tokens, batch.patch_indices, batch.packing)[batch.hidden_indices].float()

    @override
    def compute_errors(self, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (predictions - targets).abs()

    @override
    @torch.no_grad()
    def update_after_step(self, step_count: int) -> None:
        """Move the teacher's weights towards the encoder's, by one step of the exponential moving average."""
        # Rescaled, so that the average's time constant is the same fraction of this run as of the paper's.
        momentum = self.momentum ** (PAPER_STEP_COUNT / step_count)
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.encoder.parameters()), 1 - momentum)


def build_objective(settings: PretrainingSettings, volume_size: int) -> PretrainingObjective:
    """Build the untrained MAE or JEPA networks that `settings` describe, for volumes of side `volume_size`.

    This seeds torch's global generator with `settings.seed`.
    """
    if isinstance(settings, JepaSettings):
        return JointEmbeddingPredictor(settings, volume_size)
    return MaskedAutoencoder(settings, volume_size)


def build_encoder(settings: PretrainingSettings, volume_size: int) -> PackedTransformer:
    """Build the encoder with its initial weights.

    This seeds torch's global generator with `settings.seed`, which alone determines the weights.

    Parameters
    ----------
    settings
        The method's settings.
    volume_size
        The side of a preprocessed volume, in voxels.

    Returns
    -------
    PackedTransformer
    """
    torch.manual_seed(settings.seed)
    grid_size = volume_size // settings.patch
    return PackedTransformer(settings.patch**3, settings.width, settings.depth, settings.heads, grid_size)
