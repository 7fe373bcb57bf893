"""Weighted metrics of one class against the rest, and the choice of a decision threshold."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_curve


def compute_aurocs(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the weighted area under the ROC curve of several models at once, counting ties as half.

    Parameters
    ----------
    scores : ndarray of shape (n_models, n_cases)
        Each model's scores for the class.
    is_positive : ndarray of shape (n_cases,)
        Whether each case belongs to the class.
    weights : ndarray of shape (n_cases,)
        The weight of each case.

    Returns
    -------
    ndarray of shape (n_models,)
    """
    positive_weights = weights * is_positive
    negative_weights = weights * ~is_positive
    # A stable sort ranks tied negatives below the positives in the first pass, and above them in the second.
    concordant_weights = []
    for sorts_last in (is_positive, ~is_positive):
        initial_order = np.argsort(sorts_last, kind="stable")
        order = initial_order[np.argsort(scores[:, initial_order], axis=1, kind="stable")]
        concordant_weights.append((negative_weights[order].cumsum(axis=1) * positive_weights[order]).sum(axis=1))
    return np.mean(concordant_weights, axis=0) / (weights[is_positive].sum() * weights[~is_positive].sum())


def compute_auprc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """Compute the weighted area under the precision–recall curve, as the average precision.

    Parameters
    ----------
    scores : ndarray of shape (n_cases,)
        One model's scores for the class.
    is_positive : ndarray of shape (n_cases,)
        Whether each case belongs to the class.
    weights : ndarray of shape (n_cases,)
        The weight of each case.

    Returns
    -------
    float
    """
    return average_precision_score(is_positive, scores, sample_weight=weights)


def find_best_threshold(targets: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> float:
    """Find the threshold with the best balanced accuracy, midway between two consecutive scores.

    Parameters
    ----------
    targets : ndarray of shape (n_cases,)
        1 for the positive class, and 0 for the negative one.
    scores : ndarray of shape (n_cases,)
        The scores for the positive class.
    weights : ndarray of shape (n_cases,)
        The weight of each case.

    Returns
    -------
    float
        Of equally good thresholds, the one nearest to 0.5. If all scores are equal, 0.5.
    """
    false_positive_rates, true_positive_rates, thresholds = roc_curve(
        targets, scores, sample_weight=weights, drop_intermediate=False
    )
    youden_indices = (true_positive_rates - false_positive_rates)[1:-1]
    if not len(youden_indices):
        return 0.5
    midpoints = (thresholds[1:-1] + thresholds[2:]) / 2
    best_midpoints = midpoints[youden_indices > youden_indices.max() - 1e-12]
    return float(min(best_midpoints, key=lambda midpoint: abs(midpoint - 0.5)))
