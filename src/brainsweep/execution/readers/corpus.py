"""Selecting the scans that a method learns from without labels, and auditing their overlap with evaluated cohorts.

A corpus is the set of those scans. A scan is matched to another by any of three identifiers: its file's path, its voxel
data and its subject's name. The audit is that of the paper's table A6.
"""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from brainsweep.cohorts.plan import Plan, Scan
from brainsweep.execution.readers.manifests import drop_failures, read_excluded_scans, read_scan_records
from brainsweep.utils.errors import UserError
from brainsweep.utils.hashing import compute_digest

IDENTIFIER_KINDS = ("path", "voxels", "subject")
MIN_CORPUS_SIZE = 2

type IdentifierSets = Mapping[str, Collection[str]]  # the identifiers of several scans, by kind


@dataclass(frozen=True)
class CorpusScan:
    """A scan, with the identifiers by which it is matched.

    Attributes
    ----------
    cohort, name
        The names of the cohort and of the scan.
    identifiers
        One value for each of `IDENTIFIER_KINDS`. They are digests, because they are saved with a pretrained encoder.
    source
        The cohort's name, followed by the scan's value in the table's `source` column, if it has one.
    """

    cohort: str
    name: str
    identifiers: Mapping[str, str]
    source: str


@dataclass(frozen=True)
class Corpus:
    """The scans that a method learns from.

    Attributes
    ----------
    selected
        The scans that are trained on.
    candidates
        The scans that they were selected from, including other scans of the same subjects.
    """

    selected: list[CorpusScan]
    candidates: list[CorpusScan]

    def count_by_source(self) -> dict[str, int]:
        """Count the selected scans of each source, largest first, as in the paper's table A1."""
        return dict(Counter(scan.source for scan in self.selected).most_common())

    def collect_subject_identifiers(self) -> dict[str, set[str]]:
        """Collect, by kind, the identifiers of every candidate scan whose subject matches a selected scan.

        A subject is then recognised even by a scan that was not selected.
        """
        subject_scans = _select_matching_subjects(self.candidates, _collect_identifiers(self.selected))
        return _collect_identifiers(subject_scans)


def read_corpus_scans(plan: Plan, cohort: str, level: str, batches: Sequence[int] | None = None) -> list[CorpusScan]:
    """Read the identifiers of a cohort's usable scans.

    Parameters
    ----------
    plan
        The run's plan.
    cohort
        The cohort's name.
    level
        The level whose manifests are read. If the cohort is not preprocessed at it, the cohort's first level is used.
    batches
        The batches to read. By default, all.

    Returns
    -------
    list of CorpusScan
        The scans that neither failed nor are excluded, sorted by name.
    """
    cohort_plan = plan.cohorts[cohort]
    excluded_scans = read_excluded_scans(plan, cohort)
    records = read_scan_records(plan, cohort, cohort_plan.get_available_level(level), batches)
    return [
        _create_corpus_scan(cohort, cohort_plan.scans[name], record["voxels"])
        for name, record in drop_failures(records).items()
        if name not in excluded_scans
    ]


def read_evaluated_scans(plan: Plan, level: str) -> dict[str, list[CorpusScan]]:
    """Read the identifiers of the usable scans of each cohort that a task evaluates."""
    return {cohort: read_corpus_scans(plan, cohort, level) for cohort in plan.study.evaluated_cohorts}


def select_corpus(plan: Plan, method: str, level: str) -> tuple[Corpus, dict[str, Any]]:
    """Select the scans that a method learns from, and audit their overlap with the evaluated cohorts.

    Failed scans are removed from the study's sample, and so are those of evaluated subjects unless the study keeps
    them. None is replaced, so that a corpus without the overlap is a subset of the one with it.

    Parameters
    ----------
    plan
        The run's plan.
    method, level
        The method, and the level at which it is fitted or pretrained.

    Returns
    -------
    corpus : Corpus
    audit : dict
        Entries for the job's manifest: the scan counts `offered` and `removed`, and `overlap`, from `count_overlap`.

    Raises
    ------
    UserError
        If fewer than `MIN_CORPUS_SIZE` scans remain.
    """
    study = plan.study
    cohorts = sorted(study.methods[method].corpora)
    usable_scans = [scan for cohort in cohorts for scan in read_corpus_scans(plan, cohort, level)]
    # A subject's unsampled scans can show that the sampled ones belong to an evaluated subject.
    unsampled_scans = [
        _create_corpus_scan(cohort, scan, voxel_digest=None)
        for cohort in cohorts
        for scan in plan.cohorts[cohort].unsampled_scans.values()
    ]
    sample = plan.get_corpus_sample(method)
    sampled_scans = select_sampled_scans(usable_scans, sample) if sample else usable_scans
    candidates = _select_matching_subjects(usable_scans + unsampled_scans, _collect_identifiers(sampled_scans))

    evaluated_scans = read_evaluated_scans(plan, level)
    held_out_scans = [scan for cohort in study.list_held_out_cohorts(method) for scan in evaluated_scans[cohort]]
    overlapping_scans = _select_matching_subjects(candidates, _collect_identifiers(held_out_scans))
    removed_subjects = _collect_identifiers(overlapping_scans)["subject"]
    selected = [scan for scan in sampled_scans if scan.identifiers["subject"] not in removed_subjects]
    if len(selected) < MIN_CORPUS_SIZE:
        raise UserError(
            f"Method '{method}' has {len(selected)} scans left to learn from, of {len(sampled_scans)}: the others are "
            "of evaluation subjects. Name another `corpus`, or set `overlap: keep`."
        )

    corpus = Corpus(selected, candidates)
    overlap = count_overlap(evaluated_scans, _collect_identifiers(candidates), corpus.collect_subject_identifiers())
    return corpus, {"offered": len(sampled_scans), "removed": len(sampled_scans) - len(selected), "overlap": overlap}


def select_sampled_scans(scans: Sequence[CorpusScan], sample: Mapping[str, Sequence[str]]) -> list[CorpusScan]:
    """Return those of `scans` that are in `sample`, which lists scan names by cohort."""
    sampled_names = {(cohort, name) for cohort, names in sample.items() for name in names}
    return [scan for scan in scans if (scan.cohort, scan.name) in sampled_names]


def count_overlap(
    evaluated_scans: Mapping[str, Sequence[CorpusScan]],
    candidate_identifiers: IdentifierSets,
    trained_identifiers: IdentifierSets,
) -> dict[str, dict[str, int]]:
    """Count the evaluated scans that overlap a corpus.

    Parameters
    ----------
    evaluated_scans
        The scans of each evaluated cohort.
    candidate_identifiers
        The identifiers of the corpus before any overlap was removed.
    trained_identifiers
        The identifiers of the subjects that were trained on.

    Returns
    -------
    dict
        For each cohort: `scans`, its size; `seen`, the number of its scans whose subject was trained on; and for each
        of `IDENTIFIER_KINDS`, the number of its scans that match a candidate by that identifier.
    """
    counts_by_cohort = {}
    for cohort, scans in evaluated_scans.items():
        counts = {"scans": len(scans), "seen": len(_select_matching_subjects(scans, trained_identifiers))}
        for kind in IDENTIFIER_KINDS:
            counts[kind] = sum(scan.identifiers[kind] in candidate_identifiers[kind] for scan in scans)
        counts_by_cohort[cohort] = counts
    return counts_by_cohort


def _create_corpus_scan(cohort: str, scan: Scan, voxel_digest: str | None) -> CorpusScan:
    """Compute a scan's identifiers. A scan that was not read has no `voxel_digest`, and matches by path and subject."""
    path_digest = compute_digest(os.path.realpath(scan.image))
    identifiers = {
        "path": path_digest,
        "voxels": voxel_digest or path_digest,
        "subject": compute_digest(scan.person_key),
    }
    return CorpusScan(cohort, scan.name, identifiers, source=f"{cohort} {scan.source}".strip())


def _collect_identifiers(scans: Sequence[CorpusScan]) -> dict[str, set[str]]:
    """Collect the identifiers of `scans`, by kind."""
    return {kind: {scan.identifiers[kind] for scan in scans} for kind in IDENTIFIER_KINDS}


def _select_matching_subjects(scans: Sequence[CorpusScan], identifiers: IdentifierSets) -> list[CorpusScan]:
    """Select all the scans of each subject who has at least one scan that matches `identifiers`."""
    matching_subjects = {
        scan.identifiers["subject"]
        for scan in scans
        if any(scan.identifiers[kind] in identifiers[kind] for kind in IDENTIFIER_KINDS)
    }
    return [scan for scan in scans if scan.identifiers["subject"] in matching_subjects]
