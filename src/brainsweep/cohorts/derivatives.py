"""The names and the metadata of the BIDS derivatives that `brainsweep bids` writes."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from brainsweep.cohorts.bids import CUSTOM_SPACE, locate_participants_file, parse_entities, read_bids_json
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.levels import LEVELS, describe_steps, extracts_brain, uses_anchor, uses_template
from brainsweep.preprocess.assets import compute_template_key
from brainsweep.preprocess.source import ScanSource
from brainsweep.tables.table import describe_broken_link
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import lock_path, write_atomically, write_json, write_text, write_tsv
from brainsweep.utils.versions import STAGE_VERSIONS

BIDS_VERSION = "1.10.0"
PIPELINE_NAME = "brainsweep"
DESCRIPTION_FILE = "dataset_description.json"
RAW_DATASET_LINK = "raw"
DEFAULT_SPACE = "MNI152NLin2009aSym"
LABEL_FILES = ("participants.tsv", "participants.json", "sessions.json")

# The raw metadata that is still true after resampling, and that identifies nobody.
ACQUISITION_FIELDS = (
    "Manufacturer",
    "ManufacturersModelName",
    "MagneticFieldStrength",
    "MRAcquisitionType",
    "PulseSequenceType",
    "EchoTime",
    "InversionTime",
    "FlipAngle",
    "RepetitionTime",
    "RepetitionTimeExcitation",
    "RepetitionTimePreparation",
    "NumberShots",
    "MTState",
    "ContrastBolusIngredient",
    "TaskName",
)

README_TEXT = """\
Anatomical scans that `brainsweep bids` preprocessed.

The `desc-` label in a file's name is its preprocessing level, which descriptions.tsv defines.
A volume's JSON sidecar has its raw file under `Sources`, its quality measures under `qc`, and any reasons to inspect it
under `flags`. dataset_description.json has the raw dataset and the settings.
"""


@dataclass(frozen=True)
class DerivativeDataset:
    """A directory of preprocessed scans, into which several processes may write at once.

    Attributes
    ----------
    bids_directory
        The raw dataset.
    output_directory
        The derivative dataset, which need not exist.
    settings
        The preprocessing settings, which all of its volumes share.
    """

    bids_directory: Path
    output_directory: Path
    settings: PreprocessingSettings

    def get_volume_path(self, scan_path: Path, level: str) -> Path:
        """Return the path of a raw scan's volume: its own entities, a `space` if aligned, and `level` as `desc`."""
        entities = parse_entities(scan_path)
        entities.pop("desc", None)
        # BIDS fixes the order of entities, and `chunk` is the only raw one that follows `space`.
        chunk = entities.pop("chunk", None)
        if uses_template(level):
            entities["space"] = CUSTOM_SPACE if self.settings.template else DEFAULT_SPACE
        if chunk:
            entities["chunk"] = chunk
        entities["desc"] = level
        name_parts = [f"{entity}-{label}" for entity, label in entities.items()]
        file_name = "_".join([*name_parts, f"{_get_suffix(scan_path)}.nii.gz"])
        return self.output_directory / scan_path.parent.relative_to(self.bids_directory) / file_name

    def build_metadata(self, source: ScanSource, level: str) -> dict[str, Any]:
        """Return the BIDS fields of the sidecar of a scan's volume at `level`.

        Raise UserError if one of the raw scan's sidecars is not valid JSON.
        """
        source_paths = [source.path]
        if source.anchor and uses_anchor(level):
            source_paths.append(source.anchor.path)
        raw_metadata = self._read_raw_metadata(source.path)
        metadata = {field: raw_metadata[field] for field in ACQUISITION_FIELDS if field in raw_metadata}
        metadata["Description"] = _describe_level(level)
        metadata["Sources"] = [self._format_raw_uri(path) for path in source_paths]
        metadata["SkullStripped"] = extracts_brain(level)
        if not uses_template(level):
            metadata["SpatialReference"] = self._format_raw_uri(source.path)
        elif self.settings.template:
            metadata["SpatialReference"] = self.settings.template.resolve().as_uri()
        return metadata

    def validate_volume_paths(self, scan_paths: Sequence[Path], level: str) -> None:
        """Verify that each scan has its own volume, and that nothing would be written among the raw data.

        Parameters
        ----------
        scan_paths
            The raw scans to preprocess.
        level
            Any of the levels to write. They share their directories.

        Raises
        ------
        UserError
            If two scans have one output, or an output is in the raw dataset and not in its derivatives/ directory.
        """
        scan_by_volume: dict[Path, Path] = {}
        for scan_path in scan_paths:
            volume_path = self.get_volume_path(scan_path, level)
            first_scan_path = scan_by_volume.setdefault(volume_path, scan_path)
            if first_scan_path != scan_path:
                raise UserError(
                    f"{first_scan_path} and {scan_path} would both be written as {volume_path.name}. Remove one, or "
                    "tell them apart with an entity such as `rec-`."
                )

        raw_directory = self.bids_directory.resolve()
        # Each directory is resolved, since a link in the output directory may lead into the raw dataset.
        for directory in (self.output_directory, *(path.parent for path in scan_by_volume)):
            resolved_directory = directory.resolve()
            is_in_derivatives = resolved_directory.is_relative_to(raw_directory / "derivatives")
            if resolved_directory.is_relative_to(raw_directory) and not is_in_derivatives:
                raise UserError(
                    f"{directory} is among the raw data of {self.bids_directory}, which is never written to. Choose "
                    f"another OUTPUT_DIRECTORY, such as {self.bids_directory / 'derivatives' / PIPELINE_NAME}."
                )

    def write_shared_files(self, subjects: Iterable[str]) -> None:
        """Write the dataset's description, and copy the raw dataset's labels unless a study would find them there.

        Parameters
        ----------
        subjects
            The subjects whose sessions files to copy, such as "sub-01".

        Raises
        ------
        UserError
            If the output directory holds another dataset, or volumes that were made with other settings.
        """
        description = self._build_description()
        description_path = self.output_directory / DESCRIPTION_FILE
        self._validate_existing_dataset(description)  # before the lock, which creates a file in the directory
        with lock_path(description_path):
            self._validate_existing_dataset(description)
            if not description_path.exists():
                write_json(description_path, description)
                write_text(self.output_directory / "README", README_TEXT)
            rows = [{"desc_id": f"desc-{level}", "description": _describe_level(level)} for level in LEVELS]
            write_tsv(self.output_directory / "descriptions.tsv", rows, [])
            self._copy_label_files(subjects)

    def _build_description(self) -> dict[str, Any]:
        """Return the content of dataset_description.json."""
        raw_name = read_bids_json(self.bids_directory / DESCRIPTION_FILE).get("Name") or "Scans"
        raw_directory = self.bids_directory.resolve()
        output_directory = self.output_directory.resolve()
        raw_location = raw_directory.as_uri()
        if output_directory.is_relative_to(raw_directory):  # a relative link survives moving the dataset
            raw_location = os.path.relpath(raw_directory, output_directory)
        settings = self.settings.model_dump(exclude={"template", "native_head"})
        settings["template"] = compute_template_key(self.settings) if self.settings.template else DEFAULT_SPACE
        settings["preprocessing_version"] = STAGE_VERSIONS["preprocess"]
        return {
            "Name": f"{raw_name}, preprocessed by {PIPELINE_NAME}",
            "BIDSVersion": BIDS_VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": PIPELINE_NAME, "Version": version("brainsweep"), "Settings": settings}],
            "SourceDatasets": [{"URL": raw_directory.as_uri()}],
            "DatasetLinks": {RAW_DATASET_LINK: raw_location},
        }

    def _validate_existing_dataset(self, description: dict[str, Any]) -> None:
        """Raise UserError unless the output directory holds no dataset, or the one that `description` describes."""
        directory = self.output_directory
        fix = "Choose another OUTPUT_DIRECTORY."
        if directory.exists() and not directory.is_dir():
            raise UserError(f"{directory} is a file. {fix}")
        # The description is written first and read last, so another process's files are never seen without it.
        has_files = any(any(directory.glob(pattern)) for pattern in ("sub-*", "README", *LABEL_FILES))
        if not has_files and not (directory / DESCRIPTION_FILE).exists():
            return
        existing_description = read_bids_json(directory / DESCRIPTION_FILE)
        existing_settings = read_recorded_settings(directory)
        if existing_settings is None:
            raise UserError(f"{directory} holds a dataset or a README that `brainsweep bids` did not write. {fix}")
        if existing_description.get("Name") != description["Name"]:
            raise UserError(
                f"{directory} holds the dataset '{existing_description.get('Name')}', and this would be "
                f"'{description['Name']}'. {fix}"
            )
        self._validate_same_source(existing_description)
        for name, value in description["GeneratedBy"][0]["Settings"].items():
            if existing_settings.get(name) != value:
                raise UserError(
                    f"{directory} was written with `{name}` {existing_settings.get(name)}, and this run has {value}. "
                    f"One dataset may not mix the two. {fix}"
                )

    def _validate_same_source(self, existing_description: dict[str, Any]) -> None:
        """Raise UserError if the output directory's raw dataset still exists, and is not `bids_directory` or a copy.

        Many datasets have no name, or their converter's placeholder. A copy is known by its participants.tsv.
        """
        link = existing_description.get("DatasetLinks", {}).get(RAW_DATASET_LINK, "")
        recorded_directory = self.output_directory / unquote(urlparse(link).path)
        if not link or not recorded_directory.is_dir() or recorded_directory.samefile(self.bids_directory):
            return
        tables = [locate_participants_file(directory) for directory in (recorded_directory, self.bids_directory)]
        if not all(path.is_file() for path in tables) or tables[0].read_bytes() != tables[1].read_bytes():
            raise UserError(
                f"{self.output_directory} holds the derivatives of {recorded_directory.resolve()}, which does not "
                f"share its participants.tsv with {self.bids_directory}. Choose another OUTPUT_DIRECTORY."
            )

    def _copy_label_files(self, subjects: Iterable[str]) -> None:
        """Copy the tables of participants and sessions, replacing earlier copies."""
        raw_participants_path = locate_participants_file(self.bids_directory)
        if locate_participants_file(self.output_directory).resolve() == raw_participants_path.resolve():
            return
        session_files = [
            f"{subject}/{subject}_sessions.{extension}" for subject in subjects for extension in ("tsv", "json")
        ]
        for relative_path in (*LABEL_FILES, *session_files):
            raw_path = raw_participants_path.parent / relative_path
            # Without its table, a study would silently take a session's age from participants.tsv.
            broken_link_advice = describe_broken_link(raw_path)
            if broken_link_advice:
                raise UserError(broken_link_advice)
            if raw_path.exists():
                with write_atomically(self.output_directory / relative_path) as temporary_path:
                    shutil.copyfile(raw_path, temporary_path)

    def _read_raw_metadata(self, scan_path: Path) -> dict[str, Any]:
        """Merge the sidecars that apply to a raw scan by the inheritance principle. The most specific one wins."""
        entities = parse_entities(scan_path)
        suffix = _get_suffix(scan_path)
        metadata: dict[str, Any] = {}
        for relative_directory in reversed(scan_path.relative_to(self.bids_directory).parents):
            directory = self.bids_directory / relative_directory
            sidecar_paths = sorted(directory.glob(f"*{suffix}.json"), key=lambda path: len(parse_entities(path)))
            for sidecar_path in sidecar_paths:
                if _get_suffix(sidecar_path) == suffix and parse_entities(sidecar_path).items() <= entities.items():
                    metadata |= read_bids_json(sidecar_path)
        return metadata

    def _format_raw_uri(self, scan_path: Path) -> str:
        """Return the BIDS URI of a file in the raw dataset."""
        return f"bids:{RAW_DATASET_LINK}:{scan_path.relative_to(self.bids_directory).as_posix()}"


def read_recorded_settings(directory: Path) -> dict[str, Any] | None:
    """Return the settings with which `brainsweep bids` wrote `directory`, or None if it did not write it."""
    match read_bids_json(directory / DESCRIPTION_FILE):
        case {"GeneratedBy": [{"Name": str(name), "Settings": dict(settings)}, *_]} if name == PIPELINE_NAME:
            return settings
    return None


def _get_suffix(path: Path) -> str:
    """Return the suffix of a BIDS file name, such as "T1w"."""
    return path.name.rpartition("_")[2].partition(".")[0]


def _describe_level(level: str) -> str:
    """Return a sentence that lists the steps of `level`."""
    return f"Preprocessing level {level}: {describe_steps(level)}."
