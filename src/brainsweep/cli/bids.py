"""`brainsweep bids`: preprocess the scans of a BIDS dataset into BIDS derivatives, as a BIDS App."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from brainsweep.cohorts.bids import describe_scans, find_anatomical_files
from brainsweep.cohorts.derivatives import DerivativeDataset, read_recorded_settings
from brainsweep.cohorts.plan import Scan
from brainsweep.cohorts.scans import DEFAULT_MODALITY, assign_anchors, sort_scans
from brainsweep.preprocess.assets import require_engine
from brainsweep.preprocess.io.volumes import remove_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.standalone import parse_levels, parse_settings, preprocess_sources
from brainsweep.tables.table import describe_broken_link
from brainsweep.utils.errors import ScanError, UserError
from brainsweep.utils.files import lock_path
from brainsweep.utils.text import format_suggestion, format_truncated_list


def write_derivatives(
    bids_directory: Path,
    output_directory: Path,
    *,
    participant_labels: Sequence[str],
    session_labels: Sequence[str],
    modalities: Sequence[str],
    levels: Sequence[str],
    options: Mapping[str, object],
) -> None:
    """Preprocess every run of the selected scans. Print the volumes' paths to stdout, and the progress to stderr.

    Existing volumes of those scans are replaced. Other processes may write into `output_directory` at the same time.

    Parameters
    ----------
    bids_directory
        The raw dataset.
    output_directory
        The derivative dataset, which need not exist.
    participant_labels, session_labels
        The labels to select, with or without "sub-" and "ses-". An empty list selects all.
    modalities
        The modalities to select, or "all". An empty list selects `DEFAULT_MODALITY`.
    levels
        Level names or "all".
    options
        The fields of `PreprocessingSettings` that the user set. None stands for the default.

    Raises
    ------
    UserError
        If an argument is invalid, before any volume is written. If any scan failed, after all the others are written.
    """
    selected_levels = parse_levels(levels)
    settings = parse_settings(options)
    require_engine(settings)
    if settings.template and not settings.template.exists():
        raise UserError(f"--template names {settings.template}, which does not exist.")

    scans = _list_raw_scans(bids_directory)
    scans = _select_by_label(scans, "subject", "--participant-label", _add_prefix(participant_labels, "sub-"))
    requested_subjects = {scan.subject for scan in scans}
    scans = _select_by_label(scans, "session", "--session-label", _add_prefix(session_labels, "ses-"))
    scans = _select_modalities(scans, _split_labels(modalities) or [DEFAULT_MODALITY])
    subjects = {scan.subject for scan in scans}
    if subjects != requested_subjects:
        skipped_subjects = format_truncated_list(sorted(requested_subjects - subjects))
        print(f"Left out, with no scan of the selected sessions and modalities: {skipped_subjects}.", file=sys.stderr)
    _validate_scans_are_fetched(scans)

    dataset = DerivativeDataset(bids_directory, output_directory, settings)
    dataset.validate_volume_paths([Path(scan.image) for scan in scans], selected_levels[0])
    dataset.write_shared_files(sorted(subjects))
    with TemporaryDirectory(prefix="brainsweep-") as temporary_directory:
        sources = [_create_source(dataset, scan.image, scan.anchor, Path(temporary_directory)) for scan in scans]
        preprocess_sources(sources, selected_levels, partial(_write_level, dataset))


def _list_raw_scans(bids_directory: Path) -> list[Scan]:
    """List the anatomical scans that are in their own space. Each is named by its path, and so is its anchor."""
    if not bids_directory.is_dir():
        raise UserError(f"BIDS_DIRECTORY must be a directory, and {bids_directory} is not one.")
    if read_recorded_settings(bids_directory) is not None:
        raise UserError(f"{bids_directory} is the output of `brainsweep bids`. Give its raw dataset as BIDS_DIRECTORY.")
    files = {path: entities for path, entities in find_anatomical_files(bids_directory) if "space" not in entities}
    if not files:
        raise UserError(
            f"{bids_directory} holds no raw sub-*/anat/*.nii.gz, with or without sessions. Give the top directory of "
            "a BIDS dataset, or use `brainsweep preprocess`."
        )
    scans = sort_scans(Scan.model_validate({"name": cells["image"], **cells}) for cells in describe_scans(files))
    assign_anchors(scans)
    return scans


def _split_labels(arguments: Sequence[str]) -> list[str]:
    """Split arguments at commas and whitespace. An empty argument, as from an unset shell variable, is kept."""
    return [label for argument in arguments for label in argument.replace(",", " ").split() or [""]]


def _add_prefix(arguments: Sequence[str], prefix: str) -> list[str]:
    """Return the labels in `arguments`, each starting with `prefix`."""
    return [prefix + label.removeprefix(prefix).removesuffix("/") for label in _split_labels(arguments)]


def _select_by_label(scans: list[Scan], attribute: str, option_name: str, labels: Collection[str]) -> list[Scan]:
    """Return the scans whose `attribute` is among `labels`, or all if there are none. Reject a label without a scan."""
    if not labels:
        return scans
    known_labels = {getattr(scan, attribute) for scan in scans} - {""}
    for label in labels:
        if label not in known_labels:
            fix = format_suggestion(label, sorted(known_labels)) if known_labels else "Remove that option."
            raise UserError(f"{option_name} names '{label}', which has no anatomical scan. {fix}")
    return [scan for scan in scans if getattr(scan, attribute) in labels]


def _select_modalities(scans: list[Scan], modalities: Sequence[str]) -> list[Scan]:
    """Return the scans of `modalities`, and print those that are left out. Raise UserError if no scan remains.

    One absent modality among several is only reported, so that one command serves every participant.
    """
    requested_modalities = {modality.casefold() for modality in modalities}
    if "all" in requested_modalities:
        return scans
    selected_scans = [scan for scan in scans if scan.modality.casefold() in requested_modalities]
    other_counts = Counter(scan.modality for scan in scans if scan.modality.casefold() not in requested_modalities)
    if not selected_scans:
        raise UserError(
            f"There is no {' or '.join(modalities)} among the selected scans. "
            f"Set --modality to one or more of: {format_truncated_list(sorted(other_counts), 20)}."
        )
    present_modalities = {scan.modality.casefold() for scan in selected_scans}
    for modality in modalities:
        if modality.casefold() not in present_modalities:
            print(f"There is no {modality} among the selected scans.", file=sys.stderr)
    if other_counts:
        counts_text = ", ".join(f"{count} {modality}" for modality, count in sorted(other_counts.items()))
        print(f"Left out, since --modality does not name them: {counts_text}.", file=sys.stderr)
    return selected_scans


def _validate_scans_are_fetched(scans: Sequence[Scan]) -> None:
    """Raise UserError if the file of a selected scan is a broken link. The other scans need not be fetched."""
    for scan in scans:
        broken_link_advice = describe_broken_link(Path(scan.image))
        if broken_link_advice:
            raise UserError(broken_link_advice)


def _create_source(dataset: DerivativeDataset, image: str, anchor_image: str | None, cache_root: Path) -> ScanSource:
    """Create the source of the scan at `image`. Its cache directory follows from its path, so a visit shares it."""
    path = Path(image)
    anchor = _create_source(dataset, anchor_image, None, cache_root) if anchor_image else None
    return ScanSource(path, cache_root / path.relative_to(dataset.bids_directory), dataset.settings, anchor)


def _write_level(dataset: DerivativeDataset, source: ScanSource, level: str) -> dict[str, Any]:
    """Write a scan's volume at `level`, print its path, and return its sidecar. After a failure, it has no volume."""
    volume_path = dataset.get_volume_path(source.path, level)
    try:
        with lock_path(volume_path):
            remove_volume(volume_path)
            try:
                metadata = dataset.build_metadata(source, level)
            except UserError as error:
                raise ScanError(str(error)) from None
            sidecar = preprocess_scan(source, level, volume_path, **metadata)
    except ScanError:
        # An empty directory would look like a finished participant.
        with suppress(OSError):
            for relative_directory in volume_path.relative_to(dataset.output_directory).parents[:-1]:
                (dataset.output_directory / relative_directory).rmdir()
        raise
    print(f"{volume_path}\n", end="", flush=True)  # in one write, since several processes print
    return sidecar
