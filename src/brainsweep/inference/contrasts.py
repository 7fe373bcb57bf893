"""The comparison of a visit's scans with the contrasts that a model was fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

from brainsweep.inference.description import ModelDescription
from brainsweep.inference.visits import Visit
from brainsweep.preprocess.qc.contrast import read_contrast


class ContrastMismatch(NamedTuple):
    """A visit that has a scan of another contrast than the model takes.

    Attributes
    ----------
    reason
        A clause that names each such scan's contrast, and the expected one.
    is_certain
        False if the model's contrast is only presumed: see `ModelDescription.is_contrast_presumed`.
    """

    reason: str
    is_certain: bool


def identify_visit_contrasts(description: ModelDescription, visit: Visit) -> list[str | None]:
    """Identify the contrast of each of a visit's scans, in the order of `description.inputs`. None is unknown."""
    scans = zip(description.inputs, visit.scans, strict=True)
    return [read_contrast(path, visit.series.get(modality, "")) for modality, path in scans]


def find_contrast_mismatch(description: ModelDescription, contrasts: Sequence[str | None]) -> ContrastMismatch | None:
    """Compare a visit's contrasts with the model's.

    Parameters
    ----------
    description
        The model's description.
    contrasts
        The result of `identify_visit_contrasts`.

    Returns
    -------
    ContrastMismatch or None
        None if each scan has an expected contrast, or if its contrast or the model's is unknown.
    """
    clauses = []
    for modality, contrast in zip(description.inputs, contrasts, strict=True):
        expected_contrasts = description.get_expected_contrasts(modality)
        if contrast is None or not expected_contrasts or contrast in expected_contrasts:
            continue
        expected = " or ".join(expected_contrasts)
        if description.is_contrast_presumed:
            clauses.append(
                f"it has the contrast of a {contrast} scan, and the model takes {expected} scans, by its modality's "
                f"name (if it was fitted on {contrast} scans, list that under `contrasts` in its model.json)"
            )
        elif len(contrasts) == 1:
            clauses.append(f"it has the contrast of a {contrast} scan, and the model takes {expected} scans")
        else:
            clauses.append(
                f"the scan that was given as {modality} has the contrast of a {contrast} scan, not of a {expected} scan"
            )
    if not clauses:
        return None
    return ContrastMismatch("; ".join(clauses), is_certain=not description.is_contrast_presumed)
