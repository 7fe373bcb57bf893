"""Concurrency: starting, joining and diagnosing child processes, and mapping a function over threads.

Importing this module does not import torch.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pkgutil import resolve_name
from tempfile import gettempdir
from typing import Any

from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError

INTERRUPTED_STATUS = -signal.SIGINT
MAX_SOCKET_DIRECTORY_LENGTH = 70  # a socket's whole path is limited to about 100 bytes
# `BaseProcess.start` also polls the other children, and an exit status can be read only once.
_reaping_lock = threading.Lock()


def get_context(start_method: str) -> Any:
    """Return a multiprocessing context for `start_method`, whose processes do not import the main module again.

    This replaces `__main__.__spec__`, which affects every later child of this process, from any context.
    """
    sys.modules["__main__"].__spec__ = ModuleSpec("__main__", None)
    return multiprocessing.get_context(start_method)


def supports_fork_and_sockets() -> bool:
    """Return whether this platform supports forked workers, and servers that listen on a temporary Unix socket.

    Both hold on Linux, if the temporary directory's path has at most `MAX_SOCKET_DIRECTORY_LENGTH` characters.
    """
    # macOS's libraries do not survive a fork.
    return sys.platform == "linux" and len(gettempdir()) <= MAX_SOCKET_DIRECTORY_LENGTH


def exit_on_interrupt() -> None:
    """Make Ctrl-C terminate this process immediately, which is safe because every write is atomic.

    A KeyboardInterrupt would wait for a long kernel, and compiled libraries can turn it into a misleading error.
    If SIGINT is ignored or has a custom handler, nothing changes.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def exit_with_parent() -> None:
    """Terminate this child process as soon as its parent has ended, even if the parent was killed.

    This returns immediately: a daemon thread waits. The process must have been started by `multiprocessing`.
    """

    def wait_for_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def start_process(process: BaseProcess) -> None:
    """Start `process`. This is safe while other threads are in `join_process`."""
    with _reaping_lock:
        process.start()


def join_process(process: BaseProcess) -> int:
    """Wait until `process` ends, and return its exit status, which is minus the signal's number if it was killed."""
    wait([process.sentinel])
    with _reaping_lock:
        process.join()
    assert process.exitcode is not None
    return process.exitcode


def describe_exit_status(status: int) -> str:
    """Describe an exit `status` from `join_process`, in a phrase that completes "The process ..."."""
    if status == INTERRUPTED_STATUS:
        return "was interrupted"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that the machine ran out of memory"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"ended with exit status {status}"


class DeviceProcess:
    """A child process that uses one GPU, and is connected to this process by a pipe. It starts in the background.

    Parameters
    ----------
    gpu
        The GPU, as CUDA_VISIBLE_DEVICES names it. With "", the child computes on the CPU.
    entry_point
        A function, as "module:function", that takes the pipe and `arguments`. It must send None once it is ready,
        and return when the pipe is closed.
    *arguments
        Further picklable arguments for `entry_point`.

    Attributes
    ----------
    connection
        The parent's end of the pipe.
    process
        The child process.
    is_ready
        Whether `wait_until_ready` has succeeded.
    """

    def __init__(self, gpu: str, entry_point: str, *arguments: object) -> None:
        context = get_context("spawn")  # CUDA does not survive a fork
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(
            target=_run_entry_point, args=[gpu, entry_point, child_connection, arguments], daemon=True
        )
        self.is_ready = False
        start_process(self.process)
        child_connection.close()

    def wait_until_ready(self) -> None:
        """Block until the child is ready. Raise `UserError` if it failed to start, as when torch cannot use its GPU."""
        if self.is_ready:
            return
        try:
            error_message = self.connection.recv()
        except EOFError:
            error_message = f"The GPU's process {describe_exit_status(self.stop())}. Run `brainsweep doctor`."
        if error_message:
            raise UserError(error_message)
        self.is_ready = True

    def has_ended(self) -> bool:
        """Return whether the child has exited, without blocking."""
        return bool(wait([self.process.sentinel], timeout=0))

    def stop(self) -> int:
        """Close the pipe, wait for the child to exit, and return its exit status."""
        self.connection.close()
        return join_process(self.process)


def _run_entry_point(gpu: str, entry_point: str, connection: Connection, arguments: tuple[object, ...]) -> None:
    """Run the child of a `DeviceProcess`, and send the message of any `UserError` to the parent."""
    exit_on_interrupt()
    exit_with_parent()
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    hardware.configure_process(thread_count=1)
    try:
        if gpu:
            hardware.require_gpu()
        resolve_name(entry_point)(connection, *arguments)
    except UserError as error:
        connection.send(str(error))
    os._exit(0)  # nothing is left to save, and finalising torch would delay the parent by a second


def receive_messages(connection: Connection) -> Iterator[Any]:
    """Yield each message from `connection` until its other end is closed."""
    while True:
        try:
            message = connection.recv()
        except (EOFError, ConnectionError):
            return
        yield message


def map_with_prefetch[T, R](function: Callable[[T], R], items: Sequence[T], worker_count: int) -> Iterator[R]:
    """Apply a function to items in a thread pool, so that one item's file access overlaps another's arithmetic.

    Parameters
    ----------
    function
        The function to apply to each item.
    items
        The inputs.
    worker_count
        The number of threads, and the maximum number of items that are processed ahead of the result being consumed.
        With 1 or less, the items are processed lazily in the calling thread.

    Yields
    ------
    object
        The result for each item, in the order of `items`.
    """
    if worker_count <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(worker_count) as executor:
        pending_results: deque[Future[R]] = deque()
        for item in items:
            pending_results.append(executor.submit(function, item))
            if len(pending_results) > worker_count:
                yield pending_results.popleft().result()
        while pending_results:
            yield pending_results.popleft().result()
