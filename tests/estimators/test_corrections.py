"""Harmonisation, residualisation and invariance, on features with known effects."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from brainsweep.estimators.factory import get_probe_class
from brainsweep.estimators.harmonisation import ComBat
from brainsweep.estimators.inputs import Nuisance, ProbeInput
from brainsweep.estimators.invariance import InvarianceTransformer
from brainsweep.estimators.linear import LinearProbe
from brainsweep.estimators.residualisation import Residualiser
from brainsweep.estimators.training_set import TrainingSet
from tests.estimators.support import create_family, simulate_two_sites

TRAINING_ROWS = np.arange(120)
TEST_ROWS = np.arange(120, 420)
NO_NUISANCE = Nuisance()
PROBE_NAMES = ["linear", "knn", "adamw"]


def fit_and_reload_probe(X, y, nuisance=NO_NUISANCE, *, probe_name="linear", class_count=2, copies=None):
    """Fit a probe on the training rows, and return one that is restored from its arrays."""
    training_input = ProbeInput(X[TRAINING_ROWS], nuisance.select_rows(TRAINING_ROWS), copies)
    probe = get_probe_class(probe_name)(create_family(class_count))
    probe.fit(training_input, y[TRAINING_ROWS], copied_rows=() if copies is None else TRAINING_ROWS)
    return clone(probe).load_arrays(probe.to_arrays())


def predict_test_rows(probe, X, nuisance=NO_NUISANCE):
    """Return the probe's last output for the test rows."""
    return probe.predict_variants(ProbeInput(X[TEST_ROWS], nuisance.select_rows(TEST_ROWS)))[0, :, -1]


def compute_test_auroc(X, y, nuisance=NO_NUISANCE, **options):
    """Fit a probe on the training rows, and return its AUROC on the test rows."""
    probe = fit_and_reload_probe(X, y, nuisance, **options)
    return roc_auc_score(y[TEST_ROWS], predict_test_rows(probe, X, nuisance))


@pytest.mark.parametrize("site_prevalence", [1.0, 0.8])
def test_harmonisation_reduces_a_site_driven_label_to_chance(site_prevalence):
    datasets = [simulate_two_sites(seed, site_prevalence, effect_size=0) for seed in range(5)]

    plain_aurocs = [compute_test_auroc(X, y) for X, y, _ in datasets]
    harmonised_aurocs = [compute_test_auroc(X, y, nuisance) for X, y, nuisance in datasets]

    assert np.mean(plain_aurocs) > site_prevalence - 0.1
    assert np.mean(harmonised_aurocs) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("probe_name", PROBE_NAMES)
def test_harmonisation_keeps_a_true_effect_in_unbalanced_sites(probe_name):
    X, y, nuisance = simulate_two_sites(0, site_prevalence=0.8, effect_size=0.4)
    assert compute_test_auroc(X, y, nuisance, probe_name=probe_name) > 0.9


def test_harmonisation_keeps_an_age_difference_between_sites():
    X, _, nuisance = simulate_two_sites(0, site_prevalence=1, effect_size=0)
    ages = 30 + 30 * nuisance.sites[:, 1] + np.random.default_rng(1).uniform(-10, 10, 420)
    X += np.outer(ages, np.linspace(-0.2, 0.2, 300))

    probe = fit_and_reload_probe(X, ages, nuisance, class_count=0)

    assert np.abs(predict_test_rows(probe, X, nuisance) - ages[TEST_ROWS]).mean() < 2


def test_combat_equalises_known_sites_and_leaves_a_small_site_unchanged():
    X, y, nuisance = simulate_two_sites(0, site_prevalence=0.5, effect_size=0)
    sites = np.pad(nuisance.sites, [(0, 0), (0, 1)])
    sites[-2:] = [0, 0, 1]
    nuisance = Nuisance(sites=sites)

    harmonised = ComBat().fit(X, y[:, None], nuisance).transform(X, nuisance)

    first_site = harmonised[:-2:2]
    second_site = harmonised[1:-2:2]
    np.testing.assert_allclose(first_site.mean(axis=0), second_site.mean(axis=0), atol=1e-9)
    assert first_site.std(axis=0).mean() == pytest.approx(second_site.std(axis=0).mean(), rel=0.02)
    np.testing.assert_array_equal(harmonised[-2:], X[-2:])


def test_residualiser_gives_least_squares_residuals_in_any_units():
    rng = np.random.default_rng(0)
    covariates = rng.normal([1.5e6, 0.5, 3], [1e5, 0.5, 0], (50, 3))
    X = rng.normal(size=(50, 4)) + covariates[:, :2] @ [[1e-5] * 4, [2] * 4]
    nuisance = Nuisance(covariates)

    adjusted = Residualiser().fit(X, None, nuisance).transform(X, nuisance)

    design = np.column_stack([covariates[:, :2], np.ones(50)])
    expected = X - design @ np.linalg.lstsq(design, X)[0]
    np.testing.assert_allclose(adjusted - X.mean(axis=0), expected, atol=1e-6)


def test_invariance_transform_equals_a_penalty_on_the_differences():
    differences = np.random.default_rng(0).normal(size=(5, 12))

    matrix = InvarianceTransformer(strength=300).fit(differences).transform(np.eye(12))

    expected = np.eye(12) + 300 * differences.T @ differences / np.square(differences).sum()
    np.testing.assert_allclose(np.linalg.inv(matrix @ matrix), expected, atol=1e-6)


@pytest.mark.parametrize("probe_name", PROBE_NAMES)
@pytest.mark.parametrize("class_count", [0, 2])
def test_invariant_probe_shifts_less_on_another_scanner(probe_name, class_count):
    rng = np.random.default_rng(0)
    y = np.arange(420) % 2
    effect, unrelated_direction = rng.normal(size=(2, 100))
    X = rng.normal(size=(420, 100)) + np.outer(y, effect)
    scanner_offset = effect + unrelated_direction  # so that the scanner mimics the effect
    copies = X[TRAINING_ROWS] + np.outer(rng.normal(size=120), scanner_offset)

    def compute_mean_shift(copies):
        """Return the mean change of the test rows' outputs under the scanner's offset."""
        probe = fit_and_reload_probe(X, y, probe_name=probe_name, class_count=class_count, copies=copies)
        return np.abs(predict_test_rows(probe, X + scanner_offset) - predict_test_rows(probe, X)).mean()

    assert compute_mean_shift(copies) < compute_mean_shift(None) / 3


def test_shuffled_labels_score_at_chance_with_every_correction():
    aurocs = []
    for seed in range(5):
        X, y, nuisance = simulate_two_sites(seed, site_prevalence=0.8, effect_size=0.4)
        rng = np.random.default_rng(seed)
        copies = X[TRAINING_ROWS] + rng.normal(size=(120, 300))
        nuisance = nuisance._replace(covariates=X[:, :2])
        aurocs.append(compute_test_auroc(X, rng.permutation(y), nuisance, copies=copies))

    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.05)


def test_inner_fold_fits_nothing_on_its_validation_rows_or_their_copies():
    X, y, nuisance = simulate_two_sites(0, site_prevalence=0.8, effect_size=0.4, feature_count=20)
    X = X[:60]
    y = y[:60]
    nuisance = nuisance.select_rows(np.arange(60))
    copies = X + np.random.default_rng(0).normal(size=X.shape)
    family = create_family(2)
    # Perturbing two rows of an inner fold must not change the output for a third row of that fold.
    observed_row, raised_row, lowered_row, *_ = next(TrainingSet(family, y).iter_inner_splits()).validation
    perturbation = np.zeros(X.shape)
    perturbation[raised_row] = 0.3 * X[0]
    perturbation[lowered_row] = -0.3 * X[0]

    original = LinearProbe(family, shared_scale=True).fit(ProbeInput(X, nuisance, copies), y, copied_rows=range(60))
    perturbed_input = ProbeInput(X + 1e-2 * perturbation, nuisance, copies + perturbation)
    perturbed = clone(original).fit(perturbed_input, y, copied_rows=range(60))

    assert perturbed.penalty_ == original.penalty_
    expected = original.held_out_raw_outputs_[observed_row]
    assert perturbed.held_out_raw_outputs_[observed_row] == pytest.approx(expected, rel=1e-3)
