"""Run the reference implementations of N4 and affine registration: antspyx, at its default settings."""

import os
from tempfile import TemporaryDirectory

import ants
import numpy as np
import torch
from nibabel.affines import from_matvec

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.header import LPS_TO_RAS
from brainsweep.preprocess.steps import n4
from brainsweep.preprocess.steps.correlation_ratio import PoseOptimiser
from brainsweep.preprocess.steps.stock_tools import dilate_mask  # that module also limits ITK to one thread
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import apply_along_axes

MASK_MARGIN_MM = 4.0

os.environ["ANTS_RANDOM_SEED"] = "1"  # antspyx 0.6.3 ignores its `random_seed` argument


def convert_to_ants(image: Image) -> ants.ANTsImage:
    """Convert an image to a float32 ANTs image, whose world coordinates are LPS."""
    index_to_lps = LPS_TO_RAS @ image.affine
    return ants.from_numpy(
        hardware.to_numpy(image.data.float()),
        origin=tuple(index_to_lps[:3, 3]),
        spacing=tuple(image.spacing),
        direction=index_to_lps[:3, :3] / image.spacing,
    )


def read_transform(path: str) -> np.ndarray:
    """Read an affine that ANTs wrote, as a (4, 4) matrix from the fixed image's RAS mm to the moving image's."""
    transform = ants.read_transform(path)
    linear_part = transform.parameters[:9].reshape(3, 3)
    centre = transform.fixed_parameters
    translation = transform.parameters[9:] + centre - linear_part @ centre
    return LPS_TO_RAS @ from_matvec(linear_part, translation) @ LPS_TO_RAS


def estimate_bias(image: Image) -> torch.Tensor:
    """Estimate a scan's bias field with antspyx's N4, and return the B-spline coefficients of its logarithm."""
    positive_image = convert_to_ants(n4.rescale_to_positive(image))
    field = ants.n4_bias_field_correction(positive_image, return_bias_field=True).numpy()
    # The log field is a B-spline on the same lattice, so least squares recovers its coefficients.
    fitting_matrices = [hardware.to_tensor(np.linalg.pinv(basis)) for basis in n4.build_field_bases(image.shape)]
    return apply_along_axes(hardware.to_tensor(np.log(field)), fitting_matrices)


def refine_affine(optimiser: PoseOptimiser, initial_to_scan: np.ndarray, rigid: bool) -> np.ndarray:
    """Refine an approximate alignment with antspyx's `Affine` or `Rigid` registration.

    The metric covers the target's mask dilated by `MASK_MARGIN_MM`, and excludes the scan's erased regions.

    Parameters
    ----------
    optimiser
        The holder of the moving image, its erased regions and the target.
    initial_to_scan : ndarray of shape (4, 4)
        The approximate mapping from target mm to the scan's mm.
    rigid
        Whether to optimise only the rotation and the translation.

    Returns
    -------
    ndarray of shape (4, 4)
        The refined mapping from target mm to the scan's mm.

    Raises
    ------
    ScanError
        If ANTs fails.
    """
    lps_transform = LPS_TO_RAS @ initial_to_scan @ LPS_TO_RAS
    erased = optimiser.erased
    with TemporaryDirectory() as directory:
        initial_path = f"{directory}/start.mat"
        initial_transform = ants.create_ants_transform(matrix=lps_transform[:3, :3], offset=lps_transform[:3, 3])
        ants.write_transform(initial_transform, initial_path)
        try:
            result = ants.registration(
                convert_to_ants(optimiser.target.image),
                convert_to_ants(optimiser.moving),
                "Rigid" if rigid else "Affine",
                initial_transform=[initial_path],
                mask=convert_to_ants(dilate_mask(optimiser.target.mask, MASK_MARGIN_MM)),
                moving_mask=None if erased is None else convert_to_ants(erased.with_data(erased.data == 0)),
                outprefix=f"{directory}/",
            )
        except RuntimeError as error:
            raise ScanError(f"ANTs could not align it ({error})") from error
        return read_transform(result["fwdtransforms"][0])
