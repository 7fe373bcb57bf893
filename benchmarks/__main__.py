"""Print the speed tables of docs/performance.md: on one thread, or with --gpu on one GPU and all the cores."""

import argparse
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from benchmarks.timing import ComparisonRow
from brainsweep.utils import hardware

# Each entry is module:name, for the function `measure_{name}`. It is imported late, after the threads are set.
CPU_TABLES = {
    ComparisonRow.HEADER: [
        "preprocessing:steps",
        "preprocessing:quickest",
        "preprocessing:extraction",
        "preprocessing:levels",
        "preprocessing:deformation",
        "regions:regions",
        "representing:reduction",
        "representing:encoding",
        "training:pretraining",
        "evaluating:probes",
        "evaluating:windows",
        "studying:study",
    ],
    "| What | Input | Seconds | Peak MB |\n|---|---|--:|--:|": [
        "studying:interfaces",
        "planning:planning",
        "planning:checking",
        "reporting:reporting",
    ],
}
CPU_NAMES = [benchmark.partition(":")[2] for benchmarks in CPU_TABLES.values() for benchmark in benchmarks]
GPU_NAMES = ["p7", "encoder", "pretraining", "ensemble", "mvr"]
GPU_CHECK_NAMES = ["agreement"]  # run only on request


def parse_arguments():
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("scans", nargs="*", type=Path, help="without --gpu: five or more raw T1 scans of whole heads")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the benchmarks to run")
    group = parser.add_argument_group("on a GPU")
    group.add_argument("--gpu", action="store_true", help="measure the GPU table, offline, in under ten minutes")
    group.add_argument("--table", type=Path, help="with subject, image and age; by default, 120 synthetic heads")
    group.add_argument("--release", type=Path, help="a checkout of release 0.3.0; by default, it is taken from git")
    group.add_argument("--time-limit", type=float, default=570, help="the seconds after which the release is stopped")
    options = parser.parse_args()
    if options.gpu == bool(options.scans):
        parser.error("give either scans or --gpu")
    known_names = [*GPU_NAMES, *GPU_CHECK_NAMES] if options.gpu else CPU_NAMES
    unknown_names = set(options.only or []) - set(known_names)
    if unknown_names:
        parser.error(f"--only takes {', '.join(known_names)}; got {', '.join(sorted(unknown_names))}")
    if options.gpu and not hardware.list_visible_gpus():
        parser.error("--gpu needs a GPU, and none is visible")
    return options


def print_cpu_tables(options, directory):
    """Run the selected benchmarks on one thread, with their files in `directory`, and print each row."""
    hardware.configure_process(1)
    print(f"{len(options.scans)} scans; {hardware.describe_hardware()}")
    for header, benchmarks in CPU_TABLES.items():
        print(f"\n{header}", flush=True)
        for benchmark in benchmarks:
            module_name, name = benchmark.split(":")
            if name in (options.only or CPU_NAMES):
                measure = resolve_name(f"benchmarks.{module_name}:measure_{name}")
                for row in measure(options.scans, directory):
                    print(row, flush=True)


def print_gpu_table(options, directory):
    """Run the selected benchmarks on a GPU, with their files in `directory`, and print each row."""
    from benchmarks import gpu

    workload = gpu.Workload(directory, options.table, options.release, options.time_limit)
    print(f"{gpu.describe_machine()}; {len(workload.scans)} scans\n\n{ComparisonRow.HEADER}", flush=True)
    for name in options.only or GPU_NAMES:
        for row in getattr(gpu, f"measure_{name}")(workload):
            print(row, flush=True)


if __name__ == "__main__":
    options = parse_arguments()
    with TemporaryDirectory() as directory:
        print_tables = print_gpu_table if options.gpu else print_cpu_tables
        print_tables(options, Path(directory))
