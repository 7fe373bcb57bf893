"""Extract the brain with deepbet's two networks and its procedure, on an eighth of the voxels.

deepbet enlarges the brain to 256³ voxels, and its first layer halves that again. Here that layer's kernel is folded to
take 128³ voxels, so every later layer works at the scale that it was trained on. The last layer's logits are
interpolated to the scan's grid.
"""

from functools import cache

import cc3d
import fill_voids
import numpy as np
import torch
import torch.nn.functional as F

from brainsweep.preprocess.assets import NETWORK_FILES, locate_deepbet_network
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.offload import request_logits
from brainsweep.preprocess.steps.torch_adapter import apply_convolution, apply_transposed_convolution, read_state_dict
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import apply_along_axes, build_interpolation_matrix

# The sides of the networks' input cubes, which are half of deepbet's.
BOUNDING_BOX_INPUT_SIZE = 64
SEGMENTATION_INPUT_SIZE = 128
INPUT_SIZES = (BOUNDING_BOX_INPUT_SIZE, SEGMENTATION_INPUT_SIZE)  # in the order of `NETWORK_FILES`
# The intensity statistics that the networks were trained on.
INPUT_MEAN = 0.449
INPUT_STANDARD_DEVIATION = 0.226
BOX_MARGIN_FRACTION = 0.1  # of the brain's extent, added on each side
MIN_PLANE_FRACTION = 0.02  # a plane belongs to the bounding box if more of it than this is brain

STAGE_COUNT = 4  # of the encoder, and of the decoder
NORM_EPSILON = 1e-5
SLAB_PLANE_COUNT = 8  # planes of the first layer that are computed at once, so that they stay in the processor's cache
# This (4, 7) matrix adds each of the first kernel's seven taps to the half-resolution voxel that it falls on.
KERNEL_FOLDING_MATRIX = np.eye(4)[[0, 1, 1, 2, 2, 3, 3]].T


class LinkNet:
    """deepbet's network at half its input resolution: a residual encoder, and a decoder with additive skips.

    Every convolution but the last is followed by an instance norm. That cancels its bias, so none is added.

    Parameters
    ----------
    file_name
        One of `assets.NETWORK_FILES`.
    """

    def __init__(self, file_name: str) -> None:
        weights = load_deepbet_weights(file_name)
        folding_matrices = [hardware.to_tensor(KERNEL_FOLDING_MATRIX)] * 3
        weights["init.0.weight"] = apply_along_axes(weights["init.0.weight"], folding_matrices)
        self.weights = {
            name: weight.contiguous(memory_format=torch.channels_last_3d) if weight.ndim == 5 else weight
            for name, weight in weights.items()
        }

    def __call__(self, volume: torch.Tensor) -> torch.Tensor:
        """Map a cube of standardised intensities to the logit of each voxel being brain, with the same shape."""
        x = self._apply_stem(volume)
        skips = []
        for stage in range(STAGE_COUNT):
            skips.append(x)
            x = self._apply_residual_block(x, f"down{stage}.block1", stride=2 if stage > 0 else 1)
            x = self._apply_residual_block(x, f"down{stage}.block2", stride=1)
        for stage in range(STAGE_COUNT):
            x = self._apply_layer(x, f"up{stage}.conv1.0").relu_()
            stride = 2 if stage < STAGE_COUNT - 1 else 1
            x = self._apply_transposed_layer(x, f"up{stage}.tp_conv.0", stride).relu_()
            x = self._apply_layer(x, f"up{stage}.conv2.0").relu_().add_(skips.pop())
        x = self._apply_transposed_layer(x, "tp_conv1.0", stride=2).relu_()
        x = self._apply_layer(x, "conv.0").relu_()
        return self._apply_output_layer(x)

    def _apply_stem(self, volume: torch.Tensor) -> torch.Tensor:
        """Apply the first convolution, its norm and the max pooling.

        The pooling can precede the norm, since both are monotonic. The norm's statistics come from a strided sample.
        """
        padded = F.pad(volume, (2, 1) * 3)[None, ..., None].movedim(-1, 1)
        weight = self.weights["init.0.weight"]
        pooled_slabs = []
        for start in range(0, len(volume), SLAB_PLANE_COUNT):
            slab = padded[:, :, start : start + SLAB_PLANE_COUNT + 3]
            channels_last_maps = apply_convolution(slab, weight, [1, 1, 1], padding=0).movedim(1, -1)
            pooled_slabs.append(_apply_max_pool(channels_last_maps, axes=(2, 3)))
        pooled = _apply_max_pool(torch.cat(pooled_slabs, 1), axes=(1,)).movedim(-1, 1)
        sampled_maps = apply_convolution(padded, weight, [3, 3, 3], padding=0)
        return _apply_instance_norm(pooled, reference=sampled_maps).relu_()

    def _apply_layer(self, x: torch.Tensor, layer: str, stride: int = 1) -> torch.Tensor:
        """Apply the convolution named `layer`, and an instance norm."""
        weight = self.weights[f"{layer}.weight"]
        if weight.shape == (8, 8, 3, 3, 3) and stride == 1 and hardware.has_avx512():
            return _apply_instance_norm(_convolve_voxel_pairs(x, weight))
        return _apply_instance_norm(apply_convolution(x, weight, [stride] * 3, padding=weight.shape[-1] // 2))

    def _apply_transposed_layer(self, x: torch.Tensor, layer: str, stride: int) -> torch.Tensor:
        """Apply the transposed convolution named `layer`, and an instance norm."""
        weight = self.weights[f"{layer}.weight"]
        if stride > 1:
            return _apply_instance_norm(apply_transposed_convolution(x, weight, stride))
        # At stride 1, a transposed convolution is an ordinary one with a flipped kernel.
        flipped_weight = weight.transpose(0, 1).flip(2, 3, 4)
        return _apply_instance_norm(apply_convolution(x, flipped_weight, [1, 1, 1], padding=weight.shape[-1] // 2))

    def _apply_residual_block(self, x: torch.Tensor, block: str, stride: int) -> torch.Tensor:
        """Apply the two convolutions of `block`, and add its shortcut."""
        residual = self._apply_layer(x, f"{block}.double_conv.0", stride).relu_()
        residual = self._apply_layer(residual, f"{block}.double_conv.3")
        shortcut = x if stride == 1 else self._apply_layer(x, f"{block}.downsample.0", stride)
        return residual.add_(shortcut).relu_()

    def _apply_output_layer(self, x: torch.Tensor) -> torch.Tensor:
        """Compute each voxel's brain logit, as the mean over the 2 × 2 × 2 voxels that deepbet's last layer makes."""
        weight = self.weights["tp_conv2.weight"]
        bias = self.weights["tp_conv2.bias"]
        logit_weights = (weight[:, 1] - weight[:, 0]).mean((1, 2, 3))
        return x[0].permute(1, 2, 3, 0) @ logit_weights + (bias[1] - bias[0])


@torch.no_grad()
def extract_brain(image: Image) -> torch.Tensor:
    """Compute a brain mask. One network finds the brain's bounding box, and the other segments the brain within it.

    Parameters
    ----------
    image
        A scan in RAS order.

    Returns
    -------
    Tensor of shape (x, y, z)
        A boolean mask on the voxels of `image`: one connected component with no holes.

    Raises
    ------
    ScanError
        If the image is nearly constant, or the first network finds no brain.
    """
    low, high = np.quantile(hardware.to_numpy(image.data[::3, ::3, ::3]), [0.005, 0.995]).tolist()
    if high <= low:
        raise ScanError("no brain was found: the image is nearly empty")

    coarse_logits = _compute_logits(_prepare_input(image.data, BOUNDING_BOX_INPUT_SIZE, low, high))
    box = _compute_brain_box(_keep_largest_component(coarse_logits > 0), image.shape)
    cropped = image.data[box]

    logits = _compute_logits(_prepare_input(cropped, SEGMENTATION_INPUT_SIZE, low, high))
    interpolation_matrices = []
    for size in cropped.shape:
        logit_indices = _compute_cell_centres(size, SEGMENTATION_INPUT_SIZE) - 0.5
        matrix = build_interpolation_matrix(SEGMENTATION_INPUT_SIZE, logit_indices)
        interpolation_matrices.append(hardware.to_tensor(matrix))
    is_brain = apply_along_axes(logits, interpolation_matrices) > 0

    mask = np.zeros(image.data.shape, bool)
    mask[box] = fill_voids.fill(_keep_largest_component(is_brain))
    return torch.from_numpy(mask).to(image.data.device)


def load_deepbet_weights(file_name: str) -> dict[str, torch.Tensor]:
    """Load the tensors of one of `assets.NETWORK_FILES` onto the current device, by name."""
    state_dict = read_state_dict(locate_deepbet_network(file_name))
    return {name: tensor.to(hardware.get_device()) for name, tensor in state_dict.items()}


@cache
def load_networks() -> dict[int, LinkNet]:
    """Load both networks, keyed by the side of their input cubes. The result is memoised."""
    return {size: LinkNet(file_name) for size, file_name in zip(INPUT_SIZES, NETWORK_FILES, strict=True)}


def get_network(input_size: int) -> LinkNet:
    """Return the network that takes cubes of `input_size` voxels."""
    return load_networks()[input_size]


def _compute_logits(volume: torch.Tensor) -> torch.Tensor:
    """Run the network for a cube of this size: in the GPU server if there is one, and otherwise in this process.

    The server is used only for a `volume` on the CPU. If its request fails, the network runs in this process.
    """
    if volume.is_cpu:
        logits = request_logits(hardware.to_numpy(volume))
        if logits is not None:
            return hardware.to_tensor(logits)
    return get_network(len(volume))(volume)


def _prepare_input(volume: torch.Tensor, size: int, low: float, high: float) -> torch.Tensor:
    """Resize `volume` to a cube of `size` voxels, clip it to [`low`, `high`], and standardise it for the networks."""
    cube = _resize_to_cube(volume, size)
    cube.clamp_(low, high)
    cube.sub_(cube.mean())
    standard_deviation = (cube.norm(dim=-1).square().sum() / cube.numel()).sqrt()
    return cube.mul_(INPUT_STANDARD_DEVIATION / standard_deviation).add_(INPUT_MEAN)


def _resize_to_cube(volume: torch.Tensor, size: int) -> torch.Tensor:
    """Resize `volume` to a new cube of `size` voxels. Each is the mean of the eight that deepbet would pick for it."""
    for axis, length in enumerate(volume.shape):
        nearest_indices = _compute_cell_centres(2 * size, length).reshape(size, 2).T // 1
        even_indices, odd_indices = volume.new_tensor(nearest_indices, dtype=torch.long)
        volume = volume.index_select(axis, even_indices).add_(volume.index_select(axis, odd_indices))
    return volume.div_(8)


def _compute_cell_centres(cell_count: int, length: int) -> np.ndarray:
    """Compute the centres of `cell_count` equal parts of the interval [0, `length`]."""
    return (np.arange(cell_count) + 0.5) * length / cell_count


def _keep_largest_component(mask: torch.Tensor) -> np.ndarray:
    """Return the largest 26-connected component of a boolean mask."""
    return cc3d.largest_k(hardware.to_numpy(mask), 1) > 0


def _compute_brain_box(coarse_mask: np.ndarray, scan_shape: np.ndarray) -> tuple[slice, ...]:
    """Compute the brain's bounding box with a margin, in the scan's voxels, from the first network's mask.

    Raise a ScanError if, along any axis, no plane of `coarse_mask` is more than `MIN_PLANE_FRACTION` brain.
    """
    box = []
    for axis, other_axes in enumerate([(1, 2), (0, 2), (0, 1)]):
        brain_planes = np.flatnonzero(coarse_mask.mean(other_axes) > MIN_PLANE_FRACTION)
        if not brain_planes.size:
            raise ScanError("no brain was found")
        start, stop = np.array([brain_planes[0], brain_planes[-1] + 1]) * scan_shape[axis] / BOUNDING_BOX_INPUT_SIZE
        centre = round((start + stop) / 2)
        half_width = round((1 + 2 * BOX_MARGIN_FRACTION) * (stop - start)) / 2
        box.append(slice(max(0, int(centre - half_width)), int(centre + half_width)))
    return tuple(box)


def _convolve_voxel_pairs(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Apply a 3 × 3 × 3 convolution with 8 output channels, computing two adjacent voxels as one of 16 channels.

    Eight channels would fill only half of an AVX-512 register.
    """
    paired_weight = torch.cat([F.pad(weight, (0, 1)), F.pad(weight, (1, 0))])
    pairs = apply_convolution(x, paired_weight, [1, 1, 2], padding=1)
    return pairs.movedim(1, -1).reshape(1, *x.shape[2:], -1).movedim(-1, 1)


def _apply_instance_norm(x: torch.Tensor, reference: torch.Tensor | None = None) -> torch.Tensor:
    """Standardise each channel of `x`, of shape (1, channels, x, y, z), in place, with the statistics of `reference`.

    `reference` defaults to `x`.
    """
    x = x.contiguous(memory_format=torch.channels_last_3d)
    if reference is None:
        reference = x
    if x.is_cuda:  # on which the loop below would launch thousands of kernels
        variance, mean = torch.var_mean(reference, (2, 3, 4), correction=0, keepdim=True)
        return x.sub_(mean).mul_((variance + NORM_EPSILON).rsqrt())

    planes = reference[0].permute(1, 2, 3, 0).flatten(1, 2)  # (x, y * z, channels)
    voxel_count = planes.shape[0] * planes.shape[1]
    mean = planes.sum(0).sum(0) / voxel_count
    squared_sums = torch.zeros_like(planes[0])
    for plane in planes:
        squared_sums.addcmul_(plane, plane)
    scale = (squared_sums.sum(0) / voxel_count - mean**2 + NORM_EPSILON).rsqrt()

    # Rows of z * channels values are long enough to vectorise, whereas a few channels alone are not.
    rows = x[0].permute(1, 2, 3, 0).flatten(2)
    z_size = x.shape[-1]
    torch.addcmul((-mean * scale).repeat(z_size), rows, scale.repeat(z_size), out=rows)
    return x


def _apply_max_pool(x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """Apply max pooling with a window of 3, a stride of 2 and a padding of 1 along each of `axes`."""
    for axis in axes:
        even, odd = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        x = torch.maximum(even, odd)
        all_but_first = x.narrow(axis, 1, x.shape[axis] - 1)
        preceding_odd = odd.narrow(axis, 0, x.shape[axis] - 1)
        torch.maximum(all_but_first, preceding_odd, out=all_but_first)
    return x
