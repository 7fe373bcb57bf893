"""The on-disk cache of arrays.

Each file is in safetensors format. Its header holds JSON metadata: the format version, the cache key of the inputs
that the arrays were computed from, the installed library versions, and whatever the caller adds.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from brainsweep.utils.errors import CorruptFileError, UserError, validate_format_version
from brainsweep.utils.files import lock_path, write_atomically
from brainsweep.utils.versions import STORE_FORMAT, format_installed_versions

Arrays = dict[str, np.ndarray]
READ_ERRORS = (FileNotFoundError, CorruptFileError)  # what reading a missing or truncated file raises
_HEADER_FIELD = "brainsweep"


def save_arrays(path: Path, key: str, arrays: Mapping[str, np.ndarray], **metadata: object) -> None:
    """Write arrays to a file atomically, with their cache key.

    Parameters
    ----------
    path
        The file to create or replace.
    key
        The cache key of the inputs that the arrays were computed from.
    arrays
        The arrays, by name.
    **metadata
        Further JSON-serialisable values, which `read_metadata` returns.
    """
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"format": STORE_FORMAT, "key": key, "versions": format_installed_versions(), **metadata}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(contiguous_arrays, {_HEADER_FIELD: json.dumps(header)}))


def load_arrays(path: Path) -> Arrays:
    """Return the arrays that `save_arrays` wrote to `path`, by name. Raise the same errors as `read_metadata`."""
    read_metadata(path)  # verifies that the file is complete, and in a known format
    return safetensors.numpy.load_file(path)


def read_metadata(path: Path) -> dict[str, Any]:
    """Read the metadata of a stored file without loading its arrays.

    Parameters
    ----------
    path
        A file that `save_arrays` wrote.

    Returns
    -------
    dict
        The entries "format", "key" and "versions", and the keyword arguments that were passed to `save_arrays`.

    Raises
    ------
    FileNotFoundError
        If the file does not exist.
    CorruptFileError
        If the file is truncated, or has no metadata.
    UserError
        If a later release wrote the file.
    """
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()[_HEADER_FIELD])
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise CorruptFileError(path) from None
    validate_format_version(path, metadata["format"], STORE_FORMAT)
    return metadata


def group_arrays(arrays: Arrays) -> dict[str, Arrays]:
    """Nest arrays that are named "group/name".

    Parameters
    ----------
    arrays
        The arrays, by full name. The last slash ends the group, and a name without a slash is in the group "".

    Returns
    -------
    dict
        The arrays by group, and then by name, in the order of their sorted full names.
    """
    groups: dict[str, Arrays] = {}
    for full_name, array in sorted(arrays.items()):
        group, _, name = full_name.rpartition("/")
        groups.setdefault(group, {})[name] = array
    return groups


def is_cached(path: Path, key: str | None = None) -> bool:
    """Return whether a stored file is complete and has the expected cache key.

    A file that a later release wrote raises `UserError`.

    Parameters
    ----------
    path
        The file, which need not exist.
    key
        The expected cache key. With None, any key matches.
    """
    try:
        stored_key = read_metadata(path)["key"]
    except READ_ERRORS:
        return False
    return key is None or key == stored_key


def require_cached(path: Path, rule: str, key: str | None = None) -> Path:
    """Verify that a file from an earlier job is still valid.

    Snakemake tracks only the manifest of that job, so it does not notice when one of the job's other files is deleted.

    Parameters
    ----------
    path
        The stored file.
    rule
        The Snakemake rule that writes the file, which the error message tells the user to rerun.
    key
        The expected cache key. With None, any key matches.

    Returns
    -------
    Path
        `path`, unchanged.

    Raises
    ------
    UserError
        If the file is missing or truncated, or has another key.
    """
    if not is_cached(path, key):
        raise UserError(
            f"{path} was deleted, cut off or replaced. "
            f"Run again with `--forcerun {rule}`: it makes only what is missing."
        )
    return path


def get_or_compute(path: Path, key: str, compute: Callable[[], tuple[Arrays, dict[str, Any]]]) -> Path:
    """Compute and store arrays, unless they are already cached. Concurrent jobs compute them only once.

    Parameters
    ----------
    path
        The file that caches the arrays.
    key
        The cache key of the inputs.
    compute
        A function that returns the arrays and their metadata. It is called only on a cache miss.

    Returns
    -------
    Path
        `path`, which now holds the arrays.
    """
    if is_cached(path, key):
        return path
    with lock_path(path):
        # Another job may have written the file while this one waited for the lock.
        if not is_cached(path, key):
            arrays, metadata = compute()
            save_arrays(path, key, arrays, **metadata)
    return path
