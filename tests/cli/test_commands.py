"""Tests of the `brainsweep` command as a whole, from the checkout and from a wheel."""

import os
import shutil
import site
import subprocess
import sys
from importlib.metadata import version

import yaml

from brainsweep.cli.run import build_snakemake_arguments
from tests.cli.support import invoke_command
from tests.studies import REPOSITORY, SmallStudy


def install_from_wheel(directory):
    """Install a wheel of the checkout into a new environment, and return the path of its `brainsweep` command.

    The environment imports the dependencies from this one, but not the checkout that this one has installed.
    """
    pip = [sys.executable, "-m", "pip", "--quiet"]
    environment_directory = directory / "env"
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", directory, REPOSITORY], check=True)
    (wheel_path,) = directory.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment_directory], check=True)
    python_path = environment_directory / "bin/python"
    subprocess.run([*pip, "--python", python_path, "install", "--no-deps", "--no-index", wheel_path], check=True)
    site_packages = next(environment_directory.glob("lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return environment_directory / "bin/brainsweep"


def test_installed_wheel_runs_init_check_run_and_predict(tmp_path):
    executable = install_from_wheel(tmp_path)
    study = SmallStudy(tmp_path / "work", "unused/model", subject_count=8)
    study_path = study.write_files()
    study_path.unlink()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*arguments):
        process = subprocess.run(
            [executable, *arguments], cwd=study.directory, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    assert run_command("init", "main.tsv", "--slurm") == "study.yaml\n"
    assert (study.directory / "slurm/config.yaml").read_text() == (REPOSITORY / "slurm/config.yaml").read_text()

    proposed_settings = yaml.safe_load(study_path.read_text())
    fast_settings = {"methods": ["voxels"], "levels": ["P2"], "preprocessing": study.settings["preprocessing"]}
    study_path.write_text(yaml.safe_dump(proposed_settings | fast_settings))
    assert "8 subjects, 8 visits (ill: 4, well: 4)" in run_command("check", "study.yaml")
    assert run_command("run", "study.yaml") == "results/report/index.html\n"
    assert "Nothing to be done" in run_command("run", "study.yaml", "-n")

    header, row = run_command("predict", "results/models/group/voxels/P2/linear", "scans/1.nii.gz").splitlines()
    assert header.split("\t")[:3] == ["image", "prediction", "qc"]
    assert row.split("\t")[3] == "ill"


def test_snakemake_arguments_default_to_all_cores():
    assert build_snakemake_arguments(["cost", "-n"])[:4] == ["cost", "-n", "--cores", "all"]
    for user_arguments in (["-c4"], ["--cores=2"], ["-nj", "3"]):
        assert "all" not in build_snakemake_arguments(user_arguments)


def test_snakemake_arguments_prefer_local_slurm_profile_to_bundled_one(working_directory):
    assert build_snakemake_arguments(["--profile=slurm"])[:2] == ["--profile", str(REPOSITORY / "slurm")]
    shutil.copytree(REPOSITORY / "slurm", "slurm")
    assert build_snakemake_arguments(["--profile", "slurm"])[:3] == ["--profile", "slurm", "--snakefile"]


def test_run_fails_for_missing_study(working_directory):
    assert invoke_command("run", "nowhere.yaml").exit_code == 1


def test_help_imports_no_slow_library():
    script = (
        "import sys; from brainsweep.cli.app import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    imported_modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "typer" in imported_modules
    assert imported_modules.isdisjoint({"numpy", "pydantic", "rich", "snakemake", "filelock"})


def test_version_option_prints_installed_version():
    assert invoke_command("--version").stdout == f"brainsweep {version('brainsweep')}\n"
