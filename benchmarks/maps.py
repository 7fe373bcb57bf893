"""Check the maps on real scans.

`python -m benchmarks.maps spot ixi/scans.tsv DIRECTORY` runs a study in which half of 60 subjects get a dark ball at
one position in template space. Ten further tasks have those labels shuffled.

`python -m benchmarks.maps labels ixi/scans.tsv STUDY_DIRECTORY` maps age, sex in 48 subjects, and ten shuffles of age.
It reads the P7 volumes of a study that has that table as the cohort `ixi`, with the default preprocessing, and writes
nothing. The predictions are by ridge regression on `tissue` features. It needs the weights of the regions network.
"""

import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import yaml
from nibabel.affines import apply_affine
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold

from brainsweep import Results
from brainsweep.analysis.maps import (
    VoxelMap,
    build_map_design,
    build_maps_table,
    build_peaks_table,
    build_regions_table,
)
from brainsweep.analysis.voxel_patterns import MapInput, compute_voxel_patterns
from brainsweep.config.base import EncoderSettings, PreprocessingSettings
from brainsweep.config.methods.classical import TissueSettings
from brainsweep.config.regions import REGION_LABELS
from brainsweep.execution.stages.report_maps import create_map_space, sample_voxels
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.volume import load_volume
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.regions.segmentation import segment_regions
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.template import load_template
from brainsweep.tables.atlas import Atlas
from brainsweep.utils import hardware, paths
from brainsweep.utils.files import get_sidecar_path, read_json

SPOT_CENTRE_MM = np.array([28, -10, 34])
SPOT_RADIUS_MM = 12
SPOT_INTENSITY_RATIO = 0.5
SUBJECT_COUNT = 60
SHUFFLED_TASK_COUNT = 10
METHODS = {"tissue": {}, "mvr": {"components": 8, "tasks": ["spot"]}}
SEX_SUBJECT_COUNT = 48
FOLD_COUNT = 5
COUNT_COLUMNS = ["voxels", "clusters", "regions"]


def plant_spot(scan_path, output_path):
    """Save a copy of a scan, darkened where the spot lies once the scan is aligned to the template."""
    settings = PreprocessingSettings(size=64, spacing=3)
    preprocess_scan(ScanSource(scan_path, output_path.with_suffix(""), settings), "P5", output_path)
    sidecar_path = get_sidecar_path(output_path)
    to_template = np.array(read_json(sidecar_path)["to_template"])
    sidecar_path.unlink()

    scan = nib.load(scan_path)
    coordinates_mm = apply_affine(to_template @ scan.affine, np.moveaxis(np.indices(scan.shape), 0, -1))
    is_inside = np.linalg.norm(coordinates_mm - SPOT_CENTRE_MM, axis=-1) < SPOT_RADIUS_MM
    gains = np.where(is_inside, SPOT_INTENSITY_RATIO, 1).astype(np.float32)
    nib.save(nib.Nifti1Image(scan.get_fdata(dtype=np.float32) * gains, scan.affine), output_path)


def write_study(table_path, directory):
    """Plant the spots, and write scans.tsv and study.yaml in `directory`."""
    rng = np.random.default_rng(0)
    table = pd.read_csv(table_path, sep="\t")[["subject", "image"]][:SUBJECT_COUNT]
    table["spot"] = rng.permutation(np.arange(SUBJECT_COUNT) % 2)
    for row in table.itertuples():
        scan_path = table_path.parent / row.image
        planted_path = directory / f"{row.subject}.nii.gz"
        if row.spot and not planted_path.exists():
            plant_spot(scan_path, planted_path)
        table.loc[row.Index, "image"] = str(planted_path if row.spot else scan_path)
    for index in range(SHUFFLED_TASK_COUNT):
        table[f"shuffled{index}"] = rng.permutation(table.spot)
    table.to_csv(directory / "scans.tsv", sep="\t", index=False)

    targets = table.columns.drop(["subject", "image"])
    settings = {
        "cohorts": {"ixi": {"table": "scans.tsv"}},
        "tasks": {target: {"cohort": "ixi", "target": target, "kind": "classification"} for target in targets},
        "methods": METHODS,
        "folds": 3,
        "robustness": {"scans": 0},
        "encoder": {"model": "facebook/dinov2-small", "image_size": 112},
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


def measure_spot(table_path, directory):
    """Run the study, and print each method's distance from the spot and each map's significant voxels."""
    directory.mkdir(parents=True, exist_ok=True)
    write_study(table_path, directory)
    map_paths = [paths.list_map_paths("spot", method, "P7")[0] for method in METHODS]
    command = [Path(sys.executable).with_name("brainsweep"), "run", "study.yaml", "all", *map_paths]
    subprocess.run(command, cwd=directory, check=True)

    for method in METHODS:
        _, _, peaks_path, _ = paths.list_map_paths("spot", method, "P7")
        largest_cluster_peak = pd.read_csv(directory / peaks_path, sep="\t")[["x", "y", "z"]][:1]
        distance_mm = np.linalg.norm(largest_cluster_peak - SPOT_CENTRE_MM, axis=1)
        print(method, "mm from the spot to the peak:", distance_mm.round(1))
    print(Results(directory / "results").table("maps")[["task", "method", *COUNT_COLUMNS]].to_string())


def create_named_space():
    """Create the maps' space, with the network's regions of the default template."""
    template = load_template()
    labels = segment_regions(template.image).labels
    names = {label: name for name, label in REGION_LABELS.items()}
    return create_map_space(template, Atlas(hardware.to_numpy(labels.data), labels.affine, names))


def load_scans(table, study_directory, space):
    """Return the map's voxels and the `tissue` features of each scan in `table`, as two matrices."""
    artefacts = Artefacts(method=TissueSettings(), preprocessing=PreprocessingSettings(), encoder=EncoderSettings())
    extractor = create_extractor(artefacts)
    voxels = []
    features = []
    for subject in table.subject:
        volume = load_volume(study_directory / paths.get_volume_path("ixi", "P7", f"{subject}_T1w"), "T1w")
        voxels.append(sample_voxels(Image(volume.data, volume.affine), space))
        features.append(extractor.extract_features(volume, []).ravel())
    return np.stack(voxels), np.stack(features)


def cross_validate(features, labels):
    """Return each subject's out-of-fold prediction by ridge regression, and each subject's fold."""
    predictions = np.empty(len(labels))
    folds = np.empty(len(labels), int)
    alphas = features.var(axis=0).sum() * np.logspace(-3, 1, 5)
    for fold, (training, test) in enumerate(KFold(FOLD_COUNT, shuffle=True, random_state=0).split(features)):
        predictions[test] = RidgeCV(alphas).fit(features[training], labels[training]).predict(features[test])
        folds[test] = fold
    return predictions, folds


def compute_map(name, space, voxels, predictions, labels, folds):
    """Compute the map of unrelated subjects from one site, as a study does."""
    design = build_map_design(folds.tolist(), [0] * len(labels), range(len(labels)), [], [], seed=0)
    map_input = MapInput(lambda: voxels, predictions, labels)
    [pattern] = compute_voxel_patterns([map_input], space, design.confounds, design.permutations)
    return VoxelMap({"task": name}, pattern, space, design.description)


def print_map(voxel_map):
    """Print a map's counts, its largest clusters and its significant regions."""
    print(build_maps_table([voxel_map]).to_string(index=False))
    print(build_peaks_table(voxel_map).head(8).round(3).to_string(index=False))
    print(build_regions_table(voxel_map).query("passes").round(3).to_string(index=False))


def measure_labels(table_path, study_directory):
    """Print the maps of age and of sex, and what passes when the ages are shuffled."""
    table = pd.read_csv(table_path, sep="\t")
    space = create_named_space()
    voxels, features = load_scans(table, study_directory, space)

    ages = table.age.to_numpy()
    predictions, folds = cross_validate(features, ages)
    print(f"age: mean absolute error {np.abs(predictions - ages).mean():.1f}")
    print_map(compute_map("age", space, voxels, predictions, ages, folds))

    is_male = (table.sex == "M").to_numpy(float)[:SEX_SUBJECT_COUNT]
    predictions, folds = cross_validate(features[:SEX_SUBJECT_COUNT], is_male)
    print(f"sex: AUROC {roc_auc_score(is_male, predictions):.3f}")
    print_map(compute_map("sex", space, voxels[:SEX_SUBJECT_COUNT], predictions, is_male, folds))

    shuffled_maps = []
    for seed in range(SHUFFLED_TASK_COUNT):
        labels = np.random.default_rng(seed).permutation(ages)
        predictions, folds = cross_validate(features, labels)
        shuffled_maps.append(compute_map(f"shuffled {seed}", space, voxels, predictions, labels, folds))
        # The worst case: a prediction that equals the labels passes the second test, so only the first protects.
        shuffled_maps.append(compute_map(f"shuffled {seed}, perfect prediction", space, voxels, labels, labels, folds))
    print(build_maps_table(shuffled_maps)[["task", *COUNT_COLUMNS]].to_string(index=False))


if __name__ == "__main__":
    measure = {"spot": measure_spot, "labels": measure_labels}[sys.argv[1]]
    measure(*(Path(argument).absolute() for argument in sys.argv[2:]))
