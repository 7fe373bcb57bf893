"""Describe the maps for the methods text, from what each of them recorded in maps.tsv."""

from collections.abc import Iterator, Sequence

from brainsweep.analysis.maps import NETWORK_ATLAS, PERMUTATION_COUNT, STUDY_ATLAS
from brainsweep.analysis.voxel_patterns import CLUSTER_FORMING_P, FAMILY_WISE_ERROR_RATE
from brainsweep.preprocess.regions import weights
from brainsweep.report import citations
from brainsweep.report.tables import Record
from brainsweep.utils.text import join_with_and, mark_citation

CLUSTER_MASS = mark_citation(
    "Bullmore et al. (1999). Global, voxel, and cluster tests, by theory and permutation, for a difference between two "
    "groups of structural MR images of the brain. IEEE Transactions on Medical Imaging 18, 32–42."
)
MINIMUM_P = mark_citation(
    "Westfall and Young (1993). Resampling-based multiple testing: examples and methods for p-value adjustment. Wiley."
)
ATLAS_SENTENCES = {
    STUDY_ATLAS: "The regions were those of the study's atlas.",
    NETWORK_ATLAS: (
        f"The regions came from segmenting the template with the mindsnap network {mark_citation(weights.CITATION)}, "
        "and have FreeSurfer's names."
    ),
}


def describe_maps(map_rows: Sequence[Record]) -> Iterator[str]:
    """Yield the sentences on the maps whose rows of maps.tsv are `map_rows`. There are none without rows."""
    if not map_rows:
        return
    yield f"Maps show each voxel's covariance with the held-out prediction {citations.ACTIVATION_PATTERNS}."
    for adjusted_for, scope in _describe_scopes(map_rows, "adjusted_for").items():
        yield f"The maps{scope} were adjusted for {adjusted_for}."

    atlas = map_rows[0]["atlas"]  # the same for every map of a study
    units = ["single voxels", "the mass of clusters " + CLUSTER_MASS] + (["each region's mean"] if atlas else [])
    yield (
        f"The correlation with the true label was tested for {join_with_and(units)}. "
        f"Clusters were formed at a two-sided p < {CLUSTER_FORMING_P}."
    )
    for permuted, scope in _describe_scopes(map_rows, "permuted").items():
        citation = f" {citations.BLOCK_PERMUTATIONS}" if permuted != "subjects" else ""
        yield f"The tests{scope} used {PERMUTATION_COUNT} permutations of {permuted}{citation}."
    yield (
        f"One family-wise threshold of p < {FAMILY_WISE_ERROR_RATE} covered all these tests in all of a task's maps, "
        f"by the minimum-p method {MINIMUM_P}. A result that passed was kept if it also followed the prediction in "
        "the same direction, by a second permutation test among those that passed."
    )
    if atlas:
        yield ATLAS_SENTENCES[atlas]


def _describe_scopes(map_rows: Sequence[Record], column: str) -> dict[str, str]:
    """Map each value in `column` to words such as " of age and sex", which are empty if every task has that value."""
    value_by_task = {row["task"]: row[column] for row in map_rows}
    scopes = {}
    for value in filter(None, value_by_task.values()):
        tasks = [task for task, task_value in value_by_task.items() if task_value == value]
        scopes[value] = "" if len(tasks) == len(value_by_task) else f" of {join_with_and(tasks)}"
    return scopes
