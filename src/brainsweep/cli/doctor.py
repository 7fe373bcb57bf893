"""`brainsweep doctor`: describe the machine, and check that each device and precision agrees with the CPU's float32.

A diagnostic is one small computation of the pipeline, such as preprocessing or a training step. The printed table calls
it a path. Importing this module does not import torch, because the Snakefile for a cluster node imports it.
"""

from __future__ import annotations

import os
import platform
import shutil
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from brainsweep.cli.run import build_snakemake_arguments
from brainsweep.cli.snakemake_adapter import call_snakemake
from brainsweep.execution.launch import call_in_new_process
from brainsweep.execution.locking import require_file_locking
from brainsweep.utils import hardware
from brainsweep.utils.errors import ErrorCollector

if TYPE_CHECKING:
    from brainsweep.execution.diagnostics import DiagnosticResult

ASSIGNED_VARIABLE = "BRAINSWEEP_WAS_GIVEN_A_GPU"  # set in the environment of a cluster job that requested a GPU
MAX_RELATIVE_ERRORS = {"float32": 1e-3, "bfloat16": 5e-2}  # by precision
MAX_PREPROCESSING_ERROR = 5e-2  # a registration may converge to a point that is a tenth of a millimetre away


class Backend(NamedTuple):
    """A device type, "cpu" or "cuda", and a precision, "float32" or "bfloat16"."""

    device: str
    precision: str


REFERENCE_BACKEND = Backend("cpu", "float32")


def diagnose_this_machine() -> None:
    """Describe this machine, run the diagnostics on each of its backends, and print their errors and speeds.

    Raises
    ------
    UserError
        If file locks do not work in the working directory, if torch cannot use a GPU that is present, or if a result
        differs from that of `REFERENCE_BACKEND` by more than rounding.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # on a busy machine, spinning threads take ten times as long
    errors = ErrorCollector()
    print("\n".join(describe_machine()), flush=True)
    with errors.collect():
        require_file_locking(Path())
    backends = _list_backends(errors)

    print(f"\n{'Path':18}{'Device':15}{'Seconds':>8}{'Speed':>8}  Relative error", flush=True)
    results_by_backend = {}
    with TemporaryDirectory() as directory:
        for backend in backends:
            results = call_in_new_process(f"{__name__}:_run_diagnostics_on", backend, Path(directory))
            results_by_backend[backend] = results
            lines = compare_results(backend, results, results_by_backend[REFERENCE_BACKEND], errors)
            print("\n".join(lines), flush=True)
    errors.raise_collected()
    print("\nAll paths agree." if len(backends) > 1 else "\nAll paths run. There is no GPU or bfloat16 to compare.")


def diagnose_cluster_node(user_arguments: Sequence[str]) -> None:
    """Run `brainsweep doctor` as a Snakemake job, so that it requests a GPU exactly as the jobs of a study do.

    The job's log, which contains the results, is printed even if the job fails.

    Parameters
    ----------
    user_arguments
        Arguments for Snakemake, such as `--profile slurm`.
    """
    arguments = build_snakemake_arguments(user_arguments, "workflow/doctor.smk")
    # The job runs in another directory, so the path of a profile must be absolute.
    arguments = [
        str(Path(argument).absolute()) if Path(argument, "config.yaml").exists() else argument for argument in arguments
    ]
    # The node can reach the working directory, and perhaps not this machine's temporary directory.
    with TemporaryDirectory(prefix="doctor-", dir=".") as directory, chdir(directory):
        try:
            call_snakemake([*arguments, "--retries", "0", "--quiet", "rules", "host"])
        finally:
            log_path = Path("doctor.log")
            if log_path.exists():
                print(log_path.read_text(encoding="utf-8"), end="")


def describe_machine() -> Iterator[str]:
    """Yield lines about the software versions, the CPU, the GPUs, the compiler, Slurm and the free disk space."""
    import torch

    yield f"brainsweep {version('brainsweep')}, Python {platform.python_version()}, torch {torch.__version__}"

    processor = f"{hardware.get_processor_name()} ({torch.backends.cpu.get_cpu_capability()})"
    memory_gb = hardware.get_total_memory_mb() / 2**10
    yield f"{platform.node()}: {processor}, {torch.get_num_threads()} threads, {memory_gb:.0f} GB"

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    gpu_names = ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB)" for gpu in gpus)
    yield f"GPUs: {gpu_names or 'none that torch can use'}; driver: {hardware.query_gpu('driver_version') or 'none'}"
    yield f"Networks run in {hardware.resolve_precision('auto')} by default"

    has_python_header = Path(sysconfig.get_path("include"), "Python.h").exists()
    header_status = "Python.h" if has_python_header else "no Python.h"
    yield f"To compile for a GPU: {shutil.which('gcc') or 'no gcc'}, {header_status}"

    free_disk_gb = shutil.disk_usage(".").free / 2**30
    yield f"Slurm: {shutil.which('sbatch') or 'not found'}; free here: {free_disk_gb:.0f} GB"


def compare_results(
    backend: Backend,
    results: Mapping[str, DiagnosticResult],
    reference_results: Mapping[str, DiagnosticResult],
    errors: ErrorCollector,
) -> list[str]:
    """Compare the results of the diagnostics on one backend with the reference.

    Parameters
    ----------
    backend
        The backend that computed `results`. Its precision sets the tolerance.
    results, reference_results
        The values and the duration of each diagnostic, by name.
    errors
        The collector that receives a message for each result that is outside the tolerance, or is NaN.

    Returns
    -------
    list of str
        One row of the printed table per diagnostic.
    """
    lines = []
    for name, result in results.items():
        reference = reference_results[name]
        relative_error = _compute_relative_error(result.values, reference.values)
        tolerance = MAX_PREPROCESSING_ERROR if name == "preprocessing" else MAX_RELATIVE_ERRORS[backend.precision]
        is_within_tolerance = relative_error <= tolerance
        if not is_within_tolerance:
            errors.messages.append(
                f"On {backend.device} in {backend.precision}, {name} is off by {relative_error:.2g}. "
                f"Up to {tolerance:g} is rounding."
            )
        if results is reference_results:
            verdict = "the reference"
        else:
            verdict = f"{relative_error:.1e}, {'ok' if is_within_tolerance else 'WRONG'}"
        backend_name = f"{backend.device} {backend.precision}"
        speedup = reference.seconds / result.seconds
        lines.append(f"{name:18}{backend_name:15}{result.seconds:8.2f}{speedup:7.1f}×  {verdict}")
    return lines


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the norm of the difference over the norm of `expected`, or infinity if the shapes differ."""
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _list_backends(errors: ErrorCollector) -> list[Backend]:
    """List the reference backend and then any others that a study would use. Record an error for an unusable GPU."""
    backends = [REFERENCE_BACKEND]
    with errors.collect():
        if hardware.list_visible_gpus() or os.environ.get(ASSIGNED_VARIABLE):
            # This process must not hold the GPU, because some GPUs admit only one process at a time.
            call_in_new_process("brainsweep.utils.hardware:require_gpu")
        device = hardware.get_device().type
        backends.append(Backend(device, "float32"))
        backends.append(Backend(device, hardware.resolve_precision("auto")))
    return list(dict.fromkeys(backends))


def _run_diagnostics_on(backend: Backend, directory: Path) -> dict[str, DiagnosticResult]:
    """Run the diagnostics on `backend`. This needs a new process, which has not selected its device yet."""
    if backend.device == "cpu":
        hardware.hide_gpus()
    from brainsweep.execution.diagnostics import run_diagnostics  # imports torch

    return run_diagnostics(directory, backend.precision)
