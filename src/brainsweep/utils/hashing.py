"""Cache keys: short digests of the values, files and arrays that a stored result was computed from.

A change to any digest here invalidates every stored result.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

DIGEST_LENGTH = 24


def compute_digest(*parts: object) -> str:
    """Compute a short hash of JSON-serialisable values.

    Parameters
    ----------
    *parts
        The values. Their order matters, and the order of a dictionary's keys does not.

    Returns
    -------
    str
        `DIGEST_LENGTH` hexadecimal digits.
    """
    serialised = json.dumps(parts, sort_keys=True).encode()
    return hashlib.sha256(serialised).hexdigest()[:DIGEST_LENGTH]


def derive_seed(*parts: object) -> int:
    """Derive a 96-bit random seed from the JSON-serialisable `parts`, which is the same in every process."""
    return int(compute_digest(*parts), 16)


def compute_file_signature(paths: Iterable[Path]) -> str:
    """Compute a key that changes whenever the files may have changed, without reading their contents.

    The key covers the size and the modification time of each file, and its inode's change time, which detects a
    replacement that preserves the first two. Files that were unpacked together can share all three, so the path and
    the change time of any symbolic link count too.

    Parameters
    ----------
    paths
        Existing files, in a reproducible order.

    Returns
    -------
    str
        The digest of the files' metadata.
    """
    records = []
    for path in paths:
        file_status = path.stat()
        link_status = path.lstat()
        records.append(
            (str(path), file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns, link_status.st_ctime_ns)
        )
    return compute_digest(records)


def compute_content_key(paths: Iterable[Path]) -> str:
    """Compute a key of the bytes of the files at `paths`, in order. The names of the files do not count."""
    file_hashes = []
    for path in paths:
        with path.open("rb") as file:
            file_hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return compute_digest(file_hashes)


def compute_array_key(*arrays: np.ndarray) -> str:
    """Compute a key of the shapes and the bytes of `arrays`, which does not depend on their memory layout."""
    records = []
    for array in arrays:
        array_hash = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
        records.append((array.shape, array_hash))
    return compute_digest(records)
