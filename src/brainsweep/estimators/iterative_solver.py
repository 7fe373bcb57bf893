"""The iterative solver of the linear probe, whose time grows linearly with the numbers of rows and of features.

L-BFGS solves the problems of all inner folds together, so that one pass over the features serves them all. A few
hundred directions hold most of the features' variance, and preconditioning along those cuts the passes to dozens.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize

from brainsweep.estimators.base import LinearModel
from brainsweep.estimators.invariance import InvarianceTransformer
from brainsweep.estimators.scaling import Standardiser
from brainsweep.estimators.training_set import TrainingSet

MAX_SKETCH_DIRECTIONS = 400
MAX_PASSES = 500
# L-BFGS stops when a pass lowers the cost by less than this fraction.
TOLERANCE = 1e-6


class IterativeSolver:
    """Solve penalised linear models on the standardised features by L-BFGS. It has the interface of `ExactSolver`.

    Parameters
    ----------
    matrices : list of ndarray of shape (n_rows_i, n_features)
        The features of the training rows, followed by those of any copies.
    standardiser
        The fitted standardisation of the features.

    Attributes
    ----------
    coordinates : ndarray of shape (n_all_rows, n_features)
        The standardised rows of all `matrices`, as float32.
    """

    def __init__(self, matrices: list[np.ndarray], standardiser: Standardiser) -> None:
        self.coordinates = standardiser.transform(*matrices)
        self._sketch = _compute_sketch(self.coordinates[: len(matrices[0])])

    def iter_solutions(
        self, training_set: TrainingSet, row_sets: Sequence[np.ndarray], penalties: np.ndarray
    ) -> Iterator[Sequence[LinearModel]]:
        """Solve the problem of each set of rows under each penalty in turn, starting from the previous solution.

        If L-BFGS has not converged after `MAX_PASSES` passes, its last point is yielded, and no error is raised.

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
        features, copies = np.split(self.coordinates, [len(training_set.targets)])
        problems = [_PreconditionedProblem(training_set, rows, features, copies, self._sketch) for rows in row_sets]
        options = {"ftol": TOLERANCE, "gtol": 0, "maxfun": MAX_PASSES}
        for penalty in penalties:
            start = np.concatenate([problem.set_penalty(penalty) for problem in problems])
            result = minimize(
                _compute_joint_cost, start, args=(problems, features), jac=True, method="L-BFGS-B", options=options
            )
            models = _set_joint_parameters(result.x, problems)
            if not training_set.family.has_intercept:
                models = [
                    problem.centre_model(model, features) for problem, model in zip(problems, models, strict=True)
                ]
            yield models

    def convert_to_feature_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Return `coefficients` unchanged, since `coordinates` are the standardised features."""
        return coefficients


class _PreconditionedProblem:
    """The problem of one set of rows, in parameters along all of which the cost has about the same curvature.

    The object holds the current point. Its `coefficients` have the shape (n_free_outputs, n_features), and predict the
    standardised target from the features after the invariance transform.
    """

    def __init__(
        self, training_set: TrainingSet, rows: np.ndarray, features: np.ndarray, copies: np.ndarray, sketch: np.ndarray
    ) -> None:
        family = training_set.family
        self.family = family
        self.rows = rows
        self.targets, self.weights = training_set.get_targets_and_weights(rows)
        self.target_centre, self.target_scale = family.compute_target_scaling(self.targets, self.weights)
        differences = training_set.compute_copy_differences(features, copies, rows) if len(copies) else copies
        self.invariance = InvarianceTransformer(training_set.family.invariance_strength).fit(differences)

        squared_singular_values, self.directions = _orthonormalise_rows(self.invariance.transform(sketch))
        self.curvatures = family.typical_curvature * squared_singular_values * self.weights.sum() / len(features)
        self.intercept_scale = (family.typical_curvature * self.weights.sum()) ** -0.5

        self.free_count = family.output_count - family.fixed_output_count
        self.coefficients = np.zeros((self.free_count, features.shape[1]), np.float32)
        self.intercepts = np.zeros(self.free_count)

    def set_penalty(self, penalty: float) -> np.ndarray:
        """Update the preconditioner for a new penalty, and return the parameters of the current point under it."""
        self.penalty = penalty
        # The square root of the curvature that is assumed outside the sketched directions.
        self.base_scale = float(self.curvatures.min() + penalty) ** 0.5
        self.direction_scales = (self.base_scale / np.sqrt(self.curvatures + penalty)).astype(np.float32)
        coefficient_parameters = self._scale_directions(self.coefficients, 1 / self.direction_scales) * self.base_scale
        return np.append(coefficient_parameters, self.intercepts / self.intercept_scale)

    def set_parameters(self, parameters: np.ndarray) -> LinearModel:
        """Move to the point `parameters`, and return its model of the target from the standardised features."""
        coefficient_parameters = parameters[: -self.free_count].reshape(self.free_count, -1).astype(np.float32)
        self.coefficients = self._scale_directions(coefficient_parameters, self.direction_scales) / self.base_scale
        self.intercepts = parameters[-self.free_count :] * self.intercept_scale

        fixed_count = self.family.fixed_output_count
        coefficients = self.invariance.transform(self.coefficients).T * np.float32(self.target_scale)
        self.model_intercepts = np.pad(self.intercepts * self.target_scale + self.target_centre, (fixed_count, 0))
        return LinearModel(np.pad(coefficients, [(0, 0), (fixed_count, 0)]), self.model_intercepts)

    def compute_cost(self, products: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the cost at the current point, and its gradient with respect to every row's raw outputs.

        `products` are all rows' features times the model's coefficients, with the shape (n_rows, n_outputs).
        """
        raw = products[self.rows] + self.model_intercepts
        output_gradient = np.zeros(products.shape)
        output_gradient[self.rows] = self.family.compute_gradient(raw, self.targets, self.weights) / self.target_scale
        deviance = float(self.family.compute_deviance(raw, self.targets, self.weights)) / self.target_scale**2
        penalty_term = self.penalty * np.square(self.coefficients, dtype=float).sum() / 2
        return deviance + penalty_term, output_gradient

    def compute_gradient(self, feature_gradient: np.ndarray, output_gradient: np.ndarray) -> np.ndarray:
        """Compute the gradient of the cost with respect to the parameters.

        `output_gradient` is from `compute_cost`, and `feature_gradient` is its transpose times the features.
        """
        deviance_gradient = self.invariance.transform(feature_gradient[-self.free_count :])
        coefficient_gradient = deviance_gradient + np.float32(self.penalty) * self.coefficients
        intercept_gradient = output_gradient.sum(axis=0)[-self.free_count :]
        return np.append(
            self._scale_directions(coefficient_gradient, self.direction_scales) / self.base_scale,
            intercept_gradient * self.intercept_scale,
        )

    def centre_model(self, model: LinearModel, features: np.ndarray) -> LinearModel:
        """Return a copy of `model` whose intercepts make the weighted mean output of the training rows zero."""
        training_outputs = (features @ model.coefficients)[self.rows]
        return LinearModel(model.coefficients, -np.average(training_outputs, axis=0, weights=self.weights))

    def _scale_directions(self, vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Multiply the components of `vectors` along `directions` by `scales`, and keep all other components."""
        return vectors + (vectors @ self.directions.T * (scales - 1)) @ self.directions


def _set_joint_parameters(parameters: np.ndarray, problems: Sequence[_PreconditionedProblem]) -> list[LinearModel]:
    """Move each problem to its part of the concatenated `parameters`, and return the models."""
    parts = np.split(parameters, len(problems))
    return [problem.set_parameters(part) for problem, part in zip(problems, parts, strict=True)]


def _compute_joint_cost(
    parameters: np.ndarray, problems: Sequence[_PreconditionedProblem], features: np.ndarray
) -> tuple[float, np.ndarray]:
    """Compute the total cost of all problems and its gradient, with two matrix products over the features."""
    models = _set_joint_parameters(parameters, problems)
    joint_products = (features @ np.hstack([model.coefficients for model in models])).astype(float)
    costs = []
    output_gradients = []
    for problem, products in zip(problems, np.split(joint_products, len(problems), axis=1), strict=True):
        cost, output_gradient = problem.compute_cost(products)
        costs.append(cost)
        output_gradients.append(output_gradient)

    feature_gradients = np.split(np.hstack(output_gradients).T.astype(np.float32) @ features, len(problems))
    gradients = [
        problem.compute_gradient(feature_gradient, output_gradient)
        for problem, feature_gradient, output_gradient in zip(
            problems, feature_gradients, output_gradients, strict=True
        )
    ]
    return sum(costs), np.concatenate(gradients)


def _compute_sketch(features: np.ndarray) -> np.ndarray:
    """Compute a few rows with nearly the leading singular values and directions of `features` (Halko et al. 2011)."""
    row_count = len(features)
    direction_count = min(MAX_SKETCH_DIRECTIONS, row_count // 10)
    random_mixtures = np.random.default_rng(0).standard_normal((direction_count, row_count), np.float32)
    _, feature_basis = _orthonormalise_rows(random_mixtures @ features)
    _, row_basis = _orthonormalise_rows(feature_basis @ features.T)
    return row_basis @ features


def _orthonormalise_rows(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the squared singular values of a few long rows, and their right singular vectors as float32 rows."""
    vectors = vectors.astype(float)
    eigenvalues, eigenvectors = eigh(vectors @ vectors.T)
    is_kept = eigenvalues >= 1e-10 * eigenvalues[-1]
    singular_values = np.sqrt(eigenvalues[is_kept].clip(min=1e-30))
    directions = (eigenvectors[:, is_kept] / singular_values).T @ vectors
    return eigenvalues[is_kept], directions.astype(np.float32)
