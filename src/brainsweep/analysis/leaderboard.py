"""Collect one task's configurations, with their held-out scores and their costs, so that they can be compared.

A *configuration* is a method, a level and a probe. A *baseline* is a method that reads only the table's covariates.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import CohortResults, Configuration, MethodResult, TableRow
from brainsweep.analysis.paired_comparison import Indices, PairedComparison
from brainsweep.analysis.scored_cases import ScoredCases
from brainsweep.analysis.sites import is_predictive_within_sites
from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.tabular import CovariatesSettings

COST_COLUMNS = ["preprocessing_seconds", "encoding_seconds", "seconds_per_scan"]
FLAG_COLUMNS = ["is_baseline", "uses_confounds", "is_trained"]

LevelCosts = Mapping[str, float]  # level → seconds to preprocess one scan
EncodingCosts = Mapping[tuple[str, str], float]  # (method, level) → seconds to encode one scan for one fold


class Leaderboard:
    """The configurations of one task, scored on the held-out subjects of its training cohort.

    A configuration is identified by its index in `entries`, in every attribute and in every table made from them.

    Parameters
    ----------
    cases
        The held-out cases.
    entries
        A row for each configuration, with its key columns, the `COST_COLUMNS` and the `FLAG_COLUMNS`.
    outputs : sequence of ndarray of shape (case_count, output_count)
        The outputs of each entry, and lastly those of a model that only guesses.
    training_case_count
        The mean number of cases that a fold's model was fitted on.
    seed
        Seed of the bootstraps.

    Attributes
    ----------
    metric : Metric
        The task's primary metric.
    scores : ndarray of shape (entry_count + 1,)
        On the metric's own scale.
    case_scores : ndarray of shape (entry_count + 1, case_count)
        Each case's contribution to each score, signed so that higher is better.
    comparison : PairedComparison
        The tests on `case_scores`.
    key_columns : DataFrame
        The columns that identify each entry in a table, in the original order.
    entries : DataFrame
        The entries with their `signed_score`, best first. Of equal scores, the cheaper comes first.
    standalone_entries : DataFrame
        The entries whose probe does not also read the confounds.
    candidates : DataFrame
        The standalone entries that can be recommended: all but the baselines, unless there are only baselines.
    best_index, chance_index : int
        The indices of the best candidate, and of the model that only guesses.
    """

    def __init__(
        self,
        cases: ScoredCases,
        entries: pd.DataFrame,
        outputs: Sequence[np.ndarray],
        training_case_count: float,
        seed: int,
    ) -> None:
        self.cases = cases
        self.task = cases.task
        self.metric = cases.task.primary_metric
        self.outputs = outputs
        self.seed = seed
        self.chance_index = len(entries)
        self._test_train_ratio = len(cases.rows_by_repeat[0]) / training_case_count

        self.case_scores = self._compute_signed_case_scores(outputs)
        self.comparison = self._create_comparison(self.case_scores)
        self.scores = self.metric.direction * self.comparison.scores

        self.key_columns = entries.drop(columns=[*COST_COLUMNS, *FLAG_COLUMNS]).assign(metric=self.metric.name)
        scored_entries = entries.assign(signed_score=self.comparison.scores[:-1].round(12))
        self.entries = scored_entries.sort_values(["signed_score", "seconds_per_scan"], ascending=[False, True])
        self.standalone_entries = self.entries[~self.entries.uses_confounds]
        is_baseline = self.standalone_entries.is_baseline
        self.candidates = self.standalone_entries if is_baseline.all() else self.standalone_entries[~is_baseline]
        self.best_index: int = self.candidates.index[0]

    @cached_property
    def is_predictive_within_sites(self) -> bool:
        """Whether any candidate is shown to follow the target within sites. True if there is one site."""
        outputs = [self.outputs[index] for index in sorted(self.candidates.index)]
        return is_predictive_within_sites(self.cases, outputs, is_cross_validated=True)

    def compute_interval(self, indices: int | Indices, centre: float | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Compute the 95 % interval of each score, on the metric's own scale and within its range.

        Parameters
        ----------
        indices
            The configurations.
        centre
            The value to centre the interval on, in place of the score.

        Returns
        -------
        low, high : ndarray
            The ends of the intervals.
        """
        centres = self.scores[indices] if centre is None else centre
        half_widths = self.comparison.compute_half_width(indices)
        return np.maximum(centres - half_widths, 0), np.minimum(centres + half_widths, self.metric.maximum)

    def compare_outputs(self, outputs: Sequence[np.ndarray]) -> PairedComparison:
        """Set up the leaderboard's tests for other `outputs` on the same cases. Chance is added as the last index."""
        return self._create_comparison(self._compute_signed_case_scores([*outputs, self.outputs[self.chance_index]]))

    def _compute_signed_case_scores(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Compute each case's contribution to the score of each of `outputs`, signed so that higher is better."""
        return self.metric.direction * np.stack(list(map(self.cases.compute_case_scores, outputs)))

    def _create_comparison(self, case_scores: np.ndarray) -> PairedComparison:
        """Set up the tests on `case_scores`, whose last row is that of the model that only guesses."""
        return PairedComparison(
            case_scores,
            self.cases.weights,
            self.cases.table.unit,
            test_train_ratio=self._test_train_ratio,
            min_standard_error=self.task.compute_min_standard_error(self.cases.limiting_subject_count),
            max_difference=self.metric.maximum,
            chance_index=len(case_scores) - 1,
            seed=self.seed,
        )


def build_leaderboard(
    plan: Plan, held_out: CohortResults, level_costs: LevelCosts, encoding_costs: EncodingCosts
) -> Leaderboard | None:
    """Build a task's leaderboard, with an entry for each of `held_out.configurations`.

    Parameters
    ----------
    plan
        The resolved study.
    held_out
        The task's results in its training cohort.
    level_costs, encoding_costs
        The measured times. One that is missing counts as zero.

    Returns
    -------
    Leaderboard or None
        None if nothing can be recommended, because every candidate is infeasible or only few-shot.
    """
    configurations = held_out.configurations
    candidate_results = [result for result in held_out.results if not _is_baseline(plan, result)] or held_out.results
    standalone_results = {configuration.result for configuration in configurations if not configuration.uses_confounds}
    if standalone_results.isdisjoint(candidate_results):
        return None

    folds = held_out.cohort.folds
    entries = pd.DataFrame(
        _build_entry(plan, configuration, held_out.results, level_costs, encoding_costs)
        for configuration in configurations
    )
    outputs = [configuration.pool_predictions().outputs for configuration in configurations]
    chance_outputs = np.stack([fold.baseline_output for fold in folds for _ in fold.test_cases])
    training_case_count = fmean(fold.training_case_count for fold in folds)
    return Leaderboard(
        held_out.cohort.scored_cases, entries, [*outputs, chance_outputs], training_case_count, plan.study.seed
    )


def _is_baseline(plan: Plan, result: MethodResult) -> bool:
    """Return whether the result's method reads only the table's covariates."""
    return isinstance(plan.study.methods[result.method], CovariatesSettings)


def _build_entry(
    plan: Plan,
    configuration: Configuration,
    all_results: Sequence[MethodResult],
    level_costs: LevelCosts,
    encoding_costs: EncodingCosts,
) -> TableRow:
    """Build a configuration's row of `Leaderboard.entries`."""
    result = configuration.result
    input_levels = plan.list_input_levels(result.cohort.task_name, result.method, result.level)
    preprocessing_seconds = float(sum(level_costs.get(level, 0.0) for level in input_levels))
    encoding_seconds = _compute_encoding_seconds(plan, result, all_results, encoding_costs)
    return configuration.key_columns | {
        "preprocessing_seconds": preprocessing_seconds,
        "encoding_seconds": encoding_seconds,
        "seconds_per_scan": preprocessing_seconds + encoding_seconds,
        "is_baseline": _is_baseline(plan, result),
        "uses_confounds": configuration.uses_confounds,
        "is_trained": plan.is_trained_on_labels(result.cohort.task_name, result.method),
    }


def _compute_encoding_seconds(
    plan: Plan, result: MethodResult, all_results: Sequence[MethodResult], encoding_costs: EncodingCosts
) -> float:
    """Compute the time to encode one new scan, which passes through each saved fold's fit or network.

    A method that is not fitted per fold is charged for one pass. A time that `encoding_costs` lacks counts as zero.
    """
    fold_count = len(result.cohort.saved_folds)

    # On native images a network takes the same time at every level, so timing noise must not rank the levels.
    if result.cohort.task.settings.uses_native_images:
        timed_results = [other for other in all_results if other.method == result.method]
    else:
        timed_results = [result]
    network_seconds = [fold_count * other.network_seconds for other in timed_results if other.network_seconds]
    if network_seconds:
        return fmean(network_seconds)

    block_seconds = []
    for method, level in plan.list_feature_blocks(result.method, result.level):
        pass_count = fold_count if plan.study.methods[method].is_fitted_per_fold else 1
        block_seconds.append(encoding_costs.get((method, level), 0.0) * pass_count)
    return float(sum(block_seconds))
