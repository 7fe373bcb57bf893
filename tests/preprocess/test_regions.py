"""Tests of the regions network, its input and its quality flags."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine, from_matvec
from nibabel.orientations import aff2axcodes, axcodes2ornt
from scipy.spatial.transform import Rotation

from brainsweep.config.regions import REGION_LABELS, TOTALS, VOLUME_NAMES
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.regions.conform import CUBE_SIDE, build_cube_grid, conform_scan
from brainsweep.preprocess.regions.feature_map import CELL_SIZE, FeatureMap, SlabLayout
from brainsweep.preprocess.regions.network import DILATIONS, Layer, RegionNetwork
from brainsweep.preprocess.regions.quality import TEMPLATE_SPACE_FLAG, list_region_flags
from brainsweep.preprocess.regions.segmentation import RegionSegmentation, compute_volumes, remove_islands
from brainsweep.preprocess.resample import coarsen_image
from brainsweep.preprocess.template import load_template
from brainsweep.utils.errors import ScanError

CHANNEL_COUNT = 4


def make_network():
    """Make a narrow random network with the published dilations, and no calibration."""
    torch.manual_seed(0)
    layers = []
    for index, dilation in enumerate(DILATIONS):
        kernel = torch.randn(CHANNEL_COUNT, CHANNEL_COUNT if index else 1, 3, 3, 3)
        scale = 1 + torch.rand(CHANNEL_COUNT)
        layers.append(Layer(kernel, scale, torch.randn(CHANNEL_COUNT) / 2, dilation, torch.zeros(2, CHANNEL_COUNT)))
    return RegionNetwork(layers, torch.randn(6, CHANNEL_COUNT), torch.zeros(6))


def make_ball(side, centre, radius):
    offsets = np.moveaxis(np.indices((side,) * 3), 0, -1) - centre
    return torch.from_numpy(np.linalg.norm(offsets, axis=-1) < radius)


def make_box_mask(shape, box, affine):
    mask = torch.zeros(shape, dtype=torch.bool)
    mask[box] = True
    return Image(mask, affine)


def test_network_on_whole_cube_equals_torch_layers():
    network = make_network()
    cube = torch.rand(40, 40, 40)
    values = cube[None, None]
    for layer in network.layers:
        values = F.conv3d(values, layer.kernel, padding=layer.dilation, dilation=layer.dilation)
        values = F.gelu(F.instance_norm(values, weight=layer.scale, bias=layer.shift))
    expected = F.conv3d(values, network.head_weight[..., None, None, None], network.head_bias)[0].argmax(0)

    actual = network.predict_classes(cube, SlabLayout.from_mask(torch.ones(cube.shape, dtype=torch.bool)))

    assert len(expected.unique()) > 2
    assert (actual == expected).float().mean() > 0.999


@pytest.mark.parametrize("dilation", [1, 3, 5, 13, 31])
@pytest.mark.parametrize("centre", [(20, 24, 22), (3, 44, 10)])
def test_slabs_read_exact_values_inside_and_cell_values_outside(dilation, centre):
    first_layer, second_layer, *_ = make_network().layers
    mask = make_ball(48, centre, 9)
    layout = SlabLayout.from_mask(mask)
    cube = torch.rand(mask.shape)
    features = FeatureMap(cube, layout, max(DILATIONS))
    features.convolve(first_layer.kernel, 1)
    features.activate(torch.tanh)
    features.convolve(second_layer.kernel, dilation)

    exact = F.conv3d(cube[None, None], first_layer.kernel, padding=1).tanh()
    cell_centres = exact[..., 2::CELL_SIZE, 2::CELL_SIZE, 2::CELL_SIZE]
    inputs = F.interpolate(cell_centres, scale_factor=CELL_SIZE)
    is_covered = torch.zeros_like(mask)
    for slab in layout.slabs:
        inputs[..., *slab] = exact[..., *slab]
        is_covered[slab] = True
    expected = F.conv3d(inputs, second_layer.kernel, padding=dilation, dilation=dilation)[0].movedim(0, -1)

    assert is_covered[mask].all()
    assert is_covered.sum() < 4 * mask.sum()
    for slab, actual in zip(layout.slabs, features.slab_values, strict=True):
        torch.testing.assert_close(actual, expected[slab], atol=1e-4, rtol=1e-4)


def test_region_names_are_in_order_of_published_classes(region_weights):
    published_names = json.loads(region_weights.with_name("colormap.json").read_text())["labels"][1:]

    assert list(REGION_LABELS) == [name.removesuffix("-Proper*") for name in published_names]


def test_cube_holds_1_mm_oblique_scan_without_interpolation():
    rotation = Rotation.from_euler("xyz", [12, -5, 8], degrees=True).as_matrix()
    mask = make_box_mask((21, 30, 24), np.s_[5:15, 5:20, 5:15], from_matvec(rotation, [3.3, -7.1, 2]))

    grid = build_cube_grid(mask)

    assert aff2axcodes(grid.affine) == ("L", "I", "A")
    index_to_scan_index = np.linalg.inv(mask.affine) @ grid.affine
    np.testing.assert_allclose(index_to_scan_index, index_to_scan_index.round(), atol=1e-6)


def test_cube_moves_to_contain_brain_at_top_of_long_field_of_view():
    mask = make_box_mask((50, 60, 120), np.s_[8:42, 8:52, 85:118], np.diag([4.0, 4, 4, 1]))

    grid = build_cube_grid(mask)

    indices = apply_affine(np.linalg.inv(grid.affine) @ mask.affine, mask.data.nonzero().numpy())
    assert indices.min() > 10
    assert indices.max() < CUBE_SIDE - 10


def test_brain_larger_than_cube_is_refused():
    mask = make_box_mask((40, 40, 40), np.s_[5:35, 5:35, 5:35], np.diag([10.0, 10, 10, 1]))

    with pytest.raises(ScanError, match=r"290 mm long.*voxel size"):
        build_cube_grid(mask)


def test_cube_depends_on_neither_voxel_order_nor_z_scoring():
    torch.manual_seed(0)
    is_head = make_ball(40, (19, 21, 20), 15)
    scan = Image(is_head * (100 + 200 * torch.rand(is_head.shape)), np.diag([4.0, 5, 4.5, 1]))
    mask = scan.with_data(is_head)
    expected = conform_scan(scan, build_cube_grid(mask))

    orientation = axcodes2ornt("PSL")
    z_scored = scan.with_data((scan.data - scan.data.mean()) / scan.data.std()).reorient(orientation)
    actual = conform_scan(z_scored, build_cube_grid(mask.reorient(orientation)))

    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-6)
    assert (actual.data - expected.data).abs().max() < 0.01
    assert expected.data.min() == 0


def test_volumes_leave_out_islands_and_sum_to_totals():
    class_by_name = {name: index for index, name in enumerate(REGION_LABELS, 1)}
    classes = torch.zeros(30, 30, 30, dtype=torch.uint8)
    classes[:10, :10, :10] = class_by_name["Left-Hippocampus"]
    classes[10:15, :10, :10] = class_by_name["Left-Lateral-Ventricle"]
    classes[15:17, :10, :10] = class_by_name["CC_Central"]
    classes[25:, 25:, 25:] = class_by_name["Left-Hippocampus"]

    volumes_ml = compute_volumes(remove_islands(classes))

    assert tuple(volumes_ml) == VOLUME_NAMES
    assert volumes_ml["Left-Hippocampus"] == 1.0
    assert [volumes_ml[name] for name in TOTALS] == [1.2, 1.0, 0.2, 0.5]


def test_labels_are_resampled_to_their_world_positions():
    labels = torch.zeros(40, 40, 40, dtype=torch.int16)
    labels[:20] = REGION_LABELS["ctx-lh-insula"]
    segmentation = RegionSegmentation(Image(labels, from_matvec(np.eye(3), [-19.5] * 3)), {}, [])
    scan = Image(torch.zeros(10, 10, 30), from_matvec(2 * np.eye(3), [-9, -9, -29])).reorient(axcodes2ornt("SLA"))

    actual = segmentation.resample_labels(scan)

    positions = scan.compute_voxel_positions()
    is_inside = (positions[..., 0] < 0) & (np.abs(positions[..., 2]) < 20)
    np.testing.assert_array_equal(actual.data.numpy(), REGION_LABELS["ctx-lh-insula"] * is_inside)


@pytest.fixture(scope="module")
def template_brain():
    return coarsen_image(load_template(None).image, 2.0)


def list_flags_of_brain(brain, **changed_volumes_ml):
    mask = brain.with_data(brain.data > 0.1 * brain.data.max())
    volumes_ml = dict.fromkeys(REGION_LABELS, 0.85 * mask.nonzero_volume_ml / len(REGION_LABELS))
    return list_region_flags(brain, mask, volumes_ml | {"Total-Brain": 1200} | changed_volumes_ml)


def test_flags_name_each_fault_and_spare_native_brain(template_brain):
    native = Image(template_brain.data, np.diag([0.9, 0.9, 0.9, 1]) @ template_brain.affine)
    cropped = native.with_data(native.data[..., :60])

    assert list_flags_of_brain(native) == []
    assert list_flags_of_brain(template_brain) == [TEMPLATE_SPACE_FLAG]
    flags = " ".join(list_flags_of_brain(cropped, **{"Left-Hippocampus": 1, "CSF": 0}))
    assert "field of view misses" in flags
    assert "one hippocampus is" in flags
    assert "1 of the regions were not found" in flags
