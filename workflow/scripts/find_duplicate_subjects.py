"""Check that no two subjects are the same person."""

from brainsweep.execution.jobs.preprocessing import FindDuplicateSubjects
from brainsweep.execution.stages.duplicates import find_duplicate_subjects


def main(job: FindDuplicateSubjects) -> None:
    """Run the job."""
    find_duplicate_subjects(job)
