"""Run the analysis of a whole study, from the loaded results to the report's tables."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from brainsweep.analysis.assessment import build_groups_table
from brainsweep.analysis.baselines import (
    build_baselines_table,
    build_best_baselines_table,
    build_level_gains_table,
    correct_table_a12_separately,
    select_encoder_scores,
)
from brainsweep.analysis.classes import build_classes_table, build_confusion_table
from brainsweep.analysis.comparisons import build_comparisons_table, find_beaten_indices
from brainsweep.analysis.confounds import build_columns_table, build_confounds_table
from brainsweep.analysis.cost import correct_native_cost_ratios
from brainsweep.analysis.gaps import CohortGaps, analyse_gaps
from brainsweep.analysis.inputs import Configuration, TaskResults
from brainsweep.analysis.leaderboard import Leaderboard, LevelCosts, build_leaderboard
from brainsweep.analysis.metrics import (
    add_transferred_rows,
    build_metrics_table,
    build_scores_table,
    build_summary_table,
)
from brainsweep.analysis.participants import (
    SubjectCounts,
    build_characteristics_table,
    build_participants_table,
    build_subjects_table,
    count_subjects,
)
from brainsweep.analysis.recommendation import (
    build_ranking_table,
    build_recommendations_table,
    find_dominated_members,
    recommend_configuration,
)
from brainsweep.analysis.resampling import build_permutations_table
from brainsweep.analysis.robustness import build_robustness_table
from brainsweep.analysis.sample_size import SubsetOutputs, build_learning_curve_table, build_power_table
from brainsweep.analysis.target_ranges import build_target_ranges_table
from brainsweep.analysis.transfer import build_transfer_table
from brainsweep.analysis.utility import build_sensitivity_table, build_utility_table, select_utility_scores
from brainsweep.analysis.verdicts import build_external_table
from brainsweep.cohorts.plan import CONFOUND_PROBE, Plan
from brainsweep.config.study import Study
from brainsweep.tasks.base import Task

SubsetLoader = Callable[[Configuration], Sequence[SubsetOutputs]]


@dataclass(frozen=True)
class TaskAnalysis:
    """What the analysis found for one task. Each list is in the order of `results.all_cohorts`.

    Attributes
    ----------
    results
        The task's results.
    subject_counts
        The subjects of each cohort.
    recommended
        The recommended configuration in each cohort. Empty if nothing can be recommended.
    gaps
        That configuration's gaps in each cohort. Empty without `train_on`.
    table_parts
        The task's rows of the tables that depend on its leaderboard, by table name.
    """

    results: TaskResults
    subject_counts: list[SubjectCounts]
    recommended: list[Configuration] = field(default_factory=list)
    gaps: list[CohortGaps] = field(default_factory=list)
    table_parts: dict[str, list[pd.DataFrame]] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyAnalysis:
    """What the analysis found for a study.

    Attributes
    ----------
    tables
        Each table by its name, without `.tsv`. A table that does not apply is empty or absent.
    tasks
        One item for each task.
    """

    tables: dict[str, pd.DataFrame]
    tasks: list[TaskAnalysis]


def analyse_study(
    plan: Plan,
    task_results: Sequence[TaskResults],
    level_costs: LevelCosts,
    encoding: pd.DataFrame,
    load_subset_outputs: SubsetLoader | None = None,
) -> StudyAnalysis:
    """Compare the configurations of every task, choose the recommendations, and build the tables of scores.

    Parameters
    ----------
    plan
        The resolved study.
    task_results
        The loaded results of each task.
    level_costs
        Seconds per scan of each preprocessing level.
    encoding
        The rows of encoding.tsv.
    load_subset_outputs
        Called with each task's recommended configuration, for its learning curve. Without it, there are no such curves.

    Returns
    -------
    StudyAnalysis
        The tables, and each task's recommended configuration.
    """
    study = plan.study
    tasks = {results.name: results.task for results in task_results}
    cohort_results = [cohort for results in task_results for cohort in results.all_cohorts]

    metrics = build_metrics_table(cohort_results, tasks)
    summary = build_summary_table(metrics, [results.cohort for results in cohort_results])
    standalone_summary = summary[summary.probe != CONFOUND_PROBE]

    encoding_costs = {(row.method, row.level): row.seconds_per_scan_and_fold for row in encoding.itertuples()}
    leaderboards = {}
    for results in task_results:
        leaderboard = build_leaderboard(plan, results.held_out, level_costs, encoding_costs)
        if leaderboard is not None:
            leaderboards[results.name] = leaderboard
    comparisons = build_comparisons_table(
        list(leaderboards.values()), standalone_summary, level_costs, study.report.units, study.transferred_encoders
    )
    task_analyses = [
        _analyse_task(plan, results, leaderboards.get(results.name), comparisons, load_subset_outputs)
        for results in task_results
    ]

    tables = _concatenate_table_parts(task_analyses)
    tables |= _build_paper_tables(study, tasks, standalone_summary, comparisons, level_costs)
    tables |= {
        "metrics": metrics,
        "summary": summary,
        "scores": build_scores_table(cohort_results),
        "encoding": encoding,
        "comparisons": correct_table_a12_separately(comparisons, tables.get("level_gains", pd.DataFrame())),
        "subjects": build_subjects_table(counts for task in task_analyses for counts in task.subject_counts),
        "participants": build_participants_table(task_results),
        "characteristics": build_characteristics_table(task_results),
    }
    for name in tables.keys() & {"comparisons", "level_gains", "utility"}:
        tables[name] = correct_native_cost_ratios(tables[name], study)
    return StudyAnalysis(tables, task_analyses)


def _analyse_task(
    plan: Plan,
    results: TaskResults,
    leaderboard: Leaderboard | None,
    comparisons: pd.DataFrame,
    load_subset_outputs: SubsetLoader | None,
) -> TaskAnalysis:
    """Choose one task's recommendation, and assess it in the task's cohorts and subgroups.

    If `leaderboard` is None, the result has only the subject counts.
    """
    subject_counts = [count_subjects(plan, cohort.cohort) for cohort in results.all_cohorts]
    if leaderboard is None:
        return TaskAnalysis(results, subject_counts)

    study = plan.study
    held_out = results.held_out
    robustness = {
        index: build_robustness_table(held_out.configurations[index])
        for index in sorted(leaderboard.standalone_entries.index)
    }
    tested = {index: table for index, table in robustness.items() if not table.empty}
    unsteady_indices = [index for index, table in tested.items() if table.unsteady.any()]
    mean_shifts = {index: table["shift"].mean() for index, table in tested.items()}

    ranking = build_ranking_table(leaderboard, find_beaten_indices(comparisons, results.name), unsteady_indices)
    dominated_indices = find_dominated_members(leaderboard, mean_shifts, study)
    recommendation = recommend_configuration(leaderboard, ranking, dominated_indices)
    recommended_index = recommendation.leaderboard_index
    recommended = [cohort.configurations[recommended_index] for cohort in results.all_cohorts]
    recommended_held_out = recommended[0]

    gaps = []
    if results.task.settings.controls:
        gaps = [analyse_gaps(configuration, recommended_held_out) for configuration in recommended]

    subset_outputs = load_subset_outputs(recommended_held_out) if load_subset_outputs else []

    table_parts = {
        "ranking": [ranking],
        "recommendations": [
            build_recommendations_table(recommendation, ranking, recommended_held_out.pool_predictions())
        ],
        "robustness": list(robustness.values()),
        "permutations": [build_permutations_table(results.name, leaderboard.metric, results.permutation_scores)],
        "confounds": [build_confounds_table(leaderboard)],
        "columns": [build_columns_table(leaderboard, held_out.cohort.scored_attributes.columns)],
        "groups": [build_groups_table(recommended_held_out, study.report.by)],
        "external": [
            build_external_table(cohort, held_out, recommended_index, study.seed) for cohort in results.external
        ],
        "target_ranges": [build_target_ranges_table(recommended)],
        "confusion": list(map(build_confusion_table, recommended)),
        "classes": list(map(build_classes_table, recommended)),
        "power": [build_power_table(leaderboard)],
        "learning_curve": [build_learning_curve_table(leaderboard, recommended_held_out, subset_outputs)],
        "gaps": [cohort_gaps.groups for cohort_gaps in gaps],
    }
    return TaskAnalysis(results, subject_counts, recommended, gaps, table_parts)


def _concatenate_table_parts(task_analyses: Sequence[TaskAnalysis]) -> dict[str, pd.DataFrame]:
    """Concatenate the tasks' rows of each table that has any parts."""
    parts_by_table: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for task_analysis in task_analyses:
        for name, parts in task_analysis.table_parts.items():
            parts_by_table[name] += parts
    return {name: pd.concat(parts) for name, parts in parts_by_table.items() if parts}


def _build_paper_tables(
    study: Study,
    tasks: Mapping[str, Task],
    summary: pd.DataFrame,
    comparisons: pd.DataFrame,
    level_costs: LevelCosts,
) -> dict[str, pd.DataFrame]:
    """Build the tables that follow arXiv 2606.08164, from the rows of summary.tsv without the confound probe.

    `baselines`, `best_baselines` and `level_gains` are absent unless an encoder that the study pretrained was scored.
    """
    at_study_levels = add_transferred_rows(summary[summary.level.isin(study.levels)], study.transferred_encoders)
    utility_scores = select_utility_scores(at_study_levels, tasks)
    tables = {
        "utility": build_utility_table(utility_scores, level_costs),
        "sensitivity": build_sensitivity_table(utility_scores),
        "transfer": build_transfer_table(summary, study, tasks),
    }
    encoder_scores = select_encoder_scores(summary, study, tasks)
    if encoder_scores is not None:
        tables["baselines"] = build_baselines_table(encoder_scores, study)
        tables["best_baselines"] = build_best_baselines_table(tables["baselines"])
        tables["level_gains"] = build_level_gains_table(encoder_scores, comparisons, level_costs)
    return tables
