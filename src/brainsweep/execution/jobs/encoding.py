"""The job that computes a method's features of a group of batches, and the rule that forms the groups."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import override

from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.planar import ReductionSettings
from brainsweep.execution.job import VOLUME_IO_MODULE, Job, JobCost
from brainsweep.execution.jobs.fitting import list_preparation_jobs
from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.utils import paths
from brainsweep.utils.versions import STAGE_VERSIONS

MIN_JOB_COUNT = 4
MAX_SCANS_PER_JOB = 1024


@dataclass(frozen=True)
class EncodeBatches(Job):
    """Compute the features of a group of batches under every fold's fit, reading each volume once.

    Attributes
    ----------
    cohort
        The cross-validated cohort, whose folds' fits are used.
    method, level
        The method, and the preprocessing level of the volumes.
    source
        The cohort whose scans are encoded: `cohort` itself, an external cohort or a simulated one.
    batch
        The first batch of the group.
    """

    cohort: str
    method: str
    level: str
    source: str
    batch: int

    stage = "encoding"

    @cached_property
    def batches(self) -> list[int]:
        """The batches of the group."""
        if not self.study.methods[self.method].uses_network:
            return [self.batch]  # one job per batch: to regroup the cohort in each would take quadratic time
        return group_batches(self.plan, self.method, self.source)[self.batch]

    @property
    @override
    def scan_count(self) -> int:
        scans_by_batch = self.plan.cohorts[self.source].batches
        return sum(len(scans_by_batch[batch]) for batch in self.batches)

    @override
    def get_output_path(self) -> Path:
        return paths.get_features_manifest_path(self.cohort, self.method, self.level, self.source, self.batch)

    @override
    def get_parameters(self) -> object:
        settings = self.study.methods[self.method]
        encoder = self.study.encoder
        image_size = encoder.image_size if settings.uses_2d_encoder else False
        return [STAGE_VERSIONS["encode"], settings.feature_parameters, encoder.precision, image_size]

    @override
    def get_input_signature(self) -> object:
        return [self.study.methods[self.method].parameters, self.study.on_failure]

    @override
    def get_dependencies(self) -> list[Job]:
        dependencies: list[Job] = [PreprocessBatch(self.plan, self.source, self.level, batch) for batch in self.batches]
        dependencies += list_preparation_jobs(self.plan, self.cohort, self.method, self.level)
        superset_method = self._find_superset_method()
        if superset_method is not None:
            dependencies.append(replace(self, method=superset_method))
        return dependencies

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        study = self.study
        settings = study.methods[self.method]
        fit_count = len(self.plan.get_fitted_folds(self.cohort)) if settings.is_fitted_per_fold else 1
        row_count = self.scan_count * fit_count
        operations = 0.0
        if self._find_superset_method() is None:
            operations = row_count * settings.estimate_operations(study.preprocessing, study.encoder, encoder_shape)
        return JobCost(
            memory_mb=5000 + 20 * self.volume_size_mb,
            seconds=self.scan_count * settings.cpu_seconds_per_scan,
            operations=operations,
            disk_bytes=4 * row_count * settings.estimate_feature_count(encoder_shape),
        )

    @override
    def get_preload_modules(self) -> list[str]:
        method_modules = self.study.methods[self.method].preload_modules
        return ["brainsweep.execution.stages.encoding", VOLUME_IO_MODULE, *method_modules]

    def _find_superset_method(self) -> str | None:
        """Find a planned method whose features are a strict superset of this method's.

        This job then waits for that method's job, and selects from its features without encoding any image.
        """
        settings = self.study.methods[self.method]
        if not isinstance(settings, ReductionSettings):
            return None
        for name, other in self.study.methods.items():
            is_planned = (self.cohort, name, self.level, self.source) in self.plan.encodings
            if not is_planned or not isinstance(other, ReductionSettings):
                continue
            if other.contains_features_of(settings) and not settings.contains_features_of(other):
                return name
        return None


def list_encoding_jobs(plan: Plan, cohort: str, method: str, level: str, source: str) -> list[EncodeBatches]:
    """List the jobs that encode all scans of the cohort `source`.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, method, level, source
        As for `EncodeBatches`.

    Returns
    -------
    list of EncodeBatches
        One job per group of batches.
    """
    first_batches = group_batches(plan, method, source)
    return [EncodeBatches(plan, cohort, method, level, source, batch) for batch in first_batches]


def group_batches(plan: Plan, method: str, source: str) -> dict[int, list[int]]:
    """Divide a cohort's batches into groups, one for each encoding job.

    A method without a network has one job per batch. A network's job takes an eighth to a quarter of the cohort, up to
    about `MAX_SCANS_PER_JOB`. That amortises the start of a GPU job, and leaves enough jobs to fill a workstation. The
    groups are the same on every machine, and new scans seldom change the earlier ones.

    Parameters
    ----------
    plan
        The run's plan.
    method
        The method that encodes the scans.
    source
        The cohort whose scans are encoded.

    Returns
    -------
    dict
        The batches of each group, indexed by the first of them.
    """
    cohort = plan.cohorts[source]
    min_scan_count = 1
    if plan.study.methods[method].uses_network:
        scans_per_job = min(max(len(cohort.scans) // MIN_JOB_COUNT, 1), MAX_SCANS_PER_JOB)
        min_scan_count = 2 ** int(math.log2(scans_per_job))

    groups: list[list[int]] = []
    group_scan_count = 0
    for batch, scans in cohort.batches.items():
        if not groups or group_scan_count >= min_scan_count:
            groups.append([])
            group_scan_count = 0
        groups[-1].append(batch)
        group_scan_count += len(scans)
    return {group[0]: group for group in groups}
