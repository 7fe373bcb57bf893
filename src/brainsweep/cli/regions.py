"""Segment scans outside a study, and tabulate their regional volumes. This implements `brainsweep regions`."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.regions import REGION_LABELS, SEGMENTATION_VERSION, VOLUME_NAMES, WEIGHTS_SHA256
from brainsweep.preprocess.io.formats import get_scan_stem
from brainsweep.preprocess.io.output_paths import validate_output_paths
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.preprocess.regions.segmentation import segment_regions
from brainsweep.preprocess.regions.weights import fetch_weights
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.report.region_pictures import get_region_colours, render_regions
from brainsweep.utils.errors import CorruptFileError, ScanError, convert_numerical_errors, raise_scan_errors
from brainsweep.utils.files import read_json, write_atomically, write_json, write_tsv
from brainsweep.utils.hashing import compute_digest
from brainsweep.utils.process_pool import map_over_cores

PROCESS_MEMORY_MB = 4000
TABLE_NAME = "regions.tsv"
LOOKUP_TABLE_NAME = "dseg.tsv"


class OutputPaths(NamedTuple):
    """The files that are written for one scan. The sidecar is written last, so it marks the others as complete."""

    label_map: Path
    picture: Path
    sidecar: Path


class Measurement(TypedDict):
    """The content of a sidecar: the cache key of the scan and the network, the quality flags, and the volumes."""

    key: str
    flags: list[str]
    volumes_ml: dict[str, float]


def measure_regions(scan_paths: Sequence[Path], output_directory: Path, *, series: str = "") -> None:
    """Write each scan's label map and picture, and one table of volumes. Print the table's path to stdout.

    A scan whose outputs are up to date is not segmented again.

    Parameters
    ----------
    scan_paths
        The scans' files or DICOM directories.
    output_directory
        The directory to write to, which need not exist.
    series
        The series to read in each DICOM directory.

    Raises
    ------
    UserError
        If an argument is invalid or the weights are unavailable; or if any scan failed, after the table is written.
    """
    paths_by_scan = {path: _get_output_paths(path, output_directory) for path in scan_paths}
    validate_output_paths(output_directory, paths_by_scan)
    fetch_weights()

    create_row = partial(_create_row, output_directory=output_directory, series=series)
    rows = []
    for row in map_over_cores(create_row, list(paths_by_scan), process_memory_mb=PROCESS_MEMORY_MB, gpu_concurrency=1):
        rows.append(row)
        status = f"{row['qc']}: {row['reason']}" if row["reason"] else row["qc"]
        print(f"{len(rows)}/{len(paths_by_scan)} {row['image']}: {status}", file=sys.stderr)

    write_tsv(output_directory / TABLE_NAME, rows, ["image", "qc", *VOLUME_NAMES, "reason"])
    _write_lookup_table(output_directory / LOOKUP_TABLE_NAME)
    print(output_directory / TABLE_NAME)
    raise_scan_errors([str(row["reason"]) for row in rows if row["qc"] == "failed"])


def _get_output_paths(scan_path: Path, output_directory: Path) -> OutputPaths:
    """Return the paths of one scan's outputs."""
    name = f"{get_scan_stem(scan_path)}_dseg"
    return OutputPaths(*(output_directory / f"{name}{extension}" for extension in (".nii.gz", ".jpg", ".json")))


def _create_row(scan_path: Path, output_directory: Path, series: str) -> dict[str, object]:
    """Measure one scan, and return its row of the table. A scan that fails has no volumes, and leaves no file."""
    paths = _get_output_paths(scan_path, output_directory)
    source = ScanSource(scan_path, output_directory, PreprocessingSettings(), series=series)
    try:
        key = compute_digest(source.content_key, SEGMENTATION_VERSION, WEIGHTS_SHA256)
        measurement = _read_current_measurement(paths, key) or _segment_scan(source, paths, key)
    except ScanError as error:
        _remove_outputs(paths)
        reason = str(error) if str(scan_path) in str(error) else f"{scan_path}: {error}"
        return {"image": str(scan_path), "qc": "failed", "reason": reason}
    flags = measurement["flags"]
    status = "flagged" if flags else "ok"
    return {"image": str(scan_path), "qc": status, **measurement["volumes_ml"], "reason": "; ".join(flags)}


def _read_current_measurement(paths: OutputPaths, key: str) -> Measurement | None:
    """Return the content of the sidecar, if all outputs exist and were made under the cache key `key`."""
    if not all(path.exists() for path in paths):
        return None
    try:
        measurement: Measurement = read_json(paths.sidecar)
    except CorruptFileError:
        return None
    return measurement if measurement.get("key") == key else None


def _segment_scan(source: ScanSource, paths: OutputPaths, key: str) -> Measurement:
    """Segment a scan, write its outputs, and return the content of its sidecar."""
    _remove_outputs(paths)
    with convert_numerical_errors():
        state = PreprocessingState(source)
        segmentation = segment_regions(state.raw)
    write_volume(paths.label_map, segmentation.resample_labels(state.raw).reorient(state.file_orientation))
    with write_atomically(paths.picture) as temporary_path:
        temporary_path.write_bytes(render_regions(state.raw, segmentation.labels))
    measurement = Measurement(key=key, flags=state.warnings + segmentation.flags, volumes_ml=segmentation.volumes_ml)
    write_json(paths.sidecar, measurement)
    return measurement


def _remove_outputs(paths: OutputPaths) -> None:
    """Delete a scan's outputs, the sidecar first, so that an earlier run's are not taken for this one's."""
    for path in reversed(paths):
        path.unlink(missing_ok=True)


def _write_lookup_table(path: Path) -> None:
    """Write each label's value, name and colour, with the columns that BIDS specifies."""
    colours = get_region_colours()
    rows = [
        {"index": label, "name": name, "color": f"#{bytes(colours[name]).hex()}"}
        for name, label in REGION_LABELS.items()
    ]
    write_tsv(path, rows, [])
