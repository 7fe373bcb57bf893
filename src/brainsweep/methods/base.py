"""The interfaces that methods implement.

A method's implementation is a subclass of one or more of these, one for each ability:

- `FixedFeatureMethod` gives features for a probe. Its subclass `StatelessMethod` suffices where there is no fit.
- `SummarisedMethod` is fitted or pretrained without labels, from a summary of each volume.
- `TrainableMethod` gives a network to train on the labels.
- `DenseMethod` gives a spatial feature map for segmentation.

A *fold key* names the fit that serves a cross-validation fold: "fold-0", "fold-1" and so on, or `EVERY_FOLD`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import nn

from brainsweep.config.methods.base import EVERY_FOLD, MethodSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.volume import Volume
from brainsweep.utils.store import Arrays

Tensors = Mapping[str, torch.Tensor]
SummaryLoader = Callable[[], Iterable[Arrays]]  # each call starts a new pass over the same summaries


class SelectedFeatures(NamedTuple):
    """Features that were selected from another method's, and the fraction of that method's cost that they represent."""

    features: np.ndarray
    cost_fraction: float


class FeatureExtractor(ABC):
    """Base class of the objects that compute a method's fixed features from volumes.

    Parameters
    ----------
    artefacts
        The method's settings, fits and weights.

    Attributes
    ----------
    selection
        For a variant that keeps only a part of the full method's features, the JSON description of that part.
        Otherwise None.
    """

    selection: dict[str, Any] | None = None

    def __init__(self, artefacts: Artefacts) -> None:
        self.artefacts = artefacts
        self.settings = artefacts.method

    def get_fit_digests(self, modality: str) -> dict[str, str]:
        """Return a digest of the values of each fit that serves `modality`, by fold key.

        The digest enters the features' cache key. A fit that is recomputed on another machine can differ slightly,
        and features from the two fits must not be mixed.

        A method with no fit returns ``{EVERY_FOLD: ""}``. The result is empty if a fitted method has no fit for
        `modality`.
        """
        return {EVERY_FOLD: ""}

    @abstractmethod
    def load_networks(self) -> None:
        """Load any networks. Call this before `extract_features`; a job skips it if all features are cached."""

    @abstractmethod
    def extract_features(self, volume: Volume, fold_keys: Sequence[str]) -> np.ndarray:
        """Compute one volume's features under each of several fits.

        Parameters
        ----------
        volume
            The preprocessed scan.
        fold_keys
            The fits to apply.

        Returns
        -------
        ndarray of shape (len(fold_keys), ...)
            The features. The remaining axes are the settings' `feature_axes`.
        """

    def select_features(self, features: np.ndarray, source_selection: dict[str, Any] | None) -> SelectedFeatures | None:
        """Derive this extractor's features from those of another variant that uses the same fit.

        By default, `features` is returned unchanged if the two selections are equal, and otherwise None.

        Parameters
        ----------
        features
            The other variant's features of one scan.
        source_selection
            The other variant's `selection`.

        Returns
        -------
        SelectedFeatures or None
            This extractor's features, or None if `features` does not contain them all.
        """
        if source_selection != self.selection:
            return None
        return SelectedFeatures(features, cost_fraction=1.0)


class Summariser(ABC):
    """Base class of the objects that extract from a volume what a fit or pretraining needs.

    Attributes
    ----------
    summary_parameters
        The settings on which `summarise` depends, for the cache key. Methods that agree on them share summaries.
    """

    summary_parameters: object

    @abstractmethod
    def summarise(self, volume: torch.Tensor, seed: int) -> Arrays:
        """Compute one volume's summary, which does not depend on the fold.

        Parameters
        ----------
        volume : Tensor of shape (size, size, size)
            The intensities, in RAS order, with the background at the minimum.
        seed
            The seed of any random sampling.

        Returns
        -------
        dict of ndarray
            The summary's arrays, by name.
        """


class Reduction(Summariser):
    """Base class of the reductions, which are fitted without labels and turn a volume into a few images per view."""

    @abstractmethod
    def fit(self, summaries: SummaryLoader) -> Arrays:
        """Fit the reduction.

        Parameters
        ----------
        summaries
            A function that returns the training volumes' summaries. It may be called several times, so that the
            summaries need not all be in memory.

        Returns
        -------
        dict of ndarray
            The fit's arrays, by name.
        """

    @abstractmethod
    def compute_images(self, volume: torch.Tensor, fits: Sequence[Arrays]) -> torch.Tensor:
        """Reduce one volume under each of several fits.

        Parameters
        ----------
        volume : Tensor of shape (size, size, size)
            The intensities, in RAS order, with the background at the minimum.
        fits
            Results of `fit`.

        Returns
        -------
        Tensor of shape (fits, views, components, size, size)
            The axial, coronal and sagittal images, with values in [0, 1].
        """


class TrainableNetwork(nn.Module):
    """Base class of the networks that map one volume to features, and are trained on the labels.

    The parameters that require a gradient are trained and saved. Buffers whose names start with ``fitted_`` are saved
    with them. The network always stays in evaluation mode.
    """

    def get_input_parameters(self, modality: str) -> object:
        """Return the JSON values on which `prepare_inputs` depends besides the volume, for the cache key."""
        raise NotImplementedError

    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        """Compute the part of the forward pass that training does not change, so that it can be cached.

        Parameters
        ----------
        volume : Tensor of shape (size, size, size)
            The preprocessed intensities.
        modality
            The scan's modality.

        Returns
        -------
        mapping of Tensor
            The inputs of `forward`, by name.
        """
        raise NotImplementedError

    def initialise_from_samples(self, load_samples: Callable[[str], Iterable[Tensors]]) -> None:
        """Set any data-dependent state before training.

        Parameters
        ----------
        load_samples
            A function that takes a modality and returns the prepared inputs of a sample of the training scans.
        """

    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        """Compute one scan's features, of any shape, from the result of `prepare_inputs`."""
        raise NotImplementedError

    def get_head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that are trained with the head, at the head's learning rate.

        The head is the linear output layer that `PredictionNetwork` adds. All other trainable parameters use the
        encoder's learning rate.
        """
        return []


class DenseNetwork(nn.Module):
    """Base class of the networks that map crops of a volume to feature maps for segmentation.

    Attributes
    ----------
    input_parameters
        The JSON values on which `prepare_volume` depends, for the cache key.
    """

    input_parameters: object = None

    def prepare_volume(self, volume: torch.Tensor) -> torch.Tensor:
        """Normalise a whole volume's intensities before crops are taken. By default, return `volume` unchanged."""
        return volume

    def forward(self, crops: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
        """Compute the crops' feature maps.

        Parameters
        ----------
        crops : Tensor of shape (batch, 1, X, Y, Z)
            Crops of prepared volumes.
        foreground : Tensor of shape (batch, 1, X, Y, Z)
            The crops' foreground masks.

        Returns
        -------
        Tensor of shape (batch, channels, x, y, z)
            The feature maps, in the crops' axis order and usually at a lower resolution.
        """
        raise NotImplementedError


class Method[SettingsT: MethodSettings]:
    """Base class of the implementations that `MethodSettings.implementation` names.

    Parameters
    ----------
    settings
        The method's settings.
    """

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings


class FixedFeatureMethod[SettingsT: MethodSettings](Method[SettingsT], ABC):
    """A method that gives features which do not depend on the labels."""

    @abstractmethod
    def create_extractor(self, artefacts: Artefacts) -> FeatureExtractor:
        """Create the object that computes the features with the fits and weights in `artefacts`."""


class SummarisedMethod[SettingsT: MethodSettings](Method[SettingsT], ABC):
    """A method that is fitted or pretrained without labels, from a summary of each volume."""

    @abstractmethod
    def create_summariser(self, spacing: float) -> Summariser:
        """Create the object that summarises volumes whose voxels have a side of `spacing` mm."""


class TrainableMethod[SettingsT: MethodSettings](Method[SettingsT], ABC):
    """A method whose network can be trained on classification or regression labels."""

    @abstractmethod
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        """Create the untrained network for one fold, which takes scans of any of `modalities`."""


class DenseMethod[SettingsT: MethodSettings](Method[SettingsT], ABC):
    """A method whose network can serve segmentation."""

    @abstractmethod
    def create_dense_network(self, artefacts: Artefacts, fold_key: str) -> DenseNetwork:
        """Create the network that computes feature maps for one fold."""


class StatelessMethod[SettingsT: MethodSettings](FixedFeatureMethod[SettingsT]):
    """A method that has no fit, so that its features are a function of one volume."""

    @abstractmethod
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        """Compute one volume's features.

        Parameters
        ----------
        volume
            The preprocessed scan.
        artefacts
            The study's preprocessing settings, and the 2D encoder's weights if the method uses them.

        Returns
        -------
        ndarray
            The features, whose shape must be the same for every scan. They are stored as float32.
        """

    def load_networks(self, artefacts: Artefacts) -> None:
        """Load any networks ahead of `compute_features`, so that loading does not count as the first scan's time."""

    @override
    def create_extractor(self, artefacts: Artefacts) -> FeatureExtractor:
        return _StatelessExtractor(artefacts, self)


class _StatelessExtractor(FeatureExtractor):
    """The extractor that delegates to a `StatelessMethod`."""

    def __init__(self, artefacts: Artefacts, method: StatelessMethod) -> None:
        super().__init__(artefacts)
        self.method = method

    @override
    def load_networks(self) -> None:
        self.method.load_networks(self.artefacts)

    @override
    def extract_features(self, volume: Volume, fold_keys: Sequence[str]) -> np.ndarray:
        features = self.method.compute_features(volume, self.artefacts)
        return np.asarray(features, np.float32)[None]
