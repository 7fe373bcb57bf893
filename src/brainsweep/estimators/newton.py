"""L2-penalised logistic and Cox regression by the Newton conjugate gradient method.

One probe solves about eighty such problems, each of which takes less time than scikit-learn's input validation. Wide
features arrive as principal components, so the Hessian is nearly diagonal, and a few products with it give a step.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from brainsweep.estimators.base import LinearModel

MAX_STEPS = 100
# The solver stops when a step's predicted decrease of the cost, per unit of the cases' weight, is below this.
TOLERANCE = 1e-10
# The tolerances of the linear system for one step. The next step corrects the relative error.
STEP_RELATIVE_TOLERANCE = 0.01
STEP_ABSOLUTE_TOLERANCE = 1e-9


class Hessian(NamedTuple):
    """The second derivatives of a deviance with respect to the raw outputs that are not fixed at zero.

    Attributes
    ----------
    diagonal : ndarray of shape (n_rows, n_free_outputs)
        An approximation of the diagonal, used for preconditioning.
    multiply
        The function that multiplies the Hessian by an array of that shape.
    """

    diagonal: np.ndarray
    multiply: Callable[[np.ndarray], np.ndarray]


class TwiceDifferentiableLoss(Protocol):
    """The members of a `Family` that Newton's method needs, with the Hessian."""

    @property
    def output_count(self) -> int:
        """The number of outputs."""

    @property
    def has_intercept(self) -> bool:
        """Whether the model needs an intercept."""

    def compute_deviance(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the negative log likelihood of raw outputs."""

    def compute_gradient(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the gradient of the deviance with respect to the raw outputs."""

    def compute_hessian(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Hessian:
        """Compute the Hessian of the deviance with respect to the raw outputs."""


def iter_newton_path(
    loss: TwiceDifferentiableLoss, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> Iterator[LinearModel]:
    """Minimise the deviance under each L2 penalty in turn, starting from the previous solution.

    Parameters
    ----------
    loss
        The deviance and its derivatives.
    X : ndarray of shape (n_rows, n_features)
        The features.
    targets
        The targets, with one row per row of `X`.
    weights : ndarray of shape (n_rows,)
        The weight of each row.
    penalties : ndarray of shape (n_penalties,)
        The penalties on the coefficients, strongest first. The intercepts are not penalised.

    Yields
    ------
    LinearModel
        The optimum under each penalty.

    Raises
    ------
    ArithmeticError
        If the method does not converge.
    """
    feature_count = X.shape[1]
    centre = np.average(X, axis=0, weights=weights)
    design = np.column_stack([X - centre, np.ones((len(X), int(loss.has_intercept)))])
    problem = _NewtonProblem(loss, design, targets, weights)
    is_coefficient = np.arange(design.shape[1])[:, None] < feature_count
    parameters = np.zeros((design.shape[1], loss.output_count))
    for penalty in penalties:
        parameters = problem.minimise(penalty * is_coefficient, parameters)
        coefficients = parameters[:feature_count]
        # Without an intercept the slice is empty, and its sum is zero.
        centred_intercepts = parameters[feature_count:].sum(axis=0)
        yield LinearModel(coefficients, centred_intercepts - centre @ coefficients)


class _NewtonProblem:
    """The penalised deviance of one design matrix.

    Parameters have the shape (n_columns, n_outputs), and penalties the shape (n_columns, 1).
    """

    def __init__(
        self, loss: TwiceDifferentiableLoss, design: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> None:
        self.loss = loss
        self.design = design
        self.squared_design = np.square(design)
        self.targets = targets
        self.weights = weights

    def minimise(self, penalties: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return the optimal parameters, starting from `parameters`."""
        raw, cost = self._evaluate(penalties, parameters)
        for _ in range(MAX_STEPS):
            output_gradient = self.loss.compute_gradient(raw, self.targets, self.weights)
            gradient = self.design.T @ output_gradient + penalties * parameters
            hessian = self.loss.compute_hessian(raw, self.targets, self.weights)
            step = self._solve_step(gradient, penalties, hessian)
            if np.vdot(gradient, step) < TOLERANCE * self.weights.sum():
                return parameters - step

            raw, trial_cost = self._evaluate(penalties, parameters - step)
            while not trial_cost <= cost:  # the negation also halves a step whose cost is NaN
                step /= 2
                raw, trial_cost = self._evaluate(penalties, parameters - step)
            parameters = parameters - step
            cost = trial_cost
        raise ArithmeticError(f"A linear model did not converge in {MAX_STEPS} Newton steps.")

    def _evaluate(self, penalties: np.ndarray, parameters: np.ndarray) -> tuple[np.ndarray, float]:
        """Compute the raw outputs and the penalised deviance at `parameters`."""
        raw = self.design @ parameters
        deviance = self.loss.compute_deviance(raw, self.targets, self.weights)
        return raw, deviance + np.vdot(penalties * parameters, parameters) / 2

    def _solve_step(self, gradient: np.ndarray, penalties: np.ndarray, hessian: Hessian) -> np.ndarray:
        """Solve for the Newton step by conjugate gradients, preconditioned with the Hessian's diagonal."""
        scales = (self.squared_design.T @ hessian.diagonal + penalties + 1e-12) ** -0.5
        free_count = hessian.diagonal.shape[1]

        def multiply_preconditioned(vector: np.ndarray) -> np.ndarray:
            """Multiply a flat vector by the preconditioned Hessian with respect to the parameters."""
            direction = scales * vector.reshape(scales.shape)
            return scales * (self.design.T @ hessian.multiply(self.design @ direction) + penalties * direction)

        operator = LinearOperator((scales.size, scales.size), multiply_preconditioned, dtype=float)
        right_side = (scales * gradient[:, -free_count:]).ravel()
        solution, _ = cg(operator, right_side, rtol=STEP_RELATIVE_TOLERANCE, atol=STEP_ABSOLUTE_TOLERANCE)
        step = np.zeros_like(gradient)
        step[:, -free_count:] = scales * solution.reshape(scales.shape)
        if not np.isfinite(step).all():
            raise ArithmeticError("A linear model's Newton step is not finite.")
        return step
