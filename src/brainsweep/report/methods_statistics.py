"""Write the methods text's paragraphs on the statistics and on the verdicts, from the rows that the analysis made."""

from collections.abc import Iterator, Sequence

from brainsweep.analysis import verdicts
from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE
from brainsweep.analysis.comparisons import FALSE_DISCOVERY_RATE
from brainsweep.analysis.metrics import is_segmentation
from brainsweep.analysis.recommendation import MAX_STEADY_SHORTFALL, STEADIER_SHIFT_RATIO
from brainsweep.analysis.robustness import MIN_UNSTEADY_SHIFT
from brainsweep.analysis.target_ranges import MIN_RANGE_SUBJECTS
from brainsweep.cohorts.plan import TRIALS_SUFFIX, Plan
from brainsweep.report import citations
from brainsweep.report.formatting import format_count
from brainsweep.report.map_text import describe_maps
from brainsweep.report.tables import Record
from brainsweep.report.task_section import TaskSection
from brainsweep.tasks.base import Task
from brainsweep.tasks.capabilities import AdaptableTask
from brainsweep.tasks.regression import RegressionTask
from brainsweep.utils.text import PREBRAIN_PAPER, join_with_and


def describe_statistics(plan: Plan, sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences of the paragraph on the statistics of the tasks in `sections`."""
    yield from _describe_scores(sections)
    yield from _describe_selection(sections)
    yield from _describe_level_comparisons(sections)
    yield from _describe_robustness(plan, sections)
    if _collect_rows(sections, "classes"):
        yield (
            "Each class's sensitivity, specificity and predictive values were computed against the other classes, with "
            f"Wilson intervals {citations.WILSON_INTERVAL} on the effective number of independent subjects "
            f"{citations.EFFECTIVE_SAMPLE_SIZE}."
        )
    if _collect_rows(sections, "target_ranges"):
        yield (
            "A regression's bias, the mean of the predicted minus the true value, was also measured in ranges of the "
            "target, which were split at the training cohort's rounded tertiles."
        )
    if _collect_rows(sections, "learning_curve"):
        yield (
            "For the learning curve, the recommended configuration's probe was fitted again on nested, stratified "
            "subsets of each fold's training subjects, and scored on the same held-out subjects."
        )
    yield from describe_maps(_collect_rows(sections, "maps"))
    yield from _describe_permutation_test(plan, sections)


def describe_verdicts(sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences that define the verdicts, for the kinds of task that have rows in external.tsv."""
    judged = [section for section in sections if section.tables["external"]]
    if not judged:
        return
    rows = _collect_rows(judged, "external")
    tasks_by_kind = {section.task.settings.kind: section.task for section in judged}
    yield (
        "Each external cohort was given a verdict against the held-out results of the training cohort. It was too "
        f"small if it had fewer than {MIN_SUBJECTS_TO_JUDGE} "
        f"{' or '.join(dict.fromkeys(task.limiting_subjects_label for task in tasks_by_kind.values()))}."
    )
    if any(row["adapted_score"] is not None for row in rows):
        yield (
            f"To test adapting, an offset was fitted on up to {verdicts.ADAPTATION_SUBJECT_COUNT} of a cohort's "
            f"subjects and scored on the rest, in up to {verdicts.ADAPTATION_DRAW_COUNT} random draws."
        )
    for task in tasks_by_kind.values():
        yield from _define_failure(task)
        yield _define_holding(task)
    if any(isinstance(task, AdaptableTask) for task in tasks_by_kind.values()):
        yield (
            "A cohort that neither failed nor held was shifted if adapting repaired it, and otherwise degraded. To "
            "repair it, adapting had to bring the error within its limit, and to gain "
            f"{_describe_adaptation_gains(list(tasks_by_kind.values()))}."
        )
    else:
        yield "A cohort that neither failed nor held was degraded."
    if any(
        row["sites"] > 1
        for section in judged
        if not is_segmentation(section.task)
        for row in section.tables["external"]
    ):
        yield (
            "A cohort with several sites that did not fail was called confounded if the predictions ranked its "
            "subjects across the sites, but were not shown to do so within them."
        )


def format_simulated_scan_counts(plan: Plan, cohort_suffix: str) -> str:
    """Format the numbers of scans and subjects in the simulated cohorts whose names end in `cohort_suffix`."""
    cohorts = [cohort for name, cohort in plan.cohorts.items() if name.endswith(cohort_suffix)]
    scan_count = sum(len(cohort.scans) for cohort in cohorts)
    subject_count = sum(len({scan.subject for scan in cohort.scans.values()}) for cohort in cohorts)
    return f"{format_count(scan_count, 'simulated scan')} of {format_count(subject_count, 'subject')}"


def _collect_rows(sections: Sequence[TaskSection], table_name: str) -> list[Record]:
    """Collect the rows of one table from all `sections`."""
    return [row for section in sections for row in section.tables.get(table_name, [])]


def _describe_scores(sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences on how a score and its interval were computed."""
    cross_validated = [section for section in sections if not is_segmentation(section.task)]
    if cross_validated:
        yield "Each cross-validated score pooled the held-out predictions of all folds."
    recommendations = _collect_rows(sections, "recommendations")
    if not recommendations:
        return
    yield (
        "The 95 % interval of a held-out score had its variance widened for the noise of training "
        f"{citations.VARIANCE_INFLATION}."
    )
    grouped_tasks = [row["task"] for row in recommendations if row["sampling_units"] < row["subjects"]]
    if grouped_tasks:
        yield f"For {join_with_and(grouped_tasks)}, the groups of the split were the independent units."
    if any(row["sites"] > 1 for row in _collect_rows(cross_validated, "recommendations")):
        yield (
            "In a training cohort with several sites, the methods counted as better than chance only if the "
            "predictions of one of them also covaried with the target within the sites."
        )


def _describe_selection(sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences on how the recommended configuration was chosen, if any task had a choice."""
    if not any(row["choices"] > 1 for row in _collect_rows(sections, "recommendations")):
        return
    yield (
        "Configurations (a method, a level and a probe) were compared on the same subjects. The recommended one was "
        "the cheapest eligible one, in measured time per scan, whose likely shortfall from the best was within the "
        "margin: the observed shortfall, or its empirical Bayes estimate if that was greater "
        f"{citations.EMPIRICAL_BAYES}. Bounds on the shortfall were one-sided, at 95 %, and held for all "
        "configurations at once. The best score was corrected for selection bias by a Gaussian multiplier bootstrap."
    )
    if any(row["verdict"] == "no image" for row in _collect_rows(sections, "ranking")):
        yield "A baseline of covariates alone was not eligible."


def _describe_level_comparisons(sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences on comparisons.tsv."""
    rows = _collect_rows(sections, "comparisons")
    if not rows:
        return
    units = dict.fromkeys(row["unit"] for row in rows)
    baseline = f"baseline level ({' or '.join(sorted({row['baseline'] for row in rows}))})"
    if "subject" in units:
        yield f"Each other level of a method was compared with its {baseline}, by subject."
    paper_units = [unit for unit in units if unit != "subject"]
    if paper_units:
        yield (
            f"Each best level was compared with its {baseline} by {join_with_and(paper_units)}, with a paired "
            f"bootstrap, a sign-flip test and no allowance for selection {PREBRAIN_PAPER}."
        )
    family_count = len({row["family"] for row in rows})
    families = f", in each of {family_count} families" if family_count > 1 else ""
    yield (
        f"The false discovery rate of these comparisons was controlled at {100 * FALSE_DISCOVERY_RATE:g} %{families} "
        f"{citations.FALSE_DISCOVERY_RATE}."
    )


def _describe_robustness(plan: Plan, sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences on robustness.tsv, and on how it affects the recommendation."""
    tested = [section for section in sections if section.tables["robustness"]]
    if not tested:
        return
    rows = _collect_rows(tested, "robustness")
    changes = join_with_and(sorted({row["change"] for row in rows}))
    floor = ""
    if any(section.task.class_names for section in tested):
        floor = f" (for a classifier, also by more than {MIN_UNSTEADY_SHIFT:g})"
    yield (
        f"To test robustness, held-out scans were predicted again after one simulated change each, of {changes} "
        f"({format_simulated_scan_counts(plan, TRIALS_SUFFIX)}). A configuration was unsteady if any kind of change "
        f"moved its predictions, on average, by more than its held-out error{floor}."
    )
    if any(row["choices"] > 1 for row in _collect_rows(tested, "recommendations")):
        yield (
            "An unsteady one gave way to the cheapest steady one within the margin, or else to the best steady one "
            f"that used images and was within {MAX_STEADY_SHORTFALL} margins, if there was one."
        )
    models = {(row["task"], row["method"], row["level"]) for row in rows}
    if any(
        member != method and (task, member, level) in models
        for task, method, level in models
        for member in plan.study.list_members(method)
    ):
        yield (
            "A member of an ensemble was not eligible if the ensemble scored better at the same level, unless the "
            f"member's predictions moved at least {100 * (1 - STEADIER_SHIFT_RATIO):.0f} % less than the ensemble's."
        )


def _describe_permutation_test(plan: Plan, sections: Sequence[TaskSection]) -> Iterator[str]:
    """Yield the sentences on permutations.tsv."""
    permuted = [section for section in sections if section.tables["permutations"]]
    if not permuted:
        return
    recommendations = _collect_rows(permuted, "recommendations")
    shuffles = format_count(permuted[0].tables["permutations"][0]["permutations"], "time")
    strata = "the folds of the first run" if any(section.repeat_count > 1 for section in permuted) else "the folds"
    if any(row["sites"] > 1 for row in recommendations):
        strata += " and within the sites"
    yield (
        f"For a permutation test {citations.PERMUTATION_TEST}, the labels were shuffled {shuffles} within {strata}. "
        "Each time, the probes were fitted again and the best score among them was taken."
    )
    if any(
        plan.is_trained_on_labels(section.name, method)
        for section in permuted
        for method, _ in plan.list_candidates(section.name)
    ):
        yield "Networks that were trained on the labels took no part in that test."
    if any(row["clusters"] < row["subjects"] for row in recommendations):
        yield f"The groups of the split were exchanged whole, and shuffled inside {citations.BLOCK_PERMUTATIONS}."


def _define_failure(task: Task) -> Iterator[str]:
    """Yield the sentences that say when an external cohort fails, for the kind of `task`."""
    kind = task.settings.kind
    metric = task.primary_metric.sentence_label
    if task.has_rank_based_metric:
        offset = ", even with any offset removed" if isinstance(task, AdaptableTask) else ""
        yield (
            f"For {kind}, a cohort failed if its {metric} was not above chance (one-sided p < 0.05). If the {metric} "
            f"fell by more than {verdicts.MAX_RANK_SCORE_DROP:g}{offset}, the cohort was degraded, or failed if under "
            "half of the lead over chance was left. In each of these cases it was instead called too small if the "
            f"held-out {metric} was at least {verdicts.MIN_USEFUL_RANK_SCORE:g}, and its own 95 % interval reached "
            "that score."
        )
        if task.class_names:
            yield "But if its AUROC beat chance, a recall was too low and adapting helped, it was shifted or degraded."
    elif is_segmentation(task):
        min_score = 1 - verdicts.NARROW_RANGE_ERROR_FRACTION
        yield f"For {kind}, a cohort failed if its {metric} was {min_score:g} or less."
    else:
        yield (
            f"For {kind}, a cohort whose error was at least {100 * verdicts.NARROW_RANGE_ERROR_FRACTION:g} % of that "
            f"of {task.wording.baseline} failed if Spearman's correlation was not above zero (one-sided p < 0.05); if "
            "the error beat guessing neither before nor after adapting; or if it stayed above the limit for holding, "
            "and the correlation fell by more than half."
        )


def _define_holding(task: Task) -> str:
    """Write the sentence that says when a cohort that did not fail holds, for the kind of `task`."""
    metric = task.error_metric.sentence_label
    if task.has_rank_based_metric and not isinstance(task, AdaptableTask):
        return f"Otherwise it held, and was called weak under {verdicts.MIN_USEFUL_RANK_SCORE:g}."

    # The tolerance is a fraction of an error, or a constant for a score between 0 and 1.
    if task.error_metric.direction < 0:
        conditions = [f"its {metric} was within a limit of {task.compute_max_error(1):g} times the held-out one"]
    else:
        conditions = [f"its {metric} was within a limit of {task.compute_max_error(0):g} below the held-out one"]
    if not is_segmentation(task):
        conditions[0] += f", and beat {task.wording.baseline}"
    if isinstance(task, AdaptableTask):
        conditions.append(f"adapting gained no more than {_format_tolerance(task, 1)}")
    if isinstance(task, RegressionTask):
        conditions.append(
            f"no range of the target with {MIN_RANGE_SUBJECTS} subjects or more had a significant bias beyond "
            "that limit"
        )
    if task.class_names:
        conditions.append(
            "no class's recall was below both chance and the held-out recall (half of that, with more than two classes)"
            f" or, if adapting helped, more than {verdicts.MAX_RECALL_DROP:g} below the held-out recall"
        )
    sentence = f"Otherwise it held if {join_with_and(conditions, ';')}."
    if task.has_rank_based_metric:
        label = task.primary_metric.sentence_label
        sentence += f" It was then called weak if its {label} was under {verdicts.MIN_USEFUL_RANK_SCORE:g}."
    return sentence


def _describe_adaptation_gains(tasks: Sequence[Task]) -> str:
    """Say what adapting must gain, and leave, in order to repair a cohort of each of `tasks` that can be adapted."""
    gains = []
    for task in tasks:
        if isinstance(task, AdaptableTask):
            ranges = ", with no range left biased" if isinstance(task, RegressionTask) else ""
            gains.append(f"more than {_format_tolerance(task, verdicts.MIN_ADAPTATION_GAIN)}{ranges}")
    return ", or ".join(gains)


def _format_tolerance(task: Task, multiple: float) -> str:
    """Format a `multiple` of the task's `compute_error_tolerance`, as "25 % of the held-out error" or "0.075 of …"."""
    if task.error_metric.direction < 0:
        return f"{100 * multiple * task.compute_error_tolerance(1):g} % of the held-out error"
    return f"{multiple * task.compute_error_tolerance(0):g} of {task.error_metric.sentence_label}"
