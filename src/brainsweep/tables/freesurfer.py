"""Reading of the tables that FreeSurfer's asegstats2table and aparcstats2table write."""

import re
from collections.abc import Iterable
from pathlib import Path

from brainsweep.tables.cells import NUMBER_PATTERN, normalise_column_name
from brainsweep.tables.table import DELIMITERS, Row, Table, read_table

# The first cell of the header, normalised: "Measure:volume", or for example "lh.aparc.thickness".
CORNER_CELL_PATTERN = re.compile(r"measure:\w*|[lr]h\.[\w.-]+\.\w+")
INTRACRANIAL_VOLUME_COLUMNS = {"estimatedtotalintracranialvol", "etiv"}  # each of the two programs has its own name

_ROW_NAME_COLUMN = "measure:"  # the name that the first column is given, whichever form its header has
_STRUCTURE_NAME_PATTERN = re.compile(r"(left|right)-(?!\d)|[lr]h_[a-z]", re.IGNORECASE)
# The measures that are never 0 in a real brain: cortical parcels, and the structures of aseg that are always present.
_POSITIVE_MEASURE_PATTERN = re.compile(
    r"[lr]h[_.].+[_.](thickness|thicknessstd|area|volume|meancurv|gauscurv)|[lr]_.+_(thickavg|surfavg)"
    r"|(ctx|wm)[-_.][lr]h[-_.](?!unknown|corpuscallosum).+"
    r"|(left|right)[-_.](hippocampus|amygdala|thalamus([-_.]proper)?|caudate|putamen|pallidum|accumbens[-_.]area"
    r"|ventraldc|(lateral[-_.]ventricle|inf[-_.]lat[-_.]vent)|cerebell(um|ar)[-_.].+|cerebral[-_.].+)"
    r"|brain[-_.]stem|x?(3rd|4th)[-_.]ventricle|cc_.+|([lr]h)?(cortex|cerebralwhitematter|corticalwhitematter)vol"
    r"|(subcort|total)grayvol|(brainseg|supratentorial|mask)vol.*|estimatedtotalintracranialvol|etiv"
)


def read_stats_table(path: Path) -> Table:
    """Read a FreeSurfer statistics table, written with any `--delimiter` and with or without `--transpose`.

    A column in which no cell starts with a number is dropped, unless the file is transposed. In a transposed file, the
    subjects' names are normalised as column names, and so are in lower case.

    Parameters
    ----------
    path
        The output of asegstats2table or aparcstats2table.

    Returns
    -------
    Table
        One row per reconstruction, with its name in the column `subject`, and one column per measure.
    """
    table = read_table(path, [_ROW_NAME_COLUMN], normalise_name=_normalise_header_cell, delimiters=f"{DELIMITERS} ")
    column_names = [name for name in table.columns if name != _ROW_NAME_COLUMN]
    row_names = [row.cells[_ROW_NAME_COLUMN] for row in table.rows]
    if _has_structure_name(row_names) and not _has_structure_name(column_names):
        return _transpose_table(table, subjects=column_names)

    for row in table.rows:
        row.cells["subject"] = row.cells.pop(_ROW_NAME_COLUMN)
    # Drop a column of remarks that someone added. A column of malformed numbers is kept, so that it is reported later.
    measures = [name for name in column_names if any(NUMBER_PATTERN.match(row.cells[name]) for row in table.rows)]
    return Table(path, ["subject", *measures], table.rows)


def marks_absence_with_zero(column: str) -> bool:
    """Return whether the normalised `column` is a FreeSurfer measure in which 0 means a missing value.

    These are the measures that are never 0 in a real brain, such as hippocampal volume, but not lesion volume.
    """
    return bool(_POSITIVE_MEASURE_PATTERN.fullmatch(column))


def parse_recon_name(row_name: str) -> str:
    """Extract the subject identifier that was passed to `recon-all -s`.

    Parameters
    ----------
    row_name
        The first cell of a row: the identifier, a path to its directory or statistics file, or "{name}.long.{base}".

    Returns
    -------
    str
        The identifier alone.
    """
    directory = re.sub(r"/stats/[^/]*$", "", row_name.replace("\\", "/")).rstrip("/")
    directory_name = directory.rpartition("/")[2]
    return directory_name.partition(".long.")[0]


def drop_longitudinal_templates(rows: list[Row]) -> list[Row]:
    """Drop the rows of longitudinal base templates, each of which is an average of one subject's visits.

    Parameters
    ----------
    rows
        Rows from `read_stats_table`.

    Returns
    -------
    list of Row
        The rows, without those that another row names as its base in "{name}.long.{base}".
    """
    template_names = {row.cells["subject"].partition(".long.")[2].partition("/")[0] for row in rows}

    def is_template(row_name: str) -> bool:
        return ".long." not in row_name and parse_recon_name(row_name) in template_names

    return [row for row in rows if not is_template(row.cells["subject"])]


def _normalise_header_cell(cell: str) -> str:
    """Normalise a column name. FreeSurfer's first header cell, such as Measure:volume, becomes `_ROW_NAME_COLUMN`."""
    name = normalise_column_name(cell)
    return _ROW_NAME_COLUMN if CORNER_CELL_PATTERN.fullmatch(name) else name


def _has_structure_name(names: Iterable[str]) -> bool:
    """Return whether any of `names` is that of a lateral brain structure, such as Left-Hippocampus."""
    return any(map(_STRUCTURE_NAME_PATTERN.match, names))


def _transpose_table(table: Table, subjects: list[str]) -> Table:
    """Convert a table with a row per measure and a column per subject to one with a row per subject."""
    rows_by_measure = {normalise_column_name(row.cells[_ROW_NAME_COLUMN]): row for row in table.rows}
    subject_rows = []
    for subject in subjects:
        measures = {measure: row.cells[subject] for measure, row in rows_by_measure.items()}
        cells = {"subject": subject} | measures
        subject_rows.append(Row(table.path, line_number=1, cells=cells, source_rows=rows_by_measure))
    return Table(table.path, ["subject", *rows_by_measure], subject_rows)
