"""Write a paper's methods section from what the study ran, with its references.

People publish this text, so each sentence depends on the plan or on the rows that record what it describes. This module
has the preprocessing and the models. `methods_tasks` has each task, and `methods_statistics` the rest.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from brainsweep.cohorts.plan import COPIES_SUFFIX, Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.levels import (
    LEVELS,
    STEP_METHODS_TEXT,
    describe_steps,
    extracts_brain,
    get_steps,
    uses_anchor,
    uses_template,
)
from brainsweep.config.methods.base import MethodSettings
from brainsweep.config.probes import PROBES
from brainsweep.config.regions import REGION_LABELS
from brainsweep.estimators.factory import get_probe_class
from brainsweep.preprocess.qc.flags import METRIC_LIMITS, MIN_OUTLIER_COHORT_SIZE, OUTLIER_THRESHOLD_SDS
from brainsweep.preprocess.regions.weights import CITATION as SEGMENTATION_REFERENCE
from brainsweep.preprocess.source import SCANNER_CHANGES
from brainsweep.report import citations
from brainsweep.report.formatting import format_count
from brainsweep.report.methods_statistics import describe_statistics, describe_verdicts, format_simulated_scan_counts
from brainsweep.report.methods_tasks import describe_task
from brainsweep.report.task_section import TaskSection
from brainsweep.utils.text import PREBRAIN_PAPER, join_with_and, mark_citation, resolve_citations

# A method's settings that the text names when they differ from their defaults.
REPORTED_SETTINGS = {"views", "scales", "samples", "encode", "blocks", "fusion", "pretrained_at"}
# The steps whose implementation `preprocessing: engine` selects, besides brain extraction.
ENGINE_STEPS = {"n4": "bias correction", "affine": "alignment"}


class MethodsText(NamedTuple):
    """A methods section: its paragraphs, and the references that they cite, in alphabetical order."""

    paragraphs: list[str]
    references: list[str]


def compose_methods_text(
    plan: Plan,
    brainsweep_version: str,
    encoder_type: str,
    status_counts: Mapping[str, int],
    sections: Sequence[TaskSection],
) -> MethodsText:
    """Describe the preprocessing, the models, each task, the statistics and the verdicts.

    Parameters
    ----------
    plan
        The resolved study.
    brainsweep_version
        The version, or versions, that made the results.
    encoder_type
        The `model_type` of the 2D encoder, such as `dinov2`. Empty if it is unknown or unused.
    status_counts
        The number of volumes with each status in qc.tsv.
    sections
        The page's section for each task.

    Returns
    -------
    MethodsText
        The paragraphs and their references.
    """
    software = (
        f"The analysis used brainsweep {brainsweep_version}, with Snakemake {citations.SNAKEMAKE}, "
        f"PyTorch {citations.PYTORCH} and scikit-learn {citations.SCIKIT_LEARN}."
    )
    paragraphs: list[Iterable[str]] = [
        [software, *_describe_preprocessing(plan), *_describe_quality_control(plan, status_counts)],
        _describe_models(plan, encoder_type),
        *(describe_task(plan, section) for section in sections),
        describe_statistics(plan, sections),
        describe_verdicts(sections),
    ]
    text, references = resolve_citations("\n".join(" ".join(sentences) for sentences in paragraphs))
    return MethodsText([paragraph for paragraph in text.split("\n") if paragraph], references)


def _describe_preprocessing(plan: Plan) -> Iterator[str]:
    """Yield the sentences on the scans, the levels and their steps."""
    synthetic_cohorts = [name for name, cohort in plan.study.cohorts.items() if cohort.synthetic]
    if synthetic_cohorts:
        yield f"The scans of {join_with_and(synthetic_cohorts)} were synthetic."

    settings = plan.study.preprocessing
    cube_levels = [level for level in plan.preprocessed_levels if level in LEVELS]
    if cube_levels:
        size = f"cubes of {settings.size}³ voxels"
        if cube_levels != ["P0"]:
            size += f" of {settings.spacing:g} mm"
            if "P0" in cube_levels:
                size += " (at P0, of the scan's own voxel size)"
        yield f"Scans were preprocessed into {size}, following a published scheme of levels {PREBRAIN_PAPER}."
        for level in cube_levels:
            yield f"Level {level} was {describe_steps(level)}."
    yield from _describe_steps(plan)

    if _has_anchored_scans(plan):
        yield (
            "Where a level masked the brain or used the template, a visit's other modalities were rigidly aligned to "
            "its main scan, and took those from it."
        )
    native_tasks = [name for name, task in plan.study.tasks.items() if task.uses_native_images]
    if native_tasks:
        names = join_with_and(native_tasks)
        yield f"For {names}, scans kept their own grids, and were only masked to the head and normalised."
    if SEGMENTED_LEVEL in plan.preprocessed_levels:
        yield (
            f"Each visit's raw T1 scan was segmented into {len(REGION_LABELS)} regions, named as in FreeSurfer, by the "
            f"network mindsnap of Brainchop {mark_citation(SEGMENTATION_REFERENCE)}."
        )


def _describe_steps(plan: Plan) -> Iterator[str]:
    """Yield the sentences on the steps that ran, and on the software that ran them."""
    settings = plan.study.preprocessing
    steps = {step for level in plan.preprocessed_levels for step in get_steps(level)}
    template = (
        settings.template.name if settings.template else f"the symmetric MNI152 2009a brain {citations.MNI_TEMPLATE}"
    )
    for step, text in STEP_METHODS_TEXT.items():
        if step not in steps:
            continue
        yield text.format(template=template)
        if step == "brain" and settings.engine == "torch" and settings.brain == "quick":
            yield "Its networks were given inputs of half their usual resolution."

    engine_steps = [description for step, description in ENGINE_STEPS.items() if step in steps]
    if not engine_steps:
        return
    subject = join_with_and(engine_steps).capitalize()
    if settings.engine == "torch":
        yield f"{subject} ran in the PyTorch implementation of brainsweep."
    elif "bspline" in steps:
        yield f"{subject} ran in ANTs {citations.ANTS}, and the B-spline stage in SimpleITK {citations.SIMPLE_ITK}."
    else:
        yield f"{subject} ran in ANTs {citations.ANTS}."


def _has_anchored_scans(plan: Plan) -> bool:
    """Return whether any scan was preprocessed through another scan of its visit."""
    return any(
        any(map(uses_anchor, cohort.levels)) and any(scan.anchor for scan in cohort.scans.values())
        for cohort in plan.unsimulated_cohorts.values()
    )


def _describe_quality_control(plan: Plan, status_counts: Mapping[str, int]) -> Iterator[str]:
    """Yield the sentences on the rules that flag a volume, and on how many were flagged or failed."""
    levels = plan.preprocessed_levels
    aligned_levels = [level for level in levels if uses_template(level)]
    limits = {name: limit.minimum for name, limit in METRIC_LIMITS.items()}
    rules = []
    if levels != [SEGMENTED_LEVEL]:
        rules.append(f"neighbouring voxels correlated below {limits['neighbour_correlation']}")
        rules.append("its foreground was cut off or of implausible size")
    if aligned_levels:
        rules.append(f"it correlated with the template below {limits['template_correlation']}")
        rules.append("its alignment or its coverage of the brain was implausible")
    if any(map(extracts_brain, aligned_levels)):
        rules.append(f"its brain overlapped the template's with a Dice below {limits['template_dice']}")
    if _has_anchored_scans(plan):
        rules.append(f"it correlated with its visit's main scan below {limits['visit_correlation']}")
    if SEGMENTED_LEVEL in levels:
        rules.append("its segmented regions were implausible")
    outlier_metrics = "its size or its match to the template" if aligned_levels else "its size"
    yield (
        f"Quality control used no labels. A volume was flagged if {'; '.join(rules)}; or, among "
        f"{MIN_OUTLIER_COHORT_SIZE} or more of one cohort, level and modality, {outlier_metrics} lay over "
        f"{OUTLIER_THRESHOLD_SDS:g} robust standard deviations from the median."
    )
    volumes = format_count(sum(status_counts.values()), "volume")
    if status_counts["flagged"]:
        yield f"Flagged volumes were kept ({status_counts['flagged']:,} of {volumes})."
    else:
        yield f"None of the {volumes} was flagged."
    if status_counts["failed"]:
        yield f"{format_count(status_counts['failed'], 'volume')} failed, and such scans were left out at all levels."


def _describe_models(plan: Plan, encoder_type: str) -> Iterator[str]:
    """Yield the sentences on the methods, the 2D encoder and the probes."""
    study = plan.study
    models = plan.list_model_keys()
    method_names = dict.fromkeys(name for model in models for name in [model.method, *study.list_members(model.method)])
    descriptions = [_describe_method(name, study.methods[name]) for name in method_names]
    if descriptions:
        yield f"The {'method was' if len(descriptions) == 1 else 'methods were'} {join_with_and(descriptions, ';')}."

    stacked_names = [name for model in models for name in study.list_members(model.method) if name != model.method]
    if any(study.methods[name].optional_feature_count for name in stacked_names):
        yield (
            "Unless most training scans arrived aligned, each stack was also fitted without the head's size and shape. "
            f"That fit predicted any scan that had lost them by arriving aligned {citations.PATTERN_SUBMODELS}."
        )

    if plan.uses_2d_encoder:
        families = [family for prefix, family in citations.ENCODERS.items() if encoder_type.startswith(prefix)]
        encoder = f"{families[0]}, as {study.encoder.model}" if families else study.encoder.model
        yield (
            f"2D images were encoded by {encoder}, at {study.encoder.image_size} pixels, through Transformers "
            f"{citations.TRANSFORMERS}."
        )

    used_probes = {probe for model in models for probe in plan.list_probes(model.task, model.method)}
    probe_descriptions = [get_probe_class(name).description for name in PROBES if name in used_probes]
    if probe_descriptions:
        yield f"Fixed features were modelled by probes: {join_with_and(probe_descriptions, ';')}."

    invariant_models = [
        model
        for model in models
        if study.methods[model.method].uses_images and plan.get_copies_cohort(model.task, model.method)
    ]
    if invariant_models:
        names = join_with_and(dict.fromkeys(model.method for model in invariant_models))
        changes = list(SCANNER_CHANGES)
        if any(extracts_brain(model.level) for model in invariant_models):
            changes.append("brain mask")
        yield (
            f"The probes of {names} were trained to be invariant to the scanner, by penalising the directions in which "
            "the features of a training scan differed from those of a copy with a random mix of simulated changes of "
            f"{join_with_and(changes)} ({format_simulated_scan_counts(plan, COPIES_SUFFIX)}). A copy stayed with its "
            "subject in every split."
        )


def _describe_method(name: str, settings: MethodSettings) -> str:
    """Describe a method in a phrase, with any of its `REPORTED_SETTINGS` that are not the defaults."""
    changes = []
    for key, value in settings.model_dump(include=REPORTED_SETTINGS, exclude_defaults=True).items():
        if isinstance(value, list | tuple):
            value = join_with_and(map(str, value)) or "none"
        changes.append(f"{key}: {value}")
    description = f"{name}, {settings.describe()}"
    return f"{description} ({'; '.join(changes)})" if changes else description
