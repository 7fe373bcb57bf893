"""Self-attention within each volume of a packed batch. A GPU computes the whole batch in one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from brainsweep.utils import hardware

FLASH_HEAD_WIDTHS = range(8, 257, 8)


@dataclass(frozen=True)
class Packing:
    """The boundaries of several volumes' tokens, which are concatenated along the first axis.

    Attributes
    ----------
    lengths
        The token count of each volume.
    offsets : Tensor of shape (volumes + 1,), int32
        The index of each volume's first token, followed by the total token count.
    max_length
        An upper bound of `lengths`.
    """

    lengths: list[int]
    offsets: torch.Tensor
    max_length: int

    @classmethod
    def from_lengths(cls, lengths: Sequence[int]) -> "Packing":
        """Create the packing of volumes that have the token counts `lengths`, on the current device."""
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=hardware.get_device())
        return cls(list(lengths), offsets, max(lengths))

    @cached_property
    def token_indices(self) -> torch.Tensor:
        """The index of the token at each (volume, position). Positions past a volume's end index later volumes."""
        return self.offsets[:-1, None] + torch.arange(self.max_length, device=self.offsets.device)

    @cached_property
    def token_mask(self) -> torch.Tensor:
        """True at each (volume, position) that holds one of that volume's tokens."""
        return self.token_indices < self.offsets[1:, None]


def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    """Return whether the variable-length flash kernel accepts these inputs."""
    is_supported_input = device.type == "cuda" and dtype == torch.bfloat16 and head_width in FLASH_HEAD_WIDTHS
    return is_supported_input and torch.cuda.get_device_capability() >= (8, 0)


def compute_attention(qkv: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Let each token attend to the tokens of its own volume.

    On a GPU, several volumes use the flash kernel if `supports_flash_attention`, and otherwise padding and a mask. A
    CPU computes each volume separately.

    Parameters
    ----------
    qkv : Tensor of shape (tokens, 3, heads, head_width)
        The queries, keys and values.
    packing
        The volumes' boundaries along the first axis of `qkv`.

    Returns
    -------
    Tensor of shape (tokens, heads, head_width)
    """
    if qkv.is_cpu:  # one call per volume is cheap here, and padding would add a quarter to the work
        return torch.cat([_compute_volume_attention(volume) for volume in qkv.split(packing.lengths)])
    if len(packing.offsets) == 2:  # a single volume
        return _compute_volume_attention(qkv)
    if not supports_flash_attention(qkv.device, qkv.dtype, qkv.shape[-1]):
        return _compute_padded_attention(qkv, packing)
    query, key, value = qkv.unbind(1)
    attended = varlen_attn(query, key, value, packing.offsets, packing.offsets, packing.max_length, packing.max_length)
    assert isinstance(attended, torch.Tensor)
    return attended


def _compute_volume_attention(qkv: torch.Tensor) -> torch.Tensor:
    """Compute the attention among the tokens of one volume."""
    query, key, value = qkv[None].permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)


def _compute_padded_attention(qkv: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Compute the attention of all volumes in one masked call, by padding each to `packing.max_length` tokens."""
    indices = packing.token_indices.clamp(max=len(qkv) - 1)
    padded = qkv.index_select(0, indices.flatten()).unflatten(0, indices.shape)
    query, key, value = padded.permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(query, key, value, attn_mask=packing.token_mask[:, None, None])
    positions = torch.nonzero_static(packing.token_mask.flatten(), size=len(qkv))[:, 0]
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, positions)
