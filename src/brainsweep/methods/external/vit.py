"""BrainIAC's 3D vision transformer, which has no class token. The attribute names are the keys of its checkpoint."""

import math
from collections.abc import Sequence
from typing import override

import torch
import torch.nn.functional as F
from torch import nn

# The dimensions of ViT-B.
BLOCK_COUNT = 12
HEAD_COUNT = 12
PATCH_SIZE = 16


class VisionTransformer(nn.Module):
    """A transformer that maps (batch, 1, x, y, z) volumes to a (batch, width, x / 16, y / 16, z / 16) map of tokens.

    Parameters
    ----------
    shape
        The input's size in voxels, which fixes the number of position embeddings.
    width
        The number of channels of a token.
    """

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        self.grid_shape = [side // PATCH_SIZE for side in shape]
        self.patch_embedding = PatchEmbedding(math.prod(self.grid_shape), width)
        self.blocks = nn.Sequential(*(TransformerBlock(width) for _ in range(BLOCK_COUNT)))
        self.norm = nn.LayerNorm(width)

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(self.blocks(self.patch_embedding(volumes)))
        return tokens.mT.unflatten(2, self.grid_shape)


class PatchEmbedding(nn.Module):
    """The layer that maps volumes to (batch, tokens, width) patch tokens, with learnt position embeddings."""

    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.position_embeddings = nn.Parameter(torch.zeros(1, token_count, width))
        self.patch_embeddings = nn.Conv3d(1, width, PATCH_SIZE, stride=PATCH_SIZE)

    @override
    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        return self.patch_embeddings(volumes).flatten(2).mT + self.position_embeddings


class TransformerBlock(nn.Module):
    """A pre-norm transformer block over (batch, tokens, width) tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # A training checkpoint lists the optimiser's state in this order.
        self.mlp = nn.ModuleDict({"linear1": nn.Linear(width, 4 * width), "linear2": nn.Linear(4 * width, width)})
        self.norm1 = nn.LayerNorm(width)
        self.attn = SelfAttention(width)
        self.norm2 = nn.LayerNorm(width)

    @override
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens + self.attn(self.norm1(tokens))
        return tokens + self.mlp["linear2"](F.gelu(self.mlp["linear1"](self.norm2(tokens))))


class SelfAttention(nn.Module):
    """Multi-head self-attention over (batch, tokens, width) tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.out_proj = nn.Linear(width, width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)

    @override
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.qkv(tokens).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        # A fused kernel would round differently in bfloat16, and change the predictions of saved models.
        attention = (queries @ keys.mT * queries.shape[-1] ** -0.5).softmax(-1)
        return self.out_proj((attention @ values).transpose(1, 2).flatten(2))
