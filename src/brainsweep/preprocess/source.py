"""Identify the input of preprocessing, and compute the cache keys of its results.

Planning imports this module, so it must import neither torch nor nibabel.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from brainsweep.config.base import SEGMENTED_LEVEL, PreprocessingSettings
from brainsweep.config.levels import get_steps, uses_anchor
from brainsweep.config.regions import SEGMENTATION_VERSION, WEIGHTS_SHA256
from brainsweep.preprocess import assets
from brainsweep.utils.errors import ScanError
from brainsweep.utils.files import list_source_files
from brainsweep.utils.hashing import compute_content_key, compute_digest
from brainsweep.utils.versions import STAGE_VERSIONS

if TYPE_CHECKING:
    from brainsweep.preprocess.io.header import Header

# Raising this restarts the preprocessing jobs. They recompute only the scans whose `Header.revision` changed.
READER_VERSION = 1

# The changes that a simulated scanner can make to an image, in the order in which a real scanner would make them.
SCANNER_CHANGES = ("contrast", "shading", "sharpness", "resolution", "thickness", "noise")
MASK_CHANGE = "mask"  # alters the brain mask instead of the image, and occurs only among mixed changes
MIXED_CHANGES = "mixed"


class SimulatedScanner(NamedTuple):
    """The specification of a simulated scanner, which `simulation.simulate_scanner` applies to a scan.

    Attributes
    ----------
    change
        One of `SCANNER_CHANGES`, or `MIXED_CHANGES` for a random subset of them.
    seed
        The seed of every random draw.
    """

    change: str
    seed: int

    @property
    def strengths(self) -> dict[str, float]:
        """The strength of each change that this scanner makes, in [0, 1], in the order of application.

        A single change has strength 1. A mix includes each change with probability 0.5, and with a strength of at
        least 0.5, because a probe learns little from a small difference. `MASK_CHANGE` is among the candidates,
        and a mix may be empty.
        """
        if self.change != MIXED_CHANGES:
            return {self.change: 1.0}
        rng = Random(self.seed)
        strengths = {}
        for change in (*SCANNER_CHANGES, MASK_CHANGE):
            if rng.random() < 0.5:
                strengths[change] = rng.uniform(0.5, 1)
        return strengths


@dataclass(frozen=True)
class ScanSource:
    """A raw scan, with everything but the level that determines its preprocessed volumes.

    Attributes
    ----------
    path
        The scan's file, or its DICOM directory.
    cache_directory
        The directory that stores the results of the steps that several levels share.
    settings
        The preprocessing settings.
    anchor
        The scan of the same visit from which this one takes its brain mask and its alignment to the template.
    series
        The number, UID or description of the series to read in a DICOM directory.
    scanner
        The simulated scanner to apply to the scan before any step.
    """

    path: Path
    cache_directory: Path
    settings: PreprocessingSettings
    anchor: ScanSource | None = None
    series: str = ""
    scanner: SimulatedScanner | None = None

    @cached_property
    def content_key(self) -> str:
        """The key of the scan's bytes, its series, its simulated scanner and its header's revision.

        The first access reads all of the scan's files, and raises `ScanError` if one cannot be read.
        """
        try:
            files_key = compute_content_key(list_source_files(self.path))
        except OSError as error:
            raise ScanError(f"{self.path}: it cannot be read ({error.strerror})") from None
        simulation = None if self.scanner is None else [STAGE_VERSIONS["simulate"], self.scanner]
        key = compute_digest(files_key, self.series, simulation)
        if self._header is None:
            # This key matches no volume that an earlier version of the reader made from the same file.
            return compute_digest(key, "unreadable")
        if self._header.revision:
            return compute_digest(key, self._header.revision)
        return key

    def compute_step_key(self, step: str, variant: str, *, with_anchor: bool, with_template: bool) -> str:
        """Compute the cache key of a step's result.

        Parameters
        ----------
        step
            The step's name.
        variant
            A suffix that distinguishes results of one step that had different inputs.
        with_anchor
            Whether the result depends on the anchor scan.
        with_template
            Whether the result depends on the template.

        Returns
        -------
        str
            A key that changes with the scan, the engine, the masking methods and the networks' weights.
        """
        settings = self.settings
        template_key = assets.compute_template_key(settings) if with_template else None
        step_identity = (step, variant, settings.engine)
        parts = (template_key, assets.compute_networks_key(), settings.head, settings.brain, step_identity)
        return self._compute_key(parts, with_anchor=with_anchor)

    def compute_volume_key(self, level: str) -> str:
        """Compute the cache key of this scan's volume at `level`, which the volume's sidecar stores as "key"."""
        parameters = _get_volume_parameters(level, self.settings)
        key = self._compute_key((parameters,), with_anchor=uses_anchor(level))
        # "regrid" puts a sheared scan on perpendicular axes. Only the keys of such volumes have the extra part.
        removes_shear = "regrid" in get_steps(level) and self._header is not None and self._header.is_sheared
        return compute_digest(key, "orthogonal") if removes_shear else key

    def _compute_key(self, parts: tuple[object, ...], *, with_anchor: bool) -> str:
        """Digest `parts` with the stage's version, the scan's content and, if `with_anchor`, the anchor's content."""
        content_key = self.content_key
        anchor_key = self.anchor.content_key if with_anchor and self.anchor else None
        return compute_digest(STAGE_VERSIONS["preprocess"], content_key, anchor_key, parts)

    @cached_property
    def _header(self) -> Header | None:
        """The scan's header, or None if it is rejected. Reading the voxels then reports the cause."""
        from brainsweep.preprocess.io.formats import read_header  # deferred, so that planning does not load nibabel

        try:
            return read_header(self.path, self.series)
        except ScanError:
            return None


def get_preprocessing_parameters(level: str, settings: PreprocessingSettings) -> object:
    """Return everything that the jobs which preprocess at a level depend on, besides their scans.

    Parameters
    ----------
    level
        A preprocessing level.
    settings
        The preprocessing settings.

    Returns
    -------
    object
        A JSON-serialisable value for the jobs' cache keys.
    """
    return [READER_VERSION, _get_volume_parameters(level, settings)]


def _get_volume_parameters(level: str, settings: PreprocessingSettings) -> object:
    """Return the version, the steps, the settings and the asset keys that determine a volume at `level`."""
    if level == SEGMENTED_LEVEL:  # the network reads the raw scan, so no setting affects its labels
        return [level, SEGMENTATION_VERSION, WEIGHTS_SHA256, assets.compute_networks_key()]
    asset_keys = assets.compute_asset_keys(level, settings)
    parameters = settings.model_dump(exclude={"template", "native_head"})
    parameters["head"] = settings.get_head_method(level)
    return [STAGE_VERSIONS["preprocess"], level, get_steps(level), parameters, asset_keys]
