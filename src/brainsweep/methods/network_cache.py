"""A cache of frozen networks, which a long-lived GPU worker keeps between jobs.

A worker serves one run. The cache is disabled in other processes, because a notebook may outlive a network's files.
"""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

MAX_NETWORKS = 6  # an encoder for each of five folds, and the 2D encoder

logger = logging.getLogger("brainsweep")
_is_enabled = False


def enable_cache() -> None:
    """Make `load_network` cache its results for the rest of this process."""
    global _is_enabled
    _is_enabled = True


def is_cache_enabled() -> bool:
    """Return whether `load_network` caches its results in this process."""
    return _is_enabled


def load_network[T](load: Callable[..., T], *arguments: object) -> T:
    """Load a frozen network, or return the cached one if the cache is enabled.

    Parameters
    ----------
    load
        The function that builds the network.
    *arguments
        The arguments of `load`, which must be hashable.

    Returns
    -------
    object
        The result of ``load(*arguments)``. Later jobs may share it, so the caller must not change its weights.
    """
    if _is_enabled:
        return _load_cached(load, *arguments)
    return load(*arguments)


@lru_cache(MAX_NETWORKS)
def _load_cached(load: Callable[..., Any], *arguments: object) -> Any:
    """Call `load`, and keep the result for later calls with equal arguments."""
    network = load(*arguments)
    logger.info("loaded a network, which later jobs reuse")
    return network
