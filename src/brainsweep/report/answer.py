"""Write the sentences that open the report: what to use, how certain that is, and where it fails."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE
from brainsweep.analysis.comparisons import DEFAULT_BASELINE_LEVEL, FALSE_DISCOVERY_RATE
from brainsweep.analysis.inputs import Configuration
from brainsweep.analysis.recommendation import STEADIER_SHIFT_RATIO
from brainsweep.cohorts.column_types import is_site_column
from brainsweep.config.methods.vit import MIN_CONTEXT_GAIN
from brainsweep.report.commands import Command, list_model_commands
from brainsweep.report.formatting import (
    decapitalise_label,
    format_configuration,
    format_count,
    format_p_relation,
    format_score_label,
    format_score_with_interval,
    format_seconds,
    format_with_unit,
)
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task
from brainsweep.utils.text import format_truncated_list, join_with_and


class VerdictText(NamedTuple):
    """An external cohort's verdict in words: the `label` in a table's cell, and the `meaning` in its caption."""

    label: str
    meaning: str


VERDICT_TEXTS = {
    "holds": VerdictText("Holds", "the score is near the held-out one or better, and adapting would gain little"),
    "shifted": VerdictText("Shifted: adapt it first", "the values or the threshold are off, and adapting repairs that"),
    "degraded": VerdictText(
        "Degraded",
        "the score is worse than the held-out one, or a class or a range of the target is predicted badly, and "
        "adapting is not shown to repair that",
    ),
    "fails": VerdictText(
        "Fails", "the predictions are not shown to be clearly better than guessing, or have lost most of their ranking"
    ),
    "confounded": VerdictText(
        "Confounded by site", "the order of the subjects is shown across its sites, but not within them"
    ),
    "too small": VerdictText(
        "Too small to judge",
        f"under {MIN_SUBJECTS_TO_JUDGE} subjects in all, in a class, or with an event, or too few to tell a poor "
        "ranking from sampling error",
    ),
}

# The names of columns that can affect a scan without being part of the target. Any other column that predicts the
# target may measure it, as MMSE measures dementia, and adjusting for it would remove the effect under study.
USUAL_CONFOUND_PATTERN = re.compile(
    r"((scan|baseline|interview|pt)[ _.-]?)?(age|sex|gender)([ _.-]?(years?|months?|at[ _.-]scan|bl|baseline))?"
    r"|(years[ _.-](of[ _.-])?)?(pt)?educ(at|ation)?([ _.-]years)?|hand(edness)?|e?(icv|tiv)"
    r"|(head[ _.-])?motion|field[ _.-]?strength|manufacturer|vendor|protocol|batch"
)


class Headline(NamedTuple):
    """The words before and after the recommended configuration's name."""

    prefix: str
    suffix: str


@dataclass(frozen=True)
class TaskAnswer:
    """What the report first says about one task that has a recommendation.

    Attributes
    ----------
    task
        The task.
    recommendation
        Its row of recommendations.tsv.
    assessments
        The recommended configuration's score and interval in the training cohort, and then in each external one.
    headline
        The advice to use that configuration, or the reason not to.
    failures, reasons, warnings
        Sentences on where it goes wrong, why it was chosen, and what limits the result.
    preprocessing_effect
        A sentence on whether heavier preprocessing helped.
    commands
        The commands that apply the recommended model.
    """

    task: Task
    recommendation: Record
    assessments: list[Record]
    headline: Headline
    failures: list[str]
    reasons: list[str]
    warnings: list[str]
    preprocessing_effect: str
    commands: list[Command]


def build_task_answer(
    task: Task, tables: Mapping[str, list[Record]], recommended: Sequence[Configuration]
) -> TaskAnswer | None:
    """Write a task's opening sentences.

    Parameters
    ----------
    task
        The task.
    tables
        The task's rows of each table, by table name.
    recommended
        The recommended configuration in each cohort, with the training cohort first.

    Returns
    -------
    TaskAnswer or None
        None if the task has no recommendation.
    """
    if not tables["recommendations"]:
        return None
    recommendation = tables["recommendations"][0]
    held_out = recommendation | {"ci_low": recommendation["score_ci_low"], "ci_high": recommendation["score_ci_high"]}
    external = [row for row in tables["external"] if row["recommended"]]
    model_inputs = recommended[0].result.model_inputs[recommended[0].probe]
    return TaskAnswer(
        task=task,
        recommendation=recommendation,
        assessments=[held_out, *external],
        headline=compose_headline(recommendation, external),
        failures=list(describe_failures(task, external)),
        reasons=list(explain_recommendation(task, recommendation, tables["ranking"])),
        warnings=list(describe_warnings(task, recommendation, tables["columns"], tables["confounds"])),
        preprocessing_effect=describe_preprocessing_effect(task, tables["comparisons"], recommendation["best_score"]),
        commands=list_model_commands(task, recommendation, model_inputs, external),
    )


def compose_headline(recommendation: Record, external: Sequence[Record]) -> Headline:
    """Compose the words around the recommended configuration's name, listing the external cohorts with a problem.

    The prefix is "The best guess is" if no candidate beats chance or the training cohort is too small. Otherwise it
    limits the recommendation to the training cohort if an external cohort has a problem, and is "Use" if none has.

    Parameters
    ----------
    recommendation
        The task's row of recommendations.tsv.
    external
        The recommended configuration's rows of external.tsv.

    Returns
    -------
    Headline
        The words around the configuration's name.
    """
    too_small = [row for row in external if row["verdict"] == "too small"]
    rows_by_problem = {
        "fails on": [row for row in external if row["verdict"] == "fails"],
        "is degraded on": [row for row in external if row["verdict"] == "degraded"],
        "needs adapting for": [row for row in external if row["verdict"] == "shifted"],
        "is not shown to hold within the sites of": [row for row in external if row["verdict"] == "confounded"],
        "may fail on": [row for row in too_small if row["worse_than_guessing"] or row.get("only_class")],
    }
    problems = ", and ".join(f"{problem} {_join_cohorts(rows)}" for problem, rows in rows_by_problem.items() if rows)
    if not recommendation["beats_chance"] or recommendation["too_small"]:
        return Headline("The best guess is", f". It {problems}." if problems else ".")
    if problems:
        return Headline(f"Within {recommendation['cohort']}, the recommendation is", f", but it {problems}.")
    return Headline("Use", ".")


def describe_failures(task: Task, external: Sequence[Record]) -> Iterator[str]:
    """Yield a sentence for the `external` cohorts that are worse than guessing, and for those given a single class."""
    worse_than_guessing = [row for row in external if row["worse_than_guessing"]]
    if worse_than_guessing:
        yield f"On {_join_cohorts(worse_than_guessing)}, the predictions are worse than {task.wording.baseline}."
    for class_name in task.class_names:
        single_class = [row for row in external if row.get("only_class") == class_name]
        if single_class:
            yield (
                f"On {_join_cohorts(single_class)}, everyone gets the same class, “{class_name}”, whatever the "
                f"{task.primary_metric.label}."
            )


def explain_recommendation(task: Task, recommendation: Record, ranking: Sequence[Record]) -> Iterator[str]:
    """Explain why the configuration was chosen, and how uncertain that choice is.

    Parameters
    ----------
    task
        The task.
    recommendation, ranking
        Its rows of recommendations.tsv and ranking.tsv.

    Yields
    ------
    str
        One or two sentences at a time.
    """
    configuration_count = recommendation["choices"]
    cost = "no time that was measured here"  # a method that reads a table
    if recommendation["seconds_per_scan"]:
        cost = f"{format_seconds(recommendation['seconds_per_scan'])} s per scan"
    if configuration_count == 1:
        yield f"It is the only configuration that can be recommended for this task, and takes {cost}."
        return

    margin, shortfall, max_shortfall = (
        format_with_unit(recommendation[column], recommendation["best_score"], task.score_unit)
        for column in ("margin", "shortfall", "most_shortfall")
    )
    best_name = format_configuration(recommendation, "best_")
    ineligible_names = _list_ineligible_members(recommendation, ranking)

    if recommendation["for_steadiness"]:
        yield f"The cheapest eligible configuration within {margin} of the best is unsteady on simulated scanners."
    if format_configuration(recommendation) == best_name:
        yield f"It scored best of {configuration_count} configurations, and takes {cost}."
    else:
        if not recommendation["for_steadiness"]:
            cheapest = "cheapest eligible one" if ineligible_names else "cheapest"
            yield (
                f"Of {configuration_count} configurations, it is the {cheapest} whose likely shortfall from the best "
                f"is within {margin}."
            )
        best_seconds = format_seconds(recommendation["best_seconds_per_scan"])
        yield (
            f"It takes {cost}, against {best_seconds} s for the best, {best_name}. It scored worse than that by "
            f"{shortfall}, and the true shortfall may be up to {max_shortfall} (95 % bound)."
        )

    if ineligible_names:
        yield (
            f"Cheaper and within the margin, but not eligible: {format_truncated_list(ineligible_names, 3)}. "
            "A member of an ensemble gives way if the ensemble scores better, unless simulated scanners move the "
            f"member's predictions at least {100 * (1 - STEADIER_SHIFT_RATIO):.0f} % less."
        )
    if recommendation["too_small"]:
        yield "But the cohort is too small to tell the configurations apart."
    elif recommendation["cheaper_unresolved"]:
        unresolved = format_count(recommendation["cheaper_unresolved"], "cheaper configuration")
        yield f"For {unresolved}, missing the margin of {margin} may be only chance."


def describe_preprocessing_effect(task: Task, comparisons: Sequence[Record], best_score: float) -> str:
    """Say whether heavier preprocessing helped. Only a comparison's `q` counts as evidence.

    Parameters
    ----------
    task
        The task.
    comparisons
        Its rows of comparisons.tsv. If some are by subject, only those are used.
    best_score
        Sets the precision of the gain.

    Returns
    -------
    str
        One sentence.
    """
    rows = [row for row in comparisons if row["unit"] == "subject"] or comparisons
    if not rows:
        return "No two levels were compared, so this study cannot say whether heavier preprocessing is worth it."
    rows = sorted(map(_orient_towards_heavier_level, rows), key=lambda row: -row["gain"])
    significant = [row for row in rows if row["q"] < FALSE_DISCOVERY_RATE]
    helped = [row for row in significant if row["gain"] > 0]
    harmed = [row for row in significant if row["gain"] < 0]

    total = format_count(len(rows), "comparison")
    effect = f"helped in {len(helped)} of {total}" if helped else f"was not shown to help in {total}"
    if harmed:
        effect += f", and did harm in {len(harmed)}"
    greatest = (helped or rows)[0]
    if greatest["gain"] <= 0:
        return f"Heavier preprocessing {effect}."

    metric = decapitalise_label(task.primary_metric.label)
    gain = format_with_unit(greatest["gain"], best_score, task.score_unit)
    cost = f", at {greatest['cost_ratio']:.1f} times the preprocessing cost" if greatest["cost_ratio"] else ""
    return (
        f"Heavier preprocessing {effect}: its greatest gain in {metric} was {gain}, for {greatest['method']} at "
        f"{greatest['level']} against {greatest['baseline']} (q {format_p_relation(greatest['q'])}){cost}."
    )


def describe_warnings(
    task: Task, recommendation: Record, columns: Sequence[Record], confounds: Sequence[Record]
) -> Iterator[str]:
    """Yield each reason to doubt that the task's scores mean what they seem to.

    Parameters
    ----------
    task
        The task.
    recommendation, columns, confounds
        Its rows of recommendations.tsv, columns.tsv and confounds.tsv.

    Yields
    ------
    str
        One warning.
    """
    metric = decapitalise_label(task.primary_metric.label)

    def format_score(score: float) -> str:
        """Format a score between the metric's name and its unit."""
        return f"{metric} {format_with_unit(score, recommendation['best_score'], task.score_unit)}"

    if recommendation["explained_by_site"]:
        yield (
            f"No method is shown to beat {task.wording.baseline} within the sites. If the sites differ in "
            f"{task.settings.target}, the differences between their scanners can explain these scores."
        )
    elif not recommendation["beats_chance"]:
        yield f"No method is shown to beat {task.wording.baseline} ({format_score(recommendation['chance'])})."
    if recommendation["covariates"] and not recommendation["beats_covariates"]:
        baseline = f"{recommendation['covariates']} baseline, which sees no image"
        baseline_score = recommendation["covariates_score"]
        if task.primary_metric.direction * (baseline_score - recommendation["chance"]) > 0:
            yield f"No method is shown to beat the {baseline} ({format_score(baseline_score)})."
        else:  # beating so low a score would show nothing
            yield (
                f"The {baseline} ({format_score(baseline_score)}), is no better than {task.wording.baseline}. With the "
                "folds pooled, a model that has learnt nothing can score worse than that."
            )
    if confounds and not any(row["ci_low"] > 0 and not row["explained_by_site"] for row in confounds):
        yield "No method is shown to add anything to the confounds."
    if recommendation["unsteady"]:
        yield (
            "A simulated change of scanner moves these predictions by more than their held-out error, and no steady "
            "configuration was eligible to replace this one. Test the model on each new scanner before you rely on it."
        )
    for row in columns:
        if row["rivals_the_images"] and not row["confound"]:
            yield (
                f"The column “{row['column']}” alone predicts this about as well as the images, or better "
                f"({format_score(row['score'])}). {_advise_on_column(row['column'], task.settings.target)}"
            )

    overlap_counts = {
        format_configuration(recommendation): recommendation["pretrained_on"],
        format_configuration(recommendation, "best_"): recommendation["best_pretrained_on"],
    }
    for name, scan_count in overlap_counts.items():
        if scan_count:
            yield f"{name} was pretrained on {scan_count} of the scans that it is scored on."


def list_pretraining_warnings(runs: Sequence[Record]) -> list[str]:
    """Warn of the `runs`, which are rows of pretraining.tsv, whose loss does not depend on the visible patches.

    The list holds one warning that names every run whose `context_gain` is below `MIN_CONTEXT_GAIN`, or is empty.
    """
    ineffective = [run for run in runs if run["context_gain"] is not None and run["context_gain"] < MIN_CONTEXT_GAIN]
    names = list(dict.fromkeys(f"{run['method']} at {run['level']}" for run in ineffective))
    if not names:
        return []
    return [
        f"Pretraining learnt only what usually lies at each place, for {format_truncated_list(names, 6)}: its loss is "
        "the same when the visible patches are another person's. Train for longer, on more scans, or with `augment`."
    ]


def format_answer_text(answers: Mapping[str, TaskAnswer | None], study_warnings: Sequence[str]) -> str:
    """Format answer.txt, which the terminal shows when a run ends.

    Parameters
    ----------
    answers
        Each task's answer, by the task's name.
    study_warnings
        The warnings that concern no single task.

    Returns
    -------
    str
        Plain text, in which every line ends with a newline.
    """
    lines: list[str] = []
    for task_name, answer in answers.items():
        if answer is None:
            lines.append(
                f"{task_name}: There is nothing to recommend: every candidate is infeasible, or only few-shot."
            )
        else:
            lines += _format_answer_lines(task_name, answer)
    lines += [f"Warning: {warning}" for warning in study_warnings]
    return "".join(f"{line}\n" for line in lines)


def _format_answer_lines(task_name: str, answer: TaskAnswer) -> Iterator[str]:
    """Yield one task's headline, its score and verdict in each cohort, its warnings, and its model's commands."""
    name = format_configuration(answer.recommendation)
    yield f"{task_name}: {answer.headline.prefix} {name}{answer.headline.suffix}"
    metric = decapitalise_label(format_score_label(answer.task))
    for index, row in enumerate(answer.assessments):
        score = format_score_with_interval(row, answer.recommendation["best_score"])
        verdict = "held out" if index == 0 else row["verdict"]
        yield f"  {row['cohort']}: {metric} {score}, {verdict}"
        if index > 0:
            yield f"    Because {row['reason']}."
    for warning in (*answer.failures, *answer.warnings):
        yield f"  Warning: {warning}"
    yield f"  Model: {answer.recommendation['model']}"
    for command in answer.commands:
        yield f"  {command.description}:"
        yield f"    {command.text}"


def _advise_on_column(column: str, target: str) -> str:
    """Say what to do about a `column` that predicts `target` as well as the images do, judging by its name."""
    if is_site_column(column):
        return "The model may have learnt the scanner in place of the target: name this column in `split_by`."
    if USUAL_CONFOUND_PATTERN.fullmatch(column):
        return "If it shows in the scans, the model may have learnt it in place of the target: name it in `confounds`."
    return (
        f"That is expected of a column that measures {target} or follows from it, as a clinical score does of a "
        "diagnosis. Such a column is not a confound."
    )


def _list_ineligible_members(recommendation: Record, ranking: Sequence[Record]) -> list[str]:
    """List the names of the ensemble members that were not recommended because their ensemble dominates them.

    They are inferred from `ranking`: a row that is within the margin and cheaper than the recommended one was rejected
    either as unsteady or by `find_dominated_members`.
    """
    names = []
    for row in ranking:
        is_cheaper = row["seconds_per_scan"] < recommendation["seconds_per_scan"]
        was_rejected_as_unsteady = recommendation["for_steadiness"] and row["unsteady"]
        if row["verdict"] == "within the margin" and is_cheaper and not was_rejected_as_unsteady:
            names.append(format_configuration(row))
    return names


def _orient_towards_heavier_level(row: Record) -> Record:
    """Turn a comparison so that `level` is the heavier of the two. Only the default baseline has lighter levels.

    Swapping `level` and `baseline` also negates `gain` and inverts `cost_ratio`. The interval is not updated.
    """
    if row["baseline"] != DEFAULT_BASELINE_LEVEL or row["level"] >= row["baseline"]:
        return row
    cost_ratio = 1 / row["cost_ratio"] if row["cost_ratio"] else None
    return row | {"level": row["baseline"], "baseline": row["level"], "gain": -row["gain"], "cost_ratio": cost_ratio}


def _join_cohorts(rows: Sequence[Record]) -> str:
    """Join the rows' cohort names into a phrase."""
    return join_with_and(row["cohort"] for row in rows)
