"""Estimate and remove a bias field with N4 (Tustison et al. 2010), at antspyx's default settings.

On a regular grid, ITK's scattered-data B-spline fit separates by axis, so an iteration is a few small matrix products.
A field is represented by the cubic B-spline control lattice of its logarithm, which spans the whole image.
"""

import numpy as np
import torch
import torch.nn.functional as F

from brainsweep.preprocess.image import Image
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_along_axes, build_bspline_matrix, build_bspline_refinement_matrix

SHRINK_FACTOR = 4
SPAN_COUNTS = (1, 2, 4, 8)  # B-spline spans along each axis, at each fitting level
ITERATIONS_PER_LEVEL = 50
BIAS_FWHM = 0.15  # of the blur that a bias field causes in the histogram of log intensities
WIENER_NOISE = 0.01

BIN_COUNT = 200
PADDED_BIN_COUNT = 512  # the length of the FFTs
FFT_LAGS = np.fft.fftfreq(PADDED_BIN_COUNT, 1 / PADDED_BIN_COUNT)
# The position of each padded bin. The padding extends the histogram on both sides.
PADDED_BIN_POSITIONS = np.roll(FFT_LAGS, BIN_COUNT // 2) + BIN_COUNT // 2
# The voxels in one sub-bin are treated as equal, so that they need only be counted and looked up.
SUB_BIN_COUNT = 128
SUB_BIN_FRACTIONS = np.arange(SUB_BIN_COUNT) / SUB_BIN_COUNT


def estimate_bias(image: Image) -> torch.Tensor:
    """Estimate the multiplicative bias field of a scan.

    Parameters
    ----------
    image
        A raw scan. No mask is used.

    Returns
    -------
    Tensor of shape (11, 11, 11)
        The control lattice of the field's logarithm, with `SPAN_COUNTS[-1]` spans along each axis.
    """
    log_image = _shrink_volume(rescale_to_positive(image).data).log()
    log_field = torch.zeros_like(log_image)
    lattice = log_image.new_zeros((SPAN_COUNTS[0] + 3,) * 3)
    for span_count in SPAN_COUNTS:
        if span_count > SPAN_COUNTS[0]:
            refinement_matrix = hardware.to_tensor(build_bspline_refinement_matrix(span_count // 2))
            lattice = apply_along_axes(lattice, [refinement_matrix] * 3)
        bases = [build_bspline_matrix(np.linspace(0, 1, size), span_count) for size in log_image.shape]
        fitting_matrices = [hardware.to_tensor(_build_fitting_matrix(basis)) for basis in bases]
        evaluation_matrices = [hardware.to_tensor(basis) for basis in bases]
        for _ in range(ITERATIONS_PER_LEVEL):
            corrected = log_image - log_field
            residual_field = corrected - _sharpen_histogram(corrected)
            lattice = lattice + apply_along_axes(residual_field, fitting_matrices)
            log_field = apply_along_axes(lattice, evaluation_matrices)
    return lattice


def remove_bias_field(image: Image, lattice: torch.Tensor) -> Image:
    """Divide an image by a bias field, after subtracting its background if that is negative.

    Parameters
    ----------
    image
        A raw scan, which is not modified.
    lattice
        The result of `estimate_bias`.

    Returns
    -------
    Image
        The corrected scan.
    """
    zero_level = _estimate_zero_level(image)
    inverse_field = evaluate_log_field(-lattice, image.shape).exp_()
    return image.with_data(inverse_field.mul_(image.data - zero_level))


def evaluate_log_field(lattice: torch.Tensor, shape: np.ndarray) -> torch.Tensor:
    """Evaluate the log bias field with the control points `lattice` at every voxel of an image of `shape`."""
    return apply_along_axes(lattice, [hardware.to_tensor(basis) for basis in build_field_bases(shape)])


def build_field_bases(shape: np.ndarray) -> list[np.ndarray]:
    """Build, for each axis of an image of `shape`, the (voxels, control points) matrix that evaluates a lattice."""
    return [build_bspline_matrix(np.linspace(0, 1, size), SPAN_COUNTS[-1]) for size in shape]


def rescale_to_positive(image: Image) -> Image:
    """Express the intensities in units of their smallest positive value, and clip them below at 1.

    ITK takes the logarithm of zero to be 0. This gives the same result on a scanner's integers, and makes the field
    independent of the file's slope and robust to negative values. A negative background is subtracted first, and
    values up to 2⁻¹⁶ of the maximum do not count as positive.
    """
    data = image.data - _estimate_zero_level(image)
    smallest_value = F.threshold(data, float(data.amax()) / 2**16, torch.inf).amin()
    return image.with_data(data.div_(smallest_value).clamp_(min=1))


def _estimate_zero_level(image: Image) -> float:
    """Return the intensity of no signal: 0, or the background's if that is negative, as after z-scoring."""
    background = np.quantile(hardware.to_numpy(image.data[::4, ::4, ::4]), 0.05, method="lower")
    return min(0.0, float(background))


def _shrink_volume(data: torch.Tensor) -> torch.Tensor:
    """Keep every `SHRINK_FACTOR`th voxel along each axis, centred as ITK centres them."""
    windows = []
    for size in data.shape:
        kept_count = size // SHRINK_FACTOR
        start = (size - SHRINK_FACTOR * (kept_count - 1)) // 2
        windows.append(slice(start, start + SHRINK_FACTOR * kept_count, SHRINK_FACTOR))
    return data[tuple(windows)].contiguous()


def _build_fitting_matrix(basis: np.ndarray) -> np.ndarray:
    """Build the (control points, samples) matrix of Lee's scattered-data approximation along one axis.

    Each sample proposes the control values that would interpolate it alone. The proposals are averaged with the
    weights `basis**2`.
    """
    weights = basis**2
    proposals = basis / weights.sum(axis=1, keepdims=True)
    return (weights * proposals / np.maximum(weights.sum(axis=0), 1e-30)).T


def _sharpen_histogram(log_image: torch.Tensor) -> torch.Tensor:
    """Map each log intensity to its expected value once the bias field's blur is removed from the histogram."""
    minimum, maximum = map(float, log_image.aminmax())
    if maximum == minimum:
        return log_image
    bin_width = (maximum - minimum) / (BIN_COUNT - 1)
    sub_bin_indices = (log_image.flatten() - minimum).mul_(SUB_BIN_COUNT / bin_width).add_(0.5).int()
    counts = hardware.to_numpy(torch.bincount(sub_bin_indices, minlength=BIN_COUNT * SUB_BIN_COUNT))
    counts = counts.reshape(BIN_COUNT, SUB_BIN_COUNT)

    # ITK divides each voxel linearly between its two nearest bins.
    next_bin_weights = counts @ SUB_BIN_FRACTIONS
    histogram = counts.sum(1) - next_bin_weights
    histogram[1:] += next_bin_weights[:-1]

    expected_values = minimum + bin_width * _compute_expected_bins(histogram, BIAS_FWHM / bin_width)
    increments = np.diff(expected_values, append=expected_values[-1])
    lookup_table = expected_values[:, None] + increments[:, None] * SUB_BIN_FRACTIONS
    return hardware.to_tensor(lookup_table.ravel()).index_select(0, sub_bin_indices).view_as(log_image)


def _compute_expected_bins(histogram: np.ndarray, fwhm_bins: float) -> np.ndarray:
    """Compute E[true bin | observed bin] for each bin, by Wiener deconvolution of a Gaussian from `histogram`."""
    kernel = 2 * np.sqrt(np.log(2) / np.pi) / fwhm_bins * np.exp(-4 * np.log(2) * (FFT_LAGS / fwhm_bins) ** 2)
    kernel_spectrum = np.fft.rfft(kernel).real
    histogram_spectrum = np.fft.rfft(histogram, PADDED_BIN_COUNT)
    deconvolved = np.fft.irfft(histogram_spectrum * kernel_spectrum / (kernel_spectrum**2 + WIENER_NOISE)).clip(min=0)
    moment_spectra = np.fft.rfft([deconvolved * PADDED_BIN_POSITIONS, deconvolved])
    weighted_sums, total_weights = np.fft.irfft(moment_spectra * kernel_spectrum)[:, :BIN_COUNT]
    unchanged_bins = np.arange(BIN_COUNT, dtype=float)
    return np.divide(weighted_sums, total_weights, out=unchanged_bins, where=total_weights > 1e-9)
