"""Selection of the compute device, the precision and the thread count, and queries about the machine.

Planning uses this module, so it imports torch and numpy only inside the functions that need them.
"""

from __future__ import annotations

import atexit
import gc
import os
import platform
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from brainsweep.utils.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    import torch

# torch 2.14 is the last release with a CUDA 12 build, which supports older drivers and GPUs.
CUDA_12_INSTALL_COMMAND = (
    "pip uninstall --yes torch && pip install 'torch==2.14.*' --index-url https://download.pytorch.org/whl/cu126"
)
# The NVIDIA driver and the compute capability that torch's default build needs, and those for its CUDA 12 build.
MIN_DRIVER = 580
MIN_CAPABILITY = 7.5
MIN_CUDA_12_DRIVER = 525
MIN_CUDA_12_CAPABILITY = 5.0


def list_visible_gpus() -> list[str]:
    """List the GPUs that this process may use, by identifiers that CUDA_VISIBLE_DEVICES accepts.

    If that variable is set, its entries are returned without checking that they exist. Otherwise nvidia-smi is queried.
    """
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return _query_nvidia_smi("uuid")
    return [gpu for gpu in visible_devices.split(",") if gpu not in ("", "-1", "NoDevFiles")]


def query_gpu(field: str) -> str | None:
    """Return a `field` of `nvidia-smi --query-gpu` for the first visible GPU, or None if it cannot be read.

    If CUDA_VISIBLE_DEVICES selects none of the GPUs that nvidia-smi lists, as when it is empty or names a MIG instance,
    the machine's first GPU is described.
    """
    rows = [line.split(", ", 2) for line in _query_nvidia_smi(f"index,uuid,{field}")]
    rows = [row for row in rows if len(row) == 3]
    if not rows:
        return None
    selected_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
    for index, uuid, value in rows:
        # CUDA accepts the start of a UUID.
        if selected_gpu == index or (selected_gpu and uuid.startswith(selected_gpu)):
            return value
    return rows[0][2]


def _query_nvidia_smi(field: str) -> list[str]:
    """Return `field` for every GPU, or an empty list if nvidia-smi is missing or fails."""
    if not shutil.which("nvidia-smi"):
        return []
    process = subprocess.run(
        ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"], capture_output=True, text=True
    )
    return process.stdout.splitlines() if process.returncode == 0 else []


def hide_gpus() -> None:
    """Make this process and its children compute on the CPU. Call this before CUDA is initialised."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def configure_process(thread_count: int | None) -> None:
    """Set the thread count and the memory management of this process, ideally before importing torch, numpy or ITK.

    Child processes inherit the thread count through environment variables. ITK's variable is set only if it is unset.

    Parameters
    ----------
    thread_count
        The number of threads for each numerical library. None keeps the libraries' defaults.
    """
    # Use huge pages: volumes take tens of megabytes, and faulting them in 4 kB at a time is slower than the arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch creates a million objects. Garbage collection of those, then and at exit, is a fifth of a short
    # job's time.
    gc.set_threshold(50_000)
    atexit.unregister(_skip_final_garbage_collection)  # a worker process is configured once per job
    atexit.register(_skip_final_garbage_collection)
    if thread_count is None:
        return
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(thread_count)
    os.environ.setdefault("ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", str(thread_count))
    if "numpy" in sys.modules:
        threadpool_limits(thread_count)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(thread_count)


def _skip_final_garbage_collection() -> None:
    """Freeze all objects, which excludes them from the garbage collection at exit.

    If triton has been imported, unfreeze them instead.
    """
    if "triton" in sys.modules:
        gc.unfreeze()  # triton would report each of its uncollected objects as a leak
    else:
        gc.freeze()


def require_gpu() -> None:
    """Verify that torch can compute on the GPU that was assigned to this job.

    Falling back to the CPU could take days, and would leave the GPU idle.

    Raises
    ------
    UserError
        If torch cannot run a kernel on the GPU. The message includes `get_gpu_advice`.
    """
    import torch

    try:
        torch.ones(1, device="cuda").add(1).item()  # a build can detect a GPU and have no kernels for it
    except (AssertionError, RuntimeError) as error:
        advice = get_gpu_advice(query_gpu("driver_version"), query_gpu("compute_cap"))
        raise UserError(
            f"There is a GPU to use, and torch {torch.__version__} cannot: {str(error).splitlines()[0]}\n"
            f"{advice}\n"
            "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing, or on a cluster `gpus_per_node: 0`."
        ) from None


def get_gpu_advice(driver_version: str | None, compute_capability: str | None) -> str:
    """Explain how to make torch work with a GPU.

    Parameters
    ----------
    driver_version
        The driver version that nvidia-smi reports, such as "535.104.05", or None if there is no driver.
    compute_capability
        The compute capability that nvidia-smi reports, such as "7.0". None or "[N/A]" means that it is unknown.

    Returns
    -------
    str
        Sentences that name the likely cause and its fix.
    """
    if driver_version is None:
        return "nvidia-smi finds no NVIDIA driver on this machine. Install one, or check CUDA_VISIBLE_DEVICES."
    driver_major_version = int(driver_version.partition(".")[0])
    capability = None
    if compute_capability and compute_capability[0].isdigit():
        capability = float(compute_capability)

    if capability is not None and capability < MIN_CUDA_12_CAPABILITY:
        return (
            f"This GPU is too old: its compute capability is {capability}, "
            f"and every supported torch build needs {MIN_CUDA_12_CAPABILITY} or more."
        )
    if driver_major_version < MIN_CUDA_12_DRIVER:
        return f"NVIDIA's driver is {driver_version}. Update it: torch needs {MIN_CUDA_12_DRIVER} or later."
    if capability is not None and capability < MIN_CAPABILITY:
        cause = (
            f"This GPU is too old for torch's default build, whatever the driver: its compute capability is "
            f"{capability}, and that build needs {MIN_CAPABILITY} or more."
        )
    elif driver_major_version < MIN_DRIVER:
        cause = f"NVIDIA's driver is {driver_version}, and torch's default build needs {MIN_DRIVER} or later."
    else:
        return "The GPU and its driver are recent enough. Check that the GPU is free, and that torch is a CUDA build."
    return f"{cause} Install the CUDA 12 build:\n  {CUDA_12_INSTALL_COMMAND}"


@cache
def get_device() -> torch.device:
    """Return the device to compute on: the current GPU if there is one, or else the CPU.

    On a GPU, the first call also disables TF32 arithmetic and cuDNN's attention.
    """
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    # With TF32, convolutions would round float32 values to a ten-bit mantissa.
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # cuDNN's attention builds a new plan for each sequence length, and the token count differs between scans.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The index is explicit, because each new thread would otherwise default to the first GPU.
    return torch.device("cuda", torch.cuda.current_device())


def select_gpu(index: int) -> None:
    """Make the visible GPU at `index` the device that `get_device` returns."""
    import torch

    torch.cuda.set_device(index)
    get_device.cache_clear()


def has_bfloat16() -> bool:
    """Return whether the device computes bfloat16 natively. Emulated bfloat16 is slower than float32."""
    import torch

    if get_device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_avx512() -> bool:
    """Return whether the device is a CPU with AVX-512 instructions."""
    import torch

    return get_device().type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def resolve_precision(setting: str) -> str:
    """Return the precision in which every network computes on this device.

    Parameters
    ----------
    setting
        The study's `encoder.precision`: "auto", "float32" or "bfloat16".

    Returns
    -------
    str
        "float32" or "bfloat16". "auto" resolves to "bfloat16" if the device supports it natively.
    """
    if setting != "auto":
        return setting
    return "bfloat16" if has_bfloat16() else "float32"


def create_autocast(setting: str) -> torch.autocast:
    """Create a mixed-precision context, which is enabled only if the precision `setting` resolves to bfloat16."""
    import torch

    return torch.autocast(get_device().type, torch.bfloat16, enabled=resolve_precision(setting) == "bfloat16")


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Convert `array` to a contiguous float32 tensor on the device. On a CPU, the two may share memory."""
    import numpy as np
    import torch

    return torch.from_numpy(np.require(array, np.float32, ["C", "W"])).to(get_device())


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Convert `tensor` to an array, detaching it and moving it to the CPU if necessary."""
    return tensor.numpy(force=True)


@cache
def get_processor_name() -> str:
    """Return the CPU's model name, or its architecture where the system does not report a model."""
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.split(":")[1].strip()
    return platform.machine()


def describe_hardware() -> dict[str, str | int]:
    """Return the device type, its model name and torch's thread count, as "device", "hardware" and "threads"."""
    import torch

    device_type = get_device().type
    model_name = torch.cuda.get_device_name() if device_type == "cuda" else get_processor_name()
    return {"device": device_type, "hardware": model_name, "threads": torch.get_num_threads()}


def get_total_memory_mb() -> float:
    """Return the machine's physical memory, in MiB."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20


def get_peak_memory_mb() -> float:
    """Return the peak resident memory of this process, in MiB."""
    if sys.platform == "linux":
        # On Linux, getrusage would include the peak of the parent process.
        process_status = Path("/proc/self/status").read_text()
        peak_kib = int(process_status.partition("VmHWM:")[2].split()[0])
        return peak_kib / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def reset_peak_memory() -> None:
    """Reset `get_peak_memory_mb` to the current memory use, where Linux allows it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def release_gpu_memory() -> None:
    """Release the cached GPU memory that no live tensor uses."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def is_gpu_memory_error(error: BaseException) -> bool:
    """Return whether `error` is torch's out-of-memory error, without importing torch."""
    return "torch" in sys.modules and isinstance(error, sys.modules["torch"].OutOfMemoryError)


def get_scan_concurrency() -> int:
    """Return the number of scans that one job should process concurrently.

    A GPU needs several, or it idles during file input and output. It gets one per torch thread, but at least 2 and
    at most 8. One scan keeps a CPU busy.
    """
    import torch

    if get_device().type != "cuda":
        return 1
    return min(max(torch.get_num_threads(), 2), 8)
