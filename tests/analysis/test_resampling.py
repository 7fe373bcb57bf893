"""The sign-flip test and the bootstrap, against scipy."""

import numpy as np
import pytest
from scipy import stats

from brainsweep.analysis.resampling import compute_bootstrap_interval, compute_sign_flip_p_value


def test_sign_flip_p_value_is_exact_for_few_pairs():
    assert compute_sign_flip_p_value([np.array([1.0, 2, 3, 4, 5])], seed=0) == 0.0625
    assert compute_sign_flip_p_value([np.zeros(5)], seed=0) == 1


@pytest.mark.parametrize(("pair_count", "tolerance"), [(9, 1e-12), (60, 0.015)])
def test_sign_flip_p_value_agrees_with_scipy(pair_count, tolerance):
    differences = np.random.default_rng(0).normal(0.2, 1, pair_count)
    expected = stats.permutation_test([differences], np.mean, permutation_type="samples", n_resamples=50_000, rng=0)
    assert compute_sign_flip_p_value([differences], seed=0) == pytest.approx(expected.pvalue, abs=tolerance)


def test_bootstrap_interval_agrees_with_scipy():
    differences = np.random.default_rng(0).normal(0.2, 1, 60)
    expected = stats.bootstrap([differences], np.mean, method="percentile", rng=0).confidence_interval
    assert compute_bootstrap_interval([differences], seed=0) == pytest.approx(expected, abs=0.02)


def test_bootstrap_interval_weights_the_strata_equally():
    assert compute_bootstrap_interval([np.full(200, 1.0), np.full(3, 5.0)], seed=0) == (3, 3)
