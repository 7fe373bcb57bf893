"""Infer whether each column of a cohort is numeric or categorical, and recognise the names of site columns.

Types are inferred here and nowhere else. Every consumer reads them from the listing or the plan.
"""

import re
from collections.abc import Collection, Mapping

from brainsweep.config.cohorts import ColumnType
from brainsweep.config.study import Study
from brainsweep.config.tasks import TaskSettings
from brainsweep.tables.cells import is_number, normalise_column_name, parse_number
from brainsweep.tables.table import Table
from brainsweep.utils.errors import UserError

SITE_PREFIX_REGEX = (
    r"(study|trial|research|scan|scanning|imaging|mri?|acquisition|assessment|test|testing|exam|examination"
    r"|recruitment|recruiting|enroll?ment|data)[ _.-]?"
)
CODE_SUFFIX_REGEX = r"[ _.-]?(id(_l)?|name|code|no|nr|num|number|key|label)"  # ABCD has `site_id_l`
SCANNER_REGEX = r"scanner([ _.-]?(model|type|make|manufacturer|vendor|serial))?"
SITE_NAME_PATTERN = re.compile(
    rf"({SITE_PREFIX_REGEX})*(site|{SCANNER_REGEX}|cent(er|re)|hospital|clinic|institution|source)"
    rf"({CODE_SUFFIX_REGEX})?"
)
SITE_WORDS = {"site", "scanner", "centre", "center", "batch"}
MEASUREMENT_WORD_PATTERN = re.compile(
    r"distance|km|miles?|mm|[xyz]|size|volume|count|age|time|(minute|hour|day|month|year)s"
)
MAX_SITE_CODES = 60


def is_site_column(column: str) -> bool:
    """Return whether a normalised column name is usual for a site, such as `site_id` but not `tumour_site`."""
    return bool(SITE_NAME_PATTERN.fullmatch(column))


def has_site_codes(column: str, numbers: Collection[float]) -> bool:
    """Return whether a numeric column probably holds site identifiers rather than measurements.

    The name `column` must contain one of `SITE_WORDS` and no measurement word, such as distance. `numbers` must be
    integers with at most `MAX_SITE_CODES` distinct values, which occur at least twice on average.
    """
    words = re.findall(r"[a-z]+", column)
    if SITE_WORDS.isdisjoint(words) or any(map(MEASUREMENT_WORD_PATTERN.fullmatch, words)):
        return False
    codes = set(numbers)
    return len(codes) <= min(MAX_SITE_CODES, len(numbers) / 2) and all(code % 1 == 0 for code in codes)


def list_cohort_tasks(study: Study, cohort_name: str) -> list[TaskSettings]:
    """List the settings of the tasks that use a cohort, for training or as an external cohort."""
    return [task for task in study.tasks.values() if cohort_name in (task.cohort, *task.external)]


def infer_column_types(study: Study, cohort_name: str, table: Table) -> dict[str, ColumnType]:
    """Assign one type to each column.

    A declared type takes priority. Otherwise sites, batches and `split_by` groups are categorical, and any other
    column is numeric if all of its values are numbers.

    Parameters
    ----------
    study
        The study, whose tasks say which columns are used as sites.
    cohort_name
        The cohort that `table` belongs to.
    table
        The cohort's rows, after `recode` and `missing`.

    Returns
    -------
    dict
        "numeric" or "categorical", by normalised column name.

    Raises
    ------
    UserError
        If a declared type names no column, or contradicts the column's values or its use by a task.
    """
    cohort = study.cohorts[cohort_name]
    for name in cohort.column_types:
        table.resolve_column(name, f"`column_types` of the cohort '{cohort_name}'")
    declared_types = get_declared_types(study, cohort_name)
    tasks = list_cohort_tasks(study, cohort_name)
    grouping_names = [cohort.split_by]
    for task in tasks:
        grouping_names += [task.harmonise, study.cohorts[task.cohort].split_by]
        _validate_declared_types(task, declared_types)
    grouping_columns = {normalise_column_name(name) for name in grouping_names if name}
    numeric_targets = {normalise_column_name(task.target) for task in tasks if task.has_numeric_target}

    column_types: dict[str, ColumnType] = {}
    for column in table.columns:
        cells = table.get_values(column).values()
        has_only_numbers = all(map(is_number, cells))
        if declared_types.get(column) == "numeric" and not has_only_numbers:
            table.parse_numbers(column)  # raises an error that names the cells
        if column in declared_types:
            column_types[column] = declared_types[column]
        elif column in grouping_columns or is_site_column(column) or not has_only_numbers:
            column_types[column] = "categorical"
        else:
            has_codes = column not in numeric_targets and has_site_codes(column, list(map(parse_number, cells)))
            column_types[column] = "categorical" if has_codes else "numeric"
    return column_types


def get_declared_types(study: Study, cohort_name: str) -> dict[str, ColumnType]:
    """Merge the `column_types` of a cohort, of the cohorts whose models score it, and of the members of their pools.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The cohort whose types are requested.

    Returns
    -------
    dict
        The declared type, by normalised column name.

    Raises
    ------
    UserError
        If two of those cohorts declare different types for one column.
    """
    cohort_names = [cohort_name, *(task.cohort for task in study.tasks.values() if cohort_name in task.external)]
    cohort_names += [member for name in cohort_names for member in study.cohorts[name].pool]
    declared_types: dict[str, ColumnType] = {}
    declaring_cohorts: dict[str, str] = {}
    for name in cohort_names:
        for header, column_type in study.cohorts[name].column_types.items():
            column = normalise_column_name(header)
            declaring_cohorts.setdefault(column, name)
            if declared_types.setdefault(column, column_type) != column_type:
                raise UserError(
                    f"`column_types` makes '{column}' {declared_types[column]} in the cohort "
                    f"'{declaring_cohorts[column]}' and {column_type} in '{name}'. Give it one type."
                )
    return declared_types


def _validate_declared_types(task: TaskSettings, declared_types: Mapping[str, ColumnType]) -> None:
    """Raise UserError if a declared type contradicts the task's use of the column."""
    if task.harmonise and declared_types.get(normalise_column_name(task.harmonise)) == "numeric":
        raise UserError(
            f"`harmonise` needs categories, and `column_types` makes '{task.harmonise}' numeric. "
            "For a measurement, use `adjust`."
        )
    if task.has_numeric_target and declared_types.get(normalise_column_name(task.target)) == "categorical":
        raise UserError(
            f"A {task.kind} task needs numbers, and `column_types` makes its target '{task.target}' categorical. "
            "Correct the type, or the task's `kind`."
        )
