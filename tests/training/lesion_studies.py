"""A small segmentation study, in which each ellipsoid has one bright spherical lesion."""

import nibabel as nib
import numpy as np

from tests.studies import TINY_NETWORK, SmallStudy
from tests.support import make_ellipsoid, save_nifti

PERMUTED_ORIENTATION = np.array([[2, -1], [0, 1], [1, -1]])
DECODER_SETTINGS = {"crop": 16, "channels": 16, "epochs": 12, "learning_rate": 1e-2}


def make_lesion_mask(seed):
    """Make a boolean volume of 24³ voxels, with a sphere near its centre."""
    centre = np.random.default_rng(seed).uniform(9, 15, 3)
    return np.linalg.norm(np.indices((24,) * 3).T - centre, axis=-1).T < 3.5


def create_lesion_study(directory, subject_count=20):
    """Create a study with the segmentation task `spot`. Every third scan has another voxel order than its mask."""
    study = SmallStudy(directory, "unused/model", subject_count)
    for seed, row in enumerate(study.tables["main"]):
        lesion_mask = make_lesion_mask(seed)
        scan_path = save_nifti(directory / row["image"], make_ellipsoid(seed) + 6 * lesion_mask)
        if seed % 3 == 0:
            nib.save(nib.load(scan_path).as_reoriented(PERMUTED_ORIENTATION), scan_path)
        row["mask"] = save_nifti(directory / f"{seed}-mask.nii.gz", 255 * lesion_mask.astype("u1")).name
    task = {"cohort": "main", "target": "mask", "kind": "segmentation", "decoder": DECODER_SETTINGS}
    study.settings["tasks"] = {"spot": task}
    study.settings["methods"] = {"scratch": TINY_NETWORK}
    return study
