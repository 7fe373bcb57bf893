"""Timing calls and processes, and the table rows that the benchmarks report."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# The measured process is a child of this small one, or its peak memory would start at that of the benchmark.
PEAK_MEMORY_WRAPPER = """
import resource, subprocess, sys
exit_status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(exit_status)
"""


def time_call(function, *arguments, **keywords):
    """Call `function`, and return its result and the seconds that it took."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


@dataclass
class ProcessMeasurement:
    """The output, duration and peak memory of a whole Python process, with its start-up.

    The peak is that of the largest process among it and its children.
    """

    output: str
    seconds: float
    peak_mb: float

    def format_row(self, description, input_size):
        """Format the measurement as a row of a Markdown table."""
        return f"| {description} | {input_size} | {self.seconds:.3g} | {self.peak_mb:.0f} |"


def measure_python_process(directory, *arguments):
    """Run `python` with `arguments` in `directory`, and return its ProcessMeasurement."""
    command = [sys.executable, "-c", PEAK_MEMORY_WRAPPER, sys.executable, *map(str, arguments)]
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    process, seconds = time_call(
        subprocess.run,
        command,
        cwd=directory,
        env=os.environ | {"PYTHONPATH": python_path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stdout[-2000:])
    peak_kb = int(process.stdout.split()[-1])
    return ProcessMeasurement(process.stdout, seconds, peak_kb / 2**10)


def measure_command(directory, *arguments):
    """Run `brainsweep` with `arguments` in `directory`, and return its ProcessMeasurement."""
    measurement = measure_python_process(directory, "-c", "from brainsweep.cli.app import app; app()", *arguments)
    if arguments[0] == "run":  # the jobs are not children of that process, and log their own peaks
        logs = "".join(path.read_text() for path in Path(directory).glob("results/logs/*/*.log"))
        job_peaks = [float(peak) for peak in re.findall(r"with a peak of (\d+) MB", logs)]
        measurement.peak_mb = max([measurement.peak_mb, *job_peaks])
    return measurement


@dataclass
class ComparisonRow:
    """One operation, timed side by side in a stock tool and in brainsweep. Its text is a row of a Markdown table."""

    operation: str
    stock_tool: str
    stock_seconds: float
    brainsweep_seconds: float
    quality: str = ""

    HEADER = "| What | Against | Stock, s | brainsweep, s | Ratio | Quality |\n|---|---|--:|--:|--:|---|"

    def __str__(self):
        ratio = self.stock_seconds / self.brainsweep_seconds
        times = f"{self.stock_seconds:.3g} | {self.brainsweep_seconds:.3g} | {ratio:.1f}×"
        return f"| {self.operation} | {self.stock_tool} | {times} | {self.quality} |"
