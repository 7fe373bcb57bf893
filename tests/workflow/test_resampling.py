"""Repeated cross-validation and permutation tests in a whole study."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import brainsweep
from brainsweep.utils import paths
from tests.studies import SmallStudy, read_result_table

FOLD_COUNT = 3


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, tiny_dinov3):
    """Run a predictable task and an unpredictable one, with 2 repeats and 19 permutations."""
    study = SmallStudy(tmp_path_factory.mktemp("resampling"), tiny_dinov3, subject_count=18)
    study.add_subject("new", 101, cohort="pilot", size=1)
    for index, row in enumerate(study.tables["main"]):
        row["size"] = index % 2 + np.random.default_rng(index).normal(0, 0.8)
        row["noise"] = np.sin(index**2)
    study.settings["tasks"]["group"]["external"] = ["pilot"]
    study.settings["tasks"]["noise"] = {"cohort": "main", "target": "noise", "kind": "regression"}
    study.settings["methods"]["features"] = {"table": str(study.directory / "features.tsv"), "columns": ["size"]}
    study.settings |= {"folds": FOLD_COUNT, "repeats": 2, "permutations": 19}
    return study.run_in_process(study.directory)


def read_group_predictions(directory, cohort, method):
    """Read one method's predictions of the task `group` for one cohort."""
    rows = read_result_table(directory, paths.PREDICTIONS_PATH)
    return rows[(rows.task == "group") & (rows.cohort == cohort) & (rows.method == method)]


def test_each_repeat_has_new_folds_and_fits_only_on_their_training_subjects(study_directory):
    predictions = read_group_predictions(study_directory, "main", "mvr")
    folds = predictions.pivot(index="subject", columns="cv_repeat", values="fold")

    assert folds[0].tolist() == read_result_table(study_directory, paths.get_folds_path("main")).fold.tolist()
    assert folds[0].tolist() != folds[1].tolist()
    for (repeat, fold), test_rows in predictions.groupby(["cv_repeat", "fold"]):
        manifest_path = paths.get_fit_manifest_path("main", "mvr", "P2", FOLD_COUNT * repeat + fold)
        manifest = (study_directory / manifest_path).read_text()
        fitted_subjects = {subject for subject in folds.index if subject in manifest}
        assert fitted_subjects == set(folds.index) - set(test_rows.subject)


def test_score_pools_the_folds_and_counts_each_subject_once(study_directory):
    predictions = read_group_predictions(study_directory, "main", "features")
    repeat_aurocs = [
        roc_auc_score(rows.truth == "ill", rows.prediction.astype(float))
        for _, rows in predictions.groupby("cv_repeat")
    ]

    ranking = read_result_table(study_directory, paths.get_report_table_path("ranking"))
    ranking = ranking.query("task == 'group'").set_index("method")
    assert ranking.score["features"] == pytest.approx(np.mean(repeat_aurocs))
    assert ranking.verdict["features"] != "no image"
    recommendations = read_result_table(study_directory, paths.get_report_table_path("recommendations"))
    assert recommendations.subjects.tolist() == [18, 18]


def test_saved_model_holds_only_the_first_repeat(study_directory):
    fold_predictions = read_group_predictions(study_directory, "pilot", "mvr").prediction.astype(float)
    model_directory = study_directory / "results/models/group/mvr/P2/linear"

    (row,) = brainsweep.predict(model_directory, study_directory / "scans/101.nii.gz")

    assert len(fold_predictions) == FOLD_COUNT
    assert row["prediction"] == pytest.approx(fold_predictions.mean(), abs=1e-5)


def test_permutation_test_is_significant_only_for_a_real_effect(study_directory):
    tests = read_result_table(study_directory, paths.get_report_table_path("permutations")).set_index("task")

    assert tests.p["group"] == 0.05
    assert tests.p["noise"] > 0.1
    assert set(tests.permutations) == {19}
