"""Whole commands on real scans, each measured as a process of its own."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

import yaml

from benchmarks.timing import ComparisonRow, measure_command, measure_python_process
from brainsweep.utils.files import write_tsv

PREDICT_SCRIPT = "import sys, brainsweep; brainsweep.predict(sys.argv[1], sys.argv[2:])"
SCAN_FEATURES_SCRIPT = "import sys, brainsweep; brainsweep.ScanFeatures('tissue').fit_transform(sys.argv[1:])"
MVR_SCRIPT = """
import sys, brainsweep, nibabel
brainsweep.MVR().fit_transform([nibabel.load(path).get_fdata(dtype='f4') for path in sys.argv[1:]])
"""


def measure_study(scans, directory):
    """Yield a row that compares a whole study, from raw scans to the report, with `benchmarks.plain_study`.

    It needs two cores and at least five scans. The labels are arbitrary.
    """
    study_directory = directory / "study"
    study_directory.mkdir()
    rows = [
        {"subject": index, "image": scan.absolute(), "value": index, "fold": index % 5}
        for index, scan in enumerate(scans)
    ]
    write_tsv(study_directory / "scans.tsv", rows, [])
    settings = {
        "cohorts": {"a": {"table": "scans.tsv"}},
        "tasks": {"value": {"cohort": "a", "target": "value", "kind": "regression"}},
        "encoder": {"model": "facebook/dinov2-small", "image_size": 224},
        "robustness": {"scans": 0},  # the plain build has no such test
    }
    (study_directory / "study.yaml").write_text(yaml.safe_dump(settings))

    with ThreadPoolExecutor() as executor:  # on one core each, concurrently, since the plain build takes hours
        plain_future = executor.submit(
            measure_python_process, study_directory, "-m", "benchmarks.plain_study", "scans.tsv"
        )
        brainsweep_run = _measure_run(study_directory)
        plain_run = plain_future.result()
    yield ComparisonRow(
        f"A five-fold MVR study of {len(scans)} scans",
        "the plain build",
        plain_run.seconds,
        brainsweep_run.seconds,
        f"peak {brainsweep_run.peak_mb:.0f} MB against {plain_run.peak_mb:.0f} MB",
    )


def measure_interfaces(scans, directory):
    """Yield a row for each command and Python function, on few scans and on more. The model is `voxels` at P7."""
    yield measure_command(directory, "--help").format_row("`brainsweep --help`", "")
    yield measure_command(directory, "doctor").format_row("`brainsweep doctor`", "")
    model_directory = _train_model(directory / "model")
    for scan_count in (1, 10):
        yield from _measure_scan_interfaces(scans, scan_count, model_directory, directory / f"interfaces-{scan_count}")
    for scan_count in (4, 40):
        yield _measure_adaptation(scans, scan_count, model_directory, directory)


def _measure_run(directory, *targets):
    """Measure `brainsweep run` on the study in `directory`, on one core."""
    return measure_command(directory, "run", "study.yaml", *targets, "--cores", "1")


def _train_model(directory):
    """Run a small synthetic study in `directory`, and return the directory of its model."""
    directory.mkdir()
    settings = {
        "cohorts": {"a": {"synthetic": 6}},
        "tasks": {"age": {"cohort": "a", "target": "age", "kind": "regression"}},
        "methods": "voxels",
        "folds": 3,
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(settings))
    _measure_run(directory)
    return directory / "results/models/age/voxels/P7/linear"


def _measure_scan_interfaces(scans, scan_count, model_directory, directory):
    """Yield a row for each interface that takes a list of scans, which are repeated to reach `scan_count`."""
    directory.mkdir()
    scan_paths = []
    for index, scan in enumerate(islice(cycle(scans), scan_count)):
        scan_path = directory / f"{index}-{scan.name}"
        scan_path.symlink_to(scan.absolute())
        scan_paths.append(scan_path)
    input_size = "1 scan" if scan_count == 1 else f"{scan_count} scans"

    measurement = measure_command(directory, "preprocess", *scan_paths, "--out", "out")
    yield measurement.format_row("`brainsweep preprocess`, P7", input_size)

    rows = [{"subject": "one", "session": index, "image": path} for index, path in enumerate(scan_paths)]
    write_tsv(directory / "scans.tsv", rows, [])
    (directory / "study.yaml").write_text("cohorts: {a: {table: scans.tsv}}")
    yield _measure_run(directory, "cost").format_row("`brainsweep run … cost`, P7", input_size)

    measurement = measure_command(directory, "predict", model_directory, *scan_paths)
    yield measurement.format_row("`brainsweep predict`", input_size)

    measurement = measure_python_process(directory, "-c", PREDICT_SCRIPT, model_directory, *scan_paths)
    yield measurement.format_row("`brainsweep.predict`", input_size)

    measurement = measure_python_process(directory, "-c", SCAN_FEATURES_SCRIPT, *scan_paths)
    yield measurement.format_row("`ScanFeatures('tissue').fit_transform`", input_size)

    measurement = measure_python_process(directory, "-c", MVR_SCRIPT, *directory.glob("out/*.nii.gz"))
    yield measurement.format_row("`MVR().fit_transform`", input_size)


def _measure_adaptation(scans, scan_count, model_directory, directory):
    """Return the row of `brainsweep adapt` on `scan_count` labelled scans."""
    rows = [
        {"subject": index, "image": scan.absolute(), "age": 20 + index}
        for index, scan in enumerate(islice(cycle(scans), scan_count))
    ]
    write_tsv(directory / "local.tsv", rows, [])
    arguments = ["adapt", model_directory, "--table", "local.tsv", "--out", f"adapted-{scan_count}"]
    return measure_command(directory, *arguments).format_row("`brainsweep adapt`", f"{scan_count} scans")
