"""Survival tasks and `train_on`, from a table to the report and to `predict`."""

from contextlib import chdir

import numpy as np
import pandas as pd
import pytest

import brainsweep
from brainsweep.inference.adaptation import adapt_model
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.studies import SHORT_TRAINING, TINY_NETWORK, SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

SURVIVAL_TASK = {"cohort": "main", "target": "months", "kind": "survival", "event": "died"}
AGE_TASK = {"cohort": "main", "target": "age", "kind": "regression", "train_on": {"group": ["CN"]}}


def create_clinical_study(directory, tasks, subject_count=48, external_count=0):
    """Create a study in which both the images' brightness and the hazard rise with biological age.

    Every fourth subject is a patient, whose stated age is ten years below the biological one.
    """
    study = SmallStudy(directory, "unused/model", subject_count=0)
    rng = np.random.default_rng(0)
    for index in range(subject_count + external_count):
        is_patient = index % 4 == 0
        biological_age = rng.uniform(30, 80)
        event_time = rng.exponential(30 * np.exp((55 - biological_age) / 7))
        censoring_time = rng.exponential(90)
        study.add_subject(
            f"s{index:02}",
            index,
            cohort="main" if index < subject_count else "other",
            group="AD" if is_patient else "CN",
            age=biological_age - 10 if is_patient else biological_age,
            sex="M" if index % 3 == 0 else "F",
            site="b" if index % 5 < 2 else "a",
            months=min(event_time, censoring_time),
            died="yes" if event_time < censoring_time else "no",
        )
        voxels = make_ellipsoid(0, spot_intensity=biological_age / 10) * rng.normal(1, 0.03, (24, 24, 24))
        save_nifti(directory / f"scans/{index}.nii.gz", voxels)
    study.settings |= {"tasks": tasks, "methods": {"voxels": {"spacing": 18}}}
    return study


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Run a survival task and a brain age task, each with an external cohort, and return the directory."""
    directory = tmp_path_factory.mktemp("clinic")
    common_settings = {"external": ["other"], "confounds": ["sex"]}
    tasks = {
        "life": SURVIVAL_TASK | common_settings | {"harmonise": "site", "adjust": ["sex"]},
        "age": AGE_TASK | common_settings,
    }
    study = create_clinical_study(directory, tasks, external_count=28)
    study.settings["cohorts"]["other"]["shares_sites_with"] = ["main"]
    study.settings["methods"] |= {
        "coarse": {"kind": "voxels", "spacing": 36},
        "ensemble": {"methods": ["voxels", "coarse"]},
    }
    study.settings |= {"repeats": 2, "permutations": 2, "robustness": {"scans": 3, "copies": 6}}
    return study.run_in_process(directory, render_figures=True)


def read_task_rows(directory, table_name, task, **column_values):
    """Read the rows of a report table that belong to `task` and have the given values."""
    table = read_result_table(directory, paths.get_report_table_path(table_name))
    for column, value in {"task": task, **column_values}.items():
        table = table[table[column] == value]
    return table


def test_survival_task_appears_in_every_table(study_directory):
    def read_rows(table_name, **column_values):
        """Read the survival task's rows of a report table."""
        return read_task_rows(study_directory, table_name, "life", **column_values)

    ranking = read_rows("ranking").set_index("method")
    assert set(ranking.probe) == {"linear"}
    assert set(ranking.metric) == {"c_index"}
    assert ranking.score[["voxels", "ensemble"]].min() > 0.72 > ranking.score["confounds"]
    assert read_rows("external", method="ensemble").verdict.item() == "holds"
    assert set(read_rows("groups").group) == {"a", "b"}
    assert read_rows("confounds").gain.min() > 0
    assert read_rows("robustness")["shift"].between(0, 0.5).all()
    assert read_rows("permutations").eval("score - shuffled_score").item() > 0.1
    assert set(read_rows("columns").column) == {"age", "group", "sex", "site"}
    assert "Kaplan–Meier" in (study_directory / paths.INDEX_PATH).read_text()


@pytest.mark.parametrize(("task", "column", "value"), [(SURVIVAL_TASK, "died", "yes"), (AGE_TASK, "group", "CN")])
def test_folds_balance_events_and_controls(tmp_path, task, column, value):
    study = create_clinical_study(tmp_path, {"task": task})

    folds = study.resolve_plan().plan.cohorts["main"].folds

    fold_sizes = np.bincount([folds[row["subject"]] for row in study.tables["main"] if row[column] == value])
    assert np.ptp(fold_sizes) <= 1


def test_gap_of_patients_is_recovered(study_directory):
    gaps = read_task_rows(study_directory, "gaps", "age", measure="corrected_gap", group="AD")

    assert gaps.cohort.tolist() == ["main", "other"]
    assert gaps.difference.tolist() == pytest.approx([10, 10], abs=2)
    assert set(gaps.adjusted_for) == {"age, sex, site"}
    assert "The gap in other" in (study_directory / paths.INDEX_PATH).read_text()


def test_patients_are_predicted_but_not_scored(study_directory):
    configuration = {"cohort": "main", "method": "voxels", "probe": "linear"}
    predictions = read_task_rows(study_directory, "predictions", "age", **configuration)
    ranking = read_task_rows(study_directory, "ranking", "age", **configuration)

    assert len(predictions) == 2 * 48
    controls = predictions[predictions.group.isna()]
    assert ranking.score.item() == pytest.approx(controls.gap.abs().mean())


def test_age_bias_is_fitted_on_controls_of_the_other_folds(study_directory):
    configuration = {"cohort": "main", "method": "ensemble", "probe": "linear", "cv_repeat": 1}
    predictions = read_task_rows(study_directory, "predictions", "age", **configuration)
    other_controls = predictions[(predictions.fold != 0) & predictions.group.isna()]
    first_fold = predictions[predictions.fold == 0]

    slope, intercept = np.polyfit(other_controls.truth, other_controls.prediction, 1)

    expected = (first_fold.prediction - intercept) / slope - first_fold.truth
    np.testing.assert_allclose(first_fold.corrected_gap, expected, atol=1e-5)


def test_predict_matches_the_study(study_directory):
    new_rows = read_result_table(study_directory, "other.tsv")[:2]
    table_path = study_directory / "new.tsv"
    new_rows.assign(age=[new_rows.age[0], None]).to_csv(table_path, sep="\t", index=False)
    selection = {"subject": new_rows.subject[0], "method": "ensemble", "probe": "linear"}

    survival_row, _ = brainsweep.predict(study_directory / "results/models/life/ensemble/P2/linear", table=table_path)
    expected_risk = read_task_rows(study_directory, "predictions", "life", **selection).prediction.mean()
    assert survival_row["prediction"] == pytest.approx(expected_risk, abs=1e-3)
    assert survival_row["risk_group"] in ("low", "middle", "high")

    model = brainsweep.Model(study_directory / "results/models/age/ensemble/P2/linear")
    row_with_age, row_without_age = model.predict(table=table_path)
    (row_without_table,) = model.predict(study_directory / new_rows.image[0])
    expected_rows = read_task_rows(study_directory, "predictions", "age", **selection)
    for column in ("gap", "corrected_gap"):
        assert row_with_age[column] == pytest.approx(expected_rows[column].mean(), abs=1e-2)
        assert row_without_age[column] is None
        assert row_without_table[column] is None


def test_adapt_requires_controls_and_centres_their_corrected_gap(study_directory):
    model_directory = study_directory / "results/models/age/ensemble/P2/linear"
    adapted_directory = study_directory / "adapted"
    with pytest.raises(UserError, match="controls alone"):
        adapt_model(model_directory, study_directory / "other.tsv", adapted_directory)

    controls_path = study_directory / "local.tsv"
    controls = read_result_table(study_directory, "other.tsv").query("group == 'CN'")
    controls.nlargest(4, "age").to_csv(controls_path, sep="\t", index=False)
    adapt_model(model_directory, controls_path, adapted_directory)

    predictions = pd.DataFrame(brainsweep.predict(adapted_directory, table=controls_path))
    assert predictions.corrected_gap.mean() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "cells", "message"),
    [
        (SURVIVAL_TASK, {"died": "no"}, "0 subjects with an event"),
        (SURVIVAL_TASK | {"adjust": ["died"]}, {}, "may not name the target"),
        (AGE_TASK | {"train_on": {"group": ["CN", "NC"]}}, {}, "the group 'NC', which no row"),
        (AGE_TASK | {"train_on": {"subject": ["s01", "s02"]}}, {}, "2 subjects in `train_on`"),
        (AGE_TASK | {"confounds": ["group"]}, {}, "may not name the target or a confound"),
    ],
)
def test_invalid_clinical_task_is_rejected(tmp_path, task, cells, message):
    study = create_clinical_study(tmp_path, {"task": task}, subject_count=12)
    for row in study.tables["main"]:
        row |= cells
    with pytest.raises(UserError, match=message):
        study.resolve_plan()


def test_survival_task_excludes_trained_networks_and_the_event_as_input(tmp_path):
    study = create_clinical_study(tmp_path, {"life": SURVIVAL_TASK}, subject_count=18)
    study.settings["methods"] |= {"scratch": TINY_NETWORK, "covariates": {"columns": ["died"]}}
    assert study.resolve_plan().plan.list_candidates("life") == [("voxels", "P2")]

    study.settings["methods"]["leaking"] = {"kind": "features", "table": "leaking.tsv"}
    leaking_features = pd.DataFrame(study.tables["main"])[["subject"]].assign(died=1)
    leaking_features.to_csv(tmp_path / "leaking.tsv", sep="\t", index=False)
    with chdir(tmp_path), pytest.raises(UserError, match="reads 'died'"):
        study.resolve_plan()


def test_trained_network_gives_every_subject_a_gap(tmp_path):
    study = create_clinical_study(tmp_path, {"age": AGE_TASK}, subject_count=18)
    study.settings |= {"methods": {"scratch": TINY_NETWORK | {"training": SHORT_TRAINING}}, "folds": 2}

    predictions = read_result_table(study.run_in_process(tmp_path), paths.PREDICTIONS_PATH)

    assert predictions.gap.count() == 18
    assert predictions.group.count() == 5


def test_snakemake_fits_only_the_probes_that_each_task_supports(tmp_path):
    study = create_clinical_study(tmp_path, {"life": SURVIVAL_TASK, "age": AGE_TASK}, subject_count=30)
    for index, row in enumerate(study.tables["main"]):
        row |= {"one": row["age"] + index % 3, "two": 50 + index % 2}
    method = {"kind": "features", "table": "main.tsv", "columns": ["one", "two"]}
    study.settings |= {"methods": {"measured": method}, "probes": ["knn", "fewshot"]}

    study.run_snakemake()

    predictions = read_result_table(tmp_path, paths.PREDICTIONS_PATH)
    assert predictions.groupby("task").probe.agg(set).to_dict() == {"life": {"linear"}, "age": {"knn", "fewshot"}}
    assert predictions[predictions.task == "age"].gap.notna().all()
