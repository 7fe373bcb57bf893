"""Generation of docs/reference.md from the fields of the settings classes and their docstrings.

`python -m brainsweep.config.reference` prints the page.
"""

import json
from collections.abc import Sequence
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from brainsweep.config.base import EncoderSettings, PreprocessingSettings
from brainsweep.config.cohorts import CohortSettings, JoinSettings
from brainsweep.config.methods.base import LoraSettings, MethodSettings, TrainingSettings
from brainsweep.config.methods.external import InputSettings
from brainsweep.config.methods.registry import METHOD_SETTINGS
from brainsweep.config.study import ReportSettings, RobustnessSettings, Study
from brainsweep.config.tasks import TASK_SETTINGS, DecoderSettings, TaskSettings

SettingsClass = type[BaseModel]

INTRODUCTION = """# The study's keys

Every default is the papers' value, where they give one. An unknown key is an error that suggests the nearest. A list
of one item may be written as that item.
"""
SETTINGS_BY_HEADING: dict[str, SettingsClass] = {
    "Top level": Study,
    "A cohort": CohortSettings,
    "A cohort's `join`": JoinSettings,
    "A task's `decoder`": DecoderSettings,
    "`encoder`": EncoderSettings,
    "`preprocessing`": PreprocessingSettings,
    "`robustness`": RobustnessSettings,
    "`report`": ReportSettings,
    "A method's `training`": TrainingSettings,
    "A method's `lora`": LoraSettings,
    "A method's `input`": InputSettings,
}


def generate_reference() -> str:
    """Return the Markdown page that lists every key of a study, with its default and its meaning."""
    lines = [INTRODUCTION]
    for heading, settings_class in SETTINGS_BY_HEADING.items():
        lines += _format_table(f"## {heading}", settings_class, list(settings_class.model_fields))
    lines += _format_kinds("## Tasks", TaskSettings, list(TASK_SETTINGS.values()))
    lines += _format_kinds("## Methods", MethodSettings, METHOD_SETTINGS)
    return "\n".join(lines)


def _format_kinds(heading: str, base_class: SettingsClass, kind_classes: Sequence[SettingsClass]) -> list[str]:
    """Format the keys of all kinds of task or method, with one table per class that adds keys, base classes first."""
    ancestors = []
    for kind_class in kind_classes:
        ancestors += [parent for parent in reversed(kind_class.__mro__[1:]) if issubclass(parent, base_class)]

    lines = [heading, "", "Keys that several kinds share come first.", ""]
    for settings_class in dict.fromkeys([*ancestors, *kind_classes]):
        keys = _list_declared_keys(settings_class)
        if settings_class is base_class:
            lines += _format_table("### Every kind", settings_class, keys)
            continue
        keys = [key for key in keys if key != "kind"]
        if keys:
            subclasses = [kind_class for kind_class in kind_classes if issubclass(kind_class, settings_class)]
            kind_names = [f"`{name}`" for subclass in subclasses for name in _get_kind_names(subclass)]
            lines += _format_table(f"### {', '.join(kind_names)}", settings_class, keys)
    return lines


def _list_declared_keys(settings_class: SettingsClass) -> list[str]:
    """List the keys that a class adds to those of its parents, or whose default it changes."""
    inherited_defaults: dict[str, str] = {}
    for parent in settings_class.__bases__:
        if issubclass(parent, BaseModel):
            inherited_defaults |= {key: _format_default(field) for key, field in parent.model_fields.items()}
    return [
        key
        for key, field in settings_class.model_fields.items()
        if _format_default(field) != inherited_defaults.get(key)
    ]


def _get_kind_names(kind_class: SettingsClass) -> tuple[str, ...]:
    """Return the values of `kind` that select this class."""
    return get_args(kind_class.model_fields["kind"].annotation)


def _format_table(heading: str, settings_class: SettingsClass, keys: list[str]) -> list[str]:
    """Format a heading and a Markdown table with one row per key."""
    lines = [heading, "", "| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        default = "" if key == "kind" else _format_default(settings_class.model_fields[key])
        lines.append(f"| `{key}` | {default} | {_find_description(settings_class, key)} |")
    return [*lines, ""]


def _find_description(settings_class: SettingsClass, key: str) -> str:
    """Return the docstring of a field as one line, from the nearest class that documents it."""
    for ancestor in settings_class.__mro__:
        field = ancestor.model_fields.get(key) if issubclass(ancestor, BaseModel) else None
        if field and field.description:
            return " ".join(field.description.split())
    raise ValueError(f"The field '{key}' of {settings_class.__name__} has no docstring.")


def _format_default(field: FieldInfo) -> str:
    """Format a field's default as YAML. An empty default, or one that has a table of its own, is left blank.

    A field that has no default gives "required".
    """
    if field.is_required():
        return "required"
    if isinstance(field.default, BaseModel) or field.default in (None, [], {}):
        return ""
    default_json = json.dumps(field.default, default=lambda nested_settings: {})
    return "`" + default_json.replace('"', "") + "`"


if __name__ == "__main__":
    print(generate_reference(), end="")
