"""The linear probe."""

import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from brainsweep.estimators.linear import LinearProbe
from tests.estimators.support import create_family, simulate_dataset


def fit_probe(features, targets, class_count):
    """Fit a linear probe with its default parameters."""
    return LinearProbe(create_family(class_count)).fit(features, targets)


def compute_test_score(class_count, seed, *, shuffle_targets):
    """Fit on 60 simulated rows, and return the AUROC or R² on 60 others."""
    features, targets = simulate_dataset(class_count, row_count=120, seed=seed)
    if shuffle_targets:
        targets = np.random.default_rng(seed + 99).permutation(targets)
    outputs = fit_probe(features[:60], targets[:60], class_count).predict_variants(features[60:])
    metric = roc_auc_score if class_count else r2_score
    return metric(targets[60:], outputs[0, :, -1])


@pytest.mark.parametrize("feature_count", [10, 200])
@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_linear_probe_matches_scikit_learn(class_count, feature_count):
    features, targets = simulate_dataset(class_count, feature_count=feature_count)
    probe = fit_probe(features[:45], targets[:45], class_count)

    if class_count:
        estimator = LogisticRegression(alpha=probe.penalty_, class_weight="balanced", tol=1e-10, max_iter=10_000)
    else:
        estimator = Ridge(probe.penalty_)
    reference = make_pipeline(StandardScaler(), estimator).fit(features[:45].astype(float), targets[:45])
    expected = reference.predict_proba(features[45:]) if class_count else reference.predict(features[45:])[:, None]

    np.testing.assert_allclose(probe.predict_variants(features[45:])[0], expected, atol=1e-3)


@pytest.mark.parametrize("class_count", [0, 2])
def test_linear_probe_learns_true_targets(class_count):
    assert compute_test_score(class_count, seed=0, shuffle_targets=False) > 0.9


def test_linear_probe_scores_at_chance_on_shuffled_targets():
    aurocs = [compute_test_score(2, seed, shuffle_targets=True) for seed in range(10)]
    r2_scores = [compute_test_score(0, seed, shuffle_targets=True) for seed in range(10)]

    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.07)
    assert -0.15 < np.mean(r2_scores) < 0.02


def test_linear_probe_neither_modifies_nor_copies_wide_features():
    features, targets = simulate_dataset(0, row_count=400, feature_count=73_728)
    original_features = features.copy()

    tracemalloc.start()
    try:
        fit_probe(features, targets, 0).predict_variants(features)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak_bytes < features.nbytes
    np.testing.assert_array_equal(features, original_features)
