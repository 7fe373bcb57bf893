"""The recommendation, in simulated studies whose truth is known."""

import numpy as np

from benchmarks.simulation import SCENARIOS, measure_rates
from brainsweep.analysis.recommendation import build_ranking_table, recommend_configuration
from tests.analysis.support import create_regression_leaderboard


def get_recommended_index(leaderboard, unsteady_indices=()):
    ranking = build_ranking_table(leaderboard, unsteady_indices=unsteady_indices)
    return recommend_configuration(leaderboard, ranking).leaderboard_index


def test_cheap_configuration_is_recommended_among_equals_and_none_is_called_worse():
    rates = measure_rates(SCENARIOS["all are equal"], study_count=20)
    assert rates["the cheapest third is recommended"] >= 0.75
    assert rates["any false claim of a difference"] <= 0.1
    assert abs(rates["and once corrected, by"]) < rates["the best score is optimistic by"]


def test_better_classifier_is_recommended_whatever_its_cost():
    rates = measure_rates(SCENARIOS["only the dearest is better by 0.06"], study_count=20)
    assert rates["the dearest is recommended"] >= 0.6
    assert rates["a score's interval covers"] >= 0.85


def test_cheaper_copy_of_the_best_is_recommended_among_296():
    errors = np.random.default_rng(0).normal(5, 1, (296, 50))
    errors[0] -= 2
    errors[200] = errors[0]
    assert get_recommended_index(create_regression_leaderboard(errors)) == 200


def test_unsteady_configuration_is_replaced_by_a_steady_one_that_is_nearly_as_good():
    leaderboard = create_regression_leaderboard(np.array([[5.4], [5.0], [6.0]]) + np.linspace(-1, 1, 30))
    assert get_recommended_index(leaderboard) == 1
    assert get_recommended_index(leaderboard, unsteady_indices=[1]) == 0
    assert get_recommended_index(leaderboard, unsteady_indices=[0, 1]) == 1


def test_highest_of_many_equal_scores_is_not_within_the_margin_of_a_distinct_best():
    best_error = 4.63
    errors = np.random.default_rng(0).normal(5, 1, (60, 200))
    errors[0] += best_error - errors[0].mean()
    leaderboard = create_regression_leaderboard(errors)
    runner_up = build_ranking_table(leaderboard).iloc[1]
    assert -runner_up.gain < 0.05 * best_error < 0.3 < runner_up.likely_shortfall
    assert get_recommended_index(leaderboard) == 0
