"""A fold's model, on a block whose first feature a scan may lack, as it may lack its head size."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from brainsweep.inference.fold_model import BlockFitData, FoldModel
from tests.estimators.support import create_family

LABELS = np.arange(600) % 2
TRAINING_CASES = np.arange(120)
TEST_CASES = np.arange(120, 600)
OPTIONAL_MASK = np.arange(101) == 0


@dataclass
class MatrixBlock:
    """A block whose cases are row indices."""

    features: np.ndarray
    has_common_scale: bool = True
    is_corrected: bool = True

    def get_features(self, cases, fold):
        return self.features[cases]


def simulate_blocks():
    """Simulate an informative block, and a block of noise whose only informative feature is the optional one."""
    rng = np.random.default_rng(0)
    informative_features = 0.4 * LABELS[:, None] + rng.normal(size=(600, 20))
    noise_features = rng.normal(size=(600, 101))
    noise_features[:, 0] += 2 * LABELS
    return [MatrixBlock(informative_features), MatrixBlock(noise_features)]


def create_model(blocks):
    return FoldModel(SimpleNamespace(family=create_family(2)), blocks, [None, None], "linear", fold=0)


def fit_and_reload(blocks):
    fit_data = [BlockFitData(), BlockFitData(optional_mask=OPTIONAL_MASK)][: len(blocks)]
    arrays = create_model(blocks).fit(TRAINING_CASES, LABELS[TRAINING_CASES], fit_data)
    return create_model(blocks).load_arrays(arrays)


def compute_test_auroc(model):
    return roc_auc_score(LABELS[TEST_CASES], model.predict(TEST_CASES).outputs[0, :, 1])


def test_stack_gains_from_optional_features_and_matches_its_best_member_without_them():
    blocks = simulate_blocks()
    best_member_auroc = compute_test_auroc(fit_and_reload(blocks[:1]))
    model = fit_and_reload(blocks)
    assert compute_test_auroc(model) > best_member_auroc + 0.05

    blocks[1].features[TEST_CASES, 0] = np.nan
    assert compute_test_auroc(model) == pytest.approx(best_member_auroc, abs=0.01)


def test_each_case_is_predicted_by_a_stack_of_the_features_that_it_has():
    blocks = simulate_blocks()
    expected = np.empty((1, len(TEST_CASES), 2))
    is_missing = TEST_CASES % 3 == 0
    for rows, second_block in [(~is_missing, blocks[1]), (is_missing, MatrixBlock(blocks[1].features[:, 1:]))]:
        reference_model = create_model([blocks[0], second_block])
        reference_model.fit(TRAINING_CASES, LABELS[TRAINING_CASES], [BlockFitData()] * 2)
        expected[:, rows] = reference_model.predict(TEST_CASES[rows]).outputs

    blocks[1].features[TEST_CASES[is_missing], 0] = np.nan

    np.testing.assert_allclose(fit_and_reload(blocks).predict(TEST_CASES).outputs, expected, atol=1e-9)


def test_stack_ignores_optional_features_that_most_training_cases_lack():
    blocks = simulate_blocks()
    blocks[1].features[TRAINING_CASES[10:], 0] = np.nan
    model = fit_and_reload(blocks)
    expected = model.predict(TEST_CASES).outputs

    blocks[1].features[TEST_CASES, 0] = np.nan
    np.testing.assert_array_equal(model.predict(TEST_CASES).outputs, expected)


def test_refit_function_matches_a_fit_with_copies_and_missing_features():
    blocks = simulate_blocks()
    blocks[1].features[::7, 0] = np.nan
    rng = np.random.default_rng(1)
    copies = [rng.normal(block.features[:20], 0.1) for block in blocks]
    fit_data = [BlockFitData(copies[0]), BlockFitData(copies[1], OPTIONAL_MASK)]
    model = create_model(blocks)
    model.fit(TRAINING_CASES, LABELS[TRAINING_CASES], fit_data, copied_rows=range(20))

    refit = create_model(blocks).create_refit_function(TRAINING_CASES, TEST_CASES, fit_data, copied_rows=range(20))

    np.testing.assert_allclose(refit(LABELS[TRAINING_CASES]), model.predict(TEST_CASES).outputs[0], atol=1e-3)
