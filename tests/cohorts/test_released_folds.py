"""The folds that earlier releases saved are kept."""

import shutil

import pytest

from brainsweep.utils import paths
from brainsweep.utils.files import read_json, read_tsv
from tests.cohorts.support import AGE_TASK, resolve_table
from tests.released import RELEASED_DIRECTORY


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_released_folds_and_batches_are_kept(release):
    tasks = {"age": AGE_TASK}  # the releases also stratified by sex, so a new draw differs
    newly_drawn_folds = resolve_table(tasks=tasks).plan.cohorts["a"].folds
    shutil.copytree(RELEASED_DIRECTORY / f"folds-{release}", paths.get_folds_path("a").parent)
    expected_folds = {row["subject"]: int(row["fold"]) for row in read_tsv(paths.get_folds_path("a"))}
    expected_batches = read_json(paths.get_ledger_path("a"))["batches"]
    assert newly_drawn_folds != expected_folds

    planning_result = resolve_table(tasks=tasks)
    planning_result.save()
    assert planning_result.plan.cohorts["a"].folds == expected_folds
    assert read_json(paths.get_ledger_path("a"))["batches"].items() >= expected_batches.items()
