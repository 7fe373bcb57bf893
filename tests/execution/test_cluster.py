"""What a cluster needs, as far as it can be checked without one."""

import errno
import re
import subprocess

import pytest
from snakemake.profiles import ProfileConfigFileParser

from brainsweep.execution.launch import is_gpu_requested
from brainsweep.execution.run import WorkflowRun
from brainsweep.execution.slurm_adapter import mark_ended_jobs_cancelled
from brainsweep.utils import paths
from tests.studies import REPOSITORY, SmallStudy, read_result_table


def build_slurm_profile(**site_settings):
    """Return the text of slurm/config.yaml with some of its site variables replaced."""
    text = (REPOSITORY / "slurm/config.yaml").read_text()
    for name, value in site_settings.items():
        text = re.sub(f"(?m)^  {name}: .*", f"  {name}: {value}", text)
    return text


@pytest.mark.parametrize(
    ("site_settings", "encode_request", "pretrain_request"),
    [
        ({}, "gres=gpu:a100:1", "gres=gpu:a100:4"),
        ({"gpu_model": "null"}, "gres=gpu:1", "gres=gpu:4"),
        ({"gpu_model": "a100-80gb"}, "'--gpus-per-node=a100-80gb:1'", "=a100-80gb:4 --ntasks-per-node=4'"),
        ({"gpus_per_node": 0}, None, None),
    ],
)
def test_profile_requests_gpus_in_a_form_that_the_plugin_accepts(
    tmp_path, site_settings, encode_request, pretrain_request
):
    profile_path = tmp_path / "config.yaml"
    profile_path.write_text(build_slurm_profile(**site_settings))
    with profile_path.open() as file:
        resources = ProfileConfigFileParser().parse(file)["set-resources"]
    for rule_name, expected_request in (("encode", encode_request), ("pretrain", pretrain_request)):
        rule_resources = [resource for resource in resources if resource.startswith(f"{rule_name}:")]
        if expected_request:
            assert any(resource.endswith(expected_request) for resource in rule_resources)
        else:
            assert rule_resources == [f"{rule_name}:tasks_per_gpu=0"]


def test_ended_job_counts_as_cancelled_and_requeued_job_does_not(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, "2\n4\n"))
    states = {"1": "PREEMPTED", "2": "PREEMPTED", "3": "CANCELLED by 1000", "4": "RUNNING", "5": "COMPLETED"}
    assert mark_ended_jobs_cancelled(states) == states | {"1": "CANCELLED", "3": "CANCELLED"}
    assert mark_ended_jobs_cancelled({"1": "NODE_FAIL", "2": "NODE_FAIL"}) == {"1": "CANCELLED", "2": "NODE_FAIL"}


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        *(({name: 1}, True) for name in ("gpu", "gpus", "ngpus", "nvidia_gpu", "gpu_slot")),
        ({"gres": "tmp:10G,gpu:a100:1"}, True),
        ({"gpu_model": "a100"}, True),
        ({"ngpus": 0, "gpu_slot": 0, "tasks_per_gpu": 1, "slurm_partition": "gpu"}, False),
        ({"nvidia_gpu": "0", "gres": "tmp:10G"}, False),
    ],
)
def test_each_schedulers_gpu_resource_is_recognised(resources, expected):
    assert is_gpu_requested(resources) == expected


def test_jobs_run_under_an_executor_that_forwards_no_environment(tmp_path):
    """The submit script acts like `qsub` without `-V`. PYTHONPATH only makes the job import this checkout."""
    submit_script = tmp_path / "submit"
    job_script = tmp_path / "job.sh"
    job_command = f'env -i PYTHONPATH={REPOSITORY}/src HOME={tmp_path} /bin/sh "$1" >&2'
    submit_script.write_text(f'#!/bin/sh\ncat "$1" >> {job_script}\n{job_command}\necho 1')
    submit_script.chmod(0o755)
    study = SmallStudy(tmp_path, "unused/model", subject_count=8)
    study.settings |= {"folds": 2, "methods": {"voxels": {"spacing": 18}}}
    study.environment = {"BRAINSWEEP_WEIGHTS": "none"}  # any variable makes Snakemake a new interpreter
    executor = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", submit_script, "--jobs", "2"]
    output = study.run_snakemake(*executor, "--seconds-between-status-checks", "1")
    assert "Submitted job" in output
    assert "BRAINSWEEP_WEIGHTS='none'" in job_script.read_text()
    assert len(read_result_table(tmp_path, paths.PREDICTIONS_PATH)) == 8


def test_cluster_run_stops_at_its_start_without_flock(working_directory, monkeypatch, capsys):
    def fail_to_lock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    workflow_run = WorkflowRun([SmallStudy(working_directory, "unused/model").write_files()], {})
    monkeypatch.setattr("fcntl.flock", fail_to_lock)
    with pytest.raises(SystemExit):
        workflow_run.start([], is_on_cluster=True)
    assert "cannot lock files (Function not implemented)" in capsys.readouterr().err
