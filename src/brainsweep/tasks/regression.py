"""Regression, where the target is a number. Outputs have one column, in the target's unit."""

from collections.abc import Mapping, Sequence
from typing import Any, override

import numpy as np

from brainsweep.config.tasks import RegressionSettings
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import ABSOLUTE_SHIFT_WORDING, Metric, TaskWording, Threshold, Truth
from brainsweep.tasks.capabilities import AdaptableTask, Calibration, GapTask
from brainsweep.utils.text import join_with_and

# The probability that a prediction interval contains the target.
INTERVAL_COVERAGE = 0.9
# The limit on the relative standard error of the age bias's slope. Dividing by a less certain slope gives noise.
MAX_SLOPE_RELATIVE_ERROR = 0.2
# Below this correlation, the noise of the corrected gap is over 1.7 times the spread of the target itself.
MIN_CORRELATION = 0.5


class RegressionTask(GapTask, AdaptableTask):
    """Predict a number, with a conformal prediction interval.

    The calibration holds "reach", the half-width of that interval. With `train_on`, it also holds the result of
    `fit_age_bias`.
    """

    settings: RegressionSettings

    metrics = (
        Metric("mae", "Mean absolute error", direction=-1, maximum=np.inf),
        Metric("pearson", "Pearson r"),
        Metric("r2", "R²"),
    )
    paired_unit = "sample"

    # Reading targets

    @override
    def read_truths(self, table: Table, task_name: str) -> Mapping[Row, Truth]:
        return self.read_numbers(table, self.settings.target, task_name)

    @override
    def summarise_truths(self, truths: Sequence[Truth]) -> str:
        return f", from {min(truths):g} to {max(truths):g}"

    # Scoring

    @property
    @override
    def score_unit(self) -> str:
        return self.settings.unit

    @override
    def compute_baseline_output(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.array([np.average(targets, weights=weights)])

    @override
    def compute_metrics(
        self,
        targets: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        threshold: Threshold,
        baseline_output: np.ndarray,
    ) -> dict[str, Any]:
        errors = outputs[:, 0] - targets
        case_values = [np.abs(errors), errors, errors**2, np.abs(baseline_output - targets)]
        mae, mean_error, mse, baseline_mae = np.average(case_values, axis=1, weights=weights)
        metrics = {"mae": mae, "mean_error": mean_error, "mse": mse, "rmse": np.sqrt(mse), "mae_of_mean": baseline_mae}
        if np.ptp(targets) > 0:
            covariance = np.cov(targets, outputs[:, 0], aweights=weights, ddof=0)
            metrics["r2"] = 1 - mse / covariance[0, 0]
            if np.ptp(outputs) > 0:
                metrics["pearson"] = covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])
        return metrics

    @override
    def compute_case_scores(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.abs(outputs[:, 0] - targets)

    @override
    def compute_details(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> dict[str, Any]:
        return {"bias": np.average(outputs[:, 0] - targets, weights=weights)}

    @override
    def compute_default_margin(self, best_score: float) -> float:
        return 0.05 * best_score

    @override
    def compute_error_tolerance(self, error: float) -> float:
        return error / 4

    # Predicting

    @property
    @override
    def prediction_columns(self) -> list[str]:
        columns = ["low", "high"]
        if self.settings.train_on:
            columns += ["gap", "corrected_gap"]
        return columns

    @override
    def fit_calibration(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        subject_count = weights.sum()
        conformal_quantile = min(1, INTERVAL_COVERAGE * (1 + 1 / subject_count))
        absolute_errors = np.abs(outputs[:, 0] - targets)
        half_width = np.quantile(absolute_errors, conformal_quantile, method="inverted_cdf", weights=weights)
        calibration = {"reach": float(half_width)}
        if self.settings.train_on:
            calibration |= fit_age_bias(outputs[:, 0], targets, weights)
        return calibration

    @override
    def format_prediction(
        self, outputs: np.ndarray, threshold: float | None, calibration: Calibration | None, distance_ratio: float
    ) -> dict[str, Any]:
        """Build a row with the prediction and its interval, which is widened by `distance_ratio`.

        If `calibration` is None, the row has no interval.
        """
        prediction = float(outputs[0, 0])
        if calibration is None:  # a model of format 2
            return {"prediction": prediction}
        half_width = distance_ratio * calibration["reach"]
        return {"prediction": prediction, "low": prediction - half_width, "high": prediction + half_width}

    @override
    def compute_gaps(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration | None
    ) -> dict[str, list[Any]]:
        predictions = outputs[:, 0]
        corrected_gaps = [None] * len(targets)
        if calibration and "slope" in calibration:
            # Dividing by the slope keeps the target's unit. The plain residual would shrink every gap by the slope.
            corrected_predictions = (predictions - calibration["intercept"]) / calibration["slope"]
            corrected_gaps = (corrected_predictions - targets).tolist()
        return {"gap": (predictions - targets).tolist(), "corrected_gap": corrected_gaps}

    @override
    def recentre_calibration(
        self, calibration: Calibration | None, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Calibration | None:
        if not calibration or "slope" not in calibration:
            return calibration
        intercept = np.average(outputs[:, 0] - calibration["slope"] * targets, weights=weights)
        return calibration | {"intercept": intercept}

    @override
    def fit_offset(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> np.ndarray:
        return np.average(targets[:, None] - outputs, axis=0, weights=weights)

    @override
    def apply_offset(self, outputs: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return outputs + offset

    @property
    @override
    def wording(self) -> TaskWording:
        shift = ABSOLUTE_SHIFT_WORDING
        if self.score_unit:
            shift += f" ({self.score_unit})"
        methods = ""
        if self.settings.train_on:
            conditions = [f"{column} was {' or '.join(values)}" for column, values in self.settings.train_on.items()]
            methods = f"Models were fitted and scored on the controls, whose {join_with_and(conditions)}."
        return TaskWording(
            baseline="guessing the training mean",
            bias="the mean of the predicted minus the true value",
            shift=shift,
            linear_probe="a ridge regression",
            methods=methods,
        )


def fit_age_bias(predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    """Regress held-out predictions on the targets, which measures their regression to the mean.

    Parameters
    ----------
    predictions, targets : ndarray of shape (n_cases,)
        The held-out controls.
    weights : ndarray of shape (n_cases,)
        Each subject's weights must sum to one.

    Returns
    -------
    dict
        The line's "intercept" and "slope", and "scale_error", the slope's relative standard error. Empty if the slope
        is not positive, if its relative standard error exceeds `MAX_SLOPE_RELATIVE_ERROR`, if the correlation is below
        `MIN_CORRELATION`, or if there are at most two subjects.
    """
    covariance_matrix = np.cov(targets, predictions, aweights=weights, ddof=0)
    target_variance = covariance_matrix[0, 0]
    prediction_variance = covariance_matrix[1, 1]
    covariance = covariance_matrix[0, 1]
    subject_count = weights.sum()
    if np.ptp(targets) == 0 or covariance <= 0 or subject_count <= 2:
        return {}

    slope = covariance / target_variance
    intercept = np.average(predictions - slope * targets, weights=weights)
    unexplained_ratio = max(target_variance * prediction_variance / covariance**2 - 1, 0)
    relative_error = np.sqrt(unexplained_ratio / (subject_count - 2))
    is_weakly_correlated = covariance < MIN_CORRELATION * np.sqrt(target_variance * prediction_variance)
    if relative_error > MAX_SLOPE_RELATIVE_ERROR or is_weakly_correlated:
        return {}
    return {"intercept": intercept, "slope": slope, "scale_error": relative_error}
