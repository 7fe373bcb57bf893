"""Test scores by resampling: the bootstrap, sign flips and permuted labels.

The bootstrap and the sign-flip test are the paired statistics of appendix A.5 in arXiv 2606.08164. Both take paired
differences in *strata*, one for each task. The *gain* is the unweighted mean of the strata's mean differences.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import bootstrap

from brainsweep.tasks.base import Metric

RESAMPLE_COUNT = 10_000
MAX_EXACT_PAIRS = 16  # up to this many pairs, every combination of signs is enumerated
MAX_BATCH_SIZE = 2**22  # random numbers held in memory at once


def compute_bootstrap_interval(strata: Sequence[np.ndarray], seed: int) -> tuple[float, float]:
    """Compute the 95 % percentile bootstrap interval of the gain.

    Parameters
    ----------
    strata : sequence of ndarray of shape (pair_count,)
        Paired differences. Each stratum is resampled separately.
    seed
        Seed of the resampling.

    Returns
    -------
    low, high : float
        The ends of the interval.
    """

    def compute_gain(*samples: np.ndarray, axis: int) -> np.ndarray:
        """Average the means of the resampled strata."""
        return np.mean([sample.mean(axis) for sample in samples], axis=0)

    samples = [np.resize(stratum, max(2, len(stratum))) for stratum in strata]  # scipy rejects a single pair
    batch_size = 1 + MAX_BATCH_SIZE // max(map(len, strata))
    result = bootstrap(
        samples, compute_gain, n_resamples=RESAMPLE_COUNT, batch=batch_size, method="percentile", rng=seed
    )
    return tuple(result.confidence_interval)


def compute_sign_flip_p_value(strata: Sequence[np.ndarray], seed: int) -> float:
    """Test whether the gain differs from zero, by flipping the signs of the differences.

    scipy's `permutation_test` gives the same result, many times more slowly.

    Parameters
    ----------
    strata : sequence of ndarray of shape (pair_count,)
        Paired differences.
    seed
        Seed of the random flips, which are used above `MAX_EXACT_PAIRS` pairs.

    Returns
    -------
    float
        The two-sided p-value.
    """
    terms = np.concatenate([stratum / len(stratum) / len(strata) for stratum in strata])  # their sum is the gain
    threshold = abs(terms.sum()) - 1e-12 * np.abs(terms).sum()
    if len(terms) <= MAX_EXACT_PAIRS:
        flips = (np.arange(2 ** len(terms))[:, None] >> np.arange(len(terms))) & 1
        return float((np.abs((1 - 2 * flips) @ terms) >= threshold).mean())

    rng = np.random.default_rng(seed)
    batch_count = 1 + RESAMPLE_COUNT * len(terms) // MAX_BATCH_SIZE
    gains = []
    for batch in np.array_split(np.empty(RESAMPLE_COUNT), batch_count):
        is_flipped = rng.integers(2, size=(len(batch), len(terms)), dtype=bool)
        gains.append(terms.sum() - 2 * (is_flipped @ terms))
    extreme_count = (np.abs(np.concatenate(gains)) >= threshold).sum()
    return float(1 + extreme_count) / (1 + RESAMPLE_COUNT)


def compute_permutation_p_value(scores: np.ndarray) -> float:
    """Compute the fraction of scores that are at least as high as the true labels' score.

    Parameters
    ----------
    scores : ndarray of shape (1 + permutation_count,)
        Higher is better. The first is for the true labels, and counts among the rest.

    Returns
    -------
    float
        The one-sided p-value.
    """
    return float(np.mean(scores >= scores[0] - 1e-12))


def build_permutations_table(task_name: str, metric: Metric, permutation_scores: Sequence[np.ndarray]) -> pd.DataFrame:
    """Build a task's row of permutations.tsv. The best configuration is chosen again for each permutation.

    Parameters
    ----------
    task_name
        The task's name in the study.
    metric
        The task's primary metric.
    permutation_scores : sequence of ndarray of shape (1 + permutation_count,)
        One array for each configuration, signed so that higher is better. The first score is for the true labels.

    Returns
    -------
    DataFrame
        One row, or none if no permutation test ran.
    """
    if not permutation_scores:
        return pd.DataFrame()
    best_scores = np.max(permutation_scores, axis=0)
    row = {
        "task": task_name,
        "score": metric.direction * best_scores[0],
        "p": compute_permutation_p_value(best_scores),
        "permutations": len(best_scores) - 1,
    }
    if np.ptp(best_scores) < 1e-12:
        row["reason"] = "no shuffle changed the score, as when the labels do not vary within a site and fold"
    row["metric"] = metric.name
    row["shuffled_score"] = metric.direction * best_scores[1:].mean()
    return pd.DataFrame([row])
