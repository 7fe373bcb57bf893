"""The results of applying a saved model to visits."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainsweep.inference.visits import Visit
from brainsweep.methods.volume import Volume
from brainsweep.preprocess.image import Image

PredictionRow = dict[str, Any]


@dataclass(frozen=True)
class VisitPrediction:
    """A model's prediction for one visit.

    Attributes
    ----------
    values
        The values of "prediction" and of the task's `prediction_columns`.
    warnings
        The reasons that the prediction gives to flag its row.
    outputs : ndarray of shape (n_outputs,), or None
        The class scores or the value, after any offset. None for a segmentation.
    threshold
        The threshold on the positive class's score, or None unless the task has two classes.
    is_like_training_scans
        Whether the scans' features are known to be as near to the training subjects' as those of held-out subjects.
    mask
        A segmentation's boolean mask, on the grid of the visit's first raw scan.
    """

    values: PredictionRow
    warnings: list[str] = field(default_factory=list)
    outputs: np.ndarray | None = None
    threshold: float | None = None
    is_like_training_scans: bool = False
    mask: Image | None = None


@dataclass(frozen=True)
class VisitOutcome:
    """All that became of one visit.

    Attributes
    ----------
    visit
        The input.
    reasons
        Why the visit has no prediction, or else why its prediction is flagged.
    prediction
        None if the visit failed or was refused.
    volumes
        The preprocessed volume of each modality that the model encodes. Empty if there is no prediction.
    """

    visit: Visit
    reasons: list[str]
    prediction: VisitPrediction | None = None
    volumes: list[Volume] = field(default_factory=list)

    @property
    def status(self) -> str:
        """The value of the column `qc`: "ok", "flagged" or "failed"."""
        if self.prediction is None:
            return "failed"
        return "flagged" if self.reasons else "ok"


class PredictionStream(Iterator[PredictionRow]):
    """An iterator that computes each row on demand. Its length is the total number of rows.

    Attributes
    ----------
    outcomes
        The iterator that the rows are taken from. A caller may advance it instead, and call `format_row`.
    columns
        The keys of each row, in order.
    """

    def __init__(self, outcomes: Iterator[VisitOutcome], row_count: int, columns: list[str]) -> None:
        self.outcomes = outcomes
        self.columns = columns
        self._row_count = row_count

    def __next__(self) -> PredictionRow:
        return self.format_row(next(self.outcomes))

    def __len__(self) -> int:
        return self._row_count

    def format_row(self, outcome: VisitOutcome) -> PredictionRow:
        """Return the output row of `outcome`, with None in each of `columns` that has no value."""
        row: PredictionRow = dict.fromkeys(self.columns) | outcome.visit.identifiers
        if outcome.prediction:
            row |= outcome.prediction.values
        return row | {"image": outcome.visit.name, "qc": outcome.status, "reason": "; ".join(outcome.reasons)}
