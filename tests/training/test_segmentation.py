"""Segmentation, from the users' masks through training crops to predicted masks on the raw scans' grids."""

import json
import re
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

import brainsweep
from brainsweep.preprocess.io.volumes import read_image
from brainsweep.preprocess.masks import read_mask, resample_to_scan
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from brainsweep.training.segmentation import CropRequest, compute_overlap, load_crop
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from tests.studies import SHORT_PRETRAINING, TINY_NETWORK, SmallStudy, read_result_table
from tests.support import save_nifti
from tests.training.lesion_studies import PERMUTED_ORIENTATION, create_lesion_study, make_lesion_mask


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Run a study with two tasks: `spot` on the native grids, and `cubed` at P2."""
    study = create_lesion_study(tmp_path_factory.mktemp("lesions"))
    study.settings["tasks"]["cubed"] = study.settings["tasks"]["spot"] | {"input": "levels"}
    study.settings["methods"]["mae"] = SHORT_PRETRAINING | {"width": 48, "untrained": False}
    study.settings["preprocessing"] = {"size": 32, "spacing": 4.5}
    return study.run_in_process(study.directory)


@pytest.fixture(scope="module")
def predictions(study_directory):
    return read_result_table(study_directory, paths.PREDICTIONS_PATH)


def get_seed(subject):
    return int(subject.removeprefix("s"))


def test_every_method_learns_the_masks(predictions):
    assert predictions.groupby(["task", "method", "level"]).size().to_dict() == {
        ("cubed", "mae", "P2"): 4,
        ("cubed", "scratch", "P2"): 4,
        ("spot", "mae", "P2"): 4,
        ("spot", "scratch", "native"): 4,
    }
    assert predictions.groupby(["task", "method"]).dice.mean().min() > 0.6


def test_predicted_masks_are_written_and_scored_on_the_scan_grid(study_directory, predictions):
    is_reoriented = {get_seed(subject) % 3 == 0 for subject in predictions.subject}
    assert is_reoriented == {True, False}
    for row in predictions.itertuples():
        seed = get_seed(row.subject)
        mask_image = nib.load(study_directory / row.prediction)
        scan_image = nib.load(study_directory / f"scans/{seed}.nii.gz")
        np.testing.assert_allclose(mask_image.affine, scan_image.affine)

        predicted_mask = nib.as_closest_canonical(mask_image).get_fdata() > 0
        true_mask = make_lesion_mask(seed)
        intersection = (predicted_mask & true_mask).sum()
        assert row.dice == pytest.approx(2 * intersection / (predicted_mask.sum() + true_mask.sum()))
        assert row.iou == pytest.approx(intersection / (predicted_mask | true_mask).sum())


@pytest.mark.parametrize(("method", "is_encoder_trained"), [("mae", False), ("scratch", True)])
def test_only_an_encoder_without_pretraining_is_trained(study_directory, method, is_encoder_trained):
    arrays = store.load_arrays(study_directory / paths.get_fold_model_path("cubed", method, "P2", "decoder", 0))
    assert any(name.startswith("encoder") for name in arrays) == is_encoder_trained


def test_pretraining_excludes_test_scans(study_directory, predictions):
    manifest = json.loads((study_directory / paths.get_fit_manifest_path("main", "mae", "P2", 0)).read_text())
    pretraining_scans = manifest["scans"]["main"]
    assert len(pretraining_scans) == 16
    test_scans = {f"{subject}_T1w" for subject in predictions.subject}
    assert test_scans.isdisjoint(pretraining_scans)


def test_macro_dice_is_the_mean_over_tasks(study_directory):
    metrics = read_result_table(study_directory, paths.METRICS_PATH)
    dice = metrics.query("metric == 'dice' and method == 'mae'").set_index("task").value
    assert dice["(macro)"] == pytest.approx((dice["spot"] + dice["cubed"]) / 2)


def test_report_shows_overlays_and_counts_test_subjects(study_directory):
    page = (study_directory / paths.INDEX_PATH).read_text()
    assert re.findall("<b>(Best|Median|Worst)</b>", page) == ["Best", "Median", "Worst"] * 2
    assert "segmentation, 4 subjects of main tested, out of 20" in page


def test_predict_writes_the_same_mask_as_the_study(study_directory, predictions, tmp_path):
    expected_row = predictions.query("task == 'cubed' and method == 'mae'").iloc[0]
    description_path = study_directory / paths.get_model_description_path("cubed", "mae", "P2", "decoder")
    model_directory = shutil.copytree(description_path.parent, tmp_path / "model")
    scan_path = study_directory / f"scans/{get_seed(expected_row.subject)}.nii.gz"
    (actual_row,) = brainsweep.predict(model_directory, scan_path, out=tmp_path)
    assert Path(actual_row["prediction"]).read_bytes() == (study_directory / expected_row.prediction).read_bytes()
    assert actual_row["ml"] == pytest.approx(expected_row.predicted_ml)


@pytest.mark.parametrize(
    ("voxels", "spacing", "message"),
    [
        (make_lesion_mask(1)[1:], 6, r"has \(23, 24, 24\) voxels, not \(24, 24, 24\)"),
        (make_lesion_mask(1), 5, "lies up to 2.0 voxels away"),
        (make_lesion_mask(1) * (1 + make_lesion_mask(2)), 6, "holds the labels 1, 2"),
        (0.4 * make_lesion_mask(1), 6, "not whole numbers"),
    ],
)
def test_study_rejects_an_ambiguous_mask(tmp_path, voxels, spacing, message):
    study = create_lesion_study(tmp_path, subject_count=3)
    save_nifti(tmp_path / "1-mask.nii.gz", voxels.astype("f4"), spacing=spacing)
    with pytest.raises(UserError, match=message):
        study.run_in_process(tmp_path)


def test_read_mask_selects_the_given_labels(tmp_path):
    outer_mask = make_lesion_mask(1)
    inner_mask = outer_mask & make_lesion_mask(2)
    mask_path = save_nifti(tmp_path / "mask.nii", (outer_mask + 3 * inner_mask).astype("i2"))
    assert read_mask(mask_path, [4]).mask.data.sum() == inner_mask.sum() > 0
    assert read_mask(mask_path, [1, 2, 4]).mask.data.sum() == outer_mask.sum()


def test_overlap_with_an_empty_mask_is_one_only_if_both_are_empty():
    empty_mask = torch.zeros(4, dtype=bool)
    filled_mask = torch.tensor([True, True, False, False])
    assert compute_overlap(empty_mask, empty_mask) == (1, 1)
    assert compute_overlap(filled_mask, empty_mask) == (0, 0)
    assert compute_overlap(empty_mask, filled_mask) == (0, 0)


@pytest.mark.parametrize("seed", range(4))
def test_resample_to_scan_inverts_a_warped_grid(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scan_path = save_nifti(tmp_path / "scan.nii", make_lesion_mask(seed).astype("f4"))
    nib.save(nib.load(scan_path, mmap=False).as_reoriented(PERMUTED_ORIENTATION), scan_path)
    to_scan = from_matvec(Rotation.from_rotvec(rng.normal(0, 0.3, 3)).as_matrix() * 0.9, rng.normal(0, 5, 3))
    lattice = torch.tensor(rng.normal(0, 12, (3, 6, 6, 6)), dtype=torch.float32)
    warp = BSplineWarp(lattice, np.array([[-72] * 3, [72] * 3]))
    grid = SamplingGrid((48,) * 3, from_matvec(3 * np.eye(3), [-72] * 3), to_scan, warp)

    scan = read_image(scan_path).image
    restored_scan = resample_to_scan(grid, grid.resample(scan).data, scan_path)
    assert compute_overlap(restored_scan.data > 0.5, scan.data > 0.5).dice > 0.93


def test_positive_crop_contains_the_mask_and_pads_a_thin_volume(tmp_path):
    mask = np.zeros((60, 50, 9), bool)
    mask[57, 3, 4] = True
    pair = {
        "images": mask[None].astype("f4") - 3,
        "background": np.array([-3], "f4"),
        "mask": mask,
        "positives": np.argwhere(mask),
    }
    pair_path = tmp_path / "pair"
    store.save_arrays(pair_path, "", pair)
    all_draws = np.random.default_rng(0).random((30, 4))

    for draws in all_draws:
        crop = load_crop(CropRequest(pair_path, 16, is_positive=True, uniform_draws=draws))
        assert crop.mask.sum() == 1
        assert torch.equal(crop.images[0] + 3, crop.mask)
    random_crops = [
        load_crop(CropRequest(pair_path, 16, is_positive=False, uniform_draws=draws)) for draws in all_draws
    ]
    assert sum(crop.mask.sum() for crop in random_crops) < 5


def assert_same_grid(first_path, second_path):
    first_image = nib.load(first_path)
    second_image = nib.load(second_path)
    assert first_image.shape == second_image.shape
    assert first_image.affine.tolist() == second_image.affine.tolist()


def test_real_lesion_masks_keep_their_volume_and_grid(data_directory, tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=0)
    study.tables["main"] = [
        {"subject": subject, "image": data_directory / f"lesions/{subject}_FLAIR.nii.gz"}
        for subject in ("patient07", "patient19", "patient26")
    ]
    task = {
        "cohort": "main",
        "target": str(data_directory / "lesions/{subject}_lesion_mask.nii.gz"),
        "kind": "segmentation",
        "decoder": {"crop": 96, "channels": 8, "epochs": 1, "overlap": 0},
    }
    study.settings |= {"tasks": {"ms": task}, "methods": {"scratch": TINY_NETWORK | {"patch": 16}}, "preprocessing": {}}
    (row,) = read_result_table(study.run_in_process(tmp_path), paths.PREDICTIONS_PATH).itertuples()
    true_mask = nib.load(row.truth)
    assert row.true_ml == pytest.approx(true_mask.get_fdata().sum() * np.prod(true_mask.header.get_zooms()) / 1000)
    assert_same_grid(tmp_path / row.prediction, row.truth)

    model_directory = tmp_path / paths.get_model_description_path("ms", "scratch", "native", "decoder").parent
    scan_paths = sorted(data_directory.glob("lesions/*_FLAIR.nii.gz"))
    predicted_rows = brainsweep.predict(model_directory, scan_paths, out=tmp_path)
    for predicted_row, scan_path in zip(predicted_rows, scan_paths, strict=True):
        assert_same_grid(predicted_row["prediction"], scan_path)
