"""Allowing one run at a time in a directory, and tying each job to the plan that it was scheduled from."""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

from brainsweep.cohorts.plan import Plan
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError

PLAN_VARIABLE = "BRAINSWEEP_PLAN"  # the hash of the saved plan, which jobs inherit


def lock_results() -> FileLock:
    """Acquire the exclusive lock on results/.

    Returns
    -------
    FileLock
        The lock. It is held until it is released or the process ends, even by a signal.

    Raises
    ------
    UserError
        If another run holds the lock.
    """
    lock = FileLock(paths.RUN_LOCK_PATH, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another run is using {paths.RESULTS_DIRECTORY.absolute()}. "
            "Wait for it to end, or run this study in another directory."
        ) from None
    return lock


def require_file_locking(directory: Path) -> None:
    """Create `directory` if necessary, and raise UserError unless its file system supports `flock`.

    Without `flock`, a lock is a plain file. A killed job would leave it behind, and its retries would wait for ever.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=directory) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise UserError(
                f"The file system of {directory.absolute()} cannot lock files ({error.strerror}), which jobs on "
                "several nodes need. Run the study on another file system, or ask for it to be mounted with `flock`."
            ) from None


def export_plan_hash() -> None:
    """Put the hash of the saved plan into the environment variable `PLAN_VARIABLE`."""
    os.environ[PLAN_VARIABLE] = hashlib.sha256(paths.PLAN_PATH.read_bytes()).hexdigest()


def load_scheduled_plan() -> Plan:
    """Load the saved plan, or raise UserError if it is not the one that this job was scheduled from."""
    return Plan.model_validate_json(_read_scheduled_plan())


def validate_plan_is_current() -> None:
    """Raise UserError if a later run has replaced the plan that this job was scheduled from.

    A job can outlive its run, as on a cluster after Snakemake was killed.
    """
    _read_scheduled_plan()


def _read_scheduled_plan() -> bytes:
    """Read the saved plan's JSON, and check its hash against `PLAN_VARIABLE`."""
    with suppress(FileNotFoundError):
        content = paths.PLAN_PATH.read_bytes()
        if hashlib.sha256(content).hexdigest() == os.environ.get(PLAN_VARIABLE):
            return content
    raise UserError(f"{paths.PLAN_PATH} is not the plan that this job was scheduled from. Run the same command again.")
