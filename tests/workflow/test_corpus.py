"""Which scans a method learns from without labels, and how the report describes them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

import brainsweep
from brainsweep.cohorts.plan import Scan
from brainsweep.cohorts.pretraining import sample_scans
from brainsweep.execution.readers.corpus import Corpus, CorpusScan
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from tests.studies import SHORT_PRETRAINING, SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

CORPUS_SCANS = [f"c{seed}_T1w" for seed in range(300, 306)]
MAE_MANIFEST_PATH = paths.get_pretraining_manifest_path("mae", "P2")


def create_mae_study(directory):
    """Create a study that pretrains a masked autoencoder on a corpus of six scans."""
    study = SmallStudy(directory, encoder="unused/model")
    study.add_corpus()
    study.settings["methods"] = {"mae": SHORT_PRETRAINING | {"corpus": ["corpus"]}}
    return study


@pytest.fixture
def study(tmp_path):
    return create_mae_study(tmp_path)


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    """Run a study with the settings of the `study` fixture, and return its directory."""
    directory = tmp_path_factory.mktemp("pretrained")
    return create_mae_study(directory).run_in_process(directory)


@pytest.fixture
def checkpoint_path(pretrained_directory, tmp_path):
    """Copy the finished study's encoder, and return the copy's path."""
    return shutil.copy(pretrained_directory / paths.get_encoder_path(MAE_MANIFEST_PATH), tmp_path / "P2.safetensors")


def read_manifest(study, path):
    """Read the JSON file at `path` under the study's directory."""
    return json.loads((study.directory / path).read_text())


def read_folds(study):
    """Read the fold of each subject of the cohort `main`."""
    return read_result_table(study.directory, paths.get_folds_path("main")).set_index("subject").fold


def list_training_scans(folds, fold):
    """List the scans of the subjects that `fold` does not hold out."""
    return [f"{subject}_T1w" for subject in folds.index[folds != fold]]


def add_overlapping_scans(study):
    """Add to the corpus four scans of three evaluated subjects."""
    study.add_subject("S01", 900, cohort="corpus")  # matches by subject
    study.add_subject("same-file", 2, cohort="corpus")  # matches by path
    study.add_subject("copy", 3, cohort="corpus", file_name="copy.nii.gz", session="a")  # matches by voxels
    study.add_subject("copy", 901, cohort="corpus", session="b")  # matches through the subject's other visit


def test_evaluated_subjects_are_removed_from_the_corpus(study):
    add_overlapping_scans(study)
    study.run_in_process(study.directory)
    manifest = read_manifest(study, MAE_MANIFEST_PATH)
    assert manifest["scans"] == {"corpus": CORPUS_SCANS}
    assert manifest["removed"] == 4
    assert manifest["overlap"] == {"main": {"scans": 12, "path": 1, "voxels": 2, "subject": 1, "seen": 0}}

    metrics = read_result_table(study.directory, paths.METRICS_PATH)
    assert "pretrained_on" not in metrics
    assert set(metrics.method) == {"mae", "mae-untrained"}


def test_kept_overlap_is_reported_beside_each_score(study):
    add_overlapping_scans(study)
    study.settings["overlap"] = "keep"
    metrics = read_result_table(study.run_in_process(study.directory), paths.METRICS_PATH)
    assert set(metrics.query("method == 'mae'").pretrained_on) == {3}
    assert metrics.query("method != 'mae'").pretrained_on.isna().all()
    page = (study.directory / paths.INDEX_PATH).read_text()
    assert 'mae <span class="failed">(pretrained on 3 of these scans)' in page


def test_one_matching_scan_removes_its_subject_from_every_corpus_cohort(study):
    study.add_subject("alias", 3, cohort="corpus", file_name="copy.nii.gz")
    study.add_subject("alias", 902, cohort="second")
    study.settings["methods"]["mae"] |= {"corpus": ["corpus", "second"], "untrained": False}
    study.run_in_process(study.directory)
    assert read_manifest(study, MAE_MANIFEST_PATH)["removed"] == 2


def test_corpus_identifiers_include_unselected_scans_of_selected_subjects():
    selected = CorpusScan("corpus", "a", {"path": "a", "voxels": "a", "subject": "alias"}, "corpus")
    unselected = CorpusScan("corpus", "b", {"path": "b", "voxels": "b", "subject": "alias"}, "corpus")
    assert Corpus([selected], [selected, unselected]).collect_subject_identifiers()["voxels"] == {"a", "b"}


def test_encoders_depend_on_the_architecture_and_not_on_the_study_seed(study, pretrained_directory):
    def read_untrained_features(directory):
        path = paths.get_features_path("main", "mae-untrained", "P2", "main", "every-fold", "s00_T1w")
        return store.load_arrays(directory / path)["features"].tolist()

    expected_features = read_untrained_features(pretrained_directory)
    expected_key = json.loads((pretrained_directory / MAE_MANIFEST_PATH).read_text())["key"]

    study.settings["seed"] = 1
    study.run_in_process(study.directory)
    assert read_untrained_features(study.directory) == expected_features
    assert read_manifest(study, MAE_MANIFEST_PATH)["key"] == expected_key

    study.settings["methods"]["mae"]["heads"] = 4
    study.run_in_process(study.directory)
    assert read_untrained_features(study.directory) != expected_features


def test_evaluated_cohort_as_the_corpus_is_refused_in_planning(study):
    study.settings["methods"]["mae"]["corpus"] = ["main"]
    with pytest.raises(UserError, match="none is left"):
        study.resolve_plan()


def test_fold_without_a_corpus_pretrains_only_on_its_training_subjects(study, tmp_path):
    probes = ["linear", "knn", "adamw", "fewshot"]
    study.settings["methods"] = {"jepa": SHORT_PRETRAINING | {"untrained": False}}
    study.settings["probes"] = probes
    study.run_in_process(study.directory)
    folds = read_folds(study)

    for row in study.tables["main"]:
        if folds[row["subject"]] == 0:
            save_nifti(study.directory / row["image"], make_ellipsoid(700 + int(row["subject"][1:])))
            row["group"] = "ill" if row["group"] == "well" else "well"
    changed_directory = study.run_in_process(tmp_path / "changed", folds_source=study.directory)

    for fold in range(3):
        manifest_path = paths.get_fit_manifest_path("main", "jepa", "P2", fold)
        assert read_manifest(study, manifest_path)["scans"]["main"] == list_training_scans(folds, fold)
        model_paths = [paths.get_fold_model_path("group", "jepa", "P2", probe, fold) for probe in probes]
        for path in (paths.get_encoder_path(manifest_path), *model_paths):
            is_unchanged = (study.directory / path).read_bytes() == (changed_directory / path).read_bytes()
            assert is_unchanged == (fold == 0), path

    metrics = read_result_table(study.directory, paths.METRICS_PATH)
    few_shot_metrics = metrics.query("probe == 'fewshot' and metric == 'auroc'")
    assert few_shot_metrics.groupby("shots").size().to_dict() == {1: 30, 2: 30}


def test_infeasible_level_is_reported_and_other_levels_are_scored(study):
    for index, row in enumerate(study.tables["corpus"]):
        # These intensities overflow at P1, and are harmless once P2 has normalised them.
        save_nifti(study.directory / row["image"], 1e20 * make_ellipsoid(300 + index))
    study.settings["levels"] = ["P1", "P2"]
    study.run_in_process(study.directory)

    statuses = read_result_table(study.directory, paths.PRETRAINING_PATH).set_index("level").status
    assert statuses.to_dict() == {"P1": "infeasible", "P2": "stable"}
    assert set(read_result_table(study.directory, paths.METRICS_PATH).query("method == 'mae'").level) == {"P2"}
    assert "is infeasible: at step 1 of 6, the loss was nan" in (study.directory / paths.INDEX_PATH).read_text()


def test_checkpoint_records_its_input_and_no_subject_name(checkpoint_path):
    expected_input = {"level": "P2", "size": 24, "spacing": 6, "template": "MNI152 2009a"}
    assert store.read_metadata(checkpoint_path)["input"] == expected_input
    assert b"c300" not in checkpoint_path.read_bytes()


def test_checkpoint_predicts_as_in_the_study_that_trained_it(study, checkpoint_path, pretrained_directory):
    study.settings["methods"] = {"mae": {"checkpoint": str(checkpoint_path.with_name("{level}.safetensors"))}}
    study.settings["levels"] = ["P1", "P2"]
    actual = read_result_table(study.run_in_process(study.directory), paths.PREDICTIONS_PATH)
    assert actual.equals(read_result_table(pretrained_directory, paths.PREDICTIONS_PATH))


def test_checkpoint_pretrained_on_an_evaluated_scan_is_refused(study, checkpoint_path):
    study.settings["methods"] = {"mae": {"checkpoint": str(checkpoint_path)}}
    study.add_subject("seen-before", 301)
    with pytest.raises(UserError, match="was pretrained on 1 scans of 'main'"):
        study.run_in_process(study.directory)


def test_checkpoint_with_kept_overlap_transfers_to_another_level(study, checkpoint_path):
    study.settings["methods"] = {"mae": {"checkpoint": str(checkpoint_path), "pretrained_at": "P2"}}
    study.settings |= {"levels": ["P1"], "overlap": "keep"}
    study.add_subject("seen-before", 301)
    metrics = read_result_table(study.run_in_process(study.directory), paths.METRICS_PATH)
    assert metrics[["level", "pretraining_level"]].drop_duplicates().values.tolist() == [["P1", "P2"]]


@pytest.mark.parametrize(
    ("method", "file_name", "settings", "expected_message"),
    [
        ("mae", "P2.safetensors", {"levels": ["P7"]}, "was trained at P2"),
        ("mae", "{level}.safetensors", {"preprocessing": {"size": 48, "spacing": 6}}, "trained with the size 24"),
        ("jepa", "P2.safetensors", {}, "was trained by mae"),
        ("mae", "main.tsv", {}, "not brainsweep's"),
    ],
)
def test_unsuitable_checkpoint_is_refused_in_planning(
    study, checkpoint_path, method, file_name, settings, expected_message
):
    study.settings["methods"] = {method: {"checkpoint": str(checkpoint_path.with_name(file_name))}}
    study.settings |= settings
    with pytest.raises(UserError, match=expected_message):
        study.resolve_plan()


@pytest.mark.parametrize("sample_size", [10, 57, 199])
def test_corpus_sample_is_stratified_nested_and_stable(sample_size):
    def draw_sample(scans, size):
        return set(sample_scans({"corpus": scans}, size)["corpus"])

    scans = []
    for index in range(200):
        source = "a" if index % 5 == 0 else "b"
        modality = "FLAIR" if index % 3 == 0 else "T1w"
        scans.append(Scan(name=f"s{index}", subject="", session="", run="", image="", source=source, modality=modality))

    sample = draw_sample(scans, sample_size)
    assert len(sample) == sample_size
    assert sample == draw_sample(scans[::-1], sample_size)
    assert sample < draw_sample(scans, sample_size + 1)

    sampled_counts = Counter((scan.source, scan.modality) for scan in scans if scan.name in sample)
    for stratum, count in Counter((scan.source, scan.modality) for scan in scans).items():
        assert abs(sampled_counts[stratum] - count * sample_size / len(scans)) <= 1

    for index in range(len(scans)):
        remaining_scans = scans[:index] + scans[index + 1 :]
        assert len(sample - draw_sample(remaining_scans, sample_size)) <= 2


def test_methods_share_one_sample_and_unsampled_scans_are_not_preprocessed(study):
    for seed in range(306, 320):
        study.add_subject(f"c{seed}", seed, cohort="corpus")
    sampling = {"corpus": ["corpus"], "corpus_size": 6, "untrained": False, "epochs": 1, "overlap": "keep"}
    mae = SHORT_PRETRAINING | sampling
    study.settings["methods"] = {"mae": mae, "jepa": mae, "apart": mae | {"kind": "mae", "apart_from": ["main"]}}
    study.settings["on_failure"] = "exclude"
    failed_scan, overlapping_scan, *other_scans = study.resolve_plan().plan.cohorts["corpus"].scans.values()
    Path(failed_scan.image).write_bytes(b"no image")
    shutil.copy(study.directory / "scans/0.nii.gz", overlapping_scan.image)
    study.run_in_process(study.directory)

    scans_by_method = {
        method: read_manifest(study, paths.get_pretraining_manifest_path(method, "P2"))["scans"]["corpus"]
        for method in study.settings["methods"]
    }
    assert scans_by_method["apart"] == [scan.name for scan in other_scans]
    assert scans_by_method["mae"] == [overlapping_scan.name, *scans_by_method["apart"]]
    assert scans_by_method["jepa"] == scans_by_method["mae"]
    assert len(list((study.directory / "results/volumes/corpus/P2").glob("*.nii.gz"))) == 5


def test_unsampled_scan_serves_as_an_anchor_and_identifies_its_subject(study):
    study.tables["corpus"] = []
    for index in range(4):
        study.add_subject(f"c{index}", 400 + index, cohort="corpus", modality="FLAIR", source="x")
    study.add_subject("c2", 0, cohort="corpus", modality="T1w", source="x")  # an evaluated subject's file
    study.settings["methods"]["mae"] |= {"corpus_size": 2, "untrained": False, "epochs": 1, "overlap": "keep"}
    study.run_in_process(study.directory)

    manifest = read_manifest(study, MAE_MANIFEST_PATH)
    assert manifest["scans"] == {"corpus": ["c2_FLAIR", "c3_FLAIR"]}
    assert manifest["overlap"]["main"]["seen"] == 1
    assert not (study.directory / paths.get_volume_path("corpus", "P2", "c2_T1w")).exists()


def test_pretraining_that_learnt_only_position_is_reported(pretrained_directory):
    assert abs(read_result_table(pretrained_directory, paths.PRETRAINING_PATH).context_gain.item()) < 0.01
    for path in (paths.INDEX_PATH, paths.ANSWER_PATH):
        assert "only what usually lies at each place, for mae at P2" in (pretrained_directory / path).read_text()


def test_with_folds_pretrains_on_the_training_subjects_and_the_corpus(study):
    add_overlapping_scans(study)
    study.settings["methods"]["mae"] |= {"with_folds": True, "untrained": False}
    study.run_in_process(study.directory)
    manifest = read_manifest(study, paths.get_fit_manifest_path("main", "mae", "P2", 1))
    assert manifest["scans"] == {"main": list_training_scans(read_folds(study), 1), "corpus": CORPUS_SCANS}
    assert "pretrained_on" not in read_result_table(study.directory, paths.METRICS_PATH)


def test_mvr_with_a_corpus_is_fitted_once_without_evaluated_scans(study, tiny_dinov3):
    add_overlapping_scans(study)
    study.settings["encoder"]["model"] = str(tiny_dinov3)
    study.settings["methods"] = {"mvr": {"components": 2, "scales": [6], "corpus": ["corpus"]}}
    work = study.run_and_list_computed()
    assert read_manifest(study, paths.get_corpus_fit_manifest_path("mvr", "P2"))["scans"] == {"T1w": CORPUS_SCANS}
    assert sum(len(rows) for job, rows in work.items() if job.startswith("encode")) == 12

    model_directory = (study.directory / paths.get_model_description_path("group", "mvr", "P2", "linear")).parent
    predictions = brainsweep.predict(model_directory, [study.directory / f"scans/{seed}.nii.gz" for seed in (0, 1)])
    assert [row["class"] for row in predictions] == ["well", "ill"]

    for row in study.tables["corpus"]:
        row["modality"] = "FLAIR"
    with pytest.raises(UserError, match="its corpus has no T1w scans"):
        study.resolve_plan()
