"""Serve the brain extraction networks on a GPU to the preprocessing processes. `offload` is the client."""

import time
from contextlib import suppress
from multiprocessing.connection import Connection, Listener
from threading import Lock, Thread

import numpy as np
import torch

from brainsweep.preprocess.steps import brain_extraction
from brainsweep.utils import hardware

MAX_PENDING_CONNECTIONS = 512

_device_lock = Lock()


def serve_logits(parent_connection: Connection, address: str) -> None:
    """Answer the requests of `offload.request_logits` until the parent process closes its pipe.

    Parameters
    ----------
    parent_connection
        The pipe to the parent, on which the server signals that it is listening.
    address
        The path of the Unix socket to listen on.
    """
    with Listener(address, backlog=MAX_PENDING_CONNECTIONS) as listener:
        parent_connection.send(None)  # requests wait in the socket's backlog until the warm-up below has finished
        for size in brain_extraction.INPUT_SIZES:  # so that no scan's time includes loading the kernels
            _compute_timed_logits(np.zeros((size,) * 3, np.float32))
        Thread(target=_accept_connections, args=[listener], daemon=True).start()
        parent_connection.poll(timeout=None)  # the parent sends nothing, so this returns when it closes the pipe


def _accept_connections(listener: Listener) -> None:
    """Start a thread for each request, so that one request's transfers overlap another's computation."""
    with suppress(OSError):
        while True:
            Thread(target=_answer_request, args=[listener.accept()], daemon=True).start()


def _answer_request(connection: Connection) -> None:
    """Answer one request. If the GPU fails, close `connection`: the client then warns, and computes on its CPU."""
    with connection, suppress(EOFError, OSError, RuntimeError):
        connection.send(_compute_timed_logits(connection.recv()))


@torch.no_grad()
def _compute_timed_logits(volume: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the brain logits of a cubic `volume`, and the seconds for which it occupied the device."""
    with _device_lock:
        start_time = time.perf_counter()
        network = brain_extraction.get_network(len(volume))
        logits = hardware.to_numpy(network(hardware.to_tensor(volume)))
        return logits, time.perf_counter() - start_time
