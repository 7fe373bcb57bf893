"""Tests of inferring the order of two visits from their session names."""

import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, VISITS_TABLE, resolve_table


def resolve_visits(earlier, later):
    """Resolve a task, which uses the first visit, in a cohort whose two sessions have these names."""
    text = VISITS_TABLE.replace("v2", earlier).replace("v10", later)
    return resolve_table(text, tasks={"age": AGE_TASK}).plan.tasks["age"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("pre", "post"),
        ("ses-bl", "ses-2y"),
        ("2019-12-31", "2020-01-02"),
        ("70.25", "70.5"),
        ("-30", "-5"),
        ("", "FU1"),
        ("20-Jan-2019", "05-Jan-2020"),
        ("31JAN2020", "02JAN2021"),
        ("Jan-31-2020", "Jan-02-2021"),
        ("ses-20Dec2019", "ses-10Jan2020"),
        ("March 2020", "April 2020"),
        ("20191231", "20200102"),
        ("ses-20191231", "ses-20200102"),
        ("2019_12", "2020_01"),
        ("2019-12-31T16:30", "2020-01-02T09:00"),
        ("V1_2019-12-31", "V2_2020-01-02"),
        ("scan2019-12-31", "scan2020-01-02"),
        ("d1129", "d1205"),
        ("m06", "m60"),
        ("0.5y", "1.0y"),
        ("9", "10"),
        ("01/20", "03/21"),
    ],
)
def test_task_selects_earlier_visit(earlier, later):
    task_plan = resolve_visits(earlier, later)
    assert {case.session for case in task_plan.cohorts["a"].cases} == {earlier}


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("before", "after"),
        ("31/12/2019", "02/01/2020"),
        ("11/2019", "03/2020"),
        ("", "v1"),
        ("31JAN20", "02JAN21"),
        ("31012020", "02032021"),
        ("ses-31012020", "ses-02032021"),
        ("31012020", "2032021"),
        ("310120", "020321"),
        ("1220", "0321"),
        ("122020", "032021"),
        ("31_01_2020", "02_03_2021"),
        ("12/20", "03/21"),
        ("12.20", "03.21"),
        ("12.2020", "03.2021"),
        ("31.01.2020", "02.03.2021"),
        ("12/99", "01/00"),
        ("Jan99", "Jan01"),
        ("991231", "000102"),
        ("d31m01y2020", "d02m03y2021"),
        ("1.25y", "1.5y"),
        ("-30d", "-5d"),
        ("screen", "bl"),
        ("31_01_2020_10_00", "02_03_2021_09_00"),
    ],
)
def test_visits_in_uncertain_order_are_rejected(earlier, later):
    with pytest.raises(UserError, match="which came first"):
        resolve_visits(earlier, later)
