"""Timings of MVR and of the 2D encoder against their plain forms, on scans at P7."""

from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.plain_encoder import PlainEncoder
from benchmarks.plain_mvr import PlainMVR
from benchmarks.timing import ComparisonRow, time_call
from brainsweep import MVR
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.methods.mvr.reduction import MvrReduction
from brainsweep.methods.planar.encoder import ImageEncoder
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils import hardware

FOLD_COUNT = 5


def measure_reduction(scans, directory):
    """Yield the time per scan of five MVR fits, each applied to every volume.

    Each fold holds out one volume. With fewer than five scans, their mirror images are added.
    """
    volumes = _preprocess_scans(tuple(scans), directory)
    volumes = [*volumes, *(volume.flip(0) for volume in volumes)][:FOLD_COUNT]
    arrays = [hardware.to_numpy(volume) for volume in volumes]

    _, plain_seconds = time_call(_cross_validate_plain_mvr, arrays)
    _, brainsweep_seconds = time_call(_cross_validate_mvr, volumes)
    actual = MVR(samples=None).fit(arrays[:1]).transform(arrays[-1:])
    expected = PlainMVR(samples=None).fit(arrays[:1]).transform(arrays[-1:])
    yield ComparisonRow(
        "MVR reduction, five folds",
        "the plain transcription",
        plain_seconds / len(volumes),
        brainsweep_seconds / len(volumes),
        f"within {np.abs(actual - expected).max():.0e}",
    )


def measure_encoding(scans, directory, model="facebook/dinov2-small", image_size=224):
    """Yield the time to encode one scan, in each precision: its 48 images on a CPU, or five folds' 240 on a GPU."""
    device = hardware.get_device()
    is_gpu = device.type == "cuda"
    volume = hardware.to_numpy(_preprocess_scans(tuple(scans), directory)[0])
    images = hardware.to_tensor(MVR().fit_transform([volume]))
    if is_gpu:
        images = images.repeat(FOLD_COUNT, 1, 1, 1, 1)
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    plain_encoder = PlainEncoder(model, image_size, device)

    default_precision = hardware.resolve_precision("auto")
    variants = [(precision, False) for precision in dict.fromkeys(["float32", default_precision])]
    if is_gpu:
        variants.append((default_precision, True))
    for precision, is_compiled in variants:
        encoder = ImageEncoder(Path(model), image_size, precision)
        if is_compiled:
            encoder.compile_layers()
        expected, plain_seconds = _time_encoding(partial(plain_encoder.encode, batch_size=encoder.batch_size), images)
        actual, brainsweep_seconds = _time_encoding(encoder.encode, images)
        relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        images_per_second = images.shape[:-2].numel() / brainsweep_seconds
        quality = f"{images_per_second:,.0f} images/s; relative error {relative_error:.0e}"
        operation = f"Encoding, {precision}, compiled" if is_compiled else f"Encoding, {precision}"
        yield ComparisonRow(operation, "transformers, eager float32", plain_seconds, brainsweep_seconds, quality)


def _cross_validate_plain_mvr(arrays):
    """Fit the plain MVR with each volume held out in turn, and apply each fit to all volumes."""
    for fold in range(FOLD_COUNT):
        PlainMVR(dtype=np.float32).fit(arrays[:fold] + arrays[fold + 1 :]).transform(arrays)


def _cross_validate_mvr(volumes):
    """Do the work of `_cross_validate_plain_mvr` as the workflow does, with one summary per volume."""
    reduction = MvrReduction(MvrSettings(), spacing=1.0)
    summaries = [reduction.summarise(volume, seed) for seed, volume in enumerate(volumes)]
    fits = [reduction.fit(partial(iter, summaries[:fold] + summaries[fold + 1 :])) for fold in range(FOLD_COUNT)]
    return [hardware.to_numpy(reduction.compute_images(volume, fits)) for volume in volumes]


def _time_encoding(encode, images):
    """Return the features of `images` and the median seconds of `encode`, after a call that compiles or allocates."""
    encode(images if images.is_cuda else images[0, 0, :4])
    repeat_count = 5 if images.is_cuda else 1
    timings = [time_call(encode, images) for _ in range(repeat_count)]
    features, _ = timings[0]
    return features, median(seconds for _, seconds in timings)


@cache
def _preprocess_scans(scans, directory):
    """Return the voxels of each scan at P7."""
    output_path = directory / "P7.nii.gz"
    volumes = []
    for index, scan in enumerate(scans):
        preprocess_scan(ScanSource(scan, directory / f"volumes{index}", PreprocessingSettings()), "P7", output_path)
        volumes.append(read_volume(output_path).data)
    return volumes
