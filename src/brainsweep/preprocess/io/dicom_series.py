"""Group the files of a DICOM directory into series, detect corrupt files, and select one series."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pydicom import Dataset, uid
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag

from brainsweep.preprocess.io.header import ARCHIVE_NAME_PATTERN, DICOM_MAGIC, DICOM_PREAMBLE_LENGTH
from brainsweep.utils.errors import ScanError
from brainsweep.utils.files import list_source_files
from brainsweep.utils.text import format_truncated_list

LEGACY_FILE_PREFIXES = (b"\x02\x00", b"\x08\x00")  # the tag groups with which a file without a preamble begins
DICOM_EXTENSIONS = (".dcm", ".dicom", ".ima")
PIXEL_TAGS = {Tag("PixelData"), Tag("FloatPixelData"), Tag("DoubleFloatPixelData")}
UNDEFINED_LENGTH = 0xFFFFFFFF  # the stated length of compressed pixel data


@dataclass(frozen=True)
class DicomSeries:
    """The files of one DICOM series.

    Attributes
    ----------
    uid
        The SeriesInstanceUID.
    number
        The SeriesNumber, or "" if there is none.
    description
        The SeriesDescription, or else the ProtocolName.
    headers
        The elements before the pixel data of each intact file, by path.
    corrupt_paths
        The files that belong to this series and are truncated.
    """

    uid: str
    number: str
    description: str
    headers: dict[Path, Dataset] = field(default_factory=dict)
    corrupt_paths: list[Path] = field(default_factory=list)

    def matches_selector(self, selector: str) -> bool:
        """Return whether `selector` is the number or the UID, or matches the description, with `*` as a wildcard."""
        if selector in (self.number, self.uid):
            return True
        pattern = selector.casefold().replace("[", "[[]")
        return fnmatchcase(self.description.casefold(), pattern)

    def __str__(self) -> str:
        image_count = sum(count_frames(header) for header in self.headers.values())
        return f"{self.number or self.uid} '{self.description}' ({image_count} images)"


@dataclass
class _ClassifiedFiles:
    """DICOM headers by path. A corrupt file's header is the part that could be parsed, which may be empty."""

    images: dict[Path, Dataset] = field(default_factory=dict)
    corrupt: dict[Path, Dataset] = field(default_factory=dict)


def select_series(path: Path, selector: str) -> DicomSeries:
    """Find the one DICOM series that matches a selector.

    Parameters
    ----------
    path
        A DICOM directory or file.
    selector
        A series number, a UID or a pattern of the description. If it is "", there must be only one series.

    Returns
    -------
    DicomSeries
        A series with no corrupt file.

    Raises
    ------
    ScanError
        If no series or several match, or a file that may belong to the selected series is corrupt.
    """
    all_series = _list_series(path)
    if not all_series:
        archive_names = [file.name for file in list_source_files(path) if ARCHIVE_NAME_PATTERN.search(file.name)]
        if archive_names:
            raise ScanError(
                f"it holds no DICOM image, but the archive {format_truncated_list(archive_names, 3)}. Unpack that first"
            )
        raise ScanError("it holds no DICOM image. Give the directory that the files lie in, not one above it")

    matching_series = [series for series in all_series if not selector or series.matches_selector(selector)]
    if len(matching_series) == 1:
        _reject_corrupt_files(matching_series[0].corrupt_paths)
        return matching_series[0]

    if not selector:
        cause = f"it holds {len(all_series)} DICOM series"
    elif matching_series:
        cause = f"{len(matching_series)} of its DICOM series match '{selector}'"
    else:
        cause = f"0 of its DICOM series match '{selector}'. It holds"
    candidates = ", ".join(map(str, matching_series or all_series))
    raise ScanError(
        f"{cause}: {candidates}. Choose one by its number or its description, "
        "with the cohort's `series` or with --series"
    )


def count_frames(header: Dataset) -> int:
    """Return the number of images in a DICOM file: 1 for a classic file, and usually more for an enhanced one."""
    return int(header.get("NumberOfFrames") or 1)


def _list_series(path: Path) -> list[DicomSeries]:
    """List the series by number. A corrupt file that does not state its series could belong to any, and is an error."""
    files = _classify_files(path)
    attributable_files = {file: header for file, header in files.corrupt.items() if _identifies_series(header)}
    if len(attributable_files) < len(files.corrupt):
        _reject_corrupt_files(files.corrupt)

    series_by_uid: dict[str, DicomSeries] = {}
    for file, header in (files.images | attributable_files).items():
        series = _create_empty_series(header)
        series = series_by_uid.setdefault(series.uid, series)
        if file in attributable_files:
            series.corrupt_paths.append(file)
        else:
            series.headers[file] = header
    return sorted(series_by_uid.values(), key=lambda series: (len(series.number), series.number))


def _create_empty_series(header: Dataset) -> DicomSeries:
    """Create a series with no files, with the UID, the number and the description in `header`."""
    number = header.get("SeriesNumber")
    return DicomSeries(
        uid=str(header.get("SeriesInstanceUID", "")),
        number="" if number is None else str(int(number)),
        description=str(header.get("SeriesDescription") or header.get("ProtocolName") or ""),
    )


def _identifies_series(header: Dataset) -> bool:
    """Return whether a truncated header has its series' complete UID and number, which a later element shows."""
    return "SeriesInstanceUID" in header and max(header.keys()) > Tag("SeriesNumber")


def _reject_corrupt_files(corrupt_paths: Collection[Path]) -> None:
    """Raise a ScanError that names `corrupt_paths`, unless there are none."""
    if corrupt_paths:
        names = format_truncated_list(sorted(path.name for path in corrupt_paths), 3)
        raise ScanError(
            f"it has empty, cut off or damaged DICOM files: {names}. "
            "Copy the series again, or remove those files if they are not part of it"
        )


def _classify_files(path: Path) -> _ClassifiedFiles:
    """Read the header of a DICOM file, or of every file in a directory, and separate images from corrupt files.

    Objects without pixels, such as Philips' raw data, are skipped. So are other files, unless their name is a slice's.
    """
    files = _ClassifiedFiles()
    unrecognised_prefixes = {}
    for file in list_source_files(path):
        with file.open("rb") as stream:
            prefix = stream.read(DICOM_PREAMBLE_LENGTH + len(DICOM_MAGIC))
        has_magic = prefix[DICOM_PREAMBLE_LENGTH:] == DICOM_MAGIC
        if not has_magic and not prefix.startswith(LEGACY_FILE_PREFIXES):
            unrecognised_prefixes[file] = prefix
            continue
        header, has_pixels = _parse_header(file)
        if has_pixels:
            files.images[file] = header
        elif _is_non_image_object(header):
            continue
        elif has_magic or "SOPInstanceUID" in header:
            files.corrupt[file] = header
        else:
            unrecognised_prefixes[file] = prefix

    if path.is_dir():
        for file in path.iterdir():
            # git-annex leaves a dangling link for a file that was not fetched.
            if not file.exists() and not file.name.startswith("."):
                unrecognised_prefixes[file] = b""
    for file in _find_unreadable_slices(unrecognised_prefixes, files.images):
        files.corrupt[file] = Dataset()
    return files


def _find_unreadable_slices(prefixes: dict[Path, bytes], image_paths: Collection[Path]) -> list[Path]:
    """List the unrecognised files whose names show that they were slices. `prefixes` holds their first bytes."""
    name_patterns = {_get_name_pattern(path) for path in image_paths}
    extensions = {_get_extension(path) for path in image_paths}
    slice_paths = []
    for path, prefix in prefixes.items():
        has_slice_name = _get_extension(path) in DICOM_EXTENSIONS or _get_name_pattern(path) in name_patterns
        # Hashed names share no pattern. A digit distinguishes them from markers such as LOCKFILE, which are empty too.
        is_blank_slice = not any(prefix) and _get_extension(path) in extensions and re.search(r"\d", path.name)
        if has_slice_name or is_blank_slice:
            slice_paths.append(path)
    return slice_paths


def _parse_header(path: Path) -> tuple[Dataset, bool]:
    """Return the elements before the pixel data, and whether the file is long enough to hold that data.

    A header that cannot be parsed is returned empty. The length of compressed pixel data is not checked.
    """
    pixel_lengths = []

    def stop_at_pixels(tag: BaseTag, _value_representation: str | None, length: int) -> bool:
        """Return whether `tag` is the pixel data, and if so, record its stated length."""
        if tag in PIXEL_TAGS:
            pixel_lengths.append(length)
        return tag in PIXEL_TAGS

    with path.open("rb") as stream:
        try:
            header = read_partial(stream, stop_at_pixels, force=True)
        except Exception:  # pydicom raises several unrelated types for a truncated header
            return Dataset(), False
        remaining_length = os.fstat(stream.fileno()).st_size - stream.tell()
    if not pixel_lengths or "Rows" not in header:
        return header, False
    is_deflated = header.file_meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian
    # Truncated compressed data fails later, when it is decoded.
    is_compressed = is_deflated or pixel_lengths[-1] == UNDEFINED_LENGTH
    return header, is_compressed or pixel_lengths[-1] < remaining_length


def _is_non_image_object(header: Dataset) -> bool:
    """Return whether the SOP class has no pixel data. Its UID is complete only if another element follows it."""
    file_meta = getattr(header, "file_meta", Dataset())
    if "SOPInstanceUID" in header:
        sop_class = header.get("SOPClassUID")
    elif "TransferSyntaxUID" in file_meta:
        sop_class = file_meta.get("MediaStorageSOPClassUID")
    else:
        return False
    return bool(sop_class) and "Image Storage" not in uid.UID(str(sop_class)).name


def _get_extension(path: Path) -> str:
    """Return the suffix in lower case, or "" if it is only the last number of a UID."""
    return "" if path.suffix[1:].isdigit() else path.suffix.lower()


def _get_name_pattern(path: Path) -> str:
    """Return the file name with each run of digits replaced by "0"."""
    return re.sub(r"\d+", "0", path.name)
