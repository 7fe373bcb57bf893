"""A variable is the schema of one column that a model reads. It is fitted on the training cohort and saved."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import median
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from brainsweep.cohorts.cleaning import blank_column, recode_column
from brainsweep.tables.cells import normalise_label
from brainsweep.tables.table import Row, Table

CellValue = str | float | None  # a category, a number or no value

# A value is an outlier if it lies outside the training range by more than this fraction of the range's width.
# A table has many features, so their margin is wider.
COVARIATE_MARGIN = 0.5
FEATURE_MARGIN = 1.0
UNIT_RATIO = 8  # between typical magnitudes: below 10 (mm and cm) and 12 (months and years)
MIN_UNIT_SAMPLE_SIZE = 4
CERTAIN_UNIT_RATIO = 500  # below 1000 (mm³ and ml), and beyond any difference between populations
MAX_AGE_IN_YEARS = 125


class NumericRange(BaseModel):
    """A summary of the values of a numeric column in the training cohort.

    Attributes
    ----------
    minimum, maximum
        The extreme values.
    magnitude
        The median of the non-zero absolute values.
    margin
        The fraction of the range's width by which a value may lie outside the range without being an outlier.
    is_binary
        Whether the column has exactly two values, which are probably codes.
    """

    minimum: float
    maximum: float
    magnitude: float
    margin: float = COVARIATE_MARGIN
    is_binary: bool = False

    def __str__(self) -> str:
        """Format the range for a message, as "20 to 80" or "0 and 1"."""
        conjunction = "and" if self.is_binary else "to"
        return f"{self.minimum:g} {conjunction} {self.maximum:g}"

    def is_outlier(self, value: float) -> bool:
        """Return whether `value` is outside the range by more than `margin` times its width, or at all if binary.

        If the range is positive and spans less than a factor of `UNIT_RATIO`, a value below `minimum / (2 + 2 *
        margin)` is an outlier too.
        """
        if self.minimum <= value <= self.maximum:
            return False
        if self.is_binary:
            return True
        tolerance = self.margin * (self.maximum - self.minimum)
        # A change of unit can move values towards zero and still leave them well within the tolerance.
        if self.minimum > self.maximum / UNIT_RATIO and value < self.minimum / (2 + 2 * self.margin):
            return True
        return not self.minimum - tolerance <= value <= self.maximum + tolerance

    def suggests_other_unit(self, values: Iterable[float]) -> bool:
        """Return whether the typical magnitude of `values` differs from the range's by at least `UNIT_RATIO`.

        The required ratio is larger for a skewed column. Return False if `values` has fewer than `MIN_UNIT_SAMPLE_SIZE`
        non-zero numbers, or if the range has negative values or only zeros.
        """
        magnitudes = [abs(value) for value in values if value]
        if len(magnitudes) < MIN_UNIT_SAMPLE_SIZE or not self.magnitude or self.minimum < 0:
            return False
        # Samples of a skewed column, such as a lesion volume, differ widely in the same unit.
        max_ratio = UNIT_RATIO * max(1, self.maximum / (3 * self.magnitude))
        return not 1 / max_ratio < median(magnitudes) / self.magnitude < max_ratio


class Variable(BaseModel):
    """The schema of a numeric or categorical column.

    In models of formats 2 and 3, a column of whole numbers can be both numeric and categorical. The aliases are the
    keys of model.json and of cache keys, and must not change.

    Attributes
    ----------
    column
        The normalised column name.
    is_numeric
        Whether the values are read as numbers.
    categories
        The sorted, normalised labels of a categorical column.
    drop_first
        Whether two categories are encoded as one indicator, so that M/F gives the same model as 0/1.
    is_site
        Whether the categories are sites.
    range
        The values of a numeric column in the training cohort.
    missing_codes
        The study's codes for no value.
    recode
        The study's replacements, by the normalised label that they replace.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    column: str
    is_numeric: bool = Field(validation_alias="numeric", serialization_alias="numeric")
    categories: list[str] = []
    drop_first: bool = False
    is_site: bool = False
    range: NumericRange | None = None
    missing_codes: list[str] = Field(default=[], validation_alias="missing", serialization_alias="missing")
    recode: dict[str, str] = {}

    def __str__(self) -> str:
        """Format the column's name and type for a message."""
        if self.is_numeric:
            return f"{self.column} as a number"
        return f"{self.column} as {len(self.categories)} categories"

    def get_encoding(self) -> dict[str, Any]:
        """Return the fields that determine how values become model inputs, under their stored names, for cache keys."""
        return self.model_dump(include={"column", "is_numeric", "categories", "drop_first"})

    def copy_with_extensions(self, categories: Mapping[str, Sequence[str]], ranges: Mapping[str, NumericRange]) -> Self:
        """Return a copy that accepts more values. Use the copy to validate values, never to encode them.

        Parameters
        ----------
        categories
            Further categories, by column. Entries of other columns are ignored.
        ranges
            Replacement ranges, by column. Entries of other columns are ignored.
        """
        all_categories = sorted({*self.categories, *categories.get(self.column, [])})
        return self.model_copy(update={"categories": all_categories, "range": ranges.get(self.column, self.range)})

    def clean_cells(self, table: Table) -> None:
        """Apply the study's `recode` and `missing` to this column of `table`, in place."""
        recode_column(table, self.column, self.recode)
        blank_column(table, self.column, self.missing_codes)

    def read_values(self, table: Table, used_by: str) -> Mapping[Row, CellValue]:
        """Read this column of `table` as numbers or as text, according to the variable's type.

        Parameters
        ----------
        table
            The table to read.
        used_by
            The setting that names the column, which starts the error message.

        Returns
        -------
        mapping
            The value of each row that has one.

        Raises
        ------
        UserError
            If the column is absent, or if a numeric column holds text.
        """
        column = table.resolve_column(self.column, used_by)
        return table.parse_numbers(column) if self.is_numeric else table.get_values(column)

    def is_unknown_category(self, value: CellValue) -> bool:
        """Return whether the variable has categories and `value` is none of them."""
        return value is not None and bool(self.categories) and normalise_label(str(value)) not in self.categories


def fit_range(values: Collection[float], margin: float = COVARIATE_MARGIN) -> NumericRange | None:
    """Summarise the values of a numeric column.

    Parameters
    ----------
    values
        The column's numbers, without missing values.
    margin
        `COVARIATE_MARGIN` or `FEATURE_MARGIN`. `is_binary` is set only with `COVARIATE_MARGIN`.

    Returns
    -------
    NumericRange or None
        The summary, or None if `values` is empty.
    """
    if not values:
        return None
    magnitudes = [abs(value) for value in values if value]
    return NumericRange(
        minimum=min(values),
        maximum=max(values),
        magnitude=median(magnitudes) if magnitudes else 0,
        margin=margin,
        is_binary=len(set(values)) == 2 and margin == COVARIATE_MARGIN,
    )


def is_age_column(column: str) -> bool:
    """Return whether a normalised column name contains the word "age"."""
    return "age" in re.findall(r"[a-z]+", column)


def is_certain_unit_change(column: str, first_magnitude: float, second_magnitude: float) -> bool:
    """Return whether two very different magnitudes cannot be those of two populations, such as infants and adults.

    Parameters
    ----------
    column
        The normalised column name. An age is judged by the human lifespan, and any other column by the ratio.
    first_magnitude, second_magnitude
        The column's `NumericRange.magnitude` in two cohorts, in either order.
    """
    smaller, larger = sorted([first_magnitude, second_magnitude])
    if is_age_column(column):
        return smaller <= MAX_AGE_IN_YEARS < larger
    return larger >= CERTAIN_UNIT_RATIO * smaller
