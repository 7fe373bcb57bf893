"""Reading of YAML study files into a validated `Study`."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, override

import yaml
from pydantic import ValidationError

from brainsweep.config.base import format_validation_error
from brainsweep.config.study import Study
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_user_text

MAX_FILE_BYTES = 2**18
MAX_EXPANDED_SIZE = 2 * MAX_FILE_BYTES  # characters and values, with every YAML alias expanded
MAX_NESTING_DEPTH = 30


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that keeps scalars as text, and rejects duplicate keys and oversized documents.

    The settings classes convert each value to its field's type. YAML's own rules would read the subject 007 as the
    number 7, and the label `no` as false.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    @override
    def construct_document(self, node: yaml.Node) -> Any:
        _validate_expanded_size(node)
        return super().construct_document(node)

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if isinstance(node, yaml.MappingNode):  # the base class reports any other node that is tagged as a mapping
            _validate_unique_keys(node)
        mapping = super().construct_mapping(node, deep)
        for key_node, value_node in node.value:
            if key_node.value == "arguments":
                # These values are passed to the user's own function, so they need YAML's usual types.
                mapping[key_node.value] = yaml.safe_load(yaml.serialize(value_node, Dumper=_TextDumper))
        return mapping


class _TextDumper(yaml.SafeDumper):
    """A YAML dumper that writes the nodes of `_TextLoader` without adding quotes to plain scalars."""

    yaml_implicit_resolvers = _TextLoader.yaml_implicit_resolvers


def load_study(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Study:
    """Read, merge and validate study files.

    Parameters
    ----------
    paths
        The YAML files. Later files override earlier ones, key by key and at every depth.
    overrides
        Settings that override all of the files, such as those of Snakemake's `--config`.

    Returns
    -------
    Study
        The validated study, with its defaults filled in.

    Raises
    ------
    UserError
        If a file cannot be read, or if the merged settings are not valid.
    """
    raw_settings: dict[str, Any] = {}
    for path in paths:
        raw_settings = _merge_recursively(raw_settings, _read_study_file(path))
    raw_settings = _merge_recursively(raw_settings, overrides or {})
    try:
        return Study.model_validate(raw_settings)
    except ValidationError as error:
        raise UserError(f"The study {paths[-1]} is not valid.\n{format_validation_error(error)}") from None


def _read_study_file(path: Path) -> dict[str, Any]:
    """Parse one YAML file into a mapping, and raise `UserError` if that fails."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"The study {path} is over the limit of {MAX_FILE_BYTES // 1024} KB. Is it the right file?")
        text = read_user_text(path).replace("\N{NO-BREAK SPACE}", " ")  # common in text pasted from a web page
        content = yaml.load(text, _TextLoader)
    except RecursionError:
        raise UserError(
            f"The study {path} cannot be read: it is nested over {MAX_NESTING_DEPTH} levels deep."
        ) from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('"<unicode string>"', str(path))
        raise UserError(f"The study {path} cannot be read: {reason}") from None
    if not isinstance(content, dict):
        raise UserError(f"The study {path} must hold keys such as `cohorts:` and `tasks:`.")
    return content


def _validate_unique_keys(node: yaml.MappingNode) -> None:
    """Reject a mapping that repeats a key. PyYAML would silently keep the last value."""
    first_key_nodes: dict[str, yaml.Node] = {}
    for key_node, _ in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            continue
        first_key_node = first_key_nodes.setdefault(key_node.value, key_node)
        if first_key_node is not key_node:
            raise yaml.MarkedYAMLError(None, None, f"the key '{key_node.value}' is given twice", key_node.start_mark)


def _validate_expanded_size(root: yaml.Node) -> None:
    """Reject a document that is too deep or too large once expanded. Nested aliases can produce billions of values."""
    stack = [(root, 0)]
    expanded_size = 0
    while stack:
        node, depth = stack.pop()
        expanded_size += 1 + len(node.value)
        if depth > MAX_NESTING_DEPTH:
            raise yaml.YAMLError(f"it is nested over {MAX_NESTING_DEPTH} levels deep.")
        if expanded_size > MAX_EXPANDED_SIZE:
            raise yaml.YAMLError(
                f"its aliases (`*name`) make it larger than {MAX_EXPANDED_SIZE // 1024} KB. Use fewer."
            )
        if isinstance(node, yaml.CollectionNode):
            children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
            stack += [(child, depth + 1) for child in children]


def _merge_recursively(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Nested mappings are merged, and any other value is replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            merged[key] = _merge_recursively(base[key], value)
        else:
            merged[key] = value
    return merged
