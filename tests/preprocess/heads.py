"""The types of the head fixtures, and helpers that move and align heads."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine

from brainsweep.config.base import PreprocessingSettings
from brainsweep.preprocess.foreground import compute_head_mask
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.steps.alignment import align_to_target, refine_affine
from brainsweep.preprocess.template import load_template

COARSE_SETTINGS = PreprocessingSettings(size=48, spacing=4)


class Phantom(NamedTuple):
    """A synthetic head in RAS order, with its true matrix from template mm to its own mm."""

    image: Image
    to_scan: np.ndarray


@dataclass(frozen=True)
class RealHead:
    """A real T1 scan. Its results at P7 are the ground truth for copies to which a test has added a fault."""

    path: Path
    image: Image
    voxels: np.ndarray  # scaled so that white matter is about 1
    brain_mask: np.ndarray
    to_scan: np.ndarray
    template_positions: np.ndarray  # of each voxel, in template mm

    def create_image(self, voxels):
        """Create a float32 image with `voxels` and this head's affine."""
        return self.image.with_data(torch.tensor(voxels, dtype=torch.float32))


def compute_template_positions(image, to_scan):
    """Compute the position of each voxel of `image` in template mm, as an array of shape (x, y, z, 3)."""
    return apply_affine(np.linalg.inv(to_scan), image.compute_voxel_positions())


def align_head(image, refine=refine_affine, template=None):
    """Align a whole head to `template`, which defaults to MNI152."""
    head_mask = image.with_data(compute_head_mask(image))
    return align_to_target(image, head_mask, (template or load_template()).target, refine)


def move_image(image, transform):
    """Apply a (4, 4) transform to the world coordinates of `image`, and return the result in RAS order."""
    return Image(image.data, transform @ image.affine).reorient()
