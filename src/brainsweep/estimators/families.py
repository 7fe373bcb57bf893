"""The families of a generalised linear model: the loss and the link function for each type of target.

Raw outputs are a linear model's values before the inverse link, such as logits. They have the shape
(..., n_rows, n_outputs), where the leading axes index several models. Weights have the shape (n_rows,).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, override

import numpy as np
from scipy.linalg import eigh
from scipy.special import softmax

from brainsweep.estimators.base import LinearModel
from brainsweep.estimators.metrics import compute_aurocs, find_best_threshold
from brainsweep.estimators.newton import Hessian, iter_newton_path
from brainsweep.utils.folds import Strata, compute_strata
from brainsweep.utils.store import Arrays

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Family(ABC):
    """A loss and a link function. The defaults suit one output with the identity link.

    Parameters
    ----------
    output_count
        The number of outputs: the number of classes, or 1.

    Attributes
    ----------
    gradient_factor
        The gradient of the training loss per unit of output minus target.
    typical_curvature
        The approximate second derivative of one row's deviance, used for preconditioning.
    has_intercept
        Whether the loss changes when a constant is added to every row's raw output.
    invariance_strength
        The `strength` of an invariant probe's `InvarianceTransformer`.
    """

    output_count: int = 1

    gradient_factor: ClassVar[int] = 1
    typical_curvature: ClassVar[float]
    has_intercept: ClassVar[bool] = True
    invariance_strength: ClassVar[float] = 5000

    @property
    def fixed_output_count(self) -> int:
        """The number of leading raw outputs that stay zero. Of two logits, the first does."""
        return int(self.output_count == 2)

    @abstractmethod
    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the outputs of a perfect model for `targets`, with the shape (n_rows, n_outputs).

        `CoxFamily` has no such outputs, and returns martingale residuals, which depend on all the rows in `targets`.
        """

    def get_class_indices(self, targets: np.ndarray) -> np.ndarray:
        """Return the class of each row. Classes get equal weight, and every split needs each of them.

        For a target without classes, every index is zero.
        """
        return np.zeros(len(targets), int)

    @abstractmethod
    def compute_strata(self, subjects: Sequence[str], targets: np.ndarray, fold_count: int) -> list[Strata]:
        """Compute the stratifications that the inner folds balance.

        Parameters
        ----------
        subjects
            The subject of each row.
        targets
            The target of each row.
        fold_count
            The number of inner folds.

        Returns
        -------
        list of Strata
        """

    def compute_target_scaling(
        self, targets: np.ndarray, weights: np.ndarray, predictions: np.ndarray | float = 0
    ) -> tuple[float, float]:
        """Compute the centre and the scale by which a continuous target is standardised.

        Parameters
        ----------
        targets, weights
            The training rows.
        predictions : ndarray of shape (n_models, n_rows), optional
            Centred predictions of several models.

        Returns
        -------
        centre
            The mean target. It is 0 for a family whose targets are not standardised.
        scale
            The root mean squared error of the best of `predictions`, which by default is the target's standard
            deviation. It is 1 for a family whose targets are not standardised.
        """
        return 0, 1

    def apply_inverse_link(self, raw: np.ndarray) -> np.ndarray:
        """Convert raw outputs to outputs of the same shape."""
        return raw

    def decide_predictions(self, outputs: np.ndarray, threshold: np.ndarray | float | None) -> np.ndarray:
        """Reduce each row's outputs to one prediction: a value, or a class index.

        Parameters
        ----------
        outputs : ndarray of shape (n_rows, n_outputs)
            One model's outputs.
        threshold
            For two classes, the score of the positive one from which a row is assigned to it: one value, or one per
            row. With None, a row gets the class with the highest score.

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        return outputs[:, 0]

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        """Choose each model's decision threshold, if the family has one.

        Parameters
        ----------
        outputs : ndarray of shape (n_models, n_rows, n_outputs)
            The models' outputs for the validation rows.
        targets, weights
            The validation rows.

        Returns
        -------
        Arrays
            For two classes, "threshold" with the shape (n_models,). Otherwise empty.
        """
        return {}

    @abstractmethod
    def compute_selection_loss(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute each model's total loss over the rows, by which the linear probe selects its penalty."""

    @abstractmethod
    def compute_deviance(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute each model's negative log likelihood, which fitting minimises, for a standardised target."""

    def compute_gradient(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the gradient of one model's deviance with respect to `raw`, with the shape (n_rows, n_outputs)."""
        return (self.apply_inverse_link(raw) - self.encode_targets(targets)) * weights[:, None]

    @abstractmethod
    def iter_path(
        self, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
    ) -> Iterator[LinearModel]:
        """Solve the L2-penalised problem exactly for each penalty.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The features.
        targets, weights
            The training rows.
        penalties : ndarray of shape (n_penalties,)
            The penalties, strongest first.

        Yields
        ------
        LinearModel
            The optimum under each penalty.
        """

    def compute_validation_error(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the error by which a validation split selects an epoch or a hyperparameter.

        A family that only the linear probe supports need not implement this.

        Parameters
        ----------
        outputs : ndarray of shape (n_models, n_rows, n_outputs)
            The models' outputs for the validation rows, after the inverse link.
        targets, weights
            The validation rows.

        Returns
        -------
        ndarray of shape (n_models,)
            Lower is better.
        """
        raise NotImplementedError(f"{type(self).__name__} supports only the linear probe.")

    def compute_torch_loss(self, raw: "Tensor", target: "Tensor | float") -> "Tensor":
        """Compute one case's loss for training a network.

        A family that only the linear probe supports need not implement this.

        Parameters
        ----------
        raw : Tensor of shape (n_outputs,)
            The network's raw outputs.
        target
            The standardised target, or the class index.

        Returns
        -------
        Tensor
            A scalar.
        """
        raise NotImplementedError(f"{type(self).__name__} supports only the linear probe.")


class GaussianFamily(Family):
    """Least squares for a continuous target. Models are selected by their mean absolute error."""

    gradient_factor = 2
    typical_curvature = 1.0

    @override
    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None].astype(float)

    @override
    def compute_strata(self, subjects: Sequence[str], targets: np.ndarray, fold_count: int) -> list[Strata]:
        return [compute_strata(dict(zip(subjects, targets.tolist(), strict=True)), fold_count)]

    @override
    def compute_target_scaling(
        self, targets: np.ndarray, weights: np.ndarray, predictions: np.ndarray | float = 0
    ) -> tuple[float, float]:
        centre = np.average(targets, weights=weights)
        mean_squared_errors = np.average((predictions + centre - targets) ** 2, axis=-1, weights=weights)
        return centre, max(np.sqrt(mean_squared_errors.min()), 1e-12)

    @override
    def compute_selection_loss(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.abs(raw[..., 0] - targets) @ weights

    @override
    def compute_deviance(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (raw[..., 0] - targets) ** 2 @ weights / 2

    @override
    def iter_path(
        self, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
    ) -> Iterator[LinearModel]:
        """Solve ridge regression for all penalties from one eigendecomposition."""
        feature_means = np.average(X, axis=0, weights=weights)
        target_mean = np.average(targets, weights=weights)
        weighted_features = (X - feature_means) * weights[:, None]
        eigenvalues, eigenvectors = eigh(weighted_features.T @ (X - feature_means), driver="evd")
        projected_targets = eigenvectors.T @ (weighted_features.T @ (targets - target_mean))
        for penalty in penalties:
            coefficients = eigenvectors @ (projected_targets / (eigenvalues + penalty))
            yield LinearModel(coefficients[:, None], np.array([target_mean - feature_means @ coefficients]))

    @override
    def compute_validation_error(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.average(np.abs(outputs[..., 0] - targets), axis=1, weights=weights)

    @override
    def compute_torch_loss(self, raw: "Tensor", target: "Tensor | float") -> "Tensor":
        return (raw[0] - target) ** 2


class MultinomialFamily(Family):
    """Cross-entropy with a softmax link. Targets are class indices, and `output_count` is the number of classes."""

    typical_curvature = 0.15
    # Every shift adds to a regression's error, but changes a class only near the threshold. On IXI, the regression's
    # strength lowered the AUROC even on the held-out copies.
    invariance_strength = 500

    @override
    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        return np.eye(self.output_count)[targets]

    @override
    def get_class_indices(self, targets: np.ndarray) -> np.ndarray:
        return targets

    @override
    def compute_strata(self, subjects: Sequence[str], targets: np.ndarray, fold_count: int) -> list[Strata]:
        """Return one stratification per class. A subject whose class changes between visits is in each of them."""
        subject_array = np.array(subjects)
        class_members = [sorted(subject_array[targets == index].tolist()) for index in range(self.output_count)]
        # Sorting by the members makes the folds independent of the classes' names.
        return [dict.fromkeys(members, True) for members in sorted(class_members)]

    @override
    def apply_inverse_link(self, raw: np.ndarray) -> np.ndarray:
        return softmax(raw, axis=-1)

    @override
    def decide_predictions(self, outputs: np.ndarray, threshold: np.ndarray | float | None) -> np.ndarray:
        if threshold is None:
            return outputs.argmax(axis=1)
        return (outputs[:, 1] >= threshold).astype(int)

    @override
    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Arrays:
        if self.output_count > 2:
            return {}
        return {"threshold": np.array([find_best_threshold(targets, scores[:, 1], weights) for scores in outputs])}

    @override
    def compute_selection_loss(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.compute_deviance(raw, targets, weights)

    @override
    def compute_deviance(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return _compute_cross_entropies(raw, targets) @ weights

    def compute_hessian(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Hessian:
        """Compute the Hessian of one model's deviance with respect to the raw outputs that are not fixed."""
        probabilities = self.apply_inverse_link(raw)[:, self.fixed_output_count :]
        weighted_probabilities = weights[:, None] * probabilities

        def multiply(direction: np.ndarray) -> np.ndarray:
            """Multiply the Hessian by `direction`."""
            return weighted_probabilities * (direction - (probabilities * direction).sum(axis=1)[:, None])

        return Hessian(weighted_probabilities * (1 - probabilities), multiply)

    @override
    def iter_path(
        self, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
    ) -> Iterator[LinearModel]:
        return iter_newton_path(self, X, targets, weights, penalties)

    @override
    def compute_validation_error(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the negative AUROC. A small validation set often gives ties, which the cross-entropy breaks."""
        # Two classes have the same AUROC, so the first is skipped.
        class_indices = range(self.fixed_output_count, self.output_count)
        aurocs = [compute_aurocs(outputs[..., index], targets == index, weights) for index in class_indices]
        cross_entropies = _compute_cross_entropies(np.log(outputs.clip(min=1e-12)), targets)
        return 1e-9 * np.average(cross_entropies, axis=1, weights=weights) - np.mean(aurocs, axis=0)

    @override
    def compute_torch_loss(self, raw: "Tensor", target: "Tensor | float") -> "Tensor":
        return -raw.log_softmax(0)[int(target)]


def _compute_cross_entropies(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Compute each row's cross-entropy, with the shape (..., n_rows)."""
    return np.logaddexp.reduce(logits, axis=-1) - logits[..., np.arange(len(targets)), targets.astype(int)]
