"""Wrap the private parts of torch that brain extraction uses: oneDNN's operators, and the TorchScript file format.

oneDNN is called directly, because torch's dispatcher selects a slow kernel for small feature maps.

A TorchScript file is read without `torch.jit`, which torch 2.16 removed. The file is a zip archive. Its `data.pkl` is
a pickled tree of modules, whose tensors refer to raw arrays in `data/`.
"""

import pickle
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, override
from zipfile import Path as ZipPath
from zipfile import ZipFile

import numpy as np
import torch
import torch.nn.functional as F

ONES = [1, 1, 1]


def apply_convolution(x: torch.Tensor, weight: torch.Tensor, strides: list[int], padding: int) -> torch.Tensor:
    """Compute `F.conv3d` without a bias, with oneDNN if `x` is on a CPU that has it.

    Parameters
    ----------
    x : Tensor of shape (batch, input channels, x, y, z)
        The feature maps.
    weight : Tensor of shape (output channels, input channels, kx, ky, kz)
        The kernel.
    strides
        The stride along each of the three axes.
    padding
        The number of zeros to add at both ends of each axis.

    Returns
    -------
    Tensor of shape (batch, output channels, x', y', z')
        The convolved feature maps.
    """
    if _supports_onednn(x):
        return torch.mkldnn_convolution(x, weight, None, [padding] * 3, strides, ONES, 1)
    return F.conv3d(x, weight, None, strides, padding)


def apply_transposed_convolution(x: torch.Tensor, weight: torch.Tensor, stride: int) -> torch.Tensor:
    """Compute `F.conv_transpose3d` without a bias, with oneDNN if `x` is on a CPU that has it.

    Parameters
    ----------
    x : Tensor of shape (batch, input channels, x, y, z)
        The feature maps.
    weight : Tensor of shape (input channels, output channels, 3, 3, 3)
        The kernel.
    stride
        The upsampling factor, at least 2. The padding and the output padding are both 1.

    Returns
    -------
    Tensor of shape (batch, output channels, x', y', z')
        The upsampled feature maps: twice the size along each axis if `stride` is 2.
    """
    if _supports_onednn(x):
        # The arguments after the bias are the padding, the output padding, the strides, the dilation, the number of
        # groups, and three that describe a fused activation.
        return torch.ops.mkldnn._convolution_transpose_pointwise(
            x, weight, None, ONES, ONES, [stride] * 3, ONES, 1, "none", [], ""
        )
    return F.conv_transpose3d(x, weight, None, stride, padding=1, output_padding=1)


def read_state_dict(path: Path) -> dict[str, torch.Tensor]:
    """Read the float32 tensors of a TorchScript file, without running any of its code.

    Parameters
    ----------
    path
        A file written by `torch.jit.save`.

    Returns
    -------
    dict
        CPU tensors, with the keys of the module's `state_dict`.

    Raises
    ------
    pickle.UnpicklingError
        If the file refers to anything but modules and float32 tensors.
    """
    with ZipFile(path) as archive:
        (root,) = ZipPath(archive).iterdir()
        with (root / "data.pkl").open("rb") as stream:
            module = _TensorUnpickler(stream, root / "data").load()
    return dict(_iterate_tensors(module, prefix=""))


def _supports_onednn(x: torch.Tensor) -> bool:
    """Return whether oneDNN can process `x`."""
    return x.is_cpu and torch.backends.mkldnn.is_available()


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_autograd_state: object
) -> torch.Tensor:
    """Create a view of a flat `storage`, in place of `torch._utils._rebuild_tensor_v2`."""
    return storage.as_strided(shape, strides, offset)


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `ALLOWED_GLOBALS`, and replaces each module class with a plain namespace."""

    ALLOWED_GLOBALS = {
        ("collections", "OrderedDict"): OrderedDict,
        ("torch", "FloatStorage"): np.dtype("<f4"),
        ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    }

    def __init__(self, stream: IO[bytes], storage_directory: ZipPath) -> None:
        super().__init__(stream)
        self.storage_directory = storage_directory

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return SimpleNamespace
        if (module, name) not in self.ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a file of weights")
        return self.ALLOWED_GLOBALS[module, name]

    @override
    def persistent_load(self, reference: tuple[str, np.dtype, str, str, int]) -> torch.Tensor:
        """Read the raw array that `reference` names, as a flat float32 tensor."""
        _, dtype, key, _, element_count = reference
        values = np.frombuffer((self.storage_directory / key).read_bytes(), dtype, element_count)
        return torch.from_numpy(values.astype(np.float32))


def _iterate_tensors(module: SimpleNamespace, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor of `module` and of its submodules, with its dotted name after `prefix`."""
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            yield prefix + name, value
        elif isinstance(value, SimpleNamespace):
            yield from _iterate_tensors(value, f"{prefix}{name}.")
