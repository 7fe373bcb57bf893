"""Cox's proportional hazards model, with Breslow's handling of ties.

Targets have the shape (n_rows, 2): the time, and 1 for an event or 0 for censoring. The risk set of a row is every row
whose time is the same or later.
"""

from collections.abc import Iterator, Sequence
from typing import override

import numpy as np

from brainsweep.estimators.base import LinearModel
from brainsweep.estimators.families import Family
from brainsweep.estimators.newton import Hessian, iter_newton_path
from brainsweep.utils.folds import Strata, compute_nested_strata


class CoxFamily(Family):
    """The partial likelihood of the Cox model.

    The output is a risk: the log hazard ratio against the mean training subject, so that folds can be pooled.
    """

    has_intercept = False
    typical_curvature = 0.4

    @override
    def encode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return the martingale residuals of a model with no features, which are positive where an event came early."""
        times, events = targets.T
        event_times = np.sort(times[events > 0])
        at_risk_counts = len(times) - np.sort(times).searchsorted(event_times)
        cumulative_hazard = np.cumsum(np.r_[0, 1 / at_risk_counts])  # the Nelson–Aalen estimator
        return (events - cumulative_hazard[event_times.searchsorted(times, "right")])[:, None]

    @override
    def compute_strata(self, subjects: Sequence[str], targets: np.ndarray, fold_count: int) -> list[Strata]:
        events_and_times = dict(zip(subjects, targets[:, ::-1].tolist(), strict=True))
        return [compute_nested_strata(events_and_times, fold_count)]

    @override
    def compute_selection_loss(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self.compute_deviance(raw, targets, weights)

    @override
    def compute_deviance(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute each model's negative log partial likelihood."""
        times, events = targets.T
        risks = raw[..., 0]
        return (_TailLogSum(times, weights)(risks) - risks) @ (weights * events)

    @override
    def compute_gradient(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        expected_events = _RiskSets(raw[:, 0], targets, weights).distribute_events()
        return (expected_events - weights * targets[:, 1])[:, None]

    def compute_hessian(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Hessian:
        """Compute the Hessian of one model's deviance with respect to the risks."""
        risk_sets = _RiskSets(raw[:, 0], targets, weights)
        expected_events = risk_sets.distribute_events()

        def multiply(direction: np.ndarray) -> np.ndarray:
            """Multiply the Hessian by `direction`."""
            # The product is invariant to an added constant, so the direction is made positive to take its logarithm.
            minimum = direction.min()
            positive_direction = direction[:, 0] - minimum + (direction.max() - minimum + 1e-300)
            log_means = risk_sets.compute_log_means(positive_direction)
            return (expected_events * positive_direction - risk_sets.distribute_events(log_means))[:, None]

        return Hessian(expected_events[:, None], multiply)

    @override
    def iter_path(
        self, X: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
    ) -> Iterator[LinearModel]:
        return iter_newton_path(self, X, targets, weights, penalties)


class _TailLogSum:
    """For each row, the log of the weighted sum of exp(values) over the rows whose time is the same or later."""

    def __init__(self, times: np.ndarray, weights: np.ndarray) -> None:
        self.latest_first = np.argsort(-times)
        self.log_weights = np.log(weights)
        self.last_tied_indices = (-times[self.latest_first]).searchsorted(-times, "right") - 1

    def __call__(self, log_values: np.ndarray) -> np.ndarray:
        """Compute the log sums along the last axis of `log_values`."""
        sorted_terms = (log_values + self.log_weights).take(self.latest_first, axis=-1)
        return np.logaddexp.accumulate(sorted_terms, axis=-1).take(self.last_tied_indices, axis=-1)


class _RiskSets:
    """Sums over the risk sets of one model, in which each member counts in proportion to its hazard.

    The sums are computed in logarithms, since a feature that orders the events perfectly gives risks in the thousands.
    """

    def __init__(self, risks: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        times, events = targets.T
        self.risks = risks
        self.weights = weights
        self.sum_over_later = _TailLogSum(times, weights)
        self.sum_over_earlier = _TailLogSum(-times, weights)
        self.log_total_hazards = self.sum_over_later(risks)
        # The logarithms of the jumps of Breslow's cumulative hazard.
        self.log_hazard_jumps = np.where(events > 0, -self.log_total_hazards, -np.inf)

    def compute_log_means(self, values: np.ndarray) -> np.ndarray:
        """Compute the log of the hazard-weighted mean of the positive `values` over each row's risk set."""
        return self.sum_over_later(self.risks + np.log(values)) - self.log_total_hazards

    def distribute_events(self, log_amounts: np.ndarray | float = 0) -> np.ndarray:
        """Divide each event's exp(`log_amounts`) among its risk set, and return each row's total.

        With the default, the result is each row's expected number of events.
        """
        return self.weights * np.exp(self.risks + self.sum_over_earlier(self.log_hazard_jumps + log_amounts))
