"""Load and run brainchop's `mindsnap`, the network that labels 103 regions.

The network is 13 dilated convolutions on a cube of 256³ voxels, each followed by an instance norm and a GELU.
`feature_map` evaluates them at full resolution only where the brain is, and estimates the norms' statistics.

Those estimates have a bias of a few per cent. It comes mostly from the zero padding at the cube's faces, so it is
nearly the same for every scan. The *calibration* is that bias, which `python -m benchmarks.regions calibrate` measures
against the whole cube.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from brainsweep.preprocess.regions.feature_map import Activation, FeatureMap, SlabLayout
from brainsweep.utils import hardware

DILATIONS = (1, 3, 5, 7, 13, 19, 31, 19, 13, 7, 5, 3, 1)
NORM_EPSILON = 1e-5
CALIBRATION_PATH = Path(__file__).with_name("calibration.tsv")


class Layer(NamedTuple):
    """One convolution with its instance norm.

    Attributes
    ----------
    kernel : Tensor of shape (output channels, input channels, 3, 3, 3)
        The convolution's weights. It has no bias.
    scale, shift : Tensor of shape (output channels,)
        The norm's affine parameters.
    dilation
        The distance between the kernel's taps, in voxels.
    calibration : Tensor of shape (2, output channels)
        What to add to the estimated mean, in estimated standard deviations; and to the log of the latter.
    """

    kernel: torch.Tensor
    scale: torch.Tensor
    shift: torch.Tensor
    dilation: int
    calibration: torch.Tensor

    def estimate_statistics(self, moments: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each channel's calibrated mean and standard deviation, from the `moments` of a `FeatureMap`."""
        mean, mean_square = moments
        deviation = (mean_square - mean**2).clamp(min=0).sqrt()
        mean_correction, log_deviation_correction = self.calibration
        return mean + mean_correction * deviation, deviation * log_deviation_correction.exp()

    def build_activation(self, mean: torch.Tensor, deviation: torch.Tensor) -> Activation:
        """Build the instance norm and the GELU, for values with each channel's `mean` and standard `deviation`."""
        gain = (self.scale / (deviation**2 + NORM_EPSILON).sqrt()).float()
        offset = (self.shift - mean * gain).float()
        # The authors use GELU's tanh approximation. The exact one is within 0.0005 of it, and four times as fast.
        return lambda values: F.gelu(torch.addcmul(offset, values, gain))


@dataclass(frozen=True)
class RegionNetwork:
    """The weights of `mindsnap`, and its forward pass.

    Attributes
    ----------
    layers
        The convolutions, in order.
    head_weight : Tensor of shape (classes, channels)
        The weights of the linear classifier of each voxel.
    head_bias : Tensor of shape (classes,)
        The classifier's bias.
    """

    layers: list[Layer]
    head_weight: torch.Tensor
    head_bias: torch.Tensor

    @classmethod
    def load(cls, path: Path) -> RegionNetwork:
        """Load the published safetensors file onto the current device, as float32."""
        tensors = {name: tensor.to(hardware.get_device(), torch.float32) for name, tensor in load_file(path).items()}
        calibrations = hardware.to_tensor(np.loadtxt(CALIBRATION_PATH)).view(len(DILATIONS), 2, -1)
        layers = []
        for index, dilation in enumerate(DILATIONS):
            kernel = tensors[f"m.model.{3 * index}.weight"].contiguous(memory_format=torch.channels_last_3d)
            scale = tensors[f"m.model.{3 * index + 1}.weight"]
            shift = tensors[f"m.model.{3 * index + 1}.bias"]
            layers.append(Layer(kernel, scale, shift, dilation, calibrations[index]))
        return cls(layers, tensors["m.seq_conv_argmax.weight"].flatten(1), tensors["m.seq_conv_argmax.bias"])

    @torch.no_grad()
    def predict_classes(self, cube: torch.Tensor, layout: SlabLayout) -> torch.Tensor:
        """Classify the voxels of the slabs.

        Parameters
        ----------
        cube : Tensor of shape (x, y, z)
            The normalised scan, at 1 mm in LIA order.
        layout
            The slabs to classify. They must cover the brain.

        Returns
        -------
        Tensor of shape (x, y, z)
            The class of each voxel, as uint8. It is 0, the background, outside the slabs.
        """
        features = FeatureMap(cube, layout, max(layer.dilation for layer in self.layers))
        for layer in self.layers:
            moments = features.convolve(layer.kernel, layer.dilation)
            features.activate(layer.build_activation(*layer.estimate_statistics(moments)))

        classes = torch.zeros_like(cube, dtype=torch.uint8)
        for slab, values in zip(layout.slabs, features.slab_values, strict=True):
            classes[slab] = self.classify_voxels(values)
        return classes

    def classify_voxels(self, values: torch.Tensor) -> torch.Tensor:
        """Return the most likely class for each of the last layer's `values`, of shape (..., channels)."""
        return F.linear(values, self.head_weight, self.head_bias).max(-1).indices
