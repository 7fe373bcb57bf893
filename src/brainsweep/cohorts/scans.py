"""Turn the rows of a cohort's table into named, ordered scans, and record the signatures of their files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from brainsweep.cohorts.plan import Scan
from brainsweep.cohorts.subjects import MEMBER_SUBJECT_CELL
from brainsweep.config.study import Study
from brainsweep.tables.cells import has_value, normalise_column_name, normalise_label
from brainsweep.tables.file_patterns import PLACEHOLDER_PATTERN, fill_template
from brainsweep.tables.sessions import get_natural_sort_key, get_visit_sort_key
from brainsweep.tables.table import Row, Table, describe_broken_link
from brainsweep.utils import paths
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.files import list_source_files
from brainsweep.utils.hashing import compute_file_signature
from brainsweep.utils.text import format_truncated_list
from brainsweep.utils.versions import STAGE_VERSIONS

DEFAULT_MODALITY = "T1w"
# In order of preference. The template and the brain extractor are both made for T1-weighted images.
ANCHOR_MODALITIES = ("t1w", "t1", "t1c", "t1ce", "t1gd")
MAX_SCAN_NAME_LENGTH = 200


def create_scans(table: Table) -> tuple[list[Scan], dict[str, Row]]:
    """Create one scan for each distinct row of a cohort's table. An exactly repeated row counts once.

    Returns
    -------
    scans : list of Scan
        The scans, in the order of the rows.
    rows : dict
        The row of each scan, by scan name.

    Raises
    ------
    UserError
        If a row lacks a subject or an image, or if two different rows would give scans of the same name.
    """
    _validate_modality_spelling(table)
    scans: dict[str, Scan] = {}
    rows: dict[str, Row] = {}
    errors = ErrorCollector()
    for row in table.rows:
        scan = _create_scan(row)
        first_scan = scans.setdefault(scan.name.casefold(), scan)
        if first_scan is scan:
            rows[scan.name] = row
            continue
        with errors.collect():
            _validate_repeated_scan(first_scan, rows[first_scan.name], scan, row)
    errors.raise_collected()
    return list(scans.values()), rows


def format_scan_name(row: Row) -> str:
    """Return the name of a row's scan: its subject, session, run and modality, escaped for use as a file name."""
    session, run, modality = _read_acquisition(row)
    parts = [row.cells["subject"], session, f"run-{run}" if run else "", modality]
    return paths.escape_file_name("_".join(filter(None, parts)))


def sort_scans(scans: Iterable[Scan]) -> list[Scan]:
    """Sort scans by subject, visit and run, so that their order does not depend on the order of the table's rows."""
    return sorted(
        scans,
        key=lambda scan: (
            scan.subject,
            scan.is_alias,
            get_visit_sort_key(scan.session),
            scan.session,
            get_natural_sort_key(scan.run),
            scan.name,
        ),
    )


def assign_anchors(sorted_scans: Iterable[Scan]) -> None:
    """Set `anchor`, in place, on each scan whose modality differs from that of its visit's anchor.

    The anchor is the first scan of the preferred modality (`ANCHOR_MODALITIES`, then alphabetical order).
    `sorted_scans` must be in the order of `sort_scans`.
    """
    for _, visit in groupby(sorted_scans, lambda scan: (scan.subject, scan.session)):
        visit_scans = list(visit)
        anchor = min(visit_scans, key=_get_anchor_priority)
        for scan in visit_scans:
            if scan.modality != anchor.modality:
                scan.anchor = anchor.name


def compute_path_signature(path: Path) -> str:
    """Return the signature of all the files that an image, or a directory, consists of."""
    return compute_file_signature(list_source_files(path))


def record_file_signatures(study: Study, cohort_name: str, scans: Sequence[Scan], rows: Mapping[str, Row]) -> None:
    """Set the `series` and `file_signature` of each scan.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The cohort that `scans` belong to.
    scans
        The cohort's scans, which are modified in place.
    rows
        The row of each scan, by scan name.

    Raises
    ------
    UserError
        If an image cannot be found, or lies in the directory where the run writes its volumes.
    """
    is_synthetic = bool(study.cohorts[cohort_name].synthetic)
    volumes_prefix = f"{paths.VOLUMES_DIRECTORY.absolute()}{os.sep}"
    missing_images = []
    fix = ""
    for scan in scans:
        # `Path.resolve` would follow links, at the cost of a system call for each part of each path.
        if os.path.abspath(scan.image).startswith(volumes_prefix):  # noqa: PTH100
            raise UserError(f"The image {scan.image} lies where this run writes. Move it, or run in another directory.")
        try:
            if is_synthetic:
                scan.file_signature = f"synthetic {STAGE_VERSIONS['synthetic']}"
            else:
                scan.file_signature = compute_path_signature(Path(scan.image))
        except OSError as error:
            missing_images.append(f"line {rows[scan.name].line_number}: {scan.image} ({error.strerror})")
            fix = fix or describe_broken_link(Path(scan.image))
            continue
        scan.series = _select_series(study, cohort_name, scan, rows[scan.name])
        if scan.series:
            scan.file_signature += f" {scan.series}"
    if missing_images:
        fix = fix or "Paths in a table are relative to the table. Correct them, or list the subjects under `exclude`."
        raise UserError(
            f"{len(missing_images)} of the images of the cohort '{cohort_name}' cannot be found: "
            f"{format_truncated_list(missing_images, 5)}.\n{fix}"
        )


def _select_series(study: Study, cohort_name: str, scan: Scan, row: Row) -> str:
    """Return the cohort's DICOM `series` for the scan's modality, filled from its row, or "" if none is set."""
    cohort = study.cohorts[cohort_name]
    template = study.cohorts[scan.source].series if cohort.pool else cohort.series
    if isinstance(template, dict):
        modality = scan.modality.casefold()
        template = next((series for name, series in template.items() if name.casefold() == modality), "")
    for column, _ in PLACEHOLDER_PATTERN.findall(template):
        if normalise_column_name(column) not in row.cells:
            raise UserError(f"`series` uses the column '{column}', which {row.path} does not have.")
    return fill_template(template, row)


def _read_acquisition(row: Row) -> tuple[str, str, str]:
    """Return a row's session, run and modality. The first two default to "", and the last to `DEFAULT_MODALITY`."""
    session = row.cells.get("session", "")
    run = row.cells.get("run", "")
    modality = row.cells.get("modality", "")
    return (
        session if has_value(session) else "",
        run if has_value(run) else "",
        modality if has_value(modality) else DEFAULT_MODALITY,
    )


def _create_scan(row: Row) -> Scan:
    """Create the scan that a row describes. Raise UserError if it lacks a subject or image, or its name is too long."""
    subject = row.cells["subject"]
    image = row.cells["image"]
    name = format_scan_name(row)
    if not subject or not has_value(image):
        raise UserError(f"{row} has no {'image' if subject else 'subject'}. Fill it in or remove it.")
    if len(name) > MAX_SCAN_NAME_LENGTH:
        raise UserError(f"{row} gives a scan name of over {MAX_SCAN_NAME_LENGTH} characters. Shorten it.")
    session, run, modality = _read_acquisition(row)
    return Scan(
        name=name,
        subject=subject,
        session=session,
        run=run,
        modality=modality,
        image=image,
        source=row.cells.get("source", ""),
        global_subject=row.cells.get(MEMBER_SUBJECT_CELL, ""),
    )


def _validate_repeated_scan(first_scan: Scan, first_row: Row, scan: Scan, row: Row) -> None:
    """Raise UserError unless two rows whose scans have the same name agree in every cell."""
    has_other_image = first_scan.image != scan.image
    # Only in a BIDS directory does one line describe several files.
    if has_other_image and first_row.line_number == row.line_number:
        raise UserError(
            f"{first_scan.image} and {scan.image} would both be the scan {scan.name}. Choose with the cohort's "
            "`entities`, such as {space: null, desc: preproc}, or remove one."
        )
    differing_columns = (
        column
        for column, cell in row.cells.items()
        if normalise_label(cell) != normalise_label(first_row.cells.get(column, ""))
    )
    differing_column = "image" if has_other_image else next(differing_columns, None)
    if differing_column:
        images = f" ({first_scan.image} and {scan.image})" if differing_column == "image" else ""
        raise UserError(
            f"Lines {first_row.line_number} and {row.line_number} of {row.path} would both be the scan {scan.name}, "
            f"and disagree on '{differing_column}'{images}. Remove one, or tell them apart by `session`, `run` or "
            "`modality`."
        )


def _validate_modality_spelling(table: Table) -> None:
    """Raise UserError if two modalities differ only in letter case."""
    first_spellings: dict[str, str] = {}
    for row in table.rows:
        modality = row.cells.get("modality", "")
        first_spelling = first_spellings.setdefault(modality.casefold(), modality)
        if first_spelling != modality:
            raise UserError(
                f"{row} has the modality '{modality}', which is '{first_spelling}' above. Spell it one way."
            )


def _get_anchor_priority(scan: Scan) -> tuple[int, str]:
    """Return a sort key that puts `ANCHOR_MODALITIES` first, and the other modalities in alphabetical order."""
    modality = scan.modality.casefold()
    rank = ANCHOR_MODALITIES.index(modality) if modality in ANCHOR_MODALITIES else len(ANCHOR_MODALITIES)
    return rank, modality
