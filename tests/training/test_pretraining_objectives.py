"""The arithmetic of MAE and JEPA."""

import pytest
import torch

from benchmarks.dense_vit import compute_dense_features, compute_dense_loss, create_dense_batch
from brainsweep.config.methods.vit import JepaSettings, MaeSettings
from brainsweep.methods.vit.attention import Packing
from brainsweep.methods.vit.network import pool_tokens
from brainsweep.methods.vit.tokens import tokenise
from brainsweep.training.pretraining.data import PADDING_MULTIPLE, MaskedBatch
from brainsweep.training.pretraining.objectives import build_objective
from brainsweep.training.pretraining.trainer import Pretrainer
from tests.training.pretraining_runs import PATCH_SIZE, VOLUMES, create_config, for_mae_and_jepa


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def assert_same_loss_and_gradients(objective, actual_loss, expected_loss):
    torch.testing.assert_close(actual_loss, expected_loss)
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    actual_gradients = torch.autograd.grad(actual_loss, parameters)
    expected_gradients = torch.autograd.grad(expected_loss, parameters)
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("settings", "expected_head_size"), [(MaeSettings(), 25.2e6), (JepaSettings(), 10.6e6)])
def test_default_network_sizes_match_table_a4(settings, expected_head_size):
    with torch.device("meta"):
        objective = build_objective(settings, 192)
    assert count_parameters(objective.encoder.blocks) == pytest.approx(85.1e6, rel=0.005)
    assert count_parameters(objective.head.blocks) == pytest.approx(expected_head_size, rel=0.005)


@for_mae_and_jepa
def test_foreground_tokens_equal_dense_masked_computation(tmp_path, settings_class):
    trainer = Pretrainer(create_config(tmp_path, settings_class))
    # After a few steps, the teacher and the biases no longer have their initial values.
    for step, micro_batches in enumerate(trainer.load_data(range(3))):
        trainer.run_iteration(step, micro_batches)
    objective = trainer.objective
    batch = trainer.loader.load_batch(range(4))
    volumes_by_patch_indices = {tuple(tokenise(volume, PATCH_SIZE)[1].tolist()): volume for volume in VOLUMES}
    batch_volumes = [
        volumes_by_patch_indices[tuple(indices.tolist())] for indices in batch.patch_indices.split(batch.lengths)
    ]
    patches, is_foreground, is_hidden = create_dense_batch(batch_volumes, batch, PATCH_SIZE)
    assert is_foreground.float().mean() < 0.6

    expected_loss = compute_dense_loss(objective, patches, is_foreground, is_hidden)
    assert_same_loss_and_gradients(objective, objective(batch), expected_loss)
    actual_features = pool_tokens(objective.encoder(batch.tokens, batch.patch_indices, batch.packing), batch.lengths)
    torch.testing.assert_close(actual_features, compute_dense_features(objective.encoder, patches, is_foreground))


@for_mae_and_jepa
def test_predictions_do_not_depend_on_hidden_patches(tmp_path, settings_class):
    trainer = Pretrainer(create_config(tmp_path, settings_class))
    batch = trainer.loader.load_batch(range(2))
    expected = trainer.objective.predict_hidden(batch)
    batch.tokens[batch.hidden_indices] = 9.0
    assert torch.equal(trainer.objective.predict_hidden(batch), expected)


@for_mae_and_jepa
def test_padding_changes_neither_loss_nor_gradients(tmp_path, settings_class):
    trainer = Pretrainer(create_config(tmp_path, settings_class, augment=True))
    batch = trainer.loader.load_batch(range(3))
    padded_batch = trainer.loader.load_batch(range(3), padded=True)
    assert len(padded_batch.visible_indices) % PADDING_MULTIPLE == 0
    assert len(padded_batch.hidden_indices) % PADDING_MULTIPLE == 0
    assert padded_batch.lengths[:-1] == batch.lengths
    assert_same_loss_and_gradients(trainer.objective, trainer.objective(padded_batch), trainer.objective(batch))


@pytest.mark.parametrize(("step_count", "expected_momentum"), [(25_000, 0.99925), (1_250, 0.99925**20)])
def test_teacher_momentum_is_rescaled_to_run_length(tmp_path, step_count, expected_momentum):
    objective = Pretrainer(create_config(tmp_path, JepaSettings)).objective
    objective.teacher.norm.weight.data.fill_(0)  # the encoder's is 1
    objective.update_after_step(step_count)
    assert float(objective.teacher.norm.weight[0]) == pytest.approx(1 - expected_momentum)


@for_mae_and_jepa
def test_full_size_batch_of_ten_fits_in_40_gb(settings_class):
    """The memory is counted on the meta device, in float32, with every patch in the foreground."""
    saved_tensors = {}

    def record_saved_tensor(tensor):
        saved_tensors[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        objective = build_objective(settings_class(), 192).to("meta")
        half_of_the_indices = torch.zeros(8_640, dtype=torch.long)
        batch = MaskedBatch(
            tokens=torch.zeros(17_280, 16**3),
            patch_indices=torch.zeros(17_280, dtype=torch.long),
            visible_indices=half_of_the_indices,
            hidden_indices=half_of_the_indices,
            loss_weights=half_of_the_indices.float(),
            packing=Packing([1_728] * 10, 1_728 * torch.arange(11), 1_728),
            visible_packing=Packing([864] * 10, 864 * torch.arange(11), 864),
        )
        objective(batch)
    parameter_bytes = 16 * count_parameters(objective)  # the weights, their gradients and AdamW's two moments
    activation_bytes = sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values())
    assert 5 < (parameter_bytes + activation_bytes) / 2**30 < 36
