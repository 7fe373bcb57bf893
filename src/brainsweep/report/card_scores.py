"""Write what a model's card says of its performance: the scores on each cohort, and the limits that follow from them.

Every figure is taken from the report's tables, or from the function that builds them, so that the two agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from brainsweep.analysis.classes import compute_class_metrics
from brainsweep.analysis.inputs import FEW_SHOT_PROBE, TaskResults
from brainsweep.analysis.metrics import get_metric_labels
from brainsweep.inference.card import CardSection
from brainsweep.report.answer import VERDICT_TEXTS
from brainsweep.report.formatting import (
    CONFIGURATION_COLUMNS,
    format_count,
    format_number,
    format_score_label,
    format_score_with_interval,
)
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task, decapitalise_label
from brainsweep.utils.text import join_with_and

CLASS_METRIC_LABELS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
}


@dataclass(frozen=True)
class ModelEvidence:
    """What a study found about one saved model.

    Attributes
    ----------
    results
        The results of the model's task.
    configuration
        The model's `method`, `level` and `probe`.
    tables
        The rows of the report's tables that belong to the task, by table name.
    """

    results: TaskResults
    configuration: Record
    tables: Mapping[str, Sequence[Record]]

    @property
    def task(self) -> Task:
        """The model's task."""
        return self.results.task

    @property
    def cohort_names(self) -> list[str]:
        """The training cohort, and then the external cohorts."""
        return [results.cohort.name for results in self.results.all_cohorts]

    @property
    def recommendation(self) -> Record | None:
        """The task's row of recommendations.tsv, which may be about another model."""
        return next(iter(self.tables["recommendations"]), None)

    def is_own_row(self, row: Record) -> bool:
        """Return whether `row` is about this model."""
        return all(row[column] == self.configuration[column] for column in CONFIGURATION_COLUMNS)

    def select_rows(self, table_name: str, cohort: str | None = None) -> list[Record]:
        """Select this model's rows of a table: those of `cohort`, or by default all."""
        return [row for row in self.tables[table_name] if self.is_own_row(row) and cohort in (None, row["cohort"])]

    def get_assessment(self, cohort: str) -> Record | None:
        """Return the model's row for `cohort`, with `score`, `ci_low` and `ci_high`. A few-shot model has none."""
        for row in self.select_rows("ranking", cohort):
            return row | {"ci_low": row["score_ci_low"], "ci_high": row["score_ci_high"]}
        return next(iter(self.select_rows("external", cohort)), None)

    def get_subject_count(self, cohort: str, counted: str = "subjects") -> int | None:
        """Return a count of subjects.tsv, or None if it is not listed."""
        rows = (row for row in self.tables["subjects"] if (row["cohort"], row["counted"]) == (cohort, counted))
        return next((row["count"] for row in rows), None)

    def count_scored_subjects(self, cohort: str) -> int:
        """Count the subjects on whom the model was scored in `cohort`."""
        return self.get_subject_count(cohort, "tested") or self.get_subject_count(cohort) or 0

    def format_score(self, cohort: str) -> str:
        """Format the primary metric in `cohort` with its interval, or else with its spread over the folds."""
        reference = self.recommendation["best_score"] if self.recommendation else None
        assessment = self.get_assessment(cohort)
        if assessment and assessment["ci_low"] is not None:
            return format_score_with_interval(assessment, reference)
        if assessment:
            return format_number(assessment["score"], reference)
        rows = [row for row in self.select_rows("summary", cohort) if row["metric"] == self.task.primary_metric.name]
        if not rows:
            return format_number(None)
        row = max(rows, key=lambda row: row.get("shots") or 0)  # a few-shot model predicts with the most shots
        return f"{format_number(row['mean'], reference)} ± {format_number(row['sd'], reference)}"


def summarise_score(evidence: ModelEvidence) -> str:
    """State the model's held-out score in one sentence."""
    cohort = evidence.cohort_names[0]
    subjects = format_count(evidence.count_scored_subjects(cohort), "held-out subject")
    label = decapitalise_label(format_score_label(evidence.task))
    assessment = evidence.get_assessment(cohort)
    if assessment is None:
        label += ", as the mean ± SD over the folds,"
    elif assessment["ci_low"] is not None:
        label += ", with its 95 % interval,"
    return f"On {subjects} of {cohort}, its {label} was {evidence.format_score(cohort)}."


def build_scores_section(evidence: ModelEvidence, fold_count: int) -> CardSection:
    """Tabulate the model's scores on each cohort, and list the verdicts. `fold_count` is that of the saved model."""
    task = evidence.task
    training_cohort, *external_cohorts = evidence.cohort_names
    metric_labels = get_metric_labels()
    other_metrics = [metric.name for metric in task.metrics[1:] if evidence.select_rows("scores")]

    rows = [["Cohort", "Subjects", format_score_label(task), *(metric_labels[name] for name in other_metrics)]]
    verdicts = []
    for cohort in evidence.cohort_names:
        values = {row["metric"]: row["value"] for row in evidence.select_rows("scores", cohort)}
        rows.append(
            [
                f"{cohort} ({'held out' if cohort == training_cohort else 'external'})",
                str(evidence.count_scored_subjects(cohort)),
                evidence.format_score(cohort),
                *(format_number(values.get(name), 1) for name in other_metrics),
            ]
        )
        for row in evidence.select_rows("external", cohort):
            verdicts.append(f"{cohort}: {row['verdict']}, because {row['reason']}.")

    if evidence.get_assessment(training_cohort):
        text = "Brackets hold 95 % intervals."
    else:
        text = "Each score is the mean ± SD over the folds, and has no interval."
    if fold_count > 1:
        text += f" In {training_cohort}, each subject was predicted by the fold that was not fitted on them."
    if fold_count > 1 and external_cohorts and evidence.get_assessment(training_cohort):
        text += " An external cohort was predicted by the mean of the folds, as a new scan is."
    return CardSection(heading="Scores", paragraphs=[text], tables=[rows, *_tabulate_classes(evidence)], items=verdicts)


def list_score_warnings(evidence: ModelEvidence) -> Iterator[str]:
    """Yield a sentence for each finding of the study that speaks against relying on the model."""
    task = evidence.task
    training_cohort, *external_cohorts = evidence.cohort_names
    held_out = evidence.get_assessment(training_cohort) or {}
    recommendation = evidence.recommendation
    if recommendation:
        yield from _list_baseline_warnings(task, recommendation, held_out)
    for cohort in evidence.cohort_names:
        overlap_count = max(
            (row.get("pretrained_on") or 0 for row in evidence.select_rows("summary", cohort)), default=0
        )
        if overlap_count:
            yield (
                f"Its encoder was pretrained on {overlap_count:.0f} of the scans that it was scored on in {cohort}, so "
                "that score may be optimistic."
            )
    if held_out.get("unsteady"):
        yield "A simulated change of scanner moves its predictions by more than their held-out error."
    if not external_cohorts:
        yield f"It was not tested outside {training_cohort}, so its accuracy on another scanner is unknown."

    external_rows = evidence.select_rows("external")
    for verdict in VERDICT_TEXTS:
        cohorts = [row["cohort"] for row in external_rows if row["verdict"] == verdict]
        if cohorts and verdict != "holds":
            yield f"On {join_with_and(cohorts)}, its verdict is “{verdict}”: {VERDICT_TEXTS[verdict].meaning}."
    worse_cohorts = [row["cohort"] for row in external_rows if row["worse_than_guessing"]]
    if worse_cohorts:
        yield f"On {join_with_and(worse_cohorts)}, its predictions were worse than {task.wording.baseline}."


def _list_baseline_warnings(task: Task, recommendation: Record, held_out: Record) -> Iterator[str]:
    """Yield the warnings from the comparisons with chance and with the covariates. `held_out` may be empty."""
    baseline = task.wording.baseline
    direction = task.primary_metric.direction
    worst_bound = held_out.get("ci_low" if direction > 0 else "ci_high")
    if recommendation["explained_by_site"]:
        yield (
            f"No model of this task was shown to beat {baseline} within the sites, so differences between their "
            "scanners may explain its score."
        )
    elif not recommendation["beats_chance"]:
        yield f"No model of this task was shown to beat {baseline}."
    elif worst_bound is not None and direction * (worst_bound - recommendation["chance"]) <= 0:
        chance = format_number(recommendation["chance"], recommendation["best_score"])
        yield f"Its held-out interval does not lie wholly on the better side of {baseline} ({chance})."
    if recommendation["beats_chance"] and recommendation["covariates"] and not recommendation["beats_covariates"]:
        yield f"No model of images was shown to beat the {recommendation['covariates']} baseline, which sees no image."
    if recommendation["too_small"]:
        yield f"Its held-out score is unreliable, since it rests on too few {task.limiting_subjects_label}."


def _tabulate_classes(evidence: ModelEvidence) -> list[list[list[str]]]:
    """Return the table of each class's sensitivity and the like in each cohort, or no table if there are no classes."""
    class_names = evidence.task.class_names
    if not class_names or evidence.configuration["probe"] == FEW_SHOT_PROBE:
        return []
    # Of two classes, the other one's figures are the same in another order.
    shown_classes = class_names[1:] if len(class_names) == 2 else class_names
    rows = [["Cohort", "Class", *CLASS_METRIC_LABELS.values()]]
    for cohort_results in evidence.results.all_cohorts:
        for configuration in cohort_results.configurations:
            if not evidence.is_own_row(configuration.key_columns):
                continue
            metrics = compute_class_metrics(configuration.pool_predictions())
            cells = {(row["class"], row["metric"]): _format_proportion(row) for row in metrics}
            for name in shown_classes:
                class_cells = [cells[name, metric] for metric in CLASS_METRIC_LABELS]
                rows.append([cohort_results.cohort.name, name, *class_cells])
    return [rows]


def _format_proportion(row: Record) -> str:
    """Format a row of `compute_class_metrics` with its interval, or as a dash if it has no value."""
    if "value" not in row:
        return format_number(None)
    return format_score_with_interval(row | {"score": row["value"]}, 1)
