"""Fit each fold's probes and predict its held-out subjects, or apply them to another cohort."""

from brainsweep.execution.jobs.models import FitProbes
from brainsweep.execution.stages.probes import fit_probes


def main(job: FitProbes) -> None:
    """Run the job."""
    fit_probes(job)
