"""Tests of the scans that a table's rows give."""

from pathlib import Path

from tests.cohorts.support import AGE_TASK, CLEAN_TABLE, VISITS_TABLE, resolve_table


def test_file_signature_depends_on_path_when_size_and_times_are_equal():
    Path("twin.nii").hardlink_to("scan.nii")
    scans = resolve_table(CLEAN_TABLE.replace("001,scan", "001,twin")).plan.cohorts["a"].scans
    assert scans["000_T1w"].file_signature == scans["002_T1w"].file_signature
    assert scans["001_T1w"].file_signature != scans["002_T1w"].file_signature


def test_t1_scan_anchors_other_modalities_of_its_visit():
    scans = resolve_table(VISITS_TABLE, tasks={"age": AGE_TASK}).plan.cohorts["a"].scans
    assert scans["s1_v2_FLAIR"].anchor == "s1_v2_T1w"
    assert scans["s1_v2_T1w"].anchor is None
