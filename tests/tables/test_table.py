"""Tests of reading delimited text tables."""

import re
from pathlib import Path

import pytest

from brainsweep.inference.visits import load_visits_from_table
from brainsweep.tables.table import read_table
from brainsweep.utils import paths
from tests.cohorts.support import CLEAN_TABLE, TABLE_ROWS, add_column, resolve_table, save_blank_scans


def prepend_index_column(header_cell):
    """Return the clean table with a first column of row numbers, as pandas writes one."""
    return "\n".join(f"{index or header_cell},{line}" for index, line in enumerate(CLEAN_TABLE.splitlines()))


EQUIVALENT_TABLES = {
    "tabs": CLEAN_TABLE.replace(",", "\t"),
    "Windows line endings": CLEAN_TABLE.replace("\n", "\r\n"),
    "carriage returns": CLEAN_TABLE.replace("\n", "\r"),
    "byte order mark": "\ufeff" + CLEAN_TABLE,
    "semicolons and decimal commas": CLEAN_TABLE.replace(",", ";").replace(".5", ",5"),
    "spaces around cells": CLEAN_TABLE.replace(",", " , "),
    "empty columns": CLEAN_TABLE.replace("\n", ",,\n"),
    "empty rows": CLEAN_TABLE.replace("\n", "\n,,,\n\n"),
    "letter case of header": CLEAN_TABLE.replace("subject,image,age,sex", "Subject,IMAGE,Age ,Sex"),
    "letter case of label": CLEAN_TABLE.replace("20.5,F", "20.5,f"),
    "title above header": "Our cohort, exported on Monday\n\n" + CLEAN_TABLE,
    "quoted cells": re.sub(r"([^,\n]+)", r'"\1"', CLEAN_TABLE),
    "index column": prepend_index_column(""),
    "reversed rows": "\n".join(["subject,image,age,sex", *reversed(TABLE_ROWS)]),
    "duplicate row": CLEAN_TABLE + TABLE_ROWS[3],
    "line break in header": add_column('"Wrapped\n(header)"', [""] * 12),
    "separator declaration": "sep=;\n" + CLEAN_TABLE.replace(",", ";"),
    "index column named by pandas": prepend_index_column("Unnamed: 0"),
    "line break in cell": add_column("note", ['"two\nlines, with a comma"'] * 12),
}


def test_clean_table_resolves_without_writing_results():
    plan = resolve_table().plan
    assert plan.cohorts["a"].scans["007_T1w"].subject == "007"
    assert plan.tasks["age"].cohorts["a"].cases[7].truth == 41.5
    assert plan.tasks["sex"].classes == ["M", "F"]
    assert not paths.RESULTS_DIRECTORY.exists()


@pytest.mark.parametrize("text", EQUIVALENT_TABLES.values(), ids=EQUIVALENT_TABLES.keys())
def test_formatting_of_table_does_not_change_plan(text):
    actual = resolve_table(text).plan
    for added_column in ("wrapped (header)", "note"):
        actual.cohorts["a"].column_types.pop(added_column, None)
    assert actual == resolve_table().plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("word", ["é", "Zürich", "Tromsø", "µm", "37°", "€5", "ÉTÉ – ½"])
def test_read_table_detects_excel_encodings_in_short_file(encoding, word):
    path = Path("a.txt")
    path.write_bytes(f"subject\tsite\r\n1\t{word}\r\n".encode(encoding))
    assert [row.cells for row in read_table(path, ["subject"]).rows] == [{"subject": "1", "site": word}]


def test_windows_path_separators_are_accepted():
    save_blank_scans(*(f"data/t1/{index:03}.nii" for index in range(12)))
    text = re.sub(r"(\d+),scan", r"\1,.\\t1\\\1", CLEAN_TABLE)
    Path("data/b.csv").write_text(text)
    for cohort in ({"table": "data\\b.csv"}, {"images": {"T1w": "data\\*\\{subject}.nii"}}):
        assert resolve_table(text, cohort).plan.cohorts["a"].scans["007_T1w"].image == "data/t1/007.nii"
    visits = load_visits_from_table(Path("data/b.csv"), ["T1w"], [])
    assert visits[7].scans == [Path("data/t1/007.nii")]
