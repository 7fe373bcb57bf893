"""Heuristics that propose tasks, confounds and column types from the names and the values of a table's columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import correlation

from brainsweep.cli.column_roles import (
    Role,
    extract_words,
    get_diagnosis_rank,
    infer_role,
    infer_unit,
    is_global_cdr,
    normalise_unit,
)
from brainsweep.cohorts.column_types import is_site_column
from brainsweep.cohorts.variables import CellValue
from brainsweep.config.cohorts import ColumnType
from brainsweep.config.tasks import OTHER_VALUES
from brainsweep.tables.cells import COMMON_MISSING_CODES, is_number

MAX_CLASS_COUNT = 5
MAX_DIAGNOSIS_COUNT = 10
MAX_CODE_COUNT = 30  # integers with no more distinct values than this may stand for categories
# Only the same quantity in another unit, or a year of birth beside an age, correlates as strongly as this.
SAME_QUANTITY_CORRELATION = 0.98

# A table with more unrecognised columns than this is an export, in which none of them stands out as a target.
MAX_UNKNOWN_TARGET_COUNT = 3
MAX_OUTCOMES_BEFORE_AGE = 2
MAX_AGE_YEARS = 110
IMPAIRED_CDR_LABELS = ("0.5", "1", "2", "3")

# Of two classes, the one with such a label is the reference, and the other is the one to detect.
_CONTROL_LABEL_PATTERN = re.compile(
    r"cn|cu|nl|nc|hc|td|tdc|ctl|ctrl|con|(healthy ?)?controls?|healthy|(cognitively )?normal|non ?demented|unimpaired"
    r"|typical|wild ?type|wt|unmethylated|negative|non ?responder|stable"
)
_PRENATAL_AGE_PATTERN = re.compile(r"gestational|postmenstrual")
_BASELINE_PATTERN = re.compile(r"\b(bl|baseline|entry|enroll?ment|recruitment)\b")
_SCAN_TIME_PATTERN = re.compile(r"scan|mr|imaging")
_DURATION_PATTERN = re.compile(r"\b(time|days?|weeks?|months?|years?|duration|follow ?up|fu|futime)\b")
_UNRELATED_DURATION_PATTERN = re.compile(
    r"\b(age|bl|since|per|pack)\b|birth|educ|school|disease dur|illness|symptom|smok|sleep|reaction|delay"
)
_SURVIVAL_PATTERN = re.compile(r"surv(?!e)|\b(os|pfs|dfs|rfs|efs|tte)\b|\b(time|days|weeks|months|years) (to|until)\b")
_EVENT_PATTERN = re.compile(r"event|status|censor|died|dea(d|th)|deceased|alive|relapse|recur|progress|conver")
# "status" after any word but "vital", as in the status of a gene, which is not an outcome.
_QUALIFIED_STATUS_PATTERN = re.compile(r"(?<=.)(?<!vital.)status")
_FOLLOW_UP_PATTERN = re.compile(r"follow ?up|\b(fu|last|contact|alive)\b|censor")
_CODE_NAME_PATTERN = re.compile(
    r"\b(race|ethnic\w*|group|dx\w*|diagnosis|(sub|geno)?type|apoe|hand(edness)?|marital|batch|wave|arm|country"
    r"|manufacturer|model|protocol|id|code)\b|^family$"
)

Columns = Mapping[str, Sequence[CellValue]]  # normalised column name → one value per scan, or None where it is missing


@dataclass(frozen=True)
class TaskProposal:
    """A column that could be the target of a task.

    Attributes
    ----------
    target
        The name of the column.
    kind
        "classification", "regression" or "survival".
    confounds
        The columns that the task should list as its confounds.
    event
        For a survival task, the column that records whether the event occurred. None if that is uncertain.
    censored_at
        For a survival task whose target is blank for censored subjects, the column with the end of their follow-up.
    role
        What the target's name says that it holds.
    is_recommended
        Whether the task may be enabled, rather than only offered in a comment.
    unit
        The unit of a numeric target, if it is known or usual.
    classes, positive
        The keys of a classification task, where its defaults would mislead.
    note
        A sentence about a guess that the user must check.
    """

    target: str
    kind: str
    confounds: list[str] = field(default_factory=list)
    event: str | None = None
    censored_at: str | None = None
    role: Role = Role.UNKNOWN
    is_recommended: bool = True
    unit: str | None = None
    classes: dict[str, list[str] | str] = field(default_factory=dict)
    positive: str | None = None
    note: str | None = None


def propose_tasks(columns: Columns, subjects: Sequence[str], stated_units: Mapping[str, str]) -> list[TaskProposal]:
    """Propose a task for each column that could be predicted. Identifiers, dates and sites are never proposed.

    Parameters
    ----------
    columns
        The table's columns, without those that identify the scans.
    subjects
        The subject of each scan.
    stated_units
        The units that the dataset states, by column.

    Returns
    -------
    list of TaskProposal
        The survival tasks whose event is known, and then the others in the order of `Role`. The age follows at most
        `MAX_OUTCOMES_BEFORE_AGE` others.
    """
    columns = {column: values for column, values in columns.items() if infer_role(column) is not Role.TECHNICAL}
    proposals = []
    for column, values in columns.items():
        kind = _infer_task_kind(column, dict(zip(subjects, values, strict=True)))
        if kind is None or infer_role(column) is Role.SITE:
            continue
        proposal = _create_proposal(column, kind, columns)
        if kind == "classification":
            proposals.append(_add_classes(proposal, values))
        else:
            proposals.append(_add_unit(proposal, values, stated_units.get(column)))

    auxiliary_columns = {column for proposal in proposals for column in (proposal.event, proposal.censored_at)}
    proposals = [proposal for proposal in proposals if proposal.target not in auxiliary_columns]
    unrecommended_roles = {Role.BACKGROUND}
    if sum(proposal.role is Role.UNKNOWN for proposal in proposals) > MAX_UNKNOWN_TARGET_COUNT:
        unrecommended_roles.add(Role.UNKNOWN)
    proposals = [replace(proposal, is_recommended=proposal.role not in unrecommended_roles) for proposal in proposals]
    return _sort_proposals(proposals, columns)


def propose_column_types(columns: Columns) -> dict[str, ColumnType]:
    """Guess the type of each column of integers that could hold either codes or measurements.

    Parameters
    ----------
    columns
        The table's columns, without those that identify the scans.

    Returns
    -------
    dict
        The guessed type of each uncertain column, for the user to review.
    """
    column_types: dict[str, ColumnType] = {}
    for column, values in columns.items():
        column_type = _guess_uncertain_type(column, [value for value in values if value is not None])
        if column_type:
            column_types[column] = column_type
    return column_types


def _guess_uncertain_type(column: str, values: Sequence[CellValue]) -> ColumnType | None:
    """Guess a column's type from its name and its non-missing `values`. Return None if the type is not in doubt."""
    distinct_values = set(values)
    if len(distinct_values) < 3 or is_site_column(column):
        return None
    # Numbers arrive as text where the column schema has already guessed that they are codes.
    if all(isinstance(value, str) and is_number(value) for value in distinct_values):
        return "categorical"
    if not all(isinstance(value, float) and value % 1 == 0 for value in distinct_values):
        return None
    words = extract_words(column)
    is_time = _DURATION_PATTERN.search(words) or re.search(r"\bage\b", words)
    if _CODE_NAME_PATTERN.search(words) and not is_time:
        return "categorical"
    if len(distinct_values) <= min(MAX_CODE_COUNT, len(values) / 2):
        return "numeric"
    return None


def _infer_task_kind(column: str, values_by_subject: Mapping[str, CellValue]) -> str | None:
    """Return "regression" for many distinct numbers, "classification" for a few distinct values, or else None."""
    distinct_values = set(values_by_subject.values()) - {None}
    is_numeric = all(isinstance(value, float) for value in distinct_values)
    is_continuous = is_numeric and len(distinct_values) > min(MAX_CLASS_COUNT, len(values_by_subject) / 2)
    if is_continuous and not is_global_cdr(column):
        return "regression"
    max_class_count = MAX_DIAGNOSIS_COUNT if infer_role(column) is Role.DIAGNOSIS else MAX_CLASS_COUNT
    if 2 <= len(distinct_values) <= max_class_count:
        return "classification"
    return None


def _create_proposal(column: str, kind: str, columns: Columns) -> TaskProposal:
    """Create the proposal for a column, with its confounds and its role. A time to an event becomes a survival task."""
    confounds = _propose_confounds(column, columns)
    if kind == "regression" and _is_time_to_event(column, columns):
        event = _find_event_column(column, columns)
        censored_at = _find_follow_up_column(column, event, columns) if event else None
        return TaskProposal(column, "survival", confounds, event, censored_at, Role.OUTCOME)
    role = infer_role(column)
    if role is Role.DIAGNOSIS and kind == "regression":  # such as `depression_score`
        role = Role.UNKNOWN
    return TaskProposal(column, kind, confounds, role=role)


def _add_unit(proposal: TaskProposal, values: Sequence[CellValue], stated_unit: str | None) -> TaskProposal:
    """Give a numeric target the unit that the dataset or its name states. A plausible age defaults to years."""
    if stated_unit:
        return replace(proposal, unit=normalise_unit(stated_unit))
    unit = infer_unit(proposal.target, is_time=proposal.role is Role.AGE or proposal.kind == "survival")
    if unit or proposal.role is not Role.AGE:
        return replace(proposal, unit=unit)
    ages = [value for value in values if isinstance(value, float) and value not in COMMON_MISSING_CODES]
    if not all(0 <= age <= MAX_AGE_YEARS for age in ages) or _PRENATAL_AGE_PATTERN.search(proposal.target):
        return replace(proposal, note=f"Add the `unit` of '{proposal.target}', which the table does not state.")
    return replace(proposal, unit="years", note=f"'{proposal.target}' is assumed to be in years.")


def _add_classes(proposal: TaskProposal, values: Sequence[CellValue]) -> TaskProposal:
    """Make the patients the positive class of a diagnosis or an outcome, or note that the labels do not name them."""
    labels = sorted({f"{value:g}" if isinstance(value, float) else value for value in values if value is not None})
    impaired_labels = [label for label in labels if label in IMPAIRED_CDR_LABELS]
    if is_global_cdr(proposal.target) and "0" in labels and impaired_labels:
        # Any further label is not a rating, such as -1 or "unknown", and must not count as impaired.
        has_only_ratings = len(labels) == 1 + len(impaired_labels)
        impaired_values = OTHER_VALUES if has_only_ratings else impaired_labels
        return replace(proposal, classes={"normal": ["0"], "impaired": impaired_values})
    if len(labels) != 2 or proposal.role not in (Role.DIAGNOSIS, Role.OUTCOME):
        return proposal
    patient_labels = [label for label in labels if not _CONTROL_LABEL_PATTERN.fullmatch(extract_words(label.lower()))]
    if len(patient_labels) == 1:
        return replace(proposal, positive=patient_labels[0])
    if [label.lower() for label in labels] in (["0", "1"], ["no", "yes"], ["false", "true"]):
        return proposal
    note = f"Add `positive`: the class of '{proposal.target}' to detect, {labels[0]} or {labels[1]}."
    return replace(proposal, note=note)


def _sort_proposals(proposals: Sequence[TaskProposal], columns: Columns) -> list[TaskProposal]:
    """Sort proposals as `propose_tasks` describes, with the most suitable column of each role first."""

    def get_sort_key(proposal: TaskProposal) -> tuple[object, ...]:
        if proposal.event:
            return (0,)
        diagnosis_rank = get_diagnosis_rank(proposal.target) if proposal.role is Role.DIAGNOSIS else 0
        return (proposal.role.value, diagnosis_rank, _rank_column(proposal.target, columns))

    sorted_proposals = sorted(proposals, key=get_sort_key)
    age_proposal = next((proposal for proposal in sorted_proposals if proposal.role is Role.AGE), None)
    if age_proposal:
        index = min(sorted_proposals.index(age_proposal), MAX_OUTCOMES_BEFORE_AGE)
        sorted_proposals.remove(age_proposal)
        sorted_proposals.insert(index, age_proposal)
    return sorted_proposals


def _rank_column(column: str, columns: Columns) -> tuple[int, ...]:
    """Return a sort key among columns of one role, which puts first a nearly complete one that is true at the scan."""
    values = [value for value in columns[column] if value is not None]
    known_count = sum(value not in COMMON_MISSING_CODES for value in values)
    words = extract_words(column)
    return (
        round(5 * (1 - known_count / len(columns[column]))),  # the missing fraction, in fifths
        infer_role(column) is Role.AGE and not isinstance(values[0], float),
        bool(_BASELINE_PATTERN.search(words)),
        not _SCAN_TIME_PATTERN.search(words),
        len(column),
    )


def _propose_confounds(target: str, columns: Columns) -> list[str]:
    """List the best column of age, the best of sex, and every site, without those that are `target` in another form."""
    target_role = Role.AGE if "age" in extract_words(target).split() else infer_role(target)
    confounds = []
    for role in (Role.AGE, Role.SEX, Role.SITE):
        candidates = [column for column in columns if infer_role(column) is role]
        if role is target_role or any(_is_same_quantity(columns[target], columns[column]) for column in candidates):
            continue
        candidates.sort(key=lambda column: _rank_column(column, columns))
        confounds += candidates if role is Role.SITE else candidates[:1]
    return confounds


def _is_same_quantity(first_values: Sequence[CellValue], second_values: Sequence[CellValue]) -> bool:
    """Return whether two continuous columns are almost perfectly correlated.

    The result is False if either has at most `MAX_CLASS_COUNT` distinct numbers in the rows where both have one.
    """
    first_numbers = []
    second_numbers = []
    for first, second in zip(first_values, second_values, strict=True):
        if isinstance(first, float) and isinstance(second, float):
            first_numbers.append(first)
            second_numbers.append(second)
    # Columns with few values may agree because one truly confounds the other, as a site can confound a diagnosis.
    if min(len(set(first_numbers)), len(set(second_numbers))) <= MAX_CLASS_COUNT:
        return False
    return abs(correlation(first_numbers, second_numbers)) > SAME_QUANTITY_CORRELATION


def _list_event_columns(columns: Columns) -> list[str]:
    """List the binary columns whose names suggest an event or a status."""
    return [
        column for column, values in columns.items() if _EVENT_PATTERN.search(column) and len(set(values) - {None}) == 2
    ]


def _is_time_to_event(column: str, columns: Columns) -> bool:
    """Return whether `column` is named as a survival time, or as a duration in a table that has an event column."""
    words = extract_words(column)
    if _SURVIVAL_PATTERN.search(words):
        return True
    is_duration = _DURATION_PATTERN.search(words) and not _UNRELATED_DURATION_PATTERN.search(words)
    return bool(is_duration and _list_event_columns(columns))


def _find_event_column(time_column: str, columns: Columns) -> str | None:
    """Return the column that records whether `time_column` ended in the event, or None unless exactly one fits.

    A column that shares a word with `time_column` is preferred: for `os_months`, `os_status` precedes `died`.
    """
    time_words = set(_DURATION_PATTERN.sub("", extract_words(time_column)).split()) - {"to", "until", "of", "in"}
    event_columns = _list_event_columns(columns)
    candidates = [column for column in event_columns if time_words & set(extract_words(column).split())]
    if not candidates:
        candidates = [
            column for column in event_columns if _EVENT_PATTERN.search(_QUALIFIED_STATUS_PATTERN.sub("", column))
        ]
    return candidates[0] if len(candidates) == 1 else None


def _find_follow_up_column(time_column: str, event_column: str, columns: Columns) -> str | None:
    """Find the column with the censoring times of the rows in which `time_column` is blank, or return None.

    For one value of `event_column`, it must be the only column named as a follow-up time that has a number where
    `time_column` is blank, in more than half of the rows with that value.
    """
    if _FOLLOW_UP_PATTERN.search(extract_words(time_column)):
        return None
    follow_up_columns = [
        column
        for column in columns
        if _FOLLOW_UP_PATTERN.search(extract_words(column)) and _is_time_to_event(column, columns)
    ]
    for outcome in dict.fromkeys(value for value in columns[event_column] if value is not None):
        outcome_rows = [index for index, value in enumerate(columns[event_column]) if value == outcome]
        blank_rows = [index for index in outcome_rows if columns[time_column][index] is None]
        candidates = []
        for column in follow_up_columns:
            filled_count = sum(isinstance(columns[column][index], float) for index in blank_rows)
            if filled_count > len(outcome_rows) / 2:
                candidates.append(column)
        if len(candidates) == 1:
            return candidates[0]
    return None
