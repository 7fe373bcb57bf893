"""Tests of reading and drawing folds, and of the inner splits that follow them."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from brainsweep.estimators.families import MultinomialFamily
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.utils.folds import assign_folds, assign_group_folds, compute_strata
from tests.cohorts.support import AGE_TASK, add_column, get_cohort_cases, resolve_table


def list_inner_splits(training_set):
    """List the inner cross-validation splits of a TrainingSet, and then its validation split."""
    return [*training_set.iter_inner_splits(), training_set.split_for_validation()]


def test_fold_column_overrides_fold_count():
    plan = resolve_table(add_column("fold", [1] * 6 + [2] * 6)).plan
    assert list(plan.cohorts["a"].folds.values()) == [0] * 6 + [1] * 6


def test_cases_record_values_of_stratify_columns():
    cases = get_cohort_cases(resolve_table(cohort={"stratify": ["sex", "age"]}), task="sex").cases
    assert cases[1].stratum == ("m", (23.5,))


@pytest.mark.parametrize("seed", range(20))
def test_folds_are_balanced(seed):
    rng = Random(seed)
    fold_count = rng.randint(2, 6)
    subjects = [str(index) for index in range(rng.randint(40, 200))]
    diagnosis = {subject: "rare" if index < fold_count else "common" for index, subject in enumerate(subjects)}
    sex = {subject: rng.choice("FM") for subject in subjects}
    age = compute_strata({subject: rng.uniform(20, 80) for subject in subjects}, fold_count)
    shuffled_subjects = rng.sample(subjects, len(subjects))

    folds = assign_folds(shuffled_subjects, [diagnosis, sex, age], fold_count, seed)
    assert folds == assign_folds(subjects, [diagnosis, sex, age], fold_count, seed)
    assert sorted(folds[subject] for subject in subjects[:fold_count]) == list(range(fold_count))
    everyone = dict.fromkeys(subjects)
    for strata, tolerance in ((age, 1), (everyone, 2), (sex, 4)):
        counts = Counter((strata[subject], folds[subject]) for subject in subjects)
        for stratum in set(strata.values()):
            counts_by_fold = [counts[stratum, fold] for fold in range(fold_count)]
            assert max(counts_by_fold) - min(counts_by_fold) <= tolerance


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_in_outer_and_inner_splits(seed):
    rng = np.random.default_rng(seed)
    sites = rng.integers(rng.integers(8, 20), size=150)
    groups = {str(index): f"site{site}" for index, site in enumerate(sites)}
    if seed % 2:  # the site determines the label
        labels = {subject: int(site) % 2 for subject, site in zip(groups, sites, strict=True)}
    else:
        labels = {subject: int(rng.integers(2)) for subject in groups}

    folds = assign_group_folds(groups, [labels], 4, seed)
    assert len({(groups[subject], fold) for subject, fold in folds.items()}) == len(set(sites))
    assert len({(labels[subject], fold) for subject, fold in folds.items()}) == 8
    extended_folds = assign_group_folds(groups | {"new": groups["0"]}, [labels], 4, seed, folds)
    assert extended_folds == folds | {"new": folds["0"]}

    training_set = TrainingSet(MultinomialFamily(2), np.array([*labels.values()]), seed, list(groups), groups)
    for training_rows, validation_rows in list_inner_splits(training_set):
        assert set(sites[training_rows]).isdisjoint(sites[validation_rows])


@pytest.mark.parametrize("seed", range(5))
def test_folds_do_not_depend_on_names_of_groups_or_classes(seed):
    rng = np.random.default_rng(seed)
    subjects = [f"s{index}" for index in range(60)]
    classes = rng.permutation(60) % 3
    sites = rng.permutation(60) % 10

    def draw_splits(class_codes, site_codes):
        groups = {subject: f"site{code}" for subject, code in zip(subjects, site_codes, strict=True)}
        strata = compute_strata(dict(zip(subjects, map(str, class_codes), strict=True)), 4)
        splits = [assign_folds(subjects, [strata], 4, seed), assign_group_folds(groups, [strata], 4, seed)]
        for keywords in ({"groups": groups}, {"strata": {subject: (site, ()) for subject, site in groups.items()}}):
            training_set = TrainingSet(MultinomialFamily(3), class_codes, seed, subjects, **keywords)
            splits += [validation_rows.tolist() for _, validation_rows in list_inner_splits(training_set)]
        return splits

    assert draw_splits(classes, sites) == draw_splits(2 - classes, rng.permutation(10)[sites])


def test_bin_widths_balance_every_bin_over_folds():
    ages = 2 + 37 * np.random.default_rng(0).random(90) ** 3
    text = "subject,image,age\n" + "".join(f"s{index},scan.nii,{age}\n" for index, age in enumerate(ages))
    cohort = {"stratify": ["age"], "bin_widths": {"age": 5}}
    folds = resolve_table(text, cohort, tasks={"age": AGE_TASK}).plan.cohorts["a"].folds
    counts = np.zeros((8, 3))  # (bins, folds)
    for index, age in enumerate(ages):
        counts[int(age // 5), folds[f"s{index}"]] += 1
    assert np.ptp(counts, axis=1).max() <= 1
