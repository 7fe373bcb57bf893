"""Studies whose whole signal is in a table of features, run only as far as their models."""

import shutil
from contextlib import chdir
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.study import Study
from brainsweep.execution.jobs.models import FitProbes
from brainsweep.execution.readers.scores import Scores
from brainsweep.utils import paths
from tests.studies import run_job, run_jobs
from tests.support import make_ellipsoid, save_nifti

SUBJECT_COUNT = 36
FEATURES = ["lh_cuneus_thickness", "f1", "f2", "f3"]


class MetricKey(NamedTuple):
    """The identity of one held-out metric."""

    task: str
    method: str
    probe: str
    fold: int
    metric: str


def simulate_subjects(rng, count=SUBJECT_COUNT, noise_sd=1.0, offset=0.0):
    """Return labels, covariates and `FEATURES`. The features follow `score`, `age` and `site`, plus `offset`."""
    table = pd.DataFrame({"subject": [f"s{index:03}" for index in range(count)]})
    table["score"] = rng.normal(25, 3, count).round(1)
    table["dx"] = np.where(table.score < table.score.median(), "AD", "CN")
    table["age"] = rng.integers(60, 85, count)
    table["sex"] = rng.permutation(np.resize(["F", "M"], count))
    table["site"] = rng.permutation(np.resize([1, 2, 3], count))
    table["race"] = rng.permutation(["rare", *np.resize(["white", "black"], count - 1)])
    signal = 20 + table.score + offset - 0.1 * table.age + 0.5 * table.site
    return table.assign(**{name: (signal + rng.normal(0, noise_sd, count)).round(3) for name in FEATURES})


def fit_models(directory, table, tasks, cohort=None, **settings):
    """Fit every model of a study in `directory` on newly drawn folds, and return the held-out metrics by MetricKey."""
    raw_study = {
        "cohorts": {"main": {"table": "main.csv"} | (cohort or {})},
        "tasks": {name: {"cohort": "main"} | task for name, task in tasks.items()},
        "methods": {"features": {"table": "main.csv", "columns": FEATURES}},
        "levels": ["P0"],
        "folds": 3,
        "preprocessing": {"size": 16, "spacing": 10},
        "robustness": {"scans": 0},
    }
    with chdir(directory):
        for seed, subject in enumerate(sorted(table.subject)):
            scan_path = directory / f"{subject}.nii"
            if not scan_path.exists():
                save_nifti(scan_path, make_ellipsoid(seed))
        table.assign(image=table.subject + ".nii").to_csv("main.csv", index=False)
        shutil.rmtree(paths.get_folds_path("main").parent, ignore_errors=True)
        planning_result = resolve_study(Study.model_validate(raw_study | settings))
        planning_result.save()

        plan = planning_result.plan
        metrics = {}
        for index, (task, method, level) in enumerate(plan.list_model_keys()):
            job = FitProbes(plan, task, method, level)
            if index == 0:  # every model has the same dependencies
                run_jobs(plan, job)
            else:
                run_job(job)
            for row in Scores.load(job.get_output_path()).metrics:
                metrics[MetricKey(task, method, row["probe"], row["fold"], row["metric"])] = row["value"]
    return metrics
