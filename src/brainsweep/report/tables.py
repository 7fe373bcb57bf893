"""List the report's tables, and write one to a file or convert it for a template.

Planning imports this module for the tables' names, so pandas is imported only for the annotations.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainsweep.utils.files import format_tsv_cells, write_tsv_blocks

if TYPE_CHECKING:
    import pandas as pd

Record = dict[str, Any]  # one row of a table, with None for no value

_CONFIGURATION = ("task", "cohort", "method", "level", "probe")
_PROTOCOL = ("task", "probe", "shots")
_MAP = ("task", "method", "level", "probe", "modality", "class")
_INTERVAL = ("ci_low", "ci_high")
_STATISTICS = ("count", "share", "mean", "sd", "min", "median", "max")

# The tables that the report job writes, each with the columns that it starts with and has even when empty.
# fmt: off
TABLE_COLUMNS: dict[str, tuple[str, ...]] = {
    "metrics": (*_CONFIGURATION, "fold", "metric", "value"),
    "summary": (*_CONFIGURATION, "metric", "mean", "sd"),
    "scores": (*_CONFIGURATION, "metric", "value"),
    "recommendations": (
        *_CONFIGURATION, "metric", "score", "score_ci_low", "score_ci_high", "seconds_per_scan", "margin", "model",
    ),
    "ranking": (
        *_CONFIGURATION, "metric", "score", "score_ci_low", "score_ci_high", "gain", *_INTERVAL, "p", "verdict",
    ),
    "comparisons": ("task", "method", "probe", "level", "baseline", "unit", "gain", *_INTERVAL, "p", "q", "family"),
    "utility": ("method", "level", "utility", "baseline", "gain", "best", "cost_ratio"),
    "sensitivity": ("method", *_PROTOCOL, "metric", "loss"),
    "level_gains": (
        *_PROTOCOL, "method", "metric", "baseline", "baseline_score", "level", "score", "relative_gain", "cost_ratio",
        "unit", "gain", *_INTERVAL, "p", "q",
    ),
    "baselines": (*_PROTOCOL, "type", "method", "level", "metric", "score", "reason"),
    "best_baselines": (
        *_PROTOCOL, "metric", "ours", "ours_method", "ours_level", "external", "external_method", "external_level",
        "scratch", "scratch_method", "scratch_level",
    ),
    "corpus": ("method", "level", "cohort", "fold", "source", "scans", "share"),
    "transfer": (
        "task", "cohort", "method", "probe", "metric", "overlap", "pretraining_level", "level", "value", "difference",
        "gap_closure", "reason",
    ),
    "external": (
        *_CONFIGURATION, "metric", "score", *_INTERVAL, "subjects", "bias", "balanced_accuracy", "adapted_score",
        "adapting_helps", "verdict", "weak", "reason",
    ),
    "target_ranges": (
        *_CONFIGURATION, "range", "range_low", "range_high", "subjects", "mean_truth", "metric", "score", *_INTERVAL,
        "bias", "bias_ci_low", "bias_ci_high", "biased",
    ),
    "robustness": ("task", "method", "level", "probe", "change", "shift"),
    "permutations": ("task", "score", "p", "permutations", "reason"),
    "confounds": (
        *_CONFIGURATION, "metric", "confounds_alone", "reference_score", "score", "gain", *_INTERVAL, "p",
        "explained_by_site",
    ),
    "columns": ("task", "column", "metric", "score", "images", "p", "confound", "rivals_the_images"),
    "groups": (*_CONFIGURATION, "column", "group", "subjects", "metric", "score", *_INTERVAL, "reason"),
    "confusion": (*_CONFIGURATION, "truth", "predicted_class", "subjects", "visits"),
    "classes": (*_CONFIGURATION, "class", "metric", "value", *_INTERVAL, "subjects", "prevalence", "reason"),
    "power": (
        "task", "cohort", "metric", "subjects", "comparison", "detectable_difference", "relevant_difference",
        "too_small", "subjects_needed", "power",
    ),
    "learning_curve": (
        *_CONFIGURATION, "metric", "training_subjects", "score", "score_ci_low", "score_ci_high", "gain", *_INTERVAL,
    ),
    "maps": (*_MAP, "subjects", "threshold", "voxels", "clusters", "regions", "adjusted_for", "atlas", "reason"),
    "peaks": (*_MAP, "x", "y", "z", "value", "ml", "region", "covers", "fills", "p_cluster", "p_voxel"),
    "regions": (*_MAP, "index", "region", "value", "share_passing", "p", "passes"),
    "gaps": (
        *_CONFIGURATION, "measure", "group", "controls", "subjects", "mean", "sd", "difference", *_INTERVAL, "p",
        "adjusted_for", "reason",
    ),
    "subjects": ("task", "cohort", "counted", "count"),
    "participants": ("task", "cohort", "column", "group", *_STATISTICS),
    "characteristics": ("task", "cohort", "group", "subjects", "column", "category", *_STATISTICS),
    "encoding": ("method", "level", "seconds_per_scan_and_fold", "peak_memory_mb"),
    "pretraining": (
        "method", "level", "cohort", "fold", "status", "step", "steps", "evidence", "volumes", "offered", "removed",
        "first_loss", "last_loss", "context_gain", "token_spread", "volume_spread", "seconds", "processes", "precision",
        "hardware",
    ),
    "overlap": ("method", "level", "cohort", "scans", "path", "voxels", "subject", "removed", "seen"),
    "training": ("task", "method", "level", "fold", "epochs", "best_epoch", "seconds", "waited_seconds", "infeasible"),
    "curves": ("task", "method", "level", "fold", "curve", "step", "value"),
}
# fmt: on

# These two tables are written before the report, by a job that runs even when some scans failed.
QC_COLUMNS = ("cohort", "scan", "level", "status", "reason")
COST_COLUMNS = ("level", "scans", "seconds_per_scan", "ratio_to_p2")

# These are used within the analysis, and never written.
INTERNAL_COLUMNS = ("flag_count", "fold_values", "inferior_index", "signed_score")


def order_columns(table: pd.DataFrame, leading_columns: Sequence[str]) -> pd.DataFrame:
    """Move `leading_columns` to the front of `table`, adding any that it lacks with no values."""
    return table.reindex(columns=list(dict.fromkeys([*leading_columns, *table])))


def write_table(path: Path, table: pd.DataFrame, leading_columns: Sequence[str]) -> None:
    """Write a table as TSV, without the columns for few-shot draws and repeats unless it uses them.

    The `INTERNAL_COLUMNS` are never written. In a table with both a `score` and a `gain`, the gain's interval is
    written as `gain_ci_low` and `gain_ci_high`, since a bare `ci_low` would be read as the score's.

    Parameters
    ----------
    path
        The file to write.
    table
        The rows. If there are none, the file has only its header.
    leading_columns
        The columns that come first, and are written whether or not `table` has them.
    """
    unused_columns = [name for name in ("shots", "repeat") if name in table and table[name].isna().all()]
    if "cv_repeat" in table and not table.cv_repeat.any():
        unused_columns.append("cv_repeat")
    table = order_columns(table.drop(columns=[*INTERNAL_COLUMNS, *unused_columns], errors="ignore"), leading_columns)
    if {"score", "gain"} <= set(table):
        table = table.rename(columns={name: f"gain_{name}" for name in _INTERVAL})
    block = {name: format_tsv_cells(column.tolist()) for name, column in table.items()}
    write_tsv_blocks(path, [block], list(table))


def convert_to_records(table: pd.DataFrame) -> list[Record]:
    """Convert a table for a template: a column of whole numbers holds integers, and a missing value is None."""
    if table.empty:  # most of a task's tables are, and converting is slow
        return []
    return table.convert_dtypes().astype(object).where(table.notna(), None).to_dict("records")


def group_rows(rows: Iterable[Record], *columns: str) -> dict[tuple[Any, ...], list[Record]]:
    """Group `rows` by their values in `columns`, in order of first appearance. A row that lacks a value is dropped."""
    groups: dict[tuple[Any, ...], list[Record]] = {}
    for row in rows:
        key = tuple(row.get(column) for column in columns)
        if None not in key:
            groups.setdefault(key, []).append(row)
    return groups
