"""Whole studies, run in this process: which data each result is fitted on, and what the tables contain."""

import json
import re

import nibabel as nib
import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from brainsweep import MVR
from brainsweep.methods.planar.encoder import ImageEncoder
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from tests.studies import SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

FOLD_COUNT = 3
FOLD_SIZE = 6
EXTERNAL_SUBJECT_COUNT = 6


def create_three_task_study(directory, encoder):
    """Create a study with given folds, an external cohort, and a binary, a regression and a multiclass task."""
    study = SmallStudy(directory, encoder, subject_count=FOLD_COUNT * FOLD_SIZE)
    for index, row in enumerate(study.tables["main"]):
        row["fold"] = index // FOLD_SIZE
        row["kind"] = ["<b>x</b>", "=1+1", "plain"][index % 3]
    for seed in range(100, 100 + EXTERNAL_SUBJECT_COUNT):
        study.add_subject(f"x{seed}", seed, cohort="pilot")
    study.settings["tasks"]["group"]["external"] = ["pilot"]
    study.settings["tasks"]["age"] = {"cohort": "main", "target": "age", "kind": "regression"}
    study.settings["tasks"]["kind"] = {"cohort": "main", "target": "kind", "kind": "classification"}
    return study


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, tiny_dinov3):
    """Run the three-task study, and return its directory."""
    directory = tmp_path_factory.mktemp("results")
    return create_three_task_study(directory, tiny_dinov3).run_in_process(directory)


def compute_expected_metrics(run_directory, task, fold, predictions):
    """Compute one fold's metrics from its rows of predictions.tsv, independently of brainsweep."""
    if task == "age":
        return {"mae": (predictions.truth.astype(float) - predictions.prediction.astype(float)).abs().mean()}
    if task == "kind":
        return {"balanced_accuracy": balanced_accuracy_score(predictions.truth, predictions.prediction)}
    model_arrays = store.load_arrays(run_directory / paths.get_fold_model_path(task, "mvr", "P2", "linear", fold))
    is_ill = predictions.truth == "ill"
    scores = predictions.prediction.astype(float)
    return {
        "auroc": roc_auc_score(is_ill, scores),
        "balanced_accuracy": balanced_accuracy_score(is_ill, scores >= model_arrays["threshold"][0]),
    }


def test_held_out_scans_and_labels_do_not_affect_a_folds_fits(run_directory, tmp_path, tiny_dinov3):
    study = create_three_task_study(tmp_path, tiny_dinov3)
    rows_unseen_by_fold_0 = study.tables["main"][:FOLD_SIZE] + study.tables["pilot"]
    for index, row in enumerate(rows_unseen_by_fold_0):
        save_nifti(tmp_path / row["image"], 3 * make_ellipsoid(500 + index))
        row["group"] = "ill" if row["group"] == "well" else "well"
        row["age"] = 30 - index
    study.run_in_process(tmp_path)

    for fold in range(FOLD_COUNT):
        model_paths = [paths.get_fold_model_path(task, "mvr", "P2", "linear", fold) for task in study.settings["tasks"]]
        for path in (paths.get_fit_path("main", "mvr", "P2", fold), *model_paths):
            is_unchanged = (run_directory / path).read_bytes() == (tmp_path / path).read_bytes()
            assert is_unchanged == (fold == 0), path


def test_stored_features_match_the_public_transformer(run_directory, tiny_dinov3):
    scans = [f"s{index:02}_T1w" for index in range(FOLD_COUNT * FOLD_SIZE)]
    volumes = [nib.load(run_directory / paths.get_volume_path("main", "P2", scan)).get_fdata() for scan in scans]
    mvr = MVR(components=2, scales=(6, 12), samples=64, spacing=6).fit(volumes[FOLD_SIZE:], names=scans[FOLD_SIZE:])
    images = torch.from_numpy(mvr.transform(volumes[:1]))
    expected = ImageEncoder(tiny_dinov3, 32, "float32").encode(images)[0]

    features_path = run_directory / paths.get_features_path("main", "mvr", "P2", "main", "fold-0", scans[0])
    np.testing.assert_allclose(store.load_arrays(features_path)["features"], expected, atol=1e-4)


def test_metrics_follow_from_the_predictions(run_directory):
    predictions = read_result_table(run_directory, paths.PREDICTIONS_PATH)
    metrics = read_result_table(run_directory, paths.METRICS_PATH)
    model_columns = ["task", "cohort", "method", "level", "probe", "fold"]
    assert list(metrics.columns) == [*model_columns, "metric", "value"]
    assert list(predictions.columns[:9]) == [*model_columns, "subject", "truth", "prediction"]
    assert predictions.groupby(["task", "cohort"]).size().to_dict() == {
        ("age", "main"): FOLD_COUNT * FOLD_SIZE,
        ("group", "main"): FOLD_COUNT * FOLD_SIZE,
        ("group", "pilot"): FOLD_COUNT * EXTERNAL_SUBJECT_COUNT,
        ("kind", "main"): FOLD_COUNT * FOLD_SIZE,
    }

    metric_values = metrics.set_index(["task", "cohort", "fold", "metric"]).value
    for (task, cohort, fold), rows in predictions.groupby(["task", "cohort", "fold"]):
        if cohort == "main":
            assert rows.subject.tolist() == [f"s{FOLD_SIZE * fold + index:02}" for index in range(FOLD_SIZE)]
        expected = compute_expected_metrics(run_directory, task, fold, rows)
        actual = {name: metric_values[task, cohort, fold, name] for name in expected}
        assert actual == pytest.approx(expected)
        if task == "group":
            assert expected["auroc"] > 0.85


def test_report_tables_escape_spreadsheet_formulas(run_directory):
    table_paths = (run_directory / paths.REPORT_DIRECTORY).glob("*.tsv")
    cells_by_table = {path.name: re.split("[\t\n]", path.read_text()) for path in table_paths}
    assert "'=1+1" in cells_by_table["predictions.tsv"]
    for cells in cells_by_table.values():
        assert not [cell for cell in cells if re.match(r'"?(=|@|[+-]\D)', cell)]


def test_cost_per_scan_is_the_sum_of_its_steps(run_directory):
    cost = read_result_table(run_directory, paths.COST_PATH)
    step_seconds = cost.filter(regex="^(read|head|resample|intensity|check|write)_").sum(axis=1)[0]
    expected = {"level": "P2", "scans": 24, "seconds_per_scan": pytest.approx(step_seconds), "ratio_to_p2": 1}
    assert cost.iloc[0, :4].to_dict() == expected


def test_provenance_records_the_settings_and_the_encoder_revision(run_directory):
    provenance = json.loads((run_directory / paths.PROVENANCE_PATH).read_text())
    weights_manifest = json.loads((run_directory / paths.WEIGHTS_PATH).read_text())
    assert provenance["study"]["methods"]["mvr"]["samples"] == 64
    assert provenance["weights"]["revision"] == weights_manifest["revision"]


@pytest.mark.parametrize("cohort", ["main", "pilot"])
def test_reoriented_copy_under_another_subject_is_an_error(tmp_path, tiny_dinov3, cohort):
    study = create_three_task_study(tmp_path, tiny_dinov3)
    row = study.tables[cohort][-1]
    reoriented_copy = nib.load(tmp_path / "scans/2.nii.gz").as_reoriented(np.array([[1, -1], [0, 1], [2, 1]]))
    nib.save(reoriented_copy, tmp_path / row["image"])
    with pytest.raises(UserError, match=f"{row['subject']}_T1w of '{cohort}' = s02_T1w of 'main'"):
        study.run_in_process(tmp_path)


def test_modalities_are_fitted_separately_and_concatenated_per_visit(tmp_path, tiny_dinov3):
    study = SmallStudy(tmp_path, tiny_dinov3, subject_count=0)
    for seed in range(48):
        subject, visit = divmod(seed // 2, 2)
        modality = ("T1w", "FLAIR")[seed % 2]
        study.add_subject(
            f"s{subject}", seed, session=f"v{visit}", modality=modality, group=("well", "ill")[subject % 2]
        )
    study.settings["tasks"]["group"] |= {"modalities": ["T1w", "FLAIR"], "visits": "all"}
    study.run_in_process(tmp_path)

    fit = store.load_arrays(tmp_path / paths.get_fit_path("main", "mvr", "P2", 0))
    assert not np.allclose(fit["T1w/weights"], fit["FLAIR/weights"], atol=0.01)

    model_arrays = store.load_arrays(tmp_path / paths.get_fold_model_path("group", "mvr", "P2", "linear", 0))
    features_per_scan = 3 * 2 * 2 * 32
    assert len(model_arrays["mean"]) == 2 * features_per_scan

    subject_folds = read_result_table(tmp_path, paths.PREDICTIONS_PATH).groupby("subject").fold
    assert subject_folds.size().tolist() == [2] * 12
    assert subject_folds.nunique().tolist() == [1] * 12
