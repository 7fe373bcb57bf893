"""Short pretraining runs of a tiny network on synthetic volumes."""

import numpy as np
import pytest
import torch

from brainsweep.config.methods.vit import JepaSettings, MaeSettings
from brainsweep.methods.vit.tokens import Tokeniser
from brainsweep.training.pretraining.trainer import Pretrainer, PretrainingConfig
from brainsweep.utils import store
from tests.studies import SHORT_PRETRAINING
from tests.support import make_ellipsoid

VOLUME_SIZE = 24
PATCH_SIZE = 4
GRID_SIZE = VOLUME_SIZE // PATCH_SIZE
BACKGROUND = -2
VOLUMES = [torch.from_numpy(make_ellipsoid(seed)) + BACKGROUND for seed in range(7)]

for_mae_and_jepa = pytest.mark.parametrize("settings_class", [MaeSettings, JepaSettings])


def create_config(directory, settings_class, volumes=VOLUMES, precision="float32", **setting_overrides):
    """Write the token files of `volumes` into `directory`, and return the config of a run on them."""
    token_paths = [directory / f"{index}.safetensors" for index in range(len(volumes))]
    for token_path, volume in zip(token_paths, volumes, strict=True):
        store.save_arrays(token_path, "", Tokeniser(PATCH_SIZE).summarise(volume, 0))
    return PretrainingConfig(
        settings=settings_class(**SHORT_PRETRAINING | setting_overrides),
        volume_size=VOLUME_SIZE,
        precision=precision,
        token_paths=token_paths,
        cache_key="key",
        encoder_path=directory / "encoder.safetensors",
        outcome_path=directory / "outcome.safetensors",
        checkpoint_path=directory / "state.safetensors",
        encoder_metadata={},
    )


def run_pretraining(config):
    """Run pretraining in this process, and return the metadata of its outcome."""
    Pretrainer(config).run()
    return store.read_metadata(config.outcome_path)


def load_losses(config):
    """Return the loss of each step of a finished run."""
    return store.load_arrays(config.outcome_path)["losses"]


def load_encoder_weights(config):
    """Return the weights of a finished run's encoder, as one vector."""
    arrays = store.load_arrays(config.encoder_path)
    return np.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def assert_same_run(actual_config, expected_config, tolerance):
    """Assert that two finished runs have the same losses and encoder, within the relative `tolerance`."""
    np.testing.assert_allclose(load_losses(actual_config), load_losses(expected_config), rtol=tolerance)
    weight_differences = load_encoder_weights(actual_config) - load_encoder_weights(expected_config)
    assert np.abs(weight_differences).mean() <= tolerance / 10
