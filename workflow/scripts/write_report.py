"""Analyse the scores, and write the report's tables and page."""

from brainsweep.execution.jobs.reports import WriteReport
from brainsweep.execution.stages.report import write_report


def main(job: WriteReport) -> None:
    """Run the job."""
    write_report(job)
