"""Judge whether a configuration holds in an external cohort, and give the reason.

The *held-out* score and error are those of the cross-validation in the training cohort. The *error* is the task's
`compute_error`, and the *tolerance* its `compute_error_tolerance`. To *adapt* is to remove an offset, as `brainsweep
adapt` does. An offset does not repair a poor *ranking* of the cases, so the ranking is judged first.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.assessment import MIN_SUBJECTS_TO_JUDGE, assess_predictions
from brainsweep.analysis.inputs import CohortResults, TableRow
from brainsweep.analysis.scored_cases import ALL_ROWS, Predictions, Rows
from brainsweep.analysis.sites import count_sampling_groups, is_predictive_within_sites
from brainsweep.analysis.target_ranges import assess_target_ranges
from brainsweep.tasks.capabilities import AdaptableTask, CategoricalTask, RankAssociation, ScanLevelTask

ADAPTATION_SUBJECT_COUNT = 10
ADAPTATION_DRAW_COUNT = 200
MIN_ADAPTATION_GAIN = 0.5  # tolerances by which adapting must lower the error, to count as helping

ONE_SIDED_Z_95 = 1.645
MAX_RANK_SCORE_DROP = 0.1  # of AUROC or C-index, from the held-out one
MAX_RECALL_DROP = 0.25  # of one class's recall from the held-out one, where adapting helps
MIN_USEFUL_RANK_SCORE = 0.7  # the usual lower end of acceptable discrimination
# Below this fraction of guessing's error, a cohort can hold even though its range is too narrow to show a ranking.
NARROW_RANGE_ERROR_FRACTION = 0.75


class Verdict(NamedTuple):
    """A verdict's `name`, and the `reason` for it: clauses that start in lower case, and have no final full stop."""

    name: str
    reason: str


def build_external_table(
    external: CohortResults, held_out: CohortResults, recommended_index: int, seed: int
) -> pd.DataFrame:
    """Build one cohort's rows of external.tsv: each configuration's score and verdict.

    Parameters
    ----------
    external, held_out
        The task's results in the external cohort, and in the training cohort.
    recommended_index
        The recommended configuration's index on the leaderboard.
    seed
        Seed of the simulated adaptation.

    Returns
    -------
    DataFrame
        A row for each configuration that does not read the confounds. The recommended one comes first.
    """
    baseline_output = np.mean([fold.baseline_output for fold in external.cohort.folds], axis=0)
    pairs = zip(external.configurations, held_out.configurations, strict=True)
    rows = []
    for index, (configuration, held_out_configuration) in enumerate(pairs):
        if configuration.uses_confounds:
            continue
        assessment = assess_external_cohort(
            configuration.pool_predictions(), held_out_configuration.pool_predictions(), baseline_output, seed
        )
        assessment |= count_sampling_groups(external.cohort.scored_cases)
        rows.append(configuration.key_columns | assessment | {"recommended": index == recommended_index})
    return pd.DataFrame(rows).sort_values("recommended", ascending=False, kind="stable")


def assess_external_cohort(
    predictions: Predictions, held_out: Predictions, baseline_output: np.ndarray, seed: int
) -> TableRow:
    """Score one configuration in an external cohort, and compare it with its performance in the training cohort.

    Parameters
    ----------
    predictions, held_out
        The configuration's predictions in the external cohort, and out of fold in the training cohort.
    baseline_output : ndarray of shape (output_count,)
        The output of a model with no features, fitted on the training cohort.
    seed
        Seed of the simulated adaptation.

    Returns
    -------
    dict
        The row of `assess_predictions`, with these columns:

        - `verdict` and `reason`, from `ExternalComparison.choose_verdict`;
        - `weak`: whether the verdict is `holds` at an AUROC or C-index below `MIN_USEFUL_RANK_SCORE`;
        - `worse_than_guessing`;
        - `adapted_score`, the task's `error_metric` after a simulated `brainsweep adapt`, and `adapting_helps`. Both
          are None if there is no estimate. Adapting never helps a cohort that fails or is confounded.
    """
    row = assess_predictions(predictions, is_external=True)
    if not predictions.cases.limiting_subject_count:
        no_estimates = {"worse_than_guessing": False, "adapted_score": None, "adapting_helps": None}
        return row | no_estimates | {"verdict": "too small", "weak": False}

    comparison = ExternalComparison(predictions, held_out, baseline_output, seed)
    verdict = comparison.choose_verdict()
    adapted_error = comparison.adapted_error
    # An offset also lowers the error of a useless model, by moving it to the cohort's mean.
    adapting_helps = comparison.adapting_helps and verdict.name not in ("fails", "confounded")
    return row | {
        "worse_than_guessing": comparison.error > comparison.chance_error,
        "adapted_score": None if adapted_error is None else comparison.convert_error_to_score(adapted_error),
        "adapting_helps": None if adapted_error is None else adapting_helps,
        "verdict": verdict.name,
        "reason": verdict.reason,
        "weak": verdict.name == "holds" and comparison.is_weak,
    }


class ExternalComparison:
    """One configuration's performance in an external cohort, beside that in the training cohort.

    Parameters
    ----------
    predictions, held_out, baseline_output, seed
        As for `assess_external_cohort`. The primary metric must be defined for `predictions`.

    Attributes
    ----------
    score, held_out_score : float
        The primary metric in each cohort.
    error, held_out_error, chance_error : float
        The error in each cohort, and that of `baseline_output` in the external one.
    max_error : float
        The greatest error that counts as near the held-out one.
    adapted_error : float or None
        The error after a simulated `brainsweep adapt`, if it could be simulated.
    adaptation_gain : float
        How far adapting lowers the error, in tolerances. Zero if there is no estimate.
    """

    def __init__(self, predictions: Predictions, held_out: Predictions, baseline_output: np.ndarray, seed: int) -> None:
        self.predictions = predictions
        self.held_out = held_out
        self.task = predictions.cases.task
        self.score = _compute_score(predictions)
        self.held_out_score = _compute_score(held_out)
        self.error = predictions.compute_error()
        self.held_out_error = held_out.compute_error()
        chance_outputs = np.tile(baseline_output, (len(predictions.outputs), 1))
        self.chance_error = predictions.replace_outputs(chance_outputs).compute_error()
        self.max_error = self.task.compute_max_error(self.held_out_error)

        self.adapted_error = _estimate_adapted_error(predictions, seed)
        tolerance = max(self.task.compute_error_tolerance(self.held_out_error), 1e-12)
        self.adaptation_gain = 0.0 if self.adapted_error is None else (self.error - self.adapted_error) / tolerance

    @property
    def adapting_helps(self) -> bool:
        """Whether adapting lowers the error by more than `MIN_ADAPTATION_GAIN` tolerances."""
        return self.adaptation_gain > MIN_ADAPTATION_GAIN

    @property
    def is_weak(self) -> bool:
        """Whether the score is an AUROC or a C-index below `MIN_USEFUL_RANK_SCORE`."""
        return self.task.has_rank_based_metric and self.score < MIN_USEFUL_RANK_SCORE

    def choose_verdict(self) -> Verdict:
        """Return the first verdict that applies.

        1. `too small`: the smallest group that the score needs has fewer than `MIN_SUBJECTS_TO_JUDGE` subjects,
           or a poor ranking may be sampling error: see `_describe_unresolved_ranking`. If a class is also missed
           and adapting helps, 6 or 7 applies instead.
        2. `fails`: see `_describe_failure`.
        3. `confounded`: the outputs rank the cases across the cohort's sites, but not within them.
        4. `degraded`: the AUROC or C-index is more than `MAX_RANK_SCORE_DROP` below the held-out one, offset or not.
        5. `holds`: `_list_defects` finds none.
        6. `shifted`: adapting helps, brings the error within `max_error`, and leaves no range of the target biased.
        7. `degraded`: none of the above.

        So a cohort never `holds` with a lower AUROC than one that is called `degraded` for its AUROC.
        """
        cases = self.predictions.cases
        if cases.limiting_subject_count < MIN_SUBJECTS_TO_JUDGE:
            count = f"the number of {self.task.limiting_subjects_label} is {cases.limiting_subject_count}"
            return Verdict("too small", f"{count}, and a verdict needs {MIN_SUBJECTS_TO_JUDGE}")

        unresolved_ranking = self._describe_unresolved_ranking()
        if unresolved_ranking:
            # Doubt about the ranking must not hide an offset that puts most of a class on the wrong side.
            missed_classes = self._describe_missed_classes()
            if missed_classes and self._is_ranking_shown and self.adapting_helps:
                return self._judge_defects([unresolved_ranking, *missed_classes])
            return Verdict("too small", "; ".join([unresolved_ranking, *missed_classes]))

        failure = self._describe_failure()
        if failure:
            return Verdict("fails", failure)
        if self._is_ranking_shown and not is_predictive_within_sites(
            cases, [self.predictions.outputs], is_cross_validated=False
        ):
            reason = f"the predictions follow {self.task.settings.target} across its sites, but not clearly within them"
            return Verdict("confounded", reason)

        scores = self._describe_scores()
        if self._is_ranking_degraded:
            clauses = [scores]
            if self.adapted_error is not None:
                clauses.append(f"adapting does not restore the ranking, and it {self._describe_adaptation()}")
            return Verdict("degraded", "; ".join(clauses))

        defects = self._list_defects()
        if not defects:
            return Verdict("holds", "; ".join([scores, *self._list_caveats()]))
        return self._judge_defects([scores, *defects])

    def _judge_defects(self, clauses: list[str]) -> Verdict:
        """Return `shifted` if adapting repairs the cohort, or else `degraded`. The reason starts with `clauses`."""
        if not isinstance(self.task, AdaptableTask):
            return Verdict("degraded", "; ".join(clauses))

        clauses = [*clauses, f"adapting {self._describe_adaptation()}"]
        if not self.adapting_helps:
            return Verdict("degraded", "; ".join(clauses))
        remainder = self._describe_what_adapting_leaves(self.task)
        if remainder:
            return Verdict("degraded", f"{'; '.join(clauses)}, but {remainder}")
        return Verdict("shifted", "; ".join(clauses))

    def convert_error_to_score(self, error: float) -> float:
        """Convert an error to the task's `error_metric`, such as the balanced accuracy."""
        return error if self.task.error_metric.direction < 0 else 1 - error

    @cached_property
    def _rank_association(self) -> RankAssociation | None:
        """How well the outputs rank the external cases. None for a segmentation."""
        return _compute_rank_association(self.predictions)

    @property
    def _is_ranking_shown(self) -> bool:
        """Whether the outputs rank the cases significantly better than chance."""
        association = self._rank_association
        return association is not None and association.value > ONE_SIDED_Z_95 * association.standard_error

    @cached_property
    def _is_ranking_degraded(self) -> bool:
        """Whether an AUROC or a C-index has dropped, both as it is and with any offset removed.

        With more than two classes, an offset in one class's log score can reorder the scores of another.
        """
        if not self._has_dropped(self.score):
            return False
        if not isinstance(self.task, AdaptableTask):
            return True
        return self._has_dropped(_compute_score(_remove_offset(self.task, self.predictions, ALL_ROWS)))

    def _has_dropped(self, score: float) -> bool:
        """Return whether `score` is an AUROC or a C-index more than `MAX_RANK_SCORE_DROP` below the held-out one."""
        return self.task.has_rank_based_metric and score < self.held_out_score - MAX_RANK_SCORE_DROP

    def _describe_unresolved_ranking(self) -> str | None:
        """Say why an AUROC or a C-index that would fail or be degraded may be sampling error, or else return None.

        It may be if its 95 % interval includes the held-out score. A model whose held-out score is below
        `MIN_USEFUL_RANK_SCORE` gets no such allowance, since it is weak at best.
        """
        if not self.task.has_rank_based_metric or self.held_out_score < MIN_USEFUL_RANK_SCORE:
            return None
        if self._is_ranking_shown and not self._is_ranking_degraded:
            return None
        ci_high = assess_predictions(self.predictions, is_external=True)["ci_high"]
        if ci_high < self.held_out_score:
            return None
        problem = "the fall" if self._is_ranking_shown else "it is not shown to be above chance, but that"
        interval = f"its 95 % interval reaches {_format_value(ci_high)}"
        return f"{self._describe_scores()}; {problem} may be sampling error, since {interval}"

    def _describe_failure(self) -> str | None:
        """Say why the predictions are of no shown use in the cohort, or return None if they are of some.

        An AUROC or a C-index fails if it is not shown to beat chance, or has dropped and kept under half of its lead.

        An error that is below `NARROW_RANGE_ERROR_FRACTION` of guessing's never fails. Any other fails if the ranking
        is not shown; if even adapting does not beat guessing; or if adapting leaves it above `max_error`, and the rank
        correlation is under half the held-out one.
        """
        scores = self._describe_scores()
        if self.task.has_rank_based_metric:
            if not self._is_ranking_shown:
                return f"{scores}; it is not shown to be above chance"
            if self._is_ranking_degraded and self.score - 0.5 < (self.held_out_score - 0.5) / 2:
                return f"{scores}; less than half of its lead over chance is left"
            return None

        if self.error < NARROW_RANGE_ERROR_FRACTION * self.chance_error:
            return None
        guessing = f"{self.task.wording.baseline} gives {self._format_error(self.chance_error)}"
        association = self._rank_association
        held_out_association = _compute_rank_association(self.held_out)
        if association is None or held_out_association is None:
            return f"{scores}; {guessing}"

        correlation = f"the rank correlation with {self.task.settings.target} is {association.value:z.2f}"
        if not self._is_ranking_shown:
            subjects = f"{self.predictions.cases.subject_count} subjects"
            return f"{scores}; {guessing}; {correlation}, which is not shown to be above zero in {subjects}"
        lowest_error = self.error if self.adapted_error is None else min(self.error, self.adapted_error)
        if lowest_error >= self.chance_error:
            return f"{scores}; {guessing}; adapting {self._describe_adaptation()}"
        if lowest_error > self.max_error and association.value < held_out_association.value / 2:
            return f"{scores}; {correlation}, under half of the held-out {held_out_association.value:.2f}"
        return None

    def _list_defects(self) -> list[str]:
        """List what keeps a cohort that does not fail from holding, with a clause for each defect."""
        defects = []
        if self.error > self.max_error or self.error >= self.chance_error:
            if self.task.has_rank_based_metric:
                label = self.task.error_metric.sentence_label
                held_out = self._format_error(self.held_out_error)
                defects.append(f"the {label} is {self._format_error(self.error)}, against {held_out} held out")
            elif self.error > self.max_error:
                defects.append(f"the limit for holding is {self._format_error(self.max_error)}")
            else:
                defects.append(f"{self.task.wording.baseline} gives {self._format_error(self.chance_error)}")
        defects += self._describe_missed_classes()
        defects += self._describe_biased_ranges(self.predictions)
        if not defects and (self.adaptation_gain > 1 or self._has_dropped(self.score)):
            defects.append("much of the error is a constant offset")
        return defects

    def _list_caveats(self) -> list[str]:
        """List what limits the verdict `holds`."""
        if self.is_weak:
            return [f"a score under {MIN_USEFUL_RANK_SCORE:g} is weak"]
        if self._rank_association is not None and not self._is_ranking_shown:
            return ["that is well below the error of guessing, though the ranking of the subjects is not shown"]
        return []

    def _describe_what_adapting_leaves(self, task: AdaptableTask) -> str | None:
        """Name a defect that adapting does not repair, or return None if there is none."""
        assert self.adapted_error is not None
        if self.adapted_error > self.max_error:
            return "that is still far from the held-out value"
        if self._describe_biased_ranges(_remove_offset(task, self.predictions, ALL_ROWS)):
            return f"a range of {task.settings.target} stays biased"
        return None

    def _describe_missed_classes(self) -> list[str]:
        """Write a clause for each class that is recognised less often than by guessing, and than when held out.

        Of three or more classes, an intermediate one often has such a low recall in the training cohort too, so the
        recall must be under half of the held-out one. If adapting helps, a fall of `MAX_RECALL_DROP` is enough.
        """
        task = self.task
        if not isinstance(task, CategoricalTask):
            return []
        class_count = len(task.class_names)
        held_out_recalls = _compute_recalls(task, self.held_out)
        min_recalls = np.minimum(1 / class_count, held_out_recalls if class_count == 2 else held_out_recalls / 2)
        if self.adapting_helps:
            min_recalls = np.maximum(min_recalls, held_out_recalls - MAX_RECALL_DROP)
        recalls = _compute_recalls(task, self.predictions)
        return [
            f"{100 * recall:.0f} % of the class “{name}” are recognised"
            for name, recall, min_recall in zip(task.class_names, recalls, min_recalls, strict=True)
            if recall < min_recall - 1e-12
        ]

    def _describe_biased_ranges(self, predictions: Predictions) -> list[str]:
        """Write a clause for each range of the target in which `predictions` are biased, or one if all are alike."""
        rows = assess_target_ranges(predictions, self.held_out, is_external=True)
        biased_rows = [row for row in rows if row["biased"]]
        if len(biased_rows) == len(rows) > 1 and len({row["bias"] > 0 for row in rows}) == 1:
            bias = np.average([row["bias"] for row in rows], weights=[row["subjects"] for row in rows])
            return [f"the predictions are {self._format_bias(bias)} on average"]
        target = self.task.settings.target
        return [
            f"where {target} is {row['range']}, the predictions are {self._format_bias(row['bias'])} on average"
            for row in biased_rows
        ]

    def _describe_scores(self) -> str:
        """Write the clause that compares the primary metric with the held-out one."""
        label = self.task.primary_metric.sentence_label
        score = f"{_format_value(self.score)} {self.task.score_unit}".strip()
        return f"the {label} is {score}, against {_format_value(self.held_out_score)} held out"

    def _describe_adaptation(self) -> str:
        """Write the predicate that says what adapting does to the error."""
        if self.adapted_error is None:
            return "could not be tested"
        label = self.task.error_metric.sentence_label
        change = f"from {self._format_error(self.error)} to {self._format_error(self.adapted_error)}"
        if self.adapting_helps:
            return f"improves the {label} {change}"
        effect = "helps little" if self.adaptation_gain > 0 else "does not help"
        return f"{effect} ({label} {change})"

    def _format_error(self, error: float) -> str:
        """Format an error as the task's `error_metric`."""
        return _format_value(self.convert_error_to_score(error))

    def _format_bias(self, bias: float) -> str:
        """Format a regression's bias, as in "11.7 years too high"."""
        size = f"{_format_value(abs(bias))} {self.task.score_unit}".strip()
        return f"{size} too {'high' if bias > 0 else 'low'}"


def _format_value(value: float) -> str:
    """Format a number to three significant digits, with no exponent."""
    return np.format_float_positional(value, precision=3, unique=False, fractional=False, trim="-")


def _compute_score(predictions: Predictions) -> float:
    """Compute the task's primary metric, averaged over the repeats."""
    cases = predictions.cases
    return float(cases.compute_case_scores(predictions.outputs) @ cases.weights)


def _estimate_adapted_error(predictions: Predictions, seed: int) -> float | None:
    """Simulate `brainsweep adapt` on a few random subjects, score the other subjects, and average over many draws.

    A cohort of exactly `ADAPTATION_SUBJECT_COUNT` subjects adapts on all but one. A draw counts only if both parts have
    every class. The result is None if no draw does, if the cohort is smaller, or if the task cannot adapt.
    """
    cases = predictions.cases
    task = cases.task
    if not isinstance(task, AdaptableTask) or cases.subject_count < ADAPTATION_SUBJECT_COUNT:
        return None

    rng = np.random.default_rng(seed)
    subject_codes, _ = pd.factorize(cases.table.subject)
    fitted_count = min(ADAPTATION_SUBJECT_COUNT, cases.subject_count - 1)
    errors = []
    for _ in range(ADAPTATION_DRAW_COUNT):
        is_fitted = np.isin(subject_codes, rng.permutation(cases.subject_count)[:fitted_count])
        parts = (is_fitted, ~is_fitted)
        if all(task.count_limiting_subjects(cases.targets[rows], subject_codes[rows]) for rows in parts):
            errors.append(_remove_offset(task, predictions, is_fitted).compute_error(~is_fitted))
    return float(np.mean(errors)) if errors else None


def _remove_offset(task: AdaptableTask, predictions: Predictions, fitted_rows: Rows) -> Predictions:
    """Fit an offset on the cases at `fitted_rows`, and apply it to all the predictions."""
    offset = task.fit_offset(*predictions.get_labelled_outputs(fitted_rows))
    return predictions.replace_outputs(task.apply_offset(predictions.outputs, offset))


def _compute_rank_association(predictions: Predictions) -> RankAssociation | None:
    """Measure how well the outputs rank the cases. The result is None for a segmentation."""
    task = predictions.cases.task
    if not isinstance(task, ScanLevelTask):
        return None
    targets, outputs, weights, _ = predictions.get_labelled_outputs()
    return task.compute_rank_association(targets, outputs, weights)


def _compute_recalls(task: CategoricalTask, predictions: Predictions) -> np.ndarray:
    """Compute the weighted fraction of each class that is predicted correctly."""
    targets, outputs, weights, threshold = predictions.get_labelled_outputs()
    is_correct = task.family.decide_predictions(outputs, threshold) == targets
    return np.bincount(targets, weights * is_correct) / np.bincount(targets, weights)
