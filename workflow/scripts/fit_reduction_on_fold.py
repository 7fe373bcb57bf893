"""Fit a method's reduction on one fold's training scans."""

from brainsweep.execution.jobs.fitting import FitReductionOnFold
from brainsweep.execution.stages.fitting import fit_reduction_on_fold


def main(job: FitReductionOnFold) -> None:
    """Run the job."""
    fit_reduction_on_fold(job)
