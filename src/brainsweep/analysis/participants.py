"""Describe who was studied in each task and cohort, and who was left out."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from brainsweep.analysis.gaps import get_control_name
from brainsweep.analysis.inputs import TableRow, TaskCohort, TaskResults, list_first_visits
from brainsweep.cohorts.plan import Case, Exclusions, Plan
from brainsweep.estimators.harmonisation import MIN_SUBJECTS_PER_SITE
from brainsweep.tables.cells import normalise_column_name

FAILED_SCAN_REASON = "a failed scan"
MISSING_LABEL = "no value"


@dataclass(frozen=True)
class SubjectCounts:
    """The numbers of one task's subjects in one cohort.

    Attributes
    ----------
    task_name, cohort_name
        Their names in the study.
    subject_count, visit_count
        The subjects and visits that can be scored. With `train_on`, these are the controls.
    tested_count
        The subjects that some fold tests. A segmentation tests only one fold.
    predicted_count
        The subjects that are scored or only predicted.
    unscored_count
        The subjects with a visit outside `train_on`.
    unharmonised_count
        The subjects that some fold's model predicted without harmonising.
    class_counts
        The subjects in each class.
    shared_names
        An external cohort's subjects whose names also occur in the training cohort.
    excluded_subjects
        The subjects of whom nothing was analysed, each under one reason.
    dropped_visits
        By reason, all the visits or scans that were left out. A reason is omitted unless it has more of them than it
        has `excluded_subjects`.
    warnings
        What planning warned of in this task and cohort.
    """

    task_name: str
    cohort_name: str
    subject_count: int
    visit_count: int
    tested_count: int
    predicted_count: int
    unscored_count: int
    unharmonised_count: int
    class_counts: dict[str, int]
    shared_names: list[str]
    excluded_subjects: Exclusions
    dropped_visits: Exclusions
    warnings: list[str]


def count_subjects(plan: Plan, cohort: TaskCohort) -> SubjectCounts:
    """Count one task's subjects in one cohort.

    Parameters
    ----------
    plan
        The resolved study, which lists the cases before any scan failed.
    cohort
        The cases that remain.

    Returns
    -------
    SubjectCounts
        The counts, and the reasons for each exclusion.
    """
    cohort_plan = plan.cohorts[cohort.name]
    planned = plan.tasks[cohort.task_name].cohorts[cohort.name]
    predicted_cases = [*cohort.cases, *cohort.unscored_cases]
    predicted_subjects = {case.subject for case in predicted_cases}
    predicted_scans = {case.scans[0] for case in predicted_cases}

    subjects_of_failed_cases = [case.subject for case in planned.cases if case.scans[0] not in predicted_scans]
    excluded_subjects = _merge_exclusions(
        cohort_plan.excluded_subjects,
        planned.excluded_subjects,
        {FAILED_SCAN_REASON: sorted(set(subjects_of_failed_cases) - predicted_subjects)},
    )
    exclusions = _merge_exclusions(
        cohort_plan.exclusions, planned.exclusions, {FAILED_SCAN_REASON: subjects_of_failed_cases}
    )
    dropped_visits = {
        reason: names for reason, names in exclusions.items() if len(names) > len(excluded_subjects.get(reason, []))
    }

    subjects = {case.subject for case in cohort.cases}
    shared_names = []
    if cohort.is_external:
        training_names = {subject.casefold() for subject in plan.cohorts[cohort.task.settings.cohort].folds}
        shared_names = sorted(subject for subject in subjects if subject.casefold() in training_names)

    subjects_by_truth = Counter(truth for _, truth in {(case.subject, case.truth) for case in cohort.cases})
    unharmonised = {case.subject for case in predicted_cases if cohort.unharmonised_fold_counts[case.scans[0]]}
    return SubjectCounts(
        task_name=cohort.task_name,
        cohort_name=cohort.name,
        subject_count=len(subjects),
        visit_count=len(cohort.cases),
        tested_count=len({case.subject for fold in cohort.folds for case in fold.test_cases}),
        predicted_count=len(predicted_subjects),
        unscored_count=len({case.subject for case in cohort.unscored_cases}),
        unharmonised_count=len(unharmonised),
        class_counts={name: subjects_by_truth[name] for name in cohort.task.class_names},
        shared_names=shared_names,
        excluded_subjects=excluded_subjects,
        dropped_visits=dropped_visits,
        warnings=planned.warnings,
    )


def find_unharmonised_cases(training_sites: np.ndarray, predicted_sites: np.ndarray) -> list[int]:
    """List the predicted cases whose site has too few training subjects for a fold's model to harmonise it.

    Parameters
    ----------
    training_sites : ndarray of shape (training_subject_count, site_count)
        One-hot site indicators of the fold's training subjects, with NaN for no value.
    predicted_sites : ndarray of shape (predicted_case_count, site_count)
        The same for the cases that the fold predicts.

    Returns
    -------
    list of int
        Row indices into `predicted_sites`.
    """
    is_harmonised_site = np.nansum(training_sites, axis=0) >= MIN_SUBJECTS_PER_SITE
    is_harmonised = (predicted_sites[:, is_harmonised_site] == 1).any(axis=1)
    return np.flatnonzero(~is_harmonised).tolist()


def build_subjects_table(subject_counts: Iterable[SubjectCounts]) -> pd.DataFrame:
    """Build subjects.tsv, with a row for each thing that is counted in each of `subject_counts`."""
    rows = []
    for counts in subject_counts:
        for label, count in _label_counts(counts).items():
            rows.append({"task": counts.task_name, "cohort": counts.cohort_name, "counted": label, "count": count})
    return pd.DataFrame(rows)


def build_participants_table(task_results: Iterable[TaskResults]) -> pd.DataFrame:
    """Build participants.tsv: the subjects' characteristics at their first visit, as in a paper's table 1.

    Parameters
    ----------
    task_results
        The results of each task. Only their cohorts are read.

    Returns
    -------
    DataFrame
        For each task and cohort, a row for each numeric column, and for each value of any other column. A numeric
        column with at most two values in all of the task's cohorts is counted by value.
    """
    rows = []
    for results in task_results:
        tables = {cohort.cohort.name: _tabulate_first_visits(cohort.cohort) for cohort in results.all_cohorts}
        for cohort_name, row in _describe_tables(tables):
            rows.append({"task": results.name, "cohort": cohort_name} | row)
    return pd.DataFrame(rows).rename(columns={"category": "group"})


def build_characteristics_table(task_results: Iterable[TaskResults]) -> pd.DataFrame:
    """Build characteristics.tsv, which is table 1 by group.

    The groups are a task's classes, or with `train_on`, the controls and each group of patients. A subject counts once
    in each group that it has a visit in, by its first visit there.

    Parameters
    ----------
    task_results
        The results of each task. One that has no groups gives no rows.

    Returns
    -------
    DataFrame
        The rows of `build_participants_table` for each `group`, with its number of `subjects`. A categorical column's
        rows each have a `category`.
    """
    rows = []
    for results in task_results:
        tables = {}
        for cohort_results in results.all_cohorts:
            for group, table in _tabulate_groups(cohort_results.cohort).items():
                tables[cohort_results.cohort.name, group] = table
        for (cohort_name, group), row in _describe_tables(tables):
            key_columns = {"task": results.name, "cohort": cohort_name, "group": group}
            rows.append(key_columns | {"subjects": len(tables[cohort_name, group])} | row)
    return pd.DataFrame(rows)


def _merge_exclusions(*exclusions: Mapping[str, list[str]]) -> Exclusions:
    """Concatenate the names under each reason, and drop the reasons that have none."""
    merged: Exclusions = {}
    for names_by_reason in exclusions:
        for reason, names in names_by_reason.items():
            merged.setdefault(reason, []).extend(names)
    return {reason: names for reason, names in merged.items() if names}


def _label_counts(counts: SubjectCounts) -> dict[str, int]:
    """Return the counts that subjects.tsv lists, by their value of `counted`."""
    labelled = {"subjects": counts.subject_count, "visits": counts.visit_count}
    if counts.tested_count < counts.subject_count:
        labelled["tested"] = counts.tested_count
    if counts.unscored_count:
        labelled["outside train_on"] = counts.unscored_count
    if counts.unharmonised_count:
        labelled["unharmonised"] = counts.unharmonised_count
    for name, count in counts.class_counts.items():
        labelled[f"class {name}"] = count
    for reason, names in counts.excluded_subjects.items():
        labelled[f"left out with {reason}"] = len(names)
    for reason, names in counts.dropped_visits.items():
        labelled[f"visits or scans dropped with {reason}"] = len(names)
    return labelled


def _tabulate_first_visits(cohort: TaskCohort) -> pd.DataFrame:
    """Return the first visits' columns. A categorical target holds its classes, which may each join several values."""
    table = cohort.first_visit_columns.copy()
    if cohort.task.class_names:
        target_column = normalise_column_name(cohort.task.settings.target)
        table[target_column] = [case.truth for case in list_first_visits(cohort.cases)]
    return table


def _tabulate_groups(cohort: TaskCohort) -> dict[str, pd.DataFrame]:
    """Return the columns of each group's first visits, for the groups that have subjects. The controls come first."""
    cases_by_group: dict[str, list[Case]] = {}
    if cohort.visit_attributes is not None:
        columns = cohort.visit_attributes.columns
        cases_by_group[get_control_name(cohort)] = list(cohort.cases)
        for case in sorted(cohort.unscored_cases, key=lambda case: case.group):
            cases_by_group.setdefault(case.group, []).append(case)
    else:
        columns = cohort.scored_attributes.columns
        columns = columns[~columns.index.duplicated()]  # each repeat lists every case
        for class_name in cohort.task.class_names:
            cases_by_group[class_name] = [case for case in cohort.cases if case.truth == class_name]
    return {
        group: columns.loc[[case.scans[0] for case in list_first_visits(cases)]]
        for group, cases in cases_by_group.items()
        if cases
    }


def _describe_tables[Key](tables: Mapping[Key, pd.DataFrame]) -> Iterator[tuple[Key, TableRow]]:
    """Yield the rows that describe each column of each table, each with its table's key and its `column`."""
    for key, table in tables.items():
        for name, column in table.items():
            pooled_values = pd.concat([other[name] for other in tables.values() if name in other])
            for row in _describe_column(column, is_binary=pooled_values.nunique() <= 2):
                yield key, {"column": name} | row


def _describe_column(column: pd.Series, *, is_binary: bool) -> Iterator[TableRow]:
    """Yield a numeric column's summary statistics or each value's count, and then the count of missing values."""
    values = column.dropna()
    if not pd.api.types.is_numeric_dtype(values):
        counts = values.value_counts().sort_index().to_dict()
    elif is_binary:
        counts = {f"{value:.15g}": count for value, count in values.value_counts().sort_index().items()}
    else:
        counts = {}
        yield values.agg(["count", "mean", "std", "min", "median", "max"]).rename({"std": "sd"}).to_dict()
    counts[MISSING_LABEL] = len(column) - len(values)
    for value, count in counts.items():
        if count:
            yield {"category": value, "count": count, "share": count / len(column)}
