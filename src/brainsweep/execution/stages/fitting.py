"""Summarising volumes, and fitting a reduction on their summaries without labels.

A reduction maps a volume to a few 2D images. A summary is what a fit needs of one volume. It is stored under the
parameters that determine it, and not under the method's name, so that folds and compatible methods share it.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from brainsweep.execution.job import logger
from brainsweep.execution.jobs.fitting import FitReduction, FitReductionOnCorpus, FitReductionOnFold, SummariseBatch
from brainsweep.execution.readers.corpus import select_corpus
from brainsweep.execution.readers.manifests import read_excluded_scans, read_volume_keys
from brainsweep.execution.readers.volumes import get_or_rebuild_volume
from brainsweep.methods.factory import create_summariser, fit_reduction
from brainsweep.methods.volume import load_volume
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.errors import add_scan_context
from brainsweep.utils.files import write_json
from brainsweep.utils.hashing import derive_seed
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.timing import clock, track_progress

type ScanId = tuple[str, str]  # the names of a cohort and of one of its scans


class BatchSummaries:
    """The stored summaries of one batch's volumes. A summary that is missing or stale is computed on access.

    Parameters
    ----------
    job
        The job that summarises the batch.

    Attributes
    ----------
    volume_keys : dict
        The cache key of each usable scan's volume.
    """

    def __init__(self, job: SummariseBatch) -> None:
        self.job = job
        self.volume_keys = read_volume_keys(job.plan, job.cohort, job.level, [job.batch])
        self.summariser = create_summariser(job.study.methods[job.method], job.study.preprocessing.spacing)

    def compute_cache_key(self, scan: str) -> str:
        """Compute the cache key of the summary of `scan`."""
        return self.job.compute_cache_key(self.summariser.summary_parameters, scan, self.volume_keys[scan])

    def get_or_compute(self, scan: str) -> Path:
        """Return the path of the summary of `scan`, and compute the summary unless it is current."""
        job = self.job
        directory_name = job.compute_cache_key(self.summariser.summary_parameters)[:8]
        path = paths.get_summary_path(job.cohort, job.level, directory_name, scan)
        return store.get_or_compute(path, self.compute_cache_key(scan), partial(self._compute_summary, scan))

    def _compute_summary(self, scan: str) -> tuple[store.Arrays, dict[str, float]]:
        """Read a scan's volume, and return its summary and the time that both steps took."""
        job = self.job
        with clock.track_scan():
            start_seconds = clock.read_seconds()
            volume_path = get_or_rebuild_volume(job.plan, job.cohort, job.level, scan, self.volume_keys[scan])
            volume = load_volume(volume_path, job.plan.cohorts[job.cohort].scans[scan].modality)
            with add_scan_context(scan, job.level):
                summary = self.summariser.summarise(volume.data, derive_seed(job.study.seed, scan))
            logger.info("made %s", scan)
            return summary, {"seconds": clock.read_seconds() - start_seconds}


def index_summaries(jobs: Iterable[SummariseBatch]) -> dict[ScanId, BatchSummaries]:
    """Map each usable scan in the batches of `jobs` to the summaries of its batch."""
    summaries_by_scan = {}
    for job in jobs:
        summaries = BatchSummaries(job)
        for scan in summaries.volume_keys:
            summaries_by_scan[job.cohort, scan] = summaries
    return summaries_by_scan


def summarise_batch(job: SummariseBatch) -> None:
    """Compute the batch's missing summaries, and write the metadata of each scan's summary to the manifest."""
    summaries = BatchSummaries(job)
    scans = list(summaries.volume_keys)
    summary_paths = map_with_prefetch(summaries.get_or_compute, scans, hardware.get_scan_concurrency())
    label = f"{job.cohort} {job.method} {job.level} summaries {job.batch}"
    metadata = [store.read_metadata(path) for path in track_progress(summary_paths, len(scans), label)]
    write_json(job.get_output_path(), dict(zip(scans, metadata, strict=True)))


def fit_reduction_on_fold(job: FitReductionOnFold) -> None:
    """Fit a reduction on the scans that one fold trains on."""
    cohort = job.plan.cohorts[job.cohort]
    unused_scans = read_excluded_scans(job.plan, job.cohort) | set(cohort.list_held_out_scans(job.fold))
    _fit_and_save(job, {(job.cohort, scan) for scan in cohort.scans.keys() - unused_scans}, audit={})


def fit_reduction_on_corpus(job: FitReductionOnCorpus) -> None:
    """Fit a reduction on the method's corpus, and record the corpus's overlap with the evaluated cohorts."""
    corpus, audit = select_corpus(job.plan, job.method, job.level)
    _fit_and_save(job, {(scan.cohort, scan.name) for scan in corpus.selected}, audit)


def _fit_and_save(job: FitReduction, allowed_scans: Collection[ScanId], audit: dict[str, Any]) -> None:
    """Fit a reduction per modality on the summarised scans that are in `allowed_scans`, and write the manifest.

    A stored fit with the same cache key is reused. `audit` holds further entries for the manifest.
    """
    summaries = index_summaries(job.list_summary_jobs())
    scans_by_modality: dict[str, list[ScanId]] = {}
    for cohort, scan in sorted(summaries.keys() & allowed_scans):
        modality = job.plan.cohorts[cohort].scans[scan].modality
        scans_by_modality.setdefault(modality, []).append((cohort, scan))

    summary_keys = []
    names_by_modality = {}
    for modality, scans in scans_by_modality.items():
        summary_keys += [summaries[cohort, scan].compute_cache_key(scan) for cohort, scan in scans]
        names_by_modality[modality] = [scan for _, scan in scans]
    cache_key = job.compute_cache_key(summary_keys, names_by_modality)
    manifest_path = job.get_output_path()

    def compute_fit() -> tuple[store.Arrays, dict[str, object]]:
        """Fit the reduction, and return its arrays and the settings that it was fitted with."""
        settings = job.study.methods[job.method]
        spacing = job.study.preprocessing.spacing
        summary_loaders = {
            modality: partial(_iterate_summaries, summaries, scans, label=f"{job.method} {job.level} fit")
            for modality, scans in scans_by_modality.items()
        }
        arrays = fit_reduction(settings, spacing, summary_loaders)
        logger.info("made %s from %d scans", manifest_path.parent.name.replace("-", " "), len(summary_keys))
        return arrays, {"method": settings.fit_parameters, "spacing": spacing}

    store.get_or_compute(paths.get_reduction_path(manifest_path), cache_key, compute_fit)
    write_json(manifest_path, {"key": cache_key, "scans": names_by_modality} | audit)


def _iterate_summaries(
    summaries: Mapping[ScanId, BatchSummaries], scans: Sequence[ScanId], label: str
) -> Iterator[store.Arrays]:
    """Load the summaries of `scans` one at a time, and report progress under `label`."""
    for cohort, scan in track_progress(scans, len(scans), label):
        yield store.load_arrays(summaries[cohort, scan].get_or_compute(scan))
