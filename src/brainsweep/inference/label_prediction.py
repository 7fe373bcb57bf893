"""The prediction of a class, a value or a risk for one preprocessed visit, as the mean of a saved model's folds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from brainsweep.config.probes import HEAD_PROBE
from brainsweep.estimators.probe import average_final_variants
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.fold_model import FoldPrediction
from brainsweep.inference.fold_predictors import FoldPredictor, NetworkPredictor, ProbePredictor
from brainsweep.inference.outcomes import VisitPrediction
from brainsweep.inference.visit_preprocessing import PreprocessedVisit
from brainsweep.inference.visits import Visit
from brainsweep.methods.artefacts import Artefacts
from brainsweep.tables.cells import normalise_label
from brainsweep.tasks.capabilities import AdaptableTask, GapTask, ScanLevelTask
from brainsweep.utils.errors import ScanError, UserError
from brainsweep.utils.store import Arrays
from brainsweep.utils.text import format_truncated_list

# A visit is flagged if its distance from the training subjects exceeds the usual distance by this factor.
MAX_USUAL_DISTANCE_RATIO = 1.1
DISTANCE_WARNING = (
    "it is unlike those that the model was fitted on, as another scanner's scans can be: see `brainsweep adapt`"
)


class FoldAverage(NamedTuple):
    """The mean over a model's folds for one visit, before any offset from `adapt`.

    Attributes
    ----------
    outputs : ndarray of shape (1, n_outputs)
        The class scores or the value.
    threshold
        The threshold on the positive class's score, or None unless the task has two classes.
    distances
        The visit's distance from the training subjects, in each block of features.
    """

    outputs: np.ndarray
    threshold: float | None
    distances: list[float]


class LabelPredictor:
    """The folds of a model that predicts one label per visit.

    Parameters
    ----------
    description
        The model's description.
    task
        The model's task.
    fold_arrays
        The fitted arrays of each fold.
    """

    def __init__(self, description: ModelDescription, task: ScanLevelTask, fold_arrays: Sequence[Arrays]) -> None:
        self._description = description
        self._task = task
        self._fold_arrays = fold_arrays
        predictor_class = NetworkPredictor if description.probe == HEAD_PROBE else ProbePredictor
        self._fold_predictor: FoldPredictor = predictor_class(description, task, fold_arrays)

    def predict_folds(self, visit: PreprocessedVisit) -> list[FoldPrediction]:
        """Return each fold's prediction for `visit`."""
        return self._fold_predictor.predict(visit)

    def average_folds(self, visit: PreprocessedVisit) -> FoldAverage:
        """Average the folds' predictions for one visit.

        Parameters
        ----------
        visit
            The result of `preprocess_visit`.

        Returns
        -------
        FoldAverage

        Raises
        ------
        ScanError
            If a fold's output is not finite.
        UserError
            If a few-shot probe could not be fitted with any number of shots.
        """
        predictions = self.predict_folds(visit)
        if any(len(prediction.outputs) == 0 for prediction in predictions):
            raise UserError("This few-shot model had too few subjects for any number of shots.")
        fold_outputs = []
        fold_thresholds = []
        for arrays, prediction in zip(self._fold_arrays, predictions, strict=True):
            outputs, threshold = average_final_variants(arrays, prediction.outputs)
            fold_outputs.append(outputs)
            if threshold is not None:
                fold_thresholds.append(threshold)
        if not np.isfinite(np.stack(fold_outputs)).all():
            raise ScanError("the model's output is not finite")

        has_threshold = len(fold_thresholds) == len(predictions)
        mean_distances = np.mean([prediction.distances for prediction in predictions], axis=0)
        return FoldAverage(
            outputs=np.mean(fold_outputs, axis=0),
            threshold=float(np.mean(fold_thresholds)) if has_threshold else None,
            distances=mean_distances[:, 0].tolist(),
        )

    def predict(self, preprocessed_visit: PreprocessedVisit) -> VisitPrediction:
        """Predict one visit's label, with any offset, calibration and gaps.

        A *gap* is the difference between prediction and target, as in brain age. It is given only if the visit has a
        value of the target.
        """
        description = self._description
        task = self._task
        visit = preprocessed_visit.visit
        average = self.average_folds(preprocessed_visit)
        outputs = average.outputs
        if description.offset is not None and isinstance(task, AdaptableTask):
            outputs = task.apply_offset(outputs, np.array(description.offset))

        warnings = self._describe_unadapted_sites(visit)
        distance_ratio = _compute_distance_ratio(average.distances, description.usual_distances)
        if distance_ratio > MAX_USUAL_DISTANCE_RATIO:
            warnings.append(DISTANCE_WARNING)

        values = task.format_prediction(outputs, average.threshold, description.calibration, distance_ratio)
        true_target = visit.values.get(description.target.column) if description.target else None
        if true_target is not None and isinstance(task, GapTask):
            gaps = task.compute_gaps(outputs, np.array([true_target]), description.calibration)
            values |= {column: column_values[0] for column, column_values in gaps.items()}
        is_like_training_scans = has_usual_scan_features(description, average.distances)
        return VisitPrediction(values, warnings, outputs[0], average.threshold, is_like_training_scans)

    def _describe_unadapted_sites(self, visit: Visit) -> list[str]:
        """Return a warning for each site column in which `visit` differs from the sites that the offset is for."""
        warnings = []
        for column, sites in self._description.adapted_sites.items():
            site = visit.values[column]
            if site is not None and normalise_label(str(site)) not in sites:
                warnings.append(f"the model's offset is for the {column} {format_truncated_list(sites)}")
        return warnings


def get_scan_distance_limits(description: ModelDescription) -> dict[int, float]:
    """Return the distance beyond which a visit is flagged, for each block of scan features that has one, by index."""
    blocks = zip(description.blocks, description.usual_distances, strict=False)
    return {
        index: MAX_USUAL_DISTANCE_RATIO * usual_distance
        for index, (block, usual_distance) in enumerate(blocks)
        if isinstance(block, Artefacts) and usual_distance
    }


def has_usual_scan_features(description: ModelDescription, distances: Sequence[float]) -> bool:
    """Return whether the model has limits for its scan features, and a visit's `distances` are within all of them."""
    limits = get_scan_distance_limits(description)
    return bool(limits) and all(distances[index] <= limit for index, limit in limits.items())


def _compute_distance_ratio(distances: Sequence[float], usual_distances: Sequence[float]) -> float:
    """Return the greatest ratio of a block's distance to its usual distance, and at least 1.

    Blocks whose usual distance is zero are skipped.
    """
    ratios = [
        distance / usual_distance
        for distance, usual_distance in zip(distances, usual_distances, strict=True)
        if usual_distance
    ]
    return max([1.0, *ratios])
