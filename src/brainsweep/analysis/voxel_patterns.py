"""Measure how each voxel covaries with a model's out-of-fold prediction (Haufe et al. 2014), streaming the volumes.

A prediction is made from the images, so it covaries with some voxels even when the labels mean nothing. Significance
therefore rests on the true labels. Three kinds of statistic are tested against them by permutation: each voxel's
partial correlation, each cluster's mass, and the partial correlation of each region's mean. One family-wise error rate
covers all three kinds in all the maps of a model. Whatever passes must also follow the prediction, in the same
direction, by a second permutation test among the things that passed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import cc3d
import numpy as np
from scipy import sparse, stats
from scipy.linalg import orth

from brainsweep.analysis.map_space import MapSpace

FAMILY_WISE_ERROR_RATE = 0.05
CLUSTER_FORMING_P = 0.01  # two-sided and uncorrected; a permutation test is valid with any such threshold
BATCH_SIZE = 64  # volumes held in memory at once
TIE_TOLERANCE = 1e-5  # relative; a permutation that reproduces the labels must tie with them in spite of rounding


class MapInput(NamedTuple):
    """The data of one map.

    Attributes
    ----------
    read_volumes
        Returns each subject's voxels in turn, with shape (voxel_count,). It is called at most twice.
    predictions, labels : ndarray of shape (subject_count,)
        Each subject's out-of-fold prediction and true value.
    """

    read_volumes: Callable[[], Iterable[np.ndarray]]
    predictions: np.ndarray
    labels: np.ndarray


class VoxelPattern(NamedTuple):
    """The covariance of each voxel with a prediction. Each p-value is family-wise, and the larger of the two tests'.

    Attributes
    ----------
    slopes : ndarray of shape (voxel_count,)
        Each voxel's change in intensity for one standard deviation of the prediction.
    is_significant : ndarray of shape (voxel_count,)
        Whether the voxel or its cluster passes, and the voxel follows the prediction as it follows the labels.
    cluster_numbers : ndarray of shape (voxel_count,)
        Each voxel's cluster, counted from 1. It is 0 below the cluster-forming threshold.
    voxel_p_values, cluster_p_values : ndarray of shape (voxel_count,)
        The p-value of each voxel, and that of its cluster's mass.
    region_p_values : ndarray of shape (region_count,)
        The p-value of each region's mean.
    threshold
        The critical value of a single voxel's absolute correlation with the labels.
    """

    slopes: np.ndarray
    is_significant: np.ndarray
    cluster_numbers: np.ndarray
    voxel_p_values: np.ndarray
    cluster_p_values: np.ndarray
    region_p_values: np.ndarray
    threshold: float


class LabelStatistics(NamedTuple):
    """The statistics of one map against the true labels, and their maxima under permutation.

    Attributes
    ----------
    slopes, cluster_numbers
        As in `VoxelPattern`.
    voxel_correlations, cluster_masses, region_correlations
        One value for each voxel, cluster and region. A mass has the sign of its cluster's correlations.
    maxima : ndarray of shape (1 + permutation_count, 3)
        The largest absolute value of each of those three. Row 0 is of the true labels.
    """

    slopes: np.ndarray
    cluster_numbers: np.ndarray
    voxel_correlations: np.ndarray
    cluster_masses: np.ndarray
    region_correlations: np.ndarray
    maxima: np.ndarray


def compute_voxel_patterns(
    map_inputs: Sequence[MapInput], space: MapSpace, confounds: np.ndarray, permutations: np.ndarray
) -> list[VoxelPattern]:
    """Regress each voxel on the prediction, and test voxels, clusters and regions, with the confounds regressed out.

    Parameters
    ----------
    map_inputs
        The maps that share one family-wise error rate. All have the same subjects, in the same order.
    space
        The voxels' positions and regions.
    confounds : ndarray of shape (subject_count, confound_count)
        NaN stands for no value, and counts as the mean.
    permutations : ndarray of shape (1 + permutation_count, subject_count)
        The index of the subject whose residual each subject takes. The first row is the identity.

    Returns
    -------
    list of VoxelPattern
        One for each of `map_inputs`.
    """
    basis = _compute_confound_basis(confounds)
    statistics = [compute_label_statistics(map_input, space, basis, permutations) for map_input in map_inputs]
    maxima = np.max([map_statistics.maxima for map_statistics in statistics], axis=0)
    voxel_maxima = maxima[:, 0]
    threshold = float(voxel_maxima[compute_joint_p_values(voxel_maxima, maxima, 0) >= FAMILY_WISE_ERROR_RATE].max())

    patterns = []
    for map_input, observed in zip(map_inputs, statistics, strict=True):
        values_by_kind = [observed.voxel_correlations, observed.cluster_masses, observed.region_correlations]
        p_values = np.concatenate(
            [compute_joint_p_values(np.abs(values), maxima, kind) for kind, values in enumerate(values_by_kind)]
        )
        passing = np.flatnonzero(p_values < FAMILY_WISE_ERROR_RATE)
        if len(passing):
            weights = _build_averaging_matrix(observed.cluster_numbers, space)[passing]
            signs = np.sign(np.concatenate(values_by_kind)[passing])
            prediction_p_values = _test_predictions(map_input, weights, signs, basis, permutations)
            p_values[passing] = np.maximum(p_values[passing], prediction_p_values)
        patterns.append(_assemble_pattern(observed, p_values, threshold))
    return patterns


def compute_label_statistics(
    map_input: MapInput, space: MapSpace, basis: np.ndarray, permutations: np.ndarray
) -> LabelStatistics:
    """Compute one map's slopes and statistics, in one pass over its volumes.

    Parameters
    ----------
    map_input, space, permutations
        As for `compute_voxel_patterns`.
    basis : ndarray of shape (subject_count, rank)
        An orthonormal basis of the intercept and the confounds.

    Returns
    -------
    LabelStatistics
    """
    region_weights = space.region_weights.astype(np.float32)
    volumes = (np.concatenate([voxels, region_weights @ voxels]) for voxels in map_input.read_volumes())
    prediction_row = _permute_residuals(map_input.predictions, basis, permutations[:1])
    label_rows = _permute_residuals(map_input.labels, basis, permutations)
    correlations, lengths = _compute_partial_correlations(volumes, np.vstack([prediction_row, label_rows]), basis)

    subject_count, rank = basis.shape
    voxel_count = region_weights.shape[1]
    slopes = (correlations[0] * lengths)[:voxel_count] / subject_count**0.5
    voxel_correlations, region_correlations = np.split(correlations[1:], [voxel_count], axis=1)

    finder = _ClusterFinder(space.mask, degrees_of_freedom=max(subject_count - rank - 1, 1))
    cluster_numbers, cluster_masses = finder.find_clusters(voxel_correlations[0])
    maxima = np.column_stack(
        [
            _compute_absolute_maxima(voxel_correlations),
            [np.abs(finder.find_clusters(row)[1]).max(initial=0) for row in voxel_correlations],
            _compute_absolute_maxima(region_correlations),
        ]
    )
    # The rows are copied, because a view would keep every permutation's correlations in memory.
    return LabelStatistics(
        slopes, cluster_numbers, voxel_correlations[0].copy(), cluster_masses, region_correlations[0].copy(), maxima
    )


def compute_joint_p_values(values: np.ndarray, maxima: np.ndarray, kind: int) -> np.ndarray:
    """Compute p-values that control the family-wise error over several kinds of statistic at once.

    The kinds have different scales, so each is converted to its rank among its own maxima. The null distribution is
    that of the best rank of any kind (the minimum-p method of Westfall and Young 1993). Unlike a Bonferroni
    correction, it costs little when the kinds agree.

    Parameters
    ----------
    values : ndarray of shape (value_count,)
        Observed statistics of one kind.
    maxima : ndarray of shape (1 + permutation_count, kind_count)
        The maximum of each kind, for the true labels and for each permutation.
    kind
        The column of `maxima` that `values` belong to.

    Returns
    -------
    ndarray of shape (value_count,)
    """
    best_ranks = np.min([_count_exceedances(column, column) for column in maxima.T], axis=0)
    ranks = _count_exceedances(values, maxima[:, kind])
    return np.sort(best_ranks).searchsorted(ranks, side="right") / len(maxima)


class _ClusterFinder:
    """Finds the sets of voxels that share faces, have one sign, and exceed the cluster-forming threshold."""

    def __init__(self, mask: np.ndarray, degrees_of_freedom: int) -> None:
        voxel_indices = np.argwhere(mask)
        voxel_indices -= voxel_indices.min(axis=0)  # the labelling is quicker within the mask's bounding box
        self._shape = tuple(voxel_indices.max(axis=0) + 1)
        self._flat_indices = np.ravel_multi_index(voxel_indices.T, self._shape)
        self._degrees_of_freedom = degrees_of_freedom
        self._t_threshold = stats.t.isf(CLUSTER_FORMING_P / 2, degrees_of_freedom)
        self._correlation_threshold = float(self._t_threshold / np.sqrt(self._t_threshold**2 + degrees_of_freedom))

    def find_clusters(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each voxel's cluster number or 0, and each cluster's signed sum of t beyond the threshold."""
        voxels = np.flatnonzero(np.abs(correlations) > self._correlation_threshold)
        values = correlations[voxels].astype(float)
        sides = np.zeros(self._shape, np.uint8)
        sides.flat[self._flat_indices[voxels]] = np.where(values > 0, 1, 2)
        numbers = np.zeros(len(correlations), np.int32)
        numbers[voxels] = cc3d.connected_components(sides, connectivity=6).flat[self._flat_indices[voxels]]

        t_values = values * np.sqrt(self._degrees_of_freedom / np.maximum(1 - values**2, 1e-6))
        return numbers, np.bincount(numbers[voxels], t_values - np.sign(values) * self._t_threshold)[1:]


def _build_averaging_matrix(cluster_numbers: np.ndarray, space: MapSpace) -> sparse.csr_array:
    """Build the matrix whose rows give each voxel, then each cluster's mean, and then each region's mean."""
    voxels = np.flatnonzero(cluster_numbers)
    rows = cluster_numbers[voxels] - 1
    shape = (cluster_numbers.max(), len(cluster_numbers))
    cluster_weights = sparse.csr_array((1 / np.bincount(rows)[rows], (rows, voxels)), shape=shape)
    blocks = [sparse.eye_array(len(cluster_numbers)), cluster_weights, space.region_weights]
    return sparse.vstack(blocks, format="csr", dtype=np.float32)


def _test_predictions(
    map_input: MapInput, weights: sparse.csr_array, signs: np.ndarray, basis: np.ndarray, permutations: np.ndarray
) -> np.ndarray:
    """Return the family-wise p-value that each mean in `weights` follows the prediction, in the sense of `signs`."""
    means = (weights @ voxels for voxels in map_input.read_volumes())
    rows = _permute_residuals(map_input.predictions, basis, permutations)
    correlations, _ = _compute_partial_correlations(means, rows, basis)
    return _count_exceedances(signs * correlations[0], _compute_absolute_maxima(correlations)) / len(permutations)


def _assemble_pattern(observed: LabelStatistics, p_values: np.ndarray, threshold: float) -> VoxelPattern:
    """Split `p_values` into those of the voxels, the clusters and the regions, and mark the significant voxels."""
    boundaries = np.cumsum([len(observed.slopes), len(observed.cluster_masses)])
    voxel_p_values, p_value_by_cluster, region_p_values = np.split(p_values, boundaries)
    cluster_p_values = np.append(1.0, p_value_by_cluster)[observed.cluster_numbers]
    is_significant = (
        (np.minimum(voxel_p_values, cluster_p_values) < FAMILY_WISE_ERROR_RATE)
        & (observed.cluster_numbers > 0)
        & (observed.slopes * observed.voxel_correlations > 0)
    )
    return VoxelPattern(
        slopes=observed.slopes,
        is_significant=is_significant,
        cluster_numbers=observed.cluster_numbers,
        voxel_p_values=voxel_p_values,
        cluster_p_values=cluster_p_values,
        region_p_values=region_p_values,
        threshold=threshold,
    )


def _compute_confound_basis(confounds: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the intercept and the confounds, with shape (subject_count, rank)."""
    masked = np.ma.masked_invalid(confounds)
    standardised = ((masked - masked.mean(axis=0)) / masked.std(axis=0)).filled(0)
    return orth(np.column_stack([np.ones(len(standardised)), standardised]))


def _permute_residuals(values: np.ndarray, basis: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """Permute the residuals of `values` on `basis`, and regress `basis` out again. Each row has length one or zero."""
    rows = (values - basis @ (values @ basis))[permutations]
    rows -= rows @ basis @ basis.T
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 1e-6 * np.linalg.norm(values), lengths, np.inf)


def _compute_partial_correlations(
    volumes: Iterator[np.ndarray], rows: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the partial correlation of each of `rows` with each voxel, and the length of each voxel's residuals.

    `rows` come from `_permute_residuals`. A voxel that `basis` explains has a correlation of zero.
    """
    products, total_squares = _accumulate_products(volumes, np.vstack([basis.T, rows], dtype=np.float32))
    with_confounds, correlations = np.split(products, [basis.shape[1]])
    residual_squares = total_squares - np.square(with_confounds).sum(axis=0)
    lengths = np.sqrt(np.where(residual_squares > 1e-4 * total_squares, residual_squares, 0))
    correlations /= np.where(lengths > 0, lengths, np.inf)
    return correlations, lengths


def _accumulate_products(volumes: Iterator[np.ndarray], design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the product of `design` with the stacked volumes, and each voxel's sum of squares.

    The first volume is subtracted from every volume, so both results are of the differences from it.
    """
    origin = next(volumes)  # subtracted from every volume, to preserve float32 precision
    products = np.zeros((len(design), len(origin)), np.float32)
    squares = np.zeros(len(origin), np.float32)
    for start in range(1, design.shape[1], BATCH_SIZE):
        batch = np.stack(list(islice(volumes, BATCH_SIZE))) - origin
        products += design[:, start : start + BATCH_SIZE] @ batch
        squares += np.square(batch).sum(axis=0)
    return products, squares


def _compute_absolute_maxima(correlations: np.ndarray) -> np.ndarray:
    """Return the largest absolute value in each row, or zero if there are no columns."""
    return np.maximum(correlations.max(axis=1, initial=0), -correlations.min(axis=1, initial=0))


def _count_exceedances(values: np.ndarray, maxima: np.ndarray) -> np.ndarray:
    """Count, for each of `values`, the `maxima` that are at least as large."""
    return len(maxima) - np.sort(maxima).searchsorted(values * (1 - TIE_TOLERANCE))
