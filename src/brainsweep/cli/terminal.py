"""The progress view of `brainsweep run`, as a Snakemake logger plugin.

A terminal gets one table that updates in place. A pipe or a file gets a line at intervals.
"""

import logging
import threading
import time
from collections.abc import Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from brainsweep.execution.failures import INTERRUPTED_LOG_PATHS, JobFailedError
from brainsweep.execution.progress import PROGRESS_BY_JOB_ID, JobProgress, JobState
from brainsweep.report.formatting import format_count, format_duration
from brainsweep.utils.text import format_truncated_list

STAGE_ORDER = (
    "preprocessing",
    "segmenting",
    "fitting",
    "pretraining",
    "encoding",
    "training",
    "probes",
    "permutations",
    "checks",
)
REFRESH_SECONDS = 0.5
MIN_LINE_INTERVAL_SECONDS = 30  # the interval grows to a tenth of the elapsed time
MIN_FRACTION_FOR_ESTIMATE = 0.03  # of the run, before the remaining time is shown
MAX_PRINTED_FAILURES = 10
PRINTED_MESSAGE_PREFIXES = ("Nothing to be done", "Unlocked")
# Parts of Snakemake's warnings and errors that repeat what the view already shows.
REDUNDANT_MESSAGE_PARTS = (
    JobFailedError.__name__,
    "Exiting because",
    "Complete log",
    "At least one job did not",
    "Shutting down",
    "of rule folds were",
)


class LogHandler(LogHandlerBase):
    """The handler of Snakemake's log records. It updates each job's state, and a thread draws the view."""

    writes_to_stream = True
    writes_to_file = False
    has_filter = True
    has_formatter = True
    needs_rulegraph = False

    def __post_init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.printed_failure_count = 0
        self.stop_event = threading.Event()
        self.view_thread = threading.Thread(target=self._show_progress, daemon=True)

    def emit(self, record: logging.LogRecord) -> None:
        """Apply a record about a job to that job's state, and print any other record that the user needs."""
        event = getattr(record, "event", None)
        job = PROGRESS_BY_JOB_ID.get(getattr(record, "jobid", getattr(record, "job_id", -1)))
        if job and event == LogEvent.JOB_INFO:
            job.state = JobState.RUNNING
            if not self.view_thread.ident:
                self.view_thread.start()
        elif job and event == LogEvent.JOB_FINISHED:
            job.mark_done()
        elif job and event == LogEvent.JOB_ERROR:
            self._handle_job_error(job, getattr(record, "rule_msg", "") or "")
        elif _should_print(record):
            self.console.print(record.getMessage())

    def close(self) -> None:
        """Draw the final state of the view, and stop its thread."""
        self.stop_event.set()
        if self.view_thread.ident:
            self.view_thread.join()

    def _handle_job_error(self, job: JobProgress, executor_message: str) -> None:
        """Mark `job` as interrupted or failed, and print the path of its log for the first few failures."""
        if job.log_path in INTERRUPTED_LOG_PATHS:
            job.state = JobState.INTERRUPTED
            return
        if job.state is not JobState.FAILED and self.printed_failure_count < MAX_PRINTED_FAILURES:
            self.printed_failure_count += 1
            self.console.print(f"A job failed: see {job.log_path}. {executor_message}".strip())
        job.state = JobState.FAILED

    def _show_progress(self) -> None:
        """Draw the view until `close` is called."""
        jobs = list(PROGRESS_BY_JOB_ID.values())
        start_time = time.monotonic()
        if self.console.is_terminal:
            with Live(console=self.console, auto_refresh=False, redirect_stdout=False) as live:
                while not self.stop_event.wait(REFRESH_SECONDS):
                    live.update(render_progress_table(jobs, time.monotonic() - start_time), refresh=True)
                live.update(render_progress_table(jobs, time.monotonic() - start_time))
            return
        self.console.print(f"Running {format_count(len(jobs), 'job')}.")
        while not self.stop_event.wait(max(MIN_LINE_INTERVAL_SECONDS, (time.monotonic() - start_time) / 10)):
            self.console.print(format_progress_line(jobs, time.monotonic() - start_time))
        self.console.print(format_progress_line(jobs, time.monotonic() - start_time))


def render_progress_table(jobs: Sequence[JobProgress], elapsed_seconds: float) -> Group:
    """Render a progress bar for each stage of `jobs`, above a summary of the run after `elapsed_seconds`."""
    table = Table.grid(padding=(0, 2))
    for stage, stage_jobs in _group_by_stage(jobs).items():
        running_count = _count_jobs_in_state(stage_jobs, JobState.RUNNING)
        table.add_row(
            stage,
            ProgressBar(1, _compute_completed_fraction(stage_jobs), width=24),
            _format_completed_count(stage_jobs),
            f"{running_count} running" if running_count else "",
            style="bold" if running_count else "dim",
        )
    return Group(table, Text(_format_summary(jobs, elapsed_seconds)))


def format_progress_line(jobs: Sequence[JobProgress], elapsed_seconds: float) -> str:
    """Format a summary of the run after `elapsed_seconds`, with the progress of each stage that is running."""
    parts = [_format_summary(jobs, elapsed_seconds)]
    for stage, stage_jobs in _group_by_stage(jobs).items():
        if _count_jobs_in_state(stage_jobs, JobState.RUNNING):
            parts.append(f"{stage} {_format_completed_count(stage_jobs)}")
    return "; ".join(parts)


def _should_print(record: logging.LogRecord) -> bool:
    """Return whether a record has one of `PRINTED_MESSAGE_PREFIXES`, or is a warning or error that the view lacks."""
    message = record.getMessage()
    if message.startswith(PRINTED_MESSAGE_PREFIXES):
        return True
    return record.levelno >= logging.WARNING and not any(part in message for part in REDUNDANT_MESSAGE_PARTS)


def _group_by_stage(jobs: Sequence[JobProgress]) -> dict[str, list[JobProgress]]:
    """Group jobs by their stage, in the order of the pipeline."""
    jobs_by_stage: dict[str, list[JobProgress]] = {}
    for job in jobs:
        jobs_by_stage.setdefault(job.stage, []).append(job)
    stages = sorted(jobs_by_stage, key=lambda stage: STAGE_ORDER.index(stage.split()[0]))
    return {stage: jobs_by_stage[stage] for stage in stages}


def _count_jobs_in_state(jobs: Sequence[JobProgress], state: JobState) -> int:
    """Count the jobs whose state is `state`."""
    return sum(job.state is state for job in jobs)


def _compute_completed_fraction(jobs: Sequence[JobProgress]) -> float:
    """Compute the mean progress of `jobs`, weighted by their estimated durations."""
    completed_seconds = sum(job.completed_fraction * job.estimated_seconds for job in jobs)
    return completed_seconds / sum(job.estimated_seconds for job in jobs)


def _format_completed_count(jobs: Sequence[JobProgress]) -> str:
    """Format "3 of 12 scans", where a scan counts once per level and method, or else "1 of 4 jobs"."""
    scan_count = sum(job.scan_count for job in jobs)
    if not scan_count:
        return f"{_count_jobs_in_state(jobs, JobState.DONE):,} of {format_count(len(jobs), 'job')}"
    completed_count = round(sum(job.completed_fraction * job.scan_count for job in jobs))
    return f"{completed_count:,} of {format_count(scan_count, 'scan')}"


def _format_summary(jobs: Sequence[JobProgress], elapsed_seconds: float) -> str:
    """Format the overall percentage, the remaining time, and the numbers of failed scans and jobs."""
    fraction = _compute_completed_fraction(jobs)
    parts = [f"{int(100 * fraction + 1e-6)} % after {format_duration(elapsed_seconds)}"]
    if fraction > MIN_FRACTION_FOR_ESTIMATE and _count_jobs_in_state(jobs, JobState.RUNNING):
        parts.append(f"about {format_duration(elapsed_seconds * (1 - fraction) / fraction)} left")
    failed_scans = list(dict.fromkeys(scan for job in jobs for scan in job.failed_scans))
    if failed_scans:
        parts.append(f"{format_count(len(failed_scans), 'scan')} failed ({format_truncated_list(failed_scans, 3)})")
    for state in (JobState.FAILED, JobState.INTERRUPTED):
        job_count = _count_jobs_in_state(jobs, state)
        if job_count:
            parts.append(f"{format_count(job_count, 'job')} {state}")
    return ", ".join(parts)
