"""Compute each level's total utility and each method's sensitivity to preprocessing (arXiv 2606.08164, figure 1).

An *evaluation unit* is one task, probe, number of shots and metric. Within a unit, a level's *relative score* is its
score as a fraction of the best level's. *Total utility* is the mean relative score over the units.
"""

from collections.abc import Mapping

import pandas as pd

from brainsweep.analysis.comparisons import select_baseline_level
from brainsweep.analysis.leaderboard import LevelCosts
from brainsweep.analysis.metrics import MACRO_TASK, is_segmentation, select_held_out_rows
from brainsweep.tasks.base import Task

UNIT_COLUMNS = ["family", "task", "probe", "shots", "metric"]  # from the outermost level of averaging to the innermost


def select_utility_scores(summary: pd.DataFrame, tasks: Mapping[str, Task]) -> pd.DataFrame:
    """Select the held-out rows of each task's first two metrics.

    Parameters
    ----------
    summary
        Rows of summary.tsv.
    tasks
        The study's tasks, by name.

    Returns
    -------
    DataFrame
        Those rows, with each metric's `direction` and each task's `family`. All segmentations form one family, and any
        other task is its own.
    """
    metrics = []
    for name, task in tasks.items():
        metrics += [(name, metric.name, metric.direction) for metric in task.metrics[:2]]
    scores = select_held_out_rows(summary, tasks).merge(pd.DataFrame(metrics, columns=["task", "metric", "direction"]))
    return scores.assign(family=[MACRO_TASK if is_segmentation(tasks[name]) else name for name in scores.task])


def build_utility_table(scores: pd.DataFrame, level_costs: LevelCosts) -> pd.DataFrame:
    """Build utility.tsv: each method's total utility at each level.

    Parameters
    ----------
    scores
        The result of `select_utility_scores`.
    level_costs
        Seconds per scan of each level.

    Returns
    -------
    DataFrame
        A row for each method and level. A method has none unless every task scored it at two levels or more.
    """
    tables = [_compute_method_utility(rows, level_costs) for _, rows in scores.groupby("method", sort=False)]
    return pd.concat([pd.DataFrame(), *tables])


def build_sensitivity_table(scores: pd.DataFrame) -> pd.DataFrame:
    """Build sensitivity.tsv: the fraction that the worst level loses against the best, in each evaluation unit.

    Parameters
    ----------
    scores
        The result of `select_utility_scores`.

    Returns
    -------
    DataFrame
        A row for each method and unit, with its `loss`.
    """
    losses = {
        method: 1 - _compute_relative_scores(rows).min(axis=1) for method, rows in scores.groupby("method", sort=False)
    }
    if not losses:
        return pd.DataFrame()
    table = pd.concat(losses, names=["method"]).dropna().rename("loss").reset_index()
    return table.drop(columns=["family", "direction"], errors="ignore").replace({"shots": {0: None}})


def _compute_relative_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Tabulate one method's relative scores, with a row for each unit and a column for each level.

    Only the levels that every task can score count, and there are no rows unless several do. A negative correlation
    counts as zero.
    """
    levels = sorted(set.intersection(*scores.groupby("task")["level"].agg(set)))
    means = scores.fillna({"shots": 0}).pivot(index=[*UNIT_COLUMNS, "direction"], columns="level", values="mean")
    means = means[levels].dropna().clip(lower=0)
    if len(levels) < 2:
        means = means.iloc[:0]

    errors = means[means.index.get_level_values("direction") < 0]
    relative_errors = errors.rdiv(errors.min(axis=1), axis=0).fillna(1)
    accuracies = means.drop(errors.index)
    accuracies = accuracies[accuracies.max(axis=1) > 0]
    return pd.concat([relative_errors, accuracies.div(accuracies.max(axis=1), axis=0)])


def _compute_method_utility(scores: pd.DataFrame, level_costs: LevelCosts) -> pd.DataFrame:
    """Build one method's rows of utility.tsv.

    `sensitivity` and `most_sensitive` are the median and the maximum, over the evaluation units, of the fraction that
    the worst level loses. The table is empty unless every task scored the method at two common levels or more.
    """
    relative_scores = _compute_relative_scores(scores)
    if relative_scores.empty:
        return pd.DataFrame()

    # Average over the metrics, the shots, the probes, a family's tasks and the families, in turn.
    means = relative_scores
    for key_count in range(len(UNIT_COLUMNS) - 1, 0, -1):
        means = means.groupby(UNIT_COLUMNS[:key_count]).mean()
    utilities = means.mean()

    levels = list(relative_scores.columns)
    baseline = select_baseline_level(levels, level_costs)
    best_level = max(levels, key=lambda level: (utilities[level], level == baseline))
    losses = 1 - relative_scores.min(axis=1)
    table = utilities.rename("utility").reset_index()
    table["seconds_per_scan"] = table.level.map(level_costs)
    return table.assign(
        method=scores.method.iloc[0],
        baseline=baseline,
        gain=table.utility - utilities[baseline],
        best=table.level == best_level,
        cost_ratio=table.seconds_per_scan / level_costs[baseline],
        sensitivity=losses.median(),
        most_sensitive=losses.max(),
        pretrained_on=scores.pretrained_on.max() if "pretrained_on" in scores else None,
    )
