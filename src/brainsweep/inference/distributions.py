"""Percentiles of the training cohort, which a model stores to show where a new prediction lies in that cohort."""

import numpy as np
from pydantic import BaseModel

PERCENTILES = (5, 25, 50, 75, 95)


class OutputDistribution(BaseModel):
    """The held-out outputs of one group of the training cohort. The field names are keys of model.json.

    Attributes
    ----------
    group
        The subjects' true class, or "" for all the subjects of a task without classes.
    subject_count
        The number of subjects in the group.
    percentiles
        For each of the model's outputs, its value at each of `PERCENTILES`.
    """

    group: str
    subject_count: int
    percentiles: list[list[float]]


def compute_percentiles(values: np.ndarray, weights: np.ndarray) -> list[float]:
    """Compute the `PERCENTILES` of `values`, of shape (n_cases,), under the case `weights`."""
    return np.percentile(values, PERCENTILES, method="inverted_cdf", weights=weights).tolist()


def summarise_outputs(outputs: np.ndarray, weights: np.ndarray, subjects: np.ndarray, group: str) -> OutputDistribution:
    """Summarise the held-out outputs of one group.

    Parameters
    ----------
    outputs : ndarray of shape (n_cases, n_outputs)
        The outputs of the group's cases.
    weights, subjects : ndarray of shape (n_cases,)
        The weight and the subject of each case.
    group
        The group's name.

    Returns
    -------
    OutputDistribution
    """
    percentiles = [compute_percentiles(values, weights) for values in outputs.T]
    return OutputDistribution(group=group, subject_count=len(set(subjects)), percentiles=percentiles)
