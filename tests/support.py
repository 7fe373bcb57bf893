"""Synthetic inputs that several test files use."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch
import transformers
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from brainsweep.methods.planar.normalisation import IMAGENET_NORMALISATION, PROCESSOR_CONFIG
from brainsweep.preprocess.template import load_template
from brainsweep.utils.files import write_json


def save_tiny_encoder(directory, family="DINOv3ViT", seed=0, **settings):
    """Save a small random vision transformer in the Hugging Face layout, and return `directory`."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 16}
    if family == "DINOv3ViT":
        sizes |= {"intermediate_size": 64, "num_register_tokens": 4}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    model = getattr(transformers, f"{family}Model")(config)
    with torch.no_grad():  # at their initial values, biases, norms and attention would hide mistakes
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    statistics = {"image_mean": IMAGENET_NORMALISATION.mean, "image_std": IMAGENET_NORMALISATION.std}
    write_json(Path(directory, PROCESSOR_CONFIG), statistics)
    return directory


def make_ellipsoid(seed, size=24, spot_intensity=0.0):
    """Make a cubic volume with a textured, off-centre ellipsoid, whose core is brighter by `spot_intensity`."""
    rng = np.random.default_rng(seed)
    offsets = np.indices((size,) * 3).T - size / 2 - rng.uniform(-1, 1, 3)
    radius = np.linalg.norm(offsets / (size * rng.uniform(0.3, 0.42, 3)), axis=-1).T
    texture = ndimage.gaussian_filter(rng.normal(size=(size,) * 3), 1)
    return np.where(radius < 1, 5 + 4 * texture + spot_intensity * (radius < 0.45), 0).astype(np.float32)


def save_nifti(path, voxels, affine=None, spacing=6.0):
    """Save `voxels` as NIfTI, and return `path`. By default the grid has `spacing` mm and is centred on the origin."""
    if affine is None:
        affine = from_matvec(spacing * np.eye(3), -spacing * np.array(voxels.shape[:3]) / 2)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.asarray(voxels), affine), path)
    return path


def compute_mean_displacement(first_matrix, second_matrix):
    """Compute the mean distance in mm, over the template's brain, between two template-to-scan matrices."""
    mask = load_template().mask
    points = apply_affine(mask.affine, 6 * np.argwhere(mask.data.numpy()[::6, ::6, ::6]))
    return np.linalg.norm(apply_affine(first_matrix, points) - apply_affine(second_matrix, points), axis=1).mean()
