"""Fetch the 2D encoder's weights, and record their revision."""

from brainsweep.execution.jobs.fitting import FetchEncoderWeights
from brainsweep.execution.stages.weights import record_encoder_weights


def main(job: FetchEncoderWeights) -> None:
    """Run the job."""
    record_encoder_weights(job)
