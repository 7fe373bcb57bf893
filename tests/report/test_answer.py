"""The report's opening sentences, from hand-written rows."""

import pytest

from brainsweep.report.answer import (
    compose_headline,
    describe_failures,
    describe_preprocessing_effect,
    describe_warnings,
    explain_recommendation,
)
from tests.analysis.support import AGE_TASK, SEX_TASK

RECOMMENDATION = {
    "cohort": "main",
    "method": "voxels",
    "level": "P2",
    "probe": "linear",
    "seconds_per_scan": 1,
    "pretrained_on": None,
    "unsteady": False,
    "best_method": "mvr",
    "best_level": "P7",
    "best_probe": "linear",
    "best_seconds_per_scan": 9,
    "best_score": 5,
    "best_pretrained_on": None,
    "margin": 0.25,
    "shortfall": 0.2,
    "most_shortfall": 0.9,
    "for_steadiness": False,
    "choices": 6,
    "cheaper_unresolved": 0,
    "too_small": False,
    "beats_chance": True,
    "explained_by_site": False,
    "covariates": None,
}


def create_external_row(cohort, verdict, worse_than_guessing=False, **columns):
    return {"cohort": cohort, "verdict": verdict, "worse_than_guessing": worse_than_guessing} | columns


def create_comparison_row(level, gain, q):
    cost_ratio = 4 if level > "P2" else 0.5
    key_columns = {"unit": "subject", "method": "mvr", "level": level, "baseline": "P2"}
    return key_columns | {"gain": gain, "q": q, "cost_ratio": cost_ratio}


def format_explanation(recommendation, ranking=()):
    return " ".join(explain_recommendation(AGE_TASK, recommendation, ranking))


@pytest.mark.parametrize(
    ("external", "expected_suffix"),
    [
        ([], "."),
        ([create_external_row("a", "holds"), create_external_row("b", "too small")], "."),
        (
            [create_external_row("a", "fails"), create_external_row("b", "shifted")],
            ", but it fails on a, and needs adapting for b.",
        ),
        ([create_external_row("a", "degraded")], ", but it is degraded on a."),
        (
            [
                create_external_row("a", "too small", worse_than_guessing=True),
                create_external_row("b", "too small", only_class="F"),
            ],
            ", but it may fail on a and b.",
        ),
    ],
)
def test_headline_says_use_only_if_no_cohort_has_a_problem(external, expected_suffix):
    actual = compose_headline(RECOMMENDATION, external)
    assert actual.suffix == expected_suffix
    assert (actual.prefix == "Use") == (expected_suffix == ".")


def test_headline_calls_a_guess_a_guess_and_still_names_the_failures():
    actual = compose_headline(RECOMMENDATION | {"beats_chance": False}, [create_external_row("a", "fails")])
    assert actual == ("The best guess is", ". It fails on a.")


def test_each_failure_has_a_sentence():
    external = [
        create_external_row("a", "fails", worse_than_guessing=True),
        create_external_row("b", "shifted", only_class="M"),
        create_external_row("c", "holds"),
    ]
    expected = "On a, the predictions are worse than guessing the training mean."
    assert list(describe_failures(AGE_TASK, external)) == [expected]
    assert "On b, everyone gets the same class, “M”" in list(describe_failures(SEX_TASK, external))[1]


def test_explanation_gives_the_margin_and_the_bound_on_the_shortfall():
    actual = format_explanation(RECOMMENDATION)
    assert "cheapest whose likely shortfall from the best is within 0.25 years" in actual
    assert "by 0.20 years, and the true shortfall may be up to 0.90 years" in actual


def test_explanation_does_not_call_a_steady_replacement_the_cheapest():
    actual = format_explanation(RECOMMENDATION | {"for_steadiness": True})
    assert "is unsteady" in actual
    assert "it is the cheapest" not in actual


def test_explanation_names_a_cheaper_member_that_is_not_eligible():
    member = RECOMMENDATION | {"method": "tissue", "verdict": "within the margin", "seconds_per_scan": 0.5}
    actual = format_explanation(RECOMMENDATION, [member])
    assert "not eligible: tissue at P2" in actual
    assert "at least 20 % less" in actual


def test_only_an_unsteady_recommendation_has_a_warning():
    assert not list(describe_warnings(AGE_TASK, RECOMMENDATION, [], []))
    assert "no steady configuration" in next(describe_warnings(AGE_TASK, RECOMMENDATION | {"unsteady": True}, [], []))


@pytest.mark.parametrize(
    ("column", "expected_advice"),
    [
        ("mmse", "not a confound"),
        ("cdr_sum_of_boxes", "not a confound"),
        ("age_at_onset", "not a confound"),
        ("age", "name it in `confounds`"),
        ("education", "name it in `confounds`"),
        ("site", "`split_by`"),
    ],
)
def test_only_a_usual_confound_is_advised_as_one(column, expected_advice):
    row = {"column": column, "score": 0.97, "rivals_the_images": True, "confound": False}
    (actual,) = describe_warnings(SEX_TASK, RECOMMENDATION, [row], [])
    assert expected_advice in actual
    assert ("`confounds`" in actual) == ("`confounds`" in expected_advice)


@pytest.mark.parametrize(
    ("score", "expected"),
    [(0.157, "(AUROC 0.157), is no better than chance. With the folds pooled"), (0.8, "shown to beat the confounds")],
)
def test_baseline_below_chance_is_explained_and_not_set_as_the_bar(score, expected):
    baseline = {"covariates": "confounds", "covariates_score": score, "beats_covariates": False}
    (actual,) = describe_warnings(SEX_TASK, RECOMMENDATION | baseline | {"chance": 0.5, "best_score": 0.9}, [], [])
    assert expected in actual


@pytest.mark.parametrize(
    ("comparisons", "expected"),
    [
        ([], "cannot say"),
        ([create_comparison_row("P7", gain=1, q=0.06)], "was not shown to help in 1 comparison"),
        (
            [create_comparison_row("P7", gain=1, q=0.01), create_comparison_row("P5", gain=2, q=0.2)],
            "was 1.00 years, for mvr at P7 against P2 (q = 0.010)",
        ),
        ([create_comparison_row("P1", gain=1, q=0.01)], "was not shown to help in 1 comparison, and did harm in 1."),
        ([create_comparison_row("P1", gain=-1, q=1e-5)], "at P2 against P1 (q < 0.001), at 2.0 times"),
    ],
)
def test_heavier_level_is_said_to_help_only_if_q_is_significant(comparisons, expected):
    assert expected in describe_preprocessing_effect(AGE_TASK, comparisons, best_score=5)
