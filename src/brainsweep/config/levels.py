"""Define the preprocessing levels.

A level is a named sequence of preprocessing steps. Besides its steps, every level reads the scan, resamples it once,
measures its quality and writes the volume. Step names are part of every volume's cache key, so renaming a step
recomputes all the volumes that use it.
"""

from typing import Annotated, NamedTuple

from brainsweep.config.base import NATIVE_LEVEL, NO_LEVEL, SEGMENTED_LEVEL, restrict_to
from brainsweep.utils.text import join_with_and, mark_citation


class LevelDefinition(NamedTuple):
    """The description and the steps of one preprocessing level.

    Attributes
    ----------
    description
        A short label for the report.
    steps
        Step names, in the order of execution. Each is a key of `preprocess.builtin_steps.BUILTIN_STEPS`, or
        "module:function" for a function in a module of `preprocess/steps/`.
    """

    description: str
    steps: tuple[str, ...]


# The levels that a study can request.
LEVELS = {
    "P0": LevelDefinition("cropped only", ("head", "crop")),
    "P1": LevelDefinition("resampled", ("head", "regrid")),
    "P2": LevelDefinition("resampled, normalised", ("head", "regrid", "normalise")),
    "P3": LevelDefinition("P2 + N4", ("head", "n4", "regrid", "normalise")),
    "P4": LevelDefinition("P2 + brain extraction", ("brain", "regrid", "normalise")),
    "P5": LevelDefinition("P2 + affine", ("head", "affine", "normalise")),
    "P6": LevelDefinition("P2 + affine + B-spline", ("head", "affine", "bspline", "normalise")),
    "P7": LevelDefinition("P2 + N4 + brain extraction + affine", ("brain", "n4", "affine", "normalise")),
}
# These also include the levels that brainsweep assigns: to segmentation tasks, to regional volumes, and to tables.
LEVEL_DEFINITIONS = LEVELS | {
    NATIVE_LEVEL: LevelDefinition("as released, normalised", ("head", "keep", "normalise")),
    SEGMENTED_LEVEL: LevelDefinition("the raw scan, segmented into regions", ("segment",)),
    NO_LEVEL: LevelDefinition("no image", ()),
}
Level = Annotated[str, restrict_to(LEVELS)]

STEP_DESCRIPTIONS = {
    "head": "head masking",
    "crop": "cropping",
    "keep": "no resampling",
    "regrid": "resampling",
    "normalise": "intensity normalisation",
    "n4": "N4 bias correction",
    "brain": "brain extraction",
    "affine": "affine alignment",
    "bspline": "B-spline alignment",
    "segment": "segmentation into anatomical regions",
}
N4_PAPER = mark_citation(
    "Tustison et al. (2010). N4ITK: improved N3 bias correction. IEEE Transactions on Medical Imaging 29, 1310–1320."
)
DEEPBET_PAPER = mark_citation(
    "Fisch et al. (2024). deepbet: fast brain extraction of T1-weighted MRI using convolutional neural networks. "
    "Computers in Biology and Medicine 179, 108845."
)
# The sentences of the report's methods text, by step. The report substitutes the template's name for `{template}`.
STEP_METHODS_TEXT = {
    "brain": f"Brain extraction used deepbet {DEEPBET_PAPER}.",
    "n4": f"Bias correction followed N4ITK {N4_PAPER}.",
    "affine": "Scans were aligned to {template}.",
    "normalise": "Normalisation clipped the foreground at its 0.5th and 99.5th percentiles, and z-scored it.",
}
# Seconds per scan on one core, by engine and step, from docs/performance.md.
STEP_SECONDS: dict[str, dict[str, float]] = {
    "torch": {"head": 0.2, "brain": 0.9, "n4": 0.2, "affine": 0.5, "bspline": 1.8},
    "itk": {"head": 0.2, "brain": 3.4, "n4": 60, "affine": 19, "bspline": 145},
}


def get_steps(level: str) -> tuple[str, ...]:
    """Return the step names of `level`, a key of `LEVEL_DEFINITIONS`, in the order of execution."""
    return LEVEL_DEFINITIONS[level].steps


def strip_step_module(step: str) -> str:
    """Return a step name without its "module:" prefix, if it has one."""
    return step.rpartition(":")[2]


def describe_steps(level: str) -> str:
    """List the steps of `level` in English, such as "head masking and cropping", without naming another level."""
    descriptions = [STEP_DESCRIPTIONS.get(step, strip_step_module(step)) for step in get_steps(level)]
    return join_with_and(descriptions) or "no image"


def estimate_step_seconds(level: str, engine: str) -> float:
    """Estimate the time that the steps of a level take for one scan on one core.

    Parameters
    ----------
    level
        A key of `LEVEL_DEFINITIONS`.
    engine
        "torch" or "itk".

    Returns
    -------
    float
        Seconds, excluding reading, resampling and writing. A step that `STEP_SECONDS` does not list counts as 0.
    """
    return sum(STEP_SECONDS[engine].get(step, 0) for step in get_steps(level))


def uses_template(level: str) -> bool:
    """Return whether `level` aligns scans to the template."""
    return "affine" in get_steps(level)


def extracts_brain(level: str) -> bool:
    """Return whether the foreground of `level` is the brain, rather than the whole head."""
    return "brain" in get_steps(level)


def uses_anchor(level: str) -> bool:
    """Return whether, at `level`, a scan takes its brain mask or its alignment from its anchor.

    The anchor is the scan of a visit to which the visit's other modalities are registered.
    """
    return uses_template(level) or extracts_brain(level)
