"""A scanner's offset is never reported as an effect."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

from tests.table_studies import TableStudy, create_cohort, set_features


def create_offset_cohort(name="main", seed=0, disease_effect=0):
    """Create two sites with 25 % and 75 % of patients, whose scanners differ by ten years of apparent age."""
    cohort = create_cohort(name, 64, seed)
    is_second_site = cohort.index % 2 == 1
    cohort["site"] = np.where(is_second_site, f"{name}-b", f"{name}-a")
    patients_per_four = np.where(is_second_site, 3, 1)
    cohort["group"] = np.where(cohort.index % 8 // 2 < patients_per_four, "AD", "CN")
    apparent_age = cohort.age + 10 * is_second_site + disease_effect * (cohort.group == "AD")
    return set_features(cohort, apparent_age, noise_sd=3)


def read_patient_gaps(study, measure="corrected_gap"):
    """Read the patients' rows of gaps.tsv, indexed by cohort."""
    gaps = study.read_table("gaps")
    return gaps[(gaps.measure == measure) & (gaps.group == "AD")].set_index("cohort")


@pytest.mark.parametrize("options", [{}, {"confounds": ["site"]}, {"harmonise": "site"}], ids=str)
def test_gap_is_adjusted_for_the_sites_of_each_cohort(tmp_path, options):
    tables = {"main": create_offset_cohort(), "other": create_offset_cohort("other", seed=1, disease_effect=6)}
    patients = read_patient_gaps(TableStudy(tmp_path, tables, task="train_on", external=["other"], **options))
    assert patients.difference.tolist() == pytest.approx([0, 6], abs=1.5)
    assert set(patients.adjusted_for) == {"age, site"}


def test_gap_agrees_with_statsmodels_formula(tmp_path):
    cohort = create_offset_cohort(disease_effect=3)
    cohort["site"] = cohort.index % 2 + 5 * (cohort.index % 3 == 0)
    study = TableStudy(tmp_path, {"main": cohort}, task="train_on", confounds=["education", "sex"])
    predictions = study.read_table("predictions").query("method == 'features' and probe == 'linear'")
    rows = cohort.merge(predictions[["subject", "gap"]])
    rows["ill"] = (rows.group == "AD").astype(int)
    expected = smf.ols("gap ~ ill + age + education + sex + C(site)", rows).fit(cov_type="HC3")
    actual = read_patient_gaps(study, "gap").loc["main"]
    assert actual.difference == pytest.approx(expected.params.ill, rel=1e-4)
    t_quantile = 2.0395  # for 31 degrees of freedom
    assert actual.ci_high - actual.difference == pytest.approx(t_quantile * expected.bse.ill, rel=1e-3)


def test_adjusted_category_without_controls_gives_no_estimate(tmp_path):
    cohort = create_cohort().drop(columns="site")
    cohort["coil"] = np.repeat(["a", "b", "c"], 20)
    cohort["group"] = np.where(cohort.index < 40, "CN", "AD")
    set_features(cohort, cohort.age + 10 * (cohort.coil != "a"), noise_sd=3)
    patients = read_patient_gaps(TableStudy(tmp_path, {"main": cohort}, task="train_on", adjust=["coil"])).loc["main"]
    assert np.isnan(patients.p)
    assert "cannot be told apart from coil" in patients.reason


def test_subjects_with_a_blank_site_stay_in_the_comparison(tmp_path):
    cohort = create_offset_cohort()
    cohort["site"] = cohort.site.replace("main-b", "")
    patients = read_patient_gaps(TableStudy(tmp_path, {"main": cohort}, task="train_on")).loc["main"]
    assert patients.subjects == 32
    assert patients.ci_low < 0 < patients.ci_high


def test_large_split_by_groups_are_sites_under_any_name(tmp_path):
    cohort = create_offset_cohort()
    cohort["ward"] = cohort.pop("site") + (cohort.index // 32).astype(str)
    patients = read_patient_gaps(TableStudy(tmp_path, {"main": cohort}, task="train_on", split_by="ward")).loc["main"]
    assert patients.adjusted_for == "age, ward"
    assert patients.ci_low < 0 < patients.ci_high


@pytest.mark.parametrize("control_count", [0, 3])
def test_site_without_enough_controls_gives_no_estimate(tmp_path, control_count):
    """With three controls, only the folds that hold out none of them harmonise the site."""
    cohort = create_cohort()
    cohort["site"] = np.repeat(["a", "b", "c"], 20)
    cohort["group"] = np.where(cohort.index < 40 + control_count, "CN", "AD")
    cohort["fold"] = np.where(cohort.index.isin([40, 41, 42]), 0, cohort.index % 3)
    cohort.loc[(cohort.group == "AD") & (cohort.fold == 0), "fold"] = 1
    set_features(cohort, cohort.age + 10 * (cohort.site != "a"), noise_sd=3)
    study = TableStudy(tmp_path, {"main": cohort}, task="train_on", harmonise="site")
    patients = read_patient_gaps(study).loc["main"]
    assert patients[["difference", "ci_low", "ci_high", "p"]].isna().all()
    assert "cannot be told apart from site" in patients.reason
    unharmonised_count = control_count or 20
    assert study.read_counts()["unharmonised"] == unharmonised_count
    assert f"left unharmonised ({unharmonised_count} in main)" in study.read_page()
    assert "No difference could be estimated for AD in main." in study.read_page()


def test_label_that_only_follows_the_site_is_reported_as_confounded(tmp_path):
    tables = {}
    for seed, name in enumerate(["main", "other"]):
        cohort = create_offset_cohort(name, seed)
        site_indices = cohort.index % 2
        well_per_eight = np.where(site_indices, 7, 1)
        cohort["diagnosis"] = np.where(cohort.index % 16 // 2 < well_per_eight, "well", "ill")
        tables[name] = set_features(cohort, site_indices, noise_sd=0.3)
    study = TableStudy(tmp_path, tables, external=["other"], confounds=["sex"], permutations=4)
    recommendation = study.read_table("recommendations").iloc[0]
    assert recommendation.score_ci_low > 0.6
    assert recommendation.explained_by_site
    assert not recommendation.beats_chance
    assert study.read_table("confounds").explained_by_site.item()
    assert study.read_table("external").query("recommended").verdict.item() == "confounded"
    assert study.read_table("permutations").shuffled_score.item() > 0.7
    assert "No method is shown to beat chance within the sites." in study.read_page()


def test_effect_within_unbalanced_sites_is_found(tmp_path):
    tables = {"main": create_cohort(effect=2), "other": create_cohort("other", seed=1, effect=2)}
    study = TableStudy(tmp_path, tables, external=["other"])
    assert study.read_table("recommendations").beats_chance.item()
    assert study.read_table("external").verdict.item() in ("holds", "shifted")
