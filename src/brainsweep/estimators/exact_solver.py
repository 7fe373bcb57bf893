"""The exact solver of the linear probe, for up to a few thousand rows.

The optimum under an L2 penalty lies in the span of the rows. In a basis of that span, a problem with 73,728 features
becomes one with only as many features as rows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import eigh

from brainsweep.estimators.base import LinearModel
from brainsweep.estimators.invariance import InvarianceTransformer
from brainsweep.estimators.scaling import Standardiser, iter_column_chunks
from brainsweep.estimators.training_set import TrainingSet


class ExactSolver:
    """Solve penalised linear models in an orthonormal basis of the standardised rows' span.

    Parameters
    ----------
    matrices : list of ndarray of shape (n_rows_i, n_features)
        The features of the training rows, followed by those of any copies.
    standardiser
        The fitted standardisation of the features.

    Attributes
    ----------
    coordinates : ndarray of shape (n_all_rows, n_dimensions)
        The rows of all `matrices` in the basis. If there are no more features than rows, the standardised features.
    """

    def __init__(self, matrices: list[np.ndarray], standardiser: Standardiser) -> None:
        self._matrices = matrices
        self._standardiser = standardiser
        # The basis vectors as combinations of the standardised rows, or None if the basis is that of the features.
        self._basis_weights: np.ndarray | None = None
        if matrices[0].shape[1] <= sum(map(len, matrices)):
            self.coordinates = np.hstack(list(self._iter_standardised_chunks()))
            return

        gram_matrix = sum(chunk @ chunk.T for chunk in self._iter_standardised_chunks())
        eigenvalues, eigenvectors = eigh(gram_matrix, driver="evd")
        is_kept = eigenvalues > max(1e-10 * eigenvalues[-1], 0)
        is_kept[-1] = True  # constant features still need one dimension
        singular_values = np.sqrt(eigenvalues.clip(min=1e-30))
        self.coordinates = (eigenvectors * singular_values)[:, is_kept]
        self._basis_weights = (eigenvectors / singular_values)[:, is_kept]

    def iter_solutions(
        self, training_set: TrainingSet, row_sets: Sequence[np.ndarray], penalties: np.ndarray
    ) -> Iterator[Sequence[LinearModel]]:
        """Solve the problem of each set of rows, under each penalty in turn.

        Parameters
        ----------
        training_set
            The targets and weights of the rows.
        row_sets
            The indices of the training rows of each problem.
        penalties : ndarray of shape (n_penalties,)
            The L2 penalties, strongest first.

        Yields
        ------
        sequence of LinearModel
            For one penalty, the optimum of each problem, as a function of `coordinates`.
        """
        paths = [self._iter_path(training_set, rows, penalties) for rows in row_sets]
        return zip(*paths, strict=True)

    def convert_to_feature_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert coefficients on `coordinates` to coefficients on the standardised features."""
        if self._basis_weights is None:
            return coefficients
        row_coefficients = self._basis_weights @ coefficients
        return np.vstack([chunk.T @ row_coefficients for chunk in self._iter_standardised_chunks()])

    def _iter_path(self, training_set: TrainingSet, rows: np.ndarray, penalties: np.ndarray) -> Iterator[LinearModel]:
        """Yield the optimum for `rows` under each penalty, with invariance to the copies of those rows."""
        features, copies = np.split(self.coordinates, [len(training_set.targets)])
        differences = training_set.compute_copy_differences(features, copies, rows) if len(copies) else copies
        invariance = InvarianceTransformer(training_set.family.invariance_strength).fit(differences)
        targets, weights = training_set.get_targets_and_weights(rows)
        for model in training_set.family.iter_path(invariance.transform(features[rows]), targets, weights, penalties):
            yield LinearModel(invariance.transform(model.coefficients.T).T, model.intercepts)

    def _iter_standardised_chunks(self) -> Iterator[np.ndarray]:
        """Yield the standardised rows of all matrices, a chunk of columns at a time."""
        for columns in iter_column_chunks(self._matrices[0]):
            yield np.vstack([self._standardiser.transform_columns(matrix, columns) for matrix in self._matrices])
