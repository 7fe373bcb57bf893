"""Tests that folds and batches persist between runs."""

import re

import pytest

from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, CLEAN_TABLE, resolve_table


def assert_each_batch_lies_in_one_fold(cohort):
    """Assert that no batch of a CohortPlan has scans of two folds."""
    for scans in cohort.batches.values():
        assert len({cohort.folds[scan.subject] for scan in scans}) == 1


def test_folds_and_batches_persist_when_subjects_leave_and_join():
    first_result = resolve_table()
    first_result.save()
    resolve_table(cohort={"exclude": ["003", "004"]}, tasks={"age": AGE_TASK}).save()
    original_cohort = first_result.plan.cohorts["a"]
    grown_cohort = resolve_table(CLEAN_TABLE + "new,scan.nii,50,F\n").plan.cohorts["a"]

    assert original_cohort.folds.items() < grown_cohort.folds.items()
    assert [grown_cohort.scans[name] for name in original_cohort.scans] == list(original_cohort.scans.values())
    assert [scan.name for scan in grown_cohort.batches[len(original_cohort.batches)]] == ["new_T1w"]
    assert_each_batch_lies_in_one_fold(grown_cohort)


@pytest.mark.parametrize("change", [{"folds": 4}, {"seed": 1}, {"cohort": {"stratify": ["sex"]}}])
def test_changed_fold_settings_require_deleting_folds_table(change):
    original_result = resolve_table()
    original_result.save()
    with pytest.raises(UserError, match=re.escape("delete results/folds/a.tsv")):
        resolve_table(**change)
    paths.get_folds_path("a").unlink()
    cohort = resolve_table(**change).plan.cohorts["a"]
    assert cohort.folds != original_result.plan.cohorts["a"].folds
    assert_each_batch_lies_in_one_fold(cohort)


def test_copied_folds_table_supplies_every_repeat():
    original_result = resolve_table(repeats=3)
    original_result.save()
    paths.get_ledger_path("a").unlink()
    expected = original_result.plan.cohorts["a"]
    actual = resolve_table(repeats=3, seed=7).plan.cohorts["a"]
    assert actual.folds == expected.folds
    assert actual.repeats == expected.repeats
    assert "has 3 repeats. The rest are drawn." in resolve_table(repeats=4).cohort_messages["a"][0]
