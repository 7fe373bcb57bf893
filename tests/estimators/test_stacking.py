"""The stacked probe."""

import numpy as np
import pytest

from brainsweep.estimators.stacking import StackedProbe
from tests.estimators.support import create_family


def compute_test_error(blocks, targets, class_count):
    """Fit a stacked probe on the first 200 rows, and return its mean absolute error on the others."""
    probe = StackedProbe(create_family(class_count), shared_scale=[False] * len(blocks))
    probe.fit([block[:200] for block in blocks], targets[:200])
    outputs = probe.predict_variants([block[200:] for block in blocks])
    return np.abs(outputs[0, :, -1] - targets[200:]).mean()


@pytest.mark.parametrize("class_count", [0, 2])
def test_stacked_probe_combines_informative_blocks_and_ignores_noise(class_count):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(2, 600))
    targets = factors.sum(axis=0)
    if class_count:
        targets = (targets > 0).astype(int)
    informative_blocks = [factor[:, None] + rng.normal(size=(600, 20)) for factor in factors]
    all_blocks = [*informative_blocks, rng.normal(size=(600, 20))]

    error_with_noise = compute_test_error(all_blocks, targets, class_count)
    error_without_noise = compute_test_error(informative_blocks, targets, class_count)
    best_single_error = min(compute_test_error([block], targets, class_count) for block in all_blocks)

    assert error_with_noise < 1.2 * error_without_noise < 0.7 * best_single_error
