"""Check that every scan was preprocessed, and that no two are copies."""

from brainsweep.execution.jobs.preprocessing import ValidateScans
from brainsweep.execution.stages.scan_validation import validate_scans


def main(job: ValidateScans) -> None:
    """Run the job."""
    validate_scans(job)
