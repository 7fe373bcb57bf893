"""The contents of a saved model's model.json, and the loading of its directory.

A *block* is one set of features that the model reads: a method's features of the scans, or columns of a table.
"""

from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ValidationError, field_validator

from brainsweep.cohorts.column_types import is_site_column
from brainsweep.cohorts.scans import DEFAULT_MODALITY
from brainsweep.cohorts.variables import NumericRange, Variable
from brainsweep.config.base import NO_LEVEL, SEGMENTED_LEVEL, PreprocessingSettings
from brainsweep.config.methods.external import CustomEncoderSettings
from brainsweep.config.tasks import TASK_SETTINGS, DecoderSettings
from brainsweep.inference.distributions import OutputDistribution
from brainsweep.methods.artefacts import Artefacts
from brainsweep.preprocess.qc.contrast_names import T1, get_named_contrast
from brainsweep.tasks.base import Task
from brainsweep.tasks.factory import create_task
from brainsweep.utils import store
from brainsweep.utils.errors import CorruptFileError, UserError, validate_format_version
from brainsweep.utils.files import read_json
from brainsweep.utils.model_layout import DESCRIPTION_FILE_NAME, FOLD_FILE_NAME_TEMPLATE
from brainsweep.utils.store import Arrays
from brainsweep.utils.versions import MODEL_FORMAT


class ModelDescription(BaseModel):
    """Everything about a saved model except its arrays.

    The field names are the keys of model.json, in models of every released format, and so must not change. In the
    file, paths are relative to the model's directory.

    Attributes
    ----------
    format
        The version of the model format.
    task
        The task's settings that a model needs: its target and kind, and the values of each class.
    target
        The schema of the target, for a task with `train_on`. If a table has that column, `predict` gives the gaps.
    labels
        The schema of the target, and then of each `train_on` column, for `adapt`.
    classes
        The class names, in the order of the outputs.
    class_means
        By class index, the mean held-out log scores of that class's cases, for `adapt`.
    modalities
        The modalities that are encoded, in order.
    contrasts
        By modality, the contrasts that were identified in the training scans. An empty list accepts any contrast.
    derivative_level
        The level at which `brainsweep bids` had written the training scans, or None if it had not.
    anchor
        The modality through which a visit's other scans are aligned.
    level
        The preprocessing level of the scans.
    preprocessing
        The study's preprocessing settings.
    probe
        The name of the probe, or "head" or "decoder" for a trained network.
    folds
        The cache key of each fold's file.
    blocks
        The source of each block: a method's artefacts, or the schema of a table's columns.
    nuisances
        Two schemas: of the columns that are adjusted for, and of the sites that are harmonised.
    adjusted_volumes
        The regional volumes that are adjusted for, after the columns in `nuisances`. They are measured from the scan.
    uncorrected
        The indices of the blocks from which the nuisances are not removed.
    offset
        The correction of the outputs that `adapt` estimated.
    unadapted
        The study's values of `calibration` and `usual_distances`, if `adapt` has replaced them.
    adapted_on
        The number of subjects that `adapt` used.
    adapted_sites
        By column, the sites that the offset applies to.
    adapted_ranges
        By column, the extended range of each feature that the new scanner shifts.
    decoder
        The settings of a segmentation model, or None for any other.
    calibration
        The task's calibration, fitted on the held-out outputs.
    usual_distances
        For each block, the 99th percentile of the held-out subjects' distances from the training subjects.
    output_distributions
        The percentiles of the held-out outputs: in each class, or else in the whole training cohort.
    target_percentiles
        The percentiles of a regression's target in the training cohort.
    infeasible
        The reason that training failed, in which case there are no folds.
    files
        By relative path, the cache key of each unsupervised fit and 3D encoder.
    """

    format: int = MODEL_FORMAT
    task: dict[str, Any]
    target: Variable | None = None
    labels: list[Variable] = []
    classes: list[str]
    class_means: dict[int, list[float]] = {}
    modalities: list[str]
    contrasts: dict[str, list[str]] = {}
    derivative_level: str | None = None
    anchor: str | None = None
    level: str
    preprocessing: PreprocessingSettings
    probe: str
    folds: list[str]
    blocks: list[Artefacts | list[Variable]]
    nuisances: list[list[Variable]] = [[], []]
    adjusted_volumes: list[str] = []
    uncorrected: list[int] = []
    offset: list[float] | None = None
    unadapted: dict[str, Any] = {}
    adapted_on: int = 0
    adapted_sites: dict[str, list[str]] = {}
    adapted_ranges: dict[str, NumericRange] = {}
    decoder: DecoderSettings | None = None
    calibration: dict[str, Any] | None = None
    usual_distances: list[float] = []
    output_distributions: list[OutputDistribution] = []
    target_percentiles: list[float] = []
    infeasible: str | None = None
    files: dict[str, str] = {}

    @field_validator("preprocessing", mode="before")
    @classmethod
    def _fill_legacy_mask_settings(cls, value: object) -> object:
        """Give a model that was saved before `head` and `brain` were settings the masks that it was trained on."""
        if isinstance(value, dict):
            return {"head": "otsu", "brain": "deepbet"} | value
        return value

    @field_validator("decoder", mode="before")
    @classmethod
    def _fill_legacy_decoder_settings(cls, value: object) -> object:
        """Give a model that was saved before `attend_background` was a setting the value that it was trained with."""
        if isinstance(value, dict):
            return {"attend_background": True} | value
        return value

    @property
    def inputs(self) -> list[str]:
        """The modalities that a visit must have: those that are encoded, and then the anchor if it is none of them."""
        if self.level == NO_LEVEL:
            return []
        return list(dict.fromkeys(modality for modality in (*self.modalities, self.anchor) if modality))

    @property
    def uses_regions(self) -> bool:
        """Whether the model reads regional volumes, as features or to adjust for them."""
        methods = [block.method for block in self.blocks if isinstance(block, Artefacts)]
        return any(method.fixed_level == SEGMENTED_LEVEL for method in methods) or bool(self.adjusted_volumes)

    @property
    def is_contrast_presumed(self) -> bool:
        """Whether only the default name of a modality, which a study gives to scans of any contrast, says T1."""
        return self.inputs == [DEFAULT_MODALITY] and DEFAULT_MODALITY not in self.contrasts and not self.uses_regions

    def get_expected_contrasts(self, modality: str) -> list[str]:
        """Return the contrasts of the training scans of `modality`, or else any that its name stands for."""
        if modality in self.contrasts:
            return self.contrasts[modality]
        if self.uses_regions and modality == (self.anchor or self.modalities[0]):
            return [T1]  # the region network takes nothing else
        named_contrast = get_named_contrast(modality)
        return [named_contrast] if named_contrast else []

    def copy_without_adaptation(self) -> Self:
        """Return the description that the study saved, without anything that `adapt` has changed since."""
        defaults: dict[str, Any] = {
            "offset": None,
            "unadapted": {},
            "adapted_on": 0,
            "adapted_sites": {},
            "adapted_ranges": {},
        }
        return self.model_copy(update=defaults | self.unadapted)

    def get_input_variables(self) -> list[Variable]:
        """Return the schema that a new table is validated against.

        It has a copy of each table column's variable, from the blocks and then the nuisances, extended by the sites and
        ranges that `adapt` recorded. A column can occur more than once.
        """
        variables = []
        for block in (*self.blocks, *self.nuisances):
            if isinstance(block, list):
                for variable in block:
                    variables.append(variable.copy_with_extensions(self.adapted_sites, self.adapted_ranges))

        # Formats 2 and 3 do not mark their site columns.
        harmonised_columns = {variable.column for variable in self.nuisances[1]}
        for variable in variables:
            if variable.categories and (variable.column in harmonised_columns or is_site_column(variable.column)):
                variable.is_site = True
        return variables

    def create_task(self) -> Task:
        """Create the task that the model was fitted for, with its classes."""
        settings = TASK_SETTINGS[self.task["kind"]].model_validate(self.task | {"cohort": ""})
        return create_task(settings, self.classes)


class SavedModel(NamedTuple):
    """The contents of a model's directory.

    Attributes
    ----------
    description
        The contents of model.json, with its paths joined to the directory.
    fold_arrays
        The fitted arrays of each fold.
    """

    description: ModelDescription
    fold_arrays: list[Arrays]


def load_saved_model(directory: Path, *, trust_code: bool) -> SavedModel:
    """Read a model's directory, and verify that its files are complete and belong together.

    Parameters
    ----------
    directory
        The model's directory.
    trust_code
        Whether the model may name a Python function that is to be imported and called.

    Returns
    -------
    SavedModel

    Raises
    ------
    UserError
        If the directory holds no usable model, or the model names a function and `trust_code` is False.
    """
    description = read_description(directory)
    if description.infeasible:
        raise UserError(f"{directory} holds no model, since its training was infeasible: {description.infeasible}.")
    fold_cache_keys = {FOLD_FILE_NAME_TEMPLATE.format(fold=fold): key for fold, key in enumerate(description.folds)}
    for file_name, cache_key in (fold_cache_keys | description.files).items():
        if not store.is_cached(directory / file_name, cache_key):
            raise UserError(
                f"{directory / file_name} is missing, damaged or another run's. Copy the whole directory again."
            )

    _join_paths(description, directory)
    if not trust_code:
        _validate_no_custom_code(description)
    return SavedModel(description, [store.load_arrays(directory / file_name) for file_name in fold_cache_keys])


def read_description(directory: Path) -> ModelDescription:
    """Parse the model.json in `directory`, whose paths stay relative. Raise UserError if it is unreadable."""
    try:
        content = read_json(directory / DESCRIPTION_FILE_NAME)
        validate_format_version(directory, content["format"], MODEL_FORMAT)
        return ModelDescription.model_validate(content)
    except (OSError, CorruptFileError, KeyError, TypeError, ValidationError):
        raise UserError(
            f"{directory} holds no readable model.json. Name a directory such as results/models/age/mvr/P7/linear. "
            "If the study has changed, run it again: earlier models are in results/outdated."
        ) from None


def _join_paths(description: ModelDescription, directory: Path) -> None:
    """Prefix the relative paths in `description` with `directory`, in place."""
    template = description.preprocessing.template
    if template:
        description.preprocessing = description.preprocessing.model_copy(update={"template": directory / template})
    for block in description.blocks:
        if isinstance(block, Artefacts):
            if block.weights:
                block.weights = directory / block.weights
            block.fits = {fold_key: directory / path for fold_key, path in block.fits.items()}


def _validate_no_custom_code(description: ModelDescription) -> None:
    """Raise UserError if a block's encoder is built by a function that the model names."""
    for block in description.blocks:
        if isinstance(block, Artefacts) and isinstance(block.method, CustomEncoderSettings):
            raise UserError(
                f"This model calls {block.method.build} with {block.method.arguments}. If you trust that, "
                "add --trust-code."
            )
