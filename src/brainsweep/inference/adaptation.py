"""Adaptation of a saved model to another scanner, from a few labelled *local* subjects scanned there.

The fitted arrays stay as they are. The adapted copy's model.json gains an offset for the outputs, and its calibration
and usual distances are updated. Its card gains a section that says so.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.stats import median_abs_deviation

from brainsweep.cohorts.subjects import normalise_name
from brainsweep.inference.card import CardSection, ModelCard, read_card, write_card
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.label_prediction import LabelPredictor
from brainsweep.inference.local_table import LocalTable, read_local_table
from brainsweep.inference.model import Model
from brainsweep.inference.offsets import estimate_interval_half_width, match_class_means
from brainsweep.inference.screening import measure_visit, screen_visits
from brainsweep.inference.visits import assign_series
from brainsweep.tables.table import Row
from brainsweep.tasks.capabilities import AdaptableTask, Calibration, GapTask
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import read_json, write_json
from brainsweep.utils.folds import compute_subject_weights
from brainsweep.utils.model_layout import DESCRIPTION_FILE_NAME
from brainsweep.utils.text import format_truncated_list
from brainsweep.utils.timing import track_progress
from brainsweep.utils.versions import MODEL_FORMAT

MIN_SUBJECT_COUNT = 4
MAX_ERROR_RATIO = 4  # to the half-width of the 90 % interval: about 6.6 standard deviations
NORMAL_HALF_WIDTH_SDS = 1.645  # of a normal distribution's central 90 % interval
LOCAL_DISTANCE_QUANTILE = 0.9
HALF_WIDTH_KEY = "reach"  # in a regression's calibration: the half-width of the prediction interval


@dataclass(frozen=True)
class LocalCases:
    """The local visits that passed screening, with the unadapted model's outputs.

    Attributes
    ----------
    rows
        The table row of each case.
    targets : ndarray of shape (n_cases,)
        The class indices or the values.
    weights : ndarray of shape (n_cases,)
        The case weights, which sum to one for each subject.
    outputs : ndarray of shape (n_cases, n_outputs)
        The mean outputs of the folds.
    threshold
        The mean threshold of the folds.
    distances : ndarray of shape (n_cases, n_blocks)
        Each case's distance from the training subjects, in each block of features.
    subject_count
        The number of distinct subjects.
    has_every_class
        Whether all of the model's classes occur. True for a regression.
    messages
        Sentences about the rows that were left out, and warnings.
    """

    rows: list[Row]
    targets: np.ndarray
    weights: np.ndarray
    outputs: np.ndarray
    threshold: float | None
    distances: np.ndarray
    subject_count: int
    has_every_class: bool
    messages: list[str]


def adapt_model(
    model_directory: Path,
    table_path: Path,
    output_directory: Path,
    *,
    trust_code: bool = False,
    series: Sequence[str] = (),
) -> str:
    """Write a copy of a model that is adapted to the subjects of a table.

    Parameters
    ----------
    model_directory
        The model's directory. If that model is itself adapted, its adaptation is replaced.
    table_path
        The local subjects: `subject`, the target, and the scans and columns that the model needs.
    output_directory
        The new model's directory, which must not exist.
    trust_code, series
        As for `predict`.

    Returns
    -------
    str
        Lines for the user: the rows that were left out, any warnings, and the error before and after.

    Raises
    ------
    UserError
        If the model's task cannot be adapted, or the table has too few usable subjects or would bias the offset.
    """
    if output_directory.exists() or output_directory.resolve().is_relative_to(model_directory.resolve()):
        raise UserError(f"{output_directory} exists, or lies inside the model. Name a new directory with --out.")
    model = Model(model_directory, trust_code=trust_code)
    # An earlier adaptation was for another scanner, so each one starts from the study's values.
    description = model.description.copy_without_adaptation()
    task = model.task
    if not isinstance(task, AdaptableTask):
        raise UserError(f"A {task.settings.kind} model has no offset or threshold to adapt.")
    card = read_card(model_directory) or ModelCard(title=f"A model of {task.settings.target}")
    local_table = read_local_table(description, table_path)
    cases = _measure_local_cases(model, description, local_table, table_path, series)

    if cases.has_every_class:
        offset = task.fit_offset(cases.targets, cases.outputs, cases.weights, cases.threshold)
    else:
        offset = match_class_means(description.class_means, cases.outputs, cases.targets, cases.weights)
    adapted_outputs = task.apply_offset(cases.outputs, offset)
    description_updates = {
        "format": MODEL_FORMAT,
        "unadapted": description.model_dump(include={"calibration", "usual_distances"}),
        "offset": offset.tolist(),
        "calibration": _adapt_calibration(task, description.calibration, cases, adapted_outputs),
        "usual_distances": _adapt_usual_distances(description, cases),
        "adapted_on": cases.subject_count,
        "adapted_sites": local_table.sites,
        "adapted_ranges": {column: column_range.model_dump() for column, column_range in local_table.ranges.items()},
    }

    error_before = task.compute_error(cases.targets, cases.outputs, cases.weights, cases.threshold)
    error_after = task.compute_error(cases.targets, adapted_outputs, cases.weights, cases.threshold)
    summary = (
        f"On these {cases.subject_count} people the error went from {error_before:.3g} to {error_after:.3g}. "
        "The second figure is optimistic, since they set the offset."
    )
    adaptation = _describe_adaptation(task, cases, local_table.sites, error_before, error_after)
    if card.scores is None:
        adaptation.paragraphs.append("The original model was saved without a card, so its study's scores are not here.")
    adapted_card = card.model_copy(update={"adaptation": adaptation})
    _copy_model(model_directory, output_directory, description_updates, adapted_card)
    return "\n".join([*cases.messages, summary])


def _describe_adaptation(
    task: AdaptableTask, cases: LocalCases, sites: dict[str, list[str]], error_before: float, error_after: float
) -> CardSection:
    """Write the section of the card that says what was adapted, on how many subjects, and what the rest describes."""
    site_names = [f"{column} {format_truncated_list(labels)}" for column, labels in sites.items()]
    scanner = f"one scanner ({'; '.join(site_names)})" if site_names else "one scanner"
    error_name = (
        "share of wrong classes, with the classes weighted equally," if task.class_names else "mean absolute error"
    )
    paragraphs = [
        f"This is a copy that `brainsweep adapt` corrected for {scanner}, by an offset that was fitted on "
        f"{cases.subject_count} people. Use it only for that scanner's scans.",
        f"On those people, the {error_name} went from {error_before:.3g} to {error_after:.3g}. The second figure is "
        "optimistic, since they set the offset. This copy has not been tested on anyone else: the rest of this "
        "card describes the original model.",
    ]
    return CardSection(heading="Adaptation", paragraphs=paragraphs)


def _measure_local_cases(
    model: Model, description: ModelDescription, local_table: LocalTable, table_path: Path, series: Sequence[str]
) -> LocalCases:
    """Predict for every local visit, and keep those that pass screening. `description` is that of the study's model.

    Raise UserError if too few subjects or classes remain, and ScanError if any scan cannot be preprocessed.
    """
    all_targets = model.task.encode_targets(local_table.truths)
    # This is checked before the slow preprocessing too, and again once visits have been left out.
    _validate_subjects(description, table_path, local_table.rows, all_targets, local_table.messages)

    visits = assign_series(local_table.visits, model.inputs, series)
    assert isinstance(model.predictor, LabelPredictor)
    measurements = [
        measure_visit(description, model.predictor, visit) for visit in track_progress(visits, len(visits), "adapting")
    ]
    screening = screen_visits(description, visits, measurements)
    messages = local_table.messages + screening.messages
    rows = [local_table.rows[index] for index in screening.indices]
    targets = all_targets[screening.indices]
    _validate_subjects(description, table_path, rows, targets, messages)

    subjects = _list_subjects(rows)
    # Screening excludes every visit that has no average.
    averages = list(filter(None, (measurements[index].average for index in screening.indices)))
    return LocalCases(
        rows=rows,
        targets=targets,
        weights=compute_subject_weights(subjects),
        outputs=np.vstack([average.outputs for average in averages]),
        threshold=averages[0].threshold,
        distances=np.array([average.distances for average in averages]),
        subject_count=len(set(subjects)),
        has_every_class=len(set(targets.tolist())) >= len(description.classes),
        messages=messages,
    )


def _adapt_calibration(
    task: AdaptableTask, calibration: Calibration | None, cases: LocalCases, adapted_outputs: np.ndarray
) -> Calibration | None:
    """Recentre the gap correction on the local cases, and widen the prediction interval if their errors require it.

    The *gap* is the difference between prediction and target, as in brain age. If the calibration has a prediction
    interval, raise UserError for a case whose error is an extreme outlier.
    """
    if isinstance(task, GapTask):
        calibration = task.recentre_calibration(calibration, adapted_outputs, cases.targets, cases.weights)
    if calibration is None or HALF_WIDTH_KEY not in calibration:
        return calibration
    study_half_width = calibration[HALF_WIDTH_KEY]
    errors = adapted_outputs[:, 0] - cases.targets
    _validate_errors(task.settings.target, cases.rows, errors, study_half_width)
    # So few subjects can show that the interval is too narrow, but not that it is too wide.
    half_width = max(study_half_width, estimate_interval_half_width(errors, cases.weights))
    return calibration | {HALF_WIDTH_KEY: half_width}


def _adapt_usual_distances(description: ModelDescription, cases: LocalCases) -> list[float]:
    """Raise each block's usual distance, so that typical local scans are neither flagged nor given wider intervals.

    Return, per block, at least the study's `usual_distances` and at least the `LOCAL_DISTANCE_QUANTILE` quantile of the
    local distances.
    """
    local_distances = np.quantile(cases.distances, LOCAL_DISTANCE_QUANTILE, axis=0)
    if not cases.has_every_class:
        # In a table's few features, an absent class can lie much further out. Their ranges still flag wrong values.
        is_table_block = [isinstance(block, list) for block in description.blocks]
        local_distances = local_distances + np.where(is_table_block, description.usual_distances, 0)
    return np.maximum(description.usual_distances, local_distances).tolist()


def _list_subjects(rows: Sequence[Row]) -> list[str]:
    """Return the normalised subject of each row."""
    return [normalise_name(row.cells["subject"]) for row in rows]


def _validate_subjects(
    description: ModelDescription, table_path: Path, rows: Sequence[Row], targets: np.ndarray, messages: Sequence[str]
) -> None:
    """Raise UserError if `rows` have too few subjects or classes. `messages` say why other rows were left out.

    An absent class is an error only if the model has no `class_means`.
    """
    subject_count = len(set(_list_subjects(rows)))
    if subject_count < MIN_SUBJECT_COUNT:
        problem = (
            f"{table_path} has {subject_count} usable people. "
            f"Adapting needs {MIN_SUBJECT_COUNT}, and ten is a good number."
        )
        raise UserError("\n".join([problem, *messages]))
    absent_classes = [repr(name) for index, name in enumerate(description.classes) if index not in targets]
    if absent_classes and not description.class_means:
        problem = (
            f"This model needs people of every class, and {table_path} has none of "
            f"{format_truncated_list(absent_classes)}. "
            "To adapt on controls alone, run its study again with this release."
        )
        raise UserError("\n".join([problem, *messages]))


def _validate_errors(target_column: str, rows: Sequence[Row], errors: np.ndarray, study_half_width: float) -> None:
    """Raise UserError if a case's prediction error is an extreme outlier, as from an undeclared missing-value code.

    An outlier differs from the median error by more than `MAX_ERROR_RATIO` times the greater of `study_half_width` and
    a robust estimate of the local interval's half-width.
    """
    local_half_width = NORMAL_HALF_WIDTH_SDS * median_abs_deviation(errors, scale="normal")
    is_outlier = np.abs(errors - np.median(errors)) > MAX_ERROR_RATIO * max(study_half_width, local_half_width)
    if is_outlier.any():
        lines = format_truncated_list(rows[index].line_number for index in np.flatnonzero(is_outlier).tolist())
        raise UserError(
            f"The '{target_column}' on line {lines} of {rows[0].path} is far from its prediction, compared with the "
            "other rows, and would bias the offset. Correct it, or empty it if it is a code for no value."
        )


def _copy_model(
    source_directory: Path, output_directory: Path, description_updates: dict[str, Any], card: ModelCard
) -> None:
    """Copy a model's directory atomically, with `description_updates` applied to its model.json, and with `card`."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial.", dir=output_directory.parent) as temporary_directory:
        partial_directory = Path(temporary_directory, "model")
        shutil.copytree(source_directory, partial_directory, copy_function=shutil.copyfile)
        content = read_json(source_directory / DESCRIPTION_FILE_NAME) | description_updates
        write_json(partial_directory / DESCRIPTION_FILE_NAME, content)
        write_card(partial_directory, card)
        partial_directory.rename(output_directory)
