"""Tests of the clock that measures the cost of each scan."""

from unittest.mock import Mock

import pytest

from brainsweep.utils.timing import SharedClock


def test_shared_clock_divides_time_among_concurrent_scans():
    time_source = Mock(return_value=0.0)
    clock = SharedClock(time_source)
    with clock.track_scan():
        first_scan_start = clock.read_seconds()
        time_source.return_value += 2
        with clock.track_scan():
            second_scan_start = clock.read_seconds()
            time_source.return_value += 6
            assert clock.read_seconds() - second_scan_start == 3
        time_source.return_value += 1
        assert clock.read_seconds() - first_scan_start == pytest.approx(2 + 3 + 1)
