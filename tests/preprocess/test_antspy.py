"""The torch engine against antspyx. `make test-ants` runs these on a Python for which antspyx has a build."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.resample import coarsen_image
from brainsweep.preprocess.steps import n4
from brainsweep.preprocess.steps.engines import load_engine
from brainsweep.preprocess.template import Template, load_template
from tests.preprocess.heads import align_head, compute_template_positions
from tests.support import compute_mean_displacement

ants = pytest.importorskip("ants")
antspy = pytest.importorskip("brainsweep.preprocess.steps.antspy")

ITK_ENGINE = load_engine(PreprocessingSettings(engine="itk"))
REFINE_TWICE_SCRIPT = """
import numpy as np

from brainsweep.preprocess.resample import coarsen_image
from brainsweep.preprocess.steps import antspy
from brainsweep.preprocess.steps.correlation_ratio import PoseOptimiser
from brainsweep.preprocess.registration_target import RegistrationTarget
from brainsweep.preprocess.template import load_template

image = coarsen_image(load_template().image, 5.0)
mask = coarsen_image(load_template().mask, 5.0)
optimiser = PoseOptimiser(image, RegistrationTarget.from_image(image, mask.with_data(mask.data > 0.5)))
for _ in range(2):
    print(antspy.refine_affine(optimiser, np.diag([1.05, 1, 0.95, 1]), rigid=False).tolist())
"""


@pytest.fixture(scope="module")
def coarse_template():
    """Resample the template to 3 mm, because ANTs is slow at 1 mm."""
    template = load_template()
    grid = template.create_bounding_grid(3.0, 9.0)
    return Template(grid.resample(template.image), grid.resample_mask(template.mask))


def test_n4_matches_antspyx(phantom):
    scan = coarsen_image(phantom.image, 3.0)
    scan = scan.with_data(scan.data.round() * (scan.data > 20))  # integers with zeros, as a defaced scan has
    scan.data[0, 0, 0] = 1
    expected = np.log(ants.n4_bias_field_correction(antspy.convert_to_ants(scan), return_bias_field=True).numpy())
    assert expected.std() > 0.02

    for image in (scan, scan.with_data(scan.data / 977), scan.with_data((scan.data - 300) / 64)):
        actual = n4.evaluate_log_field(n4.estimate_bias(image), scan.shape).numpy()
        assert np.abs(actual - expected).max() < 1e-3
    actual = n4.evaluate_log_field(ITK_ENGINE.estimate_bias(scan), scan.shape).numpy()
    assert np.abs(actual - expected).max() < 1e-3


def test_both_engines_recover_known_pose(phantom, coarse_template):
    torch_alignment = align_head(phantom.image)
    ants_alignment = align_head(phantom.image, ITK_ENGINE.refine_affine, coarse_template)
    assert not torch_alignment.was_retried
    assert compute_mean_displacement(torch_alignment.to_scan, phantom.to_scan) < 1.5
    assert compute_mean_displacement(ants_alignment.to_scan, phantom.to_scan) < 1.5
    assert compute_mean_displacement(torch_alignment.to_scan, ants_alignment.to_scan) < 1.5


def test_ants_is_deterministic_when_environment_requests_several_threads():
    """The script runs in a new process, since ITK reads its thread count only once."""
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", REFINE_TWICE_SCRIPT], env=environment)
    first_matrix, second_matrix = output.splitlines()
    assert first_matrix == second_matrix


def test_ants_excludes_erased_regions(phantom, coarse_template):
    is_kept = compute_template_positions(phantom.image, phantom.to_scan) @ [0, 0.8, -0.6] < 20
    defaced = phantom.image.with_data(phantom.image.data * torch.tensor(is_kept))
    actual = align_head(defaced, ITK_ENGINE.refine_affine, coarse_template).to_scan
    assert compute_mean_displacement(actual, phantom.to_scan) < 2.5
