"""The interfaces that every kind of task implements.

These terms are used throughout the package:

case
    One visit of one subject, with its scans and its truth.
truth
    A case's label as it is read from the table and stored in the plan: a class name, a number or a path.
targets
    The truths of several cases as an array, with one row per case.
outputs
    A model's values for several cases, of shape (n_cases, n_outputs).
weights
    One weight per case, of shape (n_cases,), such that every subject has the same total.
threshold
    For two classes, the score of the positive class from which a case is assigned to it. Otherwise None.

Optional abilities are in `brainsweep.tasks.capabilities`. Planning imports this package, so its modules import
scikit-learn and scipy only inside the functions that need them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from brainsweep.config.tasks import TaskSettings
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.table import Row, Table
from brainsweep.utils.folds import Strata, compute_strata

Truth = str | float
# Where cases of several folds are pooled, each has its own fold's threshold.
Threshold = float | np.ndarray | None

DEFAULT_MARGIN = 0.02
DEFAULT_ERROR_TOLERANCE = 0.075
ABSOLUTE_SHIFT_WORDING = "mean absolute change of a prediction"


class Metric(NamedTuple):
    """A metric that the report shows.

    Attributes
    ----------
    name
        The key in `Scorer.compute_metrics` and in the output tables.
    label
        The name shown to readers.
    direction
        1 if higher is better, and -1 if lower is better.
    maximum
        The upper bound of the metric, at which confidence intervals are clipped.
    """

    name: str
    label: str
    direction: int = 1
    maximum: float = 1.0

    @property
    def sentence_label(self) -> str:
        """The label as it is written inside a sentence."""
        return decapitalise_label(self.label)


def decapitalise_label(label: str) -> str:
    """Lower-case a metric's label for use in a sentence, only if it starts with "Mean " or "Balanced "."""
    return label.lower() if label.startswith(("Mean ", "Balanced ")) else label


@dataclass(frozen=True, kw_only=True)
class TaskWording:
    """The phrases that the report needs about a task.

    Attributes
    ----------
    baseline
        A noun phrase for the output of `Scorer.compute_baseline_output`, such as "chance".
    bias
        The definition of the "bias" that `Scorer.compute_details` returns. Empty if it returns none.
    shift
        The definition of the mean of `ScanLevelTask.compute_prediction_shifts`.
    linear_probe
        A noun phrase for the model that the linear probe fits, such as "a ridge regression".
    methods
        The sentences that the task adds to the methods text. They must be true of every method and probe.
    """

    baseline: str
    bias: str = ""
    shift: str = ABSOLUTE_SHIFT_WORDING
    linear_probe: str = ""
    methods: str = ""


class TargetReader(ABC):
    """Read a task's truths from a table, and state what the folds need of them.

    Attributes
    ----------
    settings
        The task as the study states it.
    min_training_subjects
        The number of training subjects of each class that the inner cross-validation needs.
    """

    settings: TaskSettings
    min_training_subjects: ClassVar[int] = 4

    @property
    def required_subjects_label(self) -> str:
        """The plural noun phrase, for error messages, for the subjects that every fold needs."""
        return "subjects in `train_on`" if self.settings.controls else "subjects"

    @abstractmethod
    def read_truths(self, table: Table, task_name: str) -> Mapping[Row, Truth]:
        """Read the truth of each row that has one.

        Parameters
        ----------
        table
            A cohort's table.
        task_name
            The name of the task, for error messages.

        Returns
        -------
        Mapping
            The truth by row. Rows without a value are absent.

        Raises
        ------
        UserError
            If a label column is missing, or holds values that cannot be interpreted safely.
        """

    @staticmethod
    def read_numbers(table: Table, column: str, task_name: str) -> dict[Row, float]:
        """Parse `column` of `table` as numbers. An error for a missing column names the task `task_name`."""
        return table.parse_numbers(table.resolve_column(column, f"Task '{task_name}'"))

    def get_listed_values(self, column: str) -> list[str]:
        """Return the cell values that the task expects in `column`, which must be a normalised name.

        By default these are the values that `train_on` lists for the column. A subclass adds its class or event values.
        """
        listed_values = []
        for control_column, values in self.settings.controls.items():
            if normalise_column_name(control_column) == column:
                listed_values += values
        return listed_values

    def encode_targets(self, truths: Sequence[Truth]) -> np.ndarray:
        """Convert truths to the array that models are fitted and scored on, with one row per case."""
        return np.array(truths)

    def get_truth_columns(self, truths: Sequence[Truth]) -> dict[str, Sequence[Any]]:
        """Return the columns of predictions.tsv that show `truths`."""
        return {"truth": truths}

    def summarise_truths(self, truths: Sequence[Truth]) -> str:
        """Return the text that `brainsweep check` appends to a cohort's counts, with its leading punctuation."""
        return ""

    def compute_strata(self, truths: Mapping[str, Truth], fold_count: int) -> Strata:
        """Assign each subject to a stratum, which the folds then balance.

        Parameters
        ----------
        truths
            The truth by subject.
        fold_count
            The number of folds.

        Returns
        -------
        Strata
            The stratum by subject.
        """
        return compute_strata(truths, fold_count)

    def get_fold_class(self, truth: Truth) -> str | None:
        """Return the class that a case counts towards when every fold is checked to hold each class.

        The class is "" for a task without classes, and None for a case that no fold needs.
        """
        return ""


class Scorer(ABC):
    """Score a model's outputs against the targets.

    Attributes
    ----------
    metrics
        The metrics that the report shows. The first ranks the models, and the first two enter the utility.
    paired_unit
        The paper's name for a case, if each case has a score of its own that a paired test can use.
    has_rank_based_metric
        Whether the primary metric depends only on the order of the outputs.
    limiting_subjects_label
        The plural noun phrase for the subjects that `count_limiting_subjects` counts.
    """

    metrics: ClassVar[tuple[Metric, ...]]
    paired_unit: ClassVar[str | None] = None
    has_rank_based_metric: ClassVar[bool] = False
    limiting_subjects_label: ClassVar[str] = "subjects"

    @property
    def primary_metric(self) -> Metric:
        """The metric by which models are ranked."""
        return self.metrics[0]

    @property
    def error_metric(self) -> Metric:
        """The metric that `compute_error` corresponds to."""
        return self.primary_metric

    @property
    def score_unit(self) -> str:
        """The unit of the primary metric. Empty if the metric has none."""
        return ""

    @abstractmethod
    def compute_baseline_output(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the constant output of a model that has no features.

        Parameters
        ----------
        targets, weights
            The training cases.

        Returns
        -------
        ndarray of shape (n_outputs,)
        """

    @abstractmethod
    def compute_case_scores(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute one score per case, whose weighted mean is the primary metric.

        Two models' case scores can be paired, which gives the standard error of their difference.

        Parameters
        ----------
        targets, outputs
            The scored cases.
        weights : ndarray of shape (n_cases,)
            They must sum to one.

        Returns
        -------
        ndarray of shape (n_cases,)
        """

    def compute_metrics(
        self,
        targets: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        threshold: Threshold,
        baseline_output: np.ndarray,
    ) -> dict[str, Any]:
        """Compute every metric that is defined for these cases.

        Parameters
        ----------
        targets, outputs, weights, threshold
            The scored cases.
        baseline_output : ndarray of shape (n_outputs,)
            The result of `compute_baseline_output` on the training cases.

        Returns
        -------
        dict
            The value by metric name. An undefined metric, such as the AUROC of one class, is absent.
        """
        return {self.primary_metric.name: self._compute_mean_case_score(targets, outputs, weights)}

    def compute_error(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> float:
        """Compute the error of the predictions that `brainsweep predict` would give.

        Parameters
        ----------
        targets, outputs, weights, threshold
            The scored cases.

        Returns
        -------
        float
            The value of `error_metric` if lower is better, and otherwise one minus that value. It has the unit of
            `ScanLevelTask.compute_prediction_shifts`.
        """
        score = self._compute_mean_case_score(targets, outputs, weights)
        return score if self.primary_metric.direction < 0 else 1 - score

    def compute_details(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> dict[str, Any]:
        """Compute the columns that describe a cohort or a subgroup besides its score, such as "bias" and "counts".

        Parameters
        ----------
        targets, outputs, weights, threshold
            The cases of the cohort or subgroup.

        Returns
        -------
        dict
            The value by column name.
        """
        return {}

    def count_limiting_subjects(self, targets: np.ndarray, subjects: np.ndarray) -> int:
        """Count the subjects in the smallest group that the primary metric needs, such as the rarest class.

        Parameters
        ----------
        targets
            The scored cases.
        subjects : ndarray of shape (n_cases,)
            The subject of each case.

        Returns
        -------
        int
            Zero if the metric is undefined for these cases.
        """
        return len(set(subjects))

    def compute_min_standard_error(self, limiting_subject_count: int) -> float:
        """Compute a lower bound on the primary metric's standard error, from `count_limiting_subjects`."""
        return 0.0

    def compute_default_margin(self, best_score: float) -> float:
        """Compute how much worse than `best_score` a recommended model may be, if the study sets no `margin`."""
        return DEFAULT_MARGIN

    def compute_error_tolerance(self, error: float) -> float:
        """Compute the increase over the training cohort's `error` that is negligible in another cohort."""
        return DEFAULT_ERROR_TOLERANCE

    def compute_max_error(self, error: float) -> float:
        """Compute the greatest error in another cohort that counts as near the training cohort's `error`."""
        return error + 2 * self.compute_error_tolerance(error)

    def _compute_mean_case_score(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
        """Compute the primary metric as the weighted mean of the case scores."""
        case_scores = self.compute_case_scores(targets, outputs, weights / weights.sum())
        return float(np.average(case_scores, weights=weights))


class Task(TargetReader, Scorer):
    """One target to predict. Create it with `brainsweep.tasks.factory.create_task`.

    Parameters
    ----------
    settings
        The task as the study states it.
    class_names
        The classes that planning resolved. Only a `CategoricalTask` uses them.

    Attributes
    ----------
    class_names
        The classes in the order of the outputs. Of two, the positive one is last. Empty for a task without classes.
    """

    def __init__(self, settings: TaskSettings, class_names: Sequence[str] = ()) -> None:
        self.settings = settings
        self.class_names: list[str] = []

    @property
    @abstractmethod
    def wording(self) -> TaskWording:
        """The phrases that the report uses for the task."""

    @property
    def prediction_columns(self) -> list[str]:
        """The columns that `brainsweep predict` writes for this task, in addition to those of every model."""
        return []

    def get_model_parameters(self) -> dict[str, Any]:
        """Return the settings that the task's models depend on. The dictionary is part of their cache keys."""
        parameters = self.settings.model_dump(exclude=self.settings.cache_key_exclusions)
        return parameters | {"classes": list(self.class_names)}

    def get_output_columns(self, outputs: np.ndarray, threshold: float | None) -> dict[str, list[Any]]:
        """Return the columns of predictions.tsv that show one fold's outputs.

        Parameters
        ----------
        outputs : ndarray of shape (n_cases, n_outputs)
            The outputs of one fold's model.
        threshold
            That model's threshold.

        Returns
        -------
        dict
            One value per case, by column name.
        """
        return {"prediction": outputs[:, 0].tolist()}
