"""Implement the steps that the built-in levels are made of.

Each step updates a `PreprocessingState` with a mask, a bias correction or an output grid. No step interpolates.
A scan with an anchor, which is another modality of the same visit, is registered rigidly to the anchor, and takes its
brain mask and its alignment to the template from there.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from brainsweep.config.levels import strip_step_module
from brainsweep.preprocess.foreground import compute_head_mask, select_cranium
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.registration_target import RegistrationTarget
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from brainsweep.preprocess.simulation import perturb_brain_mask
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.preprocess.steps import n4
from brainsweep.preprocess.steps.alignment import Alignment, align_to_target
from brainsweep.preprocess.steps.cube import BRAIN_DEPTH_MM, CRANIUM_DEPTH_MM, create_centred_cube, remove_shear
from brainsweep.preprocess.steps.deformable import remove_folding
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.store import Arrays


def mask_head(state: PreprocessingState) -> None:
    """Set the foreground to the mask of the whole head."""
    state.foreground = _get_head_mask(state)


def mask_brain(state: PreprocessingState) -> None:
    """Set the foreground to the brain mask, which is extracted from the scan or resampled from its anchor's.

    For a simulated scanner, the extracted mask is perturbed. ScanError is raised if the anchor's mask misses the scan.
    """
    state.is_brain_extracted = True
    if state.anchor is None:
        state.foreground = _get_cached_mask(state, "brain", state.engine.extract_brain)
        if state.source.scanner:
            state.foreground = perturb_brain_mask(state.foreground, state.source.scanner)
        return

    scan_to_anchor = np.linalg.inv(_get_anchor_to_scan(state, state.anchor))
    with state.time_step("brain"):
        scan_grid = SamplingGrid(state.raw.data.shape, state.raw.affine, scan_to_anchor)
        state.foreground = scan_grid.resample_mask(state.anchor.foreground)
    if not state.foreground.data.any():
        raise ScanError("it does not overlap the brain in the other scan of its visit")


def correct_bias(state: PreprocessingState) -> None:
    """Set the image to the raw scan divided by its N4 bias field."""
    arrays = state.get_or_compute("n4", lambda: {"lattice": hardware.to_numpy(state.engine.estimate_bias(state.raw))})
    with state.time_step("n4"):
        state.image = n4.remove_bias_field(state.raw, hardware.to_tensor(arrays["lattice"]))


def select_cropped_grid(state: PreprocessingState) -> None:
    """Set the output grid to `settings.size`³ of the scan's voxels, centred on the foreground, in the file's order."""
    state.output_orientation = state.file_orientation
    _set_cube_grid(state, state.foreground, state.raw.spacing)


def select_native_grid(state: PreprocessingState) -> None:
    """Set the output grid to the scan's own voxels, with its whole field of view."""
    state.grid = SamplingGrid.from_image(state.raw)


def select_isotropic_grid(state: PreprocessingState) -> None:
    """Set the output grid to `settings.size`³ voxels of `settings.spacing` mm, centred on the foreground.

    The grid follows the scan's axes, with any shear removed.
    """
    with state.time_step("resample"):
        foreground = remove_shear(state.foreground)
    _set_cube_grid(state, foreground, np.full(3, state.source.settings.spacing))


def register_affine(state: PreprocessingState) -> None:
    """Set the output grid to a cube in template space, with an affine mapping to the scan.

    A scan with an anchor takes the anchor's grid, including any warp, and the anchor's metrics that it lacks. Any other
    scan is registered to the template, which records "template_correlation" and "retried" in `state.metrics`.
    """
    anchor = state.anchor
    if anchor is not None:
        state.grid = replace(anchor.grid, to_scan=_get_anchor_to_scan(state, anchor) @ anchor.grid.to_scan)
        state.metrics = anchor.metrics | state.metrics
        return

    def compute_alignment() -> Arrays:
        """Align the image, masked if its brain has been extracted, to the template."""
        moving = state.image
        if state.is_brain_extracted:
            moving = moving.with_data(moving.data * state.foreground.data)
        target = state.template.target
        alignment = align_to_target(moving, state.foreground, target, state.engine.refine_affine, raw=state.raw)
        return _serialise_alignment(alignment)

    arrays = state.get_or_compute("affine", compute_alignment, _format_variant(state), with_template=True)
    settings = state.source.settings
    template_grid = state.template.create_grid((settings.size,) * 3, settings.spacing)
    state.grid = replace(template_grid, to_scan=arrays["to_scan"])
    state.metrics["template_correlation"] = float(arrays["correlation"])
    state.metrics["retried"] = bool(arrays["retried"])


def register_bspline(state: PreprocessingState) -> None:
    """Add a B-spline warp to the output grid that `register_affine` set.

    The minimum Jacobian determinant is recorded as the metric "least_jacobian". A scan with an anchor is skipped.
    """
    if state.anchor is not None:
        return  # the grid was copied from the anchor, with its warp

    def compute_warp() -> Arrays:
        """Estimate a warp that does not fold."""
        warp = state.engine.estimate_warp(state.image, state.grid.to_scan, state.template)
        warp, min_jacobian = remove_folding(warp)
        return {"lattice": hardware.to_numpy(warp.lattice), "box": warp.box, "least_jacobian": np.array(min_jacobian)}

    arrays = state.get_or_compute("bspline", compute_warp, _format_variant(state), with_template=True)
    state.grid = replace(state.grid, warp=BSplineWarp(hardware.to_tensor(arrays["lattice"]), arrays["box"]))
    state.metrics["least_jacobian"] = float(arrays["least_jacobian"])


def request_normalisation(state: PreprocessingState) -> None:
    """Request intensity normalisation, which the pipeline applies last, to the resampled foreground."""
    state.should_normalise = True


# The keys are the step names of `config.levels`. They are part of every volume's cache key, and must not change.
BUILTIN_STEPS: dict[str, Callable[[PreprocessingState], None]] = {
    "head": mask_head,
    "brain": mask_brain,
    "n4": correct_bias,
    "crop": select_cropped_grid,
    "keep": select_native_grid,
    "regrid": select_isotropic_grid,
    "affine": register_affine,
    "bspline": register_bspline,
    "normalise": request_normalisation,
}


def _format_variant(state: PreprocessingState) -> str:
    """Name the variant of a cached result after the steps that preceded it, as in "-brain-n4"."""
    return "".join(f"-{strip_step_module(step)}" for step in state.completed_steps)


def _serialise_alignment(alignment: Alignment) -> Arrays:
    """Convert an alignment to the arrays that a step's cache file stores."""
    return {
        "to_scan": alignment.to_scan,
        "correlation": np.array(alignment.correlation),
        "retried": np.array(alignment.was_retried),
    }


def _set_cube_grid(state: PreprocessingState, foreground: Image, spacing: np.ndarray) -> None:
    """Set the output grid to `settings.size`³ voxels of `spacing` mm, centred on `foreground`.

    A foreground that does not fit is cut so that its top part stays.
    """
    settings = state.source.settings
    depth_mm = BRAIN_DEPTH_MM if state.is_brain_extracted or settings.head == "otsu" else CRANIUM_DEPTH_MM
    with state.time_step("resample"):
        state.grid = create_centred_cube(foreground, settings.size, spacing, depth_mm)


def _get_head_mask(state: PreprocessingState) -> Image:
    """Load the scan's head mask from its cache, or compute it."""
    include_whole_brain = state.source.settings.head == "whole-brain"
    return _get_cached_mask(state, "head", partial(compute_head_mask, include_whole_brain=include_whole_brain))


def _get_cached_mask(state: PreprocessingState, step: str, compute_mask: Callable[[Image], torch.Tensor]) -> Image:
    """Load the mask of `step` from the scan's cache, or store `compute_mask(state.raw)` there as packed bits."""
    arrays = state.get_or_compute(step, lambda: {"bits": np.packbits(hardware.to_numpy(compute_mask(state.raw)))})
    mask = np.unpackbits(arrays["bits"], count=state.raw.data.numel()).view(bool).reshape(state.raw.data.shape)
    return state.raw.with_data(torch.from_numpy(mask).to(hardware.get_device()))


def _get_anchor_to_scan(state: PreprocessingState, anchor: PreprocessingState) -> np.ndarray:
    """Return the rigid (4, 4) transform from the anchor's mm to the scan's mm, estimating it on first use.

    The first call stores it in `state.anchor_to_scan`, and records the metric "visit_correlation".
    """
    if state.anchor_to_scan is not None:
        return state.anchor_to_scan
    head_mask = _get_head_mask(state) if state.is_brain_extracted else state.foreground

    def compute_alignment() -> Arrays:
        """Align the raw scan to the anchor's cranium."""
        target = RegistrationTarget.from_image(anchor.raw, select_cranium(_get_head_mask(anchor)))
        alignment = align_to_target(state.raw, head_mask, target, state.engine.refine_affine, rigid=True)
        return _serialise_alignment(alignment)

    arrays = state.get_or_compute("coregister", compute_alignment, with_anchor=True)
    state.anchor_to_scan = arrays["to_scan"]
    state.metrics["visit_correlation"] = float(arrays["correlation"])
    return state.anchor_to_scan
