"""The body of a job's process: it sets up the log and the device, runs the rule's script, and reports errors."""

import logging
import os
import runpy
import shlex
import sys
import time
from functools import partial
from pathlib import Path
from typing import override

from brainsweep.execution.failures import defer_message
from brainsweep.execution.job import Job, logger
from brainsweep.execution.jobs.fitting import LAUNCHER_VARIABLE
from brainsweep.execution.launch import JobRequest, is_gpu_requested
from brainsweep.execution.locking import PLAN_VARIABLE, load_scheduled_plan, validate_plan_is_current
from brainsweep.execution.output_validation import record_output_sizes
from brainsweep.execution.progress import PROGRESS_VIEW_VARIABLE, write_progress
from brainsweep.execution.rules import create_job
from brainsweep.utils import hardware
from brainsweep.utils.errors import UpstreamFailureError, UserError, exit_on_user_error, get_user_message
from brainsweep.utils.timing import PROGRESS_LISTENERS, clock

OUT_OF_MEMORY_STATUS = 3  # any status but a user error's, so that a worker is replaced
OUT_OF_MEMORY_MESSAGE = (
    "The GPU ran out of memory in the job whose log is %s. Check with `nvidia-smi` that no other program uses the GPU. "
    "For pretraining, lower `device_batch`. For a segmentation, lower `crop`."
)


class DeferredMessageHandler(logging.Handler):
    """A logging handler that stores each message, to be printed at the end of the run."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        defer_message(record.getMessage())


def run_job(request: JobRequest) -> None:
    """Run one job in the calling process.

    Parameters
    ----------
    request
        The job to run.

    Raises
    ------
    SystemExit
        With status 1 after an error that the user can fix, or `OUT_OF_MEMORY_STATUS` if the GPU ran out of memory.
        Any other exception is logged and propagates.
    """
    clock.job_start_time = time.monotonic()
    os.environ[PLAN_VARIABLE] = request.plan_hash
    with exit_on_user_error():
        _configure_logging(request.log_path)
        logger.info(
            "%s %s, on %d threads", request.rule_name, " ".join(request.wildcards.values()), request.thread_count
        )
        try:
            _select_device(request)
            os.environ[LAUNCHER_VARIABLE] = shlex.join(_build_launcher_command(request))
            job = create_job(load_scheduled_plan(), request.rule_name, request.wildcards)
            run_script(Path(request.script_path), job)
            _commit_outputs(request)
        except Exception as error:
            if hardware.is_gpu_memory_error(error):
                logger.info("The job failed.", exc_info=True)
                logger.error(OUT_OF_MEMORY_MESSAGE, request.log_path)
                raise SystemExit(OUT_OF_MEMORY_STATUS) from None
            _log_failure(error)
            raise
        elapsed_seconds = time.monotonic() - clock.job_start_time
        logger.info("done in %.1f s, with a peak of %.0f MB", elapsed_seconds, hardware.get_peak_memory_mb())


def run_script(script_path: Path, job: Job) -> None:
    """Execute the Python file at `script_path`, and call its `main` function with `job`."""
    script_globals = runpy.run_path(str(script_path))
    script_globals["main"](job)


def _configure_logging(log_path: str) -> None:
    """Send log records to `log_path`, and keep warnings and errors for the end of the run too.

    The log file is overwritten. With the progress view, standard error is redirected to it, and progress is written to
    a file for the view.
    """
    logging.raiseExceptions = False  # on a full disk, the job's own error is the one to show
    file_handler = logging.FileHandler(log_path, "w", encoding="utf-8")
    logging.basicConfig(handlers=[file_handler], format="%(asctime)s %(message)s", force=True)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)
    logger.handlers = [DeferredMessageHandler(logging.WARNING)]
    if os.environ.get(PROGRESS_VIEW_VARIABLE) and file_handler.stream:
        os.dup2(file_handler.stream.fileno(), sys.stderr.fileno())  # only the progress view writes to the terminal
        PROGRESS_LISTENERS[:] = [partial(write_progress, log_path)]


def _log_failure(error: Exception) -> None:
    """Log the message of an error that the user can fix, or else the traceback."""
    message = get_user_message(error)
    if not message:
        logger.info("The job failed.", exc_info=error)
    elif isinstance(error, UpstreamFailureError):
        logger.info(message)  # another job reports the cause
    else:
        logger.error(message)


def _select_device(request: JobRequest) -> None:
    """Require a usable GPU if the job's resources request one, and hide all GPUs otherwise."""
    if is_gpu_requested(request.resources):
        hardware.require_gpu()
    else:
        hardware.hide_gpus()


def _build_launcher_command(request: JobRequest) -> list[str]:
    """Build the `srun` command that starts a multi-process job on its nodes.

    It is empty unless the job has the resource `mpi` and runs under Slurm.
    """
    resources = request.resources
    if not (resources.get("mpi") and "SLURM_JOB_ID" in os.environ):
        return []
    # Snakemake clears Slurm's variables, so srun must be told the job's layout again.
    node_count = resources.get("nodes") or 1
    tasks_per_node = resources.get("tasks_per_node") or resources.get("tasks", 1) // node_count
    return [
        *shlex.split(resources["mpi"]),
        f"--nodes={node_count}",
        f"--ntasks-per-node={tasks_per_node}",
        f"--cpus-per-task={request.thread_count}",
        "--kill-on-bad-exit",
        "--wait=0",
    ]


def _commit_outputs(request: JobRequest) -> None:
    """Record the sizes of the job's outputs. If a later run has replaced the plan, delete them and raise UserError."""
    output_paths = [Path(path) for path in request.output_paths]
    try:
        validate_plan_is_current()
    except UserError:
        for path in output_paths:
            path.unlink(missing_ok=True)
        raise
    record_output_sizes(request.log_path, output_paths)
