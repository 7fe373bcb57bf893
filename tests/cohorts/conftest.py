"""The fixtures of the planning tests."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def placeholder_images(working_directory):
    """Create the empty image files that the tables in `support` name. Planning does not open them."""
    for name in ("scan.nii", "6.nii", "7.nii"):
        Path(name).touch()
