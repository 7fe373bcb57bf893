"""Wrap the behaviour of nibabel that is not part of its documented interface.

This module relies on two details: an `ArrayProxy` reads from whatever its `file_like` attribute holds, and header
repairs are reported through the logger "nibabel.global".
"""

import logging

import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from numpy.typing import ArrayLike

MAX_TRAILING_BYTES = 2**20  # read after the voxels, to reach the end of the gzip stream


def silence_header_repairs() -> None:
    """Stop nibabel from reporting on standard error each header field that it repairs."""
    logging.getLogger("nibabel.global").setLevel(logging.ERROR)


def read_proxy_voxels(proxy: ArrayLike) -> np.ndarray:
    """Read the voxels of a nibabel image, and verify the checksum if its file is compressed with gzip.

    nibabel stops reading before the checksum, and so would accept corrupt voxels. A gzip file is also decompressed
    by ISA-L here, which is faster than zlib.

    Parameters
    ----------
    proxy
        The image's `dataobj`. The proxy of a gzip file cannot be read again afterwards.

    Returns
    -------
    ndarray
        The voxels, with the file's slope and intercept applied.
    """
    if not isinstance(proxy, ArrayProxy) or not str(proxy.file_like).lower().endswith((".gz", ".mgz")):
        return np.asarray(proxy)
    with igzip.open(proxy.file_like) as stream:
        proxy.file_like = stream
        voxels = np.asarray(proxy)
        stream.read(MAX_TRAILING_BYTES)
    return voxels
