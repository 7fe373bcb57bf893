"""Plan the segmentation of scans into anatomical regions, for the method `regions` and for a task's `adjust`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from brainsweep.cohorts.bids import is_in_template_space
from brainsweep.cohorts.plan import CohortCases, Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.config.regions import VOLUME_NAMES
from brainsweep.tables.cells import normalise_column_name
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.text import format_truncated_list

VOLUME_NAMES_BY_COLUMN = {normalise_column_name(name): name for name in VOLUME_NAMES}


def find_measured_volumes(names: Sequence[str], table_columns: Collection[str], cases: CohortCases) -> list[str]:
    """Find the names in a task's `adjust` that stand for a regional volume, which is measured from each scan.

    Parameters
    ----------
    names
        The task's `adjust`.
    table_columns
        The normalised columns of the training cohort's table and of the study's feature tables. A name that is among
        them stands for the column.
    cases
        The training cohort's cases, which receive a warning for each name that is both a column and a volume.

    Returns
    -------
    list of str
        The volumes, spelled as in `VOLUME_NAMES`.
    """
    volume_names = []
    for column in dict.fromkeys(map(normalise_column_name, names)):
        if column not in VOLUME_NAMES_BY_COLUMN:
            continue
        if column in table_columns:
            cases.add_warning(
                f"'{VOLUME_NAMES_BY_COLUMN[column]}' in `adjust` is ambiguous: it names both a table's column and a "
                "regional volume. The column is used. To measure the volume from the scans, rename the column."
            )
        else:
            volume_names.append(VOLUME_NAMES_BY_COLUMN[column])
    return volume_names


def add_segmented_level(plan: Plan, errors: ErrorCollector) -> None:
    """Add `SEGMENTED_LEVEL` to the levels of each cohort whose regional volumes a model reads.

    In a study that has the method `regions` and no task, every cohort is segmented.

    Parameters
    ----------
    plan
        A plan that has its tasks and method levels, and no simulated cohort yet. It is modified in place.
    errors
        Collects an error for each task that has a visit without a T1 scan or leaves a method without features, and
        for each cohort whose scans have lost their true size.
    """
    cohort_names: set[str] = set()
    if not plan.study.tasks and [SEGMENTED_LEVEL] in plan.method_levels.values():
        cohort_names.update(plan.cohorts)
    for task_name, task_plan in plan.tasks.items():
        candidates = plan.list_candidates(task_name)
        if any(SEGMENTED_LEVEL in plan.list_input_levels(task_name, *candidate) for candidate in candidates):
            cohort_names.update(task_plan.cohorts)
            with errors.collect():
                _validate_modalities(plan, task_name)
                _validate_remaining_volumes(plan, task_name)
    for cohort_name in sorted(cohort_names):
        plan.cohorts[cohort_name].levels.append(SEGMENTED_LEVEL)
        with errors.collect():
            _validate_native_space(plan, cohort_name)


def _validate_native_space(plan: Plan, cohort_name: str) -> None:
    """Raise UserError if the name of a scan to segment says that it is scaled to a template."""
    scans = plan.cohorts[cohort_name].scans.values()
    scaled_paths = [scan.image for scan in scans if scan.is_segmentable and is_in_template_space(Path(scan.image))]
    if scaled_paths:
        raise UserError(
            f"{len(scaled_paths)} scans of the cohort '{cohort_name}' are in a template's space, so their regional "
            f"volumes would not be the subjects' own: {format_truncated_list(scaled_paths, 2)}. Give the raw scans."
        )


def _validate_modalities(plan: Plan, task_name: str) -> None:
    """Raise UserError if a case of the task has no T1 scan to segment."""
    for cohort_name, cohort_cases in plan.tasks[task_name].cohorts.items():
        cohort = plan.cohorts[cohort_name]
        scans = [cohort.get_anchor_scan(case) for case in cohort_cases.cases]
        unsuitable_names = [scan.name for scan in scans if not scan.is_segmentable]
        if unsuitable_names:
            examples = format_truncated_list(unsuitable_names, 4)
            raise UserError(
                f"Task '{task_name}' needs regional volumes, which are measured in a T1 scan. In the cohort "
                f"'{cohort_name}', {len(unsuitable_names)} visits have none: {examples}. "
                "If these scans are T1-weighted, name their modality T1w. Otherwise exclude them."
            )


def _validate_remaining_volumes(plan: Plan, task_name: str) -> None:
    """Raise UserError if the task adjusts for every volume of a `regions` method that serves it."""
    adjusted_volumes = plan.tasks[task_name].adjusted_volumes
    for method_name, method in plan.study.methods.items():
        if not isinstance(method, RegionsSettings) or not plan.study.can_serve(method_name, task_name):
            continue
        if not method.list_volumes(adjusted_volumes):
            raise UserError(
                f"Task '{task_name}' adjusts for all the `volumes` of method '{method_name}', which leaves it no "
                "features. Add a volume to the method, or give the method its own `tasks`."
            )
