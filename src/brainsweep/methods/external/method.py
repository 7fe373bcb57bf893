"""The methods that use an external encoder: frozen or with adapters, on whole volumes or on crops."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import override

import numpy as np
import torch
from safetensors.torch import load_file

from brainsweep.config.methods.base import EVERY_FOLD
from brainsweep.config.methods.external import ExternalSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import (
    DenseMethod,
    DenseNetwork,
    FeatureExtractor,
    FixedFeatureMethod,
    Tensors,
    TrainableMethod,
    TrainableNetwork,
)
from brainsweep.methods.external.architectures import ExternalEncoder
from brainsweep.methods.external.checkpoint import build_encoder
from brainsweep.methods.external.inputs import (
    arrange_axes,
    convert_volume,
    normalise_intensities,
    resize_volumes,
    restore_axis_order,
)
from brainsweep.methods.lora import add_adapters
from brainsweep.methods.network_cache import load_network
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware, store


class ExternalMethod(
    FixedFeatureMethod[ExternalSettings], TrainableMethod[ExternalSettings], DenseMethod[ExternalSettings]
):
    """The implementation of every kind of external encoder."""

    @override
    def create_extractor(self, artefacts: Artefacts) -> FeatureExtractor:
        return ExternalExtractor(artefacts)

    @override
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        return ExternalNetwork(self.settings, artefacts.fits[fold_key])

    @override
    def create_dense_network(self, artefacts: Artefacts, fold_key: str) -> DenseNetwork:
        return ExternalDenseNetwork(self.settings, artefacts.fits[fold_key])


class ExternalNetwork(TrainableNetwork):
    """The network whose features are an external encoder's pooled output, of shape (channels,).

    Parameters
    ----------
    settings
        The method's settings.
    weights_path
        The safetensors file with the result of `load_published_arrays`.
    """

    def __init__(self, settings: ExternalSettings, weights_path: Path) -> None:
        super().__init__()
        self.encoder = _load_encoder(settings, weights_path)
        self.input_settings = settings.input

    @override
    def get_input_parameters(self, modality: str) -> object:
        return self.input_settings.model_dump()

    @override
    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        return {"volume": convert_volume(volume, self.input_settings)}

    @override
    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        batch = arrange_axes(inputs["volume"][None], self.input_settings)
        return self.encoder.pool_features(self.encoder(batch).float())[0]


class ExternalDenseNetwork(DenseNetwork):
    """The network that maps crops to an external encoder's feature maps.

    Intensities are normalised over the whole volume, and each crop is resized to the encoder's input shape.

    Parameters
    ----------
    settings
        The method's settings.
    weights_path
        The safetensors file with the result of `load_published_arrays`.
    """

    def __init__(self, settings: ExternalSettings, weights_path: Path) -> None:
        super().__init__()
        self.encoder = _load_encoder(settings, weights_path)
        self.input_settings = settings.input
        self.input_parameters = settings.input.model_dump(include={"intensity", "percentiles", "bounds"})

    @override
    def prepare_volume(self, volume: torch.Tensor) -> torch.Tensor:
        return normalise_intensities(volume, self.input_settings)

    @override
    def forward(self, crops: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
        """Resize and encode the crops, and return feature maps in their axis order. `foreground` is ignored."""
        batch = arrange_axes(resize_volumes(crops, self.input_settings), self.input_settings)
        return restore_axis_order(self.encoder(batch), self.input_settings.axes)


class ExternalExtractor(FeatureExtractor):
    """The extractor of a frozen external encoder's pooled output. One encoder serves all folds and modalities."""

    settings: ExternalSettings

    @override
    def get_fit_digests(self, modality: str) -> dict[str, str]:
        return {fold_key: store.read_metadata(path)["weights"] for fold_key, path in self.artefacts.fits.items()}

    @override
    def load_networks(self) -> None:
        source = _NetworkSource(self.artefacts.fits[EVERY_FOLD], repr(self.settings), self.settings)
        self.network = load_network(_NetworkSource.load, source)

    @torch.no_grad()
    @override
    def extract_features(self, volume: Volume, fold_keys: Sequence[str]) -> np.ndarray:
        inputs = self.network.prepare_inputs(volume.data, volume.modality)
        with hardware.create_autocast(self.artefacts.precision):
            return hardware.to_numpy(self.network(inputs, volume.modality))[None]


@dataclass(frozen=True)
class _NetworkSource:
    """A hashable argument for `load_network`, so that jobs with the same weights and settings share a network.

    Settings contain lists and are not hashable, so they are compared by their `repr`.
    """

    weights_path: Path
    settings_repr: str
    settings: ExternalSettings = field(compare=False)

    def load(self) -> ExternalNetwork:
        """Load the network."""
        return ExternalNetwork(self.settings, self.weights_path)


def _load_encoder(settings: ExternalSettings, weights_path: Path) -> ExternalEncoder:
    """Load the frozen encoder, and add any adapters that `settings` asks for."""
    encoder = build_encoder(settings, load_file(weights_path))
    add_adapters(encoder.net, settings.lora)
    return encoder
