"""The `anymc3d` method (arXiv 2512.12887): the slices' class tokens, pooled by attention with learnt queries."""

from collections.abc import Sequence
from typing import override

import torch
from torch import nn

from brainsweep.config.methods.planar import Anymc3dSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Tensors, TrainableMethod, TrainableNetwork
from brainsweep.methods.planar.encoder import load_frozen_encoder, load_trainable_encoder
from brainsweep.methods.planar.views import extract_foreground_slices
from brainsweep.utils import hardware


class Anymc3dMethod(TrainableMethod[Anymc3dSettings]):
    """The method that trains attention pooling of slices, and optionally adapters in the 2D encoder."""

    @override
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        return Anymc3dNetwork(self.settings, artefacts)


class Anymc3dNetwork(TrainableNetwork):
    """The network that pools each view's slices, and then the views, into one vector of the encoder's width.

    With adapters, the prepared inputs are the slices. Without them the class tokens never change, so the prepared
    inputs are the tokens.

    Parameters
    ----------
    settings
        The method's settings.
    artefacts
        The 2D encoder's settings and weights.

    Attributes
    ----------
    queries : Parameter of shape (views + 1, width)
        The query that pools each view's slices, followed by the query that pools the views.
    """

    def __init__(self, settings: Anymc3dSettings, artefacts: Artefacts) -> None:
        super().__init__()
        self.settings = settings
        self.has_adapters = settings.lora is not None
        self.encoder_parameters = [artefacts.revision, artefacts.encoder.model_dump()]
        if self.has_adapters:
            self.encoder = load_trainable_encoder(artefacts, settings.lora)
        else:
            self.encoder = load_frozen_encoder(artefacts)
        self.queries = nn.Parameter(torch.zeros(len(settings.views) + 1, self.encoder.width))

    @override
    def get_input_parameters(self, modality: str) -> object:
        encoder_parameters = None if self.has_adapters else self.encoder_parameters
        return ["anymc3d", self.settings.view_indices, self.settings.slices, encoder_parameters]

    # A worker shares the frozen encoder with jobs that may compile it. The jobs' order must not change the rounding.
    @torch.compiler.set_stance("force_eager")
    @override
    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        slices_by_view = extract_foreground_slices(volume, self.settings.view_indices, self.settings.slices)
        inputs = {}
        for index, slices in enumerate(slices_by_view):
            inputs[str(index)] = slices.half() if self.has_adapters else self._encode_slices(slices)
        return inputs

    @override
    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        *slice_queries, view_query = self.queries
        view_features = []
        for index, query in enumerate(slice_queries):
            view_input = inputs[str(index)].float()
            class_tokens = self._encode_slices(view_input) if self.has_adapters else view_input
            view_features.append(_pool_by_attention(class_tokens, query))
        return _pool_by_attention(torch.stack(view_features), view_query)

    @override
    def get_head_parameters(self) -> list[nn.Parameter]:
        return [self.queries]

    def _encode_slices(self, slices: torch.Tensor) -> torch.Tensor:
        """Return the last block's class token of each slice, with shape (slices, width)."""
        return self.encoder.compute_class_tokens(slices, [len(self.encoder.blocks)])[:, 0]


def _pool_by_attention(tokens: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Return the mean of (count, width) tokens, weighted by the softmax of their scaled dot products with `query`."""
    with hardware.create_autocast("float32"):  # the differences between subjects are below bfloat16's resolution
        weights = (tokens @ query / len(query) ** 0.5).softmax(0)
        return weights @ tokens
