"""The metrics of a classification."""

import numpy as np
import pytest
from sklearn import metrics

from brainsweep.config.tasks import ClassificationSettings
from brainsweep.tasks.factory import create_task


def create_classification_task(class_count):
    """Create a task with two or three classes."""
    return create_task(ClassificationSettings(cohort="", target=""), ["a", "b", "c"][:class_count])


@pytest.mark.parametrize("class_count", [2, 3])
def test_classification_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    targets = rng.integers(class_count, size=50)
    outputs = rng.dirichlet([1] * class_count, 50)
    weights = rng.random(50)
    predicted = outputs.argmax(axis=1)
    scores = outputs[:, 1] if class_count == 2 else outputs
    f1_average = "binary" if class_count == 2 else "macro"
    expected = {
        "brier": metrics.brier_score_loss(targets, scores, sample_weight=weights),
        "accuracy": metrics.accuracy_score(targets, predicted, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(targets, predicted, sample_weight=weights),
        "auroc": metrics.roc_auc_score(targets, scores, sample_weight=weights, multi_class="ovr"),
        "auprc": metrics.average_precision_score(targets, scores, sample_weight=weights),
        "f1": metrics.f1_score(targets, predicted, sample_weight=weights, average=f1_average),
    }
    if class_count == 2:
        recalls = metrics.recall_score(targets, predicted, sample_weight=weights, average=None)
        expected |= {"specificity": recalls[0], "sensitivity": recalls[1]}

    actual = create_classification_task(class_count).compute_metrics(targets, outputs, weights, None, None)

    assert actual == pytest.approx(expected)


def test_classification_metrics_omit_those_that_need_an_absent_class():
    targets = np.array([1, 1])
    outputs = np.array([[0.2, 0.8], [0.7, 0.3]])

    actual = create_classification_task(2).compute_metrics(targets, outputs, np.ones(2), 0.5, None)

    assert actual.keys() == {"accuracy", "brier", "sensitivity"}


@pytest.mark.parametrize("class_count", [2, 3])
def test_case_scores_are_the_auroc_plus_each_influence(class_count):
    rng = np.random.default_rng(class_count)
    targets = np.arange(300) % class_count
    weights = rng.dirichlet([9] * 300)
    # Rounding gives ties.
    outputs = (np.eye(class_count)[targets] + rng.normal(size=(300, class_count))).round(1)
    scored_classes = [1] if class_count == 2 else range(class_count)

    def compute_auroc(case_weights):
        """Return scikit-learn's mean AUROC under `case_weights`."""
        aurocs = [
            metrics.roc_auc_score(targets == index, outputs[:, index], sample_weight=case_weights)
            for index in scored_classes
        ]
        return np.mean(aurocs)

    case_scores = create_classification_task(class_count).compute_case_scores(targets, outputs, weights)

    auroc = compute_auroc(weights)
    assert case_scores @ weights == pytest.approx(auroc)
    step = 1e-6
    numerical_influence = (compute_auroc(weights + step * (np.eye(300)[7] - weights)) - auroc) / step
    assert numerical_influence == pytest.approx(case_scores[7] - auroc, abs=1e-4)
