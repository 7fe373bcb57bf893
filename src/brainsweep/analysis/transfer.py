"""Tabulate each level's encoder on each level's data, as in table 3 of arXiv 2606.08164."""

from collections.abc import Mapping

import pandas as pd

from brainsweep.analysis.inputs import TableRow
from brainsweep.config.study import Study
from brainsweep.tasks.base import Task

MATRIX_KEYS = ["task", "cohort", "method", "probe", "metric"]
THRESHOLD_METRICS = ("balanced_accuracy", "accuracy", "f1")  # tabulated beside each task's first two metrics


def build_transfer_table(summary: pd.DataFrame, study: Study, tasks: Mapping[str, Task]) -> pd.DataFrame:
    """Build transfer.tsv: a matrix of encoder levels by data levels, for each frozen encoder that was transferred.

    Parameters
    ----------
    summary
        The rows of summary.tsv without the confound probe.
    study
        Defines which method owns each encoder.
    tasks
        The study's tasks, by name.

    Returns
    -------
    DataFrame
        A row for each cell of each matrix, under the name of the encoder's owner.
    """
    if "pretraining_level" not in summary:
        return pd.DataFrame()
    directions = {metric.name: metric.direction for task in tasks.values() for metric in task.metrics[:2]}
    directions |= dict.fromkeys(THRESHOLD_METRICS, 1)
    owners = {
        name: study.get_fit_owner(name)
        for name, method in study.pretraining_methods.items()
        if not method.trains_network
    }
    scores = summary[summary.metric.isin(directions) & summary.shots.isna()]
    scores = scores.assign(method=scores.method.map(owners))

    rows = []
    for key, cells in scores.groupby(MATRIX_KEYS, sort=False):
        if cells.pretraining_level.isna().all():
            continue
        key_columns = dict(zip(MATRIX_KEYS, key, strict=True))
        is_overlap_removed = key_columns["cohort"] in study.list_held_out_cohorts(key_columns["method"])
        key_columns["overlap"] = "removed" if is_overlap_removed else "kept"
        encoder_levels = cells.pretraining_level.fillna(cells.level)
        matrix = cells["mean"].set_axis([encoder_levels, cells.level]).to_dict()
        rows += [key_columns | cell for cell in compute_transfer_cells(matrix, directions[key_columns["metric"]])]
    return pd.DataFrame(rows)


def compute_transfer_cells(scores: Mapping[tuple[str, str], float], direction: int) -> list[TableRow]:
    """Compare each off-diagonal score of a transfer matrix with the two diagonal scores that it lies between.

    Parameters
    ----------
    scores
        The score of each (encoder's level, data's level).
    direction
        1 if a higher score is better, and −1 if a lower one is.

    Returns
    -------
    list of dict
        A row for each cell. Off the diagonal, `difference` is from the same encoder on its own level's data.
        `gap_closure` is the fraction of the way from there to the other level's encoder on its own data, if that is
        better. Otherwise the row has a `reason`.
    """
    rows = []
    for (encoder_level, data_level), score in sorted(scores.items()):
        row: TableRow = {"pretraining_level": encoder_level, "level": data_level, "value": score}
        rows.append(row)
        if encoder_level == data_level:
            continue
        source_score = scores.get((encoder_level, encoder_level))
        target_score = scores.get((data_level, data_level))
        row["difference"] = None if source_score is None else score - source_score
        if source_score is None:
            row["reason"] = f"no encoder was scored on its own data at {encoder_level}"
        elif target_score is None:
            row["reason"] = f"no encoder was scored on its own data at {data_level}"
        elif direction * (target_score - source_score) > 1e-12:
            row["gap_closure"] = (score - source_score) / (target_score - source_score)
        else:
            row["reason"] = f"no gap: on their own data, {data_level} is no better than {encoder_level}"
    return rows
