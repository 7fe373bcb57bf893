"""The calibrated probabilities that the report draws."""

import numpy as np

from brainsweep.analysis.calibration import compute_calibrated_probabilities
from brainsweep.analysis.scored_cases import Predictions
from tests.analysis.support import SEX_TASK, create_scored_cases


def create_predictions(targets, scores):
    cases = create_scored_cases(SEX_TASK, targets, fold_count=3)
    return Predictions(cases, np.column_stack([1 - scores, scores]), threshold=0.5)


def test_no_label_calibrates_its_own_fold_or_an_external_cohort():
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=90)
    scores = 0.3 * targets + 0.7 * rng.random(90)
    is_first_fold = np.arange(90) % 3 == 0
    original = create_predictions(targets, scores)
    relabelled = create_predictions(np.where(is_first_fold, 1 - targets, targets), scores)

    held_out, external, relabelled_external = compute_calibrated_probabilities(
        SEX_TASK, original, [original, relabelled]
    )
    (relabelled_held_out,) = compute_calibrated_probabilities(SEX_TASK, relabelled, [])
    np.testing.assert_allclose(relabelled_held_out[is_first_fold], held_out[is_first_fold])
    assert not np.allclose(relabelled_held_out[~is_first_fold], held_out[~is_first_fold])
    np.testing.assert_allclose(external, relabelled_external)
