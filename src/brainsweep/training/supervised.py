"""Training on labels or masks: epochs of AdamW, with validation, early stopping and the best epoch's weights."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import nn

from brainsweep.training.loop import IterationResult, Monitor, MonitorState, Trainer, TrainingLoop, detect_divergence
from brainsweep.utils import hardware
from brainsweep.utils.hashing import derive_seed
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.store import Arrays

LOADING_THREAD_COUNT = 2
FITTED_BUFFER_PREFIX = "fitted_"  # of the buffers that are saved with the trained parameters

# The terms of one optimiser step's loss. They are computed and backpropagated one by one, to keep memory low.
type StepLosses = Iterable[torch.Tensor]


class ParameterGroup(NamedTuple):
    """Parameters that are trained at one learning rate."""

    parameters: list[nn.Parameter]
    learning_rate: float


@dataclass(frozen=True)
class SupervisedConfig:
    """The optimiser's settings and the stopping rule.

    Attributes
    ----------
    parameter_groups
        The parameters to train, with their learning rates. A group may be empty.
    max_epochs
        The number of epochs, unless training stops early.
    weight_decay
        AdamW's weight decay.
    max_gradient_norm
        The norm to which the gradient is clipped.
    warm_up_epochs
        The number of initial epochs that do not count towards early stopping.
    early_stopping_epochs
        Training stops after this many epochs beyond the warm-up without a lower validation error.
    """

    parameter_groups: Sequence[ParameterGroup]
    max_epochs: int
    weight_decay: float
    max_gradient_norm: float
    warm_up_epochs: int = 0
    early_stopping_epochs: float = math.inf


class ValidationResult(NamedTuple):
    """The result of validating one epoch.

    Attributes
    ----------
    error
        The validation error. Lower is better.
    fitted_arrays
        Values that were fitted on the validation subjects, such as a threshold, to be saved with the weights.
    """

    error: float
    fitted_arrays: Arrays


class TrainingResult(NamedTuple):
    """The result of `train_network`.

    Attributes
    ----------
    arrays
        The best epoch's trained tensors and fitted arrays. Empty if training failed.
    metadata
        "losses" and "errors": the training loss and validation error of each completed epoch. "seconds": the training
        time. "waited": the part of that time spent waiting for data. "infeasible": the failure, or None.
    """

    arrays: Arrays
    metadata: dict[str, Any]


class SupervisedObjective[Network: nn.Module](ABC):
    """A network with its training data, its loss and its validation.

    Attributes
    ----------
    model
        The network to train.
    config
        The optimiser's settings and the stopping rule.
    data_wait_seconds
        The time that the current epoch has spent waiting for `prefetch`.
    """

    model: Network
    config: SupervisedConfig
    data_wait_seconds = 0.0

    @abstractmethod
    def iterate_steps(self, epoch: int, rng: np.random.Generator) -> Iterator[StepLosses]:
        """Yield the loss terms of each optimiser step of `epoch`. `rng` is seeded for that epoch."""

    @abstractmethod
    def validate(self, epoch: int) -> ValidationResult:
        """Evaluate the model on the validation subjects, after `epoch`."""

    def prefetch[Item, Loaded](self, load: Callable[[Item], Loaded], items: Sequence[Item]) -> Iterator[Loaded]:
        """Yield `load(item)` for each item from background threads, and add the wait to `data_wait_seconds`."""
        start_time = time.monotonic()
        for loaded_item in map_with_prefetch(load, items, LOADING_THREAD_COUNT):
            self.data_wait_seconds += time.monotonic() - start_time
            yield loaded_item
            start_time = time.monotonic()


class EpochTrainer(Trainer[Iterator[StepLosses]]):
    """A trainer whose iteration is one epoch of a supervised objective.

    Parameters
    ----------
    objective
        The network, data and loss.
    seed
        The seed from which each epoch's order, crops and dropout are derived.
    """

    iteration_unit = "epoch"

    def __init__(self, objective: SupervisedObjective, seed: int) -> None:
        config = objective.config
        self.objective = objective
        self.seed = seed
        self.iteration_count = config.max_epochs
        groups = [
            {"params": group.parameters, "lr": group.learning_rate}
            for group in config.parameter_groups
            if group.parameters
        ]
        self.optimiser = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)

    @override
    def load_data(self, indices: range) -> Iterator[Iterator[StepLosses]]:
        for epoch in indices:
            yield self.objective.iterate_steps(epoch, np.random.default_rng([self.seed, epoch]))

    @override
    def run_iteration(self, index: int, data: Iterator[StepLosses]) -> IterationResult:
        """Run the optimiser steps of epoch `index`, and return their mean loss.

        This reseeds torch's global generator. If a step's loss or gradient norm is not finite, the epoch ends before
        that update, and that step's loss is returned with a failure message.
        """
        self.objective.data_wait_seconds = 0.0
        torch.manual_seed(derive_seed(self.seed, index) % 2**63)
        parameters = [parameter for group in self.optimiser.param_groups for parameter in group["params"]]
        step_losses = []
        for loss_terms in data:
            self.optimiser.zero_grad()
            total_loss = torch.zeros((), device=hardware.get_device())
            for loss_term in loss_terms:
                loss_term.backward()
                total_loss += loss_term.detach()
            gradient_norm = nn.utils.clip_grad_norm_(parameters, self.objective.config.max_gradient_norm)
            step_loss = float(total_loss)
            failure = detect_divergence(step_loss, float(gradient_norm))
            if failure:
                return IterationResult(step_loss, failure)
            self.optimiser.step()
            step_losses.append(step_loss)
        return IterationResult(float(np.mean(step_losses)), failure=None)

    @override
    def get_weights(self) -> Arrays:
        return _get_trained_arrays(self.objective.model)

    @override
    def set_weights(self, weights: Arrays) -> None:
        load_trained_tensors(self.objective.model, weights)


class ValidationMonitor(Monitor):
    """A monitor that validates each epoch, keeps the best one, and stops when the error no longer falls.

    Parameters
    ----------
    objective
        The network and its validation.

    Attributes
    ----------
    errors
        The validation error of each completed epoch.
    best_arrays
        The trained tensors and fitted arrays of the epoch with the lowest error.
    data_wait_seconds
        The time that the validated epochs spent waiting for data.
    """

    def __init__(self, objective: SupervisedObjective) -> None:
        self.objective = objective
        self.errors: list[float] = []
        self.best_arrays: Arrays = {}
        self.data_wait_seconds = 0.0

    @override
    def evaluate_iteration(self, index: int) -> str | None:
        """Validate epoch `index`, record its error, and update `best_arrays` if that error is the lowest so far.

        If the error is not finite, it is not recorded, and a failure message is returned.
        """
        with torch.no_grad():
            result = self.objective.validate(index)
        self.data_wait_seconds += self.objective.data_wait_seconds
        if not math.isfinite(result.error):
            return f"the validation error was {result.error}"
        if result.error < min(self.errors, default=math.inf):
            weights = _get_trained_arrays(self.objective.model)
            self.best_arrays = {name: array.copy() for name, array in weights.items()} | result.fitted_arrays
        self.errors.append(result.error)
        return None

    @override
    def should_stop_early(self) -> bool:
        if not self.errors:
            return False
        config = self.objective.config
        best_epoch_number = int(np.argmin(self.errors)) + 1
        epochs_without_improvement = len(self.errors) - max(best_epoch_number, config.warm_up_epochs)
        return epochs_without_improvement >= config.early_stopping_epochs

    @override
    def get_state(self) -> MonitorState:
        metadata = {"errors": self.errors, "waited": self.data_wait_seconds, "infeasible": None}
        return MonitorState({"best": self.best_arrays}, metadata)

    @override
    def set_state(self, state: MonitorState) -> None:
        self.best_arrays = state.array_groups["best"]
        self.errors = state.metadata["errors"]
        self.data_wait_seconds = state.metadata["waited"]


def train_network(objective: SupervisedObjective, seed: int, checkpoint_path: Path, cache_key: str) -> TrainingResult:
    """Train a network on labels or masks, and return its best epoch.

    `objective.model` is left with the last epoch's weights; use `load_trained_tensors` to load the best. Divergence
    raises no exception: the result then has no arrays, and its metadata gives the reason under "infeasible".

    Parameters
    ----------
    objective
        The network, data and loss.
    seed
        The seed of the data order, the crops and the dropout.
    checkpoint_path
        The checkpoint to resume from and to write. The caller deletes it once the result is saved.
    cache_key
        The key of the run's inputs and settings. A checkpoint with another key is ignored.

    Returns
    -------
    TrainingResult
        The weights of the epoch with the lowest validation error, and the training curves.
    """
    monitor = ValidationMonitor(objective)
    trainer = EpochTrainer(objective, seed)
    loop = TrainingLoop(trainer, monitor, checkpoint_path, cache_key, progress_label=str(checkpoint_path.parent))
    failure = loop.run()

    completed_epoch_count = len(monitor.errors)
    metadata = {
        "losses": loop.losses[:completed_epoch_count],
        "errors": monitor.errors,
        "seconds": loop.elapsed_seconds,
        "waited": monitor.data_wait_seconds,
        "infeasible": f"in epoch {completed_epoch_count + 1}, {failure}" if failure else None,
    }
    return TrainingResult({} if failure else monitor.best_arrays, metadata)


@torch.no_grad()
def load_trained_tensors(model: nn.Module, arrays: Arrays) -> None:
    """Copy saved arrays into the tensors of a network that training changes.

    Parameters
    ----------
    model
        The network, built as it was for training. Its frozen parameters are left as they are.
    arrays
        The arrays by tensor name, as in `TrainingResult.arrays`. Other entries are ignored.
    """
    for name, tensor in _get_trained_tensors(model).items():
        tensor.copy_(torch.from_numpy(arrays[name]))


def _get_trained_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the fitted buffers and the parameters that require a gradient, by name."""
    tensors = {}
    for name, buffer in model.named_buffers():
        attribute_name = name.rpartition(".")[2]
        if attribute_name.startswith(FITTED_BUFFER_PREFIX):
            tensors[name] = buffer
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            tensors[name] = parameter
    return tensors


def _get_trained_arrays(model: nn.Module) -> Arrays:
    """Return the trained tensors as arrays, which on a CPU share memory with `model`."""
    return {name: hardware.to_numpy(tensor) for name, tensor in _get_trained_tensors(model).items()}
