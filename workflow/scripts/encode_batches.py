"""Compute a method's features for one group of batches."""

from brainsweep.execution.jobs.encoding import EncodeBatches
from brainsweep.execution.stages.encoding import encode_batches


def main(job: EncodeBatches) -> None:
    """Run the job."""
    encode_batches(job)
