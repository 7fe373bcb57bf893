"""The `tokens` method: the 2D encoder's class token and mean patch token, averaged within slabs at fixed positions."""

from typing import override

import numpy as np
import torch

from brainsweep.config.methods.planar import TokensSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.planar.encoder import load_frozen_encoder
from brainsweep.methods.planar.views import VIEW_AXES
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware

SPAN_MM = 132.0  # the extent of a brain along its shortest axis
INTENSITY_WINDOW = (-3.0, 2.0)  # in the foreground's standard deviations: from fluid to the brightest white matter
BLOCK_QUARTERS = (2, 3, 4)  # the depths at which the tokens are read, in quarters of the encoder's depth


class TokensMethod(StatelessMethod[TokensSettings]):
    """The method that pools the encoder's tokens by slab.

    Its features have the shape (views, slabs, blocks, 2, width), with the class token before the mean patch token.
    """

    @override
    def load_networks(self, artefacts: Artefacts) -> None:
        load_frozen_encoder(artefacts)

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        encoder = load_frozen_encoder(artefacts)
        slices = self._extract_windowed_slices(volume.data, artefacts.preprocessing.spacing)
        blocks = sorted({max(1, len(encoder.blocks) * quarters // 4) for quarters in BLOCK_QUARTERS})
        pooled_batches = []
        for tokens in encoder.iterate_token_batches(slices, blocks):
            class_token = tokens[:, :, 0]
            mean_patch_token = tokens[:, :, 1:].mean(2)
            pooled_batches.append(torch.stack([class_token, mean_patch_token], 2))
        tokens_by_slab = torch.cat(pooled_batches).unflatten(0, (len(self.settings.views), self.settings.slabs, -1))
        return hardware.to_numpy(tokens_by_slab.mean(2))

    def _extract_windowed_slices(self, volume: torch.Tensor, spacing: float) -> torch.Tensor:
        """Return (views, slices, size, size) images from the middle `SPAN_MM`, in [0, 1] on a background of zero."""
        size = len(volume)
        span = min(SPAN_MM / spacing, size)
        slice_count = self.settings.count_images_per_view(size)
        relative_positions = (np.arange(slice_count) + 0.5) / slice_count - 0.5
        slice_indices = np.floor(size / 2 + span * relative_positions).astype(int).tolist()
        slices = torch.stack([volume.movedim(VIEW_AXES[view], 0)[slice_indices] for view in self.settings.view_indices])

        background = volume.amin()
        std, mean = torch.std_mean(volume[volume > background])
        low, high = INTENSITY_WINDOW
        windowed = (((slices - mean) / std - low) / (high - low)).clamp_(0, 1)
        return windowed * (slices > background)
