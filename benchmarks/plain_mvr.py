"""A literal transcription of MVR (arXiv 2609.35405) in numpy and scipy: a reference for tests and timings.

One-letter variables are the paper's symbols, and the equation numbers are the paper's.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

VIEW_AXES = (2, 1, 0)


class ViewFit(NamedTuple):
    """The fitted quantities of one view."""

    rms: np.ndarray
    u: np.ndarray
    mean_b: np.ndarray
    mean_q: np.ndarray
    beta: np.ndarray
    w: np.ndarray
    c: np.ndarray
    s: np.ndarray
    limit: np.ndarray


class PlainMVR:
    """MVR with the parameters of `brainsweep.MVR`, computed in `dtype` with no optimisation."""

    def __init__(self, components=16, scales=(1, 2, 4, 8, 16), samples=256, spacing=1.0, dtype=np.float64):
        self.components = components
        self.samples = samples
        self.dtype = dtype
        self.sigmas = [scale / spacing for scale in scales]

    def fit(self, volumes):
        """Fit each view's reduction to cubic volumes, and return self."""
        self.view_fits = []
        for axis in VIEW_AXES:
            self.view_fits.append(self._fit_view([self._orient_volume(volume, axis) for volume in volumes]))
        return self

    def transform(self, volumes):
        """Reduce cubic volumes to images of shape (volumes, 3, components, H, W)."""
        images = []
        for volume in volumes:
            pairs = zip(VIEW_AXES, self.view_fits, strict=True)
            images.append([self._compute_images(self._orient_volume(volume, axis), fit) for axis, fit in pairs])
        return np.array(images)

    def _orient_volume(self, volume, axis):
        """Return I_v, of shape (H, W, D), with the through-plane axis last."""
        return np.moveaxis(np.asarray(volume, self.dtype), axis, -1)

    def _compute_bands(self, view):
        """Compute the differences of Gaussians of equation 2, of shape (H, W, K, D)."""
        levels = [view] + [gaussian_filter(view, (sigma, sigma, 0)) for sigma in self.sigmas]
        return np.stack([levels[k] - levels[k + 1] for k in range(len(self.sigmas))], axis=2)

    def _sample_vectors(self, views):
        """Return the sampled through-plane vectors, their bands, and each band's RMS over the foreground."""
        rng = np.random.default_rng(0)
        sampled_vectors = []
        sampled_bands = []
        sums_of_squares = 0
        voxel_count = 0
        for view in views:
            foreground = view != view.min()
            bands = self._compute_bands(view)
            sums_of_squares += np.square(np.moveaxis(bands, 2, 0)[:, foreground]).sum(axis=1, dtype=float)
            voxel_count += foreground.sum()
            locations = np.argwhere(foreground.any(axis=2))
            if self.samples is not None:
                locations = rng.permutation(locations)[: self.samples]
            sampled_vectors.append(view[tuple(locations.T)])
            sampled_bands.append(bands[tuple(locations.T)])
        rms = np.sqrt(sums_of_squares / voxel_count)
        return np.concatenate(sampled_vectors).astype(float), np.concatenate(sampled_bands), rms

    def _fit_view(self, views):
        """Fit one view's reduction to the training volumes' I_v."""
        x, bands, rms = self._sample_vectors(views)
        q = (bands / rms[:, None]).reshape(len(x), -1)  # eq. 3

        u = compute_leading_eigenvectors(x.T @ x / len(x), 1)[:, 0]  # eq. 9
        b = x @ u
        beta = (b - b.mean()) @ (q - q.mean(axis=0)) / np.sum((b - b.mean()) ** 2)  # eq. 4
        r = (q - q.mean(axis=0)) - np.outer(b - b.mean(), beta)
        w = compute_leading_eigenvectors(r.T @ r / len(r), self.components - 1)  # eq. 20

        z = np.column_stack([b, r @ w])
        q1, q99 = np.percentile(z, [1, 99], axis=0)
        c = (q1 + q99) / 2  # eq. 21
        s = np.maximum((q99 - q1) / 2, 1e-8)
        limit = np.percentile(np.abs((z - c) / s), 99)
        return ViewFit(rms, u, b.mean(), q.mean(axis=0), beta, w, c, s, limit)

    def _compute_images(self, view, fit):
        """Reduce one volume's I_v to images of shape (components, H, W)."""
        fit = ViewFit(*(np.asarray(values, self.dtype) for values in fit))
        b = view @ fit.u  # eq. 1
        q = (self._compute_bands(view) / fit.rms[:, None]).reshape(*b.shape, -1)
        r = (q - fit.mean_q) - (b - fit.mean_b)[..., None] * fit.beta
        z = np.concatenate([b[..., None], r @ fit.w], axis=2)  # eq. 5
        scaled = (np.clip((z - fit.c) / (fit.s * fit.limit), -1, 1) + 1) / 2  # eq. 22
        location_mask = (view != view.min()).any(axis=2)
        return np.moveaxis(scaled * location_mask[..., None], 2, 0)


def compute_leading_eigenvectors(matrix, count):
    """Return the `count` leading eigenvectors as columns, each with a positive entry of largest magnitude."""
    eigenvectors = np.linalg.eigh(matrix).eigenvectors[:, ::-1][:, :count]
    return eigenvectors * np.sign([vector[np.abs(vector).argmax()] for vector in eigenvectors.T])
