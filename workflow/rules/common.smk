# What the rules share: the job classes that write their inputs, wildcard constraints, threads, and the script runner.

import math
import os
import re
from pathlib import Path

from brainsweep.config.base import NAME_PATTERN, SEGMENTED_LEVEL
from brainsweep.config.levels import LEVEL_DEFINITIONS
from brainsweep.config.methods.base import FitMode
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.execution.jobs.cards import list_card_paths
from brainsweep.execution.jobs.encoding import EncodeBatches
from brainsweep.execution.jobs.fitting import (
    FetchEncoderWeights,
    FitReduction,
    ImportEncoder,
    PretrainEncoder,
    SummariseBatch,
)
from brainsweep.execution.jobs.models import AssessNetwork, FitProbes, PermuteLabels, TrainNetwork
from brainsweep.execution.jobs.preprocessing import (
    FindDuplicateSubjects,
    PreprocessBatch,
    SynthesiseCohort,
    ValidateScans,
)
from brainsweep.execution.jobs.reports import REPORT_FILES, SummariseQc
from brainsweep.execution.launch import JobRequest
from brainsweep.execution.locking import PLAN_VARIABLE
from brainsweep.utils.hardware import list_visible_gpus

FIT_JOBS = (FitReduction, PretrainEncoder, ImportEncoder)
SCAN_CHECK_JOBS = (ValidateScans, FindDuplicateSubjects)
SCRIPTS_DIRECTORY = Path(workflow.basedir, "workflow/scripts")
CLUSTER_THREAD_COUNT = 4
LOCAL_GPU_COUNT = len(list_visible_gpus()) if workflow.is_main_process else 0

if LOCAL_GPU_COUNT and "gpu_slot" not in workflow.global_resources:
    workflow.register_resource("gpu_slot", LOCAL_GPU_COUNT)


def run_script(script_name, rule, wildcards, output, log, threads, resources):
    """Run a script of workflow/scripts/ for one job, in a process that has already imported its libraries.

    Snakemake's `script` directive would import torch again for each job, and would rerun every job whenever an
    installation changes the script's modification time.
    """
    request = JobRequest(
        script_path=str(SCRIPTS_DIRECTORY / script_name),
        rule_name=rule,
        wildcards=dict(wildcards.items()),
        output_paths=[str(path) for path in output],
        log_path=str(log[0]),
        thread_count=threads,
        resources=dict(resources.items()),
        plan_hash=os.environ[PLAN_VARIABLE],
    )
    workflow_run.run_job(request)


def match_any(names):
    """Build a regular expression that matches exactly the given names."""
    return "|".join(re.escape(name) for name in names) or "(?!)"


def match_methods(predicate):
    """Build a regular expression that matches the names of the methods whose settings satisfy `predicate`."""
    return match_any(name for name, method in study.methods.items() if predicate(method))


def match_tasks(predicate):
    """Build a regular expression that matches the names of the tasks whose settings satisfy `predicate`."""
    return match_any(name for name, task in study.tasks.items() if predicate(task))


def count_gpu_slots(wildcards):
    """Return 1 if the job takes one of this machine's GPUs. On a cluster, the profile requests them from Slurm."""
    return int(LOCAL_GPU_COUNT > 0 and workflow.local_exec)


def count_matrix_threads(wildcards):
    """Return the threads of a job of large matrix products. Shorter jobs leave fewer cores idle at the end."""
    if not workflow.local_exec or not workflow.is_main_process:
        return CLUSTER_THREAD_COUNT
    return min(8, math.ceil(workflow.cores / 4))


def count_network_threads(wildcards):
    """Return the threads of a job that runs a neural network. With a local GPU, they only read and write files."""
    if count_gpu_slots(wildcards):
        return min(4, math.ceil(workflow.cores / (4 * LOCAL_GPU_COUNT)))
    return count_matrix_threads(wildcards)


wildcard_constraints:
    cohort=match_any(workflow_run.plan.cohorts),
    source=match_any(workflow_run.plan.cohorts),
    task=NAME_PATTERN,
    method=match_any(study.methods),
    level=match_any(LEVEL_DEFINITIONS),
    batch=r"\d+",
    fold=r"\d+",
    scan="[^/]+",
