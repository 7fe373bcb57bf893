"""Draw a scan's regions over it, for visual quality control."""

import colorsys
from io import BytesIO

import numpy as np
import PIL.Image

from brainsweep.config.regions import CEREBELLAR_WHITE_MATTER, CEREBRAL_WHITE_MATTER, REGION_LABELS
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.utils import hardware
from brainsweep.utils.separable import compute_bounding_box

PANEL_SIDE_MM = 200
PIXELS_PER_MM = 2
LABEL_OPACITY = 0.45
GOLDEN_FRACTION = 0.618  # a step in hue that keeps consecutive regions far apart
WHITE_MATTER_COLOUR = (235, 235, 235)
# The axis of each slice, and the region through whose centre it passes.
SLICES = ((0, "Left-Hippocampus"), (1, "Left-Hippocampus"), (2, "Left-Caudate"))

type Colour = tuple[int, ...]


def get_region_colours() -> dict[str, Colour]:
    """Return the red, green and blue of each region, from 0 to 255."""
    colours: dict[str, Colour] = {}
    for index, name in enumerate(REGION_LABELS):
        fractions = colorsys.hsv_to_rgb(index * GOLDEN_FRACTION % 1, 0.85, 1.0)
        colours[name] = tuple(round(255 * fraction) for fraction in fractions)
    return colours | dict.fromkeys([*CEREBRAL_WHITE_MATTER, *CEREBELLAR_WHITE_MATTER], WHITE_MATTER_COLOUR)


def render_regions(scan: Image, labels: Image) -> bytes:
    """Render a sagittal, a coronal and an axial slice: plain in the first row, and with the regions in the second.

    The subject's left is on the left. The slices pass through the left hippocampus and the ventricles.

    Parameters
    ----------
    scan
        The scan, on any grid.
    labels
        The values of `REGION_LABELS` on voxels of 1 mm, in the scan's world coordinates. They are not all 0.

    Returns
    -------
    bytes
        A JPEG file.
    """
    labels = labels.reorient()
    label_values = hardware.to_numpy(labels.data).astype(np.int16)
    intensities = hardware.to_numpy(SamplingGrid.from_image(labels).resample(scan.reorient()).data)
    low = min(0, intensities.min())
    high = low + 1.15 * (np.quantile(intensities[label_values > 0], 0.99) - low)

    palette = np.zeros((max(REGION_LABELS.values()) + 1, 3))
    palette[list(REGION_LABELS.values())] = list(get_region_colours().values())
    brain_centre = np.array([(axis.start + axis.stop) // 2 for axis in compute_bounding_box(labels.data > 0)])

    columns = []
    for axis, region_name in SLICES:
        region_indices = np.nonzero(label_values == REGION_LABELS[region_name])[axis]
        slice_index = round(region_indices.mean()) if region_indices.size else brain_centre[axis]
        centre = np.delete(brain_centre, axis)
        grey = _crop_to_panel((intensities.take(slice_index, axis) - low) / (high - low), centre)
        plane_labels = _crop_to_panel(label_values.take(slice_index, axis), centre)
        plain = np.repeat(255 * grey.clip(0, 1)[..., None], 3, axis=2)
        opacity = LABEL_OPACITY * (plane_labels[..., None] > 0)
        columns.append(np.vstack([plain, (1 - opacity) * plain + opacity * palette[plane_labels]]))

    pixels = np.hstack(columns).astype(np.uint8).repeat(PIXELS_PER_MM, axis=0).repeat(PIXELS_PER_MM, axis=1)
    buffer = BytesIO()
    PIL.Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _crop_to_panel(plane: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Cut a square of `PANEL_SIDE_MM` voxels around the index `centre`, padded with 0, and rotate it upright."""
    padded = np.pad(plane, PANEL_SIDE_MM // 2)
    return np.rot90(padded[centre[0] : centre[0] + PANEL_SIDE_MM, centre[1] : centre[1] + PANEL_SIDE_MM])
