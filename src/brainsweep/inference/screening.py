"""The selection of the local visits that `adapt` may use: those that pass quality control and resemble the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from brainsweep.inference.contrasts import find_contrast_mismatch, identify_visit_contrasts
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.label_prediction import (
    FoldAverage,
    LabelPredictor,
    get_scan_distance_limits,
    has_usual_scan_features,
)
from brainsweep.inference.visit_preprocessing import preprocess_visit
from brainsweep.inference.visits import Visit
from brainsweep.utils.errors import ScanError, UserError

MAX_LOCAL_DISTANCE_RATIO = 2  # of a visit's distance from the training subjects, to the local median
MAX_REPORTED_VISITS = 10


class VisitMeasurement(NamedTuple):
    """The unadapted model's outputs for one local visit, and the measures by which it is screened.

    Attributes
    ----------
    average
        The mean of the folds. None if a scan has the wrong contrast and was not preprocessed, or could not be.
    qc_flags
        The quality control flags of its scans.
    contrasts
        The result of `identify_visit_contrasts`.
    """

    average: FoldAverage | None
    qc_flags: list[str]
    contrasts: list[str | None]


class ScreeningResult(NamedTuple):
    """The result of `screen_visits`.

    Attributes
    ----------
    indices
        The indices of the visits to adapt on.
    messages
        Any warnings about those visits, and a sentence for each visit that is left out.
    """

    indices: list[int]
    messages: list[str]


@dataclass
class _Findings:
    """The results of one screening check: why each visit is excluded, by index, and any warnings about the rest."""

    exclusions: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def measure_visit(description: ModelDescription, predictor: LabelPredictor, visit: Visit) -> VisitMeasurement:
    """Identify the contrasts of one visit's scans, preprocess them, and apply the model's folds.

    Parameters
    ----------
    description, predictor
        The model to adapt.
    visit
        One local visit.

    Returns
    -------
    VisitMeasurement

    Raises
    ------
    ScanError
        If a scan cannot be read or preprocessed, unless the visit has a wrong contrast.
    """
    contrasts = identify_visit_contrasts(description, visit)
    mismatch = find_contrast_mismatch(description, contrasts)
    if mismatch and mismatch.is_certain:
        return VisitMeasurement(None, [], contrasts)
    try:
        with preprocess_visit(description, visit) as preprocessed_visit:
            average = predictor.average_folds(preprocessed_visit)
    except ScanError:
        if mismatch:
            return VisitMeasurement(None, [], contrasts)
        raise
    return VisitMeasurement(average, preprocessed_visit.qc_flags, contrasts)


def screen_visits(
    description: ModelDescription, visits: Sequence[Visit], measurements: Sequence[VisitMeasurement]
) -> ScreeningResult:
    """Select the visits that are typical of the local scanner.

    A visit is excluded if `predict` would refuse its contrast, if its features or its contrast are outliers among the
    local visits, or if quality control flags it while fewer than half of the visits are flagged.

    Parameters
    ----------
    description
        The description of the unadapted model.
    visits, measurements
        The local visits, and the result of `measure_visit` for each.

    Returns
    -------
    ScreeningResult

    Raises
    ------
    UserError
        If `predict` would refuse the contrast of most of the visits.
    """
    contrast_findings = _check_expected_contrasts(description, visits, measurements)
    # The other checks compare the visits with each other, so they must not see those of a wrong contrast.
    candidates = {
        index: measurement
        for index, measurement in enumerate(measurements)
        if index not in contrast_findings.exclusions
    }
    exclusions: dict[int, str] = {}
    messages = []
    # A visit that fails several checks is reported with the reason of the last.
    for findings in (
        contrast_findings,
        _check_distances(description, candidates),
        _check_local_contrasts(description, candidates),
        _check_qc_flags(visits, candidates),
    ):
        exclusions |= findings.exclusions
        messages += findings.warnings
    for index, reason in sorted(exclusions.items()):
        messages.append(f"Left out {visits[index].name}: {reason}.")
    return ScreeningResult([index for index in range(len(visits)) if index not in exclusions], messages)


def _check_expected_contrasts(
    description: ModelDescription, visits: Sequence[Visit], measurements: Sequence[VisitMeasurement]
) -> _Findings:
    """Exclude the visits whose contrast `predict` would refuse, and raise UserError if they are the majority.

    If the model's contrast is only presumed and a visit's features are usual, the visit gives a warning instead.
    """
    findings = _Findings()
    for index, measurement in enumerate(measurements):
        mismatch = find_contrast_mismatch(description, measurement.contrasts)
        if mismatch is None:
            continue
        if measurement.average and has_usual_scan_features(description, measurement.average.distances):
            findings.warnings.append(f"Warning: {visits[index].name} is flagged: {mismatch.reason}.")
        else:
            findings.exclusions[index] = mismatch.reason
    if len(findings.exclusions) > len(visits) / 2:
        problems = [f"{visits[index].name}: {reason}" for index, reason in findings.exclusions.items()]
        summary = (
            f"{len(problems)} of the {len(visits)} visits have a scan of the wrong contrast, which an offset cannot "
            "repair. Give scans of the model's sequence."
        )
        raise UserError("\n  ".join([summary, *problems[:MAX_REPORTED_VISITS]]))
    return findings


def _check_distances(description: ModelDescription, measurements: Mapping[int, VisitMeasurement]) -> _Findings:
    """Exclude the visits that are far from the training subjects, and much further than the other local visits."""
    findings = _Findings()
    averages = {index: measurement.average for index, measurement in measurements.items() if measurement.average}
    for block_index, usual_limit in get_scan_distance_limits(description).items():
        distances = {index: average.distances[block_index] for index, average in averages.items()}
        limit = max(usual_limit, MAX_LOCAL_DISTANCE_RATIO * median(distances.values()))
        for index, distance in distances.items():
            if distance > limit:
                findings.exclusions[index] = "its features are unlike the others'"
    return findings


def _check_local_contrasts(description: ModelDescription, measurements: Mapping[int, VisitMeasurement]) -> _Findings:
    """Exclude the visits whose contrast is not the most common one, or could not be identified.

    A modality is skipped unless the contrast of more than half of its scans was identified.
    """
    findings = _Findings()
    for modality_index, modality in enumerate(description.inputs):
        contrasts = {index: measurement.contrasts[modality_index] for index, measurement in measurements.items()}
        counts = Counter(filter(None, contrasts.values()))
        if counts.total() <= len(contrasts) / 2:
            continue
        ((usual_contrast, _),) = counts.most_common(1)
        for index, contrast in contrasts.items():
            if contrast is None:
                findings.exclusions[index] = f"its contrast could not be measured, unlike that of most {modality} scans"
            elif contrast != usual_contrast:
                findings.exclusions[index] = (
                    f"it has the contrast of a {contrast} scan, and most {modality} scans that of a {usual_contrast}"
                )
    return findings


def _check_qc_flags(visits: Sequence[Visit], measurements: Mapping[int, VisitMeasurement]) -> _Findings:
    """Exclude the visits that quality control flags, or only warn if half or more of the visits are flagged."""
    flags_by_index = {
        index: "; ".join(measurement.qc_flags) for index, measurement in measurements.items() if measurement.qc_flags
    }
    if len(flags_by_index) < len(measurements) / 2:
        return _Findings(exclusions=flags_by_index)
    # Such a flag describes the scanner, as when the field of view is short in all its scans.
    warnings = [f"Warning: {visits[index].name} is flagged: {flags}." for index, flags in flags_by_index.items()]
    return _Findings(warnings=warnings)
