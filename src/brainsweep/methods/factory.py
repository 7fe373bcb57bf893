"""The entry points that turn a method's settings into the objects that compute, and the fit of a reduction."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name

from brainsweep.config.methods.base import MethodSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import (
    DenseMethod,
    DenseNetwork,
    FeatureExtractor,
    FixedFeatureMethod,
    Method,
    Reduction,
    SummarisedMethod,
    Summariser,
    SummaryLoader,
    TrainableMethod,
    TrainableNetwork,
)
from brainsweep.utils.store import Arrays


def create_method(settings: MethodSettings) -> Method:
    """Import and instantiate the class that `settings.implementation` names.

    Raises
    ------
    TypeError
        If the method has no implementation, as with those that read a table.
    """
    if settings.implementation is None:
        raise TypeError(f"The method of kind '{settings.kind}' names no implementation.")
    return resolve_name(settings.implementation)(settings)


def create_extractor(artefacts: Artefacts) -> FeatureExtractor:
    """Create the object that computes a method's fixed features.

    Parameters
    ----------
    artefacts
        The method's settings, fits and weights.

    Returns
    -------
    FeatureExtractor
        The extractor, with its networks not yet loaded.

    Raises
    ------
    TypeError
        If the method has no fixed features.
    """
    method = create_method(artefacts.method)
    if not isinstance(method, FixedFeatureMethod):
        raise TypeError(f"The method of kind '{artefacts.method.kind}' has no fixed features.")
    return method.create_extractor(artefacts)


def create_network(artefacts: Artefacts, fold_key: str, modalities: Sequence[str]) -> TrainableNetwork:
    """Create a method's network for training on classification or regression labels.

    Parameters
    ----------
    artefacts
        The method's settings, fits and weights.
    fold_key
        The fit that the network starts from.
    modalities
        The modalities of the scans that the network will take.

    Returns
    -------
    TrainableNetwork
        The network, before any training on the labels.

    Raises
    ------
    TypeError
        If the method has no such network.
    """
    method = create_method(artefacts.method)
    if not isinstance(method, TrainableMethod):
        raise TypeError(f"The method of kind '{artefacts.method.kind}' has no network to train.")
    return method.create_network(artefacts, fold_key, modalities)


def create_dense_network(artefacts: Artefacts, fold_key: str) -> DenseNetwork:
    """Create a method's network for segmentation.

    Parameters
    ----------
    artefacts
        The method's settings, fits and weights.
    fold_key
        The fit that the network starts from.

    Returns
    -------
    DenseNetwork
        The network, before any training on the labels.

    Raises
    ------
    TypeError
        If the method has no dense features.
    """
    method = create_method(artefacts.method)
    if not isinstance(method, DenseMethod):
        raise TypeError(f"The method of kind '{artefacts.method.kind}' has no dense features.")
    return method.create_dense_network(artefacts, fold_key)


def create_summariser(settings: MethodSettings, spacing: float) -> Summariser:
    """Create the object that summarises volumes for a method's fit or pretraining.

    Parameters
    ----------
    settings
        The method's settings.
    spacing
        The side of the volumes' voxels, in mm.

    Returns
    -------
    Summariser

    Raises
    ------
    TypeError
        If the method is neither fitted nor pretrained.
    """
    method = create_method(settings)
    if not isinstance(method, SummarisedMethod):
        raise TypeError(f"The method of kind '{settings.kind}' is not fitted from summaries.")
    return method.create_summariser(spacing)


def create_reduction(settings: MethodSettings, spacing: float) -> Reduction:
    """Create a method's unfitted reduction.

    Parameters
    ----------
    settings
        The method's settings.
    spacing
        The side of the volumes' voxels, in mm.

    Returns
    -------
    Reduction

    Raises
    ------
    TypeError
        If the method has no reduction.
    """
    summariser = create_summariser(settings, spacing)
    if not isinstance(summariser, Reduction):
        raise TypeError(f"The method of kind '{settings.kind}' has no reduction.")
    return summariser


def fit_reduction(
    settings: MethodSettings, spacing: float, summaries_by_modality: Mapping[str, SummaryLoader]
) -> Arrays:
    """Fit a method's reduction to each modality separately.

    Parameters
    ----------
    settings
        The method's settings.
    spacing
        The side of the volumes' voxels, in mm.
    summaries_by_modality
        For each modality, a function that returns the training volumes' summaries. It may be called several times.

    Returns
    -------
    dict of ndarray
        The fits' arrays, named ``{modality}/{name}``. This is the content of a file in `Artefacts.fits`.
    """
    reduction = create_reduction(settings, spacing)
    arrays = {}
    for modality, summaries in summaries_by_modality.items():
        for name, array in reduction.fit(summaries).items():
            arrays[f"{modality}/{name}"] = array
    return arrays
