"""The comparisons of each level with its baseline."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.simulation import TASK_NAME
from brainsweep.analysis.comparisons import build_comparisons_table, find_beaten_indices
from tests.analysis.support import create_regression_leaderboard


def test_one_large_effect_among_many_rows_is_significant_and_marks_its_baseline_as_beaten():
    errors = np.random.default_rng(0).normal(5, 1, (800, 40))
    errors[7] -= 4
    leaderboard = create_regression_leaderboard(errors, levels=("P2", "P7"))
    comparisons = build_comparisons_table([leaderboard], pd.DataFrame(), {}, ["subject"])
    assert comparisons.q.nsmallest(2).tolist() == [pytest.approx(0, abs=1e-6), pytest.approx(1, abs=0.9)]
    assert find_beaten_indices(comparisons, TASK_NAME) == [6]
