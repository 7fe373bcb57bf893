"""Add synthetic lesions to a study's scans: `python -m benchmarks.lesions TABLE SIDECARS OUT`.

SIDECARS is the directory of the same scans' P7 volumes, whose alignments give the position of each brain.
"""

import sys
from pathlib import Path

import numpy as np

from brainsweep.preprocess.io.volumes import read_scan, write_volume
from brainsweep.preprocess.phantom import add_lesions
from brainsweep.utils.files import read_json, read_tsv, write_tsv
from brainsweep.utils.hashing import derive_seed


def write_lesion_cohort(table_path: Path, sidecar_directory: Path, output_directory: Path) -> None:
    """Write each scan of the table with lesions, its lesion mask, and a scans.tsv that lists them."""
    output_rows = []
    for row in read_tsv(table_path):
        subject = row["subject"]
        template_to_scan = np.linalg.inv(read_json(sidecar_directory / f"{subject}_T1w.json")["to_template"])
        healthy_scan = read_scan(table_path.parent / row["image"]).image
        scan, mask = add_lesions(healthy_scan, template_to_scan, derive_seed(subject))
        output_row = {"subject": subject, "image": f"{subject}.nii.gz", "lesion": f"{subject}_lesion.nii.gz"}
        write_volume(output_directory / output_row["image"], scan)
        write_volume(output_directory / output_row["lesion"], mask.with_data(mask.data.byte()))
        output_rows.append(output_row)
    write_tsv(output_directory / "scans.tsv", output_rows, [])


if __name__ == "__main__":
    write_lesion_cohort(*map(Path, sys.argv[1:]))
