"""The fixtures that all tests share."""

import os
from pathlib import Path

import pytest

from brainsweep.preprocess.regions.weights import find_weights
from brainsweep.utils import hardware

hardware.configure_process(thread_count=1)  # the tests run in parallel instead
hardware.hide_gpus()  # their tensors and their expected values are those of a CPU

DATA_DIRECTORY = Path(os.environ.get("BRAINSWEEP_DATA", Path(__file__).parents[2] / "shared/data"))
WEIGHTS_DIRECTORY = Path(os.environ.get("BRAINSWEEP_WEIGHTS", Path(__file__).parents[2] / "shared/weights"))
os.environ["BRAINSWEEP_WEIGHTS"] = "none"  # or each study with maps would download them, and segment its template


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of real scans, or skip the test if there is none."""
    if not DATA_DIRECTORY.is_dir():
        pytest.skip(f"real scans are not at {DATA_DIRECTORY}; set BRAINSWEEP_DATA")
    return DATA_DIRECTORY


@pytest.fixture
def region_weights(monkeypatch):
    """Make the weights of the regions network available and return their path, or skip the test."""
    monkeypatch.setenv("BRAINSWEEP_WEIGHTS", str(WEIGHTS_DIRECTORY))
    path = find_weights()
    if path is None:
        pytest.skip(f"the regions network is not in {WEIGHTS_DIRECTORY}; set BRAINSWEEP_WEIGHTS")
    return path


@pytest.fixture(scope="session")
def tiny_dinov3(tmp_path_factory):
    """Return the directory of a small random DINOv3, with register tokens as the released ones have."""
    from tests.support import save_tiny_encoder  # imports torch, which must follow the thread settings

    return save_tiny_encoder(tmp_path_factory.mktemp("dinov3"))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty temporary directory, and return it."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
