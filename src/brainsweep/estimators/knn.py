"""The k-nearest-neighbour probe of table A7 of the cost–utility study."""

from collections.abc import Sequence
from typing import override

import numpy as np
from sklearn.preprocessing import normalize

from brainsweep.estimators.probe import Probe
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.utils.text import PREBRAIN_PAPER

NEIGHBOUR_COUNTS = (1, 5, 10, 20, 50)
TEMPERATURE = 0.07


class KnnProbe(Probe):
    """Average the targets of the nearest training rows by cosine similarity, weighted by exp(similarity / temperature).

    The number of neighbours is chosen on the validation split.

    Attributes
    ----------
    features_ : ndarray of shape (n_training_rows, n_features)
        The training features, scaled to unit length.
    votes_ : ndarray of shape (n_training_rows, n_outputs)
        The encoded target of each training row.
    weights_ : ndarray of shape (n_training_rows,)
        The weight of each training row.
    neighbours_ : int
        The chosen number of neighbours.
    """

    description = f"k nearest neighbours {PREBRAIN_PAPER}"

    @override
    def _fit_model(self, X: np.ndarray, training_set: TrainingSet) -> None:
        training, validation = training_set.split_for_validation()
        self.features_ = normalize(X[training].astype(float)).astype(np.float32)
        self.votes_ = self.family.encode_targets(training_set.targets[training])
        self.weights_ = training_set.compute_weights(training)

        neighbour_counts = [count for count in NEIGHBOUR_COUNTS if count <= len(training)]
        outputs = self._average_neighbours(X[validation], neighbour_counts)
        targets, weights = training_set.get_targets_and_weights(validation)
        best_index = int(self.family.compute_validation_error(outputs, targets, weights).argmin())
        self.neighbours_ = neighbour_counts[best_index]
        self._fit_threshold(outputs[best_index : best_index + 1], targets, weights)

    @override
    def _compute_outputs(self, X: np.ndarray) -> np.ndarray:
        return self._average_neighbours(X, [int(self.neighbours_)])

    def _average_neighbours(self, X: np.ndarray, neighbour_counts: Sequence[int]) -> np.ndarray:
        """Compute the outputs for each number of neighbours, with the shape (n_counts, n_rows, n_outputs)."""
        # This needs float64, since a frozen encoder's features can all lie within a thousandth of each other.
        similarities = normalize(X.astype(float)) @ normalize(self.features_.astype(float)).T
        nearest = np.argsort(-similarities, axis=1, kind="stable")[:, : max(neighbour_counts)]
        vote_weights = np.exp(np.take_along_axis(similarities, nearest, axis=1) / TEMPERATURE) * self.weights_[nearest]
        cumulative_votes = np.cumsum(vote_weights[..., None] * self.votes_[nearest], axis=1)
        running_means = cumulative_votes / np.cumsum(vote_weights, axis=1)[..., None]
        return running_means[:, np.array(neighbour_counts) - 1].swapaxes(0, 1)
