"""Tests of reading BIDS directories."""

from collections import Counter
from pathlib import Path

import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import (
    AGE_TASK,
    resolve_study_file,
    resolve_table,
    run_check,
    save_blank_scans,
    write_bids_directory,
)

FMRIPREP_NAMES = ("desc-preproc_T1w", "space-MNI_res-2_desc-preproc_T1w", "desc-brain_mask", "label-GM_probseg")


def write_subjects(name_endings, root="pilot"):
    """Write eight participants, each with one file for each of `name_endings`."""
    for index in range(8):
        save_blank_scans(*(f"{root}/sub-{index}/anat/sub-{index}_{ending}.nii.gz" for ending in name_endings))
    rows = "".join(f"sub-{index}\t2{index}\n" for index in range(8))
    Path("pilot/participants.tsv").write_text(f"participant_id\tage\n{rows}")


def list_planned_endings(root="pilot", **cohort_settings):
    """Return the name endings of the files of sub-0 that are preprocessed for a task."""
    plan = resolve_table(cohorts={"a": {"bids": root} | cohort_settings}, tasks={"age": AGE_TASK}).plan
    file_names = [Path(scan.image).name for scan in plan.cohorts["a"].scans.values() if scan.subject == "sub-0"]
    return [name.removeprefix("sub-0_").removesuffix(".nii.gz") for name in file_names]


def test_bids_directory_gives_sessions_runs_and_contrasts_and_reports_exclusions():
    write_bids_directory("pilot", range(20, 28), sessions=("ses-1", "ses-2"))
    extra_endings = ["run-2_T1w", "ce-gad_T1w", "FLAIR", "T2w", "part-phase_T1w", "defacemask"]
    save_blank_scans(*(f"pilot/sub-00/ses-1/anat/sub-00_ses-1_{ending}.nii.gz" for ending in extra_endings))
    save_blank_scans("pilot/sub-99/anat/sub-99_T1w.nii")
    Path("pilot/sub-01/sub-01_sessions.tsv").write_text("session_id\tage\nses-1\tn/a\nses-2\t23.5\n")
    with Path("pilot/participants.tsv").open("a") as stream:
        stream.write("sub-50\t30\n")

    cohorts = "cohorts: {a: {bids: pilot}}\n"
    output = run_check(cohorts + "tasks: {age: {cohort: a, target: age, kind: regression, visits: all}}\n")
    assert "1 left out with no scan in the BIDS folder: sub-50" in output
    assert "1 left out with no row in participants.tsv: sub-99" in output
    assert "1 left out with a T1c scan that" in output
    assert "2 left out with no age: sub-01 (ses-1), sub-99" in output
    assert "17 scans (T1w: 17)" in output
    cases = resolve_study_file().tasks["age"].cohorts["a"].cases
    assert [case.truth for case in cases[:4]] == [20, 20, 23.5, 22]

    run_check(cohorts)
    modalities = Counter(scan.modality for scan in resolve_study_file().cohorts["a"].scans.values())
    assert modalities == {"T1w": 18, "T1c": 1, "FLAIR": 1, "T2w": 1}


@pytest.mark.parametrize(
    "name_endings",
    [
        ("task-a_T1w", "task-b_T1w"),
        ("chunk-1_T1w", "chunk-2_T1w"),
        ("ce-a_T1w", "ce-b_T1w"),
        ("ce-pre_T1w", "ce-post_T1w"),
        ("echo-2_T1w", "echo-10_T1w"),
        ("run-1_T1w", "run-2_T1w"),
    ],
)
def test_only_first_of_several_acquisitions_is_preprocessed(name_endings):
    write_subjects(name_endings)
    assert list_planned_endings() == [name_endings[0]]


@pytest.mark.parametrize(
    ("labels", "expected_modality"),
    [
        (["none", "no", "nogad", "noGd", "precontrast", "PreGadovist", "noncontrast", "unenhanced", "pre1"], "T1w"),
        (["native", "withoutcontrast", "no+gad", "noCE", "GdFree", "gadpre", "0"], "T1w"),
        (["gad", "post", "postcontrast", "Gadovist", "prohance", "normaldose", "enhanced", "withcontrast", "1"], "T1c"),
    ],
)
def test_ce_label_decides_whether_scan_is_enhanced(labels, expected_modality):
    save_blank_scans(
        *(f"pilot/sub-{index}/anat/sub-{index}_ce-{label}_T1w.nii.gz" for index, label in enumerate(labels))
    )
    cohort = resolve_table(cohorts={"a": {"bids": "pilot"}}, tasks={}).plan.cohorts["a"]
    assert [scan.modality for scan in cohort.scans.values()] == [expected_modality] * len(labels)


def test_entities_select_derivatives_that_inherit_dataset_labels():
    root = "pilot/derivatives/fmriprep"
    write_subjects(FMRIPREP_NAMES, root)
    with pytest.raises(UserError, match=r"sub-0_desc-preproc_T1w\S+ and \S+sub-0_space-MNI\S+ would .* `entities`"):
        list_planned_endings(root)
    assert list_planned_endings(root, entities={"space": None, "desc": "preproc"}) == [FMRIPREP_NAMES[0]]
    assert list_planned_endings(root, entities={"space": "MNI", "res": ["02"]}) == [FMRIPREP_NAMES[1]]
    with pytest.raises(UserError, match="Did you mean 'preproc'"):
        list_planned_endings(root, entities={"desc": "prepro"})
    with pytest.raises(UserError, match="Did you mean 'space'"):
        list_planned_endings(root, entities={"spaces": "MNI"})


def test_entity_that_distinguishes_no_files_stays_out_of_scan_name():
    write_subjects(["ce-gad_desc-x_T1w", "acq-fast_run-1_T1w"])
    assert list_planned_endings() == ["acq-fast_run-1_T1w"]
    scans = resolve_table(cohorts={"a": {"bids": "pilot"}}, tasks={}).plan.cohorts["a"].scans
    assert list(scans)[:2] == ["sub-0_T1c", "sub-0_run-1-acq-fast_T1w"]


@pytest.mark.parametrize("name", ["participants.tsv", "sub-01/sub-01_sessions.tsv", "sub-01/anat/sub-01_T1w.nii.gz"])
def test_unfetched_datalad_file_is_named_in_error(name):
    write_bids_directory("pilot", range(20, 28))
    Path("pilot", name).unlink(missing_ok=True)
    Path("pilot", name).symlink_to("../.git/annex/objects/absent")
    with pytest.raises(UserError, match=f"pilot/{name} is a link to nothing.*`datalad get`"):
        resolve_table(cohorts={"a": {"bids": "pilot"}}, tasks={"age": AGE_TASK})
