"""The local scans that `adapt` leaves out."""

import numpy as np
import pytest

from brainsweep.inference.description import read_description
from brainsweep.inference.label_prediction import FoldAverage
from brainsweep.inference.screening import VisitMeasurement, screen_visits
from brainsweep.inference.visits import Visit
from brainsweep.utils.errors import UserError
from tests.released import RELEASED_DIRECTORY


@pytest.fixture(scope="module")
def description():
    return read_description(RELEASED_DIRECTORY / "format-3/ensemble")


def screen_five_visits(description, contrasts, distance_ratios=(1, 1, 1, 1, 1), flagged_indices=()):
    """Screen five visits. `distance_ratios` are multiples of the model's usual distances, or None for no features."""
    visits = []
    measurements = []
    for index, (contrast, distance_ratio) in enumerate(zip(contrasts, distance_ratios, strict=True)):
        average = None
        if distance_ratio:
            distances = [distance_ratio * usual_distance for usual_distance in description.usual_distances]
            average = FoldAverage(np.zeros((1, 2)), 0.5, distances)
        qc_flags = ["a flag"] if index in flagged_indices else []
        visits.append(Visit(f"scan{index}", []))
        measurements.append(VisitMeasurement(average, qc_flags, [contrast]))
    return screen_visits(description, visits, measurements)


@pytest.mark.parametrize(
    ("last_contrast", "options", "expected_reason"),
    [
        ("T2", {"distance_ratios": [1, 1, 1, 1, 3]}, "it has the contrast of a T2 scan, and the model takes T1"),
        ("CT", {"distance_ratios": [1, 1, 1, 1, None]}, "it has the contrast of a CT scan"),
        ("FLAIR", {}, "it has the contrast of a FLAIR scan, and most T1w scans that of a T1"),
        (None, {}, "its contrast could not be measured"),
        ("T1", {"distance_ratios": [1, 1, 1, 1, 3]}, "its features are unlike"),
        ("T1", {"flagged_indices": [4]}, "a flag"),
    ],
)
def test_atypical_scan_is_left_out_and_named(description, last_contrast, options, expected_reason):
    result = screen_five_visits(description, ["T1"] * 4 + [last_contrast], **options)
    assert result.indices == [0, 1, 2, 3]
    assert result.messages[-1].startswith(f"Left out scan4: {expected_reason}")


def test_scans_are_kept_if_most_contrasts_cannot_be_measured(description):
    assert screen_five_visits(description, ["T1", "T1", None, None, None]) == ([0, 1, 2, 3, 4], [])


def test_distance_and_flag_of_all_scans_leave_none_out(description):
    result = screen_five_visits(description, ["T1"] * 5, distance_ratios=[3] * 5, flagged_indices=range(5))
    assert len(result.indices) == 5
    assert result.messages[0] == "Warning: scan0 is flagged: a flag."


@pytest.mark.parametrize("contrast", ["T2", "FLAIR"])
def test_t1_model_rejects_a_table_of_another_contrast(description, contrast):
    with pytest.raises(UserError, match=f"scan0: it has the contrast of a {contrast} scan"):
        screen_five_visits(description, [contrast] * 5, distance_ratios=[2] * 5)
