"""What `brainsweep run` shows, in a pipe and in a terminal."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

from tests.studies import SmallStudy

RUN_COMMAND = [sys.executable, "-m", "brainsweep", "run", "study.yaml", "--cores", "2"]


def run_in_terminal(directory):
    """Run the study in a pseudo-terminal, and return the exit status and the output without escape sequences."""
    reader, writer = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(RUN_COMMAND, cwd=directory, stdout=writer, stderr=writer, env=environment)
    os.close(writer)
    output = b""
    with suppress(OSError):  # which is how a pseudo-terminal signals its end
        while chunk := os.read(reader, 4096):
            output += chunk
    return process.wait(), re.sub(r"\x1b\[[\d;?]*\w", "", output.decode())


def test_run_prints_brief_progress_and_ends_with_the_answer(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    study.settings["methods"] = ["voxels"]
    study.write_files()
    (tmp_path / "scans/4.nii.gz").write_bytes(b"not an image")
    failed_run = subprocess.run(RUN_COMMAND, cwd=tmp_path, capture_output=True, text=True)
    assert failed_run.returncode == 1
    assert failed_run.stdout == ""
    assert "1 scan failed (s04_T1w)" in failed_run.stderr
    assert failed_run.stderr.count("it is cut off, damaged or not an image") == 1
    assert len(failed_run.stderr.splitlines()) < 25

    study.settings["on_failure"] = "exclude"
    study.write_files()
    exit_status, output = run_in_terminal(tmp_path)
    assert exit_status == 0
    assert re.search(r"encoding .* 12 of 12 scans", output)
    assert re.search(r"group: .* voxels at P2.*\s+main: AUROC [\d.]+ .*held out.*1 failed", output, re.DOTALL)

    verbose_run = subprocess.run([*RUN_COMMAND, "--verbose"], cwd=tmp_path, capture_output=True, text=True)
    assert "Building DAG" in verbose_run.stderr
