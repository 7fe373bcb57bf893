"""The `voxels` method: the downsampled volume as features."""

from typing import override

import numpy as np
import torch.nn.functional as F

from brainsweep.config.methods.classical import VoxelsSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.volume import Volume
from brainsweep.utils import hardware


class VoxelsMethod(StatelessMethod[VoxelsSettings]):
    """The method that average-pools a volume to a coarser grid. Its features have the shape (x, y, z)."""

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        input_size = len(volume.data)
        output_size = round(input_size * artefacts.preprocessing.spacing / self.settings.spacing)
        output_size = min(max(output_size, 1), input_size)
        return hardware.to_numpy(F.adaptive_avg_pool3d(volume.data[None], output_size))[0]
