"""Select a task's cases: the visits that the task predicts, with their scans and their true values."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from brainsweep.cohorts.columns import fit_label_variables
from brainsweep.cohorts.controls import ControlSelector
from brainsweep.cohorts.listing import LATER_RUN_REASON, CohortListing, find_excluded_subjects
from brainsweep.cohorts.plan import Case, CohortCases, Exclusions, Scan, TaskPlan
from brainsweep.cohorts.scans import DEFAULT_MODALITY, compute_path_signature
from brainsweep.cohorts.sites import find_site_columns
from brainsweep.cohorts.subjects import format_visit_name, get_subject_identity, split_qualified_names
from brainsweep.config.study import Study
from brainsweep.config.tasks import SegmentationSettings, TaskSettings
from brainsweep.tables.cells import normalise_column_name, normalise_label
from brainsweep.tables.sessions import is_order_certain
from brainsweep.tables.table import Row, describe_broken_link
from brainsweep.tasks.base import Task, Truth
from brainsweep.tasks.capabilities import CategoricalTask
from brainsweep.tasks.factory import create_task
from brainsweep.utils.errors import UserError
from brainsweep.utils.text import format_suggestion, format_truncated_list

LATER_VISIT_REASON = "an earlier visit"  # completes "left out with"
MIN_GROUP_SIZE = 3  # subjects; a smaller group outside `train_on` would get no estimate anyway


class _DroppedVisit(NamedTuple):
    """A visit that lacks a scan or a target."""

    subject: str
    reason: str
    truth: Truth | None
    group: str  # as in `Case`


def plan_task(study: Study, task_name: str, listings: Mapping[str, CohortListing]) -> TaskPlan:
    """Resolve a task's modalities, cases, classes and label schema from the tables.

    Parameters
    ----------
    study
        The study.
    task_name
        The task to plan.
    listings
        The listing of each cohort, including all the cohorts that the task uses.

    Raises
    ------
    UserError
        If a cohort gives the task no cases, if the labels are ambiguous, or if a whole class or group would be lost.
    """
    settings = study.tasks[task_name]
    task = create_task(settings)
    training_listing = listings[settings.cohort]
    modalities = _resolve_modalities(task_name, settings, training_listing)
    ControlSelector(task_name, settings.controls, training_listing.table).validate_values()
    truths_by_cohort = {
        name: task.read_truths(listings[name].table, task_name) for name in (settings.cohort, *settings.external)
    }

    cohorts = {}
    for name, truths in truths_by_cohort.items():
        training_subjects = _find_training_subjects(study, settings.cohort, name, listings)
        cohorts[name] = _CaseSelector(task_name, task, modalities, listings[name], truths, training_subjects).select()
        cohorts[name].site_columns = find_site_columns(study, settings, listings[name])

    task_plan = TaskPlan(modalities=modalities, classes=[], cohorts=cohorts)
    if isinstance(task, CategoricalTask):
        values = dict.fromkeys(truth for truths in truths_by_cohort.values() for truth in truths.values())
        cases_by_cohort = {name: cohort_cases.cases for name, cohort_cases in cohorts.items()}
        task_plan.classes = task.resolve_classes(task_name, cases_by_cohort, values)
        other_values = filter(task.is_in_other_class, values)
        task_plan.other_class_values = sorted({normalise_label(str(value)) for value in other_values})
    resolved_task = create_task(settings, task_plan.classes)
    task_plan.label_variables = fit_label_variables(study, resolved_task, task_plan, listings)
    return task_plan


def _resolve_modalities(task_name: str, task: TaskSettings, listing: CohortListing) -> list[str]:
    """Return the task's modalities as the cohort spells them. The default is the cohort's only modality, or T1w."""
    spellings = {scan.modality.casefold(): scan.modality for scan in listing.scans}
    default_modalities = list(spellings.values()) if len(spellings) == 1 else [DEFAULT_MODALITY]
    modalities = task.modalities or default_modalities
    for modality in modalities:
        if modality.casefold() not in spellings:
            raise UserError(
                f"Task '{task_name}' needs the modality '{modality}', which {listing.table.path} lacks. "
                f"Set its `modalities`. {format_suggestion(modality, spellings.values())}"
            )
    return [spellings[modality.casefold()] for modality in modalities]


def _find_training_subjects(
    study: Study, training_name: str, cohort_name: str, listings: Mapping[str, CohortListing]
) -> set[str]:
    """Return the subjects of the external cohort `cohort_name` who are also in the cohort `training_name`.

    These are the subjects that `same_person` links, and those that both cohorts read from the same file under the same
    normalised name. For the training cohort itself, the result is empty.
    """
    if cohort_name == training_name:
        return set()
    declared_names: set[str] = set()
    for entries in map(split_qualified_names, study.same_person):
        if any(entry.cohort == training_name for entry in entries):
            declared_names.update(entry.subject for entry in entries if entry.cohort == cohort_name)
    training_identities = set(map(get_subject_identity, listings[training_name].rows.values()))
    rows = listings[cohort_name].rows
    return {
        scan.subject
        for scan in listings[cohort_name].scans
        if get_subject_identity(rows[scan.name]) in training_identities
        or rows[scan.name].cells["subject"] in declared_names
    }


class _CaseSelector:
    """Goes once through the visits of one cohort, and makes each a case of one task or records why it is excluded.

    Parameters
    ----------
    task_name, task
        The task.
    modalities
        The modalities that a case must have.
    listing
        The cohort's listing.
    truths
        The value of the target in each row that has one.
    training_subjects
        The subjects to exclude because the task's models are trained on them.
    """

    def __init__(
        self,
        task_name: str,
        task: Task,
        modalities: Sequence[str],
        listing: CohortListing,
        truths: Mapping[Row, Truth],
        training_subjects: Collection[str],
    ) -> None:
        self.task_name = task_name
        self.settings = task.settings
        self.categorical_task = task if isinstance(task, CategoricalTask) else None
        self.is_segmentation = isinstance(task.settings, SegmentationSettings)
        self.label_name = " or ".join(task.settings.label_columns)
        self.modalities = modalities
        self.listing = listing
        self.truths = truths
        self.training_subjects = training_subjects
        self.controls = ControlSelector(task_name, task.settings.controls, listing.table)

        self.cases: list[Case] = []
        self.exclusions: Exclusions = {}
        self.subjects_by_reason: Exclusions = {}
        self.dropped_visits: list[_DroppedVisit] = []

    def select(self) -> CohortCases:
        """Select and validate the cases."""
        for _, visit_scans in groupby(self.listing.scans, lambda scan: (scan.subject, scan.session)):
            self._add_visit(list(visit_scans))
        self._validate_cases()
        if self.is_segmentation and not self.listing.settings.synthetic:
            self._record_mask_signatures()
        excluded_subjects = find_excluded_subjects(self.subjects_by_reason, {case.subject for case in self.cases})
        return CohortCases(cases=self.cases, exclusions=self.exclusions, excluded_subjects=excluded_subjects)

    def _add_visit(self, visit_scans: Sequence[Scan]) -> None:
        """Append the visit to the cases, or to the exclusions.

        With `visits: first`, the visits after a subject's first case are excluded. A case uses the first run of each
        modality, and the later runs are recorded as exclusions.
        """
        first_scan = visit_scans[0]
        subject = first_scan.subject
        visit_name = format_visit_name(subject, first_scan.session)
        if self.settings.visits == "first" and self.cases and self.cases[-1].subject == subject:
            if not first_scan.is_alias:
                self._validate_session_order(subject, self.cases[-1].session, first_scan.session)
            self.exclusions.setdefault(LATER_VISIT_REASON, []).append(visit_name)
            return

        first_runs = {scan.modality.casefold(): scan.name for scan in reversed(visit_scans)}
        scan_names = [first_runs.get(modality.casefold(), "") for modality in self.modalities]
        # A mask belongs to one scan. A label belongs to the visit, whichever of the visit's rows holds it.
        if self.is_segmentation:
            rows = [self.listing.rows[name] for name in scan_names[:1] if name]
        else:
            rows = [self.listing.rows[scan.name] for scan in visit_scans]
        table_value = self._read_visit_truth(subject, rows)
        truth = table_value
        if self.categorical_task and table_value is not None:
            truth = self.categorical_task.map_to_class(table_value)

        if subject in self.training_subjects:
            reason = f"the same person in {self.settings.cohort}"
        elif not all(scan_names):
            reason = f"no {self.modalities[scan_names.index('')]}"
        elif table_value is None:
            reason = f"no {self.label_name}"
        elif truth is None:
            reason = f"'{table_value}', in no class"
        else:
            group = self.controls.get_group(rows)
            case = Case(subject=subject, session=first_scan.session, scans=scan_names, truth=truth, group=group)
            self.cases.append(case)
            for scan in visit_scans:
                if scan.name not in scan_names and first_runs[scan.modality.casefold()] in scan_names:
                    self.exclusions.setdefault(LATER_RUN_REASON, []).append(scan.name)
            return

        self.exclusions.setdefault(reason, []).append(visit_name)
        self.subjects_by_reason.setdefault(reason, []).append(subject)
        if subject not in self.training_subjects:
            self.dropped_visits.append(_DroppedVisit(subject, reason, truth, self.controls.get_group(rows)))

    def _read_visit_truth(self, subject: str, rows: Sequence[Row]) -> Truth | None:
        """Return the target's value in the rows of one visit, if any. Raise UserError if the rows disagree."""
        truths = {row: self.truths[row] for row in rows if row in self.truths}
        if len(truths) > 1 and len({normalise_label(str(truth)) for truth in truths.values()}) > 1:
            lines = format_truncated_list(row.line_number for row in truths)
            raise UserError(
                f"Lines {lines} of {rows[0].path} are one visit of {subject}, but disagree on '{self.label_name}'. "
                "Correct them."
            )
        return next(iter(truths.values()), None)

    def _validate_session_order(self, subject: str, first_session: str, later_session: str) -> None:
        """Raise UserError if the names of two sessions do not show which came first."""
        if not is_order_certain(first_session, later_session):
            raise UserError(
                f"Task '{self.task_name}' uses each subject's first visit, but the names '{first_session}' and "
                f"'{later_session}' of {subject} do not say which came first. Number the sessions, or write dates as "
                "2024-01-31, or set `visits: all`."
            )

    def _validate_cases(self) -> None:
        """Raise UserError if no case can be scored, if a class or group is lost, or if two visits share an image."""
        table_path = self.listing.table.path
        if not self.cases:
            reasons = "; ".join(f"{len(visits)} have {reason}" for reason, visits in self.exclusions.items())
            raise UserError(
                f"Task '{self.task_name}' has no cases in {table_path}: {reasons}. Check its `target` and `modalities`."
            )
        self._validate_dropped_visits()
        if all(case.group for case in self.cases):
            raise UserError(
                f"No case of task '{self.task_name}' in {table_path} is in its `train_on`, so none can be scored. "
                "If it spells them differently, use `recode`. For a cohort with no controls, use `brainsweep predict`."
            )
        images = {scan.name: scan.image for scan in self.listing.scans}
        visit_counts = Counter((case.subject, images[case.scans[0]]) for case in self.cases)
        for (subject, image), visit_count in visit_counts.items():
            if visit_count > 1:
                raise UserError(
                    f"Task '{self.task_name}' would use {image} for {visit_count} visits of {subject}. "
                    "Give each its own scan."
                )

    def _validate_dropped_visits(self) -> None:
        """Raise UserError if a class, or a group outside `train_on`, has visits and none of them is a case.

        Only subjects who have no case are counted. A group is ignored if it has fewer than `MIN_GROUP_SIZE` of them, or
        if it is defined by a missing `train_on` value.
        """
        kept_classes = {normalise_label(str(case.truth)) for case in self.cases}
        kept_groups = {case.group for case in self.cases}
        kept_subjects = {case.subject for case in self.cases}
        lost_visits = [visit for visit in self.dropped_visits if visit.subject not in kept_subjects]
        blank_groups = [f"no {normalise_column_name(name)}" for name in self.settings.controls]
        for visit in lost_visits:
            if self.categorical_task and visit.truth and normalise_label(str(visit.truth)) not in kept_classes:
                class_visits = [other for other in lost_visits if other.truth == visit.truth]
                raise self._create_dropped_visits_error(f"the class '{visit.truth}'", class_visits)
            is_named_group = visit.group and not any(blank_group in visit.group for blank_group in blank_groups)
            if is_named_group and visit.group not in kept_groups:
                group_visits = [other for other in lost_visits if other.group == visit.group]
                if len({other.subject for other in group_visits}) >= MIN_GROUP_SIZE:
                    raise self._create_dropped_visits_error(f"the group '{visit.group}'", group_visits)

    def _create_dropped_visits_error(self, description: str, visits: Sequence[_DroppedVisit]) -> UserError:
        """Create the error about a class or group whose `visits` were all dropped."""
        subjects = list(dict.fromkeys(visit.subject for visit in visits))
        reasons = " or ".join(dict.fromkeys(visit.reason for visit in visits))
        return UserError(
            f"Task '{self.task_name}' would lose the whole of {description} in {self.listing.table.path}, since its "
            f"{len(subjects)} subjects have {reasons}: {format_truncated_list(subjects, 4)}. Supply what they lack, or "
            "leave them out with the cohort's `where` or `exclude`."
        )

    def _record_mask_signatures(self) -> None:
        """Set the `mask_signature` of each case. Raise UserError if a mask does not exist."""
        missing_masks = [str(case.truth) for case in self.cases if not Path(str(case.truth)).exists()]
        if missing_masks:
            raise UserError(
                f"{len(missing_masks)} of the masks of task '{self.task_name}' cannot be found: "
                f"{format_truncated_list(missing_masks, 5)}. {describe_broken_link(Path(missing_masks[0]))}"
            )
        for case in self.cases:
            case.mask_signature = compute_path_signature(Path(str(case.truth)))
