"""The table of local subjects that `adapt` is given, read with the model's schema."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from brainsweep.cohorts.column_types import is_site_column
from brainsweep.cohorts.controls import ControlSelector
from brainsweep.cohorts.variables import FEATURE_MARGIN, NumericRange, Variable
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.visits import Visit, create_visits_from_rows, read_visit_table
from brainsweep.tables.cells import normalise_label
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import Task, Truth
from brainsweep.tasks.capabilities import CategoricalTask
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

MAX_REPORTED_ROWS = 10
MAX_REPORTED_WARNINGS_PER_ROW = 3


@dataclass(frozen=True)
class LocalTable:
    """The rows that have a target, and what the adapted model must record about their columns.

    Attributes
    ----------
    rows, visits, truths
        Each row, its scans and values, and its class name or numeric target.
    sites
        By site column of the model, the sites that occur in the rows.
    ranges
        By column, the extended range of each feature that the scanner shifts out of its training range.
    messages
        Sentences about the rows that were left out, and warnings.
    """

    rows: list[Row]
    visits: list[Visit]
    truths: list[Truth]
    sites: dict[str, list[str]]
    ranges: dict[str, NumericRange]
    messages: list[str]


def read_local_table(description: ModelDescription, path: Path) -> LocalTable:
    """Read and validate the table of local subjects. As in a study, a row without a target is left out and reported.

    Parameters
    ----------
    description
        The description of the model to adapt, without any earlier adaptation.
    path
        A table with `subject`, the target, and the scans and columns that the model needs.

    Returns
    -------
    LocalTable

    Raises
    ------
    UserError
        If a row would bias the offset, or the table mixes sites that the model does not know.
    """
    task = description.create_task()
    variables = description.get_input_variables()
    target_column = task.settings.target
    label_variables = description.labels
    if not label_variables and description.target:  # a model that was saved without `labels`
        label_variables = [description.target]
    table = read_visit_table(path, description.inputs, variables, label_variables, ["subject", target_column])
    _validate_subject_cells(table)
    _validate_only_controls(task, table, path)

    target_variable = description.labels[0] if description.labels else None
    if isinstance(task, CategoricalTask):
        truths_by_row = _read_classes(task, target_variable, table)
    else:
        truths_by_row = _read_numbers(task, target_variable, table)
    messages = []
    unlabelled_lines = [row.line_number for row in table.rows if row not in truths_by_row]
    if unlabelled_lines:
        lines = format_truncated_list(unlabelled_lines)
        messages.append(f"Left out with no '{target_column}' that the model predicts: line {lines}.")
    table = replace(table, rows=list(truths_by_row))

    sites = _read_sites(variables, table)
    messages += _describe_mixed_sites(table, sites)
    ranges = _extend_ranges(variables, table)
    visits = create_visits_from_rows(table, description.inputs, _extend_variables(variables, sites, ranges))
    _validate_no_warnings(table.rows, visits, path)
    return LocalTable(table.rows, visits, list(truths_by_row.values()), sites, ranges, messages)


def _validate_subject_cells(table: Table) -> None:
    """Raise UserError if a row has no subject."""
    for row in table.rows:
        if not row.cells["subject"]:
            raise UserError(f"{row} has no subject. Fill it in or remove it.")


def _validate_only_controls(task: Task, table: Table, path: Path) -> None:
    """Raise UserError if the task trains only on the controls that `train_on` selects, and a row is not a control."""
    selector = ControlSelector(task.settings.target, task.settings.controls, table)
    non_control_lines = [row.line_number for row in table.rows if selector.get_group([row])]
    if non_control_lines:
        raise UserError(
            f"Line {format_truncated_list(non_control_lines)} of {path} is outside the model's `train_on`. "
            "Adapt on controls alone, or the others' gaps would be taken for the scanner's."
        )


def _validate_no_warnings(rows: Sequence[Row], visits: Sequence[Visit], path: Path) -> None:
    """Raise UserError if any visit has a warning: a missing value, an unknown category, another unit or an outlier."""
    problems = [
        f"line {row.line_number}: {format_truncated_list(visit.warnings, MAX_REPORTED_WARNINGS_PER_ROW)}"
        for row, visit in zip(rows, visits, strict=True)
        if visit.warnings
    ]
    if problems:
        summary = f"{len(problems)} rows of {path} would bias the offset. Correct or remove them."
        raise UserError("\n  ".join([summary, *problems[:MAX_REPORTED_ROWS]]))


def _read_numbers(task: Task, target_variable: Variable | None, table: Table) -> dict[Row, Truth]:
    """Return each row's numeric target, or raise UserError if the column seems to be in another unit."""
    target_column = task.settings.target
    truths_by_row = dict(task.read_truths(table, target_column))
    training_range = target_variable.range if target_variable else None
    numbers = [float(truth) for truth in truths_by_row.values()]
    if training_range and training_range.suggests_other_unit(numbers):
        raise UserError(
            f"The column '{target_column}' of {table.path} ranges from {min(numbers):g} to {max(numbers):g}, and the "
            f"training cohort has {training_range}. Convert it to the training cohort's unit."
        )
    return truths_by_row


def _read_classes(task: CategoricalTask, target_variable: Variable | None, table: Table) -> dict[Row, Truth]:
    """Return the class name of each row whose value belongs to a class.

    A value is mapped as in the study. A class's name is accepted too, unless the study's table had it as a value.

    A row whose value the study assigned to no class is omitted. Raise UserError for an unknown value.
    """
    class_names_by_label = {normalise_label(name): name for name in task.class_names}
    training_labels = target_variable.categories if target_variable else []
    truths_by_row: dict[Row, Truth] = {}
    for row, cell in task.read_truths(table, task.settings.target).items():
        label = normalise_label(str(cell))
        mapped_class = task.map_to_class(label)
        class_name = None if mapped_class is None else class_names_by_label.get(normalise_label(str(mapped_class)))
        is_listed_in_class = class_name is not None and not task.is_in_other_class(label)
        if not is_listed_in_class and label not in training_labels:
            # An unknown value may be a misspelling of any class, so the class of all other values does not take it,
            # unless the model was saved without the training cohort's values.
            fallback_class_name = class_name if target_variable is None else None
            class_name = class_names_by_label.get(label, fallback_class_name)
            if class_name is None:
                known_classes = format_truncated_list(task.class_names)
                raise UserError(f"{row} has the class '{cell}', and the model knows only {known_classes}.")
        if class_name is not None:
            truths_by_row[row] = class_name
    return truths_by_row


def _read_sites(variables: Sequence[Variable], table: Table) -> dict[str, list[str]]:
    """Return the labels in each of the model's site columns.

    Raise UserError if a column has several labels, and the model does not know all of them.
    """
    sites = {}
    for variable in variables:
        if not variable.is_site:
            continue
        labels = _list_distinct_labels(table, variable.column)
        if len(labels) > 1 and any(variable.is_unknown_category(label) for label in labels):
            raise UserError(
                f"{table.path} has the values {format_truncated_list(labels)} in '{variable.column}', and one offset "
                "suits one scanner. Adapt a copy of the model for each."
            )
        sites[variable.column] = labels
    return sites


def _describe_mixed_sites(table: Table, model_site_columns: Container[str]) -> list[str]:
    """Return a warning for each site column that the model does not read, and in which the rows differ.

    A column with as many distinct values as rows gives no warning.
    """
    warnings = []
    for column in table.columns:
        labels = _list_distinct_labels(table, column)
        if is_site_column(column) and column not in model_site_columns and 1 < len(labels) < len(table.rows):
            warnings.append(
                f"The column '{column}' has the values {format_truncated_list(labels)}, and one offset suits one "
                "scanner. If these are different scanners, adapt a copy of the model for each."
            )
    return warnings


def _list_distinct_labels(table: Table, column: str) -> list[str]:
    """Return the sorted, normalised values of `column`."""
    return sorted({normalise_label(value) for value in table.get_values(column).values()})


def _extend_ranges(variables: Sequence[Variable], table: Table) -> dict[str, NumericRange]:
    """Return, by column, an extended range for each numeric feature whose local median is outside its training range.

    One bound moves outwards by the distance from the range's midpoint to that median. A column that seems to be in
    another unit is skipped.
    """
    ranges = {}
    for variable in variables:
        training_range = variable.range
        if training_range is None or training_range.margin != FEATURE_MARGIN:  # not a numeric feature
            continue
        numbers = table.parse_numbers(variable.column).values()
        if not numbers:
            continue
        local_median = median(numbers)
        is_within_range = training_range.minimum <= local_median <= training_range.maximum
        if is_within_range or training_range.suggests_other_unit(numbers):
            continue
        shift = local_median - (training_range.minimum + training_range.maximum) / 2
        bounds = {"minimum": training_range.minimum + min(shift, 0), "maximum": training_range.maximum + max(shift, 0)}
        ranges[variable.column] = training_range.model_copy(update=bounds)
    return ranges


def _extend_variables(
    variables: Sequence[Variable], sites: dict[str, list[str]], ranges: dict[str, NumericRange]
) -> list[Variable]:
    """Return the schema that the local rows are validated against, which accepts the local `sites` and `ranges`."""
    extended_variables = []
    for variable in variables:
        extended_variable = variable.copy_with_extensions(sites, ranges)
        if extended_variable.is_numeric:
            # Formats 2 and 3 also list a number's training values as categories, which a new value need not be among.
            extended_variable = extended_variable.model_copy(update={"categories": []})
        extended_variables.append(extended_variable)
    return extended_variables
