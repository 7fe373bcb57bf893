"""The methods text's clauses on scans and models, for planned studies with hand-written results.

`tests/workflow/test_option_pairs.py` checks the clauses on the statistics, in studies that really run.
"""

from collections import Counter, defaultdict
from contextlib import chdir
from types import SimpleNamespace

import pytest
import yaml

from benchmarks.table_studies import DEFAULT_OPTIONS, write_study
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.loading import load_study
from brainsweep.report.methods_text import compose_methods_text
from tests.table_studies import create_cohort

VOXELS = {"voxels": {}}
STACK = {"a": {"kind": "voxels"}, "b": {"kind": "tissue"}, "ensemble": {"methods": ["a", "b"]}}
RECOMMENDATION = {"task": "task", "method": "voxels", "level": "P7", "probe": "linear", "margin": 0.02, "best_score": 1}
RECOMMENDATION |= {"choices": 3, "sites": 1, "subjects": 30, "clusters": 30, "sampling_units": 30}


def compose_text(directory, tables=None, status_counts=None, task="two classes", **study_changes):
    """Plan a study of one task, and compose its methods text as if the task had the rows in `tables`."""
    study_path = write_study(directory, {"main": create_cohort(subject_count=30)}, DEFAULT_OPTIONS | {"task": task})
    settings = yaml.safe_load(study_path.read_text()) | {"levels": ["P7"], "methods": VOXELS} | study_changes
    study_path.write_text(yaml.safe_dump(settings))
    with chdir(directory):
        plan = resolve_study(load_study([study_path])).plan

    counts = SimpleNamespace(subject_count=30, visit_count=30)
    section = SimpleNamespace(
        name="task",
        task=plan.get_task("task"),
        tables=defaultdict(list, {"recommendations": [RECOMMENDATION]} | (tables or {})),
        recommendation=RECOMMENDATION,
        cohorts=[SimpleNamespace(name="main", counts=counts, infeasible_results=[])],
        fold_count=3,
        repeat_count=1,
        thresholds=[],
    )
    return " ".join(compose_methods_text(plan, "1.0", "", Counter(status_counts or {"ok": 30}), [section]).paragraphs)


def create_robustness_rows(*methods):
    return {"robustness": [{"task": "task", "method": name, "level": "P7", "change": "noise"} for name in methods]}


@pytest.mark.parametrize(
    ("options", "expected_phrases", "absent_phrases"),
    [
        (
            {},
            ["best balanced accuracy", "half their usual resolution", "logistic regression", "None of the 30 volumes"],
            ["0.5 for", "fixed at", "confound", "invariant", "robustness", "verdict", "sites", "segmented", "ridge"],
        ),
        (
            {"methods": STACK, "robustness": {"scans": 2}, "tables": create_robustness_rows("ensemble", "a")},
            ["fixed at 0.5 for ensemble, and for any other", "at least 20 % less", "also by more than 0.05"],
            ["scored better and moved less", "head's size"],
        ),
        (
            {"robustness": {"scans": 2}, "tables": create_robustness_rows("voxels"), "task": "regression"},
            ["was unsteady if", "ridge regression"],
            ["member of an ensemble", "classifier", "threshold", "logistic"],
        ),
        ({"methods": {"ensemble": {}}}, ["also fitted without the head's size and shape", "0.5 for ensemble"], []),
        ({"task": "three classes"}, ["the class with the highest score", "multinomial"], ["threshold"]),
        ({"task": "survival"}, ["Cox model"], ["logistic", "ridge regression", "Classes"]),
        (
            {"methods": {"features": {"table": "features.csv"}}, "probes": ["knn"]},
            ["nearest neighbours"],
            ["linear probe was", "L2-regularised"],
        ),
        ({"methods": {"voxels": {"invariant": True}}}, ["invariant to the scanner", "and brain mask ("], []),
        (
            {"methods": {"voxels": {"invariant": True}}, "levels": ["P0", "P2"]},
            ["invariant to the scanner", "at P0, of the scan's own voxel size"],
            ["brain mask", "deepbet", "template", "PyTorch implementation"],
        ),
        ({"preprocessing": {"brain": "deepbet"}}, ["used deepbet"], ["half their usual resolution"]),
        ({"status_counts": {"ok": 27, "flagged": 2, "failed": 1}}, ["(2 of 30 volumes)", "1 volume failed"], ["None"]),
        ({"methods": {"regions": {}}}, ["segmented into 103 regions", "regions were implausible"], ["adjusted"]),
    ],
)
def test_each_clause_is_present_exactly_when_it_applies(tmp_path, options, expected_phrases, absent_phrases):
    actual = compose_text(tmp_path, **options)
    assert [phrase for phrase in expected_phrases if phrase not in actual] == []
    assert [phrase for phrase in absent_phrases if phrase in actual] == []
