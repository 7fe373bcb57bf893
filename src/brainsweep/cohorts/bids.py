"""Read a BIDS directory as a table with one row per anatomical scan.

An *entity* is a key-label pair in a BIDS file name, such as `acq-fast`.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from brainsweep.cohorts.plan import Exclusions
from brainsweep.cohorts.source_tables import SCAN_COLUMNS
from brainsweep.config.levels import LEVELS, describe_steps, uses_template
from brainsweep.tables.cells import has_value, normalise_column_name
from brainsweep.tables.table import Row, Table, read_table
from brainsweep.utils.errors import CorruptFileError, UserError
from brainsweep.utils.files import get_sidecar_path, read_json
from brainsweep.utils.text import format_suggestion, format_truncated_list, join_with_and

ANATOMICAL_GLOBS = ("sub-*/anat/sub-*.nii*", "sub-*/ses-*/anat/sub-*.nii*")
ENTITY_PATTERN = re.compile(r"[/_]([a-zA-Z]+)-([a-zA-Z0-9+]+)")
SUFFIX_PATTERN = re.compile(r"_([a-zA-Z0-9+]+)(\.[^_]+)?\.nii(\.gz)?$")
MASK_SUFFIXES = {"defacemask", "mask", "dseg", "probseg"}

# The labels of `ce-` are free text. Those that match `NO_AGENT_PATTERN` say that no contrast agent was given, such as
# none, nogad, precontrast or GdFree.
AGENT_REGEX = (
    r"(contrast(agent)?|contr?|c[aem]?|gd\w*|gad\w*|agent|enh\w*|inj\w*"
    r"|dotarem|clariscan|prohance|multihance|magnevist|omniscan|ferumoxytol)"
)
NEGATION_REGEX = r"(no[nt]?e?|un|pre|before|without|wo|off|false)"
NO_AGENT_PATTERN = re.compile(
    rf"({NEGATION_REGEX}\+?{AGENT_REGEX}?|{AGENT_REGEX}\+?({NEGATION_REGEX}|free)|native?|plain|nce?)\d*|0+",
    re.IGNORECASE,
)

# The entities that always enter a scan's `run`, and those that enter only where they tell two files apart. Both kinds
# mark another acquisition, unlike `space-` and `desc-`.
RUN_ENTITIES = ("acq", "rec", "echo", "flip", "inv", "mt")
OPTIONAL_RUN_ENTITIES = ("task", "ce", "dir", "chunk", "part")

# The `space-` labels of the usual templates, and the one that `brainsweep bids` writes for the user's own.
CUSTOM_SPACE = "custom"
TEMPLATE_SPACE_PATTERN = re.compile(
    rf"MNI|ICBM|IXI549|OASIS30|NKI|UNC|Talairach|fsaverage|{CUSTOM_SPACE}$", re.IGNORECASE
)

NO_PARTICIPANT_ROW_REASON = "no row in participants.tsv"

Entities = dict[str, str]  # the entities of a file's name, and its `suffix`


class _LabelFile(NamedTuple):
    """The label columns of participants.tsv or of a sessions file, and its rows by (identifier, session)."""

    columns: list[str]
    rows: dict[tuple[str, str], Row]


def read_bids_table(root: Path, entity_filters: Mapping[str, Sequence[str | None]], exclusions: Exclusions) -> Table:
    """List the anatomical scans of a BIDS directory, with the labels of participants.tsv and the sessions files.

    Parameters
    ----------
    root
        The BIDS directory.
    entity_filters
        The cohort's `entities`: the accepted labels of each entity. None accepts a file that lacks the entity.
    exclusions
        Receives the participants who have no scan, and the subjects who have no row in participants.tsv. The scans
        of the latter stay in the table, with no labels.

    Raises
    ------
    UserError
        If the directory has no scans, if a filter matches none, if the scans are derivatives at several levels, or if
        a file of labels contradicts itself.
    """
    files = dict(find_anatomical_files(root))
    if not files:
        raise UserError(
            f"{root} holds no sub-*/anat/*.nii.gz, with or without sessions. "
            f"Paths in the study are relative to {Path.cwd()}."
        )
    selected_files = _filter_files(root, files, entity_filters)
    _validate_single_level(root, selected_files)
    scans = list(describe_scans(selected_files))
    participants_path = locate_participants_file(root)
    participants = _read_label_file(participants_path, "participant_id", "sub-")
    sessions = {
        subject: _read_label_file(participants_path.parent / subject / f"{subject}_sessions.tsv", "session_id", "ses-")
        for subject in sorted({scan["subject"] for scan in scans})
    }
    empty_cells = dict.fromkeys(SCAN_COLUMNS, "")
    for label_file in (participants, *sessions.values()):
        empty_cells |= dict.fromkeys(label_file.columns, "")

    rows = []
    for scan in scans:
        subject = scan["subject"]
        participant_row = participants.rows.get((subject, scan["session"])) or participants.rows.get((subject, ""))
        session_row = sessions[subject].rows.get((scan["session"], ""))
        labels = _merge_labels(participant_row, session_row, sessions[subject])
        source_row = session_row or participant_row or Row(participants_path, 0, {})
        rows.append(Row(source_row.path, source_row.line_number, empty_cells | labels | scan))

    listed_subjects = {subject for subject, _ in participants.rows}
    scanned_subjects = {f"sub-{entities['sub']}" for entities in files.values()}
    subjects_by_reason = {
        "no scan in the BIDS folder": listed_subjects - scanned_subjects,
        "no scan with these `entities`": scanned_subjects - sessions.keys(),
        NO_PARTICIPANT_ROW_REASON: sessions.keys() - listed_subjects,
    }
    exclusions.update({reason: sorted(subjects) for reason, subjects in subjects_by_reason.items() if subjects})
    return Table(root, list(empty_cells), rows)


def locate_participants_file(root: Path) -> Path:
    """Return the path of the participants.tsv that labels the BIDS directory `root`. The file need not exist.

    A directory under derivatives/ seldom has its own, and then uses that of its dataset.
    """
    local_path = root / "participants.tsv"
    parent_directory = root.resolve().parent
    dataset_path = parent_directory.parent / local_path.name
    if parent_directory.name == "derivatives" and not os.path.lexists(local_path) and os.path.lexists(dataset_path):
        return dataset_path
    return local_path


def read_bids_json(path: Path) -> dict[str, Any]:
    """Read a JSON file of a BIDS directory. Return {} if it is absent, and raise UserError if it is not an object."""
    if not path.is_file():
        return {}
    with suppress(CorruptFileError):
        content = read_json(path)
        if isinstance(content, dict):
            return content
    raise UserError(f"{path} does not hold a valid JSON object. Correct it.")


def read_column_units(root: Path) -> dict[str, str]:
    """Read the `Units` that participants.json and sessions.json state, by normalised column name."""
    directory = locate_participants_file(root).parent
    units = {}
    for file_name in ("participants.json", "sessions.json"):
        for column, description in read_bids_json(directory / file_name).items():
            unit = description.get("Units") if isinstance(description, dict) else None
            if isinstance(unit, str) and has_value(unit.strip()):
                units[normalise_column_name(column)] = unit
    return units


def parse_entities(path: Path) -> Entities:
    """Return the entities in the name of a file, in their order."""
    return dict(ENTITY_PATTERN.findall(f"/{path.name}"))


def get_derivative_level(entities: Entities) -> str | None:
    """Return the level at which `brainsweep bids` wrote the file with these `entities`, or None for any other file."""
    label = entities.get("desc")
    return label if label in LEVELS else None


def is_in_template_space(path: Path) -> bool:
    """Return whether the name of a scan says that it is scaled to a template, and so has lost the head's true size."""
    return bool(TEMPLATE_SPACE_PATTERN.match(parse_entities(path).get("space", "")))


def describe_prior_preprocessing(table: Table) -> list[str]:
    """Return the messages for `brainsweep check` about scans that `brainsweep bids` wrote, or else an empty list.

    Parameters
    ----------
    table
        The result of `read_bids_table`, whose scans are all at one level.
    """
    image_paths = [Path(row.cells["image"]) for row in table.rows]
    level = get_derivative_level(parse_entities(image_paths[0]))
    if level is None:
        return []
    message = f"its scans are already at {level} ({describe_steps(level)}), which no level of this study undoes"
    if uses_template(level):
        message += ". They have lost the head's size"
    messages = [
        f"{message}. They are preprocessed again, so to compare levels, or to score them beside raw scans, "
        "use the raw dataset"
    ]

    # A flag about the raw file, such as an unknown orientation, cannot be found again in its derivative.
    flagged_names = [path.name for path in image_paths if read_bids_json(get_sidecar_path(path)).get("flags")]
    if flagged_names:
        messages.append(
            f"{len(flagged_names)} were flagged at {level}, for the reasons under `flags` in their JSON sidecars: "
            f"{format_truncated_list(flagged_names, 4)}"
        )
    return messages


def find_anatomical_files(root: Path) -> Iterator[tuple[Path, Entities]]:
    """Yield each anatomical magnitude image with its entities. Masks and segmentations are skipped."""
    for glob in ANATOMICAL_GLOBS:
        for path in sorted(root.glob(glob)):
            # Reversed, so that a directory's label takes priority over the file name's.
            entities = dict(reversed(ENTITY_PATTERN.findall(f"/{path.relative_to(root)}")))
            suffix_match = SUFFIX_PATTERN.search(path.name)
            if not suffix_match or suffix_match[1] in MASK_SUFFIXES:
                continue
            if "sub" in entities and entities.get("part", "mag") == "mag":
                yield path, entities | {"suffix": suffix_match[1]}


def _filter_files(
    root: Path, files: dict[Path, Entities], entity_filters: Mapping[str, Sequence[str | None]]
) -> dict[Path, Entities]:
    """Return the files that pass every filter. Raise UserError if a filter leaves none."""
    for entity, labels in entity_filters.items():
        accepted_labels = set(map(_normalise_entity_label, labels))
        matching_files = {
            path: entities
            for path, entities in files.items()
            if _normalise_entity_label(entities.get(entity)) in accepted_labels
        }
        if not matching_files:
            requested_label = labels[0] or "null"
            suggestion = _suggest_entity(entity, requested_label, files)
            raise UserError(
                f"`entities` asks for `{entity}: {requested_label}`, which no scan in {root} has. {suggestion}"
            )
        files = matching_files
    return files


def _validate_single_level(root: Path, files: Mapping[Path, Entities]) -> None:
    """Raise UserError if `files` are at several levels. A model could otherwise learn the level of each subject."""
    levels = set(map(get_derivative_level, files.values()))
    if len(levels) == 1:
        return
    level_names = sorted(filter(None, levels))
    descriptions = [*level_names, "no level"] if None in levels else level_names
    raise UserError(
        f"{root} holds scans at {join_with_and(descriptions)}. Choose one level with the cohort's `entities`, "
        f"such as {{desc: {level_names[-1]}}}."
    )


def _normalise_entity_label(label: str | None) -> str | None:
    """Remove letter case and leading zeros from an entity's label."""
    return None if label is None else label.casefold().lstrip("0")


def _suggest_entity(entity: str, requested_label: str, files: Mapping[Path, Entities]) -> str:
    """Suggest another label if some file has the entity, and otherwise another entity."""
    present_labels = {entities.get(entity) for entities in files.values()}
    if any(present_labels):
        return format_suggestion(requested_label, sorted(label or "null" for label in present_labels))
    return format_suggestion(entity, sorted({name for entities in files.values() for name in entities}))


def describe_scans(files: Mapping[Path, Entities]) -> Iterator[dict[str, str]]:
    """Yield the cells of `SCAN_COLUMNS` for each file.

    `run` joins the run index, the file's `RUN_ENTITIES`, and any `OPTIONAL_RUN_ENTITIES` that distinguish the file from
    another with the same subject, session, modality and `RUN_ENTITIES`.
    """
    paths_by_acquisition: dict[tuple[str, str, str, str], list[Path]] = {}
    for path, entities in files.items():
        run = _format_run(entities, RUN_ENTITIES)
        acquisition = (entities["sub"], entities.get("ses", ""), run, _get_modality(entities))
        paths_by_acquisition.setdefault(acquisition, []).append(path)
    for (subject, session, _, modality), image_paths in paths_by_acquisition.items():
        differing_entities = [
            entity for entity in OPTIONAL_RUN_ENTITIES if len({files[path].get(entity) for path in image_paths}) > 1
        ]
        for path in image_paths:
            yield {
                "subject": f"sub-{subject}",
                "session": f"ses-{session}" if session else "",
                "run": _format_run(files[path], [*RUN_ENTITIES, *differing_entities]),
                "modality": modality,
                "image": str(path),
            }


def _get_modality(entities: Entities) -> str:
    """Return a file's suffix, changed to mark a contrast agent: an enhanced T1w is a T1c."""
    if NO_AGENT_PATTERN.fullmatch(entities.get("ce", "none")):
        return entities["suffix"]
    return entities["suffix"].removesuffix("w") + "c"


def _format_run(entities: Entities, entity_names: Sequence[str]) -> str:
    """Join a file's run index and those of `entity_names` that the file has, as in "1-acq-fast"."""
    parts = [entities["run"]] if "run" in entities else []
    parts += [f"{name}-{entities[name]}" for name in entity_names if name in entities]
    return "-".join(parts)


def _read_label_file(path: Path, identifier_column: str, prefix: str) -> _LabelFile:
    """Read participants.tsv or a sessions file, if it exists. `prefix` is added to identifiers that lack it.

    Rows are indexed by session too, because some cohorts give each visit its own row of participants.tsv.

    Cells of `SCAN_COLUMNS` are discarded. Raise UserError if two rows have the same key and different cells.
    """
    # A broken link is a file that was not fetched, which `read_table` reports.
    if not os.path.lexists(path):
        return _LabelFile([], {})
    table = read_table(path, [identifier_column])
    rows: dict[tuple[str, str], Row] = {}
    for row in table.rows:
        identifier = prefix + row.cells.pop(identifier_column).removeprefix(prefix)
        session_cell = row.cells.pop("session_id", "")
        session = f"ses-{session_cell.removeprefix('ses-')}" if has_value(session_cell) else ""
        for column in SCAN_COLUMNS:
            row.cells.pop(column, None)
        first_row = rows.setdefault((identifier, session), row)
        if first_row.cells != row.cells:
            raise UserError(
                f"Lines {first_row.line_number} and {row.line_number} of {path} are both {identifier}, and disagree. "
                "Remove one."
            )
    return _LabelFile([column for column in table.columns if column not in (identifier_column, "session_id")], rows)


def _merge_labels(participant_row: Row | None, session_row: Row | None, sessions: _LabelFile) -> dict[str, str]:
    """Return a visit's labels, merged from its row of participants.tsv and its row of the subject's sessions file.

    A column that has a value in any row of `sessions` is read only from `session_row`, even if it is empty there. Every
    other column is read from `participant_row`.
    """
    session_columns = {
        column for row in sessions.rows.values() for column, cell in row.cells.items() if has_value(cell)
    }
    labels: dict[str, str] = {}
    if participant_row:
        labels |= {column: cell for column, cell in participant_row.cells.items() if column not in session_columns}
    if session_row:
        labels |= {column: cell for column, cell in session_row.cells.items() if column in session_columns}
    return labels
