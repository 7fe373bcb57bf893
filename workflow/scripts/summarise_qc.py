"""Write the tables of preprocessing quality and cost, and of the regional volumes."""

from brainsweep.execution.jobs.reports import SummariseQc
from brainsweep.execution.stages.regional_volumes import write_regional_volumes
from brainsweep.execution.stages.report_qc import summarise_qc


def main(job: SummariseQc) -> None:
    """Run the job."""
    summarise_qc(job)
    write_regional_volumes(job.plan)
