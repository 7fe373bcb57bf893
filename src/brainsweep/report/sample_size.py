"""Say what a cohort is large enough to show, and draw its learning curve."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.ticker import MaxNLocator

from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE
from brainsweep.report.figures import ACCENT_COLOUR, FigureWriter
from brainsweep.report.formatting import format_count, format_number, format_score_label, format_with_unit
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task, decapitalise_label


def describe_power(task: Task, power: Sequence[Record], best_score: float) -> list[str]:
    """Say which differences the training cohort can show, and whether it is too small.

    Parameters
    ----------
    task
        The task.
    power
        Its rows of power.tsv.
    best_score
        Sets the precision of the differences.

    Returns
    -------
    list of str
        The sentences. There are none if `power` is empty.
    """
    if not power:
        return []
    rows = {row["comparison"]: row for row in power}
    sample = f"With {format_count(power[0]['subjects'], 'tested subject')}, {power[0]['cohort']}"
    if power[0]["detectable_difference"] is None:
        return [
            f"{sample} is too small to say which differences it can show. That needs {MIN_SUBJECTS_TO_JUDGE} subjects "
            "in all, and as many in each class or with an event."
        ]

    def format_difference(difference: float) -> str:
        """Format a difference of scores, with its unit."""
        return format_with_unit(difference, best_score, task.score_unit)

    sentences = []
    chance = rows.get("chance")
    if chance and chance["too_small"]:
        sentences.append(f"{sample} is too small to show reliably that a method beats {task.wording.baseline}.")
    elif chance:
        sentences.append(
            f"{sample} can reliably show that a method beats {task.wording.baseline} if its "
            f"{decapitalise_label(task.primary_metric.label)} is better by about "
            f"{format_difference(chance['detectable_difference'])} or more."
        )

    between = rows.get("configurations")
    if between:
        margin = format_difference(between["relevant_difference"])
        sentence = (
            "Between the leading configurations, a difference must be about "
            f"{format_difference(between['detectable_difference'])} or more to be shown reliably"
        )
        if between["too_small"]:
            sentences.append(f"{sentence}: the cohort is too small to show one the size of the margin, {margin}.")
        else:
            sentences.append(f"{sentence}, which is within the margin of {margin}.")
        if between["subjects_needed"]:
            rounded_count = int(float(f"{between['subjects_needed']:.2g}"))
            subject_count = max(rounded_count, between["subjects"] + 1)
            sentences.append(f"That would take roughly {subject_count:,} subjects.")
    return sentences


def describe_learning_curve(task: Task, curve: Sequence[Record], best_score: float) -> str:
    """Say whether the score improved from the smallest subset to all the training subjects.

    Parameters
    ----------
    task
        The task.
    curve
        Its rows of learning_curve.tsv.
    best_score
        Sets the precision of the gain.

    Returns
    -------
    str
        One sentence, or "" if there is no curve.
    """
    if not curve:
        return ""
    first = curve[0]
    metric = decapitalise_label(task.primary_metric.label)
    span = f"From {first['training_subjects']:.0f} to {curve[-1]['training_subjects']:.0f} training subjects"
    gain = format_with_unit(first["gain"], best_score, task.score_unit)
    low, high = (format_number(first[column], best_score) for column in ("ci_low", "ci_high"))
    if first["ci_low"] > 0:
        return f"{span}, the {metric} improved by {gain} (95 % interval {low} to {high})."
    return f"{span}, the {metric} was not shown to improve: the gain was {gain} (95 % interval {low} to {high})."


def draw_sample_size_curve(figures: FigureWriter, task: Task, curve: pd.DataFrame, chance_score: float) -> None:
    """Draw the held-out score against the number of training subjects.

    Parameters
    ----------
    figures
        Saves the figure as `{task}-learning-curve`, unless `curve` is empty.
    task
        The task.
    curve
        Its rows of learning_curve.tsv.
    chance_score
        The score of a model that only guesses.
    """
    if curve.empty:
        return
    task_name = curve.task.iloc[0]
    label = format_score_label(task)
    points = [f"{format_number(row.score)} with {row.training_subjects:.0f}" for row in curve.itertuples()]
    alt_text = f"Learning curve of {task_name}. {label} by training subjects: {', '.join(points)}."

    with figures.create_figure(f"{task_name}-learning-curve", 4.2, 2.6, alt_text=alt_text) as (axes,):
        axes.vlines(
            curve.training_subjects, curve.score_ci_low, curve.score_ci_high, color=ACCENT_COLOUR, alpha=0.4, lw=1.5
        )
        axes.plot(curve.training_subjects, curve.score, "o-", ms=5, lw=1.2, color=ACCENT_COLOUR, clip_on=False)
        axes.axhline(chance_score, color="grey", lw=0.8, ls="--")
        axes.set(title=task_name, xlabel="Training subjects in each fold", ylabel=label)
        axes.set_xlim(0, 1.08 * curve.training_subjects.max())
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=(1, 2, 5, 10)))
