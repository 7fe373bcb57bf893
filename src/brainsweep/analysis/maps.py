"""Choose which models to map, set up their tests, and tabulate their maps' clusters and regions.

A *map* shows, in the template's space, how each voxel covaries with a prediction. `voxel_patterns` computes its values.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine

from brainsweep.analysis.inputs import TableRow
from brainsweep.analysis.map_space import MapSpace
from brainsweep.analysis.permutations import permute_rows
from brainsweep.analysis.voxel_patterns import FAMILY_WISE_ERROR_RATE, VoxelPattern
from brainsweep.cohorts.plan import ModelKey
from brainsweep.preprocess.image import Image
from brainsweep.utils.text import join_with_and

PERMUTATION_COUNT = 999
MIN_MEAN_FOLD_SIZE = 4  # subjects; smaller folds' means are not regressed out
MAX_COVERED_REGIONS = 10  # that name one cluster
MIN_COVERED_FRACTION = 0.02  # of a cluster, for a region to name it
MIN_FILLED_FRACTION = 0.5  # of a region, for a cluster to fill it

# The values of the column `atlas` in maps.tsv. It is empty if the map has no regions.
STUDY_ATLAS = "study"
NETWORK_ATLAS = "network"


class MapDesign(NamedTuple):
    """What a model's maps are adjusted for, and how their subjects are exchanged.

    Attributes
    ----------
    confounds : ndarray of shape (subject_count, confound_count)
        Everything that is regressed out.
    permutations : ndarray of shape (1 + PERMUTATION_COUNT, subject_count)
        The index of the subject whose label each subject takes. The first row is the identity.
    description
        The columns `subjects`, `adjusted_for` and `permuted` of maps.tsv.
    """

    confounds: np.ndarray
    permutations: np.ndarray
    description: TableRow


class VoxelMap(NamedTuple):
    """The map of one modality and one output of a model.

    Attributes
    ----------
    key_columns
        Its `task`, `method`, `level`, `probe`, `modality` and `class`.
    pattern, space
        Its values and tests, and the voxels and regions that they belong to.
    description
        The columns of maps.tsv that say how it was made.
    """

    key_columns: TableRow
    pattern: VoxelPattern
    space: MapSpace
    description: TableRow

    @property
    def unthresholded(self) -> Image:
        """Each voxel's change for one standard deviation of the prediction."""
        return self.space.create_image(self.pattern.slopes)

    @property
    def thresholded(self) -> Image:
        """The same as `unthresholded` where it is significant, and zero elsewhere."""
        return self.space.create_image(np.where(self.pattern.is_significant, self.pattern.slopes, 0))

    def list_clusters(self) -> list[np.ndarray]:
        """List the indices of the significant voxels of each cluster that has any."""
        numbers = np.where(self.pattern.is_significant, self.pattern.cluster_numbers, 0)
        return [np.flatnonzero(numbers == number) for number in np.unique(numbers[numbers > 0])]


def select_models_to_map(
    mappable_models: Collection[ModelKey], ranking: pd.DataFrame, recommendations: pd.DataFrame
) -> list[ModelKey]:
    """Choose at most one model to map for each task.

    The choice is the recommended method and level. If that level is not aligned to the template, the choice is the same
    method's best level that is, or else the best aligned level of any method.

    Parameters
    ----------
    mappable_models
        The models at a level that is aligned to the template.
    ranking, recommendations
        The rows of ranking.tsv and recommendations.tsv.

    Returns
    -------
    list of ModelKey
        In the order of `recommendations`. A task with no ranked model in `mappable_models` is skipped.
    """
    selected = []
    for recommended in recommendations.itertuples():
        rows = ranking[ranking.task == recommended.task]
        ranked = [ModelKey(row.task, row.method, row.level) for row in rows.itertuples()]
        by_preference = [
            ModelKey(recommended.task, recommended.method, recommended.level),
            *(model for model in ranked if model.method == recommended.method),
            *ranked,
        ]
        selected += [model for model in by_preference if model in mappable_models][:1]
    return selected


def build_map_design(
    folds: Sequence[int],
    sites: Sequence[int],
    families: Sequence[int],
    covariates: Sequence[np.ndarray],
    covariate_names: Sequence[str],
    seed: int,
) -> MapDesign:
    """Build the confounds and the permutations of a model's maps.

    Parameters
    ----------
    folds
        The fold that predicted each subject. Each fold's model has its own offset, which is regressed out if the folds
        are large enough.
    sites
        Each subject's site. Sites are regressed out, and a label never leaves its site.
    families
        Each subject's family, which is exchanged as a whole. A subject without relatives has a code of their own.
    covariates : sequence of ndarray of shape (subject_count, column_count)
        The task's encoded `confounds` and `adjust` columns.
    covariate_names
        The names of those columns.
    seed
        Seed of the permutations.

    Returns
    -------
    MapDesign
    """
    subject_count = len(folds)
    blocks = [np.empty((subject_count, 0)), *covariates]
    adjusted_for = list(dict.fromkeys(covariate_names))
    has_sites = len(set(sites)) > 1
    if has_sites:
        blocks.append(pd.get_dummies(sites).to_numpy(float))
        adjusted_for.append("each site's mean")
    if 1 < len(set(folds)) <= subject_count / MIN_MEAN_FOLD_SIZE:
        blocks.append(pd.get_dummies(folds).to_numpy(float))
        adjusted_for.append("each fold's mean")

    if len(set(families)) < subject_count:
        permuted = "families"
        permutations = permute_rows(sites, range(subject_count), families, PERMUTATION_COUNT, seed)
    else:
        permuted = "subjects"
        permutations = _permute_within_sites(np.array(sites), seed)
    description = {
        "subjects": subject_count,
        "adjusted_for": join_with_and(adjusted_for),
        "permuted": f"{permuted} within sites" if has_sites else permuted,
    }
    return MapDesign(np.hstack(blocks), permutations, description)


def build_maps_table(voxel_maps: Sequence[VoxelMap]) -> pd.DataFrame:
    """Build maps.tsv, with a row for each of `voxel_maps`. It counts the significant voxels, clusters and regions."""
    rows = []
    for voxel_map in voxel_maps:
        pattern = voxel_map.pattern
        statistics = {
            "threshold": pattern.threshold,
            "voxels": int(pattern.is_significant.sum()),
            "clusters": len(voxel_map.list_clusters()),
            "regions": int(np.sum(pattern.region_p_values < FAMILY_WISE_ERROR_RATE)),
        }
        rows.append(voxel_map.key_columns | statistics | voxel_map.description)
    return pd.DataFrame(rows)


def build_peaks_table(voxel_map: VoxelMap) -> pd.DataFrame:
    """Build a map's rows of peaks.tsv: one for each cluster that has significant voxels, the largest first.

    Returns
    -------
    DataFrame
        `x`, `y` and `z` are the template's RAS mm of the cluster's peak, `value` is the map there, and `region` fills
        most of that voxel. `ml` is the volume of the significant voxels, and `covers` names the regions that hold most
        of them. `fills` names the regions that lie mostly among them, so that large regions do not hide small ones.
        `p_cluster` is the p-value of the cluster's mass, and `p_voxel` is the least of its voxels'.
    """
    pattern = voxel_map.pattern
    space = voxel_map.space
    positions_mm = apply_affine(space.affine, np.argwhere(space.mask))
    voxel_volume_ml = voxel_map.thresholded.voxel_volume_ml

    rows = []
    for voxels in voxel_map.list_clusters():
        peak = voxels[np.abs(pattern.slopes[voxels]).argmax()]
        peak_regions = _measure_coverage(space, np.array([peak]))
        coverage = _measure_coverage(space, voxels)
        row: dict[str, Any] = dict(zip("xyz", positions_mm[peak], strict=True)) | {
            "value": pattern.slopes[peak],
            "ml": len(voxels) * voxel_volume_ml,
            "region": peak_regions[0][0] if peak_regions else None,
            "covers": "; ".join(f"{name} ({100 * fraction:.0f} %)" for name, fraction in coverage),
            "fills": "; ".join(_list_filled_regions(space, voxels)),
            "p_cluster": pattern.cluster_p_values[peak],
            "p_voxel": pattern.voxel_p_values[voxels].min(),
        }
        rows.append(row)
    rows.sort(key=lambda row: (row["ml"], abs(row["value"])), reverse=True)
    return pd.DataFrame(rows).assign(**voxel_map.key_columns)


def build_regions_table(voxel_map: VoxelMap) -> pd.DataFrame:
    """Build a map's rows of regions.tsv: the significant regions and then the rest, each by falling absolute value.

    Returns
    -------
    DataFrame
        `value` is the map's mean in the region, and `p` and `passes` are the test of the region's mean intensity.
        `share_passing` is the fraction of the region that the significant voxels cover.
    """
    pattern = voxel_map.pattern
    space = voxel_map.space
    table = pd.DataFrame(
        {
            "index": list(space.region_names),
            "region": list(space.region_names.values()),
            "value": space.region_weights @ pattern.slopes,
            "share_passing": space.region_weights @ pattern.is_significant,
            "p": pattern.region_p_values,
            "passes": pattern.region_p_values < FAMILY_WISE_ERROR_RATE,
        }
    )
    order = np.lexsort([-table.value.abs(), ~table.passes])
    return table.iloc[order].assign(**voxel_map.key_columns)


def _permute_within_sites(sites: np.ndarray, seed: int) -> np.ndarray:
    """Draw the permutations of unrelated subjects. `permute_rows` would take minutes for a large cohort."""
    rng = np.random.default_rng(seed)
    permutations = np.tile(np.arange(len(sites)), (1 + PERMUTATION_COUNT, 1))
    for site in np.unique(sites):
        permutations[1:, sites == site] = rng.permuted(permutations[1:, sites == site], axis=1)
    return permutations


def _list_filled_regions(space: MapSpace, voxels: np.ndarray) -> list[str]:
    """List the names of the regions that lie mostly in `voxels`, the largest overlap first."""
    overlaps = space.region_fractions[:, voxels].sum(axis=1)
    is_filled = overlaps >= MIN_FILLED_FRACTION * space.region_fractions.sum(axis=1)
    names = list(space.region_names.values())
    return [names[index] for index in np.argsort(-overlaps, kind="stable") if is_filled[index]]


def _measure_coverage(space: MapSpace, voxels: np.ndarray) -> list[tuple[str, float]]:
    """List the names of the regions that hold most of `voxels`, each with its fraction of them, the largest first."""
    fractions = space.region_fractions[:, voxels].sum(axis=1) / len(voxels)
    names = list(space.region_names.values())
    largest = np.argsort(-fractions, kind="stable")[:MAX_COVERED_REGIONS]
    return [(names[index], fractions[index]) for index in largest if fractions[index] >= MIN_COVERED_FRACTION]
