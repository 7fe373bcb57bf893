"""Base classes of the methods' settings.

A *method* is one way to represent a scan: fixed features for a probe, or a network that is trained on the labels.
Its *fit* is whatever it learns or obtains without labels, such as a reduction or a pretrained encoder. A *fold key*
names the fit that serves a cross-validation fold. A *level* is a preprocessing pipeline, such as ``P7``.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, override

import numpy as np
from pydantic import Field, model_validator

from brainsweep.config.base import EncoderSettings, PreprocessingSettings, Settings, UniqueList
from brainsweep.config.levels import Level
from brainsweep.utils.text import mark_citation

EVERY_FOLD = "every-fold"  # the fold key of a fit that serves all folds
LORA_CITATION = mark_citation("Hu et al. (2022). LoRA: low-rank adaptation of large language models. arXiv 2106.09685.")


class FitMode(Enum):
    """The way in which a method obtains its fit.

    Attributes
    ----------
    NONE
        The method needs no fit.
    FIT_PER_FOLD, FIT_ON_CORPUS
        A reduction is fitted on each fold's training scans, or once on a corpus.
    PRETRAIN_PER_FOLD, PRETRAIN_ON_CORPUS
        An encoder is pretrained for each fold, or once on a corpus.
    IMPORTED
        An encoder is read from a checkpoint, or is left at its random initialisation.
    """

    NONE = auto()
    FIT_PER_FOLD = auto()
    FIT_ON_CORPUS = auto()
    PRETRAIN_PER_FOLD = auto()
    PRETRAIN_ON_CORPUS = auto()
    IMPORTED = auto()

    @property
    def is_per_fold(self) -> bool:
        """Whether each fold has a separate fit."""
        return self in (FitMode.FIT_PER_FOLD, FitMode.PRETRAIN_PER_FOLD)

    @property
    def is_reduction(self) -> bool:
        """Whether the fit is a reduction of volumes to 2D images, rather than an encoder's weights."""
        return self in (FitMode.FIT_PER_FOLD, FitMode.FIT_ON_CORPUS)


@dataclass(frozen=True)
class EncoderShape:
    """The dimensions of a vision transformer.

    The defaults are ViT-L's, which cost estimates assume wherever the 2D encoder's configuration is not read.

    Attributes
    ----------
    patch_size
        The side of a patch, in pixels or voxels.
    width
        The number of channels of a token.
    depth
        The number of transformer blocks.
    """

    patch_size: int = 16
    width: int = 1024
    depth: int = 24

    def estimate_operations(self, token_count: float) -> float:
        """Estimate the floating-point operations of one forward pass over a sequence of `token_count` tokens."""
        return self.depth * token_count * self.width * (24 * self.width + 4 * token_count)


@dataclass(frozen=True)
class StudyContext:
    """The facts about a study against which its methods are validated.

    Attributes
    ----------
    volume_size
        The side of every preprocessed volume, in voxels.
    levels
        The study's preprocessing levels.
    methods
        The settings of all the study's methods, by name.
    evaluated_cohorts
        The names of the cohorts that any task scores.
    crop_sizes
        For each task, the side in voxels of the input that a network sees at once.
    has_confounds
        Whether any task lists confounds.
    """

    volume_size: int
    levels: Sequence[str]
    methods: Mapping[str, "MethodSettings"]
    evaluated_cohorts: Sequence[str]
    crop_sizes: Sequence[int]
    has_confounds: bool


class TaskColumns(Protocol):
    """The part of a task's settings that says which table columns the task uses."""

    @property
    def confounds(self) -> Sequence[str]:
        """The names of the task's confound columns."""

    def is_label_column(self, column: str) -> bool:
        """Return whether the task's labels are read from `column`."""


class MethodSettings(Settings):
    """The settings that every method has, and the facts about a method that planning needs.

    A subclass must define `kind`, `implementation` and `describe`. The other members have defaults that suit a method
    with fixed features and no fit. The docstrings of the fields are the text of docs/reference.md.

    Attributes
    ----------
    implementation
        The class in `brainsweep.methods` that computes the method, as ``module:class``. None if it reads no image.
    version
        Part of the cache keys. Increment it when a code change alters the method's results.
    cache_key_exclusions
        The fields that cannot affect a result. Every other field is part of the cache keys.
    post_fit_fields
        The fields that affect how the fit is used, but not the fit itself.
    feature_axes
        The names of the axes of one scan's features, from which the features' names are built.
    uses_images
        False for a method that reads a table, and therefore has no level.
    fixed_level
        The level that the method reads whatever the study's levels are, or None if it is scored at each of them.
    uses_2d_encoder
        Whether the method needs the weights of the study's 2D encoder.
    preload_modules
        Modules that the method needs and that are slow to import. Local jobs share one import of them.
    linear_probe_only
        Whether the method uses the linear probe regardless of the study's `probes`.
    optional_feature_count
        The number of leading features that a scan may lack. Missing ones are NaN, and are imputed.
    has_common_scale
        Whether the features share one unit, so that the probe must preserve their relative magnitudes.
    cpu_seconds_per_scan
        The approximate time that one scan takes on one core, excluding any network.
    """

    kind: str
    """The method. By default, the entry's name."""
    tasks: UniqueList[str] = []
    """The tasks to use it for. By default, all that it can serve."""
    levels: UniqueList[Level] = []
    """Which of the study's levels to use it at. By default, all."""
    invariant: bool = False
    """Fit its probes to ignore what differs between scanners, from simulated copies of the training scans."""

    implementation: ClassVar[str | None] = None
    version: ClassVar[int] = 1
    cache_key_exclusions: ClassVar[set[str]] = {"tasks", "levels"}
    post_fit_fields: ClassVar[set[str]] = set()
    feature_axes: ClassVar[tuple[str, ...]] = ()
    uses_images: ClassVar[bool] = True
    fixed_level: ClassVar[str | None] = None
    uses_2d_encoder: ClassVar[bool] = False
    preload_modules: ClassVar[tuple[str, ...]] = ()
    linear_probe_only: ClassVar[bool] = False
    optional_feature_count: ClassVar[int] = 0
    has_common_scale: ClassVar[bool] = False
    cpu_seconds_per_scan: ClassVar[float] = 0.3

    # The method's role in a study

    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        """Yield each reason why the method cannot run in a study, as a clause that follows "method 'NAME'"."""
        yield from ()

    def can_serve(self, task: TaskColumns) -> bool:
        """Return whether the method has any input for `task`."""
        return True

    def get_derived_methods(self, name: str, study_levels: Sequence[str]) -> dict[str, "MethodSettings"]:
        """Return the methods that this entry of a study expands to.

        Parameters
        ----------
        name
            The entry's name in the study.
        study_levels
            The study's preprocessing levels.

        Returns
        -------
        dict
            Settings by method name: this method under `name`, then any that it adds, such as an untrained control.
        """
        return {name: self}

    def get_member_names(self, name: str) -> list[str]:
        """Return the names of the methods whose features this method's probes read, given its own `name`."""
        return [name]

    @property
    def trains_network(self) -> bool:
        """Whether a network is trained on the labels, in place of probes on fixed features."""
        return False

    @property
    def has_dense_features(self) -> bool:
        """Whether the method can produce the spatial feature map that segmentation needs."""
        return False

    @property
    def uses_network(self) -> bool:
        """Whether the features come from a neural network, and therefore benefit from a GPU."""
        return self.uses_2d_encoder or self.has_dense_features

    # The fit

    @property
    def fit_mode(self) -> FitMode:
        """The way in which the method obtains its fit."""
        return FitMode.NONE

    @property
    def is_fitted_per_fold(self) -> bool:
        """Whether each fold has a separate fit, and therefore separate features."""
        return self.fit_mode.is_per_fold

    @property
    def corpora(self) -> list[str]:
        """The cohorts on which the method is fitted or pretrained, apart from any fold's training scans."""
        return []

    @property
    def is_variant(self) -> bool:
        """Whether the method's settings change only how a fit is used, as `lora` does, so that it can share a fit.

        A variant reuses the fit of a method with equal `fit_parameters`, if any. See `Study.get_fit_owner`.
        """
        return False

    def get_fit_level(self, level: str) -> str:
        """Return the level whose fit or encoder is applied to the volumes of `level`."""
        return level

    def get_fold_key(self, fold: int) -> str:
        """Return the storage name of the fit and features of `fold`: "fold-N" if per fold, else `EVERY_FOLD`."""
        return f"fold-{fold}" if self.is_fitted_per_fold else EVERY_FOLD

    # Cache keys

    def dump_parameters(self, exclude: set[str]) -> dict[str, Any]:
        """Return the version and the fields that belong in a cache key, as JSON values, without those in `exclude`.

        `invariant` is always left out, because it is part of the probes' keys.
        """
        excluded_fields = self.cache_key_exclusions | exclude | {"invariant"}
        return self.model_dump(mode="json", exclude=excluded_fields) | {"version": self.version}

    @property
    def parameters(self) -> dict[str, Any]:
        """The version and settings that determine the results, but for `invariant` and paths, which are keyed apart."""
        path_fields = {name for name, value in self if isinstance(value, Path)}
        return self.dump_parameters(path_fields)

    @property
    def fit_parameters(self) -> dict[str, Any]:
        """The settings on which the fit depends."""
        return self.dump_parameters(self.post_fit_fields)

    @property
    def feature_parameters(self) -> dict[str, Any]:
        """The settings on which the features depend, given the fit. Methods that agree on them share features."""
        return self.parameters

    # Cost estimates

    def estimate_operations(
        self, preprocessing: PreprocessingSettings, encoder: EncoderSettings, encoder_shape: EncoderShape
    ) -> float:
        """Estimate the floating-point operations of one forward pass of the method's network over one scan.

        Parameters
        ----------
        preprocessing
            The study's preprocessing settings, which give the volume's size.
        encoder
            The study's 2D encoder settings, which give the image size.
        encoder_shape
            The 2D encoder's dimensions.

        Returns
        -------
        float
            The operation count, or 0 for a method with no network.
        """
        return 0

    def estimate_feature_count(self, encoder_shape: EncoderShape) -> int:
        """Estimate the number of features of one scan, for memory and disk requests."""
        return 50_000

    # Reporting

    def describe(self) -> str:
        """Return the method's phrase for the report's methods text, with its sources marked by `mark_citation`."""
        raise NotImplementedError

    def get_feature_names(self, name: str, shape: tuple[int, ...]) -> list[str]:
        """Return a name for each feature, such as ``voxels_x0_y1_z2``.

        Parameters
        ----------
        name
            The method's name in the study, which starts each feature's name.
        shape
            The shape of one scan's features.

        Returns
        -------
        list of str
            The names, in the row-major order of the features.
        """
        axis_names = self.feature_axes or [""] * len(shape)
        feature_names = []
        for index in np.ndindex(shape):
            coordinates = [f"{axis_name}{position}" for axis_name, position in zip(axis_names, index, strict=False)]
            feature_names.append("_".join([name, *coordinates]))
        return feature_names

    def get_report_columns(self) -> dict[str, str]:
        """Return the extra cells, by column name, of the method's rows in the report's tables."""
        return {}


class SummarisedSettings(MethodSettings):
    """Base class of the methods whose fit reads a stored summary of each volume, in place of the volume."""

    def estimate_summary_size(self, volume_size: int) -> float:
        """Estimate the size, in 4-byte values, of the summary of a volume whose side is `volume_size` voxels."""
        raise NotImplementedError


class LoraSettings(Settings):
    """Low-rank adapters, which are trained on the labels while the encoder's weights stay frozen."""

    rank: int = Field(default=8, ge=1)
    """The adapters' rank."""
    alpha: float = Field(default=16, gt=0)
    """Their output is scaled by `alpha / rank`."""
    targets: UniqueList[str] = []
    """The names of the layers to adapt. By default the patch embedding and the attention, or else the convolutions."""


class TrainingSettings(Settings):
    """Training on a classification or regression task. The defaults follow table A7 of arXiv 2606.08164."""

    epochs: int = Field(default=40, ge=1)
    """Passes over the training subjects, at most."""
    warm_up: int = Field(default=5, ge=0)
    """The first epochs, in which only the head is trained."""
    patience: int = Field(default=8, ge=1)
    """Stop after this many epochs beyond the warm-up with no better validation score."""
    batch_size: int = Field(default=2, ge=1)
    """Cases per step."""
    encoder_rate: float = Field(default=1e-4, gt=0)
    """AdamW's learning rate for all trained parameters but the head's."""
    head_rate: float = Field(default=1e-3, gt=0)
    """AdamW's learning rate for the head."""
    weight_decay: float = Field(default=1e-4, ge=0)
    """AdamW's weight decay."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """The dropout probability of the head's input."""
    clip: float = Field(default=1.0, gt=0)
    """The norm to which the gradient is clipped."""

    @model_validator(mode="after")
    def _validate_epochs(self) -> Self:
        """Require at least one epoch after the warm-up."""
        if self.epochs <= self.warm_up:
            raise ValueError(f"`epochs` must exceed `warm_up`, now {self.warm_up}, or only the head would be trained.")
        return self


class TrainableSettings(MethodSettings):
    """Base class of the methods that train a network on the labels."""

    training: TrainingSettings = TrainingSettings()
    """How it is trained on a classification or regression task, if it is."""

    @property
    @override
    def trains_network(self) -> bool:
        return True


class AdaptableSettings(TrainableSettings):
    """Base class of the methods whose encoder is frozen unless `lora` is given."""

    lora: LoraSettings | None = None
    """Adapt the encoder to the labels, such as `{rank: 8}`. A linear head then takes the probes' place."""

    @property
    @override
    def trains_network(self) -> bool:
        return self.lora is not None

    @property
    @override
    def is_variant(self) -> bool:
        return self.lora is not None

    def _describe_adapters(self) -> str:
        """Return the clause about LoRA that ends the method's description, or "" without adapters."""
        if self.lora is None:
            return ""
        return f", adapted with LoRA of rank {self.lora.rank} {LORA_CITATION}"
