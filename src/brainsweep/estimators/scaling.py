"""The standardisation of features, in chunks of columns, so that a wide matrix is never converted to float64 whole."""

from collections.abc import Iterator
from typing import Self

import numpy as np
from sklearn.base import TransformerMixin

from brainsweep.estimators.base import ArrayEstimator

VALUES_PER_CHUNK = 2**21
MIN_CHUNK_COLUMNS = 256


def iter_column_chunks(X: np.ndarray) -> Iterator[slice]:
    """Yield slices that cover the columns of `X`, each with about `VALUES_PER_CHUNK` values."""
    chunk_width = max(MIN_CHUNK_COLUMNS, VALUES_PER_CHUNK // len(X))
    for start in range(0, X.shape[1], chunk_width):
        yield slice(start, start + chunk_width)


def compute_column_means(X: np.ndarray) -> np.ndarray:
    """Compute the float64 mean of each column's values other than NaN. A column with none has the mean zero."""
    known_counts = (~np.isnan(X)).sum(axis=0)
    return np.nansum(X, axis=0, dtype=float) / known_counts.clip(min=1)


class Standardiser(TransformerMixin, ArrayEstimator):
    """Scale features to zero mean and unit variance. A missing value is replaced by the mean.

    Parameters
    ----------
    shared_scale
        Whether to divide all features by one scale, so that they keep their relative sizes.

    Attributes
    ----------
    mean_, scale_ : ndarray of shape (n_features,)
        The value subtracted from each feature, and the divisor.
    """

    def __init__(self, *, shared_scale: bool = False) -> None:
        self.shared_scale = shared_scale

    def fit(self, X: np.ndarray, y: object = None) -> Self:
        """Estimate the means and scales from `X`, of shape (n_rows, n_features). `y` is ignored.

        A feature that is constant, up to rounding, gets the scale 1.
        """
        self.mean_ = np.zeros(X.shape[1])
        self.scale_ = np.ones(X.shape[1])
        for columns in iter_column_chunks(X):
            self.mean_[columns] = compute_column_means(X[:, columns])
            # The scale of these columns is still one, so this only centres them.
            centred = self.transform_columns(X, columns)
            self.scale_[columns] = np.sqrt(np.square(centred).mean(axis=0))
        if self.shared_scale:
            self.scale_[:] = np.sqrt(np.mean(self.scale_**2))
        varies_only_by_rounding = self.scale_ <= 1e-6 * np.abs(self.mean_)
        self.scale_[varies_only_by_rounding] = 1.0
        return self

    def transform(self, X: np.ndarray, *extra_matrices: np.ndarray) -> np.ndarray:
        """Standardise features.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The features.
        *extra_matrices
            More rows, which are standardised and appended without an intermediate copy.

        Returns
        -------
        ndarray of shape (n_all_rows, n_features)
            The standardised features, as float32.
        """
        matrices = [X, *extra_matrices]
        standardised = np.empty((sum(map(len, matrices)), X.shape[1]), np.float32)
        for columns in iter_column_chunks(X):
            standardised[:, columns] = np.vstack([self.transform_columns(matrix, columns) for matrix in matrices])
        return standardised

    def transform_columns(self, X: np.ndarray, columns: slice) -> np.ndarray:
        """Standardise the slice `columns` of `X`, and return it as float64."""
        standardised = (X[:, columns] - self.mean_[columns]) / self.scale_[columns]
        standardised[np.isnan(standardised)] = 0
        return standardised

    def compute_distances(self, X: np.ndarray) -> np.ndarray:
        """Compute each row's distance from the training mean, as the root mean square of its standardised features."""
        squared_sums = sum(
            np.square(self.transform_columns(X, columns)).sum(axis=1) for columns in iter_column_chunks(X)
        )
        return np.sqrt(squared_sums / X.shape[1])
