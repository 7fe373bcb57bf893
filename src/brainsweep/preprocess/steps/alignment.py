"""Align a scan to a target with a rigid or an affine transform, from any initial position.

A search over many initial poses comes first, and the best result is refined. If that alignment scores poorly, wider
searches follow. A pose is a (4, 4) matrix that maps mm relative to the target's centre to the scan's mm.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from brainsweep.preprocess.foreground import estimate_brain_centres
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.registration_target import (
    COARSE_RESOLUTION_MM,
    FINE_RESOLUTION_MM,
    MEDIUM_RESOLUTION_MM,
    RegistrationTarget,
    find_erased_regions,
    measure_erased_fractions,
)
from brainsweep.preprocess.steps.correlation_ratio import (
    AFFINE_GENERATORS,
    RIGID_GENERATORS,
    SIMILARITY_GENERATORS,
    PoseOptimiser,
    ScoredPoses,
)
from brainsweep.preprocess.steps.local_correlation import compute_pose_correlation, maximise_pose_correlation

# An alignment is accepted if it reaches both the correlation ratio and the local correlation. No wrong pose does.
MIN_CORRELATION_RATIO = 0.25
MIN_AFFINE_CORRELATION = 0.56
MIN_RIGID_CORRELATION = 0.44  # within a visit, the scalp and the skull are compared too, and they correlate less
MIN_CORRELATION_GAIN = 0.02  # by which a new pose must exceed the current one to replace it
MAX_IGNORED_ERASED_FRACTION = 0.02  # of the brain's surroundings

# Sizes relative to the MNI152 brain, which is larger than most people's.
ADULT_SCALE = 0.92
SEARCH_SCALES = (0.55, 0.65, 0.77, ADULT_SCALE)  # from a newborn to an adult
BRAIN_TO_HEAD_WIDTH_RATIO = 0.87

# The initial poses of an upright head combine each rotation with each offset from each candidate centre.
PITCH_ROTATIONS = Rotation.from_euler("x", [[-30], [-15], [0], [15], [30]], degrees=True).as_matrix()
CENTRE_OFFSETS_MM = np.array(list(product([0], [-15, 0, 15], [-15, 0, 15, 30])))

# The signature of `refine_affine`, which each engine implements.
RefineFunction = Callable[[PoseOptimiser, np.ndarray, bool], np.ndarray]


@dataclass(frozen=True)
class Alignment:
    """The result of aligning a scan to a target.

    Attributes
    ----------
    to_scan : ndarray of shape (4, 4)
        Maps target mm to the scan's mm.
    correlation
        The local correlation within the target's mask: about 0.7 for a correct alignment, and 0.4 for a wrong one.
    was_retried
        Whether the wider searches ran.
    """

    to_scan: np.ndarray
    correlation: float
    was_retried: bool = False


def refine_affine(optimiser: PoseOptimiser, initial_to_scan: np.ndarray, rigid: bool) -> np.ndarray:
    """Refine an approximate alignment by maximising the correlation ratio at 4 mm, and then at 2 mm.

    Parameters
    ----------
    optimiser
        The holder of the moving image and the target.
    initial_to_scan : ndarray of shape (4, 4)
        The approximate mapping from target mm to the scan's mm.
    rigid
        Whether to optimise only the rotation and the translation.

    Returns
    -------
    ndarray of shape (4, 4)
        The refined mapping from target mm to the scan's mm.
    """
    generators = RIGID_GENERATORS if rigid else AFFINE_GENERATORS
    poses = optimiser.target.convert_to_pose(initial_to_scan)[None]
    for resolution in (MEDIUM_RESOLUTION_MM, FINE_RESOLUTION_MM):
        poses = optimiser.optimise_poses(poses, resolution, generators, max_iterations=25).poses
    return optimiser.target.convert_from_pose(poses[0])


def align_to_target(
    moving: Image,
    foreground: Image,
    target: RegistrationTarget,
    refine: RefineFunction = refine_affine,
    *,
    rigid: bool = False,
    raw: Image | None = None,
    retry: bool = True,
) -> Alignment:
    """Estimate the affine or rigid transform between a target and a scan of any contrast.

    Parameters
    ----------
    moving
        The scan to align.
    foreground
        The boolean mask of the scan's head or brain, from which the initial positions are derived.
    target
        The fixed image.
    refine
        The function that refines the result of a search.
    rigid
        Whether to estimate only a rotation and a translation, as between two scans of one visit.
    raw
        The scan before any masking or bias correction, in which erased regions are detected. By default, `moving`.
    retry
        Whether to check the first alignment, exclude erased regions, and run the wider searches if it is poor.

    Returns
    -------
    Alignment
        The best alignment that was found, however poor. Its `correlation` measures its quality.
    """
    optimiser = PoseOptimiser(moving, target)
    centres = estimate_brain_centres(foreground)
    initial_pose = _find_initial_pose(optimiser, centres, rigid)
    to_scan = refine(optimiser, target.convert_from_pose(initial_pose), rigid)
    if not retry:
        return _evaluate_alignment(optimiser, to_scan)
    pose = target.convert_to_pose(to_scan)
    correlation_ratio = optimiser.score_poses(pose[None], FINE_RESOLUTION_MM, inside_only=True).scores[0]

    unmasked = moving if raw is None else raw
    is_defaced = measure_erased_fractions(unmasked, to_scan, target).around > MAX_IGNORED_ERASED_FRACTION
    if is_defaced:
        optimiser = PoseOptimiser(moving, target, find_erased_regions(unmasked))
        to_scan = refine(optimiser, to_scan, rigid)
    alignment = _evaluate_alignment(optimiser, to_scan)
    if rigid:
        alignment = _correct_rigid_alignment(optimiser, alignment)

    min_correlation = MIN_RIGID_CORRELATION if rigid else MIN_AFFINE_CORRELATION
    if not is_defaced and correlation_ratio >= MIN_CORRELATION_RATIO and alignment.correlation >= min_correlation:
        return alignment
    for candidate_poses in _run_wider_searches(optimiser, centres, rigid):
        alignment = _improve_alignment(optimiser, alignment, candidate_poses, refine, rigid)
        if alignment.correlation >= min_correlation:
            break
    return replace(alignment, was_retried=True)


def _evaluate_alignment(optimiser: PoseOptimiser, to_scan: np.ndarray) -> Alignment:
    """Return the alignment `to_scan` with its local correlation."""
    return Alignment(to_scan, compute_pose_correlation(optimiser, optimiser.target.convert_to_pose(to_scan)))


def _find_initial_pose(optimiser: PoseOptimiser, centres: np.ndarray, rigid: bool) -> np.ndarray:
    """Search from the pose that the headers imply and from upright poses at `centres`, and return the best result."""
    header_pose = optimiser.target.convert_to_pose(np.eye(4))
    upright_poses = _create_upright_poses(1.0 if rigid else ADULT_SCALE, centres)
    initial_poses = np.concatenate([header_pose[None], upright_poses])
    results = _search_poses(optimiser, initial_poses, candidate_count=6, rigid=rigid)
    # The selected pose must also explain the intensities inside the brain.
    inside_scores = optimiser.score_poses(results.poses, MEDIUM_RESOLUTION_MM, inside_only=True).scores
    return results.poses[np.argmax(results.scores * inside_scores)]


def _correct_rigid_alignment(optimiser: PoseOptimiser, alignment: Alignment) -> Alignment:
    """Optimise a rigid alignment on local correlation, and return the result if it is better.

    A scalp that is bright in one contrast and dark in the other biases the correlation ratio by millimetres.
    """
    target = optimiser.target
    pose = maximise_pose_correlation(optimiser, target.convert_to_pose(alignment.to_scan), RIGID_GENERATORS)
    correlation = compute_pose_correlation(optimiser, pose)
    if correlation > alignment.correlation + MIN_CORRELATION_GAIN / 2:
        return Alignment(target.convert_from_pose(pose), correlation)
    return alignment


def _improve_alignment(
    optimiser: PoseOptimiser, alignment: Alignment, candidate_poses: np.ndarray, refine: RefineFunction, rigid: bool
) -> Alignment:
    """Return the best of `candidate_poses`, refined, if it is clearly better than `alignment`, and else `alignment`."""
    target = optimiser.target
    poses = np.concatenate([target.convert_to_pose(alignment.to_scan)[None], candidate_poses])
    best_pose = _select_by_local_correlation(optimiser, poses, rigid)
    best_correlation = compute_pose_correlation(optimiser, best_pose)
    if not best_correlation > alignment.correlation + MIN_CORRELATION_GAIN:
        return alignment

    # The correlation ratio is the more precise measure, unless it is what caused the wrong alignment.
    refined_pose = target.convert_to_pose(refine(optimiser, target.convert_from_pose(best_pose), rigid))
    refined_correlation = compute_pose_correlation(optimiser, refined_pose)
    if refined_correlation > best_correlation - MIN_CORRELATION_GAIN:
        return Alignment(target.convert_from_pose(refined_pose), refined_correlation)
    return Alignment(target.convert_from_pose(best_pose), best_correlation)


def _optimise_coarsely(optimiser: PoseOptimiser, initial_poses: np.ndarray, candidate_count: int) -> ScoredPoses:
    """Optimise the best `candidate_count` of `initial_poses` rigidly, at the coarsest resolution."""
    poses = optimiser.score_poses(initial_poses, COARSE_RESOLUTION_MM).select_best(candidate_count)
    return optimiser.optimise_poses(poses, COARSE_RESOLUTION_MM, RIGID_GENERATORS, max_iterations=10)


def _search_poses(
    optimiser: PoseOptimiser, initial_poses: np.ndarray, candidate_count: int, rigid: bool
) -> ScoredPoses:
    """Optimise the best `candidate_count` of `initial_poses` at 8 mm, and the best distinct results at 4 mm.

    The scale is fixed at 8 mm. Otherwise the brain would expand to the scalp, which is the image's strongest edge.
    """
    poses = _optimise_coarsely(optimiser, initial_poses, candidate_count).select_distinct(max(2, candidate_count // 8))
    if not rigid:
        poses = np.concatenate([_scale_poses(poses, scale) for scale in (0.85, 0.95, 1.05)])
    generators = RIGID_GENERATORS if rigid else SIMILARITY_GENERATORS
    return optimiser.optimise_poses(poses, MEDIUM_RESOLUTION_MM, generators, max_iterations=8)


def _run_wider_searches(optimiser: PoseOptimiser, centres: np.ndarray, rigid: bool) -> Iterator[np.ndarray]:
    """Yield two batches of candidate poses: for upright heads of every size, and then for heads in any rotation."""
    scales = (1.0,) if rigid else SEARCH_SCALES
    upright_batches = [_create_upright_poses(scale, centres) for scale in scales]
    # At 8 mm a pose follows the head's outline, which an unusual brain cannot mislead. So these are candidates too.
    outline_poses = [
        _optimise_coarsely(optimiser, poses, candidate_count=3).select_best(1) for poses in upright_batches
    ]
    searched_poses = [
        _search_poses(optimiser, poses, candidate_count=6, rigid=rigid).poses for poses in upright_batches
    ]
    yield np.concatenate([*outline_poses, *searched_poses])

    rotations = _create_uniform_rotations()
    # Every second scale, from the largest, is searched in all rotations.
    rotated_batches = [_create_poses(scale * rotations, centres) for scale in scales[::-2]]
    yield np.concatenate(
        [_search_poses(optimiser, poses, candidate_count=48, rigid=rigid).poses for poses in rotated_batches]
    )


def _select_by_local_correlation(optimiser: PoseOptimiser, poses: np.ndarray, rigid: bool) -> np.ndarray:
    """Optimise the two best distinct `poses` on local correlation, and return the better result.

    The correlation ratio can prefer a wrong pose if the brain is unusual.
    """
    compute_correlation = partial(compute_pose_correlation, optimiser)
    generators = RIGID_GENERATORS if rigid else AFFINE_GENERATORS
    correlations = np.array([compute_correlation(pose) for pose in poses])
    optimised_poses = [
        maximise_pose_correlation(optimiser, pose, generators)
        for pose in ScoredPoses(poses, correlations).select_distinct(2)
    ]
    best_pose = max(optimised_poses, key=compute_correlation)
    if rigid:
        return best_pose
    # If the brain has little contrast, the template's outline may have been matched to the scalp.
    smaller_pose = maximise_pose_correlation(optimiser, _scale_poses(best_pose, BRAIN_TO_HEAD_WIDTH_RATIO), generators)
    return max(best_pose, smaller_pose, key=compute_correlation)


def _scale_poses(poses: np.ndarray, scale: float) -> np.ndarray:
    """Scale one pose, or a batch of poses, about the target's centre."""
    return poses @ np.diag([scale, scale, scale, 1])


def _create_upright_poses(scale: float, centres: np.ndarray) -> np.ndarray:
    """Create the poses of an upright head of relative size `scale`, at and around each of `centres`."""
    translations = (centres[:, None] + CENTRE_OFFSETS_MM).reshape(-1, 3)
    return _create_poses(scale * PITCH_ROTATIONS, translations)


def _create_poses(linear_parts: np.ndarray, translations: np.ndarray) -> np.ndarray:
    """Combine each of `linear_parts` (m, 3, 3) with each of `translations` (n, 3) into poses (m * n, 4, 4)."""
    poses = np.tile(np.eye(4), (len(linear_parts), len(translations), 1, 1))
    poses[..., :3, :3] = linear_parts[:, None]
    poses[..., :3, 3] = translations
    return poses.reshape(-1, 4, 4)


def _create_uniform_rotations(count: int = 400) -> np.ndarray:
    """Create rotation matrices that are spread evenly, about 30° apart, on a super-Fibonacci spiral (Alexa 2022)."""
    steps = np.arange(count) + 0.5
    first_radii = np.sqrt(steps / count)
    second_radii = np.sqrt(1 - steps / count)
    first_angles = 2 * np.pi * steps / np.sqrt(2)
    second_angles = 2 * np.pi * steps / 1.533751168755204  # the positive root of x⁴ = x + 4
    quaternions = [
        first_radii * np.sin(first_angles),
        first_radii * np.cos(first_angles),
        second_radii * np.sin(second_angles),
        second_radii * np.cos(second_angles),
    ]
    return Rotation.from_quat(np.column_stack(quaternions)).as_matrix()
