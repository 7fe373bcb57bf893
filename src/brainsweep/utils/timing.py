"""Measurement of the compute time that each scan costs, and progress reports for long loops."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from brainsweep.utils import hardware

logger = logging.getLogger("brainsweep")

PROGRESS_INTERVAL_SECONDS = 20
PROGRESS_LISTENERS: list[Callable[[float], None]] = []  # each receives the completed fraction after every item


class SharedClock:
    """A thread-safe clock that divides the elapsed time among the scans that are being processed.

    While n scans are in progress, the clock runs n times more slowly, so that their durations sum to the total time.

    Parameters
    ----------
    read_source_seconds
        The underlying monotonic clock.

    Attributes
    ----------
    job_start_time
        The value of `time.monotonic` when the current job started.
    compilation_count
        The number of networks that this process has compiled. The code that compiles one increments it.
    """

    def __init__(self, read_source_seconds: Callable[[], float]) -> None:
        self.job_start_time = time.monotonic()
        self.compilation_count = 0
        self._read_source_seconds = read_source_seconds
        self._last_source_seconds: float | None = None
        self._elapsed_seconds = 0.0
        self._active_scan_count = 0
        self._lock = threading.Lock()

    def read_seconds(self) -> float:
        """Return the current reading. It advances by the elapsed time divided by the number of scans in progress."""
        return self._advance(scan_count_change=0)

    def add_seconds(self, seconds: float) -> None:
        """Advance the clock by the `seconds` that another process spent on behalf of this one."""
        with self._lock:
            self._elapsed_seconds += seconds

    @contextmanager
    def track_scan(self) -> Iterator[None]:
        """Count one more scan as in progress, for the duration of the `with` block or of the decorated function."""
        self._advance(scan_count_change=1)
        try:
            yield
        finally:
            self._advance(scan_count_change=-1)

    def time_call[T](self, function: Callable[[], T]) -> tuple[T, float]:
        """Call a function, and measure its duration without compilation, which is not part of a scan's cost.

        Parameters
        ----------
        function
            The work to time. If it compiles a network, it is called again, and the last call is the one measured.

        Returns
        -------
        result : object
            The value that `function` returned.
        seconds : float
            The duration on this clock.
        """
        while True:
            initial_compilation_count = self.compilation_count
            start_seconds = self.read_seconds()
            result = function()
            if self.compilation_count == initial_compilation_count:
                return result, self.read_seconds() - start_seconds

    def _advance(self, scan_count_change: int) -> float:
        """Add the time since the last reading, then change the number of active scans. Return the new reading."""
        with self._lock:
            source_seconds = self._read_source_seconds()
            if self._last_source_seconds is not None:
                interval_seconds = source_seconds - self._last_source_seconds
                self._elapsed_seconds += interval_seconds / max(self._active_scan_count, 1)
            self._last_source_seconds = source_seconds
            self._active_scan_count += scan_count_change
            return self._elapsed_seconds


def _read_device_seconds() -> float:
    """Return the CPU time, which other load does not inflate, or on a GPU the wall time once its queue is empty."""
    import torch  # planning imports this module

    if hardware.get_device().type != "cuda":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


clock = SharedClock(_read_device_seconds)


def track_progress[T](items: Iterable[T], total: int, label: str, unit: str = "scan") -> Iterator[T]:
    """Iterate over items, and report the progress to the log, to standard error and to `PROGRESS_LISTENERS`.

    A line is printed at most every `PROGRESS_INTERVAL_SECONDS`. It is a whole line and not an updating bar, because
    several jobs share one terminal.

    Parameters
    ----------
    items
        The items to iterate over.
    total
        The number of items.
    label
        The text that starts each line.
    unit
        The noun for one item, which the line uses for the rate.

    Yields
    ------
    object
        Each of `items`, unchanged.
    """
    start_time = time.monotonic()
    last_report_time = start_time
    for completed_count, item in enumerate(items, 1):
        yield item
        for listener in PROGRESS_LISTENERS:
            listener(completed_count / total)
        now = time.monotonic()
        if now - last_report_time > PROGRESS_INTERVAL_SECONDS:
            last_report_time = now
            line = tqdm.format_meter(completed_count, total, now - start_time, ncols=0, prefix=label, unit=unit)
            logger.info(line)
            print(line, file=sys.stderr, flush=True)
