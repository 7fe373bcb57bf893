"""Synthetic heads of several contrasts."""

from functools import cache

import numpy as np
import torch

from brainsweep.preprocess.phantom import make_head

# By contrast, the intensity that replaces each of `T1_INTENSITIES`: air, fluid twice, grey matter and white matter.
T1_INTENSITIES = (0.12, 0.17, 0.35, 0.7, 1.0)
INTENSITIES = {
    "T2": (0, 1000, 950, 550, 350),
    "CT": (-1000, 5, 10, 40, 30),
}


@cache
def make_head_with_contrast(contrast, seed=0):
    """Make a synthetic head, and map its tissues' intensities to those of `contrast`."""
    head, _ = make_head(50, False, seed)
    if contrast == "T1":
        return head
    relative_intensities = head.data / head.data.flatten()[::7].quantile(0.98)
    intensities = np.interp(relative_intensities.numpy(), T1_INTENSITIES, INTENSITIES[contrast])
    return head.with_data(torch.from_numpy(intensities).float())
