"""The statistics of adapting a model to a scanner: the offset from class means, and the prediction interval's width.

A study's export also uses this module, so it does not import torch.
"""

import numpy as np
from scipy.special import stdtrit

from brainsweep.tasks.regression import INTERVAL_COVERAGE

MIN_SCORE = 1e-12  # before taking logarithms, since kNN's votes can be unanimous


def compute_class_means(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[int, list[float]]:
    """Compute the mean log scores of each class's cases.

    Parameters
    ----------
    outputs : ndarray of shape (n_cases, n_classes)
        The class scores.
    targets : ndarray of shape (n_cases,)
        The true class indices.
    weights : ndarray of shape (n_cases,)
        The case weights.

    Returns
    -------
    dict
        For each class index that occurs in `targets`, n_classes weighted means.
    """
    log_scores = np.log(outputs.clip(min=MIN_SCORE))
    class_means = {}
    for class_index in np.unique(targets):
        is_in_class = targets == class_index
        class_means[int(class_index)] = np.average(log_scores[is_in_class], 0, weights[is_in_class]).tolist()
    return class_means


def match_class_means(
    study_means: dict[int, list[float]], outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Estimate the offset that moves the local classes onto the same classes in the study.

    It needs only some of the classes, such as controls alone.

    Parameters
    ----------
    study_means
        The result of `compute_class_means` on the study's held-out cases.
    outputs, targets, weights
        The local cases, as for `compute_class_means`.

    Returns
    -------
    ndarray of shape (n_classes,)
        The offset of the log scores.
    """
    local_means = compute_class_means(outputs, targets, weights)
    differences = [np.subtract(study_means[class_index], means) for class_index, means in local_means.items()]
    return np.mean(differences, axis=0)


def estimate_interval_half_width(errors: np.ndarray, weights: np.ndarray) -> float:
    """Estimate half the width of Student's prediction interval, including the uncertainty of the offset.

    Parameters
    ----------
    errors : ndarray of shape (n_cases,)
        The local cases' errors, after the offset that was fitted on them.
    weights : ndarray of shape (n_cases,)
        The case weights, which sum to one for each subject.

    Returns
    -------
    float
        The half-width, in the target's unit.
    """
    subject_count = weights.sum()
    variance = weights @ errors**2 / (subject_count - 1)
    t_quantile = stdtrit(subject_count - 1, (1 + INTERVAL_COVERAGE) / 2)
    return float(t_quantile * np.sqrt(variance * (1 + 1 / subject_count)))
