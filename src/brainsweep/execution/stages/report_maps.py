"""Stream the aligned volumes through `compute_voxel_patterns`, and write a model's maps with their tables."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import FEW_SHOT_PROBE
from brainsweep.analysis.map_space import MapSpace
from brainsweep.analysis.maps import MapDesign, VoxelMap, build_map_design, build_peaks_table, build_regions_table
from brainsweep.analysis.voxel_patterns import MapInput, compute_voxel_patterns
from brainsweep.cohorts.plan import ADJUST_METHOD, Case, ModelKey, Plan
from brainsweep.config.methods.tabular import CONFOUNDS
from brainsweep.execution.jobs.reports import WriteMap, create_scoring_job
from brainsweep.execution.readers.columns import read_clustering
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.features import TableBlock
from brainsweep.execution.readers.manifests import read_scan_records
from brainsweep.execution.readers.scores import Scores
from brainsweep.execution.readers.volumes import get_or_rebuild_volume
from brainsweep.execution.stages.report_atlas import load_map_atlas
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_volume, write_volume
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.template import Template, load_template
from brainsweep.report.tables import TABLE_COLUMNS, write_table
from brainsweep.tables.atlas import Atlas
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.errors import UserError
from brainsweep.utils.hashing import compute_digest
from brainsweep.utils.separable import apply_gaussian_blur

MAP_SPACING_MM = 4.0
SMOOTHING_SIGMA_MM = 2.0


class ModelMaps(NamedTuple):
    """One model's maps, and their rows of peaks.tsv and regions.tsv."""

    voxel_maps: list[VoxelMap]
    peaks: pd.DataFrame
    regions: pd.DataFrame


class HeldOutSample(NamedTuple):
    """One visit of each subject: its case, the fold that predicted it, and the `probe`'s outputs (case_count, k)."""

    probe: str
    cases: list[Case]
    folds: list[int]
    outputs: np.ndarray


class BrainVoxelReader:
    """Reads the voxels of `space` from a cohort's volumes at an aligned level.

    Each result is cached, because every task and class needs the same voxels, and reading the volumes is most of a
    map's time.
    """

    def __init__(self, plan: Plan, cohort_name: str, level: str, space: MapSpace) -> None:
        self._plan = plan
        self._cohort_name = cohort_name
        self._level = level
        self._space = space
        self._records = read_scan_records(plan, cohort_name, level)

    def iterate_voxels(self, scan_names: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield each scan's brain voxels, with shape (voxel_count,).

        A scan's voxels are computed and written to the on-disk cache if they are not already there.
        """
        for scan_name in scan_names:
            cache_path = paths.get_summary_path(self._cohort_name, self._level, "maps", scan_name)
            cache_key = compute_digest(self._records[scan_name]["key"], MAP_SPACING_MM, SMOOTHING_SIGMA_MM)
            store.get_or_compute(cache_path, cache_key, partial(self._compute_voxels, scan_name))
            yield store.load_arrays(cache_path)["values"]

    def _compute_voxels(self, scan_name: str) -> tuple[store.Arrays, dict[str, Any]]:
        """Resample and smooth one volume, and return the arrays and the metadata to cache."""
        volume_key = self._records[scan_name]["key"]
        volume_path = get_or_rebuild_volume(self._plan, self._cohort_name, self._level, scan_name, volume_key)
        return {"values": sample_voxels(read_volume(volume_path), self._space)}, {}


def create_map_space(template: Template, atlas: Atlas | None) -> MapSpace:
    """Create the maps' coarse grid over the brain of `template`, with the regions of `atlas`."""
    grid = template.create_bounding_grid(MAP_SPACING_MM, 3 * MAP_SPACING_MM)
    # A voxel on the rim of the mask would show where the mask lies, and not the brain.
    mask = hardware.to_numpy(grid.resample(template.mask).data > 0.99)
    return MapSpace.from_mask(mask, grid.affine, atlas)


def sample_voxels(volume: Image, space: MapSpace) -> np.ndarray:
    """Resample an aligned `volume` to the grid of `space`, smooth it, and return its voxels (voxel_count,)."""
    coarse = SamplingGrid(space.mask.shape, space.affine).resample(volume)
    smoothed = apply_gaussian_blur(coarse.data, SMOOTHING_SIGMA_MM / coarse.spacing)
    return hardware.to_numpy(smoothed)[space.mask]


def write_map(job: WriteMap) -> None:
    """Write the maps of the job's task, method and level."""
    write_model_maps(job.plan, ModelKey(job.task, job.method, job.level))


def write_model_maps(plan: Plan, model: ModelKey) -> ModelMaps:
    """Compute a model's maps, and write them with their peaks and regions under results/maps/.

    Each NIfTI file has a volume for each of the task's modalities and, if it has more than two classes, for each class.

    Parameters
    ----------
    plan
        The resolved study.
    model
        One of `plan.mappable_models`. Its first probe that is not few-shot is mapped.

    Returns
    -------
    ModelMaps
        What was written.

    Raises
    ------
    UserError
        If the model is infeasible, or has only the few-shot probe.
    """
    voxel_maps = _compute_voxel_maps(plan, model)
    peaks = pd.concat(map(build_peaks_table, voxel_maps))
    regions = pd.concat(map(build_regions_table, voxel_maps))

    thresholded_path, unthresholded_path, peaks_path, regions_path = paths.list_map_paths(*model)
    write_table(peaks_path, peaks, TABLE_COLUMNS["peaks"])
    write_table(regions_path, regions, TABLE_COLUMNS["regions"])
    _write_stacked_images(unthresholded_path, [voxel_map.unthresholded for voxel_map in voxel_maps])
    # The thresholded map marks the job as complete, so it is written last.
    _write_stacked_images(thresholded_path, [voxel_map.thresholded for voxel_map in voxel_maps])
    return ModelMaps(voxel_maps, peaks, regions)


def _compute_voxel_maps(plan: Plan, model: ModelKey) -> list[VoxelMap]:
    """Compute the map of each modality and mapped output."""
    dataset = TaskDataset(plan, model.task)
    task = dataset.task
    assert isinstance(task, ScanLevelTask)
    sample = _load_held_out_sample(dataset, model)
    design = _load_design(dataset, sample)
    labels = task.family.encode_targets(dataset.get_targets(sample.cases))
    map_atlas = load_map_atlas(plan.study)
    space = create_map_space(load_template(plan.study.preprocessing.template), map_atlas.atlas)
    reader = BrainVoxelReader(plan, dataset.training_cohort, model.level, space)

    class_names = dict(enumerate(task.class_names or [""]))
    if len(class_names) == 2:
        del class_names[0]  # the negative class's map is the positive one's, negated

    keys = []
    map_inputs = []
    for modality_index, modality in enumerate(plan.tasks[model.task].modalities):
        read_volumes = partial(reader.iterate_voxels, [case.scans[modality_index] for case in sample.cases])
        for output_index, class_name in class_names.items():
            keys.append({**model._asdict(), "probe": sample.probe, "modality": modality, "class": class_name})
            map_inputs.append(MapInput(read_volumes, sample.outputs[:, output_index], labels[:, output_index]))

    patterns = compute_voxel_patterns(map_inputs, space, design.confounds, design.permutations)
    description = design.description | {"atlas": map_atlas.source, "reason": map_atlas.reason}
    return [VoxelMap(key, pattern, space, description) for key, pattern in zip(keys, patterns, strict=True)]


def _load_held_out_sample(dataset: TaskDataset, model: ModelKey) -> HeldOutSample:
    """Load the first repeat's out-of-fold outputs for the first visit of each subject."""
    plan = dataset.plan
    scores = Scores.load(create_scoring_job(plan, *model).get_output_path())
    probe = next((probe for probe in plan.list_probes(model.task, model.method) if probe != FEW_SHOT_PROBE), "")
    if probe not in scores.arrays:
        raise UserError(f"Method '{model.method}' has no prediction to map. {scores.infeasible or 'Add a probe.'}")

    cases = [case for fold in dataset.saved_folds for case in dataset.get_test_cases(fold)]
    folds = [fold for fold in dataset.saved_folds for _ in dataset.get_test_cases(fold)]
    outputs = np.concatenate([scores.arrays[probe][fold]["outputs"][0] for fold in dataset.saved_folds])
    _, rows = np.unique([case.subject for case in cases], return_index=True)
    return HeldOutSample(probe, [cases[row] for row in rows], [folds[row] for row in rows], outputs[rows])


def _load_design(dataset: TaskDataset, sample: HeldOutSample) -> MapDesign:
    """Load the task's `confounds` and `adjust` columns, the sites and the families, as the design of its maps."""
    block_names = []
    if any(candidate.method == CONFOUNDS for candidate in dataset.plan.list_candidates(dataset.task_name)):
        block_names.append(CONFOUNDS)
    if dataset.task.settings.adjust:
        block_names.append(ADJUST_METHOD)
    blocks = [TableBlock(dataset, name) for name in block_names]
    column_names = [variable.column for block in blocks for variable in block.variables]
    clustering = read_clustering(dataset, sample.cases)
    return build_map_design(
        folds=sample.folds,
        sites=clustering.sites,
        families=clustering.clusters,
        covariates=[block.get_features(sample.cases, 0) for block in blocks],
        covariate_names=[*column_names, *dataset.plan.tasks[dataset.task_name].adjusted_volumes],
        seed=dataset.plan.study.seed,
    )


def _write_stacked_images(path: Path, images: Sequence[Image]) -> None:
    """Write images on one grid as a NIfTI file, which has a fourth axis only if there are several."""
    stacked = np.stack([hardware.to_numpy(image.data) for image in images], axis=-1).squeeze()
    write_volume(path, images[0].with_data(hardware.to_tensor(stacked)), space="aligned")
