"""Tests of a cohort's `missing` and `recode`, in the study and in its saved models."""

import re
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

import brainsweep
from brainsweep.cohorts.variables import Variable
from brainsweep.inference.visits import load_visits_from_table
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import (
    AGE_TASK,
    CLEAN_TABLE,
    add_column,
    encode_table_features,
    get_cohort_cases,
    read_table_features,
    resolve_study_file,
    resolve_table,
    resolve_task,
    run_check,
    save_blank_scans,
    write_cohort,
)
from tests.studies import SmallStudy

DIAGNOSIS_TASK = {"cohort": "a", "target": "dx", "kind": "classification"}
CODED_IQ_TABLE = add_column("iq", [-7, *range(90, 101)])


def test_rows_without_label_are_counted_and_still_preprocessed():
    text = CLEAN_TABLE.replace("23.5", "n/a").replace("26.5", "-9999.0")
    result = resolve_table(text, {"missing": ["-9999"]})
    assert get_cohort_cases(result, task="age").exclusions == {"no age": ["001", "002"]}
    assert len(result.plan.cohorts["a"].scans) == 12
    assert len(get_cohort_cases(result, task="sex").cases) == 12


@pytest.mark.parametrize(
    "values",
    [
        (1, 2, -9999),
        (1, 2, "-9999.0"),
        (0, 1, 9),
        (1, 2, 99),
        (1, 2, -1),
        (0, 1, 888),
        ("AD", "CN", -4),
        ("a", "b", "?"),
    ],
)
def test_missing_code_does_not_become_class(values):
    *class_names, code = map(str, values)
    text = add_column("dx", values * 4)
    with pytest.raises(UserError, match=re.escape(f'add `missing: {{dx: ["{code}"]}}`')):
        resolve_table(text, tasks={"t": DIAGNOSIS_TASK})
    plan = resolve_table(text, {"missing": {"dx": [code]}}, tasks={"t": DIAGNOSIS_TASK}).plan
    assert plan.tasks["t"].classes == class_names

    explicit_task = DIAGNOSIS_TASK | {"classes": {f"class {value}": [str(value)] for value in values}}
    assert len(resolve_table(text, tasks={"t": explicit_task}).plan.tasks["t"].classes) == 3


@pytest.mark.parametrize("values", [(-1, 1), (-1, 0, 1), (6, 7, 9), ("+", "-")])
def test_ordinary_classes_are_not_taken_for_missing_codes(values):
    text = add_column("dx", (values * 6)[:12])
    classes = resolve_table(text, tasks={"t": DIAGNOSIS_TASK}).plan.tasks["t"].classes
    assert set(classes) == set(map(str, values))


def test_code_for_one_column_leaves_other_columns_and_check_reports_removals():
    save_blank_scans(*(f"{index}.nii" for index in range(12)))
    rows = "".join(f"s{index},{index}.nii,{index + 5},{9 if index < 2 else 0}\n" for index in range(12))
    Path("a.csv").write_text(f"subject,image,age,APOE\n{rows}")
    template = "cohorts: {a: {table: a.csv, missing: %s}}\ntasks: {age: {cohort: a, target: age, kind: regression}}\n"

    output = run_check(template % "[9]")
    assert "`missing` removed 9 from 'age' in 1 rows: s4" in output
    assert "`missing` removed 9 from 'apoe' in 2 rows: s0, s1" in output
    assert "from 'apoe' in 2 rows" in run_check(template % "{Apoe: 9}")
    assert 9 in [case.truth for case in resolve_study_file().tasks["age"].cohorts["a"].cases]
    assert "Did you mean 'apoe'" in run_check(template % "{apo: [9]}", expect_success=False)


@pytest.mark.parametrize("missing", [["-7"], {"IQ": ["-7"]}])
def test_variables_apply_missing_codes_to_new_table(missing):
    result = resolve_table(CODED_IQ_TABLE, {"missing": missing}, tasks={"t": AGE_TASK | {"confounds": "iq"}})
    variables = read_table_features(result, "confounds").variables
    Path("new.csv").write_text("iq\n-7.0\n95\n")
    coded_visit, measured_visit = load_visits_from_table(Path("new.csv"), [], variables)
    assert coded_visit.values == {"iq": None}
    assert coded_visit.warnings == ["it has no iq"]
    assert measured_visit.values == {"iq": 95}


def test_variable_without_codes_refuses_common_code_in_single_row():
    Path("new.csv").write_text("iq\n-9999\n")
    with pytest.raises(UserError, match="holds -9999 on line 2"):
        load_visits_from_table(Path("new.csv"), [], [Variable(column="iq", is_numeric=True)])


def test_missing_code_is_refused_as_feature():
    methods = {"features": {"table": "a.csv", "columns": ["iq"]}}
    with pytest.raises(UserError, match=r"Line 2 of a\.csv has no number in iq"):
        resolve_table(CODED_IQ_TABLE, {"missing": ["-7"]}, methods=methods)


def test_exported_model_applies_missing_codes_of_study(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    for row in study.tables["main"]:
        row["iq"] = 80 + 3 * row["age"]
    study.tables["main"][0]["iq"] = -9999
    study.settings["cohorts"]["main"]["missing"] = [-9999]
    study.settings["tasks"] = {"age": AGE_TASK | {"cohort": "main"}}
    study.settings["methods"] = {"covariates": {"columns": ["iq"]}}
    study.run_in_process(tmp_path)

    model_directory = tmp_path / paths.get_model_description_path("age", "covariates", "none", "linear").parent
    Path("new.csv").write_text("iq\n-9999\n")
    (prediction,) = brainsweep.predict(model_directory, table="new.csv")
    assert 20 < prediction["prediction"] < 26
    assert prediction["qc"] == "flagged"
    assert prediction["reason"] == "it has no iq"


def test_recode_replaces_each_cell_once_and_before_where():
    write_cohort("a", dose=["1", "2.0", "", "Unknown"])
    recode = {"Dose": {"1": "2", "2": "1", "": "0", "unknown": None}}
    doses = encode_table_features(resolve_task({"adjust": "dose"}, a={"recode": recode}))[:4, 0]
    assert doses.tolist() == pytest.approx([2, 1, 0, np.nan], nan_ok=True)
    result = resolve_task({}, a={"recode": recode, "where": {"dose": ["0"]}})
    assert min(result.plan.cohorts["a"].folds) == "a02"


def test_recode_refuses_two_replacements_of_one_value():
    write_cohort("a", dose=["1", "2"])
    with pytest.raises(ValidationError, match="two replacements"):
        resolve_task({}, a={"recode": {"dose": {"x": "1", "X": "2"}}})
