"""Tabulate the metrics: for each fold, averaged over the folds, and on the folds' pooled predictions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pandas as pd

from brainsweep.analysis.inputs import CohortResults, Configuration, TableRow, TaskCohort
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.tasks.base import Task
from brainsweep.tasks.factory import list_task_classes

MACRO_TASK = "(macro)"  # the task and the cohort of the mean over the segmentation tasks
METRIC_COLUMNS = [
    "task",
    "cohort",
    "method",
    "level",
    "probe",
    "fold",
    "metric",
    "value",
    "cv_repeat",
    "shots",
    "repeat",
]

# A transferred encoder's method → the method that owns the encoder, and the level that it was pretrained at.
TransferredEncoders = Mapping[str, tuple[str, str]]


def get_metric_labels() -> dict[str, str]:
    """Return the label of each metric that scores.tsv holds, by the metric's name."""
    labels = {"accuracy": "Accuracy", "brier": "Brier score"}
    for task_class in list_task_classes():
        labels |= {metric.name: metric.label for metric in task_class.metrics}
    return labels


def is_segmentation(task: Task) -> bool:
    """Return whether the task's target is a mask."""
    return isinstance(task.settings, SegmentationSettings)


def build_metrics_table(cohort_results: Iterable[CohortResults], tasks: Mapping[str, Task]) -> pd.DataFrame:
    """Build metrics.tsv: every metric of every configuration on every fold.

    Parameters
    ----------
    cohort_results
        The results of each task in each of its cohorts.
    tasks
        The study's tasks, by name.

    Returns
    -------
    DataFrame
        Has at least the `METRIC_COLUMNS`. If several tasks are segmentations, their mean follows as `MACRO_TASK`.
    """
    rows = []
    for cohort in cohort_results:
        for result in cohort.results:
            key_columns = result.key_columns
            rows += [key_columns | row for row in result.metrics]
    metrics = pd.concat([pd.DataFrame(columns=METRIC_COLUMNS), pd.DataFrame(rows)]).infer_objects()
    return pd.concat([metrics, _average_segmentation_tasks(metrics, tasks)], ignore_index=True)


def build_summary_table(metrics: pd.DataFrame, cohorts: Iterable[TaskCohort]) -> pd.DataFrame:
    """Build summary.tsv: each metric's mean and standard deviation over the folds.

    A few-shot probe's draws are averaged within each fold first. A metric that some fold lacks is left out.

    Parameters
    ----------
    metrics
        The rows of metrics.tsv.
    cohorts
        Each task in each of its cohorts.

    Returns
    -------
    DataFrame
        A row for each configuration and metric, with `mean`, `sd` and the list `fold_values`.
    """
    keys = list(metrics.columns.drop(["cv_repeat", "fold", "repeat", "value"]))
    fold_means = metrics.groupby([*keys, "cv_repeat", "fold"], sort=False, dropna=False).value.mean().reset_index()
    by_metric = fold_means.groupby(keys, sort=False, dropna=False).value
    summary = by_metric.agg(mean="mean", sd="std", fold_values=list).reset_index()

    fold_counts = {(cohort.task_name, cohort.name): len(cohort.folds) for cohort in cohorts}
    expected_counts = [fold_counts.get(key, 1) for key in zip(summary.task, summary.cohort, strict=True)]
    return summary[summary.fold_values.map(len) == expected_counts]


def build_scores_table(cohort_results: Iterable[CohortResults]) -> pd.DataFrame:
    """Build scores.tsv: each configuration's metrics on the folds' pooled predictions, averaged over the repeats.

    Parameters
    ----------
    cohort_results
        The results of each task in each of its cohorts.

    Returns
    -------
    DataFrame
        A row for each configuration and metric, with its `value`.
    """
    metric_names = list(get_metric_labels())
    rows: list[TableRow] = []
    for cohort in cohort_results:
        for configuration in cohort.configurations:
            rows += _score_each_repeat(configuration, metric_names)
    table = pd.DataFrame(rows)
    if table.empty:
        return table
    keys = list(table.columns.drop("value"))
    return table.groupby(keys, sort=False, dropna=False, as_index=False).mean()


def select_held_out_rows(table: pd.DataFrame, tasks: Mapping[str, Task]) -> pd.DataFrame:
    """Select the rows of `table` that belong to one of `tasks` and to that task's training cohort."""
    training_cohorts = {name: task.settings.cohort for name, task in tasks.items()}
    return table[table.cohort == table.task.map(training_cohorts)]


def add_transferred_rows(summary: pd.DataFrame, transferred_encoders: TransferredEncoders) -> pd.DataFrame:
    """Add each transferred encoder's rows at its own level, which were scored under its owner's name.

    Parameters
    ----------
    summary
        Rows of summary.tsv.
    transferred_encoders
        The methods that apply one level's encoder to the other levels' data.

    Returns
    -------
    DataFrame
        `summary`, followed by copies of the owners' rows under the transferred methods' names.
    """
    parts = [summary]
    for method, (owner, level) in transferred_encoders.items():
        task_names = summary.task[summary.method == method]
        is_owners_row = (summary.method == owner) & (summary.level == level) & summary.task.isin(task_names)
        parts.append(summary[is_owners_row].assign(method=method))
    return pd.concat(parts, ignore_index=True)


def _average_segmentation_tasks(metrics: pd.DataFrame, tasks: Mapping[str, Task]) -> pd.DataFrame:
    """Average two or more segmentation tasks with equal weight, for the configurations that all of them have."""
    segmentations = {name: task for name, task in tasks.items() if is_segmentation(task)}
    groups = select_held_out_rows(metrics, segmentations).groupby(["method", "level", "metric"], sort=False)
    means = groups.head(1).assign(task=MACRO_TASK, cohort=MACRO_TASK, value=groups.value.mean().array)
    if len(segmentations) < 2:
        return means.iloc[:0]
    return means[(groups.size() == len(segmentations)).to_numpy()]


def _score_each_repeat(configuration: Configuration, metric_names: Sequence[str]) -> Iterator[TableRow]:
    """Yield a row for each repeat and each of `metric_names` that is defined on the repeat's pooled predictions."""
    cohort = configuration.cohort
    predictions = configuration.pool_predictions()
    # The baseline output differs between folds, but none of the metrics that are kept uses it.
    baseline_output = cohort.folds[0].baseline_output
    for rows in predictions.cases.rows_by_repeat:
        values = cohort.task.compute_metrics(*predictions.get_labelled_outputs(rows), baseline_output)
        for name in metric_names:
            if name in values:
                yield configuration.key_columns | {"metric": name, "value": values[name]}
