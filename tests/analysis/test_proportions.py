"""Intervals of a proportion, with repeated visits and with families."""

import numpy as np
import pytest
from scipy.stats import binomtest

from brainsweep.analysis.proportions import estimate_proportion


@pytest.mark.parametrize(("success_count", "subject_count"), [(0, 7), (7, 7), (1, 1), (13, 20), (2, 300)])
@pytest.mark.parametrize("visit_count", [1, 4])
def test_interval_is_wilsons_for_the_subjects_however_often_each_is_scanned(success_count, subject_count, visit_count):
    subjects = np.repeat(np.arange(subject_count), visit_count)
    actual = estimate_proportion(subjects < success_count, np.ones(len(subjects)), subjects, subjects)
    expected = binomtest(success_count, subject_count).proportion_ci(method="wilson")
    assert actual == pytest.approx((success_count / subject_count, *expected))


def test_identical_twins_count_about_once():
    subjects = np.arange(200)
    actual = estimate_proportion(subjects < 140, np.ones(200), subjects, subjects // 2)
    expected = binomtest(70, 100).proportion_ci(method="wilson")
    assert actual[1:] == pytest.approx(expected, abs=0.002)


def test_subjects_are_the_units_if_they_lie_in_one_site():
    subjects = np.arange(20)
    actual = estimate_proportion(subjects < 13, np.ones(20), subjects, np.zeros(20, int))
    assert actual[1:] == pytest.approx(binomtest(13, 20).proportion_ci(method="wilson"))


def test_interval_covers_the_true_proportion_with_families_and_unequal_visits():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(400):
        visit_counts = rng.integers(1, 6, 60)
        subjects = np.repeat(np.arange(60), visit_counts)
        families = subjects // 3
        family_probabilities = rng.beta(0.4, 0.1, 20)  # their mean is 0.8
        is_success = rng.random(len(subjects)) < family_probabilities[families]
        _, low, high = estimate_proportion(is_success, 1 / visit_counts[subjects], subjects, families)
        is_covered.append(low <= 0.8 <= high)
    assert 0.93 < np.mean(is_covered) < 0.99
