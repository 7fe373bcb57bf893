"""Read the records of all preprocessed volumes, and write qc.tsv and cost.tsv from them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from brainsweep.analysis.cost import build_cost_table
from brainsweep.analysis.quality import build_qc_table
from brainsweep.cohorts.plan import Plan
from brainsweep.execution.jobs.reports import SummariseQc
from brainsweep.execution.readers.manifests import drop_failures, read_scan_records
from brainsweep.report.tables import COST_COLUMNS, QC_COLUMNS, write_table
from brainsweep.utils import paths


@dataclass(frozen=True)
class VolumeSummary:
    """What preprocessing recorded of the real cohorts' volumes.

    Attributes
    ----------
    sidecars
        The sidecar of each volume that did not fail, by (cohort, level, scan).
    qc, cost
        The rows of qc.tsv and cost.tsv.
    """

    sidecars: dict[tuple[str, str, str], dict[str, Any]]
    qc: pd.DataFrame
    cost: pd.DataFrame


def summarise_qc(job: SummariseQc) -> None:
    """Write qc.tsv and cost.tsv."""
    volumes = load_volume_summary(job.plan)
    write_table(paths.QC_PATH, volumes.qc, QC_COLUMNS)
    write_table(paths.COST_PATH, volumes.cost, COST_COLUMNS)


def load_volume_summary(plan: Plan) -> VolumeSummary:
    """Read the manifests of every real cohort at every level, and tabulate the volumes' quality and cost.

    A *real* cohort is any but the simulated-scanner copies of another, so it may be synthetic.
    """
    records = {}
    sidecars = {}
    for cohort_name, cohort in plan.unsimulated_cohorts.items():
        for level in cohort.levels:
            records[cohort_name, level] = read_scan_records(plan, cohort_name, level)
            for scan, sidecar in drop_failures(records[cohort_name, level]).items():
                sidecars[cohort_name, level, scan] = sidecar
    cost = build_cost_table(pd.DataFrame(sidecars.values()), plan.preprocessed_levels)
    return VolumeSummary(sidecars, build_qc_table(plan, records), cost)
