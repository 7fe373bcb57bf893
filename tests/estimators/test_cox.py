"""The Cox family, against statsmodels and inside the probes."""

import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from brainsweep.estimators.cox import CoxFamily
from brainsweep.estimators.linear import LinearProbe
from brainsweep.estimators.stacking import StackedProbe
from brainsweep.estimators.training_set import TrainingSet
from tests.estimators.support import simulate_survival_dataset


def test_cox_path_matches_statsmodels():
    X, targets = simulate_survival_dataset()
    weights = np.ones(len(X))
    reference = PHReg(targets[:, 0], X, targets[:, 1], ties="breslow")

    penalised, unpenalised = CoxFamily().iter_path(X, targets, weights, np.array([30, 1e-9]))

    np.testing.assert_allclose(unpenalised.coefficients[:, 0], reference.fit().params, atol=1e-6)
    coefficients = penalised.coefficients[:, 0]
    np.testing.assert_allclose(reference.score(coefficients), 30 * coefficients, atol=1e-6)
    actual_loss = CoxFamily().compute_selection_loss(X @ penalised.coefficients, targets, weights)
    assert actual_loss == pytest.approx(-reference.loglike(coefficients))
    assert (X @ unpenalised.coefficients + unpenalised.intercepts).mean() == pytest.approx(0)


def test_cox_hessian_matches_statsmodels():
    X, targets = simulate_survival_dataset()
    coefficients = np.linspace(-1, 1, X.shape[1])
    expected = -PHReg(targets[:, 0], X, targets[:, 1], ties="breslow").hessian(coefficients)

    hessian = CoxFamily().compute_hessian(X @ coefficients[:, None], targets, np.ones(len(X)))

    actual = X.T @ np.hstack([hessian.multiply(column[:, None]) for column in X.T])
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_cox_weights_equal_repeated_rows():
    X, targets = simulate_survival_dataset()
    counts = 1 + np.arange(len(X)) % 3
    penalties = np.ones(1)

    (weighted,) = CoxFamily().iter_path(X, targets, counts.astype(float), penalties)
    (repeated,) = CoxFamily().iter_path(
        X.repeat(counts, 0), targets.repeat(counts, 0), np.ones(counts.sum()), penalties
    )

    np.testing.assert_allclose(weighted.coefficients, repeated.coefficients, atol=1e-7)


@pytest.mark.parametrize("has_event", [0, 1])
def test_cox_risks_stay_finite_with_a_perfect_feature_or_no_event(has_event):
    times = np.arange(1.0, 31)
    X = np.column_stack([-times, np.eye(30)])
    targets = np.column_stack([times, np.full(30, has_event)])

    risks = LinearProbe(CoxFamily()).fit(X, targets).predict(X)

    assert (np.sign(np.diff(risks)) == -has_event).all()


def test_cox_risks_are_log_hazard_ratios_in_every_fold():
    X, targets = simulate_survival_dataset(600)
    X_test, _ = simulate_survival_dataset(100, seed=1)
    log_hazard_ratios = X_test[:, 0] - 5
    for rows in np.split(np.arange(600), 2):
        stacked = StackedProbe(CoxFamily(), shared_scale=[False, False]).fit([X[rows, :2], X[rows, 2:]], targets[rows])
        linear = LinearProbe(CoxFamily()).fit(X[rows], targets[rows])
        for risks in (stacked.predict([X_test[:, :2], X_test[:, 2:]]), linear.predict(X_test)):
            assert np.polyfit(log_hazard_ratios, risks, 1) == pytest.approx([1, 0], abs=0.25)


def test_inner_folds_each_have_an_event():
    targets = np.column_stack([np.arange(50.0), np.arange(50) % 10 == 0])
    splits = TrainingSet(CoxFamily(), targets).iter_inner_splits()
    assert [targets[split.validation, 1].sum() for split in splits] == [1] * 5
