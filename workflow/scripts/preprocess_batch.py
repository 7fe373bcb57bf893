"""Preprocess one batch of scans at one level."""

from brainsweep.execution.jobs.preprocessing import PreprocessBatch
from brainsweep.execution.stages.preprocessing import preprocess_batch


def main(job: PreprocessBatch) -> None:
    """Run the job."""
    preprocess_batch(job)
