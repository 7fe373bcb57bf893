"""The adapters of nibabel's and oneDNN's private interfaces. test_torchscript.py covers TorchScript's file format."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from isal.igzip import BadGzipFile

from brainsweep.preprocess.io.nibabel_adapter import read_proxy_voxels, silence_header_repairs
from brainsweep.preprocess.steps.torch_adapter import apply_convolution, apply_transposed_convolution
from tests.preprocess.scan_files import VOXELS, create_nifti


def test_read_proxy_voxels_verifies_gzip_checksum(tmp_path):
    path = tmp_path / "a.nii.gz"
    content = bytearray(gzip.compress(create_nifti().to_bytes()))
    path.write_bytes(content)
    np.testing.assert_array_equal(read_proxy_voxels(nib.load(path).dataobj), VOXELS)

    proxy = nib.load(path).dataobj
    content[-8] ^= 0x01  # the first byte of the CRC-32
    path.write_bytes(content)
    with pytest.raises(BadGzipFile):
        read_proxy_voxels(proxy)


def test_silence_header_repairs_suppresses_nibabel_log(caplog):
    silence_header_repairs()
    header = nib.Nifti1Header()
    header["pixdim"][1] = -1
    header.check_fix()
    assert header["pixdim"][1] == 1
    assert not caplog.records


@pytest.mark.parametrize("strides", [[1, 1, 1], [2, 2, 2], [1, 1, 2]])
def test_apply_convolution_matches_conv3d(strides):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 3, 6, 7, 8, generator=generator)
    weight = torch.randn(4, 3, 3, 3, 3, generator=generator)
    expected = F.conv3d(x, weight, stride=strides, padding=1)
    torch.testing.assert_close(apply_convolution(x, weight, strides, padding=1), expected, atol=1e-4, rtol=0)


def test_apply_transposed_convolution_matches_conv_transpose3d():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 3, 6, 7, 8, generator=generator)
    weight = torch.randn(3, 4, 3, 3, 3, generator=generator)
    expected = F.conv_transpose3d(x, weight, stride=2, padding=1, output_padding=1)
    torch.testing.assert_close(apply_transposed_convolution(x, weight, stride=2), expected, atol=1e-4, rtol=0)
