"""The link between a method's settings and its implementation."""

from pkgutil import resolve_name

import numpy as np
import pytest
import torch

from brainsweep.config.methods.base import SummarisedSettings, TrainableSettings
from brainsweep.config.methods.classical import TissueSettings
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.config.methods.registry import METHOD_SETTINGS
from brainsweep.config.methods.tabular import CovariatesSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Method, SummarisedMethod, TrainableMethod
from brainsweep.methods.factory import create_method, create_reduction, fit_reduction
from brainsweep.methods.planar.encoder import load_frozen_encoder
from brainsweep.utils import store
from tests.support import make_ellipsoid


@pytest.mark.parametrize("settings_class", [cls for cls in METHOD_SETTINGS if cls.implementation])
def test_implementation_has_the_abilities_that_its_settings_declare(settings_class):
    implementation = resolve_name(settings_class.implementation)
    assert issubclass(implementation, Method)
    assert issubclass(implementation, SummarisedMethod) == issubclass(settings_class, SummarisedSettings)
    assert issubclass(implementation, TrainableMethod) == issubclass(settings_class, TrainableSettings)


def test_factory_rejects_a_missing_ability():
    with pytest.raises(TypeError, match="'covariates' names no implementation"):
        create_method(CovariatesSettings())
    with pytest.raises(TypeError, match="'tissue' is not fitted"):
        create_reduction(TissueSettings(), spacing=6)


def test_fit_reduction_fits_each_modality_separately():
    settings = MvrSettings(components=2, scales=(6,))
    reduction = create_reduction(settings, spacing=6)
    summaries = [reduction.summarise(torch.from_numpy(make_ellipsoid(seed)), seed) for seed in range(4)]
    loaders = {"T1w": lambda: summaries[:2], "FLAIR": lambda: summaries[2:]}
    actual = store.group_arrays(fit_reduction(settings, 6, loaders))
    np.testing.assert_equal(actual, {modality: reduction.fit(loader) for modality, loader in loaders.items()})


def test_frozen_encoder_is_shared_only_within_one_precision(tiny_dinov3):
    encoder_settings = {"image_size": 32, "precision": "float32"}
    artefacts = Artefacts(method=MvrSettings(), preprocessing={}, encoder=encoder_settings, weights=tiny_dinov3)
    original_dump = artefacts.model_dump()
    assert load_frozen_encoder(artefacts) is load_frozen_encoder(artefacts)
    assert load_frozen_encoder(artefacts.with_precision("bfloat16")).precision == "bfloat16"
    assert artefacts.model_dump() == original_dump
