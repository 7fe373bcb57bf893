"""Permutations of subjects with several visits, in families."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.simulation import simulate_null_p_values
from brainsweep.analysis.permutations import permute_rows
from brainsweep.analysis.resampling import compute_permutation_p_value


def create_rows(rng, family_count=30):
    """Create families of one to four subjects, whose members have one to four visits, at two sites."""
    families = np.repeat(np.arange(family_count), rng.integers(1, 5, family_count))
    subjects = np.repeat(np.arange(len(families)), rng.integers(1, 5, len(families)))
    return pd.DataFrame({"site": families[subjects] % 2, "subject": subjects, "family": families[subjects]})


def test_subjects_and_families_move_whole_within_their_strata():
    rows = create_rows(np.random.default_rng(0))
    permutations = permute_rows(rows.site, rows.subject, rows.family, 20, seed=0)
    assert permutations[0].tolist() == rows.index.tolist()
    for indices in permutations:
        donors = rows.iloc[indices].reset_index()
        assert donors.site.equals(rows.site)
        assert (donors.subject.groupby(rows.subject).nunique() == 1).all()
        assert (donors.family.groupby(rows.family).nunique() == 1).all()
        assert donors["index"].groupby(rows.subject).is_monotonic_increasing.all()
        assert donors.family.nunique() == rows.family.nunique()
    assert np.mean(rows.family.to_numpy()[permutations[1:]] != rows.family.to_numpy()) > 0.85


def test_visit_keeps_its_site_when_a_subject_changes_scanner():
    subjects = list("aaabbcd")
    sites = np.array([0, 1, 1, 0, 1, 0, 0])
    permutations = permute_rows(sites, subjects, subjects, 20, seed=0)
    assert (sites[permutations] == sites).all()
    assert set(map(tuple, permutations[:, :5])) == {(0, 1, 2, 3, 4), (3, 4, 4, 0, 2)}


def test_invalid_permutations_are_drawn_again():
    rows = range(4)
    permutations = permute_rows([0] * 4, rows, rows, 20, 0, lambda indices: indices[0] == 3)
    assert set(permutations[1:, 0]) == {3}
    assert (permute_rows([0] * 4, rows, rows, 2, 0, lambda indices: False) == rows).all()


def test_names_do_not_change_the_permutations():
    rows = create_rows(np.random.default_rng(0))
    expected = permute_rows(rows.site, rows.subject, rows.family, 5, seed=0)
    actual = permute_rows(rows.site.map({0: "z", 1: "a"}), -rows.subject, rows.family.map("f{}".format), 5, seed=0)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("size_effect", [0, 1], ids=["independent of size", "follows family size"])
def test_p_values_are_uniform_when_relatives_share_labels_and_features(size_effect):
    p_values = []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        rows = create_rows(rng, 20)
        sizes = rows.groupby("family").subject.transform("nunique").to_numpy()
        labels, features = rng.normal(size=(2, 20))[:, rows.family] + rows.site.to_numpy()
        permuted_labels = (labels + size_effect * sizes)[permute_rows(rows.site, rows.subject, rows.family, 19, seed)]
        p_values.append(compute_permutation_p_value(np.corrcoef(features, permuted_labels)[0, 1:]))
    assert np.mean(p_values) == pytest.approx(0.525, abs=0.07)
    assert np.mean(np.array(p_values) <= 0.05) < 0.1


def test_p_values_of_cross_validated_scores_are_centred():
    assert 0.3 < simulate_null_p_values(30, permutation_count=19, classifier_count=2).mean() < 0.7
