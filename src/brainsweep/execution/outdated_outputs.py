"""Withdrawing the models and report files of an earlier study, so that a failed run cannot leave them in place."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from brainsweep.config.probes import DECODER_PROBE
from brainsweep.execution.output_validation import read_published_keys, write_published_keys
from brainsweep.utils import paths
from brainsweep.utils.errors import print_message
from brainsweep.utils.files import link_or_copy, write_text
from brainsweep.utils.model_layout import DESCRIPTION_FILE_NAME, OUTDATED_MARKER_NAME
from brainsweep.utils.text import format_truncated_list

OUTDATED_MARKER_TEXT = (
    "The study changed after this model was fitted, so it flags every row. Delete this file to stop that.\n"
)


def withdraw_outdated_outputs(current_keys: Mapping[str, str]) -> dict[Path, Path]:
    """Delete outdated report files and maps, and move outdated models to results/outdated/.

    An output is outdated if the plan no longer has it, or if its job key differs from the one that the previous run
    recorded. `current_keys` then replaces that record.

    Parameters
    ----------
    current_keys
        The job key of each model, map and report file in the current plan, by the file's path.

    Returns
    -------
    dict
        The new path of each moved model.json, by its old path.
    """
    previous_keys = read_published_keys()
    archived_models = {}
    for description_path in sorted(paths.MODELS_DIRECTORY.glob(f"*/*/*/*/{DESCRIPTION_FILE_NAME}")):
        current_key = current_keys.get(str(description_path))
        is_in_plan = current_key is not None
        if not is_in_plan or previous_keys.get(str(description_path)) != current_key:
            archived_models[description_path] = _archive_model(description_path, keep_folds=is_in_plan)

    for path, current_key in current_keys.items():
        if previous_keys.get(path) != current_key:
            Path(path).unlink(missing_ok=True)
    for map_path in paths.MAPS_DIRECTORY.glob("*/*/*"):
        if str(map_path) in previous_keys and str(map_path) not in current_keys:
            map_path.unlink()
    if not paths.INDEX_PATH.exists():
        shutil.rmtree(paths.FIGURES_DIRECTORY, ignore_errors=True)

    write_published_keys(current_keys)
    return archived_models


def prune_and_report_archived_models(archived_models: Mapping[Path, Path]) -> None:
    """Delete each archived model that the run has reproduced exactly, and tell the user where the others are.

    Parameters
    ----------
    archived_models
        The return value of `withdraw_outdated_outputs`.
    """
    remaining_directories = []
    for description_path, archived_path in archived_models.items():
        if description_path.exists() and description_path.read_bytes() == archived_path.read_bytes():
            _remove_directory(archived_path.parent)
        else:
            remaining_directories.append(archived_path.parent)
    if remaining_directories:
        print_message(
            f"{len(remaining_directories)} models are not this study's any more, and were set aside: "
            f"{format_truncated_list(remaining_directories, 4)}."
        )


def _archive_model(description_path: Path, *, keep_folds: bool) -> Path:
    """Move a model to results/outdated/, mark it as outdated, and return the new path of its model.json.

    With `keep_folds`, its other files also stay in place, so that a fold which is still current needs no new fit.
    The predicted masks of a segmentation model are deleted.
    """
    model_directory = description_path.parent
    archived_path = paths.get_outdated_path(description_path, description_path.stat().st_mtime)
    write_text(archived_path.with_name(OUTDATED_MARKER_NAME), OUTDATED_MARKER_TEXT)
    for path in model_directory.rglob("*"):
        if path.is_file():
            link_or_copy(path, archived_path.parent / path.relative_to(model_directory))
    description_path.unlink()
    if not keep_folds:
        _remove_directory(model_directory)
    task, method, level, probe = model_directory.parts[-4:]
    if probe == DECODER_PROBE:
        _remove_directory(paths.get_masks_directory(task, method, level))
    return archived_path


def _remove_directory(directory: Path) -> None:
    """Delete `directory`, and each parent that becomes empty."""
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        os.removedirs(directory.parent)
