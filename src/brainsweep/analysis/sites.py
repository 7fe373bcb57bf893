"""Test whether predictions follow the target within sites.

Between sites that differ in the target, a scanner's offset alone can make predictions follow the target.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from brainsweep.analysis.paired_comparison import PairedComparison
from brainsweep.analysis.scored_cases import ScoredCases
from brainsweep.tasks.capabilities import ScanLevelTask

MIN_SITE_SIZE = 5  # subjects; centring a smaller site makes its residuals dependent, so it is one sampling unit


def is_predictive_within_sites(cases: ScoredCases, outputs: Sequence[np.ndarray], *, is_cross_validated: bool) -> bool:
    """Test whether any model's ranked outputs covary positively with the target, with both centred within each site.

    Parameters
    ----------
    cases
        Its table's `site` and `cluster` are used. Without several sites there is nothing to test.
    outputs : sequence of ndarray of shape (case_count, output_count)
        One array for each model. The test holds for all of them at once, with a one-sided error rate of 2.5 %.
    is_cross_validated
        Whether the cases also trained the models, which inflates the variance.

    Returns
    -------
    bool
        True also if the cohort has one site, and for a segmentation, whose target is a mask.
    """
    table = cases.table
    if not isinstance(cases.task, ScanLevelTask) or "site" not in table or table.site.nunique() < 2:
        return True

    sites = table.groupby(["cv_repeat", "site"]).ngroup().to_numpy()
    centred_targets = _centre_within_sites(cases.task.family.encode_targets(cases.targets), sites, cases.weights)
    products = []
    for model_outputs in outputs:
        ranks = rankdata(model_outputs, axis=0)  # a shifted classifier's probabilities saturate; their ranks do not
        products.append((centred_targets * _centre_within_sites(ranks, sites, cases.weights)).sum(axis=1))

    is_small_site = table.groupby("site").subject.transform("nunique") < MIN_SITE_SIZE
    units = table.cluster.mask(is_small_site, -1 - table.site)  # negative, so that no cluster has the same code
    null_index = len(outputs)
    comparison = PairedComparison(
        np.stack([*products, np.zeros(len(table))]),
        cases.weights,
        units,
        test_train_ratio=float(is_cross_validated),
        chance_index=null_index,
    )
    return bool((comparison.compare_simultaneously(range(len(outputs)), null_index).ci_low > 0).any())


def count_sampling_groups(cases: ScoredCases) -> dict[str, int]:
    """Count the `sites`, the `clusters` (families, or else subjects) and the `sampling_units` of a cohort's `cases`."""
    table = cases.table
    return {"sites": table.site.nunique(), "clusters": table.cluster.nunique(), "sampling_units": table.unit.nunique()}


def _centre_within_sites(values: np.ndarray, sites: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Subtract from each row of `values` its site's weighted mean."""
    totals = pd.DataFrame(values * weights[:, None]).groupby(sites).transform("sum").to_numpy()
    residuals = values - totals / np.bincount(sites, weights)[sites, None]
    return np.where(np.abs(residuals) > 1e-9 * np.abs(values).max(), residuals, 0)  # rounding errors share a sign
