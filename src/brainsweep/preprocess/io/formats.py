"""Detect the format of a scan, and read its header. This module must not import torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from brainsweep.preprocess.io.header import (
    ARCHIVE_NAME_PATTERN,
    DICOM_MAGIC,
    DICOM_PREAMBLE_LENGTH,
    Header,
    validate_header,
)
from brainsweep.preprocess.io.nifti import read_nibabel_header
from brainsweep.utils.errors import ScanError

SCAN_EXTENSION_PATTERN = re.compile(r"\.(nii|hdr|img|mgz|mgh|mnc|nrrd|nhdr|dcm)(\.gz|\.bz2)?$", re.IGNORECASE)
ZIP_MAGIC = b"PK\x03\x04"
MAX_CAUSE_LENGTH = 200  # characters of a library's error message to quote


def read_header(path: Path, series: str = "") -> Header:
    """Read and validate the header of a scan in any supported format.

    Parameters
    ----------
    path
        A NIfTI, Analyze, MGZ, MINC, PAR/REC, NRRD or DICOM file, or a DICOM directory.
    series
        The number, UID or description of the series to read, if a DICOM directory holds several.

    Returns
    -------
    Header
        The header of one 3D volume.

    Raises
    ------
    ScanError
        If the file is corrupt, or is not one 3D volume of a plausible size. The message starts with `path`.
    """
    with translate_read_errors(path):
        header = _read_unvalidated_header(path, series)
        validate_header(header)
    return header


def get_scan_stem(path: Path) -> str:
    """Return the name of a scan's file or directory without its image extension, such as "a" for "a.nii.gz"."""
    return SCAN_EXTENSION_PATTERN.sub("", path.absolute().name)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise any exception of the `with` block, except MemoryError, as a ScanError whose message starts with `path`."""
    try:
        yield
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:  # the libraries raise a dozen unrelated types for a corrupt file
        message = " ".join([str(error), *getattr(error, "__notes__", [])])
        cause = " ".join(message.split())[-MAX_CAUSE_LENGTH:]
        raise ScanError(f"{path}: it is cut off, damaged or not an image ({cause})") from error


def _read_unvalidated_header(path: Path, series: str) -> Header:
    """Read a header with the reader of its format. SimpleITK and pydicom are slow to import, so they are deferred."""
    if path.is_file() and _is_archive(path):
        raise ScanError("it is an archive, such as a zip. Unpack it, and give the scan or the DICOM directory in it")
    if path.suffix.lower() in (".nrrd", ".nhdr"):
        from brainsweep.preprocess.io.nrrd import read_nrrd_header

        return read_nrrd_header(path)
    if path.is_dir() or _is_dicom(path):
        from brainsweep.preprocess.io.dicom import read_dicom_header

        return read_dicom_header(path, series)
    return read_nibabel_header(path)


def _is_archive(path: Path) -> bool:
    """Return whether a file is a zip archive by its content, or any archive by its name."""
    with path.open("rb") as stream:
        return stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC or bool(ARCHIVE_NAME_PATTERN.search(path.name))


def _is_dicom(path: Path) -> bool:
    """Return whether a file has DICOM's magic bytes after its preamble."""
    with path.open("rb") as stream:
        prefix = stream.read(DICOM_PREAMBLE_LENGTH + len(DICOM_MAGIC))
    return prefix[DICOM_PREAMBLE_LENGTH:] == DICOM_MAGIC
