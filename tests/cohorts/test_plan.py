"""Tests of the names under which a plan is stored. They enter cache keys, so a change would recompute results."""

import json

from brainsweep.cohorts.plan import Plan
from brainsweep.utils import paths
from tests.cohorts.support import AGE_TASK, resolve_table


def test_saved_plan_loads_unchanged():
    result = resolve_table(cohort={"exclude": ["003"], "stratify": ["age"]}, tasks={"age": AGE_TASK})
    result.save()
    assert Plan.load() == result.plan


def test_saved_plan_uses_stored_field_names():
    resolve_table(tasks={"age": AGE_TASK}).save()
    plan = json.loads(paths.PLAN_PATH.read_text())
    cohort = plan["cohorts"]["a"]
    task = plan["tasks"]["age"]

    assert list(plan) == ["study", "cohorts", "tasks", "levels", "stamps", "corpus_samples"]
    assert {"left_out", "simulates", "unsampled"} <= cohort.keys()
    assert {"stamp", "person", "alias", "original"} <= cohort["scans"]["000_T1w"].keys()
    assert list(task) == ["modalities", "classes", "others", "cohorts", "labels", "adjusted_volumes"]
    assert list(task["cohorts"]["a"]) == ["cases", "left_out", "excluded_subjects", "site_columns", "warnings"]
    assert list(task["cohorts"]["a"]["cases"][0]) == [
        "subject",
        "session",
        "scans",
        "truth",
        "stamp",
        "group",
        "stratum",
    ]
    assert {"numeric", "missing"} <= task["labels"][0].keys()


def test_variable_encoding_uses_stored_field_names():
    (target,) = resolve_table().plan.tasks["age"].label_variables
    assert target.get_encoding() == {"column": "age", "numeric": True, "categories": [], "drop_first": False}
