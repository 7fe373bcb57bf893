"""The `morphometry` method: the head's size and shape, and local volume from a warp to the template.

These are the aspects of anatomy that alignment to the template removes from a volume.
"""

from typing import override

import numpy as np

from brainsweep.config.methods.classical import MorphometrySettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import StatelessMethod
from brainsweep.methods.pooling import build_pooling_matrix, compute_smoothing_variances, shrink_asymmetry
from brainsweep.methods.volume import Volume
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp, coarsen_image
from brainsweep.preprocess.steps.alignment import align_to_target
from brainsweep.preprocess.steps.deformable import MIN_JACOBIAN, compute_jacobians_on_grid, estimate_warp
from brainsweep.preprocess.template import Template, coarsen_template, load_template
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_along_axes, apply_gaussian_blur

WARP_RESOLUTION_MM = 4.0  # about that of the coarsest scans, so that finer scans have no advantage
WARP_EVALUATION_COUNT = 20
MAP_SPACING_MM = 8.0
MIN_BRAIN_FRACTION = 0.3  # of a map point's neighbourhood, for the point to be a feature
HEAD_SIZE_WEIGHT = 50  # gives the four size features about as much variance as all the Jacobians together


class MorphometryMethod(StatelessMethod[MorphometrySettings]):
    """The method that measures a volume against the template.

    Its features are the four `HEAD_SIZE_FEATURES`, followed by the smoothed log Jacobian at each point in the brain.
    """

    @override
    def compute_features(self, volume: Volume, artefacts: Artefacts) -> np.ndarray:
        """Register the volume to the template, and return the features. An unaligned volume is first aligned affinely.

        The first four features are NaN if the raw scan was already in the template's pose.
        """
        spacing = artefacts.preprocessing.spacing
        template = load_template(artefacts.preprocessing.template)
        image = _smooth_to_common_resolution(volume)
        if "to_template" in volume.sidecar:  # preprocessing has already aligned the volume
            template_to_volume = np.eye(4)
            template_to_scan = np.linalg.inv(volume.sidecar["to_template"])
        else:
            image = coarsen_image(image.reorient(), max(2.0, spacing))
            foreground = image.with_data(image.data > 0)
            # A coarser volume matches the template poorly from every starting pose, so a retry would not help.
            should_retry = spacing <= WARP_RESOLUTION_MM
            template_to_volume = align_to_target(image, foreground, template.target, retry=should_retry).to_scan
            template_to_scan = template_to_volume
        warp = estimate_warp(image, template_to_volume, template, [(WARP_RESOLUTION_MM, WARP_EVALUATION_COUNT)])
        head_sizes = _compute_head_sizes(template_to_scan, template)
        return np.concatenate([HEAD_SIZE_WEIGHT * head_sizes, _compute_log_jacobians(warp, template)])


def _smooth_to_common_resolution(volume: Volume) -> Image:
    """Return the volume on a background of zero, blurred inside its mask so that the mask's edge stays sharp."""
    image = Image(volume.data - volume.data.amin(), volume.affine)
    variances = compute_smoothing_variances(volume.sidecar["voxel_mm"])
    if not variances.any():
        return image
    blurred = apply_gaussian_blur(image.data, np.sqrt(variances) / image.spacing)
    return image.with_data(blurred * (image.data > 0))


def _compute_head_sizes(template_to_scan: np.ndarray, template: Template) -> np.ndarray:
    """Return the log of the affine's volume scale, then each axis's log scale minus the mean of the three.

    All four are NaN for a raw scan that is already in the template's pose, because its true size has been lost.
    """
    log_scales = np.log(np.linalg.norm(template_to_scan[:3, :3], axis=0))
    sizes = np.array([log_scales.sum(), *(log_scales - log_scales.mean())])
    if template.is_in_standard_pose(template_to_scan):
        return sizes * np.nan
    return sizes


def _compute_log_jacobians(warp: BSplineWarp, template: Template) -> np.ndarray:
    """Return the warp's smoothed log Jacobian determinant at points `MAP_SPACING_MM` apart in the template's brain.

    Left–right differences are reduced by `shrink_asymmetry`.
    """
    coarse_template = coarsen_template(template, WARP_RESOLUTION_MM)
    step = MAP_SPACING_MM / WARP_RESOLUTION_MM
    pooling = [build_pooling_matrix(size, step, step / 2) for size in coarse_template.grid.shape]
    jacobians = compute_jacobians_on_grid(warp, coarse_template.grid.axis_coordinates)
    log_jacobians = jacobians.clamp_(min=MIN_JACOBIAN).log_()
    is_in_brain = apply_along_axes(coarse_template.brain_fraction, pooling) > MIN_BRAIN_FRACTION
    jacobian_map = shrink_asymmetry(hardware.to_numpy(apply_along_axes(log_jacobians, pooling)))
    return jacobian_map[hardware.to_numpy(is_in_brain)]
