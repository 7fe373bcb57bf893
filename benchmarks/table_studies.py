"""Simulate studies of a `features` table, for every pair of the options that change the statistics."""

from contextlib import chdir
from functools import cache
from itertools import combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pandas as pd
import yaml

from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.loading import load_study
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.jobs.reports import WriteReport
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils.files import write_json
from tests.studies import run_job

# Only a classification has classes and only a regression has `train_on`, so those are values of one option.
TASKS = {
    "two classes": {"kind": "classification", "target": "diagnosis"},
    "three classes": {"kind": "classification", "target": "stage"},
    "regression": {"kind": "regression", "target": "age"},
    "train_on": {"kind": "regression", "target": "age", "train_on": {"group": ["CN"]}},
    "survival": {"kind": "survival", "target": "months", "event": "died"},
}
OPTIONS = {
    "task": list(TASKS),
    "split_by": [None, "site", "family"],
    "visits": ["first", "all"],
    "repeats": [1, 2],
    "external": [[], ["other"]],
    "harmonise": [None, "site"],
    "adjust": [[], ["education", "sex"]],
    "confounds": [[], ["sex", "education"]],
    "permutations": [0, 19],
}
DEFAULT_OPTIONS = {name: values[0] for name, values in OPTIONS.items()}
SITE_COUNT = 3
FEATURE_COUNT = 6
PREPROCESSING = {"size": 16, "spacing": 10.0}


def list_pairs(options):
    """Return every pair of (option, value) in one study's options."""
    return set(combinations(((name, str(value)) for name, value in options.items()), 2))


def build_covering_array():
    """Return a short list of studies' options, in which any two options take every pair of their values.

    The list is built greedily: each study is the one that covers the most pairs that are still uncovered.
    """
    candidates = [dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values())]
    np.random.default_rng(0).shuffle(candidates)
    candidate_pairs = list(map(list_pairs, candidates))
    uncovered_pairs = set().union(*candidate_pairs)
    covering_array = []
    while uncovered_pairs:
        index = int(np.argmax([len(pairs & uncovered_pairs) for pairs in candidate_pairs]))
        covering_array.append(candidates[index])
        uncovered_pairs -= candidate_pairs[index]
    return covering_array


def simulate_cohort(name, subject_count, rng, *, effect, has_families=False, max_visits=1):
    """Simulate a cohort whose sites differ both in every label and in the features.

    Parameters
    ----------
    name : str
        The prefix of the names of the subjects, families and sites.
    subject_count : int
        The number of subjects, who are divided about equally among the sites.
    rng : numpy.random.Generator
        The source of all the random draws.
    effect : float
        The features' change for one standard deviation of the latent trait behind every target. At 0, they are
        independent of the targets within a site. They never depend on `group` within a site.
    has_families : bool
        Whether subjects come in families of one to three, who share half the variance of labels and features.
    max_visits : int
        Each subject has from 1 to `max_visits` visits, two years apart.

    Returns
    -------
    DataFrame
        A row for each visit, with the labels, the covariates and the features `f0`, `f1`, ...
    """
    family_sizes = rng.integers(1, 4, subject_count) if has_families else np.ones(subject_count, int)
    families = np.repeat(np.arange(subject_count), family_sizes)[:subject_count]
    sites = families % SITE_COUNT

    def draw_normal(*shape):
        """Draw standard normal values for each subject, of whose variance a family shares half."""
        family_effect = rng.normal(size=(subject_count, *shape))[families]
        return (family_effect + rng.normal(size=(subject_count, *shape))) / np.sqrt(2)

    trait = draw_normal() + 0.5 * (sites - 1)
    event_times = rng.exponential(30 * np.exp(-trait))
    censoring_times = rng.exponential(90, subject_count)
    subjects = pd.DataFrame(
        {
            "subject": [f"{name}{index:03}" for index in range(subject_count)],
            "family": [f"{name}-f{family}" for family in families],
            "site": [f"{name}-{site}" for site in sites],
            "sex": rng.choice(["F", "M"], subject_count),
            "education": rng.integers(8, 21, subject_count),
            "age": (55 + 10 * trait).round(1),
            "diagnosis": np.where(trait > np.median(trait), "ill", "well"),
            "stage": pd.qcut(trait, 3, ["CN", "MCI", "AD"]).astype(str),
            "group": np.where(draw_normal() + 0.5 * (sites - 1) > 0.3, "AD", "CN"),
            "months": np.minimum(event_times, censoring_times).round(2),
            "died": np.where(event_times < censoring_times, "yes", "no"),
        }
    )
    # The offsets rise with the labels, which is the worst case, and also have a random direction.
    site_offsets = 0.7 * (np.arange(SITE_COUNT)[:, None] - 1) + rng.normal(0, 0.7, (SITE_COUNT, FEATURE_COUNT))
    covariate_effects = 0.5 * (subjects.sex == "M") + 0.1 * subjects.education
    subject_effects = (effect * trait + covariate_effects).to_numpy()
    features = draw_normal(FEATURE_COUNT) + site_offsets[sites] + subject_effects[:, None]

    visit_counts = rng.integers(1, max_visits + 1, subject_count)
    subject_indices = np.repeat(np.arange(subject_count), visit_counts)
    visits = subjects.iloc[subject_indices].reset_index(drop=True)
    visits["session"] = 1 + visits.groupby("subject").cumcount()
    visits["age"] += 2 * (visits.session - 1)
    noise = rng.normal(0, 0.3, (len(visits), FEATURE_COUNT))
    return visits.join(pd.DataFrame(features[subject_indices] + noise).round(4).add_prefix("f"))


def simulate_study(options, seed, *, effect, subject_count=72):
    """Return the tables of a study's cohorts, by name. `options` has a value of each of the `OPTIONS`."""
    rng = np.random.default_rng(seed)
    design = {"has_families": options["split_by"] == "family", "max_visits": 3 if options["visits"] == "all" else 1}
    return {
        name: simulate_cohort(name, subject_count, rng, effect=effect, **design)
        for name in ["main", *options["external"]]
    }


def write_study(directory, tables, options, **task_settings):
    """Write the cohorts' tables, the features and the study, and return the study's path."""
    (directory / "scans").mkdir(parents=True, exist_ok=True)
    feature_names = [f"f{index}" for index in range(FEATURE_COUNT)]
    for name, table in tables.items():
        images = "scans/" + table.subject + "_" + table.session.astype(str) + ".nii"
        for image in images:
            (directory / image).write_bytes(_create_scan_bytes())
        table.drop(columns=feature_names).assign(image=images).to_csv(directory / f"{name}.csv", index=False)
    features = pd.concat(table[["subject", "session", *feature_names]] for table in tables.values())
    features.to_csv(directory / "features.csv", index=False)
    task = {name: options[name] for name in ("visits", "external", "harmonise", "adjust", "confounds")}
    cohorts = {name: {"table": f"{name}.csv"} for name in tables}
    cohorts["main"]["split_by"] = options["split_by"]
    settings = {
        "cohorts": cohorts,
        "tasks": {"task": {"cohort": "main"} | TASKS[options["task"]] | task | task_settings},
        "methods": {"features": {"table": "features.csv"}},
        "levels": ["P0"],
        "preprocessing": PREPROCESSING,
        "folds": 3,
        "repeats": options["repeats"],
        "permutations": options["permutations"],
        "robustness": {"scans": 0},
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(settings))
    return directory / "study.yaml"


def run_study(study_path, *, with_report=True):
    """Run the study's jobs in this process, and return its plan.

    A `features` table needs no image, so all scans are copies of one, which is preprocessed once.
    """
    with chdir(study_path.parent):
        planning_result = resolve_study(load_study([study_path]))
        planning_result.save()
        for job in JobGraph(planning_result.plan).list_jobs():
            if isinstance(job, PreprocessBatch):
                # Each record gets its own voxel digest, or the copies would be reported as duplicates.
                records = {scan.name: _compute_scan_record() | {"voxels": scan.name} for scan in job.scans}
                write_json(job.get_output_path(), records)
            elif with_report or not isinstance(job, WriteReport):
                run_job(job)
    return planning_result.plan


@cache
def _create_scan_bytes():
    """Return the bytes of a NIfTI file that holds an ellipsoid."""
    radii = np.linalg.norm((np.indices((16, 16, 16)).T - 7.5) / [5, 6, 5.5], axis=-1)
    voxels = np.where(radii < 1, 2 - radii, 0).astype(np.float32)
    return nib.Nifti1Image(voxels, np.diag([14.0, 14.0, 14.0, 1.0])).to_bytes()


@cache
def _compute_scan_record():
    """Preprocess the ellipsoid at P0, and return its entry in a batch's manifest."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "scan.nii").write_bytes(_create_scan_bytes())
        source = ScanSource(directory / "scan.nii", directory, PreprocessingSettings(**PREPROCESSING))
        return preprocess_scan(source, "P0", directory / "volume.nii.gz")
