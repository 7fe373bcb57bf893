"""A scan of the wrong contrast gets no prediction."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import brainsweep
from brainsweep.cli.app import app
from brainsweep.execution.jobs.models import FitProbes
from brainsweep.inference.contrasts import find_contrast_mismatch
from brainsweep.inference.description import read_description
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.qc import contrast as contrast_module
from tests.preprocess.contrast_heads import make_head_with_contrast
from tests.released import RELEASED_DIRECTORY
from tests.studies import SmallStudy, run_jobs
from tests.support import make_ellipsoid, save_nifti
from tests.training.lesion_studies import make_lesion_mask

RELEASED_MODEL = RELEASED_DIRECTORY / "format-3/ensemble"


@pytest.fixture(scope="module")
def scan_paths(tmp_path_factory):
    """Return the path of a synthetic head of each contrast."""
    directory = tmp_path_factory.mktemp("contrasts")
    paths = {contrast: directory / f"{index}.nii.gz" for index, contrast in enumerate(["T1", "T2", "CT"])}
    for contrast, path in paths.items():
        write_volume(path, make_head_with_contrast(contrast))
    return paths


def copy_model(directory, **fields):
    """Copy the released model, with `fields` replaced in its model.json."""
    description_path = shutil.copytree(RELEASED_MODEL, directory / "model") / "model.json"
    description_path.write_text(json.dumps(json.loads(description_path.read_text()) | fields))
    return description_path.parent


def test_released_t1_model_refuses_other_contrasts_and_exits_with_1(scan_paths):
    result = CliRunner().invoke(app, ["predict", str(RELEASED_MODEL), *map(str, scan_paths.values())])
    header, *lines = (line.split("\t") for line in result.stdout.splitlines())
    rows = {contrast: dict(zip(header, line, strict=True)) for contrast, line in zip(scan_paths, lines, strict=True)}
    assert rows.pop("T1")["class"]
    for contrast, row in rows.items():
        assert (row["qc"], row["prediction"], row["class"], row["probability"]) == ("failed", "", "", "")
        assert row["reason"].startswith(f"it has the contrast of a {contrast} scan, and the model takes T1 scans")
        assert "adapt" not in row["reason"]
    assert result.exit_code == 1


@pytest.mark.parametrize("fields", [{"modalities": ["FLAIR"]}, {"contrasts": {"T1w": ["FLAIR"]}}])
def test_flair_model_refuses_a_t1(scan_paths, tmp_path, fields):
    (row,) = brainsweep.predict(copy_model(tmp_path, **fields), scan_paths["T1"])
    assert row["prediction"] is None
    assert row["reason"] == "it has the contrast of a T1 scan, and the model takes FLAIR scans"


def test_swapped_modalities_are_both_named():
    description = read_description(RELEASED_MODEL).model_copy(update={"modalities": ["FLAIR"], "anchor": "T1w"})
    assert find_contrast_mismatch(description, ["FLAIR", "T1"]) is None
    assert find_contrast_mismatch(description, [None, None]) is None
    mismatch = find_contrast_mismatch(description, ["T1", "FLAIR"])
    assert mismatch.is_certain
    assert "given as FLAIR has the contrast of a T1 scan" in mismatch.reason
    assert "given as T1w has the contrast of a FLAIR scan" in mismatch.reason


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [({}, "flagged"), ({"contrasts": {"T1w": ["T1"]}}, "failed"), ({"usual_distances": [0, 0]}, "failed")],
)
def test_usual_features_refute_only_a_presumed_contrast(tmp_path, monkeypatch, fields, expected_status):
    """An earlier release saved the modality T1w for a table without that column, even if its scans were FLAIR."""
    monkeypatch.setattr(contrast_module, "identify_contrast", lambda scan: "FLAIR")
    scan_path = save_nifti(tmp_path / "usual.nii", make_ellipsoid(50) + 9 * make_lesion_mask(50))
    (row,) = brainsweep.predict(copy_model(tmp_path, **fields), scan_path)
    assert row["qc"] == expected_status
    assert "the contrast of a FLAIR scan" in row["reason"]
    assert ("list that under `contrasts`" in row["reason"]) == ("contrasts" not in fields)


def test_model_records_the_contrast_of_its_scans_and_not_their_name(working_directory, monkeypatch):
    study = SmallStudy(working_directory, "unused/model", subject_count=9)
    for seed in range(9):  # finer voxels, in which a contrast can be identified
        save_nifti(working_directory / f"scans/{seed}.nii.gz", make_ellipsoid(seed), spacing=5)
    for row in study.tables["main"]:
        derivative_name = f"scans/sub-{row['subject']}_desc-P1_T1w.nii.gz"
        (working_directory / row["image"]).rename(working_directory / derivative_name)
        row["image"] = derivative_name
    study.settings["methods"] = {"voxels": {"spacing": 24}}
    sampled_contrasts = iter(["FLAIR", "T2", "FLAIR", None, "FLAIR"])
    monkeypatch.setattr(contrast_module, "identify_contrast", lambda scan: next(sampled_contrasts))
    planning_result = study.resolve_plan()
    planning_result.save()
    for _ in range(2):  # the second export must use the cache
        run_jobs(planning_result.plan, FitProbes(planning_result.plan, "group", "voxels", "P2"))
    description = read_description(working_directory / "results/models/group/voxels/P2/linear")
    assert description.contrasts == {"T1w": ["FLAIR"]}
    assert description.derivative_level == "P1"


@pytest.mark.parametrize(
    ("file_name", "derivative_level", "expected_reason"),
    [
        ("sub-1_desc-P7_T1w.nii", None, "by its name it is already at P7, and the model takes raw scans"),
        ("sub-1_T1w.nii", "P7", "by its name it is not a derivative, and the model takes derivatives at P7"),
        ("sub-1_desc-P7_T1w.nii", "P7", ""),
    ],
)
def test_scan_at_another_derivative_level_is_flagged(tmp_path, file_name, derivative_level, expected_reason):
    scan_path = save_nifti(tmp_path / file_name, make_ellipsoid(50) + 9 * make_lesion_mask(50))
    (row,) = brainsweep.predict(copy_model(tmp_path, derivative_level=derivative_level), scan_path)
    assert (row["qc"], row["reason"]) == ("flagged" if expected_reason else "ok", expected_reason)
