"""The regions that name a map when the study has no atlas."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from brainsweep.cohorts import resolve
from brainsweep.config.study import Study
from brainsweep.execution import map_weights
from brainsweep.execution.stages import report_atlas
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.regions import weights
from brainsweep.preprocess.regions.quality import TEMPLATE_SPACE_FLAG
from brainsweep.utils.errors import ScanError, UserError
from tests.studies import SmallStudy
from tests.support import make_ellipsoid, save_nifti


def create_study(template_path=None, **settings):
    defaults = {
        "cohorts": {"main": {"table": "main.tsv"}},
        "tasks": {"age": {"cohort": "main", "target": "age", "kind": "regression"}},
        "levels": ["P7"],
        "methods": {"voxels": {}},
        "preprocessing": {"template": template_path},
    }
    return Study.model_validate(defaults | settings)


@pytest.fixture
def segment_regions(working_directory, monkeypatch):
    """Replace the network by a mock that labels everything as the left hippocampus, and report weights as present."""
    labels = Image(torch.full((4, 4, 4), 17, dtype=torch.int16), np.eye(4))
    mock = Mock(return_value=SimpleNamespace(labels=labels, flags=[]))
    monkeypatch.setattr(report_atlas, "segment_regions", mock)
    monkeypatch.setattr(weights, "find_weights", lambda: Path("model.safetensors"))
    monkeypatch.delenv(weights.WEIGHTS_VARIABLE)
    return mock


@pytest.fixture
def template_path(tmp_path):
    return save_nifti(tmp_path / "template.nii.gz", make_ellipsoid(0))


def test_template_is_segmented_once_the_weights_appear_and_again_only_if_it_changes(
    segment_regions, template_path, monkeypatch
):
    study = create_study(template_path)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "find_weights", lambda: None)
        unnamed = report_atlas.load_map_atlas(study)
    assert unnamed.atlas is None
    assert weights.WEIGHTS_URL in unnamed.reason
    assert weights.WEIGHTS_VARIABLE in unnamed.reason

    named = report_atlas.load_map_atlas(study)
    assert named.atlas.names[named.atlas.labels[0, 0, 0]] == "Left-Hippocampus"
    assert (named.source, named.reason) == ("network", "")
    with monkeypatch.context() as patch:
        patch.setattr(weights, "find_weights", lambda: None)
        assert report_atlas.load_map_atlas(study).source == "network"
    assert segment_regions.call_count == 1

    report_atlas.load_map_atlas(create_study(save_nifti(template_path.with_name("other.nii.gz"), make_ellipsoid(1))))
    assert segment_regions.call_count == 2


@pytest.mark.parametrize("is_flagged", [False, True])
def test_template_that_the_network_cannot_label_gives_a_reason_and_no_names(segment_regions, template_path, is_flagged):
    if is_flagged:
        segment_regions.return_value.flags = ["it is not a T1 image."]
    else:
        segment_regions.side_effect = ScanError("it is not a T1 image")
    actual = report_atlas.load_map_atlas(create_study(template_path))
    assert actual.atlas is None
    assert "(it is not a T1 image). Give the study a `report.atlas`." in actual.reason


def test_numerical_error_in_the_template_gives_a_reason_and_no_names(segment_regions, template_path):
    segment_regions.side_effect = IndexError("index -1 is out of bounds")
    actual = report_atlas.load_map_atlas(create_study(template_path))
    assert actual.atlas is None
    assert "index -1 is out of bounds" in actual.reason


def test_custom_template_in_mni_space_is_named(segment_regions, template_path):
    segment_regions.return_value.flags = [TEMPLATE_SPACE_FLAG]
    assert report_atlas.load_map_atlas(create_study(template_path)).source == "network"


def test_disabled_network_gives_no_names_even_if_the_labels_are_cached(segment_regions, template_path, monkeypatch):
    study = create_study(template_path)
    assert report_atlas.load_map_atlas(study).source == "network"
    monkeypatch.setenv(weights.WEIGHTS_VARIABLE, weights.DISABLED_VALUE)
    actual = report_atlas.load_map_atlas(study)
    assert actual.atlas is None
    assert "Unset it" in actual.reason


def test_only_the_report_is_stale_when_the_weights_appear(tmp_path, monkeypatch):
    study = SmallStudy(tmp_path, encoder="unused")
    study.settings |= {"levels": ["P5"], "methods": {"voxels": {}}}
    monkeypatch.setattr(resolve, "find_weights", lambda: None)
    keys_before = study.get_job_keys()
    monkeypatch.setattr(resolve, "find_weights", lambda: Path("model.safetensors"))
    keys_after = study.get_job_keys()
    assert [name for name, key in keys_after.items() if key != keys_before[name]] == ["report/report"]


def test_weights_are_fetched_only_for_unnamed_maps_and_a_failure_is_only_a_message(monkeypatch):
    fetch_weights = Mock(side_effect=UserError("No connection."))
    print_message = Mock()
    monkeypatch.setattr(map_weights, "fetch_weights", fetch_weights)
    monkeypatch.setattr(map_weights, "print_message", print_message)
    monkeypatch.setenv(weights.WEIGHTS_VARIABLE, weights.DISABLED_VALUE)
    map_weights.fetch_map_weights(create_study())
    monkeypatch.delenv(weights.WEIGHTS_VARIABLE)
    map_weights.fetch_map_weights(create_study(levels=["P2"]))
    map_weights.fetch_map_weights(create_study(report={"atlas": {"image": "atlas.nii", "names": "atlas.tsv"}}))
    fetch_weights.assert_not_called()
    map_weights.fetch_map_weights(create_study())
    assert "No connection." in print_message.call_args.args[0]
