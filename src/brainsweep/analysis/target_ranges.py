"""Measure a regression's error in the low, middle and high range of its target.

A model that regresses to the mean can have a small error overall, and still predict all young subjects too old. The
*bias* of a range is the mean of its predictions less its true values.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from brainsweep.analysis.assessment import assess_predictions
from brainsweep.analysis.inputs import Configuration, TableRow
from brainsweep.analysis.paired_comparison import PairedComparison
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.tasks.regression import RegressionTask

RANGE_QUANTILES = (1 / 3, 2 / 3)  # of the training cohort's targets
MIN_RANGE_SUBJECTS = 5  # a smaller range is never called biased


def build_target_ranges_table(recommended: Sequence[Configuration]) -> pd.DataFrame:
    """Build a task's rows of target_ranges.tsv: the recommended configuration's error and bias in each range.

    Parameters
    ----------
    recommended
        The recommended configuration in the training cohort, and then in each external cohort.

    Returns
    -------
    DataFrame
        A row for each cohort and range that has subjects, with the columns of `assess_target_ranges`, and the range's
        `score` and interval. Empty unless the task is a regression.
    """
    held_out = recommended[0].pool_predictions()
    rows = []
    for configuration in recommended:
        predictions = configuration.pool_predictions()
        is_external = configuration.cohort.is_external
        for row in assess_target_ranges(predictions, held_out, is_external=is_external):
            range_predictions = _select_range(predictions, row["range_low"], row["range_high"])
            assessment = assess_predictions(range_predictions, is_external=is_external)
            rows.append(configuration.key_columns | assessment | row)
    return pd.DataFrame(rows)


def assess_target_ranges(predictions: Predictions, held_out: Predictions, *, is_external: bool) -> list[TableRow]:
    """Measure the bias of `predictions` in each range of the target.

    Parameters
    ----------
    predictions
        One configuration's predictions in a cohort.
    held_out
        Its predictions in the training cohort, which set the ranges and the limit on the bias.
    is_external
        Whether none of the cases of `predictions` trained the models.

    Returns
    -------
    list of dict
        A row for each range that has subjects, lowest first: its label `range`, `range_low` (inclusive) and
        `range_high` (exclusive), which are None at an open end, `subjects`, `mean_truth`, `bias` with its 95 %
        interval, and `biased`. A range is `biased` if it has `MIN_RANGE_SUBJECTS`, the interval excludes zero, and the
        bias exceeds the task's `compute_max_error`. Empty unless the task is a regression.
    """
    task = predictions.cases.task
    if not isinstance(task, RegressionTask):
        return []
    max_bias = task.compute_max_error(held_out.compute_error())
    edges = compute_range_edges(held_out.cases.targets)
    rows = []
    for low, high in zip([None, *edges], [*edges, None], strict=True):
        if not _is_in_range(predictions.cases.targets, low, high).any():
            continue
        row: TableRow = {"range": _format_range(low, high), "range_low": low, "range_high": high}
        row |= _measure_bias(_select_range(predictions, low, high), is_external=is_external)
        is_significant = row["bias_ci_low"] > 0 or row["bias_ci_high"] < 0
        row["biased"] = bool(row["subjects"] >= MIN_RANGE_SUBJECTS and is_significant and abs(row["bias"]) > max_bias)
        rows.append(row)
    return rows


def compute_range_edges(targets: np.ndarray) -> list[float]:
    """Compute the `RANGE_QUANTILES` of `targets`, rounded to the first digit of the distance between them.

    Tertiles of 38.6 and 57.9 give 40 and 60. If the quantiles are equal, the result is that one value.
    """
    quantiles = np.unique(np.quantile(targets, RANGE_QUANTILES))
    if len(quantiles) == 1:
        return quantiles.tolist()
    decimals = -int(np.floor(np.log10(np.diff(quantiles).min())))
    return np.unique(quantiles.round(decimals)).tolist()


def _is_in_range(targets: np.ndarray, low: float | None, high: float | None) -> np.ndarray:
    """Return whether each target is at least `low` and below `high`. None is an open end."""
    return (targets >= (-np.inf if low is None else low)) & (targets < (np.inf if high is None else high))


def _select_range(predictions: Predictions, low: float | None, high: float | None) -> Predictions:
    """Return the predictions of the cases whose target is in the range."""
    return predictions.select_rows(np.flatnonzero(_is_in_range(predictions.cases.targets, low, high)))


def _measure_bias(predictions: Predictions, *, is_external: bool) -> TableRow:
    """Compute `subjects`, `mean_truth`, and `bias` with its interval, which is NaN for one subject."""
    cases = predictions.cases
    errors = predictions.outputs[:, 0] - cases.targets
    comparison = PairedComparison(
        errors[None], cases.weights, cases.table.unit, test_train_ratio=0 if is_external else 1
    )
    bias = comparison.scores[0]
    half_width = comparison.compute_half_width(0) if cases.subject_count > 1 else np.nan
    return {
        "subjects": cases.subject_count,
        "mean_truth": cases.targets @ cases.weights,
        "bias": bias,
        "bias_ci_low": bias - half_width,
        "bias_ci_high": bias + half_width,
    }


def _format_range(low: float | None, high: float | None) -> str:
    """Format a range as "under 40", "40 to 60" or "60 or more"."""
    if low is None:
        return f"under {high:z.12g}"
    if high is None:
        return f"{low:z.12g} or more"
    return f"{low:z.12g} to {high:z.12g}"
