"""Check that the benchmarks, which are too slow to run here, can at least be started."""

from itertools import chain
from pkgutil import resolve_name

import pytest

from benchmarks.__main__ import CPU_TABLES, GPU_CHECK_NAMES, GPU_NAMES, parse_arguments


def test_every_gpu_benchmark_resolves_to_a_function():
    for name in [*GPU_NAMES, *GPU_CHECK_NAMES]:
        assert callable(resolve_name(f"benchmarks.gpu:measure_{name}"))


def test_every_cpu_benchmark_resolves_to_a_function():
    pytest.importorskip("ants", reason="`make test-ants` has the stock tools")
    for entry in chain.from_iterable(CPU_TABLES.values()):
        assert callable(resolve_name(f"benchmarks.{entry.replace(':', ':measure_')}"))


def test_gpu_option_is_accepted_where_a_gpu_is_visible(monkeypatch):
    monkeypatch.setattr("sys.argv", ["benchmarks", "--gpu", "--only", "p7"])
    monkeypatch.setattr("brainsweep.utils.hardware.list_visible_gpus", lambda: ["0"])

    assert parse_arguments().only == ["p7"]
