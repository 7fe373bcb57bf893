"""The commands that the report gives for a recommended model."""

import shlex

import pytest

from brainsweep.analysis.inputs import SavedModelInputs
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.report.commands import list_model_commands
from brainsweep.tasks.factory import create_task
from tests.analysis.support import AGE_TASK

MODEL = "results/models/age/ensemble/P7/linear"
INPUTS = SavedModelInputs(modalities=["T1w"], columns=[], writes_masks=False, calls_user_code=False)


def list_commands(task=AGE_TASK, external=(), **changes):
    return list_model_commands(task, {"task": "age", "model": MODEL}, INPUTS._replace(**changes), external)


@pytest.mark.parametrize(
    ("changes", "expected_arguments"),
    [
        ({}, ["new/*.nii.gz"]),
        ({"columns": ["sex"]}, ["--table", "new.tsv"]),
        ({"modalities": ["T2 $star", "T1w"]}, ["new/T2 $star.nii.gz", "new/T1w.nii.gz"]),
        ({"calls_user_code": True}, ["new/*.nii.gz", "--trust-code"]),
    ],
)
def test_predict_command_has_the_arguments_that_the_model_needs(changes, expected_arguments):
    actual = shlex.split(list_commands(**changes)[0].text)
    assert actual == ["brainsweep", "predict", MODEL, *expected_arguments, ">", "predictions.tsv"]


def test_segmentation_needs_an_output_directory_and_cannot_be_adapted():
    (actual,) = list_commands(create_task(SegmentationSettings(cohort="main", target="mask")), writes_masks=True)
    assert "--out masks" in actual.text


def test_adapt_command_names_its_columns_and_where_adapting_helped():
    helps_by_cohort = {"a": True, "b": False, "c": None}
    external = [{"cohort": cohort, "adapting_helps": helps} for cohort, helps in helps_by_cohort.items()]
    _, actual = list_commands(external=external, columns=["sex"])
    assert actual.text == f"brainsweep adapt {MODEL} --table local.tsv --out age-adapted"
    assert actual.description.endswith("subject, age, image and sex (this helped on a, and did not clearly help on b)")
