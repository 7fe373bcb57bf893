"""`predict` on a BIDS directory."""

import pytest

import brainsweep
from brainsweep.cohorts.variables import Variable
from brainsweep.inference.bids_visits import load_visits_from_bids
from tests.released import RELEASED_DIRECTORY
from tests.support import make_ellipsoid, save_nifti

MODEL_DIRECTORY = RELEASED_DIRECTORY / "format-3/ensemble"
SCAN_NAMES = [
    "sub-01_ses-a_run-10_T1w",
    "sub-01_ses-a_run-2_T1w",
    "sub-01_ses-a_FLAIR",
    "sub-01_ses-b_T2w",
    "sub-02_ses-a_T1w",
    "sub-03_ses-a_T2w",
]


@pytest.fixture(scope="module")
def bids_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bids")
    for seed, name in enumerate(SCAN_NAMES):
        subject, session = name.split("_")[:2]
        save_nifti(directory / subject / session / "anat" / f"{name}.nii.gz", make_ellipsoid(seed))
    (directory / "participants.tsv").write_text("participant_id\tAge\nsub-01\t61\nsub-02\t99\nsub-03\t70\n")
    return directory


def test_each_run_is_predicted_and_a_subject_without_one_fails(bids_directory):
    model = brainsweep.Model(MODEL_DIRECTORY)
    rows = model.predict(bids_directory)
    assert list(rows[0]) == ["subject", "session", *model.columns]
    assert [row["subject"] for row in rows] == ["sub-01", "sub-01", "sub-02", "sub-03"]
    assert rows[0]["image"].endswith("run-2_T1w.nii.gz")
    assert rows[2]["prediction"] == model.predict(rows[2]["image"])[0]["prediction"]
    assert (rows[3]["qc"], rows[3]["reason"]) == ("failed", "it has no T1w scan")


def test_several_modalities_take_the_first_runs_and_the_participants_columns(bids_directory):
    age = Variable(column="age", is_numeric=True, missing_codes=["99"])
    complete_visit, partial_visit, _ = load_visits_from_bids(bids_directory, ["flair", "T1"], [age])
    assert [path.name.removesuffix(".nii.gz") for path in complete_visit.scans] == [SCAN_NAMES[2], SCAN_NAMES[1]]
    assert complete_visit.values == {"age": 61}
    assert partial_visit.values == {"age": None}
    assert partial_visit.error == "it has no flair scan"


@pytest.mark.parametrize(
    ("modality", "columns", "message"),
    [("PDw", [], "has only FLAIR, T1w, T2w"), ("T1w", ["icv"], "needs the columns icv. Add them to")],
)
def test_dataset_that_lacks_an_input_is_rejected(bids_directory, modality, columns, message):
    variables = [Variable(column=column, is_numeric=True) for column in columns]
    with pytest.raises(brainsweep.UserError, match=message):
        load_visits_from_bids(bids_directory, [modality], variables)


def test_bids_directory_among_scans_is_rejected(bids_directory):
    with pytest.raises(brainsweep.UserError, match="Give it alone"):
        brainsweep.predict(MODEL_DIRECTORY, ["scan.nii", bids_directory])


def test_derivatives_at_several_levels_are_rejected(tmp_path):
    for level in ("P1", "P2"):
        save_nifti(tmp_path / f"sub-01/anat/sub-01_desc-{level}_T1w.nii", make_ellipsoid(0))
    with pytest.raises(brainsweep.UserError, match="Give the raw dataset, or the files of one level"):
        load_visits_from_bids(tmp_path, ["T1w"], [])
