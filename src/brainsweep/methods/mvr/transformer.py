"""MVR as a scikit-learn transformer."""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from brainsweep.config.methods.planar import MvrSettings
from brainsweep.methods.mvr.reduction import MvrReduction
from brainsweep.utils import hardware
from brainsweep.utils.hashing import compute_array_key, derive_seed
from brainsweep.utils.store import Arrays

Volumes = Sequence[np.ndarray] | np.ndarray


class MVR(TransformerMixin, BaseEstimator):
    """Multiscale volumetric reduction: each volume becomes `components` images per anatomical view, without labels.

    Volumes are cubic arrays in RAS order, whose background has the minimum value. They are read one at a time, so `X`
    may be a sequence that loads them on demand.

    Parameters
    ----------
    components
        The number of images per view: the base component, then the detail components.
    scales
        The Gaussians' standard deviations, in mm, in increasing order.
    samples
        The number of through-plane vectors that the fit samples per volume and view, or None to use all.
    spacing
        The side of a voxel, in mm.
    seed
        The seed of the sampling, which is combined with each volume's name.

    Attributes
    ----------
    reduction_ : dict of ndarray
        The fitted projections, "weights" and "offset", and the intensity scaling, "centre" and "reach".
    method_ : MvrReduction
        The object that applies `reduction_`, with the parameters that were in effect during `fit`.

    Examples
    --------
    >>> volumes = np.random.default_rng(0).random((4, 16, 16, 16))
    >>> brainsweep.MVR(components=2, scales=(1, 2)).fit_transform(volumes).shape
    (4, 3, 2, 16, 16)
    """

    def __init__(
        self,
        components: int = 16,
        scales: Sequence[float] = (1, 2, 4, 8, 16),
        samples: int | None = 256,
        spacing: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.components = components
        self.scales = scales
        self.samples = samples
        self.spacing = spacing
        self.seed = seed

    def fit(self, X: Volumes, y: object = None, *, names: Sequence[str] | None = None) -> Self:
        """Fit the reduction. The result does not depend on the order of the volumes.

        Parameters
        ----------
        X : sequence of ndarray of shape (size, size, size)
            The training volumes.
        y
            Ignored.
        names
            The scans' names, with which the fit draws the same samples as the workflow. By default, a digest of each
            volume's voxels is used as its name.

        Returns
        -------
        MVR
            This transformer.

        Raises
        ------
        ValueError
            If a parameter is invalid, `X` is empty, or a volume is constant, is not finite or has another shape.
        """
        if len(X) == 0:
            raise ValueError("MVR needs at least one volume.")
        if not self.spacing > 0:
            raise ValueError(f"spacing must be positive, not {self.spacing}.")
        settings = MvrSettings(components=self.components, scales=tuple(self.scales), samples=self.samples)
        reduction = MvrReduction(settings, self.spacing)
        if self.samples is None:
            # A summary with every vector is six times the size of its volume, so each pass recomputes it.
            self.reduction_ = reduction.fit(lambda: self._iterate_summaries(reduction, X, names))
        else:
            summaries = list(self._iterate_summaries(reduction, X, names))
            self.reduction_ = reduction.fit(lambda: summaries)
        self.method_ = reduction
        return self

    def transform(self, X: Volumes) -> np.ndarray:
        """Reduce volumes to images.

        Parameters
        ----------
        X : sequence of ndarray of shape (size, size, size)
            Volumes of the size that `fit` received.

        Returns
        -------
        ndarray of shape (len(X), 3, components, size, size), float32
            The axial, coronal and sagittal images, each with the base component first. Values are in [0, 1].

        Raises
        ------
        ValueError
            If a volume is constant, is not finite or has another shape.
        """
        check_is_fitted(self)
        view_count, component_count, _, size = self.reduction_["weights"].shape
        images = np.empty((len(X), view_count, component_count, size, size), np.float32)
        for index, volume in enumerate(X):
            values = _validate_volume(volume, index, size)
            images[index] = hardware.to_numpy(self.method_.compute_images(values, [self.reduction_])[0])
        return images

    def _iterate_summaries(self, reduction: MvrReduction, X: Volumes, names: Sequence[str] | None) -> Iterator[Arrays]:
        """Validate each volume, and yield its summary."""
        size = len(X[0])
        max_components = reduction.settings.get_max_components(size)
        volume_names = [""] * len(X) if names is None else names
        for index, (volume, name) in enumerate(zip(X, volume_names, strict=True)):
            values = _validate_volume(volume, index, size)
            if self.components > max_components:
                raise ValueError(
                    f"components must be at most {max_components} for volumes of side {size}; got {self.components}."
                )
            seed = derive_seed(self.seed, name or compute_array_key(hardware.to_numpy(values)))
            yield reduction.summarise(values, seed)


def _validate_volume(volume: np.ndarray, index: int, size: int) -> torch.Tensor:
    """Return ``X[index]`` as a tensor, after checking that it is a finite, non-constant cube of side `size`."""
    expected_shape = (size, size, size)
    if np.shape(volume) != expected_shape:
        raise ValueError(
            f"X must be a sequence of cubic volumes of one size, here {expected_shape}; "
            f"X[{index}] has shape {np.shape(volume)}."
        )
    values = hardware.to_tensor(np.asarray(volume))
    minimum, maximum = (float(extreme) for extreme in values.aminmax())
    if not np.isfinite([minimum, maximum]).all() or minimum == maximum:
        raise ValueError(f"X[{index}] must be finite and non-constant; got min={minimum}, max={maximum}.")
    return values
