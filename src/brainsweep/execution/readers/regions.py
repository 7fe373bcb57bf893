"""The regional volumes that a study has measured, as a block that a fold's model reads."""

from collections.abc import Sequence

import numpy as np

from brainsweep.cohorts.plan import Case
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.manifests import read_usable_records
from brainsweep.inference.regions import encode_volumes
from brainsweep.utils.hashing import compute_digest


class RegionBlock:
    """The log volumes of some regions in each case's anchor scan. They are the same in every fold.

    Parameters
    ----------
    dataset
        The task, and the cohort whose volumes are read.
    names
        The volumes, in the order of the features.

    Attributes
    ----------
    scan_names : set of str
        The scans that have volumes: those whose anchor, or which themselves, were segmented.
    infeasible, precision, has_common_scale, is_corrected
        As for `EncodedBlock`.
    """

    def __init__(self, dataset: TaskDataset, names: Sequence[str]) -> None:
        self.names = names
        self.infeasible: str | None = None
        self.precision = "auto"
        self.has_common_scale = False
        self.is_corrected = True
        self._cohort = dataset.plan.cohorts[dataset.source]
        self._sidecars = read_usable_records(dataset.plan, dataset.source, SEGMENTED_LEVEL)
        self.scan_names = {name for name, scan in self._cohort.scans.items() if (scan.anchor or name) in self._sidecars}

    def get_cache_keys(self, cases: Sequence[Case], fold: int) -> list[str]:
        """Return one digest of the volumes' names and of their encoded values in `cases`."""
        return [compute_digest(self.names, self.get_features(cases, fold).tolist())]

    def get_features(self, cases: Sequence[Case], fold: int) -> np.ndarray:
        """Return the encoded volumes of `cases`, with shape (case_count, volume_count)."""
        return encode_volumes([self._sidecars[self._cohort.get_anchor_scan(case).name] for case in cases], self.names)
