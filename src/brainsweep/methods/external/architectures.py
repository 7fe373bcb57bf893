"""The architectures of the external encoders: three built-in ones, and a wrapper for a module that the user builds."""

import math
import pkgutil
import re
from collections.abc import Mapping
from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from brainsweep.config.methods.external import CustomEncoderSettings
from brainsweep.methods.external.inputs import restore_axis_order
from brainsweep.methods.external.resnet import DilatedResNet
from brainsweep.methods.external.vit import HEAD_COUNT, PATCH_SIZE, VisionTransformer
from brainsweep.methods.transformers_adapter import create_sam_encoder, run_sam_encoder
from brainsweep.utils.errors import UserError

StateDict = Mapping[str, torch.Tensor]


class ExternalEncoder(nn.Module):
    """Base class of the wrappers that give external encoders one interface.

    Attributes
    ----------
    net
        The module whose state is the checkpoint's tensors. Its name is part of the keys of saved models.
    """

    net: Any

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        """Map (batch, channels, X, Y, Z) volumes to (batch, channels, x, y, z) feature maps."""
        return self.net(volumes)

    def pool_features(self, features: torch.Tensor) -> torch.Tensor:
        """Reduce the result of `forward` to one vector per volume, of shape (batch, channels)."""
        return features.mean((2, 3, 4))


class PublishedEncoder(ExternalEncoder):
    """Base class of the built-in architectures, whose dimensions are inferred from a checkpoint.

    Parameters
    ----------
    state
        The checkpoint's tensors, under the names of `net`. Only their names and shapes are read.
    input_shape
        The input's size in voxels, or None if volumes are not resized.

    Attributes
    ----------
    checkpoint_entry
        The key under which the published checkpoint holds its tensors.
    tensor_prefix
        The prefix of the names of the encoder's tensors.
    unused_tensor_pattern
        A regular expression for the published tensors that do not affect the features.
    """

    checkpoint_entry: ClassVar[str]
    tensor_prefix: ClassVar[str]
    unused_tensor_pattern: ClassVar[str]

    def __init__(self, state: StateDict, input_shape: tuple[int, ...] | None) -> None:
        super().__init__()

    @classmethod
    def rename_tensor(cls, name: str) -> str:
        """Convert a tensor's published name, without its prefix, to its name in `net`."""
        return name


class MedicalNet(PublishedEncoder):
    """MedicalNet's ResNet, at any of its published depths."""

    checkpoint_entry = "state_dict"
    tensor_prefix = "module."
    unused_tensor_pattern = r"conv_seg\."

    DEPTHS = (10, 18, 34, 50, 101, 152, 200)
    DEPTHS_WITHOUT_PROJECTIONS = (18, 34)

    def __init__(self, state: StateDict, input_shape: tuple[int, ...] | None) -> None:
        super().__init__(state, input_shape)
        block_counts = []
        for stage in range(1, 5):
            block_indices = {name.split(".")[1] for name in state if name.startswith(f"layer{stage}.")}
            block_counts.append(len(block_indices))
        has_bottlenecks = "layer1.0.conv3.weight" in state
        depth = 2 + sum(block_counts) * (3 if has_bottlenecks else 2)
        if depth not in self.DEPTHS:
            raise UserError(f"its stages have {block_counts} blocks, as no MedicalNet's do")
        has_projections = depth not in self.DEPTHS_WITHOUT_PROJECTIONS
        self.net = DilatedResNet(block_counts, has_bottlenecks=has_bottlenecks, has_projections=has_projections)


class BrainIac(PublishedEncoder):
    """BrainIAC's 3D vision transformer."""

    checkpoint_entry = "state_dict"
    tensor_prefix = "backbone."
    unused_tensor_pattern = "cross_attn"

    def __init__(self, state: StateDict, input_shape: tuple[int, ...] | None) -> None:
        super().__init__(state, input_shape)
        width = len(state["norm.weight"])
        if width % HEAD_COUNT != 0:
            raise UserError(f"its width must be a multiple of the {HEAD_COUNT} attention heads; got {width}")
        self.net = VisionTransformer(input_shape or (96, 96, 96), width)

    @override
    def pool_features(self, features: torch.Tensor) -> torch.Tensor:
        """Return the first token, as the published code does. There is no class token, so it is a corner patch."""
        return features[:, :, 0, 0, 0]


class MriCore(PublishedEncoder):
    """MRI-CORE: SAM's image encoder, applied to each axial slice.

    SAM's neck was not pretrained, so the features are the tokens that precede the neck.
    """

    checkpoint_entry = "teacher"
    tensor_prefix = "backbone."
    unused_tensor_pattern = r"^(cls_token|mask_token|neck\.|norm\.)|rel_pos"

    PRETRAINED_GRID_SHAPE = (14, 14)  # the patches of the published position embedding, which follow a class token
    SLICES_PER_BATCH = 4
    NAME_SUBSTITUTIONS: ClassVar[dict[str, str]] = {
        r"^blocks\.(\d+\.)?(\d+)\.": r"layers.\2.",  # blocks may be grouped in chunks, but keep their global index
        r"\.norm(\d)\.": r".layer_norm\1.",
        r"\.fc(\d)\.": r".lin\1.",
        r"^patch_embed\.proj\.": "patch_embed.projection.",
    }

    def __init__(self, state: StateDict, input_shape: tuple[int, ...] | None) -> None:
        super().__init__(state, input_shape)
        width = len(state["patch_embed.projection.bias"])
        self.net = create_sam_encoder(width, position_count=1 + math.prod(self.PRETRAINED_GRID_SHAPE))

    @classmethod
    @override
    def rename_tensor(cls, name: str) -> str:
        for pattern, replacement in cls.NAME_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        return name

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        """Encode each slice along the last axis separately, after scaling that slice to [0, 1].

        Only the first channel is read. The result has the shape (batch, width, X / 16, Y / 16, Z).
        """
        slices = volumes[:, 0].movedim(-1, 1).flatten(0, 1)[:, None]
        minimum = slices.amin((2, 3), keepdim=True)
        maximum = slices.amax((2, 3), keepdim=True)
        slices = (slices - minimum) / (maximum - minimum).clamp(min=1e-8)

        grid_shape = [side // PATCH_SIZE for side in slices.shape[2:]]
        pretrained_positions = self.net.pos_embed[:, 1:].mT.unflatten(2, self.PRETRAINED_GRID_SHAPE)
        positions = F.interpolate(pretrained_positions, grid_shape, mode="bicubic")
        # With adapters, the activations of all slices would take 33 GB, so the backward pass recomputes them.
        token_maps = [
            checkpoint(run_sam_encoder, self.net, batch, positions, use_reentrant=False)
            for batch in slices.split(self.SLICES_PER_BATCH)
        ]
        return torch.cat(token_maps).unflatten(0, (len(volumes), -1)).permute(0, 4, 2, 3, 1)


class CustomEncoder(ExternalEncoder):
    """A module that the user's own function builds.

    The module may return a feature map, tokens of shape (batch, tokens, channels), or vectors of shape
    (batch, channels).

    Parameters
    ----------
    settings
        The function, its arguments and the layout of the module's output.

    Raises
    ------
    UserError
        If the function cannot be imported, raises an exception, or returns no module.
    """

    def __init__(self, settings: CustomEncoderSettings) -> None:
        super().__init__()
        self.settings = settings
        try:
            self.net = pkgutil.resolve_name(settings.build)(**settings.arguments)
        except Exception as error:  # the user's code may raise anything
            raise UserError(f"{settings.build} failed ({error!r}). Install its package, or set PYTHONPATH") from None
        if not isinstance(self.net, nn.Module):
            raise UserError(f"{settings.build} returned no torch module")

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        """Return the module's output. With `dense` it is always a feature map, in the axis order of `volumes`."""
        settings = self.settings
        output = self.net(volumes)
        if isinstance(output, tuple | list) and settings.output is not None:
            output = output[settings.output]
        if not isinstance(output, torch.Tensor):
            raise self._create_output_error(type(output).__name__)
        if settings.dense and output.ndim == 3:
            output = _reshape_tokens_to_cube(output)
        allowed_dimension_counts = (5,) if settings.dense else (2, 3, 5)
        if output.ndim not in allowed_dimension_counts:
            raise self._create_output_error(str(tuple(output.shape)))
        if output.ndim == 5:
            return restore_axis_order(output, settings.map_axes)
        return output

    @override
    def pool_features(self, features: torch.Tensor) -> torch.Tensor:
        """Average a feature map over its voxels, or tokens over the token axis. Return vectors unchanged."""
        if features.ndim == 5:
            return super().pool_features(features)
        if features.ndim == 3:
            return features.mean(1)
        return features

    def _create_output_error(self, output_description: str) -> UserError:
        """Create the error for a module whose output has an unusable type or shape."""
        return UserError(f"The module of {self.settings.build} gives {output_description}. Check `output` and `dense`.")


def _reshape_tokens_to_cube(tokens: torch.Tensor) -> torch.Tensor:
    """Reshape (batch, n³, channels) tokens to (batch, channels, n, n, n). Return any other token count unchanged."""
    side = round(tokens.shape[1] ** (1 / 3))
    if side**3 != tokens.shape[1]:
        return tokens
    return tokens.mT.unflatten(2, (side, side, side))


ARCHITECTURES: dict[str, type[PublishedEncoder]] = {"medicalnet": MedicalNet, "brainiac": BrainIac, "mri-core": MriCore}
