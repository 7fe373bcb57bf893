"""Every setting is in the key of the jobs whose results it affects, so changing it leaves no stale result."""

import copy
import shutil
from typing import Literal, get_args, get_origin

import nibabel as nib
import numpy as np
import pytest
from pydantic import BaseModel

from brainsweep.config.methods.registry import METHOD_SETTINGS
from brainsweep.config.tasks import TASK_SETTINGS
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.fitting import PretrainOnCorpus
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.jobs.reports import WriteReport
from brainsweep.preprocess import assets
from brainsweep.preprocess.phantom import make_head
from brainsweep.utils import paths
from tests.studies import SHORT_PRETRAINING, TINY_NETWORK, SmallStudy, create_study_with_every_method, run_jobs
from tests.support import save_nifti
from tests.training.lesion_studies import create_lesion_study

# Planning resolves these fields into scans, cases and jobs, so a test must edit the study file and plan again.
# Each entry is the path of a setting, a valid new value, and the start of the name of a job whose key must change.
EDITS_OF_RESULTS = [
    ("cohorts.main.exclude", ["s11"], "probe/group.mvr"),
    ("folds", 2, "fit/main.mvr"),
    ("repeats", 2, "probe/group.mvr"),
    ("probes", ["linear", "knn"], "probe/group.mvr"),
    ("robustness.copies", 3, "probe/group.voxels"),
    ("methods.mvr.kind", "eigenslices", "fit/main.mvr"),
    ("methods.mvr.invariant", True, "probe/group.mvr"),
    ("methods.mvr.corpus", ["corpus"], "encode/main.mvr"),
    ("methods.mae.corpus", ["corpus", "pilot"], "pretrain/mae"),
    ("methods.mae.with_folds", True, "encode/main.mae"),
    ("methods.mae.pretrained_at", "P2", "encode/main.mae.P1"),
    ("methods.stack.methods", ["voxels", "mae"], "probe/group.stack"),
    ("methods.covariates.columns", ["size"], "probe/group.covariates"),
    ("methods.features.columns", ["volume"], "probe/group.features"),
    ("methods.features.table", "other-features.tsv", "probe/group.features"),
    ("methods.features.row_names", "{partner}", "probe/group.features"),
    ("methods.adapted.lora", {"rank": 4}, "train/group.adapted"),
    ("tasks.group.cohort", "pilot", "probe/group.mvr"),
    ("tasks.group.target", "outcome", "probe/group.mvr"),
    ("tasks.group.positive", "well", "probe/group.mvr"),
    ("tasks.stage.visits", "all", "probe/stage.voxels"),
    ("tasks.group.confounds", ["age"], "probe/group.mvr"),
    ("tasks.stage.classes", {"early": ["a", "b"], "late": ["c"]}, "probe/stage.voxels"),
    ("tasks.spot.input", "levels", "train/spot.mae"),
]
# These add or remove jobs: the start of the name of a job that exists on one side of the edit only.
EDITS_OF_JOBS = [
    ("levels", ["P1", "P2", "P3"], "preprocess/main.P3"),
    ("methods.mvr.levels", ["P2"], "probe/group.mvr.P1"),
    ("methods.mvr.tasks", ["group", "stage"], "probe/stage.mvr"),
    ("methods.mae.untrained", True, "import_encoder/mae-untrained"),
    ("methods.mae.transfer", True, "probe/group.mae-from-P2"),
    ("robustness.scans", 2, "score/group.mvr"),
    ("tasks.group.external", ["pilot"], "score/group.mvr.P2.pilot"),
]
# These change the report, and no job that computes.
EDITS_OF_REPORT = [
    ("tasks.group.margin", 0.1),
    ("tasks.group.unit", "years"),
    ("report.by", ["outcome"]),
    ("report.units", ["fold"]),
    ("report.atlas", {"image": "atlas.nii", "names": "atlas.tsv"}),
    ("methods.medicalnet.native_level", "P1"),
]
EDITED_FIELDS = {edit[0].split(".")[-1] for edit in EDITS_OF_RESULTS + EDITS_OF_JOBS + EDITS_OF_REPORT}
EDITED_FIELDS |= {"cohorts"}  # through the nested key above
EDITED_FIELDS |= {"template", "checkpoint", "different_people"}  # in tests of their own


@pytest.fixture(scope="module")
def base_study(tmp_path_factory, tiny_dinov3):
    """Return a study in which every edit above is valid."""
    directory = tmp_path_factory.mktemp("edits")
    study = SmallStudy(directory, tiny_dinov3, subject_count=24)
    for seed in range(100, 112):
        study.add_subject(f"x{seed}", seed, cohort="pilot")
    study.add_subject("s00", 50, session="2")
    study.add_corpus()
    for index, row in enumerate(study.tables["main"] + study.tables["pilot"]):
        row.setdefault("session", "1")
        row |= {"size": index / 50, "outcome": ("well", "ill")[index // 2 % 2], "stage": "abc"[index % 3]}
        row["partner"] = f"s{(int(row['subject'][1:]) + 1) % 24:02}"
    subjects = dict.fromkeys(row["subject"] for row in study.tables["main"] + study.tables["pilot"])
    for file_name, scale in (("own-features.tsv", 1), ("other-features.tsv", 2)):
        lines = [f"{subject}\t{scale * index}\t{index % 5}" for index, subject in enumerate(subjects)]
        (directory / file_name).write_text("\n".join(["subject\tarea\tvolume", *lines]))
    (directory / "weights.pt").touch()
    save_nifti(directory / "atlas.nii", np.ones((30, 30, 30), np.uint8))
    (directory / "atlas.tsv").write_text("index\tname\n1\tbrain\n")
    masks = create_lesion_study(directory / "masks", subject_count=5)
    masks.write_files()

    settings = study.settings
    settings["levels"] = ["P1", "P2"]
    settings["cohorts"]["masks"] = masks.settings["cohorts"]["main"]
    settings["tasks"]["spot"] = masks.settings["tasks"]["spot"] | {"cohort": "masks"}
    settings["tasks"]["stage"] = {"cohort": "main", "target": "stage", "kind": "classification"}
    settings["methods"] = {
        "mvr": {"components": 2, "tasks": ["group"]},
        "adapted": {"kind": "mvr", "components": 2, "lora": {"rank": 2}, "tasks": ["group"]},
        "voxels": {"invariant": True},
        "mae": SHORT_PRETRAINING | {"corpus": ["corpus"], "untrained": False},
        "scratch": TINY_NETWORK | {"tasks": ["spot"]},
        "medicalnet": {"weights": "weights.pt", "tasks": ["group"]},
        "covariates": {"columns": ["age"]},
        "features": {"table": "own-features.tsv", "row_names": "{subject}", "tasks": ["group"]},
        "stack": {"kind": "ensemble", "methods": ["voxels", "mvr"], "invariant": False, "tasks": ["group"]},
    }
    return study


@pytest.fixture(scope="module")
def base_keys(base_study):
    return base_study.get_job_keys()


def get_keys_after_edit(study, setting_path, value):
    """Return the job keys of a copy of `study` in which the setting at the dotted `setting_path` has `value`."""
    edited_study = copy.deepcopy(study)
    *section_names, field_name = setting_path.split(".")
    section = edited_study.settings
    for name in section_names:
        section = section.setdefault(name, {})
    section[field_name] = value
    return edited_study.get_job_keys()


def list_changed_jobs(previous_keys, keys):
    """List the jobs that exist before and after an edit, and whose keys differ."""
    return [name for name in previous_keys if name in keys and keys[name] != previous_keys[name]]


def test_planning_twice_gives_the_same_keys(base_study, base_keys):
    assert get_keys_after_edit(base_study, "seed", 0) == base_keys


@pytest.mark.parametrize(("setting_path", "value", "job_prefix"), EDITS_OF_RESULTS)
def test_resolved_setting_changes_the_key_of_its_job(base_study, base_keys, setting_path, value, job_prefix):
    keys = get_keys_after_edit(base_study, setting_path, value)
    previous_keys = {key for name, key in base_keys.items() if name.startswith(job_prefix)}
    current_keys = {key for name, key in keys.items() if name.startswith(job_prefix)}
    assert previous_keys
    assert current_keys
    assert not previous_keys & current_keys


@pytest.mark.parametrize(("setting_path", "value", "job_prefix"), EDITS_OF_JOBS)
def test_selecting_setting_adds_or_removes_jobs(base_study, base_keys, setting_path, value, job_prefix):
    keys = get_keys_after_edit(base_study, setting_path, value)
    assert any(name.startswith(job_prefix) for name in keys.keys() ^ base_keys.keys())


@pytest.mark.parametrize(("setting_path", "value"), EDITS_OF_REPORT)
def test_report_setting_changes_only_the_report(base_study, base_keys, setting_path, value):
    keys = get_keys_after_edit(base_study, setting_path, value)
    assert keys.keys() == base_keys.keys()
    assert list_changed_jobs(base_keys, keys) == ["report/report"]


def test_different_people_changes_the_key_of_the_duplicate_check(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    study.settings |= {"levels": ["P7"], "methods": ["voxels"]}
    keys = get_keys_after_edit(study, "different_people", [["main/s00", "main/s01"]])
    assert "find_duplicate_subjects/find_duplicate_subjects" in list_changed_jobs(study.get_job_keys(), keys)


def test_checkpoint_contents_are_in_the_keys(working_directory):
    study = SmallStudy(working_directory, "unused/model")
    study.add_corpus()
    keys_by_epochs = {}
    for epochs in (1, 2):
        study.settings["methods"] = {"mae": SHORT_PRETRAINING | {"corpus": ["corpus"], "epochs": epochs}}
        planning_result = study.resolve_plan()
        planning_result.save()
        job = PretrainOnCorpus(planning_result.plan, "mae", "P2")
        run_jobs(planning_result.plan, job)
        shutil.copy(paths.get_encoder_path(job.get_output_path()), "checkpoint.safetensors")
        study.settings["methods"] = {"mae": {"checkpoint": "checkpoint.safetensors"}}
        keys_by_epochs[epochs] = study.get_job_keys()
    changed_jobs = list_changed_jobs(keys_by_epochs[1], keys_by_epochs[2])
    assert {"import_encoder/mae.P2", "probe/group.mae.P2"} <= set(changed_jobs)


def save_shifted_template(path, shift_mm):
    """Save the default template at 3 mm, moved by `shift_mm` along x."""
    template = nib.load(assets.locate_mni152()).slicer[::3, ::3, ::3]
    affine = template.affine.copy()
    affine[0, 3] += shift_mm
    save_nifti(path, template.get_fdata(dtype=np.float32), affine)


def list_changed_levels(previous_keys, keys):
    """List the levels whose preprocessing jobs have new keys."""
    job_names = [name for name in list_changed_jobs(previous_keys, keys) if name.startswith("preprocess/")]
    return sorted({name.split(".")[1] for name in job_names})


@pytest.fixture
def study_at_every_level(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    study.settings |= {"levels": [f"P{index}" for index in range(8)], "methods": ["voxels"]}
    return study


def test_template_contents_are_in_the_keys_of_aligned_levels(study_at_every_level):
    study = study_at_every_level
    previous_keys = study.get_job_keys()
    study.settings["preprocessing"]["template"] = "template.nii"
    for shift_mm in (0, 6):
        save_shifted_template(study.directory / "template.nii", shift_mm)
        keys = study.get_job_keys()
        assert list_changed_levels(previous_keys, keys) == ["P5", "P6", "P7"]
        previous_keys = keys


def test_brain_extraction_weights_are_in_the_keys_of_their_levels(study_at_every_level, monkeypatch):
    study = study_at_every_level
    for file_name in assets.NETWORK_FILES:
        shutil.copy(assets.locate_deepbet_network(file_name), study.directory / file_name)
    previous_keys = study.get_job_keys()
    monkeypatch.setattr(assets, "locate_deepbet_network", lambda file_name: study.directory / file_name)
    assert study.get_job_keys() == previous_keys

    with (study.directory / assets.NETWORK_FILES[0]).open("ab") as weights_file:
        weights_file.write(b"\0")
    assert list_changed_levels(previous_keys, study.get_job_keys()) == ["P4", "P7"]


def compute_foreground_centre(path):
    """Compute the centre, in mm, of the voxels that differ from the image's corner."""
    image = nib.load(path)
    voxels = image.get_fdata()
    return nib.affines.apply_affine(image.affine, np.argwhere(voxels != voxels[0, 0, 0]).mean(axis=0))


def test_custom_template_sets_the_space_of_the_volumes(working_directory):
    head, _ = make_head(50, False, 0)
    study = SmallStudy(working_directory, "unused/model", subject_count=1)
    save_nifti(working_directory / study.tables["main"][0]["image"], head.data.numpy(), head.affine)
    save_shifted_template(working_directory / "template.nii", 30)
    study.settings |= {"tasks": {}, "levels": ["P7"], "methods": ["voxels"]}
    study.settings["preprocessing"] = {"size": 48, "spacing": 4, "template": "template.nii"}
    planning_result = study.resolve_plan()
    planning_result.save()
    (batch,) = planning_result.plan.cohorts["main"].batches
    run_jobs(planning_result.plan, PreprocessBatch(planning_result.plan, "main", "P7", batch))

    actual_centre = compute_foreground_centre(paths.get_volume_path("main", "P7", "s00_T1w"))
    expected_centre = compute_foreground_centre("template.nii")
    assert expected_centre[0] == pytest.approx(30, abs=1)
    np.testing.assert_allclose(actual_centre, expected_centre, atol=4)


@pytest.fixture(scope="module")
def plan_with_every_kind(tmp_path_factory, tiny_dinov3):
    """Return the plan of a study with every kind of method and of task."""
    directory = tmp_path_factory.mktemp("kinds")
    study = create_study_with_every_method(directory, tiny_dinov3)
    for row in study.tables["main"]:
        row["died"] = 1
    masks = create_lesion_study(directory / "masks", subject_count=5)
    masks.write_files()
    (directory / "weights.pt").touch()
    published = {"weights": str(directory / "weights.pt"), "lora": {}}

    settings = study.settings
    settings["cohorts"]["masks"] = masks.settings["cohorts"]["main"]
    settings["tasks"]["spot"] = masks.settings["tasks"]["spot"] | {"cohort": "masks"}
    settings["tasks"]["life"] = {"cohort": "main", "target": "age", "kind": "survival", "event": "died"}
    settings["tasks"]["age"] = {"cohort": "main", "target": "age", "kind": "regression"}
    settings["methods"] |= {"medicalnet": published, "external": published | {"build": "a:b"}, "morphometry": {}}
    settings["methods"]["jepa"] = settings["methods"]["mae"]
    settings["methods"]["regions"] = {"volumes": ["Left-Hippocampus", "Right-Hippocampus"]}
    return study.resolve_plan().plan


def compute_keys_without_report(plan, study):
    """Compute the set of keys of all jobs but the report, for `plan` with its settings replaced by `study`."""
    graph = JobGraph(plan.model_copy(update={"study": study}))
    return {graph.get_key(job) for job in graph.list_jobs() if not isinstance(job, WriteReport)}


def make_different_value(value, annotation):
    """Make a value of the same type that differs from `value`. It need not be valid."""
    if get_origin(annotation) is Literal:
        return next(other for other in get_args(annotation) if other != value)
    if isinstance(value, list | tuple):
        return value[1:] or [1]
    if isinstance(value, dict):
        return value | {"more": 1}
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    return f"{value}x"


def iterate_mutations(settings, path=()):
    """Yield the path of each field that no edit above covers, with a copy of `settings` in which it differs."""
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, BaseModel):
            for nested_path, mutated_value in iterate_mutations(value, (*path, name)):
                yield nested_path, settings.model_copy(update={name: mutated_value})
        elif name not in EDITED_FIELDS:
            yield (*path, name), settings.model_copy(update={name: make_different_value(value, field.annotation)})


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # a mutated value need not be valid
def test_every_other_field_changes_a_key(plan_with_every_kind):
    plan = plan_with_every_kind
    study = plan.study
    mutated_studies = dict(iterate_mutations(study))
    for section, settings_classes in (("methods", METHOD_SETTINGS), ("tasks", TASK_SETTINGS.values())):
        entries = getattr(study, section)
        for settings_class in settings_classes:
            names = [name for name, entry in entries.items() if type(entry) is settings_class]
            name = [name for name in names if not name.endswith("-untrained")][-1]  # it has adapters, if any has
            for path, settings in iterate_mutations(entries[name], (name,)):
                mutated_studies[path] = study.model_copy(update={section: entries | {name: settings}})
    assert len(mutated_studies) > 200

    original_keys = compute_keys_without_report(plan, study)
    ignored_fields = [
        path for path, mutated in mutated_studies.items() if compute_keys_without_report(plan, mutated) == original_keys
    ]
    assert ignored_fields == []
