"""Finding one person under two subject names.

A fingerprint is a short vector that describes the anatomy in an aligned volume. Two scans are taken to show one person
if their fingerprints correlate far more strongly than those of two different people do.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from brainsweep.cohorts.plan import Plan, Scan
from brainsweep.config.study import Study
from brainsweep.execution.jobs.preprocessing import FindDuplicateSubjects
from brainsweep.execution.readers.manifests import drop_failures, read_scan_records
from brainsweep.execution.readers.volumes import get_or_rebuild_volume
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.qc.fingerprint import FINGERPRINT_VERSION, compute_fingerprint, find_matches
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_json
from brainsweep.utils.hashing import compute_digest

MAX_LISTED_PAIRS = 40

type SubjectPair = tuple[str, str]  # each as "cohort/subject"


@dataclass(frozen=True)
class Fingerprints:
    """The fingerprints of one cohort's scans of one modality.

    Attributes
    ----------
    cohort
        The cohort's name.
    scans
        The scans, in the order of the rows of `values`.
    voxel_digests
        A digest of each raw scan's voxel data.
    values : ndarray of shape (scan_count, fingerprint_size)
    """

    cohort: str
    scans: list[Scan]
    voxel_digests: list[str]
    values: np.ndarray


def find_duplicate_subjects(job: FindDuplicateSubjects) -> None:
    """Compare the fingerprints of all scans whose overlap could inflate a score, and record that the search passed.

    Raises
    ------
    UserError
        If two subjects look like one person, and the study lists them under neither `same_person` nor
        `different_people`. The message gives both settings.
    """
    plan = job.plan
    descriptions = _find_undeclared_pairs(plan)
    if descriptions:
        raise UserError(_format_duplicates(plan.study, descriptions))
    write_json(job.get_output_path(), {"level": plan.fingerprint_level, "cohorts": plan.fingerprinted_cohorts})


def get_or_compute_fingerprints(plan: Plan, cohort: str, level: str, batch: int) -> Path:
    """Return the path of a batch's fingerprints, and compute them unless they are current.

    Parameters
    ----------
    plan
        The run's plan.
    cohort, level, batch
        The preprocessed batch. `level` is the plan's `fingerprint_level`.

    Returns
    -------
    Path
        A file with one array for each scan that was preprocessed successfully, under the scan's name.
    """
    records = drop_failures(read_scan_records(plan, cohort, level, [batch]))
    volume_keys = {scan: record["key"] for scan, record in records.items()}

    def compute_fingerprints() -> tuple[store.Arrays, dict[str, object]]:
        """Compute the fingerprint of each volume, with no metadata."""
        fingerprints = {}
        for scan, volume_key in volume_keys.items():
            volume = read_volume(get_or_rebuild_volume(plan, cohort, level, scan, volume_key))
            fingerprints[scan] = compute_fingerprint(volume, plan.study.preprocessing)
        return fingerprints, {}

    cache_key = compute_digest(FINGERPRINT_VERSION, volume_keys)
    return store.get_or_compute(paths.get_fingerprints_path(cohort, batch), cache_key, compute_fingerprints)


def _load_fingerprints(plan: Plan, cohort: str) -> dict[str, Fingerprints]:
    """Load a cohort's fingerprints, by case-folded modality. Any that are stale are first computed and stored."""
    level = str(plan.fingerprint_level)
    cohort_plan = plan.cohorts[cohort]
    values_by_scan: store.Arrays = {}
    for batch in cohort_plan.batches:
        values_by_scan |= store.load_arrays(get_or_compute_fingerprints(plan, cohort, level, batch))

    scans_by_modality: dict[str, list[Scan]] = {}
    for scan in cohort_plan.scans.values():
        if scan.name in values_by_scan:
            scans_by_modality.setdefault(scan.modality.casefold(), []).append(scan)

    records = read_scan_records(plan, cohort, level)
    fingerprints = {}
    for modality, scans in scans_by_modality.items():
        voxel_digests = [records[scan.name]["voxels"] for scan in scans]
        values = np.stack([values_by_scan[scan.name] for scan in scans])
        fingerprints[modality] = Fingerprints(cohort, scans, voxel_digests, values)
    return fingerprints


def _find_undeclared_pairs(plan: Plan) -> dict[SubjectPair, str]:
    """Find the pairs of subjects that look like one person, each with a line that describes the match.

    A pair that the study declares under `same_person` or `different_people` is omitted.
    """
    study = plan.study
    fingerprints = {cohort: _load_fingerprints(plan, cohort) for cohort in plan.fingerprinted_cohorts}
    # A training cohort is compared with itself and its external cohorts, and an evaluated cohort with each corpus.
    task_pairs = {(cohort, source) for cohort in plan.cohorts for source in study.list_scored_cohorts(cohort)}
    corpus_pairs = {
        (cohort, corpus) for cohort in study.evaluated_cohorts for corpus in study.corpus_cohorts - {cohort}
    }

    descriptions: dict[SubjectPair, str] = {}
    for first_cohort, second_cohort in sorted(task_pairs | corpus_pairs):
        if first_cohort not in fingerprints or second_cohort not in fingerprints:
            continue
        is_corpus = (first_cohort, second_cohort) not in task_pairs
        for modality in sorted(fingerprints[first_cohort].keys() & fingerprints[second_cohort].keys()):
            first = fingerprints[first_cohort][modality]
            second = fingerprints[second_cohort][modality]
            for pair, description in _iterate_matching_subjects(first, second, is_corpus=is_corpus):
                if not _is_declared(study, pair):
                    descriptions[pair] = description
    return descriptions


def _iterate_matching_subjects(
    first: Fingerprints, second: Fingerprints, *, is_corpus: bool
) -> Iterator[tuple[SubjectPair, str]]:
    """Yield the subjects of each pair of matching scans, and a line that describes the match.

    If `second` is a corpus, a pair with the same subject name or identical voxels is skipped, because the corpus's
    overlap audit already handles it.
    """
    subjects = [scan.subject for scan in first.scans]
    other_values = None if second is first else second.values
    for match in find_matches(first.values, subjects, other_values):
        scan = first.scans[match.row]
        other_scan = second.scans[match.other_row]
        has_same_voxels = first.voxel_digests[match.row] == second.voxel_digests[match.other_row]
        if is_corpus and (scan.person_key == other_scan.person_key or has_same_voxels):
            continue
        pair = (f"{first.cohort}/{scan.subject}", f"{second.cohort}/{other_scan.subject}")
        description = (
            f"  {scan.name} of '{first.cohort}' and {other_scan.name} of '{second.cohort}' correlate at "
            f"{match.correlation:.2f}, where two people's do at {match.typical_correlation:.2f}"
        )
        yield pair, description


def _is_declared(study: Study, pair: SubjectPair) -> bool:
    """Return whether one group of the study's `same_person` or `different_people` contains both subjects."""
    return any(set(pair) <= set(group) for group in study.same_person + study.different_people)


def _format_duplicates(study: Study, descriptions: dict[SubjectPair, str]) -> str:
    """Format the error message that lists the matches, with the two settings that would resolve them."""
    pairs = list(descriptions)
    same_person = _merge_groups(study.same_person, pairs)
    different_people = [*study.different_people, *pairs]
    lines = [
        f"{len(pairs)} pairs of subjects look like one person each, which would make the scores optimistic.",
        *list(descriptions.values())[:MAX_LISTED_PAIRS],
        "If they are, add this to the study:",
        f"  same_person: {json.dumps(same_person, ensure_ascii=False)}",
        "If they are two people, such as twins, add this:",
        f"  different_people: {json.dumps(different_people, ensure_ascii=False)}",
    ]
    return "\n".join(lines)


def _merge_groups(groups: Sequence[Sequence[str]], pairs: Sequence[SubjectPair]) -> list[list[str]]:
    """Add `pairs` to `groups` of subjects, merging each pair with every group that shares a subject with it."""
    merged_groups = [list(group) for group in groups]
    for pair in pairs:
        overlapping_groups = [group for group in merged_groups if set(pair) & set(group)]
        merged_groups = [group for group in merged_groups if group not in overlapping_groups]
        subjects = [subject for group in overlapping_groups for subject in group]
        merged_groups.append(list(dict.fromkeys([*subjects, *pair])))
    return merged_groups
