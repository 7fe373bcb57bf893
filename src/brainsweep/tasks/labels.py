"""The interpretation of label columns as real tables spell them: class names, and the events of a survival task.

Tables mix spellings of one class, and mark missing values with codes such as 999 or "unknown". These functions raise an
error where a wrong guess would silently change the labels.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from brainsweep.config.tasks import OTHER_VALUES
from brainsweep.tables.cells import COMMON_MISSING_CODES, is_number, normalise_label, parse_number
from brainsweep.tables.sessions import get_natural_sort_key
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import Truth
from brainsweep.tasks.capabilities import LabelledCase
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion, format_truncated_list

MISSING_VALUE_WORDS = {
    "unknown",
    "unk",
    "missing",
    "not available",
    "not tested",
    "?",
    ".",
    "-",
    "--",
    "#value!",
    "#div/0!",
    "#ref!",
}
# The first five are too ordinary to suspect in a measurement, but not in a class label.
MISSING_CLASS_CODES = {9, 77, 88, 98, 99, *COMMON_MISSING_CODES}

# Whether the event happened, by the cell's value. A word is unambiguous, while a flag depends on the column's name.
EVENT_WORDS = {
    **dict.fromkeys(["dead", "deceased", "died", "death", "event"], True),
    **dict.fromkeys(["alive", "living", "censored"], False),
}
EVENT_FLAGS = {
    **dict.fromkeys(["1", "yes", "y", "true", "t"], True),
    **dict.fromkeys(["0", "no", "n", "false", "f"], False),
}

_DEATH = "(dead|death|died|deceased|event)"
# In a column with such a name, a 1 or a yes may mean that the event did not happen.
REVERSED_COLUMN_PATTERN = re.compile(
    rf"cens|cnsr|alive|living|free|lost|surviv(ed|or|ing|al$)|\bno[nt]? |\b0\W*{_DEATH}|{_DEATH}\W+0"
)
# A name such as `1-dead 0-alive` states that 1 is the event, although it matches the pattern above.
EXPLICIT_COLUMN_PATTERN = re.compile(rf"^\D*(1\W*{_DEATH}\W+0\W*[a-z]+|0\W*[a-z]+\W+1\W*{_DEATH})\W*$")


def find_likely_missing_codes(labels: Collection[str]) -> list[str]:
    """Find the labels that look like a code for a missing value.

    Parameters
    ----------
    labels
        The distinct values of a categorical column.

    Returns
    -------
    list of str
        The labels that are a usual word for a missing value, or a usual numeric code far from the other labels.
    """
    numbers = {label: parse_number(label) for label in labels if is_number(label)}
    ordinary_numbers = [number for number in numbers.values() if number not in MISSING_CLASS_CODES]
    minimum = min(ordinary_numbers, default=0)
    maximum = max(ordinary_numbers, default=0)

    def is_outlier(number: float) -> bool:
        """Return whether `number` lies far from the labels that are not usual codes."""
        if len(labels) == 2:  # -1 and 1 are a usual pair of classes
            return abs(number) > 98
        if not ordinary_numbers:
            return True
        return not 2 * minimum - maximum <= number <= 3 * maximum - 2 * minimum

    numeric_codes = {label for label, number in numbers.items() if number in MISSING_CLASS_CODES and is_outlier(number)}
    # Beside "+", the label "-" is a negative test result.
    words = MISSING_VALUE_WORDS - {"-"} if "+" in labels else MISSING_VALUE_WORDS
    return [label for label in labels if label in numeric_codes or normalise_label(label) in words]


def validate_class_values(task_name: str, classes: Mapping[str, list[str]], values: Iterable[Truth]) -> None:
    """Check a classification's `classes` against the values of its target column.

    Without this check, a mistyped value or a code for a missing value would silently join the class `other`.

    Parameters
    ----------
    task_name
        The name of the task, for error messages.
    classes
        The values of each class, as the study states them.
    values
        The values of the target column.

    Raises
    ------
    UserError
        If a listed value is in no row or in two classes, or if `other` would take a likely missing code.
    """
    listed_values = []
    for class_values in classes.values():
        if class_values != [OTHER_VALUES]:
            listed_values += class_values
    spellings = {normalise_label(str(value)): str(value) for value in values}

    for value in listed_values:
        if normalise_label(value) not in spellings:
            suggestion = format_suggestion(value, spellings.values())
            raise UserError(f"Task '{task_name}' lists the value '{value}', which no row has. {suggestion}")
    listed_counts = Counter(map(normalise_label, listed_values))
    for label, count in listed_counts.items():
        if count > 1:
            raise UserError(f"Task '{task_name}' lists the value '{label}' under two classes.")

    if [OTHER_VALUES] not in classes.values():
        return
    likely_codes = find_likely_missing_codes(spellings)
    lists_only_numbers = all(map(is_number, listed_values))
    for label in sorted(spellings.keys() - listed_counts.keys()):
        # A word among numbers is as suspect as a usual numeric code.
        is_suspect = parse_number(label) in COMMON_MISSING_CODES if is_number(label) else lists_only_numbers
        if is_suspect or label in likely_codes:
            raise UserError(
                f"Task '{task_name}' would put '{spellings[label]}' in the class `other`, and it may mean no value. "
                "List it under the cohort's `missing`, or give that class its values."
            )


def unify_class_spellings(
    task_name: str, stated_classes: Sequence[str], cases_by_cohort: Mapping[str, Sequence[LabelledCase]]
) -> dict[str, str]:
    """Set each case's `truth` to the commonest spelling of its class in the training cohort.

    Parameters
    ----------
    task_name
        The name of the task, for error messages.
    stated_classes
        The class names that the study states. If empty, the classes are the training cohort's, in natural order.
    cases_by_cohort
        The cases of each cohort, with the training cohort first. They are modified in place.

    Returns
    -------
    dict
        The class names in order, by their normalised label.

    Raises
    ------
    UserError
        If the training cohort has fewer than two classes, lacks a stated class, or lacks another cohort's class.
    """
    training_cohort = next(iter(cases_by_cohort))
    counts = Counter(str(case.truth) for case in cases_by_cohort[training_cohort])
    # The commonest spelling of a label comes last, and so overwrites the others.
    rarest_first = sorted(counts, key=lambda spelling: (counts[spelling], spelling))
    spellings = {normalise_label(spelling): spelling for spelling in rarest_first}

    class_names = list(stated_classes)
    if not class_names:
        class_names = sorted(spellings.values(), key=lambda name: get_natural_sort_key(name.casefold()))
    if len(spellings) < max(2, len(class_names)):
        present_classes = format_truncated_list(map(repr, spellings.values()))
        raise UserError(f"Task '{task_name}' has only the class {present_classes}. Check its `target`.")

    for cohort_name, cases in cases_by_cohort.items():
        for case in cases:
            label = normalise_label(str(case.truth))
            if label not in spellings:
                raise UserError(
                    f"Task '{task_name}': {case.subject} of the cohort '{cohort_name}' has the class '{case.truth}', "
                    f"which '{training_cohort}' lacks (it has {format_truncated_list(class_names)}). "
                    "Use the cohort's `recode`, or the task's `classes`."
                )
            case.truth = spellings[label]
    return {normalise_label(name): name for name in class_names}


def read_events(table: Table, column: str, event_values: Sequence[str], task_name: str) -> dict[Row, bool]:
    """Read whether each row's event happened.

    A reversed column would swap events and censoring, so any ambiguity is an error.

    Parameters
    ----------
    table
        A cohort's table.
    column
        The normalised name of the event column.
    event_values
        The values that mean that the event happened. If empty, they are inferred from usual words and flags.
    task_name
        The name of the task, for error messages.

    Returns
    -------
    dict
        True for an event and False for censoring, for each row that has a value.

    Raises
    ------
    UserError
        If a value is a likely missing code or is ambiguous, or if one of `event_values` is in no row.
    """
    cells = table.get_values(column)
    spellings = {normalise_label(cell): cell for cell in sorted(cells.values())}
    location = f"Task '{task_name}': the column '{column}' of {table.path}"

    missing_codes = find_likely_missing_codes(spellings)
    if missing_codes:
        raise UserError(
            f"{location} holds '{spellings[missing_codes[0]]}', which may mean no value. "
            "List it under the cohort's `missing`."
        )
    for value in event_values:
        # A mistyped value would otherwise censor the rows that it was meant for.
        if normalise_label(value) not in spellings:
            suggestion = format_suggestion(value, spellings.values())
            raise UserError(f"{location} lacks '{value}' of the `event_values`. {suggestion}")

    if event_values:
        event_labels = set(map(normalise_label, event_values))
        is_event: dict[str, bool | None] = {label: label in event_labels for label in spellings}
    else:
        is_event = {label: _infer_event(label, column) for label in spellings}
    if None in is_event.values():
        raise UserError(
            f"{location} holds {format_truncated_list(map(repr, spellings.values()))}, and it is not certain which of "
            "them means that the event happened. Name it in the task's `event_values`. "
            "All other values then count as censored."
        )
    return {row: bool(is_event[normalise_label(cell)]) for row, cell in cells.items()}


def _infer_event(label: str, column: str) -> bool | None:
    """Return whether a word, a flag, or both as in `1:deceased`, means an event. Return None if it is ambiguous."""
    flag, _, word = (part.strip() for part in label.partition(":"))
    word = word or flag
    if word in EVENT_WORDS:
        return EVENT_WORDS[word]
    column_words = column.replace("_", " ")
    if REVERSED_COLUMN_PATTERN.search(column_words) and not EXPLICIT_COLUMN_PATTERN.search(column_words):
        return None
    return EVENT_FLAGS.get(flag)
