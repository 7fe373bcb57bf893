"""Write the page of preprocessing quality and cost."""

from brainsweep.execution.jobs.reports import WriteCostPage
from brainsweep.execution.stages.report import write_cost_page


def main(job: WriteCostPage) -> None:
    """Run the job."""
    write_cost_page(job)
