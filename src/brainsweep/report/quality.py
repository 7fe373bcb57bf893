"""Assemble the page's section on quality, and its warnings about the scans."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from brainsweep.analysis.quality import (
    select_example_volumes,
    select_unpictured_volumes,
    select_worst_volumes,
    sort_worst_first,
)
from brainsweep.cohorts.plan import Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.levels import get_steps, uses_template
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.template import get_template_mask
from brainsweep.report.figures import encode_data_uri
from brainsweep.report.pictures import render_volume
from brainsweep.report.region_pictures import render_regions
from brainsweep.report.tables import Record, convert_to_records
from brainsweep.utils import hardware

MAX_LISTED_VOLUMES = 200

VolumeLoader = Callable[[str, str, str], Image]  # takes the cohort, the level and the scan
VolumeLocator = Callable[[str, str, str], Path]  # likewise
ScanLoader = Callable[[str, str], Image]  # takes the cohort and the scan


class PriorProcessing(NamedTuple):
    """A state in which a scan may arrive, and the `step` that then has nothing to do, by name and in words."""

    state: str
    step: str
    step_description: str


PRIOR_PROCESSING_BY_COLUMN = {
    "arrived_stripped": PriorProcessing("without a skull", "brain", "brain extraction"),
    "arrived_aligned": PriorProcessing("already in the template's pose", "affine", "alignment"),
}


@dataclass(frozen=True)
class QualitySection:
    """What the page shows of quality control.

    Attributes
    ----------
    status_counts
        The number of volumes that are `ok`, `flagged` and `failed`.
    caveats
        What limits the comparison of levels, or the search for duplicate subjects.
    listed_volumes, unlisted_count
        The first rows of qc.tsv that are not `ok`, worst first, and the number of the others.
    worst_volumes, example_volumes
        The rows to inspect, and those of one good scan at every level. Each has a `picture`, and `is_outlined` says
        whether that shows the template's brain.
    unpictured_volumes
        The worst row of each flagged scan that has no picture, worst first, with the volume's `path`.
    """

    status_counts: Counter[str]
    caveats: list[str]
    listed_volumes: list[Record]
    unlisted_count: int
    worst_volumes: list[Record]
    example_volumes: list[Record]
    unpictured_volumes: list[Record]


def build_quality_section(
    plan: Plan, qc: pd.DataFrame, load_volume: VolumeLoader, load_scan: ScanLoader, get_volume_path: VolumeLocator
) -> QualitySection:
    """Assemble the section on quality.

    Parameters
    ----------
    plan
        The resolved study.
    qc
        The rows of qc.tsv.
    load_volume
        Called for each volume that is pictured.
    load_scan
        Called for each raw scan whose regions are pictured.
    get_volume_path
        Called for each flagged volume that has no picture.

    Returns
    -------
    QualitySection
        What the template needs.
    """
    worst_first = sort_worst_first(qc)
    problems = worst_first[worst_first.status != "ok"]
    unpictured_volumes = convert_to_records(select_unpictured_volumes(qc))
    for row in unpictured_volumes:
        row["path"] = get_volume_path(row["cohort"], row["level"], row["scan"]).as_posix()
    return QualitySection(
        status_counts=Counter(qc.status),
        caveats=describe_prior_processing(plan, qc) + _describe_unsearched_cohorts(plan),
        listed_volumes=convert_to_records(problems[:MAX_LISTED_VOLUMES]),
        unlisted_count=max(0, len(problems) - MAX_LISTED_VOLUMES),
        worst_volumes=_add_pictures(plan, select_worst_volumes(qc), load_volume, load_scan),
        example_volumes=_add_pictures(plan, select_example_volumes(qc), load_volume, load_scan),
        unpictured_volumes=unpictured_volumes,
    )


def describe_prior_processing(plan: Plan, qc: pd.DataFrame) -> list[str]:
    """Say which cohorts' scans arrived with a step already done, if the study compares levels with and without it."""
    sentences = []
    for column in qc.columns.intersection(PRIOR_PROCESSING_BY_COLUMN):
        processing = PRIOR_PROCESSING_BY_COLUMN[column]
        levels = [level for level in plan.study.levels if processing.step in get_steps(level)]
        if not 0 < len(levels) < len(plan.study.levels):
            continue
        for cohort, scan_count in qc[qc[column].eq(True)].groupby("cohort").scan.nunique().items():
            sentences.append(
                f"In {cohort}, {scan_count} of {len(plan.cohorts[cohort].scans)} scans arrived {processing.state}. "
                f"On them, the levels with {processing.step_description} ({', '.join(levels)}) cannot show what that "
                "step is worth."
            )
    return sentences


def list_scan_warnings(plan: Plan, quality: QualitySection, qc_path: Path) -> list[str]:
    """List the warnings about the scans that answer.txt ends with. They refer the reader to `qc_path`."""
    warnings = []
    if any(cohort.synthetic for cohort in plan.study.cohorts.values()):
        warnings.append("Synthetic heads show that the pipeline works, and say nothing about real brains.")
    counts = quality.status_counts
    if counts["failed"] or counts["flagged"]:
        warnings.append(
            f"Of the volumes, {counts['failed']} failed and {counts['flagged']} are flagged: see {qc_path}."
        )
    return warnings + quality.caveats


def _describe_unsearched_cohorts(plan: Plan) -> list[str]:
    """Say which real cohorts were not searched for one person under two names."""
    unsimulated_cohorts = [name for name in plan.study.evaluated_cohorts if not plan.study.cohorts[name].synthetic]
    unsearched = [name for name in unsimulated_cohorts if name not in plan.fingerprinted_cohorts]
    if not unsearched:
        return []
    return [
        f"Rescans were not searched for in {', '.join(unsearched)}, since that needs an aligned level (P5, P6 or P7). "
        "One person under two names would make the scores optimistic. Only identical images were looked for."
    ]


def _add_pictures(plan: Plan, volumes: pd.DataFrame, load_volume: VolumeLoader, load_scan: ScanLoader) -> list[Record]:
    """Add a picture to each row of qc.tsv in `volumes`, with the template's brain outlined at an aligned level.

    A label map is drawn on its raw scan. The result is a list of records, which also have `is_outlined`.
    """
    rows = convert_to_records(volumes)
    for row in rows:
        row["is_outlined"] = uses_template(row["level"])
        volume = load_volume(row["cohort"], row["level"], row["scan"])
        if row["level"] == SEGMENTED_LEVEL:
            jpeg = render_regions(load_scan(row["cohort"], row["scan"]), volume)
            row["picture"] = encode_data_uri(jpeg, "image/jpeg")
        else:
            outline = hardware.to_numpy(get_template_mask(plan.study.preprocessing)) if row["is_outlined"] else None
            row["picture"] = render_volume(volume, outline)
    return rows
