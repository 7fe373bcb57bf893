"""A cohort's table columns, sites and clusters of related subjects, for analyses within that cohort."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import pandas as pd

from brainsweep.analysis.permutations import MIN_MEAN_SITE_SIZE
from brainsweep.cohorts.plan import Case
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.tables.cells import normalise_column_name
from brainsweep.utils import paths
from brainsweep.utils.files import read_json


class Clustering(NamedTuple):
    """The dependence between cases that every test of significance allows for.

    Codes are numbered in order of first appearance, so they do not depend on the values' names.

    Attributes
    ----------
    site_columns : DataFrame with one row per case
        The categorical columns that identify a site. There are none if the cohort is one site.
    sites
        Each case's code for its combination of the site columns, in which a missing value counts as a value.
    clusters
        Each case's code for its family, or else for its subject.
    """

    site_columns: pd.DataFrame
    sites: list[int]
    clusters: list[int]


def read_columns(dataset: TaskDataset, cases: Sequence[Case], names: Sequence[str] | None = None) -> pd.DataFrame:
    """Read the table columns that vary in a cohort, with the types of its schema.

    Parameters
    ----------
    dataset
        A task in a cohort that is not simulated.
    cases
        Cases of that cohort. Each takes the value of its first scan that has one.
    names
        The columns to read. By default, all. A column that is constant or absent is omitted.

    Returns
    -------
    DataFrame
        One row per case, indexed by its first scan. Columns are float64, or categorical with the levels of `cases`.
    """
    cohort = dataset.plan.cohorts[dataset.source]
    stored_columns = read_json(paths.get_columns_path(dataset.source))
    scan_indices = {scan: index for index, scan in enumerate(cohort.scans)}
    requested_names = list(stored_columns) if names is None else [normalise_column_name(name) for name in names]

    columns = {}
    for name in requested_names:
        if name not in stored_columns:
            continue
        case_values = []
        for case in cases:
            scan_values = [stored_columns[name][scan_indices[scan]] for scan in case.scans]
            case_values.append(next((value for value in scan_values if value is not None), None))
        dtype = float if cohort.column_types[name] == "numeric" else "category"
        columns[name] = pd.array(case_values, dtype)
    return pd.DataFrame(columns, index=[case.scans[0] for case in cases])


def read_clustering(dataset: TaskDataset, cases: Sequence[Case]) -> Clustering:
    """Read the sites and the clusters of `cases`.

    The groups of the cohort's `split_by` column count as sites if they have at least `MIN_MEAN_SITE_SIZE` subjects on
    average, and otherwise as families.

    Parameters
    ----------
    dataset
        A task in its training cohort or an external one. The latter uses the training cohort's `split_by` if it has
        none.
    cases
        Cases of that cohort.

    Returns
    -------
    Clustering
    """
    cohort_settings = dataset.plan.study.cohorts
    site_names = list(dataset.plan.tasks[dataset.task_name].cohorts[dataset.source].site_columns)
    split_by = cohort_settings[dataset.source].split_by or cohort_settings[dataset.training_cohort].split_by

    family_by_subject: dict[str, Hashable] = {}
    if split_by and not dataset.task.settings.is_label_column(split_by):
        split_column = normalise_column_name(split_by)
        group_by_subject = _read_split_groups(dataset, split_by)
        group_count = len(set(group_by_subject.values()))
        if group_count > 0 and len(group_by_subject) >= MIN_MEAN_SITE_SIZE * group_count:
            site_names.append(split_column)
        if split_column not in site_names:
            family_by_subject = group_by_subject

    site_columns = read_columns(dataset, cases, list(dict.fromkeys(site_names))).astype("category")
    codes_by_column = [site_columns[name].cat.codes.tolist() for name in site_columns]
    case_sites = [tuple(codes[index] for codes in codes_by_column) for index in range(len(cases))]
    # A subject's name is wrapped in a tuple, so that it cannot equal a family's name.
    case_clusters = [family_by_subject.get(case.subject, (case.subject,)) for case in cases]
    return Clustering(site_columns, _factorise_values(case_sites), _factorise_values(case_clusters))


def _read_split_groups(dataset: TaskDataset, split_by: str) -> dict[str, Hashable]:
    """Read the `split_by` value of each subject who has one."""
    cases = [*dataset.cases, *dataset.unscored_cases]
    if not dataset.is_external:
        return {case.subject: dataset.training_cohort_plan.get_split_group(case.subject) for case in cases}
    table = read_columns(dataset, cases, [split_by]).set_axis([case.subject for case in cases])
    if len(table.columns) == 0:
        return {}
    return table.iloc[:, 0].dropna().to_dict()


def _factorise_values(values: Sequence[Hashable]) -> list[int]:
    """Replace each value by an integer code, numbered in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return [codes.setdefault(value, len(codes)) for value in values]
