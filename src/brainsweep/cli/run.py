"""`brainsweep run`: run the workflow that ships with the package, in the current directory."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from brainsweep.cli.snakemake_adapter import call_snakemake, register_logger_plugin
from brainsweep.execution.progress import PROGRESS_VIEW_VARIABLE
from brainsweep.execution.run import STUDY_VARIABLE
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError

# Snakemake's options that set the number of cores or jobs, and those that ask for its own output.
CORES_OPTION_PATTERN = re.compile(r"(--cores|--jobs|--profile|--executor)(=.*)?|-[a-z]*?[cj](\d*|all)|-e")
OUTPUT_OPTION_PATTERN = re.compile(r"--(verbose|dry-?run|quiet|logger)(=.*)?|-[a-z]*[nq]\w*")
LOGGER_NAME = "brainsweep"


def get_workflow_directory() -> Path:
    """Return the directory of the Snakefile: inside the installed wheel, or else the root of the checkout."""
    package_directory = Path(__file__).parents[1]
    bundled_directory = package_directory / "pipeline"
    return bundled_directory if bundled_directory.is_dir() else package_directory.parents[1]


def build_snakemake_arguments(user_arguments: Sequence[str], snakefile_name: str = "Snakefile") -> list[str]:
    """Complete the user's Snakemake options with the Snakefile, the Slurm profile's path and a number of cores.

    Parameters
    ----------
    user_arguments
        The options that the user typed. `--profile slurm` means the bundled profile, unless there is a ./slurm.
    snakefile_name
        The workflow to run, relative to the workflow directory.

    Returns
    -------
    list of str
        Snakemake's whole command line, without the program's name.
    """
    arguments = []
    for argument in user_arguments:
        arguments += argument.split("=", 1) if argument.startswith("--profile=") else [argument]
    for index in range(1, len(arguments)):
        is_slurm_profile = arguments[index - 1] == "--profile" and arguments[index] == "slurm"
        if is_slurm_profile and not Path("slurm/config.yaml").exists():
            arguments[index] = str(get_workflow_directory() / "slurm")
    if not any(CORES_OPTION_PATTERN.fullmatch(argument) for argument in arguments):
        arguments += ["--cores", "all"]
    return [*arguments, "--snakefile", str(get_workflow_directory() / snakefile_name)]


def run_study(study_path: Path, user_arguments: Sequence[str]) -> None:
    """Run a study with Snakemake, then print the report's path and its summary.

    The progress view replaces Snakemake's own output, unless `user_arguments` has an option such as `--verbose`,
    `--dry-run` or `--quiet`.

    Parameters
    ----------
    study_path
        The study's YAML file.
    user_arguments
        Options and targets for Snakemake. If there are any, the summary is printed only if the report was rewritten.

    Raises
    ------
    SystemExit
        With Snakemake's exit status, if the run fails.
    """
    if not study_path.is_file():
        raise UserError(f"The study {study_path} does not exist. `brainsweep init` writes one.")
    os.environ[STUDY_VARIABLE] = str(study_path.absolute())
    previous_report_time = _get_report_modification_time()

    arguments = build_snakemake_arguments([argument for argument in user_arguments if argument != "--verbose"])
    if not any(OUTPUT_OPTION_PATTERN.fullmatch(argument) for argument in user_arguments):
        _enable_progress_view()
        arguments += ["--logger", LOGGER_NAME]
    call_snakemake(arguments)

    report_time = _get_report_modification_time()
    if report_time and (report_time != previous_report_time or not user_arguments):
        print(paths.INDEX_PATH, flush=True)
        print(paths.ANSWER_PATH.read_text(encoding="utf-8"), end="", file=sys.stderr)


def _get_report_modification_time() -> int | None:
    """Return when the report's page was written, in nanoseconds, or None if there is none."""
    return paths.INDEX_PATH.stat().st_mtime_ns if paths.INDEX_PATH.exists() else None


def _enable_progress_view() -> None:
    """Register the progress view as a Snakemake logger, and tell the jobs to report to it."""
    from brainsweep.cli import terminal  # imports Snakemake's plugin interface

    register_logger_plugin(LOGGER_NAME, terminal)
    os.environ[PROGRESS_VIEW_VARIABLE] = "1"
