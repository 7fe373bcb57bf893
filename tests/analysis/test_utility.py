"""Total utility, against values that were worked out by hand."""

import pandas as pd
import pytest

from brainsweep.analysis.utility import build_utility_table

LEVEL_COSTS = {"P2": 1, "P7": 4}
SCORES = pd.DataFrame(
    [
        ("a", "linear", None, "auroc", 1, 0.8, 1.0),
        ("a", "linear", None, "auprc", 1, 0.5, 0.5),
        ("a", "fewshot", 1, "auroc", 1, 0.6, 0.3),
        ("a", "fewshot", 2, "auroc", 1, 0.6, 1.0),
        ("b", "linear", None, "mae", -1, 4.0, 2.0),
    ],
    columns=["task", "probe", "shots", "metric", "direction", "P2", "P7"],
)
EXPECTED_UTILITIES = [(0.85 + 0.5) / 2, (0.875 + 1) / 2]


def create_utility_scores():
    """Return `SCORES` with a row for each level, and with each task as its own family."""
    rows = SCORES.melt(SCORES.columns.drop(["P2", "P7"]), var_name="level", value_name="mean")
    return rows.assign(method="mvr", family=rows.task)


def test_total_utility_averages_metrics_then_shots_then_probes_then_tasks():
    actual = build_utility_table(create_utility_scores(), LEVEL_COSTS).set_index("level")
    assert actual.utility.tolist() == pytest.approx(EXPECTED_UTILITIES)
    assert actual.best["P7"]
    assert actual.cost_ratio["P7"] == 4
    assert actual.sensitivity["P7"] == pytest.approx(0.4)


def test_second_task_of_a_family_does_not_change_the_weight_of_the_family():
    scores = create_utility_scores()
    scores = pd.concat([scores, scores[scores.task == "b"].assign(task="c")], ignore_index=True)
    assert build_utility_table(scores, LEVEL_COSTS).utility.tolist() == pytest.approx(EXPECTED_UTILITIES)
