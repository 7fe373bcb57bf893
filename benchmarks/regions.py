"""Compare the regions network, as brainsweep evaluates it, with the same network on the whole cube.

`python -m benchmarks --only regions SCAN...` measures its speed and its agreement.
`python -m benchmarks.regions calibrate SCAN...` rewrites its calibration; then raise `SEGMENTATION_VERSION`.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.timing import ComparisonRow
from brainsweep.config.regions import REGION_LABELS, SUBCORTICAL_GREY_MATTER
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.regions.feature_map import FeatureMap
from brainsweep.preprocess.regions.network import CALIBRATION_PATH, NORM_EPSILON
from brainsweep.preprocess.regions.segmentation import (
    convert_classes_to_labels,
    load_network,
    prepare_input,
    remove_islands,
    segment_regions,
)
from brainsweep.utils import hardware
from brainsweep.utils.process_pool import map_over_cores

WHOLE_CUBE_MEMORY_MB = 5000


@torch.no_grad()
def run_whole_cube(network, cube):
    """Run the network as its authors define it. Return each voxel's class, and each layer's mean and deviation.

    The norms work in place, a plane at a time, which is quicker than torch's `instance_norm` and needs less memory.
    """
    values = cube[None, None]
    statistics = []
    for layer in network.layers:
        values = F.conv3d(values, layer.kernel, padding=layer.dilation, dilation=layer.dilation)
        values = values.contiguous(memory_format=torch.channels_last_3d)
        planes = values[0].movedim(0, -1)
        mean = sum(plane.sum(0).double().sum(0) for plane in planes) / cube.numel()
        variance = sum(plane.square().sum(0).double().sum(0) for plane in planes) / cube.numel() - mean**2
        statistics.append((mean, variance.sqrt()))
        gain = (layer.scale / (variance + NORM_EPSILON).sqrt()).float()
        offset = (layer.shift - mean * gain).float()
        for plane in planes:
            plane.copy_(F.gelu(torch.addcmul(offset, plane, gain), approximate="tanh"))
    return torch.stack([network.classify_voxels(plane).byte() for plane in planes]), statistics


def compare_labels(actual, expected):
    """Return each region's Dice coefficient, and the relative error of its volume, by name."""
    dice = {}
    volume_errors = {}
    bin_count = max(REGION_LABELS.values()) + 1
    actual_counts = torch.bincount(actual.flatten(), minlength=bin_count)
    expected_counts = torch.bincount(expected.flatten(), minlength=bin_count)
    shared_counts = torch.bincount(actual[actual == expected], minlength=bin_count)
    for name, label in REGION_LABELS.items():
        dice[name] = float(2 * shared_counts[label] / (actual_counts[label] + expected_counts[label]))
        volume_errors[name] = float(actual_counts[label] / expected_counts[label] - 1)
    return dice, volume_errors


def measure_regions(scan_paths, directory):
    """Time both on each scan, in CPU seconds. Ours includes its brain mask, its resampling and its quality checks."""
    network = load_network()
    for path in scan_paths:
        scan = read_scan(path).image
        hardware.reset_peak_memory()
        start = time.process_time()
        actual = segment_regions(scan).labels.data
        seconds = time.process_time() - start
        peak_memory_mb = hardware.get_peak_memory_mb()

        cube = prepare_input(scan.reorient()).cube
        start = time.process_time()
        classes, _ = run_whole_cube(network, cube.data)
        whole_cube_seconds = time.process_time() - start

        dice, volume_errors = compare_labels(actual, convert_classes_to_labels(remove_islands(classes)))
        worst_name = max(SUBCORTICAL_GREY_MATTER, key=lambda name: abs(volume_errors[name]))
        quality = (
            f"{path.name}: Dice {np.mean(list(dice.values())):.3f} (lowest {min(dice.values()):.2f}); subcortical "
            f"volumes within {abs(volume_errors[worst_name]):.1%} ({worst_name}); {peak_memory_mb:.0f} MB"
        )
        yield ComparisonRow("Regions", "the whole cube", whole_cube_seconds, seconds, quality)


@torch.no_grad()
def measure_calibration(scan_path):
    """Measure the bias of each layer's estimated statistics, while every layer is normalised with the true ones."""
    network = load_network()
    cube, layout, _ = prepare_input(read_scan(scan_path).image.reorient())
    _, statistics = run_whole_cube(network, cube.data)
    features = FeatureMap(cube.data, layout, max(layer.dilation for layer in network.layers))
    rows = []
    for layer, (mean, deviation) in zip(network.layers, statistics, strict=True):
        uncalibrated_layer = layer._replace(calibration=torch.zeros(2, 1))
        moments = features.convolve(layer.kernel, layer.dilation)
        estimated_mean, estimated_deviation = uncalibrated_layer.estimate_statistics(moments)
        rows += [(mean - estimated_mean) / estimated_deviation, (deviation / estimated_deviation).log()]
        features.activate(layer.build_activation(mean, deviation))
    return hardware.to_numpy(torch.stack(rows))


def write_calibration(scan_paths):
    """Write the mean calibration of the scans into the package."""
    calibrations = list(map_over_cores(measure_calibration, scan_paths, process_memory_mb=WHOLE_CUBE_MEMORY_MB))
    header = "Written by benchmarks/regions.py. Two rows for each layer, and a column for each channel: see network.py."
    np.savetxt(CALIBRATION_PATH, np.mean(calibrations, axis=0), fmt="%.3f", delimiter="\t", header=header)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regions", description=__doc__)
    parser.add_argument("action", choices=["calibrate"])
    parser.add_argument("scans", nargs="+", type=Path, help="raw T1 scans, with and without a skull")
    hardware.configure_process(None)
    write_calibration(parser.parse_args().scans)
