"""Preprocessing a batch of scans, or a single scan on request."""

import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.preprocessing import PreprocessBatch, PreprocessScan
from brainsweep.execution.readers.volumes import build_volume_if_stale
from brainsweep.execution.stages.duplicates import get_or_compute_fingerprints
from brainsweep.preprocess.io.volumes import remove_volume
from brainsweep.preprocess.pipeline import preload_level
from brainsweep.utils import hardware, paths
from brainsweep.utils.errors import ScanError
from brainsweep.utils.files import write_json
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.timing import clock, track_progress


def preprocess_batch(job: PreprocessBatch) -> None:
    """Preprocess each scan of a batch whose volume is not current, and write the batch's manifest.

    A scan that fails is recorded in the manifest, and does not stop the others. At the level at which duplicate
    subjects are searched for, the batch's fingerprints are computed too.
    """
    warm_up = cache(partial(_warm_up, job))  # runs before the first stale scan, and not at all if there is none
    scan_names = [scan.name for scan in job.scans]
    # One segmentation keeps a GPU busy, and takes gigabytes of its memory.
    concurrency = 1 if job.level == SEGMENTED_LEVEL else hardware.get_scan_concurrency()
    records = map_with_prefetch(partial(_try_preprocess_scan, job, warm_up), scan_names, concurrency)
    tracked_records = track_progress(records, len(scan_names), f"{job.cohort} {job.level} batch {job.batch}")
    write_json(job.get_output_path(), dict(zip(scan_names, tracked_records, strict=True)))

    if job.level == job.plan.fingerprint_level and job.cohort in job.plan.fingerprinted_cohorts:
        get_or_compute_fingerprints(job.plan, job.cohort, job.level, job.batch)


def preprocess_scan(job: PreprocessScan) -> None:
    """Build one scan's volume, unless it is current."""
    build_volume_if_stale(job.plan, job.cohort, job.level, job.scan)


def _warm_up(job: PreprocessBatch) -> dict[str, float]:
    """Load the level's template and networks, so that no scan is charged for them, and return the start-up time."""
    preload_level(job.level, job.study.preprocessing)
    return {"startup_seconds": time.monotonic() - clock.job_start_time}


def _try_preprocess_scan(job: PreprocessBatch, warm_up: Callable[[], dict[str, float]], scan: str) -> dict[str, Any]:
    """Build a scan's volume if it is stale, and return its sidecar as the record for the manifest.

    After a ScanError, delete any earlier volume of the scan at this level, and return `{"error": message}`.
    """
    try:
        return build_volume_if_stale(job.plan, job.cohort, job.level, scan, warm_up)
    except ScanError as error:
        logger.info("failed %s: %s", scan, error)
        remove_volume(paths.get_volume_path(job.cohort, job.level, scan))
        return {"error": str(error)}
