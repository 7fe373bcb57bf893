"""Reading of a delimited text file or an Excel sheet into a table of text cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from brainsweep.tables.cells import (
    COMMON_MISSING_CODES,
    clean_cell,
    has_value,
    is_number,
    normalise_column_name,
    parse_number,
)
from brainsweep.tables.workbook import is_workbook, read_sheets
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_user_text
from brainsweep.utils.text import format_suggestion, format_truncated_list

MAX_FILE_BYTES = 100 * 2**20
MAX_SHEET_CELLS = 10_000_000
MAX_HEADER_SEARCH_LINES = 20
DELIMITERS = "\t,;|"

_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # a number whose comma may separate thousands
_PANDAS_INDEX_PATTERN = re.compile(r"unnamed: \d+(\.\d+)*")  # the name that pandas gives an index that it reads back

NameNormaliser = Callable[[str], str]  # converts a header cell to the name of its column
NumberedLines = Iterable[tuple[int, Sequence[str]]]  # the line number and the cells of each line


class MissingHeaderError(UserError):
    """No line of a table names all of the required columns."""

    DEFAULT_FIX = "Say which is which with the cohort's `columns`, and give the paths as `images` if it has none."

    def replace_fix(self, fix: str) -> UserError:
        """Return an error that ends in `fix` instead of `DEFAULT_FIX`, which applies only to a cohort's own table."""
        return UserError(str(self).removesuffix(self.DEFAULT_FIX) + fix)


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a table. Rows are compared and hashed by identity, and `str(row)` names the row in messages.

    Attributes
    ----------
    path
        The file that the row was read from.
    line_number
        The row's line in that file, counted from 1.
    cells
        The text of each cell, by normalised column name.
    source_rows
        For each cell that was read from another line or file, as after a join, the row that it came from.
    """

    path: Path
    line_number: int
    cells: dict[str, str]
    source_rows: dict[str, "Row"] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Line {self.line_number} of {self.path}"

    def get_source_row(self, column: str) -> "Row":
        """Return the row from which the cell of `column` was read: this row, or one of a joined table."""
        return self.source_rows.get(column, self)

    def get_file_path(self, column: str) -> Path:
        """Return the path in the cell of `column`, which is relative to its table and may have Windows separators."""
        table_directory = self.get_source_row(column).path.parent
        return table_directory / self.cells[column].replace("\\", "/")


@dataclass(frozen=True)
class Table:
    """A table whose cells are text.

    Attributes
    ----------
    path
        The file that the table was read from.
    columns
        The normalised column names, in the order of the header.
    rows
        The rows that have at least one non-empty cell.
    """

    path: Path
    columns: list[str]
    rows: list[Row]

    def resolve_column(self, name: str, used_by: str) -> str:
        """Look up a column by a name in any letter case.

        Parameters
        ----------
        name
            The name as the user wrote it.
        used_by
            The setting that names the column. It starts the error message.

        Returns
        -------
        str
            The normalised name, which is a key of `Row.cells`.

        Raises
        ------
        UserError
            If the table has no such column.
        """
        column = normalise_column_name(name)
        if column not in self.columns:
            suggestion = format_suggestion(column, self.columns)
            raise UserError(f"{used_by} names the column '{name}', which {self.path} lacks. {suggestion}")
        return column

    def get_values(self, column: str) -> dict[Row, str]:
        """Return the cell of the normalised `column` for each row in which it is not missing."""
        values = {}
        for row in self.rows:
            cell = row.cells.get(column, "")
            if has_value(cell):
                values[row] = cell
        return values

    def parse_numbers(self, column: str) -> dict[Row, float]:
        """Convert a column to numbers.

        Parameters
        ----------
        column
            The normalised name of the column.

        Returns
        -------
        dict
            The number of each row in which the cell is not missing.

        Raises
        ------
        UserError
            If a cell is not a number, if a separator could mark either decimals or thousands, or if a number looks
            like an undeclared code for a missing value.
        """
        cells = self.get_values(column)
        # The cells may come from several files, and each file has its own number format.
        cells_by_file: dict[Path, dict[Row, str]] = {}
        for row, cell in cells.items():
            source_row = row.get_source_row(column)
            cells_by_file.setdefault(source_row.path, {})[source_row] = cell
        for path, file_cells in cells_by_file.items():
            column_description = f"The column '{column}' of {path}"
            _validate_cells_are_numbers(column_description, file_cells)
            _validate_separators(column_description, file_cells)
            _validate_no_missing_codes(column_description, file_cells)
        return {row: parse_number(cell) for row, cell in cells.items()}


def read_table(
    path: Path,
    required_columns: Sequence[str],
    sheet: str | None = None,
    *,
    normalise_name: NameNormaliser = normalise_column_name,
    delimiters: str = DELIMITERS,
) -> Table:
    """Read a table, detecting its encoding, its delimiter and its header line.

    Parameters
    ----------
    path
        A delimited text file or an Excel workbook.
    required_columns
        The columns that the table must have. The header is the first line that names all of them, so a title may
        stand above it.
    sheet
        The sheet to read from a workbook. By default, the only one that has the required columns.
    normalise_name
        The function that converts a header cell to the name of its column.
    delimiters
        The characters to try as the delimiter of a text file, in order of preference.

    Returns
    -------
    Table
        The table, without its empty rows and unnamed columns.

    Raises
    ------
    MissingHeaderError
        If none of the first `MAX_HEADER_SEARCH_LINES` lines names the required columns.
    UserError
        If the file is unreadable, too large or malformed.
    """
    required_columns = [normalise_name(name) for name in required_columns]
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(
                f"The table {path} is over the limit of {MAX_FILE_BYTES // 2**20} MB. Drop columns that no task uses."
            )
        if is_workbook(path):
            header, lines = _read_sheet_lines(path, required_columns, sheet, normalise_name)
        else:
            header, lines = _read_text_lines(path, required_columns, normalise_name, delimiters)
    except OSError as error:
        fix = describe_broken_link(path) or f"Paths in the study are relative to {Path.cwd()}."
        raise UserError(f"The table {path} cannot be read ({error.strerror}). {fix}") from None
    return _build_table(path, header, lines)


def describe_broken_link(path: Path) -> str:
    """Return advice if `path` is a dangling symbolic link, as an unfetched DataLad file is, or else an empty string."""
    if path.is_symlink() and not path.exists():
        return f"{path} is a link to nothing. In a DataLad dataset, fetch it with `datalad get`."
    return ""


def _build_table(path: Path, header: list[str], lines: NumberedLines) -> Table:
    """Create a table from the lines below a header, and reject repeated columns and lines of the wrong length.

    Empty rows, unnamed columns and the index columns of pandas are dropped.
    """
    columns_by_index = {
        index: name for index, name in enumerate(header) if name and not _PANDAS_INDEX_PATTERN.fullmatch(name)
    }
    for column, count in Counter(columns_by_index.values()).items():
        if count > 1:
            raise UserError(f"The table {path} has the column '{column}' twice. Rename or remove one.")

    rows = []
    for line_number, raw_cells in lines:
        if not any(raw_cells):
            continue
        cells = {
            column: clean_cell(raw_cells[index]) for index, column in columns_by_index.items() if index < len(raw_cells)
        }
        row = Row(path, line_number, cells)
        surplus_cells = raw_cells[len(header) :]
        if any(cell.strip() for cell in surplus_cells):
            raise UserError(f"{row} has more cells than the header. Quote any that hold a separator.")
        if not any(cells.values()):
            continue
        if len(cells) < len(columns_by_index):
            raise UserError(f"{row} has fewer cells than the header. Keep a separator for each empty one.")
        rows.append(row)
    return Table(path, list(columns_by_index.values()), rows)


class _HeaderCandidate(NamedTuple):
    """One way to read a line of a text file as its header."""

    columns: list[str]
    delimiter: str
    body_start: int  # the index of the first line after the header


def _read_text_lines(
    path: Path, required_columns: Sequence[str], normalise_name: NameNormaliser, delimiters: str
) -> tuple[list[str], NumberedLines]:
    """Find the header of a delimited text file, and return it with the lines below it."""
    lines = list(io.StringIO(read_user_text(path)))
    candidates = _list_header_candidates(lines, normalise_name, delimiters)
    for candidate in candidates:
        if set(required_columns) <= set(candidate.columns):
            return candidate.columns, _parse_body(path, lines, candidate)
    raise _create_missing_header_error(path, required_columns, [candidate.columns for candidate in candidates])


def _list_header_candidates(
    lines: list[str], normalise_name: NameNormaliser, delimiters: str
) -> list[_HeaderCandidate]:
    """Parse each of the first lines with each delimiter."""
    candidates = []
    start_indices = range(min(MAX_HEADER_SEARCH_LINES, len(lines)))
    for start, delimiter in product(start_indices, delimiters):
        # A header's cell may span lines. The window is limited, because a title may contain an unmatched quote.
        window = lines[start : start + MAX_HEADER_SEARCH_LINES]
        reader = csv.reader(window, delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader)
        except csv.Error:
            continue
        columns = [normalise_name(cell) for cell in cells]
        candidates.append(_HeaderCandidate(columns, delimiter, body_start=start + reader.line_num))
    return candidates


def _parse_body(path: Path, lines: list[str], header: _HeaderCandidate) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each record below `header`."""
    reader = csv.reader(lines[header.body_start :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield header.body_start + reader.line_num, cells
    except csv.Error as error:
        line_number = header.body_start + reader.line_num
        raise UserError(f"Line {line_number} of {path} cannot be read ({error}). Check its quotes.") from None


def _read_sheet_lines(
    path: Path, required_columns: Sequence[str], requested_sheet: str | None, normalise_name: NameNormaliser
) -> tuple[list[str], NumberedLines]:
    """Find the one sheet of a workbook that has the required columns, and return its header and the rows below it."""
    sheets = read_sheets(path)
    if requested_sheet is not None and requested_sheet not in sheets:
        suggestion = format_suggestion(requested_sheet, sheets)
        raise UserError(f"The workbook {path} has no sheet '{requested_sheet}'. {suggestion}")

    candidate_headers = []
    header_row_numbers: dict[str, int] = {}
    sheet_names = [requested_sheet] if requested_sheet else list(sheets)
    for sheet_name in sheet_names:
        for row_number, cells in islice(sheets[sheet_name].items(), MAX_HEADER_SEARCH_LINES):
            columns = [normalise_name(cell) for cell in cells.values()]
            candidate_headers.append(columns)
            if set(required_columns) <= set(columns):
                header_row_numbers.setdefault(sheet_name, row_number)
    if not header_row_numbers:
        raise _create_missing_header_error(path, required_columns, candidate_headers)
    if len(header_row_numbers) > 1:
        matching_sheets = format_truncated_list(sorted(header_row_numbers))
        raise UserError(f"The sheets {matching_sheets} of {path} could each be the table. Name one as `sheet`.")

    sheet_name, header_row_number = header_row_numbers.popitem()
    rows = sheets[sheet_name]
    header_cells = rows[header_row_number]
    if len(rows) * len(header_cells) > MAX_SHEET_CELLS:
        raise UserError(f"The sheet '{sheet_name}' of {path} has over {MAX_SHEET_CELLS:,} cells. Save it as CSV.")
    header = [normalise_name(cell) for cell in header_cells.values()]
    body = (
        (row_number, [cells.get(column_index, "") for column_index in header_cells])
        for row_number, cells in rows.items()
        if row_number > header_row_number
    )
    return header, body


def _create_missing_header_error(
    path: Path, required_columns: Sequence[str], candidate_headers: list[list[str]]
) -> MissingHeaderError:
    """Create an error that lists the missing `required_columns`, taking the longest candidate as the header."""
    named_columns = [[name for name in header if name] for header in candidate_headers]
    actual_columns = max(named_columns, key=len, default=[])
    absent_columns = " and ".join(f"'{name}'" for name in required_columns if name not in actual_columns)
    header_text = format_truncated_list(actual_columns, 20) or "nothing"
    return MissingHeaderError(
        f"The table {path} has no column {absent_columns}. Its header has: {header_text}. "
        f"{MissingHeaderError.DEFAULT_FIX}"
    )


def _validate_cells_are_numbers(column_description: str, cells: dict[Row, str]) -> None:
    """Reject a column that has a cell which is not a number."""
    invalid_cells = [f"'{cell}' on line {row.line_number}" for row, cell in cells.items() if not is_number(cell)]
    if invalid_cells:
        raise UserError(
            f"{column_description} must hold numbers, not {format_truncated_list(invalid_cells, 3)}. "
            "Correct it, or list it under `missing`."
        )


def _validate_separators(column_description: str, cells: dict[Row, str]) -> None:
    """Reject a column in which a comma or a point could separate either decimals or thousands."""
    comma_cells = [cell for cell in cells.values() if "," in cell]
    point_cells = [cell for cell in cells.values() if "." in cell]
    if comma_cells and (point_cells or all(map(_THOUSANDS_PATTERN.fullmatch, comma_cells))):
        raise UserError(
            f"{column_description} holds '{comma_cells[0]}', whose comma may mark decimals or thousands. "
            "Save it with decimal points and no thousands separators."
        )
    if point_cells and all(_THOUSANDS_PATTERN.fullmatch(cell.replace(".", ",")) for cell in point_cells):
        decimal_comma_cell = _find_decimal_comma_cell(cells)
        if decimal_comma_cell:
            raise UserError(
                f"{column_description} holds '{point_cells[0]}', whose point may mark thousands, "
                f"since other cells are like '{decimal_comma_cell}'. Save it with no thousands separators."
            )


def _find_decimal_comma_cell(rows: Iterable[Row]) -> str | None:
    """Return the first number in `rows` whose comma must be a decimal separator. Ignore the cells of joined tables."""
    for row in rows:
        for column, cell in row.cells.items():
            if column in row.source_rows or "," not in cell:
                continue
            if is_number(cell) and not _THOUSANDS_PATTERN.fullmatch(cell):
                return cell
    return None


def _validate_no_missing_codes(column_description: str, cells: dict[Row, str]) -> None:
    """Reject a column that has a number which looks like a code for a missing value."""
    coded_rows = _find_rows_with_missing_codes({row: parse_number(cell) for row, cell in cells.items()})
    if coded_rows:
        code = cells[coded_rows[0]]
        line_numbers = format_truncated_list(dict.fromkeys(row.line_number for row in coded_rows))
        raise UserError(
            f"{column_description} holds {code} on line {line_numbers}, which looks like a code. "
            f"If it means no value, empty it, or add `missing: [{code}]` to the cohort."
        )


def _find_rows_with_missing_codes(numbers: dict[Row, float]) -> list[Row]:
    """Find the rows whose number is one of `COMMON_MISSING_CODES` and is implausible beside the other numbers.

    A code is implausible if it lies further outside the range of the other numbers than that range is wide, or if it
    is negative and they are all 2 or more. With fewer than 5 distinct other numbers, its magnitude must exceed both 98
    and 10 times their largest magnitude.
    """
    ordinary_numbers = [number for number in numbers.values() if number not in COMMON_MISSING_CODES]
    if len(set(ordinary_numbers)) < 5:
        # There are too few values to define a range, so only a code of a far larger magnitude is detected.
        max_magnitude = max(98, 10 * max(map(abs, ordinary_numbers), default=0))
        return [
            row for row, number in numbers.items() if number in COMMON_MISSING_CODES and abs(number) > max_magnitude
        ]
    minimum = min(ordinary_numbers)
    maximum = max(ordinary_numbers)
    # A scale that reaches 0 or 1 may continue to −1.
    lower_bound = 0 if minimum >= 2 else 2 * minimum - maximum
    upper_bound = 2 * maximum - minimum
    return [row for row, number in numbers.items() if not lower_bound <= number <= upper_bound]
