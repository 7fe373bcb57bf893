"""Stratified cross-validation folds of subjects, to which subjects can be added without moving the others.

A stratum is a set of subjects that should be spread evenly over the folds, such as one class or one range of ages.
A stratification divides the subjects into strata by one variable. Several stratifications are balanced at once.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from brainsweep.utils.hashing import derive_seed

MAX_BINS = 10
# The stratum that every subject is in, which balances the sizes of the folds. Its spelling breaks ties between strata.
_ALL_SUBJECTS = "everyone"

Strata = Mapping[str, Hashable]  # one stratification: subject → stratum


def assign_folds(
    subjects: Iterable[str],
    stratifications: Sequence[Strata],
    fold_count: int,
    seed: int,
    existing_folds: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Assign each subject to a fold, balancing the strata.

    Subjects of the rarest strata are assigned first. Each goes to the fold with the fewest members of its rarest
    stratum, and on a tie, of its other strata. So a class with at least `fold_count` subjects reaches every fold.

    Parameters
    ----------
    subjects
        The subjects to assign. Their order does not matter.
    stratifications
        The stratum of each subject, for each variable to balance. A subject may be absent from a stratification.
    fold_count
        The number of folds.
    seed
        The seed for the order of subjects with the same strata.
    existing_folds
        Earlier assignments, which are kept. Those of subjects that are not in `subjects` are dropped.

    Returns
    -------
    dict
        The fold of each subject, from 0 to `fold_count` − 1, in sorted order of the subjects.
    """
    strata_by_subject = {
        subject: [*_list_subject_strata(subject, stratifications), _ALL_SUBJECTS] for subject in sorted(subjects)
    }
    stratum_sizes = Counter(stratum for strata in strata_by_subject.values() for stratum in strata)
    folds = {subject: fold for subject, fold in (existing_folds or {}).items() if subject in strata_by_subject}
    # For each stratum, the number of its subjects in each fold.
    counts_by_stratum: defaultdict[Hashable, list[int]] = defaultdict(lambda: [0] * fold_count)
    for subject, fold in folds.items():
        for stratum in strata_by_subject[subject]:
            counts_by_stratum[stratum][fold] += 1

    def get_rarity_key(subject: str) -> tuple[list[tuple[int, str]], int]:
        sizes_and_names = sorted((stratum_sizes[stratum], str(stratum)) for stratum in strata_by_subject[subject])
        return sizes_and_names, derive_seed(seed, subject)

    for subject in sorted(strata_by_subject.keys() - folds.keys(), key=get_rarity_key):
        rarest_first = sorted(strata_by_subject[subject], key=stratum_sizes.__getitem__)
        stratum_counts = [counts_by_stratum[stratum] for stratum in rarest_first]
        fold = _select_emptiest_fold(stratum_counts)
        folds[subject] = fold
        for counts in stratum_counts:
            counts[fold] += 1
    return dict(sorted(folds.items()))


def assign_group_folds(
    groups: Mapping[str, str],
    stratifications: Sequence[Strata],
    fold_count: int,
    seed: int,
    existing_folds: Mapping[str, int] | None = None,
) -> dict[str, int]:
    """Assign each subject to a fold, so that all subjects of a group, such as a site, are in the same fold.

    The largest groups are assigned first, each to the fold where it least overlaps the strata already there.

    Parameters
    ----------
    groups
        The group of each subject.
    stratifications
        The stratum of each subject, for each variable to balance. A subject may be absent from a stratification.
    fold_count
        The number of folds.
    seed
        The seed for the order of groups of equal size.
    existing_folds
        Earlier assignments of subjects. Their groups keep those folds.

    Returns
    -------
    dict
        The fold of each subject, from 0 to `fold_count` − 1, in sorted order of the subjects.
    """
    groups = label_by_first_subject(groups)
    # For each group and for each fold, the number of its subjects in each stratum.
    counts_by_group: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)
    counts_by_fold = [Counter[Hashable]() for _ in range(fold_count)]
    for subject, group in sorted(groups.items()):
        counts_by_group[group].update(_list_subject_strata(subject, stratifications))
        counts_by_group[group][_ALL_SUBJECTS] += 1
    stratum_sizes = sum(counts_by_group.values(), Counter[Hashable]())

    group_folds = {groups[subject]: fold for subject, fold in (existing_folds or {}).items() if subject in groups}
    for group, fold in group_folds.items():
        counts_by_fold[fold].update(counts_by_group[group])

    def get_size_key(group: str) -> tuple[int, int]:
        return -counts_by_group[group][_ALL_SUBJECTS], derive_seed(seed, group)

    for group in sorted(counts_by_group.keys() - group_folds.keys(), key=get_size_key):
        group_counts = counts_by_group[group]
        overlaps = [_compute_overlap(group_counts, fold_counts, stratum_sizes) for fold_counts in counts_by_fold]
        fold = overlaps.index(min(overlaps))
        group_folds[group] = fold
        counts_by_fold[fold].update(group_counts)
    return {subject: group_folds[group] for subject, group in sorted(groups.items())}


def _list_subject_strata(subject: str, stratifications: Sequence[Strata]) -> list[Hashable]:
    """List the strata that `subject` is in, each as (index of the stratification, stratum)."""
    return [(index, strata[subject]) for index, strata in enumerate(stratifications) if subject in strata]


def _select_emptiest_fold(stratum_counts: Sequence[Sequence[int]]) -> int:
    """Return the fold with the lowest count in the first stratum, and on a tie, the lowest total in the others."""
    first_counts, *other_counts = stratum_counts

    def get_occupancy(fold: int) -> tuple[int, int]:
        return first_counts[fold], sum(counts[fold] for counts in other_counts)

    return min(range(len(first_counts)), key=get_occupancy)


def _compute_overlap(
    group_counts: Counter[Hashable], fold_counts: Counter[Hashable], stratum_sizes: Counter[Hashable]
) -> float:
    """Sum, over the strata, the product of the fractions of the stratum that are in the group and in the fold."""
    return sum(group_counts[stratum] * fold_counts[stratum] / stratum_sizes[stratum] ** 2 for stratum in group_counts)


def label_by_first_subject(labels: Mapping[str, Hashable]) -> dict[str, str]:
    """Replace each label with the first subject that has it, so that the spelling of a label never breaks a tie.

    Parameters
    ----------
    labels
        The label of each subject.

    Returns
    -------
    dict
        For each subject, the first subject in sorted order that has the same label.
    """
    first_subjects: dict[Hashable, str] = {}
    for subject in sorted(labels):
        first_subjects.setdefault(labels[subject], subject)
    return {subject: first_subjects[label] for subject, label in labels.items()}


def compute_strata(values: Mapping[str, str | float], fold_count: int) -> Strata:
    """Stratify subjects by one variable.

    Each class is a stratum. Numbers are divided into at most `MAX_BINS` quantile bins, each with about two subjects
    per fold or more. Numbers with no more distinct values than bins are treated as classes.

    Parameters
    ----------
    values
        The class or the number of each subject.
    fold_count
        The number of folds.

    Returns
    -------
    Strata
        The stratum of each subject.
    """
    numbers = sorted(value for value in values.values() if not isinstance(value, str))
    bin_count = max(1, min(MAX_BINS, len(numbers) // (2 * fold_count)))
    if len(set(numbers)) <= bin_count:
        return label_by_first_subject(values)
    bin_edges = [numbers[len(numbers) * index // bin_count] for index in range(1, bin_count)]
    return {subject: bisect_right(bin_edges, float(value)) for subject, value in values.items()}


def compute_nested_strata(values: Mapping[str, Sequence[Any]], fold_count: int) -> Strata:
    """Stratify subjects by a group, and within each group by quantile bins of a number.

    Parameters
    ----------
    values
        A (group, number) pair for each subject, such as whether an event occurred and its time.
    fold_count
        The number of folds.

    Returns
    -------
    Strata
        A (group, bin) pair for each subject.
    """
    numbers_by_group: defaultdict[Hashable, dict[str, float]] = defaultdict(dict)
    for subject, (group, number) in values.items():
        numbers_by_group[group][subject] = number
    strata: dict[str, Hashable] = {}
    for group, numbers in numbers_by_group.items():
        for subject, stratum in compute_strata(numbers, fold_count).items():
            strata[subject] = (group, stratum)
    return strata


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Take items at evenly spaced indices, so that each run of similar items keeps its proportion to within one.

    Parameters
    ----------
    items
        The population, sorted by the variable that the sample should represent.
    count
        The size of the sample. If it exceeds `len(items)`, items are repeated.

    Returns
    -------
    list
        The middle item of each of `count` equal intervals of `items`.
    """
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def compute_subject_weights(subjects: Sequence[str]) -> np.ndarray:
    """Compute row weights that sum to 1 for each subject, so that a subject with several visits counts once.

    Parameters
    ----------
    subjects
        The subject of each row.

    Returns
    -------
    ndarray of shape (n_rows,)
        The reciprocal of the number of rows that each row's subject has.
    """
    row_counts = Counter(subjects)
    return np.array([1 / row_counts[subject] for subject in subjects])
