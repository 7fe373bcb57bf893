"""Rank a task's configurations against the best one, and choose the one to recommend.

The recommendation is the cheapest configuration whose *likely shortfall* from the best is within the task's *margin*.
The likely shortfall is the observed one, or its empirical Bayes estimate if that is greater, as it is for a score that
came close by chance. A configuration is *unsteady* if a simulated scanner moves its predictions by more than its error.

A *standalone* configuration is one whose probe does not also read the task's confounds. A *covariate baseline* is a
method that reads only the table's covariates. A *candidate* is a standalone configuration that is not a covariate
baseline. If the task has only covariate baselines, they are the candidates. The *best* is the best-scoring candidate.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE, assess_predictions
from brainsweep.analysis.inputs import TableRow
from brainsweep.analysis.leaderboard import COST_COLUMNS, Leaderboard
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.analysis.sites import count_sampling_groups
from brainsweep.config.base import NO_LEVEL
from brainsweep.config.study import Study

MAX_STEADY_SHORTFALL = 2  # margins by which a steady configuration may fall short, and still replace an unsteady one
STEADIER_SHIFT_RATIO = 0.8  # a few dozen simulated scans cannot tell apart shifts whose ratio is nearer to one

# The columns of ranking.tsv that recommendations.tsv repeats, for the recommended and for the best configuration.
REPEATED_COLUMNS = ["method", "level", "probe", "score", "seconds_per_scan", "pretrained_on", "unsteady"]


class Recommendation(NamedTuple):
    """The configuration to use.

    Attributes
    ----------
    leaderboard_index
        The configuration's index on the leaderboard.
    columns
        The recommended and the best configuration, and the evidence for them, as columns of recommendations.tsv.
    """

    leaderboard_index: int
    columns: TableRow


def get_margin(leaderboard: Leaderboard) -> float:
    """Return how much worse than the best a recommended configuration may be, in the metric's unit.

    This is the task's `margin` setting, or else the task's default for the best score.
    """
    task = leaderboard.task
    return task.settings.margin or task.compute_default_margin(leaderboard.scores[leaderboard.best_index])


def build_ranking_table(
    leaderboard: Leaderboard, beaten_indices: Collection[int] = (), unsteady_indices: Collection[int] = ()
) -> pd.DataFrame:
    """Build a task's rows of ranking.tsv: each standalone configuration against the best candidate.

    A row's `verdict` is the first of these that applies:

    1. `best`: it is the best candidate.
    2. `no image`: it is not a candidate, but a covariate baseline.
    3. `within the margin`: its `likely_shortfall` is at most the margin, even if it is significantly worse.
    4. `worse`: it is significantly worse than the best (`ci_high` < 0), or it is in `beaten_indices`.
    5. `unresolved`: none of the above.

    Parameters
    ----------
    leaderboard
        The task's configurations.
    beaten_indices
        The configurations that the comparison of levels showed to be worse than another.
    unsteady_indices
        The configurations that are unsteady. They set the column `unsteady`, and do not affect the verdict.

    Returns
    -------
    DataFrame
        Best first, and indexed as the leaderboard is. `gain` is over the best, so it is mostly negative. A candidate
        is `on_frontier` if none that is as cheap scores better.
    """
    indices = leaderboard.standalone_entries.index
    candidates = leaderboard.candidates
    best_index = leaderboard.best_index

    tests = leaderboard.comparison.compare_with_best(indices, best_index)
    shrunk_scores = pd.Series(leaderboard.comparison.shrink_scores(indices), indices)
    tests["likely_shortfall"] = np.maximum(-tests.gain, shrunk_scores[best_index] - shrunk_scores)

    verdict_conditions = {  # the first that applies
        "best": indices == best_index,
        "no image": ~indices.isin(candidates.index),
        "within the margin": tests.likely_shortfall <= get_margin(leaderboard),
        "worse": (tests.ci_high < 0) | indices.isin(beaten_indices),
    }
    best_scores_at_cost = [
        candidates.signed_score[candidates.seconds_per_scan <= seconds].max() for seconds in candidates.seconds_per_scan
    ]
    frontier_indices = candidates.index[candidates.signed_score >= best_scores_at_cost]
    score_low, score_high = leaderboard.compute_interval(indices)

    parts = [leaderboard.key_columns.loc[indices], tests, leaderboard.standalone_entries[COST_COLUMNS]]
    return pd.concat(parts, axis=1).assign(
        score=leaderboard.scores[indices],
        score_ci_low=score_low,
        score_ci_high=score_high,
        verdict=np.select(list(verdict_conditions.values()), list(verdict_conditions), "unresolved"),
        on_frontier=indices.isin(frontier_indices),
        unsteady=indices.isin(unsteady_indices),
    )


def find_dominated_members(leaderboard: Leaderboard, mean_shifts: Mapping[int, float], study: Study) -> list[int]:
    """List the members of an ensemble that score worse than it, and are not clearly steadier.

    A member is clearly steadier if its mean shift is at most `STEADIER_SHIFT_RATIO` times the ensemble's. Only a member
    at the ensemble's own level is compared with it.

    Parameters
    ----------
    leaderboard
        The task's configurations.
    mean_shifts
        By leaderboard index, how far simulated scanners move the predictions. One that was not tested is absent, and
        neither dominates nor is dominated.
    study
        Defines the ensembles.

    Returns
    -------
    list of int
        Leaderboard indices.
    """
    entries = leaderboard.standalone_entries.assign(mean_shift=pd.Series(mean_shifts, dtype=float))
    dominated_indices = []
    for ensemble in entries.itertuples():
        is_member = entries.method.isin(study.list_members(ensemble.method)) & (entries.level == ensemble.level)
        scores_worse = entries.signed_score < ensemble.signed_score
        is_no_steadier = entries.mean_shift > STEADIER_SHIFT_RATIO * ensemble.mean_shift
        dominated_indices += entries.index[is_member & scores_worse & is_no_steadier].tolist()
    return dominated_indices


def recommend_configuration(
    leaderboard: Leaderboard, ranking: pd.DataFrame, excluded_indices: Collection[int] = ()
) -> Recommendation:
    """Choose the cheapest configuration within the margin, preferring a steady one.

    The choice is the first of these that exists, among the candidates that are not in `excluded_indices`:

    1. The cheapest steady one whose likely shortfall is within the margin. Of equal costs, the lowest level is first.
    2. The best-scoring steady one within `MAX_STEADY_SHORTFALL` margins, other than a method that reads a table.
    3. The cheapest one within the margin, although it is unsteady.

    A configuration whose robustness was not tested counts as steady.

    Parameters
    ----------
    leaderboard
        The task's configurations.
    ranking
        The result of `build_ranking_table`.
    excluded_indices
        Configurations that are never chosen. At least one candidate within the margin must remain, as the best does
        unless it is listed here. Otherwise IndexError is raised.

    Returns
    -------
    Recommendation
        The chosen configuration, with the evidence.
    """
    margin = get_margin(leaderboard)
    candidates = ranking[ranking.verdict != "no image"]
    eligible = candidates.drop(index=list(excluded_indices), errors="ignore")
    within_margin = eligible[eligible.likely_shortfall <= margin].sort_values(["seconds_per_scan", "level"])

    # A method that reads a table has no level, and its steadiness is not tested.
    is_fallback = (eligible.likely_shortfall <= MAX_STEADY_SHORTFALL * margin) & (eligible.level != NO_LEVEL)
    by_preference = pd.concat([within_margin, eligible[is_fallback]])
    steady = by_preference[~by_preference.unsteady]
    cheapest_index = within_margin.index[0]
    chosen_index = cheapest_index if steady.empty else steady.index[0]

    chosen = ranking.loc[chosen_index]
    best = ranking.loc[leaderboard.best_index]
    cheaper_verdicts = ranking.verdict[ranking.seconds_per_scan < chosen.seconds_per_scan]
    columns = {
        **chosen.reindex(["task", "cohort", "metric", *REPEATED_COLUMNS]).to_dict(),
        **best.reindex(REPEATED_COLUMNS).add_prefix("best_").to_dict(),
        "margin": margin,
        "shortfall": abs(chosen.gain),
        "most_shortfall": abs(chosen.ci_low),
        "for_steadiness": chosen_index != cheapest_index,
        "choices": len(candidates),
        **_correct_best_score(leaderboard),
        "cheaper_unresolved": (cheaper_verdicts == "unresolved").sum(),
        "too_small": leaderboard.cases.limiting_subject_count < MIN_SUBJECTS_TO_JUDGE,
        **_compare_with_baselines(leaderboard, ranking),
    }
    return Recommendation(int(chosen_index), columns)


def build_recommendations_table(
    recommendation: Recommendation, ranking: pd.DataFrame, predictions: Predictions
) -> pd.DataFrame:
    """Build a task's row of recommendations.tsv.

    Parameters
    ----------
    recommendation
        The result of `recommend_configuration`.
    ranking
        The result of `build_ranking_table`.
    predictions
        The recommended configuration's held-out predictions. They add `subjects`, the result of
        `count_sampling_groups`, and the columns of the task's `compute_details`, such as `bias` and `counts`.

    Returns
    -------
    DataFrame
        One row. `score` is the recommended configuration's, with the interval `score_ci_low` to `score_ci_high`.
        Every column that starts with `best_` is the best configuration's, even if another
        is recommended. `best_corrected_score` is its score corrected for selection bias.
    """
    row = assess_predictions(predictions, is_external=False)
    del row["ci_low"], row["ci_high"]  # the ranking's interval, which the page shows, replaces this one
    row |= ranking.loc[recommendation.leaderboard_index, ["score_ci_low", "score_ci_high"]].to_dict()
    row |= recommendation.columns | count_sampling_groups(predictions.cases)
    return pd.DataFrame([row])


def _correct_best_score(leaderboard: Leaderboard) -> TableRow:
    """Correct the best score for having been selected, and give the corrected score's interval."""
    candidate_indices = leaderboard.candidates.index.sort_values()
    score = leaderboard.metric.direction * leaderboard.comparison.estimate_unbiased_best_score(candidate_indices)
    low, high = leaderboard.compute_interval(leaderboard.best_index, centre=score)
    return {
        "best_corrected_score": min(score, leaderboard.metric.maximum),
        "best_corrected_ci_low": low,
        "best_corrected_ci_high": high,
    }


def _compare_with_baselines(leaderboard: Leaderboard, ranking: pd.DataFrame) -> TableRow:
    """Test whether any candidate beats chance, and whether any also beats the best covariate baseline.

    `beats_chance` requires that a candidate beats chance on the pooled cases, and that one is predictive within sites.
    If only the former holds, `explained_by_site` is True. `beats_covariates` is False whenever `beats_chance` is, and
    None if `ranking` has no `no image` row.
    """
    beats_pooled_chance = _is_beaten_by_any_candidate(leaderboard, leaderboard.chance_index)
    is_explained_by_site = beats_pooled_chance and not leaderboard.is_predictive_within_sites
    beats_chance = beats_pooled_chance and not is_explained_by_site
    columns: TableRow = {
        "chance": leaderboard.scores[leaderboard.chance_index],
        "beats_chance": beats_chance,
        "explained_by_site": is_explained_by_site,
        "covariates": None,
        "covariates_score": None,
        "beats_covariates": None,
    }
    baseline_indices = ranking.index[ranking.verdict == "no image"]
    if len(baseline_indices):
        baseline_index = baseline_indices[0]
        columns["covariates"] = ranking.method[baseline_index]
        columns["covariates_score"] = leaderboard.scores[baseline_index]
        columns["beats_covariates"] = beats_chance and _is_beaten_by_any_candidate(leaderboard, baseline_index)
    return columns


def _is_beaten_by_any_candidate(leaderboard: Leaderboard, index: int) -> bool:
    """Return whether any candidate scores significantly better than `index`, corrected for multiple comparisons."""
    tests = leaderboard.comparison.compare_simultaneously(leaderboard.candidates.index, index)
    return bool((tests.ci_low > 0).any())
