"""Compare two images by their correlation within small windows, and optimise an affine pose on that measure.

Squared local correlation holds for any contrast, and under a bias field. Every window has the same weight, so a cavity
or a lesion lowers it by no more than its fraction of the volume. It is slower than the correlation ratio, and more
reliable.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.registration_target import MEDIUM_RESOLUTION_MM
from brainsweep.preprocess.resample import sample_points
from brainsweep.preprocess.steps.correlation_ratio import MIN_FULL_COVERAGE, TYPICAL_POINT, PoseOptimiser
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_along_axes, build_gaussian_matrix

WINDOW_SIGMA_MM = 6.0
VARIANCE_FLOOR = 0.02  # relative to the whole image's variance, so that a uniform window correlates with nothing
MAX_EVALUATION_COUNT = 20


class LocalCorrelation:
    """The mean squared local correlation with one fixed image, as a differentiable function of a moving image.

    Parameters
    ----------
    fixed
        The fixed image.
    weights : Tensor of shape (x, y, z)
        The weight of each voxel of `fixed`. Voxels with weight 0 are ignored.
    """

    def __init__(self, fixed: Image, weights: torch.Tensor) -> None:
        self.weights = weights
        self.window_matrices = []
        for size, spacing in zip(fixed.shape, fixed.spacing, strict=True):
            sigma = float(np.round(WINDOW_SIGMA_MM / spacing, 6))
            # The windows overlap so much that every second one is enough.
            self.window_matrices.append(hardware.to_tensor(build_gaussian_matrix(int(size), sigma)[::2]))
        self.window_weights = apply_along_axes(weights, self.window_matrices).clamp(min=1e-6)
        self.fixed = self.standardise_intensities(fixed.data, fixed.data)
        self.fixed_mean = self._compute_local_mean(self.fixed)
        self.fixed_variance = self._compute_local_mean(self.fixed**2) - self.fixed_mean**2

    def __call__(self, moving: torch.Tensor) -> torch.Tensor:
        """Return the scalar measure, in [0, 1], for the standardised intensities `moving` on the fixed image's grid."""
        moving_mean = self._compute_local_mean(moving)
        covariance = self._compute_local_mean(moving * self.fixed) - moving_mean * self.fixed_mean
        moving_variance = self._compute_local_mean(moving**2) - moving_mean**2
        variance_product = (moving_variance + VARIANCE_FLOOR) * (self.fixed_variance + VARIANCE_FLOOR)
        return (self.window_weights * covariance**2 / variance_product).sum() / self.window_weights.sum()

    def standardise_intensities(self, volume: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        """Z-score a volume with the statistics of its samples on the fixed image's grid.

        Parameters
        ----------
        volume
            Intensities on any grid.
        samples : Tensor of shape (x, y, z)
            The same intensities on the fixed image's grid. Only the voxels with a positive weight count.

        Returns
        -------
        Tensor
            The z-scores, with the shape of `volume`.
        """
        values = samples[self.weights > 0]
        return (volume - values.mean()) / values.std().clamp(min=1e-20)

    def _compute_local_mean(self, volume: torch.Tensor) -> torch.Tensor:
        """Compute the weighted mean of `volume` in each window."""
        return apply_along_axes(volume * self.weights, self.window_matrices) / self.window_weights


class _PoseSample(NamedTuple):
    """The moving image on the target's dense grid, under one pose."""

    intensities: torch.Tensor
    measure: LocalCorrelation  # over the voxels that are visible under the pose
    coverage: float  # the fraction of the target's mask that is visible


def compute_pose_correlation(optimiser: PoseOptimiser, pose: np.ndarray) -> float:
    """Compute the root mean squared local correlation between the moving image and the target.

    Parameters
    ----------
    optimiser
        The holder of the two images.
    pose : ndarray of shape (4, 4)
        Maps mm relative to the target's centre to the moving image's mm.

    Returns
    -------
    float
        About 0.7 for a correct pose, and 0.4 for a wrong one. It is lower if much of the target is not visible.
    """
    intensities, measure, coverage = _sample_pose(optimiser, pose)
    squared_correlation = measure(measure.standardise_intensities(intensities, intensities))
    return float((squared_correlation * min(1, coverage / MIN_FULL_COVERAGE)).sqrt().nan_to_num())


def maximise_pose_correlation(optimiser: PoseOptimiser, pose: np.ndarray, generators: np.ndarray) -> np.ndarray:
    """Find the nearest pose at which the local correlation has a maximum, with L-BFGS-B.

    Parameters
    ----------
    optimiser
        The holder of the two images.
    pose : ndarray of shape (4, 4)
        The initial pose.
    generators : ndarray of shape (parameters, 4, 4)
        The degrees of freedom, such as `correlation_ratio.RIGID_GENERATORS`.

    Returns
    -------
    ndarray of shape (4, 4)
        The optimised pose.
    """
    intensities, measure, _ = _sample_pose(optimiser, pose)
    level = optimiser.pyramid[MEDIUM_RESOLUTION_MM]
    moving = measure.standardise_intensities(level.channels[:1], intensities)
    centred_to_normalised = hardware.to_tensor(level.world_to_normalised @ pose)[:3]
    positions = optimiser.target.dense_grid.positions
    scaled_generators = hardware.to_tensor(generators / TYPICAL_POINT)  # so that each parameter is in mm

    def build_update(parameters: torch.Tensor) -> torch.Tensor:
        """Build the (4, 4) matrix by which `parameters` multiply the initial pose."""
        return torch.matrix_exp(torch.tensordot(parameters, scaled_generators, 1))

    def compute_cost_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the negative local correlation at the parameters `values`, and its gradient."""
        with torch.enable_grad():
            parameters = hardware.to_tensor(values).requires_grad_()
            normalised_points = positions @ (centred_to_normalised @ build_update(parameters)).T
            cost = -100 * measure(sample_points(moving, normalised_points, "border")[0])
            (gradient,) = torch.autograd.grad(cost, parameters)
        return float(cost.detach()), hardware.to_numpy(gradient).astype(float)

    result = minimize(
        compute_cost_and_gradient,
        np.zeros(len(generators)),
        jac=True,
        method="L-BFGS-B",
        options={"maxfun": MAX_EVALUATION_COUNT},
    )
    return pose @ hardware.to_numpy(build_update(hardware.to_tensor(result.x)))


def _sample_pose(optimiser: PoseOptimiser, pose: np.ndarray) -> _PoseSample:
    """Sample the moving image on the target's dense grid under `pose`."""
    grid = optimiser.target.dense_grid
    level = optimiser.pyramid[MEDIUM_RESOLUTION_MM]
    normalised_points = grid.positions @ hardware.to_tensor(level.world_to_normalised @ pose)[:3].T
    weights = grid.mask * optimiser.compute_visibility(normalised_points, MEDIUM_RESOLUTION_MM)
    return _PoseSample(
        intensities=sample_points(level.channels[:1], normalised_points, "border")[0],
        measure=LocalCorrelation(grid.image, weights),
        coverage=float(weights.sum() / grid.mask.sum()),
    )
