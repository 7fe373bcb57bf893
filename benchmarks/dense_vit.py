"""MAE and JEPA in the usual dense form: a reference for tests and timings.

Every patch is computed, and attention masks exclude the background and the hidden patches. The functions use the
weights of brainsweep's own packed model.
"""

import torch
import torch.nn.functional as F

from brainsweep.methods.vit.tokens import MIN_FOREGROUND_FRACTION, patchify
from brainsweep.training.pretraining.objectives import JointEmbeddingPredictor


def create_dense_batch(volumes, batch, patch_size):
    """Convert volumes, and the masks that their packed `batch` drew, to the dense form.

    Returns
    -------
    patches : Tensor of shape (volumes, patches, patch_size**3)
        Every patch, rounded to bfloat16 as stored tokens are.
    foreground_mask, hidden_mask : Tensor of shape (volumes, patches)
        The patches that contain foreground, and those of them that `batch` hides.
    """
    patches = torch.stack([patchify(volume, patch_size) for volume in volumes])
    foreground_fractions = (patches > patches.amin((1, 2), keepdim=True)).float().mean(2)
    foreground_mask = foreground_fractions >= MIN_FOREGROUND_FRACTION
    volume_of_token = torch.arange(len(volumes)).repeat_interleave(torch.tensor(batch.lengths)).to(patches.device)
    hidden_mask = torch.zeros_like(foreground_mask)
    hidden_mask[volume_of_token[batch.hidden_indices], batch.patch_indices[batch.hidden_indices]] = True
    return patches.bfloat16().float(), foreground_mask, hidden_mask


def run_dense_transformer(transformer, embedded, key_mask):
    """Encode (volumes, patches, width) embedded tokens, which attend only to the patches in `key_mask`."""
    tokens = embedded + transformer.positions
    for block in transformer.blocks:
        qkv = block.qkv(block.attention_norm(tokens)).unflatten(-1, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv, attn_mask=key_mask[:, None, None])
        tokens = tokens + block.mix(attended.transpose(1, 2).flatten(2))
        tokens = tokens + block.mlp(block.mlp_norm(tokens))
    return transformer.norm(tokens)


def compute_dense_features(encoder, patches, foreground_mask):
    """Compute the mean encoded foreground token of each volume."""
    tokens = run_dense_transformer(encoder, encoder.embed(patches), foreground_mask)
    return (tokens * foreground_mask[..., None]).sum(1) / foreground_mask.sum(1, keepdim=True)


def compute_dense_loss(model, patches, foreground_mask, hidden_mask):
    """Compute the sum, over the volumes, of the mean error on the hidden patches."""
    context = run_dense_transformer(model.encoder, model.encoder.embed(patches), foreground_mask & ~hidden_mask)
    head_inputs = torch.where(hidden_mask[..., None], model.mask_token, model.head.embed(context))
    predictions = model.output(run_dense_transformer(model.head, head_inputs, foreground_mask)).float()
    if isinstance(model, JointEmbeddingPredictor):
        with torch.no_grad():
            targets = run_dense_transformer(model.teacher, model.teacher.embed(patches), foreground_mask)
        errors = (predictions - targets).abs()
    else:
        variance, mean = torch.var_mean(patches, 2, correction=0, keepdim=True)
        targets = (patches - mean) / (variance + 1e-6).sqrt()
        errors = (predictions - targets) ** 2
    return ((errors.mean(2) * hidden_mask).sum(1) / hidden_mask.sum(1)).sum()
