"""The modules of the 3D vision transformer.

Their input is *packed*: the tokens of several volumes are concatenated, and a `Packing` gives the boundaries. The
names of the attributes that hold modules are keys of saved encoders.
"""

from typing import override

import numpy as np
import torch
from torch import nn

from brainsweep.methods.vit.attention import Packing, compute_attention

LAYER_NORM_EPSILON = 1e-6


class TransformerBlock(nn.Module):
    """A pre-norm transformer block, in which each token attends to the tokens of its own volume.

    Parameters
    ----------
    width
        The number of channels of a token.
    heads
        The number of attention heads.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.mlp_norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)  # the attention's output projection
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    @override
    def forward(self, tokens: torch.Tensor, packing: Packing) -> torch.Tensor:
        """Update packed tokens of shape (tokens, width)."""
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        tokens = tokens + self.mix(compute_attention(qkv, packing).flatten(1))
        return tokens + self.mlp(self.mlp_norm(tokens))


class PackedTransformer(nn.Module):
    """A transformer over packed patches, with fixed 3D position embeddings and no class token.

    Parameters
    ----------
    input_width
        The number of values of an input, such as the voxels of a patch.
    width
        The number of channels of a token.
    depth
        The number of blocks.
    heads
        The number of attention heads.
    grid_size
        The number of patches along each axis of a volume.
    """

    def __init__(self, input_width: int, width: int, depth: int, heads: int, grid_size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_width, width)
        positions = torch.from_numpy(compute_position_embeddings(grid_size, width))
        self.positions: torch.Tensor = nn.Buffer(positions, persistent=False)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, LAYER_NORM_EPSILON)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    @override
    def forward(self, inputs: torch.Tensor, patch_indices: torch.Tensor, packing: Packing) -> torch.Tensor:
        """Embed and encode packed inputs.

        Parameters
        ----------
        inputs : Tensor of shape (tokens, input_width)
            The inputs of all volumes.
        patch_indices : Tensor of shape (tokens,)
            Each input's row-major index in its volume's grid of patches.
        packing
            The volumes' boundaries.

        Returns
        -------
        Tensor of shape (tokens, width)
        """
        return self.encode_embedded(self.embed(inputs), patch_indices, packing)

    def encode_embedded(self, embedded: torch.Tensor, patch_indices: torch.Tensor, packing: Packing) -> torch.Tensor:
        """Run `forward` on inputs of shape (tokens, width) that have already passed through `embed`."""
        tokens = embedded + self.positions[patch_indices]
        for block in self.blocks:
            tokens = block(tokens, packing)
        return self.norm(tokens)


def pool_tokens(tokens: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """Average each volume's tokens into one feature vector.

    Parameters
    ----------
    tokens : Tensor of shape (tokens, width)
        The packed tokens.
    lengths
        The token count of each volume.

    Returns
    -------
    Tensor of shape (volumes, width), float32
    """
    return torch.stack([volume_tokens.float().mean(0) for volume_tokens in tokens.split(lengths)])


def compute_position_embeddings(grid_size: int, width: int) -> np.ndarray:
    """Compute the fixed sinusoidal position embeddings of a cubic grid of patches.

    Parameters
    ----------
    grid_size
        The number of patches along each axis.
    width
        The number of channels. Each axis gets a third of them, and any remainder is zero.

    Returns
    -------
    ndarray of shape (grid_size**3, width), float32
        The embeddings, in the row-major order of the patches.
    """
    frequency_count = width // 6
    coordinates = np.indices((grid_size,) * 3).reshape(3, -1).T
    angles = coordinates[..., None] / 10_000 ** (np.arange(frequency_count) / frequency_count)
    embeddings = np.concatenate([np.sin(angles), np.cos(angles)], axis=-1).reshape(grid_size**3, -1)
    return np.pad(embeddings, [(0, 0), (0, width - 6 * frequency_count)]).astype(np.float32)
