"""Draw the charts that are made from the report's tables: cost, utility, robustness, errors, gaps and training."""

from collections.abc import Iterable
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from brainsweep.analysis.gaps import CohortGaps
from brainsweep.report.figures import ACCENT_COLOUR, MARKERS, NEUTRAL_COLOUR, FigureWriter
from brainsweep.report.formatting import (
    CONFIGURATION_COLUMNS,
    format_number,
    format_score_label,
    format_seconds,
    format_signed,
)
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task

MAX_ROBUSTNESS_CONFIGURATIONS = 16
MAX_POINTS_PER_GROUP = 500  # in the chart of gaps
LEGEND_COLUMN_LENGTH = 17
MIN_LABEL_SEPARATION = (0.09, 0.05)  # fractions of the axes' width and height


def draw_cost_frontier(figures: FigureWriter, task: Task, ranking: pd.DataFrame, recommendation: Record) -> None:
    """Draw each method and level's score, with its best probe, against its cost.

    Parameters
    ----------
    figures
        Saves the figure as `{task}-cost`, unless fewer than two points have a cost.
    task
        The task.
    ranking, recommendation
        Its rows of ranking.tsv and recommendations.tsv.
    """
    rows = ranking[ranking.seconds_per_scan > 0].drop_duplicates(["method", "level"])
    if len(rows) < 2:
        return
    direction = task.primary_metric.direction
    best_score = recommendation["best_score"]
    margin_edge = best_score - direction * recommendation["margin"]
    frontier = rows[rows.on_frontier].sort_values("seconds_per_scan")

    alt_text = (
        f"Scatter plot for {recommendation['task']}: {format_score_label(task)} against seconds per scan, for "
        f"{len(rows)} pairs of method and level. Scores range from {format_number(rows.score.min())} to "
        f"{format_number(rows.score.max())}, and costs from {format_seconds(rows.seconds_per_scan.min())} to "
        f"{format_seconds(rows.seconds_per_scan.max())} s."
    )

    with figures.create_figure(f"{recommendation['task']}-cost", 5.6, 3.4, alt_text=alt_text) as (axes,):
        axes.axhspan(best_score, margin_edge, color=ACCENT_COLOUR, alpha=0.1, lw=0, label="the margin")
        if not frontier.empty:
            frontier_costs = [*frontier.seconds_per_scan, rows.seconds_per_scan.max()]
            frontier_scores = [*frontier.score, frontier.score.iloc[-1]]
            axes.step(frontier_costs, frontier_scores, where="post", color=NEUTRAL_COLOUR, lw=1, label="the frontier")

        for method, points in rows.groupby("method", sort=False):
            style = figures.method_styles[method]
            has_overlap = points.filter(["pretrained_on"]).any(axis=None)
            label = f"{method} (saw these scans)" if has_overlap else method
            costs = points.seconds_per_scan
            axes.vlines(costs, points.score_ci_low, points.score_ci_high, color=style["color"], alpha=0.25, lw=1)
            axes.plot(costs, points.score, ls="", label=label, **style)

        if recommendation["seconds_per_scan"]:
            point = (recommendation["seconds_per_scan"], recommendation["score"])
            axes.plot(*point, "o", ms=12, mfc="none", mec="k", zorder=4, label="recommended")
            axes.plot(*point, ms=7, mec="white", zorder=4, **figures.method_styles[recommendation["method"]])

        axes.set_title(f"{recommendation['task']}, n = {recommendation['subjects']}")
        axes.set_ylabel(format_score_label(task) + (", better is up" if direction < 0 else ""))
        axes.yaxis.set_inverted(direction < 0)
        _format_cost_axis(axes, "Processor seconds per scan, to preprocess and encode")
        _add_legend(axes)
        if rows.level.nunique() > 1:
            frontier_first = rows.sort_values("on_frontier", ascending=False)
            _label_points(axes, frontier_first.level, frontier_first.seconds_per_scan, frontier_first.score)


def draw_utility(figures: FigureWriter, utility: pd.DataFrame) -> None:
    """Draw the figure `utility` from utility.tsv: each method's total utility against the cost of preprocessing.

    No figure is saved if `utility` is empty.
    """
    if utility.empty:
        return
    rows = utility.assign(utility=100 * utility.utility).sort_values("seconds_per_scan", kind="stable")
    best_levels = ", ".join(f"{row.level} for {row.method}" for row in rows[rows.best.eq(True)].itertuples())
    alt_text = f"Line chart of total utility against the cost of preprocessing. The best level is {best_levels}."

    with figures.create_figure("utility", 5.6, 3.2, alt_text=alt_text) as (axes,):
        for method, points in rows.groupby("method", sort=False):
            axes.plot(points.seconds_per_scan, points.utility, lw=0.8, label=method, **figures.method_styles[method])
        axes.set(title="All tasks", ylabel="Total utility (%)")
        _format_cost_axis(axes, "Processor seconds per scan, to preprocess")
        _add_legend(axes)
        highest = rows.groupby(["level", "seconds_per_scan"]).utility.max().reset_index()
        _label_points(axes, highest.level, highest.seconds_per_scan, highest.utility)


def draw_robustness(
    figures: FigureWriter, task: Task, robustness: pd.DataFrame, ranking: pd.DataFrame, recommendation: Record
) -> None:
    """Draw the shifts of the recommended configuration and the best-scoring others, beside their held-out errors.

    Parameters
    ----------
    figures
        Saves the figure as `{task}-robustness`, unless `robustness` is empty.
    task
        The task.
    robustness, ranking, recommendation
        Its rows of robustness.tsv, ranking.tsv and recommendations.tsv.
    """
    if robustness.empty:
        return
    shifts = robustness.set_index(CONFIGURATION_COLUMNS).sort_index()
    recommended = tuple(recommendation[column] for column in CONFIGURATION_COLUMNS)
    by_priority = dict.fromkeys([recommended, *ranking[CONFIGURATION_COLUMNS].itertuples(index=False, name=None)])
    tested = [configuration for configuration in by_priority if configuration in shifts.index]
    configurations = sorted(tested[:MAX_ROBUSTNESS_CONFIGURATIONS])  # so that a method's levels are adjacent
    shifts = shifts[shifts.index.isin(configurations)]
    shifts = shifts.assign(position=list(map(configurations.index, shifts.index)))

    tick_labels = [", ".join(configuration) for configuration in configurations]
    if recommended in configurations:
        tick_labels[configurations.index(recommended)] += "\n(recommended)"
    shift_label = task.wording.shift[0].upper() + task.wording.shift[1:]
    height = max(2, 0.9 + 0.3 * len(configurations))
    unsteady_count = shifts[shifts.unsteady.eq(True)].position.nunique()
    alt_text = (
        f"Dot plot for {recommendation['task']} of how far each simulated change of scanner moves the predictions, "
        f"beside the held-out error. Unsteady configurations: {unsteady_count} of the {len(configurations)} drawn."
    )

    with figures.create_figure(f"{recommendation['task']}-robustness", 7, height, alt_text=alt_text) as (axes,):
        errors = shifts.drop_duplicates("position")
        axes.barh(errors.position, errors.error, 0.8, color=NEUTRAL_COLOUR, alpha=0.25, label="held-out error")
        changes = shifts.groupby("change")
        offsets = np.linspace(-0.25, 0.25, len(changes))
        for (change, points), marker, offset in zip(changes, cycle(MARKERS), offsets):
            axes.plot(points["shift"], points.position + offset, marker, ms=4.5, label=change, clip_on=False)
        axes.set_yticks(range(len(configurations)), tick_labels, fontsize=8)
        axes.set(title=recommendation["task"], xlabel=shift_label, xlim=(0, None))
        axes.invert_yaxis()
        _add_legend(axes)


def draw_target_ranges(figures: FigureWriter, task: Task, target_ranges: pd.DataFrame) -> None:
    """Draw a regression's bias in each range of its target, with a series for each cohort.

    Parameters
    ----------
    figures
        Saves the figure as `{task}-ranges`, unless `target_ranges` is empty.
    task
        The task.
    target_ranges
        Its rows of target_ranges.tsv.
    """
    if target_ranges.empty:
        return
    task_name = target_ranges.task.iloc[0]
    range_labels = list(target_ranges.sort_values("mean_truth")["range"].unique())
    unit_suffix = f" ({task.settings.unit})" if task.settings.unit else ""
    largest = target_ranges.iloc[target_ranges.bias.abs().argmax()]
    alt_text = (
        f"Dot plot of the bias of {task_name} by range of {task.settings.target}. The largest is "
        f"{format_signed(largest.bias)}{unit_suffix}, for {largest['range']} in {largest.cohort}."
    )

    cohorts = target_ranges.groupby("cohort", sort=False)
    offsets = np.linspace(-0.35, 0.35, len(cohorts) + 2)[1:-1]
    with figures.create_figure(f"{task_name}-ranges", 5.6, 2.9, alt_text=alt_text) as (axes,):
        axes.axhline(0, color="grey", lw=0.8, ls="--")
        for (cohort, rows), marker, offset in zip(cohorts, cycle(MARKERS), offsets):
            positions = rows["range"].map(range_labels.index) + offset
            label = f"{cohort}, {'held out' if cohort == task.settings.cohort else 'external'}"
            (line,) = axes.plot(positions, rows.bias, marker, ms=5, label=label)
            axes.vlines(positions, rows.bias_ci_low, rows.bias_ci_high, color=line.get_color(), alpha=0.5, lw=1.2)
        axes.set_xticks(range(len(range_labels)), range_labels)
        axes.set(title=task_name, xlabel=f"True {task.settings.target}{unit_suffix}", ylabel=f"Bias{unit_suffix}")
        axes.set_xlim(-0.5, len(range_labels) - 0.5)
        _add_legend(axes)


def draw_gaps(figures: FigureWriter, task_name: str, task: Task, gaps: CohortGaps) -> None:
    """Draw each visit's gap against the target, and each group's adjusted difference from the controls.

    Parameters
    ----------
    figures
        Saves the figure as `{task}-gaps.{cohort}`.
    task_name, task
        A task with `train_on`.
    gaps
        Its gaps in one cohort. The corrected gap is drawn if there is one.
    """
    measure = gaps.groups.measure.iloc[0]
    groups = gaps.groups[gaps.groups.measure == measure]
    groups = groups.reindex(columns=["group", "subjects", "difference", "ci_low", "ci_high"])
    unit_suffix = f", {task.settings.unit}" if task.settings.unit else ""
    differences = [
        f"{row.group} {format_signed(row.difference) if pd.notna(row.difference) else 'has no estimate'}"
        for row in groups[1:].itertuples()
    ]
    alt_text = (
        f"Scatter plot of the {measure.replace('_', ' ')} against {task.settings.target} in {gaps.cohort_name}, and "
        f"each group's adjusted difference from the controls: {', '.join(differences) or 'there is no other group'}."
    )
    name = f"{task_name}-gaps.{gaps.cohort_name}"

    with figures.create_figure(name, 3.6, 3.2, 2, alt_text=alt_text) as (visit_axes, group_axes):
        for position, row in enumerate(groups.itertuples()):
            colour = f"C{position}"
            visits = gaps.visits[gaps.visits.group == row.group]
            visits = visits.sample(min(len(visits), MAX_POINTS_PER_GROUP), random_state=0)
            visit_axes.plot(visits.truth, visits[measure], "o", ms=3.5, mew=0, alpha=0.6, color=colour)

            group_axes.plot([row.ci_low, row.ci_high], [position, position], color=colour)
            if position == 0:  # the controls
                group_axes.plot(0, position, "o", color=colour, mfc="white")
                continue
            group_axes.plot(row.difference, position, "o", color=colour)
            if pd.isna(row.difference):
                transform = group_axes.get_yaxis_transform()
                group_axes.text(0.03, position, "no estimate", color=colour, va="center", transform=transform)

        measure_label = measure.replace("_", " ").capitalize()
        visit_axes.axhline(0, color="grey", lw=0.8, ls="--")
        visit_axes.set(xlabel=task.settings.target + unit_suffix, ylabel=measure_label + unit_suffix)
        group_axes.axvline(0, color="grey", lw=0.8, ls="--", zorder=0)
        group_axes.set_yticks(range(len(groups)), [f"{row.group} (n = {row.subjects})" for row in groups.itertuples()])
        group_axes.set(xlabel=f"Adjusted difference{unit_suffix}", ylim=(len(groups) - 0.5, -0.5))


def draw_learning_curves(figures: FigureWriter, curves: pd.DataFrame) -> None:
    """Draw curves.tsv: `curves.{method}` for pretraining, and `curves.{task}.{method}` for training on the labels."""
    curves = curves.assign(task=curves.task.astype(object).fillna(""))
    for (task_name, method), runs in curves.groupby(["task", "method"], sort=False):
        levels = sorted(set(runs.level))
        name = f"curves.{task_name}.{method}" if task_name else f"curves.{method}"
        title = f"{method} on {task_name}" if task_name else method
        step_label = "Epoch" if task_name else "Step"
        alt_text = f"Line charts of the training of {title}, by {step_label.lower()}: {', '.join(runs.curve.unique())}."
        with figures.create_figure(name, 2.9, 2.1, runs.curve.nunique(), alt_text=alt_text) as panels:
            for axes, (curve, lines) in zip(panels, runs.groupby("curve", sort=False), strict=True):
                for (level, _), line in lines.groupby(["level", "fold"], dropna=False):
                    axes.plot(line.step, line.value, lw=1, color=f"C{levels.index(level)}", label=level)
                axes.set(xlabel=step_label, ylabel=curve)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            panels[0].set_title(title)
            _add_legend(panels[-1])


def _label_points(axes: Axes, labels: Iterable[str], x_values: Iterable[float], y_values: Iterable[float]) -> None:
    """Label the points in order, skipping any label that would overlap an earlier one."""
    axes.autoscale_view()
    labelled_positions: list[np.ndarray] = []
    for label, x, y in zip(labels, x_values, y_values, strict=True):
        position = (axes.transScale + axes.transLimits).transform((x, y))
        if all((np.abs(position - other) > MIN_LABEL_SEPARATION).any() for other in labelled_positions):
            labelled_positions.append(position)
            axes.annotate(label, (x, y), (7, 4), textcoords="offset points", fontsize=8, color="#444c58")


def _add_legend(axes: Axes) -> None:
    """Add a legend to the right of the axes, with each label once."""
    handles, labels = axes.get_legend_handles_labels()
    handles_by_label = dict(zip(labels, handles, strict=True))
    column_count = 1 + len(handles_by_label) // LEGEND_COLUMN_LENGTH
    axes.legend(
        handles_by_label.values(), handles_by_label, loc="upper left", bbox_to_anchor=(1, 1), ncols=column_count
    )


def _format_cost_axis(axes: Axes, label: str) -> None:
    """Make the x axis logarithmic, with plain numbers as its tick labels."""
    axes.set(xscale="log", xlabel=label)
    low, high = axes.set_xlim(axes.dataLim.x0 / 1.3, axes.dataLim.x1 * 1.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if high > 8 * low else MaxNLocator(6))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(axis="x", which="minor", length=0)
