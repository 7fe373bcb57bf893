"""The cost that is charged for a level."""

import pandas as pd

from brainsweep.analysis.cost import correct_native_cost_ratios
from brainsweep.analysis.metrics import MACRO_TASK
from brainsweep.config.study import Study

LESION_TASK = {"cohort": "a", "target": "mask", "kind": "segmentation"}
AGE_TASK = {"cohort": "a", "target": "age", "kind": "regression"}


def create_study(tasks):
    methods = {"mae": {}, "only-lesions": {"kind": "mae", "tasks": ["lesion"]}}
    return Study.model_validate({"cohorts": {"a": {"table": "a.csv"}}, "tasks": tasks, "methods": methods})


def test_levels_cost_the_same_for_a_task_that_reads_native_images():
    study = create_study({"lesion": LESION_TASK, "age": AGE_TASK})
    by_task = pd.DataFrame({"task": ["lesion", "age", MACRO_TASK], "method": "(either)", "cost_ratio": 13.0}, [0] * 3)
    assert correct_native_cost_ratios(by_task, study).cost_ratio.tolist() == [1, 13, 1]
    by_method = pd.DataFrame({"method": ["mae", "only-lesions"], "cost_ratio": 13.0})
    assert correct_native_cost_ratios(by_method, study).cost_ratio.tolist() == [13, 1]


def test_segmentation_of_preprocessed_volumes_keeps_the_cost_ratio_of_its_levels():
    study = create_study({"lesion": LESION_TASK, "aligned": LESION_TASK | {"input": "levels"}})
    table = pd.DataFrame({"task": ["lesion", "aligned", MACRO_TASK], "method": "mae", "cost_ratio": 13.0})
    assert correct_native_cost_ratios(table, study).cost_ratio.tolist() == [1, 13, 13]
