"""Draw the recommended configuration's predictions and their calibration, with a panel for each cohort."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from brainsweep.analysis.calibration import compute_calibrated_probabilities
from brainsweep.analysis.inputs import Configuration
from brainsweep.analysis.scored_cases import Predictions
from brainsweep.report.figures import FigureWriter
from brainsweep.report.formatting import format_number, format_score_label, format_score_with_interval
from brainsweep.report.tables import Record
from brainsweep.report.task_plots import PredictionPanel, get_prediction_plot_name, plot_calibration, plot_predictions
from brainsweep.tasks.base import Task
from brainsweep.tasks.capabilities import CategoricalTask

PANEL_WIDTH_INCHES = 2.6
PANEL_HEIGHT_INCHES = PANEL_WIDTH_INCHES + 0.45
MAX_INLINE_NAME_LENGTH = 10  # a longer cohort name gets a line of the title to itself


def draw_predictions(
    figures: FigureWriter, recommended: Sequence[Configuration], assessments: Sequence[Record]
) -> None:
    """Draw the predictions of the first repeat, and for a classifier their calibration.

    Parameters
    ----------
    figures
        Saves the figures as `{task}-predictions` and `{task}-calibration`.
    recommended
        The recommended configuration in the training cohort, and then in each external cohort.
    assessments
        Its score and interval in the same cohorts.
    """
    task_name = recommended[0].cohort.task_name
    task = recommended[0].cohort.task
    cohort_predictions = [_select_first_repeat(configuration.pool_predictions()) for configuration in recommended]
    layout = (PANEL_WIDTH_INCHES, PANEL_HEIGHT_INCHES, len(recommended))

    plot_name = get_prediction_plot_name(task)
    if plot_name:
        scores = [
            f"{format_number(row['score'])} in {row['cohort']}" for row in assessments if row["score"] is not None
        ]
        alt_text = f"{plot_name} for {task_name}, by cohort. {format_score_label(task)}: {', '.join(scores)}."
        with figures.create_figure(f"{task_name}-predictions", *layout, alt_text=alt_text) as panels:
            for axes, predictions, row in zip(panels, cohort_predictions, assessments, strict=True):
                plot_predictions(axes, task, _build_panel(predictions, is_external=_is_external(task, row)))
                _annotate_score(axes, task, row, reference=assessments[0]["score"])
                _set_cohort_title(axes, task, row)

    if isinstance(task, CategoricalTask):
        probabilities = compute_calibrated_probabilities(task, cohort_predictions[0], cohort_predictions[1:])
        alt_text = (
            f"Calibration curves for {task_name} in {', '.join(row['cohort'] for row in assessments)}: the observed "
            "share of a class against the prediction, before and after scaling to probabilities."
        )
        with figures.create_figure(f"{task_name}-calibration", *layout, alt_text=alt_text) as panels:
            for index, axes in enumerate(panels):
                targets, outputs, weights, _ = cohort_predictions[index].get_labelled_outputs()
                plot_calibration(axes, task, targets, outputs, probabilities[index], weights)
                _set_cohort_title(axes, task, assessments[index])


def _select_first_repeat(predictions: Predictions) -> Predictions:
    """Return the predictions of the first repeat of the cross-validation."""
    return predictions.select_rows(predictions.cases.rows_by_repeat[0])


def _build_panel(predictions: Predictions, *, is_external: bool) -> PredictionPanel:
    """Arrange one cohort's predictions for `plot_predictions`."""
    table = predictions.cases.table
    return PredictionPanel(
        targets=predictions.cases.targets,
        outputs=predictions.outputs,
        subjects=table.subject.to_numpy(),
        fold_indices=list(table.groupby("fold").indices.values()),
        threshold=predictions.threshold,
        is_external=is_external,
    )


def _is_external(task: Task, assessment: Record) -> bool:
    """Return whether the assessment is of an external cohort."""
    return assessment["cohort"] != task.settings.cohort


def _annotate_score(axes: Axes, task: Task, assessment: Record, reference: float | None) -> None:
    """Write the score and its interval above the panel, where they hide no point."""
    text = "No score is defined"
    if assessment["score"] is not None:
        text = f"{format_score_label(task)}\n{format_score_with_interval(assessment, reference)}"
    axes.annotate(text, (0, 1), (0, 3), xycoords="axes fraction", textcoords="offset points", fontsize=8, va="bottom")


def _set_cohort_title(axes: Axes, task: Task, assessment: Record) -> None:
    """Title the panel with its cohort, leaving room beneath for the two lines of `_annotate_score`."""
    cohort_name = assessment["cohort"]
    role = "external" if _is_external(task, assessment) else "held out"
    separator = "\n" if len(cohort_name) > MAX_INLINE_NAME_LENGTH else ", "
    title = f"{cohort_name}{separator}{role}, n = {assessment['subjects']}"
    axes.set_title(title, pad=28, fontsize=9, fontweight="bold")
