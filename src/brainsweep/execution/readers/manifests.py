"""Reading the preprocessing manifests: which scans are usable, and why the others failed.

A manifest holds one record per scan of a batch. A record is the volume's sidecar, or `{"error": cause}`. Its `key` is
the volume's cache key, and its `voxels` is a digest of the raw scan's voxel data. At `SEGMENTED_LEVEL`, only the scans
that are segmentable have a record.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from brainsweep.cohorts.plan import Case, Plan
from brainsweep.utils import paths
from brainsweep.utils.errors import UpstreamFailureError, UserError
from brainsweep.utils.files import read_json

ScanRecords = dict[str, dict[str, Any]]  # by scan name


def read_scan_records(plan: Plan, cohort: str, level: str, batches: Iterable[int] | None = None) -> ScanRecords:
    """Read the preprocessing records of a cohort's scans.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, level
        The cohort, and a level at which it was preprocessed.
    batches
        The batches to read. By default, all.

    Returns
    -------
    dict
        The record of each scan, sorted by scan name.
    """
    if batches is None:
        batches = plan.cohorts[cohort].batches
    records: ScanRecords = {}
    for batch in batches:
        records |= read_json(paths.get_preprocess_manifest_path(cohort, level, batch))
    return dict(sorted(records.items()))


def get_failures(records: ScanRecords) -> dict[str, str]:
    """Return the error message of each scan in `records` that failed."""
    return {scan: record["error"] for scan, record in records.items() if "error" in record}


def drop_failures(records: ScanRecords) -> ScanRecords:
    """Return the records of the scans that were preprocessed successfully."""
    return {scan: record for scan, record in records.items() if "error" not in record}


def read_volume_keys(plan: Plan, cohort: str, level: str, batches: Iterable[int]) -> dict[str, str]:
    """Read the cache key of each volume that `read_usable_records` gives, by scan name."""
    return {scan: record["key"] for scan, record in read_usable_records(plan, cohort, level, batches).items()}


def read_usable_records(plan: Plan, cohort: str, level: str, batches: Iterable[int] | None = None) -> ScanRecords:
    """Read the records of the volumes that a job may use.

    A scan that failed only at another level is included, although `read_excluded_scans` may list it.

    Parameters
    ----------
    plan, cohort, level, batches
        As for `read_scan_records`.

    Returns
    -------
    dict
        The record of each scan that was preprocessed successfully.

    Raises
    ------
    UpstreamFailureError
        If a scan failed and the study has `on_failure: stop`, or if two subjects have identical scans. Neither applies
        to a simulated cohort.
    """
    records = read_scan_records(plan, cohort, level, batches)
    if not plan.cohorts[cohort].simulated_from:
        failures = get_failures(records)
        if failures and plan.study.on_failure == "stop":
            raise UpstreamFailureError(f"This job needs {', '.join(failures)}, which failed at {level}.")
        require_distinct_scans(plan, {cohort: records})
    return drop_failures(records)


def read_excluded_scans(plan: Plan, cohort: str) -> set[str]:
    """Read the names of the cohort's scans that `on_failure: exclude` removes, because they failed at some level."""
    if plan.study.on_failure != "exclude":
        return set()
    return set(read_json(paths.SCREENED_PATH)[cohort])


def list_usable_cases(plan: Plan, task: str, source: str) -> list[Case]:
    """List a task's cases in one cohort, without those that have an excluded scan.

    The list includes the cases outside the task's `train_on`, which are predicted but not scored.

    Parameters
    ----------
    plan
        The run's plan.
    task
        The task's name.
    source
        The task's training cohort, or one of its external cohorts.

    Returns
    -------
    list of Case

    Raises
    ------
    UserError
        If no case is left.
    """
    excluded_scans = read_excluded_scans(plan, source)
    cases = [case for case in plan.tasks[task].cohorts[source].cases if excluded_scans.isdisjoint(case.scans)]
    if not cases:
        raise UserError(f"Every scan that task '{task}' uses in the cohort '{source}' failed. See {paths.QC_PATH}.")
    return cases


def validate_distinct_scans(plan: Plan, records_by_cohort: Mapping[str, ScanRecords]) -> None:
    """Verify that no image could be both trained and tested on.

    Parameters
    ----------
    plan
        The run's plan.
    records_by_cohort
        The records of the training cohort first, and then those of its external cohorts.

    Raises
    ------
    UserError
        If two subjects of the training cohort have identical voxel data, or an external scan is identical to a scan of
        the training cohort.
    """
    training_cohort = next(iter(records_by_cohort))
    training_scans = plan.cohorts[training_cohort].scans
    first_scan_by_voxels: dict[str, str] = {}
    for scan, record in drop_failures(records_by_cohort[training_cohort]).items():
        first_scan_by_voxels.setdefault(record["voxels"], scan)

    for cohort, records in records_by_cohort.items():
        original_by_copy = {}
        for scan, record in drop_failures(records).items():
            original = first_scan_by_voxels.get(record["voxels"])
            if original is None:
                continue
            if cohort != training_cohort or training_scans[scan].subject != training_scans[original].subject:
                original_by_copy[scan] = original

        if original_by_copy:
            pairs = "\n".join(
                f"  {copy} of '{cohort}' = {original} of '{training_cohort}'"
                for copy, original in original_by_copy.items()
            )
            exclude_setting = format_exclude_setting(plan, cohort, original_by_copy)
            raise UserError(
                f"Identical voxel data stands under different subjects, which would inflate the scores.\n{pairs}\n"
                f"Correct the table, or add this to the cohort '{cohort}':\n{exclude_setting}"
            )


def require_distinct_scans(plan: Plan, records_by_cohort: Mapping[str, ScanRecords]) -> None:
    """Run `validate_distinct_scans`, but raise UpstreamFailureError, since the validation job reports the fault."""
    try:
        validate_distinct_scans(plan, records_by_cohort)
    except UserError as error:
        raise UpstreamFailureError(f"This job's scans include copies of each other. {error}") from error


def format_exclude_setting(plan: Plan, cohort: str, scans: Iterable[str]) -> str:
    """Format the line of YAML that excludes `scans` from a cohort, in addition to those that it already excludes."""
    excluded_scans = [*plan.study.cohorts[cohort].exclude, *scans]
    return f"  exclude: {json.dumps(excluded_scans, ensure_ascii=False)}"
