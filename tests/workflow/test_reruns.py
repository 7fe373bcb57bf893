"""Each row of docs/reruns.md: which jobs a change starts, and what they compute.

Snakemake reruns the jobs whose keys changed, so most tests compare the keys and run those jobs in this process. A few
run Snakemake itself, and one of them checks that both ways give the same answer.
"""

import logging
import os
import re
import shutil
from contextlib import chdir
from copy import deepcopy

import pytest

from brainsweep.execution.graph import JobGraph
from brainsweep.utils import paths
from brainsweep.utils.versions import STAGE_VERSIONS
from tests.studies import (
    COMPUTED_ITEM_PATTERN,
    SHORT_PRETRAINING,
    SHORT_TRAINING,
    TINY_NETWORK,
    SmallStudy,
    assert_same_results,
    get_job_name,
    get_modification_times,
    read_result_table,
    run_job,
    skip_figure_rendering,
)
from tests.support import make_ellipsoid, save_nifti, save_tiny_encoder

# A run's work is a dict from each job that starts to the items that the job computes and does not find cached.
FOLDS = range(2)
REPORT_WORK = {"report/report": []}
SCAN_CHECK_WORK = {"summarise_qc/summarise_qc": [], "validate_scans/validate_scans": []}


class IncrementalRunner:
    """Runs, in this process, the jobs of a finished study whose keys have changed since its last run."""

    def __init__(self, study, caplog, scratch_directory):
        self.study = study
        self.caplog = caplog
        self.scratch_directory = scratch_directory
        self.previous_keys = study.get_job_keys()

    def list_stale_jobs(self):
        """Return the names of the jobs that are new, or whose keys have changed."""
        return {name for name, key in self.study.get_job_keys().items() if key != self.previous_keys.get(name)}

    def run_stale_jobs(self):
        """Run the stale jobs, and return their work."""
        stale_jobs = self.list_stale_jobs()
        work = {}
        with chdir(self.study.directory), skip_figure_rendering(), self.caplog.at_level(logging.INFO, "brainsweep"):
            planning_result = self.study.resolve_plan()
            planning_result.save()
            for job in JobGraph(planning_result.plan).list_jobs():
                if get_job_name(job) in stale_jobs:
                    self.caplog.clear()
                    run_job(job)
                    log_text = "\n".join(self.caplog.messages)
                    work[get_job_name(job)] = re.findall(f"^{COMPUTED_ITEM_PATTERN}", log_text, re.MULTILINE)
        self.previous_keys = self.study.get_job_keys()
        return work

    def assert_work(self, expected_work):
        """Assert that a rerun does exactly `expected_work`, and gives the results of a run from scratch."""
        assert self.run_stale_jobs() == expected_work
        assert_matches_run_from_scratch(self.study, self.scratch_directory)


def assert_matches_run_from_scratch(study, directory):
    """Assert that the study's results equal those of a run with the same folds in another `directory`."""
    assert_same_results(study.directory, study.run_in_process(directory, folds_source=study.directory))


def assert_snakemake_work(study, expected_work, scratch_directory):
    """Assert that a dry run announces the jobs of `expected_work`, and that a real run does exactly that work."""
    modification_times = get_modification_times(study.directory / "results")
    assert study.list_planned_jobs() == expected_work.keys()
    assert get_modification_times(study.directory / "results") == modification_times
    assert study.run_and_list_computed() == expected_work
    assert_matches_run_from_scratch(study, scratch_directory)


def create_study(directory, encoder, subject_count=12):
    """Create a study with two folds."""
    study = SmallStudy(directory, encoder, subject_count)
    study.settings["folds"] = len(FOLDS)
    return study


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, tiny_dinov3):
    """Run a study once through Snakemake, and return it with a backup of its directory."""
    study = create_study(tmp_path_factory.mktemp("reruns"), tiny_dinov3)
    planned_jobs = study.list_planned_jobs()
    assert not (study.directory / "results").exists()
    assert study.run_and_list_computed().keys() == planned_jobs
    backup_directory = shutil.copytree(study.directory, tmp_path_factory.mktemp("backup"), dirs_exist_ok=True)
    return study, backup_directory


@pytest.fixture
def study(first_run):
    """Restore the study as its first run left it. A test must not alter a scan, whose ctime cannot be restored."""
    finished_study, backup_directory = first_run
    for name in ("results", ".snakemake"):
        shutil.rmtree(finished_study.directory / name, ignore_errors=True)
        shutil.copytree(backup_directory / name, finished_study.directory / name)
    return deepcopy(finished_study)


@pytest.fixture
def runner(study, caplog, tmp_path):
    return IncrementalRunner(study, caplog, tmp_path)


def get_batches(study, cohort="main"):
    """Return the scan names of each of a cohort's batches."""
    batches = study.resolve_plan().plan.cohorts[cohort].batches
    return {batch: [scan.name for scan in scans] for batch, scans in batches.items()}


def get_other_folds(study, subject):
    """Return the folds that train on `subject`."""
    test_fold = study.resolve_plan().plan.cohorts["main"].folds[subject]
    return [fold for fold in FOLDS if fold != test_fold]


def build_fit_work(folds, method="mvr", level="P2"):
    """Build the work of fitting a reduction in each of `folds`."""
    return {f"fit/main.{method}.{level}.{fold}": [f"fold {fold}"] for fold in folds}


def build_encoding_work(study, folds, method="mvr", level="P2", source="main", new_scan=None):
    """Build the work of encoding every scan under the fits of `folds`, and `new_scan` under every fit."""
    work = {}
    for batch, scans in get_batches(study, source).items():
        rows = []
        for scan in scans:
            rows += [f"{scan} for fold-{fold}" for fold in (FOLDS if scan == new_scan else folds)]
        work[f"encode/main.{method}.{level}.{source}.{batch}"] = rows
    return work


def build_probe_work(folds, task="group", method="mvr", level="P2"):
    """Build the work of fitting one probe in each of `folds`."""
    return {f"probe/{task}.{method}.{level}": [f"fold {fold}" for fold in folds]}


def build_new_scan_work(study, subject):
    """Build the work that follows when a subject's scan is added or replaced."""
    scan = study.resolve_plan().plan.cohorts["main"].scans[f"{subject}_T1w"]
    training_folds = get_other_folds(study, subject)
    return (
        {f"preprocess/main.P2.{scan.batch}": [scan.name], f"summarise/main.mvr.P2.{scan.batch}": [scan.name]}
        | build_fit_work(training_folds)
        | build_encoding_work(study, training_folds, new_scan=scan.name)
        | build_probe_work(training_folds)
        | SCAN_CHECK_WORK
        | REPORT_WORK
    )


def build_new_representation_work(study, method, level, *, reuses_summaries):
    """Build the work of a new method, or of a method at a new level, after preprocessing."""
    summary_work = {
        f"summarise/main.{method}.{level}.{batch}": [] if reuses_summaries else scans
        for batch, scans in get_batches(study).items()
    }
    return (
        summary_work
        | build_fit_work(FOLDS, method, level)
        | build_encoding_work(study, FOLDS, method, level)
        | build_probe_work(FOLDS, method=method, level=level)
        | REPORT_WORK
    )


def test_reordered_rows_and_unused_column_rerun_nothing(study, tmp_path):
    study.tables["main"].reverse()
    study.tables["main"][0]["note"] = "seen again"
    assert_snakemake_work(study, {}, tmp_path)


def test_edited_label_refits_the_folds_that_train_on_it(study, runner):
    row = study.tables["main"][0]
    row["group"] = "ill"
    runner.assert_work(build_probe_work(get_other_folds(study, row["subject"])) | REPORT_WORK)


def test_added_task_fits_only_its_probes(study, runner):
    study.settings["tasks"]["age"] = {"cohort": "main", "target": "age", "kind": "regression"}
    runner.assert_work(build_probe_work(FOLDS, task="age") | REPORT_WORK)


def test_changed_task_refits_its_probes(study, runner):
    study.settings["tasks"]["group"]["positive"] = "well"
    runner.assert_work(build_probe_work(FOLDS) | REPORT_WORK)


def test_added_probe_is_the_only_one_fitted(study, runner):
    study.settings["probes"] = ["linear", "knn"]
    runner.assert_work(build_probe_work(FOLDS) | REPORT_WORK)
    del study.settings["probes"]
    runner.assert_work(build_probe_work([]) | REPORT_WORK)


def test_deleted_fit_is_the_only_result_recomputed(study, tmp_path):
    shutil.rmtree(study.directory / "results/fits/main/mvr/P2/fold-1")
    # The new fit is identical, so the later jobs find their results cached.
    expected_work = build_fit_work([1]) | build_encoding_work(study, []) | build_probe_work([]) | REPORT_WORK
    assert_snakemake_work(study, expected_work, tmp_path)


def test_added_subject_reruns_exactly_the_jobs_whose_keys_changed(study, runner, tmp_path):
    previous_folds = read_result_table(study.directory, paths.get_folds_path("main"))
    study.add_subject("newcomer", 13)
    expected_work = build_new_scan_work(study, "newcomer")
    assert runner.list_stale_jobs() == expected_work.keys()
    assert_snakemake_work(study, expected_work, tmp_path)

    folds = read_result_table(study.directory, paths.get_folds_path("main"))
    assert folds.query("subject != 'newcomer'").values.tolist() == previous_folds.values.tolist()


def test_scan_replaced_with_same_size_and_time_is_recomputed(tmp_path, tiny_dinov3):
    study = create_study(tmp_path / "study", tiny_dinov3)
    study.run_snakemake()

    scan_path = study.directory / "scans/3.nii.gz"
    original_status = scan_path.stat()
    content = save_nifti(scan_path, make_ellipsoid(103).round()).read_bytes()
    scan_path.write_bytes(content.ljust(original_status.st_size, b"\0"))  # gzip allows trailing zeros
    os.utime(scan_path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert scan_path.stat().st_size == original_status.st_size
    assert_snakemake_work(study, build_new_scan_work(study, "s03"), tmp_path / "scratch")


def test_changed_encoder_reencodes_and_rebuilds_a_deleted_volume(study, runner, tmp_path_factory):
    study.settings["encoder"]["model"] = str(save_tiny_encoder(tmp_path_factory.mktemp("encoder"), seed=1))
    (study.directory / paths.get_volume_path("main", "P2", "s05_T1w")).unlink()
    encoding_work = build_encoding_work(study, FOLDS)
    items = next(items for items in encoding_work.values() if "s05_T1w for fold-0" in items)
    items.insert(items.index("s05_T1w for fold-0"), "s05_T1w")  # the volume is rebuilt just before it is encoded
    runner.assert_work({"weights/weights": []} | encoding_work | build_probe_work(FOLDS) | REPORT_WORK)


def test_added_external_cohort_refits_nothing(study, runner):
    for seed in range(200, 204):
        study.add_subject(f"x{seed}", seed, cohort="pilot")
    study.settings["tasks"]["group"]["external"] = ["pilot"]
    runner.assert_work(
        {"preprocess/pilot.P2.0": get_batches(study, "pilot")[0], "score/group.mvr.P2.pilot": []}
        | build_encoding_work(study, FOLDS, source="pilot")
        | SCAN_CHECK_WORK
        | REPORT_WORK
    )


def test_raised_stage_version_recomputes_only_that_stage(study, runner, monkeypatch):
    monkeypatch.setitem(STAGE_VERSIONS, "fit", STAGE_VERSIONS["fit"] + 1)
    runner.assert_work(build_fit_work(FOLDS) | build_encoding_work(study, []) | build_probe_work([]) | REPORT_WORK)


def test_added_method_reuses_compatible_summaries(study, runner):
    study.settings["methods"]["base"] = study.settings["methods"]["mvr"] | {"kind": "mvr", "components": 1}
    runner.assert_work(build_new_representation_work(study, "base", "P2", reuses_summaries=True))


def test_added_level_reuses_shared_preprocessing_steps(study, runner):
    step_times = get_modification_times(study.directory / "results/work/steps")
    study.settings["levels"].append("P1")
    preprocessing_work = {f"preprocess/main.P1.{batch}": scans for batch, scans in get_batches(study).items()}
    representation_work = build_new_representation_work(study, "mvr", "P1", reuses_summaries=False)
    runner.assert_work(preprocessing_work | representation_work | SCAN_CHECK_WORK)
    assert get_modification_times(study.directory / "results/work/steps") == step_times


def test_pretraining_is_repeated_only_for_an_overlap(tmp_path, caplog):
    study = create_study(tmp_path / "study", "unused/model", subject_count=8)
    study.add_corpus()
    study.settings["methods"] = {"mae": SHORT_PRETRAINING | {"corpus": ["corpus"], "untrained": False}}
    del study.settings["encoder"]  # the default is gated, and a 3D encoder must not need it
    study.run_snakemake()
    runner = IncrementalRunner(study, caplog, tmp_path / "scratch")

    study.settings["tasks"]["group"]["external"] = ["pilot"]
    study.add_subject("stranger", 400, cohort="pilot")
    assert {job: items for job, items in runner.run_stale_jobs().items() if items} == {
        "preprocess/pilot.P2.0": ["stranger_T1w"],
        "encode/main.mae.P2.pilot.0": ["stranger_T1w for every-fold"],
    }

    study.add_subject("renamed", 301, cohort="pilot")  # the voxels of one of the corpus's scans
    assert runner.run_stale_jobs()["pretrain/mae.P2"] == ["encoder"]
    assert_matches_run_from_scratch(study, tmp_path / "scratch")


def test_network_is_retrained_only_for_its_training_labels(tmp_path):
    study = create_study(tmp_path, "unused/model")
    study.add_subject("stranger", 400, cohort="pilot")
    study.settings["tasks"]["group"]["external"] = ["pilot"]
    study.settings["methods"] = {"scratch": TINY_NETWORK | {"training": SHORT_TRAINING}}
    study.run_snakemake()

    study.tables["pilot"][0]["group"] = "ill"
    assert study.list_planned_jobs() == {"assess_external/group.scratch.P2.pilot", *REPORT_WORK}
    study.tables["main"][0]["group"] = "ill"
    planned_rules = {job.split("/")[0] for job in study.list_planned_jobs()}
    assert planned_rules == {"train", "assess", "assess_external", "report"}


def test_deleted_volume_is_rebuilt_only_on_request(study):
    volume_path = paths.get_volume_path("main", "P2", "s01_T1w")
    expected_content = (study.directory / volume_path).read_bytes()
    (study.directory / volume_path).unlink()
    assert study.list_planned_jobs() == set()
    assert study.run_and_list_computed(str(volume_path)) == {"volume/main.P2.s01_T1w": ["s01_T1w"]}
    assert (study.directory / volume_path).read_bytes() == expected_content


def test_every_job_starts_if_snakemake_metadata_does_not_match_the_results(study):
    all_jobs = study.list_planned_jobs("--forceall") - {"folds/main"}
    (study.directory / paths.LAST_RUN_PATH).write_text("as in results restored from a backup")
    assert study.list_planned_jobs() == all_jobs
    shutil.rmtree(study.directory / ".snakemake")
    assert study.list_planned_jobs() == all_jobs
