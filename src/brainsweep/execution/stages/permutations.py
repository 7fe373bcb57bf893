"""Refitting one method's probes on permuted labels, which gives the null distribution of the permutation test."""

from collections import Counter

import numpy as np

from brainsweep.analysis.permutations import permute_rows
from brainsweep.execution.jobs.models import PermuteLabels
from brainsweep.execution.readers.columns import read_clustering
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.stages.probes import ProbeFitter
from brainsweep.utils import store
from brainsweep.utils.timing import track_progress


def permute_labels(job: PermuteLabels) -> None:
    """Store the best cross-validated score among the probes for the true labels, and then for each permutation.

    The array `scores` has the shape (1 + permutation_count,), and is signed so that higher is better. It is absent if
    the method is infeasible.
    """
    fitter = ProbeFitter(job.probe_job)
    if fitter.infeasible:
        store.save_arrays(job.get_output_path(), "", {})
        return

    dataset = fitter.dataset
    permuted_targets = dataset.get_targets(dataset.cases)[_draw_permutations(dataset)]
    outputs = _cross_validate(job, fitter, permuted_targets)

    weights = dataset.compute_weights(dataset.cases)
    signed_weights = dataset.task.primary_metric.direction * weights
    normalised_weights = weights / weights.sum()
    best_scores = []
    for targets, outputs_by_probe in zip(permuted_targets, outputs.swapaxes(0, 1), strict=True):
        probe_scores = [
            signed_weights @ dataset.task.compute_case_scores(targets, probe_outputs, normalised_weights)
            for probe_outputs in outputs_by_probe
        ]
        best_scores.append(max(probe_scores))
    store.save_arrays(job.get_output_path(), "", {"scores": np.array(best_scores) / weights.sum()})


def _cross_validate(job: PermuteLabels, fitter: ProbeFitter, permuted_targets: np.ndarray) -> np.ndarray:
    """Refit each probe in each fold of the first cross-validation repeat, on each row of `permuted_targets`.

    Returns
    -------
    ndarray of shape (probe_count, 1 + permutation_count, case_count, output_count)
        Each case's outputs from the fold that holds it out.
    """
    dataset = fitter.dataset
    outputs = np.zeros((len(job.probes), len(permuted_targets), len(dataset.cases), fitter.task.family.output_count))
    folds = dataset.saved_folds
    for fold in track_progress(folds, len(folds), f"{job.task} {job.method} permutations", "fold"):
        is_test = np.array([dataset.training_cohort_plan.is_held_out(fold, case.subject) for case in dataset.cases])
        for probe_outputs, probe in zip(outputs, job.probes, strict=True):
            fit_data, fit_metadata = fitter.load_fit_data(probe, fold)
            refit = fitter.create_model(probe, fold).create_refit_function(
                dataset.get_training_cases(fold), dataset.get_test_cases(fold), fit_data, **fit_metadata
            )
            probe_outputs[:, is_test] = [refit(targets) for targets in permuted_targets[:, ~is_test]]
    return outputs


def _draw_permutations(dataset: TaskDataset) -> np.ndarray:
    """Draw the index of the case whose label each case takes, in each permutation.

    Labels are permuted within each site, and within each fold, since the folds were balanced on the true labels.

    Returns
    -------
    ndarray of shape (1 + permutation_count, case_count)
        The first row is the identity.
    """
    clustering = read_clustering(dataset, dataset.cases)
    subjects = [case.subject for case in dataset.cases]
    case_folds = [dataset.training_cohort_plan.folds[subject] for subject in subjects]
    case_classes = [dataset.task.get_fold_class(case.truth) for case in dataset.cases]
    required_classes = set(case_classes) - {None}

    def can_be_fitted(indices: np.ndarray) -> bool:
        """Return whether every fold keeps `min_training_subjects` of each class under the permutation `indices`.

        Class counts can change, because subjects and families of different sizes exchange labels.
        """
        permuted_classes = [case_classes[index] for index in indices]
        subject_classes = set(zip(subjects, case_folds, permuted_classes, strict=True))
        total_counts = Counter(class_name for _, _, class_name in subject_classes)
        held_out_counts = Counter((fold, class_name) for _, fold, class_name in subject_classes)
        return all(
            total_counts[class_name] - held_out_counts[fold, class_name] >= dataset.task.min_training_subjects
            for fold in dataset.saved_folds
            for class_name in required_classes
        )

    strata = list(zip(case_folds, clustering.sites, strict=True))
    study = dataset.plan.study
    return permute_rows(strata, subjects, clustering.clusters, study.permutations, study.seed, can_be_fitted)
