"""A study's stored features, as the blocks that a fold's model reads.

A block is one method's feature matrix, with one row per case. Nuisance blocks hold the columns that a task adjusts for
and harmonises by.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from brainsweep.cohorts.plan import ADJUST_METHOD, NUISANCE_METHODS, Case
from brainsweep.cohorts.table_features import TableFeatures, get_nuisance_columns
from brainsweep.cohorts.variables import CellValue
from brainsweep.config.base import NO_LEVEL
from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.config.methods.tabular import CovariatesSettings
from brainsweep.execution.jobs.encoding import list_encoding_jobs
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.regions import RegionBlock
from brainsweep.inference.column_encoding import encode_columns
from brainsweep.utils import paths, store
from brainsweep.utils.files import read_json
from brainsweep.utils.hashing import compute_digest


class EncodedBlock:
    """The features that one method computed from the scans.

    Parameters
    ----------
    dataset
        The task, and the cohort whose features are read.
    method, level
        The method, and the preprocessing level of its volumes.

    Attributes
    ----------
    row_metadata : dict
        The stored metadata of each row of features, by scan and then by fold key.
    infeasible : str or None
        The reason why the method has no features, if its pretraining failed.
    precision : str
        The floating-point precision in which most rows were computed.
    has_common_scale : bool
        Whether the features share one unit, so that a probe keeps their relative sizes.
    is_corrected : bool
        Whether the task's `harmonise` and `adjust` apply to the block.
    """

    def __init__(self, dataset: TaskDataset, method: str, level: str) -> None:
        self.dataset = dataset
        self.method = method
        self.level = level
        self.settings = dataset.plan.study.methods[method]
        self.has_common_scale = self.settings.has_common_scale
        self.is_corrected = True

        jobs = list_encoding_jobs(dataset.plan, dataset.training_cohort, method, level, dataset.source)
        manifests = [read_json(job.get_output_path()) for job in jobs]
        self.infeasible: str | None = manifests[0]["infeasible"]
        self.row_metadata: dict[str, dict[str, Any]] = {}
        for manifest in manifests:
            self.row_metadata |= manifest["rows"]

        precision_counts = Counter(row["precision"] for rows in self.row_metadata.values() for row in rows.values())
        self.precision: str = precision_counts.most_common(1)[0][0] if precision_counts else "auto"

        # The last matrix is kept, because several probes request the same one in turn.
        self._matrix_cache: dict[object, np.ndarray] = {}

    @property
    def scan_names(self) -> Collection[str]:
        """The scans that have features."""
        return self.row_metadata.keys()

    def get_cache_keys(self, cases: Sequence[Case], fold: int) -> list[str]:
        """Return the cache key of the features of each scan of `cases`, under the fit of `fold`."""
        fold_key = self.settings.get_fold_key(fold)
        return [self.row_metadata[scan][fold_key]["key"] for case in cases for scan in case.scans]

    def get_features(self, cases: Sequence[Case], fold: int) -> np.ndarray:
        """Return the features of `cases` under the fit of `fold`.

        `cases` must not be empty. The matrix is cached for the next call, so the caller must not modify it.

        Returns
        -------
        float32 ndarray of shape (case_count, feature_count)
            Each row is the concatenation of the features of a case's modalities.
        """
        fold_key = self.settings.get_fold_key(fold)
        request = (fold_key, tuple(tuple(case.scans) for case in cases))
        if request not in self._matrix_cache:
            self._matrix_cache.clear()  # first, so that two folds' matrices are never in memory together
            row_dtype = np.dtype((np.float32, self._load_row(cases[0], fold_key).shape))
            rows = (self._load_row(case, fold_key) for case in cases)
            self._matrix_cache[request] = np.fromiter(rows, row_dtype, len(cases))
        return self._matrix_cache[request]

    def get_optional_mask(self, cases: Sequence[Case], fold: int) -> np.ndarray | None:
        """Return a mask of shape (feature_count,) of the features that a scan may lack, or None if there are none."""
        if not self.settings.optional_feature_count:
            return None
        feature_count = self.get_features(cases, fold).shape[1]
        features_per_scan = feature_count // len(cases[0].scans)
        return np.arange(feature_count) % features_per_scan < self.settings.optional_feature_count

    def _load_row(self, case: Case, fold_key: str) -> np.ndarray:
        """Load and concatenate the features of a case's scans, and verify that they are those of the manifest."""
        dataset = self.dataset
        rule = "encode" if self.settings.uses_network else "compute_features"
        scan_features = []
        for scan in case.scans:
            path = paths.get_features_path(
                dataset.training_cohort, self.method, self.level, dataset.source, fold_key, scan
            )
            store.require_cached(path, rule, self.row_metadata[scan][fold_key]["key"])
            scan_features.append(store.load_arrays(path)["features"].ravel())
        return np.concatenate(scan_features)


class TableBlock:
    """The columns of a table: a tabular method's features, or a task's nuisance variables.

    In the block of `adjust`, the regional volumes that the task adjusts for follow the columns.

    Parameters
    ----------
    dataset
        The task, and the cohort whose values are read.
    method
        The name of a tabular method, or one of `NUISANCE_METHODS`.

    Attributes
    ----------
    variables : list of Variable
        The schema of the columns.
    values : dict
        Each case's cell values, by the name of its first scan.
    volume_block : RegionBlock or None
        Those regional volumes, if there are any.
    infeasible, precision, has_common_scale, is_corrected
        As for `EncodedBlock`.
    """

    def __init__(self, dataset: TaskDataset, method: str) -> None:
        table_path = paths.get_table_features_path(dataset.task_name, method)
        table = TableFeatures.model_validate_json(table_path.read_bytes())
        self.dataset = dataset
        self.variables = table.variables
        self.values = table.values[dataset.label_cohort]
        self.infeasible: str | None = None
        self.precision = "auto"
        self.has_common_scale = False
        self.is_corrected = not isinstance(dataset.plan.study.methods.get(method), CovariatesSettings)
        self.volume_block: RegionBlock | None = None
        adjusted_volumes = dataset.plan.tasks[dataset.task_name].adjusted_volumes
        if method == ADJUST_METHOD and adjusted_volumes:
            self.volume_block = RegionBlock(dataset, adjusted_volumes)

    def get_cache_keys(self, cases: Sequence[Case], fold: int) -> list[str]:
        """Return digests of the columns' encodings and the values of `cases`. They are the same in every fold."""
        encodings = [variable.get_encoding() for variable in self.variables]
        volume_keys = self.volume_block.get_cache_keys(cases, fold) if self.volume_block else []
        return [compute_digest(encodings, self._get_rows(cases)), *volume_keys]

    def get_features(self, cases: Sequence[Case], fold: int) -> np.ndarray:
        """Return the encoded columns, of shape (case_count, feature_count). They are the same in every fold."""
        matrices = [encode_columns(self.variables, self._get_rows(cases))] if self.variables else []
        if self.volume_block:
            matrices.append(self.volume_block.get_features(cases, fold))
        return np.hstack(matrices)

    def _get_rows(self, cases: Sequence[Case]) -> list[list[CellValue]]:
        """Return the cell values of each case. A simulated case has those of its original."""
        return [self.values[self.dataset.get_original_scan(case)] for case in cases]


type ImageBlock = EncodedBlock | RegionBlock
type StoredBlock = ImageBlock | TableBlock


def read_block(dataset: TaskDataset, method: str, level: str) -> StoredBlock:
    """Open one method's features of the dataset's cohort: a table's columns if `level` is `NO_LEVEL`."""
    if level == NO_LEVEL:
        return TableBlock(dataset, method)
    settings = dataset.plan.study.methods[method]
    if isinstance(settings, RegionsSettings):
        return RegionBlock(dataset, settings.list_volumes(dataset.plan.tasks[dataset.task_name].adjusted_volumes))
    return EncodedBlock(dataset, method, level)


def read_nuisance_blocks(dataset: TaskDataset) -> list[TableBlock | None]:
    """Return two blocks: the task's `adjust` columns, and its `harmonise` column. Each is None if it is not set."""
    nuisance_columns = get_nuisance_columns(dataset.task.settings)
    return [TableBlock(dataset, method) if method in nuisance_columns else None for method in NUISANCE_METHODS]
