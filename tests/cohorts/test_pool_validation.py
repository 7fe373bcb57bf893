"""Tests of the comparison of a pool's members."""

import numpy as np
import pandas as pd
import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import ROW_COUNT, extract_setting, get_cohort_cases, resolve_pool, write_cohort

CLASSIFICATION_TASK = {"target": "x", "kind": "classification"}


@pytest.mark.parametrize("task", [{"adjust": "x"}, {"confounds": "x"}, {"train_on": {"x": ["M"]}}, CLASSIFICATION_TASK])
def test_member_spelling_is_refused_with_working_recode_line(task):
    write_cohort("b", x=["M", "F"])
    write_cohort("c", x=["male", "F"])
    with pytest.raises(UserError, match="to the cohort 'c'") as exception_info:
        resolve_pool(task)
    suggested_setting = extract_setting(exception_info)
    assert suggested_setting == {"recode": {"x": {"male": "m"}}}
    assert not get_cohort_cases(resolve_pool(task, c=suggested_setting)).warnings
    assert not get_cohort_cases(resolve_pool(task, c={"recode": {"x": {"male": "male"}}})).warnings


@pytest.mark.parametrize(
    ("column", "first_values", "second_values", "message"),
    [
        ("sex", [0, 1], [1, 2], r"recode: \{sex: \{1: \?, 2: \?\}\}"),
        ("sex", ["M", "F"], [1, 2], r"recode: \{sex: \{1: \?, 2: \?\}\}"),
        ("education", range(8, 20), range(96, 240, 12), "Convert them to one unit"),
        ("age", range(40, 64), range(480, 768, 12), "Convert them to one unit"),
        ("mmse", [99, *range(20, 31)], [99, *range(20, 31)], "holds 99 in 'c'"),
    ],
)
def test_member_codes_and_units_are_refused(column, first_values, second_values, message):
    write_cohort("b", **{column: first_values})
    write_cohort("c", **{column: second_values})
    task = {} if column == "age" else {"adjust": column}  # age is already the target
    with pytest.raises(UserError, match=message):
        resolve_pool(task, b={"missing": ["99"]})


def test_member_feature_units_are_refused():
    write_cohort("b")
    write_cohort("c")
    subjects = [f"{member}-{member}{index:02}" for member in ("b", "c") for index in range(ROW_COUNT)]
    volumes = np.outer([1000, 1], np.linspace(3, 5, ROW_COUNT)).ravel()
    pd.DataFrame({"subject": subjects, "volume": volumes}).to_csv("features.csv", index=False)
    with pytest.raises(UserError, match=r"The feature 'volume'.*Convert them to one unit"):
        resolve_pool({}, {"features": {"table": "features.csv"}})


def test_members_from_different_populations_give_warnings():
    write_cohort("b", x=["CN"], country=["France", "Spain"])
    write_cohort("c", x=["AD", "MCI"], country=["Peru", "Chile"], age=np.linspace(3, 6, ROW_COUNT))
    result = resolve_pool(CLASSIFICATION_TASK | {"adjust": ["country", "age"]})
    country_warning, age_warning = get_cohort_cases(result).warnings
    assert "'peru'" in country_warning
    assert "Check that the units agree" in age_warning


def test_classes_may_list_both_spellings():
    write_cohort("b", x=["M", "F"])
    write_cohort("c", x=["male", "female"])
    result = resolve_pool(CLASSIFICATION_TASK | {"classes": {"men": ["M", "male"], "women": "other"}})
    assert [case.truth for case in get_cohort_cases(result).cases] == ["men", "women"] * ROW_COUNT


def test_members_may_spell_events_differently_but_not_code_them_differently():
    task = {"kind": "survival", "event": "status"}
    write_cohort("b", status=["dead", "alive"])
    write_cohort("c", status=[1, 0])
    assert not get_cohort_cases(resolve_pool(task)).warnings
    write_cohort("b", status=[2, 1])
    with pytest.raises(UserError, match="The column 'status' of the pool"):
        resolve_pool(task | {"event_values": "1"})
