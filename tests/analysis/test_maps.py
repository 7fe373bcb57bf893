"""A map's design, and its tables of clusters and regions."""

import numpy as np
import pytest
from nibabel.affines import from_matvec

from brainsweep.analysis.map_space import MapSpace
from brainsweep.analysis.maps import (
    VoxelMap,
    build_map_design,
    build_maps_table,
    build_peaks_table,
    build_regions_table,
)
from brainsweep.analysis.voxel_patterns import VoxelPattern
from brainsweep.tables.atlas import Atlas

SHAPE = (6, 4, 4)
AFFINE = np.diag([4.0, 4, 4, 1])  # the voxels' centres are at x = 0, 4, ..., 20 mm


def create_atlas(is_flipped=False):
    """Create a 1 mm atlas whose regions are slabs along x. `thin` is at 7 mm, and holds no centre of a map's voxel."""
    labels = np.zeros((30, 20, 20), np.int32)
    labels[:9] = 4
    labels[9] = 17
    labels[10:21] = 2
    labels[21:] = 99  # has no name
    affine = from_matvec(np.eye(3), [-2, -2, -2])
    if is_flipped:
        labels = labels[::-1]
        affine = from_matvec(np.diag([-1, 1, 1]), [27, -2, -2])
    return Atlas(labels, affine, {4: "first", 17: "thin", 2: "last", 50: "absent"})


def create_voxel_map(atlas):
    """Create a map with a strong cluster of one voxel, and a weak one that fills the planes at x = 4 and 8 mm."""
    space = MapSpace.from_mask(np.ones(SHAPE, bool), AFFINE, atlas)
    slopes = np.zeros(SHAPE)
    numbers = np.zeros(SHAPE, int)
    slopes[4, 0, 0] = 9
    numbers[4, 0, 0] = 1
    slopes[1:3] = -1
    slopes[2, 1, 3] = -2
    numbers[1:3] = 3
    numbers[5, 3, 3] = 2  # does not pass
    numbers = numbers.ravel()
    pattern = VoxelPattern(
        slopes=slopes.ravel(),
        is_significant=numbers % 2 == 1,
        cluster_numbers=numbers,
        voxel_p_values=np.array([1, 0.002, 0.9, 0.6])[numbers],
        cluster_p_values=np.array([1, 0.4, 0.9, 0.01])[numbers],
        region_p_values=np.array([0.5, 0.2, 0.01])[: len(space.region_names)],
        threshold=0.5,
    )
    return VoxelMap({"task": "age"}, pattern, space, {"subjects": 10})


@pytest.mark.parametrize("is_flipped", [False, True])
def test_clusters_are_listed_by_size_and_named_by_the_regions_that_they_cover(is_flipped):
    peaks = build_peaks_table(create_voxel_map(create_atlas(is_flipped)))
    assert peaks.ml.tolist() == pytest.approx([32 * 0.064, 0.064])
    assert peaks[["x", "y", "z", "value"]].to_numpy().tolist() == [[8, 4, 12, -2], [16, 0, 0, 9]]
    assert peaks.region.tolist() == ["last", "last"]
    assert peaks.covers.tolist() == ["first (60 %); last (30 %); thin (10 %)", "last (100 %)"]
    assert peaks.fills.tolist() == ["first; thin", ""]
    assert peaks[["p_cluster", "p_voxel"]].to_numpy().tolist() == [[0.01, 0.6], [0.4, 0.002]]


def test_region_thinner_than_a_voxel_has_its_mean_and_its_test():
    voxel_map = create_voxel_map(create_atlas())
    regions = build_regions_table(voxel_map)
    assert regions.region.tolist() == ["thin", "first", "last"]
    assert regions.passes.tolist() == [True, False, False]
    assert regions.value.iloc[0] == pytest.approx(-17 / 16)
    assert regions.share_passing.iloc[0] == pytest.approx(1)
    counts = build_maps_table([voxel_map]).iloc[0]
    assert counts[["voxels", "clusters", "regions"]].tolist() == [33, 2, 1]


def test_map_without_an_atlas_has_clusters_without_names():
    voxel_map = create_voxel_map(atlas=None)
    assert build_peaks_table(voxel_map).region.isna().tolist() == [True, True]
    assert build_regions_table(voxel_map).empty


def test_design_records_only_what_it_adjusts_for():
    subjects = list(range(12))
    plain = build_map_design(subjects, [0] * 12, subjects, [], [], seed=0)  # a fold for each subject
    assert plain.confounds.shape == (12, 0)
    assert plain.description == {"subjects": 12, "adjusted_for": "", "permuted": "subjects"}

    families = [0, *subjects[:-1]]
    full = build_map_design([0, 1, 2] * 4, [0] * 6 + [1] * 6, families, [np.ones((12, 1))], ["age"], seed=0)
    assert full.confounds.shape == (12, 6)
    assert full.description["adjusted_for"] == "age, each site's mean and each fold's mean"
    assert full.description["permuted"] == "families within sites"
