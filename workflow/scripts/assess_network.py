"""Score each fold's trained network on its held-out subjects, or on another cohort."""

from brainsweep.execution.jobs.models import AssessNetwork
from brainsweep.execution.stages.training import assess_network


def main(job: AssessNetwork) -> None:
    """Run the job."""
    assess_network(job)
