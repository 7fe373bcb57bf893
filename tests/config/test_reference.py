"""Tests of the generated reference page."""

from pathlib import Path

from brainsweep.config.reference import generate_reference

REFERENCE_PATH = Path(__file__).parents[2] / "docs/reference.md"


def test_reference_page_matches_settings_classes():
    fix = "Run: python -m brainsweep.config.reference > docs/reference.md"
    assert generate_reference() in REFERENCE_PATH.read_text(), fix
