"""Generate the heads and the table of a synthetic cohort."""

from brainsweep.execution.jobs.preprocessing import SynthesiseCohort
from brainsweep.execution.stages.synthesis import synthesise_cohort


def main(job: SynthesiseCohort) -> None:
    """Run the job."""
    synthesise_cohort(job)
