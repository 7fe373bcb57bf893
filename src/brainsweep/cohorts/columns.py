"""Fit the schema of the columns that a task reads from a cohort's table, and read the columns that the report uses.

A *label column* holds a task's target or one of its `train_on` conditions. A *covariate* is a column that a model
takes as an input, or that is removed from the features by `adjust` or `harmonise`.
"""

from collections import Counter
from collections.abc import Mapping

from brainsweep.cohorts.cleaning import collect_labels, get_missing_codes, get_model_replacements
from brainsweep.cohorts.column_types import get_declared_types
from brainsweep.cohorts.external_validation import (
    validate_external_classes,
    validate_external_missing_codes,
    validate_external_values,
)
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.plan import TaskPlan
from brainsweep.cohorts.pool_validation import compare_member_columns
from brainsweep.cohorts.sites import find_cohort_site_columns, find_site_columns, read_site_labels
from brainsweep.cohorts.source_tables import IDENTITY_COLUMNS
from brainsweep.cohorts.variables import CellValue, Variable, fit_range
from brainsweep.config.study import Study
from brainsweep.config.tasks import TaskSettings
from brainsweep.tables.cells import is_number, normalise_column_name, normalise_label, parse_number
from brainsweep.tasks.base import Task
from brainsweep.tasks.capabilities import AdaptableTask, CategoricalTask, ScanLevelTask
from brainsweep.utils.errors import UserError

MAX_NUMBERS_AMONG_TEXT = 5  # with more distinct numbers, a column is a measurement whose text cells are errors


def fit_label_variables(
    study: Study, task: Task, task_plan: TaskPlan, listings: Mapping[str, CohortListing]
) -> list[Variable]:
    """Fit the schema of a task's label columns, and validate those columns in its pools and external cohorts.

    Parameters
    ----------
    study
        The study.
    task
        The task, with its resolved classes.
    task_plan
        The task's cases. Its cohorts receive any warnings.
    listings
        The listing of each cohort.

    Returns
    -------
    list of Variable
        The schema of the target, and then of the `train_on` columns. The list is empty unless the task's models can
        be adapted, since only adaptation reads labels from a new table.

    Raises
    ------
    UserError
        If a cohort probably codes or scales a label column differently.
    """
    if isinstance(task, ScanLevelTask):
        _validate_label_columns(study, task, task_plan, listings)
    if not isinstance(task, AdaptableTask):
        return []
    settings = task.settings
    table = listings[settings.cohort].table
    variables = [
        Variable(
            column=column,
            is_numeric=False,
            categories=sorted(collect_labels(table, column)),
            missing_codes=get_missing_codes(study, settings.cohort, column),
            recode=get_model_replacements(study, settings.cohort, table, column),
        )
        for column in map(normalise_column_name, [settings.target, *settings.controls])
    ]
    target = variables[0]
    if not isinstance(task, CategoricalTask):
        target.is_numeric = True
        target.categories = []
        target.range = fit_range([float(case.truth) for case in task_plan.cohorts[settings.cohort].cases])

    for cohort_name in settings.external:
        listing = listings[cohort_name]
        cohort_cases = task_plan.cohorts[cohort_name]
        if isinstance(task, CategoricalTask):
            validate_external_classes(target, task, cohort_cases, cohort_name, listing)
        else:
            truths = [case.truth for case in cohort_cases.cases]
            for warning in validate_external_values(target, truths, cohort_name, listing.settings, is_target=True):
                cohort_cases.add_warning(warning)
    return variables


def fit_covariate(study: Study, task: TaskSettings, listing: CohortListing, column: str) -> Variable:
    """Fit the schema of a covariate on a task's training cohort.

    Parameters
    ----------
    study
        The study.
    task
        The task's settings.
    listing
        The listing of the task's training cohort.
    column
        The normalised column name.

    Raises
    ------
    UserError
        If the column is empty, is a measurement with some text cells, or has a different category in most rows.
    """
    table = listing.table
    is_numeric = listing.column_types[column] == "numeric"
    is_split_column = not is_numeric and column == normalise_column_name(listing.settings.split_by or "")
    variable = Variable(
        column=column,
        is_numeric=is_numeric,
        is_site=is_split_column or column in find_site_columns(study, task, listing),
        missing_codes=get_missing_codes(study, task.cohort, column),
        recode=get_model_replacements(study, task.cohort, table, column),
    )
    cells = read_site_labels(study, task.cohort, table, column) if variable.is_site else table.get_values(column)
    if not cells:
        raise UserError(f"The column '{column}' of {table.path} holds no values.")
    if is_numeric:
        variable.range = fit_range(table.parse_numbers(column).values())
        return variable

    is_known_categorical = variable.is_site or column in get_declared_types(study, task.cohort)
    numbers = list(filter(is_number, cells.values()))
    if not is_known_categorical and (len(numbers) > len(cells) / 2 or len(set(numbers)) > MAX_NUMBERS_AMONG_TEXT):
        table.parse_numbers(column)  # raises an error that names the cells, such as `90+`, that are not numbers
    variable.categories = sorted(set(map(normalise_label, cells.values())))
    variable.drop_first = len(variable.categories) == 2
    if len(variable.categories) > max(2, len(cells) / 2) and column != normalise_column_name(task.harmonise or ""):
        raise UserError(
            f"The column '{column}' of {table.path} has another category in most rows, so it predicts nothing. "
            "If it is a measurement, make it numeric under `column_types`."
        )
    return variable


def read_descriptive_columns(study: Study, cohort_name: str, listing: CohortListing) -> dict[str, list[CellValue]]:
    """Read the columns that can describe or subdivide a cohort: those that are neither constant nor identifiers.

    Parameters
    ----------
    study
        The study.
    cohort_name, listing
        The cohort's name and listing.

    Returns
    -------
    dict
        For each such column, in sorted order, the value of each of the listing's scans. A value is a number, the
        most common spelling of a category, or None.
    """
    site_columns = find_cohort_site_columns(study, cohort_name, listing)
    used_names = [name for task in study.tasks.values() for name in (*task.confounds, *task.adjust)]
    used_names += [cohort.split_by for cohort in study.cohorts.values() if cohort.split_by]
    used_columns = site_columns | set(map(normalise_column_name, used_names))

    descriptive_columns: dict[str, list[CellValue]] = {}
    for column, column_type in sorted(listing.column_types.items()):
        if column in IDENTITY_COLUMNS:
            continue
        if column in site_columns:
            cells = read_site_labels(study, cohort_name, listing.table, column)
        else:
            cells = listing.table.get_values(column)
        counts = Counter(cells.values())
        spellings = {normalise_label(cell): cell for cell in sorted(counts, key=lambda cell: (counts[cell], cell))}
        is_numeric = column_type == "numeric"
        is_identifier = not is_numeric and column not in used_columns and len(spellings) > len(cells) / 2
        # In a site or a categorical covariate, a blank is a category of its own.
        has_blank_category = not is_numeric and column in used_columns and len(cells) < len(listing.scans)
        distinct_count = len(spellings) + 1 if has_blank_category else len(spellings)
        if distinct_count <= 1 or is_identifier:
            continue
        values: dict[str, CellValue] = {
            cell: parse_number(cell) if is_numeric else spellings[normalise_label(cell)] for cell in counts
        }
        descriptive_columns[column] = [values.get(cells.get(listing.rows[scan.name], "")) for scan in listing.scans]
    return descriptive_columns


def _validate_label_columns(
    study: Study, task: Task, task_plan: TaskPlan, listings: Mapping[str, CohortListing]
) -> None:
    """Raise UserError if a label column is coded inconsistently between cohorts, and add warnings to `task_plan`.

    The members of each pool are compared, and the external cohorts are searched for the training cohort's missing
    codes. That search skips the target of an adaptable task, which `fit_label_variables` validates.
    """
    settings = task.settings
    for column in map(normalise_column_name, [*settings.label_columns, *settings.controls]):
        missing_codes = get_missing_codes(study, settings.cohort, column)
        variable = Variable(column=column, is_numeric=False, missing_codes=missing_codes)
        is_validated_as_target = isinstance(task, AdaptableTask) and settings.is_label_column(column)
        for cohort_name, cohort_cases in task_plan.cohorts.items():
            for warning in compare_member_columns(study, task, cohort_name, listings[cohort_name], column):
                cohort_cases.add_warning(warning)
            if cohort_name != settings.cohort and not is_validated_as_target:
                validate_external_missing_codes(variable, cohort_name, listings[cohort_name])
