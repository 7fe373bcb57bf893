"""The removal of covariates from features by linear regression, for a task's `adjust`."""

from typing import Self

import numpy as np
from sklearn.impute import SimpleImputer

from brainsweep.estimators.base import ArrayEstimator
from brainsweep.estimators.inputs import Nuisance
from brainsweep.estimators.scaling import compute_column_means

# A covariate is constant if it varies by less than this fraction of its magnitude.
ROUNDING_TOLERANCE = 1e-12
# A covariate is collinear if the sites or the other covariates leave less than this fraction of its spread.
COLLINEARITY_TOLERANCE = 1e-5


class Residualiser(ArrayEstimator):
    """Subtract the least-squares fit of the covariates from each feature.

    If sites are given, the slopes are estimated within the sites. A covariate that does not vary in the training rows,
    such as the indicator of an absent category, gets the slope zero. A missing covariate is replaced by its mean.

    Attributes
    ----------
    centre_ : ndarray of shape (n_covariates,)
        The training mean of each covariate.
    slopes_ : ndarray of shape (n_covariates, n_features)
        The change of each feature per unit of each covariate.
    """

    def fit(self, X: np.ndarray, y: object, nuisance: Nuisance) -> Self:
        """Estimate the slopes.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The features.
        y
            Ignored.
        nuisance
            The covariates of the rows, and optionally their sites.

        Returns
        -------
        self
        """
        assert nuisance.covariates is not None
        self.centre_ = SimpleImputer(keep_empty_features=True).fit(nuisance.covariates).statistics_
        design = self._centre_covariates(nuisance)
        total_norms = np.linalg.norm(design, axis=0)
        is_usable = total_norms > ROUNDING_TOLERANCE * np.sqrt(len(X)) * np.abs(self.centre_)
        if nuisance.sites is not None:
            sites = np.nan_to_num(nuisance.sites)
            design = design - sites @ np.linalg.lstsq(sites, design)[0]
        norms = np.linalg.norm(design, axis=0)
        is_usable &= norms > COLLINEARITY_TOLERANCE * total_norms

        # Unit columns make the rank cutoff independent of the covariates' units.
        unit_design = design[:, is_usable] / norms[is_usable]
        pseudo_inverse = np.linalg.pinv(unit_design, COLLINEARITY_TOLERANCE) / norms[is_usable, None]
        self.slopes_ = np.zeros((design.shape[1], X.shape[1]))
        self.slopes_[is_usable] = pseudo_inverse @ np.nan_to_num(X - compute_column_means(X))
        return self

    def transform(self, X: np.ndarray, nuisance: Nuisance) -> np.ndarray:
        """Return `X` minus the effects of `nuisance.covariates`, with the same shape and dtype."""
        return X - (self._centre_covariates(nuisance) @ self.slopes_).astype(X.dtype)

    def _centre_covariates(self, nuisance: Nuisance) -> np.ndarray:
        """Subtract the training means from the covariates, and set missing values to zero."""
        return np.nan_to_num(nuisance.covariates - self.centre_)
