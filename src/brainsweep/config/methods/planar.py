"""Settings of the methods that pass 2D images of a volume through the frozen 2D encoder.

A *view* is one of the three anatomical planes. A *reduction* turns each view's stack of slices into a few images,
its *components*. MVR is multiscale volumetric reduction (arXiv 2609.35405), whose equation numbers are quoted here.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args, override

from pydantic import AfterValidator, Field, field_validator, model_validator

from brainsweep.config.base import EncoderSettings, PreprocessingSettings, UniqueList
from brainsweep.config.methods.base import (
    AdaptableSettings,
    EncoderShape,
    FitMode,
    MethodSettings,
    StudyContext,
    SummarisedSettings,
    TrainableSettings,
)
from brainsweep.utils.text import MVR_PAPER, join_with_and, mark_citation

View = Literal["axial", "coronal", "sagittal"]
VIEW_NAMES: list[View] = list(get_args(View))

EIGENSLICES_CITATION = mark_citation(
    "Jönemo and Eklund (2023). Brain age prediction using 2D projections based on higher-order statistical moments and "
    "eigenslices from 3D magnetic resonance imaging volumes. Journal of Imaging 9, 271."
)
RAPTOR_CITATION = mark_citation(
    "An et al. (2025). Raptor: scalable train-free embeddings for 3D medical volumes leveraging pretrained 2D "
    "foundation models. ICML."
)
ANYMC3D_CITATION = mark_citation(
    "Liu et al. (2026). Revisiting 2D foundation models for scalable 3D medical image classification. CVPR."
)


class PlanarSettings(MethodSettings):
    """Base class of the methods that use the 2D encoder."""

    views: Annotated[UniqueList[View], AfterValidator(sorted)] = Field(default=VIEW_NAMES, min_length=1)
    """The views that are encoded."""

    uses_2d_encoder = True
    preload_modules = ("transformers.models.dinov2.modeling_dinov2",)

    @property
    def view_indices(self) -> list[int]:
        """The index in `VIEW_NAMES` of each encoded view."""
        return [VIEW_NAMES.index(view) for view in self.views]

    def count_images_per_view(self, volume_size: int) -> int:
        """Return the maximum number of images per view, for a volume whose side is `volume_size` voxels."""
        raise NotImplementedError

    @override
    def estimate_operations(
        self, preprocessing: PreprocessingSettings, encoder: EncoderSettings, encoder_shape: EncoderShape
    ) -> float:
        image_count = len(self.views) * self.count_images_per_view(preprocessing.size)
        tokens_per_image = (encoder.image_size / encoder_shape.patch_size) ** 2
        return image_count * encoder_shape.estimate_operations(tokens_per_image)


class ComponentSettings(PlanarSettings):
    """Base class of the methods that project each view's slices to a fixed number of images."""

    components: int = Field(default=16, ge=1, le=256)
    """Images per view."""

    def get_max_components(self, volume_size: int) -> int:
        """Return the upper limit of `components`, for a volume whose side is `volume_size` voxels."""
        return volume_size

    @override
    def count_images_per_view(self, volume_size: int) -> int:
        return self.components

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        max_components = self.get_max_components(context.volume_size)
        if self.components > max_components:
            yield f"can have at most {max_components} components at this size."


class ReductionSettings(ComponentSettings, SummarisedSettings):
    """Base class of the methods whose projection and intensity scaling are fitted without labels."""

    samples: int | None = Field(default=256, ge=1)
    """Through-plane vectors drawn per scan and view for the fit; `null` uses all."""
    corpus: UniqueList[str] = []
    """Cohorts to fit on once, in place of each fold's training scans. A scan is then encoded only once."""
    blocks: Annotated[UniqueList[Annotated[int, Field(ge=1)]], AfterValidator(sorted)] = []
    """The encoder's blocks whose class tokens are used, counted from 1. By default, the middle and the last."""
    fusion: Literal["concatenate", "mean"] = "concatenate"
    """Whether a view's images' features are joined or averaged."""

    feature_axes = ("view", "component", "block", "channel")
    post_fit_fields = {"views", "blocks", "fusion", "encode", "lora", "training"}

    @property
    def encoded_components(self) -> list[int]:
        """The indices of the components that are passed to the encoder."""
        return list(range(self.components))

    def find_encoder_errors(self, encoder_shape: EncoderShape) -> Iterator[str]:
        """Yield each reason why the method cannot use a 2D encoder of this shape, worded to follow its name."""
        if max(self.blocks, default=0) > encoder_shape.depth:
            yield f"asks for block {max(self.blocks)}, and the encoder has {encoder_shape.depth}."

    def contains_features_of(self, other: "ReductionSettings") -> bool:
        """Return whether the features of `other` can be selected from this method's, with no further encoding.

        The default blocks depend on the encoder's depth, which is unknown while planning. A method with the default
        blocks is assumed to contain any blocks, and one with explicit blocks is assumed not to contain the default.
        """
        if self.fit_parameters != other.fit_parameters or self.fusion != "concatenate":
            return False
        contains_views = set(other.views) <= set(self.views)
        contains_components = set(other.encoded_components) <= set(self.encoded_components)
        contains_blocks = not self.blocks or (bool(other.blocks) and set(other.blocks) <= set(self.blocks))
        return contains_views and contains_components and contains_blocks

    @property
    @override
    def fit_mode(self) -> FitMode:
        return FitMode.FIT_ON_CORPUS if self.corpus else FitMode.FIT_PER_FOLD

    @property
    @override
    def corpora(self) -> list[str]:
        return self.corpus

    @property
    @override
    def is_variant(self) -> bool:
        encodes_all_images = self.views == VIEW_NAMES and len(self.encoded_components) == self.components
        return self.trains_network or not encodes_all_images or bool(self.blocks) or self.fusion == "mean"

    @property
    @override
    def feature_parameters(self) -> dict[str, Any]:
        return self.fit_parameters

    @override
    def estimate_feature_count(self, encoder_shape: EncoderShape) -> int:
        return 2 * encoder_shape.width * len(self.views) * self.components

    @override
    def estimate_summary_size(self, volume_size: int) -> float:
        vectors_per_view = self.samples or volume_size**2
        return len(VIEW_NAMES) * vectors_per_view * volume_size

    def _describe_corpus(self) -> str:
        """Return the description's clause that names the corpus, or "" for a fit per fold."""
        return f", fitted on {join_with_and(self.corpus)}" if self.corpus else ""


class MvrSettings(ReductionSettings, AdaptableSettings):
    """Multiscale volumetric reduction: section 3 and appendix A.3 of the MVR paper."""

    kind: Literal["mvr"] = "mvr"
    scales: tuple[Annotated[float, Field(gt=0, le=100)], ...] = (1.0, 2.0, 4.0, 8.0, 16.0)
    """The Gaussians' standard deviations, in mm. With `[]` there is no scale space."""
    encode: Literal["all", "base", "details"] = "all"
    """The components that reach the encoder: the base is the first, and the details are the rest."""

    implementation = "brainsweep.methods.mvr.method:MvrMethod"

    @field_validator("scales")
    @classmethod
    def _validate_scales(cls, scales: tuple[float, ...]) -> tuple[float, ...]:
        """Require strictly increasing scales."""
        if any(finer >= coarser for finer, coarser in pairwise(scales)):
            raise ValueError("the scales must increase.")
        return scales

    @model_validator(mode="after")
    def _validate_encoded_components(self) -> Self:
        """Require at least one component for the encoder."""
        if not self.encoded_components:
            raise ValueError("one component is the base alone, so there are no details to encode.")
        return self

    @property
    @override
    def encoded_components(self) -> list[int]:
        if self.encode == "base":
            return [0]
        first_component = 1 if self.encode == "details" else 0
        return list(range(first_component, self.components))

    @override
    def get_max_components(self, volume_size: int) -> int:
        if not self.scales:
            return volume_size
        return 1 + len(self.scales) * volume_size

    @override
    def estimate_summary_size(self, volume_size: int) -> float:
        return (1 + len(self.scales)) * super().estimate_summary_size(volume_size)

    @override
    def describe(self) -> str:
        reduction = f"multiscale volumetric reduction to {self.components} components a view"
        return f"{reduction}{self._describe_corpus()} {MVR_PAPER}{self._describe_adapters()}"


class MeanSliceSettings(ReductionSettings):
    """The mean of each view's slices: appendix A.3 of the MVR paper."""

    kind: Literal["mean"] = "mean"
    components: int = Field(default=1, ge=1, le=1)

    implementation = "brainsweep.methods.slices:MeanSliceMethod"

    @override
    def describe(self) -> str:
        return f"the mean slice of each view{self._describe_corpus()} {MVR_PAPER}"


class SlicesSettings(ReductionSettings):
    """Evenly spaced slices: equations 23 and 24 of the MVR paper."""

    kind: Literal["slices"] = "slices"

    implementation = "brainsweep.methods.slices:SlicesMethod"

    @override
    def describe(self) -> str:
        return f"{self.components} evenly spaced slices a view{self._describe_corpus()} {MVR_PAPER}"


class EigenslicesSettings(ReductionSettings):
    """Eigenslices, as the MVR paper adapts the method: uncentred, and with MVR's intensity scaling."""

    kind: Literal["eigenslices"] = "eigenslices"

    implementation = "brainsweep.methods.eigenslices:EigenslicesMethod"

    @override
    def describe(self) -> str:
        return f"{self.components} eigenslices a view{self._describe_corpus()} {EIGENSLICES_CITATION}"


class ProjectionSettings(ComponentSettings, TrainableSettings):
    """Supervised direct projection: a reduction like MVR's, learnt from the labels through the frozen encoder."""

    kind: Literal["projection"] = "projection"

    implementation = "brainsweep.methods.projection:ProjectionMethod"

    @override
    def describe(self) -> str:
        return f"a supervised projection to {self.components} components a view {MVR_PAPER}"


class SliceSamplingSettings(PlanarSettings):
    """Base class of the methods that encode slices taken through each scan's own foreground."""

    slices: int | None = Field(default=None, ge=1)
    """Slices per view, evenly spaced through the scan's foreground. By default, all that hold any."""

    @override
    def count_images_per_view(self, volume_size: int) -> int:
        return self.slices or volume_size


class RaptorSettings(SliceSamplingSettings):
    """RAPTOR: every token, averaged over the slices and randomly projected."""

    kind: Literal["raptor"] = "raptor"
    projections: int = Field(default=100, ge=1)
    """The number of channels to which each token is projected."""

    implementation = "brainsweep.methods.raptor:RaptorMethod"
    feature_axes = ("view", "token", "projection")

    @override
    def describe(self) -> str:
        return f"RAPTOR's averaged and randomly projected tokens {RAPTOR_CITATION}"


class Anymc3dSettings(SliceSamplingSettings, AdaptableSettings):
    """AnyMC3D (arXiv 2512.12887): the slices' class tokens, pooled by attention regardless of their order."""

    kind: Literal["anymc3d"] = "anymc3d"

    implementation = "brainsweep.methods.anymc3d:Anymc3dMethod"

    @property
    @override
    def trains_network(self) -> bool:
        """Always True, because the pooling queries are trained even without adapters."""
        return True

    @override
    def describe(self) -> str:
        return f"attention pooling of slices {ANYMC3D_CITATION}{self._describe_adapters()}"


class TokensSettings(PlanarSettings):
    """The 2D encoder's class token and mean patch token, averaged within slabs at fixed positions."""

    kind: Literal["tokens"] = "tokens"
    slabs: int = Field(default=4, ge=1)
    """Slabs per view, which divide the middle 132 mm of the cube equally."""
    slices_per_slab: int = Field(default=3, ge=1)
    """Evenly spaced slices per slab. Averaging them reduces the effect of small alignment errors."""

    implementation = "brainsweep.methods.tokens:TokensMethod"
    feature_axes = ("view", "slab", "block", "pooling", "channel")

    @override
    def count_images_per_view(self, volume_size: int) -> int:
        return self.slabs * self.slices_per_slab

    @override
    def describe(self) -> str:
        return f"the class and mean patch tokens of {self.slabs} slabs a view"
