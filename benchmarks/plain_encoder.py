"""The MVR paper's encoding through the unmodified forward pass of transformers: a reference for tests and timings."""

import torch
import torch.nn.functional as F
from transformers import AutoModel


class PlainEncoder:
    """A DINO model that runs eagerly in float32, on images that are resized to `image_size` pixels."""

    def __init__(self, weights_directory, image_size, device="cpu"):
        self.model = AutoModel.from_pretrained(weights_directory, attn_implementation="eager").eval().to(device)
        self.image_size = image_size

    @torch.no_grad()
    def encode(self, images, batch_size=8, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
        """Map (..., H, W) greyscale images to the (..., 2, width) class tokens of the middle and the last block."""
        channel_mean = images.new_tensor(mean)[:, None, None]
        channel_std = images.new_tensor(std)[:, None, None]
        final_norm = self.model.norm if hasattr(self.model, "norm") else self.model.layernorm
        features = []
        for batch in images.flatten(0, -3).split(batch_size):
            rgb_images = batch[:, None].repeat(1, 3, 1, 1)
            resized = F.interpolate(rgb_images, (self.image_size,) * 2, mode="bilinear", antialias=True)
            output = self.model((resized - channel_mean) / channel_std, output_hidden_states=True)
            middle_tokens = output.hidden_states[self.model.config.num_hidden_layers // 2]
            features.append(torch.stack([final_norm(middle_tokens[:, 0]), output.last_hidden_state[:, 0]], 1))
        return torch.cat(features).unflatten(0, images.shape[:-2]).cpu().numpy()
