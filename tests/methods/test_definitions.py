"""Each method's images or features, against a direct transcription of its definition."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from transformers import AutoModel

from brainsweep import MVR
from brainsweep.config.methods.base import EVERY_FOLD
from brainsweep.config.methods.registry import parse_method_settings
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.factory import create_extractor, create_network, create_reduction
from brainsweep.methods.planar import encoder
from brainsweep.methods.planar.normalisation import IMAGENET_NORMALISATION
from brainsweep.methods.volume import Volume
from tests.support import make_ellipsoid

VIEW_AXES = (2, 1, 0)
BACKGROUND = -1
VOLUMES = [make_ellipsoid(seed) + BACKGROUND for seed in range(7)]  # fits use all but the last


def create_artefacts(weights_directory, **settings):
    return Artefacts(
        method=settings,
        weights=weights_directory,
        preprocessing={"size": 24, "spacing": 6},
        encoder={"image_size": 32, "precision": "float32"},
    )


def extract_features(weights_directory, voxels, **settings):
    extractor = create_extractor(create_artefacts(weights_directory, **settings))
    return extractor.extract_features(Volume(torch.from_numpy(voxels), np.eye(4)), [EVERY_FOLD])[0]


def reduce_last_volume(kind, component_count):
    """Fit a reduction to all but the last of `VOLUMES`, and return the last one's images."""
    settings = parse_method_settings({"kind": kind, "components": component_count, "samples": None})
    reduction = create_reduction(settings, spacing=6)
    fit = reduction.fit(lambda: (reduction.summarise(torch.from_numpy(volume), 0) for volume in VOLUMES[:-1]))
    return reduction.compute_images(torch.from_numpy(VOLUMES[-1]), [fit])[0].numpy()


@torch.no_grad()
def compute_reference_tokens(weights_directory, images, block=-1):
    """Return a block's normalised tokens from the forward pass of transformers, without the four registers."""
    model = AutoModel.from_pretrained(weights_directory).eval()
    resized = F.interpolate(torch.tensor(np.array(images))[:, None], (32, 32), mode="bilinear", antialias=True)
    mean = torch.tensor(IMAGENET_NORMALISATION.mean)[:, None, None]
    std = torch.tensor(IMAGENET_NORMALISATION.std)[:, None, None]
    hidden_states = model((resized - mean) / std, output_hidden_states=True).hidden_states
    return np.delete(model.norm(hidden_states[block]).numpy(), np.s_[1:5], axis=1)


def scale_last_images(images, masks):
    """Apply equations 21 and 22 to the last of (volumes, M, H, W) images, with the others as the training set."""
    masks = np.broadcast_to(masks, images.shape)
    responses = [images[:-1, component][masks[:-1, component]] for component in range(images.shape[1])]
    low, high = np.array([np.percentile(values, [1, 99]) for values in responses]).T
    centres = (low + high) / 2
    spreads = (high - low) / 2
    deviations = [
        abs(values - centre) / spread for values, centre, spread in zip(responses, centres, spreads, strict=True)
    ]
    limit = np.percentile(np.concatenate(deviations), 99)
    standardised = (images[-1] - centres[:, None, None]) / (spreads[:, None, None] * limit)
    return (np.clip(standardised, -1, 1) + 1) / 2 * masks[-1]


def stack_slices(axis):
    """Return the (volumes, D, H, W) slices of `VOLUMES` along `axis`, and the (volumes, 1, H, W) foreground masks."""
    slices = np.moveaxis(np.array(VOLUMES, float), 1 + axis, 1)
    return slices, slices.max(axis=1, keepdims=True) > BACKGROUND


def get_foreground_slices(volume, axis):
    """Return the slices along `axis` that contain foreground, scaled to [0, 1]."""
    slices = np.moveaxis((volume - volume.min()) / np.ptp(volume), axis, 0)
    return slices[slices.max(axis=(1, 2)) > 0]


def compute_principal_directions(rows, count):
    return np.linalg.svd(rows, full_matrices=False).Vh[:count]


def pool_by_attention(tokens, query):
    weights = np.exp(tokens @ query / len(query) ** 0.5)
    return weights @ tokens / weights.sum()


def test_mean_reduction_averages_each_views_slices():
    for actual, axis in zip(reduce_last_volume("mean", 1), VIEW_AXES, strict=True):
        slices, location_masks = stack_slices(axis)
        expected = scale_last_images(slices.mean(axis=1, keepdims=True), location_masks)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_slices_reduction_follows_equations_23_and_24():
    for actual, axis in zip(reduce_last_volume("slices", 5), VIEW_AXES, strict=True):
        slices, _ = stack_slices(axis)
        foreground_indices = [np.flatnonzero(volume.max(axis=(1, 2)) > BACKGROUND) for volume in slices[:-1]]
        start = round(np.median([indices[0] for indices in foreground_indices]))
        stop = round(np.median([indices[-1] + 1 for indices in foreground_indices]))
        selected_slices = slices[:, [int(start + (index + 0.5) * (stop - start) / 5) for index in range(5)]]
        expected = scale_last_images(selected_slices, selected_slices > BACKGROUND)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_eigenslices_are_each_scans_own_uncentred_components():
    for actual, axis in zip(reduce_last_volume("eigenslices", 3), VIEW_AXES, strict=True):
        slices, location_masks = stack_slices(axis)
        vectors = [
            volume[:, mask[0]].T / mask.sum() ** 0.5 for volume, mask in zip(slices, location_masks, strict=True)
        ]
        reference = compute_principal_directions(np.concatenate(vectors[:-1]), 3)
        reference *= np.sign([direction[abs(direction).argmax()] for direction in reference])[:, None]
        directions = np.array([compute_principal_directions(scan_vectors, 3) for scan_vectors in vectors])
        directions *= np.sign((directions * reference).sum(axis=2, keepdims=True))
        expected = scale_last_images(np.einsum("nmd,ndhw->nmhw", directions, slices), location_masks)
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_mvr_without_scales_takes_details_from_the_residual_of_the_vectors():
    axial_weights = MVR(components=3, scales=(), samples=None).fit(VOLUMES).reduction_["weights"][0, :, 0]
    slices, location_masks = stack_slices(2)
    vectors = np.moveaxis(slices, 1, -1)[location_masks[:, 0]]
    base = vectors @ compute_principal_directions(vectors, 1)[0]
    design = np.column_stack([base, np.ones_like(base)])
    residuals = vectors - design @ np.linalg.lstsq(design, vectors)[0]
    details = residuals @ compute_principal_directions(residuals, 2).T
    for expected, weights in zip([base, *details.T], axial_weights, strict=True):
        assert abs(np.corrcoef(expected, vectors @ weights)[0, 1]) == pytest.approx(1)


def test_raptor_projects_the_mean_of_every_token(tiny_dinov3):
    mean_tokens = [
        compute_reference_tokens(tiny_dinov3, get_foreground_slices(VOLUMES[0], axis)).mean(axis=0)
        for axis in VIEW_AXES
    ]
    expected = np.array(mean_tokens) @ np.random.default_rng(0).standard_normal((32, 7))
    actual = extract_features(tiny_dinov3, VOLUMES[0], kind="raptor", projections=7)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_tokens_are_pooled_from_slices_at_fixed_positions(tiny_dinov3):
    volume = VOLUMES[0]
    foreground = volume > BACKGROUND
    standardised = (volume - volume[foreground].mean()) / volume[foreground].std(ddof=1)
    windowed = np.clip((standardised + 3) / 5, 0, 1) * foreground
    slices = [windowed[:, index] for index in (3, 9, 14, 20)]  # 33 mm apart
    actual = extract_features(tiny_dinov3, volume, kind="tokens", slabs=2, slices_per_slab=2, views="coronal")[0]
    for index, block in enumerate((2, 3, 4)):
        tokens = compute_reference_tokens(tiny_dinov3, slices, block)
        pooled = np.stack([tokens[:, 0], tokens[:, 1:].mean(axis=1)], 1)
        np.testing.assert_allclose(actual[:, index], (pooled[::2] + pooled[1::2]) / 2, atol=1e-3)


def test_voxels_are_block_means():
    expected = VOLUMES[0].reshape(8, 3, 8, 3, 8, 3).mean(axis=(1, 3, 5))
    actual = extract_features(None, VOLUMES[0], kind="voxels", spacing=18)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_tissue_maps_are_smoothed_bands_regardless_of_the_intensity_scale():
    volume = VOLUMES[0]
    foreground = volume > BACKGROUND
    low, median, high = np.quantile(volume[foreground], [0.1, 0.5, 0.9])
    middle_band = np.maximum(0, 1 - abs((volume - median) / (high - low) + 0.2) / 0.2) * foreground
    expected = ndimage.gaussian_filter(middle_band, 1.5)[1::3, 1::3, 1::3]
    actual = extract_features(None, 7 * volume + 3, kind="tissue", spacing=18)
    np.testing.assert_allclose(actual[4], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("lora", "expected_trained_layers"),
    [(None, {"queries"}), ({"rank": 2}, {"queries", "embed", "q_proj", "k_proj", "v_proj", "o_proj"})],
)
def test_anymc3d_pools_by_its_queries(tiny_dinov3, lora, expected_trained_layers, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_IMAGES_WITH_ACTIVATIONS", 5)
    network = create_network(create_artefacts(tiny_dinov3, kind="anymc3d", lora=lora), EVERY_FOLD, ["T1w"])
    network.queries.data = 3 * torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    *slice_queries, view_query = network.queries.detach().numpy()
    view_features = []
    for axis, query in zip(VIEW_AXES, slice_queries, strict=True):
        class_tokens = compute_reference_tokens(tiny_dinov3, get_foreground_slices(VOLUMES[0], axis))[:, 0]
        view_features.append(pool_by_attention(class_tokens, query))

    actual = network(network.prepare_inputs(torch.from_numpy(VOLUMES[0]), "T1w"), "T1w")
    np.testing.assert_allclose(actual.detach(), pool_by_attention(np.array(view_features), view_query), atol=1e-2)

    actual.square().sum().backward()
    trained_layers = {
        name.split(".lora_")[0].split(".")[-1]
        for name, parameter in network.named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    }
    assert trained_layers == expected_trained_layers


def test_projection_encodes_weighted_sums_and_trains_only_the_weights(tiny_dinov3):
    network = create_network(create_artefacts(tiny_dinov3, kind="projection", components=2), EVERY_FOLD, ["T1w"])
    network.weights.data = torch.randn(1, 3, 2, 24, generator=torch.Generator().manual_seed(0))
    network.initialise_from_samples(lambda modality: [{"volume": torch.from_numpy(volume)} for volume in VOLUMES[:-1]])
    actual = network.compute_images(torch.from_numpy(VOLUMES[-1]), "T1w").detach().numpy()
    for view, axis in enumerate(VIEW_AXES):
        slices, location_masks = stack_slices(axis)
        weighted_sums = np.einsum("md,ndhw->nmhw", network.weights[0, view].detach(), slices)
        # The tolerance is wide because the network's percentiles come from a sample.
        np.testing.assert_allclose(actual[view], scale_last_images(weighted_sums, location_masks), atol=0.1)

    network({"volume": torch.from_numpy(VOLUMES[0])}, "T1w").square().sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is not None] == ["weights"]
