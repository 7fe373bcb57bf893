"""Classification, where the target is a class.

Targets are class indices. Outputs are one score per class. They sum to one, and treat the classes as equally common.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

import numpy as np

from brainsweep.config.tasks import OTHER_VALUES, ClassificationSettings
from brainsweep.tables.cells import normalise_label
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.base import Metric, TaskWording, Threshold, Truth
from brainsweep.tasks.capabilities import AdaptableTask, Calibration, CategoricalTask, LabelledCase, RankAssociation
from brainsweep.tasks.labels import find_likely_missing_codes, unify_class_spellings, validate_class_values
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list, mark_citation

if TYPE_CHECKING:
    from brainsweep.estimators.families import Family

PLATT_PAPER = mark_citation(
    "Platt (1999). Probabilistic outputs for support vector machines and comparisons to regularized likelihood "
    "methods. Advances in Large Margin Classifiers."
)
DELONG_PAPER = mark_citation(
    "DeLong et al. (1988). Comparing the areas under two or more correlated receiver operating characteristic curves: "
    "a nonparametric approach. Biometrics 44, 837–845."
)

BALANCED_ACCURACY = Metric("balanced_accuracy", "Balanced accuracy")


class ClassificationTask(CategoricalTask, AdaptableTask):
    """Predict one of two or more classes.

    With two classes, a metric refers to the positive one. With more, it is the mean of each class against the rest.

    Parameters
    ----------
    settings
        The task as the study states it.
    class_names
        The classes in the order of the outputs, from `resolve_classes`. By default, the keys of `settings.classes`.
    """

    settings: ClassificationSettings

    metrics = (Metric("auroc", "AUROC"), Metric("auprc", "AUPRC"), BALANCED_ACCURACY)
    has_rank_based_metric = True
    limiting_subjects_label = "subjects in the smallest class"
    min_training_subjects = 2

    def __init__(self, settings: ClassificationSettings, class_names: Sequence[str] = ()) -> None:
        super().__init__(settings)
        self.class_names = list(class_names or settings.classes)

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return len(self.class_names)

    @property
    @override
    def family(self) -> "Family":
        from brainsweep.estimators.families import MultinomialFamily

        return MultinomialFamily(self.class_count)

    # Reading targets

    @override
    def read_truths(self, table: Table, task_name: str) -> Mapping[Row, Truth]:
        return table.get_values(table.resolve_column(self.settings.target, f"Task '{task_name}'"))

    @override
    def get_listed_values(self, column: str) -> list[str]:
        if not self.settings.is_label_column(column):
            return super().get_listed_values(column)
        return [value for values in self.settings.classes.values() for value in values]

    @override
    def map_to_class(self, truth: Truth) -> Truth | None:
        classes = self.settings.classes
        class_by_label = {normalise_label(value): name for name, values in classes.items() for value in values}
        if not class_by_label:
            return truth
        return class_by_label.get(normalise_label(str(truth)), class_by_label.get(OTHER_VALUES))

    @override
    def is_in_other_class(self, truth: Truth) -> bool:
        return self.settings.classes.get(str(self.map_to_class(truth))) == [OTHER_VALUES]

    @override
    def resolve_classes(
        self, task_name: str, cases_by_cohort: Mapping[str, Sequence[LabelledCase]], values: Iterable[Truth]
    ) -> list[str]:
        stated_classes = self.settings.classes
        validate_class_values(task_name, stated_classes, values)
        names_by_label = unify_class_spellings(task_name, list(stated_classes), cases_by_cohort)
        class_names = list(names_by_label.values())
        if not stated_classes:
            self._validate_no_missing_codes(task_name, class_names)

        if self.settings.positive is None:
            return class_names
        positive_class = names_by_label.get(normalise_label(self.settings.positive))
        if positive_class is None:
            raise UserError(
                f"Task '{task_name}' has no class '{self.settings.positive}' to be `positive`. "
                f"Choose from: {format_truncated_list(class_names)}."
            )
        if len(class_names) > 2:
            raise UserError(
                f"Task '{task_name}' names a `positive` class, but has {len(class_names)} classes: "
                f"{format_truncated_list(class_names)}. Remove `positive`, or choose two with `classes`."
            )
        negative_classes = [name for name in class_names if name != positive_class]
        return [*negative_classes, positive_class]

    def _validate_no_missing_codes(self, task_name: str, class_names: Sequence[str]) -> None:
        """Raise UserError if one of the inferred classes looks like a code for a missing value."""
        codes = find_likely_missing_codes(class_names)
        if codes:
            raise UserError(
                f"Task '{task_name}' would take '{codes[0]}' for a class, and it may mean no value. If it does, add "
                f"`missing: {{{self.settings.target}: [{json.dumps(codes[0])}]}}` to the cohort. "
                "If not, give the task `classes`."
            )

    @override
    def encode_targets(self, truths: Sequence[Truth]) -> np.ndarray:
        return np.array([self.class_names.index(str(truth)) for truth in truths])

    @override
    def get_fold_class(self, truth: Truth) -> str:
        return str(truth)

    @override
    def summarise_truths(self, truths: Sequence[Truth]) -> str:
        return f" ({self._format_class_counts(truths)})"

    def _format_class_counts(self, truths: Sequence[Truth]) -> str:
        """Format the number of cases in each class, as in "CN: 20, AD: 12"."""
        return ", ".join(f"{name}: {truths.count(name)}" for name in self.class_names)

    # Scoring

    @property
    @override
    def error_metric(self) -> Metric:
        return BALANCED_ACCURACY

    @override
    def compute_baseline_output(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.full(self.class_count, 1 / self.class_count)

    @override
    def compute_metrics(
        self,
        targets: np.ndarray,
        outputs: np.ndarray,
        weights: np.ndarray,
        threshold: Threshold,
        baseline_output: np.ndarray,
    ) -> dict[str, Any]:
        class_count = self.class_count
        predicted = self.family.decide_predictions(outputs, threshold)
        pair_weights = np.bincount(class_count * targets + predicted, weights, minlength=class_count**2)
        # Rows are the true classes, and columns the predicted ones.
        confusion = pair_weights.reshape(class_count, class_count)
        correct_weights = np.diag(confusion)
        true_weights = confusion.sum(axis=1)
        predicted_weights = confusion.sum(axis=0)

        squared_errors = np.square(outputs - self.family.encode_targets(targets))[:, self.scored_class_indices]
        metrics = {
            "accuracy": correct_weights.sum() / true_weights.sum(),
            "brier": np.average(squared_errors.sum(axis=1), weights=weights),
        }
        if class_count == 2:
            for class_index, name in enumerate(("specificity", "sensitivity")):
                if true_weights[class_index]:
                    metrics[name] = correct_weights[class_index] / true_weights[class_index]
        if true_weights.all():
            metrics |= self._compute_curve_areas(targets, outputs, weights)
            metrics["balanced_accuracy"] = np.mean(correct_weights / true_weights)
            f1_scores = 2 * correct_weights / (true_weights + predicted_weights)
            metrics["f1"] = np.mean(f1_scores[self.scored_class_indices])
        return metrics

    def _compute_curve_areas(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
        """Compute the AUROC and the AUPRC. Every class must be present."""
        from brainsweep.estimators.metrics import compute_auprc, compute_aurocs

        aurocs = []
        auprcs = []
        for class_index in self.scored_class_indices:
            is_positive = targets == class_index
            scores = outputs[:, class_index]
            aurocs.append(compute_aurocs(scores[None], is_positive, weights))
            auprcs.append(compute_auprc(scores, is_positive, weights))
        return {"auroc": np.mean(aurocs), "auprc": np.mean(auprcs)}

    @override
    def compute_case_scores(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the AUROC's pseudo-values, averaged over the scored classes. Every class must be present."""
        pseudo_values = [
            compute_auroc_pseudo_values(targets == class_index, outputs[:, class_index], weights)
            for class_index in self.scored_class_indices
        ]
        return np.mean(pseudo_values, axis=0)

    @override
    def compute_error(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> float:
        """Compute one minus the balanced accuracy, over the classes that are present."""
        is_wrong = self.family.decide_predictions(outputs, threshold) != targets
        class_errors = []
        for class_index in np.unique(targets):
            is_member = targets == class_index
            class_errors.append(np.average(is_wrong[is_member], weights=weights[is_member]))
        return float(np.mean(class_errors))

    @override
    def compute_details(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> dict[str, Any]:
        """Compute the bias, the recalls and the class counts.

        A class's bias is the fraction of subjects predicted to be in it, minus the fraction that truly is. The column
        "only_class" names the class that every case is assigned to, if the cases truly belong to several.
        "bias" is the positive class's bias, or with more than two classes, half the sum of the absolute biases.
        """
        family = self.family
        predicted = family.decide_predictions(outputs, threshold)
        biases = np.average(family.encode_targets(predicted) - family.encode_targets(targets), axis=0, weights=weights)
        details: dict[str, Any] = {}
        if self.class_count > 2:
            details["bias"] = np.abs(biases).sum() / 2
            for name, bias in zip(self.class_names, biases, strict=True):
                details[f"bias_{name}"] = bias
        else:
            details["bias"] = biases[1]

        metrics = self.compute_metrics(targets, outputs, weights, threshold, outputs[0])
        for name in ("balanced_accuracy", "sensitivity", "specificity"):
            details[name] = metrics.get(name)
        details["counts"] = self._format_class_counts([self.class_names[target] for target in targets])
        predicts_one_class = len(set(predicted)) == 1 and len(set(targets)) > 1
        details["only_class"] = self.class_names[predicted[0]] if predicts_one_class else None
        return details

    @override
    def count_limiting_subjects(self, targets: np.ndarray, subjects: np.ndarray) -> int:
        return min(len(set(subjects[targets == class_index])) for class_index in range(self.class_count))

    @override
    def compute_min_standard_error(self, limiting_subject_count: int) -> float:
        # The estimated standard error of a perfect AUROC is zero, however few the subjects are.
        return 0.5 / limiting_subject_count

    @override
    def compute_rank_association(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray
    ) -> RankAssociation:
        """Compute Somers' D, which is 2 × AUROC − 1, with the null standard error of the rarest class."""
        auroc = np.average(self.compute_case_scores(targets, outputs, weights / weights.sum()), weights=weights)
        class_sizes = np.bincount(targets, weights)
        rarest_size = class_sizes.min()
        null_variance = (1 / rarest_size + 1 / (class_sizes.sum() - rarest_size)) / 3
        return RankAssociation(2 * auroc - 1, null_variance**0.5)

    @override
    def compute_prediction_shifts(
        self,
        original_outputs: np.ndarray,
        perturbed_outputs: np.ndarray,
        held_out_outputs: np.ndarray,
        threshold: float | None,
    ) -> np.ndarray:
        """Compute the fraction of held-out cases whose class would change under each case's shift of log odds."""
        family = self.family
        original_classes = family.decide_predictions(held_out_outputs, threshold)
        changed_fractions = []
        for log_change in _compute_log_scores(perturbed_outputs) - _compute_log_scores(original_outputs):
            shifted_classes = family.decide_predictions(self.apply_offset(held_out_outputs, log_change), threshold)
            changed_fractions.append(np.mean(shifted_classes != original_classes))
        return np.array(changed_fractions)

    # Predicting

    @property
    @override
    def prediction_columns(self) -> list[str]:
        columns = ["class", "probability"]
        if self.class_count > 2:
            columns += [f"probability_{name}" for name in self.class_names]
        return columns

    @override
    def get_output_columns(self, outputs: np.ndarray, threshold: float | None) -> dict[str, list[Any]]:
        """Return the columns of predictions.tsv, with the name of each case's class in "predicted_class".

        With a `threshold`, as for two classes, "prediction" is the positive class's score. Without one it is the class
        name, and each class's score has its own column.
        """
        predicted_indices = self.family.decide_predictions(outputs, threshold)
        predicted_classes = np.array(self.class_names, object)[predicted_indices].tolist()
        if threshold is not None:
            return {
                "prediction": outputs[:, 1].tolist(),
                "predicted_class": predicted_classes,
                "threshold": [threshold] * len(predicted_classes),
            }
        columns = {"prediction": predicted_classes, "predicted_class": predicted_classes}
        for name, scores in zip(self.class_names, outputs.T.tolist(), strict=True):
            columns[f"score_{name}"] = scores
        return columns

    @override
    def fit_calibration(self, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Calibration:
        from brainsweep.estimators.calibration import PlattScaler

        scaler = PlattScaler().fit(outputs, targets, weights)
        return {name: array.tolist() for name, array in scaler.to_arrays().items()}

    @override
    def compute_probabilities(self, outputs: np.ndarray, calibration: Calibration) -> np.ndarray:
        from brainsweep.estimators.calibration import PlattScaler

        return PlattScaler().load_arrays(calibration).predict_proba(outputs)

    @override
    def format_prediction(
        self, outputs: np.ndarray, threshold: float | None, calibration: Calibration | None, distance_ratio: float
    ) -> dict[str, Any]:
        """Build a row whose "probability" is that of the positive class of two, and otherwise of the predicted one."""
        assert calibration is not None
        columns = self.get_output_columns(outputs, threshold)
        (prediction,) = columns["prediction"]
        (predicted_class,) = columns["predicted_class"]
        probability_values = self.compute_probabilities(outputs, calibration)[0].tolist()
        probabilities = dict(zip(self.class_names, probability_values, strict=True))
        reported_class = predicted_class if threshold is None else self.class_names[1]

        row = {"prediction": prediction, "class": predicted_class, "probability": probabilities[reported_class]}
        if self.class_count > 2:
            row |= {f"probability_{name}": probability for name, probability in probabilities.items()}
        return row

    @override
    def fit_offset(
        self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray, threshold: Threshold
    ) -> np.ndarray:
        """Estimate the offset of the log scores that puts each pair of classes' boundary midway between their means.

        Even a few subjects estimate those means well. With more than two classes, the pairs are fitted by least
        squares. Equalising the classes' mean scores instead would never predict an intermediate class, such as MCI.
        """
        absent_classes = [name for index, name in enumerate(self.class_names) if index not in targets]
        if absent_classes:
            absent_names = format_truncated_list(map(repr, absent_classes))
            raise UserError(f"Adapting needs people of every class, and has none of {absent_names}.")

        log_scores = _compute_log_scores(outputs)
        class_means = []
        for class_index in range(self.class_count):
            is_member = targets == class_index
            class_means.append(np.average(log_scores[is_member], axis=0, weights=weights[is_member]))
        boundary = 0 if threshold is None else _compute_log_scores(np.array([1 - threshold, threshold]))
        means = np.array(class_means)  # a row for each true class, and a column for each score
        leads = means.diagonal()[:, None] - means  # of each class's own score over every other
        midpoints = (leads - leads.T) / 2  # of the row's score less the column's, between those two classes
        return boundary - midpoints.mean(axis=1)

    @override
    def apply_offset(self, outputs: np.ndarray, offset: np.ndarray) -> np.ndarray:
        return self.family.apply_inverse_link(_compute_log_scores(outputs) + offset)

    @property
    @override
    def wording(self) -> TaskWording:
        methods = (
            f"Classes weighed equally in training. The AUROC's variance came from each subject's placement "
            f"{DELONG_PAPER}, and probabilities from logistic scaling of the held-out scores {PLATT_PAPER}."
        )
        if self.class_count == 2:
            bias = f"the share of subjects who are called “{self.class_names[1]}”, minus the share who truly are"
            linear_probe = "a logistic regression"
        else:
            bias = "the share of subjects who are given each class, minus the share who truly have it"
            linear_probe = "a multinomial logistic regression"
            methods += (
                " A subject was given the class with the highest score, and the AUROC was the mean of each class's "
                "against the rest."
            )
        return TaskWording(
            baseline="chance",
            bias=bias,
            shift="share of subjects whose class would change",
            linear_probe=linear_probe,
            methods=methods,
        )


def compute_auroc_pseudo_values(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the AUROC plus each case's influence on it, from the placement values of DeLong et al. (1988).

    Parameters
    ----------
    is_positive : ndarray of shape (n_cases,)
        Whether each case belongs to the class.
    scores : ndarray of shape (n_cases,)
        The scores for that class.
    weights : ndarray of shape (n_cases,)
        They must sum to one.

    Returns
    -------
    ndarray of shape (n_cases,)
        Values whose weighted mean is the AUROC.
    """
    is_negative = ~is_positive
    positive_scores = scores[is_positive]
    negative_scores = scores[is_negative]
    placements = np.empty(len(scores))
    placements[is_positive] = _compute_fraction_below(positive_scores, negative_scores, weights[is_negative])
    placements[is_negative] = 1 - _compute_fraction_below(negative_scores, positive_scores, weights[is_positive])

    prevalence = weights[is_positive].sum()
    auroc = placements[is_positive] @ weights[is_positive] / prevalence
    return auroc + (placements - auroc) / np.where(is_positive, prevalence, 1 - prevalence)


def _compute_fraction_below(scores: np.ndarray, reference: np.ndarray, reference_weights: np.ndarray) -> np.ndarray:
    """Compute the weighted fraction of `reference` below each of `scores`, counting ties as half."""
    order = reference.argsort()
    sorted_reference = reference[order]
    cumulative_fractions = np.concatenate([[0], reference_weights[order].cumsum()]) / reference_weights.sum()
    strictly_below = cumulative_fractions[sorted_reference.searchsorted(scores, "left")]
    at_or_below = cumulative_fractions[sorted_reference.searchsorted(scores, "right")]
    return (strictly_below + at_or_below) / 2


def _compute_log_scores(scores: np.ndarray) -> np.ndarray:
    """Compute the logarithm of scores, clipped so that a score of zero stays finite."""
    return np.log(scores.clip(min=1e-12))
