"""Evaluate dilated convolutions on a cube at full resolution only where the brain is.

The brain fills a tenth of the cube, but the rest cannot be cropped away: it enters the statistics of the instance
norms, and lies within reach of the dilated kernels. So each convolution is computed twice:

- exactly, in *slabs*: thin boxes that together cover the brain;
- approximately, for each *cell* of 4³ voxels of the whole cube, with the dilation rounded to whole cells.

The cells stand in for the voxels outside the slabs. Tensors have their channels on the last axis. *Moments* are a
float64 tensor of shape (2, channels): the contribution of some voxels to the cube's mean, and to its mean square.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from brainsweep.utils.separable import apply_along_axes, compute_bounding_box

CELL_SIZE = 4
CELL_CENTRE = CELL_SIZE // 2
# An upsampled scan has a period of 2 or 4 voxels, which samples at a stride of 4 would alias.
IMAGE_SAMPLE_STRIDE = 3

type Box = tuple[slice, ...]
type Activation = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class SlabLayout:
    """The parts of a cube that are computed exactly.

    Attributes
    ----------
    slabs
        Boxes of voxels. Each is one cell thick along the first axis, and is made of whole cells.
    is_approximated : Tensor of shape (cells, cells, cells)
        Whether each cell lies outside the slabs.
    """

    slabs: list[Box]
    is_approximated: torch.Tensor

    @classmethod
    def from_mask(cls, mask: torch.Tensor) -> SlabLayout:
        """Create the smallest slabs that cover `mask`, a non-empty boolean cube whose side is a number of cells."""
        is_required = F.max_pool3d(mask[None].float(), CELL_SIZE)[0] > 0
        is_approximated = torch.ones_like(is_required)
        slabs = []
        for index in is_required.any(dim=(1, 2)).nonzero().flatten().tolist():
            _, rows, columns = compute_bounding_box(is_required[index : index + 1])
            cells = (slice(index, index + 1), rows, columns)
            is_approximated[cells] = False
            slabs.append(tuple(slice(axis.start * CELL_SIZE, axis.stop * CELL_SIZE) for axis in cells))
        return cls(slabs, is_approximated)

    @property
    def side(self) -> int:
        """The cube's side, in voxels."""
        return len(self.is_approximated) * CELL_SIZE

    @property
    def bounding_box(self) -> Box:
        """The smallest box of voxels that contains every slab."""
        cells = compute_bounding_box(~self.is_approximated)
        return tuple(slice(axis.start * CELL_SIZE, axis.stop * CELL_SIZE) for axis in cells)


class FeatureMap:
    """One layer's output: exact in the slabs, and approximate in the cells.

    Parameters
    ----------
    cube : Tensor of shape (x, y, z)
        The input of the first convolution, which must not be dilated.
    layout
        The slabs.
    max_dilation
        The largest dilation that `convolve` will be given.

    Attributes
    ----------
    slab_values : list of Tensor of shape (CELL_SIZE, y, z, channels)
        The values in each slab.
    cell_values : Tensor of shape (cells, cells, cells, channels)
        The value at the centre of each cell.
    """

    slab_values: list[torch.Tensor]
    cell_values: torch.Tensor

    def __init__(self, cube: torch.Tensor, layout: SlabLayout, max_dilation: int) -> None:
        self.slab_values = []
        self._cube = cube
        self._layout = layout
        self._max_dilation = max_dilation
        self._buffer: torch.Tensor | None = None

    def convolve(self, kernel: torch.Tensor, dilation: int) -> torch.Tensor:
        """Replace the values with their convolution, and return its moments."""
        if not self.slab_values:
            return self._convolve_cube(kernel)
        window, origin = self._assemble_window(dilation)
        self.slab_values = self._convolve_slabs(window, origin, kernel, dilation)
        self.cell_values = _convolve_cells(self.cell_values, kernel, dilation)
        weights = self._layout.is_approximated / self._layout.is_approximated.numel()
        return self._compute_slab_moments() + _compute_moments(self.cell_values, weights)

    def activate(self, activation: Activation) -> None:
        """Apply `activation` to every value. Then give each cell inside a slab its exact value."""
        self.cell_values = activation(self.cell_values)
        centres = (slice(CELL_CENTRE, None, CELL_SIZE),) * 3
        for index, slab in enumerate(self._layout.slabs):
            self.slab_values[index] = activation(self.slab_values[index])
            self.cell_values[_get_cells(slab)] = self.slab_values[index][centres]

    def _convolve_cube(self, kernel: torch.Tensor) -> torch.Tensor:
        """Set the values to the convolution of the input cube, and return their moments."""
        padded = F.pad(self._cube, [1] * 6)[..., None]
        self.slab_values = self._convolve_slabs(padded, [-1, -1, -1], kernel, 1)
        self.cell_values = _convolve(padded[CELL_CENTRE:, CELL_CENTRE:, CELL_CENTRE:], kernel, stride=CELL_SIZE)

        # Each sample stands for the voxels up to the next sample.
        samples = _convolve(padded, kernel, stride=IMAGE_SAMPLE_STRIDE)
        sample_indices = torch.arange(self._layout.side, device=samples.device) // IMAGE_SAMPLE_STRIDE
        voxel_counts = F.one_hot(sample_indices).unflatten(0, (-1, CELL_SIZE)).sum(1).T  # (samples, cells)
        weights = apply_along_axes(self._layout.is_approximated.float(), [voxel_counts / self._layout.side] * 3)
        return self._compute_slab_moments() + _compute_moments(samples, weights)

    def _assemble_window(self, dilation: int) -> tuple[torch.Tensor, list[int]]:
        """Return the voxels within `dilation` of the slabs' bounding box, and the cube's index of the first of them.

        A voxel outside the slabs takes its cell's value, and one outside the cube is 0.
        """
        padded_cells = F.pad(self.cell_values, [0, 0, *[math.ceil(dilation / CELL_SIZE)] * 6])
        margin = _round_up_to_cells(dilation)
        box = self._layout.bounding_box
        cells = padded_cells[_get_cells(tuple(slice(axis.start, axis.stop + 2 * margin) for axis in box))]

        window = self._allocate_window([size * CELL_SIZE for size in cells.shape[:3]])
        for planes, cell_plane in zip(window.split(CELL_SIZE), cells, strict=True):
            rows = cell_plane.repeat_interleave(CELL_SIZE, dim=1)
            planes.unflatten(1, (-1, CELL_SIZE)).copy_(rows[None, :, None])

        origin = [axis.start - margin for axis in box]
        for slab, values in zip(self._layout.slabs, self.slab_values, strict=True):
            window[_offset_box(slab, origin)] = values
        return window, origin

    def _allocate_window(self, shape: list[int]) -> torch.Tensor:
        """Return uninitialised values for `shape` voxels. All layers share the memory, which is about 1 GB."""
        channel_count = self.cell_values.shape[-1]
        if self._buffer is None:
            max_margin = _round_up_to_cells(self._max_dilation)
            max_sizes = [axis.stop - axis.start + 2 * max_margin for axis in self._layout.bounding_box]
            self._buffer = self.cell_values.new_empty(math.prod(max_sizes) * channel_count)
        return self._buffer[: math.prod(shape) * channel_count].view(*shape, channel_count)

    def _convolve_slabs(
        self, window: torch.Tensor, origin: list[int], kernel: torch.Tensor, dilation: int
    ) -> list[torch.Tensor]:
        """Compute the convolution in each slab, from a `window` whose first voxel has the cube's index `origin`."""
        outputs = []
        for slab in self._layout.slabs:
            inputs = window[_offset_box(slab, origin, margin=dilation)]
            if dilation > CELL_SIZE:
                # The kernel reads only three groups of planes, so the planes between them need not be copied.
                inputs = torch.cat([inputs[start : start + CELL_SIZE] for start in (0, dilation, 2 * dilation)])
            outputs.append(_convolve(inputs, kernel, dilation=(min(dilation, CELL_SIZE), dilation, dilation)))
        return outputs

    def _compute_slab_moments(self) -> torch.Tensor:
        """Compute the moments of the voxels in the slabs."""
        sums = []
        for values in self.slab_values:
            rows = values.flatten(0, 1)  # summing long rows first is faster than summing 24 channels at a time
            sums.append(torch.stack([rows.sum(0), rows.square().sum(0)]).double().sum(1))
        return torch.stack(sums).sum(0) / self._layout.side**3


def _convolve(
    values: torch.Tensor,
    kernel: torch.Tensor,
    *,
    stride: int = 1,
    dilation: int | tuple[int, int, int] = 1,
    padding: int = 0,
) -> torch.Tensor:
    """Apply `F.conv3d` to `values`, of shape (x, y, z, channels)."""
    inputs = values.contiguous()[None].movedim(-1, 1)
    return F.conv3d(inputs, kernel, None, stride, padding, dilation)[0].movedim(0, -1).contiguous()


def _convolve_cells(cell_values: torch.Tensor, kernel: torch.Tensor, dilation: int) -> torch.Tensor:
    """Approximate a convolution whose `dilation` is in voxels, on values that are a cell apart."""
    if dilation < CELL_CENTRE:
        # Rounding would put every tap on one cell, so the outer taps are interpolated between two cells.
        fraction = dilation / CELL_SIZE
        interpolation = kernel.new_tensor([[fraction, 0, 0], [1 - fraction, 1, 1 - fraction], [0, 0, fraction]])
        kernel = apply_along_axes(kernel, [interpolation] * 3)
    cell_dilation = max(1, round(dilation / CELL_SIZE))
    return _convolve(cell_values, kernel, dilation=cell_dilation, padding=cell_dilation)


def _compute_moments(values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Compute the moments of `values`, of shape (x, y, z, channels). `weights` are their fractions of the cube."""
    plane_weights = weights.flatten(1)[:, None]
    planes = values.flatten(1, 2)
    return torch.cat([plane_weights @ planes, plane_weights @ planes.square()], dim=1).double().sum(0)


def _round_up_to_cells(voxel_count: int) -> int:
    """Round `voxel_count` up to a multiple of `CELL_SIZE`."""
    return math.ceil(voxel_count / CELL_SIZE) * CELL_SIZE


def _get_cells(box: Box) -> Box:
    """Return the indices of the cells in a `box` of voxels."""
    return tuple(slice(axis.start // CELL_SIZE, axis.stop // CELL_SIZE) for axis in box)


def _offset_box(box: Box, origin: Sequence[int], margin: int = 0) -> Box:
    """Return `box`, enlarged by `margin`, in the indices of an array whose first voxel is at `origin`."""
    return tuple(
        slice(axis.start - start - margin, axis.stop - start + margin) for axis, start in zip(box, origin, strict=True)
    )
