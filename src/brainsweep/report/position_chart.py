"""Show where one prediction lies among the training cohort's, as box plots that a template draws, and in words.

A page can have thousands of these charts, so they are HTML boxes, not figures. Positions are in % of the axis.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from brainsweep.inference.distributions import PERCENTILES

AXIS_MARGIN = 0.04  # of the values' range, on each side
MAX_TICK_INTERVALS = 6


class PositionChart(NamedTuple):
    """The positions of a chart's parts along its axis.

    Attributes
    ----------
    axis_label
        What the axis measures.
    boxes
        The position of each of `PERCENTILES`, by the label of a row.
    value
        The position of the prediction.
    interval
        The positions of the ends of its interval. Empty if it has none.
    thresholds
        The positions at which the predicted class or group changes.
    ticks
        The position of each tick, by its label.
    """

    axis_label: str
    boxes: dict[str, list[float]]
    value: float
    interval: list[float]
    thresholds: list[float]
    ticks: dict[str, float]


def build_position_chart(
    axis_label: str,
    percentiles_by_label: Mapping[str, Sequence[float]],
    value: float,
    *,
    interval: Sequence[float] = (),
    thresholds: Sequence[float] = (),
) -> PositionChart:
    """Lay out a chart whose axis covers all the values given.

    Parameters
    ----------
    axis_label
        What the axis measures.
    percentiles_by_label
        The values at `PERCENTILES` of each group of the training cohort.
    value, interval, thresholds
        The prediction, the ends of its interval, and the values at which the predicted class or group changes.

    Returns
    -------
    PositionChart
    """
    values = [value, *interval, *thresholds]
    values += [percentile for percentiles in percentiles_by_label.values() for percentile in percentiles]
    margin = AXIS_MARGIN * ((max(values) - min(values)) or 1)
    low = min(values) - margin
    high = max(values) + margin

    def locate(number: float) -> float:
        """Return the position of `number` along the axis."""
        return round(100 * (float(number) - low) / (high - low), 2)

    ticks = MaxNLocator(MAX_TICK_INTERVALS, steps=[1, 2, 5, 10]).tick_values(low, high)
    return PositionChart(
        axis_label=axis_label,
        boxes={label: list(map(locate, percentiles)) for label, percentiles in percentiles_by_label.items()},
        value=locate(value),
        interval=list(map(locate, interval)),
        thresholds=list(map(locate, thresholds)),
        ticks={f"{round(tick, 12):zg}".replace("-", "−"): locate(tick) for tick in ticks if low <= tick <= high},
    )


def describe_position(value: float, percentiles: Sequence[float]) -> str:
    """Say where `value` lies among the values at `PERCENTILES`, as in "between the 25th and the 50th percentile"."""
    tied_ranks = [rank for rank, percentile in zip(PERCENTILES, percentiles, strict=True) if percentile == value]
    if len(tied_ranks) > 1:
        return f"equal to the {tied_ranks[0]}th to the {tied_ranks[-1]}th percentile"
    if tied_ranks:
        return f"at the {tied_ranks[0]}th percentile"
    index = bisect_left(percentiles, value)
    if index == 0:
        return f"below the {PERCENTILES[0]}th percentile"
    if index == len(PERCENTILES):
        return f"above the {PERCENTILES[-1]}th percentile"
    return f"between the {PERCENTILES[index - 1]}th and the {PERCENTILES[index]}th percentile"
