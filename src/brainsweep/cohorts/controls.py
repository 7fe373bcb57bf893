"""Apply a task's `train_on`, which separates the controls from the other groups.

A *control* is a visit that has one of the listed values in every `train_on` column. Models are fitted and scored on
the controls only.
"""

from collections.abc import Mapping, Sequence

from brainsweep.tables.cells import normalise_label
from brainsweep.tables.table import Row, Table
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion, format_truncated_list


class ControlSelector:
    """Assigns the visits of one table to the controls or to another group.

    Parameters
    ----------
    task_name
        The task's name, for error messages.
    train_on
        The values that a control may have, by column. If this is empty, every visit is a control.
    table
        The table that holds those columns.

    Attributes
    ----------
    control_values
        `train_on`, by normalised column name.
    cells
        The non-empty cells of each of those columns, by row.

    Raises
    ------
    UserError
        If `table` lacks one of the columns.
    """

    def __init__(self, task_name: str, train_on: Mapping[str, Sequence[str]], table: Table) -> None:
        self._used_by = f"`train_on` of task '{task_name}'"
        self._table_path = table.path
        self.control_values = {table.resolve_column(name, self._used_by): values for name, values in train_on.items()}
        self.cells = {column: table.get_values(column) for column in self.control_values}
        # Of several spellings of one label, the first in sorted order names the group.
        self._spellings = {
            column: {normalise_label(cell): cell for cell in sorted(cells.values(), reverse=True)}
            for column, cells in self.cells.items()
        }

    def validate_values(self) -> None:
        """Raise UserError if `train_on` lists a value that no row has.

        A mistyped value would otherwise turn its controls into a group of patients without any message.
        """
        for column, values in self.control_values.items():
            spellings = self._spellings[column]
            for value in values:
                if normalise_label(value) not in spellings:
                    raise UserError(
                        f"{self._used_by} lists the {column} '{value}', which no row of {self._table_path} has. "
                        + format_suggestion(value, spellings.values())
                    )

    def get_group(self, visit_rows: Sequence[Row]) -> str:
        """Return the name of a visit's group.

        Parameters
        ----------
        visit_rows
            The rows of one visit.

        Returns
        -------
        str
            "" for a control. Otherwise, the values that exclude the visit from the controls, such as "AD" or "no dx".

        Raises
        ------
        UserError
            If the rows have different values in a `train_on` column.
        """
        descriptions = []
        for column, cells in self.cells.items():
            labels = {normalise_label(cells[row]) for row in visit_rows if row in cells}
            if len(labels) > 1:
                lines = format_truncated_list(row.line_number for row in visit_rows)
                raise UserError(f"Lines {lines} of {visit_rows[0].path} are one visit, but disagree on '{column}'.")
            label = next(iter(labels), "")
            if not label:
                descriptions.append(f"no {column}")
            elif label not in map(normalise_label, self.control_values[column]):
                spelling = self._spellings[column][label]
                descriptions.append(f"{column}: {spelling}" if len(self.cells) > 1 else spelling)
        return ", ".join(descriptions)
