"""Keep each subject's fold and each scan's batch the same from one run to the next.

The assignments are saved in two files. The *ledger* is a JSON file that holds all of them. The *folds table* is a TSV
file of the current subjects' folds, which users may read, delete, or copy from another study.

A batch is the group of scans that one job processes. Each batch lies inside one fold, and new scans start new
batches, so a changed scan never invalidates the fit of the fold that tests it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel

from brainsweep.cohorts.plan import Scan
from brainsweep.utils import paths
from brainsweep.utils.errors import CorruptFileError, UserError, validate_format_version
from brainsweep.utils.files import read_tsv, write_text, write_tsv
from brainsweep.utils.folds import Strata, assign_folds, assign_group_folds
from brainsweep.utils.hashing import derive_seed
from brainsweep.utils.versions import STORE_FORMAT

# A small cohort gets enough jobs to fill a workstation, and a large one few enough for a cluster's queue.
MIN_BATCH_SIZE = 12
MAX_BATCH_SIZE = 250
TARGET_BATCH_COUNT = 40
REPEAT_COLUMN_TEMPLATE = "fold_repeat_{}"  # numbered like `cv_repeat`, whose repeat 0 is the column `fold`


class FoldAssignments(BaseModel):
    """The ledger of one cohort. The field names are the keys of the saved file.

    Attributes
    ----------
    format
        The version of the file format.
    settings
        The settings that the folds were drawn with, or None if a table supplied them.
    folds
        The fold of every subject who was ever assigned one, so that a subject who returns keeps the same fold.
    repeats
        The same for each further repeat of the cross-validation.
    batches
        The batch index of each scan.
    batch_folds
        The fold of each batch, or None for a batch of subjects who have no fold.
    """

    format: int = STORE_FORMAT
    settings: dict[str, Any] | None = None
    folds: dict[str, int] = {}
    repeats: list[dict[str, int]] = []
    batches: dict[str, int] = {}
    batch_folds: list[int | None] = []

    @classmethod
    def load(cls, cohort_name: str) -> Self:
        """Load a cohort's saved assignments, or return empty ones if there are none.

        The folds table overrides the ledger: deleting the table discards the folds, and a copied table supplies them.

        Raises
        ------
        UserError
            If either file is damaged, or if the ledger is from a later release.
        """
        ledger_path = paths.get_ledger_path(cohort_name)
        table_path = paths.get_folds_path(cohort_name)
        try:
            assignments = cls.model_validate_json(ledger_path.read_bytes()) if ledger_path.exists() else cls()
        except ValueError:
            fix = f"Restore it, or delete it: the current subjects keep their folds in {table_path}."
            raise CorruptFileError(ledger_path, fix) from None
        validate_format_version(ledger_path, assignments.format, STORE_FORMAT)
        if not table_path.exists():
            return assignments.model_copy(update={"settings": None, "folds": {}, "repeats": []})
        try:
            assignments._apply_folds_table(read_tsv(table_path))
        except (KeyError, ValueError):
            raise UserError(
                f"{table_path} must have the columns subject and fold. Restore it, or delete it to draw the folds anew."
            ) from None
        return assignments

    def save(self, cohort_name: str, current_folds: Mapping[str, int]) -> None:
        """Write the ledger, and a folds table of the subjects in `current_folds` if there are any."""
        write_text(paths.get_ledger_path(cohort_name), self.model_dump_json(indent=1))
        repeats = {REPEAT_COLUMN_TEMPLATE.format(index): folds for index, folds in enumerate(self.repeats, start=1)}
        rows = [
            {"subject": subject, "fold": fold} | {column: folds.get(subject) for column, folds in repeats.items()}
            for subject, fold in current_folds.items()
        ]
        if rows:
            write_tsv(paths.get_folds_path(cohort_name), rows, [])

    def replace_folds(self, folds: Mapping[str, int]) -> None:
        """Replace the folds with `folds`, from the cohort's `fold` column, and clear `settings` and `repeats`."""
        self.settings = None
        self.folds = dict(folds)
        self.repeats = []

    def draw_folds(
        self,
        cohort_name: str,
        subjects: set[str],
        groups: Mapping[str, str],
        settings: dict[str, Any],
        compute_strata: Callable[[], Sequence[Strata]],
    ) -> dict[str, int]:
        """Assign a fold to each subject who has none, without moving any other subject.

        Parameters
        ----------
        cohort_name
            The cohort's name, for error messages.
        subjects
            The cohort's current subjects.
        groups
            Each subject's `split_by` group, or an empty mapping. A group is kept in one fold.
        settings
            The settings that determine the folds, including "folds" (their number) and "seed".
        compute_strata
            Returns the stratifications to balance. It is called only if there are new subjects.

        Returns
        -------
        dict
            The fold of each of `subjects`, in sorted order.

        Raises
        ------
        UserError
            If the existing folds were drawn with other settings, or do not satisfy these.
        """
        conflict = self._describe_conflict(groups, settings)
        if conflict:
            raise UserError(
                f"The folds of the cohort '{cohort_name}' are already assigned, but {conflict}. Undo the change, or "
                f"delete {paths.get_folds_path(cohort_name)} to draw them anew and refit everything."
            )
        self.settings = settings
        if not subjects <= self.folds.keys():
            strata = compute_strata()
            if groups:
                self.folds |= assign_group_folds(groups, strata, settings["folds"], settings["seed"], self.folds)
            else:
                self.folds |= assign_folds(subjects, strata, settings["folds"], settings["seed"], self.folds)
        return {subject: self.folds[subject] for subject in sorted(subjects)}

    def draw_repeats(
        self, subjects: set[str], repeat_count: int, compute_strata: Callable[[], Sequence[Strata]]
    ) -> list[dict[str, int]]:
        """Assign folds to the subjects who have none in each repeat after the first. Call `draw_folds` first.

        `split_by` groups are not kept together, so the caller must not use repeats for a cohort that has them.

        Parameters
        ----------
        subjects, compute_strata
            As in `draw_folds`.
        repeat_count
            The number of repeats after the first.

        Returns
        -------
        list of dict
            For each further repeat, the fold of each of `subjects`.
        """
        assert self.settings
        while len(self.repeats) < repeat_count:
            self.repeats.append({})
        used_repeats = self.repeats[:repeat_count]
        for index, folds in enumerate(used_repeats, start=1):
            if not subjects <= folds.keys():
                seed = derive_seed(self.settings["seed"], "repeat", index)
                folds.update(assign_folds(subjects, compute_strata(), self.settings["folds"], seed, folds))
        return [{subject: folds[subject] for subject in sorted(subjects)} for folds in used_repeats]

    def assign_batches(self, scans: Sequence[Scan], folds: Mapping[str, int]) -> None:
        """Set the `batch` of each scan. Scans that are new, or whose fold has changed, go into new batches.

        Parameters
        ----------
        scans
            The scans to preprocess, which are modified in place.
        folds
            Each subject's fold, or an empty mapping if the cohort is not cross-validated.
        """
        batch_size = min(max(len(scans) // TARGET_BATCH_COUNT, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        unassigned_scans: dict[int | None, list[str]] = {}
        for scan in scans:
            fold = folds.get(scan.subject)
            if scan.name not in self.batches or self.batch_folds[self.batches[scan.name]] != fold:
                unassigned_scans.setdefault(fold, []).append(scan.name)
        for fold in sorted(unassigned_scans, key=lambda fold: fold or 0):
            scan_names = unassigned_scans[fold]
            first_batch = len(self.batch_folds)
            batch_count = math.ceil(len(scan_names) / batch_size)
            for index, scan_name in enumerate(scan_names):
                self.batches[scan_name] = first_batch + index * batch_count // len(scan_names)
            self.batch_folds += [fold] * batch_count
        for scan in scans:
            scan.batch = self.batches[scan.name]

    def _apply_folds_table(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Update the folds and repeats from the rows of the folds table. Subjects that it omits keep their folds."""
        if self.folds and rows and not rows[-1]["fold"]:  # the table was truncated, and the ledger holds the rest
            rows = rows[:-1]
        self.folds |= {row["subject"]: int(row["fold"]) for row in rows}
        for index in itertools.count(1):
            column = REPEAT_COLUMN_TEMPLATE.format(index)
            if not rows or column not in rows[0]:
                break
            if len(self.repeats) < index:
                self.repeats.append({})
            self.repeats[index - 1] |= {row["subject"]: int(row[column]) for row in rows if row[column]}

    def _describe_conflict(self, groups: Mapping[str, str], settings: Mapping[str, Any]) -> str:
        """Return a clause that says why the existing folds cannot be used with `settings`, or "" if they can."""
        if self.settings:
            changes = [
                f"`{key}` was {self.settings.get(key)}, and is now {settings.get(key)}"
                for key in {**settings, **self.settings}
                if self.settings.get(key) != settings.get(key)
            ]
            if changes:
                return "; ".join(changes)
        divided_groups = find_divided_groups(groups, self.folds)
        if divided_groups:
            return f"they split the group '{divided_groups[0]}'"
        assigned_folds = {fold for folds in (self.folds, *self.repeats) for fold in folds.values()}
        if not assigned_folds <= set(range(settings["folds"])):
            return f"they do not lie in 0–{settings['folds'] - 1}, as `folds` asks"
        return ""


def find_divided_groups(groups: Mapping[str, str], folds: Mapping[str, int]) -> list[str]:
    """Return the sorted groups whose subjects lie in more than one fold. Both arguments are indexed by subject."""
    group_folds = {(group, folds[subject]) for subject, group in groups.items() if subject in folds}
    fold_counts = Counter(group for group, _ in group_folds)
    return sorted(group for group, fold_count in fold_counts.items() if fold_count > 1)
