"""The `raptor` method: every token of the 2D encoder, averaged over the slices and randomly projected."""

from typing import override

import numpy as np

from brainsweep.config.methods.planar import RaptorSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.planar.encoder import load_frozen_encoder
from brainsweep.methods.planar.views import extract_foreground_slices
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware

PROJECTION_SEED = 0  # every scan must be projected by the same matrix


class RaptorMethod(StatelessMethod[RaptorSettings]):
    """RAPTOR (An et al., 2025). Its features have the shape (views, 1 + patches, projections)."""

    @override
    def load_networks(self, artefacts: Artefacts) -> None:
        load_frozen_encoder(artefacts)

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        encoder = load_frozen_encoder(artefacts)
        last_block = len(encoder.blocks)
        mean_tokens = []
        for slices in extract_foreground_slices(volume.data, self.settings.view_indices, self.settings.slices):
            batches = encoder.iterate_token_batches(slices, [last_block])
            token_sum = sum(hardware.to_numpy(tokens[:, 0].sum(0)) for tokens in batches)
            mean_tokens.append(token_sum / len(slices))
        rng = np.random.default_rng(PROJECTION_SEED)
        return np.stack(mean_tokens) @ rng.standard_normal((encoder.width, self.settings.projections))
