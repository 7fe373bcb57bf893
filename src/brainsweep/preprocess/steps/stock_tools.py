"""Run the reference implementations of brain extraction and B-spline registration: deepbet and SimpleITK.

Both run at their default settings. deepbet's TorchScript networks are replaced with eager ones, which give the same
output bit for bit.
"""

import os
from collections.abc import Iterator
from copy import copy
from functools import cache

import deepbet
import numpy as np
import SimpleITK as sitk  # noqa: N813
import torch
import torch.nn.functional as F
from scipy import ndimage

from brainsweep.preprocess.assets import BOUNDING_BOX_NETWORK_FILE, SEGMENTATION_NETWORK_FILE
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp, SamplingGrid
from brainsweep.preprocess.steps import deformable
from brainsweep.preprocess.steps.brain_extraction import STAGE_COUNT, load_deepbet_weights
from brainsweep.preprocess.template import Template
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError
from brainsweep.utils.separable import apply_along_axes

BSPLINE_SPAN_COUNT = 8
BSPLINE_SAMPLING_FRACTION = 0.02
DISPLACEMENT_SPACING_MM = 3.0  # of the grid on which SimpleITK's transform is sampled, to fit a `BSplineWarp`

# With several threads, ITK's sums vary from run to run, and registration amplifies that. ITK reads this on first use.
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"


class StockLinkNet:
    """deepbet's network, as the operations that its TorchScript files trace, in the same order.

    Parameters
    ----------
    file_name
        One of `assets.NETWORK_FILES`.
    """

    def __init__(self, file_name: str) -> None:
        self.weights = load_deepbet_weights(file_name)

    def parameters(self) -> Iterator[torch.Tensor]:
        """Yield the weights, as `torch.nn.Module.parameters` does. deepbet takes the device from them."""
        return iter(self.weights.values())

    def __call__(self, volumes: torch.Tensor) -> torch.Tensor:
        """Map intensities of shape (batch, 1, x, y, z) to background and brain probabilities (batch, 2, x, y, z)."""
        x = F.max_pool3d(self._apply_layer(volumes, "init.0", stride=2).relu_(), 3, stride=2, padding=1)
        skips = []
        for stage in range(STAGE_COUNT):
            skips.append(x)
            x = self._apply_residual_block(x, f"down{stage}.block1", stride=2 if stage > 0 else 1)
            x = self._apply_residual_block(x, f"down{stage}.block2", stride=1)
        for stage in range(STAGE_COUNT):
            x = self._apply_layer(x, f"up{stage}.conv1.0").relu_()
            stride = 2 if stage < STAGE_COUNT - 1 else 1
            x = self._apply_transposed_layer(x, f"up{stage}.tp_conv.0", stride).relu_()
            x = self._apply_layer(x, f"up{stage}.conv2.0").relu_() + skips.pop()
        x = self._apply_transposed_layer(x, "tp_conv1.0", stride=2).relu_()
        x = self._apply_layer(x, "conv.0").relu_()
        logits = F.conv_transpose3d(x, self.weights["tp_conv2.weight"], self.weights["tp_conv2.bias"], stride=2)
        return logits.softmax(1)

    def _apply_layer(self, x: torch.Tensor, layer: str, stride: int = 1) -> torch.Tensor:
        """Apply the convolution named `layer`, and an instance norm."""
        weight = self.weights[f"{layer}.weight"]
        bias = self.weights.get(f"{layer}.bias")
        return F.instance_norm(F.conv3d(x, weight, bias, stride, padding=weight.shape[-1] // 2))

    def _apply_transposed_layer(self, x: torch.Tensor, layer: str, stride: int) -> torch.Tensor:
        """Apply the transposed convolution named `layer`, and an instance norm."""
        weight = self.weights[f"{layer}.weight"]
        bias = self.weights.get(f"{layer}.bias")
        return F.instance_norm(F.conv_transpose3d(x, weight, bias, stride, padding=1, output_padding=stride - 1))

    def _apply_residual_block(self, x: torch.Tensor, block: str, stride: int) -> torch.Tensor:
        """Apply the two convolutions of `block`, and add its shortcut."""
        shortcut = x if stride == 1 else self._apply_layer(x, f"{block}.downsample.0", stride)
        x = self._apply_layer(x, f"{block}.double_conv.0", stride).relu_()
        return self._apply_layer(x, f"{block}.double_conv.3").add_(shortcut).relu_()


class StockBrainExtraction(deepbet.BrainExtraction):
    """deepbet's own procedure at full resolution, with `StockLinkNet` in place of its TorchScript networks."""

    def __init__(self) -> None:
        # The base constructor is not called: it only loads the networks, through `torch.jit`.
        self.bbox_model = StockLinkNet(BOUNDING_BOX_NETWORK_FILE)
        self.model = StockLinkNet(SEGMENTATION_NETWORK_FILE)


@cache
def load_networks() -> StockBrainExtraction:
    """Load deepbet's extractor with its two networks. The result is memoised."""
    return StockBrainExtraction()


def extract_brain(image: Image) -> torch.Tensor:
    """Compute a brain mask with deepbet.

    Parameters
    ----------
    image
        A scan in RAS order.

    Returns
    -------
    Tensor of shape (x, y, z)
        A boolean mask on the voxels of `image`.

    Raises
    ------
    ScanError
        If deepbet finds no brain.
    """
    extractor = copy(load_networks())  # it stores the current scan's bounding box, and other threads have other scans
    try:
        probabilities = extractor.run_model(hardware.to_numpy(image.data).copy())
        mask = extractor.postprocess(probabilities > 0.5)
    except (AssertionError, ValueError) as error:
        raise ScanError("no brain was found") from error
    return torch.from_numpy(mask).to(image.data.device)


def estimate_warp(moving: Image, to_scan: np.ndarray, template: Template) -> BSplineWarp:
    """Register a scan to the template with SimpleITK's B-spline transform, on mutual information.

    Parameters
    ----------
    moving
        The scan.
    to_scan : ndarray of shape (4, 4)
        The affine alignment, from template mm to the scan's mm.
    template
        The fixed image.

    Returns
    -------
    BSplineWarp
        The displacement in template mm, refitted on the lattice of `deformable.create_identity_warp`.

    Raises
    ------
    ScanError
        If SimpleITK fails.
    """
    grid = template.create_bounding_grid(1.0, deformable.MARGIN_MM)
    fixed = _convert_to_sitk(grid.resample(template.image))
    fixed_mask = _convert_to_sitk(dilate_mask(grid.resample_mask(template.mask), 1.0)) > 0
    transform = sitk.BSplineTransformInitializer(fixed, [BSPLINE_SPAN_COUNT] * 3)
    registration = _create_registration(fixed_mask, transform)
    try:
        aligned_scan = SamplingGrid(grid.shape, grid.affine, to_scan).resample(moving)
        registration.Execute(fixed, _convert_to_sitk(aligned_scan))
    except RuntimeError as error:
        raise ScanError("SimpleITK could not deform it to the template") from error
    return _fit_warp(transform, template)


def dilate_mask(mask: Image, radius_mm: float) -> Image:
    """Return a float32 image that is 1 within `radius_mm` of a boolean `mask`, and 0 elsewhere."""
    distance_mm = ndimage.distance_transform_edt(~hardware.to_numpy(mask.data), sampling=mask.spacing)
    return mask.with_data(hardware.to_tensor(distance_mm <= radius_mm))


def _create_registration(fixed_mask: sitk.Image, transform: sitk.BSplineTransform) -> sitk.ImageRegistrationMethod:
    """Configure a deterministic registration that optimises `transform` in place, by L-BFGS-B at three resolutions."""
    registration = sitk.ImageRegistrationMethod()
    registration.SetNumberOfThreads(1)  # SimpleITK may have been used before this module set the variable
    registration.SetNumberOfWorkUnits(1)
    registration.SetMetricAsMattesMutualInformation()
    registration.SetMetricFixedMask(fixed_mask)
    registration.SetMetricSamplingStrategy(registration.RANDOM)
    registration.SetMetricSamplingPercentage(BSPLINE_SAMPLING_FRACTION, seed=1)
    registration.SetOptimizerAsLBFGSB(numberOfIterations=100)
    registration.SetShrinkFactorsPerLevel([4, 2, 1])
    registration.SetSmoothingSigmasPerLevel([2, 1, 0])
    registration.SetInitialTransform(transform)
    return registration


def _fit_warp(transform: sitk.BSplineTransform, template: Template) -> BSplineWarp:
    """Fit a `BSplineWarp` to the displacements of a SimpleITK transform, by least squares."""
    grid = template.create_bounding_grid(DISPLACEMENT_SPACING_MM, deformable.MARGIN_MM - DISPLACEMENT_SPACING_MM)
    field = sitk.TransformToDisplacementField(
        transform, size=grid.shape, outputOrigin=grid.affine[:3, 3], outputSpacing=[DISPLACEMENT_SPACING_MM] * 3
    )
    displacements = hardware.to_tensor(sitk.GetArrayFromImage(field).T)
    identity_warp = deformable.create_identity_warp(template)
    bases = identity_warp.build_basis_matrices(grid.axis_coordinates)
    fitting_matrices = [torch.linalg.pinv(basis, rtol=1e-2) for basis in bases]
    return BSplineWarp(apply_along_axes(displacements, fitting_matrices), identity_warp.box)


def _convert_to_sitk(image: Image) -> sitk.Image:
    """Convert an image whose axes are x, y and z. Its coordinates stay RAS, so the displacements are RAS too."""
    sitk_image = sitk.GetImageFromArray(hardware.to_numpy(image.data.float()).T)
    sitk_image.SetOrigin(image.affine[:3, 3])
    sitk_image.SetSpacing(image.spacing)
    return sitk_image
