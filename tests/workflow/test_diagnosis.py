"""What a diagnosis paper needs: the confusion matrix, each class's metrics, table 1 and the learning curve."""

from contextlib import chdir
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_score, recall_score

from brainsweep.cohorts.plan import Plan
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.stages.report_learning_curve import list_training_subsets
from brainsweep.utils import paths
from tests.table_studies import TableStudy, create_cohort

STAGES = ["AD", "CN", "MCI"]


@pytest.fixture(scope="module")
def stage_tables():
    """Return a cohort with repeated visits, and an external one with one visit each and nobody with MCI."""
    return {
        "main": create_cohort(subject_count=90, max_visits=3),
        "other": create_cohort("other", 45, seed=1).query("stage != 'MCI'"),
    }


@pytest.fixture(scope="module")
def stage_study(tmp_path_factory, stage_tables):
    options = {"task": "three classes", "visits": "all", "repeats": 2, "external": ["other"]}
    return TableStudy(tmp_path_factory.mktemp("stage"), stage_tables, **options)


def read_recommended_rows(study, table_name, cohort):
    return study.read_table(table_name).query("cohort == @cohort and method == 'features' and probe == 'linear'")


def test_held_out_matrix_and_metrics_agree_with_scikit_learn(stage_study):
    predictions = read_recommended_rows(stage_study, "predictions", "main")
    weights = 1 / predictions.groupby("subject").subject.transform("size")
    labels = (predictions.truth, predictions.predicted_class)

    confusion = read_recommended_rows(stage_study, "confusion", "main")
    actual = confusion.pivot(index="truth", columns="predicted_class", values=["subjects", "visits"])
    assert actual.subjects.to_numpy() == pytest.approx(confusion_matrix(*labels, sample_weight=weights), abs=1e-4)
    assert actual.visits.to_numpy() == pytest.approx(confusion_matrix(*labels) / 2)
    assert confusion.subjects.sum() == pytest.approx(90, abs=1e-3)

    metrics = read_recommended_rows(stage_study, "classes", "main").set_index(["class", "metric"]).value
    for stage in STAGES:
        binary_labels = [column == stage for column in labels]
        expected = {
            "sensitivity": recall_score(*binary_labels, sample_weight=weights),
            "specificity": recall_score(*binary_labels, sample_weight=weights, pos_label=False),
            "ppv": precision_score(*binary_labels, sample_weight=weights),
            "npv": precision_score(*binary_labels, sample_weight=weights, pos_label=False),
        }
        assert metrics[stage].to_dict() == pytest.approx(expected, abs=1e-5)


def test_visits_and_repeats_do_not_narrow_an_interval(stage_study):
    rows = read_recommended_rows(stage_study, "classes", "main").query("metric == 'sensitivity'")
    for row in rows.itertuples():
        low, high = binomtest(round(30 * row.value), 30).proportion_ci(method="wilson")
        assert row.subjects == pytest.approx(30)
        assert row.ci_high - row.ci_low == pytest.approx(high - low, abs=0.02)


def test_external_cohort_has_wilson_intervals_and_a_reason_for_its_absent_class(stage_study):
    confusion = read_recommended_rows(stage_study, "confusion", "other").set_index(["truth", "predicted_class"])
    metrics = read_recommended_rows(stage_study, "classes", "other").set_index(["class", "metric"])
    true_positive_count = int(confusion.subjects["AD", "AD"])
    expected = binomtest(true_positive_count, int(confusion.subjects[:, "AD"].sum())).proportion_ci(method="wilson")
    assert metrics.loc[("AD", "ppv"), ["ci_low", "ci_high"]].tolist() == pytest.approx(expected, abs=1e-5)
    assert metrics.prevalence["AD", "ppv"] == 0.5
    assert np.isnan(metrics.value["MCI", "sensitivity"])
    assert metrics.reason["MCI", "sensitivity"] == "no subject has this class"

    page = stage_study.read_page()
    assert "Classes in the external cohort other" in page
    assert page.count("The predictive values depend on this cohort") == 2


def test_table_1_describes_each_class_at_its_first_visit(stage_study, stage_tables):
    characteristics = stage_study.read_table("characteristics")
    actual = characteristics.query("cohort == 'main' and column == 'age'").set_index("group").loc[STAGES]
    expected = stage_tables["main"].query("session == 1").groupby("stage").age.agg(["count", "mean", "std"])
    assert actual[["subjects", "mean", "sd"]].to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)
    assert set(characteristics.query("cohort == 'other'").group) == {"AD", "CN"}


def test_table_1_includes_the_patients_outside_train_on(tmp_path):
    cohort = create_cohort()
    study = TableStudy(tmp_path, {"main": cohort}, task="train_on")
    actual = study.read_table("characteristics").query("column == 'sex'").set_index(["group", "category"])["count"]
    assert actual.to_dict() == cohort.groupby(["group", "sex"]).size().to_dict()
    assert f'AD <span class="faint">in main</span></td><td>{(cohort.group == "AD").sum()}</td>' in study.read_page()


def test_learning_curve_ends_at_the_reported_score(stage_study):
    curve = stage_study.read_table("learning_curve")
    recommendation = stage_study.read_table("recommendations").iloc[0]
    columns = ["score", "score_ci_low", "score_ci_high"]
    assert curve.training_subjects.tolist() == pytest.approx([15, 30, 45, 60], abs=1)
    assert curve[columns].iloc[-1].tolist() == pytest.approx(recommendation[columns].tolist())
    assert curve.gain[:-1].tolist() == pytest.approx((recommendation.score - curve.score[:-1]).tolist(), abs=1e-5)
    assert curve.score.nunique() == 4
    assert curve.score.min() > 0.6


def test_training_subsets_are_nested_and_stratified_and_have_no_held_out_subject(stage_study):
    with chdir(stage_study.directory):
        dataset = TaskDataset(Plan.load(paths.PLAN_PATH), "task")
        subsets = list_training_subsets(dataset)
    for fold in dataset.folds:
        subject_sets = [{case.subject for case in subset[fold]} for subset in subsets]
        assert all(smaller < larger for smaller, larger in pairwise(subject_sets))
        assert subject_sets[-1].isdisjoint(case.subject for case in dataset.get_test_cases(fold))
        class_counts = pd.Series({case.subject: case.truth for case in subsets[0][fold]}).value_counts()
        assert class_counts.tolist() == [5, 5, 5]


def test_confounds_below_chance_are_quoted_with_their_own_score(tmp_path):
    cohort = create_cohort()
    # In each fold, education and the diagnosis are related in the opposite way to the other two folds together.
    cohort["fold"] = cohort.groupby("diagnosis").cumcount() % 3
    is_ill = cohort.diagnosis == "ill"
    cohort["education"] = 12 + (2 * is_ill - 1) * cohort.fold.map({0: 4, 1: -3, 2: -1})
    study = TableStudy(tmp_path, {"main": cohort}, confounds=["education"])

    row = study.read_table("confounds").iloc[0]
    own_score = study.read_table("ranking").set_index("method").score["confounds"]
    assert row.confounds_alone == own_score < 0.4
    assert row.reference_score == 0.5
    assert f"The confounds alone give AUROC {own_score:.3f}. That is worse than chance" in study.read_page()
