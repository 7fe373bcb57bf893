"""Strict loading of published checkpoints: every tensor must be present, used and of the expected shape."""

import re
from collections.abc import Mapping
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file

from brainsweep.config.methods.external import CustomEncoderSettings, ExternalSettings
from brainsweep.methods.external.architectures import ARCHITECTURES, CustomEncoder, ExternalEncoder, StateDict
from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError
from brainsweep.utils.hashing import compute_array_key
from brainsweep.utils.store import Arrays
from brainsweep.utils.text import format_truncated_list


def load_published_encoder(method_name: str, settings: ExternalSettings) -> ExternalEncoder:
    """Load an external encoder from its checkpoint as published.

    Parameters
    ----------
    method_name
        The method's name in the study, for error messages.
    settings
        The method's settings, which name the checkpoint.

    Returns
    -------
    ExternalEncoder
        The frozen encoder, on the current device.

    Raises
    ------
    UserError
        If the checkpoint cannot be read, or does not match the architecture.
    """
    try:
        return build_encoder(settings, _read_state_dict(settings))
    except UserError as error:
        raise UserError(f"Method '{method_name}' cannot use {settings.weights}: {error}.") from None


def load_published_arrays(method_name: str, settings: ExternalSettings) -> tuple[Arrays, dict[str, str]]:
    """Convert a published checkpoint to the content of a file in `Artefacts.fits`.

    Parameters
    ----------
    method_name
        The method's name in the study, for error messages.
    settings
        The method's settings, which name the checkpoint.

    Returns
    -------
    arrays : dict of ndarray
        The encoder's validated tensors.
    metadata : dict
        The digest of `arrays`, under "weights".

    Raises
    ------
    UserError
        If the checkpoint cannot be read, or does not match the architecture.
    """
    state = load_published_encoder(method_name, settings).net.state_dict()
    arrays = {name: hardware.to_numpy(tensor) for name, tensor in sorted(state.items())}
    return arrays, {"weights": compute_array_key(*arrays.values())}


def build_encoder(settings: ExternalSettings, state: StateDict) -> ExternalEncoder:
    """Build an external encoder, and fill it with the given tensors.

    Parameters
    ----------
    settings
        The method's settings, which select the architecture.
    state
        The tensors, under the names that the architecture uses.

    Returns
    -------
    ExternalEncoder
        The frozen encoder, in evaluation mode and on the current device.

    Raises
    ------
    UserError
        If a tensor is missing, is unexpected or has another shape. The message is a clause about the checkpoint.
    """
    encoder: ExternalEncoder
    if isinstance(settings, CustomEncoderSettings):
        encoder = CustomEncoder(settings)
    else:
        try:
            encoder = ARCHITECTURES[settings.kind](state, settings.input.shape)
        except KeyError as error:
            raise UserError(f"it lacks the tensor {error}") from None
    expected_state = encoder.net.state_dict()
    _validate_state_dict(state, expected_state)
    encoder.net.load_state_dict(expected_state | dict(state))
    return encoder.eval().requires_grad_(False).to(hardware.get_device())


def _validate_state_dict(state: StateDict, expected_state: StateDict) -> None:
    """Raise `UserError` unless the names and shapes match. Batch norms' step counters may be absent."""
    missing = [name for name in expected_state if name not in state and not name.endswith("num_batches_tracked")]
    unexpected = [name for name in state if name not in expected_state]
    misshapen = [name for name in state if name in expected_state and state[name].shape != expected_state[name].shape]
    errors = []
    if missing:
        errors.append(f"it lacks {format_truncated_list(missing, 3)}")
    if unexpected:
        errors.append(f"it has the extra {format_truncated_list(unexpected, 3)}")
    if misshapen:
        errors.append(f"it has another shape for {format_truncated_list(misshapen, 3)}")
    if errors:
        raise UserError("; ".join(errors))


def _read_state_dict(settings: ExternalSettings) -> StateDict:
    """Read the encoder's tensors from `settings.weights`, under the names that its architecture uses."""
    if isinstance(settings, CustomEncoderSettings):
        return _read_tensors(settings.weights, settings.entry, settings.prefix)
    architecture = ARCHITECTURES[settings.kind]
    tensors = _read_tensors(settings.weights, architecture.checkpoint_entry, architecture.tensor_prefix)
    return {
        architecture.rename_tensor(name): tensor
        for name, tensor in tensors.items()
        if not re.search(architecture.unused_tensor_pattern, name)
    }


def _read_tensors(path: Path, entry: str | None, prefix: str) -> StateDict:
    """Read the tensors whose names start with `prefix`, without it, from a checkpoint's `entry` or its top level."""
    content = _load_checkpoint(path)
    items = content.get(entry, content) if isinstance(content, Mapping) else {}
    tensors = {
        name.removeprefix(prefix): value
        for name, value in items.items()
        if isinstance(value, torch.Tensor) and name.startswith(prefix)
    }
    if not tensors:
        actual_names = format_truncated_list(items, 4) or "nothing"
        raise UserError(f"it has no tensor whose name starts with '{prefix}', but {actual_names}")
    return tensors


def _load_checkpoint(path: Path) -> object:
    """Load a safetensors or torch file on the CPU, without executing any pickled code."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # The file is memory-mapped where its format allows, because RadFM's contains a whole language model.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except Exception as error:  # a corrupt file can raise many unrelated types
        raise UserError(
            "it is damaged, or holds objects besides tensors, which are not loaded since they can run code "
            f"({type(error).__name__}). Save its tensors alone"
        ) from None
