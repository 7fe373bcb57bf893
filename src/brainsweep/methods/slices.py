"""The `mean` and `slices` methods, the two simplest reductions: appendix A.3 of arXiv 2609.35405."""

from collections.abc import Sequence
from typing import override

import numpy as np
import torch

from brainsweep.config.methods.planar import MeanSliceSettings, ReductionSettings, SlicesSettings
from brainsweep.methods.base import Reduction, SummaryLoader
from brainsweep.methods.mvr.reduction import get_sampled_vectors, project_volume, summarise_volume
from brainsweep.methods.planar.reduction import ReductionMethod
from brainsweep.methods.planar.scaling import fit_scaling, scale_to_unit_range
from brainsweep.methods.planar.views import VIEW_AXES, VIEW_COUNT, Foreground
from brainsweep.utils.store import Arrays


class MeanSliceMethod(ReductionMethod[MeanSliceSettings]):
    """The method that encodes the mean slice of each view."""

    @override
    def create_summariser(self, spacing: float) -> Reduction:
        """Return the reduction that averages a view's slices. It does not depend on `spacing`."""
        return MeanSliceReduction(self.settings)


class SlicesMethod(ReductionMethod[SlicesSettings]):
    """The method that encodes evenly spaced slices of each view."""

    @override
    def create_summariser(self, spacing: float) -> Reduction:
        """Return the reduction that samples a view's slices. It does not depend on `spacing`."""
        return SlicesReduction(self.settings)


class _SingleScaleReduction(Reduction):
    """Base class of the two reductions, which share their summaries.

    A summary is MVR's with no scale space, plus "bounds", the start and stop of the foreground in each view, and
    "background", the background's value.
    """

    def __init__(self, settings: ReductionSettings) -> None:
        self.settings = settings
        self.summary_parameters = ["vectors", settings.samples]

    @override
    def summarise(self, volume: torch.Tensor, seed: int) -> Arrays:
        foreground = Foreground.from_volume(volume)
        bounds = np.array([(foreground.box[axis].start, foreground.box[axis].stop) for axis in VIEW_AXES])
        summary = summarise_volume(volume, [], self.settings.samples, seed)
        return summary | {"bounds": bounds, "background": np.array(foreground.background, np.float32)}


class MeanSliceReduction(_SingleScaleReduction):
    """The reduction to each view's mean slice: a projection with uniform weights. Only the scaling is fitted."""

    @override
    def fit(self, summaries: SummaryLoader) -> Arrays:
        responses = []
        for summary in summaries():
            vectors_by_view = [get_sampled_vectors(summary, view) for view in range(VIEW_COUNT)]
            responses.append([vectors.mean(axis=2, dtype=float) for vectors in vectors_by_view])
            depth = vectors_by_view[0].shape[2]
        projection = {"weights": np.full((VIEW_COUNT, 1, 1, depth), 1 / depth), "offset": np.zeros((VIEW_COUNT, 1))}
        return projection | fit_scaling(responses)

    @override
    def compute_images(self, volume: torch.Tensor, fits: Sequence[Arrays]) -> torch.Tensor:
        return project_volume(volume, fits, [])


class SlicesReduction(_SingleScaleReduction):
    """The reduction to slices that are evenly spaced within the training scans' median foreground bounds.

    A fit holds the slices' "indices", of shape (views, components), and the intensity scaling.
    """

    @override
    def fit(self, summaries: SummaryLoader) -> Arrays:
        start, stop = np.median([summary["bounds"] for summary in summaries()], axis=0).round().T  # eq. 23
        fractions = (np.arange(self.settings.components) + 0.5) / self.settings.components
        slice_indices = np.floor(start[:, None] + fractions * (stop - start)[:, None]).astype(int)  # eq. 24
        responses = [_get_foreground_responses(summary, slice_indices) for summary in summaries()]
        return {"indices": slice_indices} | fit_scaling(responses)

    @override
    def compute_images(self, volume: torch.Tensor, fits: Sequence[Arrays]) -> torch.Tensor:
        return torch.stack([_extract_scaled_slices(volume, fit) for fit in fits])


def _get_foreground_responses(summary: Arrays, slice_indices: np.ndarray) -> list[np.ndarray]:
    """Return each view's sampled values in the selected slices, of shape (samples, slices), with NaN for background."""
    responses = []
    for view in range(VIEW_COUNT):
        values = get_sampled_vectors(summary, view)[:, 0, slice_indices[view]]
        responses.append(np.where(values > summary["background"], values, np.nan))
    return responses


def _extract_scaled_slices(volume: torch.Tensor, fit: Arrays) -> torch.Tensor:
    """Return the slices of one fit, of shape (views, components, size, size), in [0, 1] on a background of zero."""
    slices = torch.stack(
        [volume.movedim(axis, 0)[indices.tolist()] for axis, indices in zip(VIEW_AXES, fit["indices"], strict=True)]
    )
    return scale_to_unit_range(slices, fit["centre"], fit["reach"]) * (slices > volume.amin())
