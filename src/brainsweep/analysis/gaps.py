"""Compute the gaps of a task with `train_on`: of each prediction, and of each group against the controls.

The *gap* is a prediction less its true value, such as the brain age gap. The *corrected gap* is free of the model's
regression towards the controls' mean. The *controls* are the subjects that `train_on` selects. The *bias
line* is the regression of the controls' predictions on their true values, which the corrected gap inverts.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.group_differences import CONTROL_GROUP, GAP_MEASURES, compare_groups
from brainsweep.analysis.inputs import CaseAttributes, Configuration, Fold, TaskCohort
from brainsweep.analysis.paired_comparison import compute_t_quantile
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tasks.capabilities import Calibration, GapTask
from brainsweep.utils.folds import compute_subject_weights
from brainsweep.utils.text import join_with_and


class CohortGaps(NamedTuple):
    """The gaps of the recommended configuration in one cohort.

    Attributes
    ----------
    cohort_name
        The cohort.
    visits
        A row for each visit, with its `subject`, `group`, `truth`, `gap` and `corrected_gap`.
    groups
        The cohort's rows of gaps.tsv.
    """

    cohort_name: str
    visits: pd.DataFrame
    groups: pd.DataFrame


def compute_fold_gaps(
    configuration: Configuration, held_out: Configuration, fold: Fold
) -> Iterator[dict[str, list[Any]]]:
    """Compute the gaps of the cases that one fold predicts, for each variant of the probe.

    The bias line comes from the controls that this fold was trained on, each as its own fold predicted it. The line of
    all the controls, which `predict` uses, decides for every fold whether there is a corrected gap. That line also
    replaces a fold's own line if the latter is too uncertain to divide by.

    Parameters
    ----------
    configuration
        The configuration in the cohort whose gaps are needed.
    held_out
        The same configuration in the training cohort.
    fold
        One of the folds of `configuration.cohort`.

    Yields
    ------
    dict
        The columns `gap` and `corrected_gap`, with a value for each of `fold.predicted_cases`.
    """
    cohort = configuration.cohort
    calibration_folds = [other for other in held_out.cohort.folds if other.cv_repeat == fold.cv_repeat]
    if not cohort.is_external:
        calibration_folds = [other for other in calibration_folds if other.index != fold.index]
    targets = cohort.encode_targets(fold.predicted_cases)

    for variant in configuration.get_variants(fold):
        calibration = _fit_calibration(held_out, held_out.cohort.saved_folds, variant.variant_columns)
        if "slope" in calibration:
            fold_calibration = _fit_calibration(held_out, calibration_folds, variant.variant_columns)
            if "slope" in fold_calibration:
                calibration = fold_calibration
        yield _get_gap_task(cohort).compute_gaps(variant.predicted_outputs, targets, calibration)


def analyse_gaps(configuration: Configuration, held_out: Configuration) -> CohortGaps:
    """Compute each visit's gaps in one cohort, and compare the groups with the controls.

    Parameters
    ----------
    configuration
        The recommended configuration in the cohort.
    held_out
        The same configuration in the training cohort.

    Returns
    -------
    CohortGaps
        In both its tables, the controls' group is named after their values in `train_on`.
    """
    cohort = configuration.cohort
    visits = _compute_visit_gaps(configuration, held_out)
    groups = build_gaps_table(visits, configuration, held_out)
    return CohortGaps(cohort.name, _name_controls(visits, cohort), groups)


def build_gaps_table(visits: pd.DataFrame, configuration: Configuration, held_out: Configuration) -> pd.DataFrame:
    """Build one cohort's rows of gaps.tsv: each group's adjusted difference from the controls.

    Parameters
    ----------
    visits
        A row for each of the cohort's cases and unscored cases, with `subject`, `group`, `truth` and both gaps.
    configuration
        The recommended configuration in the cohort.
    held_out
        The same configuration in the training cohort.

    Returns
    -------
    DataFrame
        A row for each measure and group.
    """
    cohort = configuration.cohort
    attributes = cohort.visit_attributes
    assert attributes is not None
    covariates = _select_covariates(cohort, attributes)

    relative_slope_error = _fit_calibration(held_out, held_out.cohort.saved_folds, {}).get("scale_error", 0.0)
    control_count = len({case.subject for case in held_out.cohort.cases})
    slope_margin = compute_t_quantile(control_count - 2) * relative_slope_error

    table = compare_groups(visits.assign(cluster=attributes.clusters), covariates, slope_margin)
    table = table.assign(**configuration.key_columns, controls=table.group == CONTROL_GROUP)
    adjusted_for = ", ".join([cohort.task.settings.target, *covariates.columns])
    return _name_controls(table, cohort).assign(adjusted_for=adjusted_for)


def get_control_name(cohort: TaskCohort) -> str:
    """Return the name of the controls' group, which is made of their values in `train_on`."""
    return "; ".join(map(join_with_and, cohort.task.settings.controls.values()))


def _get_gap_task(cohort: TaskCohort) -> GapTask:
    """Return the cohort's task. Only a task that computes gaps accepts `train_on`."""
    assert isinstance(cohort.task, GapTask)
    return cohort.task


def _compute_visit_gaps(configuration: Configuration, held_out: Configuration) -> pd.DataFrame:
    """Tabulate each visit's gaps, averaged over the models that predicted the visit."""
    cohort = configuration.cohort
    fold_tables = []
    for fold in cohort.folds:
        gap_columns = next(compute_fold_gaps(configuration, held_out, fold))
        fold_tables.append(pd.DataFrame(gap_columns, index=[case.scans[0] for case in fold.predicted_cases]))
    mean_gaps = pd.concat(fold_tables)[list(GAP_MEASURES)].astype(float).groupby(level=0).mean(skipna=False)

    cases = [*cohort.cases, *cohort.unscored_cases]
    visits = pd.DataFrame(
        [{"subject": case.subject, "truth": case.truth, "group": case.group} for case in cases],
        index=[case.scans[0] for case in cases],
    )
    return visits.join(mean_gaps)


def _name_controls(table: pd.DataFrame, cohort: TaskCohort) -> pd.DataFrame:
    """Replace the controls' blank `group` with their values in `train_on`."""
    return table.replace({"group": {CONTROL_GROUP: get_control_name(cohort)}})


def _select_covariates(cohort: TaskCohort, attributes: CaseAttributes) -> pd.DataFrame:
    """Return the confounds, the sites and the categorical columns in `adjust`, with this cohort's categories."""
    settings = cohort.task.settings
    covariates = attributes.select_columns(settings.confounds)

    # `adjust` is fitted on the controls, so it leaves the offset of a category that has no controls.
    adjusted_columns = attributes.select_columns(name for name in settings.adjust if not settings.is_label_column(name))
    for name, column in [*adjusted_columns.select_dtypes("category").items(), *attributes.site_columns.items()]:
        covariates[name] = column.cat.codes.astype("category")  # a blank is a category, as in a pool with no sites

    harmonised_column = normalise_column_name(settings.harmonise) if settings.harmonise else None
    if harmonised_column in covariates:
        # Only some folds harmonise a site with few controls, so that site's visits carry different offsets.
        cases = [*cohort.cases, *cohort.unscored_cases]
        fold_counts = [cohort.unharmonised_fold_counts[case.scans[0]] for case in cases]
        site_codes = covariates[harmonised_column].cat.codes.astype(int)
        covariates[harmonised_column] = (site_codes * (1 + len(cohort.folds)) + fold_counts).astype("category")
    return covariates


def _fit_calibration(held_out: Configuration, folds: Sequence[Fold], variant_columns: dict[str, int]) -> Calibration:
    """Fit the bias line on one variant's held-out predictions in `folds`. Empty if no fold has that variant.

    The result has no `slope` if the line is too uncertain to divide by.
    """
    outputs = []
    cases = []
    for fold in folds:
        for variant in held_out.get_variants(fold):
            if variant.variant_columns == variant_columns:
                outputs.append(variant.test_outputs)
                cases += fold.test_cases
    if not cases:  # no other fold had so many shots
        return {}
    targets = held_out.cohort.encode_targets(cases)
    weights = compute_subject_weights([case.subject for case in cases])
    return _get_gap_task(held_out.cohort).fit_calibration(np.concatenate(outputs), targets, weights)
