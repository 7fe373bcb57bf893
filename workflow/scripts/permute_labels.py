"""Refit the probes on permuted labels."""

from brainsweep.execution.jobs.models import PermuteLabels
from brainsweep.execution.stages.permutations import permute_labels


def main(job: PermuteLabels) -> None:
    """Run the job."""
    permute_labels(job)
