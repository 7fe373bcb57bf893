"""One fold's model: blocks of features, followed by a probe.

A study's scoring and a saved model's predictions both use it, so they agree. A *block* is one method's features, or
columns of a table. A *case* is whatever the blocks accept to identify one visit: a planned case in a study, and a
preprocessed visit in `predict`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from sklearn.base import clone

from brainsweep.estimators.base import add_prefix, select_prefix
from brainsweep.estimators.factory import get_probe_class
from brainsweep.estimators.imputation import RidgeImputer
from brainsweep.estimators.inputs import Nuisance, ProbeInput
from brainsweep.estimators.linear import MAX_EXACT_ROWS, LinearProbe, project_onto_span
from brainsweep.estimators.probe import BaseProbe
from brainsweep.estimators.stacking import StackedProbe
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.utils.store import Arrays

IMPUTER_PREFIX_TEMPLATE = "imputer-{block_index}"  # of an imputer's arrays in a fold's file
FALLBACK_PREFIX = "fallback"  # of the fallback stack's arrays in a fold's file


class FeatureBlock(Protocol):
    """A source of features, which a study has stored or which are computed from new scans.

    Attributes
    ----------
    has_common_scale
        Whether the features share one unit, so that they are scaled together and not one by one.
    is_corrected
        Whether the task's `harmonise` and `adjust` apply to the features.
    """

    has_common_scale: bool
    is_corrected: bool

    def get_features(self, cases: Sequence[Any], fold: int) -> np.ndarray:
        """Return the features of `cases` under the unsupervised fit of `fold`, with shape (n_cases, n_features)."""
        ...


class BlockFitData(NamedTuple):
    """What fitting needs of one block, besides the training cases' features.

    Attributes
    ----------
    copy_features : ndarray of shape (n_copies, n_features), optional
        The features of copies of training scans under simulated scanners, which the probe is to be invariant to.
    optional_mask : ndarray of shape (n_features,), bool, optional
        True for the features that a scan may lack. A single probe imputes them, and a stack has a fallback.
    """

    copy_features: np.ndarray | None = None
    optional_mask: np.ndarray | None = None


class FoldPrediction(NamedTuple):
    """One fold's predictions for some cases.

    Attributes
    ----------
    outputs : ndarray of shape (n_variants, n_cases, n_outputs)
        The class scores or values of each variant of the probe. Only a few-shot probe has several variants.
    distances : ndarray of shape (n_blocks, n_cases)
        Each case's distance from the training mean in each block: the root mean square of its standardised features.
    """

    outputs: np.ndarray
    distances: np.ndarray


class FoldModel:
    """The imputers and the probe of one fold.

    Parameters
    ----------
    task
        The task, which gives the probe its loss.
    blocks
        The sources of features. With several, a linear probe is fitted on each, and they are stacked.
    nuisance_blocks
        Two entries: the columns that are adjusted for, and the sites that are harmonised. Either may be None.
    probe_name
        The probe to use if there is one block.
    fold
        The index of the fold.
    seed
        The seed of the probe's inner splits.

    Attributes
    ----------
    fallback : BaseProbe or None
        A second stack, fitted without the optional features, which predicts the cases that lack any. Imputed values
        would give a weak member the weight that it earned with the true ones. None for a single block, if no optional
        feature is used, and for a model of format 3 or earlier.
    """

    def __init__(
        self,
        task: ScanLevelTask,
        blocks: Sequence[FeatureBlock],
        nuisance_blocks: Sequence[FeatureBlock | None],
        probe_name: str,
        fold: int,
        seed: int = 0,
    ) -> None:
        self.blocks = blocks
        self.nuisance_blocks = nuisance_blocks
        self.fold = fold
        probe_class = StackedProbe if len(blocks) > 1 else get_probe_class(probe_name)
        shared_scale = self._unwrap_single([block.has_common_scale for block in blocks])
        self.estimator: BaseProbe = probe_class(task.family, seed=seed, shared_scale=shared_scale)
        self.imputers: dict[int, RidgeImputer] = {}  # by block index
        self.fallback: BaseProbe | None = None

    def fit(
        self, cases: Sequence[Any], targets: np.ndarray, fit_data: Sequence[BlockFitData], **metadata: Any
    ) -> Arrays:
        """Fit the imputers and the probe.

        Parameters
        ----------
        cases
            The fold's training cases.
        targets : ndarray with n_cases rows
            Their encoded targets.
        fit_data
            One entry per block.
        **metadata
            The keyword arguments of the probe's `fit`, such as `subjects` and `groups`.

        Returns
        -------
        Arrays
            The fitted state, for `load_arrays`.
        """
        self._fit_imputers(cases, fit_data)
        inputs = self._build_training_inputs(cases, fit_data)
        arrays = self.estimator.fit(self._unwrap_single(inputs), targets, **metadata).to_arrays()
        for block_index, imputer in self.imputers.items():
            arrays |= add_prefix(IMPUTER_PREFIX_TEMPLATE.format(block_index=block_index), imputer.to_arrays())
        if self.fallback is not None:
            self.fallback.fit(self._drop_optional_features(inputs), targets, **metadata)
            arrays |= add_prefix(FALLBACK_PREFIX, self.fallback.to_arrays())
        return arrays

    def create_refit_function(
        self,
        training_cases: Sequence[Any],
        test_cases: Sequence[Any],
        fit_data: Sequence[BlockFitData],
        **metadata: Any,
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Read the features once, and return a function that refits the probe on any targets.

        A permutation test calls that function once per permutation.

        This replaces the model's imputers with ones fitted on `training_cases`. The refits use a clone of the probe.

        Parameters
        ----------
        training_cases, test_cases
            The cases to fit on, and those to predict.
        fit_data, **metadata
            As for `fit`.

        Returns
        -------
        callable
            Maps targets for `training_cases` to outputs of shape (n_test_cases, n_outputs).
        """
        self._fit_imputers(training_cases, fit_data)
        training_inputs = self._build_training_inputs(training_cases, fit_data)
        test_inputs, is_incomplete = self._build_inputs(test_cases)
        refit_estimator = self._prepare_refit(training_inputs, test_inputs, metadata)
        if self.fallback is None or not is_incomplete.any():
            return refit_estimator

        refit_fallback = self._prepare_refit(
            self._drop_optional_features(training_inputs), self._drop_optional_features(test_inputs), metadata
        )
        return lambda targets: np.where(is_incomplete[:, None], refit_fallback(targets), refit_estimator(targets))

    def load_arrays(self, arrays: Arrays) -> Self:
        """Restore the state that `fit` returned, and return this model."""
        self.estimator.load_arrays(arrays)
        self.imputers = {}
        for block_index in range(len(self.blocks)):
            imputer_arrays = select_prefix(IMPUTER_PREFIX_TEMPLATE.format(block_index=block_index), arrays)
            if imputer_arrays:
                self.imputers[block_index] = RidgeImputer().load_arrays(imputer_arrays)
        fallback_arrays = select_prefix(FALLBACK_PREFIX, arrays)
        self.fallback = clone(self.estimator).load_arrays(fallback_arrays) if fallback_arrays else None
        return self

    def predict(self, cases: Sequence[Any]) -> FoldPrediction:
        """Return the outputs for `cases`, and their distances from the training subjects."""
        inputs, is_incomplete = self._build_inputs(cases)
        outputs, distances = self.estimator.predict_with_distances(self._unwrap_single(inputs))
        if self.fallback is not None and is_incomplete.any():
            fallback_outputs = self.fallback.predict_variants(self._drop_optional_features(inputs))
            outputs[:, is_incomplete] = fallback_outputs[:, is_incomplete]
        return FoldPrediction(outputs, distances)

    def _prepare_refit(
        self, training_inputs: list[ProbeInput], test_inputs: list[ProbeInput], metadata: dict[str, Any]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that fits a clone of the probe on any targets, and predicts from `test_inputs`."""
        training_inputs = list(training_inputs)
        test_inputs = list(test_inputs)
        estimator = clone(self.estimator)

        is_linear = isinstance(estimator, StackedProbe | LinearProbe)
        has_nuisances = any(block is not None for block in self.nuisance_blocks)
        if is_linear and not has_nuisances and len(training_inputs[0].features) <= MAX_EXACT_ROWS:
            # A linear probe finds the same model much faster in the span of the rows, which is already scaled.
            for index, block in enumerate(self.blocks):
                training_inputs[index], test_inputs[index] = project_onto_span(
                    training_inputs[index], test_inputs[index], block.has_common_scale
                )
            estimator.set_params(shared_scale=self._unwrap_single([True] * len(self.blocks)))

        def refit_and_predict(targets: np.ndarray) -> np.ndarray:
            """Fit on `targets`, and return the first variant's outputs for the test cases."""
            estimator.fit(self._unwrap_single(training_inputs), targets, **metadata)
            return estimator.predict_variants(self._unwrap_single(test_inputs))[0]

        return refit_and_predict

    def _fit_imputers(self, cases: Sequence[Any], fit_data: Sequence[BlockFitData]) -> None:
        """Fit an imputer for each block that has optional features, and create the unfitted `fallback` if any."""
        self.imputers = {}
        for block_index, (block, block_data) in enumerate(zip(self.blocks, fit_data, strict=True)):
            if block_data.optional_mask is not None:
                features = block.get_features(cases, self.fold)
                self.imputers[block_index] = RidgeImputer().fit(features, block_data.optional_mask)
        uses_optional_features = any(not imputer.ignored_ for imputer in self.imputers.values())
        self.fallback = clone(self.estimator) if uses_optional_features and len(self.blocks) > 1 else None

    def _build_training_inputs(self, cases: Sequence[Any], fit_data: Sequence[BlockFitData]) -> list[ProbeInput]:
        """Return each block's probe input for `cases`, with the features of any simulated copies."""
        inputs, _ = self._build_inputs(cases)
        for block_index, block_data in enumerate(fit_data):
            if block_data.copy_features is not None:
                copy_features = self._impute(block_index, block_data.copy_features)
                inputs[block_index] = inputs[block_index]._replace(copies=copy_features)
        return inputs

    def _build_inputs(self, cases: Sequence[Any]) -> tuple[list[ProbeInput], np.ndarray]:
        """Return each block's imputed features with their nuisances, and the mask of the cases that were imputed."""
        covariates, sites = (
            None if block is None else block.get_features(cases, self.fold) for block in self.nuisance_blocks
        )
        nuisance = Nuisance(covariates, sites)
        inputs = []
        is_incomplete = np.zeros(len(cases), bool)
        for block_index, block in enumerate(self.blocks):
            features = block.get_features(cases, self.fold)
            if block_index in self.imputers:
                is_incomplete |= np.isnan(features[:, self.imputers[block_index].optional_]).any(axis=1)
            features = self._impute(block_index, features)
            inputs.append(ProbeInput(features, nuisance if block.is_corrected else Nuisance()))
        return inputs, is_incomplete

    def _drop_optional_features(self, inputs: list[ProbeInput]) -> list[ProbeInput]:
        """Return the blocks' inputs with only their required features, as `fallback` reads them."""
        reduced_inputs = list(inputs)
        for block_index, imputer in self.imputers.items():
            features, nuisance, copies = inputs[block_index]
            is_required = ~imputer.optional_
            reduced_copies = None if copies is None else copies[:, is_required]
            reduced_inputs[block_index] = ProbeInput(features[:, is_required], nuisance, reduced_copies)
        return reduced_inputs

    def _impute(self, block_index: int, features: np.ndarray) -> np.ndarray:
        """Fill in the missing optional features of one block, if it has any."""
        if block_index not in self.imputers:
            return features
        return self.imputers[block_index].transform(features)

    def _unwrap_single[T](self, values_by_block: list[T]) -> list[T] | T:
        """Return the list for a stacked probe, and its only element for any other probe."""
        return values_by_block if len(self.blocks) > 1 else values_by_block[0]
