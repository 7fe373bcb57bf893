"""Validate the paths of a command that writes files for each scan into one directory."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list


def validate_output_paths(
    output_directory: Path, output_paths_by_scan: Mapping[Path, Sequence[Path]], other_input_paths: Iterable[Path] = ()
) -> None:
    """Verify that a command's inputs exist, and that no output would overwrite an input or another output.

    Parameters
    ----------
    output_directory
        The value of `--out`, which need not exist.
    output_paths_by_scan
        The path of each scan, with those of the files to write for it.
    other_input_paths
        The command's other inputs, such as masks.

    Raises
    ------
    UserError
        If an input is missing, `output_directory` is a file, an output is an input, or two scans have the same output.
        Outputs that differ only in letter case are the same, as they are on some file systems.
    """
    input_paths = [*output_paths_by_scan, *other_input_paths]
    missing_paths = [path for path in input_paths if not path.exists()]
    if missing_paths:
        raise UserError(f"These files do not exist: {format_truncated_list(missing_paths)}.")
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"--out must be a directory, and {output_directory} is a file.")

    resolved_input_paths = {path.resolve() for path in input_paths}
    scan_by_output: dict[str, Path] = {}
    for scan_path, output_paths in output_paths_by_scan.items():
        for output_path in output_paths:
            first_scan_path = scan_by_output.setdefault(str(output_path).casefold(), scan_path)
            if first_scan_path != scan_path:
                raise UserError(
                    f"{first_scan_path} and {scan_path} would both be written as {output_path.name}. "
                    "Give them different --out directories."
                )
            if output_path.resolve() in resolved_input_paths:
                raise UserError(f"{output_path} is an input, and would be overwritten. Choose another --out directory.")
