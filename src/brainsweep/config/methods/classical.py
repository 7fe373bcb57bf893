"""Settings of the methods that compute image features with no neural network and no fit."""

from typing import Literal, override

from pydantic import Field

from brainsweep.config.methods.base import MethodSettings
from brainsweep.utils.text import mark_citation

MORPHOMETRY_CITATION = mark_citation(
    "Ashburner and Friston (2000). Voxel-based morphometry: the methods. NeuroImage 11, 805–821."
)
HEAD_SIZE_FEATURES = ("volume", "width", "length", "height")


class VoxelsSettings(MethodSettings):
    """The linear probe on the downsampled volume."""

    kind: Literal["voxels"] = "voxels"
    spacing: float = Field(default=4.0, ge=1)
    """The side of a downsampled voxel, in mm."""

    implementation = "brainsweep.methods.voxels:VoxelsMethod"
    feature_axes = ("x", "y", "z")
    linear_probe_only = True

    @override
    def describe(self) -> str:
        return f"the volume at {self.spacing:g} mm"


class TissueSettings(MethodSettings):
    """The linear probe on smoothed maps of nine intensity bands, from fluid to white matter."""

    kind: Literal["tissue"] = "tissue"
    spacing: float = Field(default=12.0, ge=2)
    """The distance between the maps' points, in mm. They are smoothed by a Gaussian of half that."""
    robust: bool = False
    """Smooth each scan to 2 mm, normalise its local intensity and contrast, and shrink left–right differences."""

    implementation = "brainsweep.methods.tissue:TissueMethod"
    version = 2
    feature_axes = ("band", "x", "y", "z")
    linear_probe_only = True
    has_common_scale = True

    @override
    def describe(self) -> str:
        description = "smoothed maps of nine intensity bands"
        if self.robust:
            description += ", at 2 mm and relative to their surroundings"
        return description


class MorphometrySettings(MethodSettings):
    """The linear probe on the anatomy that alignment removes: head size and shape, and local volume."""

    kind: Literal["morphometry"] = "morphometry"

    implementation = "brainsweep.methods.morphometry:MorphometryMethod"
    version = 2
    preload_modules = ("brainsweep.methods.morphometry",)
    linear_probe_only = True
    optional_feature_count = len(HEAD_SIZE_FEATURES)
    has_common_scale = True
    cpu_seconds_per_scan = 0.5

    @override
    def describe(self) -> str:
        return (
            "the scales of the affine alignment, and the log Jacobians of a B-spline warp to the template "
            f"{MORPHOMETRY_CITATION}"
        )

    @override
    def get_feature_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        jacobian_count = shape[0] - len(HEAD_SIZE_FEATURES)
        suffixes = [*HEAD_SIZE_FEATURES, *(f"jacobian{index}" for index in range(jacobian_count))]
        return [f"{name}_{suffix}" for suffix in suffixes]
