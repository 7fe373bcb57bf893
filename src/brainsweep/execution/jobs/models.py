"""Jobs that use the labels: they fit probes or train networks in each fold, and score cohorts with them.

A probe is an estimator that is fitted on fixed features. A case is one visit that a task predicts. A block is the set
of features that one method gives at one level. A job's `source` is an external or simulated cohort to score; without
one, the job scores the held-out subjects of the task's own cohort.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import override

from brainsweep.cohorts.plan import CONFOUND_PROBE, NUISANCE_METHODS, MethodLevel, Plan
from brainsweep.config.base import NO_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.tabular import CONFOUNDS, CovariatesSettings
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.execution.job import (
    PASSES_PER_TRAINING_STEP,
    TORCH_OPTIMISER_MODULE,
    VOLUME_READ_SECONDS,
    Job,
    JobCost,
)
from brainsweep.execution.jobs.encoding import list_encoding_jobs
from brainsweep.execution.jobs.fitting import list_preparation_jobs
from brainsweep.execution.jobs.preprocessing import list_preprocessing_jobs, list_validation_jobs
from brainsweep.utils import paths
from brainsweep.utils.versions import MODEL_FORMAT, STAGE_VERSIONS

# The cost of a probe on a large fold, per element of its feature matrix.
ITERATIVE_OPERATIONS_PER_VALUE = 15_000


@dataclass(frozen=True)
class TaskLabels(Job):
    """Represent the rows and columns that a task uses in the cohort `source`. It has no output, and never runs."""

    task: str
    source: str

    @override
    def get_input_signature(self) -> object:
        settings = self.study.tasks[self.task]
        task_plan = self.plan.tasks[self.task]
        training_cohort = self.plan.cohorts[settings.cohort]
        label_cohort = self.plan.cohorts[self.source].simulated_from or self.source
        case_fields = [tuple(vars(case).values()) for case in task_plan.cohorts[label_cohort].cases]
        return [
            settings.target,
            [variable.model_dump() for variable in task_plan.label_variables],
            task_plan.classes,
            task_plan.modalities,
            case_fields,
            training_cohort.folds,
            training_cohort.repeats,
            training_cohort.groups,
        ]


@dataclass(frozen=True)
class ModelJob(Job):
    """Base class of the jobs that concern one task, method and level."""

    task: str
    method: str
    level: str

    @property
    def training_cohort(self) -> str:
        """The name of the task's cross-validated cohort."""
        return self.study.tasks[self.task].cohort


@dataclass(frozen=True)
class FitProbes(ModelJob):
    """Fit each probe in each fold, score the held-out subjects, and export the models.

    With a `source`, it only scores that cohort with the models that are already fitted.
    """

    source: str | None = None

    stage = "probes"

    @property
    def scored_cohort(self) -> str:
        """The name of the cohort that the job scores."""
        return self.source or self.training_cohort

    @property
    def copies_cohort(self) -> str | None:
        """The name of the simulated cohort from which the probes learn to ignore the scanner, if they do."""
        return self.plan.get_copies_cohort(self.task, self.method)

    @property
    def blocks_by_probe(self) -> dict[str, list[MethodLevel]]:
        """The blocks that each probe reads, with `CONFOUND_PROBE` if the method is also scored with confounds."""
        blocks = self.plan.list_feature_blocks(self.method, self.level)
        blocks_by_probe = dict.fromkeys(self.plan.list_probes(self.task, self.method), blocks)
        if self.plan.is_scored_with_confounds(self.task, self.method):
            blocks_by_probe[CONFOUND_PROBE] = [*blocks, MethodLevel(CONFOUNDS, NO_LEVEL)]
        return blocks_by_probe

    @override
    def get_output_path(self) -> Path:
        return paths.get_scores_path(self.task, self.method, self.level, self.source, is_trained=False)

    @override
    def get_parameters(self) -> object:
        task_parameters = self.plan.get_task(self.task).get_model_parameters()
        return [STAGE_VERSIONS["probe"], self.study.seed, task_parameters, bool(self.copies_cohort)]

    @override
    def get_input_signature(self) -> object:
        blocks_by_probe = self.blocks_by_probe
        block_methods = [block.method for blocks in blocks_by_probe.values() for block in blocks]
        table_signatures = [
            self.plan.signatures.get(f"table {self.task} {method} {self.scored_cohort}")
            for method in [*block_methods, *NUISANCE_METHODS]
        ]
        # Regional volumes have no encoding job, whose key would hold their method's settings.
        region_parameters = [
            self.study.methods[block.method].parameters
            for block in self.plan.list_feature_blocks(self.method, self.level)
            if block.level == SEGMENTED_LEVEL
        ]
        return [MODEL_FORMAT, blocks_by_probe, table_signatures, *region_parameters]

    @override
    def get_dependencies(self) -> list[Job]:
        plan = self.plan
        dependencies: list[Job] = [TaskLabels(plan, self.task, self.scored_cohort)]
        # Even a method that reads only a table depends on the scans, to verify that no two are copies.
        dependencies += list_preprocessing_jobs(plan, self.scored_cohort, self.level)

        encoded_cohorts = [self.scored_cohort]
        if self.source:
            dependencies.append(replace(self, source=None))
        else:
            dependencies += list_validation_jobs(plan)
            if self.copies_cohort:
                encoded_cohorts.append(self.copies_cohort)

        blocks = plan.list_feature_blocks(self.method, self.level)
        for cohort in encoded_cohorts:
            for method, level in plan.list_encoded_blocks(self.method, self.level):
                dependencies += list_encoding_jobs(plan, self.training_cohort, method, level, cohort)
            if any(block.level == SEGMENTED_LEVEL for block in blocks):
                dependencies += list_preprocessing_jobs(plan, cohort, SEGMENTED_LEVEL)
        if plan.tasks[self.task].adjusted_volumes:  # a copy is adjusted for its original's, and so needs none
            dependencies += list_preprocessing_jobs(plan, self.scored_cohort, SEGMENTED_LEVEL)
        return dependencies

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        task_plan = self.plan.tasks[self.task]
        cohort_cases = task_plan.cohorts.get(self.scored_cohort, task_plan.cohorts[self.training_cohort])
        case_count = len(cohort_cases.cases)

        members = [self.study.methods[name] for name in self.study.list_members(self.method)]
        features_per_scan = sum(
            member.estimate_feature_count(encoder_shape) for member in members if member.uses_images
        )
        feature_count = len(task_plan.modalities) * features_per_scan

        fit_count = len(self.blocks_by_probe) * len(self.plan.get_test_folds(self.task))
        exact_operations = case_count**2 * feature_count + 50 * case_count**3
        iterative_operations = ITERATIVE_OPERATIONS_PER_VALUE * case_count * feature_count
        operations = 0 if self.source else fit_count * min(exact_operations, iterative_operations)
        matrix_count = 3 if len(self.study.probes) > 1 else 2
        return JobCost(
            memory_mb=200 + 4 * matrix_count * case_count * feature_count / 2**20,
            seconds=fit_count * case_count / 500 + operations / 5e10,
        )

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.probes"]


@dataclass(frozen=True)
class PermuteLabels(ModelJob):
    """Refit one method's probes on permuted labels, for the permutation test."""

    stage = "permutations"

    @property
    def probe_job(self) -> FitProbes:
        """The job that fits the same probes on the true labels."""
        return FitProbes(self.plan, self.task, self.method, self.level)

    @property
    def probes(self) -> list[str]:
        """The names of the probes that are refitted: the method's own, except `fewshot`."""
        return [probe for probe in self.plan.list_probes(self.task, self.method) if probe != "fewshot"]

    @override
    def get_output_path(self) -> Path:
        return paths.get_permutations_path(self.task, self.method, self.level)

    @override
    def get_input_signature(self) -> object:
        return [self.study.permutations, self.plan.signatures[f"columns {self.training_cohort}"]]

    @override
    def get_dependencies(self) -> list[Job]:
        return [self.probe_job]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        fold_count = len(self.plan.get_test_folds(self.task, include_repeats=False))
        fit_count = self.study.permutations * fold_count * len(self.probes)
        member_count = len(self.study.list_members(self.method))
        case_count = len(self.plan.tasks[self.task].cohorts[self.training_cohort].cases)
        seconds = fit_count * member_count * (0.1 + case_count**3 / 1e9)
        return self.probe_job.estimate_cost(encoder_shape)._replace(seconds=seconds)

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.permutations", *self.probe_job.get_preload_modules()]


@dataclass(frozen=True)
class NetworkJob(ModelJob):
    """Base class of the jobs that train or apply a network that learns from the labels."""

    stage = "training, at most"

    @property
    def input_level(self) -> str:
        """The preprocessing level of the volumes that the network takes."""
        return self.study.tasks[self.task].get_input_level(self.level)

    @override
    def get_preload_modules(self) -> list[str]:
        method_modules = self.study.methods[self.method].preload_modules
        return ["brainsweep.execution.stages.training", TORCH_OPTIMISER_MODULE, *method_modules]

    def _list_input_jobs(self, cohort: str) -> list[Job]:
        """List the jobs that provide the labels and the volumes of `cohort`."""
        return [TaskLabels(self.plan, self.task, cohort), *list_preprocessing_jobs(self.plan, cohort, self.input_level)]

    def _estimate_pass_cost(self, pass_count: float, cohort: str, encoder_shape: EncoderShape) -> JobCost:
        """Estimate the cost of `pass_count` forward passes over each scan that the task uses in `cohort`."""
        task_plan = self.plan.tasks[self.task]
        if cohort in task_plan.cohorts:
            scan_count = len(task_plan.modalities) * len(task_plan.cohorts[cohort].cases)
        else:  # a simulated cohort
            scan_count = len(self.plan.cohorts[cohort].scans)
        settings = self.study.methods[self.method]
        operations_per_pass = settings.estimate_operations(self.study.preprocessing, self.study.encoder, encoder_shape)
        return JobCost(
            memory_mb=10_000 + 100 * self.volume_size_mb,
            seconds=3 * scan_count * VOLUME_READ_SECONDS,
            operations=pass_count * scan_count * operations_per_pass,
            disk_bytes=scan_count * self.volume_size_mb * 2**17,
        )


@dataclass(frozen=True)
class TrainNetwork(NetworkJob):
    """Train one fold's network on the labels of that fold's training cases."""

    fold: int

    is_resumable = True

    @override
    def get_output_path(self) -> Path:
        return paths.get_training_manifest_path(self.task, self.method, self.level, self.fold)

    @override
    def get_parameters(self) -> object:
        return [
            STAGE_VERSIONS["train"],
            self.study.seed,
            self.study.encoder.model_dump(include={"image_size", "precision"}),
            self.study.methods[self.method].parameters,
            self.plan.get_task(self.task).get_model_parameters(),
        ]

    @override
    def get_dependencies(self) -> list[Job]:
        return [
            *self._list_input_jobs(self.training_cohort),
            *list_preparation_jobs(self.plan, self.training_cohort, self.method, self.level),
            *list_validation_jobs(self.plan),
        ]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        task_settings = self.study.tasks[self.task]
        if isinstance(task_settings, SegmentationSettings):
            epoch_count = task_settings.decoder.epochs
        else:
            epoch_count = self.study.methods[self.method].parameters["training"]["epochs"]
        return self._estimate_pass_cost(PASSES_PER_TRAINING_STEP * epoch_count, self.training_cohort, encoder_shape)


@dataclass(frozen=True)
class AssessNetwork(NetworkJob):
    """Score the held-out subjects with each fold's trained network, and export the model.

    With a `source`, it only scores that cohort.
    """

    source: str | None = None

    @property
    def scored_cohort(self) -> str:
        """The name of the cohort that the job scores."""
        return self.source or self.training_cohort

    def list_training_jobs(self) -> list[TrainNetwork]:
        """List the jobs that train the networks. Another cohort is scored only by those of the first repeat."""
        folds = self.plan.get_test_folds(self.task, include_repeats=not self.source)
        return [TrainNetwork(self.plan, self.task, self.method, self.level, fold) for fold in folds]

    @override
    def get_output_path(self) -> Path:
        return paths.get_scores_path(self.task, self.method, self.level, self.source, is_trained=True)

    @override
    def get_input_signature(self) -> object:
        return MODEL_FORMAT

    @override
    def get_dependencies(self) -> list[Job]:
        return [*self.list_training_jobs(), *self._list_input_jobs(self.scored_cohort)]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        return self._estimate_pass_cost(len(self.list_training_jobs()), self.scored_cohort, encoder_shape)


def list_permutation_jobs(plan: Plan, task: str) -> list[PermuteLabels]:
    """List a task's permutation jobs.

    Parameters
    ----------
    plan
        The run's plan.
    task
        The task's name.

    Returns
    -------
    list of PermuteLabels
        One job for each method and level that could be recommended and has probes to refit. The list is empty if the
        study requests no permutations.
    """
    if not plan.study.permutations:
        return []
    jobs = []
    for method, level in plan.list_candidates(task):
        if plan.is_trained_on_labels(task, method) or isinstance(plan.study.methods[method], CovariatesSettings):
            continue
        job = PermuteLabels(plan, task, method, level)
        if job.probes:
            jobs.append(job)
    return jobs
