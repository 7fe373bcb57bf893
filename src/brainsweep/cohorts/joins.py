"""Add the columns of a cohort's `join` tables to the cohort's rows.

Rows are matched by subject, and then by nearest date if the join has `dates`, or by session if both tables have
sessions. In this module, `table` is the cohort's table and `joined_table` is the table whose columns are added.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from brainsweep.cohorts.cleaning import read_non_missing_cells
from brainsweep.cohorts.source_tables import SCAN_COLUMNS, extract_cell
from brainsweep.cohorts.subjects import format_visit_name, normalise_name
from brainsweep.config.cohorts import CohortSettings, ColumnSelector, DateColumnSelector, JoinDates, JoinSettings
from brainsweep.tables.cells import has_value, normalise_column_name, normalise_label
from brainsweep.tables.dates import DAYS_FROM_ENTRY, ParsedDays, parse_days
from brainsweep.tables.table import MissingHeaderError, Row, Table, read_table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list


class _Match(NamedTuple):
    """The rows of the joined table that belong to one row of the cohort."""

    rows: list[Row]  # several if the joined table repeats a row
    days_apart: int = 0
    is_tied: bool = False  # whether a later date is equally near


class _Candidates(NamedTuple):
    """The rows of both tables after matching by subject alone."""

    subject_keys: dict[Row, str]  # of the cohort's rows whose subject is in the joined table
    joined_rows: dict[str, list[Row]]  # by subject key


@dataclass(frozen=True)
class _MatchResult:
    """The match of each row of the cohort that has one, and the facts that `brainsweep check` reports."""

    matches: dict[Row, _Match]
    criterion: str  # completes the phrase "matched by"
    undated_lines: list[int] = field(default_factory=list)  # of the joined table


def join_tables(table: Table, cohort: CohortSettings, messages: list[str]) -> Table:
    """Apply each `join` of a cohort, in order: add its new columns, and fill missing cells of existing columns.

    Parameters
    ----------
    table
        The cohort's table, which is not modified.
    cohort
        The cohort's settings.
    messages
        Receives a summary of each join's matches, for `brainsweep check`.

    Returns
    -------
    Table
        Every row of `table`, with the new columns. A row with no match has no value in them. A cell of an
        existing column is filled only if it has no value or holds a `missing` code. See `_join_table` for the columns
        that are never copied.

    Raises
    ------
    UserError
        If a join matches no row, or if matched rows contradict each other or a value in `table`.
    """
    if not table.rows:
        return table
    for join in cohort.join:
        table = _join_table(table, cohort, join, messages)
    return table


def _join_table(table: Table, cohort: CohortSettings, join: JoinSettings, messages: list[str]) -> Table:
    """Return a copy of `table` with the cells of one joined table, and append a summary to `messages`.

    The columns in `join.columns`, or by default all, are copied with `join.prefix` before their names. The subject
    column, the session column used for matching and `SCAN_COLUMNS` are skipped even if requested. The date column of
    `join.dates` is copied even if not requested, unless `table` already has its prefixed name.
    """
    joined_table, subject_selector = _read_joined_table(cohort, join)
    subject_column = normalise_column_name(subject_selector.column)
    date_column = joined_table.resolve_column(join.dates.table.column, "`dates: table`") if join.dates else None
    # A joined table must not rename the scans, so its `SCAN_COLUMNS` are not copied.
    skipped_columns = {*SCAN_COLUMNS, subject_column, date_column or _find_session_column(table, joined_table, cohort)}
    requested_columns = [joined_table.resolve_column(name, "`columns` of `join`") for name in join.columns]
    # Both mappings are keyed by the column's name in the result, which includes the prefix.
    source_columns = {
        normalise_column_name(join.prefix + column): column
        for column in requested_columns or joined_table.columns
        if column not in skipped_columns
    }
    joined_cells = {
        column: read_non_missing_cells(joined_table, source_column, cohort, column)
        for column, source_column in source_columns.items()
    }
    # A row with no values is not matched, so that an empty form cannot hide a completed one.
    joined_subjects = {
        row: extract_cell(row, subject_column, subject_selector.pattern)
        for row in joined_table.rows
        if any(row in cells for cells in joined_cells.values())
    }
    candidates = _match_subjects(table, joined_subjects, join)
    result = _match_visits(table, joined_table, candidates, cohort, join)
    messages += _summarise_matches(table, join, candidates, result)

    # The date column is added after matching, so that a row with only a date counts as having no values.
    if date_column:
        column = normalise_column_name(join.prefix + date_column)
        if column not in (*table.columns, *SCAN_COLUMNS):
            source_columns[column] = date_column
            joined_cells[column] = {}  # no cells to compare: the rows of one day may differ in the hour
    return _copy_columns(table, cohort, join, source_columns, joined_cells, result.matches)


def _read_joined_table(cohort: CohortSettings, join: JoinSettings) -> tuple[Table, ColumnSelector]:
    """Read `join.table`, and return it with the selector of its subject column.

    The selector is `join.subject` if set. Otherwise these columns are tried in order: the cohort's subject column,
    `subject` and `participant_id`.
    """
    if join.subject:
        selectors = [join.subject]
    else:
        selectors = [ColumnSelector(column="subject"), ColumnSelector(column="participant_id")]
        if "subject" in cohort.columns:
            selectors.insert(0, cohort.columns["subject"])
    for selector in selectors[:-1]:
        with suppress(MissingHeaderError):
            return read_table(join.table, [selector.column], join.sheet), selector
    try:
        return read_table(join.table, [selectors[-1].column], join.sheet), selectors[-1]
    except MissingHeaderError as error:
        raise error.replace_fix("Name the column of its subjects under its `join`, as `subject: PTID`.") from None


def _copy_columns(
    table: Table,
    cohort: CohortSettings,
    join: JoinSettings,
    source_columns: Mapping[str, str],
    joined_cells: Mapping[str, Mapping[Row, str]],
    matches: Mapping[Row, _Match],
) -> Table:
    """Return a copy of `table` with its missing cells filled from `matches`. Raise UserError if two values differ.

    `source_columns` and `joined_cells` hold each column's name and non-missing cells in the joined table. Both are
    indexed by the column's name in the result.
    """
    empty_cells = dict.fromkeys(source_columns, "")
    new_rows = {row: replace(row, cells=empty_cells | row.cells, source_rows={**row.source_rows}) for row in table.rows}
    for column, cells in joined_cells.items():
        existing_cells = read_non_missing_cells(table, column, cohort, column)
        for row, match in matches.items():
            source_row = _select_source_row(match.rows, cells, source_columns[column], join)
            if row not in existing_cells:
                new_rows[row].cells[column] = source_row.cells[source_columns[column]]
                new_rows[row].source_rows[column] = source_row
            elif source_row in cells and normalise_label(cells[source_row]) != normalise_label(existing_cells[row]):
                raise UserError(
                    f"{row.get_source_row(column)} has '{existing_cells[row]}' in '{column}', and line "
                    f"{source_row.line_number} of {join.table} has '{cells[source_row]}'. Under its `join`, list the "
                    "`columns` that you need, or set a `prefix`, such as `clinic_`, to keep both."
                )
    return Table(table.path, list(dict.fromkeys([*table.columns, *source_columns])), list(new_rows.values()))


def _select_source_row(rows: Sequence[Row], cells: Mapping[Row, str], column: str, join: JoinSettings) -> Row:
    """Return the first of the matched rows that has a value in `column`, or else the first row.

    Repeated rows may fill each other's blanks. Raise UserError if they hold different values.
    """
    filled_rows = [row for row in rows if row in cells]
    if not filled_rows:
        return rows[0]
    first_row = filled_rows[0]
    for row in filled_rows[1:]:
        if normalise_label(cells[row]) != normalise_label(cells[first_row]):
            scope = "one subject on one day" if join.dates else "one subject"
            fix = "Remove one" if join.dates else "Give `dates`"
            raise UserError(
                f"Lines {first_row.line_number} and {row.line_number} of {join.table} are of {scope}, and disagree on "
                f"'{column}'. {fix}, or list only the `columns` that you need under its `join`."
            )
    return first_row


def _match_subjects(table: Table, joined_subjects: Mapping[Row, str], join: JoinSettings) -> _Candidates:
    """Match the rows of both tables by subject. `joined_subjects` holds the subject of each usable joined row.

    Raise UserError if a joined row has an empty subject, or if the tables have no subject in common.
    """
    spelling_counts = Counter(map(normalise_name, {row.cells["subject"] for row in table.rows}))

    def get_subject_key(subject: str) -> str:
        """Return the normalised name, or the exact name if several of the cohort's subjects normalise to it."""
        normalised_name = normalise_name(subject)
        return f"'{subject}'" if spelling_counts[normalised_name] > 1 else normalised_name

    joined_rows: dict[str, list[Row]] = {}
    for row, subject in joined_subjects.items():
        # This happens under a merged cell. Skipping the row could give a scan the wrong assessment.
        if not subject:
            raise UserError(f"{row} has no subject. Fill it in or remove it.")
        joined_rows.setdefault(get_subject_key(subject), []).append(row)
    subject_keys = {row: get_subject_key(row.cells["subject"]) for row in table.rows}
    subject_keys = {row: subject_key for row, subject_key in subject_keys.items() if subject_key in joined_rows}
    if not subject_keys:
        examples = format_truncated_list(dict.fromkeys(joined_subjects.values()), 3) or "nobody"
        raise UserError(
            f"{join.table} has values for no subject of {table.path}, such as {table.rows[0].cells['subject']}. It has "
            f"them for {examples}. Check the `subject` of its `join`, which may have a `pattern`."
        )
    return _Candidates(subject_keys, joined_rows)


def _match_visits(
    table: Table, joined_table: Table, candidates: _Candidates, cohort: CohortSettings, join: JoinSettings
) -> _MatchResult:
    """Narrow each subject's joined rows down to those of each visit. Raise UserError if no visit has any.

    Rows are matched by nearest date if `join.dates` is set, or else by session if both tables have sessions. Otherwise
    each visit matches all the joined rows of its subject.
    """
    session_column = None if join.dates else _find_session_column(table, joined_table, cohort)
    if join.dates:
        result = _match_by_date(table, joined_table, candidates, cohort, join, join.dates)
    elif session_column:
        result = _match_by_session(candidates, session_column)
    else:
        matches = {row: _Match(candidates.joined_rows[key]) for row, key in candidates.subject_keys.items()}
        result = _MatchResult(matches, "subject")
    if not result.matches:
        fix = "Check its `dates` and `within_days`" if join.dates else "Name the sessions alike, or give `dates`"
        raise UserError(f"No visit of {table.path} matches a row of {join.table} by {result.criterion}. {fix}.")
    return result


def _match_by_date(
    table: Table,
    joined_table: Table,
    candidates: _Candidates,
    cohort: CohortSettings,
    join: JoinSettings,
    dates: JoinDates,
) -> _MatchResult:
    """Match each scan to its subject's joined rows of the nearest day, if that day is within `within_days`.

    Rows without a date are not matched. Raise UserError if one table has dates and the other has days from entry.
    """
    scan_dates = _parse_date_column(table, dates.scan, cohort, join_prefix="")
    joined_dates = _parse_date_column(joined_table, dates.table, cohort, join_prefix=join.prefix)
    if (scan_dates.interpretation == DAYS_FROM_ENTRY) != (joined_dates.interpretation == DAYS_FROM_ENTRY):
        raise UserError(
            f"The scans have {scan_dates.interpretation}, and {join.table} has {joined_dates.interpretation}, which "
            "cannot be compared. Name two columns of one kind under `dates`. If a spreadsheet turned dates into "
            "numbers, format them as dates."
        )
    rows_by_day: dict[str, dict[int, list[Row]]] = {key: {} for key in candidates.subject_keys.values()}
    undated_lines = []
    for subject_key, subject_rows_by_day in rows_by_day.items():
        for row in candidates.joined_rows[subject_key]:
            if row in joined_dates.days:
                subject_rows_by_day.setdefault(joined_dates.days[row], []).append(row)
            else:
                undated_lines.append(row.line_number)
    sorted_days = {subject_key: sorted(days) for subject_key, days in rows_by_day.items()}

    matches = {}
    for row, subject_key in candidates.subject_keys.items():
        if row not in scan_dates.days or not sorted_days[subject_key]:
            continue
        match = _find_nearest_day(scan_dates.days[row], sorted_days[subject_key], rows_by_day[subject_key])
        if join.within_days is None or match.days_apart <= join.within_days:
            matches[row] = match
    interpretations = " and ".join(dict.fromkeys([scan_dates.interpretation, joined_dates.interpretation]))
    return _MatchResult(matches, f"nearest date ({interpretations})", sorted(undated_lines))


def _parse_date_column(
    table: Table, selector: DateColumnSelector, cohort: CohortSettings, join_prefix: str
) -> ParsedDays:
    """Parse the non-missing cells of the column in `selector` into day numbers. Raise UserError if there are none.

    `join_prefix` is the join's `prefix` for a joined table, and "" for the cohort's table. It is used only to look up
    the column's `missing` codes, which the cohort declares under the prefixed name.
    """
    column = table.resolve_column(selector.column, "`dates`")
    dated_rows = read_non_missing_cells(table, column, cohort, normalise_column_name(join_prefix + column))
    cells = {row: extract_cell(row, column, selector.pattern) for row in dated_rows}
    if not cells:
        raise UserError(f"`dates` names the column '{column}' of {table.path}, which holds no values.")
    return parse_days(cells, column, selector.order)


def _find_nearest_day(scan_day: int, sorted_days: Sequence[int], rows_by_day: Mapping[int, list[Row]]) -> _Match:
    """Return the rows of the day that is nearest to `scan_day`. Of two equally near days, the earlier is chosen."""
    insertion_index = bisect_left(sorted_days, scan_day)
    neighbours = sorted_days[max(insertion_index - 1, 0) : insertion_index + 1]
    distances = [abs(day - scan_day) for day in neighbours]
    days_apart = min(distances)
    nearest_day = neighbours[distances.index(days_apart)]
    return _Match(rows_by_day[nearest_day], days_apart, is_tied=distances.count(days_apart) > 1)


def _find_session_column(table: Table, joined_table: Table, cohort: CohortSettings) -> str | None:
    """Return the joined table's column of sessions, if both tables have sessions."""
    column_names = ["session", "session_id"]
    selector = cohort.columns.get("session")
    if selector and not selector.pattern:
        column_names.append(normalise_column_name(selector.column))
    for column in column_names:
        if column in joined_table.columns and table.get_values("session"):
            return column
    return None


def _match_by_session(candidates: _Candidates, session_column: str) -> _MatchResult:
    """Match each scan to its subject's joined rows of the same session."""
    rows_by_visit: dict[tuple[str, str], list[Row]] = {}
    for subject_key, rows in candidates.joined_rows.items():
        for row in rows:
            rows_by_visit.setdefault((subject_key, _normalise_session(row.cells[session_column])), []).append(row)
    matches = {}
    for row, subject_key in candidates.subject_keys.items():
        visit = (subject_key, _normalise_session(row.cells["session"]))
        if visit in rows_by_visit:
            matches[row] = _Match(rows_by_visit[visit])
    return _MatchResult(matches, "session")


def _normalise_session(cell: str) -> str:
    """Return one spelling for equivalent session names, such as ses-V02 and v2."""
    return normalise_name(cell.casefold().removeprefix("ses-")) if has_value(cell) else ""


def _summarise_matches(table: Table, join: JoinSettings, candidates: _Candidates, result: _MatchResult) -> list[str]:
    """Return the lines in which `brainsweep check` counts the matched and unmatched visits."""
    # Each visit is represented by one row, which is a matched row if the visit has one.
    visit_rows: dict[str, Row] = {}
    for row in sorted(table.rows, key=lambda row: row not in result.matches):
        visit_rows.setdefault(format_visit_name(row.cells["subject"], row.cells.get("session", "")), row)
    matches = {visit: result.matches[row] for visit, row in visit_rows.items() if row in result.matches}

    headline = f"`join` matched {len(matches)} of {len(visit_rows)} visits to {join.table} by {result.criterion}"
    unmatched_reason = "have no row for their session"
    if join.dates:
        days_apart = [match.days_apart for match in matches.values()]
        headline += f", a median of {median(days_apart):g} days apart and at most {max(days_apart)}"
        unmatched_reason = "have no date"
        if join.within_days is not None:
            unmatched_reason += f", or no row within {join.within_days} days"
    unmatched_visits = {visit: row for visit, row in visit_rows.items() if visit not in matches}
    visits_by_reason = {
        "have no values for their subject": [
            visit for visit, row in unmatched_visits.items() if row not in candidates.subject_keys
        ],
        unmatched_reason: [visit for visit, row in unmatched_visits.items() if row in candidates.subject_keys],
        "lie midway between two rows, and take the earlier": [
            visit for visit, match in matches.items() if match.is_tied
        ],
    }
    lines = [headline]
    for reason, visits in visits_by_reason.items():
        if visits:
            lines.append(f"  {len(visits)} {reason}: {format_truncated_list(visits, 4)}")
    if result.undated_lines:
        examples = format_truncated_list(result.undated_lines, 4)
        lines.append(f"  {len(result.undated_lines)} of its rows have no date, and are not used: line {examples}")
    return lines
