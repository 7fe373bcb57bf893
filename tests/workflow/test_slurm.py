"""`snakemake --profile slurm all` on a real Slurm. Run by `make test-slurm`."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from brainsweep.utils import paths
from tests.execution.test_cluster import build_slurm_profile
from tests.slurm_cluster import run_slurm_command, start_slurm_cluster
from tests.studies import (
    MOCK_GPU_CODE,
    SHORT_PRETRAINING,
    SHORT_TRAINING,
    TINY_NETWORK,
    TINY_PRETRAINING_NETWORK,
    SmallStudy,
    assert_same_results,
)

pytestmark = pytest.mark.slurm

SITE_SETTINGS = {"account": "my-lab", "cpu_partition": "cpu", "gpu_partition": "gpu", "gpus_per_node": 1}
FAST_POLLING_OPTIONS = (
    "--slurm-status-command",
    "squeue",
    "--slurm-init-seconds-before-status-checks",
    "2",
    "--seconds-between-status-checks",
    "2",
)

# Python runs these at start-up. Each injects its fault once, into a job that runs on the cluster.
FAULT_HELPERS_CODE = f"""
{MOCK_GPU_CODE}
import os, subprocess, sys, time

def is_first_call(name):
    try:
        open(name, "x").close()
    except FileExistsError:
        return False
    return True

def is_job_of_rule(rule):
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id or "--multiprocessing-fork" not in sys.orig_argv:
        return False
    return f"rule_{{rule}}" in subprocess.check_output(["scontrol", "show", "job", job_id], text=True)

def call_after_each_checkpoint(callback):
    from brainsweep.training import loop

    save_checkpoint = loop.TrainingLoop.save_checkpoint

    def save_checkpoint_and_call_back(self):
        save_checkpoint(self)
        callback(self)

    loop.CHECKPOINT_INTERVAL_SECONDS = 0
    loop.TrainingLoop.save_checkpoint = save_checkpoint_and_call_back
"""
PREEMPTION_CODE = """
def preempt_this_job(*_):
    query = ["squeue", "--noheader", "--format=%N", "--job", os.environ["SLURM_JOB_ID"]]
    node = subprocess.check_output(query, text=True).strip()
    subprocess.run(["sbatch", "--partition=urgent", "--exclusive", "--mem=1", f"--nodelist={node}", "--wrap=true"])
    time.sleep(600)

if is_job_of_rule("preprocess") and is_first_call("preprocess"):
    preempt_this_job()
if is_job_of_rule("train") and is_first_call("train"):
    call_after_each_checkpoint(preempt_this_job)
"""
KILL_AND_TIMEOUT_CODE = """
if is_job_of_rule("fit") and is_first_call("killed"):
    open("main.tsv", "w").write("edited while the run was under way")
    os.kill(os.getpid(), 9)

def time_out_after_three_steps(training_loop):
    if len(training_loop.losses) == 3:
        subprocess.run(["scontrol", "update", "JobId=" + os.environ["SLURM_JOB_ID"], "EndTime=now"])
        time.sleep(600)

is_pretraining_worker = "brainsweep.training.pretraining.worker" in sys.orig_argv
if is_pretraining_worker and os.environ["SLURM_PROCID"] == "0" and is_first_call("timed-out"):
    call_after_each_checkpoint(time_out_after_three_steps)
"""


@pytest.fixture
def cluster_environment():
    # Not tmp_path, since a socket's path must be short.
    with TemporaryDirectory(prefix="slurm-") as directory, start_slurm_cluster(Path(directory)) as environment:
        yield environment


def create_pretraining_study(directory, encoder):
    study = SmallStudy(directory, encoder, subject_count=8)
    study.add_corpus()
    study.settings["folds"] = 2
    study.settings["methods"]["jepa"] = SHORT_PRETRAINING | {"corpus": ["corpus"], "untrained": False}
    return study


def create_training_study(directory):
    study = SmallStudy(directory, "unused/model", subject_count=8)
    study.settings |= {"folds": 2, "methods": {"scratch": TINY_NETWORK | {"training": SHORT_TRAINING}}}
    return study


def write_profile(directory, **site_settings):
    (directory / "slurm").mkdir()
    (directory / "slurm/config.yaml").write_text(build_slurm_profile(**SITE_SETTINGS | site_settings))


def configure_for_cluster(study, cluster_environment, fault_code, **site_settings):
    """Give `study` a profile for the test cluster, and make its jobs run `fault_code` when they start."""
    write_profile(study.directory, **site_settings)
    study.environment = dict(cluster_environment)
    study.set_startup_code(FAULT_HELPERS_CODE + fault_code)


def list_slurm_jobs(cluster_environment):
    """List the fields of each job that Snakemake has submitted, with the name of its rule under `rule`."""
    lines = run_slurm_command(cluster_environment, "scontrol", "show", "jobs", "--oneliner").splitlines()
    jobs = [dict(re.findall(r"(\S+?)=(\S*)", line)) for line in lines]
    return [job | {"rule": re.match(r"rule_([a-z]+)", job["Comment"])[1]} for job in jobs if "Comment" in job]


def test_preempted_jobs_resume_whether_requeued_or_cancelled(cluster_environment, tmp_path):
    study = create_training_study(tmp_path / "cluster")
    configure_for_cluster(study, cluster_environment, PREEMPTION_CODE, gpu_model="h100-80gb")
    study.run_snakemake("--profile", "slurm", "all", "--jobs", "1", *FAST_POLLING_OPTIONS)

    jobs = list_slurm_jobs(cluster_environment)
    assert [job["Restarts"] for job in jobs if job["rule"] == "preprocess"] == ["1", "0"]
    training_jobs = [job for job in jobs if job["rule"] == "train"]
    assert sorted(job["JobState"] for job in training_jobs) == ["COMPLETED", "COMPLETED", "PREEMPTED"]
    assert {job["TresPerNode"] for job in training_jobs} == {"gres:gpu:h100-80gb:1"}
    assert any("resumed after epoch 1" in path.read_text() for path in study.directory.glob("results/logs/train/*"))
    local_directory = tmp_path / "local"
    assert_same_results(study.directory, create_training_study(local_directory).run_in_process(local_directory))


def test_doctor_runs_on_a_gpu_node_and_reports_that_torch_has_no_gpu(cluster_environment, tmp_path):
    write_profile(tmp_path, gpu_model="null")
    command = [sys.executable, "-m", "brainsweep", "doctor", "--profile", "slurm", *FAST_POLLING_OPTIONS]
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | cluster_environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 1, process.stderr
    assert [job["TresPerNode"] for job in list_slurm_jobs(cluster_environment)] == ["gres:gpu:1"]
    assert "is a GPU to use" in process.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["slurm"]


def test_job_stops_if_its_gpu_node_has_no_cuda(cluster_environment, tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=8)
    study.settings |= {"folds": 2, "methods": {"mae": TINY_PRETRAINING_NETWORK | {"epochs": 0, "untrained": False}}}
    undo_mock_gpu_code = "from importlib import reload; reload(hardware)"
    configure_for_cluster(study, cluster_environment, undo_mock_gpu_code)
    target = paths.get_features_manifest_path("main", "mae", "P2", "main", 0)
    command = [sys.executable, "-m", "brainsweep", "run", study.write_files(), target]
    command += ["--profile", "slurm", "--retries", "0", *FAST_POLLING_OPTIONS]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | study.environment, capture_output=True, text=True)
    assert process.returncode == 1, process.stderr
    assert process.stderr.count("is a GPU to use") == 1, process.stderr
    assert "1 job failed" in process.stderr
    assert not (tmp_path / target).exists()


def test_study_on_the_cluster_retries_failed_jobs_and_equals_a_local_run(cluster_environment, tmp_path, tiny_dinov3):
    study = create_pretraining_study(tmp_path / "cluster", tiny_dinov3)
    configure_for_cluster(study, cluster_environment, KILL_AND_TIMEOUT_CODE)
    study.run_snakemake("--profile", "slurm", "all", *FAST_POLLING_OPTIONS)

    jobs = list_slurm_jobs(cluster_environment)
    for job in jobs:
        uses_gpu = job["rule"] in ("encode", "pretrain")
        node_count = "2" if job["rule"] == "pretrain" else "1"
        assert job["Partition"] == job["NodeList"][:3] == ("gpu" if uses_gpu else "cpu")
        assert job.get("TresPerNode") == ("gres:gpu:a100:1" if uses_gpu else None)
        assert job["NumNodes"] == job["NumTasks"] == node_count
        assert job["Account"] == "my-lab"
        assert job["Requeue"] == "1"
        assert job["CPUs/Task"] == ("4" if job["rule"] in ("fit", "pretrain", "encode", "probe") else "1")
    expected_counts = {"preprocess": 3, "summarise": 3, "fit": 3, "pretrain": 2, "encode": 4, "probe": 2, "report": 1}
    assert Counter(job["rule"] for job in jobs) == expected_counts
    assert {job["MinMemoryNode"] for job in jobs if job["rule"] == "preprocess"} == {"3501M"}

    failed_jobs = {job["rule"]: job for job in jobs if job["JobState"] != "COMPLETED"}
    assert failed_jobs.keys() == {"fit", "pretrain"}
    for failed_job in failed_jobs.values():
        (retry,) = (job for job in jobs if job["Comment"] == failed_job["Comment"] and job is not failed_job)
        assert int(retry["MinMemoryNode"][:-1]) == 2 * int(failed_job["MinMemoryNode"][:-1])
        assert retry["TimeLimit"] == "00:22:00"
    assert failed_jobs["fit"]["TimeLimit"] == "00:11:00"
    assert failed_jobs["pretrain"]["JobState"] == "TIMEOUT"
    log = (study.directory / paths.get_log_path("pretrain", "jepa", "P2")).read_text()
    assert sorted(re.findall(r"one of 2, on (\w+)", log)) == ["gpu1", "gpu2"]
    assert log.count("resumed after step 3") == 2

    assert "Nothing to be done" in study.run_snakemake("--profile", "slurm", "all", *FAST_POLLING_OPTIONS)
    local_study = create_pretraining_study(tmp_path / "local", tiny_dinov3)
    local_study.run_snakemake()
    assert_same_results(study.directory, local_study.directory)
