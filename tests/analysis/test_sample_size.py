"""The differences that a cohort can show, and the sentences on them."""

import numpy as np
import pytest
from statsmodels.stats.power import TTestPower

from brainsweep.analysis.paired_comparison import PairedComparison
from brainsweep.analysis.sample_size import build_power_table
from brainsweep.report.sample_size import describe_learning_curve, describe_power
from brainsweep.report.tables import TABLE_COLUMNS, convert_to_records, order_columns
from tests.analysis.support import AGE_TASK, SEX_TASK, create_regression_leaderboard


def build_power_rows(subject_count):
    """Return the rows of power.tsv for three equally good configurations, whose errors average five years."""
    errors = np.random.default_rng(0).gamma(4, 1.25, (3, subject_count))
    leaderboard = create_regression_leaderboard(errors)
    leaderboard.key_columns = leaderboard.key_columns.assign(task="age", cohort="main")
    return convert_to_records(order_columns(build_power_table(leaderboard), TABLE_COLUMNS["power"]))


def test_detectable_difference_of_one_pair_is_that_of_a_paired_t_test():
    scores = np.random.default_rng(0).normal(size=(2, 40))
    comparison = PairedComparison(scores, np.full(40, 1 / 40), np.arange(40), test_train_ratio=0)
    expected = TTestPower().solve_power(nobs=40, alpha=0.05, power=0.8) * np.std(scores[0] - scores[1], ddof=1)
    assert comparison.compute_detectable_gains([0], 1, 0.8)[0] == pytest.approx(expected, rel=0.03)
    assert comparison.compute_detectable_shortfalls([0, 1], 1, 0.8)[0] == pytest.approx(expected, rel=0.03)


def test_small_cohort_is_too_small_for_the_margin_and_a_large_one_is_not():
    small_rows = build_power_rows(60)
    between = small_rows[1]
    assert between["too_small"]
    text = " ".join(describe_power(AGE_TASK, small_rows, 5))
    assert text.startswith("With 60 tested subjects, main can reliably show that a method beats guessing")
    assert "the cohort is too small to show one the size of the margin" in text
    assert f"about {between['detectable_difference']:.2f} years or more" in text

    large_rows = build_power_rows(2 * between["subjects_needed"])
    assert not large_rows[1]["too_small"]
    assert large_rows[1]["detectable_difference"] > between["relevant_difference"] / 2
    assert "too small" not in " ".join(describe_power(AGE_TASK, large_rows, 5))


def test_handful_of_subjects_gives_no_detectable_difference():
    rows = build_power_rows(3)
    assert [(row["too_small"], row["detectable_difference"]) for row in rows] == [(True, None)] * 2
    assert "too small to say which differences it can show" in describe_power(AGE_TASK, rows, 5)[0]


def test_impossible_gain_is_not_quoted():
    row = {"comparison": "chance", "cohort": "pilot", "subjects": 8, "detectable_difference": 0.9, "too_small": True}
    expected = ["With 8 tested subjects, pilot is too small to show reliably that a method beats chance."]
    assert describe_power(SEX_TASK, [row], 0.6) == expected


@pytest.mark.parametrize(("ci_low", "expected"), [(0.01, "improved by 0.100"), (-0.01, "was not shown to improve")])
def test_learning_curve_improves_only_if_the_interval_excludes_zero(ci_low, expected):
    curve = [{"training_subjects": 12, "gain": 0.1, "ci_low": ci_low, "ci_high": 0.2}, {"training_subjects": 48}]
    assert f"From 12 to 48 training subjects, the AUROC {expected}" in describe_learning_curve(SEX_TASK, curve, 0.8)
