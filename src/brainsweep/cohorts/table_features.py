"""Extract the model inputs that come from tables: covariates, nuisance columns and precomputed features.

A *nuisance column* is one that a task's `adjust` or `harmonise` removes from the features.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from brainsweep.cohorts.cleaning import get_missing_codes, get_model_replacements
from brainsweep.cohorts.column_types import has_site_codes, is_site_column
from brainsweep.cohorts.columns import fit_covariate
from brainsweep.cohorts.external_validation import validate_external_values
from brainsweep.cohorts.feature_tables import FeatureTable, RowOwners, load_feature_tables, read_feature_columns
from brainsweep.cohorts.listing import CohortListing
from brainsweep.cohorts.plan import ADJUST_METHOD, HARMONISE_METHOD, Case, CohortCases, TaskPlan
from brainsweep.cohorts.pool_validation import compare_member_columns, compare_member_features
from brainsweep.cohorts.regions import VOLUME_NAMES_BY_COLUMN, find_measured_volumes
from brainsweep.cohorts.sites import has_shared_sites, read_external_site_labels, read_site_labels
from brainsweep.cohorts.variables import FEATURE_MARGIN, CellValue, Variable, fit_range
from brainsweep.config.methods.tabular import CovariatesSettings, FeatureTableSettings
from brainsweep.config.study import Study
from brainsweep.config.tasks import TaskSettings
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.freesurfer import INTRACRANIAL_VOLUME_COLUMNS, marks_absence_with_zero
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.factory import create_task
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

MIN_KNOWN_SUBJECTS = 20  # with fewer, a training fold's few values can give a slope that extrapolates without bound
MIN_ROWS_PER_SITE = 3  # on average, in a column to `harmonise`


class TableFeatures(BaseModel):
    """The tabular inputs of one method, or of one kind of nuisance, for one task.

    Attributes
    ----------
    variables
        The schema of each column.
    values
        The value of each variable, by cohort and then by the name of each case's first scan.
    """

    variables: list[Variable]
    values: dict[str, dict[str, list[CellValue]]]


def get_nuisance_columns(task: TaskSettings) -> dict[str, list[str]]:
    """Return a task's `adjust` columns under `ADJUST_METHOD` and its `harmonise` column under `HARMONISE_METHOD`.

    A setting that is empty has no entry.
    """
    nuisance_columns = {}
    if task.adjust:
        nuisance_columns[ADJUST_METHOD] = task.adjust
    if task.harmonise:
        nuisance_columns[HARMONISE_METHOD] = [task.harmonise]
    return nuisance_columns


class TableFeatureReader:
    """Reads and validates the tabular inputs of one task.

    Parameters
    ----------
    study
        The study.
    task_name
        The task.
    task_plan
        The task's cases. Its cohorts receive any warnings, and it receives the `adjusted_volumes`.
    listings
        The listing of each cohort.
    row_owners
        The owners of the feature tables' rows, shared by all the tasks of the study.
    """

    def __init__(
        self,
        study: Study,
        task_name: str,
        task_plan: TaskPlan,
        listings: Mapping[str, CohortListing],
        row_owners: RowOwners,
    ) -> None:
        self._study = study
        self._task_name = task_name
        self._task: TaskSettings = study.tasks[task_name]
        self._task_plan = task_plan
        self._listings = listings
        self._training_listing = listings[self._task.cohort]
        self._row_owners = row_owners

    def read_features(self, method_name: str) -> TableFeatures:
        """Read the inputs of one method for every case of the task.

        Parameters
        ----------
        method_name
            The name of a `covariates` or `features` method, or one of `NUISANCE_METHODS`.

        Raises
        ------
        UserError
            If a column is absent or unusable, is coded differently in two cohorts, or is a label of the task.
        """
        method = self._study.methods.get(method_name)
        if isinstance(method, FeatureTableSettings):
            features = self._read_method_tables(method, f"Method '{method_name}'")
        elif isinstance(method, CovariatesSettings):
            used_by = f"Method '{method_name}'" if method.columns else f"`confounds` of task '{self._task_name}'"
            features = self._read_covariates(self._fit_covariates(method.get_columns(self._task), used_by), used_by)
        elif method_name == HARMONISE_METHOD:
            features = self._read_harmonise_column()
        elif method_name == ADJUST_METHOD:
            features = self._read_adjust_columns()
        else:
            raise ValueError(f"method_name must be a tabular method or a nuisance; got '{method_name}'.")
        for variable in features.variables:
            if self._task.is_label_column(variable.column):
                raise UserError(
                    f"Method '{method_name}' reads '{variable.column}', which task '{self._task_name}' is to predict. "
                    "Set its `columns`."
                )
        return features

    def _read_harmonise_column(self) -> TableFeatures:
        """Read the site of each case from the `harmonise` column, with `drop_first` off so that no site is dropped.

        Raise UserError if there is only one site, or fewer than `MIN_ROWS_PER_SITE` rows per site on average.
        """
        used_by = f"`harmonise` of task '{self._task_name}'"
        (variable,) = self._fit_covariates(get_nuisance_columns(self._task)[HARMONISE_METHOD], used_by)
        table = self._training_listing.table
        row_count = len(table.get_values(variable.column))
        if not 1 < len(variable.categories) <= row_count / MIN_ROWS_PER_SITE:
            raise UserError(
                f"The column '{variable.column}' of {table.path} has {len(variable.categories)} different values in "
                f"{row_count} rows, so they are no sites to `harmonise`. For a measurement, use `adjust`."
            )
        variable.drop_first = False
        return self._read_covariates([variable], used_by)

    def _read_adjust_columns(self) -> TableFeatures:
        """Read the columns of `adjust`, and record its other names as the task plan's `adjusted_volumes`.

        A column that the cohort lacks, such as FreeSurfer's intracranial volume, is read from the tables of the
        study's `features` methods, and comes after the others.
        """
        used_by = f"`adjust` of task '{self._task_name}'"
        table = self._training_listing.table
        cohort_names = [name for name in self._task.adjust if normalise_column_name(name) in table.columns]
        other_names = [name for name in self._task.adjust if name not in cohort_names]
        features = self._read_covariates(self._fit_covariates(cohort_names, used_by), used_by)

        feature_tables = []
        for method in self._study.methods.values():
            if other_names and isinstance(method, FeatureTableSettings):
                feature_tables += load_feature_tables(method)
        table_columns = [*table.columns, *_list_feature_names(feature_tables)]
        training_cases = self._task_plan.cohorts[self._task.cohort]
        self._task_plan.adjusted_volumes = find_measured_volumes(self._task.adjust, table_columns, training_cases)

        # With the volumes' names among the columns, a misspelt one gets a suggestion.
        searched_table = replace(table, columns=[*table_columns, *VOLUME_NAMES_BY_COLUMN])
        other_columns = [searched_table.resolve_column(name, used_by) for name in other_names]
        other_columns = [column for column in other_columns if column in table_columns]
        if not other_columns:
            return features
        other_features = self._read_numeric_features(feature_tables, other_columns)
        features.variables += other_features.variables
        for cohort_name, values_by_scan in features.values.items():
            for scan_name, values in values_by_scan.items():
                values.extend(other_features.values[cohort_name][scan_name])
        return features

    def _fit_covariates(self, names: Sequence[str], used_by: str) -> list[Variable]:
        """Fit the schema of each distinct named column of the training cohort's table."""
        table = self._training_listing.table
        for name in names:
            column = normalise_column_name(name)
            if column in VOLUME_NAMES_BY_COLUMN and column not in table.columns:
                raise UserError(
                    f"{used_by} names '{name}', which {table.path} lacks. Only `adjust` and the method `regions` "
                    "measure a volume from the scans. Use one of those, or add the column from `brainsweep regions`."
                )
        columns = dict.fromkeys(table.resolve_column(name, used_by) for name in names)
        return [fit_covariate(self._study, self._task, self._training_listing, column) for column in columns]

    def _read_covariates(self, variables: list[Variable], used_by: str) -> TableFeatures:
        """Read `variables` from the table of each of the task's cohorts."""
        values = {}
        for cohort_name, cohort_cases in self._task_plan.cohorts.items():
            columns = [self._read_covariate(variable, cohort_name, used_by) for variable in variables]
            values[cohort_name] = {
                case.scans[0]: [column[case_index] for column in columns]
                for case_index, case in enumerate(cohort_cases.cases)
            }
        return TableFeatures(variables=variables, values=values)

    def _read_covariate(self, variable: Variable, cohort_name: str, used_by: str) -> list[CellValue]:
        """Read and validate one variable's value for each case of one cohort.

        Warnings are added to the cohort's cases. If the variable is a site and an external cohort shares no sites with
        the training cohort, its column is not read, and every case gets the unknown category "{cohort_name}/".
        """
        study = self._study
        training_name = self._task.cohort
        listing = self._listings[cohort_name]
        cohort_cases = self._task_plan.cohorts[cohort_name]
        is_external = cohort_name != training_name
        if variable.is_site and is_external and not has_shared_sites(study, training_name, cohort_name):
            cohort_cases.add_warning(
                f"The sites of the external cohort '{cohort_name}' are its own, so the models have no estimate for its "
                f"'{variable.column}'. If its labels mean the same sites, set `shares_sites_with: [{training_name}]`."
            )
            unknown_site = f"{cohort_name}/"
            return [unknown_site] * len(cohort_cases.cases)

        cells = variable.read_values(listing.table, used_by)  # for a site, this only checks that the column exists
        if variable.is_site and is_external:
            cells = read_external_site_labels(
                study, training_name, self._training_listing.table, cohort_name, listing.table, variable.column
            )
        elif variable.is_site:
            cells = read_site_labels(study, cohort_name, listing.table, variable.column)
        else:
            task = create_task(self._task)
            for warning in compare_member_columns(study, task, cohort_name, listing, variable.column):
                cohort_cases.add_warning(warning)

        values = [_get_case_value(listing, case, cells) for case in cohort_cases.cases]
        if is_external:
            for warning in validate_external_values(variable, values, cohort_name, listing.settings):
                cohort_cases.add_warning(warning)
        elif variable.is_numeric:
            validate_covariate_coverage(variable.column, values, cohort_cases, used_by)
        return values

    def _read_method_tables(self, method: FeatureTableSettings, used_by: str) -> TableFeatures:
        """Read the columns of a `features` method, except the task's nuisance columns."""
        feature_tables = load_feature_tables(method)
        available_columns = list(dict.fromkeys(_list_feature_names(feature_tables)))
        searched_table = Table(Path(format_truncated_list(method.table)), available_columns, [])
        nuisance_columns = {
            normalise_column_name(name) for names in get_nuisance_columns(self._task).values() for name in names
        }
        # FreeSurfer's tables have several names for the intracranial volume, so adjusting for one drops them all.
        if nuisance_columns & INTRACRANIAL_VOLUME_COLUMNS:
            nuisance_columns |= INTRACRANIAL_VOLUME_COLUMNS
        columns = [searched_table.resolve_column(name, used_by) for name in method.columns] or available_columns
        columns = [column for column in columns if column not in nuisance_columns]
        if not columns or normalise_column_name(self._task.target) in columns:
            raise UserError(
                f"{used_by} needs features in {searched_table.path}, and '{self._task.target}' may not be one. "
                "Set its `columns`."
            )
        return self._read_numeric_features(feature_tables, columns)

    def _read_numeric_features(self, feature_tables: Sequence[FeatureTable], columns: Sequence[str]) -> TableFeatures:
        """Read `columns` from the feature tables, fit their schema, and validate them in each cohort.

        A 0 in a FreeSurfer measure that cannot be 0 becomes None, unless the whole training column is 0.
        `feature_tables` may be modified in place by `_clean_cohort_tables`.
        """
        variables = [Variable(column=column, is_numeric=True) for column in columns]
        self._clean_cohort_tables(feature_tables, variables)
        numbers_by_column = read_feature_columns(
            feature_tables, columns, self._task_plan, self._listings, self._row_owners
        )
        values: dict[str, dict[str, list[CellValue]]] = {cohort_name: {} for cohort_name in self._task_plan.cohorts}
        for variable in variables:
            numbers = numbers_by_column[variable.column]
            training_numbers = [number for key, number in numbers.items() if key.cohort == self._task.cohort]
            # A column that is 0 for the whole training cohort is constant, and has no effect either way.
            is_zero_missing = marks_absence_with_zero(variable.column) and any(training_numbers)
            if is_zero_missing:
                variable.missing_codes = [*variable.missing_codes, "0"]
                training_numbers = [number for number in training_numbers if number != 0]
            self._reject_category_codes(variable.column, training_numbers)
            if len(set(training_numbers)) > 1:
                variable.range = fit_range(training_numbers, FEATURE_MARGIN)
            for (cohort_name, scan_name), number in numbers.items():
                value = None if is_zero_missing and number == 0 else number
                values[cohort_name].setdefault(scan_name, []).append(value)

        for cohort_name, cohort_cases in self._task_plan.cohorts.items():
            _validate_absent_regions(columns, values[cohort_name], cohort_cases)
            listing = self._listings[cohort_name]
            for warning in compare_member_features(cohort_name, listing, columns, values[cohort_name]):
                cohort_cases.add_warning(warning)
            if cohort_name != self._task.cohort:
                self._validate_external_features(variables, values[cohort_name], cohort_name)
        return TableFeatures(variables=variables, values=values)

    def _clean_cohort_tables(self, feature_tables: Sequence[FeatureTable], variables: Sequence[Variable]) -> None:
        """Apply the training cohort's `recode` and `missing` to each feature table that is also one of its tables.

        The tables are modified in place. If there is such a table, `missing_codes` and `recode` are also set on each of
        `variables`.
        """
        cohort_name = self._task.cohort
        cohort = self._study.cohorts[cohort_name]
        cohort_paths = [path for path in (cohort.table, *(join.table for join in cohort.join)) if path]
        for feature_table in feature_tables:
            table = feature_table.table
            if not any(table.path.samefile(path) for path in cohort_paths):
                continue
            for variable in variables:
                variable.missing_codes = get_missing_codes(self._study, cohort_name, variable.column)
                variable.recode = get_model_replacements(self._study, cohort_name, table, variable.column)
                variable.clean_cells(table)

    def _reject_category_codes(self, column: str, training_numbers: Sequence[float]) -> None:
        """Raise UserError if a column of a feature table holds the codes of more than two categories."""
        if column in self._training_listing.column_types:
            is_categorical = self._training_listing.column_types[column] == "categorical"
        else:
            is_categorical = is_site_column(column) or has_site_codes(column, training_numbers)
        if is_categorical and len(set(training_numbers)) > 2:
            raise UserError(
                f"The column '{column}' holds codes of categories, so it cannot be read from a table of "
                "features. Leave it out of the method's `columns`, and use it from the cohort's table."
            )

    def _validate_external_features(
        self, variables: Sequence[Variable], values: Mapping[str, Sequence[CellValue]], cohort_name: str
    ) -> None:
        """Validate each feature of an external cohort, and record the first warning with a count of the others."""
        columns = zip(*values.values(), strict=True)
        warnings = []
        for variable, column_values in zip(variables, columns, strict=True):
            warnings += validate_external_values(variable, column_values, cohort_name, self._study.cohorts[cohort_name])
        if warnings:
            remainder = f" {len(warnings) - 1} more features differ too." if len(warnings) > 1 else ""
            self._task_plan.cohorts[cohort_name].add_warning(warnings[0] + remainder)


def validate_covariate_coverage(
    column: str, values: Sequence[CellValue], cohort_cases: CohortCases, used_by: str
) -> None:
    """Check that a mostly missing numeric covariate has enough values for its slope to be fitted.

    Parameters
    ----------
    column
        The covariate's column.
    values
        The covariate's value for each case, or None.
    cohort_cases
        The training cohort's cases, which receive a warning if the covariate is mostly missing but has enough values.
        Cases outside `train_on` are not counted.
    used_by
        The setting that names the column, which starts the error message.

    Raises
    ------
    UserError
        If under half of the subjects, and fewer than `MIN_KNOWN_SUBJECTS`, have a value.
    """
    fitted_values = [
        (case.subject, value) for case, value in zip(cohort_cases.cases, values, strict=True) if not case.group
    ]
    subject_count = len({subject for subject, _ in fitted_values})
    known_count = len({subject for subject, value in fitted_values if value is not None})
    if known_count >= subject_count / 2:
        return
    finding = f"has a value for only {known_count} of the {subject_count} subjects that the models are fitted on"
    if known_count < MIN_KNOWN_SUBJECTS:
        raise UserError(
            f"{used_by} reads '{column}', which {finding}. That is too few to fit its effect. "
            "Supply the values, or remove the column from that setting."
        )
    cohort_cases.add_warning(f"The column '{column}' {finding}. The others get the training mean.")


def _get_case_value(listing: CohortListing, case: Case, cells: Mapping[Row, CellValue]) -> CellValue:
    """Return the value in the row of the first of a case's scans that has one."""
    for scan_name in case.scans:
        row = listing.rows[scan_name]
        if row in cells:
            return cells[row]
    return None


def _list_feature_names(feature_tables: Sequence[FeatureTable]) -> list[str]:
    """List the feature columns of all the tables, with repeats."""
    return [name for feature_table in feature_tables for name in feature_table.feature_names]


def _validate_absent_regions(
    columns: Sequence[str], values: Mapping[str, Sequence[CellValue]], cohort_cases: CohortCases
) -> None:
    """Raise UserError if over half of a scan's `values` are None, and warn in `cohort_cases` if any is.

    None stands for FreeSurfer's 0 for an absent region, so a mostly absent row indicates a failed segmentation.
    """
    absent_regions = {}
    for scan_name, scan_values in values.items():
        absent_columns = [column for column, value in zip(columns, scan_values, strict=True) if value is None]
        if len(absent_columns) > len(columns) / 2:
            raise UserError(
                f"The features of {scan_name} have 0 in {format_truncated_list(absent_columns, 3)}, FreeSurfer's mark "
                "for an absent region. Too few are left to use. Run FreeSurfer again, or list the scan under `exclude`."
            )
        if absent_columns:
            absent_regions[scan_name] = absent_columns
    if absent_regions:
        examples = [f"{name} ({format_truncated_list(regions, 2)})" for name, regions in absent_regions.items()]
        cohort_cases.add_warning(
            f"{len(absent_regions)} visits have FreeSurfer's 0 for an absent region. It is read as no value, and "
            f"replaced with the training mean: {format_truncated_list(examples, 4)}."
        )
