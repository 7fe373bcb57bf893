"""The matrices of Gaussian blurs and B-splines."""

import numpy as np
import pytest
from scipy import ndimage

from brainsweep.utils.separable import build_bspline_matrix, build_bspline_refinement_matrix, build_gaussian_matrix


@pytest.mark.parametrize(("size", "sigma"), [(30, 1.0), (30, 4.5), (12, 16.0)])
def test_gaussian_matrix_matches_scipy(size, sigma):
    values = np.random.default_rng(0).normal(size=size)
    expected = ndimage.gaussian_filter1d(values, sigma)
    np.testing.assert_allclose(build_gaussian_matrix(size, sigma) @ values, expected, atol=1e-12)


@pytest.mark.parametrize("span_count", [1, 2, 5])
def test_bspline_refinement_preserves_curve(span_count):
    fractions = np.linspace(0, 1, 17)
    actual = build_bspline_matrix(fractions, 2 * span_count) @ build_bspline_refinement_matrix(span_count)
    np.testing.assert_allclose(actual, build_bspline_matrix(fractions, span_count), atol=1e-12)
    np.testing.assert_allclose(actual.sum(axis=1), 1)
