"""Segmentation, where the target is a mask.

A truth is the path of a mask. The predicted masks are compared with the true ones when they are made, so a case's
outputs are the four measurements in `OUTPUT_NAMES`.
"""

from collections.abc import Mapping
from typing import Any, override

import numpy as np

from brainsweep.config.tasks import SegmentationSettings
from brainsweep.tables.file_patterns import PLACEHOLDER_PATTERN, find_files
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import Metric, Task, TaskWording, Threshold, Truth
from brainsweep.utils.folds import Strata
from brainsweep.utils.text import PREBRAIN_PAPER

OUTPUT_NAMES = ("dice", "iou", "true_ml", "predicted_ml")
DICE_INDEX = OUTPUT_NAMES.index("dice")
TRUE_VOLUME_INDEX = OUTPUT_NAMES.index("true_ml")
PREDICTED_VOLUME_INDEX = OUTPUT_NAMES.index("predicted_ml")


class SegmentationTask(Task):
    """Predict a binary mask, with a decoder that is trained on an encoder's feature map."""

    settings: SegmentationSettings

    metrics = (Metric("dice", "Dice"), Metric("iou", "IoU"))
    paired_unit = "case"

    @override
    def read_truths(self, table: Table, task_name: str) -> Mapping[Row, Truth]:
        target = self.settings.target
        if PLACEHOLDER_PATTERN.search(target):
            return find_files(table, target, f"the target of task '{task_name}'")
        column = table.resolve_column(target, f"Task '{task_name}'")
        return {row: str(row.get_file_path(column)) for row in table.get_values(column)}

    @override
    def compute_strata(self, truths: Mapping[str, Truth], fold_count: int) -> Strata:
        """Put every subject that has a mask in one stratum."""
        return dict.fromkeys(truths, True)

    @override
    def compute_baseline_output(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.zeros(len(OUTPUT_NAMES))

    @override
    def compute_metrics(
        self,
        targets: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        threshold: Threshold,
        baseline_output: np.ndarray,
    ) -> dict[str, Any]:
        dice, iou = np.average(outputs[:, :2], axis=0, weights=weights)
        return {"dice": dice, "iou": iou}

    @override
    def compute_case_scores(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return outputs[:, DICE_INDEX]

    @override
    def compute_details(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> dict[str, Any]:
        volume_errors = outputs[:, PREDICTED_VOLUME_INDEX] - outputs[:, TRUE_VOLUME_INDEX]
        return {"bias": np.average(volume_errors, weights=weights)}

    @override
    def get_output_columns(self, outputs: np.ndarray, threshold: float | None) -> dict[str, list[Any]]:
        return dict(zip(OUTPUT_NAMES, outputs.T.tolist(), strict=True))

    @property
    @override
    def prediction_columns(self) -> list[str]:
        return ["ml"]

    @property
    @override
    def wording(self) -> TaskWording:
        decoder = self.settings.decoder
        return TaskWording(
            baseline="an empty mask",
            bias="the mean of the predicted minus the true volume, in ml",
            methods=(
                f"A light 3D decoder was trained for {decoder.epochs} epochs on crops of {decoder.crop} voxels, "
                f"with Dice and cross-entropy {PREBRAIN_PAPER}. The epoch with the best Dice on validation subjects "
                f"inside the training set was kept, and a voxel was in the mask from a probability of "
                f"{decoder.threshold:g}."
            ),
        )
