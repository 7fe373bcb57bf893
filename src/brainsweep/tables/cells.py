"""Interpretation of a single table cell: as a missing value, a number, a label or a column name."""

import math
import re
import unicodedata
from functools import lru_cache

MISSING_VALUE_TOKENS = {"", "n/a", "na", "nan", "null", "#n/a"}

# Numbers that datasets often write in place of a missing value.
_LONG_CODES = (777, 888, 998, 999, 7777, 8888, 9998, 9999, 99999, 999999)
COMMON_MISSING_CODES = {-99, -88, -77, -9, -4, -1, *_LONG_CODES, *(-code for code in _LONG_CODES)}

# A number with a decimal point or a decimal comma, and an ASCII or a Unicode minus sign.
NUMBER_PATTERN = re.compile(r"[+\-−]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


def has_value(cell: str) -> bool:
    """Return whether `cell` is neither empty nor one of `MISSING_VALUE_TOKENS`, in any letter case."""
    return cell.casefold() not in MISSING_VALUE_TOKENS


def is_number(cell: str) -> bool:
    """Return whether `cell` is a finite number that `parse_number` accepts."""
    return bool(NUMBER_PATTERN.fullmatch(cell)) and math.isfinite(parse_number(cell))


def parse_number(cell: str) -> float:
    """Convert `cell` to a float. A comma is read as the decimal separator."""
    return float(cell.replace(",", ".").replace("−", "-"))


def clean_cell(cell: str) -> str:
    """Strip the whitespace around `cell`, and compose its accents (Unicode form NFC)."""
    return unicodedata.normalize("NFC", cell.strip())


def normalise_column_name(name: str) -> str:
    """Return the canonical form of a column's `name`, which ignores letter case and differences in whitespace."""
    return " ".join(clean_cell(name).casefold().split())


@lru_cache(maxsize=2**16)
def normalise_label(cell: str) -> str:
    """Return the canonical form of a label, which is equal for cells that mean the same.

    Parameters
    ----------
    cell
        The text of a cell.

    Returns
    -------
    str
        A form that is equal for "F" and "f", for "1" and "1.0", and for "0.5" and "0,50". Integers keep their leading
        zeros, so "01" differs from "1".
    """
    text = " ".join(cell.casefold().split())
    if is_number(text) and not text.lstrip("-").isdecimal():
        return f"{parse_number(text):.15g}"
    return text
