"""Access to a study's preprocessed volumes, which are built on demand if they are missing or stale."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from brainsweep.cohorts.plan import Plan
from brainsweep.execution.job import logger
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import paths
from brainsweep.utils.errors import CorruptFileError, UserError
from brainsweep.utils.files import get_sidecar_path, lock_path, read_json
from brainsweep.utils.versions import format_installed_versions


def create_scan_source(plan: Plan, cohort: str, scan_name: str) -> ScanSource:
    """Describe a scan of the plan as the preprocessing pipeline's input.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, scan_name
        The names of the cohort and of the scan.

    Returns
    -------
    ScanSource
        The scan's file and settings, with those of its anchor: the scan of the same visit that it is aligned through.
    """
    scan = plan.cohorts[cohort].get_scan(scan_name)
    anchor = create_scan_source(plan, cohort, scan.anchor) if scan.anchor else None
    cache_directory = paths.get_steps_directory(cohort, scan_name)
    return ScanSource(Path(scan.image), cache_directory, plan.study.preprocessing, anchor, scan.series, scan.scanner)


def get_or_rebuild_volume(plan: Plan, cohort: str, level: str, scan: str, expected_key: str) -> Path:
    """Return the path of a volume that a manifest lists, and rebuild the volume if it was deleted or truncated.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, level, scan
        The names that identify the volume.
    expected_key
        The volume's cache key in the manifest.

    Returns
    -------
    Path

    Raises
    ------
    UserError
        If the rebuilt volume has another key, because the raw scan changed after the manifest was written.
    """
    volume_path = paths.get_volume_path(cohort, level, scan)
    if _read_current_sidecar(volume_path, expected_key) is None:
        sidecar = build_volume_if_stale(plan, cohort, level, scan)
        if sidecar["key"] != expected_key:
            image = plan.cohorts[cohort].scans[scan].image
            raise UserError(f"{image} changed during the run. Run the same command again.")
    return volume_path


def build_volume_if_stale(
    plan: Plan, cohort: str, level: str, scan: str, warm_up: Callable[[], dict[str, float]] | None = None
) -> dict[str, Any]:
    """Preprocess a scan, unless its volume is complete and current.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, level, scan
        The names that identify the volume.
    warm_up
        Called just before the scan is preprocessed. The timings that it returns are added to the sidecar.

    Returns
    -------
    dict
        The volume's sidecar.

    Raises
    ------
    ScanError
        If the scan cannot be read or preprocessed.
    """
    source = create_scan_source(plan, cohort, scan)
    volume_path = paths.get_volume_path(cohort, level, scan)
    with lock_path(volume_path):
        sidecar = _read_current_sidecar(volume_path, source.compute_volume_key(level))
        if sidecar is not None:
            logger.info("kept %s", scan)
            return sidecar

        # A deferred import: at the top, it would add a second to each job that only reads volumes.
        from brainsweep.preprocess.pipeline import preprocess_scan

        versions = format_installed_versions()
        timings = warm_up() if warm_up else {}
        sidecar = preprocess_scan(source, level, volume_path, versions=versions, **timings)
    logger.info("made %s in %.1f s", scan, sum(sidecar["seconds"].values()))
    return sidecar


def _read_current_sidecar(volume_path: Path, expected_key: str) -> dict[str, Any] | None:
    """Read a volume's sidecar. Return None unless both files are complete and have `expected_key`."""
    try:
        sidecar = read_json(get_sidecar_path(volume_path))
        is_current = sidecar["key"] == expected_key and sidecar["bytes"] == volume_path.stat().st_size
    except (FileNotFoundError, CorruptFileError):
        return None
    return sidecar if is_current else None
