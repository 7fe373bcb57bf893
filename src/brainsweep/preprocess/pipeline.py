"""Preprocess one scan at one level, from the raw file to the volume and its sidecar.

A level is a sequence of steps (see `config.levels`). The steps estimate a mask, a bias correction and an output grid.
The pipeline then resamples the scan once, sets its intensities, measures its quality and writes it. The sidecar is a
JSON file beside the volume, with the volume's cache key, timings and quality metrics.

At `SEGMENTED_LEVEL`, the volume is instead a map of the scan's anatomical regions, and the sidecar has their volumes.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
import torch
from nibabel.affines import from_matvec

from brainsweep.config.base import SEGMENTED_LEVEL, PreprocessingSettings
from brainsweep.config.levels import extracts_brain, get_steps, uses_anchor, uses_template
from brainsweep.preprocess.builtin_steps import BUILTIN_STEPS
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.offload import describe_preprocessing_hardware
from brainsweep.preprocess.qc.flags import list_quality_flags
from brainsweep.preprocess.qc.metrics import compute_quality_metrics
from brainsweep.preprocess.regions.segmentation import segment_regions
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.preprocess.steps import brain_extraction
from brainsweep.preprocess.steps.engines import load_engine
from brainsweep.preprocess.template import get_template_mask, load_template
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError, convert_numerical_errors
from brainsweep.utils.files import get_sidecar_path, write_json
from brainsweep.utils.hashing import compute_array_key
from brainsweep.utils.timing import clock

CLIP_QUANTILES = (0.005, 0.995)
# The background lies this many standard deviations below the darkest tissue: distinguishable, but not a strong edge.
BACKGROUND_GAP_SDS = 0.1


class _LevelResult(NamedTuple):
    """A scan's volume at one level, with its quality metrics, its flags and the sidecar entries of that level alone."""

    state: PreprocessingState
    volume: Image
    metrics: dict[str, Any]
    flags: list[str]
    sidecar_entries: dict[str, Any]


def preload_level(level: str, settings: PreprocessingSettings) -> None:
    """Load the networks and the template that all scans share, so that the first scan's time excludes them.

    Parameters
    ----------
    level
        The level to prepare for. Only what its steps use is loaded.
    settings
        The preprocessing settings.
    """
    if level == SEGMENTED_LEVEL:  # it uses deepbet and MNI152 whatever `settings` says
        brain_extraction.load_networks()
        _preload_template(None)
        return
    engine = load_engine(settings)
    if extracts_brain(level):
        engine.load_networks()
    if uses_template(level):
        _preload_template(settings.template)
        get_template_mask(settings)


@clock.track_scan()
def preprocess_scan(source: ScanSource, level: str, output_path: Path, **metadata: object) -> dict[str, Any]:
    """Preprocess a scan, and write its volume and its sidecar.

    The sidecar is written last, so its presence shows that the volume is complete.

    Parameters
    ----------
    source
        The scan and the settings.
    level
        The preprocessing level.
    output_path
        The volume's path, which ends in ".nii.gz".
    **metadata
        Further JSON-serialisable entries for the sidecar.

    Returns
    -------
    dict
        The sidecar's content. Among its entries are "key" (the cache key), "seconds" (by step), "qc" (the quality
        metrics), "flags" (warnings for the user), "voxels" (a key of the raw voxels), "voxel_mm" (the raw voxel size).
        An aligned level adds "to_template" (the 4 × 4 matrix from the scan's mm to template mm), and `SEGMENTED_LEVEL`
        adds "volumes_ml" (by the names of `VOLUME_NAMES`).

    Raises
    ------
    ScanError
        If the scan cannot be read or processed. The message names its path.
    """
    try:
        with convert_numerical_errors():
            result = _segment_scan(source) if level == SEGMENTED_LEVEL else _resample_scan(source, level)
            state = result.state
            with state.time_step("check"):
                voxels_key = compute_array_key(hardware.to_numpy(state.raw.data))
    except ScanError as error:
        message = str(error)
        if str(source.path) not in message:
            message = f"{source.path}: {message}"
        raise ScanError(message) from None

    sidecar_path = get_sidecar_path(output_path)
    sidecar_path.unlink(missing_ok=True)
    with state.time_step("write"):
        write_level_volume(output_path, result.volume, state, level)
    sidecar = {
        "key": source.compute_volume_key(level),
        "level": level,
        "seconds": state.step_seconds,
        "qc": result.metrics,
        "flags": state.warnings + result.flags,
        "voxels": voxels_key,
        "voxel_mm": state.raw.spacing.tolist(),
        "bytes": output_path.stat().st_size,
        "engine": source.settings.engine,
        "peak_memory_mb": hardware.get_peak_memory_mb(),
        **describe_preprocessing_hardware(),
        **metadata,
        **result.sidecar_entries,
    }
    write_json(sidecar_path, sidecar)
    return sidecar


def run_steps(source: ScanSource, level: str) -> PreprocessingState:
    """Read a scan and run a level's steps on it, and first on its anchor if the level uses one.

    The expensive steps load their results from `source.cache_directory`, and write them there on a cache miss.

    Parameters
    ----------
    source
        The scan and the settings.
    level
        The preprocessing level.

    Returns
    -------
    PreprocessingState
        The state after the last step, with the image not yet resampled.

    Raises
    ------
    ScanError
        If the scan or its anchor cannot be read, or a step fails.
    """
    source = _apply_level_head_method(source, level)
    state = PreprocessingState(source)
    if uses_template(level):
        # A header's rounding moves the origin by nanometres with the voxel order, and registration would amplify that.
        rounded_affine = from_matvec(state.raw.affine[:3, :3], state.raw.affine[:3, 3].round(3))
        state.raw = Image(state.raw.data, rounded_affine)
        state.image = state.raw
    if source.anchor and uses_anchor(level):
        try:
            state.anchor = run_steps(source.anchor, level)
        except ScanError as error:
            raise ScanError(f"it is aligned through {source.anchor.path}, which failed") from error
    for step in get_steps(level):
        apply_step = _resolve_step(step)
        apply_step(state)
        state.completed_steps.append(step)
    return state


def write_level_volume(output_path: Path, image: Image, state: PreprocessingState, level: str) -> None:
    """Write an image in a level's voxel order, with a NIfTI header that names the level and its space.

    Parameters
    ----------
    output_path
        The file to write.
    image
        An image on `state.grid`.
    state
        The result of `run_steps` at `level`.
    level
        The preprocessing level.
    """
    if state.output_orientation is not None:
        image = image.reorient(state.output_orientation)
    if not uses_template(level):
        space = "scanner"
    elif state.source.settings.template:
        space = "aligned"
    else:
        space = "mni"
    write_volume(output_path, image, space=space, description=f"brainsweep {level}")


def _preload_template(path: Path | None) -> None:
    """Load the template at `path`, or MNI152 if that is None, with the points that alignment and its checks read."""
    template = load_template(path)
    # Reading a cached property computes it.
    _ = template.target.dense_grid
    _ = template.brain_points


def _resample_scan(source: ScanSource, level: str) -> _LevelResult:
    """Run a level's steps, resample the scan onto their grid, set its intensities and measure its quality."""
    state = run_steps(source, level)
    with state.time_step("resample"):
        volume, foreground = state.grid.resample_within_mask(state.image, state.foreground)
    with state.time_step("intensity"):
        if state.should_normalise:
            volume = volume.with_data(_normalise_intensities(volume.data, foreground.data))
        else:
            volume = volume.with_data(_fill_background(volume.data, foreground.data))
    with state.time_step("check"):
        metrics = compute_quality_metrics(state, foreground, is_aligned=uses_template(level))
    sidecar_entries = {"to_template": np.linalg.inv(state.grid.to_scan).tolist()} if uses_template(level) else {}
    return _LevelResult(state, volume, metrics, list_quality_flags(metrics), sidecar_entries)


def _segment_scan(source: ScanSource) -> _LevelResult:
    """Segment the raw scan into anatomical regions. No preprocessing setting affects the result."""
    state = PreprocessingState(source)
    with state.time_step("segment"):
        segmentation = segment_regions(state.raw)
    # Under this name, the brain's volume is compared with the rest of the cohort's.
    metrics = {"foreground_ml": segmentation.volumes_ml["Total-Brain"]}
    return _LevelResult(
        state, segmentation.labels, metrics, segmentation.flags, {"volumes_ml": segmentation.volumes_ml}
    )


def _apply_level_head_method(source: ScanSource, level: str) -> ScanSource:
    """Return `source` with `settings.head` set to the method of head masking at `level`.

    If that differs from `settings.head`, the copy also has its own cache directory, a subdirectory named `level`.
    """
    head_method = source.settings.get_head_method(level)
    if head_method == source.settings.head:
        return source
    settings = source.settings.model_copy(update={"head": head_method})
    # A separate cache directory keeps this mask from overwriting the one that the other levels share.
    return replace(source, settings=settings, cache_directory=source.cache_directory / level)


def _resolve_step(step: str) -> Callable[[PreprocessingState], None]:
    """Return the function of a built-in step, or import that of a step named "module:function"."""
    if step in BUILTIN_STEPS:
        return BUILTIN_STEPS[step]
    return resolve_name(f"brainsweep.preprocess.steps.{step}")


def _normalise_intensities(volume: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
    """Clip and z-score the voxels in the mask `foreground`, and set the others to a constant below all of them.

    MVR relies on the background being the volume's minimum.
    """
    values = _get_foreground_values(volume, foreground)
    low, high = np.quantile(values, CLIP_QUANTILES).tolist()
    if high <= low:
        raise ScanError("its foreground is constant")
    values = values.clip(low, high)
    mean = float(values.mean(dtype=float))
    standard_deviation = float(values.std(dtype=float))
    z_scores = volume.clamp(low, high).sub_(mean).div_(standard_deviation)
    background = (low - mean) / standard_deviation - BACKGROUND_GAP_SDS
    return z_scores.masked_fill_(~foreground, background)


def _fill_background(volume: torch.Tensor, foreground: torch.Tensor) -> torch.Tensor:
    """Set the voxels outside the mask `foreground` to 0, or to the foreground's minimum if that is negative."""
    background = min(0.0, float(_get_foreground_values(volume, foreground).min()))
    return volume.masked_fill(~foreground, background)


def _get_foreground_values(volume: torch.Tensor, foreground: torch.Tensor) -> np.ndarray:
    """Return the values of `volume` in the mask `foreground`. Raise a ScanError if the mask is empty."""
    values = hardware.to_numpy(volume)[hardware.to_numpy(foreground)]
    if not values.size:
        raise ScanError("none of its foreground lies inside the cube")
    return values
