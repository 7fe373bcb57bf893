"""Plan what the methods learn from without labels: sample and validate corpora, and validate imported checkpoints.

A *corpus* is the set of cohorts that a method is fitted or pretrained on. Nothing here reads a scan.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brainsweep.cohorts.plan import Plan, Scan
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.methods.base import FitMode
from brainsweep.config.methods.vit import PretrainingSettings
from brainsweep.config.study import Study
from brainsweep.utils import paths, store
from brainsweep.utils.errors import CorruptFileError, UserError
from brainsweep.utils.files import list_source_files
from brainsweep.utils.hashing import compute_content_key, derive_seed
from brainsweep.utils.text import format_truncated_list

DEFAULT_TEMPLATE_NAME = "MNI152 2009a"

CorpusSample = dict[str, list[str]]  # cohort -> scan names


def sample_scans(scans: Mapping[str, Sequence[Scan]], size: int) -> CorpusSample:
    """Draw a sample that keeps the proportion of each cohort, source and modality.

    Each stratum is ordered by a hash of its scans' names. No seed enters, so every method draws the same sample,
    a smaller sample is part of a larger one, and adding or removing a scan replaces hardly any other.

    Parameters
    ----------
    scans
        The scans of each cohort.
    size
        The maximum number of scans to draw.

    Returns
    -------
    dict
        The sorted names of the drawn scans, by cohort.
    """
    strata: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for cohort_name, cohort_scans in scans.items():
        for scan in cohort_scans:
            strata[cohort_name, scan.source, scan.modality].append(scan.name)
    # Sorting by each scan's quantile in its stratum gives Webster's proportional allocation.
    quantiles = []
    for (cohort_name, _, _), scan_names in strata.items():
        shuffled_names = sorted(scan_names, key=lambda name: derive_seed("corpus", name))
        quantiles += [((rank + 0.5) / len(scan_names), cohort_name, name) for rank, name in enumerate(shuffled_names)]
    sample: CorpusSample = {cohort_name: [] for cohort_name in scans}
    for _, cohort_name, scan_name in sorted(quantiles)[:size]:
        sample[cohort_name].append(scan_name)
    return {cohort_name: sorted(scan_names) for cohort_name, scan_names in sample.items()}


def draw_corpus_samples(study: Study, scans: Mapping[str, Sequence[Scan]]) -> dict[str, CorpusSample]:
    """Draw the sample of each method that has a `corpus_size`.

    Parameters
    ----------
    study
        The study.
    scans
        The scans of each cohort that could be listed. A method whose corpus is incomplete gets no sample.

    Returns
    -------
    dict
        Each distinct sample, by the methods' `corpus_sample_key`.
    """
    samples: dict[str, CorpusSample] = {}
    for method in study.pretraining_methods.values():
        if not method.corpus_size or not method.corpus or method.corpus_sample_key in samples:
            continue
        if all(cohort_name in scans for cohort_name in method.corpus):
            corpus_scans = {cohort_name: scans[cohort_name] for cohort_name in method.corpus}
            samples[method.corpus_sample_key] = sample_scans(corpus_scans, method.corpus_size)
    return samples


def select_used_scans(
    study: Study, cohort_name: str, scans: Sequence[Scan], samples: Mapping[str, CorpusSample]
) -> list[Scan]:
    """Return the scans of a cohort to preprocess: all of them, unless the study uses only samples of the cohort.

    Parameters
    ----------
    study
        The study.
    cohort_name, scans
        The cohort's name and scans.
    samples
        The result of `draw_corpus_samples`.
    """
    method_names = [name for name, method in study.methods.items() if cohort_name in method.corpora]
    if cohort_name in study.evaluated_cohorts or not method_names:
        return list(scans)
    sampled_names: set[str] = set()
    for name in method_names:
        method = study.pretraining_methods.get(name)
        if method is None or method.corpus_sample_key not in samples:  # this method uses the whole cohort
            return list(scans)
        sampled_names.update(samples[method.corpus_sample_key][cohort_name])
    return [scan for scan in scans if scan.name in sampled_names]


def validate_corpus(plan: Plan, method_name: str) -> None:
    """Check that a method's corpus has usable scans once the evaluated subjects are removed from it.

    Overlap is judged by name alone. Matches by voxels can be found only after the scans are read.

    Parameters
    ----------
    plan
        A plan that has all the cohorts of the study.
    method_name
        A method that has a corpus.

    Raises
    ------
    UserError
        If no scan is left, or if the method is fitted to each modality and a task's modality has no scan left.
    """
    study = plan.study
    method = study.methods[method_name]
    held_out_people = {scan.person_key for scan in _list_scans(plan, study.list_held_out_cohorts(method_name))}
    corpus_modalities = {
        scan.modality.casefold() for scan in _list_scans(plan, method.corpora) if scan.person_key not in held_out_people
    }
    if not corpus_modalities:
        raise UserError(
            f"Every subject in the corpus of method '{method_name}' is also evaluated, or has the name of one who is, "
            "so none is left. Name another `corpus`, or none to learn on each fold, or set `overlap: keep`."
        )
    if method.fit_mode is not FitMode.FIT_ON_CORPUS:
        return
    task_plans = [task_plan for name, task_plan in plan.tasks.items() if study.can_serve(method_name, name)]
    task_modalities = {modality for task_plan in task_plans for modality in task_plan.modalities}
    missing_modalities = sorted(name for name in task_modalities if name.casefold() not in corpus_modalities)
    if missing_modalities:
        raise UserError(
            f"Method '{method_name}' is fitted to each modality, and its corpus has no "
            f"{format_truncated_list(missing_modalities)} scans."
        )


def get_input_definition(preprocessing: PreprocessingSettings, level: str) -> dict[str, Any]:
    """Return the description of an encoder's input that its checkpoint stores.

    Parameters
    ----------
    preprocessing
        The study's preprocessing settings.
    level
        The level that the encoder is trained at.

    Returns
    -------
    dict
        The "level", the "size" in voxels, the "spacing" in mm and the "template". A custom template is identified
        by the digest of its contents.
    """
    template = DEFAULT_TEMPLATE_NAME
    if preprocessing.template:
        template = compute_content_key(list_source_files(preprocessing.template))
    return {"level": level, "size": preprocessing.size, "spacing": preprocessing.spacing, "template": template}


def find_checkpoint_levels(study: Study, method_name: str, method: PretrainingSettings) -> list[str]:
    """Validate a method's `checkpoint`, and return the levels at which it supplies an encoder.

    Parameters
    ----------
    study
        The study.
    method_name, method
        The name and settings of a method that has a `checkpoint`.

    Returns
    -------
    list of str
        Some of the method's levels, or else the one level that `pretrained_at` names.

    Raises
    ------
    UserError
        If a checkpoint is unreadable or does not match the study, or if none was trained at those levels.
    """
    requested_levels = [method.pretrained_at] if method.pretrained_at else method.levels or study.levels
    requested_paths = {level: method.get_checkpoint_path(level) for level in requested_levels}
    # A level that was infeasible in the original run has no encoder. If no level has one, reading reports the error.
    checkpoint_paths = {level: path for level, path in requested_paths.items() if path.exists()} or requested_paths
    levels = []
    for level, path in checkpoint_paths.items():
        trained_level = _validate_checkpoint(study, method_name, method, path)
        if trained_level == level:
            levels.append(level)
    if not levels:
        raise UserError(
            f"The checkpoint {path} was trained at {trained_level}. Add that to `levels`, or set "
            f"`pretrained_at: {trained_level}`."
        )
    return levels


def _validate_checkpoint(study: Study, method_name: str, method: PretrainingSettings, path: Path) -> str:
    """Raise UserError unless a checkpoint has the method's objective and the study's grid. Return its level.

    The grid is the volume size, the spacing and the template. A checkpoint that is unreadable, or that lies in the
    method's own output directory, is also an error.
    """
    output_directory = paths.get_pretraining_manifest_path(method_name, "P0").parents[1]  # the same for every level
    if path.resolve().is_relative_to(output_directory.resolve()):
        raise UserError(
            f"The checkpoint {path} lies where method '{method_name}' writes. Give the method another name."
        )
    try:
        metadata = store.read_metadata(path)
        objective = metadata["objective"]
        trained_input = metadata["input"]
    except (OSError, CorruptFileError, KeyError):
        raise UserError(
            f"The checkpoint {path} is missing, damaged or not brainsweep's. Name a run's encoder.safetensors."
        ) from None
    if objective != method.kind:
        raise UserError(
            f"The checkpoint {path} was trained by {objective}. Set that `kind` for method '{method_name}'."
        )
    for name, value in get_input_definition(study.preprocessing, trained_input["level"]).items():
        if trained_input[name] != value:
            raise UserError(
                f"The checkpoint {path} was trained with the {name} {trained_input[name]}, and this study has "
                f"{value}. Set the same under `preprocessing`."
            )
    return trained_input["level"]


def _list_scans(plan: Plan, cohort_names: Sequence[str]) -> list[Scan]:
    """List the scans of the named cohorts."""
    return [scan for cohort_name in cohort_names for scan in plan.cohorts[cohort_name].scans.values()]
