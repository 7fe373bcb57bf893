"""Fixtures with one synthetic head and one real head, which the tests must not modify."""

import numpy as np
import pytest

from brainsweep.preprocess.phantom import make_head
from brainsweep.preprocess.pipeline import run_steps
from brainsweep.preprocess.source import ScanSource
from tests.preprocess.heads import COARSE_SETTINGS, Phantom, RealHead, compute_template_positions


@pytest.fixture(scope="session")
def phantom():
    image, to_scan = make_head(50, is_patient=False, seed=0)
    return Phantom(image.reorient(), to_scan)


@pytest.fixture(scope="session")
def real_head(data_directory, tmp_path_factory):
    path = data_directory / "ixi/t1/IXI093.nii.gz"
    state = run_steps(ScanSource(path, tmp_path_factory.mktemp("head"), COARSE_SETTINGS), "P7")
    voxels = state.raw.data.numpy()
    brain_mask = state.foreground.data.numpy()
    return RealHead(
        path=path,
        image=state.raw,
        voxels=voxels / np.quantile(voxels[brain_mask], 0.8),
        brain_mask=brain_mask,
        to_scan=state.grid.to_scan,
        template_positions=compute_template_positions(state.raw, state.grid.to_scan),
    )
