"""The long-lived processes of a run on one machine.

A CPU job forks from the fork server. A GPU job goes to that GPU's worker, which keeps its CUDA context, networks and
compiled graphs between jobs.
"""

import gc
from collections.abc import Iterable, Sequence
from importlib import import_module
from multiprocessing.connection import Connection
from queue import LifoQueue

from brainsweep.cohorts.plan import Plan
from brainsweep.execution.failures import defer_message
from brainsweep.execution.job import Job
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.launch import JOB_PROCESS_MODULE, JobRequest, launch_job, run_request, start_fork_server
from brainsweep.methods import network_cache
from brainsweep.preprocess.offload import can_offload, start_brain_server
from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError
from brainsweep.utils.processes import DeviceProcess, receive_messages

USER_ERROR_STATUS = 1


class Worker:
    """A process that runs one job at a time on one device, and is replaced if it ends.

    Parameters
    ----------
    gpu
        The GPU, as CUDA_VISIBLE_DEVICES names it. With "", the worker computes on the CPU.
    module_names
        The modules that the worker imports while it waits for its first job.
    """

    def __init__(self, gpu: str, module_names: Iterable[str] = ()) -> None:
        self.gpu = gpu
        self.module_names = sorted({JOB_PROCESS_MODULE, *module_names})
        self.process = self._start_process()

    def run_job(self, request: JobRequest) -> int:
        """Run a job in the worker, and return the exit status that a process of its own would have had."""
        if self.process.has_ended():
            self.process.stop()
            self.process = self._start_process()
        try:
            self.process.wait_until_ready()
            self.process.connection.send(request)
            return self.process.connection.recv()
        except (EOFError, ConnectionError):
            return self.process.stop()
        except UserError as error:  # the replacement process could not start
            defer_message(str(error))
            return self.process.stop() or USER_ERROR_STATUS

    def _start_process(self) -> DeviceProcess:
        """Start the worker's process in the background."""
        return DeviceProcess(self.gpu, f"{__name__}:_serve_jobs", self.module_names)


class WorkerPool:
    """One worker for each GPU. Snakemake's threads submit jobs to the pool concurrently.

    Parameters
    ----------
    gpus
        The GPUs, as CUDA_VISIBLE_DEVICES names them.
    module_names
        The modules that each worker imports while it waits for its first job.
    """

    def __init__(self, gpus: Sequence[str], module_names: Sequence[str] = ()) -> None:
        self.workers = [Worker(gpu, module_names) for gpu in gpus]
        # The worker that finished last is the most likely to hold the next job's networks.
        self._idle_workers: LifoQueue[Worker] = LifoQueue()
        for worker in self.workers:
            self._idle_workers.put(worker)

    def run_job(self, request: JobRequest) -> int:
        """Wait for an idle worker, run the job in it, and return the exit status."""
        worker = self._idle_workers.get()
        try:
            return worker.run_job(request)
        finally:
            self._idle_workers.put(worker)


class LocalProcesses:
    """The fork server, GPU workers and brain extraction server of one run. They start in the background.

    Parameters
    ----------
    plan
        The run's plan.
    cpu_jobs, gpu_jobs
        The jobs that are to run without and with one of this machine's GPUs.
    """

    def __init__(self, plan: Plan, cpu_jobs: Sequence[Job], gpu_jobs: Sequence[Job]) -> None:
        gpus = hardware.list_visible_gpus()
        settings = plan.study.preprocessing
        levels = {job.level for job in cpu_jobs if isinstance(job, PreprocessBatch)}
        self.brain_server = start_brain_server(gpus[0]) if gpus and can_offload(levels, settings) else None
        self.worker_pool = WorkerPool(gpus[: len(gpu_jobs)], _list_preload_modules(gpu_jobs))
        self.has_fork_server = start_fork_server(_list_preload_modules(cpu_jobs), plan.preprocessed_levels, settings)

    def wait_until_ready(self) -> None:
        """Wait for the GPU processes to start. Raise UserError if torch cannot use a GPU, before any job finds out."""
        if self.brain_server:
            self.brain_server.wait_until_ready()
        for worker in self.worker_pool.workers:
            worker.process.wait_until_ready()

    def run_job(self, request: JobRequest) -> int:
        """Run a job in a GPU worker if it holds a `gpu_slot`, or else in its own process. Return the exit status."""
        if request.resources.get("gpu_slot") and self.worker_pool.workers:
            return self.worker_pool.run_job(request)
        return launch_job(request, has_fork_server=self.has_fork_server)


def _list_preload_modules(jobs: Sequence[Job]) -> list[str]:
    """List each slow module once for each of `jobs` that imports it."""
    return [module_name for job in jobs for module_name in job.get_preload_modules()]


def _serve_jobs(connection: Connection, module_names: Sequence[str]) -> None:
    """Run the jobs that arrive on `connection` until it closes, and answer each with its exit status.

    Any failure but a user error ends the process, since the CUDA context may be unusable after it.
    """
    connection.send(None)  # tells `wait_until_ready` that the process has started
    network_cache.enable_cache()
    for module_name in module_names:
        import_module(module_name)
    gc.freeze()  # so that the collection after each job skips the libraries' objects
    for request in receive_messages(connection):
        hardware.reset_peak_memory()
        exit_status = 0
        try:
            run_request(request)
        except SystemExit as exit_request:
            if exit_request.code != USER_ERROR_STATUS:
                raise
            exit_status = USER_ERROR_STATUS
        connection.send(exit_status)
        hardware.release_gpu_memory()
