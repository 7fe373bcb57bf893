"""Tabulate how pretraining, and training on the labels, went."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import TableRow

MAX_LOSS_CURVE_POINTS = 60
PRETRAINING_COLUMNS = (
    "method",
    "level",
    "cohort",
    "fold",
    "status",
    "step",
    "steps",
    "evidence",
    "volumes",
    "offered",
    "removed",
    "first_loss",
    "last_loss",
    "context_gain",
    "token_spread",
    "volume_spread",
    "seconds",
    "processes",
    "precision",
    "hardware",
)


class PretrainingHistory(NamedTuple):
    """What was recorded during one run of pretraining.

    Attributes
    ----------
    losses : ndarray of shape (step_count,)
        The loss at each step.
    spreads : ndarray of shape (measurement_count, 3)
        The step, and the spread of the features over tokens and over volumes. A spread of zero is collapse.
    sample_slices : ndarray of shape (panel_count, height, width), or None
        A training scan, its visible patches and, for MAE, its reconstruction.
    """

    losses: np.ndarray
    spreads: np.ndarray
    sample_slices: np.ndarray | None


class PretrainingRun(NamedTuple):
    """One pretrained encoder.

    Attributes
    ----------
    key_columns
        Its `method` and `level`, and for a fold's own encoder, its `cohort` and `fold`.
    manifest
        The contents of its training.json.
    history
        None if the encoder was imported from a checkpoint.
    """

    key_columns: TableRow
    manifest: Mapping[str, Any]
    history: PretrainingHistory | None


class TrainingRun(NamedTuple):
    """One network that was trained on the labels.

    Attributes
    ----------
    key_columns
        Its `task`, `method`, `level` and `fold`.
    manifest
        The contents of its training.json.
    """

    key_columns: TableRow
    manifest: Mapping[str, Any]


def build_pretraining_table(runs: Sequence[PretrainingRun]) -> pd.DataFrame:
    """Build pretraining.tsv, with a row for each of `runs`: what it ran on, how it ended and how long it took."""
    rows = []
    for run in runs:
        values = {**run.key_columns, **run.manifest}
        if run.history is not None:
            values |= _summarise_history(run.history)
        rows.append({column: values.get(column) for column in PRETRAINING_COLUMNS})
    return pd.DataFrame(rows)


def build_corpus_table(runs: Sequence[PretrainingRun]) -> pd.DataFrame:
    """Build corpus.tsv: how many scans each source gave to each of `runs`."""
    rows = []
    for run in runs:
        for source, scan_count in run.manifest.get("sources", {}).items():
            fraction = scan_count / run.manifest["volumes"]
            rows.append(run.key_columns | {"source": source, "scans": scan_count, "share": fraction})
    return pd.DataFrame(rows)


def build_overlap_table(runs: Sequence[PretrainingRun]) -> pd.DataFrame:
    """Build overlap.tsv: how many scans of each evaluated cohort were also in the corpus of each of `runs`."""
    rows = []
    for run in runs:
        for cohort, counts in run.manifest.get("overlap", {}).items():
            rows.append(run.key_columns | {"cohort": cohort, "removed": run.manifest.get("removed", 0)} | counts)
    return pd.DataFrame(rows)


def build_training_table(runs: Sequence[TrainingRun]) -> pd.DataFrame:
    """Build training.tsv, with a row for each of `runs`: its epochs, the epoch that was kept, and its time."""
    rows = []
    for run in runs:
        validation_errors = run.manifest.get("errors", [])
        outcome = {
            "epochs": len(validation_errors),
            "best_epoch": int(np.argmin(validation_errors)) + 1 if validation_errors else None,
            "seconds": run.manifest.get("seconds"),
            "waited_seconds": run.manifest.get("waited"),
            "infeasible": run.manifest["infeasible"],
        }
        rows.append(run.key_columns | outcome)
    return pd.DataFrame(rows)


def build_curves_table(
    pretraining_runs: Sequence[PretrainingRun], training_runs: Sequence[TrainingRun]
) -> pd.DataFrame:
    """Build curves.tsv: the learning curves.

    Parameters
    ----------
    pretraining_runs
        Each gives its loss and its two spreads, by step.
    training_runs
        Each gives its training loss and its validation score, by epoch.

    Returns
    -------
    DataFrame
        A row for each point, with its `curve`, `step` and `value`.
    """
    rows = []
    for pretraining_run in pretraining_runs:
        if pretraining_run.history is not None:
            points = _iterate_pretraining_points(pretraining_run.history)
            rows += [pretraining_run.key_columns | point for point in points]
    for training_run in training_runs:
        rows += [training_run.key_columns | point for point in _iterate_training_points(training_run.manifest)]
    return pd.DataFrame(rows)


def _summarise_history(history: PretrainingHistory) -> TableRow:
    """Return the mean loss of the first and of the last 5 % of the steps, and the last spreads."""
    step_count = max(1, len(history.losses) // 20)
    summary = {
        "first_loss": float(history.losses[:step_count].mean()),
        "last_loss": float(history.losses[-step_count:].mean()),
    }
    if len(history.spreads):
        _, summary["token_spread"], summary["volume_spread"] = history.spreads[-1].tolist()
    return summary


def _iterate_pretraining_points(history: PretrainingHistory) -> Iterator[TableRow]:
    """Yield the points of a pretraining run's loss and of its two spreads.

    The loss is averaged over consecutive steps, to at most `MAX_LOSS_CURVE_POINTS` points.
    """
    losses = np.column_stack([np.arange(1, len(history.losses) + 1), history.losses])
    loss_segments = np.array_split(losses, min(MAX_LOSS_CURVE_POINTS, len(losses)))
    curves = {
        "Loss": np.array([segment.mean(axis=0) for segment in loss_segments]),
        "Spread over tokens": history.spreads[:, [0, 1]],
        "Spread over volumes": history.spreads[:, [0, 2]],
    }
    for curve, points in curves.items():
        for step, value in points.tolist():
            yield {"curve": curve, "step": step, "value": value}


def _iterate_training_points(manifest: Mapping[str, Any]) -> Iterator[TableRow]:
    """Yield a training run's loss and validation score at each epoch.

    The manifest's `errors` hold the negated score if higher is better, so their absolute values are the scores.
    """
    curves = {
        "Training loss": manifest.get("losses", []),
        "Validation score": np.abs(manifest.get("errors", [])).tolist(),
    }
    for curve, values in curves.items():
        for epoch, value in enumerate(values, start=1):
            yield {"curve": curve, "step": epoch, "value": value}
