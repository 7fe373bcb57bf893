"""Tests of joining further tables by subject, by session and by nearest date."""

from pathlib import Path

import pandas as pd
import pytest
from pydantic import ValidationError

from brainsweep.cohorts.plan import Plan
from brainsweep.execution.graph import JobGraph
from brainsweep.utils.errors import UserError
from tests.cohorts.support import (
    AGE_TASK,
    CLEAN_TABLE,
    SEX_TASK,
    VISITS_TABLE,
    add_column,
    get_cohort_cases,
    read_table_features,
    resolve_table,
)

DATED_TABLE = add_column("date", ["2020-06-15"] * 12)
DATE_JOIN = {"dates": {"scan": "date", "table": "date"}, "within_days": 30}
SCORE_TASK = {"cohort": "a", "target": "score", "kind": "regression", "visits": "all"}
OTHER_LINES = [f"sub-{index},2020-06-10,{20 + index}" for index in range(1, 12)]  # of every subject except 000


def resolve_join(lines, join=DATE_JOIN, header="subject,date,score", text=DATED_TABLE, cohort=None, **settings):
    """Resolve a study in which a table of `header` and `lines` is joined to the cohort's table `text`."""
    Path("b.csv").write_text("\n".join([header, *lines]))
    cohort = {"join": [{"table": "b.csv"} | join]} | (cohort or {})
    return resolve_table(text, cohort, **{"tasks": {"score": SCORE_TASK}} | settings)


def get_scores(result):
    """Return each subject's true value in the task `score`."""
    return {case.subject: case.truth for case in get_cohort_cases(result, task="score").cases}


@pytest.mark.parametrize(
    ("assessments", "expected_score"),
    [
        (["2020-06-01,1", "2020-06-20,2", "2021-06-15,3"], 2),
        (["2020-06-20,2", "2020-06-10,1"], 1),  # a tie
        (["2020-07-15,4"], 4),
        (["2020-07-16,4"], None),
        (["2020-06-15,", "2020-06-16,-4", "2020-06-20,5"], 5),
        (["-4,1", ",2", "2020-06-20,5", "2020-06-20 10:00,5.0"], 5),
        (["2020-06-20,5", "2019-01-01,1", "2019-01-01,2"], 5),
    ],
)
def test_scan_takes_nearest_row_with_value(assessments, expected_score):
    lines = [f"0,{assessment}" for assessment in assessments] + OTHER_LINES
    for ordered_lines in (lines, lines[::-1]):
        scores = get_scores(resolve_join(ordered_lines, cohort={"missing": ["-4"]}))
        assert scores.get("000") == expected_score
        assert scores["011"] == 31


def test_join_reports_matched_and_unmatched_visits():
    result = resolve_join(["0,2020-06-05,1", "0,2020-06-25,2", "1,2021-01-01,3", "1,,4", *OTHER_LINES[2:]])
    assert result.cohort_messages["a"] == [
        "`join` matched 10 of 12 visits to b.csv by nearest date (dates), a median of 5 days apart and at most 10",
        "  1 have no values for their subject: 002",
        "  1 have no date, or no row within 30 days: 001",
        "  1 lie midway between two rows, and take the earlier: 000",
        "  1 of its rows have no date, and are not used: line 5",
    ]


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        (
            [*OTHER_LINES, "1,2020-06-10,9"],
            {},
            "Lines 2 and 13 of b.csv are of one subject on one day, and disagree on",
        ),
        ([*OTHER_LINES, "1,2020-06-11,9"], {"join": {"columns": "score"}}, "disagree on 'score'. Give `dates`"),
        ([*OTHER_LINES, "0,2020-06-10,ten"], {}, "'score' of b.csv must hold numbers, not 'ten' on line 13"),
        (
            OTHER_LINES,
            {"header": "subject,date,age"},
            "Line 3 of a.csv has '23.5' in 'age', and line 2 of b.csv has '21'",
        ),
        (OTHER_LINES, {"header": "PTID,date,score"}, "as `subject: PTID`"),
        (["P1,2020-06-10,1"], {}, "no subject of a.csv, such as 000. It has them for P1"),
        ([*OTHER_LINES, ",2020-06-15,1"], {}, "Line 13 of b.csv has no subject"),
        (["1,06/07/2020,1"], {}, "may be day-first or month-first"),
        (["1,43997,1"], {}, "The scans have dates, and b.csv has days from entry"),
        (["1,2010-06-10,1"], {}, "No visit of a.csv matches"),
    ],
)
def test_ambiguous_join_is_refused(lines, settings, message):
    with pytest.raises(UserError, match=message):
        resolve_join(lines, **settings)


@pytest.mark.parametrize(
    ("limit", "expected_score"), [({}, None), ({"within_days": 200}, 4), ({"within_days": None}, 4)]
)
def test_within_days_defaults_to_180_and_survives_saving(limit, expected_score):
    result = resolve_join(["0,2020-12-13,4", *OTHER_LINES], {"dates": DATE_JOIN["dates"]} | limit)
    assert get_scores(result).get("000") == expected_score
    assert Plan.model_validate_json(result.plan.model_dump_json()).study == result.plan.study


def test_within_days_requires_dates():
    with pytest.raises(ValidationError, match="`within_days` needs `dates`"):
        resolve_join(OTHER_LINES, {"within_days": 3})


def test_prefix_keeps_both_columns_of_one_name():
    tasks = {"score": SCORE_TASK | {"target": "clinic_age"}, "age": AGE_TASK}
    result = resolve_join(OTHER_LINES, DATE_JOIN | {"prefix": "clinic_"}, "subject,date,age", tasks=tasks)
    assert get_scores(result)["001"] == 21
    assert get_cohort_cases(result, task="age").cases[1].truth == 23.5


def test_repeated_rows_fill_blanks_and_shared_column_may_agree():
    lines = []
    for index in range(12):
        lines += [f"{index},{'fm'[index % 2]},", f"{index},,{index}"]
    scores = get_scores(resolve_join(lines, {}, "participant_id,sex,score"))
    assert scores == {f"{index:03}": index for index in range(12)}


def test_rows_match_by_session_if_both_tables_have_sessions():
    lines = [f"s{index},ses-V{visit:02},{index + 10 * visit}" for index in range(6) for visit in (10, 2)]
    cases = get_cohort_cases(resolve_join(lines, {}, "subject,session,score", VISITS_TABLE), task="score").cases
    assert [(case.session, case.truth) for case in cases[:3]] == [("v2", 20), ("v10", 100), ("v2", 21)]


def test_names_that_cohort_distinguishes_are_matched_exactly():
    lines = [f"{index:03},{index}" for index in range(12)] + ["7,12"]
    text = CLEAN_TABLE + "7,scan.nii,50,F"
    scores = get_scores(resolve_join(lines, {}, "subject,score", text, different_people=[["a/7", "a/007"]]))
    assert scores["007"] == 7
    assert scores["7"] == 12


def test_each_file_has_its_own_decimal_mark():
    text = add_column("size", [f"1.{index:03}" for index in range(12)])
    tasks = {"score": SCORE_TASK, "size": SCORE_TASK | {"target": "size"}}
    lines = [f"{index};{index},5" for index in range(12)]
    assert get_scores(resolve_join(lines, {}, "subject;score", text, tasks=tasks))["003"] == 3.5


def test_workbook_with_custom_column_names_is_joined():
    subjects = [f"P-{index}" for index in range(12)]
    pd.DataFrame({"ID": subjects, "seen": pd.Timestamp("2020-06-01 08:00"), "score": range(12)}).to_excel("b.xlsx")
    join = {
        "table": "b.xlsx",
        "subject": {"column": "ID", "pattern": r"\d+"},
        "dates": {"scan": "date", "table": "seen"},
    }
    assert get_scores(resolve_join([], join))["004"] == 4


def test_joined_columns_work_in_where_missing_and_confounds():
    lines = ["0,0,drop,0.0", "1,1,keep,9"] + [f"{index},{index},keep,{index / 100}" for index in range(2, 12)]
    cohort = {"where": {"qc": "keep"}, "missing": {"dose": ["9"]}}
    tasks = {"score": SCORE_TASK | {"confounds": "dose"}}
    result = resolve_join(lines, {}, "subject,score,qc,dose", cohort=cohort, tasks=tasks)
    doses = read_table_features(result, "confounds", task="score").values["a"]
    assert "000" not in get_scores(result)
    assert doses["001_T1w"] == [None]
    assert doses["002_T1w"] == [0.02]


def test_edit_of_joined_table_changes_only_keys_of_jobs_that_use_it():
    def compute_job_keys(lines):
        resolve_join(lines, tasks={"score": SCORE_TASK, "sex": SEX_TASK}, methods=["voxels"]).save()
        graph = JobGraph(Plan.load())
        return {job: graph.get_key(job) for job in graph.list_jobs()}

    original_keys = compute_job_keys(OTHER_LINES)
    assert compute_job_keys([*OTHER_LINES[::-1], "1,2010-01-01,7", "99,2020-06-15,7"]) == original_keys

    edited_keys = compute_job_keys(["1,2020-06-10,22", *OTHER_LINES[1:]])
    changed_jobs = [job for job, key in edited_keys.items() if key != original_keys[job]]
    assert {job.task for job in changed_jobs if hasattr(job, "task")} == {"score"}
    assert {type(job).__module__.rpartition(".")[2] for job in changed_jobs} <= {"models", "reports"}
