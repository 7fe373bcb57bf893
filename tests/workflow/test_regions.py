"""Studies with the method `regions`, and with tasks that adjust for a regional volume.

A function of the ellipsoid's size and brightness stands in for the region network.
"""

import shutil
from contextlib import chdir
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

import brainsweep
from brainsweep.cli.check import check_study
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.regions import VOLUME_NAMES
from brainsweep.inference.adaptation import adapt_model
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.utils import paths
from brainsweep.utils.errors import ScanError, UserError
from tests.studies import SmallStudy, read_result_table
from tests.support import make_ellipsoid, save_nifti

SEGMENT_FUNCTION = "brainsweep.preprocess.pipeline.segment_regions"
UNSEGMENTABLE_INTENSITY = 1000
FLAGGED_INTENSITY = 100
FLAG = "its hippocampi are implausible"
EXTERNAL_SEEDS = range(100, 106)


def segment_ellipsoid(scan):
    """Return volumes that scale with the ellipsoid. A bright core shrinks the hippocampi, and one region is empty."""
    peak = float(scan.data.max())
    if peak > UNSEGMENTABLE_INTENSITY:
        raise ScanError("no brain was found in it")
    foreground = scan.data > 0.05 * peak
    brain_ml = int(foreground.sum()) * scan.voxel_volume_ml
    fractions = 0.01 * np.exp(0.02 * np.random.default_rng(int(foreground.sum())).normal(size=len(VOLUME_NAMES)))
    volumes_ml = dict(zip(VOLUME_NAMES, (brain_ml * fractions).tolist(), strict=True))
    volumes_ml |= dict.fromkeys(["Left-Hippocampus", "Right-Hippocampus"], 0.03 * brain_ml / peak)
    volumes_ml |= {"CSF": 0.0, "Total-Brain": brain_ml}
    flags = [FLAG] if peak > FLAGGED_INTENSITY else []
    return SimpleNamespace(labels=scan.with_data(17 * foreground.to(torch.int16)), volumes_ml=volumes_ml, flags=flags)


@pytest.fixture(scope="module", autouse=True)
def segment_mock():
    with patch(SEGMENT_FUNCTION, side_effect=segment_ellipsoid) as mock:
        yield mock


def measure_volumes(path):
    return segment_ellipsoid(read_scan(path).image).volumes_ml


def scale_scan(path, factor):
    save_nifti(path, factor * read_scan(path).image.data.numpy())


@pytest.fixture(scope="module")
def study(tmp_path_factory, segment_mock):
    """Run a study in which `measured` adjusts for Total-Brain, and `tabled` for a column of its logarithm."""
    study = SmallStudy(tmp_path_factory.mktemp("regions"), "unused/model", subject_count=18)
    for seed in EXTERNAL_SEEDS:
        study.add_subject(f"x{seed}", seed, cohort="pilot")
    study.add_subject("flagged", 200, cohort="pilot")
    scale_scan(study.directory / "scans/200.nii.gz", 50)
    rows = [row for table in study.tables.values() for row in table]
    volumes = pd.DataFrame({row["subject"]: measure_volumes(study.directory / row["image"]) for row in rows}).T
    log_volumes = np.log(volumes + 0.1)
    for row in rows:
        row["log_brain"] = log_volumes.loc[row["subject"], "Total-Brain"]
    features_path = study.directory / "volumes.tsv"
    log_volumes.drop(columns="Total-Brain").add_prefix("log ").to_csv(features_path, sep="\t", index_label="subject")
    study.add_subject("failed", 201, cohort="pilot", log_brain=6)
    scale_scan(study.directory / "scans/201.nii.gz", 1000)
    with features_path.open("a") as file:
        print("failed", *log_volumes.iloc[0, 1:], sep="\t", file=file)

    task = study.settings["tasks"]["group"] | {"external": ["pilot"]}
    study.settings["tasks"] = {
        "measured": task | {"adjust": ["age", "Total-Brain"]},
        "tabled": task | {"adjust": ["age", "log_brain"]},
        "age": {"cohort": "main", "target": "age", "kind": "regression", "external": ["pilot"]},
    }
    study.settings["methods"] = {
        "regions": {"tasks": ["measured", "age"]},
        "voxels": {"spacing": 18},
        "volume-table": {"kind": "features", "table": str(features_path), "tasks": ["measured", "tabled"]},
        "ensemble": {"methods": ["regions", "voxels"], "tasks": ["age"]},
    }
    study.settings |= {"on_failure": "exclude", "robustness": {"scans": 2, "copies": 6}}
    study.run_in_process(study.directory)
    study.segmentation_count = segment_mock.call_count
    return study


def read_table(study, name):
    return read_result_table(study.directory, paths.get_report_table_path(name))


def read_predictions(study, task, method, cohort):
    """Return each subject's prediction, averaged over the folds that predict it."""
    rows = read_table(study, "predictions").query("task == @task and method == @method and cohort == @cohort")
    return rows.prediction.astype(float).groupby(rows.subject).mean()


def test_each_real_and_simulated_scan_is_segmented_once(study):
    assert study.segmentation_count == 18 + 8 + 2 * 3 + 6


def test_volumes_are_tabulated_in_ml_with_their_quality(study):
    table = read_table(study, "regional_volumes").set_index("subject")
    assert list(table) == ["cohort", "session", "scan", "qc", *VOLUME_NAMES]
    assert table.loc["s03", list(VOLUME_NAMES)].to_dict() == pytest.approx(
        measure_volumes(study.directory / "scans/3.nii.gz")
    )
    assert table.qc[["flagged", "failed"]].tolist() == ["flagged", "failed"]
    assert table.loc["failed", list(VOLUME_NAMES)].isna().all()
    qc = read_table(study, "qc").query("level == @SEGMENTED_LEVEL").set_index("scan")
    assert qc.reason["flagged_T1w"] == FLAG
    assert "no brain was found" in qc.reason["failed_T1w"]


def test_scan_that_cannot_be_segmented_is_left_out_for_every_method(study):
    predictions = read_table(study, "predictions")
    assert set(predictions.subject[predictions.cohort == "pilot"]) == {"flagged", *(f"x{n}" for n in EXTERNAL_SEEDS)}


@pytest.mark.parametrize("cohort", ["main", "pilot"])
@pytest.mark.parametrize(
    ("method", "reference"), [("regions", "volume-table"), ("volume-table", "volume-table"), ("voxels", "voxels")]
)
def test_measured_volumes_give_the_same_predictions_as_a_table_of_them(study, method, reference, cohort):
    actual = read_predictions(study, "measured", method, cohort)
    pd.testing.assert_series_equal(actual, read_predictions(study, "tabled", reference, cohort), atol=1e-4)
    assert actual.std() > 0.01


def test_segmentation_is_charged_to_the_models_that_need_it(study):
    seconds = read_table(study, "cost").set_index("level").seconds_per_scan
    actual = read_table(study, "ranking").set_index(["task", "method"]).preprocessing_seconds.to_dict()
    expected = {
        ("age", "regions"): seconds[SEGMENTED_LEVEL],
        ("age", "voxels"): seconds["P2"],
        ("age", "ensemble"): seconds["P2"] + seconds[SEGMENTED_LEVEL],
        ("measured", "regions"): seconds[SEGMENTED_LEVEL],
        ("measured", "voxels"): seconds["P2"] + seconds[SEGMENTED_LEVEL],
        ("measured", "volume-table"): seconds[SEGMENTED_LEVEL],
        ("tabled", "voxels"): seconds["P2"],
        ("tabled", "volume-table"): 0,
    }
    assert actual == pytest.approx(expected)


def test_simulated_scanners_move_the_predictions_of_regions(study):
    robustness = read_table(study, "robustness").query("task == 'age' and method == 'regions'")
    shifts = robustness.set_index("change")["shift"]
    assert shifts["contrast"] > 1e-3
    assert shifts["resolution"] == 0  # no simulated scanner has voxels as large as these scans' are


@pytest.mark.parametrize(
    ("task", "method", "level"),
    [
        ("age", "regions", SEGMENTED_LEVEL),
        ("age", "ensemble", "P2"),
        ("measured", "regions", SEGMENTED_LEVEL),
        ("measured", "voxels", "P2"),
        ("measured", "volume-table", "none"),
    ],
)
def test_saved_model_measures_the_volumes_and_reproduces_the_study(study, task, method, level):
    table = pd.DataFrame(study.tables["pilot"][:2]).drop(columns="log_brain")
    table_path = study.directory / "new.tsv"
    table.merge(pd.read_csv(study.directory / "volumes.tsv", sep="\t")).to_csv(table_path, sep="\t", index=False)
    model = brainsweep.Model(study.directory / paths.get_model_description_path(task, method, level, "linear").parent)
    rows = model.predict(table=table_path)
    expected = read_predictions(study, task, method, "pilot")[table.subject].tolist()
    assert [row["prediction"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_saved_model_reports_flagged_and_failed_segmentations(study):
    directory = study.directory / paths.get_model_description_path("age", "ensemble", "P2", "linear").parent
    flagged, failed = brainsweep.predict(directory, [study.directory / f"scans/{seed}.nii.gz" for seed in (200, 201)])
    assert FLAG in flagged["reason"]
    assert (failed["qc"], failed["prediction"]) == ("failed", None)


def test_adjusted_model_is_adapted_without_a_column_of_volumes(study, tmp_path):
    table_path = study.directory / "local.tsv"
    pd.DataFrame(study.tables["pilot"][:6]).drop(columns="log_brain").to_csv(table_path, sep="\t", index=False)
    description_path = paths.get_model_description_path("measured", "regions", SEGMENTED_LEVEL, "linear")
    adapt_model(study.directory / description_path.parent, table_path, tmp_path / "adapted")
    assert brainsweep.Model(tmp_path / "adapted").description.adapted_on >= 4


def test_features_have_the_regions_names_in_the_python_api(study):
    scan_path = study.directory / "scans/3.nii.gz"
    expected = pytest.approx(measure_volumes(scan_path))
    assert brainsweep.Results(study.directory / "results").features("main", "regions").loc["s03"].to_dict() == expected
    transformer = brainsweep.ScanFeatures("regions")
    features = transformer.fit_transform([scan_path])[0]
    assert dict(zip(transformer.get_feature_names_out(), features, strict=True)) == expected


def test_snakemake_keeps_the_stored_segmentations_of_unchanged_scans(study, tmp_path):
    copy = SmallStudy(tmp_path, "unused/model", subject_count=18)
    copy.settings |= {"methods": ["regions"], "levels": ["P1"], "preprocessing": {"size": 16, "spacing": 9}}
    volumes_directory = paths.VOLUMES_DIRECTORY / "main" / SEGMENTED_LEVEL
    shutil.copytree(study.directory / volumes_directory, tmp_path / volumes_directory)
    with patch("brainsweep.execution.run.fetch_weights"):
        computed = copy.run_and_list_computed(paths.REGIONAL_VOLUMES_PATH)
    segmented = [items for job_name, items in computed.items() if job_name.startswith("segment/")]
    assert segmented == [[]] * 3
    assert len(read_result_table(tmp_path, paths.REGIONAL_VOLUMES_PATH)) == 18


def test_visit_takes_the_volumes_of_its_t1_scan(tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=13)
    for row in list(study.tables["main"]):
        row["modality"] = "T1w"
        path = save_nifti(
            tmp_path / f"scans/{row['subject']}_FLAIR.nii.gz", make_ellipsoid(50 + len(study.tables["main"]))
        )
        study.tables["main"].append(row | {"modality": "FLAIR", "image": str(path)})
    scale_scan(tmp_path / "scans/12.nii.gz", 1000)
    study.settings["tasks"]["group"]["modalities"] = ["FLAIR"]
    hippocampus = {"volumes": ["Left-Hippocampus"]}
    study.settings |= {"methods": {"regions": hippocampus}, "on_failure": "exclude"}
    study.run_in_process(tmp_path)

    assert "s12" not in set(read_table(study, "predictions").subject)
    assert read_table(study, "ranking").score.item() > 0.8
    model = brainsweep.Model(tmp_path / read_table(study, "recommendations").model.item())
    assert model.inputs == ["T1w"]


def test_check_fetches_the_weights_and_estimates_the_segmentation(study, capsys):
    with chdir(study.directory), patch("brainsweep.cli.check.fetch_weights") as fetch_mock:
        check_study(study.write_files())
        assert "segmenting regions: " in capsys.readouterr().out
        fetch_mock.side_effect = UserError("Download the weights.")
        with pytest.raises(UserError, match="Download the weights"):
            check_study(study.write_files())
