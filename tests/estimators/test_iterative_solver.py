"""The linear probe's iterative solver, against its exact one."""

import numpy as np
import pytest

from brainsweep.estimators import linear
from brainsweep.estimators.cox import CoxFamily
from brainsweep.estimators.families import GaussianFamily, MultinomialFamily
from brainsweep.estimators.inputs import Nuisance, ProbeInput

TRAINING_ROW_COUNT = 150
ROW_COUNT = 200
FEATURE_COUNT = 120
COPY_COUNT = 30
FAMILIES = {
    "ridge": GaussianFamily(),
    "two-classes": MultinomialFamily(2),
    "three-classes": MultinomialFamily(3),
    "cox": CoxFamily(),
}


def simulate_low_rank_dataset(family, rng):
    """Simulate features from 20 latent factors, and training targets of the family's type."""
    factors = rng.normal(size=(ROW_COUNT, 20)) / np.arange(1, 21)
    X = factors @ rng.normal(size=(20, FEATURE_COUNT)) + 0.5 * rng.normal(size=(ROW_COUNT, FEATURE_COUNT))
    training_factors = factors[:TRAINING_ROW_COUNT]
    signal = 4 * training_factors[:, 3] + training_factors[:, 0] + rng.normal(size=TRAINING_ROW_COUNT)
    if isinstance(family, MultinomialFamily):
        targets = np.digitize(signal, [-0.5, 1][: family.output_count - 1])
    elif isinstance(family, CoxFamily):
        targets = np.column_stack([np.exp(-signal).round(1) + 1, rng.random(TRAINING_ROW_COUNT) < 0.7])
    else:
        targets = 50 + 10 * signal
    return X.astype(np.float32), targets


@pytest.mark.parametrize("correction", ["none", "copies", "sites"])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_iterative_solver_matches_exact_solver(family, correction, monkeypatch):
    rng = np.random.default_rng(0)
    X, targets = simulate_low_rank_dataset(family, rng)
    nuisance = Nuisance()
    copies = None
    copied_rows = ()
    if correction == "sites":
        nuisance = Nuisance(sites=np.eye(2)[np.arange(ROW_COUNT) % 2])
    if correction == "copies":
        copies = X[:COPY_COUNT] + rng.normal(size=(COPY_COUNT, FEATURE_COUNT)).astype(np.float32)
        copied_rows = range(COPY_COUNT)
    training_input = ProbeInput(X[:TRAINING_ROW_COUNT], nuisance.select_rows(np.arange(TRAINING_ROW_COUNT)), copies)

    exact_probe = linear.LinearProbe(family).fit(training_input, targets, copied_rows=copied_rows)
    monkeypatch.setattr(linear, "needs_iterative_solver", lambda X: True)
    iterative_probe = linear.LinearProbe(family).fit(training_input, targets, copied_rows=copied_rows)

    assert iterative_probe.penalty_ == exact_probe.penalty_
    expected = exact_probe.predict_variants(ProbeInput(X, nuisance))
    actual = iterative_probe.predict_variants(ProbeInput(X, nuisance))
    assert 0 < np.abs(actual - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1600, 110_592), False), ((900, 900), False), ((20_000, 64), False), ((1600, 3000), True), ((7000, 10**6), True)],
)
def test_needs_iterative_solver_only_for_many_rows_and_features(shape, expected):
    assert linear.needs_iterative_solver(np.broadcast_to(0, shape)) == expected
