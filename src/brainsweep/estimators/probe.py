"""The base classes of probes.

A probe is a small supervised model on fixed features. It holds one or more variants, which are models that were fitted
side by side, such as on different draws of a few subjects. A block is the feature matrix of one method.

To add a probe, subclass `Probe` and list the class in `brainsweep.config.probes`.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, Unpack, override

import numpy as np

from brainsweep.estimators.base import ArrayEstimator
from brainsweep.estimators.corrections import CorrectionPipeline
from brainsweep.estimators.families import Family
from brainsweep.estimators.inputs import ProbeInput, as_probe_input
from brainsweep.estimators.scaling import Standardiser
from brainsweep.estimators.training_set import RowMetadata, TrainingSet
from brainsweep.utils.store import Arrays


class BaseProbe(ArrayEstimator, ABC):
    """The interface of every probe.

    In each method, `X` is a matrix of shape (n_rows, n_features) or a `ProbeInput`. For `StackedProbe` it is a list of
    those, with one per block.

    Parameters
    ----------
    family
        The loss and link function, which depend on the type of the target.
    seed
        The seed of the splits and of any other random choice.
    shared_scale
        Whether standardisation divides all features by one scale. For `StackedProbe`, a list with one flag per block.

    Attributes
    ----------
    description
        The phrase that names the probe in the report's methods text.
    threshold_ : ndarray of shape (n_variants,), or None
        For two classes, each variant's decision threshold on the score of the positive class.
    shots_ : ndarray of shape (n_variants,), or None
        For a few-shot probe, the number of subjects that each variant was fitted on: per class, if there are classes.
    """

    description: ClassVar[str]
    threshold_: np.ndarray | None = None
    shots_: np.ndarray | None = None

    def __init__(self, family: Family, *, seed: int = 0, shared_scale: Any = False) -> None:
        self.family = family
        self.seed = seed
        self.shared_scale = shared_scale

    @abstractmethod
    def fit(self, X: Any, y: np.ndarray, **metadata: Unpack[RowMetadata]) -> Self:
        """Fit the corrections and the model.

        Parameters
        ----------
        X
            The training features.
        y
            The target of each row.
        **metadata
            `subjects`, `groups`, `strata` and `copied_rows`, as for `TrainingSet`.

        Returns
        -------
        self
        """

    @abstractmethod
    def transform(self, X: Any) -> Any:
        """Apply the fitted corrections to `X`, and return the features that the model reads."""

    def predict(self, X: Any) -> np.ndarray:
        """Predict a value or a class index for each row of `X`, from the mean of the final variants.

        The final variants are all of them, or for a few-shot probe those with the most shots.
        """
        outputs, threshold = _average_variants(self.predict_variants(X), self.shots_, self.threshold_)
        return self.family.decide_predictions(outputs, threshold)

    def predict_variants(self, X: Any) -> np.ndarray:
        """Compute every variant's outputs.

        Parameters
        ----------
        X
            The features.

        Returns
        -------
        ndarray of shape (n_variants, n_rows, n_outputs)
            Scores that sum to one over the classes, or one value per row.
        """
        return self._compute_outputs(self.transform(X))

    def predict_with_distances(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Compute every variant's outputs, and how far each row lies from the training rows.

        Parameters
        ----------
        X
            The features.

        Returns
        -------
        outputs : ndarray of shape (n_variants, n_rows, n_outputs)
            As from `predict_variants`.
        distances : ndarray of shape (n_blocks, n_rows)
            The root mean square of the standardised features. Zero for a probe that does not standardise.
        """
        features = self.transform(X)
        return self._compute_outputs(features), self._compute_distances(features)

    @abstractmethod
    def _compute_outputs(self, X: Any) -> np.ndarray:
        """Compute outputs of shape (n_variants, n_rows, n_outputs) from corrected features."""

    def _compute_distances(self, X: Any) -> np.ndarray:
        """Compute distances of shape (n_blocks, n_rows) from corrected features."""
        return np.zeros((1, len(X)))

    def _fit_threshold(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Set `threshold_` from the variants' `outputs` for validation rows, if the family has a threshold."""
        thresholds = self.family.fit_thresholds(outputs, targets, weights)
        if thresholds:
            self.threshold_ = thresholds["threshold"]


class SingleBlockProbe(BaseProbe):
    """A probe on one block of features, which it first passes through its corrections.

    Attributes
    ----------
    corrections_
        The fitted corrections.
    """

    unsaved_attributes = frozenset({"corrections_"})
    corrections_: CorrectionPipeline

    @override
    def transform(self, X: np.ndarray | ProbeInput) -> np.ndarray:
        return self.corrections_.transform(as_probe_input(X))

    @override
    def to_arrays(self) -> Arrays:
        return super().to_arrays() | self.corrections_.to_arrays()

    @override
    def load_arrays(self, arrays: Arrays) -> Self:
        self.corrections_ = CorrectionPipeline().load_arrays(arrays)
        return super().load_arrays(arrays)


class Probe(SingleBlockProbe):
    """The base class for a new probe.

    A subclass sets `description`, fits its model in `_fit_model`, and applies it in `_compute_outputs`. Both receive
    features that are already corrected. The corrections are fitted without the validation rows of
    `TrainingSet.split_for_validation`, so the model can be tuned on those.
    """

    @override
    def fit(self, X: np.ndarray | ProbeInput, y: np.ndarray, **metadata: Unpack[RowMetadata]) -> Self:
        X = as_probe_input(X)
        training_set = TrainingSet(self.family, y, self.seed, **metadata)
        self.corrections_ = CorrectionPipeline()
        features = X.features
        if not X.nuisance.is_empty or X.copies is not None:
            features = self.corrections_.fit_all_steps(X, training_set, training_set.split_for_validation().training)
        self._fit_model(features, training_set)
        return self

    @abstractmethod
    def _fit_model(self, X: np.ndarray, training_set: TrainingSet) -> None:
        """Fit the model, and store it in attributes that end in "_".

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            The corrected features.
        training_set
            The targets, weights and splits of those rows.
        """


class StandardisingMixin(BaseProbe):
    """A mixin for probes that standardise their features, which also gives their distances.

    Attributes
    ----------
    mean_, scale_ : ndarray of shape (n_features,)
        As for `Standardiser`.
    """

    def _fit_standardiser(self, X: np.ndarray) -> Standardiser:
        """Fit a standardiser on `X`, and store its parameters in the probe."""
        standardiser = Standardiser(shared_scale=self.shared_scale).fit(X)
        self.mean_ = standardiser.mean_
        self.scale_ = standardiser.scale_
        return standardiser

    def _get_standardiser(self) -> Standardiser:
        """Return a standardiser with the stored parameters."""
        standardiser = Standardiser(shared_scale=self.shared_scale)
        standardiser.mean_ = self.mean_
        standardiser.scale_ = self.scale_
        return standardiser

    @override
    def _compute_distances(self, X: np.ndarray) -> np.ndarray:
        return self._get_standardiser().compute_distances(X)[None]


def average_final_variants(arrays: Arrays, outputs: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Average the variants that make a saved model's prediction.

    These are all variants, except that a few-shot probe uses only those with the most shots.

    Parameters
    ----------
    arrays
        The saved state of a probe or of a trained network.
    outputs : ndarray of shape (n_variants, n_rows, n_outputs)
        The outputs of that model's variants.

    Returns
    -------
    outputs : ndarray of shape (n_rows, n_outputs)
        The mean outputs.
    threshold
        The mean threshold, or None if the model has none.
    """
    return _average_variants(outputs, arrays.get("shots"), arrays.get("threshold"))


def _average_variants(
    outputs: np.ndarray, shots: np.ndarray | None, thresholds: np.ndarray | None
) -> tuple[np.ndarray, float | None]:
    """Average the outputs and thresholds of the variants with the most `shots`, or of all if `shots` is None."""
    final_variants = slice(None) if shots is None else shots == shots.max()
    threshold = None if thresholds is None else float(thresholds[final_variants].mean())
    return outputs[final_variants].mean(axis=0), threshold
