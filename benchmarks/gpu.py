"""The GPU table. It needs no download: the encoder is DINOv3-B with random weights, which are as fast as real ones.

Release 0.3.0 is run only through its command line, so nothing here depends on the names inside it.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch
import yaml
from transformers import DINOv3ViTConfig, DINOv3ViTModel
from transformers.utils import logging as transformers_logging

from benchmarks import representing, training
from benchmarks.timing import ComparisonRow
from brainsweep.methods.planar.normalisation import IMAGENET_NORMALISATION, PROCESSOR_CONFIG
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.phantom import make_head
from brainsweep.utils import hardware, paths
from brainsweep.utils.files import read_tsv, write_json, write_tsv
from brainsweep.utils.processes import map_with_prefetch

RELEASE_COMMIT = "9f97961"
DINOV3_B_CONFIG = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_register_tokens": 4}
IMAGE_SIZE = 256
SYNTHETIC_SCAN_COUNT = 120
PREDICTED_SCAN_COUNT = 4
STDOUT_FILE_NAME = "stdout.txt"  # of the latest command in a directory
MAX_LOG_CHARACTERS = 2000  # of each log that an error quotes
HIDDEN_GPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": ""}


class Workload:
    """The scans, the encoder and the deadline that the benchmarks share.

    Parameters
    ----------
    directory
        An empty working directory.
    table_path
        A table with `subject`, `image` and `age`, or None for a synthetic cohort.
    release_directory
        A checkout of release 0.3.0, or None to export it from git.
    time_limit
        The seconds from now after which the release's study is stopped.
    """

    def __init__(self, directory, table_path, release_directory, time_limit):
        self.deadline = time.monotonic() + time_limit
        self.directory = directory
        self.release_directory = release_directory
        self.is_synthetic = table_path is None
        self.table_path = (table_path or write_synthetic_cohort(directory / "synthetic")).absolute()
        self.rows = read_tsv(self.table_path)
        self.scans = [self.table_path.parent / row["image"] for row in self.rows]
        self.encoder_directory = directory / "encoder"
        save_random_encoder(self.encoder_directory)

    def create_study(self, method):
        """Write a five-fold study of age at P7, with default settings, into a new directory, and return that."""
        settings = {
            "cohorts": {"main": {"table": str(self.table_path)}},
            "tasks": {"age": {"cohort": "main", "target": "age", "kind": "regression"}},
            "levels": ["P7"],
            "methods": [method],
            "encoder": {"model": str(self.encoder_directory), "image_size": IMAGE_SIZE},
        }
        if self.is_synthetic:  # the heads share one anatomy, and would be taken for duplicates
            settings["different_people"] = [[f"main/{row['subject']}" for row in self.rows]]
        study_directory = self.directory / f"{method}-{len(self.list_studies(method))}"
        study_directory.mkdir()
        (study_directory / "study.yaml").write_text(yaml.safe_dump(settings))
        return study_directory

    def list_studies(self, method):
        """Return the directories that `create_study` has made for `method`."""
        return sorted(self.directory.glob(f"{method}-*"))

    def export_release(self):
        """Return the source directory of release 0.3.0, or None if none was given and git does not have it."""
        if self.release_directory:
            return self.release_directory.absolute() / "src"
        repository = Path(__file__).parents[1]
        archive = subprocess.run(["git", "archive", RELEASE_COMMIT], cwd=repository, capture_output=True)
        if archive.returncode:
            return None
        export_directory = self.directory / "release"
        export_directory.mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=export_directory, check=True)
        return export_directory / "src"


def describe_machine():
    """Return the GPU, the cores and the version of torch, as one line."""
    cores = f"{len(os.sched_getaffinity(0))} cores of {hardware.get_processor_name()}"
    return f"{hardware.describe_hardware()['hardware']}, {cores}, torch {torch.__version__}"


def save_random_encoder(directory):
    """Save a DINOv3-B with random weights in the Hugging Face layout."""
    transformers_logging.disable_progress_bar()
    torch.manual_seed(0)
    DINOv3ViTModel(DINOv3ViTConfig(**DINOV3_B_CONFIG)).save_pretrained(directory)
    statistics = {"image_mean": IMAGENET_NORMALISATION.mean, "image_std": IMAGENET_NORMALISATION.std}
    write_json(directory / PROCESSOR_CONFIG, statistics)


def write_synthetic_cohort(directory):
    """Write synthetic heads aged 20 to 80 and their table, and return the table's path."""

    def write_head(index):
        """Write one head, and return its row."""
        age = 20 + 60 * index / SYNTHETIC_SCAN_COUNT
        head, _ = make_head(age, False, seed=index)
        write_volume(directory / f"{index}.nii.gz", head)
        return {"subject": f"s{index}", "image": f"{index}.nii.gz", "age": age}

    rows = list(map_with_prefetch(write_head, range(SYNTHETIC_SCAN_COUNT), hardware.get_scan_concurrency()))
    write_tsv(directory / "scans.tsv", rows, [])
    return directory / "scans.tsv"


def time_command(directory, *arguments, environment=None, timeout=None):
    """Run `brainsweep` in `directory`, and return its seconds, or infinity if it was stopped at `timeout` seconds."""
    log_path = directory / "command.log"
    start_time = time.perf_counter()
    with (directory / STDOUT_FILE_NAME).open("w") as stdout_file, log_path.open("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "brainsweep", *map(str, arguments)],
            cwd=directory,
            env=os.environ | (environment or {}),
            stdout=stdout_file,
            stderr=log_file,
            start_new_session=True,
        )
    try:
        exit_status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return np.inf
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if exit_status:
        failed_job_logs = re.findall(r"A job failed: see (\S+)\.", log_path.read_text())
        quoted_paths = [log_path, *failed_job_logs[:1]]
        raise RuntimeError("\n".join((directory / path).read_text()[-MAX_LOG_CHARACTERS:] for path in quoted_paths))
    return time.perf_counter() - start_time


def time_study(study_directory, environment=None, timeout=None):
    """Run the study in `study_directory`, and return its seconds as `time_command` does."""
    return time_command(study_directory, "run", "study.yaml", environment=environment, timeout=timeout)


def measure_p7(workload):
    """Time `brainsweep preprocess` with its start-up, and give the rate after start-up too."""
    arguments = ["preprocess", *workload.scans, "--out"]
    cpu_seconds = time_command(workload.directory, *arguments, "volumes-cpu", environment=HIDDEN_GPU_ENVIRONMENT)
    gpu_seconds = time_command(workload.directory, *arguments, "volumes-gpu")

    scan_count = len(workload.scans)
    finish_times = sorted(path.stat().st_mtime for path in workload.directory.glob("volumes-gpu/*.json"))
    start_up_scan_count = min(len(os.sched_getaffinity(0)), scan_count // 2)  # the first scan of each core
    start_up_end_time = fmean(finish_times[:start_up_scan_count])
    steady_rate = (scan_count - start_up_scan_count) / (finish_times[-1] - start_up_end_time)
    rates = f"{scan_count / gpu_seconds:.1f} scans/s, and {steady_rate:.1f} after start-up"
    yield ComparisonRow(f"P7 of {scan_count} scans, file to file", "the GPU hidden", cpu_seconds, gpu_seconds, rates)


def measure_encoder(workload):
    """Time the 2D encoder beside the stock transformers model."""
    yield from representing.measure_encoding(
        workload.scans[:1], workload.directory, workload.encoder_directory, IMAGE_SIZE
    )


def measure_pretraining(workload):
    """Time MAE and JEPA beside the dense model."""
    yield from training.measure_pretraining(workload.scans, workload.directory)


def measure_ensemble(workload):
    """Time a study of the default method, without and with the GPU."""
    cpu_seconds = time_study(workload.create_study("ensemble"), HIDDEN_GPU_ENVIRONMENT)
    gpu_seconds = time_study(workload.create_study("ensemble"))
    operation = f"An `ensemble` study of {len(workload.scans)} scans"
    yield ComparisonRow(operation, "the GPU hidden", cpu_seconds, gpu_seconds)


def measure_mvr(workload):
    """Time an MVR study, and then the release's. If that is stopped at the deadline, the ratio is a lower bound."""
    operation = f"An MVR study of {len(workload.scans)} scans"
    seconds = time_study(workload.create_study("mvr"))
    source_directory = workload.export_release()
    timeout = workload.deadline - time.monotonic()
    skip_reasons = []
    if source_directory is None:
        skip_reasons.append("git has no copy of the release: give --release")
    if not hasattr(torch.jit, "load"):
        skip_reasons.append("the release needs torch 2.15 or earlier")
    if timeout <= 0:
        skip_reasons.append("no time was left for the release: raise --time-limit")
    if skip_reasons:
        yield ComparisonRow(operation, "release 0.3.0", np.nan, seconds, "; ".join(skip_reasons))
        return

    environment = {"PYTHONPATH": os.pathsep.join([str(source_directory), os.environ.get("PYTHONPATH", "")])}
    study_directory = workload.create_study("mvr").rename(workload.directory / "release-study")
    release_seconds = time_study(study_directory, environment, timeout)
    remark = "a lower bound: the release was stopped unfinished" if release_seconds == np.inf else ""
    yield ComparisonRow(operation, "release 0.3.0", min(release_seconds, timeout), seconds, remark)


def measure_agreement(workload):
    """Compare two runs of the MVR study, and one model's predictions on the GPU and on the CPU."""
    while len(workload.list_studies("mvr")) < 2:
        time_study(workload.create_study("mvr"))
    first_study, second_study = workload.list_studies("mvr")[:2]
    first_ages = read_predictions(first_study / paths.PREDICTIONS_PATH)
    second_ages = read_predictions(second_study / paths.PREDICTIONS_PATH)
    yield f"\nTwo runs' held-out ages differ by at most {(first_ages - second_ages).abs().max():.2g} years."

    model_directory = first_study / paths.get_model_description_path("age", "mvr", "P7", "linear").parent
    arguments = ["predict", model_directory, *workload.scans[:PREDICTED_SCAN_COUNT]]
    time_command(workload.directory, *arguments)
    gpu_ages = read_predictions(workload.directory / STDOUT_FILE_NAME)
    time_command(workload.directory, *arguments, environment=HIDDEN_GPU_ENVIRONMENT)
    cpu_ages = read_predictions(workload.directory / STDOUT_FILE_NAME)
    differences = ", ".join(f"{difference:.2g}" for difference in (gpu_ages - cpu_ages).abs())
    yield f"The model's ages on the GPU and on the CPU differ by {differences} years."


def read_predictions(path):
    """Return the column `prediction` of a TSV file."""
    return pd.read_csv(path, sep="\t").prediction
