"""Jobs that prepare a method without labels: they fetch, fit, pretrain or import its encoder or its reduction.

A reduction maps a volume to a few 2D images, and is fitted on summaries: the statistics that it needs of each volume.
A corpus is a cohort that is used only without labels. A fold key names the directory of a fit: one per fold, or one
that all folds share.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

from brainsweep.cohorts.plan import Plan
from brainsweep.cohorts.pretraining import get_input_definition
from brainsweep.config.methods.base import EVERY_FOLD, EncoderShape, FitMode, SummarisedSettings
from brainsweep.execution.encoder_weights import ENCODER_FILE_PATTERNS
from brainsweep.execution.job import (
    PASSES_PER_TRAINING_STEP,
    TORCH_OPTIMISER_MODULE,
    VOLUME_IO_MODULE,
    VOLUME_READ_SECONDS,
    Job,
    JobCost,
)
from brainsweep.execution.jobs.preprocessing import (
    PreprocessBatch,
    list_exclusion_jobs,
    list_preprocessing_jobs,
    list_validation_jobs,
)
from brainsweep.utils import paths
from brainsweep.utils.versions import STAGE_VERSIONS

# The environment variable with the command that starts a pretraining job's processes, if it has several.
LAUNCHER_VARIABLE = "BRAINSWEEP_LAUNCHER"

# These settings enter an encoder's cache key through the scans that they select, and not by their values.
CORPUS_SELECTION_FIELDS = {"corpus", "corpus_size", "overlap", "with_folds", "apart_from"}


@dataclass(frozen=True)
class FetchEncoderWeights(Job):
    """Fetch and pin the 2D encoder's weights, once for all jobs, since compute nodes may be offline."""

    @override
    def get_output_path(self) -> Path:
        return paths.WEIGHTS_PATH

    @override
    def get_input_signature(self) -> object:
        encoder_settings = self.study.encoder.model_dump(exclude={"precision"})
        return [encoder_settings, self.plan.signatures["encoder"], ENCODER_FILE_PATTERNS]


@dataclass(frozen=True)
class CorpusAuditInputs(Job):
    """A graph node for the inputs of the check for evaluated subjects in a corpus. It has no output and never runs.

    A job that depends on it is rerun when the evaluated cohorts' scans or subjects, or the overlap settings, change.
    """

    level: str

    @override
    def get_input_signature(self) -> object:
        cohorts = [self.plan.cohorts[name] for name in self.study.evaluated_cohorts]
        subjects = [[scan.subject for scan in cohort.scans.values()] for cohort in cohorts]
        return [self.study.overlap, self.study.same_person, subjects]

    @override
    def get_dependencies(self) -> list[Job]:
        dependencies = []
        for cohort in self.study.evaluated_cohorts:
            dependencies += list_preprocessing_jobs(self.plan, cohort, self.level)
        return dependencies + list_validation_jobs(self.plan)


@dataclass(frozen=True)
class SummariseBatch(Job):
    """Summarise each volume of a batch, once for all folds and for all methods that can share the summaries."""

    cohort: str
    method: str
    level: str
    batch: int

    stage = "fitting without labels"

    @override
    def get_output_path(self) -> Path:
        return paths.get_summary_manifest_path(self.cohort, self.method, self.level, self.batch)

    @override
    def get_parameters(self) -> object:
        return [STAGE_VERSIONS["summarise"], self.study.methods[self.method].version, self.study.seed]

    @override
    def get_input_signature(self) -> object:
        scans = self.plan.cohorts[self.cohort].batches[self.batch]
        subjects_and_modalities = [(scan.subject, scan.modality) for scan in scans]
        return [self.study.methods[self.method].fit_parameters, self.study.on_failure, subjects_and_modalities]

    @override
    def get_dependencies(self) -> list[Job]:
        return [PreprocessBatch(self.plan, self.cohort, self.level, self.batch)]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        return JobCost(
            memory_mb=2500 + 40 * self.volume_size_mb,
            seconds=self.scan_count * (VOLUME_READ_SECONDS + self.volume_size_mb / 40),
            disk_bytes=4 * self.scan_count * _estimate_summary_size(self.plan, self.method),
        )

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.fitting", VOLUME_IO_MODULE]


@dataclass(frozen=True)
class FitReduction(Job):
    """Base class of the jobs that fit a method's reduction, to each modality separately."""

    method: str
    level: str

    stage = "fitting without labels"

    def list_summary_jobs(self) -> list[SummariseBatch]:
        """List the jobs whose summaries the fit may use."""
        raise NotImplementedError

    @override
    def get_output_path(self) -> Path:
        raise NotImplementedError

    @override
    def get_parameters(self) -> object:
        return [STAGE_VERSIONS["fit"], self.study.methods[self.method].fit_parameters]

    @override
    def get_dependencies(self) -> list[Job]:
        return [*self.list_summary_jobs(), *list_exclusion_jobs(self.plan)]

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        scan_count = sum(job.scan_count for job in self.list_summary_jobs())
        value_count = _estimate_summary_size(self.plan, self.method) * scan_count
        return JobCost(memory_mb=500 + 40 * self.volume_size_mb + value_count / 2**21, seconds=value_count / 2e7)

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.fitting", VOLUME_IO_MODULE]


@dataclass(frozen=True)
class FitReductionOnFold(FitReduction):
    """Fit one fold's reduction on that fold's training scans."""

    cohort: str
    fold: int

    @override
    def list_summary_jobs(self) -> list[SummariseBatch]:
        return _list_fold_summary_jobs(self.plan, self.cohort, self.method, self.level, self.fold)

    @override
    def get_output_path(self) -> Path:
        return paths.get_fit_manifest_path(self.cohort, self.method, self.level, self.fold)

    @override
    def get_input_signature(self) -> object:
        return self.plan.cohorts[self.cohort].list_held_out_scans(self.fold)


@dataclass(frozen=True)
class FitReductionOnCorpus(FitReduction):
    """Fit one reduction for all folds on the method's corpus."""

    @override
    def list_summary_jobs(self) -> list[SummariseBatch]:
        return _list_corpus_summary_jobs(self.plan, self.method, self.level)

    @override
    def get_output_path(self) -> Path:
        return paths.get_corpus_fit_manifest_path(self.method, self.level)

    @override
    def get_dependencies(self) -> list[Job]:
        return [*super().get_dependencies(), CorpusAuditInputs(self.plan, self.level)]


@dataclass(frozen=True)
class PretrainEncoder(Job):
    """Base class of the jobs that pretrain a 3D encoder. A summary is here a volume's tokens."""

    method: str
    level: str

    stage = "pretraining"
    is_resumable = True

    def list_summary_jobs(self) -> list[SummariseBatch]:
        """List the jobs whose tokens the pretraining may use."""
        return _list_corpus_summary_jobs(self.plan, self.method, self.level)

    @override
    def get_output_path(self) -> Path:
        raise NotImplementedError

    @override
    def get_parameters(self) -> object:
        settings = self.study.methods[self.method]
        method_parameters = settings.dump_parameters(
            settings.post_fit_fields | CORPUS_SELECTION_FIELDS | {"device_batch"}
        )
        return [
            STAGE_VERSIONS["summarise"],
            STAGE_VERSIONS["pretrain"],
            method_parameters,
            self.study.encoder.precision,
        ]

    @override
    def get_input_signature(self) -> object:
        settings = self.study.pretraining_methods[self.method]
        scan_sources = []
        if settings.corpus_size:  # the sample is stratified by the `source` column
            for job in self.list_summary_jobs():
                scan_sources += [scan.source for scan in self.plan.cohorts[job.cohort].batches[job.batch]]

        sample = self.plan.get_corpus_sample(self.method)
        if sample is None:
            return [settings.fit_parameters, scan_sources]
        unsampled_images = [
            scan.image for cohort in sample for scan in self.plan.cohorts[cohort].unsampled_scans.values()
        ]
        return [settings.fit_parameters, scan_sources, sample, unsampled_images]

    @override
    def get_dependencies(self) -> list[Job]:
        dependencies = [*self.list_summary_jobs(), *list_exclusion_jobs(self.plan)]
        if self.study.methods[self.method].corpora:
            dependencies.append(CorpusAuditInputs(self.plan, self.level))
        return dependencies

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        """Estimate the cost. The memory is that of a whole node, with up to eight processes."""
        settings = self.study.pretraining_methods[self.method]
        scan_count = sum(job.scan_count for job in self.list_summary_jobs())
        sample_count = settings.epochs * min(scan_count, settings.corpus_size or scan_count)
        weight_count = 12 * (settings.depth * settings.width**2 + settings.head_depth * settings.head_width**2)
        operations_per_pass = settings.estimate_operations(self.study.preprocessing, self.study.encoder, encoder_shape)
        return JobCost(
            memory_mb=12_000 + 320 * weight_count / 2**20 + 400 * self.volume_size_mb,
            operations=PASSES_PER_TRAINING_STEP * sample_count * operations_per_pass,
            disk_bytes=4 * weight_count,
        )

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.pretraining", VOLUME_IO_MODULE, TORCH_OPTIMISER_MODULE]


@dataclass(frozen=True)
class PretrainOnCorpus(PretrainEncoder):
    """Pretrain one 3D encoder for all folds on the method's corpus."""

    @override
    def get_output_path(self) -> Path:
        return paths.get_pretraining_manifest_path(self.method, self.level)


@dataclass(frozen=True)
class PretrainOnFold(PretrainEncoder):
    """Pretrain one fold's 3D encoder on that fold's training scans, and on the method's corpus if it has one."""

    cohort: str
    fold: int

    @override
    def list_summary_jobs(self) -> list[SummariseBatch]:
        fold_jobs = _list_fold_summary_jobs(self.plan, self.cohort, self.method, self.level, self.fold)
        return fold_jobs + super().list_summary_jobs()

    @override
    def get_output_path(self) -> Path:
        return paths.get_fit_manifest_path(self.cohort, self.method, self.level, self.fold)

    @override
    def get_input_signature(self) -> object:
        held_out_scans = self.plan.cohorts[self.cohort].list_held_out_scans(self.fold)
        return [super().get_input_signature(), held_out_scans]


@dataclass(frozen=True)
class ImportEncoder(Job):
    """Store a 3D encoder that this study does not pretrain: a published one, a checkpoint or an untrained network."""

    method: str
    level: str

    @property
    def input_metadata(self) -> dict[str, Any]:
        """The metadata that records which volumes the encoder takes."""
        return {"input": get_input_definition(self.study.preprocessing, self.level)}

    @override
    def get_output_path(self) -> Path:
        return paths.get_pretraining_manifest_path(self.method, self.level)

    @override
    def get_parameters(self) -> object:
        return [STAGE_VERSIONS["pretrain"], self.study.methods[self.method].fit_parameters]

    @override
    def get_input_signature(self) -> object:
        checkpoint_signature = self.plan.signatures.get(f"checkpoint {self.method}")
        input_metadata = self.input_metadata if self.method in self.study.pretraining_methods else False
        return [checkpoint_signature, input_metadata]

    @override
    def get_dependencies(self) -> list[Job]:
        settings = self.study.pretraining_methods.get(self.method)
        if settings and settings.epochs:  # a checkpoint, whose corpus may overlap the evaluated cohorts
            return [CorpusAuditInputs(self.plan, self.level)]
        return []

    @override
    def estimate_cost(self, encoder_shape: EncoderShape) -> JobCost:
        return JobCost(memory_mb=7000)  # a few copies of a ViT-L

    @override
    def get_preload_modules(self) -> list[str]:
        return ["brainsweep.execution.stages.encoder_import", VOLUME_IO_MODULE]


type FitJob = FitReduction | PretrainEncoder | ImportEncoder


def get_fit_jobs(plan: Plan, cohort: str, method: str, level: str) -> dict[str, FitJob]:
    """Return the jobs that fit a method or provide its 3D encoder.

    Parameters
    ----------
    plan
        The run's plan.
    cohort
        The cross-validated cohort. It is used only if the method is fitted per fold.
    method, level
        The method, and the level of the volumes that it encodes. The jobs may be those of another method or level,
        whose fit this one shares.

    Returns
    -------
    dict
        The job of each fold key. It is empty if the method has nothing to fit.
    """
    settings = plan.study.methods[method]
    fit_method, fit_level = plan.get_fit_owner(method, level)
    match settings.fit_mode:
        case FitMode.NONE:
            return {}
        case FitMode.FIT_ON_CORPUS:
            return {EVERY_FOLD: FitReductionOnCorpus(plan, fit_method, fit_level)}
        case FitMode.PRETRAIN_ON_CORPUS:
            return {EVERY_FOLD: PretrainOnCorpus(plan, fit_method, fit_level)}
        case FitMode.IMPORTED:
            return {EVERY_FOLD: ImportEncoder(plan, fit_method, fit_level)}
        case FitMode.FIT_PER_FOLD | FitMode.PRETRAIN_PER_FOLD:
            job_class = FitReductionOnFold if settings.fit_mode.is_reduction else PretrainOnFold
            return {
                settings.get_fold_key(fold): job_class(plan, fit_method, fit_level, cohort, fold)
                for fold in plan.get_fitted_folds(cohort)
            }


def list_preparation_jobs(plan: Plan, cohort: str, method: str, level: str) -> list[Job]:
    """List all jobs that a method needs before it can encode a volume.

    Parameters
    ----------
    plan, cohort, method, level
        As for `get_fit_jobs`.

    Returns
    -------
    list of Job
        The job that fetches the 2D encoder, if the method uses it, and then the method's fit jobs.
    """
    jobs: list[Job] = []
    if plan.study.methods[method].uses_2d_encoder:
        jobs.append(FetchEncoderWeights(plan))
    jobs.extend(get_fit_jobs(plan, cohort, method, level).values())
    return jobs


def _list_fold_summary_jobs(plan: Plan, cohort: str, method: str, level: str, fold: int) -> list[SummariseBatch]:
    """List the summary jobs of the batches that `fold` trains on."""
    batches = plan.cohorts[cohort].list_training_batches(fold)
    return [SummariseBatch(plan, cohort, method, level, batch) for batch in batches]


def _list_corpus_summary_jobs(plan: Plan, method: str, level: str) -> list[SummariseBatch]:
    """List the summary jobs of every batch in the method's corpus."""
    return [
        SummariseBatch(plan, cohort, method, level, batch)
        for cohort in plan.study.methods[method].corpora
        for batch in plan.cohorts[cohort].batches
    ]


def _estimate_summary_size(plan: Plan, method: str) -> float:
    """Estimate the number of values in the method's summary of one volume."""
    settings = plan.study.methods[method]
    if isinstance(settings, SummarisedSettings):
        return settings.estimate_summary_size(plan.study.preprocessing.size)
    return 0
