"""Writing a model's directory: all that `predict` needs, with no scan and no subject's name."""

import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from brainsweep.cohorts.bids import get_derivative_level, parse_entities
from brainsweep.cohorts.plan import Plan
from brainsweep.cohorts.variables import Variable
from brainsweep.config.base import NO_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.levels import uses_anchor
from brainsweep.config.methods.tabular import CovariatesSettings
from brainsweep.config.tasks import RegressionSettings, SegmentationSettings
from brainsweep.estimators.probe import average_final_variants
from brainsweep.execution.encoder_weights import list_encoder_files
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.features import TableBlock, read_nuisance_blocks
from brainsweep.execution.readers.scores import Scores
from brainsweep.execution.stages.export_contrasts import identify_training_contrasts
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.distributions import OutputDistribution, compute_percentiles, summarise_outputs
from brainsweep.inference.offsets import compute_class_means
from brainsweep.methods.artefacts import Artefacts
from brainsweep.tasks.capabilities import CalibratedTask
from brainsweep.utils import paths, store
from brainsweep.utils.files import (
    get_file_size,
    link_or_copy,
    list_source_files,
    lock_path,
    write_atomically,
    write_text,
)
from brainsweep.utils.hashing import compute_array_key, compute_digest
from brainsweep.utils.store import Arrays

EXPORTED_TASK_FIELDS = {"target", "kind", "classes", "event", "event_values", "censored_at", "train_on"}
# `predict` compares a new scan's distance from the training subjects with this quantile of the held-out subjects'.
TYPICAL_DISTANCE_QUANTILE = 0.99


class HeldOutPredictions(NamedTuple):
    """The cases that the exported folds held out. Each array has one row per case."""

    outputs: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    subjects: np.ndarray


class ModelDirectory:
    """A model's directory, as its template, encoder weights and fits are added.

    Each of those files is a hard link to one shared copy under results/, so that many models take the disk space of
    one. None is linked to a user's own file.

    Parameters
    ----------
    path
        The directory. The study's custom template, if it has one, is added at once.
    plan
        The run's plan.

    Attributes
    ----------
    preprocessing : PreprocessingSettings
        The study's settings, with the template's path relative to the directory.
    fit_keys : dict
        The cache key of each added fit or 3D encoder, by its relative path.
    """

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        self.preprocessing = plan.study.preprocessing
        self.fit_keys: dict[str, str] = {}
        self._added_paths: set[Path] = set()
        if self.preprocessing.template:
            self._add_template(self.preprocessing.template, plan.signatures["template"])

    def add_artefacts(self, artefacts: Artefacts) -> Artefacts:
        """Add a method's weights and fits, and return a copy of `artefacts` with paths relative to the directory."""
        exported = artefacts.model_copy(update={"preprocessing": self.preprocessing, "fits": {}})
        if artefacts.weights:
            exported.weights = Path("encoder")
            for source_path in list_encoder_files(artefacts.weights):
                self._add_file(source_path, exported.weights / source_path.name, artefacts.revision)
        for fold_key, source_path in artefacts.fits.items():
            exported.fits[fold_key] = Path("fits", f"{len(self.fit_keys)}-{fold_key}.safetensors")
            self._add_fit(source_path, exported.fits[fold_key])
        return exported

    def remove_other_files(self, kept_paths: Collection[Path]) -> None:
        """Delete every file in the directory that was not added and is not among `kept_paths`."""
        existing_paths = {path for path in self.path.rglob("*") if path.is_file()}
        for path in existing_paths - self._added_paths - set(kept_paths):
            path.unlink()

    def _add_template(self, template: Path, signature: str) -> None:
        """Add a custom template, which is one image or a directory, and point `preprocessing` to the copy."""
        relative_path = Path("template", template.name)
        relative_directory = relative_path if template.is_dir() else relative_path.parent
        for source_path in list_source_files(template):
            self._add_file(source_path, relative_directory / source_path.name, signature)
        self.preprocessing = self.preprocessing.model_copy(update={"template": relative_path})

    def _add_file(self, source_path: Path, relative_path: Path, version: str) -> None:
        """Add a file unchanged. Files with the same name and `version` share one copy."""
        shared_path = paths.get_shared_part_path(compute_digest(version, source_path.name))
        with lock_path(shared_path):
            if get_file_size(shared_path) != get_file_size(source_path):
                with write_atomically(shared_path) as partial_path:
                    shutil.copyfile(source_path, partial_path)
        self._link_shared_file(shared_path, relative_path)

    def _add_fit(self, source_path: Path, relative_path: Path) -> None:
        """Add a fit or a 3D encoder without its `corpus` metadata, which has digests of the subjects' names.

        `corpus` lists the scans that an encoder was pretrained on. The file's cache key is recorded in `fit_keys`.
        """
        metadata = store.read_metadata(source_path)
        array_key = metadata.get("weights") or compute_array_key(*store.load_arrays(source_path).values())
        version = compute_digest(metadata, array_key)
        shared_path = paths.get_shared_part_path(compute_digest(version, source_path.name))
        with lock_path(shared_path):
            if not store.is_cached(shared_path):
                anonymous_metadata = {
                    name: value for name, value in metadata.items() if name not in ("format", "key", "corpus")
                }
                store.save_arrays(shared_path, metadata["key"], store.load_arrays(source_path), **anonymous_metadata)
        self._link_shared_file(shared_path, relative_path)
        self.fit_keys[relative_path.as_posix()] = metadata["key"]

    def _link_shared_file(self, shared_path: Path, relative_path: Path) -> None:
        """Link a shared copy into the directory."""
        link_or_copy(shared_path, self.path / relative_path)
        self._added_paths.add(self.path / relative_path)


def export_model(dataset: TaskDataset, method: str, level: str, probe: str, scores: Scores) -> None:
    """Complete a model's directory, which already contains each fold's model, and write its model.json.

    Any file in the directory that is not part of this model is deleted. If `scores.infeasible` is set, model.json gives
    the reason and lists no blocks.

    Parameters
    ----------
    dataset
        The task in its training cohort.
    method, level, probe
        The model to export.
    scores
        The model's held-out outputs, on which its calibration is fitted.
    """
    plan = dataset.plan
    task = dataset.task
    task_plan = plan.tasks[dataset.task_name]
    input_level = task.settings.get_input_level(level)
    input_levels = plan.list_input_levels(dataset.task_name, method, level)
    uses_regions = SEGMENTED_LEVEL in input_levels
    anchor = _find_anchor_modality(dataset) if uses_anchor(input_level) or uses_regions else None
    modalities = task_plan.modalities
    if input_levels == [SEGMENTED_LEVEL]:  # the model reads only the anchor scan's regions, and perhaps tables
        input_level = SEGMENTED_LEVEL
        modalities = [anchor or modalities[0]]
    description_path = paths.get_model_description_path(dataset.task_name, method, level, probe)
    fold_paths = [
        paths.get_fold_model_path(dataset.task_name, method, level, probe, fold)
        for fold in scores.scans
        if fold in dataset.saved_folds
    ]

    directory = ModelDirectory(description_path.parent, plan)
    blocks = [] if scores.infeasible else _export_blocks(directory, dataset, method, level, scores.precisions)
    uncorrected_indices = [
        index
        for index, block in enumerate(plan.list_feature_blocks(method, level))
        if isinstance(plan.study.methods[block.method], CovariatesSettings)
    ]

    class_means = {}
    calibration = None
    target_percentiles = []
    held_out = _pool_held_out_predictions(dataset, scores.arrays.get(probe, {}))
    if held_out is not None and task.class_names:
        class_means = compute_class_means(held_out.outputs, held_out.targets, held_out.weights)
    if held_out is not None and isinstance(task, CalibratedTask):
        calibration = task.fit_calibration(held_out.outputs, held_out.targets, held_out.weights)
    if held_out is not None and isinstance(task.settings, RegressionSettings):
        target_percentiles = compute_percentiles(held_out.targets, held_out.weights)

    description = ModelDescription(
        task=plan.study.tasks[dataset.task_name].model_dump(include=EXPORTED_TASK_FIELDS),
        target=task_plan.label_variables[0] if task.settings.controls else None,
        labels=task_plan.label_variables,
        classes=list(task.class_names),
        class_means=class_means,
        modalities=modalities,
        contrasts={} if input_level == NO_LEVEL else identify_training_contrasts(dataset, input_level),
        derivative_level=None if input_level == NO_LEVEL else _find_derivative_level(dataset),
        anchor=anchor,
        level=input_level,
        preprocessing=directory.preprocessing,
        probe=probe,
        folds=[store.read_metadata(path)["key"] for path in fold_paths],
        blocks=blocks,
        uncorrected=uncorrected_indices,
        nuisances=[block.variables if block else [] for block in read_nuisance_blocks(dataset)],
        adjusted_volumes=task_plan.adjusted_volumes if uses_regions else [],
        decoder=task.settings.decoder if isinstance(task.settings, SegmentationSettings) else None,
        calibration=calibration,
        usual_distances=_compute_typical_distances(scores.distances.get(probe, [])),
        output_distributions=[] if held_out is None else _summarise_held_out_outputs(held_out, task.class_names),
        target_percentiles=target_percentiles,
        infeasible=scores.infeasible,
        files=directory.fit_keys,
    )
    directory.remove_other_files(kept_paths=fold_paths)
    write_text(description_path, description.model_dump_json(indent=1))


def _export_blocks(
    directory: ModelDirectory, dataset: TaskDataset, method: str, level: str, precisions: dict[str, str]
) -> list[Artefacts | list[Variable]]:
    """Return what computes each block of features: artefacts, which are added to `directory`, or a table's schema."""
    plan = dataset.plan
    blocks: list[Artefacts | list[Variable]] = []
    for block in plan.list_feature_blocks(method, level):
        if plan.study.methods[block.method].uses_images:
            artefacts = read_artefacts(plan, dataset.training_cohort, block.method, block.level, dataset.saved_folds)
            blocks.append(directory.add_artefacts(artefacts.with_precision(precisions[block.method])))
        else:
            blocks.append(TableBlock(dataset, block.method).variables)
    return blocks


def _find_anchor_modality(dataset: TaskDataset) -> str | None:
    """Find the most common modality of the cases' anchor scans, or None if having no anchor is most common."""
    scans = dataset.training_cohort_plan.scans
    modality_counts: Counter[str | None] = Counter()
    for case in dataset.cases:
        anchors = [scans[name].anchor for name in case.scans]
        anchor = next((name for name in anchors if name), None)
        modality_counts[scans[anchor].modality if anchor else None] += 1
    return modality_counts.most_common(1)[0][0]


def _find_derivative_level(dataset: TaskDataset) -> str | None:
    """Find the most common level at which `brainsweep bids` wrote the cases' scans, or None if most are not its own."""
    scans = dataset.training_cohort_plan.scans
    image_paths = [Path(scans[case.scans[0]].image) for case in dataset.cases]
    level_counts = Counter(get_derivative_level(parse_entities(path)) for path in image_paths)
    return level_counts.most_common(1)[0][0]


def _pool_held_out_predictions(dataset: TaskDataset, arrays_by_fold: dict[int, Arrays]) -> HeldOutPredictions | None:
    """Pool the held-out predictions of the exported folds. Return None if any fold has none."""
    if not arrays_by_fold or any(len(arrays["outputs"]) == 0 for arrays in arrays_by_fold.values()):
        return None
    cases = []
    fold_outputs = []
    for fold in dataset.saved_folds:
        outputs, _ = average_final_variants(arrays_by_fold[fold], arrays_by_fold[fold]["outputs"])
        fold_outputs.append(outputs)
        cases += dataset.get_test_cases(fold)
    subjects = np.array([case.subject for case in cases])
    targets = dataset.get_targets(cases)
    return HeldOutPredictions(np.concatenate(fold_outputs), targets, dataset.compute_weights(cases), subjects)


def _summarise_held_out_outputs(held_out: HeldOutPredictions, class_names: Sequence[str]) -> list[OutputDistribution]:
    """Compute the percentiles of the outputs in each true class, or in all cases if there are no `class_names`."""
    rows_by_group = {name: held_out.targets == index for index, name in enumerate(class_names)}
    if not class_names:
        rows_by_group[""] = np.full(len(held_out.outputs), True)
    return [
        summarise_outputs(held_out.outputs[rows], held_out.weights[rows], held_out.subjects[rows], group)
        for group, rows in rows_by_group.items()
        if rows.any()
    ]


def _compute_typical_distances(fold_distances: list[np.ndarray]) -> list[float]:
    """Compute each block's `TYPICAL_DISTANCE_QUANTILE` of the test cases' distances from the training cases.

    Each array of `fold_distances` is one fold's, of shape (block_count, case_count). Without any, the result is empty.
    """
    if not fold_distances:
        return []
    return np.quantile(np.hstack(fold_distances), TYPICAL_DISTANCE_QUANTILE, axis=1).tolist()
