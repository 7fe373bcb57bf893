"""The linear probe: an L2-penalised generalised linear model, whose penalty is tuned by inner cross-validation."""

from collections.abc import Iterator, Sequence
from typing import Self, Unpack, override

import numpy as np

from brainsweep.estimators.corrections import CorrectionPipeline
from brainsweep.estimators.exact_solver import ExactSolver
from brainsweep.estimators.inputs import ProbeInput, as_probe_input
from brainsweep.estimators.iterative_solver import IterativeSolver
from brainsweep.estimators.probe import SingleBlockProbe, StandardisingMixin
from brainsweep.estimators.scaling import Standardiser, iter_column_chunks
from brainsweep.estimators.training_set import RowMetadata, Split, TrainingSet

# Ridge's alpha, or 1 / C of logistic regression, is one of these times the number of features. Strongest first.
PENALTIES_PER_FEATURE = np.logspace(2, -4, 13)

# The exact solver is the faster one if either the rows or the features are at most this many.
MAX_SMALL_DIMENSION = 1000
# It still is while n_rows² is at most this multiple of n_features, up to `MAX_EXACT_ROWS`.
MAX_SQUARED_ROWS_PER_FEATURE = 300
MAX_EXACT_ROWS = 6000
# The iterative solver skips the weaker penalties, which take longest, once this many were worse than the best.
MAX_WORSE_PENALTIES = 2

Solver = ExactSolver | IterativeSolver


class LinearProbe(StandardisingMixin, SingleBlockProbe):
    """Fit ridge, class-balanced logistic or Cox regression to the standardised features.

    Each inner fold fits its own corrections. Simulated copies are held out with their subjects, and count in the
    choice of the penalty and of the threshold.

    Attributes
    ----------
    coefficients_ : ndarray of shape (n_features, n_outputs)
    intercepts_ : ndarray of shape (n_outputs,)
        The model of the standardised features.
    penalty_ : float
        The chosen L2 penalty.
    held_out_raw_outputs_ : ndarray of shape (n_rows + n_copies, n_outputs)
        The raw outputs of each training row and copy, from the inner fold that held it out. They are not saved.
    """

    description = "an L2-regularised linear model, tuned by inner cross-validation"
    unsaved_attributes = SingleBlockProbe.unsaved_attributes | {"held_out_raw_outputs_"}

    @override
    def fit(self, X: np.ndarray | ProbeInput, y: np.ndarray, **metadata: Unpack[RowMetadata]) -> Self:
        X = as_probe_input(X)
        training_set = TrainingSet(self.family, y, self.seed, **metadata)
        all_rows = np.arange(len(training_set.targets))
        splits = list(training_set.iter_inner_splits())

        search = _PenaltySearch(X, training_set)
        if X.nuisance.is_empty:
            solver = self._fit_preprocessing(X, training_set, all_rows)
            search.evaluate_splits(solver, splits)
        else:
            for split in splits:
                search.evaluate_splits(self._fit_preprocessing(X, training_set, split.training), [split])
            solver = self._fit_preprocessing(X, training_set, all_rows)
        best_index = search.find_best_index()

        # Each solution is the start of the next, so the final fit follows the path down to the best penalty.
        *_, (model,) = solver.iter_solutions(training_set, [all_rows], search.penalties[: best_index + 1])
        self.coefficients_ = solver.convert_to_feature_coefficients(model.coefficients)
        self.intercepts_ = model.intercepts
        self.penalty_ = search.penalties[best_index]
        self.held_out_raw_outputs_ = search.raw_outputs[best_index]
        held_out_outputs = self.family.apply_inverse_link(self.held_out_raw_outputs_)
        self._fit_threshold(held_out_outputs[None], search.targets, search.weights)
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Compute the raw outputs, such as logits.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_features)
            Features that are already corrected, as from `transform`.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
        """
        standardiser = self._get_standardiser()
        products = (
            standardiser.transform_columns(X, columns) @ self.coefficients_[columns]
            for columns in iter_column_chunks(X)
        )
        return sum(products) + self.intercepts_

    @override
    def _compute_outputs(self, X: np.ndarray) -> np.ndarray:
        return self.family.apply_inverse_link(self.decision_function(X))[None]

    def _fit_preprocessing(self, X: ProbeInput, training_set: TrainingSet, rows: np.ndarray) -> Solver:
        """Fit the corrections on `rows` and the standardisation on all rows, and return a solver for the result.

        Each call replaces `corrections_`, `mean_` and `scale_`. The invariance to copies is left to the solver.
        """
        self.corrections_ = CorrectionPipeline()
        features, _, copies = self.corrections_.fit_nuisance_steps(X, training_set, rows)
        standardiser = self._fit_standardiser(features)
        matrices = [features] if copies is None else [features, copies]
        if needs_iterative_solver(features):
            return IterativeSolver(matrices, standardiser)
        return ExactSolver(matrices, standardiser)


class _PenaltySearch:
    """The held-out raw outputs of every row and copy under each penalty, collected over the inner folds."""

    def __init__(self, X: ProbeInput, training_set: TrainingSet) -> None:
        self.training_set = training_set
        self.family = training_set.family
        self.has_copy_features = X.copies is not None
        self.source_rows = training_set.get_source_rows()
        self.targets, self.weights = training_set.get_targets_and_weights_with_copies()
        self.penalties = PENALTIES_PER_FEATURE * X.features.shape[1]
        self.raw_outputs = np.zeros((len(self.penalties), len(self.source_rows), self.family.output_count))
        self.may_stop_early = needs_iterative_solver(X.features)

    def evaluate_splits(self, solver: Solver, splits: Sequence[Split]) -> None:
        """Fit each split under each penalty, and record the outputs of its validation rows and their copies.

        For a large problem, the first call drops the penalties that are clearly too weak.
        """
        held_out_sets = [np.flatnonzero(np.isin(self.source_rows, split.validation)) for split in splits]
        all_held_out = np.concatenate(held_out_sets)
        for index, raw_outputs_by_split in enumerate(self._iter_raw_outputs(solver, splits, held_out_sets)):
            for held_out, raw_outputs in zip(held_out_sets, raw_outputs_by_split, strict=True):
                self.raw_outputs[index, held_out] = raw_outputs
            if self.may_stop_early and self._count_worse_penalties(index, all_held_out) >= MAX_WORSE_PENALTIES:
                self.penalties = self.penalties[: index + 1]
                self.raw_outputs = self.raw_outputs[: index + 1]
                break
        self.may_stop_early = False

    def find_best_index(self) -> int:
        """Return the index of the penalty with the lowest held-out loss."""
        return int(self.family.compute_selection_loss(self.raw_outputs, self.targets, self.weights).argmin())

    def _iter_raw_outputs(
        self, solver: Solver, splits: Sequence[Split], held_out_sets: Sequence[np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Yield, for each penalty, every split's raw outputs for the rows and copies that it holds out."""
        training_row_sets = [split.training for split in splits]
        for models in solver.iter_solutions(self.training_set, training_row_sets, self.penalties):
            joint_products = solver.coordinates @ np.hstack([model.coefficients for model in models])
            products_by_split = np.split(joint_products, len(models), axis=1)
            raw_outputs = []
            for held_out, products, model in zip(held_out_sets, products_by_split, models, strict=True):
                # A block that has no features for the copies, such as a table, gives a copy its original's output.
                coordinate_rows = held_out if self.has_copy_features else self.source_rows[held_out]
                raw_outputs.append(products[coordinate_rows] + model.intercepts)
            yield raw_outputs

    def _count_worse_penalties(self, last_index: int, rows: np.ndarray) -> int:
        """Count the penalties up to `last_index` that follow the one with the lowest loss on `rows`."""
        raw_outputs = self.raw_outputs[: last_index + 1, rows]
        losses = self.family.compute_selection_loss(raw_outputs, self.targets[rows], self.weights[rows])
        return last_index - int(losses.argmin())


def needs_iterative_solver(X: np.ndarray) -> bool:
    """Return whether the feature matrix `X` is so large that the iterative solver is faster than the exact one."""
    row_count, feature_count = X.shape
    max_exact_rows = min(MAX_EXACT_ROWS, (MAX_SQUARED_ROWS_PER_FEATURE * feature_count) ** 0.5)
    return min(row_count, feature_count) > MAX_SMALL_DIMENSION and row_count > max_exact_rows


def project_onto_span(training: ProbeInput, test: ProbeInput, shared_scale: bool) -> tuple[ProbeInput, ProbeInput]:
    """Standardise features, and express them in an orthonormal basis of their span.

    A `LinearProbe` with `shared_scale=True` finds the same model on the result, much faster. This pays when one set of
    features is fitted to many targets, as in a permutation test.

    Parameters
    ----------
    training
        The training features and any copies. Their nuisance variables are dropped.
    test
        The features to predict from.
    shared_scale
        The setting of the probe that would have been fitted on the original features.

    Returns
    -------
    training, test : ProbeInput
        The inputs in the new basis.
    """
    matrices = [training.features, test.features]
    if training.copies is not None:
        matrices.append(training.copies)
    standardiser = Standardiser(shared_scale=shared_scale).fit(training.features)
    coordinates = ExactSolver(matrices, standardiser).coordinates
    boundaries = np.cumsum([len(training.features), len(test.features)])
    training_features, test_features, copies = np.split(coordinates, boundaries)
    return ProbeInput(training_features, copies=copies if len(copies) else None), ProbeInput(test_features)
