"""Reading of Excel workbooks as the text that their cells display."""

import re
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from zipfile import ZipFile

from brainsweep.utils.errors import UserError

# An .xlsx file is a zip archive, so a small file can unpack to an enormous one.
MAX_UNPACKED_BYTES = 500 * 2**20
MAX_COMPRESSION_RATIO = 50  # real tables unpack to 5–20 times their size
UNPACKED_BYTES_ALLOWANCE = 10 * 2**20  # accepted at any compression ratio
MAX_SPANNED_CELLS = 30_000_000  # counted up to the last cell of each row, whether that is filled or only formatted

Sheet = dict[int, dict[int, str]]  # row number → column index → text, for the filled cells only
CellRecords = Iterator[tuple[str, int, int, str]]  # sheet name, row number, column index, text


def is_workbook(path: Path) -> bool:
    """Return whether `path` has the extension of an Excel format that `read_sheets` supports."""
    return path.suffix.lower() in _READERS


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Read every non-empty sheet of a workbook.

    Parameters
    ----------
    path
        An .xlsx, .xlsm or .xls file.

    Returns
    -------
    dict
        The text of the filled cells by sheet name, by row number counted from 1, and by column index.

    Raises
    ------
    UserError
        If the workbook is damaged or too large.
    """
    sheets: dict[str, Sheet] = {}
    try:
        read_cells = _READERS[path.suffix.lower()]
        for sheet_name, row_number, column_index, text in read_cells(path):
            sheets.setdefault(sheet_name, {}).setdefault(row_number, {})[column_index] = text
    except (UserError, OSError):
        raise
    except Exception as error:  # the libraries raise many unrelated types for a damaged file
        raise UserError(
            f"The workbook {path} is damaged, or is no {path.suffix} file ({error}). Save it again."
        ) from None
    return sheets


def _validate_unpacked_size(path: Path) -> None:
    """Reject an .xlsx archive that would unpack to an implausible size."""
    max_bytes = min(MAX_UNPACKED_BYTES, UNPACKED_BYTES_ALLOWANCE + MAX_COMPRESSION_RATIO * path.stat().st_size)
    with ZipFile(path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > max_bytes:
        raise UserError(f"The workbook {path} unpacks to over {max_bytes // 2**20} MB. Save its table as CSV.")


def _read_xlsx_cells(path: Path) -> CellRecords:
    """Yield the filled cells of an .xlsx or .xlsm workbook."""
    import openpyxl  # slow to import, and most studies have no workbook

    _validate_unpacked_size(path)
    spanned_cell_count = 0
    # openpyxl warns about styles, which do not affect the values.
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs declare too few rows
            for row_number, row in enumerate(sheet.rows, 1):
                spanned_cell_count += max(len(row), 10)  # an empty row takes time to read too
                if spanned_cell_count > MAX_SPANNED_CELLS:
                    raise UserError(
                        f"The workbook {path} spans over {MAX_SPANNED_CELLS:,} cells, "
                        "with those that are only formatted. Save its table as CSV."
                    )
                for cell in row:
                    if cell.value is not None:
                        yield sheet.title, row_number, cell.column, _format_cell_value(cell.value, cell.number_format)


def _read_xls_cells(path: Path) -> CellRecords:
    """Yield the filled cells of a legacy .xls workbook."""
    import xlrd  # slow to import, and most studies have no workbook

    workbook = xlrd.open_workbook(path, formatting_info=True, ragged_rows=True)

    def format_cell(cell: xlrd.sheet.Cell) -> str:
        value = cell.value
        if cell.ctype == xlrd.XL_CELL_DATE:
            value = xlrd.xldate_as_datetime(value, workbook.datemode)
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code.get(value)
        format_key = workbook.xf_list[cell.xf_index].format_key
        return _format_cell_value(value, workbook.format_map[format_key].format_str)

    for sheet in workbook.sheets():
        for row_index in range(sheet.nrows):
            for column_index, value in enumerate(sheet.row_values(row_index)):
                if value != "":
                    yield sheet.name, row_index + 1, column_index, format_cell(sheet.cell(row_index, column_index))


def _format_cell_value(value: object, number_format: str | None) -> str:
    """Convert a cell's value to text, with dates in ISO form and numbers with the leading zeros that Excel shows."""
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, int | float) and not isinstance(value, bool):
        # Excel stores the identifier 007 as the number 7 with the format "000".
        padding_match = re.fullmatch("0+", number_format or "")
        width = len(padding_match[0]) if padding_match else 1
        return f"{value:0{width}.15g}"
    return str(value)


_READERS: dict[str, Callable[[Path], CellRecords]] = {
    ".xlsx": _read_xlsx_cells,
    ".xlsm": _read_xlsx_cells,
    ".xls": _read_xls_cells,
}
