"""The link between Snakemake's rules and the job classes: each rule's job, inputs, key, memory and time limit."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import EncoderShape
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.job import Job
from brainsweep.execution.jobs import encoding, fitting, models, preprocessing, reports
from brainsweep.execution.output_validation import GENERATION_PATH
from brainsweep.utils.errors import exit_on_user_error
from brainsweep.utils.hashing import compute_digest

JOB_CLASSES: dict[str, type[Job]] = {
    "folds": preprocessing.SaveFolds,
    "synthesise": preprocessing.SynthesiseCohort,
    "preprocess": preprocessing.PreprocessBatch,
    "segment": preprocessing.SegmentBatch,
    "volume": preprocessing.PreprocessScan,
    "validate_scans": preprocessing.ValidateScans,
    "find_duplicate_subjects": preprocessing.FindDuplicateSubjects,
    "weights": fitting.FetchEncoderWeights,
    "summarise": fitting.SummariseBatch,
    "fit": fitting.FitReductionOnFold,
    "fit_corpus": fitting.FitReductionOnCorpus,
    "pretrain": fitting.PretrainOnCorpus,
    "pretrain_fold": fitting.PretrainOnFold,
    "import_encoder": fitting.ImportEncoder,
    "encode": encoding.EncodeBatches,
    "compute_features": encoding.EncodeBatches,
    "probe": models.FitProbes,
    "linear_probe": models.FitProbes,
    "linear_task_probe": models.FitProbes,
    "score": models.FitProbes,
    "permute": models.PermuteLabels,
    "train": models.TrainNetwork,
    "assess": models.AssessNetwork,
    "assess_masks": models.AssessNetwork,
    "assess_external": models.AssessNetwork,
    "summarise_qc": reports.SummariseQc,
    "cost_page": reports.WriteCostPage,
    "map": reports.WriteMap,
    "report": reports.WriteReport,
}
INTEGER_WILDCARDS = ("batch", "fold")
UNNAMED_INPUTS = "unnamed"

LIBRARY_MEMORY_MB = 1000
STARTUP_MINUTES = 10
MAX_RESUMABLE_MINUTES = 24 * 60
CPU_TIME_SAFETY_FACTOR = 6  # allows for a slow core and a large scan together
GPU_OPERATIONS_PER_SECOND = 1.5e13

type Wildcards = Mapping[str, str]
type JobClasses = type[Job] | tuple[type[Job], ...]


def create_job(plan: Plan, rule_name: str, wildcards: Wildcards) -> Job:
    """Create the job that Snakemake identifies by a rule and its wildcards.

    Parameters
    ----------
    plan
        The study with its tables resolved.
    rule_name
        A key of `JOB_CLASSES`.
    wildcards
        The value of each wildcard, as text.

    Returns
    -------
    Job
        An instance of the rule's job class.
    """
    job_fields: dict[str, Any] = {}
    for name, value in wildcards.items():
        job_fields[name] = int(value) if name in INTEGER_WILDCARDS else value
    return JOB_CLASSES[rule_name](plan, **job_fields)


class RuleFunctions:
    """A factory of the functions of wildcards that the rules give to `input`, `params` and `resources`.

    Parameters
    ----------
    graph
        The study's jobs.
    repair_tokens
        A number for each output file that was once found truncated. It enters the job's key, to force one rerun.
    """

    def __init__(self, graph: JobGraph, repair_tokens: Mapping[str, int]) -> None:
        self.graph = graph
        self.repair_tokens = repair_tokens

    def bind_inputs(self, rule_name: str, **producers: JobClasses) -> Callable[[Wildcards], dict[str, list[str]]]:
        """Return a function that lists a job's input files by name, for Snakemake's `unpack`.

        Parameters
        ----------
        rule_name
            The rule whose inputs are listed.
        **producers
            For each input name, the class or classes of the jobs that write those files. The job decides which files
            it needs, so one that no keyword covers is still an input, under the name `UNNAMED_INPUTS`.

        Returns
        -------
        callable
            A function from wildcards to lists of paths by input name. The cache generation is always among them.
        """

        def list_inputs(wildcards: Wildcards) -> dict[str, list[str]]:
            inputs = {"cache_generation": [str(GENERATION_PATH)]}
            with exit_on_user_error():
                for input_job in self.graph.iterate_input_jobs(self._create_job(rule_name, wildcards)):
                    names = (name for name, job_classes in producers.items() if isinstance(input_job, job_classes))
                    input_name = next(names, UNNAMED_INPUTS)
                    inputs.setdefault(input_name, []).append(str(input_job.get_output_path()))
            return inputs

        return list_inputs

    def bind_key(self, rule_name: str) -> Callable[[Wildcards], str]:
        """Return a function from wildcards to the key of a job of `rule_name`. A changed key makes Snakemake rerun."""

        def compute_key(wildcards: Wildcards) -> str:
            job = self._create_job(rule_name, wildcards)
            repair_token = self.repair_tokens.get(str(job.get_output_path()))
            return compute_digest(self.graph.get_key(job), repair_token)

        return compute_key

    def bind_memory_mb(self, rule_name: str, base_mb: int = LIBRARY_MEMORY_MB) -> Callable[..., int]:
        """Return a function from wildcards and attempt to the memory of a job of `rule_name`.

        That is `base_mb` plus the job's estimate. A retry doubles it.
        """

        def estimate_memory_mb(wildcards: Wildcards, attempt: int) -> int:
            cost = self._create_job(rule_name, wildcards).estimate_cost(EncoderShape())
            return math.ceil(base_mb + cost.memory_mb) * 2 ** (attempt - 1)

        return estimate_memory_mb

    def bind_runtime_minutes(self, rule_name: str, base_minutes: int = STARTUP_MINUTES) -> Callable[..., int]:
        """Return a function from wildcards and attempt to the minutes of a job of `rule_name`.

        They are `base_minutes` plus the job's estimate. A retry doubles them, up to `MAX_RESUMABLE_MINUTES` for a job
        that can resume from a checkpoint.
        """

        def estimate_runtime_minutes(wildcards: Wildcards, attempt: int) -> int:
            job = self._create_job(rule_name, wildcards)
            cost = job.estimate_cost(EncoderShape())
            seconds = CPU_TIME_SAFETY_FACTOR * cost.seconds + cost.operations / GPU_OPERATIONS_PER_SECOND
            minutes = math.ceil(base_minutes + seconds / 60) * 2 ** (attempt - 1)
            return min(minutes, MAX_RESUMABLE_MINUTES) if job.is_resumable else minutes

        return estimate_runtime_minutes

    def _create_job(self, rule_name: str, wildcards: Wildcards) -> Job:
        """Create a job of this graph's plan."""
        return create_job(self.graph.plan, rule_name, wildcards)
