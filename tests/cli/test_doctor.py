"""Tests of the comparison of devices in `brainsweep doctor`."""

import numpy as np
import pytest

from brainsweep.cli.doctor import Backend, compare_results
from brainsweep.execution import diagnostics
from brainsweep.execution.diagnostics import DiagnosticResult, run_diagnostics
from brainsweep.utils.errors import ErrorCollector


@pytest.fixture(scope="module")
def results_by_precision(tmp_path_factory):
    """Run the diagnostics on the CPU with small networks, because emulated bfloat16 is slow."""
    directory = tmp_path_factory.mktemp("diagnostics")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(diagnostics, "ENCODER_IMAGE_SIZE", 32)
        monkeypatch.setattr(diagnostics, "NETWORK_SETTINGS", {"patch": 16, "width": 48, "depth": 1, "heads": 2})
        return {precision: run_diagnostics(directory, precision) for precision in ("float32", "bfloat16")}


def test_float32_runs_every_diagnostic(results_by_precision):
    expected = ["preprocessing", "MVR", "encoder", "pretraining step", "training step"]
    assert list(results_by_precision["float32"]) == expected


def test_compare_results_accepts_bfloat16_rounding(results_by_precision):
    errors = ErrorCollector()
    backend = Backend("cpu", "bfloat16")
    lines = compare_results(backend, results_by_precision["bfloat16"], results_by_precision["float32"], errors)
    assert len(lines) == 3
    assert errors.messages == []


def test_compare_results_reports_wrong_values_and_nan(results_by_precision):
    reference_results = results_by_precision["float32"]
    corrupted_results = reference_results | {
        "MVR": DiagnosticResult(np.flip(reference_results["MVR"].values, -1), seconds=1),
        "encoder": DiagnosticResult(np.nan * reference_results["encoder"].values, seconds=1),
    }
    errors = ErrorCollector()
    lines = compare_results(Backend("cuda", "float32"), corrupted_results, reference_results, errors)
    assert [line.split()[0] for line in lines if "WRONG" in line] == ["MVR", "encoder"]
    assert len(errors.messages) == 2
