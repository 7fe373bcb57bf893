"""Simulate how another scanner would have imaged a raw scan.

The simulation is seeded, and uses no labels. Its ranges are those of T1 protocols, and of the datasets that are
published from them. Each change takes an image, a strength in [0, 1] and a random generator.
"""

from collections.abc import Callable

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy.special import ndtr

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import FWHM_PER_SIGMA
from brainsweep.preprocess.source import MASK_CHANGE, SimulatedScanner
from brainsweep.utils import hardware
from brainsweep.utils.separable import (
    apply_along_axes,
    apply_gaussian_blur,
    build_bspline_matrix,
    build_gaussian_matrix,
    build_interpolation_matrix,
)

MAX_VOXEL_SIZE_MM = 4.0
MAX_SLICE_THICKNESS_MM = 5.0
MAX_BLUR_FWHM_MM = 3.0  # of a reconstruction filter, or of slight motion
MAX_GAMMA = 1.6  # moves grey matter from 0.65 of white matter's intensity to between 0.5 and 0.76
MAX_CONTRAST_BEND = 0.08  # the amplitude of the sine that is added to the curve, relative to white matter
MAX_SHADING_SD = 0.15  # the standard deviation of the logarithm of the bias field
MAX_NOISE_SD = 0.05  # relative to white matter: a signal-to-noise ratio of 20
MAX_MASK_SHIFT_MM = 1.0
MAX_AVERAGING_WIDTH = 1.6  # relative to the new voxel size: some resamplers smooth by that much first


def simulate_scanner(image: Image, scanner: SimulatedScanner) -> Image:
    """Apply the changes of a simulated scanner to a scan.

    Parameters
    ----------
    image
        A raw scan, which is not modified. If it has negative values, it is first shifted so that its minimum is 0.
    scanner
        The changes and their seed.

    Returns
    -------
    Image
        The simulated scan, in the same world coordinates. It may have larger voxels.
    """
    rng = np.random.default_rng(scanner.seed)
    image = image.with_data(image.data - image.data.amin().clamp(max=0))
    for change, strength in scanner.strengths.items():
        if change in IMAGE_CHANGES:
            image = IMAGE_CHANGES[change](image, strength, rng)
    return image


def perturb_brain_mask(brain_mask: Image, scanner: SimulatedScanner) -> Image:
    """Erode or dilate a brain mask slightly, as if another tool had extracted the brain.

    Parameters
    ----------
    brain_mask
        A boolean mask.
    scanner
        An even seed erodes the mask, and an odd seed dilates it.

    Returns
    -------
    Image
        The mask with its surface moved by at most `MAX_MASK_SHIFT_MM`, or unchanged if `scanner` has no mask change.
    """
    strength = scanner.strengths.get(MASK_CHANGE)
    if not strength:
        return brain_mask
    inward_shift_mm = strength * MAX_MASK_SHIFT_MM * (-1) ** scanner.seed
    sigma_mm = 2 * MAX_MASK_SHIFT_MM
    blurred_mask = apply_gaussian_blur(brain_mask.data, sigma_mm / brain_mask.spacing)
    return brain_mask.with_data(blurred_mask > ndtr(inward_shift_mm / sigma_mm))


def _change_contrast(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Apply a monotonic curve: a power, plus a sine that changes the gap between fluid and grey matter."""
    white_matter_intensity = _estimate_white_matter_intensity(image)
    exponent = MAX_GAMMA ** (strength * rng.choice([-1, 1]))
    bend = strength * rng.uniform(-MAX_CONTRAST_BEND, MAX_CONTRAST_BEND)
    relative_intensities = (image.data / white_matter_intensity).pow_(exponent)
    relative_intensities.add_(torch.sin(2 * np.pi * relative_intensities.clamp(max=1)), alpha=bend)
    return image.with_data(relative_intensities.mul_(white_matter_intensity))


def _add_shading(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Multiply the image by a smooth random bias field."""
    bases = [hardware.to_tensor(build_bspline_matrix(np.linspace(0, 1, size), 2)) for size in image.shape]
    log_field = apply_along_axes(hardware.to_tensor(rng.normal(size=(5, 5, 5))), bases)
    log_field.mul_(strength * MAX_SHADING_SD / log_field.std())
    return image.with_data(log_field.exp_().mul_(image.data))


def _change_sharpness(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Blur the image, or sharpen it by the same amount, with equal probability."""
    blur_weight = strength * float(rng.choice([-1, 1]))
    sigma_mm = MAX_BLUR_FWHM_MM / FWHM_PER_SIGMA
    blurred = apply_gaussian_blur(image.data, sigma_mm / image.spacing)
    return image.with_data(image.data.lerp(blurred, blur_weight).clamp_(min=0))


def _reduce_resolution(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Enlarge the voxels along two random axes, or along all three, with equal probability."""
    is_enlarged_axis = np.arange(3) != rng.integers(6)
    spacing = image.spacing + strength * (MAX_VOXEL_SIZE_MM - image.spacing) * is_enlarged_axis
    return _downsample_image(image, spacing, rng)


def _thicken_slices(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Enlarge the voxels along one random axis."""
    is_slice_axis = np.arange(3) == rng.integers(3)
    spacing = image.spacing + strength * (MAX_SLICE_THICKNESS_MM - image.spacing) * is_slice_axis
    return _downsample_image(image, spacing, rng)


def _add_noise(image: Image, strength: float, rng: np.random.Generator) -> Image:
    """Add Rician noise, as a magnitude image has. Voxels that are 0, such as masked air, stay 0."""
    noise = hardware.to_tensor(rng.standard_normal((2, *image.shape), np.float32))
    real_noise, imaginary_noise = noise.mul_(strength * MAX_NOISE_SD * _estimate_white_matter_intensity(image))
    return image.with_data(torch.hypot(image.data + real_noise, imaginary_noise).mul_(image.data > 0))


def _downsample_image(image: Image, spacing: np.ndarray, rng: np.random.Generator) -> Image:
    """Resample the image to voxels of `spacing` mm, with a random offset and a random amount of averaging.

    A scanner averages over each voxel, whereas a resampled dataset may have had no smoothing, or more. An axis whose
    voxels are already at least `spacing` mm keeps its voxel size.
    """
    steps = np.maximum(spacing / image.spacing, 1)
    averaging_width = rng.uniform(0, MAX_AVERAGING_WIDTH)
    offsets = rng.random(3) * (steps - 1)
    matrices = []
    for size, offset, step in zip(image.data.shape, offsets, steps, strict=True):
        sample_indices = np.arange(min(offset, size - 1), size - 0.5, step)
        sigma = averaging_width * float(np.sqrt(step**2 - 1)) / FWHM_PER_SIGMA
        matrix = build_interpolation_matrix(size, sample_indices) @ build_gaussian_matrix(size, sigma)
        matrices.append(hardware.to_tensor(matrix))
    return Image(apply_along_axes(image.data, matrices), image.affine @ from_matvec(np.diag(steps), offsets))


def _estimate_white_matter_intensity(image: Image) -> float:
    """Estimate the intensity of white matter in a T1 scan. Return 1 if the estimate is 0."""
    values = hardware.to_numpy(image.data[::2, ::2, ::2])
    return float(np.quantile(values[values >= values.mean()], 0.85)) or 1.0


# The implementation of each of `source.SCANNER_CHANGES`.
IMAGE_CHANGES: dict[str, Callable[[Image, float, np.random.Generator], Image]] = {
    "contrast": _change_contrast,
    "shading": _add_shading,
    "sharpness": _change_sharpness,
    "resolution": _reduce_resolution,
    "thickness": _thicken_slices,
    "noise": _add_noise,
}
