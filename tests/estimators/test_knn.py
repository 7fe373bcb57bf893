"""The kNN probe, against scikit-learn."""

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from brainsweep.estimators.knn import NEIGHBOUR_COUNTS, KnnProbe
from tests.estimators.support import compute_sklearn_error, simulate_training_set


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_knn_probe_matches_scikit_learn(class_count):
    X, training_set = simulate_training_set(class_count)
    training, validation = training_set.split_for_validation()
    features = X.astype(float)
    targets = training_set.targets

    def predict_with_sklearn(neighbour_count, rows):
        """Return scikit-learn's outputs for `rows`, with the classes weighted equally."""
        estimator_class = KNeighborsClassifier if class_count else KNeighborsRegressor
        model = estimator_class(
            neighbour_count, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07)
        )
        model.fit(features[training], targets[training])
        if not class_count:
            return model.predict(features[rows])[:, None]
        balanced = model.predict_proba(features[rows]) / np.bincount(targets[training])
        return balanced / balanced.sum(axis=1, keepdims=True)

    probe = KnnProbe(training_set.family).fit(X, targets)

    errors = {
        count: compute_sklearn_error(targets[validation], predict_with_sklearn(count, validation))
        for count in NEIGHBOUR_COUNTS
    }
    assert errors[probe.neighbours_] == pytest.approx(min(errors.values()))
    expected = predict_with_sklearn(probe.neighbours_, slice(None))
    np.testing.assert_allclose(probe.predict_variants(X)[0], expected, atol=1e-4)
