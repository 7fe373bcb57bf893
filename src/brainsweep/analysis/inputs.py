"""Define the stored results as the analysis takes them, once they have been loaded.

A `TaskResults` holds a `CohortResults` for each of the task's cohorts. That holds the cohort's cases and folds, as a
`TaskCohort`, and a `MethodResult` for each method and level. A `Configuration` is one probe of a `MethodResult`.

A *case* is one visit that a task predicts. The *training cohort* is cross-validated, and an *external cohort* is
predicted by every fold's model.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.scored_cases import MIN_UNIT_COUNT, Predictions, ScoredCases
from brainsweep.cohorts.plan import CONFOUND_PROBE, Case
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tasks.base import Task

FEW_SHOT_PROBE = "fewshot"

TableRow = dict[str, Any]  # column → value


@dataclass(frozen=True, eq=False)
class Fold:
    """One fold's model, and the cases of one cohort that the model predicts.

    Attributes
    ----------
    index
        The fold's number, counted on through the repeats of the cross-validation.
    cv_repeat, index_in_repeat
        The repeat, and the fold's number within that repeat.
    training_case_count
        Number of cases that the model was fitted on.
    test_cases
        The cases that the model is scored on: those held out, or all of an external cohort.
    predicted_cases
        The test cases, followed by those outside `train_on`, which are predicted and not scored.
    baseline_output : ndarray of shape (output_count,)
        The output of a model with no features, fitted on the same training cases.
    """

    index: int
    cv_repeat: int
    index_in_repeat: int
    training_case_count: int
    test_cases: list[Case]
    predicted_cases: list[Case]
    baseline_output: np.ndarray

    @property
    def key_columns(self) -> dict[str, int]:
        """The columns that identify the fold in a table."""
        return {"cv_repeat": self.cv_repeat, "fold": self.index_in_repeat}


@dataclass(frozen=True, eq=False)
class CaseAttributes:
    """What the cohort's table says about a list of cases. Each field has one row or item per case.

    Attributes
    ----------
    columns
        Every column that varies in the cohort, as float or `category`.
    site_columns
        The categorical columns that define the sites. There are none if the cohort is one site.
    sites
        A code for each combination of the site columns.
    clusters
        A code for each family, or else for each subject.
    """

    columns: pd.DataFrame
    site_columns: pd.DataFrame
    sites: list[int]
    clusters: list[int]

    def select_columns(self, names: Iterable[str]) -> pd.DataFrame:
        """Return a copy of the columns that a study calls `names`, omitting any that is constant or absent."""
        keys = dict.fromkeys(map(normalise_column_name, names))
        return self.columns[[key for key in keys if key in self.columns]].copy()


@dataclass(frozen=True, eq=False)
class TaskCohort:
    """One task's cases and folds in one cohort.

    Attributes
    ----------
    task_name, task
        The task's name in the study, and the task with its classes resolved.
    name
        The cohort's name.
    is_external
        False for the training cohort.
    cases
        The cases that can be scored. With `train_on`, these are the controls.
    unscored_cases
        The cases outside `train_on`.
    folds
        All repeats' folds for the training cohort, and the first repeat's for an external one.
    split_groups
        Each training-cohort subject's value of `split_by`. Empty if the split is by subject.
    scored_attributes
        The attributes of the cases that `list_scored_cases_by_fold` gives.
    visit_attributes
        The attributes of `cases` and then `unscored_cases`. None for a task without `train_on`.
    first_visit_columns
        The table's columns for the cases that `list_first_visits` gives.
    unharmonised_fold_counts
        By each case's first scan, the number of folds whose model predicted the case without harmonising it.
    """

    task_name: str
    task: Task
    name: str
    is_external: bool
    cases: list[Case]
    unscored_cases: list[Case]
    folds: list[Fold]
    split_groups: Mapping[str, str]
    scored_attributes: CaseAttributes
    visit_attributes: CaseAttributes | None
    first_visit_columns: pd.DataFrame
    unharmonised_fold_counts: Counter[str]

    @property
    def saved_folds(self) -> list[Fold]:
        """The folds of the first repeat, whose models are saved and predict new scans."""
        return [fold for fold in self.folds if fold.cv_repeat == 0]

    @cached_property
    def scored_cases(self) -> ScoredCases:
        """The test cases of all folds, each with its site, cluster and sampling unit.

        The sampling unit is the `split_by` group in the training cohort, and the cluster in an external one. It is the
        subject if there are fewer than `MIN_UNIT_COUNT` of those. An external cohort's cases are listed only once.
        """
        pairs = list_scored_cases_by_fold(self.folds, is_external=self.is_external)
        table = pd.DataFrame(fold.key_columns | {"subject": case.subject} for fold, case in pairs)
        table["site"] = self.scored_attributes.sites
        table["cluster"] = self.scored_attributes.clusters
        if self.is_external:
            groups = table.cluster
        else:
            groups = table.subject.map(lambda subject: self.split_groups.get(subject, subject))
        table["unit"] = pd.factorize(table.subject if groups.nunique() < MIN_UNIT_COUNT else groups)[0]
        return ScoredCases(self.task, table, self.encode_targets([case for _, case in pairs]))

    def encode_targets(self, cases: Sequence[Case]) -> np.ndarray:
        """Encode the true values of `cases` as the task's metrics take them."""
        return self.task.encode_targets([case.truth for case in cases])


class ModelOutputs(NamedTuple):
    """The outputs of one model on one fold.

    Attributes
    ----------
    test_outputs : ndarray of shape (test_case_count, output_count)
        For the fold's `test_cases`.
    predicted_outputs : ndarray of shape (predicted_case_count, output_count)
        For the fold's `predicted_cases`.
    threshold
        The decision threshold of a binary classifier.
    variant_columns
        The `shots` and `repeat` of a few-shot model. Empty for any other.
    """

    test_outputs: np.ndarray
    predicted_outputs: np.ndarray
    threshold: float | None
    variant_columns: dict[str, int]


class SimulatedOutputs(NamedTuple):
    """The outputs of one fold's model on copies of held-out scans, each with one simulated change of scanner.

    Attributes
    ----------
    outputs : ndarray of shape (copy_count, output_count)
        The model's outputs.
    changes
        The kind of change in each copy.
    original_scans
        The scan that each copy was made from.
    """

    outputs: np.ndarray
    changes: list[str]
    original_scans: list[str]


class SavedModelInputs(NamedTuple):
    """What `brainsweep predict` needs in order to apply a saved model.

    Attributes
    ----------
    modalities
        The scans of each visit, in order. Empty if the model reads no image.
    columns
        The table columns that the model reads.
    writes_masks
        Whether the model segments, and so needs an output directory.
    calls_user_code
        Whether the model names a function to call, and so needs `--trust-code`.
    """

    modalities: list[str]
    columns: list[str]
    writes_masks: bool
    calls_user_code: bool


@dataclass(frozen=True, eq=False)
class MethodResult:
    """What the models of one method at one level gave for one task and cohort.

    Attributes
    ----------
    cohort
        The task's cases in the cohort.
    method, level
        Their names in the study.
    extra_columns
        Further columns of the result's rows: `pretrained_on`, and those that the method's settings add.
    outputs
        By probe and fold index, the outputs of each variant. Only the few-shot probe has more than one variant.
    simulated_outputs
        By probe and fold index. None if robustness was not tested.
    metrics
        A row for each probe, fold, variant and metric.
    infeasible_reason
        Why the method could not be fitted, if it could not.
    network_seconds
        The time that a network trained on the labels takes for one scan and fold.
    mask_paths
        For a segmentation, the predicted mask of each tested scan.
    model_inputs
        By probe, what its saved model needs. Empty in an external cohort.
    """

    cohort: TaskCohort
    method: str
    level: str
    extra_columns: TableRow
    outputs: dict[str, dict[int, list[ModelOutputs]]]
    simulated_outputs: dict[str, dict[int, SimulatedOutputs]] | None
    metrics: list[TableRow]
    infeasible_reason: str | None
    network_seconds: float | None
    mask_paths: dict[str, Path]
    model_inputs: dict[str, SavedModelInputs]

    @property
    def key_columns(self) -> TableRow:
        """The columns that identify the result in a table."""
        names = {"task": self.cohort.task_name, "cohort": self.cohort.name, "method": self.method, "level": self.level}
        return names | self.extra_columns


@dataclass(frozen=True)
class Configuration:
    """One method, level and probe, with its outputs for one task and cohort."""

    result: MethodResult
    probe: str

    @property
    def cohort(self) -> TaskCohort:
        """The task's cases in the cohort."""
        return self.result.cohort

    @property
    def key_columns(self) -> TableRow:
        """The columns that identify the configuration in a table."""
        return self.result.key_columns | {"probe": self.probe}

    @property
    def uses_confounds(self) -> bool:
        """Whether the probe reads the task's confounds beside the method's features."""
        return self.probe == CONFOUND_PROBE

    def get_variants(self, fold: Fold) -> list[ModelOutputs]:
        """Return the outputs of every variant of the probe on `fold`."""
        return self.result.outputs[self.probe][fold.index]

    def get_outputs(self, fold: Fold) -> ModelOutputs:
        """Return the outputs on `fold` of a probe that has one variant."""
        return self.get_variants(fold)[0]

    def pool_predictions(self) -> Predictions:
        """Pool the folds: out of fold in the training cohort, and averaged as `predict` does in an external one."""
        fold_outputs = [self.get_outputs(fold) for fold in self.cohort.folds]
        outputs = [model.test_outputs for model in fold_outputs]
        thresholds = [model.threshold for model in fold_outputs if model.threshold is not None]
        if self.cohort.is_external:
            mean_threshold = float(np.mean(thresholds)) if thresholds else None
            return Predictions(self.cohort.scored_cases, np.mean(outputs, axis=0), mean_threshold)
        case_thresholds = np.repeat(thresholds, list(map(len, outputs))) if thresholds else None
        return Predictions(self.cohort.scored_cases, np.concatenate(outputs), case_thresholds)


@dataclass(frozen=True, eq=False)
class CohortResults:
    """The results of every method and level for one task and cohort."""

    cohort: TaskCohort
    results: list[MethodResult]

    @cached_property
    def configurations(self) -> list[Configuration]:
        """The configurations other than the few-shot ones, in the same order in each of the task's cohorts."""
        return [
            Configuration(result, probe)
            for result in self.results
            for probe in result.outputs
            if probe != FEW_SHOT_PROBE
        ]


@dataclass(frozen=True, eq=False)
class TaskResults:
    """The results of one task in all its cohorts.

    Attributes
    ----------
    name, task
        The task's name in the study, and the task with its classes resolved.
    held_out
        The cross-validation in the training cohort.
    external
        One item for each external cohort.
    permutation_scores : list of ndarray of shape (1 + permutation_count,)
        For each configuration in the permutation test, its score on the true labels and then on the permuted ones.
    """

    name: str
    task: Task
    held_out: CohortResults
    external: list[CohortResults]
    permutation_scores: list[np.ndarray]

    @property
    def all_cohorts(self) -> list[CohortResults]:
        """The training cohort's results, and then the external cohorts'."""
        return [self.held_out, *self.external]


def list_scored_cases_by_fold(folds: Sequence[Fold], *, is_external: bool) -> list[tuple[Fold, Case]]:
    """List each fold's test cases. Every fold tests the whole of an external cohort, so only its first is listed."""
    scored_folds = folds[:1] if is_external else folds
    return [(fold, case) for fold in scored_folds for case in fold.test_cases]


def list_first_visits(cases: Sequence[Case]) -> list[Case]:
    """List each subject's first case, with the subjects in reverse order."""
    return list({case.subject: case for case in reversed(cases)}.values())
