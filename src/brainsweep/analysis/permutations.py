"""Permute labels while keeping the dependence between a subject's visits, and between relatives.

A *cluster* is a set of related subjects, such as a family. A *stratum* is a set of rows that a label never leaves,
such as one site in one fold.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from brainsweep.utils.folds import sample_evenly

MAX_ATTEMPTS = 100
MIN_MEAN_SITE_SIZE = 10  # subjects per `split_by` group; smaller groups, such as families, are clusters

SubjectRows = dict[Hashable, list[int]]  # stratum → the row indices of one subject
ClusterRows = dict[frozenset[Hashable], list[SubjectRows]]  # a set of strata → the members who have exactly those


def permute_rows(
    strata: Sequence[Hashable],
    subjects: Sequence[Hashable],
    clusters: Sequence[Hashable],
    count: int,
    seed: int,
    is_valid: Callable[[np.ndarray], bool] = lambda indices: True,
) -> np.ndarray:
    """Draw, for each row, the index of the row whose label it takes.

    Whole clusters are exchanged, and then the subjects inside each (Winkler et al. 2015). A label never leaves its
    stratum. Clusters and subjects of different sizes are exchanged too, by repeating or skipping the donor's rows:
    matching on size would fix every label that correlates with the number of visits or relatives.

    Parameters
    ----------
    strata, subjects, clusters
        One value for each row. A subject's rows are in visit order, and lie in one cluster.
    count
        Number of permutations.
    seed
        Together with the order of the rows, determines the result. The values' names do not.
    is_valid
        A draw for which this returns False is drawn again. After `MAX_ATTEMPTS`, the identity is kept, which can only
        raise a p-value.

    Returns
    -------
    ndarray of shape (1 + count, row_count)
        Row indices. The first row is the identity.
    """
    exchangeable = _group_exchangeable_clusters(strata, subjects, clusters)
    permutations = np.tile(np.arange(len(subjects)), (1 + count, 1))
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        draws = (_draw_indices(exchangeable, len(subjects), rng) for _ in range(MAX_ATTEMPTS))
        permutations[1 + index] = next(filter(is_valid, draws), permutations[0])
    return permutations


def _group_exchangeable_clusters(
    strata: Sequence[Hashable], subjects: Sequence[Hashable], clusters: Sequence[Hashable]
) -> list[list[ClusterRows]]:
    """Group the clusters whose members occupy the same sets of strata."""
    rows_by_cluster: dict[Hashable, dict[Hashable, SubjectRows]] = {}
    for index, (stratum, subject, cluster) in enumerate(zip(strata, subjects, clusters, strict=True)):
        subject_rows = rows_by_cluster.setdefault(cluster, {}).setdefault(subject, {})
        subject_rows.setdefault(stratum, []).append(index)

    exchangeable: dict[Hashable, list[ClusterRows]] = {}
    for members in rows_by_cluster.values():
        cluster_rows: ClusterRows = {}
        for subject_rows in members.values():
            cluster_rows.setdefault(frozenset(subject_rows), []).append(subject_rows)
        exchangeable.setdefault(frozenset(cluster_rows), []).append(cluster_rows)
    return list(exchangeable.values())


def _draw_indices(exchangeable: list[list[ClusterRows]], row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw one permutation, as the index of each row's donor."""
    indices = np.empty(row_count, int)
    for clusters in exchangeable:
        for recipient, donor in zip(clusters, _shuffle_items(clusters, rng), strict=True):
            for member_strata, members in recipient.items():
                donors = sample_evenly(_shuffle_items(donor[member_strata], rng), len(members))
                for subject_rows, donor_rows in zip(members, donors, strict=True):
                    for stratum, rows in subject_rows.items():
                        indices[rows] = sample_evenly(donor_rows[stratum], len(rows))
    return indices


def _shuffle_items[T](items: list[T], rng: np.random.Generator) -> list[T]:
    """Return a shuffled copy of `items`."""
    return [items[index] for index in rng.permutation(len(items))]
