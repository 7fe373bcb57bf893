"""Five folds of the linear probe on many simulated features: `python -m benchmarks.large_probe [ROWS]`."""

import sys

import numpy as np

from benchmarks.timing import time_call
from brainsweep.estimators.families import GaussianFamily, MultinomialFamily
from brainsweep.estimators.linear import LinearProbe
from brainsweep.utils import hardware

FEATURE_COUNT = 27_648
FACTOR_COUNT = 1000
FOLD_COUNT = 5


def simulate_dataset(row_count):
    """Simulate features and a continuous target with unit noise, both from the same latent factors.

    The factors' variances follow a power law, as those of an encoder's features do.
    """
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((row_count, FACTOR_COUNT), np.float32)
    factor_scales = np.arange(1, FACTOR_COUNT + 1, dtype=np.float32) ** -0.6
    features = factors * factor_scales @ rng.standard_normal((FACTOR_COUNT, FEATURE_COUNT), np.float32)
    for chunk in np.array_split(features, 100):  # adding the noise in chunks avoids a second matrix of this size
        chunk += rng.standard_normal(chunk.shape, np.float32)
    values = factors @ (factor_scales * rng.normal(size=FACTOR_COUNT)) + rng.normal(size=row_count)
    return features, values


def cross_validate(family, features, targets):
    """Return every row's held-out raw output, and the total seconds spent fitting."""
    outputs = np.zeros(len(features))
    total_seconds = 0
    for fold in range(FOLD_COUNT):
        is_test = np.arange(len(features)) % FOLD_COUNT == fold
        probe, seconds = time_call(LinearProbe(family).fit, features[~is_test], targets[~is_test])
        outputs[is_test] = probe.decision_function(features[is_test])[:, -1]
        total_seconds += seconds
        print(f"{seconds:.0f} s, strength {probe.penalty_ / FEATURE_COUNT:.2g}", file=sys.stderr, flush=True)
    return outputs, total_seconds


def main(row_count=20_000):
    """Print the time, peak memory and accuracy of ridge and of logistic regression."""
    features, values = simulate_dataset(row_count)
    max_correlation = np.sqrt(1 - 1 / values.var())
    problems = [("Ridge", GaussianFamily(), values), ("Logistic", MultinomialFamily(2), (values > 0).astype(int))]
    for name, family, targets in problems:
        outputs, seconds = cross_validate(family, features, targets)
        peak_gb = hardware.get_peak_memory_mb() / 2**10
        correlation = np.corrcoef(outputs, values)[0, 1]
        print(
            f"{name}, {row_count:,} × {FEATURE_COUNT:,}: {seconds / 60:.1f} min, peak {peak_gb:.1f} GB; "
            f"held-out correlation {correlation:.3f}, of a possible {max_correlation:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
