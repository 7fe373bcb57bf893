"""The figures that show a task's predictions and their calibration, with their captions.

Each function draws one panel, for one cohort. A kind of task has a prediction figure only if `PREDICTION_PLOTS` lists
its class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import CensoredData, ecdf

from brainsweep.analysis.proportions import compute_wilson_interval
from brainsweep.tasks.base import Task, Threshold
from brainsweep.tasks.capabilities import CategoricalTask
from brainsweep.tasks.regression import RegressionTask
from brainsweep.tasks.segmentation import DICE_INDEX, TRUE_VOLUME_INDEX, SegmentationTask
from brainsweep.tasks.survival import RISK_GROUP_QUANTILES, RISK_GROUPS, SurvivalTask
from brainsweep.utils.folds import sample_evenly

MAX_SCATTER_POINTS = 1500
BOOTSTRAP_SAMPLE_COUNT = 400
MIN_SUBJECTS_PER_BIN = 10
MAX_BIN_COUNT = 10

ROC_CAPTION = (
    "Each ROC curve sets a class against the rest. Its band is a pointwise 95 % interval from resampling the "
    "subjects, and its dot is the operating point: the classes that the model gives. The dashed line is chance."
)
SCATTER_CAPTION = (
    "Each point is a subject's visit, and the dashed line is a perfect prediction. "
    f"At most {MAX_SCATTER_POINTS:,} points are drawn in a panel."
)
KAPLAN_MEIER_CAPTION = "Kaplan–Meier curves for the thirds of each cohort's predicted risk. A tick is a censored time."
DICE_CAPTION = "Each point is a tested scan: the Dice of its predicted mask, against the volume of its true mask."
CALIBRATION_CAPTION = (
    "The observed share of a class against its mean prediction, in groups of similar size, with 95 % Wilson "
    "intervals. The dashed line is perfect calibration. Scores are those of predictions.tsv, which treat the "
    "classes as equally common. Probabilities are scaled to the training cohort's prevalence, as `predict` gives "
    "them; for a held-out subject, the other folds set that scale. A lower Brier score is better. "
    "With more than two classes, all are pooled."
)


@dataclass(frozen=True, kw_only=True)
class PredictionPanel:
    """One cohort's predictions by one configuration.

    Attributes
    ----------
    targets
        The targets, with one row per case.
    outputs : ndarray of shape (n_cases, n_outputs)
        The model's outputs.
    subjects : ndarray of shape (n_cases,)
        The subject of each case.
    fold_indices
        For each fold, the indices of its cases.
    threshold
        For two classes, the decision threshold: one value, or one per case.
    is_external
        Whether the cohort is external. If so, every entry of `fold_indices` must cover the same cases.
    """

    targets: np.ndarray
    outputs: np.ndarray
    subjects: np.ndarray
    fold_indices: Sequence[np.ndarray]
    threshold: Threshold
    is_external: bool


class PredictionPlot(NamedTuple):
    """The function that draws one kind of task's predictions, its figure's caption, and its name in alt text."""

    draw: Callable[[Axes, Any, PredictionPanel], None]
    caption: str
    name: str = "Plots of the predictions"


def get_prediction_caption(task: Task) -> str:
    """Return the caption of the task's prediction figure, or "" if the task has no such figure."""
    plot = _find_prediction_plot(task)
    return plot.caption if plot else ""


def get_prediction_plot_name(task: Task) -> str:
    """Return what the task's prediction figure shows, such as "ROC curves", or "" if it has no such figure."""
    plot = _find_prediction_plot(task)
    return plot.name if plot else ""


def get_calibration_caption(task: Task) -> str:
    """Return the caption of the task's calibration figure, or "" if the task has no such figure."""
    return CALIBRATION_CAPTION if isinstance(task, CategoricalTask) else ""


def plot_predictions(axes: Axes, task: Task, panel: PredictionPanel) -> None:
    """Draw one cohort's predictions in the way that suits the task.

    Parameters
    ----------
    axes
        The panel to draw in. It stays empty if the task has no prediction figure.
    task
        The task that was predicted.
    panel
        The cohort's targets and outputs.
    """
    plot = _find_prediction_plot(task)
    if plot:
        plot.draw(axes, task, panel)


def plot_calibration(
    axes: Axes,
    task: CategoricalTask,
    targets: np.ndarray,
    outputs: np.ndarray,
    probabilities: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Draw the reliability curves of one cohort's scores and of its calibrated probabilities.

    Parameters
    ----------
    axes
        The panel to draw in.
    task
        The task that was predicted.
    targets : ndarray of shape (n_cases,)
        The class indices.
    outputs, probabilities : ndarray of shape (n_cases, n_classes)
        The scores before and after calibration.
    weights : ndarray of shape (n_cases,)
        Each subject's weights must sum to one.
    """
    class_indices = task.scored_class_indices
    observed = task.family.encode_targets(targets)[:, class_indices]
    for name, predicted in {"Score": outputs, "Probability": probabilities}.items():
        brier_score = task.compute_metrics(targets, predicted, weights, None, predicted[0])["brier"]
        label = f"{name}, Brier {brier_score:.3f}"
        plot_reliability_curve(axes, observed, predicted[:, class_indices], weights, label)

    class_label = f"“{task.class_names[1]}”" if len(task.class_names) == 2 else "a class"
    _plot_diagonal(axes, 0, 1)
    axes.set(xlabel=f"Prediction for {class_label}", ylabel="Observed share", aspect="equal")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, borderpad=0)


def plot_roc_curve(
    axes: Axes,
    is_positive: np.ndarray,
    scores: np.ndarray,
    is_predicted_positive: np.ndarray,
    subjects: np.ndarray,
    label: str,
) -> None:
    """Draw one class's ROC curve, with a pointwise 95 % bootstrap band and the operating point.

    Every subject has a total weight of one, and is resampled with all its visits. Nothing is drawn unless both
    positive and negative cases are present.

    Parameters
    ----------
    axes
        The panel to draw in.
    is_positive : ndarray of shape (n_cases,)
        Whether each case belongs to the class.
    scores : ndarray of shape (n_cases,)
        The scores for the class.
    is_predicted_positive : ndarray of shape (n_cases,)
        Whether the model assigns each case to the class.
    subjects : ndarray of shape (n_cases,)
        The subject of each case.
    label
        The curve's entry in the legend.
    """
    if is_positive.all() or not is_positive.any():
        return
    is_negative = ~is_positive
    _, subject_indices, visit_counts = np.unique(subjects, return_inverse=True, return_counts=True)
    weights = 1 / visit_counts[subject_indices]
    order = np.argsort(-scores)
    is_last_of_ties = np.append(np.diff(scores[order]) != 0, True)

    def compute_rates(case_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the false positive and true positive rates at each distinct score."""
        false_positives = np.cumsum((case_weights * is_negative)[order])[is_last_of_ties]
        true_positives = np.cumsum((case_weights * is_positive)[order])[is_last_of_ties]
        return np.append(0, false_positives / false_positives[-1]), np.append(0, true_positives / true_positives[-1])

    subject_count = len(visit_counts)
    rng = np.random.default_rng(0)
    draws = rng.multinomial(subject_count, np.full(subject_count, 1 / subject_count), BOOTSTRAP_SAMPLE_COUNT)
    grid = np.linspace(0, 1, 201)
    bootstrap_curves = []
    for draw_counts in draws:
        resampled_weights = weights * draw_counts[subject_indices]
        if resampled_weights[is_positive].any() and resampled_weights[is_negative].any():
            bootstrap_curves.append(np.interp(grid, *compute_rates(resampled_weights)))

    (line,) = axes.plot(*compute_rates(weights), lw=1.5, label=label)
    lower, upper = np.quantile(bootstrap_curves, (0.025, 0.975), axis=0)
    axes.fill_between(grid, lower, upper, color=line.get_color(), alpha=0.15, lw=0)
    false_positive_rate = np.average(is_predicted_positive[is_negative], weights=weights[is_negative])
    true_positive_rate = np.average(is_predicted_positive[is_positive], weights=weights[is_positive])
    axes.plot(false_positive_rate, true_positive_rate, "o", ms=6, color=line.get_color(), mec="k", zorder=3)


def plot_reliability_curve(
    axes: Axes, observed: np.ndarray, predicted: np.ndarray, weights: np.ndarray, label: str
) -> None:
    """Draw the observed frequency against the mean prediction in quantile bins, with 95 % Wilson intervals.

    Equal predictions share a bin, so that the curve does not depend on the order of the cases.

    Parameters
    ----------
    axes
        The panel to draw in.
    observed : ndarray of shape (n_cases, n_classes)
        1 where a case belongs to a class, and 0 elsewhere. The classes are pooled.
    predicted : ndarray of shape (n_cases, n_classes)
        The predicted probabilities.
    weights : ndarray of shape (n_cases,)
        Each subject's weights must sum to one.
    label
        The curve's entry in the legend.
    """
    bin_count = int(np.clip(weights.sum() // MIN_SUBJECTS_PER_BIN, 2, MAX_BIN_COUNT))
    pooled_weights = np.repeat(weights, predicted.shape[1])
    pooled_predictions = predicted.ravel()
    edges = np.quantile(pooled_predictions, np.arange(1, bin_count) / bin_count)
    _, bin_indices = np.unique(edges.searchsorted(pooled_predictions), return_inverse=True)

    bin_sizes = np.bincount(bin_indices, pooled_weights)
    mean_predictions = np.bincount(bin_indices, pooled_weights * pooled_predictions) / bin_sizes
    frequencies = np.bincount(bin_indices, pooled_weights * observed.ravel()) / bin_sizes
    lower, upper = compute_wilson_interval(frequencies, bin_sizes)

    (line,) = axes.plot(mean_predictions, frequencies, "o-", ms=3.5, lw=1, label=label)
    colour = line.get_color()
    axes.vlines(mean_predictions, lower, upper, color=colour, alpha=0.35, lw=1)


def _plot_roc_curves(axes: Axes, task: CategoricalTask, panel: PredictionPanel) -> None:
    """Draw the ROC curve of each scored class, with the folds pooled."""
    y_label = "Sensitivity"
    if len(task.class_names) == 2:
        y_label += f" for “{task.class_names[1]}”"
    _plot_diagonal(axes, 0, 1)
    axes.set(xlabel="1 − specificity", ylabel=y_label, aspect="equal")

    predicted = task.family.decide_predictions(panel.outputs, panel.threshold)
    for index in task.scored_class_indices:
        # The leading space stops matplotlib from hiding a name that starts with an underscore.
        label = f" {task.class_names[index]}"
        plot_roc_curve(axes, panel.targets == index, panel.outputs[:, index], predicted == index, panel.subjects, label)
    legend_handles, _ = axes.get_legend_handles_labels()
    if len(task.scored_class_indices) > 1 and legend_handles:
        axes.legend(loc="lower right")


def _plot_predicted_against_true(axes: Axes, task: RegressionTask, panel: PredictionPanel) -> None:
    """Draw the predictions against the targets, for a sample that is spread evenly over the targets."""
    rows = np.concatenate(panel.fold_indices)
    targets = panel.targets[rows]
    predictions = panel.outputs[rows, 0]
    sample = sample_evenly(np.argsort(targets).tolist(), min(len(targets), MAX_SCATTER_POINTS))
    axes.plot(targets[sample], predictions[sample], "o", ms=3.5, mew=0, alpha=0.6)
    _plot_diagonal(axes, min(targets.min(), predictions.min()), max(targets.max(), predictions.max()))

    quantity = task.settings.target
    if task.settings.unit:
        quantity += f" ({task.settings.unit})"
    axes.set(xlabel=f"True {quantity}", ylabel=f"Predicted {quantity}", aspect="equal")


def _plot_kaplan_meier_curves(axes: Axes, task: SurvivalTask, panel: PredictionPanel) -> None:
    """Draw a Kaplan–Meier curve for each third of the predicted risk. External risks are averaged over folds."""
    if panel.is_external:
        rows = panel.fold_indices[0]
        risks = np.mean([panel.outputs[indices] for indices in panel.fold_indices], axis=0)[:, 0]
    else:
        rows = np.concatenate(panel.fold_indices)
        risks = panel.outputs[rows, 0]
    times, events = panel.targets[rows].T
    group_indices = np.quantile(risks, RISK_GROUP_QUANTILES).searchsorted(risks)

    for group_index in np.unique(group_indices):
        is_member = group_indices == group_index
        group_times = times[is_member]
        is_censored = events[is_member] == 0
        curve = ecdf(CensoredData.right_censored(group_times, is_censored)).sf
        label = f"{RISK_GROUPS[group_index]} risk"
        (line,) = axes.step(np.r_[0, curve.quantiles], np.r_[1, curve.probabilities], where="post", lw=1.5, label=label)
        censored_times = np.unique(group_times[is_censored])
        axes.plot(censored_times, curve.evaluate(censored_times), "|", ms=5, color=line.get_color())

    x_label = task.settings.unit.capitalize() or task.settings.target
    axes.set(xlabel=x_label, ylabel="Share with no event", ylim=(0, 1.03))
    axes.legend(fontsize=8)


def _plot_dice_against_volume(axes: Axes, task: SegmentationTask, panel: PredictionPanel) -> None:
    """Draw each case's Dice against the volume of its true mask, for the one fold that a segmentation tests."""
    outputs = panel.outputs[panel.fold_indices[0]]
    axes.plot(outputs[:, TRUE_VOLUME_INDEX], outputs[:, DICE_INDEX], "o", ms=4, alpha=0.6, clip_on=False)
    axes.set(xlabel="True volume (ml)", ylabel="Dice", ylim=(0, 1))


def _plot_diagonal(axes: Axes, start: float, end: float) -> None:
    """Draw the dashed line y = x from `start` to `end`."""
    axes.plot((start, end), (start, end), color="grey", lw=0.8, ls="--")


PREDICTION_PLOTS: dict[type, PredictionPlot] = {
    CategoricalTask: PredictionPlot(_plot_roc_curves, ROC_CAPTION, "ROC curves"),
    RegressionTask: PredictionPlot(_plot_predicted_against_true, SCATTER_CAPTION, "Predicted against true values"),
    SurvivalTask: PredictionPlot(_plot_kaplan_meier_curves, KAPLAN_MEIER_CAPTION, "Kaplan–Meier curves"),
    SegmentationTask: PredictionPlot(_plot_dice_against_volume, DICE_CAPTION, "Dice against the true volume"),
}


def _find_prediction_plot(task: Task) -> PredictionPlot | None:
    """Return the entry of `PREDICTION_PLOTS` for the task's class or its nearest base class, if there is one."""
    for task_class in type(task).__mro__:
        if task_class in PREDICTION_PLOTS:
            return PREDICTION_PLOTS[task_class]
    return None
