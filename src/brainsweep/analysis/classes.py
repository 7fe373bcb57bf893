"""Tabulate the classes that a classifier gives: the confusion matrix, and each class's sensitivity and the like.

Each subject has a total weight of one, which its visits and the repeats of the cross-validation share. So the
sensitivities are those of every other table.
"""

from itertools import product

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import Configuration, TableRow
from brainsweep.analysis.proportions import estimate_proportion
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.tasks.capabilities import CategoricalTask


def build_confusion_table(configuration: Configuration) -> pd.DataFrame:
    """Build one cohort's rows of confusion.tsv.

    Parameters
    ----------
    configuration
        The recommended configuration, in the training cohort or an external one.

    Returns
    -------
    DataFrame
        A row for each pair of `truth` and `predicted_class`. `subjects` is the sum of the weights, and `visits` is the
        number of visits, as a mean over the repeats. Empty if the task has no classes.
    """
    task = configuration.cohort.task
    if not isinstance(task, CategoricalTask):
        return pd.DataFrame()
    predictions = configuration.pool_predictions()
    targets, outputs, weights, threshold = predictions.get_labelled_outputs()
    predicted = task.family.decide_predictions(outputs, threshold)

    rows = []
    for (true_index, truth), (predicted_index, predicted_class) in product(enumerate(task.class_names), repeat=2):
        is_in_cell = (targets == true_index) & (predicted == predicted_index)
        row = {
            "truth": truth,
            "predicted_class": predicted_class,
            "subjects": weights[is_in_cell].sum().round(9),
            "visits": is_in_cell.sum() / len(predictions.cases.rows_by_repeat),
        }
        rows.append(configuration.key_columns | row)
    return pd.DataFrame(rows)


def build_classes_table(configuration: Configuration) -> pd.DataFrame:
    """Build one cohort's rows of classes.tsv, which are those of `compute_class_metrics` for `configuration`."""
    rows = compute_class_metrics(configuration.pool_predictions())
    return pd.DataFrame(configuration.key_columns | row for row in rows)


def compute_class_metrics(predictions: Predictions) -> list[TableRow]:
    """Compute each class's sensitivity, specificity and predictive values, against all the other classes together.

    The intervals allow for repeated visits and for clusters. They take the fitted models as given.

    Parameters
    ----------
    predictions
        One configuration's predictions for a cohort.

    Returns
    -------
    list of dict
        A row for each `class` and `metric`: `sensitivity`, `specificity`, `ppv` and `npv`. It has the class's
        `prevalence`, and the weighted number of `subjects` in the metric's denominator. If there are any, it has a
        `value`, `ci_low` and `ci_high`, and otherwise a `reason`. Empty if the task has no classes.
    """
    task = predictions.cases.task
    if not isinstance(task, CategoricalTask):
        return []
    targets, outputs, weights, threshold = predictions.get_labelled_outputs()
    predicted = task.family.decide_predictions(outputs, threshold)
    subjects = pd.factorize(predictions.cases.table.subject)[0]
    units = predictions.cases.table.unit.to_numpy()

    rows = []
    for class_index, class_name in enumerate(task.class_names):
        has_class = targets == class_index
        is_given_class = predicted == class_index
        is_correct = has_class == is_given_class
        denominators = {
            "sensitivity": (has_class, "no subject has this class"),
            "specificity": (~has_class, "every subject has this class"),
            "ppv": (is_given_class, "no subject was given this class"),
            "npv": (~is_given_class, "every subject was given this class"),
        }
        for metric, (mask, reason) in denominators.items():
            row: TableRow = {
                "class": class_name,
                "metric": metric,
                "subjects": weights[mask].sum().round(9),
                "prevalence": np.average(has_class, weights=weights),
            }
            if mask.any():
                row |= estimate_proportion(is_correct[mask], weights[mask], subjects[mask], units[mask])._asdict()
            else:
                row["reason"] = reason
            rows.append(row)
    return rows
