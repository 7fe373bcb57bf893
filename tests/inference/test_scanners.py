"""Simulated scanners, sites and `adapt` in a whole study."""

import shutil

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import brainsweep
from brainsweep.cli.app import app
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.methods.classical import MorphometrySettings, TissueSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.volume import Volume, load_volume
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.phantom import make_head
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import paths, store
from tests.studies import SHORT_TRAINING, TINY_NETWORK, SmallStudy, get_modification_times, read_result_table
from tests.support import make_ellipsoid, save_nifti

HEAD_PREPROCESSING = PreprocessingSettings(size=64, spacing=3)


def create_two_site_study(directory, encoder_directory):
    """Create a study of 18 subjects at two sites, with an external cohort whose ages are 40 years higher."""
    study = SmallStudy(directory, encoder_directory, subject_count=18)
    for index, row in enumerate(study.tables["main"]):
        row |= {"site": "AB"[index // 2 % 2], "fold": index // 6, "age": 20 + 30 * (index % 2) + index / 4}
    for seed in range(100, 114):
        study.add_subject(f"x{seed}", seed, cohort="pilot", age=60 + 30 * (seed % 2) + seed % 7, fold=1)
    study.settings["tasks"]["group"] |= {"harmonise": "site", "adjust": ["fold"], "external": ["pilot"]}
    study.settings["tasks"]["age"] = {"cohort": "main", "target": "age", "kind": "regression", "external": ["pilot"]}
    study.settings["methods"]["mvr"]["invariant"] = True
    study.settings["methods"]["voxels"] = {"spacing": 24}
    study.settings["methods"]["scratch"] = TINY_NETWORK | {"training": SHORT_TRAINING, "tasks": ["age"]}
    study.settings["robustness"] = {"scans": 4, "copies": 12}
    return study


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, tiny_dinov3):
    directory = tmp_path_factory.mktemp("scanners")
    return create_two_site_study(directory, tiny_dinov3).run_in_process(directory)


def invoke_adapt(model_directory, table_path, output_directory):
    arguments = ["adapt", model_directory, "--table", table_path, "--out", output_directory]
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def test_every_configuration_is_scored_under_every_scanner_change(study_directory):
    robustness = read_result_table(study_directory, paths.get_report_table_path("robustness"))
    assert robustness.columns[:6].tolist() == ["task", "method", "level", "probe", "change", "shift"]
    assert robustness.groupby(["task", "method"]).change.nunique().tolist() == [6] * 5
    assert robustness.query("task == 'age' and change == 'contrast'")["shift"].min() > 0
    assert set(read_result_table(study_directory, paths.QC_PATH).cohort) == {"main", "pilot"}


def test_fold_model_depends_on_neither_its_test_subjects_nor_their_copies(study_directory, tmp_path, tiny_dinov3):
    study = create_two_site_study(tmp_path, tiny_dinov3)
    del study.settings["methods"]["scratch"]
    for index, row in enumerate(study.tables["main"][:6]):  # the test subjects of fold 0
        save_nifti(tmp_path / row["image"], 3 * make_ellipsoid(500 + index))
        row |= {"age": 40 - index, "site": "BA"[index // 2 % 2]}
    study.run_in_process(tmp_path)

    for task, fold in [("age", 0), ("group", 0), ("group", 1)]:
        fold_path = paths.get_fold_model_path(task, "mvr", "P2", "linear", fold)
        original_arrays = store.load_arrays(study_directory / fold_path)
        new_arrays = store.load_arrays(tmp_path / fold_path)
        is_unchanged = all(np.array_equal(original_arrays[name], new_arrays[name]) for name in original_arrays)
        assert is_unchanged == (fold == 0)


def test_predict_harmonises_as_the_study_did_and_names_an_unseen_site(study_directory, tmp_path):
    scan_path = study_directory / "scans/100.nii.gz"
    model_directory = study_directory / "results/models/group/mvr/P2/linear"
    (tmp_path / "new.csv").write_text(f"image,site,fold\n{scan_path},C,1\n{scan_path},A,1\n")
    unseen_site_row, known_site_row = brainsweep.predict(model_directory, table=tmp_path / "new.csv")

    predictions = read_result_table(study_directory, paths.PREDICTIONS_PATH)
    study_rows = predictions.query("task == 'group' and method == 'mvr' and subject == 'x100'")
    assert unseen_site_row["prediction"] == pytest.approx(study_rows.prediction.astype(float).mean(), abs=1e-4)
    assert known_site_row["prediction"] != unseen_site_row["prediction"]
    assert "never saw the site 'C'" in unseen_site_row["reason"]
    with pytest.raises(brainsweep.UserError, match="needs the columns fold, site"):
        brainsweep.predict(model_directory, scan_path)


def test_adapt_removes_an_offset_and_modifies_no_input(study_directory, tmp_path):
    model_directory = study_directory / "results/models/age/voxels/P2/linear"
    pilot_table = read_result_table(study_directory, "pilot.tsv")
    pilot_table["image"] = [study_directory / image for image in pilot_table.image]
    pilot_table[:10].to_csv(tmp_path / "local.csv", index=False)
    test_table = pilot_table[10:].reset_index()
    modification_times = get_modification_times(study_directory)
    assert invoke_adapt(model_directory, tmp_path / "local.csv", tmp_path / "adapted").exit_code == 0

    original_rows = pd.DataFrame(brainsweep.predict(model_directory, test_table.image))
    adapted_rows = pd.DataFrame(brainsweep.predict(tmp_path / "adapted", test_table.image))
    assert (original_rows.prediction - test_table.age).abs().mean(skipna=False) > 30
    assert (adapted_rows.prediction - test_table.age).abs().mean(skipna=False) < 8
    assert adapted_rows.prediction.between(adapted_rows.low, adapted_rows.high, inclusive="neither").all()
    assert "exists" in invoke_adapt(model_directory, tmp_path / "local.csv", tmp_path / "adapted").stderr
    assert get_modification_times(study_directory) == modification_times


def test_report_calls_a_cohort_with_an_offset_shifted(study_directory):
    external_scores = read_result_table(study_directory, paths.get_report_table_path("external"))
    row = external_scores.query("task == 'age' and method == 'voxels'").iloc[0]
    assert row.verdict == "shifted"
    assert row.bias < -30
    assert row.adapted_score < 8


def test_adapt_corrects_the_decisions_of_a_classifier(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    study.settings["methods"] = {"voxels": {"spacing": 24}}
    model_directory = study.run_in_process(tmp_path) / "results/models/group/voxels/P2/linear"
    # On this scanner, the well subjects' spots are almost as bright as those of the study's ill subjects.
    scan_paths = [
        save_nifti(tmp_path / f"{seed}.nii", make_ellipsoid(seed, spot_intensity=(6, 30)[seed % 2]))
        for seed in range(200, 212)
    ]
    local_table = pd.DataFrame({"subject": range(6), "image": scan_paths[:6], "group": ["Well", "ill"] * 3})
    local_table.to_csv(tmp_path / "local.csv", index=False)
    assert invoke_adapt(model_directory, tmp_path / "local.csv", tmp_path / "adapted").exit_code == 0

    original_classes = [row["class"] for row in brainsweep.predict(model_directory, scan_paths[6:])]
    adapted_classes = [row["class"] for row in brainsweep.predict(tmp_path / "adapted", scan_paths[6:])]
    assert original_classes == ["ill"] * 6
    assert adapted_classes == ["well", "ill"] * 3


def test_interval_is_wider_for_a_scan_unlike_the_training_cohort(study_directory, tmp_path):
    model_directory = shutil.copytree(study_directory / "results/models/age/voxels/P2/linear", tmp_path / "model")
    unusual_path = save_nifti(tmp_path / "unusual.nii", make_ellipsoid(2, spot_intensity=-4.5))
    rows = brainsweep.predict(model_directory, [study_directory / "scans/2.nii.gz", unusual_path])
    usual_width, unusual_width = (row["high"] - row["low"] for row in rows)
    assert unusual_width > 1.2 * usual_width

    predictions = read_result_table(study_directory, paths.PREDICTIONS_PATH)
    held_out_rows = predictions.query("task == 'age' and method == 'voxels' and cohort == 'main'")
    held_out_errors = held_out_rows.prediction.astype(float) - held_out_rows.truth.astype(float)
    assert usual_width == pytest.approx(2 * held_out_errors.abs().max())


def test_split_by_site_works_with_two_sites(tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=16)
    for index, row in enumerate(study.tables["main"]):
        row["site"] = "AB"[index // 8]
    study.settings["cohorts"]["main"]["split_by"] = "site"
    study.settings |= {"methods": {"voxels": {"spacing": 24}}, "probes": ["linear", "knn"], "folds": 5}
    predictions = read_result_table(study.run_in_process(tmp_path), paths.PREDICTIONS_PATH)
    assert sorted(predictions.groupby("fold").subject.min()) == ["s00", "s08"]
    assert read_result_table(tmp_path, paths.get_report_table_path("ranking")).score.min() > 0.9


@pytest.fixture(scope="module")
def head_volumes(tmp_path_factory):
    """Preprocess one synthetic head, and a copy that is 10 % larger along each axis. Return them by name and level."""
    directory = tmp_path_factory.mktemp("heads")
    head, _ = make_head(50, False, 0)
    write_volume(directory / "original.nii.gz", head)
    write_volume(directory / "larger.nii.gz", Image(head.data, np.diag([1.1, 1.1, 1.1, 1]) @ head.affine))
    volumes = {}
    for name, level in [("original", "P5"), ("larger", "P5"), ("original", "P2")]:
        source = ScanSource(directory / f"{name}.nii.gz", directory / name, HEAD_PREPROCESSING)
        preprocess_scan(source, level, directory / "volume.nii.gz")
        volumes[name, level] = load_volume(directory / "volume.nii.gz", "T1w")
    return volumes


def compute_features(method_settings, volume):
    extractor = create_extractor(Artefacts(method=method_settings, preprocessing=HEAD_PREPROCESSING, encoder={}))
    return extractor.extract_features(volume, [method_settings.get_fold_key(0)])[0]


def test_morphometry_measures_head_size_at_any_level(head_volumes):
    sizes = {key: compute_features(MorphometrySettings(), volume)[0] for key, volume in head_volumes.items()}
    assert sizes["larger", "P5"] - sizes["original", "P5"] == pytest.approx(50 * 3 * np.log(1.1), abs=2)
    assert sizes["original", "P2"] - sizes["original", "P5"] == pytest.approx(0, abs=2)


def test_robust_tissue_is_less_sensitive_to_a_bias_field(head_volumes):
    volume = head_volumes["original", "P5"]
    bias_field = 1 + 0.25 * (volume.data.new_tensor(np.arange(64)) / 6).sin()
    biased_volume = Volume((volume.data - volume.data.amin()) * bias_field, volume.affine, sidecar=volume.sidecar)

    def compute_relative_change(method_settings):
        features = compute_features(method_settings, volume)
        return np.abs(compute_features(method_settings, biased_volume) - features).sum() / np.abs(features).sum()

    assert compute_relative_change(TissueSettings(robust=True)) < compute_relative_change(TissueSettings()) / 2
