"""The input of `predict`, read from a list of scans or from a table.

A *visit* is the input of one prediction: one scan of each of the model's modalities, and the table values it needs.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from brainsweep.cohorts.variables import CellValue, Variable
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.table import MissingHeaderError, Row, Table, read_table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

IDENTIFIER_COLUMNS = ("subject", "session")  # the output starts with those that the input has
MAX_WARNINGS_PER_VISIT = 5  # a table can have hundreds of features


@dataclass(frozen=True)
class Visit:
    """The input of one prediction.

    Attributes
    ----------
    name
        The label of its output row: its first scan, its subject or its line number.
    scans
        The raw scan of each of the model's input modalities.
    values
        By column, its value of each of the model's variables.
    warnings
        The reasons to flag its prediction, from values that the model's schema does not cover.
    series
        By modality, the series to read from a DICOM directory.
    identifiers
        Its value in each of the `IDENTIFIER_COLUMNS` that any row of its table has a value in.
    error
        Why it can have no prediction, if that is known before its scans are read.
    """

    name: str
    scans: list[Path]
    values: dict[str, CellValue] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    series: dict[str, str] = field(default_factory=dict)
    identifiers: dict[str, str] = field(default_factory=dict)
    error: str = ""


def create_visits_from_scans(
    scans: Sequence[Path], modalities: Sequence[str], variables: Sequence[Variable]
) -> list[Visit]:
    """Group a flat list of scans into visits.

    Parameters
    ----------
    scans
        The first visit's scans in the order of `modalities`, then the second visit's, and so on.
    modalities
        The model's input modalities.
    variables
        The table columns that the model needs. There must be none.

    Returns
    -------
    list of Visit

    Raises
    ------
    UserError
        If the model needs columns, or the number or the names of the scans do not fit `modalities`.
    """
    if variables:
        columns = format_truncated_list(variable.column for variable in variables)
        raise UserError(f"This model needs the columns {columns}. Give a --table.")
    modality_count = len(modalities)
    if not scans or len(scans) % modality_count:
        raise UserError(
            f"This model takes each visit's {format_truncated_list(modalities)}, in that order, "
            f"and got {len(scans)} scans."
        )
    visits = []
    for start in range(0, len(scans), modality_count):
        visit_scans = list(scans[start : start + modality_count])
        if modality_count > 1:
            _validate_scan_names(visit_scans, modalities)
        visits.append(Visit(str(visit_scans[0]), visit_scans))
    return visits


def load_visits_from_table(
    path: Path, modalities: Sequence[str], variables: Sequence[Variable], optional_variable: Variable | None = None
) -> list[Visit]:
    """Read a table with a model's schema, and return a visit for each row.

    Parameters
    ----------
    path
        The table.
    modalities
        The model's input modalities.
    variables
        The columns that the table must have.
    optional_variable
        A column that is read too if the table has it.

    Returns
    -------
    list of Visit
    """
    optional_variables = [optional_variable] if optional_variable else []
    table = read_visit_table(path, modalities, variables, optional_variables)
    present_variables = [variable for variable in optional_variables if variable.column in table.columns]
    return create_visits_from_rows(table, modalities, [*variables, *present_variables])


def read_visit_table(
    path: Path,
    modalities: Sequence[str],
    variables: Sequence[Variable],
    optional_variables: Sequence[Variable],
    other_columns: Sequence[str] = (),
) -> Table:
    """Read a table, and apply the study's `recode` and `missing` to the variables' columns.

    Parameters
    ----------
    path
        The table.
    modalities
        The model's input modalities, whose scan columns are required.
    variables
        The variables whose columns are required.
    optional_variables
        The variables that are cleaned if the table has their columns.
    other_columns
        Further required columns.

    Returns
    -------
    Table

    Raises
    ------
    UserError
        If a required column is absent.
    """
    variable_columns = [variable.column for variable in variables]
    required_columns = [*other_columns, *_get_image_columns(modalities), *variable_columns]
    try:
        table = read_table(path, list(dict.fromkeys(required_columns)))
    except MissingHeaderError as error:
        raise error.replace_fix("The model needs it: add it, or rename the column that holds it.") from None
    clean_columns(table, [*optional_variables, *variables])
    return table


def clean_columns(table: Table, variables: Iterable[Variable]) -> None:
    """Apply the study's `recode` and `missing`, in place, to each column of `variables` that `table` has."""
    for variable in _keep_last_per_column(variables):
        if variable.column in table.columns:
            variable.clean_cells(table)


def create_visits_from_rows(table: Table, modalities: Sequence[str], variables: Sequence[Variable]) -> list[Visit]:
    """Create a visit for each row, with a warning for each value that the schema does not cover.

    A missing value also gives a warning. Beyond `MAX_WARNINGS_PER_VISIT`, a visit's warnings are replaced by their
    count.

    Parameters
    ----------
    table
        The result of `read_visit_table`.
    modalities
        The model's input modalities.
    variables
        The schema of the columns to read.

    Returns
    -------
    list of Visit
        In the order of the rows.
    """
    image_columns = _get_image_columns(modalities)
    identifier_columns = [name for name in IDENTIFIER_COLUMNS if any(row.cells.get(name) for row in table.rows)]
    visits_by_row = {}
    for row in table.rows:
        scans = [row.get_file_path(column) for column in image_columns]
        identifiers = {column: row.cells.get(column, "") for column in identifier_columns}
        visits_by_row[row] = Visit(_get_visit_name(row, image_columns), scans, identifiers=identifiers)

    for variable in _keep_last_per_column(variables):
        values_by_row = variable.read_values(table, "The model")
        has_other_unit = variable.range is not None and variable.range.suggests_other_unit(
            float(value or 0) for value in values_by_row.values()
        )
        for row, visit in visits_by_row.items():
            value = values_by_row.get(row)
            visit.values[variable.column] = value
            warning = _describe_unusual_value(variable, row, value, has_other_unit)
            if warning:
                visit.warnings.append(warning)

    for visit in visits_by_row.values():
        excess_count = len(visit.warnings) - MAX_WARNINGS_PER_VISIT
        if excess_count > 0:
            visit.warnings[MAX_WARNINGS_PER_VISIT:] = [f"{excess_count} more columns have such problems"]
    return list(visits_by_row.values())


def assign_series(visits: Sequence[Visit], modalities: Sequence[str], series: str | Sequence[str]) -> list[Visit]:
    """Return copies of `visits` that read the given series from their DICOM directories.

    Parameters
    ----------
    visits
        The visits to copy.
    modalities
        The model's input modalities.
    series
        One series per modality, or an empty sequence to choose none.

    Returns
    -------
    list of Visit

    Raises
    ------
    UserError
        If `series` is neither empty nor as long as `modalities`.
    """
    series_choices = [series] if isinstance(series, str) else series
    if series_choices and len(series_choices) != len(modalities):
        raise UserError(
            f"This model takes each visit's {format_truncated_list(modalities)}. "
            "Give one series for each, in that order."
        )
    return [replace(visit, series=dict(zip(modalities, series_choices, strict=False))) for visit in visits]


def _validate_scan_names(scans: Sequence[Path], modalities: Sequence[str]) -> None:
    """Raise UserError if the file names show several subjects, or modalities in another order.

    A shell's `*` sorts files alphabetically, and only their names can reveal that.
    """
    expected_modalities = [modality.casefold() for modality in modalities]
    subjects = set()
    has_wrong_modality = False
    for scan, expected_modality in zip(scans, expected_modalities, strict=True):
        file_name = scan.name.casefold()
        subjects.update(re.findall(r"sub-[a-z0-9]+", file_name))
        named_modalities = set(re.split(r"[^a-z0-9]+", file_name)).intersection(expected_modalities)
        if named_modalities and expected_modality not in named_modalities:
            has_wrong_modality = True
    if len(subjects) > 1 or has_wrong_modality:
        raise UserError(
            f"By their names, {format_truncated_list(scans)} are not one visit's "
            f"{format_truncated_list(modalities)}. Give a --table."
        )


def _describe_unusual_value(variable: Variable, row: Row, value: CellValue, has_other_unit: bool) -> str | None:
    """Return a warning if `value` is missing or unlike the training cohort's values, and otherwise None."""
    column = variable.column
    if value is None:
        return f"it has no {column}"
    if variable.is_unknown_category(value):
        return f"the model never saw the {column} '{row.cells[column]}'"
    if has_other_unit:
        return f"its {column} may be in another unit than the study's ({variable.range})"
    if variable.range and variable.range.is_outlier(float(value)):
        return f"its {column} of {value:g} is far outside the study's ({variable.range})"
    return None


def _get_visit_name(row: Row, image_columns: Sequence[str]) -> str:
    """Return the row's first scan, or else its subject, or else its line number."""
    for column in (*image_columns, "image", "subject"):
        if row.cells.get(column):
            return row.cells[column]
    return f"line {row.line_number}"


def _get_image_columns(modalities: Sequence[str]) -> list[str]:
    """Return the columns of a visit's scans: `image` for one modality, and otherwise one named after each."""
    if len(modalities) == 1:
        return ["image"]
    return [normalise_column_name(modality) for modality in modalities]


def _keep_last_per_column(variables: Iterable[Variable]) -> list[Variable]:
    """Return the last of `variables` for each column. A column can be both a feature and a nuisance."""
    return list({variable.column: variable for variable in variables}.values())
