"""Describe the jobs that write the report's tables, its pages and the maps."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import override

from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import EncoderShape, FitMode
from brainsweep.execution.job import VOLUME_READ_SECONDS, Job, JobCost
from brainsweep.execution.jobs.fitting import list_preparation_jobs
from brainsweep.execution.jobs.models import AssessNetwork, FitProbes, list_permutation_jobs
from brainsweep.execution.jobs.preprocessing import ValidateScans, list_all_preprocessing_jobs
from brainsweep.report.tables import TABLE_COLUMNS
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list
from brainsweep.utils.versions import STAGE_VERSIONS

REPORT_FILES = [
    paths.INDEX_PATH,
    paths.ANSWER_PATH,
    paths.PREDICTIONS_PATH,
    paths.PROVENANCE_PATH,
    *map(paths.get_report_table_path, TABLE_COLUMNS),
]
LEARNING_CURVE_COST_RATIO = 1.5  # fits on a quarter, a half and three quarters of the subjects
MAP_SECONDS = 4  # for one task's tests and figure
TEMPLATE_SEGMENTATION_COST = JobCost(memory_mb=3000, seconds=60)


@dataclass(frozen=True)
class SummariseQc(Job):
    """Write qc.tsv and cost.tsv from the records of every volume, including those that failed."""

    @override
    def get_output_path(self) -> Path:
        return paths.QC_PATH

    @override
    def get_input_signature(self) -> object:
        return [STAGE_VERSIONS["report"], self.study.levels]

    @override
    def get_dependencies(self) -> Iterable[Job]:
        return list_all_preprocessing_jobs(self.plan)


@dataclass(frozen=True)
class WriteCostPage(Job):
    """Write cost.html, which shows the cost and the quality of the preprocessing, and needs no model."""

    @override
    def get_output_path(self) -> Path:
        return paths.COST_PAGE_PATH

    @override
    def get_dependencies(self) -> Iterable[Job]:
        return [SummariseQc(self.plan)]


@dataclass(frozen=True)
class WriteMap(Job):
    """Write the map of one task, method and level, on request.

    `WriteReport` writes the recommended models' maps itself, because only that job knows which they are.
    """

    task: str
    method: str
    level: str

    @override
    def get_output_path(self) -> Path:
        return paths.list_map_paths(self.task, self.method, self.level)[0]

    @override
    def get_input_signature(self) -> object:
        signatures = self.plan.signatures
        table_signatures = [value for name, value in signatures.items() if name.startswith(f"table {self.task} ")]
        column_signature = signatures.get(f"columns {self.study.tasks[self.task].cohort}")  # these hold the sites
        return [STAGE_VERSIONS["report"], self.study.seed, signatures["atlas"], table_signatures, column_signature]

    @override
    def get_dependencies(self) -> Iterable[Job]:
        """Return the model's scoring job, or raise UserError if the model cannot be mapped."""
        if (self.task, self.method, self.level) not in self.plan.mappable_models:
            valid_paths = [str(paths.list_map_paths(*model)[0]) for model in self.plan.mappable_models]
            raise UserError(
                "A map needs a label, and one of the study's methods at P5, P6 or P7. "
                f"These exist: {format_truncated_list(valid_paths) or 'none'}."
            )
        return [create_scoring_job(self.plan, self.task, self.method, self.level)]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        return _estimate_map_cost(self.plan, [self.task])

    @override
    def get_preload_modules(self) -> Iterable[str]:
        return ["brainsweep.execution.stages.report_maps"]


@dataclass(frozen=True)
class WriteReport(Job):
    """Analyse all the study's results, and write the `REPORT_FILES`, the figures and the recommended models' maps."""

    @override
    def get_output_path(self) -> Path:
        return paths.INDEX_PATH

    @override
    def get_input_signature(self) -> object:
        exclusions = [cohort.exclusions for cohort in self.plan.cohorts.values()]
        return [self.plan.model_dump_json(include={"study", "tasks"}), self.plan.signatures, exclusions]

    @override
    def get_dependencies(self) -> Iterator[Job]:
        plan = self.plan
        yield SummariseQc(plan)
        yield ValidateScans(plan)

        # An encoder is pretrained on its corpus even if the study has no task.
        for method, settings in self.study.pretraining_methods.items():
            if settings.fit_mode is FitMode.PRETRAIN_ON_CORPUS:
                for level in plan.method_levels[method]:
                    yield from list_preparation_jobs(plan, "", method, level)

        for task in plan.tasks:
            yield from list_permutation_jobs(plan, task)
        for task, method, level in plan.list_model_keys():
            # None stands for the held-out subjects. It is also the trials cohort of a method that has none.
            sources = dict.fromkeys([None, *self.study.tasks[task].external, plan.get_trials_cohort(task, method)])
            for source in sources:
                yield create_scoring_job(plan, task, method, level, source)

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        # Each task's learning curve refits one model, which is not known until this job runs.
        costs_by_task: dict[str, list[JobCost]] = {}
        for task, method, level in self.plan.list_model_keys():
            if not self.plan.is_trained_on_labels(task, method):
                cost = FitProbes(self.plan, task, method, level).estimate_cost(encoder_shape)
                costs_by_task.setdefault(task, []).append(cost)
        fit_memory_mb = max((cost.memory_mb for costs in costs_by_task.values() for cost in costs), default=0)
        fit_seconds = sum(max(cost.seconds for cost in costs) for costs in costs_by_task.values())
        map_cost = _estimate_map_cost(self.plan, {model.task for model in self.plan.mappable_models})
        return JobCost(
            memory_mb=max(fit_memory_mb, map_cost.memory_mb),
            seconds=LEARNING_CURVE_COST_RATIO * fit_seconds + map_cost.seconds,
        )


def create_scoring_job(
    plan: Plan, task: str, method: str, level: str, source: str | None = None
) -> FitProbes | AssessNetwork:
    """Create the job that scores a model.

    Parameters
    ----------
    plan
        The resolved study.
    task, method, level
        The model.
    source
        An external or simulated cohort. By default, the held-out subjects of the training cohort.

    Returns
    -------
    FitProbes or AssessNetwork
        The latter if the method is trained on the task's labels.
    """
    job_class = AssessNetwork if plan.is_trained_on_labels(task, method) else FitProbes
    return job_class(plan, task, method, level, source)


def _estimate_map_cost(plan: Plan, tasks: Collection[str]) -> JobCost:
    """Estimate the cost of one model's maps for each of `tasks`, with the segmentation of the template."""
    if not tasks:
        return JobCost()
    cohorts = {plan.study.tasks[task].cohort for task in tasks}
    seconds = MAP_SECONDS * len(tasks) + VOLUME_READ_SECONDS * sum(len(plan.cohorts[name].scans) for name in cohorts)
    return TEMPLATE_SEGMENTATION_COST._replace(seconds=TEMPLATE_SEGMENTATION_COST.seconds + seconds)
