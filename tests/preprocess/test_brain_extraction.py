"""The quick brain extraction against stock deepbet, in this process and in the server."""

import os

import pytest
import torch

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess import assets, offload
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.steps import brain_extraction, stock_tools
from brainsweep.preprocess.steps.engines import load_engine
from brainsweep.utils.errors import UserError


def compute_dice(first_mask, second_mask):
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def test_missing_antspyx_disables_only_itk_engine(monkeypatch):
    monkeypatch.setattr(assets, "find_spec", lambda name: None)
    assert load_engine(PreprocessingSettings(brain="deepbet")).extract_brain is stock_tools.extract_brain
    with pytest.raises(UserError, match="Install brainsweep with Python 3"):
        load_engine(PreprocessingSettings(engine="itk"))


def test_extract_brain_matches_deepbet_on_phantom(phantom):
    expected = stock_tools.extract_brain(phantom.image)
    assert 1000 < phantom.image.with_data(expected).nonzero_volume_ml < 1800
    assert compute_dice(brain_extraction.extract_brain(phantom.image), expected) > 0.985


@pytest.mark.parametrize("pattern", ["stripped/sub-40*", "sites/guys/*"], ids=["fine", "coarse"])
def test_extract_brain_matches_deepbet_on_real_scan(data_directory, pattern):
    scan = read_scan(max(data_directory.glob(pattern))).image.reorient()
    assert compute_dice(brain_extraction.extract_brain(scan), stock_tools.extract_brain(scan)) > 0.985


def test_server_gives_same_mask_and_client_falls_back_to_cpu_without_it(phantom, monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    server = offload.start_brain_server("")
    server.wait_until_ready()
    with monkeypatch.context() as patch:
        patch.setattr(brain_extraction, "get_network", None)  # so that only the server can run a network
        served_mask = brain_extraction.extract_brain(phantom.image)
    assert " with " in offload.describe_preprocessing_hardware()["hardware"]
    assert not caplog.text

    assert server.stop() == 0
    assert torch.equal(brain_extraction.extract_brain(phantom.image), served_mask)
    assert 1000 < phantom.image.with_data(served_mask).nonzero_volume_ml < 2200
    assert "It ran on the CPU instead" in caplog.text
