"""The intensity scaling that maps a reduction's images to [0, 1]: equations 21 and 22 of arXiv 2609.35405.

A *response* is the value of a component, before scaling, at one sampled location of a training scan.
"""

from collections.abc import Sequence

import numpy as np
import torch

from brainsweep.utils import hardware
from brainsweep.utils.store import Arrays

MIN_SPREAD = 1e-8


def fit_scaling(responses: Sequence[Sequence[np.ndarray]]) -> Arrays:
    """Fit the scaling of each view's components to the percentiles of the training scans' responses.

    Parameters
    ----------
    responses
        For each scan and then each view, an array of shape (samples, components). NaN marks the background.

    Returns
    -------
    dict of ndarray of shape (views, components)
        "centre" is the response that maps to 0.5. "reach" is the distance from the centre that maps to 0 or 1, which
        is s·L in the paper.
    """
    centres = []
    reaches = []
    for view_responses in zip(*responses, strict=True):
        centre, reach = _fit_view_scaling(np.concatenate(view_responses))
        centres.append(centre)
        reaches.append(reach)
    return {"centre": np.stack(centres), "reach": np.stack(reaches)}


def scale_to_unit_range(images: torch.Tensor, centre: np.ndarray, reach: np.ndarray) -> torch.Tensor:
    """Scale and clip images to [0, 1], by equation 22.

    Parameters
    ----------
    images : Tensor of shape (views, components, H, W)
        The unscaled images.
    centre, reach : ndarray of shape (views, components)
        The result of `fit_scaling`.

    Returns
    -------
    Tensor of shape (views, components, H, W)
    """
    offset = hardware.to_tensor(centre)[..., None, None]
    scale = hardware.to_tensor(reach)[..., None, None]
    return (((images - offset) / scale).clamp(-1, 1) + 1) / 2


def _fit_view_scaling(responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each component's centre and reach, from one view's responses of shape (samples, components)."""
    is_all_background = np.isnan(responses).all(axis=0)
    responses = np.where(is_all_background, 0, responses)
    low, high = np.nanpercentile(responses, [1, 99], axis=0)
    centre = (low + high) / 2  # eq. 21
    spread = np.maximum((high - low) / 2, MIN_SPREAD)
    limit = np.nanpercentile(np.abs(responses - centre) / spread, 99)  # L_v
    return centre, spread * max(limit, MIN_SPREAD)
