"""Turn a cohort's source table, as it was published, into a table with one row per scan.

This module applies the cohort settings `columns`, `where` and `images`. It also generates the table of a synthetic
cohort.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from random import Random

from brainsweep.cohorts.cleaning import blank_missing_codes, recode_table
from brainsweep.cohorts.plan import Exclusions
from brainsweep.config.cohorts import CohortSettings, ColumnSelector, RowFilter
from brainsweep.tables.cells import has_value, normalise_column_name, normalise_label
from brainsweep.tables.file_patterns import PLACEHOLDER_PATTERN, fill_template, find_files
from brainsweep.tables.table import Row, Table, read_table
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from brainsweep.utils.hashing import derive_seed
from brainsweep.utils.text import format_suggestion

SCAN_COLUMNS = ("subject", "image", "session", "run", "modality")  # the columns that identify a scan
IDENTITY_COLUMNS = (*SCAN_COLUMNS, "fold")  # the columns that are neither labels nor covariates
SYNTHETIC_AGE_RANGE = (20, 80)  # years


def read_source_table(cohort: CohortSettings, path: Path) -> Table:
    """Read a cohort's table, and add a column under the standard name of each role, such as `subject`.

    Parameters
    ----------
    cohort
        The cohort's settings, whose `columns` say which column holds each role.
    path
        The table's file.

    Raises
    ------
    UserError
        If the table cannot be read, or lacks the column of a role.
    """
    required_roles = ["subject"] if cohort.images else ["subject", "image"]
    selectors = {role: ColumnSelector(column=role) for role in required_roles}
    selectors |= {str(role): selector for role, selector in cohort.columns.items()}
    table = read_table(path, [selectors[role].column for role in required_roles], cohort.sheet)
    columns = {
        role: table.resolve_column(selector.column, f"`columns: {role}`") for role, selector in selectors.items()
    }
    for row in table.rows:
        row.cells.update(
            {role: extract_cell(row, columns[role], selector.pattern) for role, selector in selectors.items()}
        )
    return replace(table, columns=list(dict.fromkeys([*table.columns, *selectors])))


def extract_cell(row: Row, column: str, pattern: str | None) -> str:
    """Return a cell, or the part of the cell that a regular expression selects.

    Parameters
    ----------
    row
        The row to read.
    column
        The normalised column name.
    pattern
        A regular expression. Its first group is returned, or else the whole match. None selects the whole cell.

    Raises
    ------
    UserError
        If the cell has a value that `pattern` does not match.
    """
    cell = row.cells[column]
    if pattern is None or not has_value(cell):
        return cell
    match = re.search(pattern, cell)
    if not match:
        raise UserError(f"{row} has '{cell}' in the column '{column}', where the pattern '{pattern}' finds nothing.")
    return match[1 if match.groups() else 0] or ""


def clean_table(table: Table, cohort: CohortSettings) -> list[str]:
    """Apply a cohort's `recode` and then its `missing` to `table`, in place. Return messages for `brainsweep check`."""
    identifier_columns = set(IDENTITY_COLUMNS)
    for template in cohort.images.values():
        identifier_columns.update(normalise_column_name(name) for name, _ in PLACEHOLDER_PATTERN.findall(template))
    if cohort.pool:
        identifier_columns.add("source")
    messages = recode_table(table, cohort)
    messages += blank_missing_codes(table, cohort, identifier_columns)
    return messages


def filter_rows(table: Table, filters: Mapping[str, RowFilter], exclusions: Exclusions) -> Table:
    """Return the rows that satisfy a cohort's `where`.

    Parameters
    ----------
    table
        The cohort's table, after `clean_table`.
    filters
        The cohort's `where`: a condition for each column.
    exclusions
        Receives the subject of each dropped row, under the first condition that the row fails.

    Raises
    ------
    UserError
        If a condition names a column or a value that `table` lacks.
    """
    filtered_table = table
    for name, row_filter in filters.items():
        column = table.resolve_column(name, "`where`")
        _validate_filter_values(table, column, row_filter)
        kept_rows = _find_matching_rows(filtered_table, column, row_filter)
        dropped_subjects = [row.cells["subject"] for row in filtered_table.rows if row not in kept_rows]
        if dropped_subjects:
            exclusions[f"`where: {name}`"] = dropped_subjects
        filtered_table = replace(table, rows=[row for row in filtered_table.rows if row in kept_rows])
    return filtered_table


def expand_image_templates(table: Table, templates: Mapping[str, str], exclusions: Exclusions) -> Table:
    """Return a table with one row for each image file that exists, with the columns `modality` and `image`.

    Parameters
    ----------
    table
        A table with one row per visit.
    templates
        The cohort's `images`: a path template for each modality.
    exclusions
        Receives the subjects who lack a file. Published tables list subjects whose scans were never released.

    Raises
    ------
    UserError
        If no row has a file for one of the modalities.
    """
    scan_rows = []
    for modality, template in templates.items():
        image_paths = find_files(table, template, "`images`")
        if table.rows and not image_paths:
            example = fill_template(template, table.rows[0])
            raise UserError(f"No {modality} image exists, such as {example}. `images` is relative to {Path.cwd()}.")
        for row in table.rows:
            image_path = image_paths.get(row)
            if image_path:
                scan_rows.append(replace(row, cells=row.cells | {"modality": modality, "image": image_path}))
            else:
                exclusions.setdefault(f"no {modality} file", []).append(row.cells["subject"])
    return replace(table, columns=list(dict.fromkeys([*table.columns, "modality", "image"])), rows=scan_rows)


def build_synthetic_table(cohort_name: str, cohort: CohortSettings) -> Table:
    """Generate the labels of a synthetic cohort. `brainsweep.preprocess.phantom` generates the images.

    Parameters
    ----------
    cohort_name
        The cohort's name, which prefixes the subjects' names and seeds their ages.
    cohort
        The cohort's settings, in which `synthetic` is the number of subjects.

    Returns
    -------
    Table
        The columns `subject`, `image`, `age` and `group`, and `lesion` if the cohort has `lesions`.
    """
    table_path = paths.get_synthetic_table_path(cohort_name)
    rows = []
    for index in range(cohort.synthetic or 0):
        subject = f"{cohort_name}-{index + 1:03}"
        age = Random(derive_seed(cohort_name, subject)).uniform(*SYNTHETIC_AGE_RANGE)
        cells = {
            "subject": subject,
            "image": str(table_path.parent / f"{subject}.nii.gz"),
            "age": f"{age:.1f}",
            "group": "patient" if index % 2 else "control",
        }
        if cohort.lesions:
            cells["lesion"] = f"{subject}_lesion.nii.gz"
        rows.append(Row(table_path, index + 2, cells))  # line 1 is the header
    return Table(table_path, list(rows[0].cells), rows)


def _validate_filter_values(table: Table, column: str, row_filter: RowFilter) -> None:
    """Raise UserError if a condition lists a value that no row has."""
    spellings = {normalise_label(cell): cell for cell in table.get_values(column).values()}
    for value in row_filter.values:
        if normalise_label(value) not in spellings:
            suggestion = format_suggestion(value, spellings.values())
            raise UserError(f"`where` lists '{value}', which no row has in '{column}'. {suggestion}")


def _find_matching_rows(table: Table, column: str, row_filter: RowFilter) -> set[Row]:
    """Return the rows that have a value in `column` and satisfy the condition. Both bounds are inclusive."""
    allowed_labels = set(map(normalise_label, row_filter.values))
    cells = table.get_values(column)
    rows = {row for row, cell in cells.items() if not allowed_labels or normalise_label(cell) in allowed_labels}
    if row_filter.min is None and row_filter.max is None:
        return rows
    numbers = table.parse_numbers(column)
    if row_filter.min is not None:
        rows = {row for row in rows if numbers[row] >= row_filter.min}
    if row_filter.max is not None:
        rows = {row for row in rows if numbers[row] <= row_filter.max}
    return rows
