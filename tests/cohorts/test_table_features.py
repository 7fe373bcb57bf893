"""Tests of a table's columns as covariates, from planning to the scores of a whole study."""

import numpy as np
import pytest
from scipy import ndimage

from brainsweep.cohorts.plan import Case, CohortCases
from brainsweep.cohorts.table_features import validate_covariate_coverage
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import resolve_task, write_cohort
from tests.studies import SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

SITE_COUNT = 40
SUBJECTS_PER_SITE = 5


def read_report_table(directory, name):
    """Read the report's table called `name` from the study in `directory`."""
    return read_result_table(directory, paths.get_report_table_path(name))


def create_site_confounded_study(directory):
    """Create a study whose images show only the site, and whose sites each hold one class."""
    study = SmallStudy(directory, "unused/model", subject_count=0)
    for seed in range(SITE_COUNT * SUBJECTS_PER_SITE):
        site = seed % SITE_COUNT
        study.add_subject(f"s{seed}", seed, site=1_000_000 + site, group=("well", "ill")[site % 2])
        site_pattern = ndimage.gaussian_filter(np.random.default_rng(1000 + site).normal(size=(24, 24, 24)), 2)
        site_gain = 1 + 0.1 * site_pattern / site_pattern.std()
        subject_gain = 1 + make_ellipsoid(seed) / 500
        save_nifti(directory / f"scans/{seed}.nii.gz", make_ellipsoid(0) * site_gain * subject_gain)
    study.settings["methods"] = {"voxels": {"spacing": 12}}
    return study


@pytest.mark.parametrize("key", ["adjust", "confounds"])
def test_mostly_missing_covariate_is_refused(key):
    write_cohort("a", tau=[210, 212, 480, *[""] * 21])
    with pytest.raises(UserError, match="'tau', which has a value for only 3 of the 24 subjects"):
        resolve_task({key: "tau"})


def test_mostly_missing_covariate_with_enough_values_gives_warning():
    cases = [Case(subject=str(index), session="", scans=[], truth=0) for index in range(50)]
    cohort_cases = CohortCases(cases=cases, exclusions={})
    validate_covariate_coverage("tau", [*range(20), *[None] * 30], cohort_cases, "`adjust`")
    assert "only 20 of the 50" in cohort_cases.warnings[0]


def test_site_that_determines_label_is_reported_and_removed_by_split_by(tmp_path):
    study = create_site_confounded_study(tmp_path)

    def run_and_read_recommendation():
        return read_report_table(study.run_in_process(tmp_path), "recommendations").iloc[0]

    assert run_and_read_recommendation().score > 0.95
    assert "The column “site” alone predicts this about as well" in (tmp_path / paths.INDEX_PATH).read_text()
    assert read_report_table(tmp_path, "columns").query("rivals_the_images").column.tolist() == ["site"]
    assert read_report_table(tmp_path, "groups").group.nunique() == SITE_COUNT

    study.settings["tasks"]["group"]["confounds"] = ["site"]
    assert not run_and_read_recommendation().beats_covariates
    assert read_report_table(tmp_path, "confounds").gain.item() == pytest.approx(0, abs=0.02)

    study.settings["cohorts"]["main"]["split_by"] = "site"
    (tmp_path / paths.get_folds_path("main")).unlink()  # draws new folds, and keeps the preprocessed volumes
    recommendation = run_and_read_recommendation()
    assert 0.25 < recommendation.score < 0.75
    assert not recommendation.beats_chance


def test_images_that_add_to_confound_lower_error_significantly(tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=42)
    for index, row in enumerate(study.tables["main"]):
        dose = index % 5
        row["dose"] = dose if index else "n/a"
        row["score"] = 2 * dose + (4 if row["group"] == "ill" else 0)
    task = {"cohort": "main", "target": "score", "kind": "regression", "confounds": "dose"}
    study.settings["tasks"] = {"score": task}
    study.settings["methods"] = {"voxels": {"spacing": 24}}
    study.run_in_process(tmp_path)

    errors = read_report_table(tmp_path, "summary").query("metric == 'mae'")["mean"].tolist()
    image_error, combined_error, confound_error = errors
    (comparison,) = read_report_table(tmp_path, "confounds").itertuples()
    assert comparison.score == pytest.approx(combined_error)
    assert comparison.confounds_alone == pytest.approx(confound_error)
    assert comparison.score < 0.7 * image_error
    assert comparison.p < 0.01
