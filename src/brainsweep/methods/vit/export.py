"""The file format of a pretrained encoder: one safetensors file that records its architecture and its input."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from brainsweep.config.methods.vit import ARCHITECTURE_FIELDS, PretrainingSettings
from brainsweep.methods.vit.network import PackedTransformer
from brainsweep.utils import hardware, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.hashing import compute_array_key


def save_encoder(
    path: Path, key: str, encoder: PackedTransformer, settings: PretrainingSettings, metadata: Mapping[str, Any]
) -> None:
    """Save an encoder with its objective, its architecture and a digest of its weights.

    Parameters
    ----------
    path
        The safetensors file to write.
    key
        The file's cache key.
    encoder
        The encoder.
    settings
        The settings with which the encoder was built.
    metadata
        Further JSON metadata. `load_encoder` needs the volumes' size as ``metadata["input"]["size"]``.
    """
    arrays = {name: hardware.to_numpy(tensor) for name, tensor in sorted(encoder.state_dict().items())}
    store.save_arrays(
        path,
        key,
        arrays,
        objective=settings.kind,
        architecture=settings.model_dump(include=ARCHITECTURE_FIELDS),
        weights=compute_array_key(*arrays.values()),
        **metadata,
    )


def load_encoder(path: Path) -> PackedTransformer:
    """Load an encoder that `save_encoder` wrote.

    Parameters
    ----------
    path
        The safetensors file.

    Returns
    -------
    PackedTransformer
        The frozen encoder, on the current device.

    Raises
    ------
    UserError
        If the tensors do not match the architecture in the file's metadata.
    """
    metadata = store.read_metadata(path)
    architecture = metadata["architecture"]
    encoder = PackedTransformer(
        input_width=architecture["patch"] ** 3,
        width=architecture["width"],
        depth=architecture["depth"],
        heads=architecture["heads"],
        grid_size=metadata["input"]["size"] // architecture["patch"],
    )
    try:
        encoder.load_state_dict({name: torch.from_numpy(array) for name, array in store.load_arrays(path).items()})
    except RuntimeError:
        raise UserError(f"The tensors in {path} do not fit the architecture that it states. Copy it again.") from None
    return encoder.requires_grad_(False).to(hardware.get_device())
