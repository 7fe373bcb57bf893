"""Assemble the page of `predict --report`: one HTML file that opens offline, with a section for each visit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.levels import uses_template
from brainsweep.inference.card import ModelCard
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.outcomes import VisitOutcome
from brainsweep.inference.visits import Visit
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_scan
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.template import get_template_mask
from brainsweep.report.environment import create_environment
from brainsweep.report.model_card import RESEARCH_NOTICE, describe_target
from brainsweep.report.pictures import render_segmentation, render_volume
from brainsweep.report.prediction_text import PredictionText, describe_prediction
from brainsweep.utils import hardware
from brainsweep.utils.errors import ScanError

GENERATOR_NAME = "brainsweep predict"  # in the page's head, where it tells this page from any other index.html


class ScanPicture(NamedTuple):
    """Three planes of a scan as a data URI, and the caption that says what to look for."""

    data_uri: str
    caption: str


class VisitSection(NamedTuple):
    """What the page shows of one visit.

    Attributes
    ----------
    title
        The subject and the session, or else the name of the first scan's file.
    scan_paths
        The raw scans.
    status, reasons
        As in `VisitOutcome`.
    prediction
        None if the visit failed.
    pictures
        One for each scan that could be shown.
    """

    title: str
    scan_paths: list[Path]
    status: str
    reasons: list[str]
    prediction: PredictionText | None
    pictures: list[ScanPicture]


class PredictionPage:
    """Collects a section for each visit, without keeping its volumes, and renders the page.

    Parameters
    ----------
    model_name
        The model's directory, as the user named it.
    description
        The model's description, with its paths joined to the directory.
    card
        The model's card, or None if it was saved without one.
    """

    def __init__(self, model_name: str, description: ModelDescription, card: ModelCard | None) -> None:
        self._model_name = model_name
        self._description = description
        self._task = description.create_task()
        self._card = card
        self._unit = card.unit if card else ""
        self._sections: list[VisitSection] = []

    def add_visit(self, outcome: VisitOutcome) -> None:
        """Describe and picture one visit."""
        visit = outcome.visit
        text = None
        if outcome.prediction:
            text = describe_prediction(self._description, self._task, self._unit, visit, outcome.prediction)
        title = ", ".join(filter(None, visit.identifiers.values()))
        if not title:
            title = visit.scans[0].name if visit.scans else visit.name
        pictures = list(self._render_pictures(outcome))
        self._sections.append(VisitSection(title, visit.scans, outcome.status, outcome.reasons, text, pictures))

    def render(self) -> str:
        """Return the page's HTML."""
        template = create_environment().get_template("predictions.html")
        return template.render(
            GENERATOR_NAME=GENERATOR_NAME,
            RESEARCH_NOTICE=RESEARCH_NOTICE,
            model_name=self._model_name,
            target=self._task.settings.target,
            target_sentence=describe_target(self._task, self._unit),
            is_adapted=self._description.offset is not None,
            card=self._card,
            sections=_disambiguate_titles(self._sections),
            version=version("brainsweep"),
            written=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        )

    def _render_pictures(self, outcome: VisitOutcome) -> Iterator[ScanPicture]:
        """Yield the pictures of what the model read, or of the raw scans if the visit has no prediction."""
        description = self._description
        visit = outcome.visit
        if outcome.prediction is None:
            for modality in description.inputs[: len(visit.scans)]:
                try:
                    scan = self._read_raw_scan(visit, modality)
                except ScanError:
                    continue  # the section's reason says why
                yield ScanPicture(render_volume(scan), f"The scan that was given as {modality}, as it was read.")
            return

        if outcome.prediction.mask is not None:
            modality = description.modalities[0]
            mask = outcome.prediction.mask.reorient()
            scan = self._read_raw_scan(visit, modality).reorient()
            caption = "The red line is the predicted mask." if mask.data.any() else "The predicted mask is empty."
            picture = render_segmentation(scan, mask.with_data(torch.zeros_like(mask.data)), mask)
            yield ScanPicture(picture, f"The {modality} scan. {caption}")
            if not uses_template(description.level):
                return
        for volume in outcome.volumes:
            yield self._render_preprocessed_volume(visit, volume.modality, Image(volume.data, volume.affine))

    def _render_preprocessed_volume(self, visit: Visit, modality: str, volume: Image) -> ScanPicture:
        """Render one volume, with the outline by which its preprocessing can be checked."""
        level = self._description.level
        if level == SEGMENTED_LEVEL:  # the volume is a label map
            labels = volume.reorient()
            scan = SamplingGrid.from_image(labels).resample(self._read_raw_scan(visit, modality))
            caption = "The red line is the edge of the segmented regions, and should follow the brain's edge."
            return ScanPicture(
                render_volume(scan, hardware.to_numpy(labels.data > 0)), f"The {modality} scan. {caption}"
            )
        if uses_template(level):
            outline = hardware.to_numpy(get_template_mask(self._description.preprocessing))
            caption = "The red line is the template's brain, and should follow the brain's edge."
            return ScanPicture(render_volume(volume, outline), f"The {modality} scan after alignment. {caption}")
        caption = f"The {modality} scan as the model read it. This model does not align scans to a template."
        return ScanPicture(render_volume(volume), caption)

    def _read_raw_scan(self, visit: Visit, modality: str) -> Image:
        """Read the visit's scan of `modality`."""
        scan_path = visit.scans[self._description.inputs.index(modality)]
        return read_scan(scan_path, visit.series.get(modality, "")).image


def _disambiguate_titles(sections: Sequence[VisitSection]) -> list[VisitSection]:
    """Add the first scan's path to each title that several sections share, as every subject's T1.nii.gz would."""
    title_counts = Counter(section.title for section in sections)
    return [
        section._replace(title=f"{section.title} ({section.scan_paths[0]})")
        if title_counts[section.title] > 1 and section.scan_paths
        else section
        for section in sections
    ]
