"""Generate synthetic heads from the template, for the demo and the tests. They show no real person's anatomy."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from brainsweep.preprocess.steps import n4
from brainsweep.preprocess.template import load_template
from brainsweep.utils import hardware

SPACING_MM = 2.0
SHAPE = (96, 116, 112)
ORIGIN_MM = (-95, -128, -120)
LESION_RADIUS_RANGE_MM = (8, 18)

# Intensities, on a scale on which white matter is about 0.9.
FLUID_INTENSITY = 0.15
SKULL_INTENSITY = 0.08
SCALP_INTENSITY = 0.85
MUSCLE_INTENSITY = 0.45
# The intensity of the layers around the brain, by their distance from it in mm. It is interpolated linearly.
INTENSITY_BY_DISTANCE = {
    1: FLUID_INTENSITY,
    2: FLUID_INTENSITY,
    4: SKULL_INTENSITY,
    7: SKULL_INTENSITY,
    9: SCALP_INTENSITY,
    13: SCALP_INTENSITY,
    15: 0,
}


class _BaseAnatomy(NamedTuple):
    """The arrays that all synthetic heads share, on one grid in template space."""

    brain: Image  # the template, scaled to a maximum of 1
    brain_distance: np.ndarray  # mm from the brain; 0 inside it
    ventricle_distance: np.ndarray  # mm from the ventricles; 0 inside them
    coordinates: list[np.ndarray]  # x, y and z in mm, each broadcastable to the grid


def make_head(age: float, is_patient: bool, seed: int) -> tuple[Image, np.ndarray]:
    """Generate a T1 scan of a head, with a random shape, pose, voxel order, bias field and noise.

    Parameters
    ----------
    age
        The age in years, which widens the ventricles and the sulci.
    is_patient
        Whether the deep white matter is darkened on both sides.
    seed
        The seed of every random draw.

    Returns
    -------
    scan : Image
        Integer intensities on voxels of `SPACING_MM`, whose shape is a permutation of `SHAPE`.
    template_to_scan : ndarray of shape (4, 4)
        The true affine alignment, from template mm to the scan's mm.
    """
    rng = np.random.default_rng(seed)
    brain_age = age + rng.normal(0, 4)
    disease_severity = rng.normal(1.0 if is_patient else 0.0, 0.2)
    anatomy = _render_anatomy(brain_age, disease_severity)

    rotation = Rotation.from_rotvec(rng.normal(0, 6, 3), degrees=True).as_matrix()
    scales = rng.normal(0.91, 0.02, 3)
    translation = rng.normal(0, 4, 3)
    template_to_scan = from_matvec(rotation * scales, translation)

    affine = from_matvec(SPACING_MM * np.eye(3), ORIGIN_MM)
    field_of_view = np.stack([affine[:3, 3], affine[:3, 3] + SPACING_MM * np.array(SHAPE)])
    warp = BSplineWarp(hardware.to_tensor(rng.normal(0, 2, (3, 11, 11, 11))), field_of_view)
    signal = SamplingGrid(SHAPE, affine, np.linalg.inv(template_to_scan), warp).resample(anatomy).data

    bias_lattice = ndimage.gaussian_filter(rng.normal(size=(n4.SPAN_COUNTS[-1] + 3,) * 3), 2)
    log_bias_field = n4.evaluate_log_field(hardware.to_tensor(0.1 * bias_lattice / bias_lattice.std()), np.array(SHAPE))
    signal = signal * log_bias_field.exp()

    real_noise, imaginary_noise = hardware.to_tensor(rng.normal(0, 0.02, (2, *SHAPE)))
    gain = rng.uniform(400, 1000)
    scan = Image((gain * torch.hypot(signal + real_noise, imaginary_noise)).round(), affine)

    orientation = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    return scan.reorient(orientation), template_to_scan


def add_lesions(scan: Image, template_to_scan: np.ndarray, seed: int) -> tuple[Image, Image]:
    """Add one to three bright, irregular lesions deep in the brain of a scan.

    Parameters
    ----------
    scan
        A real or a synthetic scan, which is not modified.
    template_to_scan : ndarray of shape (4, 4)
        Maps template mm to the scan's mm.
    seed
        The seed of every random draw.

    Returns
    -------
    scan : Image
        The scan with the lesions.
    mask : Image
        The boolean mask of the lesions, on the same voxels.
    """
    rng = np.random.default_rng([seed, 1])
    positions = scan.compute_voxel_positions()
    surface_noise = ndimage.gaussian_filter(rng.normal(size=scan.data.shape), 5 / scan.spacing)
    depth_mm = np.full(scan.data.shape, -np.inf)  # below the nearest lesion's surface; negative outside
    for _ in range(rng.integers(1, 4)):
        centre = apply_affine(template_to_scan, rng.uniform([-40, -60, 5], [40, 25, 40]))
        axis_scales = rng.uniform(0.8, 1.25, 3)
        distances = np.linalg.norm((positions - centre) * axis_scales, axis=-1)
        radii = rng.uniform(*LESION_RADIUS_RANGE_MM) + 1.5 * surface_noise / surface_noise.std()
        depth_mm = np.maximum(depth_mm, radii - distances)

    tissue_intensity = float(scan.data[hardware.to_tensor(depth_mm) > -15].quantile(0.75))
    lesion_fraction = hardware.to_tensor(np.clip(0.5 + depth_mm / 4, 0, 1))
    # A fifth of the anatomy's contrast remains inside a lesion.
    lesion_intensities = tissue_intensity * rng.uniform(1.3, 1.6) + 0.2 * (scan.data - tissue_intensity)
    voxels = torch.lerp(scan.data, lesion_intensities, lesion_fraction)
    return scan.with_data(voxels), scan.with_data(lesion_fraction > 0.5)


def _render_anatomy(age: float, disease_severity: float) -> Image:
    """Render a noise-free head in template space. `disease_severity` is about 0 for a control and 1 for a patient."""
    base = _load_base_anatomy()
    brain = _render_brain(base, age, disease_severity)
    head = np.where(base.brain_distance > 0, _render_outer_tissues(base), np.maximum(brain, FLUID_INTENSITY))
    return base.brain.with_data(hardware.to_tensor(head))


def _render_brain(base: _BaseAnatomy, age: float, disease_severity: float) -> np.ndarray:
    """Return the brain's intensities, with the sulci and ventricles widened by age and white matter darkened."""
    x, y, z = base.coordinates
    atrophy = np.clip((age - 20) / 60, -0.2, 1.2)
    intensities = hardware.to_numpy(base.brain.data)

    sulcus_weight = np.clip((0.75 - intensities) / 0.2, 0, 1)
    intensities = intensities * (1 - 0.35 * atrophy * sulcus_weight)

    ventricle_fraction = np.clip((1 + 5 * atrophy - base.ventricle_distance) / SPACING_MM, 0, 1)
    intensities += (FLUID_INTENSITY - intensities) * ventricle_fraction

    squared_focus_distance = (np.abs(x) - 32) ** 2 + (y + 15) ** 2 / 4 + (z - 32) ** 2
    intensities *= 1 - 0.6 * disease_severity * np.exp(-squared_focus_distance / (2 * 11**2))
    return intensities


def _render_outer_tissues(base: _BaseAnatomy) -> np.ndarray:
    """Return the intensities of the fluid, the skull, the scalp, the neck and the face."""
    x, y, z = base.coordinates
    layers = np.interp(base.brain_distance, list(INTENSITY_BY_DISTANCE), list(INTENSITY_BY_DISTANCE.values()))
    is_neck = (np.hypot(x / 55, (y + 25) / 60) < 1) & (z < -30)
    is_face = (x / 60) ** 2 + ((y - 35) / 45) ** 2 + ((z + 65) / 50) ** 2 < 1
    is_muscle = (is_neck | is_face) & (base.brain_distance > 7)
    return np.where(is_muscle, np.maximum(layers, MUSCLE_INTENSITY), layers)


@cache
def _load_base_anatomy() -> _BaseAnatomy:
    """Resample the template, and compute the distances from its brain and from its ventricles."""
    template = load_template()
    grid = template.create_bounding_grid(SPACING_MM, margin=50.0)
    brain = grid.resample(template.image.with_data(template.image.data / template.image.data.amax()))
    is_brain = hardware.to_numpy(grid.resample_mask(template.mask).data)
    x, y, z = np.meshgrid(*grid.axis_coordinates, indexing="ij", sparse=True)

    is_deep = ndimage.distance_transform_edt(is_brain, SPACING_MM) > 22
    is_dark = hardware.to_numpy(brain.data) < 0.35
    is_ventricle = is_deep & is_dark & (z > 5) & (np.abs(x) > 2) & (np.abs(x) < 30)
    return _BaseAnatomy(
        brain,
        brain_distance=ndimage.distance_transform_edt(~is_brain, SPACING_MM),
        ventricle_distance=ndimage.distance_transform_edt(~is_ventricle, SPACING_MM),
        coordinates=[x, y, z],
    )
