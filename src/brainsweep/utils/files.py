"""Reading and writing files: atomic writes, locks, JSON, TSV tables, and the files that make up one image."""

import csv
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

from filelock import FileLock

from brainsweep.utils.errors import CorruptFileError

# The formats that keep one image in several files: Analyze and NIfTI pairs, Philips' PAR/REC, and AFNI's.
# Either of a format's first two extensions identifies it.
MULTI_FILE_FORMATS = (("hdr", "img", "mat"), ("par", "rec"), ("head", "brik"))
COMPRESSION_SUFFIXES = ("", ".gz", ".bz2", ".zst")

_FORMULA_PREFIX_PATTERN = re.compile(r"[=+\-@\t\r']")
_NEEDS_QUOTES_PATTERN = re.compile(r'["\t\r\n]')
_PLAIN_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")
# A printf pattern, its first and last numbers, its step, and an optional dimension.
_NRRD_NUMBERED_FILES_PATTERN = re.compile(r"([^%\s]*%\d?\d?d[^%\s]*) (\d{1,4}) (\d{1,4}) (-?[1-9]\d*)( \d+)?")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Provide a temporary path that replaces `path` only if the `with` block succeeds.

    Concurrent writers of one `path` share the temporary path, so they must hold `lock_path`.

    Parameters
    ----------
    path
        The file to create or replace. Missing parent directories are created.

    Yields
    ------
    Path
        The temporary path to write to, which has the directory and the extension of `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so that a rerun overwrites whatever a killed job left behind.
    temporary_path = path.with_name(f".partial.{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an inter-process lock on `path`, so that two jobs which need that file compute it only once.

    Parameters
    ----------
    path
        The file to protect, which need not exist. The lock is a hidden file beside it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock_file = path.with_name(f".{path.name}.lock")
    with FileLock(lock_file):
        try:
            yield
        finally:
            # This is safe, because a waiting FileLock retries when it finds that its file was unlinked.
            lock_file.unlink(missing_ok=True)


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link a file, or copy it on a file system without hard links, such as some network drives.

    Every write replaces a whole file, so a later write to one of the two paths does not change the other.

    Parameters
    ----------
    source
        An existing file.
    destination
        The path to create or replace.
    """
    with write_atomically(destination) as temporary_path:
        temporary_path.unlink(missing_ok=True)
        try:
            temporary_path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, temporary_path)


def get_file_size(path: Path) -> int | None:
    """Return the size of the file at `path` in bytes, or None if it does not exist."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def read_user_text(path: Path) -> str:
    """Read a text file that an editor or Excel saved.

    Parameters
    ----------
    path
        A file in UTF-8, UTF-16 or Windows-1252, with any line endings.

    Returns
    -------
    str
        The text, with Unix line endings.
    """
    from bs4 import UnicodeDammit  # slow to import, and jobs read no user's text

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically.

    Parameters
    ----------
    path
        The file to create or replace.
    text
        The whole content.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """Write a JSON file atomically.

    Parameters
    ----------
    path
        The file to create or replace.
    content
        A value that `json.dumps` accepts.
    """
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    """Return the value in the JSON file at `path`. Raise `CorruptFileError` if the file is not valid JSON."""
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise CorruptFileError(path) from None


class FormattedCells(list[str]):
    """Values that `format_tsv_cells` has converted to TSV text, and that can be written without further escaping."""


def format_tsv_cells(values: Iterable[object]) -> FormattedCells:
    """Convert values to TSV cells.

    None and NaN become empty cells, and floats keep ten significant digits. Text that a spreadsheet would evaluate as
    a formula is prefixed with an apostrophe, which `read_tsv` removes.

    Parameters
    ----------
    values
        The values of one row or one column.

    Returns
    -------
    FormattedCells
        One escaped string per value.
    """
    return FormattedCells(map(_format_tsv_cell, values))


def format_tsv_line(values: Iterable[object]) -> str:
    """Format `values` as one line of a TSV file, including the newline."""
    return "\t".join(format_tsv_cells(values)) + "\n"


def write_tsv(path: Path, rows: Iterable[Mapping[str, Any]], leading_columns: Sequence[str]) -> None:
    """Write rows to a TSV file atomically.

    Parameters
    ----------
    path
        The file to create or replace.
    rows
        One mapping from column name to value per row. A column that a row lacks is left empty.
    leading_columns
        The columns to write first, even if no row has them. The others follow in order of appearance.
    """
    rows = list(rows)
    row_columns = [column for row in rows for column in row]
    columns = list(dict.fromkeys([*leading_columns, *row_columns]))
    block = {column: format_tsv_cells(row.get(column) for row in rows) for column in columns}
    write_tsv_blocks(path, [block], columns)


def write_tsv_blocks(path: Path, blocks: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> None:
    """Write a large TSV file atomically, one block of consecutive rows at a time.

    Parameters
    ----------
    path
        The file to create or replace.
    blocks
        Each block maps a column name either to `FormattedCells` with one cell per row, or to a single value that all
        its rows share. At least one column of a block must be `FormattedCells`.
    columns
        The columns to write, in order.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.write(format_tsv_line(columns))
        for block in blocks:
            cells_by_column = [_broadcast_cells(block.get(column)) for column in columns]
            rows = zip(*cells_by_column, strict=False)
            file.writelines(f"{line}\n" for line in map("\t".join, rows))


def read_tsv(path: Path) -> list[dict[str, str]]:
    """Read a TSV file that brainsweep wrote.

    Parameters
    ----------
    path
        The file, whose first line is its header.

    Returns
    -------
    list of dict
        One mapping from column name to text per row, without the apostrophes that escape formulas.
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", restval="")
        return [{column: str(cell).removeprefix("'") for column, cell in row.items()} for row in rows]


def _broadcast_cells(value: object) -> Iterable[str]:
    """Return `FormattedCells` unchanged, and repeat the cell of any other value endlessly."""
    if isinstance(value, FormattedCells):
        return value
    return repeat(_format_tsv_cell(value))


def _format_tsv_cell(value: object) -> str:
    """Convert one value to TSV text, as `format_tsv_cells` describes."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.10g}"
    if value is None:
        return ""
    if not isinstance(value, str):
        return str(value)
    text = value
    if _FORMULA_PREFIX_PATTERN.match(text) and not _PLAIN_NUMBER_PATTERN.fullmatch(text):
        text = f"'{text}"
    if _NEEDS_QUOTES_PATTERN.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text


def get_sidecar_path(volume_path: Path) -> Path:
    """Return the path of the JSON file that describes the .nii.gz file at `volume_path`."""
    return volume_path.with_name(volume_path.name.removesuffix(".nii.gz") + ".json")


def list_source_files(image_path: Path) -> list[Path]:
    """List every file that is read in order to load an image.

    Parameters
    ----------
    image_path
        An image file in any supported format, or a DICOM directory.

    Returns
    -------
    list of Path
        The visible files of a directory, the header and data files of a multi-file format, or else `image_path` alone.
    """
    if image_path.is_dir():
        return sorted(path for path in image_path.iterdir() if path.is_file() and not path.name.startswith("."))
    if image_path.suffix.lower() == ".nhdr":
        return [image_path, *_list_nrrd_data_files(image_path)]
    return _list_multi_file_parts(image_path) or [image_path]


def _list_multi_file_parts(image_path: Path) -> list[Path]:
    """List the existing files of an image in one of `MULTI_FILE_FORMATS`, as nibabel finds them, or else return []."""
    compression = image_path.suffix if image_path.suffix.lower() in COMPRESSION_SUFFIXES else ""
    stem, _, extension = image_path.name.removesuffix(compression).rpartition(".")
    part_extensions = next((parts for parts in MULTI_FILE_FORMATS if extension.lower() in parts[:2]), ())
    match_case = str.upper if extension.isupper() else str.lower
    # AFNI compresses its voxels and not its header.
    compressions = COMPRESSION_SUFFIXES if "brik" in part_extensions else (compression,)
    candidate_paths = [
        image_path.with_name(f"{stem}.{match_case(part_extension)}{suffix}")
        for part_extension in part_extensions
        for suffix in compressions
    ]
    existing_paths = [path for path in candidate_paths if path.exists()]
    if existing_paths and image_path not in existing_paths:
        return [image_path, *existing_paths]
    return existing_paths


def _list_nrrd_data_files(header_path: Path) -> list[Path]:
    """List the existing files of a detached header's `data file`: one name, a printf pattern, or a LIST of lines."""
    header = header_path.read_text(errors="replace")
    field_match = re.search(r"(?im)^data ?file: *(.+?)\s*$", header)
    if not field_match:
        return []
    field_value = field_match[1]
    numbered_match = _NRRD_NUMBERED_FILES_PATTERN.fullmatch(field_value)
    if re.fullmatch(r"LIST( \d+)?", field_value):
        names = header[field_match.end() :].splitlines()
    elif numbered_match:
        first_number, last_number = sorted(map(int, numbered_match.group(2, 3)))
        names = [numbered_match[1] % number for number in range(first_number, last_number + 1)]
    else:
        names = [field_value]
    data_paths = [header_path.parent / name for name in names]
    return [path for path in data_paths if path.is_file()]
