"""The pixel statistics that a 2D encoder was trained with. Importing this does not import torch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_json

PROCESSOR_CONFIG = "preprocessor_config.json"


class Normalisation(NamedTuple):
    """The mean and the standard deviation of each of three channels, for pixels in [0, 1]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET_NORMALISATION = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def read_normalisation(weights_directory: Path) -> Normalisation:
    """Read the pixel statistics from a model's image processor configuration.

    Parameters
    ----------
    weights_directory
        The model's directory.

    Returns
    -------
    Normalisation
        The model's statistics. Where it gives none they are ImageNet's, as for Meta's models.

    Raises
    ------
    UserError
        If the configuration's `image_mean` or `image_std` is invalid.
    """
    path = weights_directory / PROCESSOR_CONFIG
    config = read_json(path) if path.exists() else {}
    if config.get("do_normalize") is False:
        return Normalisation(mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    mean = _parse_channel_values(config.get("image_mean", IMAGENET_NORMALISATION.mean))
    std = _parse_channel_values(config.get("image_std", IMAGENET_NORMALISATION.std))
    if mean is None or std is None or not np.isfinite(mean).all() or not (std > 0).all():
        raise UserError(
            f"{path} must give one or three numbers for image_mean, and one or three positive ones for image_std; "
            f"got {config.get('image_mean')} and {config.get('image_std')}."
        )
    return Normalisation(tuple(mean.tolist()), tuple(std.tolist()))


def _parse_channel_values(value: object) -> np.ndarray | None:
    """Convert one or three numbers to an array of shape (3,). Return None for any other value."""
    try:
        return np.broadcast_to(np.asarray(value, float), 3)
    except (TypeError, ValueError):
        return None
