"""Planning the segmentation into regions, for the method `regions` and for a task's `adjust`."""

from collections import Counter
from pathlib import Path

import pytest
from pydantic import ValidationError

from brainsweep.cli.plan_summary import describe_plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.methods.base import EncoderShape
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.preprocessing import SEGMENTATION_SECONDS, SegmentBatch
from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, CLEAN_TABLE, VISITS_TABLE, add_column, resolve_table

ALIGNED_SCAN_NAME = "sub-1_space-MNI152NLin2009aSym_T1w.nii"
ADJUSTED_TASKS = {"age": AGE_TASK | {"adjust": ["total-brain", "sex"]}}


def list_segmentation_jobs(plan):
    return [job for job in JobGraph(plan).list_jobs() if isinstance(job, SegmentBatch)]


def count_segmented_scans(plan):
    return Counter(job.cohort for job in list_segmentation_jobs(plan) for _ in job.scans)


def test_each_scan_is_segmented_once_for_all_levels_methods_and_tasks():
    methods = {
        "regions": {},
        "hippocampi": {"kind": "regions", "volumes": ["Left-Hippocampus", "Right-Hippocampus"]},
        "tissue": {},
        "ensemble": {"methods": ["regions", "tissue"], "invariant": False},
    }
    plan = resolve_table(levels=["P2", "P7"], methods=methods, robustness={"scans": 0}).plan
    assert plan.method_levels["regions"] == [SEGMENTED_LEVEL]
    assert plan.method_levels["ensemble"] == ["P2", "P7"]
    assert plan.list_input_levels("age", "regions", SEGMENTED_LEVEL) == [SEGMENTED_LEVEL]
    assert plan.list_input_levels("age", "ensemble", "P7") == [SEGMENTED_LEVEL, "P7"]
    seconds = sum(job.estimate_cost(EncoderShape()).core_seconds for job in list_segmentation_jobs(plan))
    assert seconds == 12 * SEGMENTATION_SECONDS


def test_segmentation_does_not_depend_on_the_preprocessing_settings():
    keys = []
    for settings in ({}, {"levels": ["P2"], "preprocessing": {"size": 96, "spacing": 2}}):
        plan = resolve_table(methods=["regions"], **settings).plan
        keys.append([JobGraph(plan).get_key(job) for job in list_segmentation_jobs(plan)])
    assert keys[0] == keys[1] != []


def test_only_cohorts_whose_volumes_are_read_are_segmented():
    assert count_segmented_scans(resolve_table(methods=["tissue"]).plan) == {}
    plan = resolve_table(external=CLEAN_TABLE, methods=["regions"], robustness={"scans": 2}).plan
    assert count_segmented_scans(plan) == {"a": 12, "a+trials": 6}


def test_study_without_tasks_segments_every_cohort():
    assert count_segmented_scans(resolve_table(tasks={}, methods=["regions"]).plan) == {"a": 12}


def test_adjusted_volume_is_measured_for_every_method_but_the_covariates():
    methods = {"tissue": {}, "covariates": {"columns": ["sex"]}}
    result = resolve_table(tasks=ADJUSTED_TASKS, methods=methods, robustness={"scans": 0})
    assert result.plan.tasks["age"].adjusted_volumes == ["Total-Brain"]
    assert result.plan.list_input_levels("age", "tissue", "P7") == ["P7", SEGMENTED_LEVEL]
    assert result.plan.list_input_levels("age", "covariates", "none") == []
    assert count_segmented_scans(result.plan) == {"a": 12}
    assert "  adjust: sex as 2 categories, Total-Brain from the scan" in describe_plan(result)


def test_table_column_with_the_name_of_a_volume_is_used_with_a_warning():
    result = resolve_table(add_column("Total-Brain", range(1000, 1012)), tasks=ADJUSTED_TASKS, methods=["tissue"])
    assert count_segmented_scans(result.plan) == {}
    assert any("'Total-Brain' in `adjust` is ambiguous" in line for line in describe_plan(result))


def test_visit_with_several_modalities_is_segmented_in_its_t1_scan():
    tasks = {"age": AGE_TASK | {"modalities": ["FLAIR"]}}
    plan = resolve_table(VISITS_TABLE, tasks=tasks, methods=["regions"]).plan
    assert {scan.modality for job in list_segmentation_jobs(plan) for scan in job.scans} == {"T1w"}


@pytest.mark.parametrize(
    ("table", "task", "method", "expected"),
    [
        (add_column("modality", ["T2w"] * 12), {}, {}, "measured in a T1 scan.*12 visits have none"),
        (add_column("modality", ["T1map"] * 12), {}, {}, "measured in a T1 scan.*12 visits have none"),
        (CLEAN_TABLE.replace("scan.nii", ALIGNED_SCAN_NAME), {}, {}, "in a template's space"),
        (CLEAN_TABLE, {"adjust": ["Total-Brian"]}, {}, "total-brain"),
        (CLEAN_TABLE, {"confounds": ["Total-Brain"]}, {}, "Only `adjust` and the method `regions`"),
        (CLEAN_TABLE, {"adjust": ["CSF"]}, {"volumes": ["CSF"]}, "leaves it no features"),
        (CLEAN_TABLE, {}, {"levels": ["P7"]}, "Remove its `levels`"),
        (CLEAN_TABLE, {}, {"volumes": ["Hippocampus"]}, "'Hippocampus' is not a volume.*-Hippocampus"),
    ],
)
def test_unusable_settings_are_rejected(table, task, method, expected):
    Path(ALIGNED_SCAN_NAME).touch()
    with pytest.raises((UserError, ValidationError), match=expected):
        resolve_table(table, tasks={"age": AGE_TASK | task}, methods={"regions": method})
