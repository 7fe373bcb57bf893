"""Estimate a proportion and its 95 % interval from cases that are not independent, such as a subject's visits."""

from typing import NamedTuple

import numpy as np
from statsmodels.stats.proportion import proportion_confint

from brainsweep.analysis.paired_comparison import CONFIDENCE_LEVEL, compute_t_quantile
from brainsweep.analysis.scored_cases import MIN_UNIT_COUNT


class Proportion(NamedTuple):
    """A proportion, with the ends of its 95 % interval."""

    value: float
    ci_low: float
    ci_high: float


def compute_wilson_interval(
    proportions: np.ndarray | float, sample_sizes: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the ends of the 95 % Wilson interval of `proportions`. `sample_sizes` need not be whole numbers."""
    counts = proportions * sample_sizes
    return proportion_confint(counts, sample_sizes, alpha=1 - CONFIDENCE_LEVEL, method="wilson")


def estimate_proportion(
    is_success: np.ndarray, weights: np.ndarray, subjects: np.ndarray, units: np.ndarray
) -> Proportion:
    """Estimate a weighted proportion, with a Wilson interval on the effective sample size (Korn and Graubard 1998).

    The effective size is the number of independent subjects that would give the proportion's cluster-robust variance.
    It is never more than the number of subjects, so scanning a subject again cannot pass for a new subject. With one
    case for each subject and no clusters, the result is the ordinary Wilson interval.

    Parameters
    ----------
    is_success : ndarray of shape (case_count,)
        Whether each case counts towards the numerator. There must be at least one case.
    weights : ndarray of shape (case_count,)
        Positive weights, on any scale.
    subjects, units : ndarray of shape (case_count,)
        Each case's subject, and its sampling unit, such as a family. If there are fewer than `MIN_UNIT_COUNT` units,
        the subjects are the units.

    Returns
    -------
    Proportion
    """
    weights = weights / weights.sum()
    value = float(np.average(is_success, weights=weights))
    subject_weights = _sum_by_label(weights, subjects)
    subject_count = len(subject_weights)
    sample_size = 1 / np.square(subject_weights).sum()

    if len(np.unique(units)) < MIN_UNIT_COUNT:
        units = subjects
    unit_residuals = _sum_by_label(weights * (is_success - value), units)
    unit_count = len(unit_residuals)
    variance = np.square(unit_residuals).sum()
    size_factor = 1.0
    if unit_count < subject_count:
        # From a few large units, the variance is underestimated, and is itself uncertain.
        variance *= (1 - 1 / subject_count) / (1 - 1 / unit_count)
        size_factor = (compute_t_quantile(subject_count - 1) / compute_t_quantile(unit_count - 1)) ** 2
    if variance * sample_size > value * (1 - value) > 0:
        sample_size = value * (1 - value) / variance

    low, high = compute_wilson_interval(value, size_factor * sample_size)
    return Proportion(value, float(np.clip(low, 0, value)), float(np.clip(high, value, 1)))


def _sum_by_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Sum the `values` that have each distinct label."""
    return np.bincount(np.unique(labels, return_inverse=True)[1], values)
