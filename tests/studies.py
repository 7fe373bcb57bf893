"""A study that is small enough to run through real Snakemake many times."""

import os
import re
import subprocess
import sys
from contextlib import chdir, nullcontext
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import yaml

from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.loading import load_study
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.job_process import run_script
from brainsweep.execution.jobs.encoding import EncodeBatches
from brainsweep.execution.jobs.models import AssessNetwork, FitProbes
from brainsweep.execution.rules import JOB_CLASSES
from brainsweep.report.figures import FigureWriter
from brainsweep.utils import paths
from tests.snakemake_runner import run_snakemake_in_fork
from tests.support import make_ellipsoid, save_nifti

REPOSITORY = Path(__file__).parents[1]
TINY_NETWORK = {"patch": 4, "width": 24, "depth": 2, "heads": 2}
TINY_PRETRAINING_NETWORK = TINY_NETWORK | {"head_width": 12, "head_depth": 1, "head_heads": 2}
SHORT_TRAINING = {"epochs": 3, "warm_up": 1, "encoder_rate": 3e-3, "head_rate": 1e-2}
SHORT_PRETRAINING = TINY_PRETRAINING_NETWORK | {"epochs": 4, "batch_size": 4, "learning_rate": 1e-3}
COMPUTED_ITEM_PATTERN = r"made (fold \d+|\S+ for \S+|\S+)"  # a job logs this for each item that was not cached
MOCK_GPU_CODE = "from brainsweep.utils import hardware; hardware.require_gpu = lambda: None\n"


class SmallStudy:
    """A study of ellipsoids, whose central brightness encodes their group and age.

    Attributes
    ----------
    tables
        Each cohort's rows. Edit them and `settings`, and then run the study.
    settings
        The contents of study.yaml.
    environment
        Further environment variables. If there are any, Snakemake runs in a new interpreter.
    """

    def __init__(self, directory, encoder, subject_count=12):
        self.directory = directory
        self.environment = {}
        self.tables = {"main": []}
        self.settings = {
            "cohorts": {"main": {"table": str(directory / "main.tsv")}},
            "tasks": {"group": {"cohort": "main", "target": "group", "kind": "classification", "positive": "ill"}},
            "levels": ["P2"],
            "methods": {"mvr": {"components": 2, "scales": [6, 12], "samples": 64}},
            "folds": 3,
            "robustness": {"scans": 0},
            "encoder": {"model": str(encoder), "image_size": 32, "precision": "float32"},
            "preprocessing": {"size": 24, "spacing": 6},
        }
        for index in range(subject_count):
            self.add_subject(f"s{index:02}", index)

    def add_subject(self, subject, seed, cohort="main", file_name=None, **cells):
        """Save a scan, and add its row to a cohort. An odd `seed` makes the subject ill."""
        voxels = make_ellipsoid(seed, spot_intensity=8 * (seed % 2) + seed % 7 / 4)
        image_path = save_nifti(self.directory / "scans" / (file_name or f"{seed}.nii.gz"), voxels)
        row = {
            "subject": subject,
            "image": f"scans/{image_path.name}",
            "group": ("well", "ill")[seed % 2],
            "age": 20 + seed % 7,
            "note": "",
        }
        self.tables.setdefault(cohort, []).append(row | cells)
        self.settings["cohorts"].setdefault(cohort, {"table": str(self.directory / f"{cohort}.tsv")})

    def add_corpus(self, scan_count=6):
        """Add a cohort named `corpus`, which no task uses."""
        for seed in range(300, 300 + scan_count):
            self.add_subject(f"c{seed}", seed, cohort="corpus")

    def set_startup_code(self, code):
        """Have every Python process of a run execute `code` when it starts."""
        startup_directory = self.directory / "start-up"
        startup_directory.mkdir()
        (startup_directory / "sitecustomize.py").write_text(code)
        self.environment["PYTHONPATH"] = os.pathsep.join([str(startup_directory), os.environ.get("PYTHONPATH", "")])

    def write_files(self):
        """Write the tables and study.yaml, and return the path of study.yaml."""
        for cohort, rows in self.tables.items():
            pd.DataFrame(rows).to_csv(self.directory / f"{cohort}.tsv", sep="\t", index=False)
        if "features" in self.settings.get("methods", []):
            all_rows = pd.DataFrame([row for rows in self.tables.values() for row in rows]).dropna(subset="size")
            all_rows[["subject", "size"]].to_csv(self.directory / "features.tsv", sep="\t", index=False)
        study_path = self.directory / "study.yaml"
        study_path.write_text(yaml.safe_dump(self.settings, sort_keys=False))
        return study_path

    def resolve_plan(self):
        """Write the study's files, and return its PlanningResult."""
        with chdir(self.directory):
            return resolve_study(load_study([self.write_files()]))

    def get_job_keys(self):
        """Return the key of each job of the study, by the name that `list_planned_jobs` gives it."""
        with chdir(self.directory):
            graph = JobGraph(self.resolve_plan().plan)
            return {get_job_name(job): graph.get_key(job) for job in graph.list_jobs()}

    def build_command(self, *arguments):
        """Write the study's files, and return the command that runs Snakemake on them."""
        command = [sys.executable, "-m", "snakemake", *arguments]
        command += ["--snakefile", REPOSITORY / "Snakefile", "--configfile", self.write_files()]
        if "--profile" not in arguments:
            command += ["--cores", "2"]
        return command

    def run_snakemake(self, *arguments, expect_success=True):
        """Run Snakemake, check its exit status, and return all that it printed."""
        command = self.build_command(*arguments)
        if self.environment or sys.platform != "linux":
            process = subprocess.run(
                command,
                cwd=self.directory,
                env=os.environ | self.environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=1200,
            )
        else:
            process = run_snakemake_in_fork(command[3:], self.directory)
        assert (process.returncode == 0) == expect_success, process.stdout[-6000:]
        assert "Traceback" not in process.stdout, process.stdout[-6000:]
        return process.stdout

    def list_planned_jobs(self, *arguments):
        """Return the set of jobs that a dry run announces, each named as its log is: rule/wildcards."""
        return set(re.findall(r"log: results/logs/(\S+)\.log", self.run_snakemake("--dry-run", *arguments)))

    def run_and_list_computed(self, *arguments):
        """Run Snakemake, and return, for each job that ran, the items that it computed and did not find cached."""
        log_directory = self.directory / "results/logs"
        previous_times = {path: path.stat().st_mtime_ns for path in log_directory.glob("*/*.log")}
        self.run_snakemake(*arguments)
        return {
            f"{path.parent.name}/{path.stem}": re.findall(f" {COMPUTED_ITEM_PATTERN}", path.read_text())
            for path in log_directory.glob("*/*.log")
            if path.stat().st_mtime_ns != previous_times.get(path)
        }

    def run_in_process(self, directory, folds_source=None, *, render_figures=False):
        """Run every job once in this process, without Snakemake, and return `directory`.

        The results go to `directory`. With `folds_source`, the folds are copied from the study in that directory.
        """
        folds_directory = directory / "results/folds"
        folds_directory.mkdir(parents=True, exist_ok=True)
        if folds_source:
            for path in (folds_source / "results/folds").glob("*.tsv"):
                (folds_directory / path.name).write_bytes(path.read_bytes())
        with chdir(directory), nullcontext() if render_figures else skip_figure_rendering():
            planning_result = resolve_study(load_study([self.write_files()]))
            planning_result.save()
            run_jobs(planning_result.plan)
        return directory


def create_study_with_every_method(directory, encoder):
    """Create a study with every method that needs no weights file.

    It has 18 subjects in three given folds, an external cohort and a corpus.
    """
    study = SmallStudy(directory, encoder, subject_count=18)
    for seed in range(100, 104):
        study.add_subject(f"x{seed}", seed, cohort="pilot")
    for index, row in enumerate(study.tables["main"] + study.tables["pilot"]):
        row["size"] = index % 2 + index / 50
        row["age"] = 20 + 1.5 * (index % 7)
    for index, row in enumerate(study.tables["main"]):
        row["fold"] = index // 6
    study.add_corpus()
    study.settings["tasks"]["group"] |= {"external": ["pilot"], "confounds": ["age"]}
    mvr = study.settings["methods"]["mvr"]
    mae = SHORT_PRETRAINING | {"corpus": ["corpus"], "untrained": False}
    adapters = {"lora": {"rank": 2}, "training": SHORT_TRAINING}
    study.settings["methods"] |= {
        "mvr-lora": mvr | adapters | {"kind": "mvr"},
        "mean": {},
        "slices": {"components": 3},
        "eigenslices": {"components": 2},
        "projection": {"components": 3, "training": SHORT_TRAINING},
        "raptor": {"slices": 3, "projections": 5},
        "anymc3d": {"slices": 3, "training": SHORT_TRAINING},
        "mae": mae,
        "mae-lora": mae | adapters | {"kind": "mae"},
        "scratch": TINY_NETWORK | {"training": SHORT_TRAINING},
        "voxels": {"spacing": 18},
        "covariates": {"columns": ["age"]},
        "features": {"table": str(directory / "features.tsv"), "columns": ["size"]},
        "tokens": {},
        "tissue": {},
        "ensemble": {"methods": ["tokens", "tissue"], "invariant": False},
    }
    return study


def skip_figure_rendering():
    """Return a patch under which figures are plotted but not rendered, which is most of a small study's time."""
    return patch.object(FigureWriter, "_save")


def get_job_name(job):
    """Return "rule/wildcards", which is the path of the job's log under results/logs/, without its suffix."""
    wildcards = job.wildcards
    rule_name = next(name for name, job_class in JOB_CLASSES.items() if job_class is type(job))
    if isinstance(job, EncodeBatches) and not job.study.methods[job.method].uses_network:
        rule_name = "compute_features"
    elif isinstance(job, FitProbes) and job.source:
        rule_name = "score"
    elif isinstance(job, AssessNetwork) and job.source:
        rule_name = "assess_external"
    names = ["cohort", "task", "method", "level", "source", "batch", "fold", "scan"]
    values = [str(wildcards[name]) for name in names if wildcards.get(name) is not None]
    return f"{rule_name}/{paths.get_log_path(rule_name, *values).stem}"


def get_script_path(job_class):
    """Return the script of a job class, which is named after the class."""
    script_name = re.sub(r"(?<!^)(?=[A-Z])", "_", job_class.__name__).lower()
    return REPOSITORY / f"workflow/scripts/{script_name}.py"


def run_job(job):
    """Run one job in this process."""
    run_script(get_script_path(type(job)), job)


def run_jobs(plan, final_job=None):
    """Run `final_job`, or else the report, and every job that it depends on, in this process."""
    for job in JobGraph(plan).list_jobs(final_job):
        run_job(job)


def read_result_table(directory, path):
    """Read the table at `path` under `directory`. Only an empty cell is a missing value."""
    return pd.read_csv(directory / path, sep="\t", dtype={"subject": str}, keep_default_na=False, na_values=[""])


def assert_same_results(first_directory, second_directory):
    """Assert that two runs gave the same predictions and metrics, to rounding."""
    for path in (paths.PREDICTIONS_PATH, paths.METRICS_PATH):
        first_table = read_result_table(first_directory, path)
        second_table = read_result_table(second_directory, path)
        pd.testing.assert_frame_equal(first_table, second_table, rtol=1e-4, atol=1e-5)


def get_modification_times(directory):
    """Return the modification time of every file under `directory`, by relative path."""
    file_paths = [path for path in directory.rglob("*") if path.is_file()]
    return {str(path.relative_to(directory)): path.stat().st_mtime_ns for path in file_paths}
