"""The numbers and resources of the jobs that large studies give the scheduler."""

import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from benchmarks.planning import write_large_study
from brainsweep.config.methods.external import KIND_DEFAULTS
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.execution.jobs.encoding import group_batches
from brainsweep.execution.run import WorkflowRun
from brainsweep.utils.files import write_tsv
from tests.snakemake_runner import run_snakemake_in_fork
from tests.studies import REPOSITORY


def run_dry(study_path, *arguments):
    """Return the output of a dry run in the current directory."""
    common_arguments = ["--snakefile", REPOSITORY / "Snakefile", "--dry-run", "--configfile", study_path]
    process = run_snakemake_in_fork([*arguments, *common_arguments], ".")
    assert process.returncode == 0, process.stdout[-3000:]
    return process.stdout


def count_jobs_by_rule(study_path):
    output = run_dry(study_path, "--quiet", "rules")
    return {rule: int(count) for rule, count in re.findall(r"(?m)^(\w+) +(\d+)$", output)}


def test_twenty_thousand_scans_need_under_two_thousand_jobs(working_directory):
    study_path = write_large_study(working_directory, 20_000)
    assert 1000 < count_jobs_by_rule(study_path)["total"] <= 2000

    functions = WorkflowRun([study_path], {}, is_dry_run=True).rule_functions
    features_mb = 16_000 * 73_728 * 4 / 2**20
    probe_wildcards = {"task": "age", "method": "mvr", "level": "P2"}
    assert functions.bind_memory_mb("probe")(probe_wildcards, attempt=1) > features_mb
    preprocess_wildcards = {"cohort": "large", "level": "P2", "batch": "0"}
    assert functions.bind_memory_mb("preprocess")(preprocess_wildcards, attempt=1) < 4096


def write_placeholder_cohorts(directory, modalities_by_cohort):
    """Write the tables and the empty files that the papers' studies name."""
    for relative_path in ("data/scan.nii", *(f"weights/{name}.pt" for name in KIND_DEFAULTS)):
        (directory / relative_path).parent.mkdir(exist_ok=True)
        (directory / relative_path).touch()
    for cohort, modalities in modalities_by_cohort.items():
        rows = [
            {
                "subject": f"{cohort}{index}",
                "image": "scan.nii",
                "modality": modality,
                "source": index % 3,
                "age": index,
                "idh": ("wildtype", "mutant")[index % 2],
                "grade": 2 + index % 3,
                "impaired": ("no", "yes")[index % 2],
                "diagnosis": ("control", "patient")[index % 2],
                "mask": "scan.nii",
            }
            for index in range(20)
            for modality in modalities
        ]
        write_tsv(directory / f"data/{cohort}.tsv", rows, [])


def test_prebrain_study_plans_the_expected_jobs(working_directory):
    modalities_by_cohort = {
        "fomo300k": ["T1w", "T2w"],
        "ucsf-pdgm": ["FLAIR", "T1c"],
        "oasis-1": ["T1w"],
        "age": ["T1w"],
        "brats-gli": ["FLAIR"],
        "brats-ped": ["FLAIR"],
    }
    write_placeholder_cohorts(working_directory, modalities_by_cohort)
    job_counts = count_jobs_by_rule(REPOSITORY / "config/prebrain.yaml")
    assert job_counts["pretrain"] == 2 * 8 + 2 * 2  # transfer pretrains nothing more
    assert job_counts["import_encoder"] == 2 * 8 + 5
    assert job_counts["probe"] == 3 * (8 * 4 + 5) + 4 + 2 * 4
    assert job_counts["assess"] == 3 * 8
    assert job_counts["assess_masks"] == 2 * (4 * 8 + 1 + 5)
    assert "weights" not in job_counts


def test_mvr_study_plans_the_expected_jobs(working_directory):
    write_placeholder_cohorts(working_directory, {name: ["T1w"] for name in ("adni", "aibl", "oasis-3", "abide")})
    job_counts = count_jobs_by_rule(REPOSITORY / "config/mvr.yaml")
    assert job_counts["fit"] == 3 * 5 * (4 + 10)  # the four reductions, and the ablations that change the fit
    assert job_counts["assess"] == 3 * 8
    assert job_counts["import_encoder"] == 4
    configuration_count = 4 + 10 + 11 + 1 + 4
    probe_job_count = job_counts["probe"] + job_counts.get("linear_probe", 0)
    assert probe_job_count == 3 * configuration_count
    assert job_counts["score"] == probe_job_count + configuration_count  # simulated scanners, and one external cohort


def test_peak_memory_of_a_child_excludes_its_parent():
    parent_allocation = b"x" * (300 << 20)
    script = "from brainsweep.utils.hardware import get_peak_memory_mb; print(get_peak_memory_mb())"
    child_peak_mb = float(subprocess.check_output([sys.executable, "-c", script]))
    del parent_allocation
    assert 5 < child_peak_mb < 100


@pytest.mark.parametrize(("method", "expected_count"), [("mvr", 10), ("ensemble", 0)])
def test_two_thousand_scans_need_few_gpu_jobs(working_directory, method, expected_count):
    study_path = write_large_study(working_directory, 2000)
    settings = yaml.safe_load(study_path.read_text()) | {"levels": ["P7"], "methods": [method]}
    study_path.write_text(yaml.safe_dump(settings))
    output = run_dry(study_path, "--profile", REPOSITORY / "slurm")
    assert len(re.findall(r"resources: .*gres=gpu:a100:1", output)) == expected_count
    assert output.count("rule preprocess:") > 40


def group_batches_of_sizes(batch_sizes):
    """Return the groups into which the encoding jobs of `mvr` join batches of these sizes."""
    batches = {batch: [None] * size for batch, size in enumerate(batch_sizes)}
    cohort = SimpleNamespace(batches=batches, scans=[None] * sum(batch_sizes))
    plan = SimpleNamespace(cohorts={"main": cohort}, study=SimpleNamespace(methods={"mvr": MvrSettings()}))
    return list(group_batches(plan, "mvr", "main").values())


@pytest.mark.parametrize("seed", range(5))
def test_encoding_groups_cover_each_batch_once_and_survive_new_scans(seed):
    batch_sizes = np.random.default_rng(seed).integers(30, 46, 40).tolist()
    groups = group_batches_of_sizes(batch_sizes)
    assert [batch for batches in groups for batch in batches] == list(range(40))
    assert all(sum(batch_sizes[batch] for batch in batches) >= 256 for batches in groups[:-1])
    assert group_batches_of_sizes([*batch_sizes, 10])[: len(groups) - 1] == groups[:-1]
