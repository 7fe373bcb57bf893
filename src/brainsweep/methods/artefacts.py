"""The settings and files that define a method before any label is used. Importing this does not import torch."""

from functools import cached_property
from pathlib import Path

from pydantic import BaseModel

from brainsweep.config.base import EncoderSettings, PreprocessingSettings
from brainsweep.config.methods.registry import AnyMethodSettings
from brainsweep.utils import hardware


class Artefacts(BaseModel):
    """Everything that is needed to apply a method to preprocessed volumes.

    A run collects these from results/, and a saved model holds a copy. The field names are keys of model.json.

    Attributes
    ----------
    method
        The method's settings.
    preprocessing
        The study's preprocessing settings.
    encoder
        The study's settings of the 2D encoder, whose `precision` applies to every network.
    weights
        The directory of the 2D encoder's weights, if the method uses them.
    revision
        The identifier of the 2D encoder's weights.
    fits
        The file of the fitted reduction or the pretrained encoder, by fold key.
    infeasible
        The reason why `fits` is empty, if pretraining failed.
    """

    method: AnyMethodSettings
    preprocessing: PreprocessingSettings
    encoder: EncoderSettings
    weights: Path | None = None
    revision: str = ""
    fits: dict[str, Path] = {}
    infeasible: str | None = None

    @property
    def precision(self) -> str:
        """The networks' precision on this machine: "float32" or "bfloat16"."""
        return hardware.resolve_precision(self.encoder.precision)

    @cached_property
    def loaded_networks(self) -> dict[object, object]:
        """The frozen networks that all users of this instance share, by their loading arguments. It is not saved."""
        return {}

    def with_precision(self, precision: str) -> "Artefacts":
        """Return a copy whose networks run in `precision`.

        A saved model records what `auto` resolved to when it was fitted, because another precision would shift all of
        its predictions slightly.
        """
        encoder = self.encoder.model_copy(update={"precision": precision})
        return self.model_copy(update={"encoder": encoder})
