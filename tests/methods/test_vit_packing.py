"""The 3D vision transformer computes only foreground patches, with several volumes packed into one sequence."""

import numpy as np
import pytest
import torch

from brainsweep.config.methods.vit import ScratchSettings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.compilation import compile_blocks
from brainsweep.methods.factory import create_dense_network
from brainsweep.methods.vit.attention import Packing, _compute_padded_attention, compute_attention
from brainsweep.methods.vit.network import PackedTransformer
from brainsweep.methods.vit.tokens import tokenise
from tests.studies import TINY_NETWORK
from tests.support import make_ellipsoid


def test_tokenise_keeps_patches_with_five_percent_foreground():
    volume = torch.zeros(20, 20, 20)
    volume[:10, :10, :10] = 1  # 1,000 voxels
    volume[10, :10, 10:15] = 2  # 50 voxels
    volume[10, 10:17, :7] = 3  # 49 voxels
    tokens, patch_indices = tokenise(volume, 10)
    assert patch_indices.tolist() == [0, 5]
    assert tokens.sum(1).tolist() == [1000, 100]


@pytest.mark.parametrize("seed", range(5))
def test_padded_attention_equals_attention_per_volume(seed):
    packing = Packing.from_lengths(np.random.default_rng(seed).integers(1, 30, 4).tolist())
    qkv = torch.randn(sum(packing.lengths), 3, 2, 8, generator=torch.manual_seed(seed), requires_grad=True)
    actual = _compute_padded_attention(qkv, packing)
    expected = compute_attention(qkv, packing)
    torch.testing.assert_close(actual, expected)
    actual_gradient = torch.autograd.grad(actual.square().sum(), qkv)
    expected_gradient = torch.autograd.grad(expected.square().sum(), qkv)
    torch.testing.assert_close(actual_gradient, expected_gradient)


def test_flash_attention_block_compiles_once_for_all_batch_shapes(monkeypatch):
    """The meta device traces the GPU's forward and backward passes without computing them."""
    monkeypatch.setattr("brainsweep.methods.vit.attention.supports_flash_attention", lambda *_: True)
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    graphs = []

    def record_graph(graph, inputs):
        compiled_graph = aot_eager(graph, inputs)
        graphs.append(graph)
        return compiled_graph

    monkeypatch.setattr("torch._dynamo.lookup_backend", lambda name: record_graph)
    encoder = PackedTransformer(64, 32, 2, 2, 6).to("meta")
    compile_blocks(encoder.blocks)
    for lengths in ([100, 156], [200, 212, 100]):
        packing = Packing(lengths, torch.empty(len(lengths) + 1, dtype=torch.int32, device="meta"), max(lengths))
        tokens = torch.empty(sum(lengths), 64, device="meta")
        encoder(tokens, tokens[:, 0].long(), packing).sum().backward()
    assert len(graphs) == 1
    assert "varlen_attn" in graphs[0].code


def test_dense_features_do_not_depend_on_background_patches():
    artefacts = Artefacts(method=ScratchSettings(**TINY_NETWORK), preprocessing={"size": 24}, encoder={})
    network = create_dense_network(artefacts, "")
    crop = torch.from_numpy(make_ellipsoid(0))[None, None]
    rounded_crop = crop.bfloat16().float()  # as tokens are
    tokens, patch_indices = tokenise(rounded_crop[0, 0], 4)
    features = network(rounded_crop, crop > 0)[0].flatten(1).T

    expected = network.encoder(tokens.float(), patch_indices, Packing.from_lengths([len(patch_indices)]))
    torch.testing.assert_close(features[patch_indices], expected)
    assert features.any(1).sum() == len(patch_indices) < len(features) / 2
    assert not network(crop, torch.zeros_like(crop, dtype=torch.bool)).any()
