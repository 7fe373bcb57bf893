"""Write each task's paragraph of the methods text. A sentence appears only if the run did what it says."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from brainsweep.analysis.metrics import is_segmentation
from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.config.methods.tabular import CovariatesSettings
from brainsweep.config.probes import LINEAR_PROBE
from brainsweep.estimators.harmonisation import MIN_SUBJECTS_PER_SITE
from brainsweep.report import citations
from brainsweep.report.formatting import format_configuration, format_count, format_number, format_with_unit
from brainsweep.report.tables import Record
from brainsweep.report.task_section import TaskSection
from brainsweep.utils.text import join_with_and


def describe_task(plan: Plan, section: TaskSection) -> Iterator[str]:
    """Yield the sentences of the paragraph on the task of `section`, in the resolved study `plan`."""
    task = section.task
    methods = list(dict.fromkeys(method for method, _ in plan.list_candidates(section.name)))
    yield from _describe_validation(plan, section)
    yield from _describe_feature_corrections(plan, section, methods)
    if task.wording.linear_probe and any(LINEAR_PROBE in plan.list_probes(section.name, name) for name in methods):
        yield f"The linear probe was {task.wording.linear_probe}."
    if task.wording.methods:
        yield task.wording.methods
    if len(task.class_names) == 2:
        yield from _describe_decision_rule(plan, task.class_names[1], methods)
    yield from _describe_gaps(task.settings.target, section.tables["gaps"], has_external=len(section.cohorts) > 1)
    if section.tables["confounds"]:
        yield (
            f"Each method was tested for what it adds to {join_with_and(task.settings.confounds)}, against a model of "
            f"those confounds alone, or against {task.wording.baseline} if that scored better."
        )

    infeasible_results = section.cohorts[0].infeasible_results
    if infeasible_results:
        names = join_with_and(f"{result.method} at {result.level}" for result in infeasible_results)
        yield f"No model could be fitted for {names}."
    yield from _describe_recommendation(section)


def _describe_validation(plan: Plan, section: TaskSection) -> Iterator[str]:
    """Yield the sentences on a task's cross-validation and external validation."""
    settings = section.task.settings
    training_cohort, *external_cohorts = section.cohorts
    counts = training_cohort.counts
    if is_segmentation(section.task):
        split = f"{counts.tested_count} were held out once"
        external_model = "the trained model"
    else:
        split = f"{section.fold_count}-fold cross-validation was used"
        external_model = f"the mean of the {section.fold_count} models"
        if section.repeat_count > 1:
            external_model += " of the first run"

    noun = "control" if settings.controls else "subject"
    split_by = plan.study.cohorts[settings.cohort].split_by or "subject"
    subjects = format_count(counts.subject_count, noun)
    yield f"For {section.name} ({settings.kind}; {subjects} of {settings.cohort}), {split}, split by {split_by}."
    if section.repeat_count > 1:
        yield (
            f"It was run {section.repeat_count} times with different folds; scores were averaged, and each subject "
            "counted once."
        )
    if counts.visit_count > counts.subject_count:
        yield f"Their {counts.visit_count:,} visits were all used, and every subject had the same weight in a score."
    if external_cohorts:
        cohorts = join_with_and(
            f"{cohort.name} ({format_count(cohort.counts.subject_count, noun)})" for cohort in external_cohorts
        )
        yield f"External validation used {external_model}, on {cohorts}."


def _describe_feature_corrections(plan: Plan, section: TaskSection, methods: Sequence[str]) -> Iterator[str]:
    """Yield the sentences on a task's `adjust` and `harmonise`, which reach all of `methods` but the baselines."""
    settings = section.task.settings
    baselines = [name for name in methods if isinstance(plan.study.methods[name], CovariatesSettings)]
    if len(baselines) == len(methods):
        return
    if settings.adjust:
        intercepts = f" with an intercept for each {settings.harmonise}" if settings.harmonise else ""
        yield (
            f"Features were adjusted for {join_with_and(settings.adjust)} by a linear regression{intercepts}, fitted "
            "on the training subjects of each fold and inner fold."
        )
    adjusted_volumes = plan.tasks[section.name].adjusted_volumes
    if adjusted_volumes:
        yield f"{join_with_and(adjusted_volumes)} came from the segmentation, and entered as log volume."
        if any(isinstance(plan.study.methods[name], RegionsSettings) for name in methods):
            yield "A volume that was adjusted for was not also a feature."
    if settings.harmonise:
        unharmonised = join_with_and(
            f"{cohort.counts.unharmonised_count} in {cohort.name}"
            for cohort in section.cohorts
            if cohort.counts.unharmonised_count
        )
        yield (
            f"Features were harmonised over {settings.harmonise} by ComBat {citations.COMBAT}, with only the scales "
            "shrunk, fitted on the training subjects of each fold and inner fold. The target's effect was preserved as "
            "far as it was found within the sites."
        )
        if unharmonised:
            yield (
                f"Subjects at a site with fewer than {MIN_SUBJECTS_PER_SITE} training subjects in a fold were left "
                f"unharmonised ({unharmonised})."
            )
    if baselines and (settings.adjust or settings.harmonise):
        yield f"The columns of the {join_with_and(baselines)} baseline were used as they were."


def _describe_decision_rule(plan: Plan, positive_class: str, methods: Sequence[str]) -> Iterator[str]:
    """Yield the sentence on how the threshold of a binary classifier was set for each of `methods`."""
    stacks = [name for name in methods if len(plan.study.list_members(name)) > 1]
    search = "the one with the best balanced accuracy on validation subjects inside the fold's training set"
    if not stacks:
        rule = search
    elif len(stacks) == len(methods):
        rule = "fixed at 0.5"
    else:
        rule = f"fixed at 0.5 for {join_with_and(stacks)}, and for any other method was {search}"
    yield f"A subject was called “{positive_class}” if the score reached a threshold, which was {rule}."


def _describe_gaps(target: str, rows: Sequence[Record], *, has_external: bool) -> Iterator[str]:
    """Yield the sentences on a task's rows of gaps.tsv, which are those of the recommended configuration."""
    if not rows:
        return
    yield f"The gap was the predicted minus the true {target}."
    if any(row["measure"] == "corrected_gap" for row in rows):
        yield (
            f"The gap was corrected by inverting the regression of prediction on {target} {citations.AGE_BIAS}, fitted "
            "on the other folds' controls, or on all controls where their slope was too uncertain."
        )
        if has_external:
            yield "For an external cohort it was fitted on all controls of the training cohort."
    else:
        yield f"The predictions followed {target} too weakly to remove its bias from the gap, so the raw gap was used."

    covariates = {row["cohort"]: row["adjusted_for"] for row in rows if row["difference"] is not None}
    if covariates:
        adjustments = join_with_and((f"for {names} in {cohort}" for cohort, names in covariates.items()), ";")
        yield (
            f"Each group was compared with the controls in a linear model {citations.STATSMODELS} with cluster-robust "
            f"standard errors, adjusted {adjustments}."
        )
    unestimated = [row for row in rows if row["difference"] is None and not row["controls"]]
    if unestimated:
        groups = dict.fromkeys(f"{row['group']} in {row['cohort']}" for row in unestimated)
        yield f"No difference could be estimated for {join_with_and(groups)}."


def _describe_recommendation(section: TaskSection) -> Iterator[str]:
    """Yield the sentences on the recommended configuration, and on the thresholds of its saved folds."""
    recommendation = section.recommendation
    if not recommendation:
        return
    task = section.task
    name = format_configuration(recommendation)
    if recommendation["choices"] == 1:
        yield f"The only candidate configuration was {name}."
    else:
        margin = format_with_unit(recommendation["margin"], recommendation["best_score"], task.score_unit)
        yield (
            f"Of {recommendation['choices']} candidates, and with a margin of {margin} in "
            f"{task.primary_metric.sentence_label}, the recommended configuration was {name}."
        )

    thresholds = section.thresholds
    if not thresholds:
        return
    lowest = format_number(min(thresholds), 1)
    highest = format_number(max(thresholds), 1)
    mean = format_number(fmean(thresholds), 1)
    if lowest == highest:
        yield f"Its threshold was {mean}."
    else:
        yield f"Its thresholds ranged from {lowest} to {highest} over the folds; new scans get their mean, {mean}."
