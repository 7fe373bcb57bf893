"""Validate the columns of an external cohort against the schema of the training cohort.

Values that are probably coded or scaled differently are an error, and values that are only unusual give a warning.
A user confirms an unusual value by mapping it to itself under the external cohort's `recode`.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from statistics import median

from brainsweep.cohorts.cleaning import collect_labels, get_accepted_values
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.plan import CohortCases
from brainsweep.cohorts.variables import CellValue, NumericRange, Variable, is_certain_unit_change
from brainsweep.config.cohorts import CohortSettings
from brainsweep.tables.cells import is_number, normalise_label
from brainsweep.tasks.capabilities import CategoricalTask
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

MIN_UNLABELLED_FRACTION = 0.1  # of the cases, for blank targets to be taken for an absent class
MAX_CODE_COUNT = 5  # a numeric column with more distinct values is a measurement
MAX_OUT_OF_RANGE_FRACTION = 0.9  # of the distinct values, above which a different magnitude is an error
MIN_SPELLING_SIMILARITY = 0.85
PLACEHOLDER = "?"  # in a suggested `recode`, a value that the user must supply


def validate_external_values(
    variable: Variable,
    values: Sequence[CellValue],
    cohort_name: str,
    cohort: CohortSettings,
    *,
    is_target: bool = False,
) -> list[str]:
    """Compare the values of one column of an external cohort with the training cohort's.

    Parameters
    ----------
    variable
        The column's schema in the training cohort.
    values
        The value of each case of the external cohort.
    cohort_name
        The external cohort's name.
    cohort
        The external cohort's settings.
    is_target
        Whether the column is a regression target. A target may come from another population, so its unit is refused
        only if it is certainly different.

    Returns
    -------
    list of str
        Warnings about values that are only unusual.

    Raises
    ------
    UserError
        If the values are probably coded or scaled differently.
    """
    known_values = [value for value in values if value is not None]
    description = _describe_column(variable, cohort_name)
    if not known_values:
        return [f"{description} has no values, so the training mean is used."]
    accepted_labels = get_accepted_values(cohort, variable.column)
    label_counts = Counter(normalise_label(str(value)) for value in known_values)
    unconfirmed_labels = sorted(label_counts.keys() - accepted_labels)
    if not variable.is_numeric:
        _reject_missing_codes(variable, unconfirmed_labels, description)
        return _validate_categories(variable, label_counts, accepted_labels, description)
    training_range = variable.range
    if training_range is None:
        return []

    numbers = [float(value) for value in known_values]
    out_of_range_labels = [
        label for label in unconfirmed_labels if not training_range.minimum <= float(label) <= training_range.maximum
    ]
    _reject_missing_codes(variable, out_of_range_labels, description)
    if training_range.is_binary and out_of_range_labels and len(label_counts) <= MAX_CODE_COUNT:
        _validate_binary_coding(
            variable.column, training_range, numbers, sorted(label_counts), out_of_range_labels, description
        )

    comparison = (
        f"{description} ranges from {min(numbers):g} to {max(numbers):g}, and the training cohort has {training_range}."
    )
    if training_range.suggests_other_unit(numbers):
        magnitude = median(abs(number) for number in numbers if number)
        is_refusable = not is_target or is_certain_unit_change(variable.column, training_range.magnitude, magnitude)
        if is_refusable and len(out_of_range_labels) > MAX_OUT_OF_RANGE_FRACTION * len(label_counts):
            raise UserError(f"{comparison} Convert it to the training cohort's unit.")
        return [f"{comparison} Check that the units agree."]
    outlier_count = sum(map(training_range.is_outlier, numbers))
    if outlier_count:
        return [f"{comparison} The models extrapolate for {outlier_count} visits. Check that the units agree."]
    return []


def validate_external_classes(
    target: Variable, task: CategoricalTask, cohort_cases: CohortCases, cohort_name: str, listing: CohortListing
) -> None:
    """Check that no value of an external cohort's target is put in the wrong class, or in none, by its spelling.

    Parameters
    ----------
    target
        The target's schema in the training cohort.
    task
        The task, with its resolved classes.
    cohort_cases
        The task's cases in the external cohort.
    cohort_name, listing
        The external cohort's name and listing.

    Raises
    ------
    UserError
        If the cohort lacks a class and has new values or blanks that may stand for it, or if the class `other` would
        take a value that the training cohort lacks.
    """
    description = _describe_column(target, cohort_name)
    labels = _read_unconfirmed_labels(listing, target.column)
    _reject_missing_codes(target, labels, description)
    unknown_labels = sorted(filter(target.is_unknown_category, labels))

    present_classes = {case.truth for case in cohort_cases.cases}
    absent_classes = [name for name in task.class_names if name not in present_classes]
    if absent_classes:
        finding = f"{description} has nobody in the class '{absent_classes[0]}'"
        if unknown_labels:
            raise UserError(
                f"{finding}, and holds {format_labels(unknown_labels)}, which the training cohort lacks. "
                + _advise_category_recode(target, unknown_labels)
            )
        _reject_blank_targets(target.column, cohort_cases, listing, finding)

    other_labels = list(filter(task.is_in_other_class, unknown_labels))
    if other_labels:
        raise UserError(
            f"{description} holds {format_labels(other_labels)}, which the training cohort lacks, and `other` would "
            f"put it in the class '{task.map_to_class(other_labels[0])}'. "
            + _advise_category_recode(target, other_labels)
        )


def validate_external_missing_codes(variable: Variable, cohort_name: str, listing: CohortListing) -> None:
    """Raise UserError if an external cohort's column holds one of the training cohort's missing codes."""
    labels = _read_unconfirmed_labels(listing, variable.column)
    _reject_missing_codes(variable, labels, _describe_column(variable, cohort_name))


def guess_category(category: str, known_categories: Sequence[str]) -> str | None:
    """Return the one known category that abbreviates `category`, is abbreviated by it, or is spelled almost alike.

    Return None if `category` is a number, or unless exactly one of `known_categories` matches.
    """
    if is_number(category):
        return None
    matches = [known for known in known_categories if known.startswith(category) or category.startswith(known)]
    matches = matches or get_close_matches(category, known_categories, cutoff=MIN_SPELLING_SIMILARITY)
    return matches[0] if len(matches) == 1 else None


def format_recode(column: str, replacements: Mapping[str, str]) -> str:
    """Format a cohort's `recode` setting for one column as one line of YAML. `PLACEHOLDER` is left unquoted."""
    pairs = [
        f"{_quote_yaml(old)}: {new if new == PLACEHOLDER else _quote_yaml(new)}" for old, new in replacements.items()
    ]
    return f"recode: {{{_quote_yaml(column)}: {{{', '.join(pairs)}}}}}"


def format_labels(labels: Sequence[str]) -> str:
    """Format the first few labels in quotes, for a message."""
    return format_truncated_list(map(repr, labels))


def _describe_column(variable: Variable, cohort_name: str) -> str:
    """Return the phrase that starts every message about one column of an external cohort."""
    return f"The column '{variable.column}' of the external cohort '{cohort_name}'"


def _read_unconfirmed_labels(listing: CohortListing, column: str) -> set[str]:
    """Return a column's distinct normalised labels, except those that the cohort's `recode` maps to themselves."""
    return collect_labels(listing.table, column) - get_accepted_values(listing.settings, column)


def _validate_categories(
    variable: Variable, label_counts: Counter[str], accepted_labels: Collection[str], description: str
) -> list[str]:
    """Return a warning about the categories that the training cohort lacks, or raise UserError for another coding.

    Another coding is assumed if a new category resembles a known one, or if the cohorts share fewer than two categories
    (none, if the training cohort has only one). Site columns and `accepted_labels` only give the warning.
    """
    unknown_labels = sorted(filter(variable.is_unknown_category, label_counts))
    if not unknown_labels:
        return []
    finding = (
        f"{description} holds {format_labels(unknown_labels)}, which the training cohort lacks "
        f"(it has {format_labels(variable.categories)})."
    )
    unconfirmed_labels = [label for label in unknown_labels if label not in accepted_labels]
    has_similar_category = any(guess_category(label, variable.categories) for label in unconfirmed_labels)
    shared_count = len(label_counts) - len(unknown_labels)
    is_probably_recoded = has_similar_category or shared_count < min(2, len(variable.categories))
    if unconfirmed_labels and is_probably_recoded and not variable.is_site:
        raise UserError(f"{finding} {_advise_category_recode(variable, unconfirmed_labels)}")
    visit_count = sum(label_counts[label] for label in unknown_labels)
    return [f"{finding} The models have no estimate for these {visit_count} visits. If it is a spelling, use `recode`."]


def _validate_binary_coding(
    column: str,
    training_range: NumericRange,
    numbers: Sequence[float],
    labels: Sequence[str],
    out_of_range_labels: Sequence[str],
    description: str,
) -> None:
    """Raise UserError if a column that is binary in the training cohort has other codes in the external cohort."""
    # Both training values and the next one, such as 0, 1 and 2 alleles, are a count and not another coding.
    step = training_range.maximum - training_range.minimum
    has_both_values = {training_range.minimum, training_range.maximum} <= set(numbers)
    if has_both_values and all(float(label) == training_range.maximum + step for label in out_of_range_labels):
        return
    replacements = dict.fromkeys(out_of_range_labels if has_both_values else labels, PLACEHOLDER)
    raise UserError(
        f"{description} holds {format_truncated_list(labels)}, and the training cohort holds {training_range}. "
        f"{_advise_recode(column, replacements)} List a code for no value under `missing`."
    )


def _reject_blank_targets(column: str, cohort_cases: CohortCases, listing: CohortListing, finding: str) -> None:
    """Raise UserError if so many subjects have a blank target that a blank may stand for an absent class.

    `finding` names the absent class, and starts the error message.
    """
    blank_count = len(listing.table.rows) - len(listing.table.get_values(column))
    excluded_count = sum(map(len, cohort_cases.excluded_subjects.values()))
    if min(blank_count, excluded_count) >= max(2, MIN_UNLABELLED_FRACTION * len(cohort_cases.cases)):
        raise UserError(
            f"{finding}, and {blank_count} rows with no value. If a blank means that class, add "
            f'`recode: {{{_quote_yaml(column)}: {{"": VALUE}}}}`. If not, keep the labelled rows with `where`.'
        )


def _reject_missing_codes(variable: Variable, labels: Collection[str], description: str) -> None:
    """Raise UserError if one of `labels` means no value in the training cohort."""
    codes = [code for code in variable.missing_codes if normalise_label(code) in labels]
    if codes:
        setting = f"missing: {{{_quote_yaml(variable.column)}: [{', '.join(map(_quote_yaml, codes))}]}}"
        raise UserError(
            f"{description} holds {format_truncated_list(codes)}, which means no value in the training cohort. Add "
            f"`{setting}` to the external cohort. If it is a real value there, map it to itself under `recode`."
        )


def _advise_category_recode(variable: Variable, labels: Sequence[str]) -> str:
    """Return advice to recode each of `labels` as the most similar category of the training cohort."""
    replacements = {label: guess_category(label, variable.categories) or PLACEHOLDER for label in labels}
    return _advise_recode(variable.column, replacements)


def _advise_recode(column: str, replacements: Mapping[str, str]) -> str:
    """Return the sentences that tell the user to add a `recode` setting."""
    explanation = ", with the training cohort's value for each ?" if PLACEHOLDER in replacements.values() else ""
    return (
        f"Add `{format_recode(column, replacements)}` to the external cohort{explanation}. "
        "Map a value to itself if it really is new."
    )


def _quote_yaml(text: str) -> str:
    """Quote `text` for YAML's flow style, unless it is a plain word or number."""
    return text if re.fullmatch(r"-?\w[\w.-]*", text) else json.dumps(text, ensure_ascii=False)
