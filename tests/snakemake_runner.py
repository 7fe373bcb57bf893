"""Real Snakemake runs without the cost of their imports.

Snakemake runs in a fork of the test's process, and starts its jobs through brainsweep's own launcher. The one
difference from a user's run is that all the runs of a test process share one fork server.
"""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import thread
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import snakemake.cli

from brainsweep.config.base import PreprocessingSettings
from brainsweep.execution import stages
from brainsweep.execution.launch import start_fork_server

TIMEOUT_SECONDS = 600
OUTPUT_DESCRIPTORS = (1, 2)


def run_snakemake_in_fork(arguments, directory):
    """Run Snakemake with `arguments` in `directory`, and return its status and all that it and its jobs printed."""
    output_file = _start_shared_fork_server()
    output_file.truncate(0)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_run_snakemake, args=[list(map(str, arguments)), directory, output_file])
    process.start()
    try:
        process.join(TIMEOUT_SECONDS)
    finally:
        has_timed_out = process.is_alive()
        if has_timed_out:
            os.killpg(process.pid, signal.SIGABRT)  # on which faulthandler prints each thread's stack
            process.join()
    output_file.seek(0)
    output = output_file.read()
    assert not has_timed_out, output
    return subprocess.CompletedProcess(arguments, process.exitcode, output)


@cache
def _start_shared_fork_server():
    """Start the fork server with every stage imported, and return the file that receives its jobs' output."""
    output_file = TemporaryFile("a+")  # noqa: SIM115 (open for as long as the server lives)
    stage_paths = sorted(Path(stages.__file__).parent.glob("[!_]*.py"))
    module_names = [f"{stages.__name__}.{path.stem}" for path in stage_paths]
    module_names += ["transformers.models.dinov3_vit.modeling_dinov3_vit", "tests.job_preload"]
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in OUTPUT_DESCRIPTORS}
    try:
        for descriptor in OUTPUT_DESCRIPTORS:
            os.dup2(output_file.fileno(), descriptor)
        with chdir(Path(__file__).parent):  # a directory that outlives the tests' temporary ones
            start_fork_server(module_names * 2, [], PreprocessingSettings())  # it preloads what two jobs need
    finally:
        for descriptor, saved_descriptor in saved_descriptors.items():
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)
    return output_file


def _run_snakemake(arguments, directory, output_file):
    """Run Snakemake's command line in this forked process."""
    os.setpgrp()
    os.chdir(directory)
    for descriptor in OUTPUT_DESCRIPTORS:
        os.dup2(output_file.fileno(), descriptor)
    sys.stdout = sys.__stdout__  # pytest has replaced both
    sys.stderr = sys.__stderr__
    faulthandler.enable()
    thread._threads_queues.clear()  # or the exit would join the parent's threads, which a fork does not have
    # multiprocessing would start a second server, since the shared one is not a child of this process.
    with patch.object(forkserver, "ensure_running"), patch.object(forkserver.ForkServer, "ensure_running"):
        snakemake.cli.main(arguments)
