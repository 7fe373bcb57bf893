"""The long-lived worker, on a CPU: what it keeps between jobs, and what a failure does to the next job."""

import os
import re
import signal
from pathlib import Path

import pytest

from brainsweep.execution.failures import JobFailedError, check_exit_status, print_deferred_messages
from brainsweep.execution.launch import JobRequest
from brainsweep.execution.locking import PLAN_VARIABLE, export_plan_hash
from brainsweep.execution.workers import Worker
from brainsweep.utils import paths
from tests.studies import MOCK_GPU_CODE, SmallStudy, assert_same_results

FAULTY_SCRIPT_PATH = Path(__file__).with_name("faulty_script.py")
LOG_PROCESS_CODE = """
import logging, os
make_record = logging.getLogRecordFactory()

def make_record_with_process(*arguments, **keywords):
    record = make_record(*arguments, **keywords)
    if record.name == "brainsweep":
        record.msg = f"[pid {os.getpid()} gpu {os.environ['CUDA_VISIBLE_DEVICES']}] {record.msg}"
    return record

logging.setLogRecordFactory(make_record_with_process)
"""


def read_logs(study, rule_name):
    return [path.read_text() for path in (study.directory / "results/logs" / rule_name).iterdir()]


def test_gpu_jobs_share_one_worker_and_its_encoder(tmp_path, tiny_dinov3):
    study = SmallStudy(tmp_path / "study", tiny_dinov3)
    study.settings["methods"]["voxels"] = {"spacing": 18}
    study.environment = {"CUDA_VISIBLE_DEVICES": "7"}  # torch finds no such GPU, but the scheduler counts it
    study.set_startup_code(MOCK_GPU_CODE + LOG_PROCESS_CODE)
    study.run_snakemake()

    encode_logs = read_logs(study, "encode")
    assert [log.count(" made ") for log in encode_logs] == [12, 12, 12]
    assert len(set(re.findall(r"pid (\d+) gpu 7", "".join(encode_logs)))) == 1
    assert sorted(log.count("loaded a network") for log in encode_logs) == [0, 0, 1]
    for rule_name in ("preprocess", "summarise", "compute_features"):
        logs = "".join(read_logs(study, rule_name))
        assert len(set(re.findall(r"pid (\d+) gpu \]", logs))) == 3
        assert "gpu 7" not in logs
    assert_same_results(study.directory, study.run_in_process(tmp_path / "direct", folds_source=study.directory))


def test_unusable_gpu_stops_the_run_before_any_job(tmp_path, tiny_dinov3):
    study = SmallStudy(tmp_path, tiny_dinov3)
    study.environment = {"CUDA_VISIBLE_DEVICES": "7"}
    output = study.run_snakemake(expect_success=False)
    assert len(re.findall(r"is a GPU to use, and torch \S+ cannot: ", output)) == 1
    assert not (tmp_path / "results/logs").exists()


@pytest.fixture
def default_interrupt_handler():
    """Restore the handling of SIGINT, which a shell's background process ignores, as the worker then would."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def run_faulty_job(worker, fault):
    """Run a job that ends with `fault` in `worker`, and raise JobFailedError as a run would."""
    request = JobRequest(
        script_path=str(FAULTY_SCRIPT_PATH),
        rule_name="synthesise",
        wildcards={"cohort": fault},
        output_paths=[],
        log_path=f"{fault}.log",
        thread_count=1,
        resources={},
        plan_hash=os.environ[PLAN_VARIABLE],
    )
    check_exit_status(worker.run_job(request), request.log_path)


@pytest.mark.usefixtures("default_interrupt_handler")
def test_failed_job_is_reported_and_spares_the_next(working_directory, monkeypatch, capsys):
    monkeypatch.setenv(PLAN_VARIABLE, "")
    SmallStudy(working_directory, "unused/model").resolve_plan().save()
    export_plan_hash()
    worker = Worker("")

    first_process = worker.process
    with pytest.raises(JobFailedError, match="exit status 1"):
        run_faulty_job(worker, "user")
    run_faulty_job(worker, "none")
    assert worker.process is first_process

    expected_causes = {
        "bug": "exit status 1",
        "memory": "exit status 3",
        "SIGKILL": "killed by SIGKILL",
        "SIGINT": "interrupted",
    }
    for fault, expected_cause in expected_causes.items():
        with pytest.raises(JobFailedError, match=expected_cause):
            run_faulty_job(worker, fault)
        assert worker.process.has_ended()
    run_faulty_job(worker, "none")
    assert worker.process.stop() == 0

    assert "EOFError: a fault of the kind bug" in Path("bug.log").read_text()
    assert "was killed by SIGKILL" in Path("SIGKILL.log").read_text()
    assert len(list(paths.ERRORS_DIRECTORY.iterdir())) == 4
    print_deferred_messages()
    messages = capsys.readouterr().err
    for expected in ("of the kind user", "GPU ran out of memory in the job whose log is memory.log", "interrupted"):
        assert expected in messages
