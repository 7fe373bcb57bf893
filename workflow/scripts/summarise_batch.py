"""Extract what the label-free fits need from one batch of volumes."""

from brainsweep.execution.jobs.fitting import SummariseBatch
from brainsweep.execution.stages.fitting import summarise_batch


def main(job: SummariseBatch) -> None:
    """Run the job."""
    summarise_batch(job)
