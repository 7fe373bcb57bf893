"""Fixtures for the tests of tables."""

import pytest


@pytest.fixture(autouse=True)
def empty_scan_files(working_directory):
    """Create the files that the example tables name, in a temporary working directory."""
    for name in ("scan.nii", "6.nii", "7.nii"):
        (working_directory / name).touch()
