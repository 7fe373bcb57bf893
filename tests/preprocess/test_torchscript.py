"""deepbet's weights and networks without `torch.jit`. `make test-ants` also runs the comparison with TorchScript."""

import pickle
from fractions import Fraction
from zipfile import ZipFile

import pytest
import torch

from brainsweep.preprocess.assets import NETWORK_FILES, locate_deepbet_network
from brainsweep.preprocess.steps.stock_tools import StockLinkNet
from brainsweep.preprocess.steps.torch_adapter import read_state_dict

# The mean probability of brain in each half of the first axis, from `torch.jit.load` of torch 2.15.
TRACED_MEANS = {"bbox_model.pt": [0.2145632, 0.1004052], "model.pt": [0.5223939, 0.1970573]}


def create_input_batch():
    """Create a textured Gaussian blob, with shape (1, 1, 64, 64, 64)."""
    coordinates = torch.linspace(-1, 1, 64)
    x, y, z = torch.meshgrid(coordinates, coordinates, coordinates, indexing="ij")
    envelope = torch.exp(-3 * ((x - 0.1) ** 2 + y**2 + z**2))
    texture = 1 + 0.2 * torch.sin(9 * x + 5 * y * z)
    return (envelope * texture)[None, None]


@pytest.mark.parametrize("file_name", NETWORK_FILES)
def test_stock_network_reproduces_recorded_torchscript_output(file_name):
    probabilities = StockLinkNet(file_name)(create_input_batch())
    actual = probabilities[0, 1].reshape(2, -1).mean(1).tolist()
    assert actual == pytest.approx(TRACED_MEANS[file_name], rel=1e-4)


@pytest.mark.skipif(torch.__version__ >= (2, 16), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit.load` is")
@pytest.mark.parametrize("file_name", NETWORK_FILES)
def test_stock_network_equals_torchscript_bitwise(file_name):
    traced_network = torch.jit.load(locate_deepbet_network(file_name))
    network = StockLinkNet(file_name)
    torch.testing.assert_close(network.weights, dict(traced_network.state_dict()), rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(network(create_input_batch()), traced_network(create_input_batch()))


def test_read_state_dict_rejects_globals_outside_allowlist(tmp_path):
    with ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Fraction(1, 3)))
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction is not allowed"):
        read_state_dict(tmp_path / "model.pt")
