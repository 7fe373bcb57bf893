"""Starting a job's process. Importing torch takes seconds, so local jobs fork from a server that has imported it."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from pkgutil import resolve_name
from typing import Any, NamedTuple

from brainsweep.config.base import PreprocessingSettings
from brainsweep.utils import hardware
from brainsweep.utils.processes import (
    exit_on_interrupt,
    get_context,
    join_process,
    start_process,
    supports_fork_and_sockets,
)

PRELOAD_VARIABLE = "BRAINSWEEP_PRELOAD"  # tells the fork server what to load
PRELOAD_MODULE = "brainsweep.execution.forkserver_preload"
JOB_PROCESS_MODULE = "brainsweep.execution.job_process"  # imported by name, since it must follow the thread settings


class JobRequest(NamedTuple):
    """One job as Snakemake schedules it, in a form that can be sent to another process.

    Attributes
    ----------
    script_path
        The script under workflow/scripts/ whose `main(job)` does the work.
    rule_name, wildcards
        What identifies the job.
    output_paths, log_path
        The rule's declared files.
    thread_count
        The CPU threads that the job may use.
    resources
        The rule's resources, with those that the profile sets.
    plan_hash
        The hash of the plan that the job was scheduled from.
    """

    script_path: str
    rule_name: str
    wildcards: dict[str, str]
    output_paths: list[str]
    log_path: str
    thread_count: int
    resources: dict[str, Any]
    plan_hash: str


def is_gpu_requested(resources: Any) -> bool:
    """Return whether a job's Snakemake `resources` request a GPU.

    Each scheduler has its own name for that, such as `gpus` or `nvidia_gpu`. So any resource counts whose name has
    "gpu" but not "per_gpu", unless its value is 0, empty or None. A `gres` that names a GPU counts too.
    """
    for name, value in resources.items():
        is_gpu_resource = "gpu" in name.lower() and "per_gpu" not in name
        if is_gpu_resource and str(value) not in ("0", "", "None"):
            return True
    return "gpu" in str(resources.get("gres"))


def start_fork_server(module_names: Iterable[str], levels: Iterable[str], settings: PreprocessingSettings) -> bool:
    """Start the process that local CPU jobs fork from. It loads their libraries in the background.

    Parameters
    ----------
    module_names
        Each slow module, once for each job that imports it. One that a single job imports is not preloaded.
    levels
        The preprocessing levels whose template and networks are preloaded.
    settings
        The study's preprocessing settings.

    Returns
    -------
    bool
        False if this platform cannot have a fork server, in which case nothing was started.
    """
    if not supports_fork_and_sockets():
        return False
    shared_module_names = [name for name, job_count in Counter(module_names).items() if job_count > 1]
    os.environ[PRELOAD_VARIABLE] = json.dumps([shared_module_names, list(levels), settings.model_dump_json()])
    get_context("forkserver").set_forkserver_preload([PRELOAD_MODULE])
    forkserver.ensure_running()
    return True


def launch_job(request: JobRequest, *, has_fork_server: bool) -> int:
    """Run a job in a process of its own, and wait for it to end.

    Parameters
    ----------
    request
        The job to run.
    has_fork_server
        Whether `start_fork_server` has succeeded. Otherwise, and for a job with a GPU, a new interpreter starts.

    Returns
    -------
    int
        The exit status of the process.
    """
    can_fork = has_fork_server and not is_gpu_requested(request.resources)  # CUDA does not survive a fork
    context = get_context("forkserver" if can_fork else "spawn")
    process = context.Process(target=run_request, args=[request])
    start_process(process)
    return join_process(process)


def run_request(request: JobRequest) -> None:
    """Configure the calling process for a job, and run the job in it."""
    exit_on_interrupt()
    hardware.configure_process(request.thread_count)
    _call_by_name(f"{JOB_PROCESS_MODULE}:run_job", request)


def call_in_new_process(function_name: str, *arguments: Any) -> Any:
    """Call a function in a new interpreter, so that it can choose a device other than the caller's.

    Parameters
    ----------
    function_name
        The function, as "module:function".
    *arguments
        Its arguments, which must be picklable.

    Returns
    -------
    object
        The function's return value.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_by_name, function_name, *arguments).result()


def _call_by_name(function_name: str, *arguments: Any) -> Any:
    """Import the function "module:function", and call it."""
    return resolve_name(function_name)(*arguments)
