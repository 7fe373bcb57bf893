"""Tests of inferred and declared column types."""

import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import ROW_COUNT, encode_table_features, resolve_task, run_check, write_cohort


@pytest.mark.parametrize(
    ("column", "cohort", "expected_type"),
    [
        ("education", {}, "numeric"),
        ("hospital_days", {}, "numeric"),
        ("family_income", {}, "numeric"),
        ("race", {"column_types": {"Race": "categorical"}}, "categorical"),
        ("site", {}, "categorical"),
        ("Centre ID", {}, "categorical"),
        ("wave", {"split_by": "wave"}, "categorical"),
        ("batch", {}, "categorical"),
        ("UK Biobank assessment centre | Instance 2", {}, "categorical"),
        ("distance_to_site_km", {}, "numeric"),
        ("site", {"column_types": {"site": "numeric"}}, "numeric"),
    ],
)
def test_whole_numbers_have_one_type(column, cohort, expected_type):
    write_cohort("a", **{column: [1, 2, 3, 4]})
    result = resolve_task({"adjust": [column]}, a=cohort)
    expected_width = 1 if expected_type == "numeric" else 4
    assert result.plan.cohorts["a"].column_types[column.lower()] == expected_type
    assert encode_table_features(result).shape == (ROW_COUNT, expected_width)


@pytest.mark.parametrize(
    ("task", "column_types", "message"),
    [
        ({}, {"sex": "numeric"}, "must hold numbers, not 'F'"),
        ({}, {"sexx": "numeric"}, "Did you mean 'sex'"),
        ({}, {"age": "categorical"}, "makes its target 'age' categorical"),
        ({"harmonise": "wave"}, {"wave": "numeric"}, "`harmonise` needs categories"),
    ],
)
def test_contradictory_column_types_are_refused(task, column_types, message):
    write_cohort("a", sex=["F", "M"], wave=[1, 2])
    with pytest.raises(UserError, match=message):
        resolve_task(task, a={"column_types": column_types})


@pytest.mark.parametrize("text_count", [1, 16])
def test_text_among_measurements_does_not_make_categories(text_count):
    write_cohort("a", dose=[*["not done"] * text_count, *range(8)])
    with pytest.raises(UserError, match="must hold numbers, not 'not done'"):
        resolve_task({"adjust": "dose"})


def test_external_cohort_inherits_declared_types():
    write_cohort("a", race=[1, 2, 3])
    write_cohort("b", race=[1, 2, 3])
    training_cohort = {"column_types": {"race": "categorical"}}
    assert resolve_task({}, a=training_cohort, b={}).plan.cohorts["b"].column_types["race"] == "categorical"
    with pytest.raises(UserError, match="Give it one type"):
        resolve_task({}, a=training_cohort, b={"column_types": {"race": "numeric"}})


def test_measurements_with_site_word_stay_numeric():
    write_cohort("a", site_travel=range(ROW_COUNT), scanner_drift=[0.5, 1.5], site_rating=range(8))
    column_types = resolve_task({"target": "site_rating"}).plan.cohorts["a"].column_types
    assert {column_types[name] for name in ("site_travel", "scanner_drift", "site_rating")} == {"numeric"}


def test_check_prints_column_types():
    write_cohort("a", site=[1, 2, 3], education=[8, 12, 16])
    study_text = "cohorts: {a: {table: a.csv}}\ntasks: {t: {cohort: a, target: age, kind: regression}}\n"
    output = run_check(study_text, expect_success=False)  # the image is an empty file
    assert "numeric: age, education\n  categorical: site\n" in output
