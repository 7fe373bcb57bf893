"""The methods' only uses of torch's private API: oneDNN's packed linear layers, and the compiler's backend."""

from collections.abc import Callable
from typing import Any, override

import torch
from torch import nn

TYPICAL_ROW_COUNT = 1024  # the input rows for which oneDNN lays out the weights: the tokens of a few images


class OneDnnLinear(nn.Module):
    """A frozen linear layer for the CPU, whose weights are packed once for oneDNN.

    It is faster than `nn.Linear` in both precisions. In float32, torch calls MKL, which does not use AVX-512 on AMD's
    processors. In bfloat16, torch packs the weights again on every call.

    Parameters
    ----------
    layer
        The layer to replace.
    """

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, TYPICAL_ROW_COUNT)
        self.bias = layer.bias

    @override
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.to(self.packed_weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed_weight, self.bias, "none", [], "")


def convert_linear_layers_to_onednn(network: nn.Module) -> None:
    """Replace every `nn.Linear` inside `network` by a `OneDnnLinear`, in place."""
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(parent, name, OneDnnLinear(layer))


def compile_with_inductor(graph: torch.fx.GraphModule, example_inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """Compile a traced graph with the default backend of `torch.compile`."""
    return torch._dynamo.lookup_backend("inductor")(graph, example_inputs)


def is_retrace_request(error: Exception) -> bool:
    """Return whether `error` is the compiler's signal to trace the graph again, rather than a failure."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)
