"""Run the brain extraction networks in a GPU server, while each scan's other steps run on a core of their own.

The networks are about half of a scan's work on a CPU. The other steps are thousands of small operations with frequent
synchronisation, which suit a GPU poorly. This module is the client, and imports no torch. The server is
`brain_server`.
"""

import atexit
import logging
import os
import shutil
from collections.abc import Iterable
from multiprocessing.connection import Client
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.levels import extracts_brain
from brainsweep.utils import hardware
from brainsweep.utils.processes import DeviceProcess, supports_fork_and_sockets
from brainsweep.utils.timing import clock

ADDRESS_VARIABLE = "BRAINSWEEP_BRAIN_SERVER"
GPU_NAME_VARIABLE = "BRAINSWEEP_BRAIN_SERVER_GPU"

logger = logging.getLogger("brainsweep")


def can_offload(levels: Iterable[str], settings: PreprocessingSettings) -> bool:
    """Return whether preprocessing would use the server's networks, and this machine can run the server.

    This does not check that the machine has a GPU: the caller must.

    Parameters
    ----------
    levels
        The levels to preprocess.
    settings
        The preprocessing settings. The server implements only `engine: torch` with `brain: quick`.
    """
    uses_quick_extractor = settings.engine == "torch" and settings.brain == "quick"
    if not uses_quick_extractor or not supports_fork_and_sockets():
        return False
    if not any(extracts_brain(level) for level in levels):
        return False
    # In exclusive mode, the server would lock the GPU's worker out.
    return hardware.query_gpu("compute_mode") != "Exclusive_Process"


def start_brain_server(gpu: str) -> DeviceProcess:
    """Start the server, and put its address in the environment of this process and of its later children.

    Parameters
    ----------
    gpu
        The server's GPU, as `CUDA_VISIBLE_DEVICES` names it.

    Returns
    -------
    DeviceProcess
        The server. Call its `wait_until_ready` before the first request.
    """
    directory = mkdtemp(prefix="brainsweep-")  # accessible only to this user
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    address = str(Path(directory, "socket"))
    os.environ[ADDRESS_VARIABLE] = address
    os.environ[GPU_NAME_VARIABLE] = hardware.query_gpu("name") or "a GPU"
    return DeviceProcess(gpu, "brainsweep.preprocess.brain_server:serve_logits", address)


def request_logits(volume: np.ndarray) -> np.ndarray | None:
    """Run a brain extraction network in the server, and add the server's time to this process's clock.

    If the request fails, a warning is logged, and the caller must run the network itself.

    Parameters
    ----------
    volume : ndarray of shape (size, size, size)
        Standardised intensities. The size selects the network.

    Returns
    -------
    ndarray of shape (size, size, size), or None
        The logit of each voxel being brain, or None if there is no working server.
    """
    if ADDRESS_VARIABLE not in os.environ:
        return None
    try:
        with Client(os.environ[ADDRESS_VARIABLE]) as connection:
            connection.send(volume)
            logits, seconds = connection.recv()
    except (EOFError, OSError):
        logger.warning("Brain extraction failed on the GPU, which may be out of memory. It ran on the CPU instead.")
        return None
    clock.add_seconds(seconds)
    return logits


def describe_preprocessing_hardware() -> dict[str, str | int]:
    """Return `hardware.describe_hardware()`, with the server's GPU named beside the processor.

    The GPU is named only if a server was started and this process computes on the CPU, even if requests failed.
    """
    description = hardware.describe_hardware()
    if ADDRESS_VARIABLE in os.environ and description["device"] == "cpu":
        description["hardware"] = f"{description['hardware']} with {os.environ[GPU_NAME_VARIABLE]}"
    return description
