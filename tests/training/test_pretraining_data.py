"""The schedule, the masks and the batches of pretraining."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from brainsweep.config.methods.vit import JepaSettings, MaeSettings
from brainsweep.methods.vit.tokens import assemble_volume, tokenise
from brainsweep.training.pretraining.data import BatchLoader, draw_block_mask
from brainsweep.training.pretraining.schedule import PretrainingSchedule
from tests.training.pretraining_runs import GRID_SIZE, PATCH_SIZE, VOLUME_SIZE, VOLUMES, create_config


def test_default_schedules_match_table_a4():
    mae_schedule = PretrainingSchedule(MaeSettings(), 20_000)
    assert mae_schedule.step_count == 25_000
    mae_rates = [mae_schedule.get_learning_rate(step) for step in (0, 5_120, 10_240, 17_620)]
    assert mae_rates == pytest.approx([0, 1e-5, 2e-5, 1e-5])

    jepa_schedule = PretrainingSchedule(JepaSettings(), 20_000)
    jepa_rates = [jepa_schedule.get_learning_rate(step) for step in (0, 10_000, 25_000)]
    assert jepa_rates == pytest.approx([1e-4, 6e-4, 0])


def test_warm_up_scales_with_corpus_size():
    assert PretrainingSchedule(MaeSettings(), 1_000).get_learning_rate(512) == pytest.approx(2e-5)


@pytest.mark.parametrize("seed", range(10))
def test_block_mask_hides_half_the_foreground_in_contiguous_blocks(seed):
    grid_shape = (12, 12, 12)
    patch_indices = np.flatnonzero(np.linalg.norm(np.indices(grid_shape).T - 5.5, axis=-1) < 5.3)
    is_hidden = draw_block_mask(patch_indices, 12, 0.5, 4, np.random.default_rng(seed))
    assert is_hidden.sum() == len(patch_indices) // 2

    hidden_grid = np.isin(np.arange(12**3), patch_indices[is_hidden]).reshape(grid_shape)
    _, component_count = ndimage.label(hidden_grid, np.ones((3, 3, 3)))
    assert component_count <= 4
    # If the patches were scattered at random, under half would have a hidden neighbour along the first axis.
    assert (hidden_grid[1:] & hidden_grid[:-1]).sum() > 0.65 * hidden_grid.sum()


@pytest.mark.parametrize("seed", range(10))
def test_block_mask_leaves_one_patch_visible(seed):
    assert draw_block_mask(np.array([207, 208]), 12, 0.9, 4, np.random.default_rng(seed)).sum() == 1


def test_each_epoch_has_every_volume_once_with_a_new_mask(tmp_path):
    config = create_config(tmp_path, MaeSettings)
    loader = BatchLoader(config.token_paths, config.settings, VOLUME_SIZE)
    first_epoch = loader.load_batch(range(7))
    second_epoch = loader.load_batch(range(7, 14))
    expected_lengths = sorted(len(tokenise(volume, PATCH_SIZE)[1]) for volume in VOLUMES)
    assert sorted(first_epoch.lengths) == sorted(second_epoch.lengths) == expected_lengths
    assert first_epoch.lengths != second_epoch.lengths

    single_volume_loader = BatchLoader(config.token_paths[:1], config.settings, VOLUME_SIZE)
    first_mask = single_volume_loader.load_batch([0]).hidden_indices
    second_mask = single_volume_loader.load_batch([1]).hidden_indices
    assert not torch.equal(first_mask, second_mask)


def test_augmentation_mirrors_and_shifts_by_up_to_half_a_patch(tmp_path):
    marker_value = 9
    volume = torch.zeros(24, 24, 24)
    volume[4:12, 7:16, 8:16] = 1
    volume[5, 10, 10] = marker_value
    config = create_config(tmp_path, MaeSettings, [volume], augment=True)
    loader = BatchLoader(config.token_paths, config.settings, VOLUME_SIZE)

    marker_positions = []
    for sample in range(60):
        batch = loader.load_batch([sample])
        augmented_volume = assemble_volume(batch.tokens, batch.patch_indices, GRID_SIZE, batch.tokens.amin())
        marker_positions.append((augmented_volume == marker_value).nonzero())
    x_positions, y_positions, z_positions = torch.cat(marker_positions).T.tolist()
    assert set(x_positions) <= {*range(3, 8), *range(16, 21)}
    assert min(x_positions) < 12 < max(x_positions)
    assert set(y_positions) == set(z_positions) == set(range(8, 13))
