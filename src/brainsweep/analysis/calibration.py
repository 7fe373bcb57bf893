"""Calibrate a classifier's held-out and external outputs as `predict` would, without using their own labels."""

from collections.abc import Sequence

import numpy as np

from brainsweep.analysis.scored_cases import ALL_ROWS, Predictions, Rows
from brainsweep.tasks.capabilities import Calibration, CategoricalTask


def compute_calibrated_probabilities(
    task: CategoricalTask, held_out: Predictions, external: Sequence[Predictions]
) -> list[np.ndarray]:
    """Compute each cohort's calibrated probabilities.

    Each fold of the training cohort is calibrated on the other folds. An external cohort is calibrated on all of them.

    Parameters
    ----------
    task
        The task.
    held_out
        The out-of-fold predictions of one repeat in the training cohort.
    external
        The predictions in each external cohort.

    Returns
    -------
    list of ndarray of shape (case_count, class_count)
        The training cohort's probabilities, and then each external cohort's.
    """
    folds = held_out.cases.table.fold.to_numpy()
    held_out_probabilities = np.empty_like(held_out.outputs)
    for fold in np.unique(folds):
        is_in_fold = folds == fold
        calibration = _fit_calibration(task, held_out, ~is_in_fold)
        held_out_probabilities[is_in_fold] = task.compute_probabilities(held_out.outputs[is_in_fold], calibration)

    calibration = _fit_calibration(task, held_out, ALL_ROWS)
    return [held_out_probabilities, *(task.compute_probabilities(cohort.outputs, calibration) for cohort in external)]


def _fit_calibration(task: CategoricalTask, predictions: Predictions, rows: Rows) -> Calibration:
    """Fit the task's calibration on the cases at `rows`."""
    targets, outputs, weights, _ = predictions.get_labelled_outputs(rows)
    return task.fit_calibration(outputs, targets, weights)
