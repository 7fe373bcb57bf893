"""The progress of each job in a run. Jobs write it to files, and the terminal's view reads them."""

from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

from brainsweep.config.methods.base import EncoderShape
from brainsweep.execution.job import Job
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.readers.manifests import get_failures
from brainsweep.utils import paths
from brainsweep.utils.files import read_json
from brainsweep.utils.hashing import compute_digest

PROGRESS_VIEW_VARIABLE = "BRAINSWEEP_WATCHED"  # set while the terminal shows the progress view
JOB_STARTUP_SECONDS = 0.3
DEFAULT_STAGE = "checks and report"


class JobState(StrEnum):
    """The states of a job. It starts as WAITING, becomes RUNNING, and ends in one of the other three."""

    WAITING = auto()
    RUNNING = auto()
    DONE = auto()
    FAILED = auto()
    INTERRUPTED = auto()


class JobProgress:
    """The state and the completed fraction of one job.

    Parameters
    ----------
    job
        The job to track.
    log_path
        The job's log file, which also identifies its progress file.
    encoder_shape
        The size of the study's 2D encoder, for the estimate of the job's duration.

    Attributes
    ----------
    stage : str
        The row of the progress view that counts this job.
    estimated_seconds : float
        The job's duration on one core, which is its weight in the overall progress.
    failed_scans : list of str
        The names of the scans that a finished preprocessing job could not process.
    """

    def __init__(self, job: Job, log_path: str, encoder_shape: EncoderShape) -> None:
        self.job = job
        self.log_path = log_path
        self.state = JobState.WAITING
        self.stage = job.stage.partition(",")[0] or DEFAULT_STAGE
        self.estimated_seconds = JOB_STARTUP_SECONDS + job.estimate_cost(encoder_shape).core_seconds
        self.scan_count = job.scan_count
        self.failed_scans: list[str] = []
        self._max_fraction = 0.0

    @property
    def completed_fraction(self) -> float:
        """Progress in [0, 1], and 1 for a failed job. It never decreases, although each loop in a job starts at 0."""
        if self.state in (JobState.DONE, JobState.FAILED):
            return 1.0
        if self.state is JobState.RUNNING:
            with suppress(OSError, ValueError):
                reported_fraction = float(_get_progress_path(self.log_path).read_text())
                self._max_fraction = max(self._max_fraction, reported_fraction)
        return self._max_fraction

    def mark_done(self) -> None:
        """Record that the job has succeeded, and read which of the user's scans it could not preprocess."""
        self.state = JobState.DONE
        job = self.job
        if isinstance(job, PreprocessBatch) and not job.plan.cohorts[job.cohort].simulated_from:
            self.failed_scans = list(get_failures(read_json(job.get_output_path())))


PROGRESS_BY_JOB_ID: dict[int, JobProgress] = {}  # filled when a run with a progress view starts


def write_progress(log_path: str, completed_fraction: float) -> None:
    """Store the `completed_fraction` of the job whose log is `log_path`, for the progress view to read.

    An OSError is ignored, so that it cannot fail the job.
    """
    with suppress(OSError):
        paths.PROGRESS_DIRECTORY.mkdir(exist_ok=True)
        _get_progress_path(log_path).write_text(str(completed_fraction))


def _get_progress_path(log_path: str) -> Path:
    """Return the progress file of the job whose log is `log_path`."""
    return paths.PROGRESS_DIRECTORY / compute_digest(log_path)
