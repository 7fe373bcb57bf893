"""The 2D encoder: a pretrained DINOv3 or DINOv2 vision transformer, applied to greyscale images."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import override

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from brainsweep.config.methods.base import LoraSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.compilation import compile_blocks
from brainsweep.methods.lora import add_adapters
from brainsweep.methods.network_cache import load_network
from brainsweep.methods.planar.normalisation import read_normalisation
from brainsweep.methods.torch_adapter import convert_linear_layers_to_onednn
from brainsweep.methods.transformers_adapter import DinoBlock, get_dino_modules, load_pretrained_model
from brainsweep.utils import hardware

# On a CPU, the activations of this many tokens stay in cache and still fill a matrix product. A GPU needs far more.
TOKENS_PER_BATCH = {"cpu": 1100, "cuda": 63_000}
ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
MAX_IMAGES_WITH_ACTIVATIONS = 48  # beyond this many images, the backward pass recomputes their activations


class ImageEncoder(nn.Module):
    """A DINO model that maps greyscale images in [0, 1] to the output tokens of selected blocks.

    The result equals that of the model's own forward pass, but work whose result is never read is skipped. Blocks are
    numbered from 1, and the tokens of each pass through the model's final norm. The names of the attributes that hold
    modules and buffers are keys of saved models.

    Parameters
    ----------
    weights_directory
        The model's directory, in the format of transformers.
    image_size
        The side, in pixels, to which the images are resized.
    precision
        "auto", "float32" or "bfloat16".
    frozen
        Whether the encoder is used only for inference, which allows faster CPU layers that have no backward pass.

    Attributes
    ----------
    width
        The number of channels of a token.
    blocks
        The transformer blocks.
    batch_size
        The number of images per forward pass.
    black : Tensor of shape (1, tokens, width)
        The embedding of a black image.
    """

    def __init__(
        self, weights_directory: Path, image_size: int, precision: str = "auto", *, frozen: bool = True
    ) -> None:
        super().__init__()
        model = load_pretrained_model(weights_directory)
        self.image_size = image_size
        self.precision = hardware.resolve_precision(precision)
        black_image = torch.zeros(1, 3, image_size, image_size, device=model.device)
        modules = get_dino_modules(model, black_image)
        self.norm = modules.final_norm

        # The three input channels are equal and their normalisation is affine, so the embedding is a one-channel
        # kernel plus a constant. The constant is the embedding of a black image: the class token, any registers and
        # position embeddings, and the kernel's bias.
        normalisation = read_normalisation(Path(weights_directory))
        mean = black_image.new_tensor(normalisation.mean)[:, None, None]
        std = black_image.new_tensor(normalisation.std)[:, None, None]
        self.patch_size = modules.patch_projection.kernel_size[0]
        self.width = modules.patch_projection.out_channels
        self.embed = nn.Linear(self.patch_size**2, self.width, bias=False)
        self.embed.weight.data = (modules.patch_projection.weight / std).sum(1).flatten(1)
        self.black = nn.Buffer(modules.embeddings((black_image - mean) / std))

        token_count = self.black.shape[1]
        self.blocks = nn.ModuleList(DinoBlock(layer, modules.rotary_tables, token_count) for layer in modules.layers)
        if self.precision == "bfloat16":  # the norms, the rotary tables and the residual stream stay in float32
            for module in self.blocks.modules():
                if isinstance(module, nn.Linear):
                    module.bfloat16()
        self.requires_grad_(False).to(hardware.get_device())
        self.batch_size = max(1, TOKENS_PER_BATCH[hardware.get_device().type] // token_count)
        if frozen and hardware.has_avx512():
            convert_linear_layers_to_onednn(self.blocks)

    def compile_layers(self) -> None:
        """Compile every block but the last, which is cheap when it updates only the class token.

        The blocks are changed in place, so this affects every job that shares the encoder.
        """
        compile_blocks(self.blocks[:-1])

    @torch.no_grad()
    def encode(self, images: torch.Tensor, blocks: Sequence[int] = ()) -> np.ndarray:
        """Return the result of `compute_class_tokens` as an array, without recording gradients."""
        return hardware.to_numpy(self.compute_class_tokens(images, blocks))

    def compute_class_tokens(self, images: torch.Tensor, blocks: Sequence[int] = ()) -> torch.Tensor:
        """Compute each image's class token after selected blocks.

        Parameters
        ----------
        images : Tensor of shape (..., H, W)
            Greyscale images in [0, 1].
        blocks
            Block numbers in increasing order. By default, the middle and the last block.

        Returns
        -------
        Tensor of shape (..., blocks, width), float32
        """
        blocks = blocks or get_default_blocks(len(self.blocks))
        batches = self._encode_in_batches(images, blocks, include_patches=False)
        return torch.cat(list(batches))[:, :, 0].unflatten(0, images.shape[:-2])

    def iterate_token_batches(self, images: torch.Tensor, blocks: Sequence[int]) -> Iterator[torch.Tensor]:
        """Compute the class token and the patch tokens after selected blocks, for one batch of images at a time.

        Parameters
        ----------
        images : Tensor of shape (..., H, W)
            Greyscale images in [0, 1]. The leading axes are flattened.
        blocks
            Block numbers in increasing order.

        Returns
        -------
        iterator of Tensor of shape (batch, blocks, 1 + patches, width), float32
            The tokens, without the registers.
        """
        return self._encode_in_batches(images, blocks, include_patches=True)

    @override
    def forward(self, images: torch.Tensor, blocks: tuple[int, ...], include_patches: bool) -> torch.Tensor:
        """Map resized (batch, 1, H, W) images to (batch, blocks, tokens, width), with the class token first.

        `blocks` holds block numbers in increasing order. Without `include_patches`, only the class token is returned.
        """
        patches = F.pixel_unshuffle(images, self.patch_size).flatten(2).mT
        embedded = self.embed(patches)
        first_patch_index = self.black.shape[1] - embedded.shape[1]
        tokens = self.black + F.pad(embedded, (0, 0, first_patch_index, 0))
        last_block = blocks[-1]
        outputs = []
        for block_number, block in enumerate(self.blocks[:last_block], 1):
            needs_only_class_token = block_number == last_block and not include_patches
            tokens = block(tokens, 1 if needs_only_class_token else tokens.shape[1])
            if block_number in blocks:
                output = tokens[:, :1]
                if include_patches:
                    output = torch.cat([output, tokens[:, first_patch_index:]], 1)
                outputs.append(output)
        return self.norm(torch.stack(outputs, 1))

    def _encode_in_batches(
        self, images: torch.Tensor, blocks: Sequence[int], *, include_patches: bool
    ) -> Iterator[torch.Tensor]:
        """Resize the images and yield the float32 result of `forward` for each batch."""
        images = images.flatten(0, -3)
        # The activations of AnyMC3D's 500 slices would take tens of gigabytes, so the backward pass recomputes them.
        should_recompute = torch.is_grad_enabled() and len(images) > MAX_IMAGES_WITH_ACTIVATIONS
        batch_size = min(self.batch_size, MAX_IMAGES_WITH_ACTIVATIONS) if should_recompute else self.batch_size
        for batch in images.split(batch_size):
            resized = F.interpolate(batch[:, None], (self.image_size,) * 2, mode="bilinear", antialias=True)
            with hardware.create_autocast(self.precision), self._select_attention_backends():
                if should_recompute:
                    tokens = checkpoint(self, resized, tuple(blocks), include_patches, use_reentrant=False)
                else:
                    tokens = self(resized, tuple(blocks), include_patches)
            yield tokens.float()

    def _select_attention_backends(self) -> AbstractContextManager[object]:
        """Return a context that enables cuDNN's attention for GPU inference, where the token count is constant.

        With gradients the default backends are kept, because a recomputed pass runs outside this context.
        """
        if torch.is_grad_enabled() or self.black.is_cpu:
            return nullcontext()
        return sdpa_kernel(ATTENTION_BACKENDS)


def get_default_blocks(depth: int) -> list[int]:
    """Return the numbers of the middle and the last block of an encoder with `depth` blocks."""
    return sorted({max(1, depth // 2), depth})


def load_frozen_encoder(artefacts: Artefacts) -> ImageEncoder:
    """Load the 2D encoder for inference.

    Parameters
    ----------
    artefacts
        The encoder's settings and the directory of its weights.

    Returns
    -------
    ImageEncoder
        The same instance on every call with these artefacts. A GPU worker also shares it between jobs, so its weights
        must not be changed.
    """
    arguments = (artefacts.weights, artefacts.encoder.image_size, artefacts.precision)
    encoder = artefacts.loaded_networks.get(arguments)
    if not isinstance(encoder, ImageEncoder):
        encoder = load_network(ImageEncoder, *arguments)
        artefacts.loaded_networks[arguments] = encoder
    return encoder


def load_trainable_encoder(artefacts: Artefacts, lora: LoraSettings | None) -> ImageEncoder:
    """Load a new instance of the 2D encoder, through which gradients can flow.

    Parameters
    ----------
    artefacts
        The encoder's settings and the directory of its weights.
    lora
        The settings of the adapters, which are the only trainable parameters, or None for no adapters.

    Returns
    -------
    ImageEncoder
    """
    assert artefacts.weights is not None
    encoder = ImageEncoder(artefacts.weights, artefacts.encoder.image_size, artefacts.encoder.precision, frozen=False)
    add_adapters(encoder, lora)
    return encoder
