"""Tests of which columns are sites, and of which cohorts share their sites."""

import json

import numpy as np
import pytest

from brainsweep.utils import paths
from tests.cohorts.support import (
    ROW_COUNT,
    encode_table_features,
    get_cohort_cases,
    resolve_pool,
    resolve_task,
    write_cohort,
)


@pytest.mark.parametrize(
    "column", ["assessment_centre", "site_id_l", "scanner_model", "scanner_type", "testing_site", "hospital_id"]
)
def test_site_names_are_recognised(column):
    write_cohort("a", **{column: [11025, 11026, 11027], "tumour_site": ["frontal", "temporal"]})
    assert get_cohort_cases(resolve_task({})).site_columns == [column]


def test_subject_identifier_is_not_site_unless_task_names_it():
    write_cohort("a", hospital_number=range(ROW_COUNT), clinic_no=[1, 2, 3, *[""] * 21], site=range(12))
    assert get_cohort_cases(resolve_task({})).site_columns == []
    assert get_cohort_cases(resolve_task({"confounds": "site"})).site_columns == ["site"]


@pytest.mark.parametrize(
    ("key", "method"), [("harmonise", "+harmonise"), ("adjust", "+adjust"), ("confounds", "confounds")]
)
def test_external_sites_are_unknown_unless_shared(key, method):
    write_cohort("a", site=[1, 2, 3])
    write_cohort("b", site=[1, 2, 3])
    result = resolve_task({key: "site"}, b={})
    assert not encode_table_features(result, method, "b").any()
    assert "shares_sites_with: [a]" in get_cohort_cases(result, "b").warnings[0]
    result = resolve_task({key: "site"}, b={"shares_sites_with": "a"})
    assert np.array_equal(encode_table_features(result, method, "b"), encode_table_features(result, method, "a"))


@pytest.mark.parametrize(("shared_with", "expected_count"), [([], 4), (["b"], 3)])
def test_pool_members_have_separate_sites_unless_shared(shared_with, expected_count):
    write_cohort("b", site=[1, 2])
    write_cohort("c", site=[1, 3])
    result = resolve_pool({"harmonise": "site"}, c={"shares_sites_with": shared_with})
    assert encode_table_features(result, "+harmonise").shape[1] == expected_count


def test_site_column_of_one_member_is_descriptive_column():
    write_cohort("b", site=["north"])
    write_cohort("c")
    columns = json.loads(resolve_pool({}).table_files[paths.get_columns_path("a")])
    assert columns["site"] == ["north"] * ROW_COUNT + [None] * ROW_COUNT


def test_external_cohort_shares_only_sites_of_named_member():
    write_cohort("b", site=[1, 2])
    write_cohort("c", site=[1, 3])
    write_cohort("d", site=[1, 2, 3])
    result = resolve_pool({"harmonise": "site", "external": "d"}, d={"shares_sites_with": "b"})
    external_sites = encode_table_features(result, "+harmonise", "d")
    assert np.array_equal(external_sites[:2], encode_table_features(result, "+harmonise")[:2])
    assert not external_sites[2].any()
