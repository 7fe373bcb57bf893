"""Load the single scans that the report pictures: a segmentation's masks, and MVR's components."""

from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from brainsweep.analysis.inputs import Configuration
from brainsweep.cohorts.plan import ModelKey, Plan, Scan
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.execution.readers.manifests import list_usable_cases, read_scan_records
from brainsweep.execution.readers.volumes import get_or_rebuild_volume
from brainsweep.methods.planar.reduction import ReductionExtractor
from brainsweep.preprocess.io.volumes import read_scan, read_volume
from brainsweep.preprocess.masks import read_mask
from brainsweep.report.page import MvrExample
from brainsweep.report.pictures import SLICE_POSITION
from brainsweep.report.task_section import SegmentationExample
from brainsweep.tasks.segmentation import DICE_INDEX
from brainsweep.utils import hardware


def load_segmentation_examples(plan: Plan, configuration: Configuration) -> list[SegmentationExample]:
    """Load the held-out scans with the best, the median and the worst Dice.

    Parameters
    ----------
    plan
        The resolved study.
    configuration
        A task's recommended configuration, in the training cohort.

    Returns
    -------
    list of SegmentationExample
        Best first, and each scan once. Empty if the task is not a segmentation.
    """
    cohort = configuration.cohort
    settings = cohort.task.settings
    if not isinstance(settings, SegmentationSettings):
        return []
    fold = cohort.folds[0]  # a segmentation tests only this fold
    dice_scores = configuration.get_outputs(fold).test_outputs[:, DICE_INDEX]
    worst_first = np.argsort(dice_scores, kind="stable").tolist()
    ranks = {worst_first[len(worst_first) // 2]: "Median", worst_first[0]: "Worst", worst_first[-1]: "Best"}

    examples = []
    for index in sorted(ranks, key=worst_first.index, reverse=True):
        case = fold.test_cases[index]
        scan = plan.cohorts[cohort.name].scans[case.scans[0]]
        example = SegmentationExample(
            rank=ranks[index],
            scan_name=scan.name,
            dice=dice_scores[index],
            scan=read_scan(Path(scan.image), scan.series).image.reorient(),
            true_mask=read_mask(Path(str(case.truth)), settings.labels).mask,
            predicted_mask=read_mask(configuration.result.mask_paths[scan.name], []).mask,
        )
        examples.append(example)
    return examples


def load_mvr_example(plan: Plan) -> MvrExample | None:
    """Compute the first MVR method's components at its last level, for a scan that the first fold held out.

    The result is None if no task uses an MVR method. The scan's volume is rebuilt if it is no longer stored.
    """
    model = _select_mvr_model(plan)
    if model is None:
        return None
    settings = plan.study.methods[model.method]
    assert isinstance(settings, MvrSettings)
    cohort_name = plan.study.tasks[model.task].cohort
    scan = _select_held_out_scan(plan, model.task, cohort_name)
    volume_key = read_scan_records(plan, cohort_name, model.level, [scan.batch])[scan.name]["key"]
    volume = read_volume(get_or_rebuild_volume(plan, cohort_name, model.level, scan.name, volume_key)).data

    extractor = ReductionExtractor(read_artefacts(plan, cohort_name, model.method, model.level))
    fit = extractor.get_fit(scan.modality, settings.get_fold_key(0))
    components = hardware.to_numpy(extractor.reduction.compute_images(volume, [fit])[0])

    axial_slice = hardware.to_numpy(volume[..., round(SLICE_POSITION * len(volume))])
    spacing = plan.study.preprocessing.spacing
    smoothed_slices = np.stack([gaussian_filter(axial_slice, scale / spacing) for scale in (0, *settings.scales)])
    return MvrExample(model.method, model.level, scan.name, components, settings.scales, smoothed_slices)


def _select_mvr_model(plan: Plan) -> ModelKey | None:
    """Select the first task and MVR method, at its last level."""
    models = [model for model in plan.list_model_keys() if plan.study.methods[model.method].kind == "mvr"]
    if not models:
        return None
    at_each_level = [model for model in models if (model.task, model.method) == (models[0].task, models[0].method)]
    return max(at_each_level, key=lambda model: model.level)


def _select_held_out_scan(plan: Plan, task_name: str, cohort_name: str) -> Scan:
    """Select the first scan of the task that the first fold holds out."""
    cohort = plan.cohorts[cohort_name]
    case = next(case for case in list_usable_cases(plan, task_name, cohort_name) if cohort.folds[case.subject] == 0)
    return cohort.scans[case.scans[0]]
