"""Tests of reading Excel workbooks."""

import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlwt

from brainsweep.tables.table import read_table
from brainsweep.utils.errors import UserError
from tests.cohorts.support import CLEAN_TABLE, resolve_table

parametrize_formats = pytest.mark.parametrize("extension", ["xlsx", "xls"])


def iterate_cells(csv_text):
    """Yield (row, column, value, number format). Subjects are stored as numbers that the format pads with zeros."""
    for row_index, line in enumerate(csv_text.splitlines()):
        for column_index, cell in enumerate(line.split(",")):
            value = float(cell) if cell[:1].isdigit() else cell
            number_format = "000" if column_index == 0 else "General"
            yield row_index, column_index, value, number_format


def save_workbook(extension, csv_text_by_sheet):
    """Save a workbook, and return the settings of a cohort that reads it."""
    workbook = openpyxl.Workbook() if extension == "xlsx" else xlwt.Workbook()
    for sheet_name, csv_text in csv_text_by_sheet.items():
        sheet = workbook.create_sheet(sheet_name) if extension == "xlsx" else workbook.add_sheet(sheet_name)
        for row_index, column_index, value, number_format in iterate_cells(csv_text):
            if extension == "xlsx":
                sheet.cell(row_index + 1, column_index + 1, value).number_format = number_format
            else:
                sheet.write(row_index, column_index, value, xlwt.easyxf(num_format_str=number_format))
    workbook.save(f"a.{extension}")
    return {"table": f"a.{extension}"}


def save_workbook_with_extra_rows(rows_xml):
    """Save the clean table as a workbook, with `rows_xml` appended to its sheet, and return the path."""
    save_workbook("xlsx", {"People": CLEAN_TABLE})
    with zipfile.ZipFile("a.xlsx") as original, zipfile.ZipFile("b.xlsx", "w", zipfile.ZIP_DEFLATED) as extended:
        for name in original.namelist():
            content = original.read(name).replace(b"</sheetData>", rows_xml.encode() + b"</sheetData>")
            extended.writestr(name, content)
    return Path("b.xlsx")


@parametrize_formats
def test_sheet_with_required_columns_is_selected(extension):
    cohort = save_workbook(extension, {"Read me": "Ages in years", "People": f"Our cohort\n\n{CLEAN_TABLE}"})
    assert resolve_table(cohort=cohort).plan.tasks == resolve_table().plan.tasks


@parametrize_formats
def test_several_matching_sheets_require_sheet_setting(extension):
    cohort = save_workbook(extension, {"Old": CLEAN_TABLE.replace(".5", ""), "New": CLEAN_TABLE})
    with pytest.raises(UserError, match=r"sheets New, Old of .* could each be the table"):
        resolve_table(cohort=cohort)
    assert resolve_table(cohort=cohort | {"sheet": "New"}).plan.tasks == resolve_table().plan.tasks


@parametrize_formats
def test_text_file_with_workbook_extension_is_rejected(extension):
    Path(f"a.{extension}").write_text(CLEAN_TABLE)
    with pytest.raises(UserError, match="is damaged"):
        resolve_table(cohort={"table": f"a.{extension}"})


def test_empty_cells_of_sparse_sheet_use_no_memory():
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet["A1"] = "subject"
    sheet["A2"] = "first"
    sheet["A2000"] = "last"
    sheet["XFD1"].fill = openpyxl.styles.PatternFill("solid", "FFFF00")
    workbook.save("a.xlsx")

    tracemalloc.start()
    rows = read_table(Path("a.xlsx"), ["subject"]).rows
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert [(row.line_number, row.cells["subject"]) for row in rows] == [(2, "first"), (2000, "last")]
    assert peak_bytes < 20e6


def test_workbook_formatted_to_last_column_is_rejected():
    rows_xml = "".join(f'<row r="{row}"><c r="XFD{row}" s="1"/></row>' for row in range(20, 2020))
    with pytest.raises(UserError, match="spans over"):
        read_table(save_workbook_with_extra_rows(rows_xml), ["subject"])


def test_workbook_with_extreme_compression_ratio_is_rejected():
    rows_xml = '<row r="20"/>' * 1_500_000
    with pytest.raises(UserError, match="unpacks to over"):
        read_table(save_workbook_with_extra_rows(rows_xml), ["subject"])
