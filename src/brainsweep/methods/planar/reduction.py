"""The pipeline that every fitted reduction shares: reduce a volume to images, then encode them with the 2D encoder.

A *variant* of such a method uses the same fit, but only some of its views, components or encoder blocks. Its features
can often be selected from those of the full method, with no further encoding.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch

from brainsweep.config.methods.base import LoraSettings
from brainsweep.config.methods.planar import VIEW_NAMES, ReductionSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import (
    FeatureExtractor,
    FixedFeatureMethod,
    Reduction,
    SelectedFeatures,
    SummarisedMethod,
    Tensors,
    TrainableNetwork,
)
from brainsweep.methods.factory import create_reduction
from brainsweep.methods.planar.encoder import get_default_blocks, load_frozen_encoder, load_trainable_encoder
from brainsweep.methods.volume import Volume
from brainsweep.utils import store
from brainsweep.utils.files import read_json
from brainsweep.utils.hashing import compute_array_key

SELECTABLE_AXES = ("views", "components", "blocks")  # the leading axes of one scan's features; channels come last


class ReductionMethod[SettingsT: ReductionSettings](FixedFeatureMethod[SettingsT], SummarisedMethod[SettingsT]):
    """Base class of the methods whose features are the class tokens of a fitted reduction's images."""

    @abstractmethod
    @override
    def create_summariser(self, spacing: float) -> Reduction:
        """Create the unfitted reduction for volumes whose voxels have a side of `spacing` mm."""

    @override
    def create_extractor(self, artefacts: Artefacts) -> FeatureExtractor:
        return ReductionExtractor(artefacts)


class ReductionExtractor(FeatureExtractor):
    """The extractor that applies fitted reductions and the frozen 2D encoder.

    One scan's features have the shape (views, components, blocks, width). With ``fusion: mean`` the components' axis
    has length 1.

    Parameters
    ----------
    artefacts
        The method's settings, its fits and the 2D encoder's weights.

    Attributes
    ----------
    reduction
        The reduction, which takes the fits as arguments.
    layout
        The "views", "components" and "blocks" that the features cover, and their "fusion". It enters cache keys.
    full_layout
        The same for the full method, with the default blocks.
    """

    settings: ReductionSettings

    def __init__(self, artefacts: Artefacts) -> None:
        super().__init__(artefacts)
        self.reduction = create_reduction(self.settings, artefacts.preprocessing.spacing)
        # Both are indexed by the case-folded modality, and then by fold key.
        self._fits: dict[str, dict[str, store.Arrays]] = {}
        self._fit_keys: dict[str, dict[str, str]] = {}
        for fold_key, path in artefacts.fits.items():
            for modality, fit in store.group_arrays(store.load_arrays(path)).items():
                self._fits.setdefault(modality.casefold(), {})[fold_key] = fit
                self._fit_keys.setdefault(modality.casefold(), {})[fold_key] = compute_array_key(*fit.values())

        assert artefacts.weights is not None
        default_blocks = get_default_blocks(read_json(artefacts.weights / "config.json")["num_hidden_layers"])
        self.full_layout: dict[str, Any] = {
            "views": list(range(len(VIEW_NAMES))),
            "components": list(range(self.settings.components)),
            "blocks": default_blocks,
            "fusion": "concatenate",
        }
        self.layout: dict[str, Any] = {
            "views": self.settings.view_indices,
            "components": self.settings.encoded_components,
            "blocks": self.settings.blocks or default_blocks,
            "fusion": self.settings.fusion,
        }
        self.selection = None if self.layout == self.full_layout else self.layout

    def get_fit(self, modality: str, fold_key: str) -> store.Arrays:
        """Return the arrays of the fit that serves `modality` in the fold `fold_key`."""
        return self._fits[modality.casefold()][fold_key]

    def compute_images(self, volume: torch.Tensor, modality: str, fold_keys: Sequence[str]) -> torch.Tensor:
        """Reduce a volume to the images that are encoded.

        Parameters
        ----------
        volume : Tensor of shape (size, size, size)
            The preprocessed intensities.
        modality
            The scan's modality.
        fold_keys
            The fits to apply.

        Returns
        -------
        Tensor of shape (len(fold_keys), views, components, size, size)
            The images of the views and components in `layout`, with values in [0, 1].
        """
        fits = [self.get_fit(modality, fold_key) for fold_key in fold_keys]
        images = self.reduction.compute_images(volume, fits)
        if self.selection is None:
            return images
        return images[:, self.layout["views"]][:, :, self.layout["components"]]

    def fuse_components[ArrayT: (np.ndarray, torch.Tensor)](self, features: ArrayT) -> ArrayT:
        """Average (..., components, blocks, width) features over the components if `fusion` is "mean"."""
        if self.settings.fusion == "mean":
            return features.mean(-3)[..., None, :, :]
        return features

    @override
    def get_fit_digests(self, modality: str) -> dict[str, str]:
        return self._fit_keys.get(modality.casefold(), {})

    @override
    def load_networks(self) -> None:
        load_frozen_encoder(self.artefacts)

    @override
    def extract_features(self, volume: Volume, fold_keys: Sequence[str]) -> np.ndarray:
        images = self.compute_images(volume.data, volume.modality, fold_keys)
        class_tokens = load_frozen_encoder(self.artefacts).encode(images, self.layout["blocks"])
        return self.fuse_components(class_tokens)

    @override
    def select_features(self, features: np.ndarray, source_selection: dict[str, Any] | None) -> SelectedFeatures | None:
        """Select this variant's views, components and blocks from `features`, or return None if any is absent.

        Features that were averaged over the components can only be reused by a variant with an equal `selection`.
        """
        source_layout = source_selection or self.full_layout
        is_subset = all(set(self.layout[axis]) <= set(source_layout[axis]) for axis in SELECTABLE_AXES)
        if source_layout["fusion"] == "mean" or not is_subset:
            return super().select_features(features, source_selection)
        indices = [[source_layout[axis].index(item) for item in self.layout[axis]] for axis in SELECTABLE_AXES]
        selected = features[np.ix_(*indices)]
        image_fraction = selected[:, :, 0].size / features[:, :, 0].size  # the cost is per image, not per block
        return SelectedFeatures(self.fuse_components(selected), image_fraction)


class ReductionNetwork(TrainableNetwork):
    """A fixed reduction followed by the 2D encoder, whose adapters are trained on the labels.

    Parameters
    ----------
    artefacts
        The method's settings, its fits and the 2D encoder's weights.
    fold_key
        The fit to use.
    lora
        The adapters' settings.
    """

    def __init__(self, artefacts: Artefacts, fold_key: str, lora: LoraSettings | None) -> None:
        super().__init__()
        self.extractor = ReductionExtractor(artefacts)
        self.fold_key = fold_key
        self.encoder = load_trainable_encoder(artefacts, lora)

    @override
    def get_input_parameters(self, modality: str) -> object:
        fit_key = self.extractor.get_fit_digests(modality)[self.fold_key]
        return [self.extractor.settings.feature_parameters, self.extractor.layout, fit_key]

    @override
    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        return {"images": self.extractor.compute_images(volume, modality, [self.fold_key])[0].half()}

    @override
    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        class_tokens = self.encoder.compute_class_tokens(inputs["images"].float(), self.extractor.layout["blocks"])
        return self.extractor.fuse_components(class_tokens)
