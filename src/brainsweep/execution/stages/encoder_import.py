"""Storing a 3D encoder that this study does not pretrain: a published one, a checkpoint or an untrained network."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from brainsweep.config.methods.external import ExternalSettings
from brainsweep.config.methods.vit import PretrainingSettings
from brainsweep.execution.jobs.fitting import ImportEncoder
from brainsweep.execution.readers.corpus import IDENTIFIER_KINDS, count_overlap, read_evaluated_scans
from brainsweep.methods.external.checkpoint import load_published_arrays
from brainsweep.methods.vit.export import load_encoder, save_encoder
from brainsweep.training.pretraining.objectives import build_encoder
from brainsweep.utils import paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import write_atomically, write_json
from brainsweep.utils.hashing import compute_content_key


def import_encoder(job: ImportEncoder) -> None:
    """Write the method's encoder into results/, and a manifest whose `status` says where it came from.

    Raises
    ------
    UserError
        If the weights cannot be loaded, or a checkpoint was pretrained on subjects that the study holds out.
    """
    encoder_path = paths.get_encoder_path(job.get_output_path())
    settings = job.study.methods[job.method]
    manifest: dict[str, Any]
    if isinstance(settings, ExternalSettings):
        cache_key = job.compute_cache_key(compute_content_key([settings.weights]))
        store.get_or_compute(encoder_path, cache_key, partial(load_published_arrays, job.method, settings))
        manifest = {"status": "external"}
    else:
        pretraining_settings = job.study.pretraining_methods[job.method]
        if pretraining_settings.epochs == 0:
            _save_untrained_encoder(job, pretraining_settings, encoder_path)
            manifest = {"status": "untrained"}
        else:
            checkpoint_path = pretraining_settings.get_checkpoint_path(job.level)
            manifest = {"status": "checkpoint", "overlap": _audit_checkpoint(job, checkpoint_path)}
            _copy_checkpoint(checkpoint_path, encoder_path)
    write_json(job.get_output_path(), manifest)


def _save_untrained_encoder(job: ImportEncoder, settings: PretrainingSettings, encoder_path: Path) -> None:
    """Save a randomly initialised encoder, with the architecture of the method's checkpoint if it names one."""
    architecture = None
    if settings.checkpoint:
        architecture = store.read_metadata(settings.get_checkpoint_path(job.level)).get("architecture")
    settings = settings.model_copy(update=architecture)
    encoder = build_encoder(settings, job.study.preprocessing.size)
    cache_key = job.compute_cache_key(architecture, job.input_metadata)
    save_encoder(encoder_path, cache_key, encoder, settings, job.input_metadata)


def _audit_checkpoint(job: ImportEncoder, checkpoint_path: Path) -> dict[str, dict[str, int]]:
    """Count each evaluated cohort's overlap with the corpus of a checkpoint, as `count_overlap` does.

    Raise UserError if the corpus has a subject of a cohort that the study requires the method not to have seen. A
    checkpoint without `corpus` metadata counts as having no overlap.
    """
    stored_identifiers = store.read_metadata(checkpoint_path).get("corpus", {})
    identifiers = {kind: set(stored_identifiers.get(kind, [])) for kind in IDENTIFIER_KINDS}
    overlap = count_overlap(read_evaluated_scans(job.plan, job.level), identifiers, identifiers)
    held_out_cohorts = job.study.list_held_out_cohorts(job.method)
    for cohort, counts in overlap.items():
        if counts["seen"] > 0 and cohort in held_out_cohorts:
            raise UserError(
                f"{checkpoint_path} was pretrained on {counts['seen']} scans of '{cohort}', or on subjects of the same "
                "names, so its scores would be optimistic. Exclude them, or set `overlap: keep` to have the "
                "report say so."
            )
    return overlap


def _copy_checkpoint(checkpoint_path: Path, encoder_path: Path) -> None:
    """Verify that a checkpoint loads, and copy it to `encoder_path`."""
    load_encoder(checkpoint_path)
    with write_atomically(encoder_path) as partial_path:
        shutil.copyfile(checkpoint_path, partial_path)
