"""Plan the simulated cohorts: copies of a cohort's scans, as other scanners might have acquired them.

A cohort has up to two. Invariant probes are fitted on its *copies*, each of which mixes several changes of scanner.
Every model is tested on its *trials*, each of which has a single change.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from brainsweep.cohorts.plan import COPIES_SUFFIX, TRIALS_SUFFIX, Case, CohortPlan, Plan, Scan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.preprocess.source import MIXED_CHANGES, SCANNER_CHANGES, SimulatedScanner
from brainsweep.utils.hashing import compute_digest, derive_seed
from brainsweep.utils.versions import STAGE_VERSIONS

MAX_DEFAULT_COPY_COUNT = 120
MAX_DEFAULT_TRIAL_SUBJECTS = 24
VISITS_PER_BATCH = 12  # as in a small cohort; with more, these jobs would finish long after the others


class _Simulation(NamedTuple):
    """One simulated visit of a subject."""

    subject: str
    change: str  # one of `SCANNER_CHANGES`, or `MIXED_CHANGES`
    draw_index: int  # distinguishes several simulations of one subject with one change


def add_simulated_cohorts(plan: Plan, cohort_name: str) -> None:
    """Add a cohort's trials to the plan, and its copies if a method needs them.

    Parameters
    ----------
    plan
        A plan that has its tasks and method levels. Its `cohorts` are modified in place.
    cohort_name
        A real cohort. Nothing is added unless it is the training cohort of a task other than a segmentation.
    """
    study = plan.study
    task_names = [
        name
        for name in plan.tasks
        if study.tasks[name].cohort == cohort_name and not isinstance(study.tasks[name], SegmentationSettings)
    ]
    scans_by_subject = _collect_first_case_scans(plan, cohort_name, task_names)
    if not scans_by_subject:
        return
    # A new subject does not change the relative order of the others.
    subjects = sorted(scans_by_subject, key=lambda subject: derive_seed(study.seed, "simulated", subject))

    simulations_by_suffix = {}
    if any(plan.get_copies_cohort(task, method) for task in task_names for method, _ in plan.list_candidates(task)):
        simulations_by_suffix[COPIES_SUFFIX] = _list_copies(subjects, study.robustness.copies)
    simulations_by_suffix[TRIALS_SUFFIX] = _list_trials(subjects, study.robustness.scans)
    levels: list[str] = sorted(study.levels)
    if SEGMENTED_LEVEL in plan.cohorts[cohort_name].levels:
        levels.append(SEGMENTED_LEVEL)
    for suffix, simulations in simulations_by_suffix.items():
        scans = _create_simulated_scans(plan.cohorts[cohort_name], simulations, scans_by_subject, study.seed)
        if scans:
            plan.cohorts[cohort_name + suffix] = CohortPlan(
                scans=scans, folds={}, levels=levels, simulated_from=cohort_name
            )


def list_simulated_cases(cohort: CohortPlan, cases: Sequence[Case]) -> list[Case]:
    """List the simulated copies of some cases.

    Parameters
    ----------
    cohort
        A simulated cohort.
    cases
        Cases of the cohort that `cohort` was simulated from.

    Returns
    -------
    list of Case
        One case for each simulation that covers all the scans of one of `cases`. Only `scans` differs from the
        original.
    """
    suffixes_by_scan: dict[str, list[str]] = {}
    for name, scan in cohort.scans.items():
        suffixes_by_scan.setdefault(scan.original_scan, []).append(name.removeprefix(scan.original_scan))
    simulated_cases = []
    for case in cases:
        for suffix in suffixes_by_scan.get(case.scans[0], []):
            scan_names = [name + suffix for name in case.scans]
            if all(name in cohort.scans for name in scan_names):
                simulated_cases.append(case.model_copy(update={"scans": scan_names}))
    return simulated_cases


def _collect_first_case_scans(plan: Plan, cohort_name: str, task_names: Sequence[str]) -> dict[str, list[str]]:
    """Return the scans of each subject's first case inside `train_on`, concatenated over the tasks."""
    scans_by_subject: dict[str, list[str]] = {}
    for task_name in task_names:
        cases = plan.tasks[task_name].cohorts[cohort_name].cases
        first_cases = {case.subject: case for case in reversed(cases) if not case.group}
        for subject, case in first_cases.items():
            scans_by_subject.setdefault(subject, []).extend(case.scans)
    return scans_by_subject


def _list_copies(subjects: Sequence[str], requested_count: int | None) -> list[_Simulation]:
    """List the simulations that invariant probes are fitted on, cycling through the subjects if there are too few.

    The count is `requested_count`, or by default one per subject up to `MAX_DEFAULT_COPY_COUNT`.
    """
    copy_count = requested_count or min(MAX_DEFAULT_COPY_COUNT, len(subjects))
    simulations = []
    for index in range(copy_count):
        draw_index, subject_index = divmod(index, len(subjects))
        simulations.append(_Simulation(subjects[subject_index], MIXED_CHANGES, draw_index))
    return simulations


def _list_trials(subjects: Sequence[str], requested_count: int | None) -> list[_Simulation]:
    """List the simulations that models are tested on. Successive subjects get alternate halves of the changes.

    The first `requested_count` subjects are used: by default about a fifth, up to `MAX_DEFAULT_TRIAL_SUBJECTS`.
    """
    default_count = min(MAX_DEFAULT_TRIAL_SUBJECTS, 1 + len(subjects) // 5)
    subject_count = default_count if requested_count is None else requested_count
    return [
        _Simulation(subject, change, draw_index=0)
        for index, subject in enumerate(subjects[:subject_count])
        for change in SCANNER_CHANGES[index % 2 :: 2]
    ]


def _create_simulated_scans(
    cohort: CohortPlan, simulations: Sequence[_Simulation], scans_by_subject: Mapping[str, list[str]], seed: int
) -> dict[str, Scan]:
    """Create the scans of a simulated cohort, by name."""
    scans = {}
    for index, (subject, change, draw_index) in enumerate(simulations):
        scanner = SimulatedScanner(change, derive_seed(seed, subject, change, draw_index))
        for scan in _copy_scans(cohort, scans_by_subject[subject], scanner, draw_index, index // VISITS_PER_BATCH):
            scans[scan.name] = scan
    return scans


def _copy_scans(
    cohort: CohortPlan, scan_names: Sequence[str], scanner: SimulatedScanner, draw_index: int, batch: int
) -> Iterator[Scan]:
    """Yield a copy of each named scan, and of each of their anchors, all acquired by one simulated scanner."""
    suffix = f"+{scanner.change}{draw_index or ''}"
    anchor_names = filter(None, (cohort.scans[name].anchor for name in scan_names))
    for name in (*scan_names, *anchor_names):
        scan = cohort.scans[name]
        yield scan.model_copy(
            update={
                "name": name + suffix,
                "anchor": scan.anchor + suffix if scan.anchor else None,
                "original_scan": name,
                "batch": batch,
                "scanner": scanner,
                "file_signature": compute_digest(scan.file_signature, scanner, STAGE_VERSIONS["simulate"]),
            }
        )
