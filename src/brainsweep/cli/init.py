"""`brainsweep init`: write a short study for a BIDS directory or a table, with the tasks that its columns suggest."""

import json
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from brainsweep.cli.column_roles import Role
from brainsweep.cli.proposals import Columns, TaskProposal, propose_column_types, propose_tasks
from brainsweep.cli.run import get_workflow_directory
from brainsweep.cohorts.bids import (
    find_anatomical_files,
    get_derivative_level,
    is_in_template_space,
    parse_entities,
    read_column_units,
)
from brainsweep.cohorts.columns import read_descriptive_columns
from brainsweep.cohorts.listing import build_listing
from brainsweep.cohorts.plan import Scan
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.base import OPEN_ENCODER_LINE
from brainsweep.config.cohorts import ColumnType
from brainsweep.config.study import Study
from brainsweep.tables.table import MissingHeaderError, Table, read_table
from brainsweep.utils.errors import ErrorCollector, UserError, print_message
from brainsweep.utils.files import write_text

RawSettings = dict[str, Any]  # settings as they are written in a study file, before validation

MAX_ENABLED_TASKS = 3  # further proposals are written as comments
MAX_COMMENTED_TASKS = 10
SINGLE_TASK_ROLES = (Role.DIAGNOSIS, Role.AGE, Role.SCORE, Role.SEX)  # a second such column mostly repeats the first
FMRIPREP_ENTITIES = {"space": None, "desc": "preproc"}  # select the bias-corrected scan in its native space
SLURM_PROFILE_DIRECTORY = Path("slurm")

# The usual names of two columns, in order of preference.
_SUBJECT_NOUNS = ("subject", "participant", "patient", "sub")
_IDENTIFIER_SUFFIXES = ("", "_id", " id", "id")
SUBJECT_COLUMN_NAMES = (
    *(noun + suffix for noun in _SUBJECT_NOUNS for suffix in _IDENTIFIER_SUFFIXES),
    "ptid",
    "rid",
    "id",
)
SESSION_COLUMN_NAMES = ("session", "session_id", "visit", "viscode")

_IMAGE_PATH_PATTERN = re.compile(r"\.(nii|nii\.gz|mgz|mgh|nrrd|nhdr|hdr|img|mnc)$", re.IGNORECASE)
_PLAIN_YAML_SCALAR_PATTERN = re.compile(r"[\w./][\w./-]*")

COLUMN_TYPES_COMMENT = (
    "  # Whole numbers can be measurements or codes. Correct `column_types` where a guess is wrong.\n"
)
DEFAULT_LEVELS_LINE = "levels: [P2, P7] # from P0, only cropped, to P7: bias-corrected, stripped and aligned"
REGIONS_COMMENT = "  # regions: {} # the volumes of FreeSurfer's regions, from T1 scans; it downloads a network\n"
LEVELS_UP_TO_P2 = ("P0", "P1", "P2")  # derivatives at these can still be compared at P2 and P7
STUDY_TEMPLATE = """\
# Check it with `brainsweep check {study_path}`, then run it with `brainsweep run {study_path}`.
cohorts:
{column_types_comment}  {cohort_name}: {cohort}

# Proposed from the columns: keep those that you want. The images must add to a task's `confounds`.
tasks:
{tasks}

{levels}
methods:
  ensemble: {{levels: [P7]}} # the recommended recipe, made to hold on other scanners; it needs an aligned level
  voxels: {{}} # a baseline: the downsampled volume
{regions}  # mvr: {{}} # a frozen 2D encoder: about 8 seconds a scan and fold on one core
folds: {fold_count}
{encoder} # open weights; the default, DINOv3, is gated
"""


def create_study_file(source_path: Path, study_path: Path, *, sheet: str | None, copy_slurm_profile: bool) -> None:
    """Write a study with one cohort and proposed tasks, and print its path.

    Parameters
    ----------
    source_path
        A BIDS directory, or a table with one row per scan.
    study_path
        The YAML file to create.
    sheet
        The sheet to read, if the table is a workbook with several.
    copy_slurm_profile
        Whether to also copy the Slurm profile into the working directory, for the user to edit.

    Raises
    ------
    UserError
        If a file to be written already exists, or if the source cannot be read as a cohort.
    """
    _require_absent(study_path)
    if copy_slurm_profile:
        _require_absent(SLURM_PROFILE_DIRECTORY / "config.yaml")

    if source_path.is_dir():
        cohort_name = _convert_to_name(source_path.resolve().name)
        cohort = _propose_bids_cohort(source_path)
    else:
        cohort_name = _convert_to_name(source_path.stem)
        cohort = _propose_table_cohort(source_path, sheet)
    scans, columns = _read_cohort(cohort_name, cohort)

    column_types = propose_column_types(columns)
    if column_types:
        cohort["column_types"] = column_types
    subjects = [scan.subject for scan in scans]
    stated_units = read_column_units(source_path) if source_path.is_dir() else {}
    proposals = propose_tasks(_apply_column_types(columns, column_types), subjects, stated_units)
    fold_count = max(2, min(5, len(set(subjects)) // 4))
    task_lines = _format_tasks(proposals, cohort_name, cohort, _propose_modalities(scans), fold_count)

    study_text = STUDY_TEMPLATE.format(
        study_path=_collapse_whitespace(shlex.quote(str(study_path))),
        column_types_comment=COLUMN_TYPES_COMMENT if column_types else "",
        cohort_name=cohort_name,
        cohort=_format_inline_yaml(cohort),
        tasks="\n".join(f"  {line}" for line in task_lines),
        levels=_format_levels(scans[0]),
        regions="" if is_in_template_space(Path(scans[0].image)) else REGIONS_COMMENT,
        fold_count=fold_count,
        encoder=OPEN_ENCODER_LINE,
    )
    write_text(study_path, study_text)
    if copy_slurm_profile:
        profile_directory = get_workflow_directory() / "slurm"
        shutil.copytree(profile_directory, SLURM_PROFILE_DIRECTORY, dirs_exist_ok=True, copy_function=shutil.copyfile)
    print(study_path)


def _require_absent(path: Path) -> None:
    """Raise `UserError` if `path` exists."""
    if path.exists():
        raise UserError(f"{path} exists, and is left as it is. Move it, or name another study with --out.")


def _propose_bids_cohort(bids_directory: Path) -> RawSettings:
    """Return the settings of a cohort for a BIDS directory: raw data, or the output of fMRIPrep or `brainsweep bids`.

    Of several levels, the one with the most scans is chosen, and then the last.
    """
    cohort: RawSettings = {"bids": str(bids_directory)}
    file_entities = [entities for _, entities in find_anatomical_files(bids_directory)]
    level_counts = Counter(filter(None, map(get_derivative_level, file_entities)))
    if level_counts:
        cohort["entities"] = {"desc": max(level_counts, key=lambda level: (level_counts[level], level))}
    elif any(entities.get("desc") == "preproc" for entities in file_entities):
        cohort["entities"] = FMRIPREP_ENTITIES
    return cohort


def _format_levels(scan: Scan) -> str:
    """Format the line `levels:` for a cohort of scans such as `scan`, without a level that they are already beyond."""
    level = get_derivative_level(parse_entities(Path(scan.image)))
    if level is None or level in LEVELS_UP_TO_P2:
        return DEFAULT_LEVELS_LINE
    return f"levels: [P7] # these scans are already at {level}. To compare levels, use the raw dataset"


def _propose_table_cohort(table_path: Path, sheet: str | None) -> RawSettings:
    """Return the settings of a cohort for a table, with the columns of the subjects, the sessions and the images."""
    table = _read_table_with_subjects(table_path, sheet)
    columns_by_role = {
        "subject": _find_first_column(table, SUBJECT_COLUMN_NAMES) or "subject",
        "session": _find_first_column(table, SESSION_COLUMN_NAMES) or "session",
        "image": _find_image_column(table),
    }
    if columns_by_role["subject"] == "id":
        print_message(
            "The column `id` is taken for the person. If it names a scan, give `columns: subject` a `pattern`."
        )
    cohort: RawSettings = {"table": str(table_path)}
    if sheet:
        cohort["sheet"] = sheet
    non_default_columns = {role: column for role, column in columns_by_role.items() if column != role}
    if non_default_columns:
        cohort["columns"] = non_default_columns
    return cohort


def _read_table_with_subjects(table_path: Path, sheet: str | None) -> Table:
    """Read a table whose header has one of `SUBJECT_COLUMN_NAMES`."""
    for subject_column in SUBJECT_COLUMN_NAMES:
        with suppress(MissingHeaderError):
            return read_table(table_path, [subject_column], sheet)
    raise UserError(f"{table_path} has no column that names the subject, such as subject, participant_id or ID.")


def _find_first_column(table: Table, candidate_names: Sequence[str]) -> str | None:
    """Return the first of `candidate_names` that is a column of `table`, or None."""
    return next((name for name in candidate_names if name in table.columns), None)


def _find_image_column(table: Table) -> str:
    """Return the column `image`, or else the first column in which every value has the extension of an image."""
    if "image" in table.columns:
        return "image"
    for column in table.columns:
        cells = table.get_values(column).values()
        if cells and all(_IMAGE_PATH_PATTERN.search(cell) for cell in cells):
            return column
    raise UserError(
        f"No column of {table.path} holds the scans' paths. Add one named `image`, or write the study yourself, with "
        '`images: {T1w: "scans/{subject}.nii.gz"}`.'
    )


def _read_cohort(cohort_name: str, cohort: RawSettings) -> tuple[list[Scan], Columns]:
    """Return the scans of a cohort, and the values of its columns other than those that identify a scan."""
    study = Study.model_validate({"cohorts": {cohort_name: cohort}})
    errors = ErrorCollector()
    listing = build_listing(study, cohort_name, errors)
    errors.raise_collected()
    columns = read_descriptive_columns(study, cohort_name, listing)
    for selector in listing.settings.columns.values():
        columns.pop(selector.column, None)
    return listing.scans, columns


def _apply_column_types(columns: Columns, column_types: dict[str, ColumnType]) -> Columns:
    """Convert the values of the categorical columns to text, so that no regression is proposed for them."""
    typed_columns = dict(columns)
    for column, column_type in column_types.items():
        if column_type == "categorical":
            typed_columns[column] = [None if value is None else str(value) for value in columns[column]]
    return typed_columns


def _propose_modalities(scans: Sequence[Scan]) -> list[str]:
    """Return a task's `modalities`: the most common one if there are several and none is T1w, or else an empty list."""
    modality_counts = Counter(scan.modality for scan in scans)
    if len(modality_counts) == 1 or "T1w" in modality_counts:
        return []
    most_common_modality, _ = modality_counts.most_common(1)[0]
    return [most_common_modality]


def _format_tasks(
    proposals: Sequence[TaskProposal], cohort_name: str, cohort: RawSettings, modalities: list[str], fold_count: int
) -> list[str]:
    """Format the lines under `tasks:`, with the first `MAX_ENABLED_TASKS` recommended proposals that can run enabled.

    Each candidate is tested by resolving the study against its tables. The other proposals follow as comments, with
    their errors if they have any. Without proposals, the only line is a commented example.
    """
    enabled_lines = []
    comments: list[list[str]] = []
    enabled_tasks: dict[str, RawSettings] = {}
    used_roles: set[Role] = set()
    for proposal in proposals:
        if proposal.kind == "survival" and proposal.event is None:
            advice = f"'{proposal.target}' looks like a time to an event. Use `kind: survival`, with its `event`."
            comments.append([advice])
            continue
        task_name = _convert_to_name(proposal.target)
        task = _build_task_settings(proposal, cohort_name, modalities)
        task_line = f"{task_name}: {_format_inline_yaml(task)}"
        if proposal.note:
            task_line += f" # {_collapse_whitespace(proposal.note)}"
        is_repeated = task_name in enabled_tasks or proposal.role in used_roles
        if not proposal.is_recommended or is_repeated or len(enabled_tasks) >= MAX_ENABLED_TASKS:
            comments.append([task_line])
            continue
        tasks = enabled_tasks | {task_name: task}
        error_message = _find_planning_error({"cohorts": {cohort_name: cohort}, "tasks": tasks, "folds": fold_count})
        if error_message:
            comments.append([_collapse_whitespace(error_message), task_line])
            continue
        enabled_lines.append(task_line)
        enabled_tasks = tasks
        if proposal.role in SINGLE_TASK_ROLES:
            used_roles.add(proposal.role)

    lines = enabled_lines + [f"# {line}" for comment in comments[:MAX_COMMENTED_TASKS] for line in comment]
    if len(comments) > MAX_COMMENTED_TASKS:
        lines.append(f"# {len(comments) - MAX_COMMENTED_TASKS} more columns could be targets too.")
    return lines or [f"# age: {{cohort: {cohort_name}, target: age, kind: regression, unit: years}}"]


def _build_task_settings(proposal: TaskProposal, cohort_name: str, modalities: list[str]) -> RawSettings:
    """Convert a proposal to the keys of a task, without the optional keys that are empty."""
    required_keys: RawSettings = {"cohort": cohort_name, "target": proposal.target, "kind": proposal.kind}
    optional_keys = {
        "unit": proposal.unit,
        "classes": proposal.classes,
        "positive": proposal.positive,
        "modalities": modalities,
        "event": proposal.event,
        "censored_at": proposal.censored_at,
        "confounds": proposal.confounds,
    }
    return required_keys | {key: value for key, value in optional_keys.items() if value}


def _find_planning_error(raw_study: RawSettings) -> str | None:
    """Resolve a study against its tables, and return the error message if that fails."""
    try:
        resolve_study(Study.model_validate(raw_study))
    except UserError as error:
        return str(error)
    return None


def _convert_to_name(text: str) -> str:
    """Convert text to a cohort or task name: at most 40 lower-case letters, digits and hyphens, or else "unnamed"."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return name[:40] or "unnamed"


def _collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace with one space, so that `text` fits in a YAML comment."""
    return " ".join(text.split())


def _format_inline_yaml(value: Any) -> str:
    """Format nested dictionaries and lists of strings and None as one line of YAML."""
    if value is None:
        return "null"
    if isinstance(value, dict):
        entries = [f"{_format_inline_yaml(key)}: {_format_inline_yaml(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_inline_yaml, value)) + "]"
    if _PLAIN_YAML_SCALAR_PATTERN.fullmatch(value) and value.lower() != "null":
        return value
    return json.dumps(value, ensure_ascii=False)
