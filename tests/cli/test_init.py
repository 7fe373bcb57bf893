"""Tests of the study that `brainsweep init` proposes."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from brainsweep.cli.column_roles import Role, infer_role
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.levels import uses_template
from brainsweep.config.loading import load_study
from tests.cli.support import invoke_command
from tests.cohorts.support import save_blank_scans, write_bids_directory
from tests.studies import REPOSITORY

pytestmark = pytest.mark.usefixtures("working_directory")

STUDY_PATH = Path("study.yaml")
SUBJECT_COUNT = 20
AGES = [20 + index for index in range(SUBJECT_COUNT)]
SCORES = [7 * index % 20 for index in range(SUBJECT_COUNT)]
SEXES = ["F", "M"] * 10
BINARY_FLAGS = [0, 1] * 10


def run_init(source_path):
    """Run `brainsweep init`, and load the study that it wrote."""
    result = invoke_command("init", source_path)
    assert result.exit_code == 0, result.output
    return load_study([STUDY_PATH])


def propose_study(columns):
    """Run `brainsweep init` on a table that has these columns, besides `subject` and `image`."""
    save_blank_scans("scan.nii")
    pd.DataFrame({"subject": range(SUBJECT_COUNT), "image": "scan.nii", **columns}).to_csv("a.csv", index=False)
    return run_init("a.csv")


def get_confounds_by_target(study):
    return {task.target: task.confounds for task in study.tasks.values()}


def test_init_enables_runnable_tasks_and_comments_out_others():
    save_blank_scans("a b/1.nii")
    columns = {
        "Participant_ID": [f"{index:03}" for index in range(SUBJECT_COUNT)],
        "T1": "1.nii",
        "Dx: #1": ["no", "yes"] * 10,
        "Age": np.arange(SUBJECT_COUNT) + 0.5,
        "Rare": [1] + [0] * 19,
    }
    pd.DataFrame(columns).to_excel("a b/My cohort.xlsx", index=False)
    study = run_init("a b/My cohort.xlsx")
    assert {name: (task.target, task.kind, task.confounds) for name, task in study.tasks.items()} == {
        "dx-1": ("dx: #1", "classification", ["age"]),
        "age": ("age", "regression", []),
    }
    assert "  # The class '1' of task 'rare' has 1 subjects" in STUDY_PATH.read_text()


def test_init_does_not_overwrite_existing_study():
    propose_study({"age": AGES})
    STUDY_PATH.write_text("# edited\n")
    assert invoke_command("init", "a.csv").exit_code == 1
    assert STUDY_PATH.read_text() == "# edited\n"


def test_init_on_real_bids_directory_passes_check(data_directory):
    run_init(data_directory / "ds000011")
    assert "10 left out with no scan in the BIDS folder" in invoke_command("check", STUDY_PATH).stdout


def test_init_selects_native_space_scans_of_fmriprep_directory():
    save_blank_scans(*(f"prep/sub-1/anat/sub-1_{space}desc-preproc_T1w.nii.gz" for space in ("", "space-MNI_")))
    assert run_init("prep").cohorts["prep"].entities == {"space": [None], "desc": ["preproc"]}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("age_months", [12 * age for age in AGES]),
        ("age_group", ["young"] * 10 + ["old"] * 10),
        ("born", [2020 - age for age in AGES]),
    ],
)
def test_target_in_another_form_is_not_proposed_as_confound(column, values):
    confounds = get_confounds_by_target(propose_study({"age": AGES, "sex": SEXES, column: values}))
    assert confounds == {"age": ["sex"], "sex": ["age"]}


def test_age_is_not_confound_of_same_quantity_under_another_name():
    study = propose_study({"age": AGES, "sex": SEXES, "maturity": [12 * age for age in AGES]})
    assert get_confounds_by_target(study)["maturity"] == ["sex"]


def test_site_that_determines_label_remains_confound():
    study = propose_study({"dx": BINARY_FLAGS, "site": [1, 2] * 10})
    assert get_confounds_by_target(study)["dx"] == ["site"]


@pytest.mark.parametrize(
    ("time_column", "event_column"), [("months_to_event", "event"), ("OS", "1-dead 0-alive"), ("time", "status")]
)
def test_time_to_event_becomes_survival_task(time_column, event_column):
    study = propose_study({time_column: SCORES, event_column: BINARY_FLAGS, "education_years": AGES})
    tasks = list(study.tasks.values())
    assert {task.target for task in tasks} == {time_column.lower()}
    assert tasks[0].event == event_column


def test_each_time_column_is_paired_with_event_of_same_name():
    study = propose_study(
        {"os_months": SCORES, "pfs_months": AGES, "os_status": BINARY_FLAGS, "pfs_status": [0, 0, 1, 1] * 5}
    )
    assert [task.event for task in study.tasks.values()] == ["os_status", "pfs_status"]


@pytest.mark.parametrize(
    ("event_column", "expected_advice"), [("mgmt_status", "`kind: survival`"), ("censored", "`event_values`")]
)
def test_uncertain_event_gives_advice_instead_of_task(event_column, expected_advice):
    study = propose_study({"os": SCORES, event_column: BINARY_FLAGS})
    assert "os" not in get_confounds_by_target(study)
    assert expected_advice in STUDY_PATH.read_text()


def test_follow_up_column_becomes_censored_at():
    columns = {
        "vital_status": ["Dead", "Alive"] * 10,
        "days_to_death": [age if age % 2 == 0 else "" for age in AGES],
        "days_to_last_follow_up": [age if age % 2 == 1 else "" for age in AGES],
    }
    (task,) = propose_study(columns).tasks.values()
    assert task.target == "days_to_death"
    assert task.censored_at == "days_to_last_follow_up"


def test_guessed_types_of_integer_columns_are_written():
    columns = {
        "age": AGES,
        "sex": BINARY_FLAGS,
        "race": [1, 2, 3, 4] * 5,
        "education, years": [8, 10, 12, 16] * 5,
        "batch": [*range(10)] * 2,
    }
    study = propose_study(columns)
    assert "batch" not in get_confounds_by_target(study)
    expected = {"race": "categorical", "education, years": "numeric", "batch": "categorical"}
    assert study.cohorts["a"].column_types == expected


def repeat(*values):
    """Return a column of `SUBJECT_COUNT` cells that cycles through `values`."""
    return [values[index % len(values)] for index in range(SUBJECT_COUNT)]


def draw_numbers(seed, low, high):
    return np.random.default_rng(seed).uniform(low, high, SUBJECT_COUNT).round(1)


ADNI_COLUMNS = {
    "RID": range(400, 420),
    "COLPROT": repeat("ADNI1", "ADNI2", "ADNI2"),
    "SITE": repeat(2, 11, 23),
    "DX_bl": repeat("CN", "CN", "LMCI", "AD"),
    "DX": repeat("CN", "Dementia"),
    "AGE": draw_numbers(0, 55, 90),
    "PTGENDER": repeat("Male", "Male", "Female", "Female"),
    "PTEDUCAT": repeat(12, 13, 14, 16, 18, 19, 20),
    "PTMARRY": repeat("Married", "Widowed", "Married"),
    "APOE4": repeat(0, 1, 2),
    "ABETA": draw_numbers(1, 300, 1700),
    "AV45": draw_numbers(2, 0.8, 2),
    "FDG": draw_numbers(3, 0.8, 2),
    "FAQ": draw_numbers(4, 0, 30),
    "ADAS13": draw_numbers(5, 0, 50),
    "CDRSB": draw_numbers(6, 0, 9),
    "MMSE": repeat(*range(22, 31)),
    "Hippocampus": draw_numbers(7, 5000, 9000),
    "FLDSTRENG": repeat("1.5 Tesla MRI", "3 Tesla MRI", "3 Tesla MRI"),
    "Years_bl": draw_numbers(8, 0, 5),
}
OASIS_COLUMNS = {
    "M/F": repeat("F", "F", "M", "M"),
    "Age": draw_numbers(0, 60, 96),
    "Educ": repeat(1, 2, 3, 4, 5),
    "SES": repeat(1, 2, 3),
    "MMSE": repeat(*range(22, 31)),
    "CDR": [0, 0.5] * 8 + [0, 1, 0, 2],
    "eTIV": draw_numbers(1, 1200, 1900),
    "nWBV": draw_numbers(2, 0.6, 0.9),
    "ASF": draw_numbers(3, 0.9, 1.5),
}
ABIDE_COLUMNS = {
    "SITE_ID": repeat("NYU", "UM_1", "USM"),
    "DX_GROUP": repeat(1, 2),
    "DSM_IV_TR": repeat(1, 0, 2, 0),
    "AGE_AT_SCAN": draw_numbers(0, 7, 40),
    "AGE_AT_MPRAGE": [*draw_numbers(0, 7, 40)[:8], *[None] * 12],
    "SEX": repeat(1, 1, 2, 2),
    "HANDEDNESS_CATEGORY": repeat("R", "R", "L"),
    "FIQ": [-9999, *draw_numbers(1, 70, 130)[1:]],
    "ADI_R_SOCIAL_TOTAL_A": draw_numbers(2, 5, 30),
    "AQ_TOTAL": draw_numbers(3, 5, 40),
    "SCQ_TOTAL": draw_numbers(4, 0, 30),
    "SRS_RAW_TOTAL": draw_numbers(5, 0, 150),
    "CURRENT_MED_STATUS": repeat(0, 0, 1),
    "EYE_STATUS_AT_SCAN": repeat(1, 2, 2),
    "BMI": draw_numbers(6, 16, 30),
}
CLINIC_COLUMNS = {
    "age": AGES,
    "apoe4": repeat(0, 0, 1, 1),
    "diagnosis": repeat("AD", "CN"),
    "education": repeat(8, 10, 12, 14, 16, 18, 20),
    "sex": repeat("F", "F", "M"),
}
GLIOMA_COLUMNS = {
    "Age at MRI": AGES,
    "Sex": repeat("F", "F", "M"),
    "WHO CNS Grade": repeat(2, 3, 4),
    "MGMT status": repeat("positive", "positive", "negative", "negative"),
    "IDH": repeat("wildtype", "mutant"),
    "tumour_site": repeat("frontal", "temporal", "temporal"),
    "1-dead 0-alive": repeat(1, 1, 0, 1, 0),
    "OS": draw_numbers(0, 30, 2000),
}


@pytest.mark.parametrize(
    ("columns", "expected_targets", "expected_confounds"),
    [
        (CLINIC_COLUMNS, ["diagnosis", "age", "sex"], ["age", "sex"]),
        (ADNI_COLUMNS, ["dx", "age", "mmse"], ["age", "ptgender", "site"]),
        (OASIS_COLUMNS, ["cdr", "age", "mmse"], ["age", "m/f"]),
        (ABIDE_COLUMNS, ["dx_group", "age_at_scan", "sex"], ["age_at_scan", "sex", "site_id"]),
        (GLIOMA_COLUMNS, ["os", "idh", "age at mri"], ["age at mri", "sex"]),
    ],
    ids=["clinic", "ADNI", "OASIS", "ABIDE", "glioma"],
)
def test_realistic_table_gives_outcome_and_age_as_targets(columns, expected_targets, expected_confounds):
    study = propose_study(columns)
    tasks = list(study.tasks.values())
    assert [task.target for task in tasks] == expected_targets
    assert tasks[0].confounds == expected_confounds
    assert [task.unit for task in tasks if task.target.startswith("age")] == ["years"]
    assert len(STUDY_PATH.read_text().splitlines()) < 35
    assert resolve_study(study).plan.tasks.keys() == study.tasks.keys()


def test_background_columns_are_only_offered_in_comments():
    study = propose_study({"apoe4": BINARY_FLAGS, "education_years": AGES, "site": repeat("a", "a", "b")})
    assert study.tasks == {}
    assert re.findall(r"  # (\S+): \{cohort", STUDY_PATH.read_text()) == ["apoe4", "education-years"]


@pytest.mark.parametrize(
    ("column", "expected_role"),
    [
        ("research group", Role.DIAGNOSIS),
        ("cdglobal", Role.DIAGNOSIS),
        ("ageatscan", Role.AGE),
        ("age_at_diagnosis", Role.BACKGROUND),
        ("maternal_age", Role.BACKGROUND),
        ("ethnic_group", Role.BACKGROUND),
        ("family_history_dementia", Role.BACKGROUND),
        ("diagnosis_date", Role.TECHNICAL),
        ("sex_id (1=m, 2=f)", Role.SEX),
        ("tumour_site", Role.UNKNOWN),
        ("stage", Role.UNKNOWN),
    ],
)
def test_role_is_inferred_from_column_name(column, expected_role):
    assert infer_role(column) is expected_role


@pytest.mark.parametrize(
    ("column", "values", "expected_classes"),
    [
        ("diagnosis", repeat("AD", "CN"), ["CN", "AD"]),
        ("group", repeat("Demented", "Nondemented"), ["Nondemented", "Demented"]),
        ("group", repeat("control", "patient"), ["control", "patient"]),
        ("cdr", OASIS_COLUMNS["CDR"], ["normal", "impaired"]),
    ],
)
def test_patients_are_positive_class(column, values, expected_classes):
    (task_plan,) = resolve_study(propose_study({column: values})).plan.tasks.values()
    assert task_plan.classes == expected_classes


@pytest.mark.parametrize("code", [-1, 9, "unknown"])
def test_code_that_is_no_cdr_rating_is_not_impaired(code):
    study = propose_study({"cdglobal": [0] * 8 + [0.5] * 5 + [1] * 4 + [code] * 3})
    assert study.tasks["cdglobal"].classes == {"normal": ["0"], "impaired": ["0.5", "1"]}


def test_diagnosis_codes_of_unknown_meaning_give_advice():
    propose_study({"dx_group": repeat(1, 2)})
    assert "# Add `positive`: the class of 'dx_group' to detect, 1 or 2." in STUDY_PATH.read_text()


@pytest.mark.parametrize(
    ("column", "values", "expected_unit"),
    [
        ("Age (yrs)", AGES, "years"),
        ("age_months", AGES, "months"),
        ("interview_age", AGES, "months"),
        ("age", [12 * age for age in AGES], ""),
        ("gestational_age", AGES, ""),
        ("disease_duration_years", AGES, "years"),
        ("score_12_months", AGES, ""),
        ("lesion_load_ml", AGES, "ml"),
        ("tau_pg_ml", AGES, ""),
        ("survey_total", AGES, ""),
    ],
)
def test_unit_is_proposed_only_where_it_is_known(column, values, expected_unit):
    (task,) = propose_study({column: values}).tasks.values()
    assert (task.kind, task.unit) == ("regression", expected_unit)


def test_disease_duration_beside_status_is_not_survival_time():
    study = propose_study({"disease_duration": AGES, "status": BINARY_FLAGS})
    assert {task.target: task.kind for task in study.tasks.values()} == {
        "status": "classification",
        "disease_duration": "regression",
    }


@pytest.mark.parametrize(("stated_unit", "expected_unit"), [("month", "months"), ("(Years)", "years"), (3, "years")])
def test_unit_is_read_from_participants_json(stated_unit, expected_unit):
    write_bids_directory("pilot", AGES)
    Path("pilot/participants.json").write_text(json.dumps({"Age": {"Units": stated_unit}}))
    assert run_init("pilot").tasks["age"].unit == expected_unit
    assert ("assumed" in STUDY_PATH.read_text()) == (stated_unit == 3)


def test_ensemble_is_proposed_only_at_aligned_level():
    method_levels = resolve_study(propose_study({"age": AGES})).plan.method_levels
    assert method_levels.pop("voxels") == ["P2", "P7"]
    assert "ensemble" in method_levels
    assert all(levels and all(map(uses_template, levels)) for levels in method_levels.values())


def test_commented_methods_and_tasks_are_valid():
    propose_study(CLINIC_COLUMNS)
    STUDY_PATH.write_text(re.sub(r"(?m)^  # (?=\S+: \{)", "  ", STUDY_PATH.read_text()))
    study = load_study([STUDY_PATH])
    assert {"regions", "mvr"} < study.methods.keys()
    assert {"apoe4", "education"} < study.tasks.keys()


def test_demo_states_unit_of_age():
    assert load_study([REPOSITORY / "config/config.yaml"]).tasks["age"].unit == "years"
