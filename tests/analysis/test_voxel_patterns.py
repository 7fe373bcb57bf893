"""A map's values against plain algebra and nilearn, and its tests against known truths."""

import numpy as np
import pytest
from nibabel import Nifti1Image
from nilearn.maskers import NiftiMasker
from nilearn.mass_univariate import permuted_ols
from scipy import stats

from brainsweep.analysis import maps
from brainsweep.analysis.map_space import MapSpace
from brainsweep.analysis.voxel_patterns import (
    CLUSTER_FORMING_P,
    MapInput,
    compute_joint_p_values,
    compute_label_statistics,
    compute_voxel_patterns,
)
from brainsweep.tables.atlas import Atlas

SUBJECT_COUNT = 60
SHAPE = (8, 8, 6)
LABELS = np.arange(SUBJECT_COUNT) % 2.0
UNRELATED = list(range(SUBJECT_COUNT))
ONE_GROUP = [0] * SUBJECT_COUNT
# Each plane along x is a region.
ATLAS = Atlas(1 + np.indices(SHAPE)[0], np.eye(4), {number: f"plane {number}" for number in range(1, 9)})
SPACE = MapSpace.from_mask(np.ones(SHAPE, bool), np.eye(4), ATLAS)


@pytest.fixture(autouse=True)
def _use_fewer_permutations(monkeypatch):
    monkeypatch.setattr(maps, "PERMUTATION_COUNT", 199)


def create_volumes(rng):
    return (100 + rng.normal(size=(SUBJECT_COUNT, *SHAPE))).astype(np.float32)


def create_input(volumes, predictions, labels=LABELS):
    return MapInput(lambda: volumes.reshape(SUBJECT_COUNT, -1), predictions.astype(float), labels)


def create_design(sites=ONE_GROUP, families=UNRELATED, covariates=(), seed=0):
    return maps.build_map_design(ONE_GROUP, sites, families, covariates, [], seed)


def compute_pattern(volumes, predictions, labels=LABELS, **design_options):
    design = create_design(**design_options)
    map_inputs = [create_input(volumes, predictions, labels)]
    return compute_voxel_patterns(map_inputs, SPACE, design.confounds, design.permutations)[0]


def has_finding(pattern):
    return bool(pattern.is_significant.any() or (pattern.region_p_values < 0.05).any())


def test_voxel_that_only_cancels_noise_is_not_significant_though_it_has_a_weight():
    volumes = create_volumes(np.random.default_rng(0))
    volumes[:, 0, 0, 0] = 3 * LABELS + volumes[:, 0, 0, 1]
    predictions = volumes[:, 0, 0, 0].astype(float) - volumes[:, 0, 0, 1]
    actual = compute_pattern(volumes, predictions)
    assert np.flatnonzero(actual.is_significant).tolist() == [0]

    centred_volumes = (volumes - volumes.mean(axis=0, dtype=float)).reshape(SUBJECT_COUNT, -1)
    expected_slopes = predictions @ centred_volumes / SUBJECT_COUNT / predictions.std()
    np.testing.assert_allclose(actual.slopes, expected_slopes, atol=1e-4)
    label_correlations = np.abs(stats.pearsonr(centred_volumes, LABELS[:, None], axis=0).statistic)
    assert np.flatnonzero(label_correlations > actual.threshold).tolist() == [0]


def test_voxel_that_a_confound_explains_is_not_significant():
    rng = np.random.default_rng(1)
    volumes = create_volumes(rng)
    ages = 2 * LABELS + rng.normal(size=SUBJECT_COUNT)
    volumes[:, 0, 0, 0] += 3 * ages
    volumes[:, 0, 0, 1] -= 4 * LABELS
    predictions = volumes[:, 0, 0, 0] - 2 * volumes[:, 0, 0, 1]
    confounds = np.append(np.nan, ages[1:])[:, None]  # one subject has no age
    assert compute_pattern(volumes, predictions).is_significant[:2].tolist() == [True, True]
    assert compute_pattern(volumes, predictions, covariates=[confounds]).is_significant[:2].tolist() == [False, True]


def test_weak_extended_effect_passes_as_a_cluster_though_no_voxel_does():
    volumes = create_volumes(np.random.default_rng(3))
    residuals = volumes[:, 2:6, 2:4, 2:4]
    for label in (0, 1):
        residuals[label == LABELS] -= residuals[label == LABELS].mean(axis=0)
    residuals /= residuals.std(axis=0)
    residuals += 0.9 * LABELS[:, None, None, None]  # a correlation of 0.41 in each of the 16 voxels
    pattern = compute_pattern(volumes, LABELS)
    assert pattern.voxel_p_values.min() > 0.05
    assert pattern.is_significant.reshape(SHAPE)[2:6, 2:4, 2:4].all()
    assert pattern.is_significant.sum() <= 18


def test_diffuse_effect_passes_as_a_region_though_no_voxel_or_cluster_does():
    volumes = create_volumes(np.random.default_rng(4))
    volumes[:, 5] -= 0.2 * LABELS[:, None, None]
    pattern = compute_pattern(volumes, LABELS)
    assert not pattern.is_significant.any()
    assert np.flatnonzero(pattern.region_p_values < 0.05).tolist() == [5]


@pytest.mark.parametrize("predictions", [-LABELS, np.arange(SUBJECT_COUNT) // 2 % 2, np.full(SUBJECT_COUNT, 0.4)])
def test_effect_that_the_prediction_opposes_or_ignores_is_not_significant(predictions):
    volumes = create_volumes(np.random.default_rng(2))
    volumes[:, 0] += 5 * LABELS[:, None, None]
    volumes[:, 7, 7, 5] = 0
    assert has_finding(compute_pattern(volumes, LABELS))
    pattern = compute_pattern(volumes, predictions)
    assert not has_finding(pattern)
    assert pattern.slopes[-1] == 0


def test_statistics_agree_with_nilearn_and_scipy():
    rng = np.random.default_rng(5)
    volumes = create_volumes(rng) - 100
    ages = LABELS + rng.normal(size=SUBJECT_COUNT)
    volumes[:, :3, :3, :2] += LABELS[:, None, None, None]
    volumes[:, 3:5, :3, :2] -= LABELS[:, None, None, None]  # touches the first block, with the other sign
    covariates = np.column_stack([np.ones(SUBJECT_COUNT), ages])
    basis = np.linalg.qr(covariates).Q
    actual = compute_label_statistics(create_input(volumes, LABELS), SPACE, basis, create_design().permutations)

    masker = NiftiMasker(Nifti1Image(np.ones(SHAPE, np.uint8), np.eye(4))).fit()
    voxels = volumes.reshape(SUBJECT_COUNT, -1).astype(float)
    options = {"n_perm": 199, "random_state": 0, "masker": masker, "threshold": CLUSTER_FORMING_P}
    expected = permuted_ols(LABELS[:, None], voxels, ages[:, None], **options)
    correlations = actual.voxel_correlations
    t_values = correlations * np.sqrt((SUBJECT_COUNT - 3) / (1 - correlations**2))
    np.testing.assert_allclose(t_values, expected["t"][0], atol=1e-3)
    masses = np.append(0, np.abs(actual.cluster_masses))[actual.cluster_numbers]
    np.testing.assert_allclose(masses, expected["mass"][0], rtol=0.01, atol=0.01)
    assert stats.ks_2samp(actual.maxima[1:, 1], expected["h0_max_mass"][0]).pvalue > 0.01

    means_and_labels = np.column_stack([volumes.mean(axis=(2, 3)), LABELS])
    residuals = means_and_labels - basis @ (basis.T @ means_and_labels)
    expected_correlations = stats.pearsonr(residuals[:, :-1], residuals[:, -1:], axis=0).statistic
    np.testing.assert_allclose(actual.region_correlations, expected_correlations, atol=1e-4)


def test_joint_p_value_is_sidak_for_independent_kinds_and_costs_nothing_for_identical_ones():
    maxima = np.random.default_rng(0).uniform(size=(20_000, 3)) * [1, 100, 5]
    values = np.array([99.0, 95.0])
    np.testing.assert_allclose(compute_joint_p_values(values, maxima, 1), 1 - (values / 100) ** 3, atol=0.01)
    np.testing.assert_allclose(compute_joint_p_values(values, maxima[:, [1, 1, 1]], 1), [0.01, 0.05], atol=0.005)


def test_error_rate_covers_voxels_clusters_and_regions_of_several_maps(monkeypatch):
    """The predictions are the labels, so the second test removes nothing. Six separate tests would err in 26 %."""
    monkeypatch.setattr(maps, "PERMUTATION_COUNT", 100)
    errors = []
    for seed in range(120):
        rng = np.random.default_rng(seed)
        design = create_design(seed=seed)
        map_inputs = [create_input(create_volumes(rng), LABELS) for _ in range(2)]
        patterns = compute_voxel_patterns(map_inputs, SPACE, design.confounds, design.permutations)
        errors.append(any(map(has_finding, patterns)))
    assert 0 < sum(errors) <= stats.binom.ppf(0.99, len(errors), 0.05)


def test_relatives_who_share_their_anatomy_and_label_give_no_false_finding(monkeypatch):
    monkeypatch.setattr(maps, "PERMUTATION_COUNT", 100)
    families = np.repeat(np.arange(20), [2, 4] * 10)
    error_counts = {"families": 0, "subjects": 0}
    for seed in range(12):
        rng = np.random.default_rng(seed)
        volumes = create_volumes(rng)[families] + 0.3 * create_volumes(rng)
        labels = rng.normal(size=20)[families]
        error_counts["families"] += has_finding(compute_pattern(volumes, labels, labels, families=families.tolist()))
        error_counts["subjects"] += has_finding(compute_pattern(volumes, labels, labels))
    assert error_counts["families"] <= 2
    assert error_counts["subjects"] == 12


@pytest.mark.parametrize("families", [UNRELATED, [index // 2 for index in UNRELATED]])
def test_site_that_shifts_both_images_and_labels_gives_no_finding_and_keeps_its_labels(families):
    rng = np.random.default_rng(6)
    sites = np.arange(SUBJECT_COUNT) // 20
    volumes = create_volumes(rng) + sites[:, None, None, None].astype(np.float32)
    labels = 3 * sites + rng.normal(size=SUBJECT_COUNT)
    assert has_finding(compute_pattern(volumes, labels, labels))
    assert not has_finding(compute_pattern(volumes, labels, labels, sites=sites.tolist(), families=families))

    permutations = create_design(sites.tolist(), families).permutations
    assert permutations[0].tolist() == UNRELATED
    assert (sites[permutations] == sites).all()
    assert len(np.unique(permutations, axis=0)) == len(permutations)
