"""Conversion of a column of dates, or of days since entry into a study, to day numbers."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from brainsweep.tables.sessions import parse_spelled_date
from brainsweep.tables.table import Row
from brainsweep.utils.errors import UserError

DAYS_FROM_ENTRY = "days from entry"
PLAUSIBLE_YEARS = range(1900, 2100)

# The formats apply to a date whose parts have been separated by single spaces.
UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %b %y")
FORMATS_BY_ORDER = {
    "day-first": ("%d %m %Y", "%d %m %y", "%d%m%Y"),
    "month-first": ("%m %d %Y", "%m %d %y", "%m%d%Y"),
    "year-first": ("%y %m %d",),
}

_DAY_COUNT_PATTERN = re.compile(r"(?:(?:.*[_-])?d)?(-?\d{1,5})(?:[.,]00?)?", re.IGNORECASE)  # 129; OASIS-3's ses-d0129
_TIME_OF_DAY_PATTERN = re.compile(r"(t|,?\s+)\d\d?:\d\d.*|(?<=\d{8})t\d+")
_NOT_A_DATE = 0  # lower than the ordinal of any date


class ParsedDays(NamedTuple):
    """The day numbers of a column.

    Attributes
    ----------
    days
        For each row, the days since entry, or the Gregorian ordinal of its date.
    interpretation
        How the column was read: `DAYS_FROM_ENTRY`, "dates", or for example "day-first dates".
    """

    days: dict[Row, int]
    interpretation: str


def parse_days(cells: Mapping[Row, str], column: str, order: str | None = None) -> ParsedDays:
    """Convert a column of dates, or of days since entry, to day numbers.

    The column is read as days since entry only if every cell is a day count, such as 129 or ses-d0129.

    Parameters
    ----------
    cells
        The non-missing cell of each row.
    column
        The normalised name of the column, for error messages.
    order
        A key of `FORMATS_BY_ORDER`. Without it, dates such as 01/02/2020 are accepted only if all the orders that fit
        the whole column give the same dates.

    Returns
    -------
    ParsedDays
        The day number of each row, and the way in which the column was read.

    Raises
    ------
    UserError
        If a cell is not a date, if no single order fits all cells, if several orders give different dates, or if
        every cell could be a year.
    """
    texts = list(dict.fromkeys(cells.values()))
    day_counts = _parse_day_counts(texts)
    if len(day_counts) < len(texts):
        return _parse_dates(cells, column, order)
    could_be_years = all(count in PLAUSIBLE_YEARS and "d" not in text.lower() for text, count in day_counts.items())
    if texts and could_be_years:
        example = min(texts)
        raise UserError(
            f"{_format_cell_location(cells, column, example)}, which may be a year. "
            f"Write whole dates, or days as d{example}."
        )
    return ParsedDays({row: day_counts[cell] for row, cell in cells.items()}, DAYS_FROM_ENTRY)


def _parse_day_counts(texts: Iterable[str]) -> dict[str, int]:
    """Return the number of days for each of the `texts` that is written as a count of days."""
    day_counts = {}
    for text in texts:
        match = _DAY_COUNT_PATTERN.fullmatch(text.replace("−", "-"))
        if match:
            day_counts[text] = int(match[1])
    return day_counts


def _parse_dates(cells: Mapping[Row, str], column: str, order: str | None) -> ParsedDays:
    """Convert calendar dates to ordinals in the one order that fits all of them. See `parse_days`."""
    texts = list(dict.fromkeys(cells.values()))
    unambiguous_days = {text: _parse_ordinal(text, UNAMBIGUOUS_FORMATS) for text in texts}
    candidate_orders = [order] if order else list(FORMATS_BY_ORDER)
    days_by_order = {}
    for candidate_order in candidate_orders:
        formats = FORMATS_BY_ORDER[candidate_order]
        days_by_order[candidate_order] = {
            text: unambiguous_days[text] or _parse_ordinal(text, formats) for text in texts
        }

    invalid_texts = [text for text in texts if not any(days[text] for days in days_by_order.values())]
    if invalid_texts:
        # Prefer an example that is not valid as a count of days either.
        day_counts = _parse_day_counts(invalid_texts)
        example = min(invalid_texts, key=lambda text: text in day_counts)
        expected_form = f"{order} date" if order else "date"
        raise UserError(
            f"{_format_cell_location(cells, column, example)}, which is no {expected_form}. Write all "
            "as 2020-01-31, or all as whole days from entry. If it means no value, list it under `missing`."
        )

    selected_order = _select_date_order(days_by_order, cells, column)
    days = days_by_order[selected_order]
    interpretation = "dates" if all(unambiguous_days.values()) else f"{selected_order} dates"
    return ParsedDays({row: days[cell] for row, cell in cells.items()}, interpretation)


def _select_date_order(days_by_order: dict[str, dict[str, int]], cells: Mapping[Row, str], column: str) -> str:
    """Return the first date order, such as "day-first", under which every cell is a valid date.

    `days_by_order` maps each candidate order to the ordinal of each cell's text, or `_NOT_A_DATE`. Raise `UserError` if
    no order is valid for all cells, or if two valid orders give different dates. `cells` and `column` are used only in
    the error messages.
    """
    valid_orders = [order for order, days in days_by_order.items() if all(days.values())]
    if not valid_orders:
        # Quote the first date that is not day-first, and the first that is not month-first. `min` finds them because
        # `_NOT_A_DATE` is below every ordinal.
        examples = dict.fromkeys(min(days, key=days.__getitem__) for days in list(days_by_order.values())[:2])
        descriptions = ", and ".join(_format_cell_location(cells, column, example) for example in examples)
        raise UserError(f"{descriptions}. No one order fits all. Write dates as 2020-01-31.")

    selected_order = valid_orders[0]
    for text, day in days_by_order[selected_order].items():
        if any(days_by_order[order][text] != day for order in valid_orders):
            raise UserError(
                f"{_format_cell_location(cells, column, text)}, which may be {' or '.join(valid_orders)}. Write dates "
                f"as 2020-01-31, or say which under `dates`, as {{column: {column}, order: {selected_order}}}."
            )
    return selected_order


def _format_cell_location(cells: Mapping[Row, str], column: str, text: str) -> str:
    """Return "Line N of FILE has 'TEXT' in 'COLUMN'" for the first of `cells` that equals `text`. One must exist."""
    row = next(row for row, cell in cells.items() if cell == text)
    return f"{row.get_source_row(column)} has '{text}' in '{column}'"


def _parse_ordinal(cell: str, formats: tuple[str, ...]) -> int:
    """Return the Gregorian ordinal of `cell` in the first of the `formats` that fits, or else `_NOT_A_DATE`.

    A time of day and the prefix "ses-" are ignored. A date outside `PLAUSIBLE_YEARS` does not fit.
    """
    text = _TIME_OF_DAY_PATTERN.sub("", cell.casefold().removeprefix("ses-"))
    parts = re.findall(r"\d+|[^\W\d_]+", parse_spelled_date(text) or text)
    # A date without separators must have eight digits. Otherwise strptime would accept 2020111.
    is_compact = len(parts) == 1 and len(text) == 8
    if len(parts) != 3 and not is_compact:
        return _NOT_A_DATE
    for date_format in formats:
        try:
            date = datetime.strptime(" ".join(parts), date_format)
        except ValueError:
            continue
        if date.year in PLAUSIBLE_YEARS:
            return date.toordinal()
    return _NOT_A_DATE
