"""Give each preprocessed volume its quality-control status, and choose the volumes that a reader should look at."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from brainsweep.analysis.inputs import TableRow
from brainsweep.cohorts.plan import Plan
from brainsweep.preprocess.qc.flags import METRIC_LIMITS, find_outliers

STATUS_PENALTIES = {"failed": -10, "flagged": -1, "ok": 0}
ALIGNMENT_METRICS = ("template_correlation", "template_dice", "visit_correlation")
MAX_PICTURE_COUNT = 24
MIN_PICTURE_COUNT = 2  # if nothing is flagged, the poorest alignments are still worth inspecting

VolumeRecords = Mapping[str, Mapping[str, Any]]  # scan → its volume's sidecar, or its `error`


def build_qc_table(plan: Plan, records: Mapping[tuple[str, str], VolumeRecords]) -> pd.DataFrame:
    """Build qc.tsv: the status of each volume, with its quality metrics.

    Parameters
    ----------
    plan
        The resolved study.
    records
        The volumes of each (cohort, level).

    Returns
    -------
    DataFrame
        A row for each volume. Its `status` is `failed`, `flagged` or `ok`. A volume is flagged by its own checks, or
        as an outlier among the volumes of its cohort, level and modality. `flag_count` is the number of its reasons.
    """
    rows: list[TableRow] = []
    for (cohort, level), volume_records in records.items():
        rows += _assess_volumes(plan, cohort, level, volume_records)
    return pd.DataFrame(rows)


def sort_worst_first(qc: pd.DataFrame) -> pd.DataFrame:
    """Sort the rows of qc.tsv by status, poor alignment, number of reasons and correlation with the template.

    The result also has the sort keys as columns, including `template_correlation` if `qc` lacks it.
    """
    min_values = [METRIC_LIMITS[name].minimum for name in ALIGNMENT_METRICS]
    is_misaligned = qc.reindex(columns=ALIGNMENT_METRICS).astype(float).lt(min_values).any(axis=1)
    sort_keys = qc.assign(
        status_penalty=qc.status.map(STATUS_PENALTIES),
        is_aligned=~is_misaligned,
        negative_reason_count=-qc.flag_count,
        template_correlation=qc.get("template_correlation", pd.NA),
    )
    return sort_keys.sort_values(["status_penalty", "is_aligned", "negative_reason_count", "template_correlation"])


def select_worst_volumes(qc: pd.DataFrame) -> pd.DataFrame:
    """Select from qc.tsv the worst volume of each flagged scan, worst first.

    At most `MAX_PICTURE_COUNT` scans are selected. If fewer than `MIN_PICTURE_COUNT` are flagged, the unflagged scans
    with the lowest `template_correlation` are added. Failed volumes are never selected.
    """
    worst = _select_worst_of_each_scan(qc)
    flagged_count = (worst.status == "flagged").sum()
    return worst[: min(MAX_PICTURE_COUNT, max(flagged_count, MIN_PICTURE_COUNT))]


def select_unpictured_volumes(qc: pd.DataFrame) -> pd.DataFrame:
    """Select from qc.tsv the worst volume of each flagged scan that `select_worst_volumes` has no room for."""
    worst = _select_worst_of_each_scan(qc)
    return worst[worst.status == "flagged"][MAX_PICTURE_COUNT:]


def select_example_volumes(qc: pd.DataFrame) -> pd.DataFrame:
    """Select from qc.tsv the volumes of the first scan that has the fewest failures and flags.

    The scan's failed volumes are left out. `qc` must not be empty.
    """
    penalties = qc.status.map(STATUS_PENALTIES).groupby([qc.cohort, qc.scan], sort=False).sum()
    cohort, scan = penalties.idxmax()
    return qc[(qc.cohort == cohort) & (qc.scan == scan) & (qc.status != "failed")]


def _select_worst_of_each_scan(qc: pd.DataFrame) -> pd.DataFrame:
    """Select each scan's worst volume that is flagged or has a `template_correlation`, worst first."""
    ordered = sort_worst_first(qc)
    is_informative = (ordered.status == "flagged") | ordered.template_correlation.notna()
    return ordered[is_informative].drop_duplicates(["cohort", "scan"])


def _assess_volumes(plan: Plan, cohort: str, level: str, records: VolumeRecords) -> Iterator[TableRow]:
    """Yield the rows of qc.tsv for one cohort and level."""
    metrics_by_modality: dict[str, dict[str, Any]] = {}
    for scan, record in records.items():
        if "error" not in record:
            modality = plan.cohorts[cohort].scans[scan].modality
            metrics_by_modality.setdefault(modality, {})[scan] = record["qc"]
    outlier_reasons: dict[str, list[str]] = {}
    for metrics_by_scan in metrics_by_modality.values():
        outlier_reasons |= find_outliers(metrics_by_scan)

    for scan, record in records.items():
        if "error" in record:
            reasons = [record["error"]]
            status = "failed"
        else:
            reasons = record["flags"] + outlier_reasons.get(scan, [])
            status = "flagged" if reasons else "ok"
        row = {"cohort": cohort, "scan": scan, "level": level, "status": status, "reason": "; ".join(reasons)}
        yield row | {"flag_count": len(reasons)} | record.get("qc", {})
