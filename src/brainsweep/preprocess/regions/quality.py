"""Flag a segmentation whose volumes should not be trusted."""

from collections.abc import Mapping

import numpy as np
from nibabel.affines import apply_affine

from brainsweep.config.regions import CEREBRAL_CORTEX, REGION_LABELS
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.qc.contrast import list_contrast_flags
from brainsweep.preprocess.qc.flags import MetricLimit, list_exceeded_limits
from brainsweep.preprocess.qc.metrics import compute_fraction_outside
from brainsweep.preprocess.steps.alignment import align_to_target
from brainsweep.preprocess.template import load_template

# A native brain is nearly always smaller than this, relative to the template.
MIN_TEMPLATE_SCALE = 0.96
TEMPLATE_SPACE_FLAG = (
    "it has the template's size and position, so it seems to be registered already. Its volumes are then not the "
    "person's own. Use the raw scan"
)
PICTURE_ADVICE = "Look at its picture"

METRIC_LIMITS = {
    "voxel_mm": MetricLimit(
        minimum=0,
        maximum=2.5,
        message="its voxels are {:.1f} mm long, and the network was trained on 1 mm",
        advice="Do not trust its small regions",
    ),
    "brain_ml": MetricLimit(
        minimum=600,
        maximum=1800,
        message="its brain has {:.0f} ml, which is outside the range of adults",
        advice="Check the voxel size in its header",
    ),
    "labelled_fraction": MetricLimit(
        minimum=0.65,
        maximum=1.05,
        message="the regions have {:.0%} of the volume of its brain mask",
        advice=PICTURE_ADVICE,
    ),
    "missing_count": MetricLimit(
        minimum=0,
        maximum=0,
        message="{} of the regions were not found",
        advice=PICTURE_ADVICE,
    ),
    "cortex_asymmetry": MetricLimit(
        minimum=1,
        maximum=1.1,
        message="one hemisphere has {:.2f} times the cortex of the other",
        advice="Look for a lesion, or for strong shading",
    ),
    "hippocampus_asymmetry": MetricLimit(
        minimum=1,
        maximum=1.5,
        message="one hippocampus is {:.2f} times the size of the other",
        advice=PICTURE_ADVICE,
    ),
    "out_of_view": MetricLimit(
        minimum=0,
        maximum=0.01,
        message="the scan's field of view misses {:.0%} of the brain",
        advice="Look at the crown and the cerebellum",
    ),
}


def list_region_flags(scan: Image, brain_mask: Image, volumes_ml: Mapping[str, float]) -> list[str]:
    """List a sentence for each reason to distrust a segmentation.

    Parameters
    ----------
    scan
        The scan that was segmented, in RAS order.
    brain_mask
        The brain extractor's mask, on the scan's grid.
    volumes_ml
        The volume of each region and total.

    Returns
    -------
    list of str
        Each flag states the fault and what to check.
    """
    template = load_template(None)
    brain = scan.with_data(scan.data * brain_mask.data)
    to_scan = align_to_target(brain, brain_mask, template.target, retry=False).to_scan
    metrics = {
        "voxel_mm": float(scan.spacing.max()),
        "out_of_view": compute_fraction_outside(apply_affine(to_scan, template.brain_points), scan),
        **_compute_volume_metrics(volumes_ml, brain_mask.nonzero_volume_ml),
    }
    flags = list_contrast_flags(scan) + list_exceeded_limits(metrics, METRIC_LIMITS)
    if template.is_in_standard_pose(to_scan) and np.cbrt(np.linalg.det(to_scan)) > MIN_TEMPLATE_SCALE:
        flags.append(TEMPLATE_SPACE_FLAG)
    return flags


def _compute_volume_metrics(volumes_ml: Mapping[str, float], mask_ml: float) -> dict[str, float]:
    """Compute the metrics of `METRIC_LIMITS` that depend only on volumes."""
    left_cortex_ml = sum(volumes_ml[name] for name in CEREBRAL_CORTEX if name.startswith("ctx-lh"))
    right_cortex_ml = sum(volumes_ml[name] for name in CEREBRAL_CORTEX if name.startswith("ctx-rh"))
    return {
        "brain_ml": volumes_ml["Total-Brain"],
        "labelled_fraction": sum(volumes_ml[name] for name in REGION_LABELS) / mask_ml,
        "missing_count": sum(volumes_ml[name] == 0 for name in REGION_LABELS),
        "cortex_asymmetry": _compute_asymmetry(left_cortex_ml, right_cortex_ml),
        "hippocampus_asymmetry": _compute_asymmetry(volumes_ml["Left-Hippocampus"], volumes_ml["Right-Hippocampus"]),
    }


def _compute_asymmetry(left_ml: float, right_ml: float) -> float:
    """Return the larger volume over the smaller. It is 1 if one is 0, since a missing region has its own flag."""
    smaller_ml, larger_ml = sorted([left_ml, right_ml])
    return larger_ml / smaller_ml if smaller_ml else 1.0
