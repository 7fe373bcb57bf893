"""Settings of the 3D vision transformer: trained from scratch, or pretrained by MAE or JEPA.

The defaults are those of arXiv 2606.08164, section 4 and table A4. A *corpus* is a set of cohorts that is used for
pretraining, without labels.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, override

from pydantic import Field, model_validator

from brainsweep.config.base import EncoderSettings, PreprocessingSettings, UniqueList, UserPath
from brainsweep.config.levels import Level
from brainsweep.config.methods.base import (
    AdaptableSettings,
    EncoderShape,
    FitMode,
    MethodSettings,
    StudyContext,
    SummarisedSettings,
    TrainableSettings,
)
from brainsweep.utils.text import PREBRAIN_PAPER, format_suggestion, join_with_and, mark_citation

OBJECTIVE_CITATIONS = {
    "mae": mark_citation("He et al. (2022). Masked autoencoders are scalable vision learners. CVPR."),
    "jepa": mark_citation(
        "Assran et al. (2023). Self-supervised learning from images with a joint-embedding predictive architecture. "
        "CVPR."
    ),
}

PAPER_STEP_COUNT = 25_000  # 100 epochs of 20,000 volumes, in batches of 80
ARCHITECTURE_FIELDS = {"patch", "width", "depth", "heads"}
MIN_CONTEXT_GAIN = 0.01  # below this, pretraining has learnt only the average content of each patch position
FOREGROUND_FRACTION = 0.45  # the typical fraction of a volume's patches that contain foreground
OVERHEAD_OPERATIONS = 2e8  # the equivalent of a forward pass's fixed cost, which dominates in a small network


class VitSettings(TrainableSettings):
    """Base class of the methods that use the 3D vision transformer."""

    patch: int = Field(default=16, ge=2)
    """A patch's side, in voxels."""
    width: int = Field(default=768, ge=6)
    """The encoder's hidden size."""
    depth: int = Field(default=12, ge=1)
    """The encoder's layers."""
    heads: int = Field(default=12, ge=1)
    """The encoder's attention heads."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        """Require that the encoder's width divides evenly among its attention heads."""
        if self.width % self.heads != 0:
            raise ValueError("`width` must be a multiple of `heads`.")
        return self

    @property
    @override
    def has_dense_features(self) -> bool:
        return True

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        if context.volume_size % self.patch != 0 or context.volume_size < 2 * self.patch:
            yield f"has patches of {self.patch}, so the size must be a larger multiple of that."
        if any(crop_size % self.patch != 0 for crop_size in context.crop_sizes):
            yield f"has patches of {self.patch}, so a `crop` must be a multiple of that."

    @override
    def estimate_operations(
        self, preprocessing: PreprocessingSettings, encoder: EncoderSettings, encoder_shape: EncoderShape
    ) -> float:
        token_count = FOREGROUND_FRACTION * (preprocessing.size / self.patch) ** 3
        embedding_operations = 2 * token_count * self.patch**3 * self.width
        block_operations = EncoderShape(self.patch, self.width, self.depth).estimate_operations(token_count)
        return OVERHEAD_OPERATIONS + embedding_operations + block_operations

    def _describe_size(self) -> str:
        """Return the network's depth and width, as the description quotes them."""
        return f"{self.depth} layers of width {self.width}"


class ScratchSettings(VitSettings):
    """The network of MAE and JEPA, trained from random weights on the labels alone."""

    kind: Literal["scratch"] = "scratch"

    implementation = "brainsweep.methods.vit.method:ScratchMethod"

    @override
    def describe(self) -> str:
        return f"a 3D vision transformer ({self._describe_size()}) trained on the labels alone {PREBRAIN_PAPER}"


class PretrainingSettings(AdaptableSettings, VitSettings, SummarisedSettings):
    """Base class of MAE and JEPA. Where their defaults differ, those here are MAE's."""

    corpus: UniqueList[str] = []
    """The cohorts to pretrain on; they need no labels. With none, each fold pretrains on its own training subjects."""
    with_folds: bool = False
    """Pretrain for each fold, on its own training subjects together with the `corpus`."""
    corpus_size: int | None = Field(default=None, ge=2)
    """Sample this many scans, keeping the mix of source and modality. Failed and overlapping scans then leave it."""
    checkpoint: UserPath | None = None
    """In place of pretraining: an `encoder.safetensors` from another run. `{level}` stands for each level."""
    untrained: bool = True
    """Also score the same network untrained, as the method `{name}-untrained`."""
    transfer: bool = False
    """Also score each level's encoder on the other levels' data, as the methods `{name}-from-P2` and so on."""
    pretrained_at: Level | None = None
    """Use this level's encoder on every level's data."""
    overlap: Literal["remove", "keep"] | None = None
    """In place of the study's `overlap`, so that one study can compare the two."""
    apart_from: UniqueList[str] = []
    """With `overlap: keep`: the evaluated cohorts whose subjects are still removed from the corpus."""
    head_width: int = Field(default=512, ge=6)
    """The decoder's or predictor's hidden size."""
    head_depth: int = Field(default=8, ge=1)
    """The decoder's or predictor's layers."""
    head_heads: int = Field(default=16, ge=1)
    """The decoder's or predictor's attention heads."""
    mask_ratio: float = Field(default=0.5, gt=0, lt=1)
    """The fraction of foreground patches that are hidden."""
    mask_blocks: int = Field(default=4, ge=1)
    """The number of contiguous blocks that the hidden patches form."""
    augment: bool = False
    """Mirror each volume at random, and shift it by up to half a patch. A small corpus needs it."""
    epochs: int = Field(default=100, ge=0)
    """Passes over the corpus."""
    batch_size: int = Field(default=80, ge=1)
    """Volumes per step, over all processes; at most the corpus."""
    device_batch: int = Field(default=10, ge=1)
    """Volumes on a device at once. It sets the memory needed, and changes the result only by rounding."""
    learning_rate: float = Field(default=2e-5, gt=0)
    """AdamW's peak learning rate, which then decays to zero along a cosine."""
    start_rate: float = Field(default=0.0, ge=0)
    """The learning rate at the start of the warm-up."""
    warm_up: float = Field(default=10_240 / PAPER_STEP_COUNT, ge=0, lt=1)
    """The warm-up's fraction of the steps."""
    weight_decay: float = Field(default=0.05, ge=0)
    """AdamW's weight decay, which applies only to the weight matrices."""
    clip: float = Field(default=1.0, gt=0)
    """The norm to which the gradient is clipped."""
    seed: int = Field(default=42, ge=0)
    """Seeds the weights, the order of the scans and the masks."""

    implementation = "brainsweep.methods.vit.method:PretrainedVitMethod"
    cache_key_exclusions = MethodSettings.cache_key_exclusions | {"untrained", "transfer"}
    post_fit_fields = {"pretrained_at", "lora", "training"}

    @model_validator(mode="after")
    def _validate_pretraining(self) -> Self:
        """Reject a head width that does not divide evenly, and contradictory sources of the encoder."""
        if self.head_width % self.head_heads != 0:
            raise ValueError("`head_width` must be a multiple of `head_heads`.")
        if self.checkpoint and self.corpus:
            raise ValueError("give a `checkpoint` or a `corpus`, not both.")
        if self.with_folds and self.epochs > 0 and not self.corpus:
            raise ValueError(
                "`with_folds` needs a `corpus`. With none, each fold pretrains on its own subjects anyway."
            )
        return self

    @property
    def corpus_sample_key(self) -> str:
        """A string that is equal for all methods that share one sample of a corpus."""
        return f"{self.corpus_size} of {' '.join(sorted(self.corpus))}"

    def get_checkpoint_path(self, level: str) -> Path:
        """Return the path in `checkpoint`, with its ``{level}`` placeholder replaced by `level`."""
        return Path(str(self.checkpoint).replace("{level}", level))

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        for cohort in self.apart_from:
            if cohort not in context.evaluated_cohorts:
                suggestion = format_suggestion(cohort, context.evaluated_cohorts)
                yield f"is to be apart from '{cohort}', which no task scores. {suggestion}"
        if self.checkpoint:  # the architecture and the level are then those that the file records
            return
        yield from super().find_study_errors(context)
        if self.pretrained_at is not None and self.pretrained_at not in context.levels:
            yield f"is pretrained at {self.pretrained_at}. Add that to `levels`."

    @override
    def get_derived_methods(self, name: str, study_levels: Sequence[str]) -> dict[str, MethodSettings]:
        """Return this method, with "{name}-untrained" if `untrained` and each "{name}-from-{level}" if `transfer`.

        The untrained control is omitted if `epochs` is 0 or if the method is a variant.
        """
        methods: dict[str, MethodSettings] = {name: self}
        no_derived_methods = {"transfer": False, "untrained": False}
        if self.untrained and self.epochs > 0 and not self.is_variant:
            methods[f"{name}-untrained"] = self.model_copy(update=no_derived_methods | {"epochs": 0, "corpus": []})
        if self.transfer:
            for level in self.levels or study_levels:
                methods[f"{name}-from-{level}"] = self.model_copy(update=no_derived_methods | {"pretrained_at": level})
        return methods

    @property
    @override
    def fit_mode(self) -> FitMode:
        if self.checkpoint or self.epochs == 0:
            return FitMode.IMPORTED
        if self.with_folds or not self.corpus:
            return FitMode.PRETRAIN_PER_FOLD
        return FitMode.PRETRAIN_ON_CORPUS

    @property
    @override
    def corpora(self) -> list[str]:
        return self.corpus

    @property
    @override
    def is_variant(self) -> bool:
        return self.trains_network or self.pretrained_at is not None

    @override
    def get_fit_level(self, level: str) -> str:
        return self.pretrained_at or level

    @property
    @override
    def feature_parameters(self) -> dict[str, Any]:
        """The version alone, because the encoder's weights and architecture determine the features."""
        return {"version": self.version}

    @override
    def estimate_summary_size(self, volume_size: int) -> float:
        return FOREGROUND_FRACTION * volume_size**3 / 2  # the tokens are stored in 2-byte bfloat16

    @override
    def get_report_columns(self) -> dict[str, str]:
        return {"pretraining_level": self.pretrained_at} if self.pretrained_at else {}

    @override
    def describe(self) -> str:
        size = "" if self.checkpoint else f" ({self._describe_size()})"
        pretraining = self._describe_pretraining()
        return f"a 3D vision transformer{size} {pretraining} {PREBRAIN_PAPER}{self._describe_adapters()}"

    def _describe_pretraining(self) -> str:
        """Return the description's clause about the objective, the schedule and the data."""
        if self.epochs == 0:
            return "left untrained"
        objective = f"pretrained by {self.kind.upper()} {OBJECTIVE_CITATIONS[self.kind]}"
        if self.checkpoint:
            return f"{objective} elsewhere"
        datasets = ["the training folds", *self.corpus] if self.is_fitted_per_fold else self.corpus
        augmentation = ", with random shifts and mirroring," if self.augment else ""
        return f"{objective} for {self.epochs} epochs on {join_with_and(datasets)}{augmentation}"


class MaeSettings(PretrainingSettings):
    """A 3D masked autoencoder."""

    kind: Literal["mae"] = "mae"


class JepaSettings(PretrainingSettings):
    """A 3D joint-embedding predictive architecture."""

    kind: Literal["jepa"] = "jepa"
    head_width: int = Field(default=384, ge=6)
    head_depth: int = Field(default=6, ge=1)
    head_heads: int = Field(default=6, ge=1)
    learning_rate: float = Field(default=6e-4, gt=0)
    start_rate: float = Field(default=1e-4, ge=0)
    warm_up: float = Field(default=0.4, ge=0, lt=1)
    weight_decay: float = Field(default=0.04, ge=0)
    seed: int = Field(default=239, ge=0)
    momentum: float = Field(default=0.99925, gt=0, lt=1)
    """The teacher's momentum over the paper's 25,000 steps. It is rescaled for a shorter schedule."""
