"""Tests of path templates that are filled from a table."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, resolve_table, save_blank_scans


def resolve_cohort(template, subject_count):
    """Resolve a cohort whose subjects are numbered from 0, and whose scans `template` names."""
    text = "subject,age\n" + "".join(f"{subject},{20 + subject}\n" for subject in range(subject_count))
    planning_result = resolve_table(text, {"images": {"T1w": template}}, tasks={"age": AGE_TASK})
    return planning_result.plan.cohorts["a"]


def test_wildcard_does_not_extend_subject_number():
    for subject in [*range(3, 12), 20]:
        Path(f"{subject}_T1.nii").touch()
    cohort = resolve_cohort("{subject}*T1.nii", subject_count=12)
    assert cohort.exclusions == {"no T1w file": ["0", "1", "2"]}


@pytest.mark.parametrize(
    ("template", "path_format"),
    [
        ("raw/{subject}_*.nii", "raw/{}_T1.nii"),
        ("raw/*_{subject}_*.nii", "raw/x_{}_T1.nii"),
        ("raw/*/{subject}.nii", "raw/day{0}/{0}.nii"),
        ("raw/{subject}/[[]*].nii", "raw/{}/[[]a].nii"),
    ],
)
def test_each_directory_is_listed_once_for_all_rows(template, path_format):
    subject_count = 200
    expected_paths = [path_format.format(subject) for subject in range(subject_count)]
    for path in map(Path, expected_paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    with patch.object(os, "scandir", wraps=os.scandir) as scandir:
        cohort = resolve_cohort(template, subject_count)

    assert [cohort.scans[f"{subject}_T1w"].image for subject in range(subject_count)] == expected_paths
    listed_directories = [call.args[0] for call in scandir.call_args_list]
    assert listed_directories
    assert len(listed_directories) == len(set(listed_directories))


def test_two_matches_for_one_row_raise_error_that_names_both():
    save_blank_scans("000_a.nii", "000_b.nii")
    with pytest.raises(UserError, match=re.escape("000_a.nii, 000_b.nii. Narrow the path")):
        resolve_table(cohort={"images": {"T1w": "{subject}_*.nii"}})
