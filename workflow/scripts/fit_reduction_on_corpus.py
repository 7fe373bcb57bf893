"""Fit a method's reduction on a corpus."""

from brainsweep.execution.jobs.fitting import FitReductionOnCorpus
from brainsweep.execution.stages.fitting import fit_reduction_on_corpus


def main(job: FitReductionOnCorpus) -> None:
    """Run the job."""
    fit_reduction_on_corpus(job)
