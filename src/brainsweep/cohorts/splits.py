"""Split a cohort into cross-validation folds, and check that the folds suit the cohort's tasks.

The folds are read from the table's `fold` column if there is one. Otherwise they are drawn once, and then kept by
`FoldAssignments`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from brainsweep.cohorts.fold_assignments import FoldAssignments, find_divided_groups
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.plan import Case, CohortPlan, TaskPlan
from brainsweep.config.study import Study
from brainsweep.config.tasks import SegmentationSettings, TaskSettings
from brainsweep.tables.cells import normalise_column_name, normalise_label, parse_number
from brainsweep.tables.table import Row
from brainsweep.tasks.base import Task
from brainsweep.tasks.factory import create_task
from brainsweep.utils import paths
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.folds import Strata, compute_nested_strata, compute_strata, label_by_first_subject
from brainsweep.utils.text import format_truncated_list

SEGMENTATION_FOLD_COUNT = 5  # so that fold 0, the only one that is tested, holds 20 % of the subjects
MAX_PLAUSIBLE_CLASS_COUNT = 10  # with more classes, the target is probably a measurement


def split_cohort(
    study: Study,
    cohort_name: str,
    listing: CohortListing,
    task_plans: Mapping[str, TaskPlan],
    assignments: FoldAssignments,
    cohort: CohortPlan,
    errors: ErrorCollector,
) -> None:
    """Give a cohort its groups, folds and repeats, and give each of its cases a stratum.

    Parameters
    ----------
    study
        The study.
    cohort_name, listing
        The cohort's name and listing. The listing receives messages for `brainsweep check`.
    task_plans
        The plans of the tasks that are cross-validated on the cohort, by task name. Their cases are modified.
    assignments
        The cohort's saved assignments, to which new subjects are added.
    cohort
        The cohort's plan, whose `groups`, `folds` and `repeats` are set.
    errors
        Collects an error for each task that the folds do not suit.

    Raises
    ------
    UserError
        If the `fold` or `split_by` column is invalid, or if the saved folds contradict the study.
    """
    is_cross_validated = any(not isinstance(study.tasks[name], SegmentationSettings) for name in task_plans)
    cohort.groups = _read_split_groups(listing)
    if "fold" in listing.table.columns:
        cohort.folds = _read_fold_column(listing, cohort.groups)
        assignments.replace_folds(cohort.folds)
        fold_count = len(set(cohort.folds.values()))
        advice = f"Correct the `fold` column of {listing.table.path}."
    else:
        settings = _get_fold_settings(study, listing, cohort.groups, assignments, is_cross_validated=is_cross_validated)
        fold_count = settings["folds"]
        stratify = partial(_compute_stratifications, study, listing, task_plans, settings["stratify"], fold_count)
        is_imported = bool(assignments.folds) and assignments.settings is None
        subjects = {scan.subject for scan in listing.scans}
        cohort.folds = assignments.draw_folds(cohort_name, subjects, cohort.groups, settings, stratify)
        folds_path = paths.get_folds_path(cohort_name)
        if is_cross_validated and not cohort.groups:
            saved_repeat_count = 1 + len(assignments.repeats)
            if is_imported and saved_repeat_count < study.repeats:
                listing.messages.append(f"{folds_path} has {saved_repeat_count} repeats. The rest are drawn.")
            cohort.repeats = assignments.draw_repeats(subjects, study.repeats - 1, stratify)
        if settings["split_by"]:
            advice = f"Too few groups of '{settings['split_by']}' have it. Use fewer `folds`."
        else:
            advice = f"Delete {folds_path} if it exists, and name the target in the cohort's `stratify`."

    if is_cross_validated and study.repeats > 1 and not cohort.repeats:
        listing.messages.append("Its folds are given, by a column or by `split_by`, so they are not repeated.")
    for task_name, task_plan in task_plans.items():
        cases = task_plan.cohorts[cohort_name].cases
        _record_case_strata(listing, cases)
        with errors.collect():
            task = create_task(study.tasks[task_name], task_plan.classes)
            validate_folds(task_name, task, cases, cohort, fold_count, advice)


def validate_folds(
    task_name: str, task: Task, cases: Sequence[Case], cohort: CohortPlan, fold_count: int, advice: str
) -> None:
    """Check that every fold has subjects of each class to test, and enough to train on.

    Parameters
    ----------
    task_name, task
        The task, with its resolved classes.
    cases
        The task's cases in the training cohort. Those outside `train_on` are not counted.
    cohort
        The training cohort's plan. Only the first repeat is checked.
    fold_count
        The number of folds.
    advice
        A sentence that says how to obtain other folds, which ends the error message about an unbalanced fold.

    Raises
    ------
    UserError
        If a class has too few subjects overall, or in one of the folds.
    """
    if isinstance(task.settings, SegmentationSettings):
        _validate_segmentation_split(task_name, cases, cohort)
        return
    subject_classes = {(case.subject, task.get_fold_class(case.truth)) for case in cases if not case.group}
    min_training_count = task.min_training_subjects
    min_subject_count = max(fold_count, min_training_count + (2 if fold_count == 2 else 1))
    for class_name in task.class_names or [""]:
        test_counts = Counter(cohort.folds[subject] for subject, name in subject_classes if name == class_name)
        subject_count = test_counts.total()
        description = f"The class '{class_name}' of task '{task_name}'" if class_name else f"Task '{task_name}'"
        if subject_count < min_subject_count:
            fix = f"leave '{class_name}' out of its `classes`." if task.class_names else "check its `target`."
            if len(task.class_names) > MAX_PLAUSIBLE_CLASS_COUNT:
                fix += " If the target is a measurement, set `kind: regression`."
            raise UserError(
                f"{description} has {subject_count} {task.required_subjects_label}, too few for {fold_count} folds: "
                f"each fold must test one and train on {min_training_count}. Use fewer `folds`, add subjects, or {fix}"
            )
        max_test_count = subject_count - min_training_count
        invalid_folds = [fold for fold in range(fold_count) if not 0 < test_counts[fold] <= max_test_count]
        if invalid_folds:
            raise UserError(
                f"{description} has no {task.required_subjects_label} to test, or under {min_training_count} to train "
                f"on, in fold {format_truncated_list(invalid_folds)}. {advice}"
            )


def _validate_segmentation_split(task_name: str, cases: Sequence[Case], cohort: CohortPlan) -> None:
    """Raise UserError unless fold 0 has a case to test, and the other folds have two subjects or groups."""
    has_test_case = any(cohort.folds[case.subject] == 0 for case in cases)
    training_groups = {cohort.get_split_group(case.subject) for case in cases if cohort.folds[case.subject] != 0}
    if not has_test_case or len(training_groups) < 2:
        raise UserError(
            f"Task '{task_name}' needs a subject with a mask in fold 0 to test on, and two in the other folds, to "
            "train and to validate on. Add subjects, or give the table a `fold` column."
        )


def _read_split_groups(listing: CohortListing) -> dict[str, str]:
    """Return each subject's label in the `split_by` column. Raise UserError unless each has exactly one.

    The result is empty if the cohort has no `split_by`.
    """
    if listing.settings.split_by is None:
        return {}
    column = listing.table.resolve_column(listing.settings.split_by, "`split_by`")
    cells = listing.table.get_values(column)
    groups: dict[str, str] = {}
    for scan in listing.scans:
        row = listing.rows[scan.name]
        group = normalise_label(cells.get(row, ""))
        if group and groups.setdefault(scan.subject, group) != group:
            raise UserError(f"{row} puts {scan.subject} in a second '{column}'. Exclude one of those visits.")
    for scan in listing.scans:
        if scan.subject not in groups:
            raise UserError(f"{listing.rows[scan.name]} has no '{column}' to split by. Fill it in, or exclude it.")
    return groups


def _read_fold_column(listing: CohortListing, groups: Mapping[str, str]) -> dict[str, int]:
    """Return each subject's fold in the table's `fold` column, renumbered from 0 in ascending order.

    Raise UserError if a cell is not a whole number, if there is only one fold, or if a subject or one of `groups` is in
    several folds. A scan under a `same_person` alias takes the fold of the person's first name.
    """
    table_folds: dict[str, int] = {}
    for scan in listing.scans:
        row = listing.rows[scan.name]
        cell = normalise_label(row.cells.get("fold", ""))
        if not cell.isdecimal():
            raise UserError(f"{row} has the fold '{cell}'. Give every row a whole number, or remove the column.")
        if table_folds.setdefault(scan.subject, int(cell)) != int(cell) and not scan.is_alias:
            raise UserError(f"{row} puts {scan.subject} in a second fold. All of a subject's scans must share one.")
    fold_numbers = sorted(set(table_folds.values()))
    description = f"The `fold` column of {listing.table.path}"
    if len(fold_numbers) < 2:
        raise UserError(f"{description} names one fold. Name several, or remove the column.")
    divided_groups = find_divided_groups(groups, table_folds)
    if divided_groups:
        raise UserError(f"{description} parts the group '{divided_groups[0]}', which `split_by` must hold out whole.")
    return {subject: fold_numbers.index(fold) for subject, fold in table_folds.items()}


def _get_fold_settings(
    study: Study,
    listing: CohortListing,
    groups: Mapping[str, str],
    assignments: FoldAssignments,
    *,
    is_cross_validated: bool,
) -> dict[str, Any]:
    """Return the settings that determine a cohort's folds, as the ledger stores them.

    A cohort with only segmentation tasks is not cross-validated, and keeps whatever number of folds it already has.

    With `split_by`, the number of folds is otherwise limited to the number of groups, and a single group raises
    UserError.
    """
    cohort = listing.settings
    stratify_columns = None
    if cohort.stratify is not None:
        stratify_columns = sorted(listing.table.resolve_column(name, "`stratify`") for name in cohort.stratify)
    split_column = cohort.split_by and listing.table.resolve_column(cohort.split_by, "`split_by`")
    group_count = len(set(groups.values()))
    if not is_cross_validated:
        fold_count = (assignments.settings or {}).get("folds", SEGMENTATION_FOLD_COUNT)
    elif not groups:
        fold_count = study.folds
    elif group_count == 1:
        raise UserError(f"The column '{split_column}' has one group, so there is none to hold out.")
    else:
        fold_count = min(study.folds, group_count)
    settings = {"folds": fold_count, "seed": study.seed, "stratify": stratify_columns, "split_by": split_column}
    if cohort.bin_widths:  # only if set, so that the settings equal those of ledgers that lack the key
        settings["bin_widths"] = cohort.bin_widths
    return settings


def _compute_stratifications(
    study: Study,
    listing: CohortListing,
    task_plans: Mapping[str, TaskPlan],
    stratify_columns: Sequence[str] | None,
    fold_count: int,
) -> list[Strata]:
    """Return what the folds balance: the `stratify` columns or else the tasks' targets, then the `train_on` groups."""
    # The order affects the folds: tasks are sorted by name, with segmentations last.
    task_names = sorted(task_plans, key=lambda name: (isinstance(study.tasks[name], SegmentationSettings), name))
    first_cases = {
        name: _select_first_cases(task_plans[name].cohorts[study.tasks[name].cohort].cases) for name in task_names
    }
    if stratify_columns is None:
        strata = [_compute_target_strata(study.tasks[name], cases, fold_count) for name, cases in first_cases.items()]
    else:
        strata = [compute_strata(_read_subject_values(listing, column), fold_count) for column in stratify_columns]
    strata += [_label_case_groups(cases) for name, cases in first_cases.items() if study.tasks[name].controls]
    return strata


def _select_first_cases(cases: Sequence[Case]) -> dict[str, Case]:
    """Return each subject's first case inside `train_on`, or the subject's first case if none is inside."""
    controls_first = sorted(cases, key=lambda case: bool(case.group))
    return {case.subject: case for case in reversed(controls_first)}


def _label_case_groups(cases: Mapping[str, Case]) -> dict[str, str]:
    """Return a label for each subject's `train_on` group, which does not depend on how the group is spelled."""
    return label_by_first_subject({subject: case.group for subject, case in cases.items()})


def _compute_target_strata(task: TaskSettings, cases: Mapping[str, Case], fold_count: int) -> Strata:
    """Stratify the subjects by a task's target. With `train_on`, each group is binned separately."""
    if task.controls:
        groups = _label_case_groups(cases)
        grouped_truths = {subject: (groups[subject], case.truth) for subject, case in cases.items()}
        return compute_nested_strata(grouped_truths, fold_count)
    return create_task(task).compute_strata({subject: case.truth for subject, case in cases.items()}, fold_count)


def _record_case_strata(listing: CohortListing, cases: Sequence[Case]) -> None:
    """Set the `stratum` of each case from the cohort's `stratify` columns, for the inner splits to balance."""
    if not listing.settings.stratify:
        return
    columns = [listing.table.resolve_column(name, "`stratify`") for name in sorted(listing.settings.stratify)]
    values_by_column = [_read_subject_values(listing, column) for column in columns]
    for case in cases:
        values = [subject_values.get(case.subject, "") for subject_values in values_by_column]
        texts = [value for value in values if isinstance(value, str)]
        numbers = [value for value in values if not isinstance(value, str)]
        case.stratum = ("\t".join(texts), tuple(numbers))


def _read_subject_values(listing: CohortListing, column: str) -> dict[str, str | float]:
    """Return each subject's first value in a column: a number, a label, or the index of its bin as a label.

    A column is binned if `bin_widths` names it. Subjects who have no value are omitted.
    """
    cells = listing.table.get_values(column)
    bin_widths = {normalise_column_name(name): width for name, width in listing.settings.bin_widths.items()}
    values: Mapping[Row, str | float]
    if column in bin_widths:
        values = {row: str(number // bin_widths[column]) for row, number in listing.table.parse_numbers(column).items()}
    elif listing.column_types[column] == "numeric":
        values = {row: parse_number(cell) for row, cell in cells.items()}
    else:
        values = {row: normalise_label(cell) for row, cell in cells.items()}
    subject_values = {}
    for scan in reversed(listing.scans):
        row = listing.rows[scan.name]
        if row in values:
            subject_values[scan.subject] = values[row]
    return subject_values
