"""Format numbers and names as the report writes them. The command line uses this module too, so it stays light."""

import math

from markupsafe import Markup, escape

from brainsweep.config.base import NATIVE_LEVEL, NO_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.probes import DECODER_PROBE, HEAD_PROBE
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task
from brainsweep.tasks.base import decapitalise_label as decapitalise_label

CONFIGURATION_COLUMNS = ["method", "level", "probe"]


def format_number(value: float | None, reference: float | None = None) -> str:
    """Format a number to about three significant digits.

    Parameters
    ----------
    value
        The number. None gives a dash.
    reference
        The number whose magnitude sets the decimal places, so that related numbers align. By default, `value`.

    Returns
    -------
    str
        The number, with a typographic minus sign.
    """
    if value is None:
        return "–"
    magnitude = abs(value if reference is None else reference)
    if magnitude >= 1000:
        decimals = 0
    elif magnitude >= 100:
        decimals = 1
    elif magnitude > 1:
        decimals = 2
    elif 1e-12 < magnitude < 0.01:
        decimals = 2 - math.floor(math.log10(magnitude))
    else:
        decimals = 3
    return f"{value:z.{decimals}f}".replace("-", "−")


def format_signed(value: float | None, reference: float | None = None) -> str:
    """Format a number as `format_number` does, with a plus sign if it is positive."""
    sign = "+" if value is not None and value > 0 else ""
    return sign + format_number(value, reference)


def format_with_unit(value: float, reference: float, unit: str) -> str:
    """Format a number as `format_number` does, followed by `unit` if that is not empty."""
    return f"{format_number(value, reference)} {unit}".strip()


def format_score_with_interval(row: Record, reference: float | None) -> str:
    """Format a row's `score`, `ci_low` and `ci_high` as `0.812 (0.750 to 0.874)`, to the precision of `reference`."""
    score, low, high = (format_number(row[column], reference) for column in ("score", "ci_low", "ci_high"))
    return f"{score} ({low} to {high})"


def format_count(count: int, noun: str) -> str:
    """Format a count with its singular `noun`, which gains an s unless the count is one: `1,200 scans`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_weighted_count(count: float) -> str:
    """Format a sum of subjects' weights: as a whole number if it is one, and otherwise to two decimal places."""
    decimals = 0 if math.isclose(count, round(count), abs_tol=1e-6) else 2
    return f"{count:,.{decimals}f}"


def format_seconds(seconds: float) -> str:
    """Format a number of seconds to about three digits, without the unit."""
    if seconds >= 100:
        return f"{seconds:.0f}"
    if seconds >= 10:
        return f"{seconds:.1f}"
    return f"{seconds:.2f}"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, with the unit."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    decimals = 1 if seconds < 36_000 else 0
    return f"{seconds / 3600:,.{decimals}f} h"


def format_p_value(p_value: float) -> str:
    """Format a p-value or q-value for a table."""
    if p_value < 0.001:
        return "<0.001"
    return f"{p_value:.3f}" if p_value < 0.1 else f"{p_value:.2f}"


def format_p_relation(p_value: float) -> str:
    """Format what follows the letter p or q in a sentence: `= 0.012` or `< 0.001`."""
    return "< 0.001" if p_value < 0.001 else f"= {format_p_value(p_value)}"


def format_inline_code(text: str) -> Markup:
    """Escape `text` for HTML, and set each span between backticks as code."""
    parts = []
    for index, part in enumerate(text.split("`")):
        is_code = index % 2 == 1
        parts.append(Markup("<code>%s</code>") % part if is_code else escape(part))
    return Markup("").join(parts)


def format_score_label(task: Task) -> str:
    """Return the label of the task's primary metric, with its unit in brackets if it has one."""
    label = task.primary_metric.label
    return f"{label} ({task.score_unit})" if task.score_unit else label


def format_configuration(row: Record, prefix: str = "") -> str:
    """Name a configuration in words: `mvr at P7 with the linear probe`.

    Parameters
    ----------
    row
        Has the columns `method`, `level` and `probe`.
    prefix
        Precedes those columns' names, as `best_` does in recommendations.tsv.

    Returns
    -------
    str
        The name. The level and the probe are omitted if the method has no choice of them.
    """
    method, level, probe = (row[prefix + column] for column in CONFIGURATION_COLUMNS)
    name = method
    if level not in (NATIVE_LEVEL, NO_LEVEL, SEGMENTED_LEVEL):
        name += f" at {level}"
    if probe not in (HEAD_PROBE, DECODER_PROBE):
        name += f" with the {probe} probe"
    return name
