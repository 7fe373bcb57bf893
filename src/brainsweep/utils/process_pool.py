"""Apply a function to scans with a forked process for each core, for the commands that run outside a study."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError
from brainsweep.utils.processes import (
    DeviceProcess,
    exit_on_interrupt,
    exit_with_parent,
    get_context,
    map_with_prefetch,
    supports_fork_and_sockets,
)

# A worker inherits the function and the items when it is forked, so neither is pickled.
_worker_function: Callable[[Any], Any]
_worker_items: Sequence[Any]


def map_over_cores[T, R](
    function: Callable[[T], R],
    items: Sequence[T],
    *,
    process_memory_mb: float,
    preload: Callable[[], object] = lambda: None,
    gpu_concurrency: int | None = None,
    start_gpu_server: Callable[[str], DeviceProcess | None] = lambda gpu: None,
) -> Iterator[R]:
    """Apply a function to items in forked workers, up to one for each torch thread.

    With fewer than two workers, or without `supports_fork_and_sockets`, the items are processed in this process.

    The caller must not have computed with torch yet, since neither its threads nor CUDA survive a fork. If workers are
    forked, they compute on the CPU, and this process is left with one thread and no visible GPU.

    Parameters
    ----------
    function
        The function to apply to each item. It may be a closure, but its result must be picklable.
    items
        The inputs.
    process_memory_mb
        The memory that one worker needs, in MiB. It limits the number of workers.
    preload
        Loads what all items share. It is called once, in this process, and the workers inherit what it loads.
    gpu_concurrency
        Set this if `function` should compute on a GPU where there is one. The work then stays in this process, with
        this many items in progress at a time.
    start_gpu_server
        Starts a server process for the workers on the GPU that it is given, or returns None. It is called only if
        workers are forked and a GPU is visible.

    Yields
    ------
    object
        The result for each item, in the order of `items`.

    Raises
    ------
    UserError
        If a worker is killed.
    """
    gpus = hardware.list_visible_gpus()
    if gpus and gpu_concurrency is not None:
        preload()
        yield from map_with_prefetch(function, items, gpu_concurrency)
        return

    thread_count = torch.get_num_threads()
    max_process_count = int(hardware.get_total_memory_mb() // process_memory_mb)
    process_count = min(thread_count, len(items), max_process_count)
    if process_count < 2 or not supports_fork_and_sockets():
        preload()
        yield from map_with_prefetch(function, items, hardware.get_scan_concurrency())
        return

    gpu_server = start_gpu_server(gpus[0]) if gpus else None
    # Neither CUDA nor torch's thread pool survives a fork, so preloading must start neither.
    hardware.hide_gpus()
    hardware.configure_process(1)
    preload()
    if gpu_server:
        gpu_server.wait_until_ready()

    worker_arguments = (function, items, thread_count // process_count)
    with ProcessPoolExecutor(process_count, get_context("fork"), _initialise_worker, worker_arguments) as pool:
        try:
            yield from pool.map(_process_item_in_worker, range(len(items)))
        except BrokenProcessPool:
            raise UserError(
                f"One of {process_count} processes was killed, which usually means that the machine ran out of "
                "memory. Run the command again with fewer `--threads`."
            ) from None


def _initialise_worker(function: Callable[[Any], Any], items: Sequence[Any], thread_count: int) -> None:
    """Store the work in a forked worker process, tie the worker's life to its parent's, and set its threads."""
    global _worker_function, _worker_items
    _worker_function = function
    _worker_items = items
    exit_on_interrupt()
    exit_with_parent()
    hardware.configure_process(thread_count)


def _process_item_in_worker(index: int) -> Any:
    """Apply the function that `_initialise_worker` stored to the item at `index`."""
    return _worker_function(_worker_items[index])
