"""Survival analysis, where the target is the time to an event and may be censored.

A truth is the time of the event, or a censored time followed by "+", as R prints it. Targets have the shape
(n_cases, 2): the time, and 1 for an event or 0 for censoring. The one output is a risk, where higher means sooner.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, override

import numpy as np

from brainsweep.config.tasks import SurvivalSettings
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import Metric, TaskWording, Threshold, Truth
from brainsweep.tasks.capabilities import CalibratedTask, Calibration, RankAssociation
from brainsweep.tasks.labels import EVENT_FLAGS, EVENT_WORDS, read_events
from brainsweep.utils.errors import UserError
from brainsweep.utils.folds import Strata, compute_nested_strata
from brainsweep.utils.text import format_truncated_list, mark_citation

if TYPE_CHECKING:
    from brainsweep.estimators.families import Family

COX_PAPER = mark_citation(
    "Cox (1972). Regression models and life-tables. Journal of the Royal Statistical Society, Series B."
)
HARRELL_PAPER = mark_citation("Harrell et al. (1982). Evaluating the yield of medical tests. JAMA.")

CENSORED_SUFFIX = "+"
RISK_GROUPS = ("low", "middle", "high")
RISK_GROUP_QUANTILES = (1 / 3, 2 / 3)
# The number of pairs of cases that are compared in one array, which bounds the memory.
PAIRS_PER_CHUNK = 2**21
# The limit on the difference between the fractions of censored rows and of event rows that have no time.
MAX_MISSING_FRACTION_DIFFERENCE = 0.5


class Outcome(NamedTuple):
    """The end of one case's follow-up: its time, and whether the event happened then."""

    time: float
    has_event: bool


class PairWeights(NamedTuple):
    """For each case, the total weight of its partners in comparable pairs. Each array has the shape (n_cases,).

    Attributes
    ----------
    concordant
        The partners with which the risks are in the right order. A partner with an equal risk counts half.
    later
        The partners that outlived the case's event.
    earlier
        The partners whose event the case outlived.
    """

    concordant: np.ndarray
    later: np.ndarray
    earlier: np.ndarray


class SurvivalTask(CalibratedTask):
    """Predict the risk of an event with a Cox model, scored by Harrell's C-index.

    The calibration holds "cuts", the two risks that separate the `RISK_GROUPS`.
    """

    settings: SurvivalSettings

    metrics = (Metric("c_index", "C-index"),)
    has_rank_based_metric = True
    limiting_subjects_label = "subjects with an event that another subject outlived"

    @property
    @override
    def family(self) -> "Family":
        from brainsweep.estimators.cox import CoxFamily

        return CoxFamily()

    # Reading targets

    @property
    @override
    def required_subjects_label(self) -> str:
        return "subjects with an event"

    @override
    def read_truths(self, table: Table, task_name: str) -> Mapping[Row, Truth]:
        """Read the truth of each row that has both a time and a value in the event column.

        A censored row takes its time from `censored_at`, if that column is set and has a value.
        """
        event_column = table.resolve_column(self.settings.event, f"Task '{task_name}'")
        events = read_events(table, event_column, self.settings.event_values, task_name)
        times = self._read_times(table, self.settings.target, task_name)
        if self.settings.censored_at:
            follow_up_times = self._read_times(table, self.settings.censored_at, task_name)
            times |= {row: time for row, time in follow_up_times.items() if not events.get(row)}
        self._validate_missing_times(table, task_name, times, events)
        self._validate_missing_events(table, task_name, times, events)

        truths: dict[Row, Truth] = {}
        for row, time in times.items():
            if row in events:
                truths[row] = time if events[row] else f"{time}{CENSORED_SUFFIX}"
        return truths

    def _read_times(self, table: Table, column: str, task_name: str) -> dict[Row, float]:
        """Read a column of times, and raise UserError for a negative one."""
        times = self.read_numbers(table, column, task_name)
        for row, time in times.items():
            if time < 0:
                raise UserError(f"{row} has a negative '{column}'. Correct it, or list it under `missing`.")
        return times

    def _validate_missing_times(
        self, table: Table, task_name: str, times: Mapping[Row, float], events: Mapping[Row, bool]
    ) -> None:
        """Raise UserError if a missing time depends on the outcome, since dropping those rows biases the model."""
        if not times:
            return
        row_counts = Counter(events.values())
        missing_counts = Counter(has_event for row, has_event in events.items() if row not in times)
        missing_fractions = {has_event: missing_counts[has_event] / count for has_event, count in row_counts.items()}
        for has_event, fraction in missing_fractions.items():
            excess_fraction = fraction - missing_fractions.get(not has_event, 0)
            if fraction == 1 or excess_fraction > MAX_MISSING_FRACTION_DIFFERENCE:
                row_description = "rows with an event" if has_event else "censored rows"
                raise UserError(
                    f"Task '{task_name}' would leave out {missing_counts[has_event]} of the {row_counts[has_event]} "
                    f"{row_description} in {table.path}, which have no time. Give the column with the times of the "
                    "events as `target`, and the one with the end of follow-up as `censored_at`."
                )

    def _validate_missing_events(
        self, table: Table, task_name: str, times: Mapping[Row, float], events: Mapping[Row, bool]
    ) -> None:
        """Raise UserError if no row is censored and some event cells are blank, since a blank may mean censoring."""
        unlabelled_lines = [row.line_number for row in times if row not in events]
        has_only_events = bool(events) and all(events.values())
        if unlabelled_lines and has_only_events:
            event_column = self.settings.event
            raise UserError(
                f"Task '{task_name}' has no censored subject in {table.path}, and would leave out the rows that have a "
                f"time and no '{event_column}': line {format_truncated_list(unlabelled_lines)}. If a blank means no "
                f'event, add `recode: {{{event_column}: {{"": censored}}}}` to the cohort. If not, `exclude` them.'
            )

    @override
    def get_listed_values(self, column: str) -> list[str]:
        if column != normalise_column_name(self.settings.event):
            return super().get_listed_values(column)
        return self.settings.event_values or [*EVENT_WORDS, *EVENT_FLAGS]

    @override
    def encode_targets(self, truths: Sequence[Truth]) -> np.ndarray:
        return np.array([_parse_outcome(truth) for truth in truths], float)

    @override
    def get_truth_columns(self, truths: Sequence[Truth]) -> dict[str, Sequence[Any]]:
        times, events = self.encode_targets(truths).T
        return {"truth": times.tolist(), "event": events.astype(int).tolist()}

    @override
    def summarise_truths(self, truths: Sequence[Truth]) -> str:
        targets = self.encode_targets(truths)
        times = targets[:, 0]
        return f", from {times.min():g} to {times.max():g} ({_format_event_counts(targets)})"

    @override
    def compute_strata(self, truths: Mapping[str, Truth], fold_count: int) -> Strata:
        """Bin the times of the events and the censored times separately."""
        outcomes = {subject: _parse_outcome(truth) for subject, truth in truths.items()}
        grouped_times = {subject: (outcome.has_event, outcome.time) for subject, outcome in outcomes.items()}
        return compute_nested_strata(grouped_times, fold_count)

    @override
    def get_fold_class(self, truth: Truth) -> str | None:
        return "" if _parse_outcome(truth).has_event else None

    # Scoring

    @override
    def compute_baseline_output(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    @override
    def compute_metrics(
        self,
        targets: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        threshold: Threshold,
        baseline_output: np.ndarray,
    ) -> dict[str, Any]:
        if not self.count_limiting_subjects(targets, np.arange(len(targets))):
            return {}
        return {"c_index": 1 - self.compute_error(targets, outputs, weights, None)}

    @override
    def compute_case_scores(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the C-index plus each case's influence on it. Their weighted mean is the C-index for any weights.

        If no pair of cases is comparable, every value is 0.5.
        """
        pairs = _sum_pair_weights(targets, outputs[:, 0], weights)
        comparable = pairs.later + pairs.earlier
        total_weight = weights @ comparable
        if not total_weight:
            return np.full(len(targets), 0.5)
        c_index = weights @ pairs.concordant / total_weight
        return c_index + 2 * (pairs.concordant - c_index * comparable) / total_weight

    @override
    def compute_error(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> float:
        """Compute the fraction of comparable pairs whose risks are in the wrong order."""
        return 1 - float(np.average(self.compute_case_scores(targets, outputs, weights), weights=weights))

    @override
    def compute_details(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> dict[str, Any]:
        return {"counts": _format_event_counts(targets)}

    @override
    def count_limiting_subjects(self, targets: np.ndarray, subjects: np.ndarray) -> int:
        """Count the subjects with an event that another case outlived."""
        times = targets[:, 0]
        has_event = targets[:, 1] > 0
        is_outlived = (times < times.max()) | np.isin(times, times[~has_event])
        return len(set(subjects[has_event & is_outlived]))

    @override
    def compute_min_standard_error(self, limiting_subject_count: int) -> float:
        return 0.5 / max(limiting_subject_count, 1)

    @override
    def compute_rank_association(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray
    ) -> RankAssociation:
        """Compute Somers' D, which is 2 × C-index − 1.

        Under the null hypothesis each case's rank is uniform, and contributes in proportion to the weight of its later
        partners minus that of its earlier ones. The standard error follows from that.
        """
        pairs = _sum_pair_weights(targets, outputs[:, 0], weights)
        standard_error = np.sqrt(weights @ (pairs.later - pairs.earlier) ** 2 / 3) / (weights @ pairs.later)
        somers_d = 1 - 2 * self.compute_error(targets, outputs, weights, None)
        return RankAssociation(somers_d, float(standard_error))

    @override
    def compute_prediction_shifts(
        self,
        original_outputs: np.ndarray,
        perturbed_outputs: np.ndarray,
        held_out_outputs: np.ndarray,
        threshold: float | None,
    ) -> np.ndarray:
        """Compute the fraction of held-out pairs whose order would change if one risk moved as each case's did."""
        risks = np.sort(held_out_outputs[:, 0])
        next_higher_indices = risks.searchsorted(risks, "right")
        overtaken_counts = [
            (risks.searchsorted(risks + change) - next_higher_indices).clip(0)
            for change in np.abs(perturbed_outputs - original_outputs)[:, 0]
        ]
        return np.mean(overtaken_counts, axis=1) / max(len(risks) - 1, 1)

    # Predicting

    @property
    @override
    def prediction_columns(self) -> list[str]:
        return ["risk_group"]

    @override
    def fit_calibration(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        cutoffs = np.quantile(outputs[:, 0], RISK_GROUP_QUANTILES, method="inverted_cdf", weights=weights)
        return {"cuts": cutoffs.tolist()}

    @override
    def format_prediction(
        self, outputs: np.ndarray, threshold: float | None, calibration: Calibration | None, distance_ratio: float
    ) -> dict[str, Any]:
        assert calibration is not None
        risk = float(outputs[0, 0])
        return {"prediction": risk, "risk_group": RISK_GROUPS[np.searchsorted(calibration["cuts"], risk)]}

    @property
    @override
    def wording(self) -> TaskWording:
        return TaskWording(
            baseline="chance",
            shift="share of pairs of subjects whose order would change",
            linear_probe=f"a ridge-penalised Cox model {COX_PAPER} with Breslow's ties",
            methods=f"Risks were scored by Harrell's C-index {HARRELL_PAPER}.",
        )


def _parse_outcome(truth: Truth) -> Outcome:
    """Parse a truth such as 12.0, which is an event, or "12.0+", which is censored."""
    text = str(truth)
    return Outcome(time=float(text.removesuffix(CENSORED_SUFFIX)), has_event=not text.endswith(CENSORED_SUFFIX))


def _format_event_counts(targets: np.ndarray) -> str:
    """Format the numbers of events and of censored cases."""
    events = targets[:, 1]
    return f"events: {(events > 0).sum()}, censored: {(events == 0).sum()}"


def _sum_pair_weights(targets: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> PairWeights:
    """Sum the weights of each case's partners. A case that is censored at the time of an event has outlived it."""
    times = targets[:, 0]
    has_event = targets[:, 1] > 0
    concordant, later, earlier = np.zeros((3, len(risks)))
    chunk_count = 1 + has_event.sum() * len(risks) // PAIRS_PER_CHUNK
    for event_rows in np.array_split(np.flatnonzero(has_event), chunk_count):
        # These matrices have a row for each event of the chunk, and a column for each case.
        event_times = times[event_rows, None]
        outlives_event = (times > event_times) | ((times == event_times) & ~has_event)
        concordance = outlives_event * (1 + np.sign(risks[event_rows, None] - risks)) / 2
        concordant[event_rows] += concordance @ weights
        later[event_rows] += outlives_event @ weights
        concordant += weights[event_rows] @ concordance
        earlier += weights[event_rows] @ outlives_event
    return PairWeights(concordant, later, earlier)
