"""Checking the ground-truth masks of a segmentation task."""

from collections.abc import Sequence
from pathlib import Path

from brainsweep.cohorts.plan import Case, Plan
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.preprocess.masks import read_mask, validate_mask_grid
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.text import format_truncated_list

BINARY_IMAGE_FOREGROUND = 255  # some tools store a binary mask with this value in place of 1


def validate_masks(plan: Plan, task: str, source: str, cases: Sequence[Case]) -> None:
    """Check each case's mask by itself, and then the labels of all the masks together.

    Parameters
    ----------
    plan
        The run's plan.
    task
        The name of a segmentation task.
    source
        The name of the cohort that the cases belong to.
    cases
        The cases whose masks are checked.

    Raises
    ------
    UserError
        If a mask is unreadable or is not on its scan's grid; if the task lists no `labels` and the masks have several,
        such as 1 in one mask and 2 in another; or if no mask contains any of the task's `labels`.
    """
    settings = plan.study.tasks[task]
    assert isinstance(settings, SegmentationSettings)

    mask_paths_by_label: dict[int, Path] = {}
    errors = ErrorCollector()
    for case in cases:
        with errors.collect():
            scan = plan.cohorts[source].scans[case.scans[0]]
            mask_path = get_mask_path(case)
            validate_mask_grid(mask_path, Path(scan.image), scan.series)
            for label in read_mask(mask_path, settings.labels).labels:
                mask_paths_by_label[label] = mask_path
    errors.raise_collected()

    present_labels = set(mask_paths_by_label)
    if not settings.labels and len(present_labels - {BINARY_IMAGE_FOREGROUND}) > 1:
        examples = format_truncated_list(f"{label} in {path}" for label, path in mask_paths_by_label.items())
        raise UserError(
            f"The masks of task '{task}' hold different labels: {examples}. List the target's as the task's `labels`."
        )
    if settings.labels and present_labels and present_labels.isdisjoint(settings.labels):
        raise UserError(
            f"No mask of task '{task}' in '{source}' holds its `labels`. "
            f"They hold {format_truncated_list(mask_paths_by_label)}."
        )


def get_mask_path(case: Case) -> Path:
    """Return the path of a segmentation case's ground-truth mask."""
    return Path(str(case.truth))
