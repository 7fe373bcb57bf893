"""Tests of `brainsweep bids`, and of reading its derivatives as a cohort."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from brainsweep.cohorts.derivatives import DerivativeDataset
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.loading import load_study
from brainsweep.preprocess.assets import locate_mni152
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_json, write_json
from tests.cli.support import invoke_command
from tests.cohorts.support import AGE_TASK, resolve_table, run_check, save_blank_scans
from tests.support import make_ellipsoid, save_nifti

pytestmark = pytest.mark.usefixtures("working_directory")

SMALL_GRID = ("--size", "24", "--spacing", "6")
MNI_SPACE = "space-MNI152NLin2009aSym"
SUBJECTS = [f"sub-{index:02}" for index in range(1, 9)]


@pytest.fixture(autouse=True)
def raw_dataset(working_directory):
    """Write raw/, in which eight participants have two sessions, and sub-01 also has a second run and a FLAIR."""
    names = [f"{subject}/ses-{visit}/anat/{subject}_ses-{visit}_run-1_T1w" for subject in SUBJECTS for visit in "ab"]
    names += [f"sub-01/ses-a/anat/sub-01_ses-a_{ending}" for ending in ("run-2_T1w", "FLAIR")]
    for seed, name in enumerate(names):
        save_nifti(Path(f"raw/{name}.nii.gz"), make_ellipsoid(seed))
    rows = "".join(f"{subject}\t{20 + index}\n" for index, subject in enumerate(SUBJECTS))
    Path("raw/participants.tsv").write_text(f"participant_id\tage\n{rows}")
    Path("raw/sub-02/sub-02_sessions.tsv").write_text("session_id\tage\nses-a\t40\nses-b\t42\n")
    write_json(Path("raw/participants.json"), {"age": {"Description": "Age", "Units": "month"}})
    write_json(Path("raw/dataset_description.json"), {"Name": "Pilot", "BIDSVersion": "1.10.0"})


def run_bids(*options, output="out", level="P2"):
    """Run the command on raw/, and return the names of the volumes that it wrote."""
    result = invoke_command("bids", "raw", output, "participant", *options, "--level", level, *SMALL_GRID)
    assert result.exit_code == 0, (result.output, result.exception)
    return [Path(line).name.removesuffix(".nii.gz") for line in result.stdout.splitlines()]


def get_error(*options, source="raw", output="out"):
    result = invoke_command("bids", source, output, "participant", "--level", "P2", *SMALL_GRID, *options)
    assert result.exit_code == 1, result.output
    return result.stderr


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def list_validator_errors(directory):
    """Return the errors that the official BIDS validator finds, with the schema that it ships."""
    pytest.importorskip("bids_validator_deno")
    command = [sys.executable, "-c", "from bids_validator_deno import cli; cli()", "--json", directory]
    environment = os.environ | {"DENO_NO_UPDATE_CHECK": "1", "DENO_DIR": str(Path("deno").absolute())}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    issues = json.loads(process.stdout)["issues"]["issues"]
    return [issue for issue in issues if issue["severity"] == "error"]


@pytest.mark.parametrize(
    "options",
    [
        ("--participant-label", "02", "sub-03", "--session-label", "b"),
        ("--participant_label=02", "03", "--session_label", "ses-b", "--skip_bids_validator"),
        ("--participant-label", "02", "--session-label", "b", "--participant-label", "03", "02"),
        ("--participant-label", "02,03", "--session-label", "b"),
    ],
)
def test_labels_select_participants_and_sessions(options):
    assert run_bids(*options) == ["sub-02_ses-b_run-1_desc-P2_T1w", "sub-03_ses-b_run-1_desc-P2_T1w"]


def test_options_may_precede_positional_arguments():
    result = invoke_command(
        "bids", "--participant-label", "02", "--level", "P1", "raw", "out", "participant", *SMALL_GRID
    )
    assert result.stdout.split() == [
        f"out/sub-02/ses-{visit}/anat/sub-02_ses-{visit}_run-1_desc-P1_T1w.nii.gz" for visit in "ab"
    ]


def test_every_run_is_written_as_by_preprocess_and_other_modalities_are_reported():
    arguments = ["bids", "raw", "out", "participant", "--participant-label", "01", "--level", "P2", *SMALL_GRID]
    result = invoke_command(*arguments)
    assert "Left out, since --modality does not name them: 1 FLAIR." in result.stderr
    volume_paths = result.stdout.split()
    assert len(volume_paths) == 3
    scan_path = "raw/sub-01/ses-a/anat/sub-01_ses-a_run-2_T1w.nii.gz"
    expected_path = invoke_command("preprocess", scan_path, "--level", "P2", "--out", "x", *SMALL_GRID).stdout.strip()
    assert Path(volume_paths[1]).read_bytes() == Path(expected_path).read_bytes()


def test_sidecar_inherits_acquisition_fields_only():
    write_json(Path("raw/T1w.json"), {"EchoTime": 0.003, "FlipAngle": 8, "PhaseEncodingDirection": "j"})
    write_json(Path("raw/run-2_T1w.json"), {"EchoTime": 1})
    write_json(Path("raw/sub-02/ses-a/anat/sub-02_ses-a_run-1_T1w.json"), {"FlipAngle": 9, "PatientName": "x"})
    run_bids("--participant-label", "02")
    sidecar = read_json(Path("out/sub-02/ses-a/anat/sub-02_ses-a_run-1_desc-P2_T1w.json"))
    assert (sidecar["EchoTime"], sidecar["FlipAngle"], sidecar["SkullStripped"]) == (0.003, 9, False)
    assert sidecar["Sources"] == ["bids:raw:sub-02/ses-a/anat/sub-02_ses-a_run-1_T1w.nii.gz"]
    assert sidecar.keys().isdisjoint({"PhaseEncodingDirection", "PatientName"})


def test_concurrent_invocations_write_one_valid_dataset():
    Path("raw/sub-03/ses-a/anat/sub-03_ses-a_run-1_T1w.nii.gz").rename(
        "raw/sub-03/ses-a/anat/sub-03_ses-a_acq-x_chunk-1_T1w.nii.gz"
    )
    command = [sys.executable, "-m", "brainsweep", "bids", "raw", "out", "participant", "--n_cpus", "1", *SMALL_GRID]
    processes = [
        subprocess.Popen([*command, "--level", "P1", "P2", "--participant-label", *labels], stdout=subprocess.DEVNULL)
        for labels in (["01", "02"], ["02", "03"])
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(Path("out").rglob("*.nii.gz"))) == 2 * 7
    assert list(Path("out").rglob(".*")) == []
    assert list_validator_errors("out") == []


def test_aligned_derivatives_of_real_dataset_are_valid(data_directory):
    options = ["--participant-label", "01", "--modality", "inplaneT2", "T1w", "--size", "48", "--spacing", "4"]
    result = invoke_command("bids", data_directory / "ds000011", "out", "participant", *options)
    t1_path, t2_path = map(Path, result.stdout.split())
    assert t1_path == Path(f"out/sub-01/anat/sub-01_{MNI_SPACE}_desc-P7_T1w.nii.gz")
    assert np.array_equal(nib.load(t1_path).affine, nib.load(t2_path).affine)
    sidecar = read_json(t2_path.with_suffix("").with_suffix(".json"))
    assert sidecar["SkullStripped"] is True
    assert sidecar["Sources"] == [f"bids:raw:sub-01/anat/sub-01_{suffix}.nii.gz" for suffix in ("inplaneT2", "T1w")]
    assert sidecar["qc"]["template_dice"] > 0.9
    assert list_validator_errors("out") == []

    # The validator does examine derivatives.
    t2_path.with_suffix("").with_suffix(".json").unlink()
    assert [issue["subCode"] for issue in list_validator_errors("out")] == ["SkullStripped"]


def test_own_template_has_custom_space_and_entities_keep_their_order():
    scan_path = Path("raw/sub-03/anat/sub-03_acq-x_chunk-1_desc-defaced_T1w.nii")
    dataset = DerivativeDataset(Path("raw"), Path("out"), PreprocessingSettings(template=locate_mni152()))
    assert dataset.get_volume_path(scan_path, "P5").name == "sub-03_acq-x_space-custom_chunk-1_desc-P5_T1w.nii.gz"
    metadata = dataset.build_metadata(ScanSource(scan_path, Path("cache"), dataset.settings), "P5")
    assert metadata["SpatialReference"] == locate_mni152().resolve().as_uri()


@pytest.mark.parametrize("output", ["out", "raw/derivatives/brainsweep"])
def test_derivatives_are_read_as_cohort_with_raw_labels(output):
    raw_files = read_files("raw")
    run_bids("--session-label", "a", output=output, level="P1,P2")
    assert {
        path: content for path, content in read_files("raw").items() if "derivatives" not in path.parts
    } == raw_files

    assert invoke_command("init", output).exit_code == 0
    study = load_study([Path("study.yaml")])
    assert study.tasks["age"].unit == "months"
    plan = resolve_study(study).plan
    (cohort_name,) = study.cohorts
    assert [case.truth for case in plan.tasks["age"].cohorts[cohort_name].cases] == [20, 40, *range(22, 28)]
    assert all(scan.image.endswith("_run-1_desc-P2_T1w.nii.gz") for scan in plan.cohorts[cohort_name].scans.values())


def test_subjects_at_different_levels_are_not_one_cohort():
    run_bids("--participant-label", "01", "02", "03", "04", level="P1")
    run_bids("--participant-label", "05", "06", "07", "08", level="P2")
    with pytest.raises(UserError, match=r"holds scans at P1 and P2\. .*\{desc: P2\}"):
        resolve_table(cohorts={"a": {"bids": "out"}}, tasks={"age": AGE_TASK})


def test_study_of_aligned_derivatives_states_what_they_have_lost():
    save_blank_scans(*(f"out/{subject}/anat/{subject}_{MNI_SPACE}_desc-P7_T1w.nii.gz" for subject in SUBJECTS))
    write_json(Path(f"out/sub-02/anat/sub-02_{MNI_SPACE}_desc-P7_T1w.json"), {"flags": ["no orientation"]})
    shutil.copy("raw/participants.tsv", "out")
    assert invoke_command("init", "out").exit_code == 0
    assert load_study([Path("study.yaml")]).levels == ["P7"]
    assert "regions" not in Path("study.yaml").read_text()

    output = run_check("cohorts: {a: {bids: out}}\n")
    assert "its scans are already at P7" in output
    assert "They have lost the head's size" in output
    assert "1 were flagged at P7" in output


def test_failed_scan_leaves_no_output_and_does_not_stop_others():
    run_bids("--participant-label", "03")
    for path in Path("raw/sub-03").rglob("*.nii.gz"):
        path.write_text("not an image")
    Path("raw/sub-04/ses-a/anat/sub-04_ses-a_run-1_T1w.json").write_text("{")
    message = get_error("--participant-label", "03", "04")
    assert "All the others are done" in message
    assert "sub-04_ses-a_run-1_T1w.json does not hold a valid JSON object" in message
    assert sorted(str(path) for path in Path("out").glob("sub-*/*")) == ["out/sub-04/ses-b"]


def test_only_selected_participants_need_to_be_fetched():
    path = Path("raw/sub-03/ses-a/anat/sub-03_ses-a_run-1_T1w.nii.gz")
    path.unlink()
    path.symlink_to("absent")
    assert len(run_bids("--participant-label", "02")) == 2
    assert "`datalad get`" in get_error("--participant-label", "03")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--participant-label", "01", "1"), "--participant-label names 'sub-1', which has no anatomical scan. Did"),
        (("--participant-label", ""), "--participant-label names 'sub-'"),
        (("--session-label", "c"), "--session-label names 'ses-c'"),
        (("--modality", "T2w"), "Set --modality to one or more of: FLAIR, T1w."),
        (("--level", "P9"), "no level P9"),
        (("--template", "none.nii"), "none.nii, which does not exist"),
    ],
)
def test_invalid_option_writes_nothing(options, expected_message):
    assert expected_message in get_error(*options)
    assert not Path("out").exists()


def test_two_scans_with_one_output_are_rejected():
    save_blank_scans("raw/sub-02/ses-a/anat/sub-02_ses-a_run-1_T1w.nii")
    assert "would both be written as sub-02_ses-a_run-1_desc-P2_T1w.nii.gz" in get_error()


@pytest.mark.parametrize("output", ["raw", "raw/out", "raw/derivatives/../sub-01", "link", "links"])
def test_raw_data_is_never_written_to(output):
    Path("link").symlink_to("raw")
    Path("links").mkdir()
    Path("links/sub-01").symlink_to("../raw/sub-01")
    raw_files = read_files("raw")
    assert "is among the raw data" in get_error(output=output)
    assert read_files("raw") == raw_files


def test_output_directory_with_other_contents_is_rejected():
    shutil.copytree("raw", "other")
    assert "that `brainsweep bids` did not write" in get_error(output="other")
    run_bids("--participant-label", "02")
    output_files = read_files("out")
    assert "was written with `size` 24, and this run has 32" in get_error("--size", "32")
    write_json(Path("other/dataset_description.json"), {"Name": "Trial"})
    assert "holds the dataset 'Pilot, preprocessed by brainsweep'" in get_error(source="other")
    assert "Give its raw dataset" in get_error(source="out", output="again")
    assert read_files("out") == output_files


@pytest.mark.parametrize("output", ["out", "raw/derivatives/brainsweep"])
def test_another_dataset_of_the_same_name_is_rejected_and_a_copy_is_not(output):
    shutil.copytree("raw", "other")
    DerivativeDataset(Path("raw"), Path(output), PreprocessingSettings()).write_shared_files([])
    other_dataset = DerivativeDataset(Path("other"), Path(output), PreprocessingSettings())
    other_dataset.write_shared_files([])
    Path("other/participants.tsv").write_text("participant_id\tage\nsub-01\t70\n")
    output_files = read_files(output)
    with pytest.raises(UserError, match="holds the derivatives of"):
        other_dataset.write_shared_files([])
    assert read_files(output) == output_files
