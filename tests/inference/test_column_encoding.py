"""Scores do not depend on how a table writes its covariates, categories or sites."""

import numpy as np
import pytest

from tests.inference.feature_studies import fit_models, simulate_subjects

COVARIATES = ["age", "sex", "race"]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Return a directory that the tests share, so that its scans are preprocessed once."""
    return tmp_path_factory.mktemp("invariances")


def create_tasks(positive_class):
    return {
        "score": {"target": "score", "kind": "regression", "adjust": [*COVARIATES, "site"], "confounds": COVARIATES},
        "dx": {
            "target": "dx",
            "kind": "classification",
            "harmonise": "site",
            "adjust": COVARIATES,
            "positive": positive_class,
        },
    }


def rescale_age(table, rng):
    return table.assign(age=(table.age + 0.01 + rng.uniform(100, 2000)) * 10 ** rng.uniform(-3, 4))


def shuffle_rows(table, rng):
    return table.sample(frac=1, random_state=rng)


def rename_categories(table, rng):
    new_site_codes = dict(zip([1, 2, 3], rng.choice(90, 3, replace=False), strict=True))
    return table.assign(
        sex=table.sex.map({"F": 2, "M": 1}),
        site=table.site.map(new_site_codes),
        race=table.race.map({"rare": "a", "white": "b", "black": "c"}),
        dx=table.dx.map({"AD": "patient", "CN": "control"}),
    )


@pytest.mark.parametrize(("seed", "cohort"), [(0, {}), (1, {"split_by": "site"}), (2, {"stratify": ["dx", "site"]})])
def test_scores_are_invariant_to_units_row_order_and_category_names(study_directory, seed, cohort):
    rng = np.random.default_rng(seed)
    table = simulate_subjects(rng)
    expected = fit_models(study_directory, table, create_tasks("AD"), cohort)
    feature_errors = [
        value for key, value in expected.items() if (key.method, key.probe, key.metric) == ("features", "linear", "mae")
    ]
    assert max(feature_errors) < 3

    for transform, positive_class in [(rescale_age, "AD"), (shuffle_rows, "AD"), (rename_categories, "patient")]:
        actual = fit_models(study_directory, transform(table, rng), create_tasks(positive_class), cohort)
        assert actual == pytest.approx(expected, abs=1e-5)
