"""The methods' only uses of transformers: loading a model, and the private structure of DINO's and SAM's modules."""

from pathlib import Path
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from brainsweep.utils.errors import UserError

# transformers has no type annotations for the attributes that are used here, so its modules are typed as `Any`.
TransformersModule = Any


class RotaryTables(NamedTuple):
    """The cosines and sines of DINOv3's rotary position embedding, each of shape (patches, head_width)."""

    cos: torch.Tensor
    sin: torch.Tensor


class DinoModules(NamedTuple):
    """The parts of a DINOv2 or DINOv3 model.

    Attributes
    ----------
    embeddings
        The module that maps (batch, 3, height, width) images to the class token, any registers and the patch tokens.
    patch_projection
        The convolution inside `embeddings` that embeds each patch.
    layers
        The transformer layers.
    final_norm
        The normalisation that follows the last layer.
    rotary_tables
        DINOv3's rotary position embedding, or None for DINOv2.
    """

    embeddings: nn.Module
    patch_projection: nn.Conv2d
    layers: nn.ModuleList
    final_norm: nn.Module
    rotary_tables: RotaryTables | None


def load_pretrained_model(weights_directory: Path) -> TransformersModule:
    """Load a model from a local directory, and require every tensor to be present.

    transformers itself would fill a missing tensor with random numbers.

    This also disables the progress bars and logged warnings of transformers, for the rest of the process.

    Parameters
    ----------
    weights_directory
        A directory with config.json and safetensors files.

    Returns
    -------
    transformers.PreTrainedModel
        The frozen float32 model, in evaluation mode.

    Raises
    ------
    UserError
        If the files cannot be loaded, or a tensor is missing.
    """
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model_class = transformers.AutoModel
    try:
        model, loading_info = model_class.from_pretrained(
            weights_directory,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # a corrupt directory can raise many unrelated types
        cause = str(error).splitlines()[0]
        raise UserError(
            f"The weights in {weights_directory} cannot be loaded: {cause} Save or download them again."
        ) from None
    missing_names = sorted(loading_info["missing_keys"])
    if missing_names:
        raise UserError(
            f"The weights in {weights_directory} lack {len(missing_names)} tensors, such as {missing_names[0]}. "
            "Save them again."
        )
    return model.eval().requires_grad_(False)


def get_dino_modules(model: TransformersModule, example_image: torch.Tensor) -> DinoModules:
    """Return the parts of a DINO model under names that do not depend on its version.

    Parameters
    ----------
    model
        A DINOv3 or DINOv2 vision transformer.
    example_image : Tensor of shape (1, 3, height, width)
        An image of the size for which the rotary tables are computed.

    Returns
    -------
    DinoModules
    """
    if model.config.model_type == "dinov3_vit":
        return DinoModules(
            embeddings=model.embeddings,
            patch_projection=model.embeddings.patch_embeddings,
            layers=model.model.layer,
            final_norm=model.norm,
            rotary_tables=RotaryTables(*model.rotary_emb(example_image)),
        )
    return DinoModules(
        embeddings=model.embeddings,
        patch_projection=model.embeddings.patch_embeddings.projection,
        layers=model.encoder.layer,
        final_norm=model.layernorm,
        rotary_tables=None,
    )


class DinoBlock(nn.Module):
    """A layer of a DINO model, with a forward pass that can skip the tokens whose output is not needed.

    The names of the attributes that hold modules and buffers are keys of saved models.

    Parameters
    ----------
    layer
        The model's layer.
    rotary_tables
        The rotary position embedding of the patch tokens, or None.
    token_count
        The number of tokens of an image, including the class token and any registers.
    """

    def __init__(self, layer: TransformersModule, rotary_tables: RotaryTables | None, token_count: int) -> None:
        super().__init__()
        self.layer = layer
        self.has_rotary_embedding = rotary_tables is not None
        if rotary_tables is not None:
            # The class token and the registers precede the patches, and are rotated by an angle of zero.
            padding = (0, 0, token_count - len(rotary_tables.cos), 0)
            cos = F.pad(rotary_tables.cos, padding, value=1)
            sin = F.pad(rotary_tables.sin, padding, value=0)
            sin[:, : sin.shape[1] // 2] *= -1  # the rotation's sign, so that `_rotate` only has to swap the halves
            self.cos = nn.Buffer(cos[:, None])
            self.sin = nn.Buffer(sin[:, None])

    @override
    def forward(self, tokens: torch.Tensor, query_count: int) -> torch.Tensor:
        """Map (images, tokens, width) tokens to the updated values of the first `query_count` of each image."""
        layer = self.layer
        attention = layer.attention
        normalised = layer.norm1(tokens)
        head_shape = (-1, attention.head_dim)
        query = attention.q_proj(normalised[:, :query_count]).unflatten(-1, head_shape)
        key = attention.k_proj(normalised).unflatten(-1, head_shape)
        value = attention.v_proj(normalised).unflatten(-1, head_shape)
        if self.has_rotary_embedding:
            query = self._rotate(query)
            key = self._rotate(key)
        attended = attention.o_proj(_compute_attention(query, key, value))
        tokens = tokens[:, :query_count].addcmul(attended, layer.layer_scale1.lambda1)
        return tokens.addcmul(layer.mlp(layer.norm2(tokens)), layer.layer_scale2.lambda1)

    def _rotate(self, vectors: torch.Tensor) -> torch.Tensor:
        """Apply the rotary position embedding to queries or keys of shape (images, tokens, heads, head_width)."""
        token_count = vectors.shape[1]
        rotated = vectors * self.cos[:token_count]
        swapped_halves = vectors.roll(vectors.shape[-1] // 2, -1)
        return rotated.addcmul_(swapped_halves, self.sin[:token_count])


def _compute_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Compute attention from (images, tokens, heads, head_width) inputs, with shape (images, queries, width)."""
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    is_cpu_bfloat16_inference = value.is_cpu and value.dtype == torch.bfloat16 and not value.requires_grad
    if not is_cpu_bfloat16_inference:
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)

    # The CPU's fused kernel is no faster in bfloat16, so the products are explicit. Centring the keys leaves the
    # attention weights unchanged and makes the logits smaller, which bfloat16 represents more accurately.
    scaled_query = query * query.shape[-1] ** -0.5
    centred_key = key - key.mean(2, keepdim=True)
    attended = []
    for image_query, image_key, image_value in zip(scaled_query, centred_key, value, strict=True):
        weights = (image_query @ image_key.mT).softmax(-1)
        attended.append((weights @ image_value).transpose(0, 1))
    return torch.stack(attended).flatten(2)


def create_sam_encoder(width: int, position_count: int) -> nn.Module:
    """Create SAM's ViT-B image encoder with random weights, no neck and no relative position embeddings.

    Parameters
    ----------
    width
        The number of channels of a token.
    position_count
        The length of the position embedding `pos_embed`, which gets the shape (1, position_count, width).

    Returns
    -------
    nn.Module
        The encoder, which must be run with `run_sam_encoder`.
    """
    config = transformers.SamVisionConfig(hidden_size=width, mlp_dim=4 * width, use_rel_pos=False)
    encoder = transformers.SamVisionModel(config).vision_encoder
    encoder.neck = None
    encoder.pos_embed = nn.Parameter(torch.zeros(1, position_count, width))
    return encoder


def run_sam_encoder(encoder: TransformersModule, images: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Run the encoder of `create_sam_encoder` on greyscale images of any size.

    Parameters
    ----------
    encoder
        The result of `create_sam_encoder`.
    images : Tensor of shape (batch, 1, H, W)
        The images.
    positions : Tensor of shape (1, width, H / 16, W / 16)
        The position embeddings.

    Returns
    -------
    Tensor of shape (batch, H / 16, W / 16, width)
        The last layer's tokens.
    """
    embedded = encoder.patch_embed.projection(images.expand(-1, 3, -1, -1))
    tokens = (embedded + positions).movedim(1, -1)
    for layer in encoder.layers:
        tokens = layer(tokens)
    return tokens
