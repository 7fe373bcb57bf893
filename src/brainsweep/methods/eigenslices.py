"""The `eigenslices` method: each scan's own uncentred principal components along the through-plane axis."""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch

from brainsweep.config.methods.planar import EigenslicesSettings
from brainsweep.methods.base import Reduction, SummaryLoader
from brainsweep.methods.mvr.reduction import (
    compute_leading_eigenvectors,
    get_sampled_vectors,
    project_volume,
    summarise_volume,
)
from brainsweep.methods.planar.reduction import ReductionMethod
from brainsweep.methods.planar.scaling import fit_scaling
from brainsweep.methods.planar.views import VIEW_AXES, VIEW_COUNT, Foreground
from brainsweep.utils import hardware
from brainsweep.utils.store import Arrays


class EigenslicesMethod(ReductionMethod[EigenslicesSettings]):
    """The method that encodes each view's eigenslices."""

    @override
    def create_summariser(self, spacing: float) -> Reduction:
        return EigenslicesReduction(self.settings)


class EigenslicesReduction(Reduction):
    """The reduction that projects each scan onto its own principal directions.

    A direction's sign is arbitrary, so it is chosen to agree with the fit's "reference", of shape (views, components,
    size), which holds the principal directions of all the training scans together.

    Parameters
    ----------
    settings
        The method's settings.
    """

    def __init__(self, settings: EigenslicesSettings) -> None:
        self.settings = settings
        self.summary_parameters = ["eigenslices", settings.samples]

    @override
    def summarise(self, volume: torch.Tensor, seed: int) -> Arrays:
        summary = summarise_volume(volume, [], self.settings.samples, seed)
        return summary | {"moments": _compute_second_moments(volume)}

    @override
    def fit(self, summaries: SummaryLoader) -> Arrays:
        pooled_moments = np.asarray(sum(summary["moments"].astype(float) for summary in summaries()))
        reference = self._compute_directions(pooled_moments)
        responses = []
        for summary in summaries():
            directions = _align_signs(self._compute_directions(summary["moments"]), reference)
            responses.append(
                [get_sampled_vectors(summary, view)[:, 0] @ directions[view].T for view in range(VIEW_COUNT)]
            )
        return {"reference": reference} | fit_scaling(responses)

    @override
    def compute_images(self, volume: torch.Tensor, fits: Sequence[Arrays]) -> torch.Tensor:
        directions = self._compute_directions(_compute_second_moments(volume))
        offset = np.zeros(directions.shape[:2])
        projections = []
        for fit in fits:
            weights = _align_signs(directions, fit["reference"])[:, :, None]
            projections.append(fit | {"weights": weights, "offset": offset})
        return project_volume(volume, projections, [])

    def _compute_directions(self, moments: np.ndarray) -> np.ndarray:
        """Compute the (views, components, size) principal directions from (views, size, size) second moments."""
        component_count = self.settings.components
        return np.stack([compute_leading_eigenvectors(matrix.astype(float), component_count) for matrix in moments])


def _compute_second_moments(volume: torch.Tensor) -> np.ndarray:
    """Compute the (views, size, size) mean outer products of the through-plane vectors that contain foreground."""
    foreground = Foreground.from_volume(volume)
    moments = []
    for axis in VIEW_AXES:
        in_plane_box = list(foreground.box)
        in_plane_box[axis] = slice(None)
        vectors = volume[tuple(in_plane_box)].movedim(axis, -1)[foreground.compute_location_mask(axis)].double()
        moments.append(vectors.T @ vectors / len(vectors))
    return hardware.to_numpy(torch.stack(moments))


def _align_signs(directions: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Negate each direction whose dot product with its reference direction is negative."""
    is_opposed = (reference * directions).sum(axis=-1, keepdims=True) < 0
    return np.where(is_opposed, -directions, directions)
