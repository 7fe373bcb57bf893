"""The behaviour that all probes share."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from brainsweep.config.probes import PROBES
from brainsweep.estimators import adamw
from brainsweep.estimators.base import ArrayEstimator
from brainsweep.estimators.factory import get_probe_class
from brainsweep.estimators.inputs import Nuisance, ProbeInput
from brainsweep.estimators.linear import LinearProbe
from brainsweep.estimators.stacking import StackedProbe
from tests.estimators.support import create_family, simulate_dataset

# Saved models are loaded by these names, so none of them may change.
LINEAR_NAMES = {"mean", "scale", "coefficients", "intercepts", "penalty", "threshold"}
STORED_NAMES = {
    "linear": LINEAR_NAMES,
    "knn": {"features", "votes", "weights", "neighbours", "threshold"},
    "adamw": {"mean", "scale", "heads", "decay", "threshold"},
    "fewshot": {"mean", "scale", "heads", "decay", "shots", "repeat", "threshold"},
}
NUISANCE_NAMES = {"adjust/centre", "adjust/slopes"}
NUISANCE_NAMES |= {"harmonise/known", "harmonise/means", "harmonise/centres", "harmonise/scales"}
INVARIANCE_NAMES = {"invariance/directions", "invariance/removed"}


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(adamw, "MAX_EPOCHS", 3)


@pytest.mark.parametrize("name", PROBES)
def test_probe_follows_scikit_learn_conventions(name):
    X, y = simulate_dataset(2, feature_count=10)
    parameters = {"family": create_family(2), "seed": 3, "shared_scale": True}
    probe = get_probe_class(name)(**parameters)

    assert vars(probe) == parameters
    assert probe.fit(X, y) is probe
    assert all(attribute.endswith("_") for attribute in vars(probe).keys() - parameters.keys())
    check_is_fitted(probe)
    assert clone(probe).get_params() == parameters
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(probe))


@pytest.mark.parametrize("name", PROBES)
def test_predict_does_not_serialise_the_model(name, monkeypatch):
    X, y = simulate_dataset(2, feature_count=10)
    probe = get_probe_class(name)(create_family(2)).fit(X, y)
    monkeypatch.delattr(ArrayEstimator, "to_arrays")

    assert probe.predict(X).shape == y.shape


@pytest.mark.parametrize("name", STORED_NAMES)
def test_to_arrays_keeps_the_stored_names(name):
    X, y = simulate_dataset(2, feature_count=10)
    nuisance = Nuisance(covariates=X[:, 1:3], sites=np.eye(2)[np.arange(len(X)) % 2])
    probe = get_probe_class(name)(create_family(2))

    probe.fit(ProbeInput(X, nuisance, copies=1.1 * X[:5]), y, copied_rows=range(5))

    expected = STORED_NAMES[name] | NUISANCE_NAMES
    if not isinstance(probe, LinearProbe):  # whose coefficients already include the invariance
        expected |= INVARIANCE_NAMES
    assert probe.to_arrays().keys() == expected


def test_stacked_probe_stores_each_member_under_its_index():
    X, y = simulate_dataset(2, feature_count=10)

    probe = StackedProbe(create_family(2), shared_scale=[False, True]).fit([X[:, :5], X[:, 5:]], y)

    member_names = {f"{index}/{name}" for index in range(2) for name in LINEAR_NAMES}
    assert probe.to_arrays().keys() == {"weights", "intercepts", "threshold"} | member_names
