"""Identify the contrast of a raw scan from its voxels: T1, T2, FLAIR or CT.

An MRI scan is aligned to the template, and the intensities of its tissues are compared. Only their order is used, which
does not depend on the scanner, the resolution or the presence of the skull:

========  ==========================  =========================
Contrast  Cortex, to white matter     Ventricles, to the cortex
========  ==========================  =========================
T1        darker                      darker
T2        brighter                    brighter
FLAIR     brighter, or as bright      darker
========  ==========================  =========================

A CT scan is identified by its Hounsfield units.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from brainsweep.preprocess.assets import locate_mni152
from brainsweep.preprocess.foreground import compute_head_mask
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.qc.contrast_names import CT, FLAIR, MAX_CONTRAST_VOXEL_MM, T1, T2
from brainsweep.preprocess.qc.flags import METRIC_LIMITS
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.steps.alignment import align_to_target
from brainsweep.preprocess.steps.intensity_repair import repair_intensities
from brainsweep.preprocess.template import coarsen_template, load_template
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError

GRID_SPACING_MM = 2.0
SHADING_SIGMA_MM = 16.0  # slower changes of intensity are taken for a bias field
MIN_VISIBLE_FRACTION = 0.3  # of the white matter, and of the cortex

# T1 lies beyond the first two limits, and T2 and FLAIR beyond the last two. A scan in between is not identified.
MIN_T1_CORRELATION = 0.3
MAX_T1_BRIGHT_FRACTION = 0.25
MAX_INVERTED_CORRELATION = 0.24
MIN_INVERTED_BRIGHT_FRACTION = 0.35

AIR_RANGE_HU = (-1100, -900)
BRAIN_RANGE_HU = (10, 90)
MIN_TISSUE_HU = -500
MIN_AIR_FRACTION = 0.05  # of all voxels
MIN_BRAIN_FRACTION = 0.25  # of the voxels above `MIN_TISSUE_HU`


class TissueContrast(NamedTuple):
    """How the intensities of an aligned scan's tissues compare, once its shading is removed.

    Attributes
    ----------
    white_matter_correlation
        The correlation of the intensity with the template's probability of white rather than grey matter.
    bright_cortex_fraction
        The fraction of the cortex that is brighter than the median of the white matter.
    has_bright_ventricles
        Whether the upper quartile of the ventricles is above that of the cortex.
    """

    white_matter_correlation: float
    bright_cortex_fraction: float
    has_bright_ventricles: bool

    @property
    def name(self) -> str | None:
        """`T1`, `T2` or `FLAIR`, or None if the measures are ambiguous."""
        correlation = self.white_matter_correlation
        if correlation >= MIN_T1_CORRELATION and self.bright_cortex_fraction <= MAX_T1_BRIGHT_FRACTION:
            return T1
        if correlation <= MAX_INVERTED_CORRELATION and self.bright_cortex_fraction >= MIN_INVERTED_BRIGHT_FRACTION:
            return T2 if self.has_bright_ventricles else FLAIR
        return None


class _TissueAtlas(NamedTuple):
    """The template's tissues, as arrays on `grid`. All but `white_minus_grey` are boolean masks."""

    grid: SamplingGrid
    interior: np.ndarray
    parenchyma: np.ndarray
    white_matter: np.ndarray
    cortex: np.ndarray
    ventricles: np.ndarray
    white_minus_grey: np.ndarray


def identify_contrast(scan: Image) -> str | None:
    """Identify the contrast of a raw scan.

    Parameters
    ----------
    scan
        The result of `read_scan`, with or without the skull.

    Returns
    -------
    str or None
        `T1`, `T2`, `FLAIR` or `CT`. None if the scan is too coarse, cannot be aligned, or is ambiguous.
    """
    if _has_hounsfield_units(scan):
        return CT
    if scan.spacing.min() > MAX_CONTRAST_VOXEL_MM:
        return None
    try:
        scan, _ = repair_intensities(scan.reorient())
        return _identify_mri_contrast(scan)
    except (ScanError, ValueError, IndexError, ArithmeticError):
        return None  # the numerical code raises these for an image that is unlike any head


def read_contrast(path: Path, series: str = "") -> str | None:
    """Read a scan, and return the result of `identify_contrast`. A scan that cannot be read gives None."""
    try:
        scan = read_scan(path, series).image
    except ScanError:
        return None
    return identify_contrast(scan)


def list_contrast_flags(scan: Image, expected_contrast: str = T1) -> list[str]:
    """Return a quality control flag if the raw `scan` is identified as another contrast than `expected_contrast`."""
    contrast = identify_contrast(scan)
    if contrast in (None, expected_contrast):
        return []
    return [f"it has the contrast of a {contrast} scan, not of a {expected_contrast} scan"]


def measure_tissue_contrast(scan: Image, to_scan: np.ndarray) -> TissueContrast | None:
    """Compare the intensities of a scan's tissues.

    Parameters
    ----------
    scan
        An MRI scan.
    to_scan : ndarray of shape (4, 4)
        Maps the template's mm to the scan's mm.

    Returns
    -------
    TissueContrast or None
        None if too little of the brain is visible, or its intensity is constant.
    """
    atlas = _load_tissue_atlas()
    volume = hardware.to_numpy(SamplingGrid(atlas.grid.shape, atlas.grid.affine, to_scan).resample(scan).data)
    is_visible = volume != 0  # zero is outside the field of view, or was erased
    if min(is_visible[atlas.white_matter].mean(), is_visible[atlas.cortex].mean()) < MIN_VISIBLE_FRACTION:
        return None
    parenchyma = atlas.parenchyma & is_visible
    if np.ptp(volume[parenchyma]) == 0:
        return None

    weights = (atlas.interior & is_visible).astype(np.float32)
    sigma = SHADING_SIGMA_MM / GRID_SPACING_MM
    shading = ndimage.gaussian_filter(volume * weights, sigma) / ndimage.gaussian_filter(weights, sigma).clip(min=1e-6)
    detail = volume - shading

    cortex = detail[atlas.cortex & is_visible]
    return TissueContrast(
        white_matter_correlation=float(np.corrcoef(detail[parenchyma], atlas.white_minus_grey[parenchyma])[0, 1]),
        bright_cortex_fraction=float(np.mean(cortex > np.median(detail[atlas.white_matter & is_visible]))),
        has_bright_ventricles=bool(np.quantile(detail[atlas.ventricles], 0.75) > np.quantile(cortex, 0.75)),
    )


def _identify_mri_contrast(scan: Image) -> str | None:
    """Identify the contrast of an MRI scan in RAS order."""

    def identify_under(to_scan: np.ndarray) -> str | None:
        """Return the contrast that the scan has under the alignment `to_scan`."""
        tissue_contrast = measure_tissue_contrast(scan, to_scan)
        return tissue_contrast.name if tissue_contrast else None

    head_mask = scan.with_data(compute_head_mask(scan))
    target = load_template(None).target
    # A wrong alignment mixes the tissues, which can resemble FLAIR but not T1. So only T1 needs no verified alignment.
    if identify_under(align_to_target(scan, head_mask, target, retry=False).to_scan) == T1:
        return T1
    alignment = align_to_target(scan, head_mask, target)
    is_aligned = alignment.correlation >= METRIC_LIMITS["template_correlation"].minimum
    return identify_under(alignment.to_scan) if is_aligned else None


def _has_hounsfield_units(scan: Image) -> bool:
    """Return whether the scan's intensities cluster where those of air and of brain tissue do in a CT scan."""
    values = hardware.to_numpy(scan.data[::3, ::3, ::3])
    air_count = np.count_nonzero((values >= AIR_RANGE_HU[0]) & (values <= AIR_RANGE_HU[1]))
    brain_count = np.count_nonzero((values >= BRAIN_RANGE_HU[0]) & (values <= BRAIN_RANGE_HU[1]))
    tissue_count = np.count_nonzero(values > MIN_TISSUE_HU)
    return bool(air_count > MIN_AIR_FRACTION * values.size and brain_count > MIN_BRAIN_FRACTION * tissue_count)


@cache
def _load_tissue_atlas() -> _TissueAtlas:
    """Derive the tissue masks from the default template's probability maps."""
    template = coarsen_template(load_template(None), GRID_SPACING_MM)

    def load_probabilities(tissue: str) -> np.ndarray:
        """Resample the probability map of `tissue` onto the grid."""
        probabilities = hardware.to_numpy(template.grid.resample(read_scan(locate_mni152(tissue)).image).data)
        return probabilities / probabilities.max()

    grey = load_probabilities("gm")
    white = load_probabilities("wm")
    depth_mm = ndimage.distance_transform_edt(hardware.to_numpy(template.brain_fraction) > 0.5, GRID_SPACING_MM)
    interior = depth_mm > 4  # the brain's outline is the same in every contrast
    # The cerebellum and the brain stem are left out of the two tissues, since a scan's field of view often misses them.
    height_mm = template.grid.axis_coordinates[2]
    return _TissueAtlas(
        grid=template.grid,
        interior=interior,
        parenchyma=interior & (grey + white > 0.9),
        white_matter=(white > 0.9) & (height_mm > -10),
        cortex=interior & (grey > 0.7) & (height_mm > -20),
        ventricles=(grey + white < 0.15) & (depth_mm > 20) & (height_mm > 5) & (height_mm < 35),
        white_minus_grey=white - grey,
    )
