"""Preprocess scans outside a study, with a process for each core. This implements `brainsweep preprocess`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from brainsweep.config.base import PreprocessingSettings, format_validation_error
from brainsweep.config.levels import LEVELS
from brainsweep.preprocess.io.formats import get_scan_stem
from brainsweep.preprocess.io.output_paths import validate_output_paths
from brainsweep.preprocess.io.volumes import read_image, remove_volume
from brainsweep.preprocess.masks import write_label_map
from brainsweep.preprocess.offload import can_offload, start_brain_server
from brainsweep.preprocess.pipeline import preload_level, preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.utils.errors import ScanError, UserError, raise_scan_errors
from brainsweep.utils.process_pool import map_over_cores
from brainsweep.utils.text import format_truncated_list

PROCESS_MEMORY_MB = 2000
MASK_SUFFIX = "_mask"


@dataclass(frozen=True)
class PreprocessingRequest:
    """The validated arguments of `brainsweep preprocess`.

    Attributes
    ----------
    mask_by_scan
        The path of each scan, with that of its mask or None.
    levels
        The levels to write.
    output_directory
        The directory for the volumes, their sidecars and their masks.
    settings
        The preprocessing settings.
    """

    mask_by_scan: dict[Path, Path | None]
    levels: list[str]
    output_directory: Path
    settings: PreprocessingSettings

    @classmethod
    def from_arguments(
        cls,
        scans: Sequence[Path],
        masks: Sequence[Path],
        levels: Sequence[str],
        output_directory: Path,
        options: Mapping[str, object],
    ) -> PreprocessingRequest:
        """Validate the command's arguments, and create the request.

        Parameters
        ----------
        scans
            The scans' files or DICOM directories.
        masks
            One mask for each scan, or none at all.
        levels
            Level names or "all", in any case. An item may hold several, separated by commas.
        output_directory
            The directory to write to, which need not exist.
        options
            The fields of `PreprocessingSettings` that the user set. None stands for the default.

        Returns
        -------
        PreprocessingRequest
            The request.

        Raises
        ------
        UserError
            If an argument is invalid, or an output would overwrite an input or another output.
        """
        selected_levels = parse_levels(levels)
        if masks and len(masks) != len(scans):
            raise UserError(f"There are {len(scans)} scans and {len(masks)} masks. Give one --mask for each scan.")
        request = cls(dict(zip_longest(scans, masks)), selected_levels, output_directory, parse_settings(options))
        request._validate_paths()
        return request

    def get_output_path(self, scan_path: Path, level: str, suffix: str = "") -> Path:
        """Return the path of a scan's volume at `level`, or with `MASK_SUFFIX`, that of its mask."""
        return self.output_directory / f"{get_scan_stem(scan_path)}_{level}{suffix}.nii.gz"

    def run(self, *, same_visit: bool, series: str = "") -> None:
        """Preprocess every scan at every level. Print the volumes' paths to stdout, and the progress to stderr.

        Existing outputs are replaced. The caller must not have computed with torch yet, since neither its threads nor
        CUDA survive a fork. If workers are forked, this process is left with one thread and no visible GPU.

        Parameters
        ----------
        same_visit
            Whether the scans are one visit's modalities. The first is then the anchor, from which the others take
            their brain mask and their alignment.
        series
            The series to read in each DICOM directory.

        Raises
        ------
        UserError
            If any scan failed, after all the others have been written.
        """
        with TemporaryDirectory(prefix="brainsweep-") as temporary_directory:
            sources: list[ScanSource] = []
            for index, scan_path in enumerate(self.mask_by_scan):
                anchor = sources[0] if same_visit and sources else None
                cache_directory = Path(temporary_directory, str(index))
                sources.append(ScanSource(scan_path, cache_directory, self.settings, anchor, series))
            preprocess_sources(sources, self.levels, self._write_level)

    def _write_level(self, source: ScanSource, level: str) -> dict[str, Any]:
        """Write a scan's volume at `level`, and any mask. Print the volume's path, and return the sidecar.

        If this call fails, the scan has no output at `level`.
        """
        volume_path = self.get_output_path(source.path, level)
        output_mask_path = self.get_output_path(source.path, level, MASK_SUFFIX)
        # After a failure, the outputs of an earlier run would be mistaken for those of this one.
        remove_volume(volume_path)
        remove_volume(output_mask_path)

        sidecar = preprocess_scan(source, level, volume_path)
        mask_path = self.mask_by_scan[source.path]
        if mask_path is not None:
            try:
                write_label_map(source, level, read_image(mask_path).image, output_mask_path)
            except BaseException:
                remove_volume(volume_path)
                raise
        print(f"{volume_path}\n", end="", flush=True)  # in one write, since several processes print
        return sidecar

    def _validate_paths(self) -> None:
        """Raise a UserError if an input is missing, two scans have the same output name, or an output is an input."""
        suffixes = ("", MASK_SUFFIX)
        output_paths_by_scan = {
            scan_path: [self.get_output_path(scan_path, *arguments) for arguments in product(self.levels, suffixes)]
            for scan_path in self.mask_by_scan
        }
        other_input_paths = [path for path in (*self.mask_by_scan.values(), self.settings.template) if path]
        validate_output_paths(self.output_directory, output_paths_by_scan, other_input_paths)


def preprocess_sources(
    sources: Sequence[ScanSource], levels: Sequence[str], write_level: Callable[[ScanSource, str], dict[str, Any]]
) -> None:
    """Write every scan at every level, with a process for each core, and print the progress to stderr.

    The caller must not have computed with torch yet (see `map_over_cores`). If `can_offload` allows it, a server
    process runs the brain extraction networks on the first GPU.

    Parameters
    ----------
    sources
        The scans, of which there is at least one. All have the same settings.
    levels
        The levels to write.
    write_level
        Writes the outputs of one scan at one level, and returns the result of `preprocess_scan`. If it raises
        `ScanError`, the other levels and scans continue.

    Raises
    ------
    UserError
        If any scan failed, after all the others have been written.
    """
    settings = sources[0].settings

    def process_scan(index: int) -> list[str]:
        source = sources[index]
        scan_errors = []
        for level in levels:
            try:
                status = _format_status(write_level(source, level))
            except ScanError as error:
                scan_errors.append(str(error))
                status = "failed"
            # In one write, since several processes print.
            print(f"{index + 1}/{len(sources)} {source.path} {level}: {status}\n", end="", file=sys.stderr)
        return scan_errors

    def preload_levels() -> None:
        for level in levels:
            preload_level(level, settings)

    errors_by_scan = map_over_cores(
        process_scan,
        range(len(sources)),
        process_memory_mb=PROCESS_MEMORY_MB,
        preload=preload_levels,
        start_gpu_server=lambda gpu: start_brain_server(gpu) if can_offload(levels, settings) else None,
    )
    raise_scan_errors(list(chain.from_iterable(errors_by_scan)))


def parse_settings(options: Mapping[str, object]) -> PreprocessingSettings:
    """Validate the fields of `PreprocessingSettings` that a command's `options` set. None stands for the default."""
    specified_options = {name: value for name, value in options.items() if value is not None}
    try:
        return PreprocessingSettings.model_validate(specified_options)
    except ValidationError as error:
        raise UserError(f"The options are not valid.\n{format_validation_error(error)}") from None


def parse_levels(arguments: Sequence[str]) -> list[str]:
    """Return the levels that the `--level` arguments name, in the order of `LEVELS`. Raise a UserError for others."""
    names = {name.strip().upper() for argument in arguments for name in argument.split(",")}
    unknown_names = names - {"ALL", *LEVELS}
    if unknown_names:
        raise UserError(
            f"There is no level {format_truncated_list(sorted(unknown_names))}. Choose from P0 to P7, or all."
        )
    return [level for level in LEVELS if level in names or "ALL" in names]


def _format_status(sidecar: Mapping[str, Any]) -> str:
    """Format a volume's compute time and its quality warnings (see `qc.flags`), as in "4.2 s, flagged: ..."."""
    seconds = sum(sidecar["seconds"].values())
    flags = [f"flagged: {flag}" for flag in sidecar["flags"]]
    return ", ".join([f"{seconds:.1f} s", *flags])
