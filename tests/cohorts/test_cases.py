"""Tests of which visits become a task's cases, and of the exclusions that are errors."""

import numpy as np
import pandas as pd
import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, VISITS_TABLE, get_cohort_cases, resolve_table

SURVIVAL_TASK = {"cohort": "a", "target": "death", "kind": "survival", "event": "status"}


def create_clinical_table():
    """Return 24 subjects whose times are in `death` or in `follow_up`, by their `status`."""
    table = pd.DataFrame({"subject": range(24), "image": "scan.nii", "status": ["Dead", "Alive"] * 12})
    times = pd.Series(100.0 + 10 * np.arange(24))
    return table.assign(death=times.where(table.status == "Dead"), follow_up=times.where(table.status == "Alive"))


def resolve_cases(table, task, cohort=None):
    """Return the cases of `task` in a DataFrame."""
    return get_cohort_cases(resolve_table(table.to_csv(index=False), cohort, tasks={"t": task})).cases


def test_task_uses_first_complete_visit_or_all_visits():
    tasks = {"first": AGE_TASK | {"modalities": ["t1w", "FLAIR"]}, "all": AGE_TASK | {"visits": "all"}}
    result = resolve_table(VISITS_TABLE, tasks=tasks)
    first_visits = get_cohort_cases(result, task="first")
    assert [case.truth for case in first_visits.cases] == [70, 61, 62, 63, 64, 65]
    assert first_visits.cases[1].scans == ["s1_v2_T1w", "s1_v2_FLAIR"]
    later_visits = [f"s{index} (v10)" for index in range(1, 6)]
    assert first_visits.exclusions == {"no FLAIR": ["s0 (v2)"], "an earlier visit": later_visits}
    assert len(get_cohort_cases(result, task="all").cases) == 12


def test_rows_of_one_visit_must_agree_on_target():
    with pytest.raises(UserError, match="one visit of s1, but disagree on 'age'"):
        resolve_table(VISITS_TABLE.replace("FLAIR,6.nii,61", "FLAIR,6.nii,16"), tasks={"age": AGE_TASK})


def test_two_visits_cannot_share_one_image():
    with pytest.raises(UserError, match="for 2 visits of s0"):
        resolve_table(VISITS_TABLE.replace("7.nii", "6.nii"), tasks={"age": AGE_TASK | {"visits": "all"}})


def test_censored_at_supplies_times_of_censored_subjects_only():
    table = create_clinical_table()
    table.loc[[0, 2], "follow_up"] = 5
    table.loc[2, "death"] = None
    truths = {case.subject: case.truth for case in resolve_cases(table, SURVIVAL_TASK | {"censored_at": "follow_up"})}
    assert truths["0"] == 100
    assert truths["1"] == "110.0+"
    assert "2" not in truths
    assert len(truths) == 23


def test_censored_at_column_cannot_be_model_input():
    with pytest.raises(UserError, match="reads 'follow_up', which task 't' is to predict"):
        resolve_table(
            create_clinical_table().assign(follow_up=np.arange(24) + 50).to_csv(index=False),
            tasks={"t": SURVIVAL_TASK | {"censored_at": "follow_up"}},
            methods={"features": {"table": "a.csv", "columns": ["follow_up"]}},
        )


@pytest.mark.parametrize(("timed_rows", "message"), [([], "12 of the 12 censored"), ([1, 3], "10 of the 12 censored")])
def test_survival_task_cannot_lose_censored_subjects(timed_rows, message):
    table = create_clinical_table()
    table.loc[timed_rows, "death"] = 50
    with pytest.raises(UserError, match=f"{message}.*`censored_at`"):
        resolve_cases(table, SURVIVAL_TASK)


def test_blank_event_cannot_remove_censored_subjects():
    table = create_clinical_table()
    table = table.assign(death=table.death.fillna(table.follow_up), status=["1", ""] * 12)
    with pytest.raises(UserError, match="no censored subject"):
        resolve_cases(table, SURVIVAL_TASK)
    assert len(resolve_cases(table, SURVIVAL_TASK, {"recode": {"status": {"": "censored"}}})) == 24


def test_missing_targets_cannot_remove_group():
    task = AGE_TASK | {"target": "follow_up", "train_on": {"status": ["Alive"]}}
    with pytest.raises(UserError, match=r"the group 'Dead'.* 12 subjects have no follow_up"):
        resolve_cases(create_clinical_table(), task)


def test_group_too_small_for_estimate_may_be_lost():
    table = create_clinical_table().assign(age=np.arange(24.0))
    table.loc[0, ["status", "age"]] = ["unsure", np.nan]
    assert len(resolve_cases(table, AGE_TASK | {"train_on": {"status": ["Alive"]}})) == 23


def test_missing_scans_cannot_remove_class():
    table = create_clinical_table().assign(dx=["CN", "MCI", "AD"] * 8, modality=["T1w", "T1w", "FLAIR"] * 8)
    with pytest.raises(UserError, match=r"the class 'AD'.* 8 subjects have no T1w"):
        resolve_cases(table, {"cohort": "a", "target": "dx", "kind": "classification"})


def test_excluded_subjects_are_counted_once():
    text = VISITS_TABLE + "s6,v2,FLAIR,6.nii,50\ns6,v10,FLAIR,7.nii,51\n"
    text += "s7,v2,T1w,6.nii,15\ns7,v10,T1w,7.nii,16\ns1,v1,T1w,6.nii,15\n"
    result = resolve_table(text, {"where": {"age": {"min": 20}}}, tasks={"t": AGE_TASK})
    assert result.plan.cohorts["a"].excluded_subjects == {"`where: age`": ["s7"]}
    assert get_cohort_cases(result).excluded_subjects == {"no T1w": ["s6"]}
    assert len(get_cohort_cases(result).exclusions["an earlier visit"]) == 6
