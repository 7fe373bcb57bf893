"""Tests that one person is never in both the training set and the test set."""

import re
from collections import Counter
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import yaml
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import (
    AGE_TASK,
    VISITS_TABLE,
    get_cohort_cases,
    resolve_table,
    save_blank_scans,
    write_bids_directory,
)
from tests.studies import SHORT_PRETRAINING, SmallStudy, read_result_table
from tests.support import save_nifti

# Pairs of templates that spell one subject's name in two ways.
SPELLINGS = [("{}", "{}.0"), ("sub-{}", "sub-0{}"), ("sub-0{}", "{}"), ("A-{}", "a_{}")]


def build_two_wave_table(column="wave", first_spelling="{}", second_spelling="{}"):
    """Return a table of eight subjects, each with one row where `column` is 1 and one where it is 2."""
    lines = [f"subject,{column},image,age\n"]
    for index in range(8):
        lines.append(f"{first_spelling.format(index)},1,6.nii,{20 + index}\n")
        lines.append(f"{second_spelling.format(index)},2,7.nii,{30 + index}\n")
    return "".join(lines)


def resolve_pooled_table(text, x_values, y_values, column="wave", **settings):
    """Return the plan of a pool whose members `x` and `y` are the rows of one table with those values in `column`."""
    cohorts = {
        "x": {"table": "./a.csv", "where": {column: x_values}},  # another spelling of the same path
        "y": {"table": "a.csv", "where": {column: y_values}},
        "a": {"pool": ["x", "y"]},
    }
    return resolve_table(text, cohorts=cohorts, tasks={"age": AGE_TASK}, **settings).plan


def list_external_subjects(text, source, column, training_value, external_value):
    """Split one source into a training and an external cohort by `column`, and list the external cases' subjects."""
    cohorts = {"a": source | {"where": {column: training_value}}, "b": source | {"where": {column: external_value}}}
    result = resolve_table(text, cohorts=cohorts, tasks={"t": AGE_TASK | {"external": "b"}})
    return [case.subject for case in get_cohort_cases(result, "b").cases]


def save_simulated_rescan(image_path, output_path):
    """Save a scan rotated and resampled, with a new bias field and new Rician noise."""
    image = nib.load(image_path)
    rotation = Rotation.from_rotvec([9, -6, 12], degrees=True).as_matrix()
    centre = np.array(image.shape) / 2
    voxels = ndimage.affine_transform(image.get_fdata(), rotation, centre - rotation @ centre + 1.5, order=1)
    voxels *= np.exp(np.tensordot([0.5, -0.4, 0.3], np.indices(image.shape) / max(image.shape), 1))
    noise = np.random.default_rng(0).normal(0, 0.04 * np.percentile(voxels, 95), (2, *image.shape))
    noisy_voxels = np.hypot(voxels + noise[0], noise[1]).astype(np.float32)
    return save_nifti(output_path, noisy_voxels, from_matvec(image.affine[:3, :3], [5, 0, 9]))


def test_external_cohort_from_same_table_loses_training_subjects():
    text = VISITS_TABLE + "new,v10,T1w,scan.nii,50\n"
    assert list_external_subjects(text, {"table": "a.csv"}, "session", "v2", "v10") == ["new"]


@pytest.mark.parametrize("spellings", SPELLINGS)
def test_external_cohort_loses_training_subjects_in_any_spelling(spellings):
    text = build_two_wave_table("wave", *spellings) + "new,2,scan.nii,50\n"
    assert list_external_subjects(text, {"table": "a.csv"}, "wave", "1", "2") == ["new"]


def test_cohorts_from_one_bids_directory_share_subjects_with_or_without_sessions_row():
    write_bids_directory("pilot", range(20, 28), sessions=("ses-1", "ses-2"))
    save_blank_scans("pilot/sub-99/ses-2/anat/sub-99_ses-2_T1w.nii")
    for subject in ("sub-00", "sub-99"):
        Path(f"pilot/{subject}/{subject}_sessions.tsv").write_text("session_id\tage\nses-2\t40\n")
    assert list_external_subjects("", {"bids": "pilot"}, "session", "ses-1", "ses-2") == ["sub-99"]


def test_one_person_under_two_names_is_found_by_image_and_can_be_declared(data_directory, tmp_path):
    table = pd.read_csv(data_directory / "ixi/scans.tsv", sep="\t")[:9]
    table["image"] = f"{data_directory / 'ixi'}/" + table.image
    rows = table.to_dict("records")
    rescans = [
        {"subject": f"copy{index}", "image": save_simulated_rescan(row["image"], tmp_path / f"{index}.nii"), "age": 50}
        for index, row in enumerate(rows[:3])
    ]
    study = SmallStudy(tmp_path, "unused/model", subject_count=0)
    study.tables = {
        "main": [*rows[:6], rescans[0]],
        "pilot": [rows[6], rescans[1]],
        "corpus": [*rows[7:], rescans[2]],
    }
    study.settings |= {
        "cohorts": {name: {"table": str(tmp_path / f"{name}.tsv")} for name in study.tables},
        "tasks": {"age": AGE_TASK | {"cohort": "main", "external": ["pilot"]}},
        "methods": {"mae": SHORT_PRETRAINING | {"corpus": ["corpus"], "patch": 16, "epochs": 1, "untrained": False}},
        "levels": ["P5"],
        "preprocessing": {"size": 64, "spacing": 3},
    }

    def run_and_list_scored_subjects():
        return set(read_result_table(study.run_in_process(tmp_path), paths.PREDICTIONS_PATH).subject)

    with pytest.raises(UserError, match="3 pairs of subjects look like one person") as exception_info:
        study.run_in_process(tmp_path)
    suggested_lines = re.findall(r"(?m)^  \w+: \[.*", str(exception_info.value))
    same_person_setting, different_people_setting = map(yaml.safe_load, suggested_lines)
    expected_pairs = {
        f"main/{rows[index]['subject']}": f"{name}/copy{index}" for index, name in enumerate(study.tables)
    }
    assert dict(same_person_setting["same_person"]) == expected_pairs
    assert dict(different_people_setting["different_people"]) == expected_pairs
    assert not (tmp_path / paths.MODELS_DIRECTORY).exists()

    study.settings |= same_person_setting
    assert run_and_list_scored_subjects() == {row["subject"] for row in rows[:7]}
    assert read_result_table(tmp_path, paths.PRETRAINING_PATH).removed.item() == 1

    del study.settings["same_person"]
    study.settings |= different_people_setting
    assert {"copy0", "copy1"} < run_and_list_scored_subjects()


@pytest.mark.parametrize("spellings", [("{}", "{}"), *SPELLINGS])
def test_pool_of_one_table_keeps_each_person_in_one_fold(spellings):
    cohort = resolve_pooled_table(build_two_wave_table("wave", *spellings), "1", "2").cohorts["a"]
    scan_counts = Counter(scan.subject for scan in cohort.scans.values())
    assert len(cohort.folds) == 8
    assert set(scan_counts.values()) == {2}


def test_pool_keeps_order_of_visits_and_counts_shared_row_once():
    plan = resolve_pooled_table(build_two_wave_table("session"), "2", ["1", "2"], "session")
    assert len(plan.cohorts["a"].scans) == 16
    assert [case.truth for case in plan.tasks["age"].cohorts["a"].cases] == list(range(20, 28))


def test_declared_people_override_names_in_pool():
    plan = resolve_pooled_table(
        build_two_wave_table(),
        "1",
        "2",
        different_people=[["a/x-0", "a/y-0"]],
        same_person=[["a/y-1", "a/x-1"], ["a/x-2", "a/y-3"]],
    )
    scans = plan.cohorts["a"].scans
    assert [scans[f"x-{index}_T1w"].subject for index in range(4)] == ["x-0", "y-1", "x-2", "x-2"]
    assert [scans[f"y-{index}_T1w"].subject for index in range(4)] == ["y-0", "y-1", "x-2", "x-2"]


@pytest.mark.parametrize("spellings", SPELLINGS)
def test_two_spellings_in_one_cohort_must_be_declared(spellings):
    text = build_two_wave_table("wave", *spellings)
    tasks = {"age": AGE_TASK}
    with pytest.raises(UserError, match="Spell it one way"):
        resolve_table(text, tasks=tasks)
    pairs = [[f"a/{spelling.format(index)}" for spelling in spellings] for index in range(8)]
    assert len(resolve_table(text, tasks=tasks, same_person=pairs).plan.cohorts["a"].folds) == 8
    assert len(resolve_table(text, tasks=tasks, different_people=pairs).plan.cohorts["a"].folds) == 16
