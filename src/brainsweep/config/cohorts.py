"""The settings of a cohort: a set of scans and the tables that hold their labels."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from brainsweep.config.base import Settings, UniqueList, UserPath
from brainsweep.tables.cells import normalise_column_name, normalise_label

ColumnRole = Literal["subject", "image", "session", "run", "modality", "fold", "source"]
ColumnType = Literal["numeric", "categorical"]
DEFAULT_WITHIN_DAYS = 180


def _allow_shorthand(key: str) -> BeforeValidator:
    """Create a validator that reads a bare string or list as the mapping `{key: value}`."""

    def expand_shorthand(value: object) -> object:
        return {key: value} if isinstance(value, str | list) else value

    return BeforeValidator(expand_shorthand)


def _wrap_in_list(value: object) -> list[object]:
    """Return a list unchanged, and wrap any other value in one."""
    return value if isinstance(value, list) else [value]


def _drop_null_codes(codes: object) -> list[object]:
    """Return `codes` as a list, without the None that YAML reads for `null`. A cell "null" is always missing."""
    return [code for code in _wrap_in_list(codes) if code is not None]


def _get_missing_codes_form(value: object) -> str:
    """Return the tag of the form in which a cohort's `missing` is written."""
    return "by column" if isinstance(value, dict) else "list"


CodeList = Annotated[UniqueList[str], BeforeValidator(_drop_null_codes)]
MissingCodes = Annotated[
    Annotated[CodeList, Tag("list")] | Annotated[dict[str, CodeList], Tag("by column")],
    Discriminator(_get_missing_codes_form),
]
EntityValues = Annotated[list[str | None], Field(min_length=1), BeforeValidator(_wrap_in_list)]


class ColumnSelector(Settings):
    """A column of a table, or the part of each of its cells that matches a pattern."""

    column: str
    """The name of the column."""
    pattern: str | None = None
    """A regular expression to search each cell for. The value is its first group, or else its whole match."""

    @field_validator("pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        """Reject a pattern that does not compile."""
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error}).") from None
        return pattern


class DateColumnSelector(ColumnSelector):
    """A column of dates, or of days since entry into a study."""

    order: Literal["day-first", "month-first", "year-first"] | None = None
    """The order of the parts of a date such as 01/02/20, where the column's other dates do not determine it."""


class RowFilter(Settings):
    """The condition that a row's value in one column must meet for the row to be kept."""

    values: UniqueList[str] = []
    """The accepted values."""
    min: float | None = None
    """The lowest accepted number."""
    max: float | None = None
    """The highest accepted number."""


class JoinDates(Settings):
    """The two date columns that are compared to match each scan with a row of a joined table."""

    scan: Annotated[DateColumnSelector, _allow_shorthand("column")]
    """The date column of the cohort."""
    table: Annotated[DateColumnSelector, _allow_shorthand("column")]
    """The date column of the joined table."""


class JoinSettings(Settings):
    """A further table whose columns are added to a cohort."""

    table: UserPath
    """A TSV, CSV or Excel file with a row per subject or per assessment."""
    sheet: str | None = None
    """The sheet to read, in a workbook where several sheets have the subject column."""
    subject: Annotated[ColumnSelector | None, _allow_shorthand("column")] = None
    """The table's subject column, or `{column:, pattern:}`. By default the cohort's, `subject` or `participant_id`."""
    dates: JoinDates | None = None
    """Give each scan the row that is nearest in time: `{scan: scan_date, table: EXAMDATE}`. Each is a column of dates
    or of days from entry, or `{column:, pattern:, order:}` in `day-first`, `month-first` or `year-first` order."""
    within_days: int | None = Field(default=None, ge=0)
    """The maximum number of days between a scan and that row. By default 180, and `null` for no limit."""
    columns: UniqueList[str] = []
    """The columns to add. By default, all."""
    prefix: str = ""
    """A prefix for the names of the added columns, to distinguish them from the cohort's."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_within_days(cls, raw_settings: Any) -> Any:
        """Apply the default of `within_days` to a join by date, while keeping an explicit `null`."""
        if isinstance(raw_settings, dict) and raw_settings.get("dates"):
            return {"within_days": DEFAULT_WITHIN_DAYS} | raw_settings
        return raw_settings

    @model_validator(mode="after")
    def _validate_within_days(self) -> Self:
        """Reject `within_days` in a join that is not by date."""
        if self.within_days is not None and not self.dates:
            raise ValueError("`within_days` needs `dates`, such as {scan: scan_date, table: EXAMDATE}.")
        return self


class CohortSettings(Settings):
    """A set of scans and their labels, from a table, a BIDS directory, other cohorts or a generator."""

    table: UserPath | None = None
    """A TSV, CSV or Excel file with one row per scan, or with `images`, per visit."""
    bids: UserPath | None = None
    """In place of a table: a BIDS directory, with labels in participants.tsv and the sessions files."""
    entities: dict[str, EntityValues] = {}
    """The BIDS entities that a file's name must have: `{space: null, desc: preproc}`. `null` means absent."""
    pool: UniqueList[str] = []
    """In place of a table: other cohorts to combine, with a `source` column. Subjects become `{source}-{subject}`."""
    synthetic: int | None = Field(default=None, ge=1, le=10_000)
    """In place of a table: the number of synthetic heads to generate, with the columns `age` and `group`."""
    lesions: bool = False
    """Add lesions to the synthetic heads, with their masks in the column `lesion`."""
    sheet: str | None = None
    """The sheet to read, in a workbook where several sheets have the required columns."""
    columns: dict[ColumnRole, Annotated[ColumnSelector, _allow_shorthand("column")]] = {}
    """Which column is the `subject`, `session` and so on: `{subject: SUB_ID}`, or `{subject: {column:, pattern:}}`."""
    images: dict[str, str] = {}
    """A path per modality, filled from any column: `{T1w: "raw/{SITE_ID}/{SUB_ID:0>7}*.nii.gz"}`."""
    series: str | dict[str, str] = ""
    """The DICOM series to read, by number or description, or one per modality: `{T1w: "*mprage*", T2w: "{column}"}`."""
    join: Annotated[list[Annotated[JoinSettings, _allow_shorthand("table")]], BeforeValidator(_wrap_in_list)] = []
    """Further tables, whose columns are added by subject, and by nearest date if `dates` is given."""
    missing: MissingCodes = []
    """Codes for a missing value, besides a blank, `n/a`, `NA`, `NaN`, `null` and `#N/A`: in every column,
    as `[-9999]`, or by column, as `{apoe: [9]}`."""
    column_types: dict[str, ColumnType] = {}
    """The types of columns: `{race: categorical}`. By default, numbers are `numeric` unless they are sites, batches or
    `split_by` groups."""
    recode: dict[str, dict[str, str | None]] = {}
    """Values to replace as the table is read, by column: `{sex: {male: M, female: F}}`. `""` is a missing value."""
    shares_sites_with: UniqueList[str] = []
    """The cohorts whose site labels mean the same sites. Otherwise the sites of an external cohort, or of a member of
    a pool, are its own."""
    where: dict[str, Annotated[RowFilter, _allow_shorthand("values")]] = {}
    """The rows to keep: `{group: [AD, CN], age: {min: 2, max: 39}}`, with both ends included."""
    exclude: UniqueList[str] = []
    """Subjects or scans to leave out."""
    stratify: UniqueList[str] | None = None
    """The columns that the folds balance; numbers are binned. By default, the targets of the cohort's tasks."""
    bin_widths: dict[str, Annotated[float, Field(gt=0)]] = {}
    """Numeric columns of `stratify` to cut into bins of a fixed width, such as `{age: 5}`, and not of equal size."""
    split_by: str | None = None
    """A column, such as `site`, whose groups are held out whole, in the inner splits too."""

    @field_validator("recode")
    @classmethod
    def _validate_recode(cls, recode: dict[str, dict[str, str | None]]) -> dict[str, dict[str, str | None]]:
        """Reject recoding `subject` or `image`, and columns or replacements that conflict once normalised."""
        if len(set(map(normalise_column_name, recode))) < len(recode):
            raise ValueError("a column is listed twice. Letter case makes no difference.")
        for column, replacements in recode.items():
            if normalise_column_name(column) in ("subject", "image"):
                raise ValueError(f"'{column}' cannot be recoded. Use `same_person`, or a `pattern` under `columns`.")
            new_labels: dict[str, str] = {}
            for old_value, new_value in replacements.items():
                new_label = normalise_label(new_value or "")
                first_new_label = new_labels.setdefault(normalise_label(old_value), new_label)
                if first_new_label != new_label:
                    raise ValueError(
                        f"'{old_value}' of '{column}' has two replacements. Letter case makes no difference."
                    )
        return recode

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        """Require exactly one source of scans, and reject the keys that do not apply to it."""
        sources = [source for source in (self.table, self.bids, self.pool, self.synthetic) if source]
        if len(sources) != 1:
            raise ValueError("give one of `table`, `bids`, `pool` and `synthetic`.")
        if not self.table and (self.columns or self.images or self.sheet):
            raise ValueError("`columns`, `images` and `sheet` describe a `table`.")
        if self.join and not (self.table or self.bids):
            raise ValueError("`join` adds to a `table` or a `bids` directory. In a pool, give it to the members.")
        if self.entities and not self.bids:
            raise ValueError("`entities` choose among the files of a `bids` directory.")
        if self.series and not self.table:
            raise ValueError("`series` chooses in the DICOM directories that a `table` lists.")
        binned_columns = set(map(normalise_column_name, self.bin_widths))
        stratified_columns = set(map(normalise_column_name, self.stratify or []))
        if not binned_columns <= stratified_columns:
            raise ValueError("`bin_widths` may name only columns of `stratify`.")
        if self.lesions and not self.synthetic:
            raise ValueError("`lesions` are planted only in `synthetic` heads.")
        if self.images and ("image" in self.columns or "modality" in self.columns):
            raise ValueError("`images` gives the paths and the modalities, so `columns` may name neither.")
        return self
