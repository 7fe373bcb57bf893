"""The training loop: checkpoints, resumption, early stopping and failures."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from brainsweep.config.methods.vit import MaeSettings
from brainsweep.training import loop
from brainsweep.training.pretraining.trainer import Pretrainer
from brainsweep.training.segmentation import SegmentationObjective
from brainsweep.training.supervised import (
    ParameterGroup,
    SupervisedConfig,
    SupervisedObjective,
    ValidationResult,
    train_network,
)
from brainsweep.utils import paths, store
from tests.training.lesion_studies import DECODER_SETTINGS, create_lesion_study
from tests.training.pretraining_runs import assert_same_run, create_config, for_mae_and_jepa, run_pretraining


class ScriptedObjective(SupervisedObjective):
    """A model of one weight, which every step lowers, with given validation errors."""

    def __init__(self, errors, loss_scale=1.0, **config):
        self.errors = errors
        self.loss_scale = loss_scale
        self.weights_by_epoch = []
        self.model = nn.Linear(1, 1, bias=False)
        groups = [ParameterGroup([self.model.weight], 0.1)]
        self.config = SupervisedConfig(groups, len(errors), weight_decay=0.0, max_gradient_norm=1.0, **config)

    def iterate_steps(self, epoch, rng):
        yield [self.loss_scale * self.model.weight.sum()]

    def validate(self, epoch):
        self.weights_by_epoch.append(self.model.weight.item())
        return ValidationResult(self.errors[epoch], {"threshold": np.array([epoch])})


@pytest.fixture
def checkpoint_every_iteration(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)


def run_and_record_steps(config, interrupted_step=None):
    """Run pretraining, with an interruption before `interrupted_step` if given, and return the steps that ran."""
    trainer = Pretrainer(config)
    run_iteration = trainer.run_iteration
    steps = []

    def record_step(step, micro_batches):
        if step == interrupted_step:
            raise InterruptedError
        steps.append(step)
        return run_iteration(step, micro_batches)

    trainer.run_iteration = record_step
    if interrupted_step is None:
        trainer.run()
    else:
        with pytest.raises(InterruptedError):
            trainer.run()
    return steps


@for_mae_and_jepa
@pytest.mark.usefixtures("checkpoint_every_iteration")
def test_resumed_pretraining_equals_uninterrupted_run(tmp_path, settings_class):
    expected_config = create_config(tmp_path / "uninterrupted", settings_class)
    run_pretraining(expected_config)
    config = create_config(tmp_path / "interrupted", settings_class)
    assert run_and_record_steps(config, interrupted_step=3) == [0, 1, 2]
    assert run_and_record_steps(config) == [3, 4, 5, 6]
    assert_same_run(config, expected_config, tolerance=0)
    actual_spreads = store.load_arrays(config.outcome_path)["spreads"]
    np.testing.assert_array_equal(actual_spreads, store.load_arrays(expected_config.outcome_path)["spreads"])
    assert not config.checkpoint_path.exists()


@for_mae_and_jepa
@pytest.mark.usefixtures("checkpoint_every_iteration")
def test_checkpoint_with_another_cache_key_is_ignored(tmp_path, settings_class):
    config = create_config(tmp_path, settings_class)
    run_and_record_steps(config, interrupted_step=3)
    other_config = config.model_copy(update={"cache_key": "other settings"})
    assert run_and_record_steps(other_config, interrupted_step=1) == [0]


def test_resumed_segmentation_study_equals_uninterrupted_run(tmp_path, monkeypatch):
    study = create_lesion_study(tmp_path, subject_count=5)
    study.settings["tasks"]["spot"]["decoder"] = DECODER_SETTINGS | {"epochs": 4}
    fold_path = paths.get_fold_model_path("spot", "scratch", "native", "decoder", 0)
    expected = store.load_arrays(study.run_in_process(tmp_path / "uninterrupted") / fold_path)

    iterate_steps = SegmentationObjective.iterate_steps
    started_epochs = []

    def interrupt_third_epoch_once(objective, epoch, rng):
        started_epochs.append(epoch)
        if started_epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return iterate_steps(objective, epoch, rng)

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(SegmentationObjective, "iterate_steps", interrupt_third_epoch_once)
    with pytest.raises(KeyboardInterrupt):
        study.run_in_process(tmp_path)
    actual = store.load_arrays(study.run_in_process(tmp_path) / fold_path)
    assert started_epochs == [0, 1, 2, 2, 3]
    np.testing.assert_equal(actual, expected)


@pytest.mark.usefixtures("checkpoint_every_iteration")
def test_checkpoint_keeps_its_stored_names(tmp_path):
    """A run that an earlier release interrupted must still resume."""
    checkpoint_path = tmp_path / "state.safetensors"
    train_network(ScriptedObjective([1.0]), 0, checkpoint_path, "key")
    expected_names = {"model/weight", "best/weight", "best/threshold", "0/step", "0/exp_avg", "0/exp_avg_sq"}
    assert store.load_arrays(checkpoint_path).keys() == expected_names
    assert store.read_metadata(checkpoint_path).keys() >= {"losses", "errors", "seconds", "waited"}

    config = create_config(tmp_path / "pretraining", MaeSettings)
    run_and_record_steps(config, interrupted_step=1)
    assert store.load_arrays(config.checkpoint_path).keys() >= {"model/mask_token", "model/output.weight", "0/exp_avg"}
    assert store.read_metadata(config.checkpoint_path).keys() >= {"losses", "spreads", "seconds"}


@pytest.mark.parametrize(("warm_up_epochs", "expected_epoch_count"), [(0, 4), (3, 5)])
def test_training_stops_early_and_returns_the_best_epoch(tmp_path, warm_up_epochs, expected_epoch_count):
    errors = [3.0, 1.0, 2.0, 1.0, 2.0, 0.0]
    objective = ScriptedObjective(errors, warm_up_epochs=warm_up_epochs, early_stopping_epochs=2)
    arrays, metadata = train_network(objective, 0, tmp_path / "state.safetensors", "key")
    assert metadata["errors"] == errors[:expected_epoch_count]
    assert metadata["infeasible"] is None
    assert arrays["weight"].item() == objective.weights_by_epoch[1]
    assert arrays["threshold"].tolist() == [1]


@pytest.mark.parametrize(
    ("errors", "loss_scale", "completed_epoch_count", "expected_failure"),
    [
        ([1.0, math.nan], 1.0, 1, "in epoch 2, the validation error was nan"),
        ([1.0, 1.0], torch.nan, 0, "in epoch 1, the loss was nan and the gradient's norm nan"),
    ],
)
def test_failed_training_returns_its_reason_and_no_weights(
    tmp_path, errors, loss_scale, completed_epoch_count, expected_failure
):
    arrays, metadata = train_network(ScriptedObjective(errors, loss_scale), 0, tmp_path / "state.safetensors", "key")
    assert arrays == {}
    assert metadata["infeasible"] == expected_failure
    assert len(metadata["losses"]) == len(metadata["errors"]) == completed_epoch_count
