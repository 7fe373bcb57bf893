"""Simulated features and targets. A `class_count` of zero stands for a regression."""

import numpy as np
from sklearn.metrics import mean_absolute_error, roc_auc_score

from brainsweep.estimators.families import GaussianFamily, MultinomialFamily
from brainsweep.estimators.inputs import Nuisance
from brainsweep.estimators.training_set import TrainingSet


def create_family(class_count):
    """Create the family of a classification with `class_count` classes, or of a regression."""
    return MultinomialFamily(class_count) if class_count else GaussianFamily()


def simulate_dataset(class_count, row_count=60, feature_count=200, seed=0):
    """Simulate float32 features of unequal scales, of which the first is constant, and imbalanced targets."""
    rng = np.random.default_rng(seed)
    if class_count:
        prevalences = np.arange(1, class_count + 1) / sum(range(class_count + 1))
        targets = rng.choice(class_count, row_count, p=prevalences)
    else:
        targets = rng.normal(50, 2, row_count)
    features = rng.normal(size=(row_count, feature_count)) + 0.4 * targets[:, None] * rng.normal(size=feature_count)
    features[:, 0] = 7
    return (features * rng.uniform(0.1, 10, feature_count)).astype(np.float32), targets


def simulate_training_set(class_count, row_count=120, visit_count=1):
    """Simulate 30 features and their TrainingSet, in which each subject has `visit_count` consecutive rows."""
    features, targets = simulate_dataset(class_count, row_count, feature_count=30)
    subjects = np.arange(row_count) // visit_count
    return features, TrainingSet(create_family(class_count), targets, subjects=subjects)


def simulate_survival_dataset(row_count=120, feature_count=4, seed=0):
    """Simulate features, of which the first is the log hazard ratio plus 5, and targets with many tied times."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(row_count, feature_count))
    event_times = np.ceil(rng.exponential(10 / np.exp(features[:, 0])))
    censoring_times = np.ceil(rng.exponential(20, row_count))
    targets = np.column_stack([np.minimum(event_times, censoring_times), event_times <= censoring_times])
    return features + 5, targets


def simulate_two_sites(seed, site_prevalence, effect_size, feature_count=300):
    """Simulate 420 subjects of two alternating sites, whose features differ in location and scale.

    A fraction `site_prevalence` of one site is ill, and the same fraction of the other site is well.
    """
    rng = np.random.default_rng(seed)
    sites = np.arange(420) % 2
    is_ill = np.where(rng.random(420) < site_prevalence, sites, 1 - sites)
    features = rng.normal(size=(420, feature_count)) * (1 + 0.5 * sites[:, None])
    features += np.outer(sites, rng.normal(size=feature_count))
    features += effect_size * np.outer(is_ill, rng.normal(size=feature_count))
    return features, is_ill, Nuisance(sites=np.eye(2)[sites])


def compute_sklearn_error(targets, outputs):
    """Compute the mean absolute error of one output, or the negative AUROC of several, with scikit-learn."""
    if outputs.shape[1] == 1:
        return mean_absolute_error(targets, outputs)
    scores = outputs[:, 1] if outputs.shape[1] == 2 else outputs
    return -roc_auc_score(targets, scores, multi_class="ovr")
