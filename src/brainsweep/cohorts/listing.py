"""Build a cohort's listing: its scans and their table rows.

The rows come from a table, a BIDS directory, a pool of other cohorts, or the generator of synthetic cohorts.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from brainsweep.cohorts.bids import (
    NO_PARTICIPANT_ROW_REASON,
    describe_prior_preprocessing,
    locate_participants_file,
    read_bids_table,
)
from brainsweep.cohorts.column_types import infer_column_types, list_cohort_tasks
from brainsweep.cohorts.joins import join_tables
from brainsweep.cohorts.plan import Exclusions, Scan
from brainsweep.cohorts.scans import (
    DEFAULT_MODALITY,
    assign_anchors,
    create_scans,
    format_scan_name,
    record_file_signatures,
    sort_scans,
)
from brainsweep.cohorts.source_tables import (
    build_synthetic_table,
    clean_table,
    expand_image_templates,
    filter_rows,
    read_source_table,
)
from brainsweep.cohorts.subjects import (
    MEMBER_SUBJECT_CELL,
    ORIGIN_CELL,
    merge_declared_subjects,
    merge_overlapping_members,
    record_visit_counts,
    validate_subject_spelling,
)
from brainsweep.config.cohorts import CohortSettings, ColumnType
from brainsweep.config.study import Study
from brainsweep.tables.cells import has_value
from brainsweep.tables.table import Row, Table
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.text import format_suggestion, format_truncated_list

# Completes "left out with". This is the only reason whose exclusions are scan names.
LATER_RUN_REASON = "an earlier run"


@dataclass(frozen=True)
class CohortListing:
    """The scans of one cohort, with the table rows that describe them.

    Attributes
    ----------
    settings
        The cohort's settings.
    table
        The cohort's table, reduced to the rows of `scans`, in the same order.
    scans
        The scans, sorted by subject, visit and run.
    rows
        The row of each scan, by scan name.
    exclusions
        The subject of each excluded row, by reason.
    messages
        Other effects of the cohort's settings, which `brainsweep check` prints.
    column_types
        The type of each column.
    excluded_subjects
        The subjects in `exclusions` who have no scan left, by reason.
    """

    settings: CohortSettings
    table: Table
    scans: list[Scan]
    rows: dict[str, Row]
    exclusions: Exclusions
    messages: list[str]
    column_types: dict[str, ColumnType]
    excluded_subjects: Exclusions


def build_listing(study: Study, cohort_name: str, errors: ErrorCollector) -> CohortListing:
    """Read a cohort's tables, apply its settings, and list the scans that remain. No image is opened.

    Parameters
    ----------
    study
        The study.
    cohort_name
        The cohort to list.
    errors
        Collects the errors about image files, which do not prevent the rest of the study from being checked.

    Raises
    ------
    UserError
        If the tables are unreadable or ambiguous, or if no scan remains.
    """
    cohort = study.cohorts[cohort_name]
    exclusions: Exclusions = {}
    messages: list[str] = []
    table = _load_scan_table(study, cohort_name, exclusions, messages)
    validate_subject_spelling(study, cohort_name, table)
    scans, rows = create_scans(table)
    if not scans:
        raise UserError(
            f"The cohort '{cohort_name}' lists no scans that are kept. Check {table.path}, `where` and `exclude`."
        )

    scans, merged_subjects = merge_overlapping_members(study, cohort_name, scans, rows)
    if merged_subjects:
        examples = format_truncated_list(merged_subjects, 4)
        messages.append(f"{len(merged_subjects)} people are in several parts of one table, and count once: {examples}")
    merge_declared_subjects(study, cohort_name, scans, rows)
    scans = sort_scans(scans)
    assign_anchors(scans)
    # A BIDS directory holds whatever was acquired, whereas a table lists the scans that the user chose.
    if cohort.bids or any(study.cohorts[member].bids for member in cohort.pool):
        scans = _drop_unused_modalities(study, cohort_name, scans, exclusions)
        scans = _drop_later_runs(study, cohort_name, scans, exclusions)
    with errors.collect():
        record_file_signatures(study, cohort_name, scans, rows)

    rows = {scan.name: rows[scan.name] for scan in scans}
    table = replace(table, rows=list(rows.values()))
    kept_subjects = {subject for scan in scans for subject in (scan.subject, rows[scan.name].cells["subject"])}
    return CohortListing(
        settings=cohort,
        table=table,
        scans=scans,
        rows=rows,
        exclusions=exclusions,
        messages=messages,
        column_types=infer_column_types(study, cohort_name, table),
        excluded_subjects=find_excluded_subjects(exclusions, kept_subjects),
    )


def find_excluded_subjects(exclusions: Exclusions, kept_subjects: Collection[str]) -> Exclusions:
    """Return the subjects who were excluded entirely, each under the last reason that lists them.

    Parameters
    ----------
    exclusions
        Subjects by reason. The reasons are in the order of application, so the last removed the subject's last row.
    kept_subjects
        The subjects who still have a scan or a case.
    """
    last_reasons = {subject: reason for reason, subjects in exclusions.items() for subject in subjects}
    excluded_subjects: Exclusions = {}
    for subject, reason in last_reasons.items():
        if subject not in kept_subjects and reason != LATER_RUN_REASON:
            excluded_subjects.setdefault(reason, []).append(subject)
    return excluded_subjects


def _load_scan_table(study: Study, cohort_name: str, exclusions: Exclusions, messages: list[str]) -> Table:
    """Return a cohort's table with one row per scan, after `exclude`, `join`, `recode`, `missing` and `where`.

    Dropped rows are recorded in `exclusions`, and messages for `brainsweep check` are appended to `messages`.
    """
    cohort = study.cohorts[cohort_name]
    table = _read_source(study, cohort_name, exclusions, messages)
    origin_path = locate_participants_file(cohort.bids) if cohort.bids else table.path
    origin = str(origin_path.resolve())
    for row in table.rows:
        row.cells.setdefault(ORIGIN_CELL, origin)
    record_visit_counts(table, cohort)

    subjects = {row.cells["subject"] for row in table.rows}
    table = _exclude_rows(table, lambda row: row.cells["subject"] in cohort.exclude, exclusions)
    table = join_tables(table, cohort, messages)
    messages += clean_table(table, cohort)
    table = filter_rows(table, cohort.where, exclusions)
    if cohort.images:
        table = expand_image_templates(table, cohort.images, exclusions)
    return _exclude_scans(table, set(cohort.exclude) - subjects, subjects, exclusions)


def _read_source(study: Study, cohort_name: str, exclusions: Exclusions, messages: list[str]) -> Table:
    """Read or generate a cohort's rows from whichever of `table`, `bids`, `pool` and `synthetic` is set.

    The paths in a table's `image` column are joined to the table's directory, unless the cohort has `images`.
    """
    cohort = study.cohorts[cohort_name]
    if cohort.table:
        table = read_source_table(cohort, cohort.table)
        if not cohort.images:
            for row in table.rows:
                if has_value(row.cells["image"]):
                    row.cells["image"] = str(row.get_file_path("image"))
        return table
    if cohort.bids:
        table = read_bids_table(cohort.bids, cohort.entities, exclusions)
        messages += describe_prior_preprocessing(table)
        if cohort.join:  # a joined table may hold the labels that participants.tsv lacks
            exclusions.pop(NO_PARTICIPANT_ROW_REASON, None)
        return table
    if cohort.pool:
        return _concatenate_members(study, cohort_name, exclusions, messages)
    return build_synthetic_table(cohort_name, cohort)


def _concatenate_members(study: Study, pool_name: str, exclusions: Exclusions, messages: list[str]) -> Table:
    """Concatenate the tables of a pool's members.

    Datasets number their subjects alike, so each subject's name is prefixed with the name of its member.

    The column `source` is set to the member's name. Raise UserError if a member is synthetic.
    """
    columns = {"source": None}
    rows = []
    for member in study.cohorts[pool_name].pool:
        if study.cohorts[member].synthetic:
            raise UserError(f"The cohort '{pool_name}' pools the synthetic '{member}'. Make one larger cohort instead.")
        member_exclusions: Exclusions = {}
        member_messages: list[str] = []
        table = _load_scan_table(study, member, member_exclusions, member_messages)
        columns |= dict.fromkeys(table.columns)
        for row in table.rows:
            subject = row.cells["subject"]
            row.cells["source"] = member
            row.cells["subject"] = f"{member}-{subject}" if subject else ""
            row.cells[MEMBER_SUBJECT_CELL] = subject
        rows += table.rows
        for reason, subjects in member_exclusions.items():
            exclusions[f"{reason}, in {member}"] = [f"{member}-{subject}" for subject in subjects]
        messages += [f"in {member}, {message}" for message in member_messages]
    return Table(Path(f"the pool '{pool_name}'"), list(columns), rows)


def _exclude_scans(table: Table, scan_names: set[str], subjects: Collection[str], exclusions: Exclusions) -> Table:
    """Drop the scans that `exclude` names. If a name is unknown, raise UserError and suggest one of `subjects`."""
    if not scan_names:
        return table
    names_by_row = {row: format_scan_name(row) for row in table.rows}
    unknown_names = scan_names - set(names_by_row.values())
    if unknown_names:
        unknown_name = min(unknown_names)
        raise UserError(
            f"`exclude` lists '{unknown_name}', which is no subject or scan of {table.path}. "
            + format_suggestion(unknown_name, sorted(subjects))
        )
    return _exclude_rows(table, lambda row: names_by_row[row] in scan_names, exclusions)


def _exclude_rows(table: Table, is_excluded: Callable[[Row], bool], exclusions: Exclusions) -> Table:
    """Drop the rows that satisfy `is_excluded`, and record their subjects under the reason `exclude`."""
    kept_rows = []
    for row in table.rows:
        if is_excluded(row):
            exclusions.setdefault("`exclude`", []).append(row.cells["subject"])
        else:
            kept_rows.append(row)
    return replace(table, rows=kept_rows)


def _drop_unused_modalities(study: Study, cohort_name: str, scans: list[Scan], exclusions: Exclusions) -> list[Scan]:
    """Keep the scans whose modality a task uses, and their anchors. A pretraining corpus keeps every scan.

    Every scan is also kept if the cohort has no task, only one modality, or no modality that a task uses. The subjects
    of dropped scans are recorded in `exclusions`.
    """
    tasks = list_cohort_tasks(study, cohort_name)
    if cohort_name in study.corpus_cohorts or not tasks or len({scan.modality for scan in scans}) == 1:
        return scans
    used_modalities = {modality.casefold() for task in tasks for modality in task.modalities or [DEFAULT_MODALITY]}
    used_scans = [scan for scan in scans if scan.modality.casefold() in used_modalities]
    if not used_scans:  # planning the task then reports which modalities the cohort does have
        return scans
    kept_names = {name for scan in used_scans for name in (scan.name, scan.anchor)}
    for scan in scans:
        if scan.name not in kept_names:
            exclusions.setdefault(f"a {scan.modality} scan that no task uses", []).append(scan.subject)
    return [scan for scan in scans if scan.name in kept_names]


def _drop_later_runs(study: Study, cohort_name: str, scans: list[Scan], exclusions: Exclusions) -> list[Scan]:
    """Keep the first run and echo of each modality of a visit, unless pretraining uses the cohort's scans.

    A cohort with no task keeps every run, and so does a pool member that is read from a table. The names of dropped
    scans are recorded in `exclusions`.
    """
    if is_used_for_pretraining(study, cohort_name) or not list_cohort_tasks(study, cohort_name):
        return scans
    # In a table, the label may be in the row of a later run.
    table_members = {member for member in study.cohorts[cohort_name].pool if study.cohorts[member].table}
    first_runs: dict[tuple[str, str, str], Scan] = {}
    kept_scans = []
    for scan in scans:
        first_run = first_runs.setdefault((scan.subject, scan.session, scan.modality), scan)
        if first_run is scan or scan.source in table_members:
            kept_scans.append(scan)
        else:
            exclusions.setdefault(LATER_RUN_REASON, []).append(scan.name)
    return kept_scans


def is_used_for_pretraining(study: Study, cohort_name: str) -> bool:
    """Return whether a cohort is a method's corpus, or is a training cohort whose folds an encoder is pretrained on."""
    if cohort_name in study.corpus_cohorts:
        return True
    is_training_cohort = any(task.cohort == cohort_name for task in study.tasks.values())
    return is_training_cohort and any(method.is_fitted_per_fold for method in study.pretraining_methods.values())
