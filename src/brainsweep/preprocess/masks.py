"""Validate segmentation masks, and resample them between a scan's grid and a level's grid."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine
from nibabel.orientations import inv_ornt_aff, io_orientation, ornt_transform

from brainsweep.config.levels import uses_template
from brainsweep.preprocess.image import RAS, Image, create_index_grid, list_corner_indices
from brainsweep.preprocess.io.formats import read_header
from brainsweep.preprocess.io.header import Header
from brainsweep.preprocess.io.volumes import read_image, write_volume
from brainsweep.preprocess.pipeline import run_steps, write_level_volume
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid, build_index_to_normalised, sample_points
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError, UserError
from brainsweep.utils.separable import apply_along_axes
from brainsweep.utils.text import format_truncated_list

GRID_TOLERANCE_VOXELS = 0.1  # at the corners of the grid
MAX_LABEL_COUNT = 256
INVERSION_ITERATIONS = 20
INVERSION_DAMPING = 0.6


class LoadedMask(NamedTuple):
    """The content of a label map.

    Attributes
    ----------
    mask
        The boolean mask of the requested labels, in RAS order.
    labels
        All the non-zero labels in the file, sorted.
    """

    mask: Image
    labels: list[int]


def validate_mask_grid(mask_path: Path, scan_path: Path, series: str = "") -> None:
    """Check that a mask has its scan's voxels, in any axis order.

    Any other difference may come from a lost header, which resampling the mask would conceal.

    Parameters
    ----------
    mask_path
        The mask's file.
    scan_path
        The scan's file or DICOM directory.
    series
        The series to read in a DICOM directory.

    Raises
    ------
    UserError
        If the shapes differ, or a corner voxel is displaced by more than `GRID_TOLERANCE_VOXELS`.
    """
    mask_grid = _get_ras_grid(read_header(mask_path))
    scan_grid = _get_ras_grid(read_header(scan_path, series))
    corners = list_corner_indices(scan_grid.shape)
    mask_index_to_scan_index = np.linalg.inv(scan_grid.affine) @ mask_grid.affine
    shift_voxels = np.abs(apply_affine(mask_index_to_scan_index, corners) - corners).max()
    if mask_grid.shape != scan_grid.shape:
        cause = f"has {mask_grid.shape} voxels, not {scan_grid.shape}"
    elif shift_voxels > GRID_TOLERANCE_VOXELS:
        cause = f"lies up to {shift_voxels:.1f} voxels away"
    else:
        return
    raise UserError(f"The mask {mask_path} is not on the grid of {scan_path}: it {cause}. Resample it to that grid.")


def read_mask(path: Path, labels: Sequence[int]) -> LoadedMask:
    """Read a label map, and select the voxels of a segmentation target.

    Parameters
    ----------
    path
        The label map's file.
    labels
        The labels that make up the target. If this is empty, the file must have at most one non-zero label, which
        is then the target.

    Returns
    -------
    LoadedMask
        The target's mask, and the labels in the file.

    Raises
    ------
    UserError
        If the values are not integers, or `labels` is empty and the file has several labels.
    """
    image = read_image(path).image.reorient()
    values = image.data[image.data != 0].unique()
    if not torch.allclose(values, values.round(), atol=0.01):  # a scaled integer can be read as 0.9999
        raise UserError(f"The mask {path} holds values that are not whole numbers. Threshold it.")
    file_labels = sorted({int(value) for value in values.round().tolist()} - {0})
    if len(file_labels) > 1 and not labels:
        raise UserError(
            f"The mask {path} holds the labels {format_truncated_list(file_labels)}. "
            "List the target's as the task's `labels`."
        )
    target_labels = hardware.to_tensor(np.array(labels or file_labels))
    return LoadedMask(image.with_data(torch.isin(image.data.round(), target_labels)), file_labels)


def get_volume_grid(source: ScanSource, level: str, volume: Image) -> SamplingGrid:
    """Return the grid of a preprocessed volume, with its mapping to the scan.

    Parameters
    ----------
    source
        The raw scan. At an aligned level, its registration is loaded from its cache, or computed again.
    level
        The preprocessing level.
    volume
        An image on the grid of the scan's volume at `level`. It is not used at a level that aligns to the template.

    Returns
    -------
    SamplingGrid
        A grid that resamples images from the scan's world space onto the voxels of `volume`.
    """
    if not uses_template(level):
        return SamplingGrid.from_image(volume)
    return run_steps(source, level).grid


def write_label_map(source: ScanSource, level: str, label_map: Image, output_path: Path) -> None:
    """Resample a scan's mask or label map onto the grid of its volume, and write it.

    Each output voxel takes the label that fills the largest fraction of it.

    Parameters
    ----------
    source
        The raw scan.
    level
        The preprocessing level.
    label_map
        Integer labels in the scan's world space, with 0 for the background.
    output_path
        The file to write.

    Raises
    ------
    ScanError
        If `label_map` has values that are not integers, or more than `MAX_LABEL_COUNT` distinct ones.
    """
    labels = label_map.data.unique()
    if len(labels) > MAX_LABEL_COUNT or not torch.equal(labels, labels.round()):
        raise ScanError(
            f"the mask of {source.path} must hold whole numbers, and at most {MAX_LABEL_COUNT} different ones"
        )
    state = run_steps(source, level)
    label_map = label_map.reorient()
    # The background competes too: its fraction is the initial maximum.
    largest_fraction = 1 - state.grid.resample(label_map.with_data(label_map.data != 0)).data
    resampled_labels = torch.zeros_like(largest_fraction)
    for label in labels[labels != 0]:
        fraction = state.grid.resample(label_map.with_data(label_map.data == label)).data
        resampled_labels = torch.where(fraction > largest_fraction, label, resampled_labels)
        largest_fraction = torch.maximum(fraction, largest_fraction)
    write_level_volume(output_path, Image(resampled_labels, state.grid.affine), state, level)


def write_predicted_mask(
    output_path: Path, source: ScanSource, level: str, probabilities: Image, threshold: float
) -> Image:
    """Resample predicted probabilities onto the raw scan's voxels, threshold them, and write the mask as uint8.

    Parameters
    ----------
    output_path
        The file to write.
    source
        The raw scan.
    level
        The preprocessing level.
    probabilities
        The probability of the target, on the grid of the scan's volume at `level`.
    threshold
        The minimum probability of a voxel in the mask.

    Returns
    -------
    Image
        The boolean mask, in the voxel order of the scan's file.
    """
    grid = get_volume_grid(source, level, probabilities)
    scan_probabilities = resample_to_scan(grid, probabilities.data, source.path, source.series)
    mask = scan_probabilities.with_data(scan_probabilities.data >= threshold)
    write_volume(output_path, mask.with_data(mask.data.byte()), description="brainsweep predicted mask")
    return mask


def resample_to_scan(grid: SamplingGrid, values: torch.Tensor, scan_path: Path, series: str = "") -> Image:
    """Resample values from a level's grid back onto the raw scan's voxels. This inverts `grid.resample`.

    Parameters
    ----------
    grid
        The level's grid, with its mapping to the scan.
    values : Tensor of shape grid.shape
        The values to resample.
    scan_path
        The scan's file or DICOM directory, of which only the header is read.
    series
        The series to read in a DICOM directory.

    Returns
    -------
    Image
        The values, with the shape, the voxel order and the affine of the scan's file.
    """
    header = read_header(scan_path, series)
    if grid.warp is not None:
        values = _apply_inverse_warp(values, grid, grid.warp)
    ras_grid = _get_ras_grid(header)
    inverse_grid = SamplingGrid(ras_grid.shape, ras_grid.affine, np.linalg.inv(grid.to_scan))
    resampled = inverse_grid.resample(Image(values, grid.affine))
    return Image(resampled.reorient(io_orientation(header.affine)).data, header.affine)


def _apply_inverse_warp(values: torch.Tensor, grid: SamplingGrid, warp: BSplineWarp) -> torch.Tensor:
    """Return, at each voxel y of `grid`, the value at the x for which x + warp(x) = y.

    The equation is solved in normalised coordinates, by damped fixed-point iteration.
    """
    index_to_normalised = hardware.to_tensor(build_index_to_normalised(grid.shape))
    linear_part = index_to_normalised[:3, :3]
    spacing = float(grid.affine[0, 0])
    displacements = apply_along_axes(warp.lattice, warp.build_basis_matrices(grid.axis_coordinates)) / spacing
    displacements = torch.tensordot(linear_part, displacements, 1)
    targets = hardware.to_tensor(create_index_grid(grid.shape)) @ linear_part.T + index_to_normalised[:3, 3]
    points = targets.clone()
    for _ in range(INVERSION_ITERATIONS):
        points.lerp_(targets - sample_points(displacements, points, "border").movedim(0, -1), INVERSION_DAMPING)
    return sample_points(values[None], points)[0]


def _get_ras_grid(header: Header) -> SamplingGrid:
    """Return the grid that a file's voxels have once they are in RAS order."""
    transform = ornt_transform(io_orientation(header.affine), RAS)
    shape = tuple(header.shape[axis] for axis in np.argsort(transform[:, 0]))
    return SamplingGrid(shape, header.affine @ inv_ornt_aff(transform, header.shape[:3]))
