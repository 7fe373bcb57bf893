"""The text that `brainsweep check` prints: a study's cohorts and tasks, and an estimate of its cost.

A case is one visit of one subject, with the scans and the label that a task needs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from brainsweep.cohorts.plan import ADJUST_METHOD, COPIES_SUFFIX, CohortPlan, Plan
from brainsweep.cohorts.resolve import PlanningResult
from brainsweep.cohorts.source_tables import IDENTITY_COLUMNS
from brainsweep.cohorts.table_features import TableFeatures
from brainsweep.config.base import NO_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.tabular import CONFOUNDS, FeatureTableSettings
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.job import JobCost
from brainsweep.report.formatting import format_duration
from brainsweep.utils import paths
from brainsweep.utils.text import format_truncated_list

INDENT = "  "


def describe_plan(planning_result: PlanningResult) -> Iterator[str]:
    """Describe the cohorts, the simulated scans and the tasks of a study.

    Parameters
    ----------
    planning_result
        The resolved study. It may lack the cohorts and tasks that could not be resolved.

    Yields
    ------
    str
        One line of text.
    """
    plan = planning_result.plan
    for cohort_name in plan.unsimulated_cohorts:
        yield _format_cohort_heading(cohort_name, plan.cohorts[cohort_name])
        yield from _indent(_describe_cohort(planning_result, cohort_name))
    for cohort_name, cohort in plan.cohorts.items():
        if cohort.simulated_from:
            purpose = "for invariant probes" if cohort_name.endswith(COPIES_SUFFIX) else "for the robustness test"
            yield f"Simulated from {cohort.simulated_from}: {len(cohort.scans)} scans {purpose}"
    for task_name in plan.tasks:
        yield _format_task_heading(plan, task_name)
        yield from _indent(_describe_task(planning_result, task_name))


def describe_costs(plan: Plan, encoder_shape: EncoderShape) -> Iterator[str]:
    """Estimate the time on one CPU core and the disk space that a study needs.

    Parameters
    ----------
    plan
        The resolved study.
    encoder_shape
        The dimensions of the 2D encoder.

    Yields
    ------
    str
        One line per stage of the pipeline, and then one for the total.
    """
    all_costs = []
    costs_by_stage: dict[str, list[JobCost]] = {}
    for job in JobGraph(plan).list_jobs():
        if job.stage:
            cost = job.estimate_cost(encoder_shape)
            all_costs.append(cost)
            costs_by_stage.setdefault(job.stage, []).append(cost)
    costs_by_stage["in all"] = all_costs
    for stage, costs in costs_by_stage.items():
        total = JobCost(*np.sum(costs, axis=0))
        yield f"{stage}: {format_duration(total.core_seconds)} and {_format_byte_count(total.disk_bytes)}"


def _format_cohort_heading(cohort_name: str, cohort: CohortPlan) -> str:
    """Format the numbers of a cohort's subjects, of its subjects per fold, and of its scans per modality."""
    subjects = {scan.subject for scan in cohort.scans.values()}
    heading = f"Cohort {cohort_name}: {len(subjects)} subjects"
    if cohort.folds:
        fold_sizes = sorted(Counter(cohort.folds.values()).values())
        heading += f", in folds of {format_truncated_list(fold_sizes, 10)}"
    modality_counts = Counter(scan.modality for scan in cohort.scans.values())
    return f"{heading}; {len(cohort.scans)} scans ({_format_counts(modality_counts)})"


def _describe_cohort(planning_result: PlanningResult, cohort_name: str) -> Iterator[str]:
    """Yield lines about the scans that a cohort excludes, the types of its columns, and how its tables were read."""
    plan = planning_result.plan
    cohort = plan.cohorts[cohort_name]
    if cohort.unsampled_count:
        yield f"{cohort.unsampled_count} more scans are outside `corpus_size`, and are not preprocessed"
    yield from _describe_exclusions(cohort.exclusions, cohort.excluded_subjects)
    for column_type in ("numeric", "categorical"):
        columns = [
            column
            for column, actual_type in cohort.column_types.items()
            if actual_type == column_type and column not in IDENTITY_COLUMNS
        ]
        if columns:
            yield f"{column_type}: {format_truncated_list(columns, 20)}"
    yield from planning_result.cohort_messages[cohort_name]
    if plan.study.cohorts[cohort_name].pool:
        repeated_names = _find_names_in_several_sources(cohort)
        if repeated_names:
            examples = format_truncated_list(repeated_names, 4)
            yield f"{len(repeated_names)} names are in several sources, and count as different people: {examples}"


def _find_names_in_several_sources(pool: CohortPlan) -> list[str]:
    """List the subject names that occur in more than one member of a pool, in sorted order."""
    subjects_by_name: dict[str, set[str]] = {}
    for scan in pool.scans.values():
        if scan.global_subject:
            subjects_by_name.setdefault(scan.global_subject, set()).add(scan.subject)
    return sorted(name for name, subjects in subjects_by_name.items() if len(subjects) > 1)


def _format_task_heading(plan: Plan, task_name: str) -> str:
    """Format a task's kind, target and modalities, and its positive class if it has two classes."""
    settings = plan.study.tasks[task_name]
    task_plan = plan.tasks[task_name]
    modalities = format_truncated_list(task_plan.modalities)
    heading = f"Task {task_name}: {settings.kind} of {settings.target}, from {modalities}"
    if len(task_plan.classes) == 2:
        heading += f"; '{task_plan.classes[1]}' is positive"
    return heading


def _describe_task(planning_result: PlanningResult, task_name: str) -> Iterator[str]:
    """Yield lines about a task's table columns, its cases in each cohort, and its methods."""
    plan = planning_result.plan
    task_plan = plan.tasks[task_name]
    if task_plan.other_class_values:
        yield f"`other` takes: {format_truncated_list(task_plan.other_class_values, 20)}"
    yield from _describe_table_features(planning_result, task_name)
    for source in task_plan.cohorts:
        yield _format_cases_heading(plan, task_name, source)
        yield from _indent(_describe_cases(plan, task_name, source))
    yield f"methods: {_format_methods(plan, task_name)}"
    unsupported_methods = plan.study.list_unsupported_methods(task_name)
    if unsupported_methods:
        yield f"methods that cannot serve it: {format_truncated_list(unsupported_methods, 20)}"


def _describe_table_features(planning_result: PlanningResult, task_name: str) -> Iterator[str]:
    """Yield one line each for a task's confounds, for the columns that it adjusts for, and for each feature table."""
    methods = planning_result.plan.study.methods
    feature_table_methods = [name for name, method in methods.items() if isinstance(method, FeatureTableSettings)]
    for method_name in (CONFOUNDS, ADJUST_METHOD, *feature_table_methods):
        features_json = planning_result.table_files.get(paths.get_table_features_path(task_name, method_name))
        if not features_json:
            continue
        variables = TableFeatures.model_validate_json(features_json).variables
        if method_name in feature_table_methods:
            examples = format_truncated_list((variable.column for variable in variables), 3)
            summary = f"{len(variables)} columns ({examples})"
        elif method_name == ADJUST_METHOD:
            volume_names = planning_result.plan.tasks[task_name].adjusted_volumes
            summary = format_truncated_list([*variables, *(f"{name} from the scan" for name in volume_names)], 20)
        else:
            summary = format_truncated_list(variables, 20)
        yield f"{method_name.removeprefix('+')}: {summary}"


def _format_cases_heading(plan: Plan, task_name: str, source: str) -> str:
    """Format the numbers of a task's subjects and visits in the cohort `source`, and a summary of their labels."""
    cases = plan.tasks[task_name].cohorts[source].cases
    subjects = {case.subject for case in cases}
    label_summary = plan.get_task(task_name).summarise_truths([case.truth for case in cases])
    return f"{source}: {len(subjects)} subjects, {len(cases)} visits{label_summary}"


def _describe_cases(plan: Plan, task_name: str, source: str) -> Iterator[str]:
    """Yield lines about the cases in the cohort `source` that a task excludes or treats specially."""
    cohort_cases = plan.tasks[task_name].cohorts[source]
    group_counts = Counter(case.group for case in cohort_cases.cases if case.group)
    if group_counts:
        yield f"predicted, but not trained on: {_format_counts(group_counts)}"
    yield from _describe_exclusions(cohort_cases.exclusions, cohort_cases.excluded_subjects)
    for warning in cohort_cases.warnings:
        yield f"Warning: {warning}"
    training_cohort = plan.study.tasks[task_name].cohort
    if source != training_cohort:
        subjects = {case.subject for case in cohort_cases.cases}
        repeated_names = sorted(subjects & plan.cohorts[training_cohort].folds.keys())
        if repeated_names:
            examples = format_truncated_list(repeated_names, 4)
            yield f"{len(repeated_names)} have a training subject's name, and count as others: {examples}"


def _format_methods(plan: Plan, task_name: str) -> str:
    """Format the methods that a task compares, as "mvr at P2, P7; confounds"."""
    levels_by_method: dict[str, list[str]] = {}
    for method_name, level in plan.list_candidates(task_name):
        levels_by_method.setdefault(method_name, []).append(level)
    return "; ".join(
        method_name
        if levels in ([NO_LEVEL], [SEGMENTED_LEVEL])
        else f"{method_name} at {format_truncated_list(levels)}"
        for method_name, levels in levels_by_method.items()
    )


def _describe_exclusions(
    exclusions: Mapping[str, Sequence[str]], excluded_subjects: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """Yield a line for each reason in `exclusions`, with the count and examples of the excluded entries.

    An entry is a subject, a visit or a scan. The number of excluded subjects is added if it differs from that count.
    """
    for reason, entries in exclusions.items():
        line = f"{len(entries)} left out with {reason}: {format_truncated_list(entries, 4)}"
        subject_count = len(excluded_subjects.get(reason, []))
        if subject_count != len(entries):
            line += f" (these are visits or scans: {subject_count} subjects are lost)"
        yield line


def _indent(lines: Iterator[str]) -> Iterator[str]:
    """Indent each line by one step."""
    return (INDENT + line for line in lines)


def _format_counts(counts: Mapping[str, int]) -> str:
    """Format counts as "T1w: 12, T2w: 8"."""
    return ", ".join(f"{name}: {count}" for name, count in counts.items())


def _format_byte_count(byte_count: float) -> str:
    """Format a size in MB, or from 1 GB upwards in GB."""
    if byte_count < 1e9:
        return f"{byte_count / 1e6:.0f} MB"
    return f"{byte_count / 1e9:,.1f} GB"
