"""Tabulate what each preprocessing level and each method costs for one scan.

A level is costed as if it ran alone, so a step that several levels share is charged to each of them.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from brainsweep.config.study import Study
from brainsweep.config.tasks import SegmentationSettings

PROJECTED_SCAN_COUNTS = (1_000, 20_000)
HARDWARE_COLUMNS = ("device", "hardware", "threads")


def build_cost_table(sidecars: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """Build cost.tsv: the time, memory and disk space that each level takes.

    Parameters
    ----------
    sidecars
        A row for each preprocessed volume, from its sidecar. `seconds` holds a mapping from step to seconds.
    levels
        The levels to list, in order. One that has no volume gets zero `scans`.

    Returns
    -------
    DataFrame
        A row for each level.
    """
    if sidecars.empty:
        return pd.DataFrame({"level": levels, "scans": 0})
    step_seconds = pd.DataFrame(sidecars.seconds.tolist()).fillna(0)
    volumes = sidecars.assign(total=step_seconds.sum(axis=1), startup=sidecars.get("startup_seconds", float("nan")))
    by_level = volumes.groupby("level")
    mean_seconds = by_level.total.mean()
    columns = {
        "scans": by_level.size(),
        "seconds_per_scan": mean_seconds,
        "ratio_to_p2": mean_seconds / mean_seconds.get("P2", float("nan")),
        "median_seconds": by_level.total.median(),
        "p95_seconds": by_level.total.quantile(0.95),
        **step_seconds.groupby(sidecars.level).mean().add_suffix("_seconds"),
        **{f"hours_per_{count}_scans": mean_seconds * count / 3600 for count in PROJECTED_SCAN_COUNTS},
        "startup_seconds_per_job": by_level.startup.median(),
        "peak_memory_mb": by_level.peak_memory_mb.max(),
        "disk_mb_per_scan": by_level.bytes.mean() / 2**20,
        **{name: by_level[name].agg(_join_distinct_values) for name in ("engine", *HARDWARE_COLUMNS)},
    }
    return pd.DataFrame(columns).reindex(levels).fillna({"scans": 0}).reset_index()


def build_encoding_table(feature_metadata: pd.DataFrame) -> pd.DataFrame:
    """Build encoding.tsv: the time and memory that one pass of one scan through each method takes.

    Parameters
    ----------
    feature_metadata
        The metadata of each stored feature vector, with its `method` and `level`.

    Returns
    -------
    DataFrame
        A row for each method and level.
    """
    if feature_metadata.empty:
        return feature_metadata
    table = feature_metadata.groupby(["method", "level"], sort=False).agg(
        seconds_per_scan_and_fold=("seconds", "mean"),
        peak_memory_mb=("peak_memory_mb", "max"),
        **{name: (name, _join_distinct_values) for name in ("precision", *HARDWARE_COLUMNS)},
    )
    return table.reset_index()


def correct_native_cost_ratios(table: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Set `cost_ratio` to 1 in each row whose tasks all read native images.

    Such a task's input is the same at every level, which names only the volumes that the encoder was pretrained on.

    Parameters
    ----------
    table
        Rows that compare two levels of a `method`. A row is about its `task`. If that is no task of the study, the row
        is about all segmentation tasks. Without that column, it is about all the tasks that the method serves.
    study
        Defines the tasks.

    Returns
    -------
    DataFrame
        A corrected copy of `table`.
    """
    if "cost_ratio" not in table:
        return table
    is_native = [_reads_only_native_images(study, row) for row in table.to_dict("records")]
    return table.assign(cost_ratio=table.cost_ratio.mask(is_native, 1.0))


def _reads_only_native_images(study: Study, row: Mapping[Any, Any]) -> bool:
    """Return whether all the tasks that a row is about read native images. See `correct_native_cost_ratios`."""
    if row.get("task") in study.tasks:
        return study.tasks[row["task"]].uses_native_images
    if "task" in row:
        return all(task.uses_native_images for task in study.tasks.values() if isinstance(task, SegmentationSettings))
    return all(task.uses_native_images for name, task in study.tasks.items() if study.can_serve(row["method"], name))


def _join_distinct_values(values: pd.Series) -> str:
    """Join the distinct values with commas, in alphabetical order."""
    return ", ".join(sorted(set(map(str, values))))
