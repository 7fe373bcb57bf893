"""Maps in a whole study of synthetic heads, whose illness darkens the white matter near (±32, −15, 32) mm."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec

from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.studies import SmallStudy, read_result_table
from tests.support import save_nifti


def create_study_with_atlas(directory, encoder):
    labels = np.zeros((40, 40, 40), np.int16)
    labels[:20, :, 22:] = 1
    labels[20:, :, 22:] = 2
    labels[:, :, :16] = 7
    save_nifti(directory / "atlas.nii.gz", labels, from_matvec(5 * np.eye(3), [-97.5] * 3))
    (directory / "atlas.tsv").write_text("index\tname\n0\tair\n1\tupper left\n2\tupper right\n7\tlower\n")

    study = SmallStudy(directory, encoder, subject_count=0)
    study.tables = {}
    study.settings |= {
        "cohorts": {"main": {"synthetic": 18}},
        "tasks": {"group": {"cohort": "main", "target": "group", "kind": "classification", "positive": "patient"}},
        "levels": ["P5"],
        "methods": {"voxels": {}, "tissue": {}},
        "preprocessing": {"size": 48, "spacing": 4},
        "report": {"atlas": {"image": "atlas.nii.gz", "names": "atlas.tsv"}},
    }
    return study


def test_peak_is_at_the_planted_effect_and_a_map_is_removed_with_its_model(tmp_path, tiny_dinov3):
    study = create_study_with_atlas(tmp_path, tiny_dinov3)
    study.run_snakemake("all")
    peak = read_result_table(tmp_path, paths.get_report_table_path("peaks")).iloc[0]
    assert np.linalg.norm([abs(peak.x) - 32, peak.y + 15, peak.z - 32]) < 15
    assert peak.value < 0
    assert peak.region == ("upper left" if peak.x < 0 else "upper right")

    regions = read_result_table(tmp_path, paths.get_report_table_path("regions"))
    assert len(regions) == 3
    assert regions.region.iloc[-1] == "lower"
    assert regions.share_passing.iloc[-1] == 0
    assert peak.covers.startswith(peak.region)

    assert peak.covers in (tmp_path / paths.INDEX_PATH).read_text()
    assert (tmp_path / paths.FIGURES_DIRECTORY / "group-map-1.nii.gz").is_file()

    # The method that was not recommended is mapped only on request.
    other_method = "tissue" if peak.method == "voxels" else "voxels"
    map_path = paths.list_map_paths("group", other_method, "P5")[0]
    assert not (tmp_path / map_path).exists()
    assert list(study.run_and_list_computed(str(map_path))) == [f"map/group.{other_method}.P5"]
    assert nib.load(tmp_path / map_path).get_fdata().min() < 0

    del study.settings["methods"][other_method]
    study.run_snakemake(str(paths.QC_PATH), "--forcerun", "summarise_qc")
    assert not (tmp_path / map_path).exists()


def test_probabilistic_atlas_is_rejected_before_the_run(tmp_path, tiny_dinov3):
    study = create_study_with_atlas(tmp_path, tiny_dinov3)
    save_nifti(tmp_path / "atlas.nii.gz", np.full((4, 4, 4), 0.5))
    with pytest.raises(UserError, match="whole numbers"):
        study.resolve_plan()
