"""The verdict on an external cohort, and its reason."""

import numpy as np
import pytest
from scipy.special import expit, ndtri, softmax
from scipy.stats import ttest_1samp

from brainsweep.analysis import verdicts
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.analysis.target_ranges import assess_target_ranges, compute_range_edges
from brainsweep.analysis.verdicts import assess_external_cohort
from brainsweep.config.tasks import ClassificationSettings, SegmentationSettings, SurvivalSettings
from brainsweep.tasks.factory import create_task
from tests.analysis.support import AGE_TASK, SEX_TASK, create_scored_cases

AGES = np.linspace(20, 80, 60)
NOISE = np.random.default_rng(0).normal(0, 5, 60)  # its mean absolute value is 3.7


@pytest.fixture(autouse=True)
def draw_fewer_adaptations(monkeypatch):
    monkeypatch.setattr(verdicts, "ADAPTATION_DRAW_COUNT", 60)


def create_age_predictions(predicted_ages, ages=AGES):
    return Predictions(create_scored_cases(AGE_TASK, ages), predicted_ages[:, None], threshold=None)


def assess_ages(predicted_ages, ages=AGES):
    held_out = create_age_predictions(AGES + NOISE)
    return assess_external_cohort(create_age_predictions(predicted_ages, ages), held_out, np.array([50]), seed=0)


def create_sex_predictions(auroc, offset=0.0, class_size=40):
    """Create scores whose log odds are normal in each class, with the given AUROC and a shift of `offset`."""
    quantiles = ndtri((np.arange(class_size) + 0.5) / class_size)
    separation = np.sqrt(2) * ndtri(auroc)
    scores = expit(np.concatenate([quantiles - separation / 2, quantiles + separation / 2]) + offset)
    cases = create_scored_cases(SEX_TASK, np.repeat([0, 1], class_size))
    return Predictions(cases, np.column_stack([1 - scores, scores]), threshold=0.5)


def assess_sex(held_out_auroc, auroc, offset=0.0, class_size=40):
    predictions = create_sex_predictions(auroc, offset, class_size)
    return assess_external_cohort(predictions, create_sex_predictions(held_out_auroc), np.array([0.5, 0.5]), seed=0)


def test_uncertain_ranking_does_not_hide_missed_class():
    assert assess_sex(held_out_auroc=0.96, auroc=0.85, class_size=12)["verdict"] == "too small"

    row = assess_sex(held_out_auroc=0.96, auroc=0.85, offset=1.8, class_size=12)

    assert row["verdict"] == "degraded"
    assert "may be sampling error" in row["reason"]
    assert "adapting improves" in row["reason"]
    assert "% of the class “F” are recognised" in row["reason"]


def test_class_whose_recall_falls_to_near_chance_does_not_hold():
    # As sex did on a real cohort: the recalls were 0.52 and 0.98, and adapting gained just under one tolerance.
    row = assess_sex(held_out_auroc=0.96, auroc=0.92, offset=0.9, class_size=50)

    assert row["adapting_helps"]
    assert row["verdict"] == "shifted"
    assert "54 % of the class" in row["reason"]


@pytest.mark.parametrize(
    ("predicted_ages", "expected_verdict", "expected_reason"),
    [
        (AGES + NOISE, "holds", "years, against"),
        (AGES + NOISE + 15, "shifted", "years too high on average; adapting improves the mean absolute error from 15"),
        (AGES + 2 * NOISE, "degraded", "adapting does not help"),
        (AGES + 2.5 * NOISE + 15, "degraded", "but that is still far from the held-out value"),
        (50 + 3 * NOISE[::-1], "fails", "which is not shown to be above zero in 60 subjects"),
        (50 + 4 * (AGES - 50), "fails", "guessing the training mean gives 15.3"),
        ((AGES + NOISE)[:8], "too small", "the number of subjects is 8, and a verdict needs 10"),
    ],
)
def test_regression_gets_its_verdict_reason_and_bias(predicted_ages, expected_verdict, expected_reason):
    ages = AGES[: len(predicted_ages)]
    actual = assess_ages(predicted_ages, ages)
    assert actual["verdict"] == expected_verdict
    assert expected_reason in actual["reason"]
    assert actual["bias"] == pytest.approx(np.mean(predicted_ages - ages))


def test_adapting_a_shifted_cohort_restores_the_held_out_error():
    actual = assess_ages(AGES + NOISE + 15)
    assert actual["adapted_score"] == pytest.approx(np.abs(NOISE).mean(), rel=0.15)
    assert actual["adapting_helps"]


def test_regression_does_not_hold_while_its_young_subjects_are_all_too_old():
    ages = np.concatenate([np.linspace(22, 38, 8), np.linspace(40, 80, 52)])
    actual = assess_ages(np.where(ages < 40, ages + 11.7, ages + NOISE), ages)
    assert actual["score"] < 1.5 * np.abs(NOISE).mean()
    assert actual["verdict"] == "degraded"
    assert "where age is under 40, the predictions are 11.7 years too high on average" in actual["reason"]


def test_offset_on_ten_young_subjects_is_shifted_although_their_ranking_is_not_shown():
    ages = np.linspace(20, 24, 10)
    actual = assess_ages(28.3 + np.array([1, -1] * 5), ages)
    assert actual["score"] == pytest.approx(6.3)
    assert actual["verdict"] == "shifted"
    assert "6.3 years too high" in actual["reason"]


def test_constant_prediction_fails_on_a_narrow_cohort_although_an_offset_would_fit_it():
    actual = assess_ages(np.full(20, 50.0), np.linspace(20, 24, 20))
    assert actual["adapted_score"] < 2
    assert actual["verdict"] == "fails"
    assert not actual["adapting_helps"]


@pytest.mark.parametrize(
    ("held_out_auroc", "auroc", "offset", "expected_verdict", "expected_reason"),
    [
        (0.96, 0.93, 0, "holds", "the AUROC is 0.93"),
        (0.96, 0.95, 3, "shifted", "of the class “F” are recognised; adapting improves the balanced accuracy"),
        (0.96, 0.79, 0, "degraded", "adapting does not restore the ranking, and it does not help"),
        (0.96, 0.79, 3, "degraded", "adapting does not restore the ranking, and it improves"),
        (0.96, 0.67, 0, "fails", "less than half of its lead over chance is left"),
        (0.96, 0.55, 0, "fails", "not shown to be above chance"),
        (0.72, 0.67, 0, "holds", "a score under 0.7 is weak"),
    ],
)
def test_classifier_gets_its_verdict_and_reason(held_out_auroc, auroc, offset, expected_verdict, expected_reason):
    actual = assess_sex(held_out_auroc, auroc, offset)
    assert actual["verdict"] == expected_verdict
    assert expected_reason in actual["reason"]
    assert actual["weak"] == (held_out_auroc == 0.72)


def test_lower_auroc_never_gets_a_better_verdict_and_adapting_is_advised_only_if_it_helps():
    ranks = {"fails": 0, "degraded": 1, "shifted": 2, "holds": 2}
    rows = [assess_sex(0.9, auroc, offset) for auroc in (0.55, 0.67, 0.75, 0.85, 0.97) for offset in (0, 2)]
    actual_ranks = [ranks[row["verdict"]] for row in rows]
    assert actual_ranks == sorted(actual_ranks)
    shifted = [row for row in rows if row["verdict"] == "shifted"]
    assert shifted
    assert all(row["adapted_score"] > row["balanced_accuracy"] for row in shifted)


def test_three_classes_are_shifted_if_an_offset_alone_lowers_their_auroc():
    task = create_task(ClassificationSettings(cohort="main", target="stage"), ["CN", "MCI", "AD"])
    classes = np.repeat([0, 1, 2], 30)
    stages = classes + np.random.default_rng(0).normal(0, 0.25, len(classes))
    log_scores = -4 * (stages[:, None] - np.arange(3)) ** 2
    held_out = Predictions(create_scored_cases(task, classes), softmax(log_scores, axis=1), threshold=None)
    predictions = held_out.replace_outputs(softmax(log_scores + np.array([0, 7, 14]), axis=1))
    actual = assess_external_cohort(predictions, held_out, np.full(3, 1 / 3), seed=0)
    assert actual["score"] < 0.88
    assert actual["adapted_score"] > 0.85  # so the intermediate class is still predicted
    assert actual["verdict"] == "shifted"


@pytest.mark.parametrize(
    ("held_out_auroc", "auroc", "class_size", "expected_verdict", "expected_reason"),
    [
        (0.88, 0.75, 15, "too small", "the fall may be sampling error"),
        (0.88, 0.75, 100, "degraded", "adapting does not restore the ranking"),
        (0.75, 0.68, 10, "too small", "not shown to be above chance, but that may be sampling error"),
        (0.96, 0.55, 10, "fails", "not shown to be above chance"),
        (0.55, 0.55, 10, "fails", "not shown to be above chance"),
    ],
)
def test_poor_auroc_is_not_judged_if_its_interval_reaches_a_useful_held_out_score(
    held_out_auroc, auroc, class_size, expected_verdict, expected_reason
):
    actual = assess_sex(held_out_auroc, auroc, class_size=class_size)
    assert actual["verdict"] == expected_verdict
    assert expected_reason in actual["reason"]


def test_small_class_is_the_reason_for_no_verdict():
    actual = assess_sex(0.9, 0.9, class_size=9)
    assert actual["verdict"] == "too small"
    assert "subjects in the smallest class is 9" in actual["reason"]


@pytest.mark.parametrize(("noise_scale", "expected_verdict"), [(1, "holds"), (3.5, "degraded"), (500, "fails")])
def test_survival_is_judged_by_its_ranking_and_never_adapted(noise_scale, expected_verdict):
    task = create_task(SurvivalSettings(cohort="main", target="days", event="died"))
    cases = create_scored_cases(task, np.column_stack([AGES, np.ones(len(AGES))]))
    held_out = Predictions(cases, -(AGES + NOISE)[:, None], threshold=None)
    predictions = held_out.replace_outputs(-(AGES + noise_scale * NOISE[::-1])[:, None])
    actual = assess_external_cohort(predictions, held_out, np.zeros(1), seed=0)
    assert actual["verdict"] == expected_verdict
    assert "adapt" not in actual["reason"]


@pytest.mark.parametrize(("dice", "expected_verdict"), [(0.75, "holds"), (0.5, "degraded"), (0.1, "fails")])
def test_segmentation_is_judged_by_its_dice(dice, expected_verdict):
    cases = create_scored_cases(create_task(SegmentationSettings(cohort="main", target="mask")), np.zeros(12))
    held_out = Predictions(cases, np.full((12, 4), 0.8), threshold=None)
    actual = assess_external_cohort(held_out.replace_outputs(np.full((12, 4), dice)), held_out, np.zeros(4), seed=0)
    assert actual["verdict"] == expected_verdict
    assert f"is {dice}, against 0.8 held out" in actual["reason"]


@pytest.mark.parametrize(
    ("targets", "expected"),
    [(np.linspace(20, 77, 50), [40, 60]), (np.linspace(0.1, 0.16, 50), [0.12, 0.14]), ([0] + [30] * 9, [30])],
)
def test_ranges_are_split_at_rounded_tertiles(targets, expected):
    assert compute_range_edges(np.array(targets)) == pytest.approx(expected)


def test_bias_of_a_range_has_students_interval():
    errors = NOISE + np.where(AGES < 40, 12, 0)
    held_out = create_age_predictions(AGES + NOISE)
    rows = assess_target_ranges(create_age_predictions(AGES + errors), held_out, is_external=True)
    assert [(row["range"], row["subjects"], row["biased"]) for row in rows] == [
        ("under 40", 20, True),
        ("40 to 60", 20, False),
        ("60 or more", 20, False),
    ]
    expected = ttest_1samp(errors[AGES < 40], 0).confidence_interval()
    assert (rows[0]["bias_ci_low"], rows[0]["bias_ci_high"]) == pytest.approx(expected)
