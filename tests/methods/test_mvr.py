"""The MVR transformer, against a literal transcription of the paper and as a scikit-learn estimator."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks.plain_mvr import PlainMVR
from brainsweep import MVR
from tests.support import make_ellipsoid


@pytest.mark.parametrize(
    ("settings", "background"),
    [
        ({}, -3.0),
        ({"components": 5, "scales": (2, 3, 9), "spacing": 2.0}, 0.0),
        ({"components": 1, "scales": (1,)}, 100.0),
    ],
)
def test_mvr_equals_the_papers_equations(settings, background):
    volumes = [make_ellipsoid(seed, 32) + background for seed in range(6)]
    volumes[5] = np.roll(volumes[5], 9, axis=1)  # touches two faces of the cube
    actual = MVR(samples=None, **settings).fit(volumes[:4]).transform(volumes)
    expected = PlainMVR(samples=None, **settings).fit(volumes[:4]).transform(volumes)
    assert actual.shape == (6, 3, settings.get("components", 16), 32, 32)
    assert np.abs(actual - expected).max() < 1e-4
    assert actual.min() == 0
    assert actual.max() == 1


def test_mvr_orders_views_as_axial_coronal_sagittal():
    volume = np.zeros((16, 16, 16), np.float32)
    volume[2:5, 3:8, 4:11] = np.random.default_rng(0).uniform(1, 2, (3, 5, 7))
    images = MVR(components=3).fit_transform([volume])[0]
    foreground_areas = [int((view > 0).any(axis=0).sum()) for view in images]
    assert foreground_areas == [3 * 5, 3 * 7, 5 * 7]


def test_mvr_sampling_depends_on_the_seed_and_not_on_the_order():
    volumes = np.stack([make_ellipsoid(seed) for seed in range(5)])
    images = MVR(4, samples=40).fit(volumes).transform(volumes)
    images_from_reversed_order = MVR(4, samples=40).fit(volumes[::-1]).transform(volumes)
    images_from_other_seed = MVR(4, samples=40, seed=1).fit(volumes).transform(volumes)
    assert np.abs(images - images_from_reversed_order).max() < 1e-5
    assert np.abs(images - images_from_other_seed).max() > 1e-2


def test_mvr_sampled_fit_approximates_the_full_fit():
    volumes = [make_ellipsoid(seed) for seed in range(12)]
    sampled_images = MVR(1, samples=100).fit_transform(volumes)
    full_images = MVR(1, samples=None).fit_transform(volumes)
    assert 0 < np.abs(sampled_images - full_images).mean() < 0.01


def test_mvr_cross_validates_in_a_pipeline_on_read_only_input():
    labels = np.arange(12) % 2
    volumes = np.stack([make_ellipsoid(seed, spot_intensity=6 * label) for seed, label in enumerate(labels)])
    volumes.flags.writeable = False
    flatten = FunctionTransformer(lambda images: images.reshape(len(images), -1))
    pipeline = make_pipeline(clone(MVR(2)), flatten, RidgeClassifier())
    assert cross_val_score(pipeline, volumes, labels, cv=2).mean() > 0.9


@pytest.mark.parametrize(
    ("settings", "volumes", "message"),
    [
        ({}, [], "at least one"),
        ({}, [np.ones((8, 8, 9))], "cubic"),
        ({}, make_ellipsoid(0), "cubic"),
        ({}, [make_ellipsoid(0), make_ellipsoid(0, 16)], r"one size.*X\[1\] has shape \(16, 16, 16\)"),
        ({}, [np.ones((8, 8, 8))], "non-constant; got min=1.0, max=1.0"),
        ({}, [np.where(make_ellipsoid(0) > 0, 1, np.nan)], "must be finite.*nan"),
        ({"scales": (2, 1)}, [make_ellipsoid(0)], "increase"),
        ({"components": 30, "scales": (1,)}, [make_ellipsoid(0)], "at most 25"),
    ],
)
def test_mvr_fit_rejects_invalid_input(settings, volumes, message):
    with pytest.raises(ValueError, match=message):
        MVR(**settings).fit(volumes)


def test_mvr_transform_requires_a_fit():
    with pytest.raises(NotFittedError):
        MVR().transform([make_ellipsoid(0)])
