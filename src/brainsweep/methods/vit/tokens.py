"""Conversion between a cubic volume and its *tokens*: the flattened patches that contain foreground.

A *patch index* is a patch's position in the row-major order of the volume's grid of patches.
"""

from typing import override

import torch

from brainsweep.methods.base import Summariser
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.store import Arrays

MIN_FOREGROUND_FRACTION = 0.05  # of a patch's voxels, for the patch to become a token

# The names of the arrays in stored token files. numpy has no bfloat16, so the tokens' bits are stored as int16.
TOKEN_BITS_KEY = "bits"
PATCH_INDICES_KEY = "places"


def patchify(volume: torch.Tensor, patch_size: int) -> torch.Tensor:
    """Split a volume into flattened cubic patches.

    Parameters
    ----------
    volume : Tensor of shape (size, size, size)
        A contiguous volume.
    patch_size
        The side of a patch in voxels, which must divide `size`.

    Returns
    -------
    Tensor of shape (patches, patch_size**3)
        All patches, in row-major order.
    """
    grid_size = len(volume) // patch_size
    blocks = volume.view(grid_size, patch_size, grid_size, patch_size, grid_size, patch_size)
    return blocks.permute(0, 2, 4, 1, 3, 5).reshape(grid_size**3, patch_size**3)


def find_foreground_patches(mask_patches: torch.Tensor) -> torch.Tensor:
    """Return the row indices of a (patches, voxels) mask whose true fraction is at least `MIN_FOREGROUND_FRACTION`."""
    has_foreground = mask_patches.sum(1) >= MIN_FOREGROUND_FRACTION * mask_patches.shape[1]
    return has_foreground.nonzero()[:, 0]


def tokenise(volume: torch.Tensor, patch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Extract a volume's foreground patches.

    Parameters
    ----------
    volume : Tensor of shape (size, size, size)
        The intensities, with the background at the minimum.
    patch_size
        The side of a patch, in voxels.

    Returns
    -------
    tokens : Tensor of shape (tokens, patch_size**3), bfloat16
        The patches. bfloat16 halves the data that pretraining reads and, unlike float16, cannot overflow.
    patch_indices : Tensor of shape (tokens,)
        Each token's patch index.

    Raises
    ------
    ScanError
        If fewer than two patches contain foreground.
    """
    patches = patchify(volume, patch_size)
    patch_indices = find_foreground_patches(patches > volume.amin())
    if len(patch_indices) < 2:
        raise ScanError(
            f"under two of its patches of {patch_size}³ voxels hold foreground, so `patch` may be too large"
        )
    return patches[patch_indices].bfloat16(), patch_indices


def assemble_volume(
    tokens: torch.Tensor, patch_indices: torch.Tensor, grid_size: int, background: torch.Tensor
) -> torch.Tensor:
    """Rebuild a volume from its tokens. This is the inverse of `tokenise`.

    Parameters
    ----------
    tokens : Tensor of shape (tokens, patch_size**3)
        The flattened patches.
    patch_indices : Tensor of shape (tokens,)
        Each token's patch index.
    grid_size
        The number of patches along each axis.
    background : scalar Tensor
        The value of the voxels outside the tokens.

    Returns
    -------
    Tensor of shape (size, size, size)
        The volume, where `size` is ``grid_size * patch_size``.
    """
    patch_size = round(tokens.shape[1] ** (1 / 3))
    patches = background.expand(grid_size**3, patch_size**3).index_copy(0, patch_indices, tokens)
    blocks = patches.view(grid_size, grid_size, grid_size, patch_size, patch_size, patch_size)
    return blocks.permute(0, 3, 1, 4, 2, 5).reshape((grid_size * patch_size,) * 3)


class Tokeniser(Summariser):
    """The summariser for pretraining, whose summary is a volume's tokens in a form that can be memory-mapped.

    Parameters
    ----------
    patch_size
        The side of a patch, in voxels.
    """

    def __init__(self, patch_size: int) -> None:
        self.patch_size = patch_size
        self.summary_parameters = ["tokens", patch_size]

    @override
    def summarise(self, volume: torch.Tensor, seed: int) -> Arrays:
        tokens, patch_indices = tokenise(volume, self.patch_size)
        return {
            TOKEN_BITS_KEY: hardware.to_numpy(tokens.view(torch.int16)),
            PATCH_INDICES_KEY: hardware.to_numpy(patch_indices),
        }
