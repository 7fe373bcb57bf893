"""A task's cases in one cohort, divided by fold.

A case is one visit that a task predicts. Folds are numbered consecutively through the repeats of the cross-validation.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from brainsweep.cohorts.plan import Case, Plan
from brainsweep.cohorts.simulated import list_simulated_cases
from brainsweep.cohorts.splits import validate_folds
from brainsweep.execution.readers.manifests import list_usable_cases, read_scan_records, require_distinct_scans
from brainsweep.utils import paths
from brainsweep.utils.folds import compute_subject_weights


class TaskDataset:
    """The cases that a task's models are fitted on, and those that they score in one cohort.

    Parameters
    ----------
    plan
        The run's plan.
    task_name
        The task's name in the study.
    source
        The cohort to score: an external or a simulated one. By default, the training cohort.

    Attributes
    ----------
    task : Task
        The task, with its resolved classes.
    training_cohort : str
        The name of the cross-validated cohort.
    training_cohort_plan : CohortPlan
        That cohort's scans and folds.
    label_cohort : str
        The cohort whose table has the labels: `source`, or the training cohort if `source` is simulated from it.
    is_simulated, is_external : bool
        Whether `source` is a simulated cohort, and whether it is an external one.
    folds : range
        The folds whose models score `source`. Only the training cohort is scored in every repeat.
    saved_folds : range
        The folds that an exported model contains: those of the first repeat.
    cases : list of Case
        The cases of `source` that are scored.
    unscored_cases : list of Case
        The cases of `source` outside the task's `train_on`, which are predicted but neither fitted nor scored.
    """

    def __init__(self, plan: Plan, task_name: str, source: str | None = None) -> None:
        self.plan = plan
        self.task_name = task_name
        self.task = plan.get_task(task_name)
        self.training_cohort = self.task.settings.cohort
        self.training_cohort_plan = plan.cohorts[self.training_cohort]

        self.source = source or self.training_cohort
        self.is_simulated = bool(plan.cohorts[self.source].simulated_from)
        self.label_cohort = self.training_cohort if self.is_simulated else self.source
        self.is_external = self.label_cohort != self.training_cohort

        self.folds = plan.get_test_folds(task_name, include_repeats=self.source == self.training_cohort)
        self.saved_folds = plan.get_test_folds(task_name, include_repeats=False)

        labelled_cases = list_usable_cases(plan, task_name, self.label_cohort)
        # Only a case outside the task's `train_on` has a `group`.
        self.cases = [case for case in labelled_cases if not case.group]
        self.unscored_cases = [case for case in labelled_cases if case.group]
        if self.is_simulated:
            self.cases = list_simulated_cases(plan.cohorts[self.source], self.cases)
            self.unscored_cases = []

        self._test_cases_by_fold: dict[int, list[Case]] = {}
        self._baseline_outputs_by_fold: dict[int, np.ndarray] = {}

    def validate(self, level: str) -> None:
        """Verify that no scan belongs to two subjects, and that the folds suit the task without the failed scans.

        Parameters
        ----------
        level
            The level whose preprocessing manifests are read.

        Raises
        ------
        UserError
            If either check fails.
        """
        records_by_cohort = {}
        for cohort in dict.fromkeys([self.training_cohort, self.label_cohort]):
            available_level = self.plan.cohorts[cohort].get_available_level(level)
            records_by_cohort[cohort] = read_scan_records(self.plan, cohort, available_level)
        require_distinct_scans(self.plan, records_by_cohort)

        if self.source == self.training_cohort:
            cohort_plan = self.training_cohort_plan
            advice = f"Scans that failed left it so: see {paths.QC_PATH}."
            validate_folds(self.task_name, self.task, self.cases, cohort_plan, cohort_plan.fold_count, advice)

    def drop_failed_simulations(self, available_scans: Collection[str]) -> None:
        """Remove each simulated case with a scan that is not in `available_scans`. A real cohort is left unchanged."""
        if self.is_simulated:
            self.cases = [case for case in self.cases if all(scan in available_scans for scan in case.scans)]
            self._test_cases_by_fold.clear()

    def get_training_cases(self, fold: int) -> list[Case]:
        """Return the cases that the models of `fold` are fitted on.

        They are those of the training cohort, even if `source` is external. If `source` is simulated, they are its
        simulated versions of those cases.
        """
        cases = self.cases
        if self.is_external:
            cases = list_usable_cases(self.plan, self.task_name, self.training_cohort)
        is_held_out = self.training_cohort_plan.is_held_out
        return [case for case in cases if not case.group and not is_held_out(fold, case.subject)]

    def get_test_cases(self, fold: int) -> list[Case]:
        """Return the cases that the models of `fold` are scored on: those held out, or all of an external cohort."""
        if fold not in self._test_cases_by_fold:
            self._test_cases_by_fold[fold] = self._select_unseen_cases(fold, self.cases)
        return self._test_cases_by_fold[fold]

    def get_predicted_cases(self, fold: int) -> list[Case]:
        """Return the test cases of `fold`, followed by the `unscored_cases` of subjects unseen by its models.

        Unscored cases are those outside the task's `train_on`. They get a prediction, but enter no metric.
        """
        return self.get_test_cases(fold) + self._select_unseen_cases(fold, self.unscored_cases)

    def get_baseline_output(self, fold: int) -> np.ndarray:
        """Return the output, of shape (output_count,), of a model without features that is fitted in `fold`."""
        if fold not in self._baseline_outputs_by_fold:
            cases = self.get_training_cases(fold)
            output = self.task.compute_baseline_output(self.get_targets(cases), self.compute_weights(cases))
            self._baseline_outputs_by_fold[fold] = output
        return self._baseline_outputs_by_fold[fold]

    def get_fold_columns(self, fold: int) -> dict[str, int]:
        """Return the values of the columns `cv_repeat` and `fold` that identify `fold` in the report's tables."""
        repeat, fold_in_repeat = divmod(fold, self.training_cohort_plan.fold_count)
        return {"cv_repeat": repeat, "fold": fold_in_repeat}

    def get_original_scan(self, case: Case) -> str:
        """Return the name of a case's first scan, or of the real scan that it was simulated from."""
        first_scan = case.scans[0]
        return self.plan.cohorts[self.source].scans[first_scan].original_scan or first_scan

    def get_targets(self, cases: Sequence[Case]) -> np.ndarray:
        """Return the encoded targets of `cases`, with one row per case."""
        return self.task.encode_targets([case.truth for case in cases])

    def compute_weights(self, cases: Sequence[Case]) -> np.ndarray:
        """Compute one weight per case, such that every subject has the same total weight."""
        return compute_subject_weights([case.subject for case in cases])

    def get_fit_metadata(self, cases: Sequence[Case]) -> dict[str, Any]:
        """Return the `subjects`, `groups` and `strata` of `cases`, which determine an estimator's inner folds."""
        groups = self.training_cohort_plan.groups
        return {
            "subjects": [case.subject for case in cases],
            "groups": {case.subject: groups[case.subject] for case in cases} if groups else {},
            "strata": {case.subject: case.stratum for case in cases},
        }

    def get_label_signature(self, cases: Sequence[Case]) -> object:
        """Return all that a model learns from `cases` besides their features, for the model's cache key."""
        return [[case.truth for case in cases], self.get_fit_metadata(cases)]

    def _select_unseen_cases(self, fold: int, cases: Sequence[Case]) -> list[Case]:
        """Select the cases whose subjects the models of `fold` were not fitted on."""
        if self.is_external:
            return list(cases)
        return [case for case in cases if self.training_cohort_plan.is_held_out(fold, case.subject)]
