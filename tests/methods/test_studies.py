"""The methods inside whole studies, which run in this process."""

import re
import shutil
from contextlib import chdir

import numpy as np
import pytest

import brainsweep
from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import EVERY_FOLD
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.volume import load_volume
from brainsweep.utils import paths, store
from brainsweep.utils.files import read_json
from tests.studies import (
    SHORT_PRETRAINING,
    SHORT_TRAINING,
    TINY_NETWORK,
    SmallStudy,
    create_study_with_every_method,
    read_result_table,
)
from tests.support import make_ellipsoid, save_nifti

# Matches a scan's or a subject's name, or a corpus's list of scans, none of which a saved model may contain.
SUBJECT_DATA_PATTERN = re.compile(rb's\d\d_T1w|"s\d\d"|c30\d_|"corpus\\*": \{')


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, tiny_dinov3):
    """Run the study with every method, and return its directory."""
    directory = tmp_path_factory.mktemp("methods")
    return create_study_with_every_method(directory, tiny_dinov3).run_in_process(directory)


def load_mvr_features(directory, method_name):
    """Load one scan's features under one fold's fit."""
    path = directory / paths.get_features_path("main", method_name, "P2", "main", "fold-1", "s03_T1w")
    return store.load_arrays(path)["features"]


def test_every_method_detects_the_group_difference(study_directory):
    metrics = read_result_table(study_directory, paths.METRICS_PATH).query("metric == 'auroc' and cohort == 'main'")
    aurocs = metrics.groupby("method").value.mean()
    assert set(aurocs.index) == set(Plan.load(study_directory / paths.PLAN_PATH).study.methods)
    assert aurocs.drop(["covariates", "confounds"]).min() > 0.7, aurocs


def test_encoding_time_counts_every_fold_of_a_method_that_is_fitted_per_fold(study_directory):
    ranking = read_result_table(study_directory, paths.get_report_table_path("ranking")).set_index("method")
    encoding = read_result_table(study_directory, paths.get_report_table_path("encoding")).set_index("method")
    pass_counts = ranking.encoding_seconds / encoding.seconds_per_scan_and_fold
    assert pass_counts[["mvr", "slices", "mae", "tokens"]].tolist() == pytest.approx([3, 3, 1, 1], rel=1e-3)


def test_fold_models_do_not_depend_on_held_out_scans_or_labels(study_directory, tmp_path, tiny_dinov3):
    study = create_study_with_every_method(tmp_path, tiny_dinov3)
    rows_held_out_from_fold_0 = study.tables["main"][:6] + study.tables["pilot"]
    for index, row in enumerate(rows_held_out_from_fold_0):
        save_nifti(tmp_path / row["image"], 3 * make_ellipsoid(500 + index))
        row |= {"group": "ill" if row["group"] == "well" else "well", "age": 40 - index / 2, "size": index}
    study.run_in_process(tmp_path)

    model_paths = sorted((study_directory / "results/models").glob("*/*/*/*/fold-*.safetensors"))
    assert len(model_paths) == 3 * len(study.resolve_plan().plan.list_model_keys())
    for path in model_paths:
        original = store.load_arrays(path)
        perturbed = store.load_arrays(tmp_path / path.relative_to(study_directory))
        is_unchanged = all(np.array_equal(original[name], perturbed[name]) for name in original)
        assert is_unchanged == (path.stem == "fold-0"), path


@pytest.mark.parametrize(
    ("method_name", "parameter_name"), [("mvr-lora", "lora_B"), ("mae-lora", "lora_B"), ("anymc3d", "queries")]
)
def test_training_updates_the_parameters_that_start_at_zero(study_directory, method_name, parameter_name):
    losses = read_json(study_directory / paths.get_training_manifest_path("group", method_name, "P2", 0))["losses"]
    assert losses[-1] < losses[0]

    arrays = store.load_arrays(study_directory / paths.get_fold_model_path("group", method_name, "P2", "head", 0))
    magnitudes = [np.abs(array).max() for key, array in arrays.items() if parameter_name in key]
    assert magnitudes
    assert min(magnitudes) > 0
    assert all(parameter_name in key or "lora_A" in key for key in arrays if key.startswith("network"))


def test_lora_variant_reuses_the_pretrained_encoder(study_directory):
    assert not (study_directory / "results/pretrained/mae-lora").exists()


def test_predict_gives_the_mean_of_the_workflows_folds_for_every_method(study_directory, tmp_path):
    predictions = read_result_table(study_directory, paths.PREDICTIONS_PATH)
    predictions = predictions.query("cohort == 'pilot' and probe != 'linear+confounds' and subject == 'x100'")
    table_path = tmp_path / "new.csv"
    table_path.write_text(f"Age,Size,Image\n26,0.36,{study_directory}/scans/100.nii.gz\n")
    for (method_name, level, probe), fold_rows in predictions.groupby(["method", "level", "probe"]):
        description_path = study_directory / paths.get_model_description_path("group", method_name, level, probe)
        model_directory = shutil.copytree(description_path.parent, tmp_path / method_name)
        (actual,) = brainsweep.predict(model_directory, table=table_path)
        assert actual["prediction"] == pytest.approx(fold_rows.prediction.mean(), abs=1e-5), method_name
        assert actual["class"] == ("ill" if actual["prediction"] >= fold_rows.threshold.mean() else "well")
        for path in model_directory.rglob("*"):
            if path.is_file():
                assert not SUBJECT_DATA_PATTERN.search(path.read_bytes()), path


def test_variants_reuse_the_full_features_and_equal_their_own_encoding(tmp_path, tiny_dinov3, caplog):
    caplog.set_level("INFO", "brainsweep")
    study = SmallStudy(tmp_path, tiny_dinov3, subject_count=9)
    full_settings = study.settings["methods"]["mvr"] | {"kind": "mvr"}
    variants = {
        "subset": full_settings | {"views": ["sagittal", "axial"], "blocks": [4]},
        "details": full_settings | {"encode": "details"},
        "averaged": full_settings | {"fusion": "mean"},
    }
    study.settings["methods"] = variants | {"mvr": full_settings}
    study.run_in_process(tmp_path)
    assert caplog.text.count("_T1w for fold-") == 9 * 3  # one encoding per scan and fold

    full_features = load_mvr_features(tmp_path, "mvr")
    expected = {
        "subset": full_features[[0, 2], :, 1:],
        "details": full_features[:, 1:],
        "averaged": full_features.mean(axis=1, keepdims=True),
    }
    for name, settings in variants.items():
        np.testing.assert_allclose(load_mvr_features(tmp_path, name), expected[name], atol=1e-5)
        study.settings["methods"] = {name: settings}
        standalone_directory = study.run_in_process(tmp_path / name)
        np.testing.assert_allclose(load_mvr_features(standalone_directory, name), expected[name], atol=1e-5)


def test_transfer_scores_each_levels_encoder_on_the_other_levels(tmp_path):
    study = SmallStudy(tmp_path, encoder="unused/model")
    study.add_corpus()
    study.settings["levels"] = ["P1", "P2"]
    mae = SHORT_PRETRAINING | {"corpus": ["corpus"], "transfer": True, "untrained": False}
    study.settings["methods"] = {"mae": mae}
    study.run_in_process(tmp_path)
    assert sorted(path.name for path in (tmp_path / "results/pretrained").iterdir()) == ["mae"]

    with chdir(tmp_path):
        p1_extractor = create_extractor(read_artefacts(Plan.load(), "main", "mae", "P1"))
        p1_extractor.load_networks()
        p2_volume = load_volume(paths.get_volume_path("main", "P2", "s00_T1w"), "T1w")
        stored = store.load_arrays(paths.get_features_path("main", "mae-from-P1", "P2", "main", EVERY_FOLD, "s00_T1w"))
    expected = p1_extractor.extract_features(p2_volume, [EVERY_FOLD])[0]
    np.testing.assert_allclose(stored["features"], expected, atol=1e-5)

    transfer = read_result_table(tmp_path, paths.get_report_table_path("transfer")).query("metric == 'auroc'")
    level_pairs = transfer[["pretraining_level", "level"]].values.tolist()
    assert level_pairs == [["P1", "P1"], ["P1", "P2"], ["P2", "P1"], ["P2", "P2"]]


def test_scratch_learns_a_regression_and_stops_early(tmp_path):
    patience = 3
    study = SmallStudy(tmp_path, encoder="unused/model", subject_count=24)
    for row in study.tables["main"]:
        if row["group"] == "ill":
            row["age"] += 32
    study.settings["tasks"] = {"age": {"cohort": "main", "target": "age", "kind": "regression"}}
    training = SHORT_TRAINING | {"epochs": 60, "patience": patience}
    study.settings["methods"] = {"scratch": TINY_NETWORK | {"training": training}}
    study.run_in_process(tmp_path)

    metrics = read_result_table(tmp_path, paths.METRICS_PATH).groupby("metric").value.mean()
    assert metrics["mae"] < 0.4 * metrics["mae_of_mean"]
    errors = read_json(tmp_path / paths.get_training_manifest_path("age", "scratch", "P2", 0))["errors"]
    assert len(errors) == np.argmin(errors) + 1 + patience
