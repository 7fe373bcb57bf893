"""Paired comparisons of configurations, in cases whose answer is known."""

import numpy as np
import pytest
from scipy import stats

from brainsweep.analysis.paired_comparison import PairedComparison


def create_comparison(case_scores, **settings):
    """Create a comparison in which each case is an independent subject."""
    subject_count = case_scores.shape[1]
    subjects = [str(index) for index in range(subject_count)]
    return PairedComparison(case_scores, np.full(subject_count, 1 / subject_count), subjects, **settings)


def test_one_comparison_of_fixed_models_is_the_paired_t_test():
    case_scores = np.random.default_rng(0).normal([[0.5], [0]], 1, (2, 30))
    (actual,) = create_comparison(case_scores, test_train_ratio=0).compare_separately([0], 1).itertuples()
    expected = stats.ttest_rel(*case_scores)
    assert (actual.ci_low, actual.ci_high) == pytest.approx(expected.confidence_interval(), abs=0.02)
    assert actual.p == pytest.approx(expected.pvalue, abs=0.02)


def test_identical_configurations_have_no_difference():
    case_scores = np.tile(np.random.default_rng(0).normal(size=30), (3, 1))
    actual = create_comparison(case_scores, test_train_ratio=1).compare_simultaneously([0, 2], [1, 2])
    assert actual.gain.tolist() == [0, 0]
    assert actual.ci_high.round(3).tolist() == [0, 0]
    assert actual.p.tolist() == [1, 1]


def test_perfect_scores_are_not_corrected_downwards_and_are_not_certain():
    comparison = create_comparison(np.ones((48, 40)), test_train_ratio=1.25, min_standard_error=0.025)
    assert comparison.estimate_unbiased_best_score(list(range(48))) == pytest.approx(1)
    assert comparison.compute_half_width(0) > 0.04
    assert comparison.compare_separately([0], 1).ci_low[0] < -0.04


def test_perfect_score_is_not_corrected_for_the_noise_of_other_configurations():
    case_scores = np.vstack([np.ones(40), np.random.default_rng(0).normal(0.6, 1, (20, 40))])
    comparison = create_comparison(case_scores, test_train_ratio=1.25)
    assert comparison.estimate_unbiased_best_score(list(range(21))) == pytest.approx(1)
