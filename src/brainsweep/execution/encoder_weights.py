"""Locating, pinning and validating the 2D encoder's weights.

The encoder is a local directory or a model on the Hugging Face hub. A hub model is pinned to one commit at the first
run and copied into results/, so that later runs and compute nodes need no network. Planning imports this module, so
it imports the hub's client and transformers only when it needs them.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from brainsweep.config.base import OPEN_ENCODER_LINE, OPEN_ENCODER_MODEL, EncoderSettings
from brainsweep.config.levels import uses_template
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.planar import MvrSettings, ReductionSettings
from brainsweep.config.methods.tabular import CONFOUNDS
from brainsweep.config.study import Study
from brainsweep.methods.planar.normalisation import IMAGENET_NORMALISATION, PROCESSOR_CONFIG, read_normalisation
from brainsweep.utils import paths
from brainsweep.utils.errors import CorruptFileError, UserError
from brainsweep.utils.files import get_file_size, list_source_files, read_json, write_atomically, write_text
from brainsweep.utils.hashing import compute_content_key, compute_digest

COMMIT_HASH_LENGTH = 40
SUPPORTED_MODEL_TYPES = ("dinov3_vit", "dinov2", "dinov2_with_registers")
WEIGHT_FILE_PATTERNS = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
# Some repositories name their licence only in the README.
LICENCE_FILE_PATTERNS = ["LICEN[CS]E", "LICEN[CS]E.*", "NOTICE", "README.md"]
ENCODER_FILE_PATTERNS = [*WEIGHT_FILE_PATTERNS, PROCESSOR_CONFIG, *LICENCE_FILE_PATTERNS]


class _DownloadError(UserError):
    """The hub did not supply an encoder's files."""


class EncoderWeights(NamedTuple):
    """The weights that a run's encoding jobs use.

    Attributes
    ----------
    model
        The hub name or the local directory, as the study gives it.
    revision
        The hub's commit or a digest of the local files, with a suffix if the pixel normalisation is not ImageNet's.
        It is part of every feature's cache key.
    directory
        The directory that contains the files.
    """

    model: str
    revision: str
    directory: Path


def fetch_encoder_weights(study: Study) -> EncoderWeights:
    """Locate the study's 2D encoder, download it into results/ if necessary, and verify that it loads.

    Parameters
    ----------
    study
        The study, whose `encoder` names the weights.

    Returns
    -------
    EncoderWeights

    Raises
    ------
    UserError
        If the weights cannot be fetched or loaded, or do not suit the study's settings.
    """
    encoder = study.encoder
    local_directory = _find_local_directory(encoder)
    with _suggest_open_alternatives(study):
        directory = local_directory or _pin_hub_revision(encoder)
    _validate_encoder_config(study, directory)
    revision = _compute_weights_key(directory) if local_directory else directory.name

    # Loading takes seconds, so it is repeated only if the file sizes differ from those at the last successful load.
    revision_directory = paths.get_weights_directory(encoder.model) / revision
    loaded_sizes_path = revision_directory / "loads"
    if not loaded_sizes_path.exists() or loaded_sizes_path.read_text() != _format_file_sizes(directory):
        if directory == revision_directory:
            with _suggest_open_alternatives(study):
                _download_into_results(encoder, revision, ENCODER_FILE_PATTERNS)
        _validate_model_loads(directory)
        write_text(loaded_sizes_path, _format_file_sizes(directory))

    normalisation = read_normalisation(directory)
    if normalisation != IMAGENET_NORMALISATION:  # the features depend on it, and their keys contain the revision
        revision = f"{revision}+{compute_digest(normalisation)[:8]}"
    return EncoderWeights(encoder.model, revision, directory)


def get_or_download_weights(study: Study) -> Path:
    """Return the 2D encoder's directory without writing to results/, for use outside a run.

    Parameters
    ----------
    study
        The study, whose `encoder` names the weights.

    Returns
    -------
    Path
        The local directory, or the model's snapshot in the hub's own cache, which is downloaded if it is missing.

    Raises
    ------
    UserError
        If the weights cannot be fetched, or do not suit the study's settings.
    """
    encoder = study.encoder
    local_directory = _find_local_directory(encoder)
    with _suggest_open_alternatives(study):
        directory = local_directory or _download_snapshot(encoder, encoder.revision, ENCODER_FILE_PATTERNS)
    _validate_encoder_config(study, directory)
    return directory


def read_encoder_shape(directory: Path) -> EncoderShape:
    """Read the patch size, the width and the depth of the encoder whose config.json is in `directory`."""
    config = read_json(directory / "config.json")
    return EncoderShape(config["patch_size"], config["hidden_size"], config["num_hidden_layers"])


def list_encoder_files(directory: Path, patterns: list[str] = ENCODER_FILE_PATTERNS) -> list[Path]:
    """List the files in `directory` that match the glob `patterns`: by default, all that an encoder consists of."""
    return [path for pattern in patterns for path in directory.glob(pattern)]


def _find_local_directory(encoder: EncoderSettings) -> Path | None:
    """Return the directory that `encoder.model` names, or None if it is a hub name.

    Raise UserError if it is neither an existing directory nor of the form `owner/name`.
    """
    directory = Path(encoder.model).expanduser()
    if directory.is_dir():
        return directory
    if encoder.model.startswith((".", "/", "~")) or encoder.model.count("/") != 1:
        raise UserError(
            f"The encoder '{encoder.model}' is no directory, and no hub name such as facebook/dinov2-small. "
            "Correct `encoder: model`."
        )
    return None


def _compute_weights_key(directory: Path) -> str:
    """Compute a digest of the contents of a local encoder's weights and configuration."""
    weight_paths = [
        path for path in list_source_files(directory) if any(path.match(pattern) for pattern in WEIGHT_FILE_PATTERNS)
    ]
    return compute_content_key(weight_paths)


def _format_file_sizes(directory: Path) -> str:
    """Return a string that changes whenever one of the encoder's files appears, disappears or changes size."""
    sizes_by_pattern = {}
    for pattern in ENCODER_FILE_PATTERNS:
        sizes_by_pattern[pattern] = [get_file_size(path) for path in sorted(directory.glob(pattern))]
    return str(sizes_by_pattern)


def _pin_hub_revision(encoder: EncoderSettings) -> Path:
    """Return the directory in results/ of the commit that a hub model is pinned to.

    The first call resolves `encoder.revision` on the hub and writes the commit to a pin file. Only config.json is
    downloaded here, and not the weights.
    """
    weights_directory = paths.get_weights_directory(encoder.model)
    pin_path = weights_directory / f"{paths.escape_file_name(encoder.revision or 'main')}.pin"
    commit = pin_path.read_text().strip() if pin_path.exists() else None
    if commit is not None and len(commit) != COMMIT_HASH_LENGTH:
        raise CorruptFileError(
            pin_path, "Write into it the name of the directory beside it, or delete it to take the hub's latest."
        )
    if commit is None or _read_encoder_config(weights_directory / commit) is None:
        commit = _download_into_results(encoder, commit or encoder.revision, ["config.json"])
        write_text(pin_path, f"{commit}\n")
    return weights_directory / commit


def _download_into_results(encoder: EncoderSettings, revision: str | None, patterns: list[str]) -> str:
    """Copy the files that match `patterns` from the hub into results/, and return the commit that they came from."""
    snapshot_directory = _download_snapshot(encoder, revision, patterns)
    commit = snapshot_directory.name
    for path in list_encoder_files(snapshot_directory, patterns):
        with write_atomically(paths.get_weights_directory(encoder.model) / commit / path.name) as partial_path:
            shutil.copyfile(path, partial_path)
    return commit


def _download_snapshot(encoder: EncoderSettings, revision: str | None, patterns: list[str]) -> Path:
    """Download the files that match `patterns` into the hub's cache, and return the snapshot's directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()
    try:
        return Path(str(snapshot_download(encoder.model, revision=revision, allow_patterns=patterns)))
    except Exception as error:  # the hub's exceptions and its HTTP client's have no common base class
        if isinstance(error, OSError) and error.errno:  # a local fault, such as a full disk
            raise
        cause = str(error).strip().splitlines()[0]
        raise _DownloadError(
            f"The weights of {encoder.model} cannot be fetched ({cause})\n"
            f"If the model is gated, as DINOv3 is, ask for access at https://huggingface.co/{encoder.model} and run "
            "`hf auth login`. Otherwise check the name and the connection. `encoder: model` may also name a local "
            "directory."
        ) from None


@contextmanager
def _suggest_open_alternatives(study: Study) -> Iterator[None]:
    """Add to the error of a failed download the lines with which `study` would not need those weights.

    Each line is unindented, and alone, so that it can be pasted into the study file.
    """
    try:
        yield
    except _DownloadError as error:
        paragraphs = [str(error)]
        if study.encoder.model != OPEN_ENCODER_MODEL:
            paragraphs.append("To use open weights, paste this line into the study, in place of any `encoder`:")
            paragraphs.append(OPEN_ENCODER_LINE)
        methods = {name: method for name, method in study.methods.items() if name != CONFOUNDS}
        aligned_levels = [level for level in study.levels if uses_template(level)]
        if methods == {"mvr": MvrSettings()} and aligned_levels:
            paragraphs.append(
                "Only the default method, `mvr`, needs the encoder. To run the recommended recipe instead, which needs "
                "no download, paste this line in place of any `methods`:"
            )
            paragraphs.append(f"methods: {{ensemble: {{levels: [{', '.join(aligned_levels)}]}}}}")
        raise UserError("\n\n".join(paragraphs)) from None


def _read_encoder_config(directory: Path) -> dict[str, Any] | None:
    """Read the encoder's config.json, or return None if it is missing or corrupt."""
    try:
        return read_json(directory / "config.json")
    except (OSError, CorruptFileError):
        return None


def _validate_encoder_config(study: Study, directory: Path) -> None:
    """Raise UserError unless the encoder's architecture suits the study's image size and methods."""
    encoder = study.encoder
    config = _read_encoder_config(directory)
    if config is None:
        raise UserError(
            f"The encoder {encoder.model} has no readable config.json. Name a model that transformers saved."
        )

    model_type = config.get("model_type")
    if model_type not in SUPPORTED_MODEL_TYPES:
        raise UserError(f"The encoder {encoder.model} is a '{model_type}'. Name a DINOv3 or DINOv2 ViT.")

    patch_size = config["patch_size"]
    if encoder.image_size % patch_size != 0:
        suggested_size = max(patch_size, encoder.image_size // patch_size * patch_size)
        raise UserError(
            f"{encoder.model} has patches of {patch_size} pixels, so it would drop the edge of an image of "
            f"{encoder.image_size}. Set `encoder: image_size` to a multiple of {patch_size}, such as {suggested_size}."
        )

    for name, settings in study.methods.items():
        if isinstance(settings, ReductionSettings):
            errors = list(settings.find_encoder_errors(read_encoder_shape(directory)))
            if errors:
                raise UserError(f"Method '{name}' {errors[0]}")


def _validate_model_loads(directory: Path) -> None:
    """Raise UserError unless transformers can load the encoder with all its tensors."""
    from brainsweep.methods.transformers_adapter import load_pretrained_model

    load_pretrained_model(directory)
