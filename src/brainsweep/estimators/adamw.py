"""The linear and few-shot probes of table A7 of the cost–utility study.

Both train linear heads with AdamW, and stop early on the validation split. AdamW updates each weight independently, so
many heads are trained at once as one array of shape (n_heads, n_free_outputs, n_features + 1). The last column holds
the bias. Of two classes only the second has a logit, and the first is fixed at zero.
"""

from typing import override

import numpy as np

from brainsweep.estimators.families import Family
from brainsweep.estimators.probe import Probe, StandardisingMixin
from brainsweep.estimators.training_set import Split, TrainingSet
from brainsweep.utils.text import PREBRAIN_PAPER, mark_citation

ADAMW_PAPER = mark_citation("Loshchilov and Hutter (2019). Decoupled weight decay regularization. ICLR.")

LEARNING_RATE = 1e-4
EPSILON = 1e-8
WEIGHT_DECAYS = np.array([0, 1e-4, 1e-3, 1e-2, 1e-1])
MAX_EPOCHS = 300
# A head stops after this many epochs without a lower validation error.
EARLY_STOPPING_EPOCHS = 40
BATCH_SIZE = 64

SHOTS_PER_CLASS = (1, 2, 4, 8, 16, 32)
SHOTS_FOR_REGRESSION = (8, 16, 32, 64, 128)
DRAWS_PER_SHOT_COUNT = 10


class AdamwProbe(StandardisingMixin, Probe):
    """Train a linear head on the standardised features, with the weight decay chosen on the validation split.

    Attributes
    ----------
    heads_ : ndarray of shape (n_variants, n_free_outputs, n_features + 1)
        The weights and biases.
    decay_ : float
        The chosen weight decay.
    """

    description = f"a linear head trained with AdamW {ADAMW_PAPER}, as in the cost–utility study {PREBRAIN_PAPER}"

    @override
    def _fit_model(self, X: np.ndarray, training_set: TrainingSet) -> None:
        split = training_set.split_for_validation()
        standardised = self._fit_standardiser(X[split.training]).transform(X)
        self._fit_heads(standardised, training_set, split)
        outputs = apply_heads(self.heads_, standardised[split.validation], self.family)
        self._fit_threshold(outputs, *training_set.get_targets_and_weights(split.validation))

    def _fit_heads(self, X: np.ndarray, training_set: TrainingSet, split: Split) -> None:
        """Train one head per weight decay on the standardised features `X`, and keep the best."""
        row_sets = [split.training] * len(WEIGHT_DECAYS)
        heads, errors = train_heads(X, training_set, row_sets, WEIGHT_DECAYS, split.validation, BATCH_SIZE)
        best_index = int(errors.argmin())
        self.heads_ = heads[best_index : best_index + 1]
        self.decay_ = WEIGHT_DECAYS[best_index]

    @override
    def _compute_outputs(self, X: np.ndarray) -> np.ndarray:
        return apply_heads(self.heads_, self._get_standardiser().transform(X), self.family)


class FewshotProbe(AdamwProbe):
    """Train linear heads on random draws of a few subjects, with one variant per draw.

    The heads use the weight decay that was chosen with the whole training split. A number of shots that the split
    cannot supply is left out.

    Attributes
    ----------
    shots_ : ndarray of shape (n_variants,)
        The number of subjects in each draw: per class, or in total for a regression.
    repeat_ : ndarray of shape (n_variants,)
        The index of each draw among those with the same number of shots.
    """

    description = f"a linear head on a few subjects {PREBRAIN_PAPER}"

    @override
    def _fit_heads(self, X: np.ndarray, training_set: TrainingSet, split: Split) -> None:
        """Choose the weight decay, and then replace the head with one per draw."""
        super()._fit_heads(X, training_set, split)
        has_classes = training_set.class_indices.any()
        draws = {}
        for shot_count in SHOTS_PER_CLASS if has_classes else SHOTS_FOR_REGRESSION:
            for repeat in range(DRAWS_PER_SHOT_COUNT):
                rows = _draw_subjects(training_set, split.training, shot_count, repeat)
                if rows is not None:
                    draws[shot_count, repeat] = rows

        if draws:
            weight_decays = np.full(len(draws), self.decay_)
            row_sets = list(draws.values())
            self.heads_, _ = train_heads(X, training_set, row_sets, weight_decays, split.validation, batch_size=None)
        else:
            self.heads_ = self.heads_[:0]
        self.shots_, self.repeat_ = np.array(list(draws), int).reshape(-1, 2).T


def train_heads(
    X: np.ndarray,
    training_set: TrainingSet,
    row_sets: list[np.ndarray],
    weight_decays: np.ndarray,
    validation_rows: np.ndarray,
    batch_size: int | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Train one linear head per set of rows, starting from zero, with early stopping.

    Parameters
    ----------
    X : ndarray of shape (n_rows, n_features)
        The standardised features, as float32.
    training_set
        The targets and weights of those rows.
    row_sets
        For each head, the indices of its training rows.
    weight_decays : ndarray of shape (n_heads,)
        The weight decay of each head.
    validation_rows
        The indices of the rows that decide when each head stops.
    batch_size
        The number of rows per step, in an order that all heads share. With None, each step uses all rows.

    Returns
    -------
    heads : ndarray of shape (n_heads, n_free_outputs, n_features + 1)
        Each head at its best epoch, in the target's own units.
    errors : ndarray of shape (n_heads,)
        The validation error of each at that epoch.
    """
    loss = _HeadLoss(X, training_set, row_sets)
    optimiser = _AdamwOptimiser(loss.head_shape, weight_decays)
    validation_features = X[validation_rows]
    validation_targets, validation_weights = training_set.get_targets_and_weights(validation_rows)
    family = training_set.family

    best_heads = np.zeros(loss.head_shape)
    best_errors = np.full(len(row_sets), np.inf)
    epochs_since_best = np.zeros(len(row_sets), int)
    active_heads = np.arange(len(row_sets))
    rng = np.random.default_rng(training_set.seed)

    for _ in range(MAX_EPOCHS):
        order = rng.permutation(loss.rows)
        batches = np.split(order, range(batch_size, len(order), batch_size)) if batch_size else [loss.rows]
        for batch in batches:
            optimiser.step(loss.compute_gradient(optimiser.parameters, active_heads, batch))

        heads = loss.restore_target_units(optimiser.parameters, active_heads)
        outputs = apply_heads(heads, validation_features, family)
        errors = family.compute_validation_error(outputs, validation_targets, validation_weights)
        has_improved = errors < best_errors[active_heads]
        best_heads[active_heads[has_improved]] = heads[has_improved]
        best_errors[active_heads[has_improved]] = errors[has_improved]
        epochs_since_best[active_heads] = np.where(has_improved, 0, epochs_since_best[active_heads] + 1)

        continues = epochs_since_best[active_heads] < EARLY_STOPPING_EPOCHS
        if not continues.any():
            break
        if not continues.all():
            active_heads = active_heads[continues]
            optimiser.keep_heads(continues)
    return best_heads.astype(np.float32), best_errors


def apply_heads(heads: np.ndarray, X: np.ndarray, family: Family) -> np.ndarray:
    """Compute the outputs of several heads in one matrix product.

    Parameters
    ----------
    heads : ndarray of shape (n_heads, n_free_outputs, n_features + 1)
        The weights and biases.
    X : ndarray of shape (n_rows, n_features)
        The standardised features.
    family
        The link function.

    Returns
    -------
    ndarray of shape (n_heads, n_rows, n_outputs)
    """
    head_count, free_count, column_count = heads.shape
    weight_matrix = heads.reshape(-1, column_count)[:, :-1]
    raw = (weight_matrix @ X.T).reshape(head_count, free_count, len(X)) + heads[..., -1:]
    raw = np.pad(raw.astype(float), [(0, 0), (family.fixed_output_count, 0), (0, 0)])
    return family.apply_inverse_link(raw.swapaxes(1, 2))


class _HeadLoss:
    """The training loss of several heads, each with its own rows and its own standardisation of the target."""

    def __init__(self, X: np.ndarray, training_set: TrainingSet, row_sets: list[np.ndarray]) -> None:
        self.X = X
        self.family = training_set.family
        self.rows = np.unique(np.concatenate(row_sets))

        # Each head's weights sum to one, and are zero outside its rows.
        self.row_weights = np.zeros((len(row_sets), len(X)), np.float32)
        scalings = []
        for head_weights, rows in zip(self.row_weights, row_sets, strict=True):
            weights = training_set.compute_weights(rows)
            head_weights[rows] = weights / weights.sum()
            scalings.append(self.family.compute_target_scaling(training_set.targets, head_weights.astype(float)))
        self.target_centres, self.target_scales = np.array(scalings).T

        encoded = self.family.encode_targets(training_set.targets).T[self.family.fixed_output_count :]
        standardised = (encoded - self.target_centres[:, None, None]) / self.target_scales[:, None, None]
        self.targets = standardised.astype(np.float32)  # (n_heads, n_free_outputs, n_rows)
        self.head_shape = (len(row_sets), self.targets.shape[1], X.shape[1] + 1)

    def compute_gradient(self, heads: np.ndarray, head_indices: np.ndarray, batch: np.ndarray) -> np.ndarray:
        """Estimate the gradient at `heads` from the rows in `batch`. `head_indices` are their indices in `row_sets`."""
        features = self.X[batch]
        outputs = apply_heads(heads, features, self.family).swapaxes(1, 2)[:, self.family.fixed_output_count :]
        residuals = outputs.astype(np.float32) - self.targets[head_indices][..., batch]
        batch_factor = self.family.gradient_factor * len(self.rows) / len(batch)
        residuals *= self.row_weights[head_indices][:, None, batch] * batch_factor
        weight_gradient = (residuals.reshape(-1, len(batch)) @ features).reshape(*heads.shape[:2], -1)
        bias_gradient = residuals.sum(axis=2, keepdims=True)
        return np.concatenate([weight_gradient, bias_gradient], axis=2)

    def restore_target_units(self, heads: np.ndarray, head_indices: np.ndarray) -> np.ndarray:
        """Convert heads that predict the standardised target to heads that predict the target itself."""
        restored = heads * self.target_scales[head_indices, None, None].astype(np.float32)
        restored[..., -1] += self.target_centres[head_indices, None]
        return restored


class _AdamwOptimiser:
    """AdamW with β₁ = 0.9 and β₂ = 0.999, in float32, with one weight decay per head."""

    def __init__(self, shape: tuple[int, int, int], weight_decays: np.ndarray) -> None:
        self.parameters = np.zeros(shape, np.float32)
        self.first_moment = np.zeros_like(self.parameters)
        self.second_moment = np.zeros_like(self.parameters)
        self.decay_factors = (1 - LEARNING_RATE * weight_decays[:, None, None]).astype(np.float32)
        self.step_count = 0

    def step(self, gradient: np.ndarray) -> None:
        """Update `parameters` in place."""
        self.step_count += 1
        self.first_moment += 0.1 * (gradient - self.first_moment)
        self.second_moment += 0.001 * (gradient**2 - self.second_moment)
        step_size = LEARNING_RATE / (1 - 0.9**self.step_count)
        denominator = np.sqrt(self.second_moment / (1 - 0.999**self.step_count)) + EPSILON
        self.parameters *= self.decay_factors
        self.parameters -= step_size * self.first_moment / denominator

    def keep_heads(self, head_mask: np.ndarray) -> None:
        """Drop the heads for which `head_mask` is false."""
        self.parameters = self.parameters[head_mask]
        self.first_moment = self.first_moment[head_mask]
        self.second_moment = self.second_moment[head_mask]
        self.decay_factors = self.decay_factors[head_mask]


def _draw_subjects(training_set: TrainingSet, rows: np.ndarray, shot_count: int, repeat: int) -> np.ndarray | None:
    """Draw one of `rows` for each of `shot_count` subjects per class. Return None if a class has too few subjects."""
    shuffled_rows = np.random.default_rng([training_set.seed, shot_count, repeat]).permutation(rows)
    row_by_subject = {training_set.subjects[row]: row for row in shuffled_rows}
    candidates = np.array(list(row_by_subject.values()))
    class_indices = training_set.class_indices
    rows_by_class = [candidates[class_indices[candidates] == index] for index in np.unique(class_indices)]
    if min(map(len, rows_by_class)) < shot_count:
        return None
    return np.concatenate([class_rows[:shot_count] for class_rows in rows_by_class])
