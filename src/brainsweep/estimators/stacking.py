"""The stacked probe, which combines several blocks of features in one model."""

from collections.abc import Sequence
from typing import Self, Unpack, override

import numpy as np
from scipy.optimize import minimize

from brainsweep.estimators.base import add_prefix, select_prefix
from brainsweep.estimators.inputs import ProbeInput
from brainsweep.estimators.linear import LinearProbe
from brainsweep.estimators.probe import BaseProbe
from brainsweep.estimators.training_set import RowMetadata, TrainingSet
from brainsweep.utils.store import Arrays

# The standard deviations of two Gaussian priors: of each weight around the mean weight, and of their sum around one.
# A hundred subjects are too few to rank two good members, but enough to detect a useless one.
WEIGHT_PRIOR_SD = 0.15
WEIGHT_SUM_PRIOR_SD = 1.0


class StackedProbe(BaseProbe):
    """Fit a `LinearProbe` to each block, and combine their raw outputs with weights fitted on the inner folds.

    `X` and `shared_scale` have one entry per block. The weights are not negative, but need not sum to one, which undoes
    the shrinkage that ridge regression leaves in wide features.

    Attributes
    ----------
    members_ : list of LinearProbe
        The probe of each block.
    weights_ : ndarray of shape (n_blocks,)
        The weight of each member's raw outputs.
    intercepts_ : ndarray of shape (n_outputs,)
        The constant that is added to their weighted sum.
    """

    unsaved_attributes = frozenset({"members_"})

    @override
    def fit(self, X: Sequence[np.ndarray | ProbeInput], y: np.ndarray, **metadata: Unpack[RowMetadata]) -> Self:
        self.members_ = self._create_members()
        for member, block in zip(self.members_, X, strict=True):
            member.fit(block, y, **metadata)

        training_set = TrainingSet(self.family, y, self.seed, **metadata)
        targets, row_weights = training_set.get_targets_and_weights_with_copies()
        raw_outputs = np.stack([member.held_out_raw_outputs_ for member in self.members_])
        mean_outputs = np.average(raw_outputs, axis=1, weights=row_weights)
        self.weights_, intercepts = self._fit_member_weights(raw_outputs - mean_outputs[:, None], targets, row_weights)
        self.intercepts_ = intercepts - self.weights_ @ mean_outputs
        if self.family.output_count == 2:
            # The combination is itself fitted to held-out outputs, so a search for the threshold would only add noise.
            self.threshold_ = np.array([0.5])
        return self

    @override
    def transform(self, X: Sequence[np.ndarray | ProbeInput]) -> list[np.ndarray]:
        return [member.transform(block) for member, block in zip(self.members_, X, strict=True)]

    @override
    def to_arrays(self) -> Arrays:
        arrays = super().to_arrays()
        for index, member in enumerate(self.members_):
            arrays |= add_prefix(index, member.to_arrays())
        return arrays

    @override
    def load_arrays(self, arrays: Arrays) -> Self:
        self.members_ = self._create_members()
        for index, member in enumerate(self.members_):
            member.load_arrays(select_prefix(index, arrays))
        return super().load_arrays(arrays)

    @override
    def _compute_outputs(self, X: Sequence[np.ndarray]) -> np.ndarray:
        member_outputs = [member.decision_function(block) for member, block in zip(self.members_, X, strict=True)]
        raw_outputs = np.tensordot(self.weights_, np.stack(member_outputs), axes=1) + self.intercepts_
        return self.family.apply_inverse_link(raw_outputs)[None]

    @override
    def _compute_distances(self, X: Sequence[np.ndarray]) -> np.ndarray:
        return np.vstack([member._compute_distances(block) for member, block in zip(self.members_, X, strict=True)])

    def _create_members(self) -> list[LinearProbe]:
        """Create an unfitted probe for each block."""
        return [LinearProbe(self.family, seed=self.seed, shared_scale=flag) for flag in self.shared_scale]

    def _fit_member_weights(
        self, raw_outputs: np.ndarray, targets: np.ndarray, row_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the members' weights and the intercepts with the highest posterior probability.

        `raw_outputs` are centred, and have the shape (n_blocks, n_rows, n_outputs).
        """
        member_count, _, output_count = raw_outputs.shape
        # For a regression, the scale is the best member's error, which serves as the noise level of the likelihood.
        centre, scale = self.family.compute_target_scaling(targets, row_weights, raw_outputs[..., 0])
        scaled_outputs = raw_outputs / scale
        scaled_targets = (targets - centre) / scale

        def compute_cost(parameters: np.ndarray) -> float:
            """Compute the negative log posterior per unit of the rows' weight."""
            weights = parameters[:member_count]
            combined_outputs = np.tensordot(weights, scaled_outputs, axes=1) + parameters[member_count:]
            deviance = self.family.compute_deviance(combined_outputs, scaled_targets, row_weights)
            spread_term = np.square(weights - weights.mean()).sum() / WEIGHT_PRIOR_SD**2
            sum_term = (weights.sum() - 1) ** 2 / WEIGHT_SUM_PRIOR_SD**2
            return (deviance + (spread_term + sum_term) / 2) / row_weights.sum()

        start = np.concatenate([np.full(member_count, 1 / member_count), np.zeros(output_count)])
        intercept_bounds = (None, None) if self.family.has_intercept else (0, 0)
        bounds = [(0, None)] * member_count + [intercept_bounds] * output_count
        parameters = minimize(compute_cost, start, jac="3-point", bounds=bounds, tol=1e-12).x
        return parameters[:member_count], centre + scale * parameters[member_count:]
