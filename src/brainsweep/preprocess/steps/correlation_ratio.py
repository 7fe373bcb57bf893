"""Score and optimise rigid and affine poses by Gauss–Newton on the correlation ratio, for many poses at once.

The correlation ratio is the fraction of the moving image's variance that a function of the fixed image explains, so it
assumes nothing about the contrast. A pose is a (4, 4) matrix that maps mm relative to the target's centre to the
moving image's mm.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import expm

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.registration_target import (
    COARSE_RESOLUTION_MM,
    FINE_RESOLUTION_MM,
    NUISANCE_COLUMN_COUNT,
    SAMPLING_BY_RESOLUTION,
    RegistrationTarget,
)
from brainsweep.preprocess.resample import SamplingGrid, build_world_to_normalised, coarsen_image, sample_points
from brainsweep.utils import hardware

# The degrees of freedom of an optimisation, as arrays of shape (parameters, 4, 4). A pose is updated by multiplying it
# on the right by the matrix exponential of a weighted sum of these generators.
AFFINE_GENERATORS = np.eye(16)[:12].reshape(12, 4, 4)
RIGID_GENERATORS = np.stack(
    [
        *AFFINE_GENERATORS[3::4],  # translations
        AFFINE_GENERATORS[1] - AFFINE_GENERATORS[4],  # rotation about z
        AFFINE_GENERATORS[2] - AFFINE_GENERATORS[8],  # rotation about y
        AFFINE_GENERATORS[6] - AFFINE_GENERATORS[9],  # rotation about x
    ]
)
SIMILARITY_GENERATORS = np.stack([*RIGID_GENERATORS, np.diag([1.0, 1.0, 1.0, 0.0])])

TYPICAL_RADIUS_MM = 50.0  # the distance of a typical point from the target's centre, along one axis
TYPICAL_POINT = (TYPICAL_RADIUS_MM, TYPICAL_RADIUS_MM, TYPICAL_RADIUS_MM, 1)
MIN_FULL_COVERAGE = 0.7  # if a smaller fraction of the target is visible, its score is lowered in proportion
MIN_DISTINCT_DISTANCE_MM = 10
MAX_BATCH_SIZE = 64  # poses that are scored at once


@dataclass(frozen=True)
class ScoredPoses:
    """A batch of poses with their scores.

    Attributes
    ----------
    poses : ndarray of shape (poses, 4, 4)
        The poses.
    scores : ndarray of shape (poses,)
        The similarity of the images under each pose. Higher is better.
    """

    poses: np.ndarray
    scores: np.ndarray

    def select_best(self, count: int) -> np.ndarray:
        """Return the `count` poses with the highest scores, best first."""
        return self.poses[np.argsort(-self.scores, kind="stable")[:count]]

    def select_distinct(self, count: int) -> np.ndarray:
        """Return at most `count` of the best poses, skipping any within `MIN_DISTINCT_DISTANCE_MM` of a better one."""
        poses = self.select_best(len(self.poses))
        is_close = _estimate_displacement(poses[:, None] - poses) < MIN_DISTINCT_DISTANCE_MM
        is_duplicate = np.tril(is_close, -1).any(axis=1)
        return poses[~is_duplicate][:count]


class PyramidLevel(NamedTuple):
    """The moving image at one resolution.

    Attributes
    ----------
    channels : Tensor of shape (4, x, y, z)
        The intensity, and its derivatives along the three normalised coordinates.
    world_to_normalised : ndarray of shape (4, 4)
        Maps the moving image's mm to the normalised coordinates of `channels`.
    validity : Tensor of shape (1, x, y, z), or None
        A weight that falls from 1 to 0 in erased regions. None if no region is excluded.
    """

    channels: torch.Tensor
    world_to_normalised: np.ndarray
    validity: torch.Tensor | None


class _Evaluation(NamedTuple):
    """The scores of a batch of poses, with the second moments from which their updates are computed.

    The moments have shape (poses, 13, 13), for the moving intensity and its derivatives by the 12 affine parameters,
    or (poses, 1, 1) without the derivatives.
    """

    scores: np.ndarray
    unexplained_moments: np.ndarray  # of the residuals after regression on the whole design
    total_moments: np.ndarray  # of the residuals after regression on its nuisance columns


class PoseOptimiser:
    """A scorer and optimiser of the poses of one moving image against one target.

    Parameters
    ----------
    moving
        The image to align.
    target
        The fixed image.
    erased
        An image in the world space of `moving` that is 1 in the regions to exclude, and 0 elsewhere.

    Attributes
    ----------
    pyramid : dict of PyramidLevel
        The moving image, by resolution in mm.
    """

    def __init__(self, moving: Image, target: RegistrationTarget, erased: Image | None = None) -> None:
        self.moving = moving
        self.target = target
        self.erased = erased
        self.pyramid = _build_pyramid(moving, erased)

    def compute_visibility(self, normalised_points: torch.Tensor, resolution: float) -> torch.Tensor:
        """Compute a weight for each point that is 1 where the moving image has data, and 0 where it has none.

        Parameters
        ----------
        normalised_points : Tensor of shape (..., 3)
            Normalised coordinates of the moving image.
        resolution
            A key of `pyramid`.

        Returns
        -------
        Tensor of shape (...)
            Weights in [0, 1], which fall to 0 at the edge of the field of view and in erased regions.
        """
        level = self.pyramid[resolution]
        reversed_shape = normalised_points.new_tensor(level.channels.shape[:0:-1])
        voxels_from_edge = ((1 - normalised_points.abs()) * reversed_shape / 2).amin(-1)
        visibility = voxels_from_edge.clamp_(0, 1)
        if level.validity is None:
            return visibility
        return visibility * sample_points(level.validity, normalised_points)[0]

    def score_poses(self, poses: np.ndarray, resolution: float, *, inside_only: bool = False) -> ScoredPoses:
        """Compute the correlation ratio of each pose.

        Parameters
        ----------
        poses : ndarray of shape (poses, 4, 4)
            The poses to score.
        resolution
            A key of `pyramid`.
        inside_only
            Whether to ignore the points outside the target's mask.

        Returns
        -------
        ScoredPoses
            `poses`, with scores that are lowered where less than `MIN_FULL_COVERAGE` of the target is visible.
        """
        batches = np.array_split(poses, ceil(len(poses) / MAX_BATCH_SIZE))
        scores = [
            self._evaluate_poses(batch, resolution, with_derivatives=False, inside_only=inside_only).scores
            for batch in batches
        ]
        return ScoredPoses(poses, np.concatenate(scores))

    def optimise_poses(
        self, poses: np.ndarray, resolution: float, generators: np.ndarray, max_iterations: int
    ) -> ScoredPoses:
        """Maximise the correlation ratio from each of several initial poses.

        Parameters
        ----------
        poses : ndarray of shape (poses, 4, 4)
            The initial poses.
        resolution
            A key of `pyramid`.
        generators : ndarray of shape (parameters, 4, 4)
            The degrees of freedom, such as `RIGID_GENERATORS`.
        max_iterations
            The iteration limit. The optimisation also stops when every update is below 1 % of `resolution`.

        Returns
        -------
        ScoredPoses
            The optimised poses, in the order of `poses`. None scores lower than its initial pose.
        """
        scores, directions = self._compute_newton_steps(poses, resolution, generators)
        # Noisy gradients inflate the Hessian estimate, so steps are too short. The step size is therefore scaled by 1.4
        # after an accepted step, and by 0.4 after a rejected one.
        step_sizes = np.full(len(poses), 2.0)
        for _ in range(max_iterations):
            updates = step_sizes[:, None, None] * directions
            displacements_mm = _estimate_displacement(updates)
            if displacements_mm.max() < resolution / 100:
                break
            # An update moves a typical point by at most three voxels.
            clipping_factors = np.minimum(1, 3 * resolution / np.maximum(displacements_mm, 1e-9))
            trial_poses = poses @ expm(updates * clipping_factors[:, None, None])
            trial_scores, trial_directions = self._compute_newton_steps(trial_poses, resolution, generators)
            is_accepted = trial_scores > scores
            poses = np.where(is_accepted[:, None, None], trial_poses, poses)
            directions = np.where(is_accepted[:, None, None], trial_directions, directions)
            scores = np.maximum(trial_scores, scores)
            step_sizes *= np.where(is_accepted, 1.4, 0.4)
        return ScoredPoses(poses, scores)

    def _compute_newton_steps(
        self, poses: np.ndarray, resolution: float, generators: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score of each pose, and its damped Gauss–Newton step as a (4, 4) weighted sum of `generators`."""
        scores, unexplained, total = self._evaluate_poses(poses, resolution, with_derivatives=True)
        basis = generators.reshape(len(generators), 16)[:, :12]
        unexplained_fraction = unexplained[:, :1, :1] / total[:, :1, :1]
        gradient = basis @ (unexplained - unexplained_fraction * total)[:, 1:, :1]
        hessian = basis @ unexplained[:, 1:, 1:] @ basis.T
        identity = np.eye(len(basis))
        damped_hessian = hessian * (1 + 1e-3 * identity) + 1e-9 * identity
        coefficients = -np.linalg.solve(damped_hessian, gradient)
        return scores, np.einsum("bn,nij->bij", coefficients[..., 0], generators)

    def _evaluate_poses(
        self, poses: np.ndarray, resolution: float, *, with_derivatives: bool, inside_only: bool = False
    ) -> _Evaluation:
        """Sample the moving image at the target's points under each pose, and regress it on the target's design."""
        level = self.pyramid[resolution]
        points = self.target.points[resolution]
        centred_to_normalised = hardware.to_tensor(level.world_to_normalised @ poses)[:, :3]
        normalised_points = points.positions @ centred_to_normalised.mT  # (poses, points, 3)
        visibility = self.compute_visibility(normalised_points, resolution)
        coverage = hardware.to_numpy(visibility @ points.inside_weights / points.inside_weights.sum())
        weights = visibility * points.inside_weights if inside_only else visibility

        channels = level.channels if with_derivatives else level.channels[:1]
        samples = sample_points(channels, normalised_points, "border").permute(1, 2, 0)
        columns = [points.design.expand(len(poses), -1, -1), samples[..., :1]]
        if with_derivatives:
            spatial_gradient = samples[..., 1:] @ centred_to_normalised[..., :3]  # per mm of the target
            columns.append((spatial_gradient[..., None] * points.positions[:, None]).flatten(2))
        weighted_columns = torch.cat(columns, -1).mul_(weights.sqrt()[..., None])
        moments = hardware.to_numpy(weighted_columns.mT @ weighted_columns).astype(float)

        design_column_count = points.design.shape[1]
        unexplained = _compute_residual_moments(moments, design_column_count, design_column_count)
        total = _compute_residual_moments(moments, NUISANCE_COLUMN_COUNT, design_column_count)
        variance_floor = 1e-4 * len(points.positions)  # so that a uniform patch of air scores 0
        total[:, 0, 0] += variance_floor
        correlation_ratio = 1 - (unexplained[:, 0, 0] + variance_floor) / total[:, 0, 0]
        return _Evaluation(correlation_ratio * np.minimum(1, coverage / MIN_FULL_COVERAGE), unexplained, total)


def _build_pyramid(moving: Image, erased: Image | None) -> dict[float, PyramidLevel]:
    """Resample `moving` to each resolution in turn, from the finest, and compute its gradient."""
    pyramid = {}
    image = moving
    for resolution in sorted(SAMPLING_BY_RESOLUTION):
        image = coarsen_image(image, resolution)
        if resolution == FINE_RESOLUTION_MM:
            image = _clip_and_rescale(image)
        gradient = torch.gradient(image.data, spacing=[2 / size for size in image.data.shape])
        validity = None
        # At the coarsest resolution, erased regions are kept, because blank air still shows where the head is.
        if erased is not None and resolution < COARSE_RESOLUTION_MM:
            erased_fraction = SamplingGrid.from_image(image).resample(erased).data
            validity = (1 - 2 * erased_fraction[None]).clamp(min=0)
        channels = torch.stack([image.data, *gradient[::-1]])
        pyramid[resolution] = PyramidLevel(channels, build_world_to_normalised(image), validity)
    return pyramid


def _clip_and_rescale(image: Image) -> Image:
    """Clip bright fat and vessels, which would otherwise dominate the variance, and scale the clipping level to 1."""
    voxels = hardware.to_numpy(image.data[::2, ::2, ::2])
    ceiling = float(np.quantile(voxels[voxels >= voxels.mean()], 0.95)) or 1.0
    return image.with_data(image.data.clamp(max=ceiling) / abs(ceiling))


def _estimate_displacement(pose_changes: np.ndarray) -> np.ndarray:
    """Estimate by how many mm each of `pose_changes`, of shape (..., 4, 4), moves a typical point of the target."""
    return np.linalg.norm(pose_changes * TYPICAL_POINT, axis=(-2, -1))


def _compute_residual_moments(moments: np.ndarray, regressor_count: int, first_response: int) -> np.ndarray:
    """Return the moments of the columns from `first_response` on, after ridge regression on the leading columns."""
    cross_moments = moments[:, :regressor_count, first_response:]
    regressor_moments = moments[:, :regressor_count, :regressor_count] + 1e-2 * np.eye(regressor_count)
    explained_moments = cross_moments.mT @ np.linalg.solve(regressor_moments, cross_moments)
    return moments[:, first_response:, first_response:] - explained_moments
