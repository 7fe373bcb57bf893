"""Measure how long Snakemake takes to plan large studies, and how long `brainsweep check` takes to read them."""

import re
from random import Random

import yaml

from benchmarks.timing import measure_command
from brainsweep.utils.files import write_tsv

SCAN_COUNTS = (2_000, 20_000)
BIDS_STUDY = """
cohorts: {a: {bids: .}}
tasks: {age: {cohort: a, target: age, kind: regression}}
methods: voxels
"""


def write_large_study(directory, scan_count):
    """Write a study of MVR at six levels with two tasks, and return the path of its study.yaml.

    Planning reads no image, so the image files are empty.
    """
    rng = Random(0)
    lines = ["subject\timage\tage\tsex"]
    (directory / "scans").mkdir(parents=True)
    for index in range(scan_count):
        (directory / f"scans/{index}.nii.gz").touch()
        lines.append(f"s{index}\tscans/{index}.nii.gz\t{rng.uniform(20, 80):.1f}\t{rng.choice('FM')}")
    (directory / "scans.tsv").write_text("\n".join(lines))
    study = {
        "cohorts": {"large": {"table": "scans.tsv"}},
        "tasks": {
            "age": {"cohort": "large", "target": "age", "kind": "regression"},
            "sex": {"cohort": "large", "target": "sex", "kind": "classification"},
        },
        "levels": ["P2", "P3", "P4", "P5", "P6", "P7"],
        "encoder": {"model": "facebook/dinov2-small", "image_size": 224},
    }
    study_path = directory / "study.yaml"
    study_path.write_text(yaml.safe_dump(study))
    return study_path


def write_bids_study(directory, image_path, scan_count):
    """Write a BIDS directory whose scans are all links to `image_path`, with a study.yaml inside it."""
    participants = []
    for index in range(scan_count):
        subject = f"sub-{index}"
        anatomy_directory = directory / subject / "anat"
        anatomy_directory.mkdir(parents=True)
        (anatomy_directory / f"{subject}_T1w.nii.gz").symlink_to(image_path.absolute())
        participants.append({"participant_id": subject, "age": index % 60})
    write_tsv(directory / "participants.tsv", participants, [])
    (directory / "study.yaml").write_text(BIDS_STUDY)


def measure_dry_run(directory):
    """Return the ProcessMeasurement of a dry run of the study.yaml in `directory`."""
    return measure_command(directory, "run", "study.yaml", "--dry-run", "--cores", "1")


def measure_planning(scan_paths, directory):
    """Yield a table row for the dry run of a large study of each size. `scan_paths` is not used."""
    for scan_count in SCAN_COUNTS:
        study_path = write_large_study(directory / str(scan_count), scan_count)
        measurement = measure_dry_run(study_path.parent)
        job_count = int(re.search(r"(?m)^total +(\d+)", measurement.output)[1])
        yield measurement.format_row(f"`brainsweep run -n`, {job_count:,} jobs", f"{scan_count:,} scans")


def measure_checking(scan_paths, directory):
    """Yield table rows for a dry run of a BIDS directory of each size, and for `check`, which reads every header."""
    for scan_count in SCAN_COUNTS:
        bids_directory = directory / f"bids-{scan_count}"
        write_bids_study(bids_directory, scan_paths[0], scan_count)
        input_size = f"{scan_count:,} scans"
        yield measure_dry_run(bids_directory).format_row("`brainsweep run -n`, from BIDS", input_size)
        measurement = measure_command(bids_directory, "check", "study.yaml")
        yield measurement.format_row("`brainsweep check`, from BIDS", input_size)
