"""Assess one configuration in a cohort or a subgroup."""

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import Configuration, TableRow
from brainsweep.analysis.paired_comparison import PairedComparison
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.tasks.capabilities import ScanLevelTask

MIN_SUBJECTS_TO_JUDGE = 10  # in the smallest group that a score needs

MAX_NUMERIC_GROUPS = 20  # a numeric column with more distinct values is binned
BIN_COUNT = 4
MISSING_LABEL = "no value"


def assess_predictions(predictions: Predictions, *, is_external: bool) -> TableRow:
    """Score the predictions, with a 95 % interval and the task's further details.

    Parameters
    ----------
    predictions
        One configuration's predictions for a cohort or a subgroup.
    is_external
        Whether none of the cases trained the models. Otherwise the variance is inflated for cross-validation.

    Returns
    -------
    dict
        `metric`, `subjects`, the details, `score`, `ci_low` and `ci_high`. A score needs every class, and an interval
        needs two subjects. A row that lacks either has a `reason`.
    """
    cases = predictions.cases
    task = cases.task
    metric = task.primary_metric
    row: TableRow = {"metric": metric.name, "subjects": cases.subject_count}
    row |= _compute_details(predictions)

    if not cases.limiting_subject_count:
        reason = "a class is absent" if task.class_names else "no subject was followed beyond another's event"
        return row | {"score": None, "ci_low": None, "ci_high": None, "reason": reason}

    chance_outputs = np.tile(task.compute_baseline_output(cases.targets, cases.weights), (len(cases.targets), 1))
    case_scores = np.stack([cases.compute_case_scores(predictions.outputs), cases.compute_case_scores(chance_outputs)])
    comparison = PairedComparison(
        metric.direction * case_scores,
        cases.weights,
        cases.table.unit,
        test_train_ratio=0 if is_external else 1,
        min_standard_error=task.compute_min_standard_error(cases.limiting_subject_count),
        chance_index=1,
    )
    score = metric.direction * comparison.scores[0]
    half_width = comparison.compute_half_width(0) if cases.subject_count > 1 else np.nan
    if cases.subject_count == 1:
        row["reason"] = "one subject gives no interval"
    return row | {
        "score": score,
        "ci_low": np.maximum(score - half_width, 0),
        "ci_high": np.minimum(score + half_width, metric.maximum),
    }


def build_groups_table(configuration: Configuration, requested_columns: list[str] | None) -> pd.DataFrame:
    """Build a task's rows of groups.tsv: the recommended configuration's held-out score in each subgroup.

    Parameters
    ----------
    configuration
        The recommended configuration, in the training cohort.
    requested_columns
        The study's `report: by`. If None, the subgroups are the sites.

    Returns
    -------
    DataFrame
        A row for each value or bin of each column, the largest subgroup first.
    """
    attributes = configuration.cohort.scored_attributes
    columns = attributes.site_columns if requested_columns is None else attributes.select_columns(requested_columns)
    predictions = configuration.pool_predictions()
    rows = []
    for name, column in columns.reset_index(drop=True).items():
        labels = _label_subgroups(column)
        rows_by_label = labels.groupby(labels).indices
        for label in sorted(rows_by_label, key=lambda label: -len(rows_by_label[label])):
            assessment = assess_predictions(predictions.select_rows(rows_by_label[label]), is_external=False)
            rows.append({"column": name, "group": label} | assessment)
    return pd.DataFrame(rows).assign(**configuration.key_columns)


def _compute_details(predictions: Predictions) -> TableRow:
    """Compute the columns of the task's `compute_details`, such as `bias` and `counts`.

    The column `counts` counts subjects, not visits: a subject counts once in each class that it has a visit in.
    """
    cases = predictions.cases
    task = cases.task
    details = task.compute_details(*predictions.get_labelled_outputs())
    if "counts" in details and isinstance(task, ScanLevelTask):
        classes = task.family.get_class_indices(cases.targets)
        memberships = pd.DataFrame({"subject": cases.table.subject.array, "class": classes})
        distinct_rows = memberships.drop_duplicates().index.to_numpy()
        details["counts"] = task.compute_details(*predictions.get_labelled_outputs(distinct_rows))["counts"]
    return details


def _label_subgroups(column: pd.Series) -> pd.Series:
    """Label each case with its category, its number if the column has few, or else its quantile bin."""
    if column.dtype == "category":
        return column.astype(object).fillna(MISSING_LABEL)
    if column.nunique() <= max(BIN_COUNT, min(MAX_NUMERIC_GROUPS, column.count() / 4)):
        return column.map("{:.15g}".format).where(column.notna(), MISSING_LABEL)
    edges = column.quantile(np.linspace(0, 1, BIN_COUNT + 1)).to_numpy()
    bin_indices = edges[1:-1].searchsorted(column)
    labels = pd.Series([f"{edges[index]:.4g} to {edges[index + 1]:.4g}" for index in bin_indices], column.index)
    return labels.where(column.notna(), MISSING_LABEL)
