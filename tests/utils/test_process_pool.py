"""Tests of the process pool of the commands that run outside a study."""

import os
import subprocess
import sys

import torch

from brainsweep.utils import hardware
from brainsweep.utils.process_pool import map_over_cores

# Forking needs a process that has not computed with torch.
FORKING_SCRIPT = """
import os, signal, torch
from brainsweep.utils.process_pool import map_over_cores

torch.set_num_threads(2)
parent_id = os.getpid()
loaded = []
results = map_over_cores(
    lambda item: (item, os.getpid() != parent_id, loaded), "abc", process_memory_mb=1, preload=lambda: loaded.append(1)
)
print(list(results), flush=True)
torch.set_num_threads(2)
list(map_over_cores(lambda item: os.kill(os.getpid(), signal.SIGKILL), "ab", process_memory_mb=1))
"""


def test_workers_inherit_preloaded_state_and_killed_worker_is_explained():
    process = subprocess.run([sys.executable, "-c", FORKING_SCRIPT], capture_output=True, text=True)
    assert process.stdout == "[('a', True, [1]), ('b', True, [1]), ('c', True, [1])]\n"
    assert "One of 2 processes was killed" in process.stderr


def test_work_stays_in_this_process_if_it_uses_gpu_or_memory_is_short(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    expected = [os.getpid()] * 3
    all_memory_mb = hardware.get_total_memory_mb()
    assert list(map_over_cores(lambda _: os.getpid(), "abc", process_memory_mb=all_memory_mb)) == expected
    monkeypatch.setattr(hardware, "list_visible_gpus", lambda: ["0"])
    assert list(map_over_cores(lambda _: os.getpid(), "abc", process_memory_mb=1, gpu_concurrency=2)) == expected
