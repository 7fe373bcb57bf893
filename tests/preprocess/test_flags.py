"""Quality flags from a comparison across a cohort."""

from brainsweep.preprocess.qc.flags import find_outliers


def test_find_outliers_flags_only_distant_scan():
    metrics_by_scan = {str(index): {"foreground_ml": 1300 + 20 * index} for index in range(20)}
    metrics_by_scan["outlier"] = {"foreground_ml": 600}
    assert find_outliers(metrics_by_scan) == {
        "outlier": ["its volume in ml is 600, against the cohort's 1480. Compare its picture with the others'"]
    }
