"""Pretrain a 3D encoder on one fold's training scans."""

from brainsweep.execution.jobs.fitting import PretrainOnFold
from brainsweep.execution.stages.pretraining import pretrain_on_fold


def main(job: PretrainOnFold) -> None:
    """Run the job."""
    pretrain_on_fold(job)
