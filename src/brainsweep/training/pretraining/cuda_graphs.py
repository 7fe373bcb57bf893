"""Replay of a training pass as a CUDA graph. A fast GPU runs the kernels faster than Python can launch them."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from brainsweep.methods.vit.attention import Packing
from brainsweep.training.pretraining.data import MaskedBatch


class BatchShape(NamedTuple):
    """The sizes that a captured graph is specific to."""

    token_count: int
    visible_count: int
    volume_count: int


class GraphedPass:
    """A callable that runs a pass on the first batch of each shape, and replays its kernels on later ones.

    Parameters
    ----------
    run_pass
        Takes a batch, and accumulates its results in place, in tensors that outlive this object.
    max_volume_count
        The greatest number of volumes in a batch, including the padding volume.
    max_length
        The greatest token count of one volume.
    """

    def __init__(self, run_pass: Callable[[MaskedBatch], None], max_volume_count: int, max_length: int) -> None:
        self.run_pass = run_pass
        self.max_token_count = max_volume_count * max_length
        self.max_length = max_length
        self.stream = torch.cuda.Stream()
        self.buffers: dict[str, torch.Tensor] = {}
        self.graphs: dict[BatchShape, torch.cuda.CUDAGraph] = {}

    def __call__(self, batch: MaskedBatch) -> None:
        """Run the pass on `batch` exactly once. Replay the graph for its shape, or capture one if there is none."""
        shape = BatchShape(len(batch.tokens), len(batch.visible_indices), len(batch.lengths))
        static_batch = self._copy_batch(batch)
        if shape in self.graphs:
            self.graphs[shape].replay()
        else:
            self._run_and_capture(static_batch, shape)

    def _run_and_capture(self, batch: MaskedBatch, shape: BatchShape) -> None:
        """Run the pass eagerly, and then record it as a graph. Recording executes no kernel.

        If `shape` is greater than every captured shape, the existing graphs are discarded first.
        """
        # The graphs share one memory pool. It stays small only if the largest batch allocates it first.
        if all(shape > captured_shape for captured_shape in self.graphs):
            self.graphs.clear()
        pool = next((graph.pool() for graph in self.graphs.values()), None)

        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            self.run_pass(batch)
        torch.cuda.current_stream().wait_stream(self.stream)

        gc.collect()  # or an earlier trainer's graphs could be destroyed during the capture, which would invalidate it
        graph = torch.cuda.CUDAGraph()
        # In "thread_local" mode, the loader's threads may allocate and copy during the capture.
        with torch.cuda.graph(graph, pool=pool, stream=self.stream, capture_error_mode="thread_local"):
            self.run_pass(batch)
        self.graphs[shape] = graph

    def _copy_batch(self, batch: MaskedBatch) -> MaskedBatch:
        """Copy `batch` to the fixed addresses that the graphs read."""
        return MaskedBatch(
            tokens=self._copy_tensor("tokens", batch.tokens),
            patch_indices=self._copy_tensor("patch_indices", batch.patch_indices),
            visible_indices=self._copy_tensor("visible_indices", batch.visible_indices),
            hidden_indices=self._copy_tensor("hidden_indices", batch.hidden_indices),
            loss_weights=self._copy_tensor("loss_weights", batch.loss_weights),
            packing=self._copy_packing("packing", batch.packing),
            visible_packing=self._copy_packing("visible_packing", batch.visible_packing),
        )

    def _copy_packing(self, name: str, packing: Packing) -> Packing:
        """Copy a packing's offsets to the buffer `name`, and give it the length bound that all batches share."""
        return replace(packing, offsets=self._copy_tensor(name, packing.offsets), max_length=self.max_length)

    def _copy_tensor(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` to the start of the buffer `name`, and return that part of the buffer."""
        if name not in self.buffers:
            self.buffers[name] = tensor.new_empty(self.max_token_count, *tensor.shape[1:])
        return self.buffers[name][: len(tensor)].copy_(tensor)
