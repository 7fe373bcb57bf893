"""Segment the T1 scans of one batch into anatomical regions."""

from brainsweep.execution.jobs.preprocessing import SegmentBatch
from brainsweep.execution.stages.preprocessing import preprocess_batch


def main(job: SegmentBatch) -> None:
    """Run the job."""
    preprocess_batch(job)
