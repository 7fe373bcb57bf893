"""Select the implementations of the expensive preprocessing operations: this package's own, or the stock tools'."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.assets import require_engine
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp
from brainsweep.preprocess.steps import alignment, brain_extraction, deformable, n4
from brainsweep.preprocess.template import Template


@dataclass(frozen=True)
class Engine:
    """A set of implementations of the expensive operations.

    Attributes
    ----------
    estimate_bias
        Returns the control lattice of an image's log bias field, as `n4.estimate_bias` does.
    load_networks
        Loads the networks that `extract_brain` uses, ahead of its first call.
    extract_brain
        Returns the boolean brain mask of an image in RAS order.
    refine_affine
        Refines an approximate alignment, as `alignment.refine_affine` does.
    estimate_warp
        Returns the warp that follows an affine alignment to the template, as `deformable.estimate_warp` does.
    """

    estimate_bias: Callable[[Image], torch.Tensor]
    load_networks: Callable[[], object]
    extract_brain: Callable[[Image], torch.Tensor]
    refine_affine: alignment.RefineFunction
    estimate_warp: Callable[[Image, np.ndarray, Template], BSplineWarp]


TORCH_ENGINE = Engine(
    estimate_bias=n4.estimate_bias,
    load_networks=brain_extraction.load_networks,
    extract_brain=brain_extraction.extract_brain,
    refine_affine=alignment.refine_affine,
    estimate_warp=deformable.estimate_warp,
)


def load_engine(settings: PreprocessingSettings) -> Engine:
    """Return the engine that `settings.engine` and `settings.brain` select.

    The stock tools are imported only if they are selected: they are slow to import, and antspyx may be absent.

    Raises
    ------
    UserError
        If `settings.engine` is "itk" and antspyx is not installed.
    """
    if settings.engine == "torch" and settings.brain == "quick":
        return TORCH_ENGINE

    from brainsweep.preprocess.steps import stock_tools

    if settings.engine == "torch":
        return replace(TORCH_ENGINE, load_networks=stock_tools.load_networks, extract_brain=stock_tools.extract_brain)

    require_engine(settings)
    from brainsweep.preprocess.steps import antspy

    return Engine(
        estimate_bias=antspy.estimate_bias,
        load_networks=stock_tools.load_networks,
        extract_brain=stock_tools.extract_brain,
        refine_affine=antspy.refine_affine,
        estimate_warp=stock_tools.estimate_warp,
    )
