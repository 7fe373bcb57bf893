"""Find or download the weights of the network that segments regions.

Planning imports this module, so it must not import torch.
"""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path

from brainsweep.config.regions import WEIGHTS_SHA256
from brainsweep.utils.errors import UserError, print_message
from brainsweep.utils.files import lock_path

CITATION = (
    "Plis et al. (2024). Brainchop: providing an edge ecosystem for deployment of neuroimaging artificial "
    "intelligence models. Aperture Neuro 4. doi:10.52294/001c.123059."
)
WEIGHTS_URL = (
    "https://raw.githubusercontent.com/neuroneural/brainchop-core/6829e909b1aa8d92e7b04eebd19a1520d0ba34e9/"
    "src/models/mindsnap/model.safetensors"
)
WEIGHTS_VARIABLE = "BRAINSWEEP_WEIGHTS"
DISABLED_VALUE = "none"  # of that variable: neither look for the weights, nor download them
RELATIVE_PATH = Path("brainchop", "mindsnap", "model.safetensors")
DOWNLOAD_TIMEOUT_SECONDS = 10


def is_network_disabled() -> bool:
    """Return whether the user has disabled the regions network, by setting `WEIGHTS_VARIABLE` to `DISABLED_VALUE`."""
    return os.environ.get(WEIGHTS_VARIABLE) == DISABLED_VALUE


def find_weights() -> Path | None:
    """Return the path of the weights in `$BRAINSWEEP_WEIGHTS`, or else in the cache. Nothing is downloaded.

    Returns
    -------
    Path or None
        None if neither directory has the weights, or if the variable is `DISABLED_VALUE`.

    Raises
    ------
    UserError
        If the file in `$BRAINSWEEP_WEIGHTS` has another hash than `WEIGHTS_SHA256`.
    """
    if is_network_disabled():
        return None
    user_directory = os.environ.get(WEIGHTS_VARIABLE)
    if user_directory:
        user_path = Path(user_directory).expanduser() / RELATIVE_PATH
        if _has_expected_hash(user_path):
            return user_path
        if user_path.exists():
            raise UserError(
                f"{user_path} is not the published file: its SHA-256 should be {WEIGHTS_SHA256}. "
                f"Download it again from {WEIGHTS_URL}"
            )
    cached_path = _get_cached_path()
    return cached_path if _has_expected_hash(cached_path) else None


def fetch_weights() -> Path:
    """Return the path of the weights, after downloading them into the cache if `find_weights` finds none.

    Raises
    ------
    UserError
        If the download fails or has the wrong hash. The message says what to download and where to put it.
    """
    existing_path = find_weights()
    if existing_path:
        return existing_path
    if is_network_disabled():
        raise UserError(
            f"The regions network needs its weights, and ${WEIGHTS_VARIABLE} is '{DISABLED_VALUE}'. Unset it."
        )

    import pooch  # deferred, because planning rarely needs it

    cached_path = _get_cached_path()
    print_message(f"Downloading the weights of the regions network (390 kB) to {cached_path}")
    pooch.get_logger().setLevel("WARNING")
    downloader = pooch.HTTPDownloader(timeout=DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with lock_path(cached_path):
            pooch.retrieve(WEIGHTS_URL, WEIGHTS_SHA256, cached_path.name, cached_path.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The weights of the regions network could not be downloaded ({type(error).__name__}). On any machine, "
            f"download\n  {WEIGHTS_URL}\nand save it here as\n  {cached_path}\n"
            f"or as {RELATIVE_PATH} in a directory that ${WEIGHTS_VARIABLE} names."
        ) from None
    return cached_path


def _get_cached_path() -> Path:
    """Return the path of the downloaded weights in the user's cache directory."""
    return user_cache_path("brainsweep") / RELATIVE_PATH


def _has_expected_hash(path: Path) -> bool:
    """Return whether `path` is a file with the hash `WEIGHTS_SHA256`."""
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == WEIGHTS_SHA256
