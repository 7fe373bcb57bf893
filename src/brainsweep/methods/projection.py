"""The `projection` method: a through-plane projection that is learnt from the labels through the frozen 2D encoder."""

from collections.abc import Callable, Iterable, Sequence
from typing import override

import numpy as np
import torch
from torch import nn

from brainsweep.config.methods.planar import ProjectionSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Tensors, TrainableMethod, TrainableNetwork
from brainsweep.methods.mvr.reduction import get_sampled_vectors, summarise_volume
from brainsweep.methods.planar.encoder import load_trainable_encoder
from brainsweep.methods.planar.scaling import fit_scaling, scale_to_unit_range
from brainsweep.methods.planar.views import VIEW_AXES
from brainsweep.utils import hardware

VECTORS_PER_SCAN = 64  # the through-plane vectors that are sampled per view, to fit the intensity scaling


class ProjectionMethod(TrainableMethod[ProjectionSettings]):
    """The method that trains the projection: the supervised baseline of arXiv 2609.35405."""

    @override
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        return ProjectionNetwork(self.settings, artefacts, modalities)


class ProjectionNetwork(TrainableNetwork):
    """A trainable projection of each view's slices, followed by the 2D encoder.

    The projection starts as the means of equal slabs. Its intensity scaling is refitted at every training step, on a
    fixed sample of the training scans' through-plane vectors.

    Parameters
    ----------
    settings
        The method's settings.
    artefacts
        The preprocessing settings, and the 2D encoder's settings and weights.
    modalities
        The modalities, each of which has a separate projection.

    Attributes
    ----------
    weights : Parameter of shape (modalities, views, components, size)
        The weight of each slice in each component.
    fitted_scaling : Tensor of shape (modalities, 2, views, components)
        The centre and the reach of the intensity scaling.
    """

    def __init__(self, settings: ProjectionSettings, artefacts: Artefacts, modalities: Sequence[str]) -> None:
        super().__init__()
        self.modalities = list(modalities)
        self.views = settings.view_indices
        self.encoder = load_trainable_encoder(artefacts, lora=None)

        size = artefacts.preprocessing.size
        slab_of_slice = torch.arange(size) * settings.components // size
        slab_masks = (slab_of_slice == torch.arange(settings.components)[:, None]).float()
        slab_weights = slab_masks / slab_masks.sum(1, keepdim=True)
        self.weights = nn.Parameter(slab_weights.repeat(len(modalities), len(self.views), 1, 1))
        self.fitted_scaling = nn.Buffer(torch.ones(len(modalities), 2, len(self.views), settings.components))
        self._sampled_vectors: dict[str, list[np.ndarray]] = {}  # by modality, then by view

    def compute_images(self, volume: torch.Tensor, modality: str) -> torch.Tensor:
        """Project a cubic volume to (views, components, size, size) images in [0, 1], on a background of zero."""
        modality_index = self.modalities.index(modality)
        slices_by_view = [volume.movedim(VIEW_AXES[view], 0) for view in self.views]
        with hardware.create_autocast("float32"):
            pairs = zip(self.weights[modality_index], slices_by_view, strict=True)
            images = torch.stack([torch.tensordot(view_weights, slices, 1) for view_weights, slices in pairs])
        location_masks = torch.stack([slices.amax(0, keepdim=True) > volume.amin() for slices in slices_by_view])
        # The copy keeps later refits from changing the values that the backward pass needs.
        centre, reach = hardware.to_numpy(self.fitted_scaling[modality_index]).copy()
        return scale_to_unit_range(images, centre, reach) * location_masks

    @override
    def get_input_parameters(self, modality: str) -> object:
        return "volume"

    @override
    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        return {"volume": volume}

    @override
    def initialise_from_samples(self, load_samples: Callable[[str], Iterable[Tensors]]) -> None:
        """Sample each modality's through-plane vectors, keep them for later refits, and fit the intensity scaling."""
        for modality in self.modalities:
            summaries = [
                summarise_volume(inputs["volume"], [], VECTORS_PER_SCAN, seed=0) for inputs in load_samples(modality)
            ]
            self._sampled_vectors[modality] = [
                np.concatenate([get_sampled_vectors(summary, view)[:, 0] for summary in summaries])
                for view in self.views
            ]
            self._refit_scaling(modality)

    @override
    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        """Project and encode one volume, and return class tokens of shape (views, components, blocks, width).

        If gradients are enabled, `fitted_scaling` is refitted first, which requires an earlier call of
        `initialise_from_samples`.
        """
        if torch.is_grad_enabled():
            self._refit_scaling(modality)
        return self.encoder.compute_class_tokens(self.compute_images(inputs["volume"], modality))

    def _refit_scaling(self, modality: str) -> None:
        """Update `fitted_scaling` for the current weights."""
        modality_index = self.modalities.index(modality)
        pairs = zip(self._sampled_vectors[modality], hardware.to_numpy(self.weights[modality_index]), strict=True)
        responses = [vectors @ view_weights.T for vectors, view_weights in pairs]
        scaling = fit_scaling([responses])
        self.fitted_scaling[modality_index] = hardware.to_tensor(np.stack([scaling["centre"], scaling["reach"]]))
