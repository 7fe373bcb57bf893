"""Writing the table of the regional volumes that a study has measured."""

from collections.abc import Iterator
from typing import Any

from brainsweep.analysis.quality import build_qc_table
from brainsweep.cohorts.plan import Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.regions import VOLUME_NAMES
from brainsweep.execution.readers.manifests import read_scan_records
from brainsweep.utils import paths
from brainsweep.utils.files import write_tsv

LEADING_COLUMNS = ("cohort", "subject", "session", "scan", "qc")


def write_regional_volumes(plan: Plan) -> None:
    """Write regional_volumes.tsv: a row for each segmented scan of the real cohorts, with its volumes in ml.

    `qc` is the scan's status in qc.tsv, and a scan that failed has no volumes. If the study segments nothing, the file
    has only its header, so that none remains from an earlier study.
    """
    rows = [
        row
        for cohort_name, cohort in plan.unsimulated_cohorts.items()
        if SEGMENTED_LEVEL in cohort.levels
        for row in _iterate_cohort_rows(plan, cohort_name)
    ]
    write_tsv(paths.REGIONAL_VOLUMES_PATH, rows, [*LEADING_COLUMNS, *VOLUME_NAMES])


def _iterate_cohort_rows(plan: Plan, cohort_name: str) -> Iterator[dict[str, Any]]:
    """Yield the row of each segmented scan of one cohort."""
    records = read_scan_records(plan, cohort_name, SEGMENTED_LEVEL)
    for qc_row in build_qc_table(plan, {(cohort_name, SEGMENTED_LEVEL): records}).to_dict("records"):
        scan = plan.cohorts[cohort_name].scans[qc_row["scan"]]
        identity = [cohort_name, scan.subject, scan.session, scan.name, qc_row["status"]]
        yield dict(zip(LEADING_COLUMNS, identity, strict=True)) | records[scan.name].get("volumes_ml", {})
