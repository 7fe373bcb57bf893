"""The optional abilities of a task, as abstract subclasses of `Task`.

A kind of task inherits from each ability that it has, and a stage that needs one tests for it with `isinstance`. The
terms case, truth, targets, outputs, weights and threshold are defined in `brainsweep.tasks.base`.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from brainsweep.tasks.base import Task, Threshold, Truth

if TYPE_CHECKING:
    from brainsweep.estimators.families import Family

# The parameters that `CalibratedTask.fit_calibration` returns. They are stored in model.json.
Calibration = dict[str, Any]


class RankAssociation(NamedTuple):
    """How well a model's outputs rank the cases.

    Attributes
    ----------
    value
        A rank correlation between outputs and targets, in [-1, 1].
    standard_error
        The standard error of `value` under the null hypothesis of no association.
    """

    value: float
    standard_error: float


class LabelledCase(Protocol):
    """The attributes of a planned case that a task reads or updates."""

    subject: str
    truth: Truth


class ScanLevelTask(Task):
    """A task with one target per case, rather than per voxel, so that probes can be fitted to it.

    The defaults suit one continuous output.
    """

    @property
    def family(self) -> "Family":
        """The loss and link function of the task's probes."""
        from brainsweep.estimators.families import GaussianFamily

        return GaussianFamily()

    def format_prediction(
        self, outputs: np.ndarray, threshold: float | None, calibration: Calibration | None, distance_ratio: float
    ) -> dict[str, Any]:
        """Build the row that `brainsweep predict` writes for one case.

        Parameters
        ----------
        outputs : ndarray of shape (1, n_outputs)
            The mean outputs of the folds' models.
        threshold
            The mean threshold of those models.
        calibration
            The model's stored calibration, if it has one.
        distance_ratio
            The case's distance from the training cohort, relative to that of held-out subjects. At least 1.

        Returns
        -------
        dict
            The values of "prediction" and of `prediction_columns`.
        """
        return {"prediction": float(outputs[0, 0])}

    def compute_rank_association(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray
    ) -> RankAssociation:
        """Measure how well the outputs rank the cases. The default is Spearman's correlation.

        Parameters
        ----------
        targets, outputs
            The scored cases.
        weights : ndarray of shape (n_cases,)
            Each subject's weights must sum to one.

        Returns
        -------
        RankAssociation
        """
        from scipy.stats import spearmanr

        standard_error = weights.sum() ** -0.5
        if np.ptp(targets) > 0 and np.ptp(outputs) > 0:
            return RankAssociation(spearmanr(targets, outputs[:, 0]).statistic, standard_error)
        return RankAssociation(0.0, standard_error)

    def compute_prediction_shifts(
        self,
        original_outputs: np.ndarray,
        perturbed_outputs: np.ndarray,
        held_out_outputs: np.ndarray,
        threshold: float | None,
    ) -> np.ndarray:
        """Measure how far a perturbation of the scans moves each case's prediction.

        Parameters
        ----------
        original_outputs, perturbed_outputs : ndarray of shape (n_cases, n_outputs)
            One model's outputs for the same cases, without and with the perturbation.
        held_out_outputs : ndarray of shape (n_held_out, n_outputs)
            That model's outputs for all the cases that it held out.
        threshold
            That model's threshold.

        Returns
        -------
        ndarray of shape (n_cases,)
            The shifts, in the unit of `compute_error`.
        """
        return np.abs(perturbed_outputs - original_outputs)[:, 0]


class CalibratedTask(ScanLevelTask):
    """A task whose predictions are calibrated on the held-out outputs."""

    @abstractmethod
    def fit_calibration(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        """Fit the parameters that `format_prediction` needs.

        Parameters
        ----------
        outputs, targets
            The held-out cases of all folds.
        weights : ndarray of shape (n_cases,)
            Each subject's weights must sum to one.

        Returns
        -------
        Calibration
            Values that can be serialised as JSON.
        """


class AdaptableTask(ScanLevelTask):
    """A task whose models can be adapted to a new scanner by a constant offset."""

    @abstractmethod
    def fit_offset(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> np.ndarray:
        """Estimate the offset that corrects a model's outputs for one scanner.

        Parameters
        ----------
        targets, outputs, weights
            Labelled cases from that scanner.
        threshold
            The model's threshold, which must be the same for all cases.

        Returns
        -------
        ndarray of shape (n_outputs,)
            The argument for `apply_offset`.

        Raises
        ------
        UserError
            If the cases do not determine the offset.
        """

    @abstractmethod
    def apply_offset(self, outputs: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Correct outputs by an offset.

        Parameters
        ----------
        outputs : ndarray of shape (n_cases, n_outputs)
            The outputs of the unadapted model.
        offset : ndarray of shape (n_outputs,)
            The result of `fit_offset`.

        Returns
        -------
        ndarray of shape (n_cases, n_outputs)
        """


class GapTask(CalibratedTask):
    """A task that can be fitted on controls alone, and then gives every case a gap, as in brain age studies."""

    @abstractmethod
    def compute_gaps(
        self, outputs: np.ndarray, targets: np.ndarray, calibration: Calibration | None
    ) -> dict[str, list[Any]]:
        """Compute each case's difference between prediction and target.

        Parameters
        ----------
        outputs, targets
            The cases, which need not be controls.
        calibration
            The result of `fit_calibration` on controls.

        Returns
        -------
        dict
            The columns "gap" and "corrected_gap", in the target's unit. The latter is corrected for regression to the
            mean, and holds None if the calibration could not estimate that.
        """

    @abstractmethod
    def recentre_calibration(
        self, calibration: Calibration | None, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Calibration | None:
        """Adjust a calibration so that the mean corrected gap of a new scanner's controls is zero.

        Parameters
        ----------
        calibration
            The calibration from the training cohort.
        outputs, targets, weights
            The controls from the new scanner, with the offset already applied to `outputs`.

        Returns
        -------
        Calibration or None
            The adjusted calibration, or `calibration` itself if it has no gap correction.
        """


class CategoricalTask(CalibratedTask):
    """A task whose target is one of several classes, with one output per class."""

    @abstractmethod
    def map_to_class(self, truth: Truth) -> Truth | None:
        """Return the class that the settings assign to a table's value, or None if they assign none.

        If the settings have no `classes`, every value is its own class, and `truth` is returned unchanged.
        """

    @abstractmethod
    def is_in_other_class(self, truth: Truth) -> bool:
        """Return whether a table's value belongs to the class that takes all unlisted values."""

    @abstractmethod
    def resolve_classes(
        self, task_name: str, cases_by_cohort: Mapping[str, Sequence[LabelledCase]], values: Iterable[Truth]
    ) -> list[str]:
        """Determine the classes from the data, and set each case's `truth` to its class's canonical spelling.

        Parameters
        ----------
        task_name
            The name of the task, for error messages.
        cases_by_cohort
            The cases of each cohort, with the training cohort first. They are modified in place.
        values
            The values of the target column in all rows of those cohorts.

        Returns
        -------
        list of str
            The class names in the order of the outputs.

        Raises
        ------
        UserError
            If the settings and the data disagree, or a class looks like a code for a missing value.
        """

    @abstractmethod
    def compute_probabilities(self, outputs: np.ndarray, calibration: Calibration) -> np.ndarray:
        """Convert class-balanced scores to probabilities at the training cohort's prevalence.

        Parameters
        ----------
        outputs : ndarray of shape (n_cases, n_classes)
            The scores.
        calibration
            The result of `fit_calibration`.

        Returns
        -------
        ndarray of shape (n_cases, n_classes)
        """

    @property
    def scored_class_indices(self) -> list[int]:
        """The classes that metrics are averaged over: the positive one of two, and otherwise all."""
        class_count = len(self.class_names)
        return [1] if class_count == 2 else list(range(class_count))
