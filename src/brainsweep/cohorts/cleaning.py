"""Clean a table's cells as the table is read: replace values under `recode`, and blank the codes under `missing`.

Every `column` in this module is a normalised column name, and replacements are indexed by normalised label.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from brainsweep.config.cohorts import CohortSettings
from brainsweep.config.study import Study
from brainsweep.tables.cells import has_value, normalise_column_name, normalise_label
from brainsweep.tables.table import Row, Table
from brainsweep.utils.text import format_truncated_list


def recode_table(table: Table, cohort: CohortSettings) -> list[str]:
    """Apply a cohort's `recode` to its table, in place.

    Parameters
    ----------
    table
        The cohort's table.
    cohort
        The cohort's settings.

    Returns
    -------
    list of str
        A message for `brainsweep check` about each recoded column.
    """
    messages = []
    for name in cohort.recode:
        column = table.resolve_column(name, "`recode`")
        replacements = get_replacements(cohort, column)
        counts = recode_column(table, column, replacements)
        changes = [f"'{old}' to '{new}' in {counts[old]} rows" for old, new in replacements.items()]
        messages.append(f"`recode` changed '{column}': {', '.join(changes)}")
    return messages


def recode_column(table: Table, column: str, replacements: Mapping[str, str]) -> Counter[str]:
    """Replace values in one column, in place. Each cell is replaced at most once, so two values can be swapped.

    Parameters
    ----------
    table
        The table to modify.
    column
        The column to recode.
    replacements
        The new value for each old value. The key "" matches every cell that has no value.

    Returns
    -------
    Counter
        The number of replaced cells, by old value.
    """
    counts = Counter[str]()
    if not replacements:
        return counts
    for row in table.rows:
        cell = row.cells.get(column, "")
        label = normalise_label(cell)
        if label not in replacements and not has_value(cell):
            label = ""
        if label in replacements:
            row.cells[column] = replacements[label]
            counts[label] += 1
    return counts


def get_replacements(cohort: CohortSettings, column: str) -> dict[str, str]:
    """Return a cohort's `recode` for one column: the new value by normalised old value. `null` becomes ""."""
    replacements: dict[str, str] = {}
    for name, stated_replacements in cohort.recode.items():
        if normalise_column_name(name) == column:
            replacements |= {normalise_label(old): (new or "").strip() for old, new in stated_replacements.items()}
    return replacements


def get_accepted_values(cohort: CohortSettings, column: str) -> set[str]:
    """Return the labels that a cohort's `recode` maps to themselves, which is how a user confirms an unusual value."""
    return {old for old, new in get_replacements(cohort, column).items() if old == normalise_label(new)}


def get_model_replacements(study: Study, cohort_name: str, table: Table, column: str) -> dict[str, str]:
    """Return the replacements that a saved model applies to one column of a new table.

    A pool adds its members' replacements, except where the old value is ambiguous: members map it to different
    values, or it is still in the pool's table.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The model's training cohort.
    table
        That cohort's table, after `recode`.
    column
        A column that the model reads.
    """
    cohort = study.cohorts[cohort_name]
    replacements = get_replacements(cohort, column)
    member_replacements: dict[str, set[str]] = {}
    for member in cohort.pool:
        for old, new in get_replacements(study.cohorts[member], column).items():
            member_replacements.setdefault(old, set()).add(replacements.get(normalise_label(new), new))
    remaining_labels = collect_labels(table, column)
    unambiguous_replacements = {
        old: min(new_values)
        for old, new_values in member_replacements.items()
        if len(new_values) == 1 and old not in remaining_labels
    }
    return unambiguous_replacements | replacements


def collect_labels(table: Table, column: str) -> set[str]:
    """Return the distinct normalised labels in one column of `table`."""
    return set(map(normalise_label, table.get_values(column).values()))


def blank_missing_codes(table: Table, cohort: CohortSettings, identifier_columns: Collection[str]) -> list[str]:
    """Empty the cells that hold one of a cohort's `missing` codes, in place.

    Parameters
    ----------
    table
        The cohort's table.
    cohort
        The cohort's settings.
    identifier_columns
        The columns that are skipped when `missing` is a plain list, which applies to all other columns.

    Returns
    -------
    list of str
        A message for `brainsweep check` about each code that was removed from each column.
    """
    if isinstance(cohort.missing, dict):
        columns = [table.resolve_column(name, "`missing`") for name in cohort.missing]
    else:
        columns = [column for column in table.columns if column not in identifier_columns]
    messages = []
    for column in columns:
        for code, subjects in blank_column(table, column, _get_cohort_codes(cohort, column)).items():
            examples = format_truncated_list(dict.fromkeys(subjects), 4)
            messages.append(f"`missing` removed {code} from '{column}' in {len(subjects)} rows: {examples}")
    return messages


def blank_column(table: Table, column: str, codes: Iterable[str]) -> dict[str, list[str]]:
    """Empty the cells of one column that hold one of `codes`. Return the subject of each emptied cell, by code."""
    codes_by_label = {normalise_label(code): code for code in codes}
    subjects_by_code: dict[str, list[str]] = {}
    if not codes_by_label:
        return subjects_by_code
    for row in table.rows:
        code = codes_by_label.get(normalise_label(row.cells.get(column, "")))
        if code:
            subjects_by_code.setdefault(code, []).append(row.cells.get("subject", ""))
            row.cells[column] = ""
    return subjects_by_code


def read_non_missing_cells(table: Table, column: str, cohort: CohortSettings, cohort_column: str) -> dict[Row, str]:
    """Return the cells of one column that will still have a value once the `missing` codes are blanked.

    Parameters
    ----------
    table
        The cohort's table, or a table that is joined to it. It is not modified.
    column
        The column's name in `table`.
    cohort
        The cohort's settings.
    cohort_column
        The column's name in the cohort, which differs from `column` if the join has a `prefix`.
    """
    codes = set(map(normalise_label, _get_cohort_codes(cohort, cohort_column)))
    cells = table.get_values(column)
    if not codes:
        return cells
    return {row: cell for row, cell in cells.items() if normalise_label(cell) not in codes}


def get_missing_codes(study: Study, cohort_name: str, column: str) -> list[str]:
    """Return the sorted `missing` codes that a cohort, or any member of its pool, declares for one column."""
    cohort_names = (cohort_name, *study.cohorts[cohort_name].pool)
    return sorted({code for name in cohort_names for code in _get_cohort_codes(study.cohorts[name], column)})


def _get_cohort_codes(cohort: CohortSettings, column: str) -> list[str]:
    """Return the `missing` codes that the cohort itself declares for one column."""
    if not isinstance(cohort.missing, dict):
        return cohort.missing
    return [code for name, codes in cohort.missing.items() if normalise_column_name(name) == column for code in codes]
