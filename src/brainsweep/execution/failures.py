"""Telling the user why a job failed, even if its process was killed before it could say so."""

from contextlib import suppress
from pathlib import Path

from brainsweep.utils import paths
from brainsweep.utils.errors import print_message
from brainsweep.utils.hashing import compute_digest
from brainsweep.utils.processes import INTERRUPTED_STATUS, describe_exit_status

INTERRUPTED_LOG_PATHS: set[str] = set()  # of the jobs that Ctrl-C ended, which Snakemake reports as failures


class JobFailedError(Exception):
    """A job's process ended with a non-zero exit status."""


def check_exit_status(exit_status: int, log_path: str) -> None:
    """Raise JobFailedError unless a job's process succeeded.

    If Ctrl-C ended the process, `log_path` is also added to `INTERRUPTED_LOG_PATHS`.

    Parameters
    ----------
    exit_status
        The status of the process. A negative value is minus the number of the signal that killed it.
    log_path
        The job's log. A signal is recorded there, and printed again when the run ends.
    """
    if exit_status == 0:
        return
    cause = describe_exit_status(exit_status)
    if exit_status == INTERRUPTED_STATUS:
        INTERRUPTED_LOG_PATHS.add(log_path)
    if exit_status < 0:
        with suppress(OSError), Path(log_path).open("a", encoding="utf-8") as log_file:
            print(f"The job's process {cause}.", file=log_file)
        defer_message(f"A job's process {cause}. Run the same command again: finished work is kept.")
    raise JobFailedError(f"Its process {cause}. See {log_path}.")


def defer_message(message: str) -> None:
    """Write a warning or an error to a file, for `print_deferred_messages` to print at the end of the run.

    Identical messages are stored once. An OSError is ignored.
    """
    with suppress(OSError):
        paths.ERRORS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        Path(paths.ERRORS_DIRECTORY, compute_digest(message)).write_text(message, encoding="utf-8")


def print_deferred_messages() -> None:
    """Print each distinct message that `defer_message` has stored during this run."""
    for path in sorted(paths.ERRORS_DIRECTORY.glob("*")):
        message = path.read_text(encoding="utf-8")
        if message:
            print_message(message)
