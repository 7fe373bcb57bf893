"""Tasks and leaderboards for the tests of the analysis."""

import numpy as np
import pandas as pd

from benchmarks.simulation import create_entries
from brainsweep.analysis.leaderboard import Leaderboard
from brainsweep.analysis.scored_cases import ScoredCases
from brainsweep.config.tasks import ClassificationSettings, RegressionSettings
from brainsweep.tasks.factory import create_task

AGE_TASK = create_task(RegressionSettings(cohort="main", target="age", unit="years"))
SEX_TASK = create_task(ClassificationSettings(cohort="main", target="sex"), ["F", "M"])


def create_scored_cases(task, targets, fold_count=1):
    """Create one case for each of `targets`, each of its own subject, assigned to the folds in turn."""
    subjects = np.arange(len(targets))
    table = pd.DataFrame({"cv_repeat": 0, "fold": subjects % fold_count, "subject": subjects, "unit": subjects})
    return ScoredCases(task, table, targets)


def create_regression_leaderboard(errors, levels=("P2",)):
    """Create a leaderboard from `errors` (configuration_count, subject_count). The costs fall from first to last."""
    configuration_count, subject_count = errors.shape
    methods = range(configuration_count // len(levels))
    entries = create_entries(methods, levels, configuration_count - np.arange(configuration_count))
    cases = create_scored_cases(AGE_TASK, np.zeros(subject_count))
    chance_outputs = np.full((subject_count, 1), 9.0)
    return Leaderboard(cases, entries, [*errors[..., None], chance_outputs], 0.8 * subject_count, seed=0)
