"""The features of a cohort that is external to several training cohorts."""

import numpy as np
import pytest

import brainsweep
from brainsweep.execution.jobs.encoding import list_encoding_jobs
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_text
from tests.studies import SmallStudy, run_jobs


def test_features_of_a_shared_external_cohort_need_the_training_cohort(working_directory, tiny_dinov3):
    study = SmallStudy(working_directory, tiny_dinov3, subject_count=8)
    for seed in range(100, 108):
        study.add_subject(f"o{seed}", seed, cohort="other")
    study.add_subject("x", 200, cohort="pilot")
    task = {"target": "age", "kind": "regression", "external": ["pilot"]}
    study.settings |= {"folds": 2, "tasks": {name: task | {"cohort": name} for name in ("main", "other")}}
    planning_result = study.resolve_plan()
    planning_result.save()
    for cohort in ("main", "other"):
        run_jobs(planning_result.plan, *list_encoding_jobs(planning_result.plan, cohort, "mvr", "P2", "pilot"))
    write_text(paths.INDEX_PATH, "")

    results = brainsweep.Results("results")
    with pytest.raises(UserError, match=r"external to main and other.*trained_on"):
        results.features("pilot", "mvr", "P2", fold=0)
    for cohort in ("main", "other"):
        expected = store.load_arrays(paths.get_features_path(cohort, "mvr", "P2", "pilot", "fold-0", "x_T1w"))
        actual = results.features("pilot", "mvr", "P2", fold=0, trained_on=cohort)
        np.testing.assert_array_equal(actual.loc["x"], expected["features"].ravel())
