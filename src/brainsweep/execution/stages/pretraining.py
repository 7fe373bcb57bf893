"""Pretraining a 3D encoder without labels, on a corpus or on one fold's training scans."""

import os
import shlex
from pathlib import Path
from typing import Any

from brainsweep.cohorts.pretraining import get_input_definition, sample_scans
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.fitting import LAUNCHER_VARIABLE, PretrainEncoder, PretrainOnCorpus, PretrainOnFold
from brainsweep.execution.readers.corpus import Corpus, read_corpus_scans, select_corpus, select_sampled_scans
from brainsweep.execution.stages.fitting import index_summaries
from brainsweep.training.pretraining.launch import launch_pretraining
from brainsweep.training.pretraining.trainer import Pretrainer, PretrainingConfig
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.files import link_or_copy, write_json


def pretrain_on_corpus(job: PretrainOnCorpus) -> None:
    """Pretrain an encoder on the method's corpus, and record the corpus's overlap with the evaluated cohorts."""
    corpus, audit = select_corpus(job.plan, job.method, job.level)
    _pretrain_and_save(job, corpus, audit)


def pretrain_on_fold(job: PretrainOnFold) -> None:
    """Pretrain an encoder on one fold's training scans, together with the method's corpus if it has one.

    `corpus_size` limits the corpus if there is one, and otherwise the fold's scans.
    """
    settings = job.study.pretraining_methods[job.method]
    cohort = job.plan.cohorts[job.cohort]
    held_out_scans = set(cohort.list_held_out_scans(job.fold))
    batch_scans = read_corpus_scans(job.plan, job.cohort, job.level, cohort.list_training_batches(job.fold))
    fold_scans = [scan for scan in batch_scans if scan.name not in held_out_scans]

    if settings.corpus:
        shared_corpus, audit = select_corpus(job.plan, job.method, job.level)
        audit["offered"] += len(fold_scans)
        corpus = Corpus(fold_scans + shared_corpus.selected, fold_scans + shared_corpus.candidates)
    else:
        # The sample is drawn from the plan's scans, so that one which failed is not replaced.
        planned_scans = [scan for scan in cohort.scans.values() if not cohort.is_held_out(job.fold, scan.subject)]
        sample = sample_scans({job.cohort: planned_scans}, settings.corpus_size or len(planned_scans))
        corpus = Corpus(select_sampled_scans(fold_scans, sample), fold_scans)
        audit = {"offered": len(fold_scans)}
    _pretrain_and_save(job, corpus, audit)


def _pretrain_and_save(job: PretrainEncoder, corpus: Corpus, audit: dict[str, Any]) -> None:
    """Pretrain on the selected scans of `corpus` unless the stored result is current, and write the manifest.

    A stale encoder is first moved to results/outdated/. `audit` holds further entries for the manifest.
    """
    summaries = index_summaries(job.list_summary_jobs())
    volume_keys = [summaries[scan.cohort, scan.name].volume_keys[scan.name] for scan in corpus.selected]
    cache_key = job.compute_cache_key(volume_keys)
    manifest_path = job.get_output_path()

    if not _is_pretraining_cached(manifest_path, cache_key):
        _archive_encoder(paths.get_encoder_path(manifest_path))
        token_paths = [summaries[scan.cohort, scan.name].get_or_compute(scan.name) for scan in corpus.selected]
        config = _build_config(job, corpus, token_paths, cache_key)
        launcher_command = shlex.split(os.environ.get(LAUNCHER_VARIABLE, ""))
        if launcher_command:
            launch_pretraining(config, launcher_command)
        else:
            Pretrainer(config).run()
        logger.info("made encoder from %d scans", len(corpus.selected))

    scans_by_cohort: dict[str, list[str]] = {}
    for scan in corpus.selected:
        scans_by_cohort.setdefault(scan.cohort, []).append(scan.name)
    composition = {"volumes": len(corpus.selected), "sources": corpus.count_by_source(), "scans": scans_by_cohort}
    outcome = store.read_metadata(paths.get_training_outcome_path(manifest_path))
    write_json(manifest_path, outcome | audit | composition)


def _is_pretraining_cached(manifest_path: Path, cache_key: str) -> bool:
    """Return whether a pretraining with `cache_key` has finished, with an encoder or as infeasible."""
    outcome_path = paths.get_training_outcome_path(manifest_path)
    if not store.is_cached(outcome_path, cache_key):
        return False
    is_infeasible = bool(store.read_metadata(outcome_path)["evidence"])
    return is_infeasible or store.is_cached(paths.get_encoder_path(manifest_path), cache_key)


def _archive_encoder(encoder_path: Path) -> None:
    """Move an outdated encoder, if there is one, to results/outdated/, because it may have taken days to train."""
    if encoder_path.exists():
        link_or_copy(encoder_path, paths.get_outdated_path(encoder_path, encoder_path.stat().st_mtime))
        encoder_path.unlink()


def _build_config(job: PretrainEncoder, corpus: Corpus, token_paths: list[Path], cache_key: str) -> PretrainingConfig:
    """Build the configuration that the pretraining processes read."""
    study = job.study
    manifest_path = job.get_output_path()
    # A study that imports the encoder audits its own cohorts against these identifiers.
    corpus_identifiers = {kind: sorted(values) for kind, values in corpus.collect_subject_identifiers().items()}
    return PretrainingConfig(
        settings=study.pretraining_methods[job.method],
        volume_size=study.preprocessing.size,
        precision=study.encoder.precision,
        use_gpu=hardware.get_device().type == "cuda",
        token_paths=token_paths,
        cache_key=cache_key,
        encoder_path=paths.get_encoder_path(manifest_path),
        outcome_path=paths.get_training_outcome_path(manifest_path),
        checkpoint_path=paths.get_training_state_path(manifest_path),
        encoder_metadata={"input": get_input_definition(study.preprocessing, job.level), "corpus": corpus_identifiers},
    )
