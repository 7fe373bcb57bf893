"""Tests of the names that `brainsweep` exports, on the results of one small study."""

import doctest
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import brainsweep
from tests.studies import SmallStudy, get_modification_times

UNUSUAL_SUBJECTS = ["007", "=1+1", "NA"]  # pandas or a spreadsheet would not keep these as text


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_dinov3):
    study = SmallStudy(tmp_path_factory.mktemp("api"), tiny_dinov3)
    study.settings["methods"] |= {"voxels": {"spacing": 24}, "tokens": {"slabs": 2}}
    study.settings["methods"]["mvr"]["samples"] = None
    for row, subject in zip(study.tables["main"], UNUSUAL_SUBJECTS, strict=False):
        row["subject"] = subject
    study.run_in_process(study.directory)
    return study


@pytest.fixture(scope="module")
def scan_paths(study):
    """Return the path of each scan, indexed by subject."""
    return pd.Series({row["subject"]: study.directory / row["image"] for row in study.tables["main"]})


@pytest.fixture(scope="module")
def results(study):
    return brainsweep.Results(study.directory / "results")


def create_transformer(study, method):
    """Create a ScanFeatures with the study's settings for `method`."""
    return brainsweep.ScanFeatures(
        study.settings["methods"][method] | {"kind": method},
        "P2",
        preprocessing=study.settings["preprocessing"],
        encoder=study.settings["encoder"],
    )


@pytest.mark.parametrize("name", brainsweep.__all__)
def test_docstring_example_runs(study, scan_paths, name, monkeypatch):
    monkeypatch.chdir(study.directory)
    namespace = {"brainsweep": brainsweep, "np": np, "scans": list(scan_paths), "ages": np.arange(12)}
    example = doctest.DocTestParser().get_doctest(getattr(brainsweep, name).__doc__, namespace, name, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_results_table_keeps_names_as_text_and_scores_as_numbers(results):
    predictions = results.table("predictions")
    assert set(UNUSUAL_SUBJECTS) < set(predictions.subject)
    assert set(predictions.truth) == {"ill", "well"}
    assert predictions.prediction.dtype == float
    assert predictions.fold.dtype == int


def test_results_table_suggests_nearest_name(results):
    with pytest.raises(brainsweep.UserError, match="Did you mean 'predictions'"):
        results.table("prediction")


@pytest.mark.parametrize(
    ("method", "level", "fold", "expected_message"),
    [("mvr", "P2", None, "Give `fold=`"), ("mvr", "P2", 3, "no fold 3"), ("voxels", "P7", None, "has no 'P7'")],
)
def test_results_features_rejects_unknown_selection(results, method, level, fold, expected_message):
    with pytest.raises(brainsweep.UserError, match=expected_message):
        results.features("main", method, level, fold=fold)


@pytest.mark.parametrize("method", ["voxels", "tokens", "mvr"])
def test_scan_features_equal_features_of_study(study, scan_paths, results, method, working_directory):
    files_before = get_modification_times(study.directory).keys()
    folds = study.resolve_plan().plan.cohorts["main"].folds
    training_paths = [path for subject, path in scan_paths.items() if folds[subject] != 1]

    transformer = clone(create_transformer(study, method)).fit(training_paths)
    restored_transformer = pickle.loads(pickle.dumps(transformer))
    actual = restored_transformer.set_output(transform="pandas").transform(scan_paths)

    expected = results.features("main", method, "P2", fold=1).loc[scan_paths.index]
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3, check_names=False)
    assert get_modification_times(study.directory).keys() == files_before
    assert not get_modification_times(working_directory)


def test_scan_features_transform_does_not_change_state(study, scan_paths):
    transformer = create_transformer(study, "voxels").fit(scan_paths[:2])
    feature_names = transformer.get_feature_names_out()
    state_before = pickle.dumps(transformer)
    assert transformer.transform(scan_paths[:2]).shape == (2, len(feature_names))
    assert pickle.dumps(transformer) == state_before


@pytest.mark.parametrize(
    ("method", "expected_message"), [("scratch", "no fixed features"), ("tisue", "no method is of the kind")]
)
def test_scan_features_rejects_unusable_method(scan_paths, method, expected_message):
    with pytest.raises(brainsweep.UserError, match=expected_message):
        brainsweep.ScanFeatures(method).fit(scan_paths)
