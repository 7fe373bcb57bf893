"""Compare the members of a pool, which may spell, code or scale one column differently.

Members also have real differences, as children and adults or patients and controls do. A difference is therefore an
error only where it has the form of another coding or unit.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from brainsweep.cohorts.cleaning import get_accepted_values, get_missing_codes
from brainsweep.cohorts.column_types import is_site_column
from brainsweep.cohorts.external_validation import PLACEHOLDER, format_labels, format_recode, guess_category
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.variables import CellValue, fit_range, is_age_column, is_certain_unit_change
from brainsweep.config.study import Study
from brainsweep.tables.cells import is_number, normalise_label, parse_number
from brainsweep.tasks.base import Task
from brainsweep.utils.errors import UserError

BINARY_CODINGS = ({"0", "1"}, {"1", "2"}, {"-1", "1"})


def compare_member_columns(
    study: Study, task: Task, cohort_name: str, listing: CohortListing, column: str
) -> list[str]:
    """Compare one column between the members of a pool.

    Parameters
    ----------
    study
        The study. A value that the `recode` of the pool or of a member maps to itself is accepted.
    task
        The task that reads the column.
    cohort_name
        Any cohort of the task. A cohort that is not a pool passes.
    listing
        That cohort's listing.
    column
        The normalised name of a covariate or a label. A column that is named as a site passes.

    Returns
    -------
    list of str
        At most one warning, about a difference that may be real.

    Raises
    ------
    UserError
        If the members probably code or scale the column differently.
    """
    members = listing.settings.pool
    if not members or is_site_column(column):
        return []
    labels_by_member: dict[str, list[str]] = {}
    for row, cell in listing.table.get_values(column).items():
        labels_by_member.setdefault(row.cells["source"], []).append(normalise_label(cell))
    accepted_labels: set[str] = set()
    for name in (cohort_name, *members):
        accepted_labels |= get_accepted_values(study.cohorts[name], column)
    description = f"The column '{column}' of the pool '{cohort_name}'"
    is_numeric = listing.column_types[column] == "numeric"
    missing_codes = set(map(normalise_label, get_missing_codes(study, cohort_name, column))) - accepted_labels
    _reject_missing_codes(description, labels_by_member, missing_codes, is_numeric=is_numeric)

    warnings = []
    if not is_numeric or all(set(labels) in BINARY_CODINGS for labels in labels_by_member.values()):
        listed_labels = set(map(normalise_label, task.get_listed_values(column)))
        warnings += _compare_categories(description, column, labels_by_member, accepted_labels, listed_labels)
    if is_numeric:
        numbers_by_member = {member: list(map(parse_number, labels)) for member, labels in labels_by_member.items()}
        is_covariate = not task.settings.is_label_column(column) and not is_age_column(column)
        warnings += _compare_units(description, column, numbers_by_member, refuse_disjoint=is_covariate)
    return warnings[:1]


def compare_member_features(
    cohort_name: str, listing: CohortListing, columns: Sequence[str], values: Mapping[str, Sequence[CellValue]]
) -> list[str]:
    """Compare the units of each column of a feature table between the members of a pool.

    Parameters
    ----------
    cohort_name, listing
        A cohort's name and listing. A cohort that is not a pool passes.
    columns
        The names of the features.
    values
        The value of each of `columns`, by scan name.

    Returns
    -------
    list of str
        At most one warning, about a difference that may be real.

    Raises
    ------
    UserError
        If the members certainly use different units.
    """
    if not listing.settings.pool:
        return []
    members = [listing.rows[scan_name].cells["source"] for scan_name in values]
    warnings = []
    for column_index, column in enumerate(columns):
        numbers_by_member: dict[str, list[float]] = {}
        for member, scan_values in zip(members, values.values(), strict=True):
            value = scan_values[column_index]
            if value is not None:
                numbers_by_member.setdefault(member, []).append(float(value))
        description = f"The feature '{column}' of the pool '{cohort_name}'"
        warnings += _compare_units(description, column, numbers_by_member, refuse_disjoint=False)
    return warnings[:1]


def _reject_missing_codes(
    description: str, labels_by_member: Mapping[str, Sequence[str]], missing_codes: set[str], *, is_numeric: bool
) -> None:
    """Raise UserError if a member holds one of `missing_codes`. In a numeric column, the code must be an outlier."""
    other_labels = {label for labels in labels_by_member.values() for label in labels} - missing_codes
    value_range = fit_range(list(map(parse_number, other_labels))) if is_numeric else None
    for member, labels in labels_by_member.items():
        for code in sorted(missing_codes.intersection(labels)):
            if value_range is None or value_range.is_outlier(parse_number(code)):
                raise UserError(
                    f"{description} holds {code} in '{member}', which means no value in another member. Add it to the "
                    f"`missing` of '{member}'. If it is a real value there, map it to itself under `recode`."
                )


def _compare_categories(
    description: str,
    column: str,
    labels_by_member: Mapping[str, Sequence[str]],
    accepted_labels: set[str],
    listed_labels: Collection[str],
) -> list[str]:
    """Raise UserError if two members spell or code a category differently. Warn if they share no category.

    The warning needs at least two differing categories in each member. `accepted_labels` never count as a difference.
    If `listed_labels`, the values in the task's `classes` or `train_on`, is not empty, spellings are compared only
    between a listed and an unlisted value.
    """
    categories = {member: set(labels) for member, labels in labels_by_member.items()}
    warnings = []
    for first, second in permutations(categories, 2):
        first_only = categories[first] - categories[second] - accepted_labels
        second_only = categories[second] - categories[first] - accepted_labels
        conflicts = {label: _list_conflicts(label, first_only, listed_labels) for label in sorted(second_only)}
        is_binary_pair = categories[first] in BINARY_CODINGS and categories[second] in BINARY_CODINGS
        if not (any(conflicts.values()) or (is_binary_pair and first_only and second_only)):
            continue

        finding = (
            f"{description} holds {format_labels(sorted(categories[first]))} in '{first}', and "
            f"{format_labels(sorted(categories[second]))} in '{second}'."
        )
        if is_binary_pair or _are_codes_and_words(categories[first], categories[second]):
            replacements = dict.fromkeys(sorted(categories[second]), PLACEHOLDER)
        else:
            guesses = {label: guess_category(label, candidates) for label, candidates in conflicts.items()}
            replacements = {label: guess for label, guess in guesses.items() if guess}
        if replacements:
            explanation = f", with the value in '{first}' for each ?" if PLACEHOLDER in replacements.values() else ""
            raise UserError(
                f"{finding} Add `{format_recode(column, replacements)}` to the cohort '{second}'{explanation}. "
                "Map a value to itself if it really is different."
            )
        if categories[first].isdisjoint(categories[second]) and min(len(first_only), len(second_only)) > 1:
            warnings.append(f"{finding} If these are spellings of the same categories, use `recode`.")
    return warnings


def _list_conflicts(label: str, other_labels: Collection[str], listed_labels: Collection[str]) -> list[str]:
    """List the `other_labels` that differ from `label` in membership of `listed_labels`, or all if that is empty.

    Two values that `classes` or `train_on` both list, or both omit, need no common spelling.
    """
    if not listed_labels:
        return sorted(other_labels)
    return sorted(other for other in other_labels if (other in listed_labels) != (label in listed_labels))


def _are_codes_and_words(first_labels: set[str], second_labels: set[str]) -> bool:
    """Return whether one set has only numbers and the other has none."""
    if all(map(is_number, first_labels)):
        return not any(map(is_number, second_labels))
    return all(map(is_number, second_labels)) and not any(map(is_number, first_labels))


def _compare_units(
    description: str, column: str, numbers_by_member: Mapping[str, Sequence[float]], *, refuse_disjoint: bool
) -> list[str]:
    """Warn about each pair of members whose magnitudes differ.

    Raise UserError if their ranges are also disjoint, and either `refuse_disjoint` is set or no two populations could
    differ so much.
    """
    optional_ranges = {member: fit_range(numbers) for member, numbers in numbers_by_member.items()}
    ranges = {member: value_range for member, value_range in optional_ranges.items() if value_range is not None}
    warnings = []
    for first, second in permutations(ranges, 2):
        first_range = ranges[first]
        second_range = ranges[second]
        if not first_range.suggests_other_unit(numbers_by_member[second]):
            continue
        finding = f"{description} has {first_range} in '{first}', and {second_range} in '{second}'."
        is_disjoint = first_range.maximum < second_range.minimum or second_range.maximum < first_range.minimum
        is_mutual = second_range.suggests_other_unit(numbers_by_member[first])
        is_certain = is_certain_unit_change(column, first_range.magnitude, second_range.magnitude)
        if is_mutual and is_disjoint and (refuse_disjoint or is_certain):
            raise UserError(f"{finding} Convert them to one unit.")
        warnings.append(f"{finding} Check that the units agree.")
    return warnings
