"""One run of the workflow, as the Snakefile sees it: planned when the file loads, and saved when the jobs start."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from brainsweep.cohorts.resolve import PlanningResult, resolve_study
from brainsweep.config.loading import load_study
from brainsweep.config.methods.base import EncoderShape
from brainsweep.execution import output_validation
from brainsweep.execution.encoder_weights import fetch_encoder_weights, read_encoder_shape
from brainsweep.execution.failures import check_exit_status, print_deferred_messages
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.job import Job
from brainsweep.execution.launch import JobRequest, launch_job
from brainsweep.execution.locking import (
    PLAN_VARIABLE,
    export_plan_hash,
    load_scheduled_plan,
    lock_results,
    require_file_locking,
)
from brainsweep.execution.map_weights import fetch_map_weights
from brainsweep.execution.outdated_outputs import prune_and_report_archived_models, withdraw_outdated_outputs
from brainsweep.execution.progress import PROGRESS_BY_JOB_ID, PROGRESS_VIEW_VARIABLE, JobProgress
from brainsweep.execution.rules import RuleFunctions, create_job
from brainsweep.execution.slurm_adapter import patch_job_status_query
from brainsweep.execution.workers import LocalProcesses
from brainsweep.preprocess.regions.weights import fetch_weights
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError, exit_on_user_error

STUDY_VARIABLE = "BRAINSWEEP_STUDY"  # how `brainsweep run` names the study: Snakemake would parse a --configfile itself
RULES_WITH_2D_ENCODER = {"weights", "encode", "train"}


class ScheduledJob(NamedTuple):
    """A job that Snakemake has decided to run.

    Attributes
    ----------
    job_id
        Snakemake's number for the job.
    rule_name, wildcards
        What identifies the job.
    log_path
        The job's log file.
    uses_local_gpu
        Whether the job takes one of this machine's GPUs.
    """

    job_id: int
    rule_name: str
    wildcards: Mapping[str, str]
    log_path: str
    uses_local_gpu: bool


class WorkflowRun:
    """The plan of one run, its lock on results/, and its processes.

    Creating the object plans the run. The Snakefile then calls `start` once, `run_job` for each job, and `finish`.

    Parameters
    ----------
    study_paths
        The study's YAML files. A later file overrides an earlier one.
    overrides
        Settings from Snakemake's `--config`, which override the files.
    is_cluster_job
        Whether a job on a cluster node is loading the Snakefile. It reads the saved plan, since the user's files may
        have changed after the run started.
    is_dry_run
        Whether the run only lists its jobs, and so needs no lock.

    Attributes
    ----------
    graph : JobGraph
        The study's jobs.
    rule_functions : RuleFunctions
        The source of each rule's inputs, key and resources.
    """

    def __init__(
        self,
        study_paths: Sequence[Path],
        overrides: Mapping[str, Any],
        *,
        is_cluster_job: bool = False,
        is_dry_run: bool = False,
    ) -> None:
        self._lock: FileLock | None = None
        self._local_processes: LocalProcesses | None = None
        self._archived_models: dict[Path, Path] = {}
        with exit_on_user_error():
            if is_cluster_job:
                self._planning_result = PlanningResult(load_scheduled_plan())
                repair_tokens = output_validation.read_repair_tokens()
            else:
                # Planning reads results/, so no other run may change it from here on. A first run locks in `start`.
                if paths.WORK_DIRECTORY.exists() and not is_dry_run:
                    self._lock = lock_results()
                study = load_study(study_paths, overrides)
                if not is_dry_run:
                    fetch_map_weights(study)  # first, since the plan records whether they are present
                self._planning_result = resolve_study(study)
                repair_tokens = output_validation.update_repair_tokens()
                output_validation.renew_generation_if_needed()
        self.plan = self._planning_result.plan
        self.graph = JobGraph(self.plan)
        self.rule_functions = RuleFunctions(self.graph, repair_tokens)
        os.environ.setdefault(PLAN_VARIABLE, "")  # Snakemake requires a variable that it forwards to exist already

    def start(self, scheduled_jobs: Sequence[ScheduledJob], *, is_on_cluster: bool) -> None:
        """Lock results/, start the processes that the jobs need, withdraw outdated outputs, and save the plan.

        Parameters
        ----------
        scheduled_jobs
            Every job that is to run.
        is_on_cluster
            Whether the jobs are submitted to other machines.
        """
        with exit_on_user_error():
            if is_on_cluster:
                require_file_locking(paths.WORK_DIRECTORY)
                patch_job_status_query()
            self._acquire_lock()
            if not is_on_cluster:  # first, so that the processes load while the weights are fetched
                cpu_jobs = [self._create_job(job) for job in scheduled_jobs if not job.uses_local_gpu]
                gpu_jobs = [self._create_job(job) for job in scheduled_jobs if job.uses_local_gpu]
                self._local_processes = LocalProcesses(self.plan, cpu_jobs, gpu_jobs)
            encoder_shape = self._prepare_2d_encoder(scheduled_jobs)
            if any(job.rule_name == "segment" for job in scheduled_jobs):
                fetch_weights()  # here, since compute nodes may be offline
            if self._local_processes:
                self._local_processes.wait_until_ready()
            self._archived_models = withdraw_outdated_outputs(self.graph.get_published_keys())
            self._save_plan()
            if os.environ.get(PROGRESS_VIEW_VARIABLE):
                for job in scheduled_jobs:
                    PROGRESS_BY_JOB_ID[job.job_id] = JobProgress(self._create_job(job), job.log_path, encoder_shape)

    def run_job(self, request: JobRequest) -> None:
        """Run the job that `request` describes in another process, and raise JobFailedError if it fails."""
        if self._local_processes:
            exit_status = self._local_processes.run_job(request)
        else:
            exit_status = launch_job(request, has_fork_server=False)
        check_exit_status(exit_status, request.log_path)

    def finish(self) -> None:
        """Print which models were archived, and the jobs' warnings and errors.

        An archived model that this run has reproduced exactly is deleted instead.
        """
        prune_and_report_archived_models(self._archived_models)
        print_deferred_messages()

    def _create_job(self, scheduled_job: ScheduledJob) -> Job:
        """Create the job object for one of Snakemake's jobs."""
        return create_job(self.plan, scheduled_job.rule_name, scheduled_job.wildcards)

    def _acquire_lock(self) -> None:
        """Lock results/ unless it was locked for planning. Raise UserError if another run has since saved a plan."""
        if self._lock is not None:
            return
        self._lock = lock_results()
        if paths.PLAN_PATH.exists():
            raise UserError("Another run has just used this directory. Run the same command again.")

    def _prepare_2d_encoder(self, scheduled_jobs: Sequence[ScheduledJob]) -> EncoderShape:
        """Fetch the 2D encoder's weights if a job needs them, and return its shape, or else the default shape.

        Missing weights must stop the run here: a failed job would not stop the hours of work that do not need them.
        """
        is_needed = any(job.rule_name in RULES_WITH_2D_ENCODER for job in scheduled_jobs)
        if not (is_needed and self.plan.uses_2d_encoder):
            return EncoderShape()
        return read_encoder_shape(fetch_encoder_weights(self.plan.study).directory)

    def _save_plan(self) -> None:
        """Save the plan and the folds for the jobs to read, and clear the previous run's messages and progress.

        Also record the sizes of the fold tables and a new run ID, and put the plan's hash into the environment.
        """
        self._planning_result.save()
        for cohort_name in self._planning_result.fold_assignments:
            output_validation.record_output_sizes(f"folds {cohort_name}", [paths.get_folds_path(cohort_name)])
        export_plan_hash()
        output_validation.record_run_id()
        for directory in (paths.ERRORS_DIRECTORY, paths.PROGRESS_DIRECTORY):
            shutil.rmtree(directory, ignore_errors=True)
