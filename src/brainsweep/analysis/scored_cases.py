"""Express a score as a weighted mean of one value per case, so that two configurations can be paired by subject.

A *case* is one visit that a task predicts. A score pools the folds, because a small fold's own score is mostly noise,
and is then averaged over the repeats of the cross-validation.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainsweep.tasks.base import Task, Threshold

# Fewer groups than this cannot stand for all groups, so the intervals are then for those groups' subjects.
MIN_UNIT_COUNT = 3

ALL_ROWS = slice(None)

Rows = np.ndarray | slice  # indices, a boolean mask or a slice


class ScoredCases:
    """The cases on which one task was scored in one cohort, over all folds and repeats.

    Parameters
    ----------
    task
        Defines the metrics.
    table
        A row for each case in each repeat, ordered by repeat. The columns are `cv_repeat`, `fold`, `subject` and
        `unit`: the sampling unit, whose cases vary together. The within-site test also reads `site` and `cluster`.
    targets : ndarray of shape (case_count, ...)
        The encoded true values.

    Attributes
    ----------
    rows_by_repeat : list of ndarray
        The row indices of each repeat.
    subject_count : int
        Number of distinct subjects.
    weights : ndarray of shape (case_count,)
        Weights that sum to one, and give each subject the same total.
    """

    def __init__(self, task: Task, table: pd.DataFrame, targets: np.ndarray) -> None:
        self.task = task
        self.table = table
        self.targets = targets
        self.rows_by_repeat: list[np.ndarray] = list(table.groupby("cv_repeat").indices.values())
        self.subject_count: int = table.subject.nunique()
        rows_per_subject = table.groupby("subject").subject.transform("size").to_numpy()
        self.weights: np.ndarray = 1 / rows_per_subject / self.subject_count

    @property
    def limiting_subject_count(self) -> int:
        """The number of subjects in the smallest group that a score needs, such as the rarest class."""
        return self.task.count_limiting_subjects(self.targets, self.table.subject.to_numpy())

    def compute_case_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Compute one value per case, whose weighted mean is the primary metric of `outputs` (case_count, k)."""
        weights = len(self.rows_by_repeat) * self.weights
        return np.concatenate(
            [
                self.task.compute_case_scores(self.targets[rows], outputs[rows], weights[rows])
                for rows in self.rows_by_repeat
            ]
        )

    def select_rows(self, rows: np.ndarray) -> "ScoredCases":
        """Return the cases at the indices `rows`. If too few sampling units remain, each subject becomes one."""
        table = self.table.iloc[rows]
        if table.unit.nunique() < MIN_UNIT_COUNT:
            table = table.assign(unit=table.subject)
        return ScoredCases(self.task, table, self.targets[rows])


class LabelledOutputs(NamedTuple):
    """Outputs with their targets, in the order in which a task's methods take them. A subject's weights sum to one."""

    targets: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray
    threshold: Threshold


@dataclass(frozen=True, eq=False)
class Predictions:
    """One configuration's outputs for the scored cases.

    Attributes
    ----------
    cases
        The cases that were predicted.
    outputs : ndarray of shape (case_count, output_count)
        The model's outputs.
    threshold
        A binary classifier's decision threshold. Out of fold, each case has that of its own fold's model.
    """

    cases: ScoredCases
    outputs: np.ndarray
    threshold: Threshold

    def get_labelled_outputs(self, rows: Rows = ALL_ROWS) -> LabelledOutputs:
        """Return the targets, outputs, weights and threshold of the cases at `rows`."""
        threshold = self.threshold[rows] if isinstance(self.threshold, np.ndarray) else self.threshold
        weights = self.cases.subject_count * self.cases.weights[rows]
        return LabelledOutputs(self.cases.targets[rows], self.outputs[rows], weights, threshold)

    def compute_error(self, rows: Rows = ALL_ROWS) -> float:
        """Compute the task's error on the cases at `rows`. Lower is better."""
        return self.cases.task.compute_error(*self.get_labelled_outputs(rows))

    def select_rows(self, rows: np.ndarray) -> "Predictions":
        """Return the predictions of the cases at the indices `rows`."""
        labelled = self.get_labelled_outputs(rows)
        return Predictions(self.cases.select_rows(rows), labelled.outputs, labelled.threshold)

    def replace_outputs(self, outputs: np.ndarray) -> "Predictions":
        """Return a copy with other outputs for the same cases."""
        return replace(self, outputs=outputs)
