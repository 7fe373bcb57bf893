"""Jobs that turn raw scans into validated volumes.

A level is a preprocessing pipeline, such as P7. A batch is a fixed group of one cohort's scans that one job processes.
A job's output is a manifest: a small JSON file that lists what the job stored.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import override

from brainsweep.cohorts.plan import CohortPlan, Plan, Scan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.levels import estimate_step_seconds, uses_anchor
from brainsweep.config.methods.base import EncoderShape
from brainsweep.execution.job import VOLUME_IO_MODULE, Job, JobCost
from brainsweep.preprocess.source import get_preprocessing_parameters
from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion
from brainsweep.utils.versions import STAGE_VERSIONS

SCAN_OVERHEAD_SECONDS = 0.4  # per scan and level, in addition to the level's steps
COMPRESSED_BYTES_PER_VOXEL = 1.2
# The cost of segmenting one scan into regions on one core.
SEGMENTATION_SECONDS = 45
SEGMENTATION_MEMORY_MB = 4000
LABEL_MAP_BYTES = 600_000


@dataclass(frozen=True)
class SaveFolds(Job):
    """Represent a cohort's table of folds. It has no stage, because the table is saved whenever a run starts."""

    cohort: str

    @override
    def get_output_path(self) -> Path:
        return paths.get_folds_path(self.cohort)


@dataclass(frozen=True)
class SynthesiseCohort(Job):
    """Generate the scans and the table of a synthetic cohort."""

    cohort: str

    @override
    def get_output_path(self) -> Path:
        return paths.get_synthetic_table_path(self.cohort)

    @override
    def get_parameters(self) -> object:
        settings = self.study.cohorts[self.cohort]
        return [STAGE_VERSIONS["synthetic"], settings.model_dump(include={"synthetic", "lesions"})]

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.synthesis", "brainsweep.preprocess.phantom", VOLUME_IO_MODULE]


@dataclass(frozen=True)
class PreprocessBatch(Job):
    """Preprocess one batch of a cohort's scans at one level."""

    cohort: str
    level: str
    batch: int

    stage = "preprocessing"

    @property
    def scans(self) -> list[Scan]:
        """The scans of the batch."""
        return self.plan.cohorts[self.cohort].batches[self.batch]

    @override
    def get_output_path(self) -> Path:
        return paths.get_preprocess_manifest_path(self.cohort, self.level, self.batch)

    @override
    def get_parameters(self) -> object:
        return get_preprocessing_parameters(self.level, self.study.preprocessing)

    @override
    def get_input_signature(self) -> object:
        """Return the file signatures of the scans, and of the anchor scans that they are aligned through.

        The scans are not declared as Snakemake inputs, because Snakemake fails on a brace in a path and on a
        modification time in the future.
        """
        cohort = self.plan.cohorts[self.cohort]
        anchors = []
        if uses_anchor(self.level):
            anchors = [cohort.get_scan(scan.anchor) for scan in self.scans if scan.anchor]
        return [_list_file_signatures(self.scans), _list_file_signatures(anchors)]

    @override
    def get_dependencies(self) -> list[Job]:
        real_cohort = self.plan.cohorts[self.cohort].simulated_from or self.cohort
        if self.study.cohorts[real_cohort].synthetic:
            return [SynthesiseCohort(self.plan, real_cohort)]
        return []

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        settings = self.study.preprocessing
        seconds_per_scan = SCAN_OVERHEAD_SECONDS + estimate_step_seconds(self.level, settings.engine)
        return JobCost(
            memory_mb=2500 + 12 * self.volume_size_mb,
            seconds=len(self.scans) * seconds_per_scan,
            disk_bytes=len(self.scans) * settings.size**3 * COMPRESSED_BYTES_PER_VOXEL,
        )

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.preprocessing", "brainsweep.preprocess.pipeline", VOLUME_IO_MODULE]


@dataclass(frozen=True)
class SegmentBatch(PreprocessBatch):
    """Segment the T1 scans of one batch into anatomical regions. Its `level` is always `SEGMENTED_LEVEL`."""

    stage = "segmenting regions"

    @property
    @override
    def scans(self) -> list[Scan]:
        return [scan for scan in super().scans if scan.is_segmentable]

    @property
    @override
    def scan_count(self) -> int:
        return len(self.scans)

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        # The network counts as seconds and not as operations, so that the time limit also suits a node with no GPU.
        return JobCost(
            memory_mb=SEGMENTATION_MEMORY_MB,
            seconds=self.scan_count * SEGMENTATION_SECONDS,
            disk_bytes=self.scan_count * LABEL_MAP_BYTES,
        )


@dataclass(frozen=True)
class PreprocessScan(Job):
    """Build one scan's volume, when a user requests it by its path."""

    cohort: str
    level: str
    scan: str

    @override
    def get_output_path(self) -> Path:
        return paths.get_volume_path(self.cohort, self.level, self.scan)

    @override
    def get_dependencies(self) -> list[Job]:
        scans = self.plan.cohorts[self.cohort].scans
        if self.scan not in scans:
            suggestion = format_suggestion(self.scan, scans)
            raise UserError(f"The cohort '{self.cohort}' has no scan {self.scan}. {suggestion}")
        return [create_batch_job(self.plan, self.cohort, self.level, scans[self.scan].batch)]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        first_batch = min(self.plan.cohorts[self.cohort].batches)
        return create_batch_job(self.plan, self.cohort, self.level, first_batch).estimate_cost(encoder_shape)


@dataclass(frozen=True)
class ValidateScans(Job):
    """Check all scans at all levels for failures and identical copies, and record the scans that failed."""

    @override
    def get_output_path(self) -> Path:
        return paths.SCREENED_PATH

    @override
    def get_input_signature(self) -> object:
        cohorts = self.plan.unsimulated_cohorts
        scan_subjects = [_list_scan_subjects(cohort) for cohort in cohorts.values()]
        source_cohorts = [self.study.list_scored_cohorts(name) for name in cohorts]
        return [self.study.on_failure, scan_subjects, source_cohorts]

    @override
    def get_dependencies(self) -> list[Job]:
        return list_all_preprocessing_jobs(self.plan)


@dataclass(frozen=True)
class FindDuplicateSubjects(Job):
    """Search for one person under two subject names, and fail on any pair that the study does not declare."""

    @override
    def get_output_path(self) -> Path:
        return paths.DUPLICATES_PATH

    @override
    def get_input_signature(self) -> object:
        study = self.study
        scan_subjects = [_list_scan_subjects(self.plan.cohorts[name]) for name in self.plan.fingerprinted_cohorts]
        return [
            STAGE_VERSIONS["duplicates"],
            scan_subjects,
            study.same_person,
            study.different_people,
            sorted(study.corpus_cohorts),
        ]

    @override
    def get_dependencies(self) -> list[Job]:
        dependencies: list[Job] = [ValidateScans(self.plan)]
        for cohort in self.plan.fingerprinted_cohorts:
            dependencies += list_preprocessing_jobs(self.plan, cohort, str(self.plan.fingerprint_level))
        return dependencies

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        scan_count = sum(len(self.plan.cohorts[cohort].scans) for cohort in self.plan.fingerprinted_cohorts)
        return JobCost(memory_mb=1500 + scan_count / 10, seconds=scan_count / 20 + scan_count**2 / 3e6)

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.duplicates", VOLUME_IO_MODULE]


def create_batch_job(plan: Plan, cohort: str, level: str, batch: int) -> PreprocessBatch:
    """Create the job that builds the volumes of one batch of `cohort` at `level`."""
    job_class = SegmentBatch if level == SEGMENTED_LEVEL else PreprocessBatch
    return job_class(plan, cohort, level, batch)


def list_preprocessing_jobs(plan: Plan, cohort: str, level: str) -> list[Job]:
    """List the jobs that preprocess a whole cohort.

    Parameters
    ----------
    plan
        The run's plan.
    cohort
        The cohort's name.
    level
        The preprocessing level. If the cohort is not preprocessed at it, the cohort's first level is used.

    Returns
    -------
    list of Job
        One job per batch.
    """
    cohort_plan = plan.cohorts[cohort]
    available_level = cohort_plan.get_available_level(level)
    return [create_batch_job(plan, cohort, available_level, batch) for batch in cohort_plan.batches]


def list_all_preprocessing_jobs(plan: Plan) -> list[Job]:
    """List the jobs that preprocess every cohort of `plan` at each of its levels, except the simulated cohorts."""
    jobs = []
    for name, cohort in plan.unsimulated_cohorts.items():
        for level in cohort.levels:
            jobs += list_preprocessing_jobs(plan, name, level)
    return jobs


def list_exclusion_jobs(plan: Plan) -> list[Job]:
    """List the jobs that determine which scans are excluded, if the study has `on_failure: exclude`.

    Levels are compared on the same scans, so a scan that fails at any level is excluded from all levels.
    """
    return [ValidateScans(plan)] if plan.study.on_failure == "exclude" else []


def list_validation_jobs(plan: Plan) -> list[Job]:
    """List the jobs that must succeed before anything is fitted across subjects.

    They are those of `list_exclusion_jobs`, and the search for duplicate subjects if any cohort is fingerprinted.
    """
    jobs = list_exclusion_jobs(plan)
    if plan.fingerprinted_cohorts:
        jobs.append(FindDuplicateSubjects(plan))
    return jobs


def _list_file_signatures(scans: list[Scan]) -> list[tuple[str, str]]:
    """List the name and the file signature of each scan."""
    return [(scan.name, scan.file_signature) for scan in scans]


def _list_scan_subjects(cohort: CohortPlan) -> list[tuple[str, str]]:
    """List the name and the subject of each scan in a cohort."""
    return [(scan.name, scan.subject) for scan in cohort.scans.values()]
