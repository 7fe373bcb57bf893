"""Scores and p-values depend on what a table says, and not on how it is written."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.table_studies import DEFAULT_OPTIONS, simulate_study
from tests.table_studies import TableStudy

COMMON_OPTIONS = {"external": ["other"], "adjust": ["education", "sex"], "confounds": ["sex", "education", "site"]}
STUDIES = {
    "gaps": COMMON_OPTIONS | {"task": "train_on", "visits": "all", "harmonise": "site", "split_by": "family"},
    "classes": COMMON_OPTIONS | {"task": "two classes", "split_by": "site"},
}
COMPARED_TABLES = ["scores", "ranking", "confounds", "columns", "permutations", "external", "gaps", "groups"]
COMPARED_COLUMNS = ["value", "score", "shuffled_score", "gain", "difference", "ci_low", "ci_high", "p"]
COMPARED_COLUMNS += ["gain_ci_low", "gain_ci_high"]


def rename_levels(table, rng, create_name):
    """Rename the levels of the categorical columns to `create_name(index)`, in a random order."""
    for column in table.filter(["site", "family"]):
        levels = rng.permutation(table[column].unique())
        table[column] = table[column].map({level: create_name(index) for index, level in enumerate(levels)})
    return table.assign(sex=table.sex.map({"M": create_name(0), "F": create_name(1)}))


def write_decimals_and_reorder_rows(table, rng):
    """Write whole numbers with a decimal point, and shuffle the rows."""
    return table.assign(education=table.education.map("{:.1f}".format)).sample(frac=1, random_state=rng)


def shift_covariate_and_rename_levels(table, rng):
    """Add a large constant to a covariate, and give the levels other words."""
    return rename_levels(table.assign(education=table.education + 1950), rng, "level {}".format)


def rescale_covariate_and_renumber_levels(table, rng):
    """Change a covariate's unit, give the levels numbers, and change the sorted order of the groups."""
    table = rename_levels(table.assign(education=table.education * 365.25), rng, lambda index: 1 + index**2)
    return table.replace({"group": {"AD": "Zed"}})


def compute_statistics(directory, study_name, rewrite=None):
    """Run a study, after applying `rewrite` to its tables, and return the numbers of each report table."""
    options = DEFAULT_OPTIONS | STUDIES[study_name] | {"permutations": 3}
    rng = np.random.default_rng(0)
    tables = simulate_study(options, 0, effect=0.35, subject_count=66)
    if options["split_by"] != "family":  # as numbers, an unused identifier would be one more measurement
        tables = {cohort: table.drop(columns="family") for cohort, table in tables.items()}
    if rewrite:
        tables = {cohort: rewrite(table, rng) for cohort, table in tables.items()}
    study = TableStudy(directory, tables, **options)
    statistics = {}
    for table_name in COMPARED_TABLES:
        table = study.read_table(table_name).filter(COMPARED_COLUMNS)
        statistics[table_name] = table.sort_values(table.columns[0], ignore_index=True)
    return statistics


@pytest.fixture(scope="module", params=STUDIES)
def baseline(request, tmp_path_factory):
    """Return a study's name, and its statistics from the unchanged tables."""
    return request.param, compute_statistics(tmp_path_factory.mktemp("baseline"), request.param)


@pytest.mark.parametrize(
    "rewrite",
    [write_decimals_and_reorder_rows, shift_covariate_and_rename_levels, rescale_covariate_and_renumber_levels],
)
def test_statistics_are_invariant_to_table_formatting(tmp_path, baseline, rewrite):
    study_name, expected = baseline
    assert expected["permutations"].p.notna().all()
    for table_name, actual in compute_statistics(tmp_path, study_name, rewrite).items():
        pd.testing.assert_frame_equal(actual, expected[table_name], rtol=1e-4, atol=1e-5, obj=table_name)
