"""The removal of site effects from features by ComBat, for a task's `harmonise`."""

from typing import Self

import numpy as np
from scipy.linalg import orth

from brainsweep.estimators.base import ArrayEstimator
from brainsweep.estimators.inputs import Nuisance
from brainsweep.estimators.scaling import compute_column_means

# A site with fewer training subjects is not harmonised.
MIN_SUBJECTS_PER_SITE = 3
PERMUTATION_COUNT = 39


class ComBat(ArrayEstimator):
    """Give every site's features the same location and scale (Johnson et al. 2007).

    Only the scales are shrunk towards their prior. Shrinking the locations would leave part of each site's mean, which
    a probe can detect among thousands of features.

    Sites that differ in the target keep that difference, but only as far as the target's effect is significant within
    the sites. Otherwise the noise in that effect would reveal each site's prevalence to the probe. `transform` needs no
    target, and leaves the rows of an unknown site unchanged.

    Attributes
    ----------
    known_ : ndarray of shape (n_sites,)
        Whether each site has enough training subjects to be harmonised.
    means_ : ndarray of shape (n_known_sites, n_features)
        Each site's mean before harmonisation.
    centres_ : ndarray of shape (n_known_sites, n_features)
        Each site's mean after harmonisation.
    scales_ : ndarray of shape (n_known_sites, n_features)
        Each site's standard deviation relative to the pooled one.
    """

    def fit(self, X: np.ndarray, y: np.ndarray, nuisance: Nuisance) -> Self:
        """Estimate each site's location and scale.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The features, with one row per subject.
        y : ndarray of shape (n_rows, n_outputs)
            The targets, from `Family.encode_targets`.
        nuisance
            The sites of the rows.

        Returns
        -------
        self
        """
        assert nuisance.sites is not None
        sites = np.nan_to_num(nuisance.sites)
        self.known_ = sites.sum(axis=0) >= MIN_SUBJECTS_PER_SITE
        is_known_row = sites[:, self.known_].any(axis=1)
        sites = sites[is_known_row][:, self.known_]
        y = y[is_known_row]
        X = np.where(np.isnan(X), compute_column_means(X), X)[is_known_row]
        site_sizes = sites.sum(axis=0)[:, None]
        self.means_ = sites.T @ X / site_sizes

        centred_features = _centre_within_sites(X, sites)
        centred_targets = _centre_within_sites(y, sites)
        shrinkage = _estimate_significant_fraction(centred_features, centred_targets, sites)
        target_effects = shrinkage * np.linalg.pinv(centred_targets, 1e-8) @ centred_features
        grand_means = compute_column_means(X)
        site_target_offsets = sites.T @ y / site_sizes - compute_column_means(y)
        self.centres_ = grand_means + site_target_offsets @ target_effects

        residual_squares = sites.T @ (centred_features - centred_targets @ target_effects) ** 2
        pooled_variances = residual_squares.sum(axis=0) / max(len(X) - len(site_sizes), 1)
        is_varying = pooled_variances > 1e-12 * grand_means**2
        self.scales_ = np.ones(residual_squares.shape)
        if is_varying.any():
            for site, size in enumerate(site_sizes[:, 0]):
                variance_ratios = residual_squares[site, is_varying] / pooled_variances[is_varying] / (size - 1)
                self.scales_[site, is_varying] = np.sqrt(_shrink_variances(variance_ratios, size))
        return self

    def transform(self, X: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        """Return `X` without the effects of `nuisance.sites`, with the same shape and dtype."""
        assert nuisance.sites is not None
        harmonised = X.copy()
        for site, is_member in enumerate(nuisance.sites[:, self.known_].T == 1):
            deviations = (harmonised[is_member] - self.means_[site]) / self.scales_[site]
            harmonised[is_member] = deviations + self.centres_[site]
        return harmonised


def _centre_within_sites(values: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Subtract from each row the mean of its site. `sites` holds one-hot indicators."""
    site_means = sites.T @ values / sites.sum(axis=0).clip(min=1)[:, None]
    return values - sites @ site_means


def _estimate_significant_fraction(features: np.ndarray, targets: np.ndarray, sites: np.ndarray) -> float:
    """Estimate the fraction of the variance explained by the targets that exceeds all within-site permutations.

    `features` and `targets` must be centred within the sites.
    """
    if not len(targets) or np.abs(targets).max() < 1e-9:
        return 0.0
    target_basis = orth(targets, 1e-8)
    unit_features = features / np.linalg.norm(features, axis=0).clip(min=1e-30)
    site_indices = sites.argmax(axis=1)
    # A stable sort makes the permutations independent of how the sites are numbered.
    ranks = site_indices.argsort(kind="stable").argsort()

    rng = np.random.default_rng(0)
    permuted_variances = []
    for _ in range(PERMUTATION_COUNT):
        permutation = np.lexsort((rng.random(len(site_indices)), site_indices))[ranks]
        permuted_variances.append(np.square(target_basis[permutation].T @ unit_features).sum())
    explained_variance = np.square(target_basis.T @ unit_features).sum()
    return float(max(0, 1 - max(permuted_variances) / max(explained_variance, 1e-30)))


def _shrink_variances(variances: np.ndarray, subject_count: float) -> np.ndarray:
    """Compute the posterior means of one site's variances, under an inverse-gamma prior matched to their moments."""
    prior_mean = variances.mean()
    prior_variance = max(variances.var(), 1e-12)
    shape = 2 + prior_mean**2 / prior_variance
    scale = prior_mean + prior_mean**3 / prior_variance
    posterior_means = (scale + subject_count / 2 * variances) / (subject_count / 2 + shape - 1)
    return posterior_means.clip(min=1e-6)
