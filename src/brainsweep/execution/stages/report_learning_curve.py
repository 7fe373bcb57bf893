"""Fit a recommended probe again on subsets of each fold's training subjects, for the learning curve.

The report's job does this, because only it knows which configuration is recommended. The features are the stored ones,
and each model is scored on its fold's usual held-out cases.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from brainsweep.analysis.inputs import Configuration
from brainsweep.analysis.sample_size import SubsetOutputs
from brainsweep.cohorts.plan import Case, Plan
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.models import FitProbes
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.stages.probes import ProbeFitter
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.folds import assign_folds

PART_COUNT = 4  # the subsets are the first one, two and three parts of the training subjects
MIN_SUBSET_SUBJECTS = 10
MIN_SUBSET_CLASS_SUBJECTS = 4  # in each class, or with an event

FoldSubsets = dict[int, list[Case]]  # fold → the cases to fit on


def get_or_compute_subset_outputs(plan: Plan, configuration: Configuration) -> list[SubsetOutputs]:
    """Return a configuration's held-out outputs for each size of subset, and cache them.

    Parameters
    ----------
    plan
        The resolved study.
    configuration
        A task's recommended configuration, in the training cohort.

    Returns
    -------
    list of SubsetOutputs
        Smallest first, without any size that some fold cannot fit. Empty for a network that trains on the labels.
    """
    task_name = configuration.cohort.task_name
    result = configuration.result
    probe = configuration.probe
    if plan.is_trained_on_labels(task_name, result.method):
        return []
    subsets = list_training_subsets(TaskDataset(plan, task_name))
    if not subsets:
        return []

    job = FitProbes(plan, task_name, result.method, result.level)
    fitter = ProbeFitter(job)
    fit_signatures = [fitter.get_fit_signature(probe, fold) for fold in fitter.dataset.folds]
    subset_scans = [[[case.scans for case in cases] for cases in subset.values()] for subset in subsets]
    path = store.get_or_compute(
        paths.get_learning_curve_path(task_name, result.method, result.level, probe),
        job.compute_cache_key(probe, fit_signatures, subset_scans),
        partial(_cross_validate_subsets, fitter, probe, subsets),
    )
    arrays = store.load_arrays(path)
    return list(map(SubsetOutputs, arrays["subject_counts"].tolist(), arrays["outputs"]))


def list_training_subsets(dataset: TaskDataset) -> list[FoldSubsets]:
    """Draw nested subsets of each fold's training subjects, stratified by the target.

    Parameters
    ----------
    dataset
        A task in its training cohort.

    Returns
    -------
    list of dict
        For each size, smallest first, each fold's cases. A subject comes with all its visits. A size is omitted if it
        leaves any fold too few subjects.
    """
    subsets: list[FoldSubsets] = [{} for _ in range(PART_COUNT - 1)]
    for fold in dataset.folds:
        cases = dataset.get_training_cases(fold)
        first_truths = {case.subject: case.truth for case in reversed(cases)}
        strata = dataset.task.compute_strata(first_truths, PART_COUNT)
        parts = assign_folds(first_truths, [strata], PART_COUNT, dataset.plan.study.seed + fold)
        for last_part, subset in enumerate(subsets):
            subset[fold] = [case for case in cases if parts[case.subject] <= last_part]
    return [subset for subset in subsets if all(_is_large_enough(dataset, cases) for cases in subset.values())]


def _is_large_enough(dataset: TaskDataset, cases: Sequence[Case]) -> bool:
    """Return whether `cases` have enough subjects, in all and in each class, to tune and fit a probe."""
    task = dataset.task
    subject_classes = {(case.subject, task.get_fold_class(case.truth)) for case in cases}
    class_counts = Counter(class_name for _, class_name in subject_classes)
    smallest_count = min(class_counts[class_name] for class_name in task.class_names or [""])
    return _count_subjects(cases) >= MIN_SUBSET_SUBJECTS and smallest_count >= MIN_SUBSET_CLASS_SUBJECTS


def _cross_validate_subsets(
    fitter: ProbeFitter, probe: str, subsets: Sequence[FoldSubsets]
) -> tuple[store.Arrays, dict[str, Any]]:
    """Return the arrays `subject_counts` and `outputs`, with an item for each usable subset, and no metadata."""
    outputs_by_subset: dict[int, list[np.ndarray]] = {index: [] for index in range(len(subsets))}
    for fold in fitter.dataset.folds:
        for index in list(outputs_by_subset):
            try:
                outputs_by_subset[index].append(_fit_and_predict(fitter, probe, fold, subsets[index][fold]))
            except (UserError, ArithmeticError) as error:
                # A subset may leave a class in too few groups to validate on. That must not cost the user the report.
                logger.info("the learning curve omits subset %d, since fold %d failed: %s", index, fold, error)
                del outputs_by_subset[index]
    arrays = {
        "subject_counts": np.array(
            [np.mean(list(map(_count_subjects, subsets[index].values()))) for index in outputs_by_subset]
        ),
        "outputs": np.array([np.concatenate(fold_outputs) for fold_outputs in outputs_by_subset.values()]),
    }
    return arrays, {}


def _fit_and_predict(fitter: ProbeFitter, probe: str, fold: int, cases: Sequence[Case]) -> np.ndarray:
    """Fit `probe` on `cases`, and return its outputs for the test cases of `fold`: (case_count, output_count)."""
    dataset = fitter.dataset
    fit_data, fit_metadata = fitter.load_fit_data(probe, fold, cases)
    model = fitter.create_model(probe, fold)
    model.fit(cases, dataset.get_targets(cases), fit_data, **fit_metadata)
    return model.predict(dataset.get_test_cases(fold)).outputs[0]


def _count_subjects(cases: Sequence[Case]) -> int:
    """Count the distinct subjects of `cases`."""
    return len({case.subject for case in cases})
