"""The rows that a model is fitted on: their weights, and the splits that keep each subject on one side.

A row is one visit of one subject. A group is a set of subjects that must be held out together, such as a site or a
family. A copy is a simulated scan that was made from a row.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from brainsweep.estimators.families import Family
from brainsweep.utils.errors import UserError
from brainsweep.utils.folds import (
    assign_folds,
    assign_group_folds,
    compute_subject_weights,
    label_by_first_subject,
    sample_evenly,
)
from brainsweep.utils.hashing import derive_seed

INNER_FOLD_COUNT = 5
VALIDATION_FRACTION = 0.1
TOO_FEW_GROUPS_MESSAGE = (
    "A class is in too few of a fold's training groups to be both fitted and validated. Use more `folds`."
)


class Split(NamedTuple):
    """The indices of the training rows and of the validation rows."""

    training: np.ndarray
    validation: np.ndarray


class RowMetadata(TypedDict, total=False):
    """The optional arguments of `TrainingSet` that a probe's `fit` accepts."""

    subjects: Sequence[str] | None
    groups: Mapping[str, str] | None
    strata: Mapping[str, Any] | None
    copied_rows: Sequence[int]


class TrainingSet:
    """The targets and the structure of a model's training rows.

    Parameters
    ----------
    family
        The type of the targets.
    targets
        The target of each row.
    seed
        The seed of the splits.
    subjects
        The subject of each row. By default, each row is another subject.
    groups
        The group of each subject. The groups are ignored if a class lies in fewer than two of them, as when one of two
        sites is held out.
    strata
        For each subject, a category followed by numbers, which the validation split balances.
    copied_rows
        For each copy, the index of the row that it was made from.

    Attributes
    ----------
    class_indices : ndarray of shape (n_rows,)
        The class of each row. All are zero for a target without classes.
    """

    def __init__(
        self,
        family: Family,
        targets: np.ndarray,
        seed: int = 0,
        subjects: Sequence[str] | None = None,
        groups: Mapping[str, str] | None = None,
        strata: Mapping[str, Any] | None = None,
        copied_rows: Sequence[int] = (),
    ) -> None:
        self.family = family
        self.targets = np.asarray(targets)
        self.class_indices = family.get_class_indices(self.targets)
        self.seed = seed
        self.copied_rows = np.array(copied_rows, int)
        self.subjects = list(map(str, range(len(self.targets)) if subjects is None else subjects))

        # Relabelling by the first subject makes the splits independent of how groups and categories are spelled.
        strata = strata or {}
        categories = label_by_first_subject({subject: stratum[0] for subject, stratum in strata.items()})
        self.strata = {subject: (categories[subject], *stratum[1:]) for subject, stratum in strata.items()}
        self.groups = label_by_first_subject(groups or {})
        if not self._has_two_groups_per_class():
            self.groups = {}

    def compute_weights(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Compute weights that make every subject, and then every class, count equally.

        Parameters
        ----------
        rows
            The rows to weight. By default, all.

        Returns
        -------
        ndarray of shape (len(rows),)
            The weights, whose sum is the number of subjects if every class is present.
        """
        weights = compute_subject_weights(np.array(self.subjects)[rows].tolist())
        class_indices = self.class_indices[rows]
        class_count = len(set(self.class_indices))
        class_weights = np.bincount(class_indices, weights)
        return weights * weights.sum() / (class_count * class_weights[class_indices])

    def get_targets_and_weights(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets of `rows`, and their weights from `compute_weights`."""
        return self.targets[rows], self.compute_weights(rows)

    def get_targets_and_weights_with_copies(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the targets and weights of all rows followed by all copies. The copies get half of the weight."""
        targets = self.targets[self.get_source_rows()]
        weights = self.compute_weights()
        if not len(self.copied_rows):
            return targets, weights
        copy_weights = weights[self.copied_rows] * weights.sum() / weights[self.copied_rows].sum()
        return targets, np.concatenate([weights, copy_weights]) / 2

    def get_source_rows(self) -> np.ndarray:
        """Return the index of every row, followed by the index of the row that each copy was made from."""
        return np.concatenate([np.arange(len(self.targets)), self.copied_rows])

    def compute_copy_differences(self, features: np.ndarray, copies: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Compute how the copies of some rows differ from their originals.

        Parameters
        ----------
        features : ndarray of shape (n_rows, n_features)
            The features of all rows.
        copies : ndarray of shape (n_copies, n_features)
            The features of all copies.
        rows
            The indices of the rows whose copies are used.

        Returns
        -------
        ndarray of shape (n_selected_copies, n_features)
            Each selected copy minus its original.
        """
        is_selected = np.isin(self.copied_rows, rows)
        return copies[is_selected] - features[self.copied_rows[is_selected]]

    def select_first_visits(self, rows: np.ndarray) -> np.ndarray:
        """Return the first of `rows` for each subject, in ascending order."""
        _, first_indices = np.unique(np.array(self.subjects)[rows], return_index=True)
        return np.sort(rows[first_indices])

    def iter_inner_splits(self) -> Iterator[Split]:
        """Yield the splits of a stratified cross-validation over the subjects, or over the groups if there are any.

        Raises
        ------
        UserError
            If a split's training rows lack a class.
        """
        unit_count = len(set(self.groups.values() or self.subjects))
        fold_count = min(INNER_FOLD_COUNT, unit_count)
        stratifications = self.family.compute_strata(self.subjects, self.targets, fold_count)
        if self.groups:
            folds = assign_group_folds(self.groups, stratifications, fold_count, self.seed)
        else:
            folds = assign_folds(set(self.subjects), stratifications, fold_count, self.seed)
        row_folds = np.array([folds[subject] for subject in self.subjects])
        for fold in np.unique(row_folds):
            is_validation = row_folds == fold
            if not self._has_every_class(~is_validation):
                raise UserError(TOO_FEW_GROUPS_MESSAGE)
            yield _create_split(is_validation)

    def split_for_validation(self) -> Split:
        """Hold out about a tenth of the subjects, from every class or from across the target's range.

        If there are `groups`, whole groups are held out instead, smallest first, until they have a tenth of the rows
        and every class.

        Raises
        ------
        UserError
            If a class cannot be on both sides of the split.
        """
        is_validation = self._select_validation_groups() if self.groups else self._select_validation_subjects()
        return _create_split(is_validation)

    def _select_validation_subjects(self) -> np.ndarray:
        """Return the mask of the rows of subjects that are spread evenly over each class's strata and targets."""
        first_rows = {subject: row for row, subject in reversed(list(enumerate(self.subjects)))}

        def get_sort_key(subject: str) -> tuple[Any, ...]:
            """Order subjects by stratum, then by target, and then at random."""
            return self.strata.get(subject, ()), self.targets[first_rows[subject]], derive_seed(self.seed, subject)

        sorted_subjects = sorted(first_rows, key=get_sort_key)
        present_classes = np.unique(self.class_indices)
        min_count = 1 if len(present_classes) > 1 else 2
        validation_subjects: set[str] = set()
        for class_index in present_classes:
            members = [subject for subject in sorted_subjects if self.class_indices[first_rows[subject]] == class_index]
            if len(members) < 2:
                raise UserError(
                    "A class has under two training subjects at their first visit. Add subjects to validate on."
                )
            count = max(min_count, round(VALIDATION_FRACTION * len(members)))
            validation_subjects.update(sample_evenly(members, count))
        return np.array([subject in validation_subjects for subject in self.subjects])

    def _select_validation_groups(self) -> np.ndarray:
        """Return the row mask of the smallest groups that hold `VALIDATION_FRACTION` of the rows, and every class.

        A group is skipped if the training rows would lack a class without it.
        """
        row_groups = np.array([self.groups[subject] for subject in self.subjects])
        sizes = Counter(row_groups.tolist())
        is_validation = np.zeros(len(self.subjects), bool)
        for group in sorted(sizes, key=lambda name: (sizes[name], derive_seed(self.seed, name))):
            candidate = is_validation | (row_groups == group)
            adds_class = len(set(self.class_indices[candidate])) > len(set(self.class_indices[is_validation]))
            is_needed = adds_class or is_validation.mean() < VALIDATION_FRACTION
            if is_needed and self._has_every_class(~candidate):
                is_validation = candidate
        if not self._has_every_class(is_validation):
            raise UserError(TOO_FEW_GROUPS_MESSAGE)
        return is_validation

    def _has_every_class(self, row_mask: np.ndarray) -> bool:
        """Return whether the rows in `row_mask` include every class."""
        return set(self.class_indices[row_mask]) == set(self.class_indices)

    def _has_two_groups_per_class(self) -> bool:
        """Return whether every class has subjects in at least two groups."""
        row_groups = np.array([self.groups.get(subject, "") for subject in self.subjects])
        return all(len(set(row_groups[self.class_indices == index])) >= 2 for index in set(self.class_indices))


def _create_split(is_validation: np.ndarray) -> Split:
    """Convert a mask of the validation rows to indices."""
    return Split(training=np.flatnonzero(~is_validation), validation=np.flatnonzero(is_validation))
