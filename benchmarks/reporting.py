"""Time the report of a large study, made from simulated scores and one real scan's volumes."""

from contextlib import chdir

import numpy as np

from benchmarks.planning import write_large_study
from benchmarks.timing import measure_python_process
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.loading import load_study
from brainsweep.execution.jobs.reports import WriteCostPage, create_scoring_job
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.scores import Scores
from brainsweep.execution.stages.report import write_cost_page
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import paths
from brainsweep.utils.files import write_json

SCAN_COUNTS = (2_000, 20_000)
COHORT_NAME = "large"
WRITE_REPORT_CODE = """
from brainsweep.cohorts.plan import Plan
from brainsweep.execution.jobs.reports import WriteReport
from brainsweep.execution.stages.report import write_report
write_report(WriteReport(Plan.load()))
"""
STUDY_OVERRIDES = {
    "levels": ["P0", "P1", "P2", "P3", "P4"],  # an aligned level would have a map, which reads every scan's volume
    "methods": ["tokens", "raptor"],
    "probes": ["linear", "knn", "adamw"],
    "robustness": {"scans": 0},
}
FEATURE_METADATA = {
    "seconds": 1.0,
    "peak_memory_mb": 1,
    "precision": "",
    "device": "",
    "hardware": "",
    "threads": 1,
    "key": 24 * "0",
}


def measure_reporting(scan_paths, directory):
    """Yield a row for each of `SCAN_COUNTS`, in a study of five levels, two methods, three probes and two tasks."""
    scan_path = scan_paths[0].absolute()
    for scan_count in SCAN_COUNTS:
        study_path = write_large_study(directory / f"report-{scan_count}", scan_count)
        with chdir(study_path.parent):
            for image_path in study_path.parent.glob("scans/*"):
                image_path.unlink()
                image_path.symlink_to(scan_path)
            planning_result = resolve_study(load_study([study_path], STUDY_OVERRIDES))
            planning_result.save()
            plan = planning_result.plan
            _write_manifests(plan, ScanSource(scan_path, directory / "reporting", plan.study.preprocessing))
            _write_simulated_scores(plan)
            write_cost_page(WriteCostPage(plan))  # preprocesses the volumes that the report pictures

            measurement = measure_python_process(study_path.parent, "-c", WRITE_REPORT_CODE)
            page_mb = paths.INDEX_PATH.stat().st_size / 1e6
            yield measurement.format_row(f"The report, of {page_mb:.1f} MB", f"{scan_count:,} scans")


def _write_manifests(plan, source):
    """Write the preprocessing and encoding manifests as if every scan were `source`."""
    write_json(paths.WEIGHTS_PATH, {"model": "", "revision": "", "folder": ""})
    for level in plan.study.levels:
        sidecar = preprocess_scan(source, level, paths.WORK_DIRECTORY / "volume.nii.gz")
        for batch, scans in plan.cohorts[COHORT_NAME].batches.items():
            sidecars = {scan.name: sidecar for scan in scans}
            write_json(paths.get_preprocess_manifest_path(COHORT_NAME, level, batch), sidecars)
            features = {"rows": {scan.name: {"every-fold": FEATURE_METADATA} for scan in scans}}
            for method in plan.study.methods:
                write_json(paths.get_features_manifest_path(COHORT_NAME, method, level, COHORT_NAME, batch), features)


def _write_simulated_scores(plan):
    """Write, for every model, held-out outputs that are the targets plus noise."""
    rng = np.random.default_rng(0)
    for task_name, method, level in plan.list_model_keys():
        dataset = TaskDataset(plan, task_name, COHORT_NAME)
        is_classification = bool(dataset.task.class_names)
        model_arrays = {"threshold": np.array([0.5])} if is_classification else {}
        scores = Scores()
        for fold in dataset.folds:
            targets = dataset.get_targets(dataset.get_test_cases(fold))
            signal = np.eye(2)[targets] / 10 if is_classification else targets[:, None] / 50
            for probe in plan.study.probes:
                outputs = dataset.task.family.apply_inverse_link(50 * (signal + rng.normal(0, 0.1, signal.shape)))
                scores.add_fold(dataset, probe, fold, outputs[None], model_arrays)
        scores.save(create_scoring_job(plan, task_name, method, level).get_output_path())
