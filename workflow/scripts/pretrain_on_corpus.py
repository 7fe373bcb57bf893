"""Pretrain a 3D encoder on a corpus."""

from brainsweep.execution.jobs.fitting import PretrainOnCorpus
from brainsweep.execution.stages.pretraining import pretrain_on_corpus


def main(job: PretrainOnCorpus) -> None:
    """Run the job."""
    pretrain_on_corpus(job)
