"""Compare the images with the table's other columns: the task's named confounds, and any column by itself."""

import numpy as np
import pandas as pd

from brainsweep.analysis.leaderboard import Leaderboard
from brainsweep.analysis.paired_comparison import PairedComparison
from brainsweep.analysis.scored_cases import ScoredCases
from brainsweep.config.methods.tabular import CONFOUNDS
from brainsweep.tables.cells import normalise_column_name
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.utils.folds import compute_subject_weights

RIVAL_GAIN_FRACTION = 0.75  # a column rivals the images if it has this fraction of their gain over chance


def build_confounds_table(leaderboard: Leaderboard) -> pd.DataFrame:
    """Build a task's rows of confounds.tsv: what each method adds to the confounds.

    A method is scored together with the confounds, or by itself if it trains its own head. The reference for
    `gain`, whose score is `reference_score`, is the confounds' own model, or chance if that scores better.
    `confounds_alone` is always the score of the confounds' own model.

    Parameters
    ----------
    leaderboard
        The task's configurations.

    Returns
    -------
    DataFrame
        A row for each such configuration, the greatest `gain` first. The tests hold for all rows at once. Empty if the
        confounds were not scored.
    """
    entries = leaderboard.entries.sort_index()
    confound_indices = entries.index[entries.method == CONFOUNDS]
    if not leaderboard.task.settings.confounds or confound_indices.empty:
        return pd.DataFrame()

    # Pooled over folds, useless confounds score below chance, and beating that score would show nothing.
    signed_scores = leaderboard.comparison.scores
    reference_index = max(confound_indices[0], leaderboard.chance_index, key=lambda index: signed_scores[index])
    indices = entries.index[entries.uses_confounds | entries.is_trained]
    table = leaderboard.comparison.compare_simultaneously(indices, reference_index)
    table["confounds_alone"] = leaderboard.scores[confound_indices[0]]
    table["reference_score"] = leaderboard.scores[reference_index]
    table["score"] = leaderboard.scores[table.index]
    table["explained_by_site"] = (table.ci_low > 0) & (not leaderboard.is_predictive_within_sites)
    return table.join(leaderboard.key_columns).sort_values("gain", ascending=False, kind="stable")


def build_columns_table(leaderboard: Leaderboard, columns: pd.DataFrame) -> pd.DataFrame:
    """Build a task's rows of columns.tsv: how well each column predicts the target by itself, on the same folds.

    Parameters
    ----------
    leaderboard
        The task's configurations.
    columns
        The table's columns, with a row for each of the leaderboard's cases. Those that hold the label are skipped.

    Returns
    -------
    DataFrame
        A row for each column, best first. A column `rivals_the_images` if it beats chance significantly, and by at
        least `RIVAL_GAIN_FRACTION` of the best configuration's gain over chance. Empty for a segmentation, or if no
        configuration uses images.
    """
    task = leaderboard.task
    best_index = leaderboard.best_index
    if not isinstance(task, ScanLevelTask) or leaderboard.entries.is_baseline[best_index]:
        return pd.DataFrame()

    cases = leaderboard.cases
    direction = leaderboard.metric.direction
    columns = columns.reset_index(drop=True)
    names = columns.columns.difference(list(map(normalise_column_name, task.settings.label_columns)))
    targets = task.family.encode_targets(cases.targets)
    case_scores = [
        direction * cases.compute_case_scores(_predict_from_column(cases, targets, columns[name])) for name in names
    ]
    comparison = PairedComparison(
        np.stack([*case_scores, leaderboard.case_scores[leaderboard.chance_index]]),
        cases.weights,
        cases.table.unit,
        test_train_ratio=1.0,
        seed=leaderboard.seed,
    )
    tests = comparison.compare_simultaneously(range(len(names)), len(names))
    image_gain = direction * (leaderboard.scores[best_index] - leaderboard.scores[leaderboard.chance_index])
    table = tests.assign(
        task=leaderboard.key_columns.task[best_index],
        metric=leaderboard.metric.name,
        column=names,
        score=direction * comparison.scores[:-1],
        images=leaderboard.scores[best_index],
        confound=names.isin(list(map(normalise_column_name, task.settings.confounds))),
        rivals_the_images=(tests.ci_low > 0) & (tests.gain >= RIVAL_GAIN_FRACTION * image_gain),
    )
    return table.sort_values("gain", ascending=False, kind="stable").drop(columns=["gain", "ci_low", "ci_high"])


def _predict_from_column(cases: ScoredCases, targets: np.ndarray, column: pd.Series) -> np.ndarray:
    """Predict `targets` out of fold: by a line for a number, or by the training mean of the same category."""
    weights = len(cases.rows_by_repeat) * compute_subject_weights(cases.table.subject.tolist())
    is_categorical = column.dtype == "category" or column.nunique() <= 2  # so that 1 and 2 score as F and M do
    category_codes = pd.factorize(column, use_na_sentinel=False)[0]
    outputs = np.empty(targets.shape)
    for (cv_repeat, _), test_rows in cases.table.groupby(["cv_repeat", "fold"]).indices.items():
        training_weights = weights * (cases.table.cv_repeat == cv_repeat).to_numpy()
        training_weights[test_rows] = 0
        mean = np.average(targets, axis=0, weights=training_weights)
        if is_categorical:
            effects = _fit_category_effects(category_codes, targets - mean, training_weights)
        else:
            effects = _fit_linear_effects(column, targets - mean, training_weights)
        outputs[test_rows] = mean + effects[test_rows]
    return outputs


def _fit_category_effects(codes: np.ndarray, centred_targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return for each case its category's weighted mean target, shrunk towards zero by one subject's weight."""
    totals = np.column_stack([np.bincount(codes, weights * values) for values in centred_targets.T])
    return (totals / (np.bincount(codes, weights)[:, None] + 1))[codes]


def _fit_linear_effects(column: pd.Series, centred_targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return for each case the value of a weighted least-squares line. A missing number counts as the mean."""
    training_values = column[weights > 0]
    if training_values.nunique() < 2:
        return np.zeros(centred_targets.shape)
    centred_values = (column - training_values.mean()).fillna(0).to_numpy()
    slopes = (weights * centred_values) @ centred_targets / max(weights @ centred_values**2, 1e-30)
    return np.outer(centred_values, slopes)
