"""The base class and field types of all settings, and the settings that several stages read.

The docstring of a field is its entry in docs/reference.md.
"""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from brainsweep.utils.text import format_suggestion, format_truncated_list

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*"

# A level is a sequence of preprocessing steps. These names stand beside the levels P0–P7.
NATIVE_LEVEL = "native"  # the level of a segmentation task's images, unless the task asks for the study's levels
SEGMENTED_LEVEL = "segmented"  # the level whose volume is a map of anatomical regions, made from the raw scan
NO_LEVEL = "none"  # the level of a method that reads no image

# The 2D encoder that needs no request for access, and the line of a study file that selects it.
OPEN_ENCODER_MODEL = "facebook/dinov2-small"
OPEN_ENCODER_LINE = f"encoder: {{model: {OPEN_ENCODER_MODEL}, image_size: 224}}"

# The top-level keys whose entries have a `kind`, which pydantic inserts into the location of an error.
_TAGGED_SECTIONS = ("methods", "tasks")
# For each known key, the first section of the study file that accepts it.
_section_by_key: dict[str, str] = {}

T = TypeVar("T")


def _normalise_path(path: Path) -> Path:
    """Convert Windows separators to slashes, and expand a leading `~`."""
    return Path(str(path).replace("\\", "/")).expanduser()


def _wrap_single_item(value: object) -> object:
    """Wrap a string or an integer in a list."""
    return [value] if isinstance(value, str | int) else value


def _drop_duplicates(items: list[object]) -> list[object]:
    """Keep the first occurrence of each item."""
    return list(dict.fromkeys(items))


Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$", max_length=60)]
UserPath = Annotated[Path, AfterValidator(_normalise_path)]
# A list in which a repeated item counts once. A single item may be written without the list.
UniqueList = Annotated[list[T], BeforeValidator(_wrap_single_item), AfterValidator(_drop_duplicates)]


def restrict_to(names: Collection[str]) -> AfterValidator:
    """Create a field validator that accepts only known names.

    Parameters
    ----------
    names
        The valid names. The collection is read at each validation, so it may be a registry that grows later.

    Returns
    -------
    AfterValidator
        The validator, for use as `Annotated[str, restrict_to(names)]`.
    """

    def validate_name(name: str) -> str:
        if name not in names:
            raise ValueError(f"'{name}' is unknown. Choose from: {format_truncated_list(names, 20)}.")
        return name

    return AfterValidator(validate_name)


def register_sections(sections: Mapping[str, type[BaseModel]]) -> None:
    """Record the keys of each section of the study file, so that the error for a misplaced key can name its section.

    Parameters
    ----------
    sections
        The settings class of each section, by the name that messages use. A key that several sections accept is
        attributed to the first.
    """
    for section_name, settings_class in sections.items():
        for key in settings_class.model_fields:
            _section_by_key.setdefault(key, section_name)


class Settings(BaseModel):
    """The base class of all settings, which are immutable and reject unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw_settings: Any) -> Any:
        """Raise an error with a hint for the first unknown key. Treat an empty YAML section as the defaults."""
        if raw_settings is None:
            return {}
        if not isinstance(raw_settings, dict):
            return raw_settings
        for key in raw_settings:
            if key in cls.model_fields:
                continue
            if key in _section_by_key:
                hint = f"It belongs in the {_section_by_key[key]} settings."
            else:
                hint = format_suggestion(str(key), cls.model_fields)
            raise ValueError(f"unknown key '{key}'. {hint}")
        return raw_settings


class EncoderSettings(Settings):
    """The settings of the frozen 2D encoder."""

    model: str = "facebook/dinov3-vitb16-pretrain-lvd1689m"
    """A DINOv3 or DINOv2 vision transformer: its name on the Hugging Face hub, or a local directory."""
    revision: str | None = None
    """A commit, tag or branch on the hub. The commit that it resolves to at the first run is pinned."""
    image_size: int = Field(default=256, ge=14, le=1024)
    """The side of the encoder's input images, in pixels: a multiple of its patch size (16 for DINOv3, 14 for
    DINOv2)."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of every network, in encoding, pretraining and training. `auto` is bfloat16 where the hardware
    supports it."""


class PreprocessingSettings(Settings):
    """The preprocessing settings that all levels share."""

    engine: Literal["torch", "itk"] = "torch"
    """The implementation of the steps. `itk` runs antspyx, stock deepbet and SimpleITK, and needs Python 3.13."""
    size: int = Field(default=192, ge=16, le=384)
    """The side of every preprocessed volume, in voxels."""
    spacing: float = Field(default=1.0, ge=0.25, le=10)
    """The side of a voxel at P1–P7, in mm."""
    template: UserPath | None = None
    """The skull-stripped brain to align to. By default, the symmetric MNI152 2009a brain that nilearn ships."""
    head: Literal["whole-brain", "otsu"] = "whole-brain"
    """The method that masks and crops the head. `otsu` can remove brain, and is kept for the models of release 0.2."""
    native_head: Literal["whole-brain", "otsu"] | None = None
    """The method that masks the head at the level `native`, on which segmentations run. By default, as `head`."""
    brain: Literal["quick", "deepbet"] = "quick"
    """The method that extracts the brain. `deepbet` is the stock tool, as in `engine: itk` and the models of release
    0.2."""

    def get_head_method(self, level: str) -> str:
        """Return the method that masks the head at `level`: "whole-brain" or "otsu"."""
        if level == NATIVE_LEVEL and self.native_head:
            return self.native_head
        return self.head


def format_validation_error(error: ValidationError) -> str:
    """Format pydantic's errors for the user.

    Parameters
    ----------
    error
        The error from validating any settings.

    Returns
    -------
    str
        One indented line per error, with the dotted path of the key in the study file and then the message.
    """
    lines = []
    for details in error.errors():
        keys = [str(key) for key in details["loc"] if key != "[key]"]
        location = _format_error_location(keys, details["type"])
        message = _format_error_message(keys, details)
        lines.append(f"  {location}: {message}" if location else f"  {message}")
    return "\n".join(lines)


def _format_error_location(keys: list[str], error_type: str) -> str:
    """Join the keys that lead to an invalid value with dots, without the `kind` that pydantic inserts."""
    if keys and keys[0] in _TAGGED_SECTIONS:
        keys = keys[:2] + keys[3:]
    location = ".".join(keys)
    return f"{location}.kind" if error_type == "union_tag_not_found" else location


def _format_error_message(keys: list[str], details: Mapping[str, Any]) -> str:
    """Reword one of pydantic's errors in the terms of the study file."""
    message = details["msg"].removeprefix("Value error, ")
    match details["type"]:
        case "value_error":
            return message
        case "missing" | "union_tag_not_found":
            return "this key is required."
        case "union_tag_invalid":
            noun = keys[0].removesuffix("s")
            context = details["ctx"]
            return f"no {noun} is of the kind '{context['tag']}'. Set `kind` to one of {context['expected_tags']}."
        case "string_pattern_mismatch" if keys[-1] == "build":
            return "write it as module:function."
        case "string_pattern_mismatch":
            return "a name may hold only letters, digits, '-' and '_'."
        case "model_type":
            message = "Input should be a valid dictionary"  # pydantic's own message names the Python class
    return f"{message}, not {reprlib.repr(details['input'])}."
