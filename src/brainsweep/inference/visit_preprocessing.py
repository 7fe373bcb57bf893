"""The preprocessing of a new visit's scans, with the settings that a saved model was fitted with."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.visits import Visit
from brainsweep.methods.volume import Volume, load_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource


@dataclass(frozen=True)
class PreprocessedVisit:
    """A visit with its preprocessed volumes.

    Attributes
    ----------
    visit
        The raw scans and the table values.
    volumes
        The preprocessed volume of each modality that the model encodes.
    sources
        The raw scan and the cached preprocessing steps of each volume.
    segmentation
        The label map of the anchor scan, if the model reads regional volumes.
    feature_cache
        By `ScanBlock`, the features under every fold key, so that they are computed once for all folds.
    """

    visit: Visit
    volumes: list[Volume]
    sources: list[ScanSource]
    segmentation: Volume | None = None
    feature_cache: dict[Hashable, np.ndarray] = field(default_factory=dict)

    @property
    def qc_flags(self) -> list[str]:
        """The distinct quality control flags of all the volumes."""
        volumes = [*self.volumes, self.segmentation] if self.segmentation else self.volumes
        return list(dict.fromkeys(flag for volume in volumes for flag in volume.sidecar["flags"]))


@contextmanager
def preprocess_visit(description: ModelDescription, visit: Visit) -> Iterator[PreprocessedVisit]:
    """Preprocess a visit's scans as the study did, in a directory that is deleted when the context exits.

    Parameters
    ----------
    description
        The model's description.
    visit
        The raw scans, in the order of `description.inputs`.

    Yields
    ------
    PreprocessedVisit

    Raises
    ------
    ScanError
        If a scan cannot be read or preprocessed.
    """
    with TemporaryDirectory(prefix="brainsweep-") as temporary_directory:
        sources = _create_sources(description, visit, Path(temporary_directory))
        volumes = []
        for index, source in enumerate(sources):
            volume_path = Path(temporary_directory, f"{index}.nii.gz")
            preprocess_scan(source, description.level, volume_path)
            volumes.append(load_volume(volume_path, description.modalities[index]))

        segmentation = None
        if description.level == SEGMENTED_LEVEL:
            segmentation = volumes[0]
        elif description.uses_regions:
            segmentation_path = Path(temporary_directory, "regions.nii.gz")
            preprocess_scan(sources[0].anchor or sources[0], SEGMENTED_LEVEL, segmentation_path)
            segmentation = load_volume(segmentation_path, description.anchor or description.modalities[0])
        yield PreprocessedVisit(visit, volumes, sources, segmentation)


def _create_sources(description: ModelDescription, visit: Visit, cache_directory: Path) -> list[ScanSource]:
    """Return the source of each modality that the model encodes. A model of table columns has none."""
    scan_paths = dict(zip(description.inputs, visit.scans, strict=True))
    if not scan_paths:
        return []

    def create_source(modality: str, anchor: ScanSource | None) -> ScanSource:
        """Create the source of one modality's scan, which is aligned through `anchor`."""
        scan_directory = cache_directory / str(description.inputs.index(modality))
        series = visit.series.get(modality, "")
        return ScanSource(scan_paths[modality], scan_directory, description.preprocessing, anchor, series)

    anchor = create_source(description.anchor, None) if description.anchor else None
    sources = []
    for modality in description.modalities:
        if anchor is not None and modality == description.anchor:
            sources.append(anchor)
        else:
            sources.append(create_source(modality, anchor))
    return sources
