"""Preprocess one scan at one level."""

from brainsweep.execution.jobs.preprocessing import PreprocessScan
from brainsweep.execution.stages.preprocessing import preprocess_scan


def main(job: PreprocessScan) -> None:
    """Run the job."""
    preprocess_scan(job)
