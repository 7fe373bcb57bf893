"""Write the map of the voxels that covary with a model's prediction."""

from brainsweep.execution.jobs.reports import WriteMap
from brainsweep.execution.stages.report_maps import write_map


def main(job: WriteMap) -> None:
    """Run the job."""
    write_map(job)
