"""Whole pretraining runs, in one process and in several."""

import math

import pytest
import torch

from brainsweep.config.methods.vit import MIN_CONTEXT_GAIN, JepaSettings, MaeSettings
from brainsweep.training.pretraining.launch import launch_pretraining
from brainsweep.training.pretraining.trainer import Pretrainer
from brainsweep.utils import store
from tests.training.pretraining_runs import (
    BACKGROUND,
    VOLUMES,
    assert_same_run,
    create_config,
    for_mae_and_jepa,
    load_losses,
    run_pretraining,
)

# It starts two tasks with the variables that `srun` would set.
MOCK_SRUN_SCRIPT = 'for n in 0 1; do SLURM_PROCID=$n SLURM_LOCALID=$n SLURM_NTASKS=2 "$@" & done; wait'
MOCK_SRUN_COMMAND = ["sh", "-c", MOCK_SRUN_SCRIPT, "sh"]


@for_mae_and_jepa
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_pretraining_reduces_the_loss(tmp_path, settings_class, precision):
    config = create_config(tmp_path, settings_class, precision=precision, epochs=15, learning_rate=3e-3)
    outcome = run_pretraining(config)
    assert outcome["status"] == "stable"
    assert outcome["step"] == math.ceil(15 * 7 / 4)
    assert outcome["precision"] == precision
    losses = load_losses(config)
    assert losses[-4:].mean() < 0.9 * losses[:4].mean()


@for_mae_and_jepa
def test_micro_batches_and_processes_equal_one_batch(working_directory, settings_class):
    single_batch_config = create_config(working_directory / "single", settings_class, batch_size=5, device_batch=5)
    run_pretraining(single_batch_config)

    micro_batch_config = create_config(working_directory / "micro", settings_class, batch_size=5, device_batch=2)
    run_pretraining(micro_batch_config)
    assert_same_run(micro_batch_config, single_batch_config, tolerance=1e-4)

    distributed_config = create_config(working_directory / "distributed", settings_class, batch_size=5, device_batch=2)
    launch_pretraining(distributed_config, MOCK_SRUN_COMMAND)
    assert store.read_metadata(distributed_config.outcome_path)["processes"] == 2
    assert_same_run(distributed_config, single_batch_config, tolerance=1e-4)


def test_processes_beyond_the_batch_size_exit(working_directory):
    config = create_config(working_directory, MaeSettings, batch_size=1, epochs=1)
    launch_pretraining(config, MOCK_SRUN_COMMAND)
    assert store.read_metadata(config.outcome_path)["processes"] == 1


def test_divergence_makes_the_run_infeasible(tmp_path):
    config = create_config(tmp_path, MaeSettings, [1e30 * volume for volume in VOLUMES])
    outcome = run_pretraining(config)
    assert outcome["status"] == "infeasible"
    assert outcome["step"] == 1
    assert outcome["evidence"].startswith("the loss was nan")
    assert not config.encoder_path.exists()


def test_collapse_makes_the_run_infeasible(tmp_path):
    config = create_config(tmp_path, JepaSettings, learning_rate=1e-9, start_rate=0)
    trainer = Pretrainer(config)
    trainer.objective.encoder.norm.bias.data.fill_(1e4)  # every output token is now nearly equal to this bias
    trainer.run()
    assert "collapsed" in store.read_metadata(config.outcome_path)["evidence"]


@for_mae_and_jepa
def test_context_gain_is_high_only_if_visible_patches_predict_hidden_ones(tmp_path, settings_class):
    is_foreground = VOLUMES[0] > BACKGROUND
    stripes = torch.arange(24.0).remainder(4).expand(24, 24, 24) - 1.5
    # Each volume has one of two opposite patterns, which any visible patch reveals.
    striped_volumes = [torch.where(is_foreground, (-1) ** index * stripes, BACKGROUND) for index in range(8)]
    noise_volumes = [
        torch.where(is_foreground, torch.rand((24,) * 3, generator=torch.manual_seed(seed)), BACKGROUND)
        for seed in range(8)
    ]
    settings = {"epochs": 50, "learning_rate": 1e-2, "warm_up": 0.1}
    if settings_class is JepaSettings:
        settings["momentum"] = 0.99999

    striped_outcome = run_pretraining(create_config(tmp_path / "stripes", settings_class, striped_volumes, **settings))
    noise_outcome = run_pretraining(create_config(tmp_path / "noise", settings_class, noise_volumes, **settings))
    assert abs(noise_outcome["context_gain"]) < MIN_CONTEXT_GAIN < 0.1 < striped_outcome["context_gain"]
