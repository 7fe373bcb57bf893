"""Checking all scans at all levels together, and recording those that every level must exclude."""

from brainsweep.cohorts.plan import Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.execution.jobs.preprocessing import ValidateScans
from brainsweep.execution.readers.manifests import (
    format_exclude_setting,
    get_failures,
    read_scan_records,
    validate_distinct_scans,
)
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_json

type FailuresByCohort = dict[str, dict[str, str]]  # cohort → scan → error message


def validate_scans(job: ValidateScans) -> None:
    """Write a manifest of each real cohort's failed scans, each with its error at the first level where it failed.

    Raises
    ------
    UserError
        If different subjects have identical scans, or if a scan failed and the study has `on_failure: stop`.
    """
    plan = job.plan
    failures: FailuresByCohort = {name: {} for name in plan.unsimulated_cohorts}
    for level in plan.preprocessed_levels:
        records = {
            name: read_scan_records(plan, name, cohort.get_available_level(level))
            for name, cohort in plan.unsimulated_cohorts.items()
        }
        for name in plan.unsimulated_cohorts:
            failures[name] = get_failures(records[name]) | failures[name]
            compared_cohorts = plan.study.list_scored_cohorts(name) or [name]
            validate_distinct_scans(plan, {cohort: records[cohort] for cohort in compared_cohorts})

    if plan.study.on_failure == "stop" and any(failures.values()):
        raise UserError(_format_failures(plan, failures))
    for name, cohort in plan.unsimulated_cohorts.items():
        if SEGMENTED_LEVEL in cohort.levels:
            failures[name] = _find_scans_without_regions(plan, name) | failures[name]
    write_json(job.get_output_path(), failures)


def _find_scans_without_regions(plan: Plan, cohort: str) -> dict[str, str]:
    """Return an error message for each scan whose anchor could not be segmented, so that its visit has no volumes."""
    failed_anchors = get_failures(read_scan_records(plan, cohort, SEGMENTED_LEVEL))
    return {
        name: f"its regional volumes are those of {scan.anchor}, which failed"
        for name, scan in plan.cohorts[cohort].scans.items()
        if scan.anchor in failed_anchors
    }


def _format_failures(plan: Plan, failures: FailuresByCohort) -> str:
    """Format the error message that lists the failed scans, with the settings that would exclude them."""
    lines = ["Some scans failed. All the others are done, and are kept."]
    for cohort, errors_by_scan in failures.items():
        if errors_by_scan:
            lines += [f"  {scan}: {error}" for scan, error in errors_by_scan.items()]
            lines.append(f"Replace them, or add this to the cohort '{cohort}':")
            lines.append(format_exclude_setting(plan, cohort, errors_by_scan))
    lines.append(f"Or set `on_failure: exclude` to go on without them. {paths.QC_PATH} lists every scan.")
    return "\n".join(lines)
