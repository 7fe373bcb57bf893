"""MedicalNet's dilated 3D ResNet. The attribute names are the keys of its checkpoints."""

from collections.abc import Sequence
from typing import override

import torch
import torch.nn.functional as F
from torch import nn

# The width, stride and dilation of each stage.
STAGES = ((64, 1, 1), (128, 2, 1), (256, 1, 2), (512, 1, 4))
BOTTLENECK_EXPANSION = 4


class DilatedResNet(nn.Module):
    """A ResNet that maps (batch, 1, x, y, z) volumes to feature maps of an eighth of their size along each axis.

    Parameters
    ----------
    block_counts
        The number of residual blocks in each of the four stages.
    has_bottlenecks
        Whether a block has three convolutions (1³, 3³, 1³) rather than two (3³, 3³).
    has_projections
        Whether a shortcut that changes the shape is a convolution, rather than subsampling and zero padding.
    """

    def __init__(self, block_counts: Sequence[int], *, has_bottlenecks: bool, has_projections: bool) -> None:
        super().__init__()
        channel_count = STAGES[0][0]
        self.conv1 = _make_convolution(1, channel_count, 7, stride=2)
        self.bn1 = nn.BatchNorm3d(channel_count)
        for number, (block_count, (width, stride, dilation)) in enumerate(zip(block_counts, STAGES, strict=True), 1):
            stage = nn.Sequential()
            for index in range(block_count):
                block_stride = stride if index == 0 else 1
                block = ResidualBlock(channel_count, width, block_stride, dilation, has_bottlenecks, has_projections)
                stage.append(block)
                channel_count = block.output_channels
            self.add_module(f"layer{number}", stage)

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        x = F.max_pool3d(self.bn1(self.conv1(volumes)).relu_(), 3, stride=2, padding=1)
        for number in range(1, len(STAGES) + 1):
            x = self.get_submodule(f"layer{number}")(x)
        return x


class ResidualBlock(nn.Module):
    """A basic or bottleneck residual block.

    Parameters
    ----------
    input_channels
        The number of channels of the input.
    width
        The number of channels inside the block. A bottleneck's output has `BOTTLENECK_EXPANSION` times as many.
    stride, dilation
        The stride of the first 3³ convolution, and the dilation of every 3³ convolution.
    is_bottleneck
        Whether the block has three convolutions (1³, 3³, 1³) rather than two (3³, 3³).
    has_projection
        Whether a shortcut that changes the shape is a convolution, rather than subsampling and zero padding.
    """

    def __init__(
        self, input_channels: int, width: int, stride: int, dilation: int, is_bottleneck: bool, has_projection: bool
    ) -> None:
        super().__init__()
        self.stride = stride
        self.output_channels = width * BOTTLENECK_EXPANSION if is_bottleneck else width
        if is_bottleneck:
            convolutions = [
                _make_convolution(input_channels, width, 1),
                _make_convolution(width, width, 3, stride, dilation),
                _make_convolution(width, self.output_channels, 1),
            ]
        else:
            convolutions = [
                _make_convolution(input_channels, width, 3, stride, dilation),
                _make_convolution(width, width, 3, dilation=dilation),
            ]
        self.convolution_count = len(convolutions)
        for number, convolution in enumerate(convolutions, 1):
            self.add_module(f"conv{number}", convolution)
            self.add_module(f"bn{number}", nn.BatchNorm3d(convolution.out_channels))
        self.downsample = None
        if has_projection and input_channels != self.output_channels:
            projection = _make_convolution(input_channels, self.output_channels, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm3d(self.output_channels))

    @override
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = x
        for number in range(1, self.convolution_count + 1):
            residual = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(residual))
            if number < self.convolution_count:
                residual = residual.relu_()
        return residual.add_(self._apply_shortcut(x)).relu_()

    def _apply_shortcut(self, x: torch.Tensor) -> torch.Tensor:
        """Bring the block's input to the shape of its output."""
        if self.downsample is not None:
            return self.downsample(x)
        if x.shape[1] == self.output_channels:
            return x
        # As in the original, no gradient flows through a zero-padded shortcut.
        subsampled = x.detach()[..., :: self.stride, :: self.stride, :: self.stride]
        extra_channel_count = self.output_channels - x.shape[1]
        return F.pad(subsampled, (0, 0, 0, 0, 0, 0, 0, extra_channel_count))


def _make_convolution(
    input_channels: int, output_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> nn.Conv3d:
    """Create a convolution with no bias, padded so that only its stride changes the size."""
    padding = dilation * (kernel_size // 2)
    return nn.Conv3d(input_channels, output_channels, kernel_size, stride, padding, dilation, bias=False)
