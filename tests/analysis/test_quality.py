"""The order in which the report lists and pictures the volumes."""

import pandas as pd

from brainsweep.analysis.quality import (
    MAX_PICTURE_COUNT,
    select_unpictured_volumes,
    select_worst_volumes,
    sort_worst_first,
)


def create_qc_table(rows):
    return pd.DataFrame({"cohort": "main", "level": "P7", "status": "flagged", "flag_count": 1} | row for row in rows)


def test_order_follows_the_metrics_and_not_the_wording_of_the_reasons():
    qc = create_qc_table(
        [
            {"scan": "worded", "reason": "poorly; poorly; poorly", "template_correlation": 0.8},
            {"scan": "twice", "reason": "", "flag_count": 2, "template_correlation": 0.9},
            {"scan": "misaligned", "reason": "", "template_correlation": 0.85, "template_dice": 0.5},
            {"scan": "fine", "reason": "", "status": "ok", "flag_count": 0, "template_correlation": 0.6},
            {"scan": "unreadable", "reason": "", "status": "failed"},
        ]
    )
    assert sort_worst_first(qc).scan.tolist() == ["unreadable", "misaligned", "twice", "worded", "fine"]


def test_every_flagged_scan_is_pictured_or_listed_once():
    scans = [f"s{index}" for index in range(MAX_PICTURE_COUNT + 3)]
    qc = create_qc_table({"scan": scan, "level": level} for scan in scans for level in ("P1", "P2"))
    unpictured_scans = select_unpictured_volumes(qc).scan.tolist()
    assert len(unpictured_scans) == 3
    assert sorted([*select_worst_volumes(qc).scan, *unpictured_scans]) == sorted(scans)
