"""The input of `predict`, read from a BIDS directory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from brainsweep.cohorts.bids import (
    find_anatomical_files,
    get_derivative_level,
    locate_participants_file,
    parse_entities,
    read_bids_table,
)
from brainsweep.cohorts.variables import Variable
from brainsweep.inference.visits import Visit, clean_columns, create_visits_from_rows
from brainsweep.tables.sessions import get_natural_sort_key
from brainsweep.tables.table import Row
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_truncated_list

# By the spelling that `_normalise_modality` first gives, the one that stands for the same BIDS suffix.
MODALITY_SYNONYMS = {"t1ce": "t1c", "t1gd": "t1c", "t1n": "t1", "mprage": "t1", "t2f": "flair"}


def is_bids_directory(path: Path) -> bool:
    """Return whether `path` is the root of a BIDS dataset, rather than a scan or a DICOM directory."""
    patterns = ("dataset_description.json", "sub-*/anat", "sub-*/ses-*/anat")
    return path.is_dir() and any(any(path.glob(pattern)) for pattern in patterns)


def load_visits_from_bids(
    root: Path, modalities: Sequence[str], variables: Sequence[Variable], optional_variable: Variable | None = None
) -> list[Visit]:
    """List the visits of a BIDS directory, with the values of participants.tsv and the sessions files.

    With one modality, each of its runs is a visit. With several, a session's first run of each makes one. A session
    that has only some of `modalities` gives a visit with an `error`, and so does a subject who has none of them.

    Parameters
    ----------
    root
        The BIDS directory.
    modalities
        The model's input modalities.
    variables
        The columns that the dataset must have.
    optional_variable
        A column that is read too if the dataset has it.

    Returns
    -------
    list of Visit

    Raises
    ------
    UserError
        If the dataset lacks one of `variables`, has no scan of one of `modalities`, or has scans at several levels.
    """
    if len({get_derivative_level(entities) for _, entities in find_anatomical_files(root)}) > 1:
        raise UserError(
            f"{root} holds scans at several preprocessing levels. Give the raw dataset, or the files of one level."
        )
    table = read_bids_table(root, {}, {})
    absent_columns = [variable.column for variable in variables if variable.column not in table.columns]
    if absent_columns:
        raise UserError(
            f"This model needs the columns {format_truncated_list(dict.fromkeys(absent_columns))}. "
            f"Add them to {locate_participants_file(root)}, or give a --table."
        )
    for modality in modalities:
        if not _select_scans(table.rows, modality):
            present_modalities = format_truncated_list(sorted({row.cells["modality"] for row in table.rows}))
            raise UserError(
                f"This model takes {modality} scans, and {root} has only {present_modalities}. "
                "If one of those is the same sequence, give its files, or a --table."
            )

    if optional_variable and optional_variable.column in table.columns:
        variables = [optional_variable, *variables]
    clean_columns(table, variables)
    scan_visits = dict(zip(table.rows, create_visits_from_rows(table, [], variables), strict=True))

    rows_by_subject: dict[str, dict[str, list[Row]]] = {}
    for row in sorted(table.rows, key=_get_sort_key):
        rows_by_subject.setdefault(row.cells["subject"], {}).setdefault(row.cells["session"], []).append(row)
    visits: list[Visit] = []
    for rows_by_session in rows_by_subject.values():
        sessions = list(rows_by_session.values())
        relevant_sessions = [rows for rows in sessions if any(_select_scans(rows, name) for name in modalities)]
        for rows in relevant_sessions or sessions:
            visits += _create_session_visits(rows, modalities, scan_visits[rows[0]])
    return visits


def list_derivative_warnings(visit: Visit, expected_level: str | None) -> list[str]:
    """Return a warning if, by its name, a scan of `visit` is not at the model's `derivative_level`.

    Preprocessing changes a volume that is already preprocessed, so its features are not those of its raw scan.
    """
    for scan in visit.scans:
        level = get_derivative_level(parse_entities(scan))
        if level != expected_level:
            actual = f"is already at {level}" if level else "is not a derivative"
            expected = f"derivatives at {expected_level}" if expected_level else "raw scans"
            return [f"by its name it {actual}, and the model takes {expected}"]
    return []


def _create_session_visits(rows: Sequence[Row], modalities: Sequence[str], base_visit: Visit) -> Iterator[Visit]:
    """Yield the visits of the session whose scans are `rows`. `base_visit` has its identifiers and its values."""
    if not modalities:
        yield replace(base_visit, name=rows[0].cells["subject"])
        return
    scans_by_modality = {modality: _select_scans(rows, modality) for modality in modalities}
    absent_modalities = [modality for modality, scans in scans_by_modality.items() if not scans]
    if absent_modalities:
        yield replace(base_visit, name="", error=f"it has no {' or '.join(absent_modalities)} scan")
    elif len(modalities) == 1:
        for scan in scans_by_modality[modalities[0]]:
            yield replace(base_visit, name=str(scan), scans=[scan])
    else:
        first_scans = [scans[0] for scans in scans_by_modality.values()]
        yield replace(base_visit, name=str(first_scans[0]), scans=first_scans)


def _select_scans(rows: Sequence[Row], modality: str) -> list[Path]:
    """Return the images of those `rows` that have `modality`."""
    name = _normalise_modality(modality)
    return [Path(row.cells["image"]) for row in rows if _normalise_modality(row.cells["modality"]) == name]


def _normalise_modality(modality: str) -> str:
    """Spell a modality so that a study's name for it, such as T1, equals its BIDS suffix, such as T1w."""
    name = modality.casefold().removesuffix("w")
    return MODALITY_SYNONYMS.get(name, name)


def _get_sort_key(row: Row) -> tuple[object, ...]:
    """Order scans by subject, session and run, with run 2 before run 10."""
    return tuple(get_natural_sort_key(row.cells[column]) for column in ("subject", "session", "run"))
