"""Render slices of volumes as bitmaps. Each function returns a data URI, which the page embeds."""

from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
import PIL.Image
from scipy import ndimage

from brainsweep.preprocess.image import Image
from brainsweep.report.figures import encode_data_uri
from brainsweep.utils import hardware

PANEL_PIXELS = 192
SLICE_POSITION = 0.54  # of each side: just off the midline, and through the ventricles

Colour = tuple[int, int, int]
RED = (255, 80, 60)
BLUE = (60, 220, 255)


def render_volume(volume: Image, outline: np.ndarray | None = None) -> str:
    """Render a sagittal, a coronal and an axial slice, with the subject's left on the left.

    Parameters
    ----------
    volume
        In any orientation.
    outline : ndarray of shape (x, y, z), optional
        A mask on the volume's grid in RAS order, whose edge is drawn in red.

    Returns
    -------
    str
        A JPEG's data URI.
    """
    volume = volume.reorient()
    slice_indices = [round(SLICE_POSITION * side) for side in volume.shape]
    return _render_planes(volume, slice_indices, {} if outline is None else {RED: outline})


def render_segmentation(scan: Image, true_mask: Image, predicted_mask: Image) -> str:
    """Render the three planes that hold most of the true mask, or else of the predicted one.

    Parameters
    ----------
    scan
        The background, in RAS order.
    true_mask, predicted_mask
        On the scan's grid. Their edges are drawn in blue and in red.

    Returns
    -------
    str
        A JPEG's data URI.
    """
    outlines = {BLUE: hardware.to_numpy(true_mask.data), RED: hardware.to_numpy(predicted_mask.data)}
    foreground = hardware.to_numpy(scan.data > scan.data.mean())
    region = next((mask for mask in outlines.values() if mask.any()), foreground)
    slice_indices = [int(np.moveaxis(region, axis, 0).sum(axis=(1, 2)).argmax()) for axis in range(3)]
    return _render_planes(scan, slice_indices, outlines)


def render_slices(slices: np.ndarray) -> str:
    """Render axial `slices` (slice_count, x, y) side by side, all on the first one's intensity scale."""
    low = slices[0].min()
    intensity_range = max(slices[0].max() - low, 1e-12)
    return _encode_jpeg([_convert_to_uint8(_fit_to_panel((plane - low) / intensity_range)) for plane in slices])


def _render_planes(volume: Image, slice_indices: Sequence[int], outlines: Mapping[Colour, np.ndarray]) -> str:
    """Render one slice along each axis, to a common physical scale, with the edge of each mask in its colour."""
    voxels = hardware.to_numpy(volume.data)
    extents_mm = volume.shape * volume.spacing
    low = voxels.min()
    high = np.quantile(voxels[voxels > low], 0.995) if (voxels > low).any() else low + 1

    panels = []
    for axis, index in enumerate(slice_indices):
        fill_fractions = np.delete(extents_mm, axis)[::-1] / extents_mm.max()
        grey = _fit_to_panel((voxels.take(index, axis) - low) / (high - low), fill_fractions)
        panel = np.repeat(_convert_to_uint8(grey)[..., None], 3, axis=2)
        for colour, mask in outlines.items():
            is_inside = _fit_to_panel(mask.take(index, axis), fill_fractions) > 0.5
            panel[is_inside & ~ndimage.binary_erosion(is_inside)] = colour
        panels.append(panel)
    return _encode_jpeg(panels)


def _fit_to_panel(plane: np.ndarray, fill_fractions: np.ndarray | float = 1.0) -> np.ndarray:
    """Rotate a slice upright, resize it, and centre it in a square of `PANEL_PIXELS` pixels.

    `fill_fractions` are the fractions of the panel's height and width that the slice is resized to. The rest is zero.
    """
    upright = np.rot90(plane).astype(np.float32)
    zoomed = ndimage.zoom(upright, PANEL_PIXELS * fill_fractions / np.array(upright.shape), order=1)
    return np.pad(zoomed, [((PANEL_PIXELS - side) // 2, (PANEL_PIXELS - side + 1) // 2) for side in zoomed.shape])


def _convert_to_uint8(intensities: np.ndarray) -> np.ndarray:
    """Clip intensities to [0, 1], and scale them to uint8."""
    return (255 * intensities.clip(0, 1)).astype(np.uint8)


def _encode_jpeg(panels: list[np.ndarray]) -> str:
    """Join the panels from left to right, and encode them as a JPEG's data URI."""
    buffer = BytesIO()
    PIL.Image.fromarray(np.hstack(panels)).save(buffer, "JPEG", quality=88, subsampling=0)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")
