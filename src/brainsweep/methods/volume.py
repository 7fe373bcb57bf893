"""The preprocessed scan that every method takes as its input."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.utils.files import get_sidecar_path, read_json

DEFAULT_MODALITY = "T1w"


@dataclass(frozen=True)
class Volume:
    """A preprocessed scan with its metadata.

    Attributes
    ----------
    data : Tensor of shape (size, size, size)
        The intensities, in RAS order. The background has the minimum value.
    affine : ndarray of shape (4, 4)
        The transform from voxel indices to RAS coordinates in mm.
    modality
        The scan's modality, such as "T1w".
    sidecar
        The record that preprocessing wrote beside the volume.
    """

    data: torch.Tensor
    affine: np.ndarray
    modality: str = DEFAULT_MODALITY
    sidecar: dict[str, Any] = field(default_factory=dict)


def load_volume(path: Path, modality: str) -> Volume:
    """Load a preprocessed volume and its JSON sidecar.

    Parameters
    ----------
    path
        The NIfTI file that preprocessing wrote.
    modality
        The scan's modality.

    Returns
    -------
    Volume
        The volume, on the current device.
    """
    image = read_volume(path)
    return Volume(image.data, image.affine, modality, read_json(get_sidecar_path(path)))
