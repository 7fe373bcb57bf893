"""A five-fold MVR study that is built directly on stock libraries, as the baseline for brainsweep's speed.

Usage: `python -m benchmarks.plain_study TABLE`, where the table has the columns `image` and `value`.
"""

import sys
from pathlib import Path

import ants
import numpy as np
import torch
from huggingface_hub import snapshot_download
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.plain_encoder import PlainEncoder
from benchmarks.plain_mvr import PlainMVR
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.steps.antspy import convert_to_ants
from brainsweep.preprocess.steps.stock_tools import extract_brain
from brainsweep.preprocess.template import load_template
from brainsweep.utils import hardware
from brainsweep.utils.files import read_tsv

FOLD_COUNT = 5
IMAGE_SIZE = 224


def preprocess_with_stock_tools(scan_path, transform="AffineFast", volume_size=192):
    """Preprocess a scan as level P7 does, with ANTs and deepbet, and return a cubic volume of 1 mm voxels."""
    image = read_scan(scan_path).image.reorient()
    corrected_voxels = ants.n4_bias_field_correction(convert_to_ants(image)).numpy()
    brain = image.with_data(hardware.to_tensor(corrected_voxels) * extract_brain(image))

    template = load_template()
    fixed_image = template.create_grid((volume_size,) * 3, 1.0).resample(template.image)
    registration = ants.registration(convert_to_ants(fixed_image), convert_to_ants(brain), transform)
    voxels = registration["warpedmovout"].numpy()

    is_brain = voxels > 0
    intensities = voxels[is_brain].clip(*np.percentile(voxels[is_brain], [0.5, 99.5]))
    z_scores = (intensities - intensities.mean()) / intensities.std()
    volume = np.full_like(voxels, z_scores.min() - 0.1)
    volume[is_brain] = z_scores
    return volume


def run_study(table_path):
    """Preprocess the table's scans, and print each fold's predictions of `value`."""
    rows = read_tsv(table_path)
    volumes = [preprocess_with_stock_tools(Path(row["image"])) for row in rows]
    targets = np.array([float(row["value"]) for row in rows])
    weights_directory = snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "*.safetensors"])
    encoder = PlainEncoder(weights_directory, IMAGE_SIZE, hardware.get_device())

    for fold in range(FOLD_COUNT):
        is_training = np.arange(len(rows)) % FOLD_COUNT != fold
        mvr = PlainMVR(dtype=np.float32).fit([volumes[index] for index in np.flatnonzero(is_training)])
        features = np.stack([encoder.encode(hardware.to_tensor(mvr.transform([volume]))).ravel() for volume in volumes])
        probe = make_pipeline(StandardScaler(), RidgeCV(np.logspace(2, -4, 13) * features.shape[1]))
        probe.fit(features[is_training], targets[is_training])
        print(probe.predict(features[~is_training]))


if __name__ == "__main__":
    with torch.no_grad():
        run_study(Path(sys.argv[1]))
