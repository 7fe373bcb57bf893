"""Tests of parsing columns of dates and of days since entry."""

from datetime import date
from pathlib import Path

import pytest

from brainsweep.tables.dates import parse_days
from brainsweep.tables.table import Row
from brainsweep.utils.errors import UserError


def parse_column(*cells, order=None):
    cells_by_row = {Row(Path("t.csv"), line_number, {}): cell for line_number, cell in enumerate(cells, 2)}
    return list(parse_days(cells_by_row, "date", order).days.values())


@pytest.mark.parametrize(
    "cell",
    [
        "2020-01-31",
        "2020/1/31",
        "20200131",
        "ses-20200131T0930",
        "2020-01-31T23:59:00Z",
        "2020-01-31 9:30",
        "31JAN2020",
        "31-Jan-20",
        "January 31, 2020",
        "31.01.2020",
        "1/31/2020 9:30 AM",
        "1/31/20",
        "31012020",
    ],
)
def test_parse_days_accepts_common_date_formats(cell):
    assert parse_column(cell) == [date(2020, 1, 31).toordinal()]


def test_parse_days_infers_order_from_other_cells():
    assert parse_column("01/02/2020", "13/02/2020")[0] == date(2020, 2, 1).toordinal()
    assert parse_column("01/02/2020", "02/13/2020")[0] == date(2020, 1, 2).toordinal()


def test_parse_days_uses_explicit_order():
    assert parse_column("01/02/20", order="day-first") == [date(2020, 2, 1).toordinal()]
    assert parse_column("20-01-02", order="year-first") == [date(2020, 1, 2).toordinal()]


def test_parse_days_accepts_days_since_entry():
    actual = parse_column("129", "129.0", "d0129", "ses-d0129", "OAS30001_MR_d0129", "-3", "0")
    assert actual == [129, 129, 129, 129, 129, -3, 0]
    assert parse_column("d2000") == [2000]


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        (["01/01/2020", "01/02/2020"], "Line 3 of t.csv has '01/02/2020' in 'date', which may be day-first or month-f"),
        (["13/01/20"], "may be day-first or year-first"),
        (["13/01/2020", "01/13/2020"], "Line 3 .* and Line 2 .* No one order fits all"),
        (["2020-01-31", "-4"], "'-4' in 'date', which is no date.*`missing`"),
        (["2019", "2020"], "may be a year"),
    ],
)
def test_parse_days_rejects_ambiguous_or_inconsistent_column(cells, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_column(*cells)


@pytest.mark.parametrize("cell", ["2020-02-30", "Jan 2020", "2020111", "70.5", "1.000", "ses-1", "m06"])
def test_parse_days_rejects_invalid_date(cell):
    with pytest.raises(UserError, match="is no date"):
        parse_column(cell)
