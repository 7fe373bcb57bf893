"""Settings of the method whose features are the volumes of anatomical regions."""

from collections.abc import Collection, Iterator
from typing import Literal, override

from pydantic import field_validator

from brainsweep.config.base import SEGMENTED_LEVEL, UniqueList
from brainsweep.config.methods.base import EncoderShape, MethodSettings, StudyContext
from brainsweep.config.regions import VOLUME_NAMES
from brainsweep.utils.text import format_suggestion, join_with_and


class RegionsSettings(MethodSettings):
    """The probes on the volumes of anatomical regions, which a network segments in the raw T1 scan."""

    kind: Literal["regions"] = "regions"
    volumes: UniqueList[str] = []
    """The volumes to use, such as `[Left-Hippocampus, Right-Hippocampus]`. By default, all 103 regions and the four
    totals."""

    implementation = "brainsweep.methods.regions:RegionsMethod"
    fixed_level = SEGMENTED_LEVEL

    @field_validator("volumes")
    @classmethod
    def _validate_volumes(cls, names: list[str]) -> list[str]:
        """Reject a name that is not among `VOLUME_NAMES`."""
        for name in names:
            if name not in VOLUME_NAMES:
                raise ValueError(f"'{name}' is not a volume. {format_suggestion(name, VOLUME_NAMES)}")
        return names

    def list_volumes(self, adjusted_volumes: Collection[str] = ()) -> list[str]:
        """List the names of the volumes that are the features, given the volumes that a task adjusts for.

        A volume that is adjusted for is no feature: regressed on itself, it would leave only rounding errors.
        """
        return [name for name in self.volumes or VOLUME_NAMES if name not in adjusted_volumes]

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        if self.levels:
            yield "segments the raw scans, and so has no level. Remove its `levels`."

    @override
    def estimate_feature_count(self, encoder_shape: EncoderShape) -> int:
        return len(self.list_volumes())

    @override
    def describe(self) -> str:
        regions = join_with_and(self.volumes) if self.volumes else "the segmented regions and of their totals"
        return f"the log volumes of {regions}"

    @override
    def get_feature_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        return self.list_volumes()
