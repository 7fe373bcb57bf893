"""Errors that the user can fix, which are shown as one message with no traceback."""

import errno
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MAX_REPORTED_ERRORS = 50

logger = logging.getLogger("brainsweep")


class UserError(Exception):
    """An error that the user can fix. Its one parameter, the message, names the cause and the fix.

    Examples
    --------
    >>> try:
    ...     brainsweep.Model("nowhere")
    ... except brainsweep.UserError as error:
    ...     print("holds no readable model.json" in str(error))
    True
    """


class ScanError(UserError):
    """One scan cannot be processed. The other scans are not affected."""


class CorruptFileError(UserError):
    """A stored file is truncated or otherwise unreadable.

    Parameters
    ----------
    path
        The file, as the message names it.
    fix
        A sentence that tells the user how to restore the file.
    """

    def __init__(self, path: object, fix: str = "Run its study again, or copy it again.") -> None:
        super().__init__(f"{path} is cut off or damaged. {fix}")


class UpstreamFailureError(UserError):
    """A job cannot run because of a failure that another job reports."""


class ErrorCollector:
    """Collects the `UserError` of several validation steps, so that one message reports all of them.

    Attributes
    ----------
    messages
        The messages collected so far. Callers may append to the list.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Suppress a `UserError` that the `with` block raises, and store its message."""
        try:
            yield
        except UserError as error:
            self.messages.append(str(error))

    def raise_collected(self) -> None:
        """Raise one `UserError` that lists the distinct collected messages, if there are any.

        It counts all of them, and lists only the first `MAX_REPORTED_ERRORS`.
        """
        messages = list(dict.fromkeys(self.messages))
        if len(messages) > 1:
            heading = f"There are {len(messages)} problems."
            raise UserError("\n\n- ".join([heading, *messages[:MAX_REPORTED_ERRORS]]))
        if messages:
            raise UserError(messages[0])


def validate_format_version(path: object, actual_version: int, latest_version: int) -> None:
    """Reject a file that a later release of brainsweep wrote.

    Parameters
    ----------
    path
        The file, as the message names it.
    actual_version
        The format version that the file records.
    latest_version
        The highest format version that this release reads.

    Raises
    ------
    UserError
        If `actual_version` exceeds `latest_version`.
    """
    if actual_version > latest_version:
        raise UserError(f"{path} is from a later release (format {actual_version}). Upgrade brainsweep.")


def get_user_message(error: BaseException) -> str | None:
    """Return the message to show for an error that the user can fix.

    Parameters
    ----------
    error
        Any exception.

    Returns
    -------
    str or None
        The cause and the fix for a `UserError`, a full disk or an inaccessible path. None for any other exception,
        which needs a traceback.
    """
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            "The disk is full, or your quota is used up. "
            "Free some space and run the same command again: finished work is kept."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"{error.filename} cannot be used ({error.strerror}). Check the path and its permissions."
    if isinstance(error, UserError):
        return str(error)
    return None


@contextmanager
def add_scan_context(scan: str, level: str) -> Iterator[None]:
    """Convert a `ScanError` in the `with` block to a `UserError` that names the scan and stops the job.

    Use this where a method may reject a volume that preprocessing has accepted.

    Parameters
    ----------
    scan
        The name of the scan.
    level
        The preprocessing level of the volume, such as "P7".
    """
    try:
        yield
    except ScanError as error:
        raise UserError(
            f"{scan} cannot be used at {level}: {error}. To go on without it, list it under `exclude`."
        ) from None


@contextmanager
def convert_numerical_errors() -> Iterator[None]:
    """Convert to a `ScanError` the exceptions that numerical code raises for an image that is unlike any head."""
    try:
        yield
    except (ValueError, IndexError, ArithmeticError) as error:
        logger.info("an image could not be processed", exc_info=True)
        raise ScanError(f"it could not be processed, and may be no head ({error})") from error


def raise_scan_errors(messages: Sequence[str]) -> None:
    """Raise one UserError that lists each distinct message of the failed scans. Do nothing if `messages` is empty."""
    if messages:
        raise UserError("\n  ".join(["Some scans failed. All the others are done.", *dict.fromkeys(messages)]))


def print_message(message: str) -> None:
    """Print `message` to standard error, after the program's name and between blank lines."""
    print(f"\nbrainsweep: {message}\n", file=sys.stderr, flush=True)


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Print the message of an error that the user can fix, and exit with status 1. Other errors propagate."""
    try:
        yield
    except Exception as error:
        message = get_user_message(error)
        if message is None:
            raise
        print_message(message)
        raise SystemExit(1) from None
