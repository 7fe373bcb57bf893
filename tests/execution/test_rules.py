"""The rules agree with the job classes and the scripts, and loading them imports nothing heavy."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, ResourceSettings

from brainsweep.cli.terminal import STAGE_ORDER
from brainsweep.config.methods.registry import METHOD_SETTINGS
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.rules import JOB_CLASSES, UNNAMED_INPUTS
from tests.studies import REPOSITORY, create_study_with_every_method, get_job_name, get_script_path


@pytest.fixture
def study(working_directory, tiny_dinov3):
    """Return a study that has jobs of nearly every rule."""
    study = create_study_with_every_method(working_directory, tiny_dinov3)
    settings = study.settings
    settings |= {"levels": ["P7"], "permutations": 5, "robustness": {"scans": 2}}
    settings["cohorts"]["heads"] = {"synthetic": 12}
    settings["tasks"]["age"] = {"cohort": "heads", "target": "age", "kind": "regression"}
    settings["methods"]["features"]["tasks"] = ["group"]
    settings["methods"]["covariates"]["tasks"] = ["group"]
    settings["methods"]["on-corpus"] = settings["methods"]["mvr"] | {"kind": "mvr", "corpus": ["corpus"]}
    settings["methods"]["axial"] = settings["methods"]["mvr"] | {"kind": "mvr", "views": ["axial"]}
    settings["methods"]["jepa"] = settings["methods"]["mae"] | {"with_folds": True, "untrained": True}
    return study


def test_rules_name_all_their_inputs(study):
    jobs = JobGraph(study.resolve_plan().plan).list_jobs()
    with SnakemakeApi() as api:
        workflow = api.workflow(
            ResourceSettings(cores=1),
            config_settings=ConfigSettings(configfiles=[study.write_files()]),
            snakefile=REPOSITORY / "Snakefile",
        )._workflow
        input_names = {}
        for job in jobs:
            rule_name = get_job_name(job).partition("/")[0]
            (list_inputs,) = workflow.get_rule(rule_name).input
            wildcards = {name: str(value) for name, value in job.wildcards.items() if value is not None}
            input_names.setdefault(rule_name, set()).update(list_inputs._file.callable(wildcards))
    assert len(input_names) >= 20
    assert [rule_name for rule_name, names in input_names.items() if UNNAMED_INPUTS in names] == []
    assert input_names["encode"] == {"cache_generation", "volumes", "fits", "encoder_weights", "shared_features"}


def test_each_rule_runs_the_script_of_its_job_class():
    rules_text = "".join(path.read_text() for path in (REPOSITORY / "workflow/rules").glob("*.smk"))
    script_names = dict(re.findall(r'bind_key\("(\w+)"\),\n    run:\n +run_script\("(\S+)"', rules_text))
    for rule_name, script_name in script_names.items():
        assert script_name == get_script_path(JOB_CLASSES[rule_name]).name
    assert set(script_names.values()) == {path.name for path in (REPOSITORY / "workflow/scripts").glob("*.py")}


def test_progress_view_orders_the_stage_of_every_job_class():
    first_words = {re.split("[ ,]", job_class.stage)[0] for job_class in JOB_CLASSES.values() if job_class.stage}
    assert first_words <= set(STAGE_ORDER)


def test_preload_modules_exist(study):
    jobs = JobGraph(study.resolve_plan().plan).list_jobs()
    module_names = {name for job in jobs for name in job.get_preload_modules()}
    module_names.update(name for settings_class in METHOD_SETTINGS for name in settings_class.preload_modules)
    assert "brainsweep.preprocess.pipeline" in module_names  # which makes the fork server load the networks
    assert [name for name in module_names if not find_spec(name)] == []


@pytest.mark.usefixtures("working_directory")
def test_planning_the_demo_imports_nothing_heavy():
    script = f"""
import sys
from pathlib import Path
from brainsweep.execution.run import WorkflowRun

WorkflowRun([Path("{REPOSITORY}/config/config.yaml")], {{}}).graph.list_targets()
print(*sys.modules)
"""
    module_names = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "pydantic" in module_names
    assert not {"torch", "ants", "transformers", "pandas", "sklearn", "matplotlib", "snakemake"} & module_names
