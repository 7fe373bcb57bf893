"""Assemble what the page shows of one task, and draw the task's figures."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from brainsweep.analysis.inputs import CohortResults, Configuration, MethodResult
from brainsweep.analysis.participants import SubjectCounts
from brainsweep.analysis.study import TaskAnalysis
from brainsweep.cohorts.plan import CONFOUND_PROBE, Plan
from brainsweep.preprocess.image import Image
from brainsweep.report.answer import TaskAnswer, build_task_answer
from brainsweep.report.charts import draw_cost_frontier, draw_gaps, draw_robustness, draw_target_ranges
from brainsweep.report.figures import FigureWriter
from brainsweep.report.formatting import CONFIGURATION_COLUMNS
from brainsweep.report.pictures import render_segmentation
from brainsweep.report.prediction_charts import draw_predictions
from brainsweep.report.sample_size import describe_learning_curve, describe_power, draw_sample_size_curve
from brainsweep.report.tables import Record, convert_to_records, group_rows
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tasks.base import Task

MAX_PARTICIPANT_COLUMNS = 4


class SegmentationExample(NamedTuple):
    """A held-out scan with its true and predicted masks, all in RAS order. `rank` is `Best`, `Median` or `Worst`."""

    rank: str
    scan_name: str
    dice: float
    scan: Image
    true_mask: Image
    predicted_mask: Image


@dataclass(frozen=True)
class CohortSection:
    """What the page shows of one task in one cohort.

    Attributes
    ----------
    name, is_external
        The cohort's name, and its role in the task.
    counts
        Its subjects.
    score_rows
        The result of `build_score_rows`.
    few_shot_rows
        The rows of summary.tsv for the few-shot probe and the primary metric.
    infeasible_results
        The methods and levels that could not be fitted.
    """

    name: str
    is_external: bool
    counts: SubjectCounts
    score_rows: list[Record]
    few_shot_rows: list[Record]
    infeasible_results: list[MethodResult]


@dataclass(frozen=True)
class TaskSection:
    """What the page and the methods text show of one task.

    Attributes
    ----------
    name, task
        The task's name in the study, and the task.
    tables
        The task's rows of each table that has a `task` column, by table name.
    answer
        The opening sentences. None if nothing can be recommended.
    cohorts
        The training cohort, and then the external ones.
    fold_count, repeat_count
        The folds that are tested in one repeat, and the repeats of the cross-validation.
    thresholds
        The decision threshold of each saved fold of the recommended configuration, if it has one.
    participant_columns, characteristic_columns
        The columns of participants.tsv, and of characteristics.tsv, that the page has room for.
    power_sentences, learning_curve_sentence
        What the training cohort is large enough to show, and what more training subjects gained. Either may be empty.
    segmentation_pictures
        For a segmentation, the `rank`, `scan`, `dice` and `picture` of each example.
    """

    name: str
    task: Task
    tables: dict[str, list[Record]]
    answer: TaskAnswer | None
    cohorts: list[CohortSection]
    fold_count: int
    repeat_count: int
    thresholds: list[float]
    participant_columns: list[str]
    characteristic_columns: list[str]
    power_sentences: list[str]
    learning_curve_sentence: str
    segmentation_pictures: list[Record]

    @property
    def recommendation(self) -> Record | None:
        """The task's row of recommendations.tsv, if it has one."""
        return self.answer.recommendation if self.answer else None


def build_task_section(
    plan: Plan,
    analysis: TaskAnalysis,
    study_tables: Mapping[str, pd.DataFrame],
    segmentation_examples: Sequence[SegmentationExample],
    figures: FigureWriter,
) -> TaskSection:
    """Assemble one task's section, and draw its figures.

    Parameters
    ----------
    plan
        The resolved study.
    analysis
        What the analysis found for the task.
    study_tables
        The tables that the page shows, with all tasks' rows, by name.
    segmentation_examples
        The scans to picture. Empty unless the task is a segmentation.
    figures
        Saves the figures.

    Returns
    -------
    TaskSection
        What the templates need.
    """
    results = analysis.results
    task = results.task
    tables = {name: table[table.task == results.name] for name, table in study_tables.items() if "task" in table}
    records = {name: convert_to_records(table) for name, table in tables.items()}

    answer = build_task_answer(task, records, analysis.recommended)
    power_sentences = []
    learning_curve_sentence = ""
    if answer is not None:
        draw_cost_frontier(figures, task, tables["ranking"], answer.recommendation)
        draw_robustness(figures, task, tables["robustness"], tables["ranking"], answer.recommendation)
        draw_predictions(figures, analysis.recommended, answer.assessments)
        draw_target_ranges(figures, task, tables["target_ranges"])
        draw_sample_size_curve(figures, task, tables["learning_curve"], answer.recommendation["chance"])
        best_score = answer.recommendation["best_score"]
        power_sentences = describe_power(task, records["power"], best_score)
        learning_curve_sentence = describe_learning_curve(task, records["learning_curve"], best_score)
    for cohort_gaps in analysis.gaps:
        draw_gaps(figures, results.name, task, cohort_gaps)

    cohorts = [
        _build_cohort_section(cohort_results, counts, tables)
        for cohort_results, counts in zip(results.all_cohorts, analysis.subject_counts, strict=True)
    ]
    training_cohort = results.held_out.cohort
    fold_count = len(training_cohort.saved_folds)
    characteristic_columns = set(tables["characteristics"].column)
    if task.class_names:
        characteristic_columns.discard(normalise_column_name(task.settings.target))  # it is the group
    return TaskSection(
        name=results.name,
        task=task,
        tables=records,
        answer=answer,
        cohorts=cohorts,
        fold_count=fold_count,
        repeat_count=len(training_cohort.folds) // fold_count,
        thresholds=_list_thresholds(analysis.recommended[0]) if analysis.recommended else [],
        participant_columns=_select_participant_columns(plan, results.name, set(tables["participants"].column)),
        characteristic_columns=_select_participant_columns(plan, results.name, characteristic_columns),
        power_sentences=power_sentences,
        learning_curve_sentence=learning_curve_sentence,
        segmentation_pictures=list(map(_render_example, segmentation_examples)),
    )


def build_score_rows(scores: pd.DataFrame, ranking: pd.DataFrame) -> list[Record]:
    """Pivot a table with a row for each metric into a row for each configuration.

    Parameters
    ----------
    scores
        Rows of scores.tsv or summary.tsv, for one task and cohort.
    ranking
        Rows of ranking.tsv, which set the order. A configuration that it lacks comes last.

    Returns
    -------
    list of dict
        Each has the configuration's columns, its rows of `scores` under `metrics` by metric name, and its row of
        `ranking`, or None, under `rank`.
    """
    score_groups = group_rows(convert_to_records(scores), *CONFIGURATION_COLUMNS)
    ranking_groups = group_rows(convert_to_records(ranking), *CONFIGURATION_COLUMNS)
    rows = []
    for key in dict.fromkeys([*ranking_groups, *score_groups]):
        if key in score_groups:
            metrics = {row["metric"]: row for row in score_groups[key]}
            rank = ranking_groups[key][0] if key in ranking_groups else None
            rows.append(score_groups[key][0] | {"metrics": metrics, "rank": rank})
    return rows


def _build_cohort_section(
    cohort_results: CohortResults, counts: SubjectCounts, tables: Mapping[str, pd.DataFrame]
) -> CohortSection:
    """Assemble one cohort's part of a task's section, from the task's `tables`."""
    cohort = cohort_results.cohort
    scores = tables["scores"]
    scores = scores[(scores.cohort == cohort.name) & (scores.probe != CONFOUND_PROBE)]
    summary = tables["summary"]
    is_primary_metric = summary.metric == cohort.task.primary_metric.name
    few_shot = summary[(summary.cohort == cohort.name) & summary.shots.notna() & is_primary_metric]
    return CohortSection(
        name=cohort.name,
        is_external=cohort.is_external,
        counts=counts,
        score_rows=build_score_rows(scores, tables["ranking"]),
        few_shot_rows=convert_to_records(few_shot),
        infeasible_results=[result for result in cohort_results.results if result.infeasible_reason],
    )


def _list_thresholds(configuration: Configuration) -> list[float]:
    """List the decision thresholds of the configuration's saved folds."""
    thresholds = [configuration.get_outputs(fold).threshold for fold in configuration.cohort.saved_folds]
    return [threshold for threshold in thresholds if threshold is not None]


def _select_participant_columns(plan: Plan, task_name: str, available_columns: Collection[str]) -> list[str]:
    """Select the first few of: the target, age and sex, the columns that the study names, and the sites."""
    settings = plan.study.tasks[task_name]
    names = [
        settings.target,
        "age",
        "sex",
        "gender",
        *settings.confounds,
        *settings.adjust,
        settings.harmonise,
        plan.study.cohorts[settings.cohort].split_by,
        *(plan.study.report.by or []),
    ]
    for cohort_cases in plan.tasks[task_name].cohorts.values():
        names += cohort_cases.site_columns
    columns = dict.fromkeys(normalise_column_name(name) for name in names if name)
    return [column for column in columns if column in available_columns][:MAX_PARTICIPANT_COLUMNS]


def _render_example(example: SegmentationExample) -> Record:
    """Render a segmentation example, as a record with its `rank`, `scan`, `dice` and `picture`."""
    picture = render_segmentation(example.scan, example.true_mask, example.predicted_mask)
    return {"rank": example.rank, "scan": example.scan_name, "dice": example.dice, "picture": picture}
