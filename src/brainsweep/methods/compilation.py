"""Compilation of transformer blocks for the GPU, with a fallback to eager execution."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from brainsweep.methods.torch_adapter import compile_with_inductor, is_retrace_request
from brainsweep.utils.timing import clock

logger = logging.getLogger("brainsweep")


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile each block in place, for any batch size.

    If the compiler's backend fails, a warning is logged and the block runs eagerly.

    Parameters
    ----------
    blocks
        The modules to compile, on their first call. Blocks of the same shape share one compilation.
    """
    for block in blocks:
        block.compile(backend=_compile_or_fall_back, dynamic=True)


def _compile_or_fall_back(graph: torch.fx.GraphModule, example_inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """Compile `graph`, or log a warning and return its eager form. This is a backend for `torch.compile`.

    Cluster nodes often lack the C compiler or the Python.h that the default backend needs.

    Each call increments `clock.compilation_count`, by which a timing detects that it included a compilation.
    """
    clock.compilation_count += 1
    try:
        return compile_with_inductor(graph, example_inputs)
    except Exception as error:  # the toolchain's errors have no common type
        if is_retrace_request(error):
            raise
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        logger.warning("The network cannot be compiled, so it runs eagerly, which is slower: %s", cause)
        return graph.forward
