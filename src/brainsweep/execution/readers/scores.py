"""The outputs and metrics of one method's models on one cohort, which the scoring jobs write and the report reads.

A probe may fit several variants in a fold: the few-shot probe has one for each number of shots and each random draw.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.utils import store
from brainsweep.utils.store import Arrays

VARIANT_COLUMNS = ("shots", "repeat")


class Variant(NamedTuple):
    """The predictions of one variant of a fold's model.

    Attributes
    ----------
    outputs : ndarray of shape (case_count, output_count)
    threshold
        The decision threshold, if the task has one.
    columns
        The values of `VARIANT_COLUMNS` that identify the variant. It is empty if the probe has only one.
    """

    outputs: np.ndarray
    threshold: float | None
    columns: dict[str, int]


@dataclass
class Scores:
    """The outputs and metrics of each probe in each fold.

    Attributes
    ----------
    arrays
        By probe and then by fold: `outputs`, of shape (variant_count, case_count, output_count), and each variant's
        `threshold`, `shots` and `repeat`, where they apply. The outputs of cases outside the task's `train_on` are
        kept separately, as `unscored`, so that no metric can include them.
    scans
        By fold: the first scan of each test case.
    metrics
        One row per probe, fold, variant and metric.
    infeasible
        The reason why the method has no models, if it has none.
    seconds
        The time that a trained network takes for one scan in one fold.
    precisions
        By method: the floating-point precision of its features. It is used to export the model, and is not saved.
    distances
        By probe: each fold's distances of the test cases from the training cases, of shape (block_count, case_count).
        They are used to export the model, and are not saved.
    """

    arrays: dict[str, dict[int, Arrays]] = field(default_factory=dict)
    scans: dict[int, list[str]] = field(default_factory=dict)
    metrics: list[dict[str, Any]] = field(default_factory=list)
    infeasible: str | None = None
    seconds: float | None = None
    precisions: dict[str, str] = field(default_factory=dict)
    distances: dict[str, list[np.ndarray]] = field(default_factory=dict)

    def add_fold(self, dataset: TaskDataset, probe: str, fold: int, outputs: np.ndarray, model_arrays: Arrays) -> None:
        """Record the outputs of one probe in one fold, and compute their metrics unless the cohort is simulated.

        Parameters
        ----------
        dataset
            The task and the scored cohort.
        probe, fold
            The model that gave the outputs.
        outputs : ndarray of shape (variant_count, case_count, output_count)
            The outputs for `dataset.get_predicted_cases(fold)`.
        model_arrays
            The fitted model's arrays, from which the thresholds and the variants' columns are copied.
        """
        test_cases = dataset.get_test_cases(fold)
        test_outputs, unscored_outputs = np.split(outputs, [len(test_cases)], axis=1)
        fold_arrays = {name: model_arrays[name] for name in ("threshold", *VARIANT_COLUMNS) if name in model_arrays}
        fold_arrays["outputs"] = np.ascontiguousarray(test_outputs)
        if unscored_outputs.size:
            fold_arrays["unscored"] = np.ascontiguousarray(unscored_outputs)
        self.arrays.setdefault(probe, {})[fold] = fold_arrays
        self.scans[fold] = [case.scans[0] for case in test_cases]
        if dataset.is_simulated:
            return

        for variant in iterate_variants(fold_arrays):
            metric_values = dataset.task.compute_metrics(
                dataset.get_targets(test_cases),
                variant.outputs,
                dataset.compute_weights(test_cases),
                variant.threshold,
                dataset.get_baseline_output(fold),
            )
            model_columns = {"probe": probe} | dataset.get_fold_columns(fold) | variant.columns
            for name in sorted(metric_values):
                self.metrics.append(model_columns | {"metric": name, "value": float(metric_values[name])})

    def save(self, path: Path) -> None:
        """Write the scores to one safetensors file."""
        flat_arrays: Arrays = {}
        for probe, arrays_by_fold in self.arrays.items():
            for fold, fold_arrays in arrays_by_fold.items():
                flat_arrays |= {f"{probe}/{fold}/{name}": array for name, array in fold_arrays.items()}
        store.save_arrays(
            path,
            "",
            flat_arrays,
            probes=list(self.arrays),
            scans=list(self.scans.items()),
            metrics=self.metrics,
            infeasible=self.infeasible,
            seconds=self.seconds,
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the scores that `save` wrote to `path`."""
        metadata = store.read_metadata(path)
        array_groups = store.group_arrays(store.load_arrays(path))
        scans = dict(metadata["scans"])
        arrays = {probe: {fold: array_groups[f"{probe}/{fold}"] for fold in scans} for probe in metadata["probes"]}
        return cls(arrays, scans, metadata["metrics"], metadata["infeasible"], metadata["seconds"])


def iterate_variants(arrays: Arrays, *, include_unscored: bool = False) -> Iterator[Variant]:
    """Yield each variant of one probe in one fold.

    Parameters
    ----------
    arrays
        One entry of `Scores.arrays`.
    include_unscored
        Whether to append the outputs of the unscored cases to those of the test cases.

    Yields
    ------
    Variant
    """
    for index, outputs in enumerate(arrays["outputs"]):
        if include_unscored and "unscored" in arrays:
            outputs = np.concatenate([outputs, arrays["unscored"][index]])
        threshold = float(arrays["threshold"][index]) if "threshold" in arrays else None
        columns = {name: int(arrays[name][index]) for name in VARIANT_COLUMNS if name in arrays}
        yield Variant(outputs, threshold, columns)
