"""Tests of the validation of an external cohort's columns against the training cohort's."""

import numpy as np
import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import (
    ROW_COUNT,
    encode_table_features,
    extract_setting,
    get_cohort_cases,
    resolve_task,
    write_cohort,
)


def resolve_external_cases(task, **cohorts):
    """Return the CohortCases of the external cohort `b`. The arguments are as in `resolve_task`."""
    return get_cohort_cases(resolve_task(task, **{"b": {}} | cohorts), "b")


@pytest.mark.parametrize(("column", "code"), [("months", 99), ("follow_up", 99), ("status", 3)])
def test_external_survival_columns_are_checked_for_missing_codes(column, code):
    columns = {"months": [5, 12, 30, 140], "follow_up": [20, 40, 60, 150], "status": [1, 2, 2, 1]}
    write_cohort("a", **columns)
    write_cohort("b", **columns | {column: [code, *columns[column]]})
    task = {"kind": "survival", "target": "months", "censored_at": "follow_up", "event": "status", "event_values": "1"}
    training_cohort = {"missing": {column: [str(code)]}}
    with pytest.raises(UserError, match=f"'{column}' of the external cohort 'b' holds {code}") as exception_info:
        resolve_external_cases(task, a=training_cohort)
    corrected_cases = resolve_external_cases(task, a=training_cohort, b=extract_setting(exception_info)).cases
    assert corrected_cases != resolve_external_cases(task).cases


def test_other_class_does_not_take_new_external_value():
    write_cohort("a", dx=["CN", "MCI", "AD"])
    write_cohort("b", dx=["CN", "LMCI", "AD"])
    task = {"target": "dx", "kind": "classification", "classes": {"well": "other", "ill": ["AD", "MCI"]}}
    with pytest.raises(UserError, match=r"'lmci'.* in the class 'well'") as exception_info:
        resolve_external_cases(task)
    assert resolve_external_cases(task, b=extract_setting(exception_info)).cases[1].truth == "ill"
    assert resolve_external_cases(task, b={"recode": {"dx": {"LMCI": "LMCI"}}}).cases[1].truth == "well"


@pytest.mark.parametrize("ages", [np.linspace(3, 6, ROW_COUNT), np.linspace(0.01, 0.1, ROW_COUNT)])
def test_external_cohort_of_children_gives_warning(ages):
    write_cohort("a")
    write_cohort("b", age=ages)
    (warning,) = resolve_external_cases({}).warnings
    assert "Check that the units agree" in warning


@pytest.mark.parametrize(("key", "method"), [("adjust", "+adjust"), ("confounds", "confounds")])
def test_external_spelling_is_refused_with_working_recode_line(key, method):
    write_cohort("a", sex=["M", "F"])
    write_cohort("b", sex=["male", "Female", "M", "F"])
    with pytest.raises(UserError, match="'female', 'male', which the training cohort lacks") as exception_info:
        resolve_external_cases({key: "sex"})
    result = resolve_task({key: "sex"}, b=extract_setting(exception_info))
    assert np.array_equal(encode_table_features(result, method, "b"), encode_table_features(result, method, "a"))


@pytest.mark.parametrize(
    ("training_values", "external_values", "message"),
    [
        (["M", "F"], [1, 2], r"recode: \{x: \{1: \?, 2: \?\}\}"),
        (["M", "F"], ["m", "w"], r"recode: \{x: \{w: \?\}\}"),
        ([0, 1], [1, 2], "the training cohort holds 0 and 1"),
        ([0, 1], [1, 2, 1, 2, 9], "the training cohort holds 0 and 1"),
        ([0, 1], [0, 1, 0, 1, 9], r"recode: \{x: \{9: \?\}\}"),
        ([0, 1], ["M", "F"], "must hold numbers"),
        (np.linspace(1.2e6, 1.8e6, 12), np.linspace(1200, 1800, 12), "Convert it to the training cohort's unit"),
    ],
)
def test_external_codes_and_units_are_refused(training_values, external_values, message):
    write_cohort("a", x=training_values)
    write_cohort("b", x=external_values)
    with pytest.raises(UserError, match=message):
        resolve_external_cases({"adjust": "x"})


def test_new_external_category_gives_warning():
    write_cohort("a", race=["white", "black", "other"], sex=["M", "F"])
    write_cohort("b", race=["white", "black", "asian"], sex=["M", "X"])
    cohort_cases = resolve_external_cases({"adjust": ["race", "sex"]}, b={"recode": {"sex": {"X": "X"}}})
    race_warning, sex_warning = cohort_cases.warnings
    assert "'asian'" in race_warning
    assert "'x'" in sex_warning


def test_external_target_is_checked_for_unit_and_missing_codes():
    write_cohort("a", mmse=[99, *range(20, 31)])
    write_cohort("b", mmse=[99, *range(20, 31)], age=np.linspace(240, 800, ROW_COUNT))
    with pytest.raises(UserError, match="'age' of the external cohort 'b' ranges from 240"):
        resolve_external_cases({})
    training_cohort = {"missing": {"mmse": ["99"]}}
    with pytest.raises(UserError, match="99, which means no value in the training cohort") as exception_info:
        resolve_external_cases({"target": "mmse"}, a=training_cohort)
    cases = resolve_external_cases({"target": "mmse"}, a=training_cohort, b=extract_setting(exception_info)).cases
    assert max(case.truth for case in cases) == 30


@pytest.mark.parametrize("ill_values", ["other", "AD"])
@pytest.mark.parametrize(("control_label", "message"), [("Control", "holds 'control'"), ("", "12 rows with no value")])
def test_external_cohort_cannot_lose_class_to_its_spelling(ill_values, control_label, message):
    write_cohort("a", dx=["CN", "AD"])
    write_cohort("b", dx=[control_label, "AD"])
    task = {"target": "dx", "kind": "classification", "classes": {"well": "CN", "ill": ill_values}}
    with pytest.raises(UserError, match=f"nobody in the class 'well'.*{message}"):
        resolve_external_cases(task)
    cases = resolve_external_cases(task, b={"recode": {"dx": {control_label: "CN"}}}).cases
    assert [case.truth for case in cases] == ["well", "ill"] * 12
