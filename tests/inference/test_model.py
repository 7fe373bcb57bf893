"""Loading a saved model, and predicting for new scans."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import brainsweep
from brainsweep.cli.app import app
from brainsweep.utils import hardware, paths, store
from tests.released import RELEASED_DIRECTORY
from tests.studies import SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti
from tests.training.lesion_studies import make_lesion_mask

ENSEMBLE_DIRECTORY = RELEASED_DIRECTORY / "format-2/ensemble"


def test_failed_scan_stops_no_other_and_sets_the_exit_status(working_directory):
    Path("bad.nii").write_bytes(b"no image")
    save_nifti(Path("=good.nii"), make_ellipsoid(1))
    result = CliRunner().invoke(app, ["predict", str(ENSEMBLE_DIRECTORY), "bad.nii", "=good.nii"])
    _, bad_row, good_row = (line.split("\t") for line in result.stdout.splitlines())
    assert bad_row[:3] == ["bad.nii", "", "failed"]
    image, prediction, qc = good_row[:3]
    assert image == "'=good.nii"  # escaped, or a spreadsheet would read it as a formula
    assert prediction
    assert qc != "failed"
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (lambda directory: (directory / "fold-1.safetensors").unlink(), "fold-1.safetensors is missing"),
        (lambda directory: next(directory.glob("fits/*")).write_bytes(b""), "is missing, damaged"),
        (lambda directory: (directory / "model.json").write_text('{"format": 9}'), "from a later release"),
        (lambda directory: (directory / "encoder/config.json").write_text("{"), "config.json is cut off"),
        (lambda directory: (directory / "model.json").write_text("[]"), "no readable model.json"),
    ],
)
def test_corrupt_model_is_rejected(tmp_path, corrupt_model, message):
    model_directory = shutil.copytree(ENSEMBLE_DIRECTORY, tmp_path / "model")
    corrupt_model(model_directory)
    with pytest.raises(brainsweep.UserError, match=message):
        brainsweep.Model(model_directory)


def test_scan_unlike_the_training_cohort_is_flagged(tmp_path):
    usual_path = save_nifti(tmp_path / "usual.nii", make_ellipsoid(50) + 9 * make_lesion_mask(50))
    striped_path = save_nifti(tmp_path / "striped.nii", make_ellipsoid(50) * (1 + np.arange(24) % 2))
    usual_row, striped_row = brainsweep.predict(ENSEMBLE_DIRECTORY, [usual_path, striped_path])
    assert "unlike" not in usual_row["reason"]
    assert "unlike" in striped_row["reason"]


def test_model_keeps_its_precision_and_follows_a_changed_fit(tmp_path, monkeypatch):
    study = SmallStudy(tmp_path, ENSEMBLE_DIRECTORY / "encoder", subject_count=9)
    study.add_subject("new", 101, cohort="pilot", modality="t1w")
    study.settings["tasks"]["group"]["external"] = ["pilot"]
    study.settings["encoder"]["precision"] = "auto"
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    study.run_in_process(tmp_path)

    # Other values under the same cache key, as when a fit is repeated on another machine.
    fit_path = tmp_path / paths.get_fit_path("main", "mvr", "P2", 0)
    changed_arrays = {name: 1.1 * array for name, array in store.load_arrays(fit_path).items()}
    store.save_arrays(fit_path, arrays=changed_arrays, **store.read_metadata(fit_path))
    predictions = read_result_table(study.run_in_process(tmp_path), paths.PREDICTIONS_PATH)
    expected = predictions.query("cohort == 'pilot'").prediction.mean()

    monkeypatch.setattr(hardware, "has_bfloat16", lambda: False)
    model_directory = tmp_path / paths.get_model_description_path("group", "mvr", "P2", "linear").parent
    (row,) = brainsweep.predict(model_directory, tmp_path / "scans/101.nii.gz")
    assert row["prediction"] == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def two_modality_directory(tmp_path_factory):
    """Run a study of three classes, whose visits have a FLAIR and a T1w. Scans 24 and 25 are the external visit."""
    study = SmallStudy(tmp_path_factory.mktemp("modalities"), "unused/model", subject_count=0)
    for seed in range(26):
        subject_index, modality_index = divmod(seed, 2)
        study.add_subject(
            f"s{subject_index}",
            seed,
            cohort="main" if seed < 24 else "pilot",
            modality=("T1w", "FLAIR")[modality_index],
            group="abc"[subject_index % 3],
        )
    study.settings["tasks"]["group"] |= {"modalities": ["FLAIR", "T1w"], "external": ["pilot"], "positive": None}
    study.settings["methods"] = {"voxels": {"spacing": 24}}
    return study.run_in_process(study.directory)


@pytest.fixture(scope="module")
def two_modality_model(two_modality_directory):
    description_path = two_modality_directory / paths.get_model_description_path("group", "voxels", "P2", "linear")
    return brainsweep.Model(description_path.parent)


def test_two_modalities_and_three_classes_predict_as_in_the_study(two_modality_directory, two_modality_model):
    predictions = read_result_table(two_modality_directory, paths.PREDICTIONS_PATH)
    mean_scores = predictions.query("cohort == 'pilot'").filter(like="score_").mean()
    scan_directory = two_modality_directory / "scans"
    (row,) = two_modality_model.predict([scan_directory / "25.nii.gz", scan_directory / "24.nii.gz"])
    assert row["prediction"] == mean_scores.idxmax().removeprefix("score_")
    assert sum(row[f"probability_{name}"] for name in "abc") == pytest.approx(1)


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        ("25.nii.gz", "each visit's FLAIR, T1w, in that order"),
        (["a_T1w.nii", "a_FLAIR.nii"], "By their names"),
        (["sub-1_FLAIR.nii", "sub-2_T1w.nii"], "By their names"),
    ],
)
def test_scans_that_are_not_one_visit_are_rejected(two_modality_model, scans, message):
    with pytest.raises(brainsweep.UserError, match=message):
        two_modality_model.predict(scans)
