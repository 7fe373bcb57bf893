"""The length of a pretraining run, and each step's learning rate and samples. This module does not import torch."""

import math
from dataclasses import dataclass

from brainsweep.config.methods.vit import PretrainingSettings


@dataclass(frozen=True)
class PretrainingSchedule:
    """The steps of a pretraining run.

    Attributes
    ----------
    settings
        The method's settings.
    volume_count
        The number of volumes in the corpus.
    """

    settings: PretrainingSettings
    volume_count: int

    @property
    def batch_size(self) -> int:
        """The number of volumes in a step, over all processes. It is at most the size of the corpus."""
        return min(self.settings.batch_size, self.volume_count)

    @property
    def step_count(self) -> int:
        """The number of optimiser steps in the run."""
        return math.ceil(self.settings.epochs * self.volume_count / self.batch_size)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 0: a linear warm-up, and then a cosine decay to zero."""
        start_rate = self.settings.start_rate
        peak_rate = self.settings.learning_rate
        warm_up_steps = self.settings.warm_up * self.step_count
        if step < warm_up_steps:
            return start_rate + (peak_rate - start_rate) * step / warm_up_steps
        phase = math.pi * (step - warm_up_steps) / (self.step_count - warm_up_steps)
        return peak_rate * (1 + math.cos(phase)) / 2

    def split_samples(self, step: int, rank: int, process_count: int) -> list[range]:
        """Return one process's samples of a step, in micro-batches that fit its device.

        Parameters
        ----------
        step
            The index of the step.
        rank
            The index of the process.
        process_count
            The number of processes that share the batch.

        Returns
        -------
        list of range
            The sample numbers of each micro-batch, at most `settings.device_batch` in each.
        """
        step_samples = range(step * self.batch_size, (step + 1) * self.batch_size)
        process_samples = step_samples[rank::process_count]
        micro_batch_size = self.settings.device_batch
        starts = range(0, len(process_samples), micro_batch_size)
        return [process_samples[start : start + micro_batch_size] for start in starts]
