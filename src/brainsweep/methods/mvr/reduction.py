"""The MVR reduction: summarise each training volume, fit the projections, and apply them.

Symbols and equation numbers are those of arXiv 2609.35405. At each in-plane location of a view:

- x is the through-plane vector of D voxels;
- L₀ … L_K are x after in-plane Gaussian blurs of K increasing scales, with L₀ = x;
- the *bands* B_k = L_k − L_{k+1} (eq. 2), divided by their RMS and concatenated, form the descriptor q.

The first of the M components, the *base*, is a projection of x. The others, the *details*, are projections of the part
of q that the base does not explain. The names of the arrays in summaries and fits are keys of stored files.
"""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from scipy.linalg import eigh
from scipy.linalg.blas import dsyrk

from brainsweep.config.methods.planar import MvrSettings
from brainsweep.methods.base import Reduction, SummaryLoader
from brainsweep.methods.planar.scaling import fit_scaling
from brainsweep.methods.planar.views import VIEW_AXES, VIEW_COUNT, Foreground, get_in_plane_axes
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_along_axes
from brainsweep.utils.store import Arrays

MIN_DIVISOR = 1e-30


class MvrReduction(Reduction):
    """Multiscale volumetric reduction.

    Parameters
    ----------
    settings
        The method's settings.
    spacing
        The side of the volumes' voxels, in mm.
    """

    def __init__(self, settings: MvrSettings, spacing: float) -> None:
        self.settings = settings
        self.sigmas = [scale / spacing for scale in settings.scales]
        self.summary_parameters = ["mvr", self.sigmas, settings.samples]

    @override
    def summarise(self, volume: torch.Tensor, seed: int) -> Arrays:
        return summarise_volume(volume, self.sigmas, self.settings.samples, seed)

    @override
    def fit(self, summaries: SummaryLoader) -> Arrays:
        return fit_projections(summaries, self.settings.components)

    @override
    def compute_images(self, volume: torch.Tensor, fits: Sequence[Arrays]) -> torch.Tensor:
        return project_volume(volume, fits, self.sigmas)


def summarise_volume(volume: torch.Tensor, sigmas: Sequence[float], sample_count: int | None, seed: int) -> Arrays:
    """Sample the through-plane vectors and bands of one volume in each view.

    The summary does not depend on the fold, so it is computed once for all folds.

    Parameters
    ----------
    volume : Tensor of shape (D, D, D)
        The intensities, in RAS order, with the background at the minimum.
    sigmas
        The K Gaussians' standard deviations, in voxels.
    sample_count
        The number of foreground locations to sample per view, or None for all.
    seed
        The seed of the sampling.

    Returns
    -------
    dict of ndarray
        "vectors0" to "vectors2", of shape (samples, 1 + K, D), hold x and then the bands, not yet divided by their
        RMS. "squares", of shape (views, K), is each band's sum of squares over the foreground. "voxels" is the number
        of foreground voxels.
    """
    foreground = Foreground.from_volume(volume)
    foreground_mask = (foreground.values > 0).float()
    blur_matrices = foreground.build_blur_matrices(sigmas)
    rng = np.random.default_rng(seed)
    summary = {}
    sums_of_squares = np.zeros((VIEW_COUNT, len(sigmas)))
    for view, axis in enumerate(VIEW_AXES):
        rows, columns = _sample_locations(foreground.compute_location_mask(axis), sample_count, rng)
        extent = foreground.box[axis]
        vectors = volume.new_zeros(len(rows), 1 + len(sigmas), foreground.volume_size)
        vectors[:, 0, extent] = foreground.values.movedim(axis, -1)[rows, columns]
        vectors[:, 0] += foreground.background
        finer_level = foreground.values
        for scale_index in range(len(sigmas)):
            in_plane_blurs = [None if other == axis else blur_matrices[other][scale_index] for other in range(3)]
            coarser_level = apply_along_axes(foreground.values, in_plane_blurs)
            band = finer_level - coarser_level
            vectors[:, 1 + scale_index, extent] = band.movedim(axis, -1)[rows, columns]
            sums_of_squares[view, scale_index] = float(band.square_().mul_(foreground_mask).sum())
            finer_level = coarser_level
        summary[f"vectors{view}"] = hardware.to_numpy(vectors)
    summary["squares"] = sums_of_squares
    summary["voxels"] = np.array(int(foreground_mask.count_nonzero()))
    return summary


def get_sampled_vectors(summary: Arrays, view: int) -> np.ndarray:
    """Return one view's vectors, of shape (samples, 1 + K, D), from the result of `summarise_volume`."""
    return summary[f"vectors{view}"]


def _sample_locations(
    location_mask: torch.Tensor, sample_count: int | None, rng: np.random.Generator
) -> tuple[torch.Tensor, ...]:
    """Return the row and column indices of up to `sample_count` random true entries of a mask, in row-major order."""
    locations = location_mask.nonzero()
    if sample_count is not None and sample_count < len(locations):
        sampled_indices = np.sort(rng.choice(len(locations), sample_count, replace=False))
        locations = locations[torch.from_numpy(sampled_indices).to(locations.device)]
    return locations.unbind(1)


def fit_projections(summaries: SummaryLoader, component_count: int) -> Arrays:
    """Fit each view's projections and intensity scaling.

    Parameters
    ----------
    summaries
        A function that returns the training volumes' results of `summarise_volume`. It is called twice, and only one
        summary is held at a time.
    component_count
        M, the number of images per view.

    Returns
    -------
    dict of ndarray
        Every component is an affine function of x and the bands, given by "weights", of shape (views, M, 1 + K, D),
        and "offset", of shape (views, M). "centre" and "reach" are the result of `fit_scaling`.
    """
    moments_by_view = [_RunningMoments() for _ in range(VIEW_COUNT)]
    sums_of_squares = np.zeros(1)
    voxel_count = 0
    for summary in summaries():
        sums_of_squares = sums_of_squares + summary["squares"]
        voxel_count += int(summary["voxels"])
        for view, moments in enumerate(moments_by_view):
            moments.add_samples(get_sampled_vectors(summary, view))
    band_rms_by_view: np.ndarray = np.sqrt(sums_of_squares / voxel_count)

    projections = [
        _fit_view_projection(moments, band_rms, component_count)
        for moments, band_rms in zip(moments_by_view, band_rms_by_view, strict=True)
    ]
    weights = np.stack([view_weights for view_weights, _ in projections])
    offset = np.stack([view_offset for _, view_offset in projections])

    responses = []
    for summary in summaries():
        scan_responses = [
            np.tensordot(get_sampled_vectors(summary, view), weights[view], ((1, 2), (1, 2))) + offset[view]
            for view in range(VIEW_COUNT)
        ]
        responses.append(scan_responses)
    return {"weights": weights, "offset": offset} | fit_scaling(responses)


class _RunningMoments:
    """The float64 first and second moments of a stream of sampled vectors."""

    def __init__(self) -> None:
        self.sample_count = 0

    def add_samples(self, vectors: np.ndarray) -> None:
        """Accumulate vectors of shape (samples, ...), whose trailing axes are flattened."""
        rows = vectors.reshape(len(vectors), -1).astype(float)
        if self.sample_count == 0:
            dimension = rows.shape[1]
            self.vector_sum = np.zeros(dimension)
            self.upper_product_sum = np.zeros((dimension, dimension), order="F")  # only the upper triangle is filled
        self.sample_count += len(rows)
        self.vector_sum += rows.sum(axis=0)
        self.upper_product_sum = dsyrk(1.0, rows.T, beta=1.0, c=self.upper_product_sum, overwrite_c=True)

    def compute_mean(self) -> np.ndarray:
        """Compute the mean vector."""
        return self.vector_sum / self.sample_count

    def compute_second_moment(self) -> np.ndarray:
        """Compute the mean outer product, which is not centred."""
        return (self.upper_product_sum + np.triu(self.upper_product_sum, 1).T) / self.sample_count


def _fit_view_projection(
    moments: _RunningMoments, band_rms: np.ndarray, component_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one view's weights, of shape (M, 1 + K, D), and offsets, of shape (M,)."""
    mean = moments.compute_mean()
    second_moment = moments.compute_second_moment()
    covariance = second_moment - np.outer(mean, mean)
    depth = len(mean) // (1 + len(band_rms))

    # `x` and `q` index the entries of the through-plane vector and of the descriptor in the moments.
    x = slice(None, depth)
    if len(band_rms) > 0:
        q = slice(depth, None)
        q_scale = np.repeat(1 / np.maximum(band_rms, MIN_DIVISOR), depth)  # B̃ = B / s (eq. 3)
    else:  # with no scale space, the descriptor is the vector itself
        q = x
        q_scale = np.ones(depth)

    base = compute_leading_eigenvectors(second_moment[x, x], 1)[0]  # u_b, by uncentred PCA (eq. 9)
    base_variance = max(base @ covariance[x, x] @ base, MIN_DIVISOR)
    beta = q_scale * (covariance[q, x] @ base) / base_variance  # the regression of q on the base (eq. 4)
    descriptor_covariance = covariance[q, q] * np.outer(q_scale, q_scale)
    residual_covariance = descriptor_covariance - base_variance * np.outer(beta, beta)  # eq. 16
    details = compute_leading_eigenvectors(residual_covariance, component_count - 1)  # eq. 20

    # d_j = w_j · (q − μ_q − β (b − μ_b)) (eq. 5), with b = u_b · x (eq. 1)
    weights = np.zeros((component_count, len(mean)))
    weights[:, x] = np.vstack([base, -np.outer(details @ beta, base)])
    weights[1:, q] += details * q_scale
    offset = np.concatenate([[0], -weights[1:] @ mean])
    return weights.reshape(component_count, -1, depth), offset


def compute_leading_eigenvectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """Compute the eigenvectors of a symmetric matrix that have the largest eigenvalues.

    Parameters
    ----------
    matrix : ndarray of shape (n, n)
        The symmetric matrix.
    count
        The number of eigenvectors, which may be zero.

    Returns
    -------
    ndarray of shape (count, n)
        The eigenvectors in decreasing order of eigenvalue. An eigenvector's sign is arbitrary, so it is chosen to make
        the entry of largest magnitude positive.
    """
    dimension = len(matrix)
    if count == 0:
        return np.empty((0, dimension))
    _, eigenvectors = eigh(matrix, subset_by_index=(dimension - count, dimension - 1))
    eigenvectors = eigenvectors.T[::-1]
    largest_indices = np.abs(eigenvectors).argmax(axis=1, keepdims=True)
    return eigenvectors * np.sign(np.take_along_axis(eigenvectors, largest_indices, axis=1))


def project_volume(volume: torch.Tensor, fits: Sequence[Arrays], sigmas: Sequence[float]) -> torch.Tensor:
    """Apply fitted projections and their intensity scaling to one volume.

    Blurring is in-plane and projection is through-plane, so the two commute. Projecting first leaves M images to blur
    at each scale, rather than D slices.

    Parameters
    ----------
    volume : Tensor of shape (D, D, D)
        The intensities, in RAS order, with the background at the minimum.
    fits
        Fits in the format of `fit_projections`.
    sigmas
        The K Gaussians' standard deviations, in voxels.

    Returns
    -------
    Tensor of shape (fits, views, M, D, D)
        The components, with values in [0, 1] and a background of zero.
    """
    foreground = Foreground.from_volume(volume)
    blur_matrices = foreground.build_blur_matrices(sigmas)
    component_count = fits[0]["offset"].shape[1]
    size = foreground.volume_size
    images = volume.new_zeros(len(fits), VIEW_COUNT, component_count, size, size)
    for view, axis in enumerate(VIEW_AXES):
        row_axis, column_axis = get_in_plane_axes(axis)
        slices = foreground.values.movedim(axis, 0).contiguous()
        location_mask = foreground.compute_location_mask(axis)
        for fit_index, fit in enumerate(fits):
            level_weights, constant = _convert_to_level_weights(fit, view, foreground.background)
            cropped_weights = hardware.to_tensor(level_weights[..., foreground.box[axis]])
            projected_levels = torch.tensordot(cropped_weights, slices, 1)  # (1 + K, M, rows, columns)
            components = projected_levels[0] + hardware.to_tensor(constant)[:, None, None]
            for scale_index in range(len(sigmas)):
                row_blur = blur_matrices[row_axis][scale_index]
                column_blur = blur_matrices[column_axis][scale_index]
                components += row_blur @ (projected_levels[1 + scale_index] @ column_blur.T)
            components = components.clamp_(-1, 1).add_(1).mul_(location_mask / 2)  # eq. 22
            images[fit_index, view, :, foreground.box[row_axis], foreground.box[column_axis]] = components
    return images


def _convert_to_level_weights(fit: Arrays, view: int, background: float) -> tuple[np.ndarray, np.ndarray]:
    """Express one view's standardised components as (1 + K, M, D) weights of L₀ … L_K, and (M,) constants.

    A *level* here is one of the blurred vectors L_k, and not a preprocessing level. The weights apply to voxels from
    which `background` has been subtracted; the constants compensate for that.
    """
    weights = fit["weights"][view].swapaxes(0, 1)
    level_weights = np.zeros_like(weights)
    level_weights[0] = weights[0]
    level_weights[:-1] += weights[1:]  # B_k = L_k − L_{k+1}
    level_weights[1:] -= weights[1:]
    constant = fit["offset"][view] + background * weights[0].sum(axis=1) - fit["centre"][view]
    reach = fit["reach"][view]
    return level_weights / reach[:, None], constant / reach
