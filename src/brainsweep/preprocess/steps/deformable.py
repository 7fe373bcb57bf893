"""Register a scan to the template with a B-spline warp, by maximising local correlation without folding."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.resample import BSplineWarp, build_world_to_normalised, coarsen_image, sample_points
from brainsweep.preprocess.steps.local_correlation import LocalCorrelation
from brainsweep.preprocess.template import Template, coarsen_template
from brainsweep.utils import hardware
from brainsweep.utils.separable import apply_along_axes

KNOT_SPACING_MM = 10.0
MARGIN_MM = 6.0  # by which the warp's box extends beyond the template's brain
DEFAULT_STAGES = ((4.0, 20), (2.5, 25))  # each stage's resolution in mm, and its number of cost evaluations
BENDING_WEIGHT = 0.3
COMPRESSION_WEIGHT = 100
JACOBIAN_PENALTY_THRESHOLD = 0.4  # the cost penalises Jacobian determinants below this
MIN_JACOBIAN = 0.1
FINITE_DIFFERENCE_STEP_MM = 0.25


def estimate_warp(
    moving: Image, to_scan: np.ndarray, template: Template, stages: Sequence[tuple[float, int]] = DEFAULT_STAGES
) -> BSplineWarp:
    """Estimate the displacement of template space that, followed by an affine, best matches a scan to the template.

    Parameters
    ----------
    moving
        The scan, with or without its skull.
    to_scan : ndarray of shape (4, 4)
        The affine alignment, from template mm to the scan's mm.
    template
        The fixed image.
    stages
        For each stage of L-BFGS-B, the resolution in mm and the maximum number of cost evaluations.

    Returns
    -------
    BSplineWarp
        The warp, in template mm. Folding is penalised, but only `remove_folding` rules it out.
    """
    warp = create_identity_warp(template)
    for resolution, evaluation_count in stages:
        cost = _WarpCost(coarsen_image(moving, resolution), to_scan, template, warp, resolution)
        initial_values = hardware.to_numpy(warp.lattice).ravel().astype(float)
        result = minimize(cost, initial_values, jac=True, method="L-BFGS-B", options={"maxfun": evaluation_count})
        warp = BSplineWarp(hardware.to_tensor(result.x).view_as(warp.lattice), warp.box)
    return warp


def create_identity_warp(template: Template) -> BSplineWarp:
    """Create a warp with no displacement, on the control lattice that both engines use for `template`."""
    box = template.bounding_box + np.array([[-MARGIN_MM], [MARGIN_MM]])
    span_counts = np.round((box[1] - box[0]) / KNOT_SPACING_MM).astype(int)
    return BSplineWarp(hardware.to_tensor(np.zeros((3, *(span_counts + 3)))), box)


def remove_folding(warp: BSplineWarp) -> tuple[BSplineWarp, float]:
    """Scale a warp down, by 10 % at a time, until its Jacobian determinant is at least `MIN_JACOBIAN` everywhere.

    Returns
    -------
    warp : BSplineWarp
        The scaled warp, or the original one if it needed no scaling.
    min_jacobian : float
        The minimum of its Jacobian determinant on a 2 mm grid.
    """
    min_jacobian = float(compute_jacobians(warp, 2.0).amin())
    while min_jacobian < MIN_JACOBIAN:
        warp = BSplineWarp(0.9 * warp.lattice, warp.box)
        min_jacobian = float(compute_jacobians(warp, 2.0).amin())
    return warp, min_jacobian


def compute_jacobians(warp: BSplineWarp, spacing: float) -> torch.Tensor:
    """Compute the Jacobian determinants of `warp` on a grid of `spacing` mm that extends one step beyond its box.

    They do not change further out.
    """
    axis_coordinates = [np.arange(low - spacing, high + 2 * spacing, spacing) for low, high in warp.box.T]
    return compute_jacobians_on_grid(warp, axis_coordinates)


def compute_jacobians_on_grid(warp: BSplineWarp, axis_coordinates: list[np.ndarray]) -> torch.Tensor:
    """Compute the Jacobian determinant of x ↦ x + warp(x) on a rectilinear grid, by central differences.

    Parameters
    ----------
    warp
        The displacement field.
    axis_coordinates
        The grid's coordinates along x, y and z, in template mm.

    Returns
    -------
    Tensor of shape (x, y, z)
        The local volume ratios. A value of 0 or less marks a fold.
    """
    step = FINITE_DIFFERENCE_STEP_MM
    bases = warp.build_basis_matrices(axis_coordinates)
    forward_bases = warp.build_basis_matrices([coordinates + step for coordinates in axis_coordinates])
    backward_bases = warp.build_basis_matrices([coordinates - step for coordinates in axis_coordinates])
    identity = torch.eye(3, device=warp.lattice.device)[..., None, None, None]

    partial_derivatives = []
    for axis in range(3):
        matrices = list(bases)
        matrices[axis] = (forward_bases[axis] - backward_bases[axis]) / (2 * step)
        partial_derivatives.append(tuple(identity[axis] + apply_along_axes(warp.lattice, matrices)))
    # a, b and c are the derivatives of the mapping along x, y and z.
    (ax, ay, az), (bx, by, bz), (cx, cy, cz) = partial_derivatives
    return ax * (by * cz - bz * cy) - ay * (bx * cz - bz * cx) + az * (bx * cy - by * cx)


class _WarpCost:
    """The cost of a control lattice at one resolution, with its gradient, for `scipy.optimize.minimize`.

    Local correlation is measured only inside the template's brain, since the template has no skull to match.
    """

    def __init__(
        self, moving: Image, to_scan: np.ndarray, template: Template, warp: BSplineWarp, resolution: float
    ) -> None:
        grid, fixed, brain_fraction = coarsen_template(template, resolution)
        self.initial_warp = warp
        self.bases = warp.build_basis_matrices(grid.axis_coordinates)

        template_to_normalised = hardware.to_tensor(build_world_to_normalised(moving) @ to_scan)[:3]
        self.linear_part = template_to_normalised[:, :3]
        positions = hardware.to_tensor(np.stack(np.meshgrid(*grid.axis_coordinates, indexing="ij"), -1))
        self.normalised_points = positions @ self.linear_part.T + template_to_normalised[:, 3]

        is_in_view = self.normalised_points.abs().amax(-1) < 1
        self.measure = LocalCorrelation(fixed, weights=(brain_fraction > 0.1) * is_in_view.float())
        samples = sample_points(moving.data[None], self.normalised_points, "border")[0]
        self.moving = self.measure.standardise_intensities(moving.data, samples)[None]

    def __call__(self, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the cost of the flattened lattice `values`, and its gradient."""
        with torch.enable_grad():
            lattice = hardware.to_tensor(values).view_as(self.initial_warp.lattice).requires_grad_()
            bending = sum(lattice.diff(n=2, dim=axis).square().mean() for axis in (1, 2, 3)) / KNOT_SPACING_MM**2
            jacobians = compute_jacobians(BSplineWarp(lattice, self.initial_warp.box), KNOT_SPACING_MM / 2)
            compression = (JACOBIAN_PENALTY_THRESHOLD - jacobians).relu().square().mean()
            penalty = BENDING_WEIGHT * bending + COMPRESSION_WEIGHT * compression
            # The factor gives the first step of L-BFGS, which has length 1, a useful size.
            cost = 1e3 * (penalty - self._compute_correlation(lattice))
            (gradient,) = torch.autograd.grad(cost, lattice)
        return float(cost.detach()), hardware.to_numpy(gradient).ravel().astype(float)

    def _compute_correlation(self, lattice: torch.Tensor) -> torch.Tensor:
        """Compute the squared local correlation between the template and the moving image warped by `lattice`."""
        normalised_lattice = torch.einsum("ij,jxyz->ixyz", self.linear_part, lattice)
        displacements = apply_along_axes(normalised_lattice, self.bases).permute(1, 2, 3, 0)
        return self.measure(sample_points(self.moving, self.normalised_points + displacements, "border")[0])
