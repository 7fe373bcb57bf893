"""Estimate how each group's gap differs from the controls', in a linear model with cluster-robust errors.

The *gap* is a prediction less its true value, such as the brain age gap. The *controls* are the subjects that a task's
`train_on` selects. A *cluster* is a family, or else a subject.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import orth
from scipy.special import stdtr
from statsmodels.regression.linear_model import WLS, RegressionResults

from brainsweep.analysis.paired_comparison import compute_t_quantile
from brainsweep.utils.folds import compute_subject_weights
from brainsweep.utils.text import join_with_and

GAP_MEASURES = ("corrected_gap", "gap")
CONTROL_GROUP = ""
MIN_CLUSTER_COUNT = 3  # on each side of a comparison


def compare_groups(visits: pd.DataFrame, covariates: pd.DataFrame, slope_margin: float = 0.0) -> pd.DataFrame:
    """Estimate each group's difference from the controls, adjusted for the target and `covariates`.

    Parameters
    ----------
    visits
        Has `subject`, `cluster`, `group`, `truth` and the `GAP_MEASURES`. A measure with a NaN is skipped.
    covariates
        A row for each visit, in the same order. Columns are float or `category`. A visit with a NaN is left out.
    slope_margin
        Half the 95 % interval of the slope that `corrected_gap` was divided by, as a fraction of the slope, in [0, 1).

    Returns
    -------
    DataFrame
        A row for each measure and group. A group without a difference has a `reason`.
    """
    is_complete = covariates.notna().all(axis=1).to_numpy()
    rows = []
    for measure in GAP_MEASURES:
        if visits[measure].isna().any():
            continue
        margin = slope_margin if measure == "corrected_gap" else 0.0
        for group in sorted(set(visits.group)):
            subject_gaps = visits[is_complete & (visits.group == group)].groupby("subject")[measure].mean()
            row = {"measure": measure, "group": group, "subjects": len(subject_gaps), "mean": subject_gaps.mean()}
            if group != CONTROL_GROUP:
                is_compared = is_complete & visits.group.isin([CONTROL_GROUP, group]).to_numpy()
                row |= _estimate_difference(visits[is_compared], measure, covariates[is_compared], margin)
            row["sd"] = subject_gaps.std()
            rows.append(row)
    return pd.DataFrame(rows)


def _estimate_difference(
    visits: pd.DataFrame, measure: str, covariates: pd.DataFrame, slope_margin: float
) -> dict[str, Any]:
    """Fit a linear model of one group and the controls, in which every subject has the same weight.

    The result has the group's `difference`, `ci_low`, `ci_high` and `p`. It has only a `reason` if either side has too
    few clusters, or if the covariates determine the group.
    """
    is_member = (visits.group != CONTROL_GROUP).to_numpy()
    if _count_smaller_side(visits.cluster, is_member) < MIN_CLUSTER_COUNT:
        return {"reason": f"it needs {MIN_CLUSTER_COUNT} unrelated subjects on each side who have every covariate"}

    # A category that has only one side says nothing about the difference, so its subjects add no degrees of freedom.
    shared_cells = _find_shared_categories(covariates.select_dtypes("category"), is_member)
    is_shared = shared_cells.all(axis=1).to_numpy()
    cluster_count = _count_smaller_side(visits.cluster[is_shared], is_member[is_shared])
    if cluster_count < MIN_CLUSTER_COUNT:
        column_names = join_with_and(shared_cells.columns[~shared_cells.all()])
        return {
            "reason": f"it cannot be told apart from {column_names}: the values that it shares with the controls need "
            f"{MIN_CLUSTER_COUNT} unrelated subjects on each side"
        }

    basis = _encode_covariates(visits.truth.to_numpy(float), covariates)
    degrees_of_freedom = min(cluster_count - 1, visits.subject.nunique() - basis.shape[1] - 1)
    if np.linalg.norm(is_member - basis @ (is_member @ basis)) < 1e-6 or degrees_of_freedom < 1:
        return {"reason": "the covariates alone tell this group from the controls"}

    weights = compute_subject_weights(visits.subject.tolist())
    fit = WLS(visits[measure].to_numpy(float), np.column_stack([is_member, basis]), weights).fit()
    difference = fit.params[0]
    standard_error = max(_compute_jackknife_error(fit, visits.cluster), 1e-30)

    # Fieller's interval for a ratio, which excludes zero exactly when p is under 0.05.
    margin = compute_t_quantile(degrees_of_freedom) * standard_error
    denominator = 1 - slope_margin**2
    half_width = np.sqrt(denominator * margin**2 + (difference * slope_margin) ** 2)
    return {
        "difference": difference,
        "ci_low": (difference - half_width) / denominator,
        "ci_high": (difference + half_width) / denominator,
        "p": 2 * stdtr(degrees_of_freedom, -abs(difference) / standard_error),
    }


def _count_smaller_side(clusters: pd.Series, is_member: np.ndarray) -> int:
    """Count the clusters in the group or in the controls, whichever has fewer."""
    return min(clusters[is_member].nunique(), clusters[~is_member].nunique())


def _find_shared_categories(categories: pd.DataFrame, is_member: np.ndarray) -> pd.DataFrame:
    """Mark each cell whose category occurs both in the group and in the controls."""
    is_shared = {
        name: column.isin(set(column[is_member]) & set(column[~is_member])) for name, column in categories.items()
    }
    return pd.DataFrame(is_shared, categories.index, dtype=bool)


def _encode_covariates(targets: np.ndarray, covariates: pd.DataFrame) -> np.ndarray:
    """Return an orthonormal basis of the intercept, the target and the covariates, whatever their units and ranks."""
    columns = [pd.get_dummies(column) if column.dtype == "category" else column for _, column in covariates.items()]
    design = np.column_stack([targets, *columns]).astype(float)
    design = design[:, np.ptp(design, axis=0) > 0]
    standardised = (design - design.mean(axis=0)) / design.std(axis=0)
    return orth(np.column_stack([np.ones(len(design)), standardised]), 1e-9)


def _compute_jackknife_error(fit: RegressionResults, clusters: pd.Series) -> float:
    """Return the first coefficient's standard error from leaving out each cluster (CRV3; HC3 for single rows).

    statsmodels' own estimators fail if a site has one subject, whose leverage is 1. That subject has no influence.
    """
    design = fit.model.wexog
    pseudoinverse = fit.model.pinv_wexog
    influences = []
    for rows in clusters.groupby(clusters.to_numpy()).indices.values():
        annihilator = (1 + 1e-9) * np.eye(len(rows)) - design[rows] @ pseudoinverse[:, rows]
        influences.append(pseudoinverse[0, rows] @ np.linalg.solve(annihilator, fit.wresid[rows]))
    return float(np.linalg.norm(influences))
