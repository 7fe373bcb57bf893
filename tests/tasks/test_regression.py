"""The metrics of a regression."""

import numpy as np
import pytest

from brainsweep.config.tasks import RegressionSettings
from brainsweep.tasks.factory import create_task


def test_regression_metrics_match_a_worked_example():
    task = create_task(RegressionSettings(cohort="", target=""))
    targets = np.array([1.0, 2, 3])
    outputs = np.array([[2.0], [2], [5]])

    actual = task.compute_metrics(targets, outputs, np.ones(3), None, baseline_output=np.array([4]))

    expected = {
        "mae": 1,
        "mae_of_mean": 2,
        "mean_error": 1,
        "mse": 5 / 3,
        "rmse": (5 / 3) ** 0.5,
        "r2": -1.5,
        "pearson": 0.75**0.5,
    }
    assert actual == pytest.approx(expected)
