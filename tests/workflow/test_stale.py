"""No outdated, truncated or leaked file is mistaken for a current result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import brainsweep
from brainsweep.execution import locking
from brainsweep.utils import paths, store
from tests.studies import SmallStudy, assert_same_results, get_modification_times, read_result_table


@pytest.fixture
def study(tmp_path):
    study = SmallStudy(tmp_path / "study", "unused/model", subject_count=8)
    study.settings |= {"folds": 2, "methods": {"voxels": {"spacing": 24}}}
    return study


def truncate_file(path):
    """Replace a file by its first half, without changing other hard links to it."""
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: len(content) // 2])


def test_concurrent_run_is_refused_and_leaves_the_plan_unchanged(study):
    first_run = subprocess.Popen(study.build_command("cost"), cwd=study.directory, stderr=subprocess.PIPE, text=True)
    next(line for line in first_run.stderr if line.startswith(("rule", "localrule")))  # wait for its first job
    expected_plan = (study.directory / paths.PLAN_PATH).read_bytes()

    study.tables["main"][0]["group"] = "ill"
    target = paths.get_volume_path("main", "P2", "s01_T1w")
    assert "Another run is using" in study.run_snakemake(str(target), expect_success=False)

    first_run.communicate()
    assert first_run.returncode == 0
    assert (study.directory / paths.PLAN_PATH).read_bytes() == expected_plan


def test_job_refuses_a_plan_that_it_was_not_scheduled_from(study, monkeypatch):
    monkeypatch.chdir(study.directory)
    monkeypatch.setenv(locking.PLAN_VARIABLE, "")
    study.resolve_plan().save()
    locking.export_plan_hash()
    assert locking.load_scheduled_plan().study.seed == 0

    study.tables["main"][0]["age"] = 99
    study.resolve_plan().save()
    with pytest.raises(brainsweep.UserError, match="not the plan that this job was scheduled from"):
        locking.load_scheduled_plan()


def test_outdated_model_is_archived_even_by_a_failing_run(study, tmp_path):
    study.settings["methods"]["tissue"] = {"spacing": 48}
    study.run_snakemake()
    model_directory = study.directory / "results/models/group/tissue/P2/linear"
    scan_path = study.directory / "scans/1.nii.gz"
    copied_directory = shutil.copytree(model_directory, tmp_path / "copy")
    (expected_row,) = brainsweep.predict(model_directory, scan_path)

    for row in study.tables["main"]:
        row["group"] = {"ill": "well", "well": "ill"}[row["group"]]
    del study.settings["methods"]["tissue"]
    (study.directory / "scans/4.nii.gz").write_bytes(b"not an image")
    assert "2 models are not this study's any more" in study.run_snakemake(expect_success=False)
    assert not list((study.directory / paths.MODELS_DIRECTORY).rglob("model.json"))

    archived_directory = next((study.directory / paths.OUTDATED_DIRECTORY).glob("*/models/group/tissue/P2/linear"))
    (archived_row,) = brainsweep.predict(archived_directory, scan_path)
    assert archived_row["prediction"] == expected_row["prediction"]
    assert archived_row["qc"] == "flagged"
    assert "outdated" in archived_row["reason"]
    assert brainsweep.predict(copied_directory, scan_path) == [expected_row]


def test_identical_scans_in_two_folds_export_no_model(study):
    folds = study.resolve_plan().plan.cohorts["main"].folds
    other_fold_row = next(row for row in study.tables["main"] if folds[row["subject"]] != folds["s00"])
    shutil.copyfile(study.directory / "scans/0.nii.gz", study.directory / other_fold_row["image"])
    assert "Identical voxel data" in study.run_snakemake(expect_success=False)
    assert not list((study.directory / "results").rglob("model.json"))


def test_truncated_file_is_rebuilt_or_reported(study, tmp_path):
    study.run_snakemake()
    intact_directory = shutil.copytree(study.directory, tmp_path / "intact")
    assert "Rescans were not searched for in main" in (intact_directory / paths.INDEX_PATH).read_text()

    model_path = paths.get_fold_model_path("group", "voxels", "P2", "linear", 1)
    manifest_path = paths.get_preprocess_manifest_path("main", "P2", 0)
    for truncated_paths in ([paths.PREDICTIONS_PATH, model_path, manifest_path], [paths.PUBLISHED_PATH]):
        for path in truncated_paths:
            truncate_file(study.directory / path)
        study.run_snakemake()
        assert_same_results(study.directory, intact_directory)
        assert (study.directory / model_path).read_bytes() == (intact_directory / model_path).read_bytes()

    ledger_path = paths.get_ledger_path("main")  # the record of the folds, which cannot be rebuilt
    truncate_file(study.directory / ledger_path)
    assert f"{ledger_path} is cut off" in study.run_snakemake(expect_success=False)


def test_file_of_a_later_format_is_refused(tmp_path):
    store.save_arrays(tmp_path / "fit.safetensors", "key", {}, format=99)
    with pytest.raises(brainsweep.UserError, match="from a later release"):
        store.load_arrays(tmp_path / "fit.safetensors")


def test_provenance_lists_the_versions_that_made_cached_results(study, monkeypatch):
    features_directory = study.directory / "results/features/main/voxels/P2/every-fold"
    with monkeypatch.context() as patch:
        patch.setattr(store, "format_installed_versions", lambda: "torch 1.0")
        study.run_in_process(study.directory)
    feature_times = get_modification_times(features_directory)

    study.run_in_process(study.directory)
    provenance = json.loads((study.directory / paths.PROVENANCE_PATH).read_text())
    assert get_modification_times(features_directory) == feature_times
    assert provenance["versions"]["torch"] == f"1.0 and {provenance['page_versions']['torch']}"


def test_run_command_accepts_a_study_that_snakemake_cannot_parse(study):
    study_path = study.write_files()
    text = study_path.read_text().replace("main.tsv", "main.tsv\n    missing: [0000-00-00]")
    study_path.write_text(text + "# é\n", encoding="utf-16")

    command = [Path(sys.executable).with_name("brainsweep"), "run", "study.yaml"]
    for argument in ("--unlock", "cost"):  # the first must work in a directory that has had no run
        subprocess.run([*command, argument], cwd=study.directory, check=True, capture_output=True)
    assert read_result_table(study.directory, paths.COST_PATH).scans.tolist() == [8]
