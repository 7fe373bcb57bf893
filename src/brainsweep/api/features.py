"""A method as a scikit-learn transformer from the paths of raw scans to their features."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self
from warnings import warn

import numpy as np
from pydantic import ValidationError
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from brainsweep.config.base import format_validation_error
from brainsweep.config.methods.external import ExternalSettings
from brainsweep.config.study import Study
from brainsweep.execution.encoder_weights import get_or_download_weights
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import FeatureExtractor
from brainsweep.methods.external.checkpoint import load_published_arrays
from brainsweep.methods.factory import create_extractor, create_summariser, fit_reduction
from brainsweep.methods.volume import DEFAULT_MODALITY, Volume, load_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import store
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import get_sidecar_path, lock_path
from brainsweep.utils.hashing import compute_digest, derive_seed

ScanPaths = Iterable[str | PathLike[str]]


class MethodFit(NamedTuple):
    """The arrays that a method has learnt or loaded without labels, and their metadata. Both may be empty."""

    arrays: store.Arrays
    metadata: dict[str, Any]


class ScanFeatures(TransformerMixin, BaseEstimator):
    """A transformer from raw scans to the features that a study would compute from them. It never uses labels.

    Preprocessed volumes are cached until Python exits, so cross-validation preprocesses each scan only once.

    Parameters
    ----------
    method
        The name of a method, or its settings, such as `{"kind": "mvr", "components": 4}`. The method must have fixed
        features, so `mae` and `jepa` need a `checkpoint`.
    level
        The preprocessing level. `regions` ignores it, and gives the raw scan's regional volumes in ml.
    preprocessing, encoder
        The sections of a study that have these names.
    seed
        The random seed for whatever the method samples when it is fitted.

    Attributes
    ----------
    study_ : Study
        The validated settings.
    fits_ : dict
        The fit of the method, or of each member of an ensemble, by name.
    shapes_ : list of tuple
        The shape of one scan's features before they are flattened, for each entry of `fits_`.

    Examples
    --------
    >>> from sklearn.linear_model import RidgeCV
    >>> from sklearn.pipeline import make_pipeline
    >>> step = brainsweep.ScanFeatures(method="tissue", level="P2", preprocessing={"size": 24, "spacing": 6})
    >>> make_pipeline(step, RidgeCV()).fit(scans[:8], ages[:8]).predict(scans[8:]).shape
    (4,)
    """

    def __init__(
        self,
        method: str | Mapping[str, Any] = "tissue",
        level: str = "P7",
        *,
        preprocessing: Mapping[str, Any] | None = None,
        encoder: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        self.method = method
        self.level = level
        self.preprocessing = preprocessing
        self.encoder = encoder
        self.seed = seed

    def fit(self, X: ScanPaths, y: Any = None) -> Self:
        """Validate the settings, and fit the method or load its weights.

        A method that a study fits in each fold, such as MVR, is fitted on all of the scans. Any other method reads only
        the first scan, to find the shape of its features.

        Parameters
        ----------
        X : array-like of shape (n_scans,) or (n_scans, 1)
            The paths of the raw scans.
        y
            Ignored.

        Returns
        -------
        ScanFeatures
            This transformer.

        Raises
        ------
        UserError
            If the settings are invalid, if the method has no fixed features, or if a scan cannot be processed.
        """
        scan_paths = _convert_to_paths(X)
        raw_method = {"kind": self.method} if isinstance(self.method, str) else dict(self.method)
        method_name = str(raw_method.get("kind"))
        self.study_ = self._create_study(method_name, raw_method)
        self.fits_ = {name: self._obtain_fit(name, scan_paths) for name in self.study_.list_members(method_name)}
        with self._load_extractors() as extractors:
            first_volume = self._preprocess(scan_paths[0])
            self.shapes_ = [_extract_features(extractor, first_volume).shape for extractor in extractors]
        return self

    def transform(self, X: ScanPaths) -> np.ndarray:
        """Preprocess scans and compute their features. A scan that quality control flags causes a warning.

        Parameters
        ----------
        X : array-like of shape (n_scans,) or (n_scans, 1)
            The paths of the raw scans.

        Returns
        -------
        ndarray of shape (n_scans, n_features)
            The features. Those of an ensemble's members are concatenated.

        Raises
        ------
        UserError
            If a scan cannot be processed.
        """
        check_is_fitted(self)
        rows = []
        with self._load_extractors() as extractors:
            for scan_path in _convert_to_paths(X):
                volume = self._preprocess(scan_path)
                rows.append(np.concatenate([_extract_features(extractor, volume).ravel() for extractor in extractors]))
        return np.stack(rows)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the columns that `transform` returns.

        Parameters
        ----------
        input_features
            Ignored.

        Returns
        -------
        ndarray of shape (n_features,)
            Names such as "voxels_x0_y0_z0", which equal those of `Results.features`.
        """
        check_is_fitted(self, "shapes_")
        feature_names = []
        for method_name, shape in zip(self.fits_, self.shapes_, strict=True):
            feature_names += self.study_.methods[method_name].get_feature_names(method_name, shape)
        return np.array(feature_names, dtype=object)

    def _create_study(self, method_name: str, raw_method: Mapping[str, Any]) -> Study:
        """Validate the parameters as a study of one method, whose only cohort is a placeholder."""
        raw_study = {
            "preprocessing": self.preprocessing,
            "encoder": self.encoder,
            "cohorts": {"scans": {"table": ""}},
            "levels": [self.level],
            "methods": {method_name: raw_method},
        }
        try:
            return Study.model_validate(raw_study)
        except ValidationError as error:
            raise UserError(f"The settings are not valid.\n{format_validation_error(error)}") from None

    def _obtain_fit(self, method_name: str, scan_paths: Sequence[Path]) -> MethodFit:
        """Load the checkpoint of a method, or fit its reduction on the scans, whichever it needs.

        The result is empty if it needs neither. Raise UserError if the method uses no images, trains a network on
        labels, or needs pretraining and has no `checkpoint`.
        """
        method = self.study_.methods[method_name]
        pretraining = self.study_.pretraining_methods.get(method_name)
        needs_pretraining = pretraining is not None and not pretraining.checkpoint
        if method.trains_network or not method.uses_images or needs_pretraining:
            raise UserError(f"Method '{method_name}' has no fixed features of a scan until a study has trained it.")
        if isinstance(method, ExternalSettings):
            return MethodFit(*load_published_arrays(method_name, method))
        if pretraining is not None:
            return _load_pretrained_encoder(pretraining.get_checkpoint_path(pretraining.get_fit_level(self.level)))
        if not method.is_fitted_per_fold:
            return MethodFit(arrays={}, metadata={})

        spacing = self.study_.preprocessing.spacing
        summariser = create_summariser(method, spacing)
        summaries = []
        for scan_path in scan_paths:
            volume = self._preprocess(scan_path)
            summaries.append(summariser.summarise(volume.data, derive_seed(self.seed, volume.sidecar["voxels"])))
        return MethodFit(fit_reduction(method, spacing, {DEFAULT_MODALITY: lambda: summaries}), metadata={})

    @contextmanager
    def _load_extractors(self) -> Iterator[list[FeatureExtractor]]:
        """Provide an extractor for each fit. Extractors read fits from files, which exist for the `with` block."""
        extractors = []
        with TemporaryDirectory() as directory:
            for method_name, fit in self.fits_.items():
                method = self.study_.methods[method_name]
                fit_path = Path(directory, method_name)
                store.save_arrays(fit_path, "", fit.arrays, **fit.metadata)
                artefacts = Artefacts(
                    method=method,
                    preprocessing=self.study_.preprocessing,
                    encoder=self.study_.encoder,
                    weights=get_or_download_weights(self.study_) if method.uses_2d_encoder else None,
                    fits={method.get_fold_key(0): fit_path},
                )
                extractor = create_extractor(artefacts)
                extractor.load_networks()
                extractors.append(extractor)
            yield extractors

    def _preprocess(self, scan_path: Path) -> Volume:
        """Return the preprocessed volume of a scan, from the cache if possible. Warn of any new quality flag."""
        cache_directory = Path(_get_volume_cache().name, compute_digest(str(scan_path.absolute())))
        source = ScanSource(scan_path, cache_directory, self.study_.preprocessing)
        level = next(iter(self.study_.methods.values())).fixed_level or self.level
        volume_path = cache_directory / f"{source.compute_volume_key(level)}.nii.gz"
        with lock_path(volume_path):
            if not get_sidecar_path(volume_path).exists():
                sidecar = preprocess_scan(source, level, volume_path)
                for flag in sidecar["flags"]:
                    warn(f"{scan_path} is flagged: {flag}", stacklevel=1)
        return load_volume(volume_path, DEFAULT_MODALITY)


def _extract_features(extractor: FeatureExtractor, volume: Volume) -> np.ndarray:
    """Compute the features of `volume` with the extractor's only fit."""
    fold_keys = list(extractor.artefacts.fits)
    return extractor.extract_features(volume, fold_keys)[0]


def _load_pretrained_encoder(checkpoint_path: Path) -> MethodFit:
    """Load the weights of an encoder that a study pretrained, with the metadata that describes the network."""
    metadata = store.read_metadata(checkpoint_path)
    encoder_metadata = {name: metadata[name] for name in ("architecture", "input", "weights")}
    return MethodFit(store.load_arrays(checkpoint_path), encoder_metadata)


def _convert_to_paths(X: ScanPaths) -> list[Path]:
    """Convert a non-empty sequence, iterator or single-column table of paths to a list."""
    items = list(X) if isinstance(X, Iterator) else X
    scan_paths = [Path(item) for item in np.asarray(items, dtype=object).ravel()]
    if not scan_paths:
        raise UserError("Give at least one scan.")
    return scan_paths


@cache
def _get_volume_cache() -> TemporaryDirectory[str]:
    """Return the directory for preprocessed volumes, which all transformers share and which is deleted at exit."""
    return TemporaryDirectory(prefix="brainsweep-")
