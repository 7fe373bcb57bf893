"""Draw each map on a glass brain and on slices of the template, and save its NIfTI files beside the figure."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from nibabel.affines import apply_affine
from nilearn.plotting import plot_glass_brain, plot_stat_map
from nilearn.plotting.displays import BaseSlicer

from brainsweep.analysis.maps import VoxelMap
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.template import load_template
from brainsweep.report.figures import FigureWriter
from brainsweep.report.formatting import format_count
from brainsweep.utils import hardware

COLOUR_MAP = "RdBu_r"
SCALE_LABEL = "Change in normalised intensity\nper SD of the prediction"
NON_SIGNIFICANT_OPACITY = 0.3
FIGURE_WIDTH_INCHES = 7.5
ROW_HEIGHT_INCHES = 2.3
BRAIN_WIDTH_FRACTION = 0.88  # of the figure; the colour scale has the rest


def draw_maps(
    figures: FigureWriter, maps_table: pd.DataFrame, voxel_maps: Sequence[VoxelMap], template_path: Path | None
) -> pd.DataFrame:
    """Draw each map, and write its NIfTI files, so that the report's directory needs nothing outside it.

    Parameters
    ----------
    figures
        Saves the figures.
    maps_table, voxel_maps
        The rows of maps.tsv, and the map of each.
    template_path
        The study's template, or None for MNI152.

    Returns
    -------
    DataFrame
        `maps_table` with the column `figure`: the stem of each map's files in the figures' directory.
    """
    map_counts: Counter[str] = Counter()
    names = []
    for voxel_map in voxel_maps:
        task = voxel_map.key_columns["task"]
        map_counts[task] += 1
        name = f"{task}-map-{map_counts[task]}"
        _draw_map(figures, name, voxel_map, template_path)
        write_volume(figures.directory / f"{name}.nii.gz", voxel_map.thresholded, space="aligned")
        write_volume(figures.directory / f"{name}_unthresholded.nii.gz", voxel_map.unthresholded, space="aligned")
        names.append(name)
    return maps_table.assign(figure=names)


def _draw_map(figures: FigureWriter, name: str, voxel_map: VoxelMap, template_path: Path | None) -> None:
    """Draw the slices, under a glass brain if any cluster is significant, with one colour scale for both."""
    clusters = voxel_map.list_clusters()
    strengths = np.abs(voxel_map.pattern.slopes)
    limit = float(strengths[np.concatenate(clusters)].max() if clusters else strengths.max()) or 1.0
    candidates = max(clusters, key=len) if clusters else np.arange(len(strengths))
    peak = candidates[strengths[candidates].argmax()]
    peak_mm = apply_affine(voxel_map.space.affine, np.argwhere(voxel_map.space.mask)[peak])

    row_count = 2 if clusters else 1
    alt_text = (
        f"Where the images vary with the prediction of {voxel_map.key_columns['task']}: "
        f"{format_count(len(clusters), 'significant cluster')}"
    )
    height = row_count * ROW_HEIGHT_INCHES
    with (
        figures.create_figure(name, FIGURE_WIDTH_INCHES, height, alt_text=alt_text, keeps_colours=True) as [frame],
        warnings.catch_warnings(action="ignore"),  # nilearn warns of an empty map
    ):
        # nilearn places its views by their positions in the figure, so they cannot take part in the layout.
        frame.set_axis_off()
        figure = frame.figure
        row_height = 1 / row_count
        slice_axes = figure.add_axes((0, 0, BRAIN_WIDTH_FRACTION, row_height))
        _draw_slices(slice_axes, voxel_map, load_template(template_path).image, peak_mm, limit)
        if clusters:
            glass_axes = figure.add_axes((0, row_height, BRAIN_WIDTH_FRACTION, row_height))
            _draw_glass_brain(glass_axes, voxel_map, limit, is_mni152=template_path is None)
        for view_axes in figure.axes:
            for bitmap in view_axes.images:
                bitmap.set_interpolation("none")  # the files then hold its own pixels, and not a copy at 100 dpi
        figure.colorbar(
            ScalarMappable(Normalize(-limit, limit), COLOUR_MAP),
            cax=figure.add_axes((BRAIN_WIDTH_FRACTION + 0.02, 0.08, 0.018, 0.84)),
            label=SCALE_LABEL,
            extend="both" if strengths.max() > limit else "neither",
        )


def _draw_glass_brain(axes: Axes, voxel_map: VoxelMap, limit: float, *, is_mni152: bool) -> None:
    """Project every significant voxel onto four views, with colours that saturate at ±`limit`."""
    display = plot_glass_brain(
        _convert_to_nifti(voxel_map.thresholded),
        display_mode="lyrz",
        axes=axes,
        cmap=COLOUR_MAP,
        vmin=-limit,
        vmax=limit,
        threshold=0,
        plot_abs=False,
        colorbar=False,
        annotate=False,
        resampling_interpolation="nearest",
        alpha=0.7 if is_mni152 else 0,  # nilearn's drawing of the brain fits only MNI152
    )
    display.annotate(size=9)
    is_significant = voxel_map.pattern.is_significant
    _draw_outline(display, voxel_map.space.create_image(is_significant))  # a weak cluster is almost white
    if not is_mni152:
        _draw_outline(display, voxel_map.space.create_image(np.ones_like(is_significant)))


def _draw_slices(axes: Axes, voxel_map: VoxelMap, template: Image, position_mm: np.ndarray, limit: float) -> None:
    """Draw three planes through `position_mm`. Significant voxels are opaque and outlined, and the rest are faint."""
    is_significant = voxel_map.pattern.is_significant
    display = plot_stat_map(
        _convert_to_nifti(voxel_map.unthresholded),
        _convert_to_nifti(template),
        cut_coords=position_mm,
        transparency=NON_SIGNIFICANT_OPACITY,
        axes=axes,
        cmap=COLOUR_MAP,
        vmin=-limit,
        vmax=limit,
        colorbar=False,
        black_bg=False,
        draw_cross=False,
        annotate=False,
    )
    display.annotate(size=9)
    if is_significant.any():
        significant_image = _convert_to_nifti(voxel_map.thresholded)
        display.add_overlay(significant_image, threshold=0, cmap=COLOUR_MAP, vmin=-limit, vmax=limit)
        _draw_outline(display, voxel_map.space.create_image(is_significant))


def _draw_outline(display: BaseSlicer, mask: Image) -> None:
    """Draw the edge of `mask` in each view of `display`."""
    display.add_contours(_convert_to_nifti(mask), levels=[0.5], colors="k", linewidths=0.4)


def _convert_to_nifti(image: Image) -> nib.Nifti1Image:
    """Wrap `image` for nilearn."""
    return nib.Nifti1Image(hardware.to_numpy(image.data), image.affine)
