"""Compute the quality metrics of one preprocessed volume. `flags` compares them with their limits."""

from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy.linalg import polar

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.registration_target import measure_erased_fractions
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.preprocess.steps.cube import select_upper_part
from brainsweep.preprocess.template import MAX_BRAIN_ML, get_template_mask, sample_mask_positions
from brainsweep.utils import hardware


def compute_quality_metrics(state: PreprocessingState, foreground: Image, *, is_aligned: bool) -> dict[str, Any]:
    """Compute the metrics that a volume's sidecar stores as "qc".

    Parameters
    ----------
    state
        The scan after all the steps of its level.
    foreground
        The boolean foreground mask on the output grid.
    is_aligned
        Whether the output grid is in template space.

    Returns
    -------
    dict
        The metrics that the steps and the intensity repair recorded, and these:

        - "foreground": "brain" or "head", and "foreground_ml", its volume in the scan;
        - "arrived_stripped": whether the raw scan appears to have no skull;
        - "neighbour_correlation": the correlation between adjacent raw voxels;
        - "cut_off": the fraction of the brain, or of the upper head, that is outside the output grid.

        An aligned volume also has these:

        - "template_dice" for a brain, or "template_covered" for a head: the overlap with the template's brain;
        - "erased": the fraction of the template's brain that is blank in the scan;
        - "unseen": the fraction of it that is blank, or outside the scan's field of view;
        - "scale", "stretch" and "shear": the size, the anisotropy and the skew of the affine alignment;
        - "arrived_aligned": whether the raw scan already had the template's pose.
    """
    metrics = {
        **state.metrics,
        **state.repair_metrics,
        "foreground": "brain" if state.is_brain_extracted else "head",
        "foreground_ml": state.foreground.nonzero_volume_ml,
        "arrived_stripped": _is_skull_stripped(state.raw),
        "neighbour_correlation": _compute_neighbour_correlation(state.raw),
    }
    cut_off_fraction = compute_fraction_outside(_sample_brain_positions(state, is_aligned=is_aligned), foreground)
    if not is_aligned:
        return metrics | {"cut_off": cut_off_fraction}
    return {"cut_off": cut_off_fraction} | metrics | _compute_alignment_metrics(state, foreground)


def _sample_brain_positions(state: PreprocessingState, *, is_aligned: bool) -> np.ndarray:
    """Sample the best available estimate of the brain's extent, as positions of shape (points, 3) in output mm.

    The estimate is the brain mask if there is one, else the template's brain if `is_aligned`, else the upper part of
    the head mask.
    """
    if state.is_brain_extracted:
        mask = state.foreground
    elif is_aligned:
        return state.template.brain_points
    else:
        mask = select_upper_part(state.foreground)
    return apply_affine(np.linalg.inv(state.grid.to_scan), sample_mask_positions(mask))


def _compute_alignment_metrics(state: PreprocessingState, foreground: Image) -> dict[str, Any]:
    """Compute the metrics that compare an aligned volume with the template. `foreground` is on the output grid."""
    template = state.template
    to_scan = state.grid.to_scan
    metrics: dict[str, Any] = {}

    template_mask = get_template_mask(state.source.settings)
    overlap_count = int((foreground.data & template_mask).count_nonzero())
    foreground_count = int(foreground.data.count_nonzero())
    template_count = int(template_mask.count_nonzero())
    if state.is_brain_extracted:
        metrics["template_dice"] = 2 * overlap_count / (foreground_count + template_count)
    else:
        metrics["template_covered"] = overlap_count / template_count

    erased_fraction = measure_erased_fractions(state.raw, to_scan, template.target).inside
    out_of_view_fraction = compute_fraction_outside(apply_affine(to_scan, template.brain_points), state.raw)
    metrics["unseen"] = out_of_view_fraction + erased_fraction
    metrics["erased"] = erased_fraction

    _, stretch_tensor = polar(to_scan[:3, :3])
    axis_scales = np.diag(stretch_tensor)
    shears = np.triu(stretch_tensor / np.sqrt(np.outer(axis_scales, axis_scales)), 1)
    metrics["scale"] = float(np.cbrt(np.linalg.det(to_scan)))
    metrics["stretch"] = float(axis_scales.max() / axis_scales.min())
    metrics["shear"] = float(np.abs(shears).max())
    metrics["arrived_aligned"] = template.is_in_standard_pose(to_scan)
    return metrics


def compute_fraction_outside(positions: np.ndarray, image: Image) -> float:
    """Compute the fraction of `positions`, of shape (points, 3) in world mm, outside the field of view of `image`."""
    indices = apply_affine(np.linalg.inv(image.affine), positions)
    is_outside = (np.abs(indices - (image.shape - 1) / 2) > image.shape / 2).any(axis=1)
    return float(is_outside.sum() / max(len(indices), 1))


def _is_skull_stripped(image: Image) -> bool:
    """Return whether the image has a constant background, from which no more than a brain's volume differs."""
    values = hardware.to_numpy(image.data[::4, ::4, ::4])
    foreground_fraction = 1 - np.unique_counts(values).counts.max() / values.size
    foreground_ml = foreground_fraction * image.data.numel() * image.voxel_volume_ml
    return bool(foreground_fraction < 0.8 and foreground_ml < MAX_BRAIN_ML)


def _compute_neighbour_correlation(image: Image) -> float:
    """Correlate adjacent voxels along the finest axis. The result is near 1 for any anatomy, and near 0 for noise."""
    lines = image.data.movedim(int(image.spacing.argmin()), -1)[::4, ::4]
    low, high = np.quantile(hardware.to_numpy(lines[::2, ::2]), [0.01, 0.99]).tolist()
    if low < high:
        lines = lines.clamp(low, high)  # otherwise a few extreme voxels would dominate
    neighbour_pairs = torch.stack([lines[..., 1:].flatten(), lines[..., :-1].flatten()])
    return float(torch.corrcoef(neighbour_pairs)[0, 1].nan_to_num())
