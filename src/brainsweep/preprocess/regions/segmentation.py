"""Segment one T1 scan into FreeSurfer's regions."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy import ndimage

from brainsweep.config.regions import REGION_LABELS, TOTALS
from brainsweep.preprocess.foreground import select_largest_component
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.regions.conform import build_cube_grid, conform_scan
from brainsweep.preprocess.regions.feature_map import SlabLayout
from brainsweep.preprocess.regions.network import RegionNetwork
from brainsweep.preprocess.regions.quality import list_region_flags
from brainsweep.preprocess.regions.weights import fetch_weights
from brainsweep.preprocess.steps.brain_extraction import extract_brain
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError

BRAIN_MARGIN_MM = 2  # how far the slabs reach beyond the brain mask, at least


class NetworkInput(NamedTuple):
    """A scan, prepared for the network.

    Attributes
    ----------
    cube
        The scan on the network's grid and intensity scale.
    layout
        The slabs of the cube that cover the brain.
    brain_mask
        The brain extractor's mask, on the scan's own grid.
    """

    cube: Image
    layout: SlabLayout
    brain_mask: Image


@dataclass(frozen=True)
class RegionSegmentation:
    """The regions of one scan.

    Attributes
    ----------
    labels
        The int16 values of `REGION_LABELS`, or 0, on a cube of 1 mm voxels in the scan's world coordinates.
    volumes_ml
        The volume of each region and total, in the order of `VOLUME_NAMES`.
    flags
        A sentence for each reason to distrust the result.
    """

    labels: Image
    volumes_ml: dict[str, float]
    flags: list[str]

    def resample_labels(self, image: Image) -> Image:
        """Return the label at the centre of each voxel of `image`, which is in the scan's world coordinates."""
        index_to_label_index = np.linalg.inv(self.labels.affine) @ image.affine
        # A centre halfway between two labels must not be decided by rounding error, which depends on the voxel order.
        index_to_label_index = from_matvec(np.eye(3), [1e-3] * 3) @ index_to_label_index
        labels = ndimage.affine_transform(
            hardware.to_numpy(self.labels.data),
            index_to_label_index,
            output_shape=image.data.shape,
            order=0,
            mode="grid-constant",
        )
        return image.with_data(torch.from_numpy(labels).to(image.data.device))


def segment_regions(scan: Image) -> RegionSegmentation:
    """Segment a scan on the current device. The weights are downloaded if they are missing.

    Parameters
    ----------
    scan
        A T1 scan, with or without its skull, in any voxel order.

    Returns
    -------
    RegionSegmentation
        The labels, their volumes and the quality flags.

    Raises
    ------
    ScanError
        If no brain is found, or it is too large for the network's cube.
    UserError
        If the weights cannot be found or downloaded.
    """
    network = load_network()
    scan = scan.reorient()
    cube, layout, brain_mask = prepare_input(scan)
    classes = remove_islands(network.predict_classes(cube.data, layout))

    labels = cube.with_data(convert_classes_to_labels(classes))
    volumes_ml = compute_volumes(classes)
    return RegionSegmentation(labels, volumes_ml, list_region_flags(scan, brain_mask, volumes_ml))


@cache
def load_network() -> RegionNetwork:
    """Load the network onto the current device, once for each process."""
    return RegionNetwork.load(fetch_weights())


def prepare_input(scan: Image) -> NetworkInput:
    """Find the brain in a scan in RAS order, and resample the scan for the network."""
    brain_mask = scan.with_data(extract_brain(scan))
    grid = build_cube_grid(brain_mask)
    is_brain = hardware.to_numpy(grid.resample_mask(brain_mask).data)
    is_required = ndimage.maximum_filter(is_brain, size=2 * BRAIN_MARGIN_MM + 1)
    layout = SlabLayout.from_mask(torch.from_numpy(is_required).to(scan.data.device))
    return NetworkInput(conform_scan(scan, grid), layout, brain_mask)


def remove_islands(classes: torch.Tensor) -> torch.Tensor:
    """Return `classes` with only the largest connected part of the foreground. Raise a ScanError if there is none."""
    if not classes.amax():
        raise ScanError("no region was found in it")
    return classes * select_largest_component(hardware.to_numpy(classes > 0))


def convert_classes_to_labels(classes: torch.Tensor) -> torch.Tensor:
    """Convert the network's class indices to the int16 values of `REGION_LABELS`. The background stays 0."""
    label_values = torch.tensor([0, *REGION_LABELS.values()], dtype=torch.int16, device=classes.device)
    return label_values[classes.int()]


def compute_volumes(classes: torch.Tensor) -> dict[str, float]:
    """Compute the ml of each region and total, from the network's classes on voxels of 1 mm."""
    class_counts = torch.bincount(classes.flatten(), minlength=len(REGION_LABELS) + 1).tolist()
    voxel_counts = dict(zip(REGION_LABELS, class_counts[1:], strict=True))
    for total_name, region_names in TOTALS.items():
        voxel_counts[total_name] = sum(voxel_counts[name] for name in region_names)
    return {name: count / 1000 for name, count in voxel_counts.items()}
