"""The losses and solvers of the families, and the choice of a threshold."""

import numpy as np
import pytest

from brainsweep.estimators.families import MultinomialFamily
from brainsweep.estimators.metrics import find_best_threshold
from tests.estimators.support import compute_sklearn_error, create_family, simulate_dataset


@pytest.mark.parametrize("seed", range(24))
def test_logistic_path_has_zero_gradient_on_ill_conditioned_problems(seed):
    rng = np.random.default_rng(seed)
    class_count = 2 + seed % 3
    random_targets = rng.choice(class_count, rng.integers(0, 40), p=rng.dirichlet([1] * class_count))
    targets = np.r_[np.arange(class_count), random_targets]
    noise = rng.normal(size=(len(targets), rng.integers(1, 30)))
    weights = rng.uniform(0.1, 9, len(targets))
    designs = {
        "constant": 0 * noise,
        "separable": noise + 50 * targets[:, None],
        "collinear": noise[:, [0, 0, 0]],
        "badly scaled": noise * noise[0] ** 4 + 1e3,
    }
    X = list(designs.values())[seed % 4]
    family = MultinomialFamily(class_count)
    penalties = np.logspace(3, -4, 8)

    for penalty, model in zip(penalties, family.iter_path(X, targets, weights, penalties), strict=True):
        residuals = family.compute_gradient(X @ model.coefficients + model.intercepts, targets, weights)
        coefficient_gradient = (X - X.mean(axis=0)).T @ residuals + penalty * model.coefficients
        gradient = np.vstack([coefficient_gradient, residuals.sum(axis=0)])
        np.testing.assert_allclose(gradient[:, int(class_count == 2) :], 0, atol=1e-4 * max(1, X.std()))


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_validation_error_matches_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    family = create_family(class_count)
    _, targets = simulate_dataset(class_count, row_count=120, feature_count=30)
    # Two models, in each of which every output occurs twice.
    outputs = np.tile(rng.dirichlet([1] * (class_count or 1), (2, 60)), (1, 2, 1))

    for counts in (np.ones(120, int), rng.integers(1, 4, 120)):
        expected = [compute_sklearn_error(targets.repeat(counts), scores.repeat(counts, 0)) for scores in outputs]
        np.testing.assert_allclose(family.compute_validation_error(outputs, targets, counts), expected, atol=1e-7)


def test_find_best_threshold_maximises_balanced_accuracy():
    targets = np.array([0, 0, 0, 1, 0, 1])
    scores = np.array([0.1, 0.15, 0.2, 0.3, 0.35, 0.9])

    assert find_best_threshold(targets, scores, np.ones(6)) == pytest.approx(0.25)
    assert find_best_threshold(targets, np.full(6, 0.2), np.ones(6)) == 0.5
