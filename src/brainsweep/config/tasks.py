"""The settings of each kind of task.

A task is one target to predict. Its settings hold the study's keys, their validation, and the facts that planning
needs. `brainsweep.tasks.factory.create_task` turns them into the object that reads targets and scores predictions.

The fields' names, order and defaults are part of the cache keys and of model.json.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, Union, override

from pydantic import Field, model_validator

from brainsweep.config.base import NATIVE_LEVEL, Settings, UniqueList
from brainsweep.tables.cells import normalise_column_name

# As the only value of a class in `classes`, this stands for every value that no other class lists.
OTHER_VALUES = "other"


@dataclass(frozen=True, kw_only=True)
class MethodCapabilities:
    """The facts about a method that decide which tasks it can be used for.

    Attributes
    ----------
    is_trained
        Whether the method trains a network on the labels, instead of giving fixed features to probes.
    has_dense_features
        Whether the method gives a spatial feature map, which a segmentation decoder needs.
    has_pretraining_level
        Whether the method applies an encoder that was pretrained at one fixed level to the data of every level.
    """

    is_trained: bool
    has_dense_features: bool
    has_pretraining_level: bool


class TaskSettings(Settings):
    """The keys that every kind of task has."""

    cohort: str
    """The cohort that is cross-validated."""
    target: str
    """The column to predict. Rows where it has no value are counted and left out. For segmentation, a column of mask
    files, or a path that is filled as `images` are."""
    kind: str
    """The type of the target."""
    unit: str = ""
    """The unit of the target, such as `years`, for the figures and tables."""
    external: UniqueList[str] = []
    """Cohorts that each fold's model also scores, with that fold's threshold."""
    modalities: UniqueList[str] = []
    """The scans of a visit that are encoded separately and concatenated. By default, the cohort's only modality, or
    `T1w`."""
    visits: Literal["first", "all"] = "first"
    """Use each subject's first complete visit, or all of them. Every subject has the same weight either way."""
    confounds: UniqueList[str] = []
    """Columns that the images must add to. They are scored alone, and together with each method."""
    harmonise: str | None = None
    """A column, such as `site`, whose groups' differences ComBat removes from the features, inside each fold."""
    adjust: UniqueList[str] = []
    """Columns that are regressed out of the features, inside each fold. A name from `brainsweep regions`, such as
    `Total-Brain`, is measured from each scan."""
    margin: float | None = Field(default=None, gt=0)
    """How much worse than the best a recommended choice may be. By default 0.02 of AUROC or Dice, or 5 % of the
    lowest error."""

    # The subclass of `brainsweep.tasks.base.Task` that implements the kind, as "module:Class".
    implementation: ClassVar[str]
    # These fields only select the cases or affect the report. Every other field is in the models' cache keys.
    cache_key_exclusions: ClassVar[set[str]] = {
        "cohort",
        "target",
        "positive",
        "external",
        "visits",
        "confounds",
        "margin",
        "unit",
    }
    # Whether the column `target` must hold numbers.
    has_numeric_target: ClassVar[bool] = False
    # Whether the linear probe is the only one that implements the task's loss.
    supports_only_linear_probe: ClassVar[bool] = False

    @model_validator(mode="after")
    def _validate_nuisance_columns(self) -> Self:
        """Reject `harmonise` or `adjust` on a label column, which would leak the label into the features."""
        nuisance_columns = [column for column in (*self.adjust, self.harmonise) if column]
        if any(self.is_label_column(column) for column in nuisance_columns):
            raise ValueError("`harmonise` and `adjust` may not name the target: each subject's own would be used.")
        return self

    @property
    def label_columns(self) -> list[str]:
        """The columns that hold the ground truth, and so may not be an input of any model."""
        return [self.target]

    @property
    def controls(self) -> dict[str, list[str]]:
        """The values, by column, that select the rows on which models are fitted and scored. Empty selects all rows."""
        return {}

    @property
    def uses_native_images(self) -> bool:
        """Whether the task takes the images in their released geometry at every level."""
        return False

    def is_label_column(self, column: str) -> bool:
        """Return whether `column`, in any spelling, is one of `label_columns`."""
        return normalise_column_name(column) in map(normalise_column_name, self.label_columns)

    def get_input_level(self, level: str) -> str:
        """Return the level of the images that the task reads: `NATIVE_LEVEL` if `uses_native_images`, else `level`."""
        return NATIVE_LEVEL if self.uses_native_images else level

    def get_crop_size(self, volume_size: int) -> int:
        """Return the side, in voxels, of one input of a network, given the side of a preprocessed volume."""
        return volume_size

    def supports_method(self, method: MethodCapabilities) -> bool:
        """Return whether a method with these capabilities can be used for the task."""
        return True


class ClassificationSettings(TaskSettings):
    """The keys of a task whose target is a class."""

    kind: Literal["classification"] = "classification"
    classes: dict[str, UniqueList[str]] = {}
    """The values of each class, or `other` for all the rest. Rows in no class are counted and left out."""
    positive: str | None = None
    """Of two classes, the one whose score is reported. By default, the last of `classes`, or in sorted order."""

    implementation: ClassVar[str] = "brainsweep.tasks.classification:ClassificationTask"

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        """Reject a single class, and more than one class that takes the remaining values."""
        other_class_count = list(self.classes.values()).count([OTHER_VALUES])
        if len(self.classes) == 1 or other_class_count > 1:
            raise ValueError("`classes` needs two or more, of which at most one is `other`.")
        return self


class RegressionSettings(TaskSettings):
    """The keys of a task whose target is a number."""

    kind: Literal["regression"] = "regression"
    train_on: dict[str, Annotated[UniqueList[str], Field(min_length=1)]] = {}
    """The controls, such as `{group: [CN]}`. Models are fitted and scored on these rows alone, and every row gets a
    prediction, a `gap` and a `corrected_gap`."""

    implementation: ClassVar[str] = "brainsweep.tasks.regression:RegressionTask"
    has_numeric_target: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_control_columns(self) -> Self:
        """Reject controls that are selected by a column for which the group comparison is adjusted."""
        control_columns = set(map(normalise_column_name, self.train_on))
        adjusted_columns = set(map(normalise_column_name, [self.target, *self.confounds]))
        if control_columns & adjusted_columns:
            raise ValueError("`train_on` may not name the target or a confound: the groups are adjusted for those.")
        return self

    @property
    @override
    def controls(self) -> dict[str, list[str]]:
        return self.train_on


class SurvivalSettings(TaskSettings):
    """The keys of a task whose target is the time to an event, which may be censored."""

    kind: Literal["survival"] = "survival"
    event: str
    """The column that says whether the event happened at the time in `target`, or the follow-up ended without it."""
    event_values: UniqueList[str] = []
    """The values of `event` that mean that it happened. Not needed for 1 and 0, yes and no, or dead and alive."""
    censored_at: str | None = None
    """The column with the end of follow-up, where `target` holds only the times of the events."""

    implementation: ClassVar[str] = "brainsweep.tasks.survival:SurvivalTask"
    has_numeric_target: ClassVar[bool] = True
    supports_only_linear_probe: ClassVar[bool] = True

    @model_validator(mode="after")
    def _validate_distinct_columns(self) -> Self:
        """Require `target`, `event` and `censored_at` to name different columns."""
        time_column = normalise_column_name(self.target)
        event_column = normalise_column_name(self.event)
        if event_column == time_column:
            raise ValueError("`target` is the time, and `event` must be another column: whether the event happened.")
        if self.censored_at and normalise_column_name(self.censored_at) in (time_column, event_column):
            raise ValueError("`censored_at` must be a third column. Remove it if `target` holds every subject's time.")
        return self

    @property
    @override
    def label_columns(self) -> list[str]:
        columns = [self.target, self.event]
        if self.censored_at:
            columns.append(self.censored_at)
        return columns

    @override
    def supports_method(self, method: MethodCapabilities) -> bool:
        return not method.is_trained


class DecoderSettings(Settings):
    """The training of a segmentation decoder. The defaults are those of table A7 of the cost–utility study."""

    crop: int = Field(default=128, ge=8, le=384)
    """The side of a training crop and of a sliding window, in voxels."""
    positive_share: float = Field(default=0.7, ge=0, le=1)
    """The fraction of crops that are placed on the mask."""
    channels: int = Field(default=128, ge=4)
    """The decoder's width at the encoder's resolution."""
    epochs: int = Field(default=20, ge=1)
    """The number of epochs. Each draws one crop from every training case."""
    learning_rate: float = Field(default=1e-4, gt=0)
    """AdamW's learning rate."""
    weight_decay: float = Field(default=1e-4, ge=0)
    """AdamW's weight decay."""
    clip: float = Field(default=1.0, gt=0)
    """The maximum norm of the gradient."""
    overlap: float = Field(default=0.5, ge=0, lt=1)
    """The fraction by which neighbouring sliding windows overlap."""
    threshold: float = Field(default=0.5, gt=0, lt=1)
    """The probability from which a voxel is in the mask."""
    attend_background: bool = False
    """Let MAE's, JEPA's and `scratch`'s encoder see background patches too. Models of release 0.2 were fitted so."""


class SegmentationSettings(TaskSettings):
    """The keys of a task whose target is a mask.

    A segmentation trains a decoder instead of a probe, and tests it on one split instead of every fold.
    """

    kind: Literal["segmentation"] = "segmentation"
    input: Literal["native", "levels"] = "native"
    """The images in their released geometry, or at the study's levels."""
    labels: UniqueList[int] = []
    """Where the masks hold several labels: those that make up the target."""
    decoder: DecoderSettings = DecoderSettings()
    """How the decoder is trained."""

    implementation: ClassVar[str] = "brainsweep.tasks.segmentation:SegmentationTask"

    @model_validator(mode="after")
    def _validate_no_covariates(self) -> Self:
        """Reject the keys that act on a feature vector, which a segmentation does not have."""
        if self.confounds or self.harmonise or self.adjust:
            raise ValueError("a segmentation has no `confounds`, `harmonise` or `adjust`.")
        return self

    @property
    @override
    def uses_native_images(self) -> bool:
        return self.input == NATIVE_LEVEL

    @override
    def get_crop_size(self, volume_size: int) -> int:
        return self.decoder.crop

    @override
    def supports_method(self, method: MethodCapabilities) -> bool:
        # On native images every level's encoder already sees the same data, so a transferred one would be a duplicate.
        is_duplicate = self.uses_native_images and method.has_pretraining_level
        return method.has_dense_features and not is_duplicate


# The settings class of each value of `kind`.
TASK_SETTINGS: dict[str, type[TaskSettings]] = {
    "classification": ClassificationSettings,
    "regression": RegressionSettings,
    "survival": SurvivalSettings,
    "segmentation": SegmentationSettings,
}

# pydantic needs the union of the registered classes, which a type checker cannot evaluate.
if TYPE_CHECKING:
    AnyTaskSettings = TaskSettings
else:
    AnyTaskSettings = Annotated[Union[*TASK_SETTINGS.values()], Field(discriminator="kind")]
