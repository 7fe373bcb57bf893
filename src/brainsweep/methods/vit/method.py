"""The `scratch`, `mae` and `jepa` methods: the 3D vision transformer on whole volumes, or on crops for segmentation."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np
import torch

from brainsweep.config.methods.vit import PretrainingSettings, ScratchSettings, VitSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import (
    DenseMethod,
    DenseNetwork,
    FeatureExtractor,
    FixedFeatureMethod,
    SummarisedMethod,
    Summariser,
    Tensors,
    TrainableMethod,
    TrainableNetwork,
)
from brainsweep.methods.lora import add_adapters
from brainsweep.methods.network_cache import load_network
from brainsweep.methods.vit.attention import Packing
from brainsweep.methods.vit.export import load_encoder
from brainsweep.methods.vit.network import PackedTransformer, compute_position_embeddings, pool_tokens
from brainsweep.methods.vit.tokens import (
    PATCH_INDICES_KEY,
    TOKEN_BITS_KEY,
    Tokeniser,
    find_foreground_patches,
    patchify,
    tokenise,
)
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware, store
from brainsweep.utils.hashing import compute_digest


class VitMethod[SettingsT: VitSettings](TrainableMethod[SettingsT], DenseMethod[SettingsT]):
    """Base class of the methods that train the 3D vision transformer, or adapters in it, on the labels."""

    @abstractmethod
    def create_encoder(self, artefacts: Artefacts, fold_key: str) -> tuple[PackedTransformer, int]:
        """Return the encoder that training starts from, and the side of its patches in voxels."""

    @override
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        encoder, patch_size = self.create_encoder(artefacts, fold_key)
        return VitNetwork(encoder, patch_size)

    @override
    def create_dense_network(self, artefacts: Artefacts, fold_key: str) -> DenseNetwork:
        encoder, patch_size = self.create_encoder(artefacts, fold_key)
        return VitDenseNetwork(encoder, patch_size, artefacts.preprocessing.size)


class ScratchMethod(VitMethod[ScratchSettings]):
    """The method that trains the whole transformer from random weights."""

    @override
    def create_encoder(self, artefacts: Artefacts, fold_key: str) -> tuple[PackedTransformer, int]:
        settings = self.settings
        grid_size = artefacts.preprocessing.size // settings.patch
        encoder = PackedTransformer(settings.patch**3, settings.width, settings.depth, settings.heads, grid_size)
        return encoder, settings.patch


class PretrainedVitMethod(
    VitMethod[PretrainingSettings], FixedFeatureMethod[PretrainingSettings], SummarisedMethod[PretrainingSettings]
):
    """The method that uses a transformer pretrained by MAE or JEPA, frozen or with adapters.

    The architecture is read from the encoder's file, because that of an imported checkpoint may differ from the
    settings.
    """

    @override
    def create_encoder(self, artefacts: Artefacts, fold_key: str) -> tuple[PackedTransformer, int]:
        path = artefacts.fits[fold_key]
        encoder = load_encoder(path)
        add_adapters(encoder, self.settings.lora)
        return encoder, store.read_metadata(path)["architecture"]["patch"]

    @override
    def create_extractor(self, artefacts: Artefacts) -> FeatureExtractor:
        return VitExtractor(artefacts)

    @override
    def create_summariser(self, spacing: float) -> Summariser:
        return Tokeniser(self.settings.patch)


class VitExtractor(FeatureExtractor):
    """The extractor of a frozen encoder's mean foreground token, of shape (width,), for any modality."""

    def __init__(self, artefacts: Artefacts) -> None:
        super().__init__(artefacts)
        self._metadata = {fold_key: store.read_metadata(path) for fold_key, path in artefacts.fits.items()}

    @override
    def get_fit_digests(self, modality: str) -> dict[str, str]:
        return {
            fold_key: compute_digest(metadata["weights"], metadata["architecture"])
            for fold_key, metadata in self._metadata.items()
        }

    @override
    def load_networks(self) -> None:
        self.encoders = {fold_key: load_network(load_encoder, path) for fold_key, path in self.artefacts.fits.items()}

    @torch.no_grad()
    @override
    def extract_features(self, volume: Volume, fold_keys: Sequence[str]) -> np.ndarray:
        patch_size = self._metadata[fold_keys[0]]["architecture"]["patch"]
        tokens, patch_indices = tokenise(volume.data, patch_size)
        token_count = len(patch_indices)
        packing = Packing.from_lengths([token_count])
        with hardware.create_autocast(self.artefacts.precision):
            encoded = [self.encoders[fold_key](tokens.float(), patch_indices, packing) for fold_key in fold_keys]
        return hardware.to_numpy(pool_tokens(torch.cat(encoded), [token_count] * len(fold_keys)))


class VitNetwork(TrainableNetwork):
    """The network whose features are the mean of a volume's encoded foreground tokens, of shape (width,).

    Parameters
    ----------
    encoder
        The transformer.
    patch_size
        The side of its patches, in voxels.
    """

    def __init__(self, encoder: PackedTransformer, patch_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.patch_size = patch_size

    @override
    def get_input_parameters(self, modality: str) -> object:
        return ["tokens", self.patch_size]

    @override
    def prepare_inputs(self, volume: torch.Tensor, modality: str) -> Tensors:
        tokens, patch_indices = tokenise(volume, self.patch_size)
        return {TOKEN_BITS_KEY: tokens.view(torch.int16), PATCH_INDICES_KEY: patch_indices}

    @override
    def forward(self, inputs: Tensors, modality: str) -> torch.Tensor:
        patch_indices = inputs[PATCH_INDICES_KEY]
        packing = Packing.from_lengths([len(patch_indices)])
        tokens = inputs[TOKEN_BITS_KEY].view(torch.bfloat16).float()
        return pool_tokens(self.encoder(tokens, patch_indices, packing), packing.lengths)[0]


class VitDenseNetwork(DenseNetwork):
    """The network that maps cubic crops to grids of tokens.

    Every crop gets the position embeddings of the centre of the volume. As in pretraining, background patches are not
    encoded, and their features are zero.

    Parameters
    ----------
    encoder
        The transformer.
    patch_size
        The side of its patches, in voxels.
    volume_size
        The side of a whole volume, in voxels.
    """

    def __init__(self, encoder: PackedTransformer, patch_size: int, volume_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.patch_size = patch_size
        self.grid_size = volume_size // patch_size

    @override
    def forward(self, crops: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
        """Encode the foreground patches of crops with n patches per axis, and return (batch, width, n, n, n) maps.

        A crop with more patches than `grid_size` permanently enlarges the encoder's position embeddings.
        """
        width = self.encoder.positions.shape[1]
        crop_grid_size = crops.shape[-1] // self.patch_size
        patches_per_crop = crop_grid_size**3
        if crop_grid_size > self.grid_size:  # a crop that is larger than the volume needs more position embeddings
            self.encoder.positions = hardware.to_tensor(compute_position_embeddings(crop_grid_size, width))
            self.grid_size = crop_grid_size
        central_indices = self._get_central_patch_indices(crop_grid_size, crops.device)

        patches = self._patchify_batch(crops)
        foreground_rows = find_foreground_patches(self._patchify_batch(foreground))
        features = crops.new_zeros(len(patches), width)
        _, token_counts = (foreground_rows // patches_per_crop).unique(return_counts=True)
        lengths = token_counts.tolist()  # crops with no foreground have no entry
        if lengths:
            patch_indices = central_indices[foreground_rows % patches_per_crop]
            encoded = self.encoder(patches[foreground_rows], patch_indices, Packing.from_lengths(lengths))
            features = features.index_copy(0, foreground_rows, encoded.float())
        return features.view(len(crops), crop_grid_size, crop_grid_size, crop_grid_size, -1).movedim(-1, 1)

    def _get_central_patch_indices(self, crop_grid_size: int, device: torch.device) -> torch.Tensor:
        """Return the flattened patch indices of the central cube with `crop_grid_size` patches along each axis."""
        centre = slice((self.grid_size - crop_grid_size) // 2, (self.grid_size + crop_grid_size) // 2)
        patch_indices = torch.arange(self.grid_size**3, device=device).view((self.grid_size,) * 3)
        return patch_indices[centre, centre, centre].flatten()

    def _patchify_batch(self, crops: torch.Tensor) -> torch.Tensor:
        """Concatenate the flattened patches of (batch, 1, X, Y, Z) crops."""
        return torch.cat([patchify(crop.contiguous(), self.patch_size) for crop in crops[:, 0]])
