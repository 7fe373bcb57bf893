"""Made-up tables and BIDS directories, and helpers that resolve them into plans in the working directory."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import yaml
from typer.testing import CliRunner

from brainsweep.cli.app import app
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.cohorts.table_features import TableFeatures
from brainsweep.config.loading import load_study
from brainsweep.config.study import Study
from brainsweep.inference.column_encoding import encode_columns
from brainsweep.utils import paths
from tests.support import save_nifti

TABLE_ROWS = [f"{index:03},scan.nii,{20 + 3 * index}.5,{'FM'[index % 2]}" for index in range(12)]
CLEAN_TABLE = "\n".join(["subject,image,age,sex", *TABLE_ROWS, ""])
AGE_TASK = {"cohort": "a", "target": "age", "kind": "regression"}
SEX_TASK = {"cohort": "a", "target": "sex", "kind": "classification", "positive": "F"}
ROW_COUNT = 24  # of a table that `write_cohort` writes


def _build_visits_table():
    """Return six subjects with two visits and two modalities each, except that s0 has no FLAIR at visit v2."""
    lines = ["subject,session,modality,image,age\n"]
    for index in range(6):
        for session, age in (("v10", 70 + index), ("v2", 60 + index)):
            lines += [f"s{index},{session},{modality},{age // 10}.nii,{age}\n" for modality in ("FLAIR", "T1w")]
    lines.remove("s0,v2,FLAIR,6.nii,60\n")
    return "".join(lines)


VISITS_TABLE = _build_visits_table()


def resolve_table(text=CLEAN_TABLE, cohort=None, external=None, **settings):
    """Resolve a study of the cohort `a`, whose table is `text`. By default it has the tasks `age` and `sex`.

    `cohort` holds further settings of `a`, `external` is the table of a second cohort `b`, and `settings` replace the
    study's top-level keys.
    """
    Path("a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    cohorts = {"a": {"table": "a.csv"} | (cohort or {})}
    if external:
        Path("b.csv").write_text(external)
        cohorts["b"] = {"table": "b.csv"}
    default_settings = {"cohorts": cohorts, "tasks": {"age": AGE_TASK, "sex": SEX_TASK}, "folds": 3}
    return resolve_study(Study.model_validate(default_settings | settings))


def add_column(name, values):
    """Return `CLEAN_TABLE` with one more column."""
    lines = zip(CLEAN_TABLE.splitlines(), [name, *values], strict=True)
    return "\n".join(f"{line},{value}" for line, value in lines)


def write_cohort(name, **columns):
    """Write `{name}.csv` with `ROW_COUNT` subjects and their ages. Each of `columns` is repeated to fill the rows."""
    table = pd.DataFrame({"subject": [f"{name}{index:02}" for index in range(ROW_COUNT)], "image": "scan.nii"})
    table["age"] = 20.5 + 2 * np.arange(ROW_COUNT)
    table = table.assign(**{column: np.resize(values, ROW_COUNT) for column, values in columns.items()})
    table.to_csv(f"{name}.csv", index=False)


def resolve_task(task, **cohorts):
    """Resolve the task `t` on tables that `write_cohort` wrote: it trains on `a`, and any other cohort is external.

    `task` overrides the settings of `AGE_TASK`, and `cohorts` holds further settings of each cohort.
    """
    cohorts = {name: {"table": f"{name}.csv"} | settings for name, settings in ({"a": {}} | cohorts).items()}
    task = AGE_TASK | {"external": [name for name in cohorts if name != "a"]} | task
    return resolve_study(Study.model_validate({"cohorts": cohorts, "tasks": {"t": task}, "folds": 3}))


def resolve_pool(task, methods=None, **cohorts):
    """Resolve the task `t` on the pool `a` of `b` and `c`. The arguments are as in `resolve_task`."""
    cohorts = {name: {"table": f"{name}.csv"} | settings for name, settings in ({"b": {}, "c": {}} | cohorts).items()}
    settings = {
        "cohorts": {"a": {"pool": ["b", "c"]}} | cohorts,
        "tasks": {"t": AGE_TASK | task},
        "methods": methods or ["voxels"],
        "folds": 3,
    }
    return resolve_study(Study.model_validate(settings))


def get_cohort_cases(result, cohort="a", task="t"):
    """Return the CohortCases of one task and cohort of a PlanningResult."""
    return result.plan.tasks[task].cohorts[cohort]


def read_table_features(result, method, task="t"):
    """Return the TableFeatures that a PlanningResult holds for one task and method."""
    return TableFeatures.model_validate_json(result.table_files[paths.get_table_features_path(task, method)])


def encode_table_features(result, method="+adjust", cohort="a"):
    """Return the matrix of shape (cases, encoded columns) that the models of the task `t` would receive."""
    features = read_table_features(result, method)
    return encode_columns(features.variables, list(features.values[cohort].values()))


def extract_setting(exception_info):
    """Parse the line of YAML that an error message tells the user to add."""
    return yaml.load(re.search(r"Add `([^`]+)`", str(exception_info.value))[1], yaml.BaseLoader)


def save_blank_scans(*names):
    """Save a small blank image under each name: an Analyze pair for a name that ends in .hdr, and NIfTI otherwise."""
    voxels = np.zeros((8, 8, 8), np.uint8)
    for path in map(Path, names):
        if path.suffix == ".hdr":
            path.parent.mkdir(parents=True)
            nib.save(nib.AnalyzeImage(voxels, 6 * np.eye(4)), path)
        else:
            save_nifti(path, voxels)


def write_bids_directory(root, ages, sessions=("",)):
    """Write a BIDS directory with one participant for each of `ages`, who has a T1w scan in each of `sessions`."""
    subjects = [f"sub-{index:02}" for index in range(len(ages))]
    for subject in subjects:
        for session in sessions:
            stem = f"{subject}_{session}" if session else subject
            save_blank_scans(f"{root}/{subject}/{session}/anat/{stem}_T1w.nii.gz")
    participants = pd.DataFrame({"participant_id": subjects, "age": ages})
    participants.to_csv(f"{root}/participants.tsv", sep="\t", index=False)


def run_check(study_text, expect_success=True):
    """Write study.yaml with the method `voxels`, run `brainsweep check` on it, and return the output."""
    Path("study.yaml").write_text(study_text + "methods: [voxels]\n")
    result = CliRunner().invoke(app, ["check", "study.yaml"])
    assert result.exit_code == (0 if expect_success else 1), (result.output, result.exception)
    assert ("The study can run." in result.stdout) == expect_success
    return result.output


def resolve_study_file():
    """Return the plan of the study.yaml that `run_check` wrote."""
    return resolve_study(load_study([Path("study.yaml")])).plan
