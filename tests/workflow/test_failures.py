"""Snakemake runs that fail: invalid studies, unreadable scans, killed processes and full disks."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from brainsweep.utils import paths
from tests.studies import SmallStudy, assert_same_results, get_modification_times, read_result_table

POLL_INTERVAL_SECONDS = 0.002


@pytest.fixture
def study(tmp_path, tiny_dinov3):
    study = SmallStudy(tmp_path / "study", tiny_dinov3)
    study.settings["folds"] = 2
    return study


def get_last_message(output):
    """Return brainsweep's last message in the output of a run."""
    return output[output.rindex("brainsweep: ") :]


def use_missing_encoder_directory(study):
    """Select an encoder directory that does not exist, with no network access."""
    study.settings["encoder"]["model"] = "./nowhere"
    study.environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(study.directory / "hub")}


def use_gated_encoder_offline(study):
    """Select the default encoder, with an empty hub cache and no network access."""
    del study.settings["encoder"]
    study.environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(study.directory / "hub")}


def kill_run_when_file_appears(study, pattern):
    """Start a run, kill all its processes once a file under results/ matches `pattern`, and unlock the directory."""
    process = subprocess.Popen(
        study.build_command(), cwd=study.directory, stderr=subprocess.DEVNULL, start_new_session=True
    )
    while not any((study.directory / "results").glob(pattern)):
        assert process.poll() is None
        time.sleep(POLL_INTERVAL_SECONDS)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    study.run_snakemake("--unlock")


@pytest.mark.parametrize(
    ("break_study", "expected_message"),
    [
        (lambda study: (study.directory / "scans/4.nii.gz").unlink(), r"cannot be found: line 6: .*4\.nii\.gz"),
        (lambda study: study.settings["tasks"]["group"].update(target="grop"), "Did you mean 'group'"),
        (lambda study: study.settings.update(level=["P2"]), "unknown key 'level'. Did you mean 'levels'"),
        (lambda study: study.settings.update(folds=7), "has 6 subjects, too few for 7 folds"),
        (use_missing_encoder_directory, "is no directory"),
        (use_gated_encoder_offline, "ask for access at https://huggingface.co/facebook/dinov3"),
    ],
    ids=["missing scan", "unknown column", "unknown key", "too many folds", "missing encoder", "gated encoder"],
)
def test_invalid_study_stops_before_any_job_with_one_message(study, break_study, expected_message):
    break_study(study)
    output = study.run_snakemake(expect_success=False)
    assert len(re.findall(expected_message, output)) == 1
    assert output.count("brainsweep: ") == 1
    assert not (study.directory / "results/logs").exists()


def test_failed_scan_stops_only_the_jobs_that_need_it(study, tmp_path):
    study.add_subject("=1+1", 32, file_name="with {braces} & 'quotes'.nii.gz")
    study.add_subject("<b>x</b>", 33)
    study.add_subject("007", 34)
    study.add_subject("../up", 35)
    future_time = time.time() + 1e6  # a scanner's clock may be wrong
    os.utime(study.directory / "scans/1.nii.gz", (future_time, future_time))
    study.run_snakemake()

    (study.directory / "scans/4.nii.gz").write_bytes(b"not an image")
    message = get_last_message(study.run_snakemake(expect_success=False))
    assert re.search(r"s04_T1w: .*4\.nii\.gz: it is cut off, damaged or not an image", message)
    qc_table = read_result_table(study.directory, paths.QC_PATH)
    assert qc_table.query("status == 'failed'").scan.tolist() == ["s04_T1w"]
    assert len(list((study.directory / "results/volumes/main/P2").glob("*.nii.gz"))) == 15
    for path in (paths.INDEX_PATH, paths.METRICS_PATH, paths.PREDICTIONS_PATH):
        assert not (study.directory / path).exists()

    study.settings["on_failure"] = "exclude"
    study.run_snakemake()
    subjects = set(read_result_table(study.directory, paths.PREDICTIONS_PATH).subject)
    assert {"'=1+1", "<b>x</b>", "007", "../up"} < subjects
    assert len(subjects) == 15
    assert "Left out with a failed scan: 1</summary>s04" in (study.directory / paths.INDEX_PATH).read_text()

    # The setting that the error message suggests gives the same results.
    del study.settings["on_failure"]
    study.settings["cohorts"]["main"] |= yaml.safe_load(re.search("exclude: .*", message)[0])
    assert_same_results(study.directory, study.run_in_process(tmp_path / "excluded", folds_source=study.directory))


def test_killed_run_resumes_without_repeating_finished_work(study, tmp_path):
    volume_directory = study.directory / "results/volumes/main/P2"
    kill_run_when_file_appears(study, "volumes/main/P2/s*.json")
    finished_scans = tuple(path.stem for path in volume_directory.glob("s*.json"))
    assert 0 < len(finished_scans) < 12
    finished_times = {
        name: modification_time
        for name, modification_time in get_modification_times(volume_directory).items()
        if name.startswith(finished_scans)
    }

    kill_run_when_file_appears(study, "fits/main/mvr/P2/*/fit.safetensors")
    kill_run_when_file_appears(study, "features/main/mvr/P2/fold-0/s*.safetensors")
    study.run_snakemake()
    assert finished_times.items() <= get_modification_times(volume_directory).items()
    assert not [path for path in (study.directory / "results").rglob(".*partial*") if path.is_file()]
    assert_same_results(study.directory, study.run_in_process(tmp_path / "uninterrupted"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always-full device")
def test_full_disk_is_reported_and_finished_volumes_are_kept(study):
    volume_path = study.directory / paths.get_volume_path("main", "P2", "s11_T1w")
    volume_path.parent.mkdir(parents=True)
    volume_path.with_name(f".partial.{volume_path.name}").symlink_to("/dev/full")
    assert "The disk is full" in get_last_message(study.run_snakemake("cost", expect_success=False))
    assert not volume_path.exists()

    computed_scans = [scan for scans in study.run_and_list_computed("cost").values() for scan in scans]
    assert computed_scans == ["s11_T1w"]
    assert read_result_table(study.directory, paths.COST_PATH).scans.tolist() == [12]
    assert (study.directory / paths.COST_PAGE_PATH).exists()
    for name in ("fits", "weights", "features"):
        assert not (study.directory / "results" / name).exists()
