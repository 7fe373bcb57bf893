"""The imputation of optional features."""

import numpy as np

from brainsweep.estimators.imputation import RidgeImputer

OPTIONAL_MASK = np.arange(12) < 2


def simulate_features(row_count=200):
    """Simulate two optional features that are noisy functions of ten required ones."""
    rng = np.random.default_rng(0)
    required = rng.normal(size=(row_count, 10))
    optional = 5 + required[:, :2] + 0.1 * rng.normal(size=(row_count, 2))
    return np.column_stack([optional, required])


def test_imputer_estimates_missing_features_from_the_others():
    X = simulate_features()
    imputer = RidgeImputer().load_arrays(RidgeImputer().fit(X[:150], OPTIONAL_MASK).to_arrays())

    np.testing.assert_array_equal(imputer.transform(X), X)
    imputed = imputer.transform(np.where(OPTIONAL_MASK, np.nan, X))
    np.testing.assert_allclose(imputed[150:], X[150:], atol=0.4)


def test_imputer_zeroes_features_that_most_training_rows_lack():
    X = simulate_features()
    X[5:150, OPTIONAL_MASK] = np.nan

    imputed = RidgeImputer().fit(X[:150], OPTIONAL_MASK).transform(X)

    assert not imputed[:, OPTIONAL_MASK].any()
