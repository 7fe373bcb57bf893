"""The chronological order of a subject's visits, inferred from their session names, and whether it is certain."""

import re
from datetime import datetime

from brainsweep.tables.cells import is_number, parse_number

BASELINE_NAMES = ("sc", "scmri", "screening", "bl", "baseline", "pre")  # in chronological order
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# The date formats that a single number may have, by its length in characters.
NUMERIC_DATE_FORMATS = {
    4: ("%m%y",),
    5: ("%m.%y",),
    6: ("%d%m%y", "%m%d%y", "%y%m%d", "%m%Y"),
    7: ("%m.%Y",),
    8: ("%d%m%Y", "%m%d%Y"),
}

_FOLLOW_UP_PATTERN = re.compile(r"(?<![a-z])(fu(?![a-z])|follow)", re.IGNORECASE)
_BEFORE_BASELINE_PATTERN = re.compile(r"scr|pre|[-−]\d")
_YEAR_FIRST_DATE = r"(?<!\d\d[/._ -])(?:19|20)\d\d(?:\d{4}t\d+|(?:[/._ :t-]\d\d?(?!\d))+)"
# A quantity is a year-first date, a decimal number or an integer.
_QUANTITY_PATTERN = re.compile(rf"({_YEAR_FIRST_DATE}|(?<![\d.])\d+[.,]\d+(?![\d.])|\d+)")
_DATE_LIKE_PATTERN = re.compile("|".join([r"\d[/._ -]\d", *MONTH_NAMES]))
# An optional day, a month's name, an optional day and a four-digit year.
_SPELLED_DATE_PATTERN = re.compile(
    rf"(\d\d?)?[\W_]*({'|'.join(MONTH_NAMES)})[a-z]*[\W_]*(\d\d?)??[\W_]*((?:19|20)\d\d)"
)


def get_natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key that compares the digits in `text` as numbers, so that "visit2" precedes "visit10"."""
    parts = re.split(r"(\d+)", text)  # the runs of digits are at the odd indices
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def get_visit_sort_key(session: str) -> tuple[int, float, list[str | int]]:
    """Return a key that sorts session names in their most likely chronological order.

    Parameters
    ----------
    session
        The name of a session, with or without the prefix "ses-".

    Returns
    -------
    tuple
        A key that puts `BASELINE_NAMES` first and names that contain "fu" or "follow" last. Within each of these
        stages, names are ordered by their numeric value and then naturally.
    """
    name = _normalise_session(session)
    if name in BASELINE_NAMES:
        stage = BASELINE_NAMES.index(name)
    elif _FOLLOW_UP_PATTERN.search(name):
        stage = len(BASELINE_NAMES) + 1
    else:
        stage = len(BASELINE_NAMES)
    number = parse_number(name) if is_number(name) else 0
    natural_key = get_natural_sort_key(name if parse_spelled_date(session) else session)
    return stage, number, natural_key


def is_order_certain(earlier: str, later: str) -> bool:
    """Return whether every likely interpretation of two session names agrees on their order.

    Parameters
    ----------
    earlier, later
        Two session names, in the order of `get_visit_sort_key`.
    """
    earlier = _normalise_session(earlier)
    later = _normalise_session(later)
    if earlier in BASELINE_NAMES:
        return later in BASELINE_NAMES or not _BEFORE_BASELINE_PATTERN.match(later)
    if _FOLLOW_UP_PATTERN.search(later) and not _FOLLOW_UP_PATTERN.search(earlier):
        return True
    if is_number(earlier) and is_number(later):
        is_increasing = parse_number(earlier) < parse_number(later)
        return is_increasing and not _could_be_reversed_dates(earlier, later, is_whole_name=True)
    return _do_all_quantities_increase(earlier, later)


def parse_spelled_date(text: str) -> str | None:
    """Convert a date with a month's name and a four-digit year, which is unambiguous, to ISO form.

    Parameters
    ----------
    text
        A session name or a cell, such as "31JAN2020" or "January 2020".

    Returns
    -------
    str or None
        The date, as "2020-01-31" or "2020-01", or None if `text` is not such a date.
    """
    match = _SPELLED_DATE_PATTERN.fullmatch(text.casefold().removeprefix("ses-"))
    if not match:
        return None
    leading_day, month_name, trailing_day, year = match.groups()
    year_and_month = f"{year}-{MONTH_NAMES.index(month_name) + 1:02}"
    day = leading_day or trailing_day
    return f"{year_and_month}-{day:0>2}" if day else year_and_month


def _normalise_session(session: str) -> str:
    """Return a session name in lower case and without "ses-", or in ISO form if it is a spelled date."""
    return parse_spelled_date(session) or session.casefold().removeprefix("ses-")


def _do_all_quantities_increase(earlier: str, later: str) -> bool:
    """Return whether two names differ only in their quantities (numbers or dates), each certainly larger in `later`.

    No quantity may decrease, because nothing shows which one is the most significant, as in 12/20 and 03/21.
    """
    # The quantities are at the odd indices, and the text around them is at the even ones.
    earlier_parts = _QUANTITY_PATTERN.split(earlier)
    later_parts = _QUANTITY_PATTERN.split(later)
    if earlier_parts[::2] != later_parts[::2] or earlier.startswith(("-", "−")):
        return False
    differing_pairs = [
        (first, second)
        for first, second in zip(earlier_parts[1::2], later_parts[1::2], strict=True)
        if get_natural_sort_key(first) != get_natural_sort_key(second)
    ]
    if not differing_pairs:
        return False
    if _DATE_LIKE_PATTERN.search(earlier) and any(_could_span_centuries(*pair) for pair in differing_pairs):
        return False
    return all(_does_quantity_increase(*pair) for pair in differing_pairs)


def _could_span_centuries(first: str, second: str) -> bool:
    """Return whether two quantities may be two-digit years of different centuries, such as 01 and 99."""
    return len(first) == len(second) == 2 and int(second) - int(first) > 50


def _does_quantity_increase(first: str, second: str) -> bool:
    """Return whether the number or date `second` exceeds `first` under every reading: integers, decimal and date."""
    if is_number(first) and is_number(second) and parse_number(first) >= parse_number(second):
        return False
    first_integers = [int(digits) for digits in re.findall(r"\d+", first)]
    second_integers = [int(digits) for digits in re.findall(r"\d+", second)]
    return first_integers < second_integers and not _could_be_reversed_dates(first, second, is_whole_name=False)


def _could_be_reversed_dates(first: str, second: str, *, is_whole_name: bool) -> bool:
    """Return whether two numbers may be dates of which `second` is the earlier one.

    Four digits count as a possible date only if they are the whole session name. In a name such as d0129, they are
    a count.
    """
    length = max(len(first), len(second))
    if length <= 4 and not is_whole_name:
        return False
    if length > 4 and (first + second).isdecimal():
        length += length % 2  # a spreadsheet may have dropped a leading zero
    for date_format in NUMERIC_DATE_FORMATS.get(length, ()):
        try:
            first_date = datetime.strptime(first.zfill(length), date_format)
            second_date = datetime.strptime(second.zfill(length), date_format)
        except ValueError:
            continue
        if 1900 < second_date.year <= first_date.year < 2100 and second_date < first_date:
            return True
    return False
