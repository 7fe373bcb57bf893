"""Read tables of features that were computed elsewhere, such as FreeSurfer's, and match their rows to a task's cases.

A wrong match would give a case another visit's features without any sign, so every ambiguous match is an error.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from typing import NamedTuple

from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.plan import Case, TaskPlan
from brainsweep.cohorts.source_tables import IDENTITY_COLUMNS
from brainsweep.cohorts.subjects import VISIT_COUNT_CELL, format_visit_name, get_subject_identity, normalise_name
from brainsweep.config.methods.tabular import FeatureTableSettings
from brainsweep.config.study import Study
from brainsweep.tables.cells import is_number
from brainsweep.tables.file_patterns import PLACEHOLDER_PATTERN, fill_template
from brainsweep.tables.freesurfer import (
    CORNER_CELL_PATTERN,
    drop_longitudinal_templates,
    parse_recon_name,
    read_stats_table,
)
from brainsweep.tables.table import MissingHeaderError, Row, Table, read_table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

NON_FEATURE_COLUMNS = ("cohort", *IDENTITY_COLUMNS)
# FreeSurfer's tables repeat the whole-brain measures, but not always to the last digit.
REPEATED_COLUMN_TOLERANCE = 0.01


class CaseKey(NamedTuple):
    """The cohort and the first scan, which together identify one case of a task."""

    cohort: str
    scan: str


class RowOwners:
    """Records the subject that each row of the feature tables has been matched to, over all the tasks of a study.

    Parameters
    ----------
    study
        The study.
    listings
        The listing of each cohort.
    """

    def __init__(self, study: Study, listings: Mapping[str, CohortListing]) -> None:
        self._study = study
        self._listings = listings
        self._owners: dict[tuple[Path, str, str], tuple[str, Case]] = {}

    def claim_row(self, row: Row, cohort_name: str, case: Case) -> None:
        """Record the first case that matches the subject of `row`, over all tasks.

        Raise UserError if that first case is a different person in another cohort. Cases of one cohort never conflict.
        """
        row_key = (row.path.resolve(), row.cells["subject"], row.cells.get("cohort", ""))
        owner_cohort, owner_case = self._owners.setdefault(row_key, (cohort_name, case))
        if owner_cohort == cohort_name:
            return
        if self._get_person_keys(owner_cohort, owner_case).isdisjoint(self._get_person_keys(cohort_name, case)):
            raise UserError(
                f"{row} ({row.cells['subject']}) fits a subject of '{owner_cohort}' and one of '{cohort_name}', who "
                "have different scans and count as two people. Add a `cohort` column to the table, or give each "
                "cohort's tasks their own `features` method. If they are one person, list "
                f"[{owner_cohort}/{owner_case.subject}, {cohort_name}/{case.subject}] under `same_person`."
            )

    def _get_person_keys(self, cohort_name: str, case: Case) -> set[Hashable]:
        """Return a case's subject identity, image paths and `same_person` indices. A shared key means one person."""
        rows = [self._listings[cohort_name].rows[scan_name] for scan_name in case.scans]
        qualified_name = f"{cohort_name}/{rows[0].cells['subject']}"
        keys: set[Hashable] = {get_subject_identity(rows[0])}
        keys.update(Path(row.cells["image"]).resolve() for row in rows)
        keys.update(index for index, names in enumerate(self._study.same_person) if qualified_name in names)
        return keys


@dataclass(frozen=True)
class FeatureTable:
    """One table of a `features` method.

    Attributes
    ----------
    table
        The table's cells. The column `subject` holds the name of each row.
    row_name_template
        The method's `row_names`, or "" to match rows by the name of the scan, the visit or the subject.
    """

    table: Table
    row_name_template: str

    @property
    def feature_names(self) -> list[str]:
        """The columns that hold features."""
        return [
            column
            for column in self.table.columns
            if column not in NON_FEATURE_COLUMNS and not CORNER_CELL_PATTERN.fullmatch(column)
        ]

    def match_cases(
        self, task_plan: TaskPlan, listings: Mapping[str, CohortListing], row_owners: RowOwners
    ) -> dict[CaseKey, Row]:
        """Find the row of each case of a task.

        Parameters
        ----------
        task_plan
            The task's cases.
        listings
            The listing of each cohort.
        row_owners
            The matches of earlier tasks, to which these are added.

        Raises
        ------
        UserError
            If a case has no row, has several rows that disagree, or shares its row with another case.
        """
        rows: dict[CaseKey, Row] = {}
        used_rows: set[Row] = set()
        for cohort_name, cohort_cases in task_plan.cohorts.items():
            unmatched_visits = []
            for case, matching_rows in self._find_rows(cohort_name, cohort_cases.cases, listings[cohort_name]):
                if not matching_rows:
                    unmatched_visits.append(format_visit_name(case.subject, case.session))
                    continue
                self._validate_rows_agree(matching_rows)
                row = matching_rows[0]
                row_owners.claim_row(row, cohort_name, case)
                if row in used_rows:
                    raise UserError(
                        f"{row} fits several visits. Name a row for each, as sub-01_ses-2, or add the columns "
                        "`session` and `cohort`."
                    )
                used_rows.add(row)
                rows[CaseKey(cohort_name, case.scans[0])] = row
            if unmatched_visits:
                examples = format_truncated_list((row.cells["subject"] for row in self.table.rows), 2)
                raise UserError(
                    f"{self.table.path} lacks {format_truncated_list(unmatched_visits)} of '{cohort_name}'. Every "
                    f"method scores the same people, so add or `exclude` them. Its rows are named {examples}; the "
                    "method's `row_names` can say how to match those."
                )
        return rows

    def _validate_rows_agree(self, rows: Sequence[Row]) -> None:
        """Raise UserError if the rows of one visit differ in a feature."""
        first_row = rows[0]
        for row in rows[1:]:
            if any(row.cells[name] != first_row.cells[name] for name in self.feature_names):
                raise UserError(
                    f"Lines {first_row.line_number} and {row.line_number} of {self.table.path} "
                    f"({first_row.cells['subject']} and {row.cells['subject']}) are one visit's, and disagree. "
                    "Keep one."
                )

    def _find_rows(
        self, cohort_name: str, cases: Sequence[Case], listing: CohortListing
    ) -> Iterator[tuple[Case, list[Row]]]:
        """Yield each case with its matching rows: by the columns `subject` and `session`, or else by row name."""
        rows = [row for row in self.table.rows if row.cells.get("cohort", cohort_name) == cohort_name]
        if self.row_name_template or "session" not in self.table.columns:
            yield from self._find_rows_by_name(rows, cases, listing)
            return
        rows_by_visit: dict[tuple[str, str], list[Row]] = {}
        for row in rows:
            rows_by_visit.setdefault((row.cells["subject"], row.cells["session"]), []).append(row)
        for case in cases:
            yield case, rows_by_visit.get((case.subject, case.session), [])

    def _find_rows_by_name(
        self, rows: list[Row], cases: Sequence[Case], listing: CohortListing
    ) -> Iterator[tuple[Case, list[Row]]]:
        """Yield each case with the rows that are named after its scan, its visit or its subject.

        The `row_names` template takes priority if it is set. A case with no match gets an empty list. Raise UserError
        if a row is named only after a subject who has several visits.
        """
        rows_by_name = _index_rows_by_name(rows)
        self._validate_row_names(rows, listing)
        # If some rows are named after a subject's visits, a row with the subject's name alone must not stand in for a
        # visit that has no row.
        subjects_named_by_visit = {
            scan_row.cells["subject"]
            for scan_name, scan_row in listing.rows.items()
            if any(_normalise_visit_name(name) in rows_by_name for name in _list_visit_names(scan_name, scan_row))
        }
        visits = {(scan.subject, scan.session) for scan in listing.scans}
        visit_counts = Counter(subject for subject, _ in visits)

        for case in cases:
            scan_row = listing.rows[case.scans[0]]
            subject = scan_row.cells["subject"]
            if self.row_name_template:
                names = [fill_template(self.row_name_template, scan_row)]
            elif subject in subjects_named_by_visit:
                names = [name for scan in case.scans for name in _list_visit_names(scan, listing.rows[scan])]
            else:
                names = [subject, case.subject]
                visit_count = max(visit_counts[case.subject], int(scan_row.cells.get(VISIT_COUNT_CELL, 1)))
                if visit_count > 1 and _look_up_rows(rows_by_name, names):
                    raise UserError(
                        f"The row for {subject} in {self.table.path} fits several visits ({visit_count}). "
                        "Name a row for each, as sub-01_ses-2, or add a `session` column. If each row is of the one "
                        'visit that the tasks use, set the method\'s `row_names: "{subject}"`.'
                    )
            yield case, _look_up_rows(rows_by_name, names)

    def _validate_row_names(self, rows: Sequence[Row], listing: CohortListing) -> None:
        """Raise UserError if the rows' names are only their indices, or if `row_names` uses an unknown column."""
        is_counted_from_zero = all(row.cells["subject"] == str(index) for index, row in enumerate(rows))
        if rows and is_counted_from_zero and all(normalise_name(scan.subject) != "0" for scan in listing.scans):
            raise UserError(f"The rows of {self.table.path} are counted from 0, not named. Make it with `--subjects`.")
        for column, _ in PLACEHOLDER_PATTERN.findall(self.row_name_template):
            listing.table.resolve_column(column, "`row_names`")


def load_feature_tables(method: FeatureTableSettings) -> list[FeatureTable]:
    """Read each table of a `features` method. A table has a `subject` column, or else FreeSurfer's header."""
    return [FeatureTable(_read_feature_table(path), method.row_names) for path in method.table]


def read_feature_columns(
    feature_tables: Sequence[FeatureTable],
    column_names: Sequence[str],
    task_plan: TaskPlan,
    listings: Mapping[str, CohortListing],
    row_owners: RowOwners,
) -> dict[str, dict[CaseKey, float]]:
    """Read the value of each named column for each case of a task.

    Parameters
    ----------
    feature_tables
        The tables to read. A column that is in several of them is taken from the first.
    column_names
        The normalised names of the columns.
    task_plan, listings, row_owners
        As in `FeatureTable.match_cases`.

    Returns
    -------
    dict
        The numbers, by column and then by case.

    Raises
    ------
    UserError
        If the rows cannot be matched, if a cell is not a number, or if two tables disagree on a column.
    """
    columns: dict[str, dict[CaseKey, float]] = {}
    for feature_table in feature_tables:
        available_names = set(feature_table.table.columns)
        names = [name for name in column_names if name in available_names]
        if not names:
            continue
        rows = feature_table.match_cases(task_plan, listings, row_owners)
        matched_table = Table(feature_table.table.path, names, list(rows.values()))
        _validate_cells_are_numbers(matched_table)
        for name in names:
            numbers = matched_table.parse_numbers(name)
            first_numbers = columns.setdefault(name, {case_key: numbers[row] for case_key, row in rows.items()})
            for case_key, row in rows.items():
                if not isclose(first_numbers[case_key], numbers[row], rel_tol=REPEATED_COLUMN_TOLERANCE):
                    raise UserError(
                        f"{row.get_source_row(name)} has {numbers[row]:g} in '{name}', and an earlier table has "
                        f"{first_numbers[case_key]:g}. Rename one of the columns, or leave it out of the method's "
                        "`columns`."
                    )
    return columns


def _read_feature_table(path: Path) -> Table:
    """Read a table that has a `subject` column, or else one that FreeSurfer wrote."""
    try:
        return read_table(path, ["subject"])
    except MissingHeaderError as error:
        try:
            return read_stats_table(path)
        except MissingHeaderError:
            fix = "Name one `subject`, or keep FreeSurfer's header, such as Measure:volume."
            raise error.replace_fix(fix) from None


def _validate_cells_are_numbers(table: Table) -> None:
    """Raise UserError if a cell in the table's columns is blank or is text."""
    for row in table.rows:
        invalid_columns = [column for column in table.columns if not is_number(row.cells[column])]
        if invalid_columns:
            raise UserError(
                f"{row.get_source_row(invalid_columns[0])} has no number in "
                f"{format_truncated_list(invalid_columns, 3)}, but '{row.cells[invalid_columns[0]]}'. Every feature "
                "needs one, with no thousands separators. Correct it, or set the method's `columns`."
            )


def _index_rows_by_name(rows: list[Row]) -> dict[str, list[Row]]:
    """Group the rows by the normalised name of their FreeSurfer directory, without the longitudinal templates.

    A row whose name contains a slash is also indexed under its whole name.
    """
    rows_by_name: dict[str, list[Row]] = {}
    for row in drop_longitudinal_templates(rows):
        row_name = row.cells["subject"]
        rows_by_name.setdefault(_normalise_visit_name(parse_recon_name(row_name)), []).append(row)
        if "/" in row_name:  # this may be a subject's name rather than a path
            rows_by_name.setdefault(_normalise_visit_name(row_name), []).append(row)
    return rows_by_name


def _look_up_rows(rows_by_name: Mapping[str, list[Row]], names: Sequence[str]) -> list[Row]:
    """Return the rows of the first of `names` that has any. Rows that spell the name exactly take priority."""
    for name in names:
        rows = rows_by_name.get(_normalise_visit_name(name))
        if rows and name:
            exact_rows = [row for row in rows if parse_recon_name(row.cells["subject"]) == name]
            return exact_rows or rows
    return []


def _list_visit_names(scan_name: str, scan_row: Row) -> list[str]:
    """List the possible row names of a scan's visit, most specific first. The subject's name alone is omitted."""
    subject = scan_row.cells["subject"]
    names = [scan_name, f"{subject}_{scan_row.cells.get('session', '')}"]
    file_stem = re.sub(r"(\.[a-z]+)+$", "", Path(scan_row.cells["image"]).name)
    # A file's name counts only if it contains the subject's: 6.nii may well be the scan of subject 3.
    if f" {normalise_name(subject)} " in f" {normalise_name(file_stem)} ":
        bids_visit_names = re.findall(r"^sub-[^_]+_ses-[^_]+", file_stem)
        names = [file_stem, *names, *bids_visit_names]
    normalised_subject = _normalise_visit_name(subject)
    return [name for name in names if _normalise_visit_name(name) != normalised_subject]


def _normalise_visit_name(name: str) -> str:
    """Return one spelling for equivalent visit names, such as sub-01_ses-2 and 1_2."""
    return normalise_name(re.sub(r"(?i)[_-]sess?(ion)?(-|_|(?=\d))", "_", name))
