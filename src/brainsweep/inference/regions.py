"""Regional volumes as a model's inputs: the features of `regions`, and the volumes that a task adjusts for.

A study and a saved model both encode them through `encode_volumes`. A *segmentation* is a scan's volume at
`SEGMENTED_LEVEL`: a label map, whose sidecar has each region's volume.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from brainsweep.inference.fold_model import FeatureBlock

# Added before the logarithm, so that an empty region has a finite value, and a few voxels are no large change.
VOLUME_OFFSET_ML = 0.1


def encode_volumes(sidecars: Sequence[Mapping[str, Any]], names: Sequence[str]) -> np.ndarray:
    """Compute the logarithms of regional volumes.

    Head size and atrophy scale a region by a factor, so the logarithms depend on them linearly. That also makes the
    ventricles' skewed volumes nearly symmetric.

    Parameters
    ----------
    sidecars
        The sidecar of each case's segmentation.
    names
        Names from `VOLUME_NAMES`.

    Returns
    -------
    float64 ndarray of shape (n_cases, n_names)
    """
    volumes_ml = np.array([[sidecar["volumes_ml"][name] for name in names] for sidecar in sidecars], float)
    return np.log(volumes_ml.reshape(len(sidecars), len(names)) + VOLUME_OFFSET_ML)


class VolumeBlock:
    """A feature block of the regional volumes of preprocessed visits.

    Parameters
    ----------
    names
        The volumes, in the order of the features.
    leading_block
        A block whose features come before the volumes, as the table columns of a task's `adjust` do.
    """

    has_common_scale = False
    is_corrected = True

    def __init__(self, names: Sequence[str], leading_block: FeatureBlock | None = None) -> None:
        self.names = names
        self.leading_block = leading_block

    def get_features(self, cases: Sequence[Any], fold: int) -> np.ndarray:
        """Return the features of `cases`, each a `PreprocessedVisit`, with shape (n_cases, n_features)."""
        features = encode_volumes([case.segmentation.sidecar for case in cases], self.names)
        if self.leading_block is None:
            return features
        return np.hstack([self.leading_block.get_features(cases, fold), features])
