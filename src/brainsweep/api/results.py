"""Read-only access to the tables and the features of a finished study."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brainsweep.config.methods.base import MethodSettings
from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.config.methods.registry import parse_method_settings
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_json
from brainsweep.utils.text import format_suggestion, join_with_and

# The columns of the report's tables that are read as text, even where they look like numbers.
TEXT_COLUMNS = [
    "task",
    "cohort",
    "method",
    "level",
    "probe",
    "subject",
    "session",
    "scan",
    "column",
    "group",
    "class",
    "category",
    "reason",
    "truth",
    "prediction",
    "predicted_class",
]


class Results:
    """The tables and the features in the `results` directory of a finished study. The directory is never modified.

    Parameters
    ----------
    folder
        The `results` directory, which may have been moved or renamed since the run.

    Attributes
    ----------
    folder : Path
        The absolute path of that directory.

    Raises
    ------
    UserError
        If the directory contains no report.

    Examples
    --------
    >>> results = brainsweep.Results("results")
    >>> results.table("predictions").groupby("task").subject.nunique().to_dict()
    {'group': 12}
    >>> results.features("main", "voxels", "P2").columns[0]
    'voxels_x0_y0_z0'
    """

    def __init__(self, folder: str | PathLike[str] = "results") -> None:
        self.folder = Path(folder).absolute()
        if not self._relocate(paths.REPORT_DIRECTORY).is_dir():
            raise UserError(f"{self.folder} holds no report. Name a study's `results` directory, after running it.")

    def table(self, name: str) -> pd.DataFrame:
        """Read one of the report's tables.

        Parameters
        ----------
        name
            The name of a TSV file in results/report, with or without its extension, such as "predictions".

        Returns
        -------
        DataFrame
            The table. Identifiers and classes are text, so the subject 007 is not read as 7.

        Raises
        ------
        UserError
            If the report has no such table.
        """
        table_paths = {path.stem: path for path in sorted(self._relocate(paths.REPORT_DIRECTORY).glob("*.tsv"))}
        table_path = table_paths.get(name.removesuffix(".tsv"))
        if table_path is None:
            raise UserError(f"The report has no table '{name}'. {format_suggestion(name, table_paths)}")
        table = pd.read_csv(
            table_path, sep="\t", dtype=dict.fromkeys(TEXT_COLUMNS, str), keep_default_na=False, na_values=[""]
        )
        for column in table.columns.intersection(TEXT_COLUMNS):
            table[column] = table[column].str.removeprefix("'")  # the escape for text that looks like a formula
        if "prediction" in table:
            _convert_numeric_predictions(table)
        return table

    def features(
        self,
        cohort: str,
        method: str,
        level: str | None = None,
        fold: int | None = None,
        *,
        trained_on: str | None = None,
    ) -> pd.DataFrame:
        """Load the features that a method computed for the scans of a cohort.

        Parameters
        ----------
        cohort, method
            Names from the study.
        level
            The preprocessing level, such as "P7". It may be omitted if the method has only one.
        fold
            The fold whose fit computed the features, counted from 0. It is required for a method that is fitted in
            each fold, and only the subjects of that fold are then unseen by the fit.
        trained_on
            The training cohort whose fits computed the features. It is required if `cohort` is external to several,
            and the method is fitted in each fold.

        Returns
        -------
        DataFrame of shape (n_scans, n_features)
            The features, indexed by subject, or by subject and scan if any subject has several scans. Those of
            `regions` are volumes in ml, under the regions' names.

        Raises
        ------
        UserError
            If the last run did not finish, if a name or the fold is unknown, or if the features are missing.
        """
        if not self._relocate(paths.INDEX_PATH).exists():
            raise UserError(f"The last run in {self.folder} did not finish, so its features may be outdated.")
        raw_plan = read_json(self._relocate(paths.PLAN_PATH))
        _validate_name(cohort, raw_plan["cohorts"])
        _validate_name(method, raw_plan["levels"])
        levels = raw_plan["levels"][method]
        if level is None:
            if len(levels) != 1:
                raise UserError(f"Method '{method}' has the levels {join_with_and(levels)}. Give one as `level=`.")
            level = levels[0]
        _validate_name(level, levels)
        settings = parse_method_settings(raw_plan["study"]["methods"][method])
        if settings.is_fitted_per_fold and fold is None:
            raise UserError(f"Method '{method}' is fitted in each fold. Give `fold=`.")

        if isinstance(settings, RegionsSettings):
            features_by_scan = self._load_regional_volumes(settings, cohort)
        else:
            training_cohort = _find_training_cohort(raw_plan, settings, cohort, method, trained_on)
            features_by_scan = self._load_features(raw_plan, settings, training_cohort, cohort, method, level, fold)
        scans = raw_plan["cohorts"][cohort]["scans"]
        row_labels = sorted((scans[scan]["subject"], scan) for scan in features_by_scan)
        features = np.stack([features_by_scan[scan] for _, scan in row_labels])
        table = pd.DataFrame(
            features.reshape(len(row_labels), -1),
            index=pd.MultiIndex.from_tuples(row_labels, names=["subject", "scan"]),
            columns=settings.get_feature_names(method, features.shape[1:]),
        )
        if table.index.get_level_values("subject").is_unique:
            return table.droplevel("scan")
        return table

    def _load_regional_volumes(self, settings: RegionsSettings, cohort: str) -> dict[str, np.ndarray]:
        """Load the method's volumes of each scan that was segmented, by the name of the scan."""
        volumes = self.table(paths.REGIONAL_VOLUMES_PATH.stem)
        volumes = volumes[(volumes.cohort == cohort) & (volumes.qc != "failed")]
        if volumes.empty:
            raise UserError(f"No scan of '{cohort}' was segmented into regions.")
        return dict(zip(volumes.scan, volumes[settings.list_volumes()].to_numpy(float), strict=True))

    def _load_features(
        self,
        raw_plan: dict[str, Any],
        settings: MethodSettings,
        training_cohort: str,
        cohort: str,
        method: str,
        level: str,
        fold: int | None,
    ) -> dict[str, np.ndarray]:
        """Load the features of each scan that the manifests of the cohort's batches list, by the name of the scan."""
        fold_key = settings.get_fold_key(fold or 0)
        rule = "encode" if settings.uses_network else "compute_features"
        batches = {scan["batch"] for scan in raw_plan["cohorts"][cohort]["scans"].values()}

        features_by_scan = {}
        loaded_batches: set[int] = set()  # one job may encode several batches, under the manifest of the first
        for batch in sorted(batches):
            if batch in loaded_batches:
                continue
            manifest_path = paths.get_features_manifest_path(training_cohort, method, level, cohort, batch)
            if not self._relocate(manifest_path).exists():
                raise UserError(f"Method '{method}' has no features of its own for '{cohort}'. Name one that has.")
            manifest = read_json(self._relocate(manifest_path))
            loaded_batches.update(manifest.get("batches", ()))
            for scan, records_by_fold_key in manifest["rows"].items():
                if fold_key not in records_by_fold_key:
                    raise UserError(f"There is no fold {fold}. Folds are counted from 0.")
                path = self._relocate(paths.get_features_path(training_cohort, method, level, cohort, fold_key, scan))
                store.require_cached(path, rule, records_by_fold_key[fold_key]["key"])
                features_by_scan[scan] = store.load_arrays(path)["features"]
        return features_by_scan

    def _relocate(self, path: Path) -> Path:
        """Convert a path under results/ to the corresponding one under `folder`."""
        return self.folder / path.relative_to(paths.RESULTS_DIRECTORY)


def _convert_numeric_predictions(table: pd.DataFrame) -> None:
    """Convert `truth` and `prediction` to numbers in place, except in the rows where they are classes or files."""
    is_present = table.reindex(columns=["predicted_class", "threshold"]).notna()
    is_classification = is_present["predicted_class"]
    # With two classes, there is a threshold and the prediction is a score. With more, it is a class.
    is_multiclass = is_classification & ~is_present["threshold"]
    for column, is_class in (("truth", is_classification), ("prediction", is_multiclass)):
        numbers = pd.to_numeric(table[column].mask(is_class), errors="coerce")
        table[column] = numbers.astype(object).where(numbers.notna(), table[column]).infer_objects()


def _validate_name(name: str, known_names: Collection[str]) -> None:
    """Reject the name of a cohort, a method or a level that the study does not have."""
    if name not in known_names:
        raise UserError(f"The study has no '{name}' there. {format_suggestion(name, known_names)}")


def _find_training_cohort(
    raw_plan: dict[str, Any], settings: MethodSettings, cohort: str, method: str, trained_on: str | None
) -> str:
    """Return the cohort whose fits encoded `cohort`: `trained_on`, or else `cohort` if a task trains on it.

    Otherwise it is the training cohort of the tasks that use the method and list `cohort` as external. UserError is
    raised if there are several, and their fits differ.
    """
    training_cohorts = []
    for name, task in raw_plan["study"]["tasks"].items():
        uses_method = not settings.tasks or name in settings.tasks
        if uses_method and cohort in (task["cohort"], *task["external"]) and task["cohort"] not in training_cohorts:
            training_cohorts.append(task["cohort"])
    if trained_on is not None:
        _validate_name(trained_on, training_cohorts)
        return trained_on
    if cohort in training_cohorts or not training_cohorts:
        return cohort
    if len(training_cohorts) > 1 and settings.is_fitted_per_fold:
        raise UserError(
            f"'{cohort}' is external to {join_with_and(training_cohorts)}, and method '{method}' was fitted on each. "
            f"Choose one, as in `trained_on='{training_cohorts[0]}'`."
        )
    return training_cohorts[0]
