"""Platt scaling."""

import numpy as np

from brainsweep.estimators.calibration import PlattScaler


def test_platt_scaler_converts_balanced_scores_to_true_probabilities():
    rng = np.random.default_rng(0)
    is_ill = (rng.random(8000) < 0.1).astype(int)
    balanced_log_odds = rng.normal(is_ill - 0.5, 1)
    # A penalised model shrinks the log odds.
    scores = 1 / (1 + np.exp(np.outer(balanced_log_odds, [0.3, -0.3])))

    actual = PlattScaler().fit(scores, is_ill).predict_proba(scores)[:, 1]

    expected = 1 / (1 + 9 * np.exp(-balanced_log_odds))
    np.testing.assert_allclose(actual, expected, atol=0.04)
