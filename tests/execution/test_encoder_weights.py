"""Tests of the message for a 2D encoder that cannot be downloaded."""

from pathlib import Path

import huggingface_hub
import pytest

from brainsweep.config.loading import load_study
from brainsweep.execution.encoder_weights import fetch_encoder_weights, get_or_download_weights
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_json

STUDY_PATH = Path("study.yaml")
STUDY_TEXT = """\
cohorts: {a: {synthetic: 10}}
tasks: {group: {cohort: a, target: group, kind: classification, confounds: [age]}}
levels: [P2, P7]
"""


@pytest.fixture(autouse=True)
def gated_hub(working_directory, monkeypatch):
    """Replace the hub with one that supplies only the configuration of DINOv2-small."""
    snapshot_directory = working_directory / "snapshot"
    config = {"model_type": "dinov2", "patch_size": 14, "hidden_size": 384, "num_hidden_layers": 12}
    write_json(snapshot_directory / "config.json", config)

    def download_snapshot(model, **options):
        if model != "facebook/dinov2-small":
            raise OSError("401 Client Error")
        return snapshot_directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)


def load_text(text):
    STUDY_PATH.write_text(text)
    return load_study([STUDY_PATH])


def list_suggested_lines(study_text, fetch_weights=fetch_encoder_weights):
    with pytest.raises(UserError, match="ask for access") as error:
        fetch_weights(load_text(study_text))
    return [line for line in str(error.value).splitlines() if line.startswith(("encoder:", "methods:"))]


@pytest.mark.parametrize("fetch_weights", [fetch_encoder_weights, get_or_download_weights])
def test_each_line_suggested_at_gate_gives_study_that_passes_it(fetch_weights):
    encoder_line, methods_line = list_suggested_lines(STUDY_TEXT, fetch_weights)
    assert get_or_download_weights(load_text(STUDY_TEXT + encoder_line)).name == "snapshot"
    methods = load_text(STUDY_TEXT + methods_line).methods
    assert methods["ensemble"].levels == ["P7"]
    assert not any(method.uses_2d_encoder for method in methods.values())


@pytest.mark.parametrize("study_text", [STUDY_TEXT + "methods: [slices]", STUDY_TEXT.replace(", P7", "")])
def test_ensemble_is_not_suggested_for_other_methods_or_unaligned_levels(study_text):
    assert list_suggested_lines(study_text) == ["encoder: {model: facebook/dinov2-small, image_size: 224}"]
