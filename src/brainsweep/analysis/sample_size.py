"""Judge whether a cohort is large enough: the differences that it can show, and the learning curve.

A *detectable difference* is the true difference that the report's own test would find in `POWER` of cohorts like this
one. It comes from the standard errors that were observed, and not from the observed differences.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE
from brainsweep.analysis.inputs import Configuration, TableRow
from brainsweep.analysis.leaderboard import Leaderboard
from brainsweep.analysis.recommendation import get_margin

POWER = 0.8
RIVAL_COUNT = 3


class SubsetOutputs(NamedTuple):
    """The held-out outputs of models that were each fitted on a subset of their fold's training subjects.

    Attributes
    ----------
    training_subject_count
        The mean number of subjects that a fold's model was fitted on.
    outputs : ndarray of shape (case_count, output_count)
        For the cohort's `scored_cases`.
    """

    training_subject_count: float
    outputs: np.ndarray


def build_power_table(leaderboard: Leaderboard) -> pd.DataFrame:
    """Build a task's rows of power.tsv.

    Parameters
    ----------
    leaderboard
        The task's configurations.

    Returns
    -------
    DataFrame
        A row for the `comparison` with `chance`, and one for that between `configurations`, each only if there are
        different predictions to compare. The `detectable_difference` is the median over all candidates against chance,
        and over the best one's `RIVAL_COUNT` closest rivals against it. The cohort is `too_small` if that exceeds the
        `relevant_difference`: the gain of a perfect model over chance, and the margin between configurations. It is
        also too small, with no detectable difference, if its smallest group is under `MIN_SUBJECTS_TO_JUDGE`.
        `subjects_needed` would make the margin detectable, if standard errors fall with the root of their number.
    """
    comparison = leaderboard.comparison
    metric = leaderboard.metric
    best_index = leaderboard.best_index
    chance_index = leaderboard.chance_index

    rows = []
    candidate_indices = _list_distinct_candidates(leaderboard, chance_index)
    if candidate_indices:
        gains = comparison.compute_detectable_gains(leaderboard.candidates.index, chance_index, POWER)
        perfect_score = metric.maximum if metric.direction > 0 else 0
        perfect_gain = abs(perfect_score - leaderboard.scores[chance_index])
        rows.append(_build_power_row(leaderboard, "chance", gains[candidate_indices].median(), perfect_gain))

    # A poor configuration's score is noisier than a good one's, and it is the good ones that need telling apart.
    rival_indices = _list_distinct_candidates(leaderboard, best_index)[:RIVAL_COUNT]
    if rival_indices:
        shortfalls = comparison.compute_detectable_shortfalls(leaderboard.standalone_entries.index, best_index, POWER)
        margin = get_margin(leaderboard)
        row = _build_power_row(leaderboard, "configurations", shortfalls[rival_indices].median(), margin)
        if row["detectable_difference"] > margin > 0:
            row["subjects_needed"] = np.ceil(row["subjects"] * (row["detectable_difference"] / margin) ** 2)
        rows.append(row)
    return pd.DataFrame(rows)


def build_learning_curve_table(
    leaderboard: Leaderboard, configuration: Configuration, subsets: Sequence[SubsetOutputs]
) -> pd.DataFrame:
    """Build a task's rows of learning_curve.tsv.

    Parameters
    ----------
    leaderboard
        The task's configurations.
    configuration
        The recommended one, in the training cohort.
    subsets
        Its outputs after fitting on fewer subjects, smallest first.

    Returns
    -------
    DataFrame
        A row for each subset, and a last row for all the training subjects, whose score is that of the other tables.
        `gain` is how much better that last score is, with its paired interval. Empty if there is no subset.
    """
    if not subsets:
        return pd.DataFrame()
    cohort = configuration.cohort
    subject_count = len({case.subject for case in cohort.cases})
    held_out_counts = [len({case.subject for case in fold.test_cases}) for fold in cohort.folds]
    complete = SubsetOutputs(subject_count - float(np.mean(held_out_counts)), configuration.pool_predictions().outputs)
    points = [*subsets, complete]

    metric = leaderboard.metric
    comparison = leaderboard.compare_outputs([point.outputs for point in points])
    scores = metric.direction * comparison.scores[: len(points)]
    half_widths = comparison.compute_half_width(range(len(points)))
    table = pd.DataFrame(
        {
            "training_subjects": [point.training_subject_count for point in points],
            "score": scores,
            "score_ci_low": np.maximum(scores - half_widths, 0),
            "score_ci_high": np.minimum(scores + half_widths, metric.maximum),
        }
    )
    gains = comparison.compare_separately([len(subsets)] * len(subsets), range(len(subsets))).reset_index(drop=True)
    return table.join(gains.drop(columns="p")).assign(**configuration.key_columns, metric=metric.name)


def _list_distinct_candidates(leaderboard: Leaderboard, reference_index: int) -> list[int]:
    """List the candidates, best first, without any that scores as the reference does on every case."""
    reference_scores = leaderboard.case_scores[reference_index]
    return [
        index for index in leaderboard.candidates.index if (leaderboard.case_scores[index] != reference_scores).any()
    ]


def _build_power_row(
    leaderboard: Leaderboard, comparison: str, detectable_difference: float, relevant_difference: float
) -> TableRow:
    """Build a row of power.tsv. A handful of subjects gives no standard error to trust, so the difference is NaN."""
    is_estimable = leaderboard.cases.limiting_subject_count >= MIN_SUBJECTS_TO_JUDGE
    return {
        **leaderboard.key_columns.loc[leaderboard.best_index, ["task", "cohort", "metric"]],
        "subjects": leaderboard.cases.subject_count,
        "comparison": comparison,
        "detectable_difference": detectable_difference if is_estimable else np.nan,
        "relevant_difference": relevant_difference,
        "too_small": not is_estimable or detectable_difference > relevant_difference,
        "power": POWER,
    }
