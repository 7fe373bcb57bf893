"""The `regions` method: the volumes of anatomical regions, which the level `SEGMENTED_LEVEL` has measured."""

from typing import override

import numpy as np

from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.volume import Volume


class RegionsMethod(StatelessMethod[RegionsSettings]):
    """The method whose features are regional volumes in ml. A study's probes read their logarithms."""

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        return np.array([volume.sidecar["volumes_ml"][name] for name in self.settings.list_volumes()])
