"""Decide which subject names belong to one person.

A person with two names could be in both the training set and the test set of a split.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from brainsweep.cohorts.plan import Scan
from brainsweep.config.cohorts import CohortSettings
from brainsweep.config.study import Study
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.table import Row, Table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion

# The keys of cells that are added to a row. They start with a tab, so no column of a user's table can have them.
MEMBER_SUBJECT_CELL = "\tperson"  # in a pool, the subject's name in its member cohort
ORIGIN_CELL = "\torigin"  # the file that lists the subject, within which one name is one person
VISIT_COUNT_CELL = "\tvisit count"  # the subject's sessions in that file, including those that the cohort excludes

SubjectIdentity = tuple[str, str]  # the file that lists a subject, and the subject's normalised name in that file


class QualifiedName(NamedTuple):
    """One name of a person under `same_person` or `different_people`, which is written "cohort/subject"."""

    cohort: str
    subject: str


class MergedScans(NamedTuple):
    """The scans that remain after `merge_overlapping_members`, and the subjects who were in several members."""

    scans: list[Scan]
    merged_subjects: list[str]


def normalise_name(name: str) -> str:
    """Return one spelling for equivalent names of a subject or session, such as 7, 007, 7.0 and sub-07.

    Letter case and separators are ignored too, so A-1 equals a_01.
    """
    text = re.sub(r"^sub[-_ ]?(?=\d)|^sub-|(?<=\d)[.,]0+$", "", name.casefold())
    return " ".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", text)) or name


def get_subject_identity(row: Row) -> SubjectIdentity:
    """Return a key that is equal for one person's rows in all the cohorts that are read from one file."""
    return row.cells[ORIGIN_CELL], normalise_name(row.cells.get(MEMBER_SUBJECT_CELL, row.cells["subject"]))


def split_qualified_names(qualified_names: Sequence[str]) -> list[QualifiedName]:
    """Split each "cohort/subject" at its first slash."""
    return [QualifiedName(*name.split("/", maxsplit=1)) for name in qualified_names]


def format_visit_name(subject: str, session: str) -> str:
    """Format a visit for a message, as "sub-01 (ses-2)", or as "sub-01" if the visit has no session."""
    return f"{subject} ({session})" if session else subject


def record_visit_counts(table: Table, cohort: CohortSettings) -> None:
    """Store each subject's number of sessions in the `VISIT_COUNT_CELL` of the subject's rows.

    Nothing is stored if the cohort's `where` selects sessions, since the user has then said which visit is meant.
    """
    session_selector = cohort.columns.get("session")
    session_columns = {"session", normalise_column_name(session_selector.column) if session_selector else ""}
    if session_columns.intersection(map(normalise_column_name, cohort.where)):
        return
    sessions: dict[str, set[str]] = {}
    for row in table.rows:
        sessions.setdefault(row.cells["subject"], set()).add(row.cells.get("session", ""))
    for row in table.rows:
        row.cells.setdefault(VISIT_COUNT_CELL, str(len(sessions[row.cells["subject"]])))


def validate_subject_spelling(study: Study, cohort_name: str, table: Table) -> None:
    """Raise UserError if a table spells one name in two ways, and the study does not say whether that is one person."""
    first_spellings: dict[tuple[str, SubjectIdentity], str] = {}
    for row in table.rows:
        member = row.cells["source"] if MEMBER_SUBJECT_CELL in row.cells else ""
        subject = row.cells["subject"]
        first_spelling = first_spellings.setdefault((member, get_subject_identity(row)), subject)
        if subject and first_spelling != subject and not _is_pair_declared(study, cohort_name, first_spelling, subject):
            raise UserError(
                f"{row} has the subject '{subject}', which is '{first_spelling}' above. Spell it one way, or list "
                f"[{cohort_name}/{first_spelling}, {cohort_name}/{subject}] under `same_person` or `different_people`."
            )


def merge_overlapping_members(
    study: Study, cohort_name: str, scans: Sequence[Scan], rows: Mapping[str, Row]
) -> MergedScans:
    """Give one name to a person who is in several members of a pool that are read from one table.

    The person takes the name from the first member. A row that two members share counts once.

    Parameters
    ----------
    study
        The study. Pairs of names under `same_person` or `different_people` are left as they are.
    cohort_name
        The cohort that `scans` belong to.
    scans
        The cohort's scans, which are modified in place.
    rows
        The row of each scan, by scan name.
    """
    first_names: dict[SubjectIdentity, str] = {}
    first_scans: dict[tuple[str, str, str, str], Scan] = {}
    kept_scans = []
    merged_subjects = []
    for scan in scans:
        subject = first_names.setdefault(get_subject_identity(rows[scan.name]), scan.subject)
        if subject != scan.subject and not _is_pair_declared(study, cohort_name, subject, scan.subject):
            merged_subjects.append(subject)
        else:
            subject = scan.subject
        first_scan = first_scans.setdefault((subject, scan.session, scan.run, scan.modality.casefold()), scan)
        if first_scan is not scan:
            if first_scan.image == scan.image:  # the members overlap, and this is the same row again
                continue
            _mark_as_later_visit(scan)
        scan.subject = subject
        kept_scans.append(scan)
    return MergedScans(kept_scans, list(dict.fromkeys(merged_subjects)))


def merge_declared_subjects(study: Study, cohort_name: str, scans: Sequence[Scan], rows: Mapping[str, Row]) -> None:
    """Apply `same_person`: the scans under a person's later names become later visits under the first name.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The cohort that `scans` belong to.
    scans
        The cohort's scans. Their `subject`, `global_subject`, `session` and `is_alias` are modified in place.
    rows
        The row of each scan, by scan name.

    Raises
    ------
    UserError
        If `same_person` or `different_people` names a subject that the cohort lacks.
    """
    subjects_by_table_name = {rows[scan.name].cells["subject"]: scan.subject for scan in scans}
    alias_names: set[str] = set()
    global_subjects: dict[str, str] = {}
    for qualified_names in (*study.same_person, *study.different_people):
        entries = split_qualified_names(qualified_names)
        table_names = [entry.subject for entry in entries if entry.cohort == cohort_name]
        for name in table_names:
            if name not in subjects_by_table_name:
                suggestion = format_suggestion(name, subjects_by_table_name)
                raise UserError(f"The cohort '{cohort_name}' has no subject '{name}'. {suggestion}")
        if not table_names or qualified_names not in study.same_person:
            continue
        first_subject = subjects_by_table_name[table_names[0]]
        later_subjects = {subjects_by_table_name[name] for name in table_names} - {first_subject}
        later_names = [name for name, subject in subjects_by_table_name.items() if subject in later_subjects]
        alias_names.update(later_names)
        subjects_by_table_name |= dict.fromkeys(later_names, first_subject)
        global_subjects[first_subject] = entries[0].subject

    for scan in scans:
        table_name = rows[scan.name].cells["subject"]
        if table_name in alias_names and not scan.is_alias:
            _mark_as_later_visit(scan)
        scan.subject = subjects_by_table_name[table_name]
        scan.global_subject = global_subjects.get(scan.subject, scan.global_subject)


def _mark_as_later_visit(scan: Scan) -> None:
    """Set `is_alias`, which sorts a scan after the person's other visits, and prefix its session with its subject.

    The prefix keeps the session distinct once the subject is renamed, so call this before renaming.
    """
    scan.is_alias = True
    scan.session = f"{scan.subject} {scan.session}".strip()


def _is_pair_declared(study: Study, cohort_name: str, first_subject: str, second_subject: str) -> bool:
    """Return whether one entry of `same_person` or `different_people` lists both subjects."""
    pair = {f"{cohort_name}/{first_subject}", f"{cohort_name}/{second_subject}"}
    return any(pair <= set(qualified_names) for qualified_names in (*study.same_person, *study.different_people))
