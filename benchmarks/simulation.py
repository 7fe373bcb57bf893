"""Measure the statistics' power and error rates in simulated studies: `python -m benchmarks.simulation`.

Each study has 36 classifiers: six methods at six levels, in order of cost. Each classifier is the difference of the
class means in its own features, fitted again in each of five folds. Most of the features' noise is the subject's, and
so is shared by all the classifiers.
"""

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit, ndtr
from scipy.stats import kstest

from brainsweep.analysis.comparisons import build_comparisons_table, find_beaten_indices
from brainsweep.analysis.leaderboard import FLAG_COLUMNS, Leaderboard
from brainsweep.analysis.permutations import permute_rows
from brainsweep.analysis.recommendation import build_ranking_table, recommend_configuration
from brainsweep.analysis.resampling import compute_permutation_p_value
from brainsweep.analysis.scored_cases import ScoredCases
from brainsweep.config.tasks import ClassificationSettings
from brainsweep.tasks.factory import create_task

SUBJECT_COUNT = 235
FOLD_COUNT = 5
TRAINING_SUBJECT_COUNT = SUBJECT_COUNT * (1 - 1 / FOLD_COUNT)
LEVELS = ["P2", "P3", "P4", "P5", "P6", "P7"]
METHODS = ["m0", "m1", "m2", "m3", "m4", "m5"]
CLASSIFIER_COUNT = len(METHODS) * len(LEVELS)
FEATURE_COUNT = 30
SHARED_NOISE_FRACTION = 0.82  # makes the classifiers' scores correlate at about 0.8

TASK_NAME = "diagnosis"
TASK = create_task(ClassificationSettings(cohort="main", target="diagnosis"), ["control", "patient"])
TARGETS = np.arange(SUBJECT_COUNT) % 2
SUBJECT_FOLDS = np.arange(SUBJECT_COUNT) * FOLD_COUNT // SUBJECT_COUNT

# Each scenario gives the true AUROC of every classifier.
COST_RANKS = np.arange(CLASSIFIER_COUNT)
SCENARIOS = {
    "all are equal": np.full(CLASSIFIER_COUNT, 0.8),
    "the cheapest third is worse by 0.06": np.where(COST_RANKS < CLASSIFIER_COUNT / 3, 0.74, 0.8),
    "only the dearest is better by 0.06": np.where(COST_RANKS < CLASSIFIER_COUNT - 1, 0.8, 0.86),
    "all are at chance": np.full(CLASSIFIER_COUNT, 0.5),
}


def create_entries(methods, levels, seconds_per_scan):
    """Create a leaderboard's entries: each of `methods` at each of `levels`, with the costs in that order."""
    entries = pd.DataFrame([{"method": method, "level": level} for method in methods for level in levels])
    return entries.assign(
        task=TASK_NAME,
        cohort="main",
        probe="linear",
        preprocessing_seconds=0,
        encoding_seconds=seconds_per_scan,
        seconds_per_scan=seconds_per_scan,
        **dict.fromkeys(FLAG_COLUMNS, False),
    )


def find_class_distance(auroc):
    """Find the distance between the class means at which a fitted classifier has this `auroc`, on average."""
    if auroc <= 0.5:
        return 0.0
    estimation_errors = np.random.default_rng(0).normal(0, 2 / TRAINING_SUBJECT_COUNT**0.5, (20_000, FEATURE_COUNT))

    def compute_expected_auroc(distance):
        """Average the AUROC over the directions that a classifier may estimate."""
        directions = estimation_errors + distance * np.eye(FEATURE_COUNT)[0]
        return ndtr(distance * directions[:, 0] / np.linalg.norm(directions, axis=1) / 2**0.5).mean()

    return brentq(lambda distance: compute_expected_auroc(distance) - auroc, 0, 5)


def simulate_features(rng, class_distances):
    """Simulate each classifier's features, with shape (classifier_count, subject_count, feature_count)."""
    shared_noise = rng.normal(size=(SUBJECT_COUNT, FEATURE_COUNT))
    separate_noise = rng.normal(size=(len(class_distances), SUBJECT_COUNT, FEATURE_COUNT))
    features = SHARED_NOISE_FRACTION**0.5 * shared_noise + (1 - SHARED_NOISE_FRACTION) ** 0.5 * separate_noise
    features[..., 0] += np.outer(class_distances, TARGETS - 0.5)
    return features


def predict_out_of_fold(X, targets):
    """Return each classifier's held-out probabilities, with shape (classifier_count, subject_count)."""
    logits = np.empty(X.shape[:2])
    for fold in range(FOLD_COUNT):
        is_tested = fold == SUBJECT_FOLDS
        negative_means = X[:, ~is_tested & (targets == 0)].mean(axis=1)
        positive_means = X[:, ~is_tested & (targets == 1)].mean(axis=1)
        centred = X[:, is_tested] - (negative_means + positive_means)[:, None] / 2
        logits[:, is_tested] = np.einsum("cnw,cw->cn", centred, positive_means - negative_means)
    return expit(logits)


def create_leaderboard(probabilities, seed):
    """Create the leaderboard of the classifiers that gave these held-out `probabilities`."""
    subjects = range(SUBJECT_COUNT)
    table = pd.DataFrame({"cv_repeat": 0, "fold": SUBJECT_FOLDS, "subject": subjects, "unit": subjects})
    chance = np.full(SUBJECT_COUNT, 0.5)
    outputs = [np.column_stack([1 - positive, positive]) for positive in (*probabilities, chance)]
    entries = create_entries(METHODS, LEVELS, COST_RANKS)
    return Leaderboard(ScoredCases(TASK, table, TARGETS), entries, outputs, TRAINING_SUBJECT_COUNT, seed)


def simulate_study(seed, class_distances, true_aurocs):
    """Analyse one simulated study, and compare its claims with the truth."""
    probabilities = predict_out_of_fold(simulate_features(np.random.default_rng(seed), class_distances), TARGETS)
    leaderboard = create_leaderboard(probabilities, seed)
    comparisons = build_comparisons_table([leaderboard], pd.DataFrame(), {}, ["subject"])
    ranking = build_ranking_table(leaderboard, find_beaten_indices(comparisons, TASK_NAME))
    recommended_index, recommendation = recommend_configuration(leaderboard, ranking)

    baseline_indices = len(LEVELS) * comparisons.method.map(METHODS.index).to_numpy()
    level_indices = baseline_indices + comparisons.level.map(LEVELS.index).to_numpy()
    true_gains = true_aurocs[level_indices] - true_aurocs[baseline_indices]
    true_scores = true_aurocs[ranking.index]
    true_best_score = true_aurocs[leaderboard.best_index]
    true_shortfall = true_best_score - true_aurocs[recommended_index]

    has_false_gain = ((comparisons.q < 0.05) & (true_gains == 0)).any()
    has_false_verdict = ((ranking.verdict == "worse") & (true_scores == true_aurocs.max())).any()
    is_score_covered = (ranking.score_ci_low <= true_scores) & (true_scores <= ranking.score_ci_high)
    is_gain_covered = (comparisons.ci_low <= true_gains) & (true_gains <= comparisons.ci_high)
    return {
        "the cheapest third is recommended": recommended_index < CLASSIFIER_COUNT / 3,
        "the dearest is recommended": recommended_index == CLASSIFIER_COUNT - 1,
        "any false claim of a difference": has_false_gain or has_false_verdict,
        "a score's interval covers": is_score_covered.mean(),
        "a level's gain's interval covers": is_gain_covered.mean(),
        "the bound on the shortfall holds": true_shortfall <= recommendation["most_shortfall"],
        "the best score is optimistic by": recommendation["best_score"] - true_best_score,
        "and once corrected, by": recommendation["best_corrected_score"] - true_best_score,
        "mean AUROC": ranking.score.mean(),
        "correlation of two scores": np.corrcoef(probabilities)[0, 1:].mean(),
    }


def measure_rates(true_aurocs, study_count):
    """Average the outcomes of `simulate_study` over `study_count` studies."""
    distance_by_auroc = {auroc: find_class_distance(auroc) for auroc in set(true_aurocs)}
    class_distances = np.array([distance_by_auroc[auroc] for auroc in true_aurocs])
    return pd.DataFrame(simulate_study(seed, class_distances, true_aurocs) for seed in range(study_count)).mean()


def simulate_null_p_values(study_count, permutation_count=99, classifier_count=6):
    """Return each study's permutation p-value for its best classifier, on labels that follow only the site."""
    subjects = range(SUBJECT_COUNT)
    sites = (np.arange(SUBJECT_COUNT) // 2) % 2
    strata = list(zip(SUBJECT_FOLDS, sites, strict=True))
    p_values = []
    for seed in range(study_count):
        rng = np.random.default_rng(seed)
        targets = (rng.random(SUBJECT_COUNT) < 0.3 + 0.4 * sites).astype(int)
        X = simulate_features(rng, np.zeros(classifier_count)) + 0.3 * sites[:, None]
        best_rank_sums = []
        for labels in targets[permute_rows(strata, subjects, subjects, permutation_count, seed)]:
            ranks = predict_out_of_fold(X, labels).argsort().argsort()
            best_rank_sums.append((ranks @ labels).max())
        p_values.append(compute_permutation_p_value(np.array(best_rank_sums)))
    return np.array(p_values)


def main():
    """Print the rates of each scenario, and the calibration of the permutation test."""
    rates = pd.DataFrame({name: measure_rates(true_aurocs, 1000) for name, true_aurocs in SCENARIOS.items()})
    print(rates.round(3).to_string())
    p_values = simulate_null_p_values(300)
    continuous_p_values = p_values - np.random.default_rng(0).random(len(p_values)) / 100
    uniformity_p_value = kstest(continuous_p_values, "uniform").pvalue
    print(
        f"Permutation p with no effect: {np.mean(p_values <= 0.05):.1%} are 0.05 or less; "
        f"uniform by KS, p = {uniformity_p_value:.2f}"
    )


if __name__ == "__main__":
    main()
