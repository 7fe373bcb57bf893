"""Identify the contrast of the scans that a model was fitted on, so that `predict` can refuse any other.

A modality's name cannot be trusted for this: a table without the column `modality` calls every scan a T1w.
"""

from collections import Counter
from pathlib import Path
from typing import Any

from brainsweep.cohorts.plan import Scan
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.manifests import read_scan_records
from brainsweep.preprocess.qc.contrast_names import CONTRAST_VERSION, MAX_CONTRAST_VOXEL_MM
from brainsweep.utils import paths, store
from brainsweep.utils.hashing import compute_digest

SAMPLE_SIZE = 5
MIN_SAMPLE_COUNT = 2  # of a contrast that the model accepts; a single scan may have been in the cohort by mistake


def identify_training_contrasts(dataset: TaskDataset, level: str) -> dict[str, list[str]]:
    """Identify the contrasts in a sample of the training cohort.

    Parameters
    ----------
    dataset
        The task in its training cohort.
    level
        A level at which all of the task's modalities were preprocessed.

    Returns
    -------
    dict
        By modality, the contrasts that at least `MIN_SAMPLE_COUNT` scans have. A modality with none is absent.
    """
    cohort_plan = dataset.training_cohort_plan
    records = read_scan_records(dataset.plan, dataset.training_cohort, cohort_plan.get_available_level(level))
    stride = max(1, len(dataset.cases) // SAMPLE_SIZE)
    sampled_cases = dataset.cases[::stride][:SAMPLE_SIZE]

    contrasts_by_modality = {}
    for index, modality in enumerate(dataset.plan.tasks[dataset.task_name].modalities):
        scan_names = [case.scans[index] for case in sampled_cases if case.scans[index] in records]
        counts = Counter(
            _get_or_identify_contrast(dataset.training_cohort, cohort_plan.get_scan(name), records[name])
            for name in scan_names
        )
        contrasts = sorted(contrast for contrast, count in counts.items() if contrast and count >= MIN_SAMPLE_COUNT)
        if contrasts:
            contrasts_by_modality[modality] = contrasts
    return contrasts_by_modality


def _get_or_identify_contrast(cohort: str, scan: Scan, sidecar: dict[str, Any]) -> str | None:
    """Return a scan's contrast, which is identified once and cached for all the study's models."""
    if min(sidecar["voxel_mm"]) > MAX_CONTRAST_VOXEL_MM:
        return None

    def compute_contrast() -> tuple[store.Arrays, dict[str, Any]]:
        """Return no arrays, and the contrast as their metadata."""
        # A deferred import: a job that fits probes needs torch for nothing else.
        from brainsweep.preprocess.qc.contrast import read_contrast

        return {}, {"contrast": read_contrast(Path(scan.image), scan.series)}

    cache_path = paths.get_steps_directory(cohort, scan.name) / "contrast.safetensors"
    cache_key = compute_digest(CONTRAST_VERSION, sidecar["voxels"], sidecar["voxel_mm"])
    return store.read_metadata(store.get_or_compute(cache_path, cache_key, compute_contrast))["contrast"]
