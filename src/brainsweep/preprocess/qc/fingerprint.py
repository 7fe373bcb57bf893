"""Detect one person under two names, by comparing fingerprints of aligned volumes.

A fingerprint is a vector of a few thousand band-pass filtered intensities at fixed positions in the template's brain.
It captures the pattern of cortical folds, which differs between people.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.template import get_template_mask
from brainsweep.utils import hardware
from brainsweep.utils.folds import sample_evenly
from brainsweep.utils.separable import apply_along_axes, build_gaussian_matrix

FINGERPRINT_VERSION = 1  # part of the cache key of stored fingerprints
# The band between these two blurs excludes noise, bias fields and the shape that all brains share.
FINE_SIGMA_MM = 1.5
COARSE_SIGMA_MM = 5.0
SAMPLE_SPACING_MM = 4.0
MAX_POINT_COUNT = 8192

# Distance is 1 minus the correlation. Between two people it is about 0.5, and less if scans are coarse or smooth.
MAX_TYPICAL_DISTANCE = 0.5
MATCH_DISTANCE_RATIO = 0.45  # a match is closer than this fraction of the typical distance
MIN_PAIR_COUNT = 6  # from which to estimate the typical distance
BLOCK_ROW_COUNT = 1024  # rows of the distance matrix that are computed at once


class FingerprintMatch(NamedTuple):
    """A pair of fingerprints that appear to come from one person.

    Attributes
    ----------
    row, other_row
        The rows of the two fingerprints in their arrays.
    correlation
        The correlation between the two.
    typical_correlation
        The estimated correlation between two different people, which is the same for all results of one call to
        `find_matches`. It is at least 1 - `MAX_TYPICAL_DISTANCE`.
    """

    row: int
    other_row: int
    correlation: float
    typical_correlation: float


def compute_fingerprint(volume: Image, settings: PreprocessingSettings) -> np.ndarray:
    """Compute the fingerprint of an aligned volume.

    Parameters
    ----------
    volume
        A volume at a level that aligns to the template.
    settings
        The settings with which `volume` was preprocessed.

    Returns
    -------
    ndarray of shape (points,)
        A float32 vector with mean 0 and norm 1, so that the dot product of two fingerprints is their correlation.
    """
    stride = _get_sample_stride(settings)
    fine = _blur_and_subsample(volume.data, FINE_SIGMA_MM / settings.spacing, stride)
    coarse = _blur_and_subsample(volume.data, COARSE_SIGMA_MM / settings.spacing, stride)
    values = hardware.to_numpy(fine - coarse).ravel()[_select_point_indices(settings)]
    values = values - values.mean()
    return values / max(float(np.linalg.norm(values)), 1e-30)


def find_matches(
    fingerprints: np.ndarray, subjects: Sequence[str], other_fingerprints: np.ndarray | None = None
) -> Iterator[FingerprintMatch]:
    """Find the pairs of fingerprints that are far more similar than those of two people.

    A pair matches if its distance, 1 minus its correlation, is below `MATCH_DISTANCE_RATIO` times the typical distance.
    That is estimated once, as the median over the pairs compared for the first `BLOCK_ROW_COUNT` rows, which assumes
    that most pairs are different people. `MAX_TYPICAL_DISTANCE` is its upper bound, and its value if there are fewer
    than `MIN_PAIR_COUNT` such pairs.

    Parameters
    ----------
    fingerprints : ndarray of shape (scans, points)
        The fingerprints of one cohort.
    subjects
        The subject of each row of `fingerprints`. It has no effect if `other_fingerprints` is given.
    other_fingerprints : ndarray of shape (other scans, points), or None
        The fingerprints of another cohort. If it is None, the rows of `fingerprints` are compared with each other:
        each pair once, and only if its subjects differ.

    Yields
    ------
    FingerprintMatch
        Each matching pair, in the order of the rows of `fingerprints`.
    """
    subject_codes = np.unique(subjects, return_inverse=True)[1]  # each row's index in the sorted subjects
    candidates = fingerprints if other_fingerprints is None else other_fingerprints
    typical_distance = None
    for start in range(0, len(fingerprints), BLOCK_ROW_COUNT):
        rows = slice(start, start + BLOCK_ROW_COUNT)
        distances = 1 - fingerprints[rows] @ candidates.T
        if other_fingerprints is None:
            # Equal codes exclude a subject's own scans. Greater codes exclude one of each pair's two orders.
            distances[subject_codes[rows, None] >= subject_codes] = np.inf
        if typical_distance is None:
            typical_distance = _estimate_typical_distance(distances)
        for row, column in np.argwhere(distances < MATCH_DISTANCE_RATIO * typical_distance).tolist():
            yield FingerprintMatch(start + row, column, 1 - float(distances[row, column]), 1 - typical_distance)


def _estimate_typical_distance(distances: np.ndarray) -> float:
    """Return the median of the finite `distances`, capped at `MAX_TYPICAL_DISTANCE`, or the cap if they are too few."""
    finite_distances = distances[np.isfinite(distances)]
    if len(finite_distances) < MIN_PAIR_COUNT:
        return MAX_TYPICAL_DISTANCE
    return min(float(np.median(finite_distances)), MAX_TYPICAL_DISTANCE)


def _blur_and_subsample(cube: torch.Tensor, sigma_voxels: float, stride: int) -> torch.Tensor:
    """Blur a cubic volume with a Gaussian, and keep every `stride`th voxel along each axis."""
    matrix = hardware.to_tensor(build_gaussian_matrix(len(cube), sigma_voxels)[::stride])
    return apply_along_axes(cube, [matrix] * 3)


def _get_sample_stride(settings: PreprocessingSettings) -> int:
    """Return the number of a volume's voxels between two sample points."""
    return max(1, round(SAMPLE_SPACING_MM / settings.spacing))


@cache
def _select_point_indices(settings: PreprocessingSettings) -> np.ndarray:
    """Select at most `MAX_POINT_COUNT` points in the template's brain, as flat indices into a subsampled volume."""
    stride = _get_sample_stride(settings)
    is_brain = hardware.to_numpy(get_template_mask(settings))
    brain_indices = np.flatnonzero(is_brain[::stride, ::stride, ::stride]).tolist()
    return np.array(sample_evenly(brain_indices, min(MAX_POINT_COUNT, len(brain_indices))))
