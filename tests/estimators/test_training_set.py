"""The weights and splits of a training set."""

import numpy as np
import pytest

from brainsweep.estimators.training_set import TrainingSet
from tests.estimators.support import create_family, simulate_dataset, simulate_training_set


@pytest.mark.parametrize("class_count", [0, 2])
def test_repeated_visits_stay_in_one_inner_fold_and_add_no_weight(class_count):
    family = create_family(class_count)
    _, targets = simulate_dataset(class_count, row_count=30)
    subjects = np.concatenate([np.arange(30), np.repeat([0, 1], 5)])
    training_set = TrainingSet(family, targets[subjects], subjects=subjects)

    splits = list(training_set.iter_inner_splits())

    assert sorted(np.concatenate([split.validation for split in splits])) == list(range(40))
    assert all(set(subjects[split.training]).isdisjoint(subjects[split.validation]) for split in splits)
    expected_weights = TrainingSet(family, targets).compute_weights(np.arange(30))
    np.testing.assert_allclose(np.bincount(subjects, training_set.compute_weights(np.arange(40))), expected_weights)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_validation_split_is_a_stratified_tenth_of_the_subjects(class_count):
    _, training_set = simulate_training_set(class_count, row_count=400, visit_count=2)

    training, validation = training_set.split_for_validation()

    assert set(training // 2).isdisjoint(validation // 2)
    assert abs(len(validation) - 40) <= 2
    targets = training_set.targets
    assert abs(targets[validation[::2]].mean() - targets[::2].mean()) < 0.1


def test_validation_split_balances_the_strata():
    strata = {str(subject): ("rare" if subject % 5 == 0 else "usual", ()) for subject in range(200)}
    targets = np.arange(200) % 2

    validation = TrainingSet(create_family(2), targets, strata=strata).split_for_validation().validation

    rare_rows = validation[validation % 5 == 0]
    assert np.bincount(targets[rare_rows]).tolist() == [2, 2]
