"""Train one fold's network on the labels."""

from brainsweep.execution.jobs.models import TrainNetwork
from brainsweep.execution.stages.training import train_network


def main(job: TrainNetwork) -> None:
    """Run the job."""
    train_network(job)
