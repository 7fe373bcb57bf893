"""The imputation of features that a scan may lack, such as the head size of a scan that arrives already aligned."""

from typing import Self

import numpy as np
from sklearn.linear_model import RidgeCV

from brainsweep.estimators.base import ArrayEstimator

# The ridge penalties are these multiples of the total variance of the required features.
RELATIVE_PENALTIES = np.logspace(-3, 2, 6)
MAX_TRAINING_ROWS = 2000


class RidgeImputer(ArrayEstimator):
    """Estimate missing optional features from the required ones, by ridge regression.

    The mean would be a poor substitute. A probe weights the required features by what they add to the optional ones,
    so those weights mislead when the optional features carry no information.

    Attributes
    ----------
    optional_ : ndarray of shape (n_features,)
        Whether each feature is optional.
    ignored_ : bool
        Whether most training rows lacked the optional features, in which case they are set to zero in every row.
    coefficients_ : ndarray of shape (n_required, n_optional)
    intercepts_ : ndarray of shape (n_optional,)
        The regression, unless `ignored_` is true.
    """

    def fit(self, X: np.ndarray, optional_mask: np.ndarray) -> Self:
        """Fit the regression on the rows that have every optional feature.

        At most `MAX_TRAINING_ROWS` are used. If fewer than three rows, or than half of the rows, are complete, nothing
        is fitted and `ignored_` is set.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The features, with NaN for a missing value.
        optional_mask : ndarray of shape (n_features,)
            Whether each feature is optional.

        Returns
        -------
        self
        """
        complete_rows = np.flatnonzero(~np.isnan(X[:, optional_mask]).any(axis=1))
        self.optional_ = optional_mask
        self.ignored_ = len(complete_rows) < max(3, len(X) / 2)
        if self.ignored_:
            return self

        rows = complete_rows[:MAX_TRAINING_ROWS]
        required = X[np.ix_(rows, ~optional_mask)].astype(float)
        optional = X[np.ix_(rows, optional_mask)].astype(float)
        penalties = RELATIVE_PENALTIES * max(required.var(axis=0).sum(), 1e-12)
        ridge = RidgeCV(penalties, alpha_per_target=True).fit(required, optional)
        self.coefficients_ = np.atleast_2d(ridge.coef_).T  # scikit-learn drops the axis of a single target
        self.intercepts_ = ridge.intercept_
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return a copy of `X` in which the missing optional features are filled in.

        If `ignored_` is true, every optional feature is set to zero, even one that has a value.
        """
        imputed = X.copy()
        if self.ignored_:
            imputed[:, self.optional_] = 0
            return imputed
        optional = X[:, self.optional_]
        estimates = imputed[:, ~self.optional_] @ self.coefficients_ + self.intercepts_
        imputed[:, self.optional_] = np.where(np.isnan(optional), estimates, optional)
        return imputed
