"""Which preprocessing and which representation of brain MRI predict your labels best, and at what cost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainsweep.api.features import ScanFeatures
    from brainsweep.api.results import Results
    from brainsweep.inference.model import Model, predict
    from brainsweep.methods.mvr.transformer import MVR
    from brainsweep.utils.errors import UserError

__all__ = ["MVR", "Model", "Results", "ScanFeatures", "UserError", "predict"]

_MODULE_BY_NAME = {
    "MVR": "brainsweep.methods.mvr.transformer",
    "Model": "brainsweep.inference.model",
    "Results": "brainsweep.api.results",
    "ScanFeatures": "brainsweep.api.features",
    "UserError": "brainsweep.utils.errors",
    "predict": "brainsweep.inference.model",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that planning a run does not import torch."""
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'brainsweep' has no attribute {name!r}")
