"""Generating the scans and the table of a synthetic cohort."""

from pathlib import Path

from brainsweep.cohorts.source_tables import build_synthetic_table
from brainsweep.execution.jobs.preprocessing import SynthesiseCohort
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.phantom import add_lesions, make_head
from brainsweep.utils.files import write_tsv
from brainsweep.utils.hashing import derive_seed
from brainsweep.utils.timing import track_progress


def synthesise_cohort(job: SynthesiseCohort) -> None:
    """Write a synthetic head for each subject, a lesion mask if the cohort has lesions, and then the cohort's table."""
    table = build_synthetic_table(job.cohort, job.study.cohorts[job.cohort])
    output_directory = table.path.parent
    # The written table names each image relative to its own directory.
    rows = [row.cells | {"image": Path(row.cells["image"]).name} for row in table.rows]
    for row in track_progress(rows, len(rows), f"{job.cohort} synthetic heads"):
        seed = derive_seed(job.cohort, row["subject"])
        head, template_to_scan = make_head(float(row["age"]), row["group"] == "patient", seed)
        if "lesion" in row:
            head, lesion_mask = add_lesions(head, template_to_scan, seed)
            write_volume(output_directory / row["lesion"], lesion_mask.with_data(lesion_mask.data.byte()))
        write_volume(output_directory / row["image"], head, description="synthetic head made by brainsweep")
    write_tsv(job.get_output_path(), rows, [])
