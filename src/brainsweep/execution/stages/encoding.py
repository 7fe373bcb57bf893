"""Computing the features of a group of batches under every fold's fit, reading each volume once.

A row is one scan's features under one fit, and is stored in a file of its own. A fold key names the fit: there is one
per fold, or one that all folds share. A variant is a method that keeps a selection of another method's features, such
as one view. A row's full key identifies the features before any selection, so methods that encode the same images can
copy or select from each other's rows.
"""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from brainsweep.cohorts.plan import COPIES_SUFFIX, TRIALS_SUFFIX
from brainsweep.config.methods.base import EVERY_FOLD, EncoderShape
from brainsweep.execution.encoder_weights import read_encoder_shape
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.encoding import EncodeBatches, list_encoding_jobs
from brainsweep.execution.locking import PLAN_VARIABLE
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.execution.readers.manifests import read_volume_keys
from brainsweep.execution.readers.volumes import get_or_rebuild_volume
from brainsweep.methods import network_cache
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import FeatureExtractor
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.volume import Volume, load_volume
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.errors import ScanError, UserError, add_scan_context
from brainsweep.utils.files import write_json
from brainsweep.utils.hashing import compute_digest
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.timing import clock, track_progress

MIN_OPERATIONS_TO_COMPILE = 3e15  # about 70,000 images through DINOv3-B

# The metadata of a variant's row: its full key, and the selection that it keeps.
FULL_KEY_FIELD = "whole"
SELECTION_FIELD = "kept"
# The metadata that identifies a row, as opposed to describing how it was computed.
IDENTITY_FIELDS = {"format", "key", FULL_KEY_FIELD, SELECTION_FIELD}

# The 2D encoder's operations in a whole run, by the plan's hash and the encoder's shape. A worker sums them once.
_planned_operations: dict[tuple[str | None, EncoderShape], float] = {}


class FeatureStore:
    """The stored rows of features that one encoding job is responsible for.

    Parameters
    ----------
    job
        The encoding job.
    extractor
        The method's feature extractor.
    volume_keys
        The cache key of each usable scan's volume.

    Attributes
    ----------
    full_keys : dict
        The full key of each row that is needed, by scan and then by fold key.
    """

    def __init__(self, job: EncodeBatches, extractor: FeatureExtractor, volume_keys: dict[str, str]) -> None:
        self.job = job
        self.extractor = extractor
        self.encoded_methods = paths.list_encoded_methods(job.cohort)
        self.full_keys: dict[str, dict[str, str]] = {}
        for scan, volume_key in volume_keys.items():
            modality = job.plan.cohorts[job.source].scans[scan].modality
            self.full_keys[scan] = {
                fold_key: job.compute_cache_key(extractor.artefacts.revision, volume_key, fit_key)
                for fold_key, fit_key in extractor.get_fit_digests(modality).items()
                if _is_row_needed(job, scan, fold_key)
            }

    def reuse_rows_and_find_missing(self) -> dict[str, list[str]]:
        """Return the fold keys of the rows that must still be computed, by scan.

        A row that can be copied or selected from another method's stored row is written here, and is not returned.
        """
        missing_rows: dict[str, list[str]] = {}
        for scan, full_keys in self.full_keys.items():
            for fold_key in full_keys:
                is_current = store.is_cached(self._get_path(scan, fold_key), self._compute_row_key(scan, fold_key))
                if not is_current and not self._copy_cached_row(scan, fold_key):
                    missing_rows.setdefault(scan, []).append(fold_key)
        return missing_rows

    def save_row(self, scan: str, fold_key: str, features: np.ndarray, metadata: dict[str, Any]) -> None:
        """Store the features of `scan` under one fit, with `metadata` that describes their computation."""
        if self.extractor.selection:
            full_key = self.full_keys[scan][fold_key]
            metadata = metadata | {FULL_KEY_FIELD: full_key, SELECTION_FIELD: self.extractor.selection}
        row_key = self._compute_row_key(scan, fold_key)
        store.save_arrays(self._get_path(scan, fold_key), row_key, {"features": features}, **metadata)

    def drop_scan(self, scan: str) -> None:
        """Omit a scan that cannot be encoded from `read_row_metadata`. No file is deleted."""
        del self.full_keys[scan]

    def read_row_metadata(self) -> dict[str, dict[str, Any]]:
        """Read the metadata of every row, by scan and then by fold key."""
        return {
            scan: {fold_key: store.read_metadata(self._get_path(scan, fold_key)) for fold_key in full_keys}
            for scan, full_keys in self.full_keys.items()
        }

    def _get_path(self, scan: str, fold_key: str, method: str | None = None) -> Path:
        """Return the path of a row of the job's method, or of another `method`."""
        job = self.job
        return paths.get_features_path(job.cohort, method or job.method, job.level, job.source, fold_key, scan)

    def _compute_row_key(self, scan: str, fold_key: str) -> str:
        """Compute a row's cache key: its full key, combined with the selection if the method is a variant."""
        full_key = self.full_keys[scan][fold_key]
        return compute_digest(full_key, self.extractor.selection) if self.extractor.selection else full_key

    def _copy_cached_row(self, scan: str, fold_key: str) -> bool:
        """Write a row from any stored row with the same full key that contains it. Return False on a cache miss.

        The source may belong to any method that has features on disk, even one that the study no longer has.
        """
        for method in self.encoded_methods:
            source_path = self._get_path(scan, fold_key, method)
            try:
                metadata = store.read_metadata(source_path)
                if metadata.get(FULL_KEY_FIELD, metadata["key"]) != self.full_keys[scan][fold_key]:
                    continue
                source_features = store.load_arrays(source_path)["features"]
            except store.READ_ERRORS:
                continue

            selected = self.extractor.select_features(source_features, metadata.get(SELECTION_FIELD))
            if selected is not None:
                provenance = {name: value for name, value in metadata.items() if name not in IDENTITY_FIELDS}
                provenance["seconds"] = metadata["seconds"] * selected.cost_fraction
                self.save_row(scan, fold_key, selected.features, provenance)
                return True
        return False


def encode_batches(job: EncodeBatches) -> None:
    """Compute the rows of features that are not stored yet, and write the manifest.

    The manifest lists each row's metadata, with its cache key and its cost, by scan and then by fold key.

    Raises
    ------
    UserError
        If a real scan cannot be encoded, or its features are not finite. A simulated scan is omitted instead.
    """
    artefacts = read_artefacts(job.plan, job.cohort, job.method, job.level)
    extractor = create_extractor(artefacts)
    volume_keys = read_volume_keys(job.plan, job.source, job.level, job.batches)
    feature_store = FeatureStore(job, extractor, volume_keys)

    missing_rows = feature_store.reuse_rows_and_find_missing()
    if missing_rows:
        extractor.load_networks()
        if _is_worth_compiling(job, artefacts):
            # A deferred import, since it loads transformers, which a method without the 2D encoder does not need.
            from brainsweep.methods.planar.encoder import load_frozen_encoder

            load_frozen_encoder(artefacts).compile_layers()
        _compute_rows(job, feature_store, missing_rows, volume_keys)

    manifest = {"rows": feature_store.read_row_metadata(), "infeasible": artefacts.infeasible, "batches": job.batches}
    write_json(job.get_output_path(), manifest)


def _compute_rows(
    job: EncodeBatches, feature_store: FeatureStore, missing_rows: dict[str, list[str]], volume_keys: dict[str, str]
) -> None:
    """Compute and store the rows of each scan in `missing_rows`, reading the next volumes in the background.

    A simulated scan that raises UserError during encoding is dropped from `feature_store`. For a real scan, the error
    propagates.
    """
    scans = job.plan.cohorts[job.source].scans
    extractor = feature_store.extractor

    def load_scan(scan: str) -> tuple[str, Volume]:
        """Return a scan's name and its volume."""
        volume_path = get_or_rebuild_volume(job.plan, job.source, job.level, scan, volume_keys[scan])
        return scan, load_volume(volume_path, scans[scan].modality)

    scan_names = list(missing_rows)
    volumes = map_with_prefetch(load_scan, scan_names, hardware.get_scan_concurrency())
    label = f"{job.source} {job.method} {job.level} encoding {job.batch}"
    for scan, volume in track_progress(volumes, len(scan_names), label):
        fold_keys = missing_rows[scan]
        try:
            with add_scan_context(scan, job.level):
                if scan == scan_names[0] and hardware.get_device().type == "cuda":
                    extractor.extract_features(volume, fold_keys)  # so that the GPU's start-up is not timed
                rows, seconds = clock.time_call(partial(extractor.extract_features, volume, fold_keys))
                _validate_rows(job, rows)
        except UserError:
            if not scans[scan].original_scan:
                raise
            feature_store.drop_scan(scan)  # the user cannot correct a simulated scan
            continue

        metadata = {
            "seconds": seconds / len(rows),
            "peak_memory_mb": hardware.get_peak_memory_mb(),
            **hardware.describe_hardware(),
            "precision": extractor.artefacts.precision,
        }
        for fold_key, row in zip(fold_keys, rows, strict=True):
            feature_store.save_row(scan, fold_key, row, metadata)
            logger.info("made %s for %s", scan, fold_key)


def _validate_rows(job: EncodeBatches, rows: np.ndarray) -> None:
    """Raise ScanError if a feature is not finite, except among a row's first `optional_feature_count`."""
    optional_feature_count = job.study.methods[job.method].optional_feature_count
    required_features = rows.reshape(len(rows), -1)[:, optional_feature_count:]
    if not np.isfinite(required_features).all():
        raise ScanError(f"method '{job.method}' gave features that are not finite. Check its weights")


def _is_row_needed(job: EncodeBatches, scan: str, fold_key: str) -> bool:
    """Return whether any model reads the features of `scan` under the fit `fold_key`."""
    if job.source == job.cohort or fold_key == EVERY_FOLD:
        return True
    training_cohort = job.plan.cohorts[job.cohort]
    subject = job.plan.cohorts[job.source].scans[scan].subject
    fold = int(fold_key.rpartition("-")[2])
    if job.source.endswith(COPIES_SUFFIX):  # simulated training scans serve the folds that train on their subject
        return not training_cohort.is_held_out(fold, subject)
    if job.source.endswith(TRIALS_SUFFIX):  # simulated test scans serve the fold that tests their subject
        return fold == training_cohort.folds[subject]
    return fold < training_cohort.fold_count  # an external cohort is scored only in the first repeat


def _is_worth_compiling(job: EncodeBatches, artefacts: Artefacts) -> bool:
    """Return whether the 2D encoder runs on a GPU, for at least `MIN_OPERATIONS_TO_COMPILE` estimated operations.

    A GPU worker keeps the compiled encoder, so it counts all the plan's encoding jobs, even those that are complete.
    Any other process counts only `job`.

    The answer depends on the plan, and not on the order of the jobs, so that two runs round alike.
    """
    if hardware.get_device().type != "cuda" or artefacts.weights is None:
        return False
    encoder_shape = read_encoder_shape(artefacts.weights)
    if not network_cache.is_cache_enabled():  # this process ends with the job
        return _count_encoder_operations([job], encoder_shape) >= MIN_OPERATIONS_TO_COMPILE

    memo_key = (os.environ.get(PLAN_VARIABLE), encoder_shape)
    if memo_key not in _planned_operations:
        jobs = [
            planned_job for encoding in job.plan.encodings for planned_job in list_encoding_jobs(job.plan, *encoding)
        ]
        _planned_operations[memo_key] = _count_encoder_operations(jobs, encoder_shape)
    return _planned_operations[memo_key] >= MIN_OPERATIONS_TO_COMPILE


def _count_encoder_operations(jobs: Iterable[EncodeBatches], encoder_shape: EncoderShape) -> float:
    """Sum the estimated operations of those of `jobs` that use the 2D encoder."""
    return sum(
        job.estimate_cost(encoder_shape).operations for job in jobs if job.study.methods[job.method].uses_2d_encoder
    )
