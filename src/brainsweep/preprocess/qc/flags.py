"""Turn a volume's quality metrics into flags: reasons to inspect the volume before trusting it.

`metrics` computes the metrics. Planning imports this module, so it must not import torch.
"""

from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple


class MetricLimit(NamedTuple):
    """The acceptable range of one quality metric.

    Attributes
    ----------
    minimum, maximum
        The inclusive bounds.
    message
        Describes a value outside the range. It has one format field, for the value.
    advice
        Tells the user what to check.
    """

    minimum: float
    maximum: float
    message: str
    advice: str


class OutlierRule(NamedTuple):
    """The parameters for comparing one quality metric across a cohort.

    Attributes
    ----------
    min_standard_deviation
        The lower bound on the cohort's estimated standard deviation, in the metric's units.
    description
        The metric's name in a flag.
    """

    min_standard_deviation: float
    description: str


# By the type of foreground. The volumes are wide enough for infants, and for heads scanned with their shoulders.
FOREGROUND_VOLUME_RANGES_ML = {"brain": (300, 2400), "head": (400, 9000)}
MAX_CUT_OFF_FRACTIONS = {"brain": 0.01, "head": 0.05}  # a head's fraction includes the scalp and the face

# A maximum of 2 is one that a correlation or a fraction cannot exceed.
METRIC_LIMITS = {
    "neighbour_correlation": MetricLimit(
        minimum=0.5,
        maximum=2,
        message="it looks like noise (neighbouring voxels correlate at {:.2f})",
        advice="Check that the file shows a head",
    ),
    "template_correlation": MetricLimit(
        minimum=0.53,
        maximum=2,
        message="it matches the template poorly from every start (correlation {:.2f})",
        advice="Check that its brain fills the template's outline in the picture",
    ),
    "visit_correlation": MetricLimit(
        minimum=0.41,
        maximum=2,
        message="it matches the other scan of its visit poorly (correlation {:.2f})",
        advice="Compare the two pictures",
    ),
    "template_dice": MetricLimit(
        minimum=0.88,
        maximum=2,
        message="its brain overlaps the template's poorly (Dice {:.2f})",
        advice="Look for skull that was kept, or brain that was lost",
    ),
    "template_covered": MetricLimit(
        minimum=0.8,
        maximum=2,
        message="its head covers only {:.0%} of the template's brain",
        advice="Look for blank patches inside the template's outline",
    ),
    "erased": MetricLimit(
        minimum=0,
        maximum=0.005,
        message="{:.1%} of the brain is blank in the scan, as after deep defacing",
        advice="Look at the frontal and temporal lobes",
    ),
    "out_of_view": MetricLimit(
        minimum=0,
        maximum=0.05,
        message="the scan's field of view misses {:.0%} of the brain",
        advice="Look at the crown and the cerebellum",
    ),
    "scale": MetricLimit(
        minimum=0.55,
        maximum=1.15,
        message="it is {:.2f} times the template's size",
        advice="Check the voxel size in its header",
    ),
    "stretch": MetricLimit(
        minimum=1,
        maximum=1.35,
        message="its alignment stretches one axis {:.2f} times more than another",
        advice="Check the slice spacing in its header",
    ),
    "shear": MetricLimit(
        minimum=0,
        maximum=0.12,
        message="its alignment skews the brain (shear {:.2f})",
        advice="Check its header for a tilt between the slices",
    ),
}

OUTLIER_RULES = {
    "foreground_ml": OutlierRule(60.0, "volume in ml"),
    "template_correlation": OutlierRule(0.03, "correlation with the template"),
    "template_dice": OutlierRule(0.006, "overlap with the template"),
    "scale": OutlierRule(0.02, "size relative to the template"),
}
OUTLIER_THRESHOLD_SDS = 5.0
MIN_OUTLIER_COHORT_SIZE = 10
SD_PER_MEDIAN_ABSOLUTE_DEVIATION = 1.4826  # for a normal distribution


def list_quality_flags(metrics: Mapping[str, Any]) -> list[str]:
    """List a flag for each of a volume's quality metrics that is outside its acceptable range.

    A limit whose metric is absent from `metrics` is skipped.

    Parameters
    ----------
    metrics
        The result of `metrics.compute_quality_metrics`.

    Returns
    -------
    list of str
        Each flag states the fault and what to check.
    """
    limits = METRIC_LIMITS | _get_foreground_limits(metrics["foreground"])
    if "unseen" in metrics:
        # "unseen" includes the erased fraction, which has its own limit.
        metrics = {**metrics, "out_of_view": metrics["unseen"] - metrics.get("erased", 0)}
    return list_exceeded_limits(metrics, limits)


def list_exceeded_limits(metrics: Mapping[str, Any], limits: Mapping[str, MetricLimit]) -> list[str]:
    """List a flag for each of `limits` whose metric is in `metrics`, and is outside its range."""
    flags = []
    for name, limit in limits.items():
        if name in metrics and not limit.minimum <= metrics[name] <= limit.maximum:
            flags.append(f"{limit.message.format(metrics[name])}. {limit.advice}")
    return flags


def find_outliers(metrics_by_scan: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """Flag the scans whose quality metrics are far from their cohort's median.

    The cohort's standard deviation is estimated from the median absolute deviation. A metric is skipped if fewer than
    `MIN_OUTLIER_COHORT_SIZE` scans have it.

    Parameters
    ----------
    metrics_by_scan
        The quality metrics of comparable volumes, by scan name.

    Returns
    -------
    dict
        The flags of each scan that is more than `OUTLIER_THRESHOLD_SDS` standard deviations from a median.
    """
    flags_by_scan: dict[str, list[str]] = {}
    for name, rule in OUTLIER_RULES.items():
        values = {scan: metrics[name] for scan, metrics in metrics_by_scan.items() if name in metrics}
        if len(values) < MIN_OUTLIER_COHORT_SIZE:
            continue
        cohort_median = median(values.values())
        median_deviation = median(abs(value - cohort_median) for value in values.values())
        standard_deviation = max(SD_PER_MEDIAN_ABSOLUTE_DEVIATION * median_deviation, rule.min_standard_deviation)
        for scan, value in values.items():
            if abs(value - cohort_median) > OUTLIER_THRESHOLD_SDS * standard_deviation:
                reason = f"its {rule.description} is {value:.4g}, against the cohort's {cohort_median:.4g}"
                flags_by_scan.setdefault(scan, []).append(f"{reason}. Compare its picture with the others'")
    return flags_by_scan


def _get_foreground_limits(foreground_type: str) -> dict[str, MetricLimit]:
    """Return the limits that depend on whether the foreground is the "brain" or the "head"."""
    min_volume_ml, max_volume_ml = FOREGROUND_VOLUME_RANGES_ML[foreground_type]
    return {
        "foreground_ml": MetricLimit(
            minimum=min_volume_ml,
            maximum=max_volume_ml,
            message=f"its {foreground_type} fills an unusual {{:.0f}} ml",
            advice="Check its mask in the picture, and the voxel size in its header",
        ),
        "cut_off": MetricLimit(
            minimum=0,
            maximum=MAX_CUT_OFF_FRACTIONS[foreground_type],
            message=f"the cube cuts off about {{:.0%}} of the {foreground_type}",
            advice="Raise `size` or `spacing`",
        ),
    }
