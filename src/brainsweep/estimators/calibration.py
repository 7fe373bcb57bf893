"""Platt scaling, which converts class-balanced scores to probabilities at the cohort's own prevalence."""

from typing import Self

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from brainsweep.estimators.base import ArrayEstimator

# Scores are clipped at this value, since the votes of the kNN probe can be unanimous.
MIN_SCORE = 1e-4


class PlattScaler(ArrayEstimator):
    """Calibrate scores by a logistic regression on their logits.

    The regression's penalty keeps it finite where the scores separate the classes perfectly.

    Attributes
    ----------
    coefficients_ : ndarray of shape (n_classes, n_classes)
    intercepts_ : ndarray of shape (n_classes,)
        The linear map from the scores' logits to the calibrated logits.
    """

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        """Fit the calibration.

        Parameters
        ----------
        X : ndarray of shape (n_cases, n_classes)
            The scores of held-out cases.
        y : ndarray of shape (n_cases,)
            The class indices.
        sample_weight : ndarray of shape (n_cases,), optional
            The weight of each case.

        Returns
        -------
        self
        """
        logits = _compute_centred_logits(X)
        scale = max(float(logits.std(axis=0).mean()), 1e-9)
        regression = LogisticRegression().fit(logits / scale, y, sample_weight)
        # For two classes scikit-learn fits only the second logit, and the first is zero.
        fixed_count = int(len(regression.classes_) == 2)
        self.coefficients_ = np.pad(regression.coef_.T / scale, [(0, 0), (fixed_count, 0)])
        self.intercepts_ = np.pad(regression.intercept_, (fixed_count, 0))
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Convert scores of shape (n_cases, n_classes) to probabilities of the same shape."""
        return softmax(_compute_centred_logits(X) @ self.coefficients_ + self.intercepts_, axis=1)


def _compute_centred_logits(scores: np.ndarray) -> np.ndarray:
    """Compute the logarithms of the scores, minus each row's mean."""
    log_scores = np.log(scores.clip(min=MIN_SCORE))
    return log_scores - log_scores.mean(axis=1, keepdims=True)
