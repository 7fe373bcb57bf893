"""The AdamW and few-shot probes, against torch."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from brainsweep.estimators import adamw
from brainsweep.estimators.scaling import Standardiser
from brainsweep.estimators.training_set import TrainingSet
from tests.estimators.support import create_family, simulate_dataset, simulate_training_set

MAX_EPOCHS = 40
EARLY_STOPPING_EPOCHS = 4
# At this rate the heads stop at different epochs.
LEARNING_RATE = 0.01
# The bias's first gradient is only rounding error, which a small epsilon would amplify.
EPSILON = 1e-2


def train_head_with_torch(X, training_set, rows, weight_decay, validation_rows, batch_size):
    """Train one head with torch's AdamW, and return its weights and bias at the best epoch."""
    family = training_set.family
    targets = training_set.targets
    class_count = family.output_count if family.output_count > 1 else 0
    layer = torch.nn.Linear(X.shape[1], class_count if class_count > 2 else 1)
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.zeros_(layer.bias)
    optimiser = torch.optim.AdamW(layer.parameters(), LEARNING_RATE, eps=EPSILON, weight_decay=weight_decay)
    target_mean = 0 if class_count else targets[rows].mean()
    target_sd = 1 if class_count else targets[rows].std()

    def compute_loss(batch):
        """Return the mean squared error of the standardised target, or the class-balanced cross-entropy."""
        logits = layer(torch.from_numpy(X[batch]))
        batch_targets = torch.from_numpy(targets[batch])
        if not class_count:
            return ((logits[:, 0] - (batch_targets - target_mean) / target_sd) ** 2).mean()
        class_weights = torch.tensor(len(rows) / class_count / np.bincount(targets[rows])).float()
        logits = F.pad(logits, (int(class_count == 2), 0))
        return F.cross_entropy(logits, batch_targets, class_weights, reduction="none").mean()

    rng = np.random.default_rng(0)
    validation_targets, validation_weights = training_set.get_targets_and_weights(validation_rows)
    heads = []
    errors = []
    for epoch in range(MAX_EPOCHS):
        order = rng.permutation(rows)
        batches = np.split(order, range(batch_size, len(order), batch_size)) if batch_size else [rows]
        for batch in batches:
            optimiser.zero_grad()
            compute_loss(batch).backward()
            optimiser.step()
        head = torch.column_stack([layer.weight * target_sd, layer.bias * target_sd + target_mean]).detach().numpy()
        outputs = adamw.apply_heads(head[None], X[validation_rows], family)
        heads.append(head)
        errors.append(family.compute_validation_error(outputs, validation_targets, validation_weights)[0])
        if epoch - np.argmin(errors) >= EARLY_STOPPING_EPOCHS:
            break
    return heads[np.argmin(errors)]


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_train_heads_matches_torch_for_each_head(class_count, batch_size, monkeypatch):
    monkeypatch.setattr(adamw, "MAX_EPOCHS", MAX_EPOCHS)
    monkeypatch.setattr(adamw, "EARLY_STOPPING_EPOCHS", EARLY_STOPPING_EPOCHS)
    monkeypatch.setattr(adamw, "LEARNING_RATE", LEARNING_RATE)
    monkeypatch.setattr(adamw, "EPSILON", EPSILON)
    X, training_set = simulate_training_set(class_count)
    X = Standardiser().fit_transform(X)
    # Heads that are trained in batches share one order, and so need the same rows.
    row_sets = [np.arange(40), np.arange(40) if batch_size else np.arange(30, 55)]
    weight_decays = np.array([0, 5.0])
    validation_rows = np.arange(90, 120)

    heads, _ = adamw.train_heads(X, training_set, row_sets, weight_decays, validation_rows, batch_size)

    for actual, rows, weight_decay in zip(heads, row_sets, weight_decays, strict=True):
        expected = train_head_with_torch(X, training_set, rows, weight_decay, validation_rows, batch_size)
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(("class_count", "shot_counts"), [(2, [1, 2, 4, 8, 16, 32]), (0, [8, 16, 32, 64])])
def test_fewshot_probe_trains_all_draws_at_once_and_improves_with_shots(class_count, shot_counts, monkeypatch):
    train_heads = Mock(wraps=adamw.train_heads)
    monkeypatch.setattr(adamw, "train_heads", train_heads)
    features, targets = simulate_dataset(class_count, row_count=330, feature_count=60)
    family = create_family(class_count)

    probe = adamw.FewshotProbe(family).fit(features[:130], targets[:130])

    decay_search_rows, draws = (call.args[2] for call in train_heads.call_args_list)
    assert len(decay_search_rows) == 5
    assert len(draws) == 10 * len(shot_counts)
    assert probe.shots_.tolist() == np.repeat(shot_counts, 10).tolist()
    validation_rows = TrainingSet(family, targets[:130]).split_for_validation().validation
    for rows, shot_count in zip(draws, probe.shots_, strict=True):
        assert set(rows).isdisjoint(validation_rows)
        class_sizes = np.bincount(targets[rows]) if class_count else np.array([len(rows)])
        assert class_sizes.tolist() == [shot_count] * (class_count or 1)
    errors = family.compute_validation_error(probe.predict_variants(features[130:]), targets[130:], np.ones(200))
    assert errors[-10:].mean() < errors[:10].mean()
