"""The `mvr` method: the MVR reduction followed by the 2D encoder."""

from collections.abc import Sequence
from typing import override

from brainsweep.config.methods.planar import MvrSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Reduction, TrainableMethod, TrainableNetwork
from brainsweep.methods.mvr.reduction import MvrReduction
from brainsweep.methods.planar.reduction import ReductionMethod, ReductionNetwork


class MvrMethod(ReductionMethod[MvrSettings], TrainableMethod[MvrSettings]):
    """The method that encodes MVR's components, with the encoder frozen or adapted to the labels."""

    @override
    def create_summariser(self, spacing: float) -> Reduction:
        return MvrReduction(self.settings, spacing)

    @override
    def create_network(self, artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
        return ReductionNetwork(artefacts, fold_key, self.settings.lora)
