"""The estimates of each group's gap against the controls'."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.stats import t

from brainsweep.analysis.group_differences import compare_groups
from brainsweep.utils.folds import compute_subject_weights


def create_visits(count=60):
    """Create visits whose patients are older and more often male, with a gap of 4 beyond those effects."""
    rng = np.random.default_rng(0)
    is_ill = np.arange(count) % 3 == 0
    age = rng.normal(50 + 10 * is_ill, 10)
    is_male = rng.random(count) < 0.3 + 0.4 * is_ill
    gap = 4 * is_ill + 6 * is_male - 0.3 * age + rng.normal(0, 1 + is_ill)
    return pd.DataFrame(
        {"subject": range(count), "cluster": range(count), "group": np.where(is_ill, "AD", ""), "ill": 1 * is_ill}
        | {"truth": age, "gap": gap, "corrected_gap": gap, "education": rng.integers(8, 20, count) * 1.0}
        | {"sex": pd.Categorical(np.where(is_male, "M", "F")), "site": pd.Categorical(np.arange(count) % 4)}
    )


def compare_patients(visits, columns=("sex", "education", "site"), slope_margin=0.0, measure="gap"):
    rows = compare_groups(visits, visits[list(columns)], slope_margin)
    return rows.set_index(["measure", "group"]).loc[measure, "AD"]


def assert_same_estimate(actual, expected):
    columns = ["difference", "ci_low", "ci_high", "p"]
    assert actual[columns].tolist() == pytest.approx(expected[columns].tolist(), rel=1e-6)


def test_difference_agrees_with_statsmodels_hc3():
    visits = create_visits()
    expected = smf.ols("gap ~ ill + truth + sex + education + site", visits).fit(cov_type="HC3")
    actual = compare_patients(visits)
    assert actual.difference == pytest.approx(expected.params.ill)
    assert actual.ci_high - actual.difference == pytest.approx(t.ppf(0.975, 19) * expected.bse.ill)
    assert actual.p == pytest.approx(2 * t.sf(abs(expected.tvalues.ill), 19))
    assert actual.ci_low < 4 < actual.ci_high


def test_difference_of_visits_in_families_agrees_with_statsmodels_crv3():
    visits = create_visits(90)
    visits["subject"] = np.sort(np.random.default_rng(0).integers(0, 50, 90))
    visits["cluster"] = visits.subject // 2
    weights = compute_subject_weights(visits.subject.tolist())
    model = smf.wls("gap ~ ill + truth + sex + education + site", visits, weights=weights)
    expected = model.fit(cov_type="cluster-crv3", cov_kwds={"groups": visits.cluster, "use_correction": False})
    actual = compare_patients(visits)
    degrees_of_freedom = visits.groupby("group").cluster.nunique().min() - 1
    assert actual.difference == pytest.approx(expected.params.ill)
    assert actual.p == pytest.approx(2 * t.sf(abs(expected.tvalues.ill), degrees_of_freedom))


def test_duplicated_visits_leave_the_estimate_unchanged():
    visits = create_visits()
    assert_same_estimate(compare_patients(pd.concat([visits, visits])), compare_patients(visits))


@pytest.mark.parametrize("seed", range(5))
def test_difference_is_invariant_to_units_names_and_order(seed):
    rng = np.random.default_rng(seed)
    visits = create_visits()
    rewritten = visits.assign(
        education=(visits.education + 10 ** rng.uniform(0, 7)) * 10 ** rng.uniform(-9, 9),
        site=pd.Categorical(rng.permutation(100)[visits.site.astype(int)]),
    )
    assert_same_estimate(compare_patients(rewritten.sample(frac=1, random_state=rng)), compare_patients(visits))


def test_site_of_one_subject_changes_nothing():
    visits = create_visits()
    sites = pd.Categorical(np.where(visits.index == 0, 9, visits.site))
    assert_same_estimate(compare_patients(visits.assign(site=sites)), compare_patients(visits[1:]))


def test_uncertain_slope_widens_only_the_corrected_gap():
    raw = compare_patients(create_visits(), slope_margin=0.4)
    corrected = compare_patients(create_visits(), slope_margin=0.4, measure="corrected_gap")
    assert corrected.ci_low < raw.ci_low < raw.ci_high < corrected.ci_high


def test_three_patients_have_a_bounded_interval():
    visits = create_visits().query("ill == 0 or subject < 9")
    actual = compare_patients(visits, [], slope_margin=0.65, measure="corrected_gap")
    assert actual.ci_low < actual.difference < actual.ci_high


@pytest.mark.parametrize("shared_control_count", [0, 2])
def test_group_at_a_site_without_enough_controls_has_no_difference(shared_control_count):
    visits = create_visits()
    is_at_patients_site = (visits.ill == 1) | (visits.index <= shared_control_count)
    actual = compare_patients(visits.assign(site=pd.Categorical(is_at_patients_site)))
    assert "difference" not in actual
    assert "cannot be told apart from site" in actual.reason


def test_group_that_a_numeric_confound_determines_has_no_difference():
    visits = create_visits()
    actual = compare_patients(visits.assign(education=1e6 + 3.0 * visits.ill))
    assert "difference" not in actual
    assert "covariates alone" in actual.reason


@pytest.mark.parametrize("column", ["education", "site"])
def test_subjects_with_no_value_of_a_covariate_are_left_out(column):
    visits = create_visits()
    visits.loc[:5, column] = np.nan
    assert compare_patients(visits).equals(compare_patients(visits[6:]))
