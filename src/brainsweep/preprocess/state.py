"""Hold the state that the steps of a level read and update while they process one scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.simulation import simulate_scanner
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.steps.engines import Engine, load_engine
from brainsweep.preprocess.steps.intensity_repair import repair_intensities
from brainsweep.preprocess.template import Template, load_template
from brainsweep.utils import store
from brainsweep.utils.timing import clock


class PreprocessingState:
    """The state of one scan at one level. The constructor reads the scan.

    A step is a function that takes this object and updates it. The steps of a level must set `foreground` and `grid`.
    The pipeline then resamples `image` onto `grid`, so that the scan is interpolated only once.

    Parameters
    ----------
    source
        The scan to read.

    Attributes
    ----------
    raw : Image
        The scan after intensity repair and any scanner simulation. It is in RAS order, so that no result depends on
        the file's voxel order.
    image : Image
        The image to resample: `raw`, after any bias correction.
    foreground : Image
        The boolean mask of the head or the brain, in the scan's world space.
    grid : SamplingGrid
        The output grid, and its mapping to the scan.
    is_brain_extracted : bool
        Whether `foreground` is the brain, rather than the head.
    should_normalise : bool
        Whether the pipeline is to normalise the intensities after resampling.
    file_orientation : ndarray of shape (3, 2)
        The nibabel orientation array of the scan's file.
    output_orientation : ndarray of shape (3, 2), or None
        The orientation in which to write the volume. None keeps the order of `grid`.
    anchor : PreprocessingState or None
        The state of the visit's anchor scan after all the steps of the same level.
    anchor_to_scan : ndarray of shape (4, 4), or None
        The rigid transform from the anchor's mm to this scan's mm, once a step has estimated it.
    completed_steps : list of str
        The names of the steps that have run.
    step_seconds : dict
        The time spent, by step name.
    metrics : dict
        The quality metrics that the steps have recorded.
    repair_metrics : dict
        The faults that intensity repair found.
    warnings : list of str
        The reader's warnings about the file.
    """

    foreground: Image
    grid: SamplingGrid

    def __init__(self, source: ScanSource) -> None:
        self.source = source
        self.is_brain_extracted = False
        self.should_normalise = False
        self.output_orientation: np.ndarray | None = None
        self.anchor: PreprocessingState | None = None
        self.anchor_to_scan: np.ndarray | None = None
        self.completed_steps: list[str] = []
        self.step_seconds: dict[str, float] = {}
        self.metrics: dict[str, Any] = {}

        with self.time_step("read"):
            image, self.warnings = read_scan(source.path, source.series)
            self.file_orientation = image.orientation
            image, self.repair_metrics = repair_intensities(image.reorient())
            if source.scanner:
                image = simulate_scanner(image, source.scanner)
        self.raw = image
        self.image = image

    @property
    def engine(self) -> Engine:
        """The implementations of the expensive operations that the settings select."""
        return load_engine(self.source.settings)

    @property
    def template(self) -> Template:
        """The template that the settings select."""
        return load_template(self.source.settings.template)

    @contextmanager
    def time_step(self, step: str) -> Iterator[None]:
        """Add the duration of the `with` block to `step_seconds[step]`.

        The duration is read from `timing.clock`, so on a CPU it is processor time and not wall time.
        """
        start_seconds = clock.read_seconds()
        yield
        self._add_seconds(step, clock.read_seconds() - start_seconds)

    def get_or_compute(
        self,
        step: str,
        compute: Callable[[], store.Arrays],
        variant: str = "",
        *,
        with_anchor: bool = False,
        with_template: bool = False,
    ) -> store.Arrays:
        """Load a result that several levels share from the scan's cache, computing it on a cache miss.

        The time of the computation is stored with the result, and added to `step_seconds` at every level that uses it.

        Parameters
        ----------
        step
            The step's name, which also names the cache file.
        compute
            Returns the result, as arrays by name.
        variant
            A suffix that distinguishes results of one step that had different inputs.
        with_anchor
            Whether the result depends on the anchor scan.
        with_template
            Whether the result depends on the template.

        Returns
        -------
        dict
            The stored arrays, by name.
        """

        def compute_with_timing() -> tuple[store.Arrays, dict[str, float]]:
            """Return the arrays, and their metadata with the time that they took."""
            start_seconds = clock.read_seconds()
            arrays = compute()
            return arrays, {"seconds": clock.read_seconds() - start_seconds}

        key = self.source.compute_step_key(step, variant, with_anchor=with_anchor, with_template=with_template)
        path = self.source.cache_directory / f"{step}{variant}.safetensors"
        store.get_or_compute(path, key, compute_with_timing)
        self._add_seconds(step, store.read_metadata(path)["seconds"])
        return store.load_arrays(path)

    def _add_seconds(self, step: str, seconds: float) -> None:
        """Add `seconds` to the time of `step`."""
        self.step_seconds[step] = self.step_seconds.get(step, 0.0) + seconds
