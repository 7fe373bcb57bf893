"""Models that earlier releases saved open, and predict as they did."""

import json

import pytest

import brainsweep
from brainsweep.preprocess.phantom import make_head
from tests.released import RELEASED_DIRECTORY
from tests.studies import get_modification_times
from tests.support import make_ellipsoid, save_nifti


def load_expected_values(model_directory):
    return json.loads((model_directory.parent / "expected.json").read_text())[model_directory.name]


@pytest.mark.parametrize(
    "model_directory",
    sorted(RELEASED_DIRECTORY.glob("format-*/*/")),
    ids=lambda directory: str(directory.relative_to(RELEASED_DIRECTORY)),
)
def test_released_model_predicts_the_same_and_is_not_modified(model_directory, tmp_path):
    modification_times = get_modification_times(model_directory)
    scan_path = save_nifti(tmp_path / "scan.nii", make_ellipsoid(77, spot_intensity=5))
    (row,) = brainsweep.predict(model_directory, scan_path, out=tmp_path)
    expected = load_expected_values(model_directory)
    assert {column: row[column] for column in expected} == pytest.approx(expected, rel=0.02)
    assert get_modification_times(model_directory) == modification_times


@pytest.mark.parametrize(("name", "tolerance"), [("ensemble", 0.05), ("mvr", 0.005)])
def test_released_model_at_p7_predicts_the_same(name, tolerance, tmp_path):
    """The tolerances, in years and in probability, allow for a registration that rounds differently on another CPU."""
    model_directory = RELEASED_DIRECTORY / "p7-format-3" / name
    head, _ = make_head(63, True, 77)
    (row,) = brainsweep.predict(model_directory, save_nifti(tmp_path / "scan.nii", head.data.numpy(), head.affine))
    expected = load_expected_values(model_directory)
    assert {column: row[column] for column in expected} == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", ["adjusted", "harmonised", "covariates"])
def test_released_model_of_table_columns_predicts_the_same(name):
    """Release 0.3.0 encoded the whole numbers of `site` and `education` both as numbers and as categories."""
    model_directory = RELEASED_DIRECTORY / "tables-format-3" / name
    rows = brainsweep.predict(model_directory, table=model_directory.parent / "new.csv")
    assert [row["prediction"] for row in rows] == pytest.approx(load_expected_values(model_directory), rel=1e-9)
    assert "never saw the site '9'" in rows[-1]["reason"]
