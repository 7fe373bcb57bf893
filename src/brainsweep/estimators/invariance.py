"""The transform that makes a probe insensitive to the differences between scanners."""

from typing import Self

import numpy as np
from scipy.linalg import eigh

from brainsweep.estimators.base import ArrayEstimator
from brainsweep.estimators.families import Family


class InvarianceTransformer(ArrayEstimator):
    """Shrink the directions in which simulated copies of scans differ from their originals.

    Let D hold each copy's features minus its original's. An L2 penalty on a model of the transformed features equals
    the penalty w'(I + κ D'D)w on the original ones, which also penalises each copy's change of output. Here κ is
    `strength` divided by the sum of squares of D.

    Parameters
    ----------
    strength
        The total weight of the copies' differences, relative to the probe's own penalty. Only `fit` uses it.

    Attributes
    ----------
    directions_ : ndarray of shape (n_directions, n_features)
        The right singular vectors of D.
    removed_ : ndarray of shape (n_directions,)
        The fraction of the features' component that is removed along each direction.
    """

    def __init__(self, strength: float = Family.invariance_strength) -> None:
        self.strength = strength

    def fit(self, X: np.ndarray, y: object = None) -> Self:
        """Find the directions to shrink.

        Parameters
        ----------
        X : ndarray of shape (n_copies, n_features)
            The matrix D. With no rows, the transform is the identity.
        y
            Ignored.

        Returns
        -------
        self
        """
        differences = np.nan_to_num(X)
        if len(differences):
            eigenvalues, eigenvectors = eigh(differences @ differences.T.astype(float))
        else:
            eigenvalues = np.empty(0)
            eigenvectors = np.empty((0, 0))
        is_kept = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
        directions = (eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])).T @ differences
        self.directions_ = directions.astype(differences.dtype)
        self.removed_ = 1 - (1 + self.strength * eigenvalues[is_kept] / eigenvalues.sum()) ** -0.5
        return self

    def transform(self, X: np.ndarray, nuisance: object = None) -> np.ndarray:
        """Shrink the rows of `X` along the fitted directions.

        The map is symmetric, so it also converts coefficients on the transformed features to coefficients on the
        original ones.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            Features, or coefficients.
        nuisance
            Ignored. It gives the method the signature of the other corrections.

        Returns
        -------
        ndarray of shape (n_rows, n_features)
        """
        removed_components = (X @ self.directions_.T * self.removed_).astype(X.dtype)
        return X - removed_components @ self.directions_
