"""A pretraining run: its optimiser steps, its checks for collapse, and the files that it writes.

A step's batch is divided among the processes, and each process divides its part into *micro-batches* that fit its
device. Neither division changes the result, except by rounding.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self, override

import numpy as np
import torch
from pydantic import BaseModel
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.vit import FOREGROUND_FRACTION, JepaSettings, MaeSettings
from brainsweep.methods.compilation import compile_blocks
from brainsweep.methods.vit.attention import supports_flash_attention
from brainsweep.methods.vit.export import save_encoder
from brainsweep.methods.vit.network import TransformerBlock
from brainsweep.training.loop import IterationResult, Monitor, MonitorState, Trainer, TrainingLoop, detect_divergence
from brainsweep.training.pretraining.collapse_metrics import (
    compute_context_gain,
    compute_preview_slices,
    compute_spreads,
    detect_collapse,
)
from brainsweep.training.pretraining.cuda_graphs import GraphedPass
from brainsweep.training.pretraining.data import PADDING_MULTIPLE, BatchLoader, MaskedBatch
from brainsweep.training.pretraining.objectives import PretrainingObjective, build_objective
from brainsweep.training.pretraining.schedule import PretrainingSchedule
from brainsweep.utils import hardware, store
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.store import Arrays

COLLAPSE_CHECK_COUNT = 50  # in a whole run, approximately
MIN_COLLAPSE_CHECK_INTERVAL = 5  # steps
MAX_EVALUATION_BATCH_SIZE = 8  # volumes, for the spreads and the context gain
CONTEXT_GAIN_BATCH_COUNT = 4
LOADING_THREAD_COUNT = 4
MIN_OPERATIONS_TO_COMPILE = 2e16  # of a process's forward passes: about ten minutes of training on an H100


class PretrainingConfig(BaseModel):
    """Everything that a pretraining process needs. Launched workers receive it as JSON.

    Attributes
    ----------
    settings
        The method's settings.
    volume_size
        The side of a preprocessed volume, in voxels.
    precision
        The study's `encoder: precision`.
    use_gpu
        Whether each launched worker must use a GPU.
    token_paths
        The token file of each volume of the corpus.
    cache_key
        The key that the encoder, the outcome and the checkpoint are stored with.
    encoder_path
        The output file of the trained encoder. It is not written if training fails.
    outcome_path
        The output file of the run's status, curves and timing.
    checkpoint_path
        The file from which an interrupted run resumes.
    encoder_metadata
        Further metadata to store with the encoder.
    """

    settings: MaeSettings | JepaSettings
    volume_size: int
    precision: str
    use_gpu: bool = False
    token_paths: list[Path]
    cache_key: str
    encoder_path: Path
    outcome_path: Path
    checkpoint_path: Path
    encoder_metadata: dict[str, Any]


@dataclass(frozen=True)
class ProcessGroup:
    """The processes that train one model together.

    Attributes
    ----------
    rank
        The index of this process.
    size
        The number of processes.
    is_distributed
        Whether `torch.distributed` is initialised, which it can be with one process.
    """

    rank: int = 0
    size: int = 1
    is_distributed: bool = False

    @classmethod
    def get_current(cls) -> Self:
        """Return the group of `torch.distributed`, or a group of this process alone if that is not initialised."""
        if not distributed.is_initialized():
            return cls()
        return cls(distributed.get_rank(), distributed.get_world_size(), is_distributed=True)

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that writes files and reports progress."""
        return self.rank == 0

    def sum_in_place(self, values: torch.Tensor) -> torch.Tensor:
        """Replace `values` with their sum over the processes, and return them. Every process must call this."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values


class CollapseMonitor(Monitor):
    """A monitor that fails the run if the encoder's outputs no longer vary.

    It measures after the first step, after the last step and at regular intervals.

    Parameters
    ----------
    objective
        The networks in training.
    batch
        The volumes that every measurement encodes.
    step_count
        The length of the whole run.
    process_group
        The processes, which all measure at the same steps.

    Attributes
    ----------
    spreads
        For each measurement: the number of completed steps, the spread over tokens, and the spread over volumes.
    """

    def __init__(
        self, objective: PretrainingObjective, batch: MaskedBatch, step_count: int, process_group: ProcessGroup
    ) -> None:
        self.objective = objective
        self.batch = batch
        self.step_count = step_count
        self.process_group = process_group
        self.check_interval = max(MIN_COLLAPSE_CHECK_INTERVAL, step_count // COLLAPSE_CHECK_COUNT)
        self.spreads: list[list[float]] = []

    @override
    def evaluate_iteration(self, index: int) -> str | None:
        """If a check is due after step `index`, return a failure message if the outputs have collapsed."""
        completed_steps = index + 1
        is_due = completed_steps in (1, self.step_count) or completed_steps % self.check_interval == 0
        if not is_due:
            return None
        # Averaged over the processes, so that rounding cannot make one of them stop and leave the others waiting.
        spread_sums = self.process_group.sum_in_place(compute_spreads(self.objective, self.batch))
        token_spread, volume_spread = (spread_sums / self.process_group.size).tolist()
        self.spreads.append([completed_steps, token_spread, volume_spread])
        return detect_collapse(token_spread, volume_spread)

    @override
    def get_state(self) -> MonitorState:
        return MonitorState(array_groups={}, metadata={"spreads": self.spreads})

    @override
    def set_state(self, state: MonitorState) -> None:
        self.spreads = state.metadata["spreads"]


class Pretrainer(Trainer[list[MaskedBatch]]):
    """A trainer whose iteration is one optimiser step of MAE or JEPA.

    If `torch.distributed` is initialised, every process must create a `Pretrainer` and call `run`.

    Parameters
    ----------
    config
        The settings, the corpus and the output files.

    Attributes
    ----------
    objective
        The networks.
    schedule
        Each step's learning rate and samples.
    loader
        The source of the batches.
    graphed_pass
        The CUDA graphs of the forward and backward pass, or None if they are not used.
    """

    iteration_unit = "step"

    def __init__(self, config: PretrainingConfig) -> None:
        settings = config.settings
        device = hardware.get_device()
        self.config = config
        self.schedule = PretrainingSchedule(settings, len(config.token_paths))
        self.iteration_count = self.schedule.step_count
        self.loader = BatchLoader(config.token_paths, settings, config.volume_size)
        self.objective = build_objective(settings, config.volume_size).to(device)
        self.optimiser = _create_optimiser(self.objective, settings.weight_decay)
        self.process_group = ProcessGroup.get_current()
        self.parallel_objective = DistributedDataParallel(self.objective) if self.process_group.is_distributed else None
        self.step_loss = torch.zeros((), device=device)

        self.graphed_pass: GraphedPass | None = None
        if self._uses_flash_attention():
            if self._is_worth_compiling():
                self.compile_layers()
            # A replay would skip the hooks that overlap the all-reduce with the backward pass.
            if not self.process_group.is_distributed:
                max_length = max(self.loader.grid_size**3, 2 * PADDING_MULTIPLE)
                self.graphed_pass = GraphedPass(self._accumulate_gradients, settings.device_batch + 1, max_length)

    def run(self) -> None:
        """Train from any checkpoint to the last step or a failure, write the results, and delete the checkpoint.

        Only the main process writes and deletes files. Divergence or collapse raises no exception: the outcome file
        gets the status "infeasible", and no encoder is written.
        """
        config = self.config
        monitored_batch = self.loader.load_batch(range(self._evaluation_batch_size))
        monitor = CollapseMonitor(self.objective, monitored_batch, self.iteration_count, self.process_group)
        loop = TrainingLoop(
            self,
            monitor,
            config.checkpoint_path,
            config.cache_key,
            progress_label=str(config.encoder_path.parent),
            is_main_process=self.process_group.is_main_process,
        )
        failure = loop.run()
        if self.process_group.is_main_process:
            self._save_results(loop, monitor, failure)
            config.checkpoint_path.unlink(missing_ok=True)

    def compile_layers(self) -> None:
        """Compile every transformer block of the networks in place."""
        compile_blocks(module for module in self.objective.modules() if isinstance(module, TransformerBlock))

    @override
    def load_data(self, indices: range) -> Iterator[list[MaskedBatch]]:
        """Yield this process's micro-batches of each step. For a GPU, threads load and augment them in advance."""
        if hardware.get_device().type == "cpu":
            return map(self._load_micro_batches, indices)
        stream = torch.cuda.Stream(priority=-1)  # so that the copies and the augmentation overlap the training kernels

        def load_on_stream(step: int) -> list[MaskedBatch]:
            """Load a step's micro-batches, and wait until they are on the GPU."""
            with torch.cuda.stream(stream):
                micro_batches = self._load_micro_batches(step)
            stream.synchronize()
            return micro_batches

        return map_with_prefetch(load_on_stream, indices, LOADING_THREAD_COUNT)

    @override
    def run_iteration(self, index: int, data: list[MaskedBatch]) -> IterationResult:
        """Accumulate the gradients of the micro-batches in `data`, and apply optimiser step `index`.

        The returned loss is the mean over the volumes of all processes. The weights are updated even if it is not
        finite.
        """
        run_pass = self.graphed_pass or self._accumulate_gradients
        self.optimiser.zero_grad(set_to_none=self.graphed_pass is None)  # a graph writes to fixed addresses
        self.step_loss.zero_()
        for micro_batch in data:
            defers_all_reduce = self.process_group.size > 1 and micro_batch is not data[-1]
            with self.parallel_objective.no_sync() if self.parallel_objective and defers_all_reduce else nullcontext():
                run_pass(micro_batch)
        gradient_norm = nn.utils.clip_grad_norm_(self.objective.parameters(), self.config.settings.clip)
        for group in self.optimiser.param_groups:
            group["lr"] = self.schedule.get_learning_rate(index)
        self.optimiser.step()
        self.objective.update_after_step(self.schedule.step_count)
        # Reading the loss waits for the GPU, so it comes last. The weights of a run that diverged are discarded.
        loss = float(self.process_group.sum_in_place(self.step_loss))
        return IterationResult(loss, detect_divergence(loss, float(gradient_norm)))

    @override
    def get_weights(self) -> Arrays:
        return {name: hardware.to_numpy(tensor) for name, tensor in self.objective.state_dict().items()}

    @override
    def set_weights(self, weights: Arrays) -> None:
        self.objective.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})

    @property
    def _evaluation_batch_size(self) -> int:
        """The number of volumes in a batch for the spreads or the context gain."""
        return min(MAX_EVALUATION_BATCH_SIZE, len(self.config.token_paths))

    def _load_micro_batches(self, step: int) -> list[MaskedBatch]:
        """Load this process's part of the batch of `step`."""
        sample_ranges = self.schedule.split_samples(step, self.process_group.rank, self.process_group.size)
        return [self.loader.load_batch(samples, padded=self.graphed_pass is not None) for samples in sample_ranges]

    def _accumulate_gradients(self, batch: MaskedBatch) -> None:
        """Add one micro-batch's gradients to the parameters' gradients, and its loss to `step_loss`."""
        model = self.parallel_objective or self.objective
        with hardware.create_autocast(self.config.precision):
            loss = model(batch) / self.schedule.batch_size
        (loss * self.process_group.size).backward()  # since the processes' gradients are averaged, and not summed
        self.step_loss += loss.detach()

    def _uses_flash_attention(self) -> bool:
        """Return whether all attention takes the flash kernel, the only one that needs no data-dependent shapes."""
        settings = self.config.settings
        dtype = getattr(torch, hardware.resolve_precision(self.config.precision))
        head_widths = [settings.width // settings.heads, settings.head_width // settings.head_heads]
        return all(supports_flash_attention(hardware.get_device(), dtype, width) for width in head_widths)

    def _is_worth_compiling(self) -> bool:
        """Return whether the run is long enough to repay compiling the transformer blocks."""
        settings = self.config.settings
        encoder_shape = EncoderShape(settings.patch, settings.width, settings.depth)
        operations_per_sample = encoder_shape.estimate_operations(FOREGROUND_FRACTION * self.loader.grid_size**3)
        sample_count = self.schedule.step_count * self.schedule.batch_size / self.process_group.size
        return sample_count * operations_per_sample >= MIN_OPERATIONS_TO_COMPILE

    def _measure_context_gain(self) -> float:
        """Measure how much lower the loss is with a volume's own visible patches than with another volume's.

        The volumes are mirrored and get new masks, since a small corpus can be memorised.
        """
        gains = []
        for extra_epoch in range(1, 1 + CONTEXT_GAIN_BATCH_COUNT):
            first_sample = (self.config.settings.epochs + extra_epoch) * len(self.config.token_paths)
            samples = range(first_sample, first_sample + self._evaluation_batch_size)
            gains.append(compute_context_gain(self.objective, self.loader.load_batch(samples, mirrored=True)))
        return fmean(gains)

    def _save_results(self, loop: TrainingLoop, monitor: CollapseMonitor, failure: str | None) -> None:
        """Write the outcome file and, unless training failed, the encoder."""
        config = self.config
        arrays = {"losses": np.array(loop.losses), "spreads": np.array(monitor.spreads).reshape(-1, 3)}
        context_gain = None
        if failure is None:
            context_gain = self._measure_context_gain()
            save_encoder(
                config.encoder_path, config.cache_key, self.objective.encoder, config.settings, config.encoder_metadata
            )
            arrays["slices"] = compute_preview_slices(
                self.objective, self.loader.load_batch([0]), config.volume_size, config.settings.patch
            )
        store.save_arrays(
            config.outcome_path,
            config.cache_key,
            arrays,
            status="infeasible" if failure else "stable",
            step=len(loop.losses),
            steps=self.schedule.step_count,
            evidence=failure,
            context_gain=context_gain,
            seconds=loop.elapsed_seconds,
            processes=self.process_group.size,
            precision=hardware.resolve_precision(config.precision),
            **hardware.describe_hardware(),
        )


def _create_optimiser(objective: PretrainingObjective, weight_decay: float) -> torch.optim.AdamW:
    """Create an AdamW that decays the weight matrices only. Each step sets its learning rate."""
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim == 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, fused=True)
