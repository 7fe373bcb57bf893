"""The resumable training loop, which pretraining and training on labels share.

An *iteration* is the unit of work between two possible checkpoints: one optimiser step in pretraining, and one epoch
in training on labels. The loop keeps the loss curve, reports progress, and saves and restores checkpoints. A `Trainer`
does the iterations, and a `Monitor` evaluates the model after each.

A *failure* is a phrase that says why training cannot give a usable model, such as a loss that is not finite. It is a
result to report, and not an exception.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from brainsweep.utils import hardware, store
from brainsweep.utils.store import Arrays
from brainsweep.utils.timing import track_progress

CHECKPOINT_INTERVAL_SECONDS = 300

logger = logging.getLogger("brainsweep")


class IterationResult(NamedTuple):
    """The outcome of one iteration.

    Attributes
    ----------
    loss
        The training loss.
    failure
        The evidence that training diverged, or None.
    """

    loss: float
    failure: str | None


class MonitorState(NamedTuple):
    """The part of a checkpoint that belongs to a `Monitor`.

    Attributes
    ----------
    array_groups
        Arrays by group name. The checkpoint names each array `{group}/{name}`.
    metadata
        JSON-serialisable values.
    """

    array_groups: dict[str, Arrays]
    metadata: dict[str, Any]


class Trainer[Data](ABC):
    """A model with its optimiser and its data.

    An iteration must depend only on its index, the weights and the optimiser's state. A checkpoint holds nothing else
    of a trainer, and a resumed run must equal an uninterrupted one.

    Attributes
    ----------
    optimiser
        The optimiser, whose state is saved in checkpoints.
    iteration_count
        The number of iterations in a complete run.
    iteration_unit
        The name of an iteration in log lines: "step" or "epoch".
    """

    optimiser: torch.optim.Optimizer
    iteration_count: int
    iteration_unit: str

    @abstractmethod
    def load_data(self, indices: range) -> Iterable[Data]:
        """Yield the data of each iteration in `indices`, lazily and in order."""

    @abstractmethod
    def run_iteration(self, index: int, data: Data) -> IterationResult:
        """Update the weights from the `data` that `load_data` gave for iteration `index`."""

    @abstractmethod
    def get_weights(self) -> Arrays:
        """Return the model's tensors that a checkpoint must hold. They may share memory with the model."""

    @abstractmethod
    def set_weights(self, weights: Arrays) -> None:
        """Copy the result of an earlier `get_weights` into the model."""


class Monitor(ABC):
    """An evaluation of the model after each iteration, which can end training."""

    @abstractmethod
    def evaluate_iteration(self, index: int) -> str | None:
        """Evaluate the model after iteration `index`, and return a failure or None."""

    def should_stop_early(self) -> bool:
        """Return whether training has succeeded, and further iterations would not improve the model."""
        return False

    @abstractmethod
    def get_state(self) -> MonitorState:
        """Return the state to save in a checkpoint."""

    @abstractmethod
    def set_state(self, state: MonitorState) -> None:
        """Restore the state from a checkpoint. `state` also holds the loop's own entries, which are to be ignored."""


class TrainingLoop[Data]:
    """Run a trainer's iterations, from the latest checkpoint if there is one.

    Parameters
    ----------
    trainer
        The model, optimiser and data.
    monitor
        The evaluation after each iteration.
    checkpoint_path
        The safetensors file of the checkpoint. The caller deletes it once the result is saved.
    cache_key
        The key of the run's inputs and settings. A checkpoint with another key is ignored.
    progress_label
        The prefix of the progress lines.
    is_main_process
        Whether this process reports progress and writes checkpoints. Every process reads them.

    Attributes
    ----------
    losses
        The training loss of each iteration so far, including one that failed.
    elapsed_seconds
        The wall-clock time of those iterations, summed over resumptions.
    """

    def __init__(
        self,
        trainer: Trainer[Data],
        monitor: Monitor,
        checkpoint_path: Path,
        cache_key: str,
        *,
        progress_label: str,
        is_main_process: bool = True,
    ) -> None:
        self.trainer = trainer
        self.monitor = monitor
        self.checkpoint_path = checkpoint_path
        self.cache_key = cache_key
        self.progress_label = progress_label
        self.is_main_process = is_main_process
        self.losses: list[float] = []
        self.elapsed_seconds = 0.0

    def run(self) -> str | None:
        """Train until the last iteration, an early stop or a failure.

        A checkpoint with a matching `cache_key` is loaded first. The main process writes one after an iteration if
        `CHECKPOINT_INTERVAL_SECONDS` have passed since the last; no final checkpoint is written.

        Returns
        -------
        str or None
            The failure, or None if training succeeded.
        """
        if store.is_cached(self.checkpoint_path, self.cache_key):
            self.load_checkpoint()
        indices = range(len(self.losses), self.trainer.iteration_count)
        last_iteration_time = time.monotonic()
        last_checkpoint_time = last_iteration_time
        for index, data in zip(indices, self._load_data_with_progress(indices), strict=True):
            if self.monitor.should_stop_early():
                break
            result = self.trainer.run_iteration(index, data)
            self.losses.append(result.loss)
            failure = result.failure or self.monitor.evaluate_iteration(index)

            current_time = time.monotonic()
            self.elapsed_seconds += current_time - last_iteration_time
            last_iteration_time = current_time
            if failure:
                return failure
            if self.is_main_process and current_time - last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
                self.save_checkpoint()
                last_checkpoint_time = current_time
        return None

    def save_checkpoint(self) -> None:
        """Write the weights, the optimiser's and the monitor's state, and the loss curve to `checkpoint_path`."""
        monitor_state = self.monitor.get_state()
        array_groups = {
            "model": self.trainer.get_weights(),
            **_get_optimiser_state(self.trainer.optimiser),
            **monitor_state.array_groups,
        }
        arrays = {}
        for group_name, group in array_groups.items():
            for name, array in group.items():
                arrays[f"{group_name}/{name}"] = array
        store.save_arrays(
            self.checkpoint_path,
            self.cache_key,
            arrays,
            losses=self.losses,
            seconds=self.elapsed_seconds,
            **monitor_state.metadata,
        )

    def load_checkpoint(self) -> None:
        """Restore everything that `save_checkpoint` wrote."""
        array_groups = store.group_arrays(store.load_arrays(self.checkpoint_path))
        metadata = store.read_metadata(self.checkpoint_path)
        self.trainer.set_weights(array_groups["model"])
        _set_optimiser_state(self.trainer.optimiser, array_groups)
        self.monitor.set_state(MonitorState(array_groups, metadata))
        self.losses = metadata["losses"]
        self.elapsed_seconds = metadata["seconds"]
        logger.info("resumed after %s %d", self.trainer.iteration_unit, len(self.losses))

    def _load_data_with_progress(self, indices: range) -> Iterable[Data]:
        """Return the trainer's data for `indices`, with progress lines in the main process."""
        data = self.trainer.load_data(indices)
        if not self.is_main_process:
            return data
        return track_progress(data, len(indices), self.progress_label, self.trainer.iteration_unit)


def detect_divergence(loss: float, gradient_norm: float) -> str | None:
    """Return a failure message if `loss` or `gradient_norm` is not finite, and otherwise None."""
    if math.isfinite(loss) and math.isfinite(gradient_norm):
        return None
    return f"the loss was {loss:.4g} and the gradient's norm {gradient_norm:.4g}"


def _get_optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, Arrays]:
    """Return each parameter's moments and step count, in a group named by the parameter's index."""
    array_groups = {}
    for parameter_index, tensors in optimiser.state_dict()["state"].items():
        array_groups[str(parameter_index)] = {name: hardware.to_numpy(tensor) for name, tensor in tensors.items()}
    return array_groups


def _set_optimiser_state(optimiser: torch.optim.Optimizer, array_groups: dict[str, Arrays]) -> None:
    """Load the groups that are named by a parameter index into `optimiser`."""
    state = {}
    for group_name, arrays in array_groups.items():
        if group_name.isdigit():
            state[int(group_name)] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
