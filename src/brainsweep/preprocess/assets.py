"""Locate and hash the template and the network weights that other packages ship.

The files are found through the packages' metadata, because importing nilearn or deepbet takes seconds. Planning
imports this module, so it must not import torch.
"""

from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path

from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.levels import extracts_brain, uses_template
from brainsweep.utils.errors import UserError
from brainsweep.utils.files import list_source_files
from brainsweep.utils.hashing import compute_content_key, compute_file_signature

# deepbet's two networks: the first finds the brain's bounding box, and the second segments the brain within it.
BOUNDING_BOX_NETWORK_FILE = "bbox_model.pt"
SEGMENTATION_NETWORK_FILE = "model.pt"
NETWORK_FILES = (BOUNDING_BOX_NETWORK_FILE, SEGMENTATION_NETWORK_FILE)


def require_engine(settings: PreprocessingSettings) -> None:
    """Raise a UserError if `settings.engine` is "itk" and antspyx is not installed."""
    if settings.engine == "itk" and not find_spec("ants"):
        raise UserError(
            "`engine: itk` needs antspyx, which has no build for Python 3.14. "
            "Install brainsweep with Python 3.13 to use that engine, or a model that was fitted with it."
        )


def locate_mni152(tissue: str = "t1") -> Path:
    """Return the path of nilearn's symmetric MNI152 2009a image of `tissue`: "t1", "gm" or "wm"."""
    file_name = f"mni_icbm152_{tissue}_tal_nlin_sym_09a_converted.nii.gz"
    return _locate_package_file("nilearn", f"nilearn/datasets/data/{file_name}")


def locate_deepbet_network(file_name: str) -> Path:
    """Return the path of one of the TorchScript files in `NETWORK_FILES`."""
    return _locate_package_file("deepbet", f"data/models/{file_name}")


def compute_asset_keys(level: str, settings: PreprocessingSettings) -> list[str | None]:
    """Compute the content keys of the files that a level's volumes depend on, besides their scans.

    Parameters
    ----------
    level
        A preprocessing level.
    settings
        The settings that name the template.

    Returns
    -------
    list
        The template's key and the networks' key. Each is None if `level` does not use those files.
    """
    template_key = compute_template_key(settings) if uses_template(level) else None
    networks_key = compute_networks_key() if extracts_brain(level) else None
    return [template_key, networks_key]


def compute_template_key(settings: PreprocessingSettings) -> str:
    """Compute the content key of `settings.template`, or of the MNI152 template if that is None."""
    return _compute_files_key(list_source_files(settings.template or locate_mni152()))


def compute_networks_key() -> str:
    """Compute the content key of deepbet's two networks."""
    return _compute_files_key([locate_deepbet_network(file_name) for file_name in NETWORK_FILES])


@cache
def _locate_package_file(package: str, relative_path: str) -> Path:
    """Return the path of a file that an installed package ships, without importing the package."""
    return Path(str(distribution(package).locate_file(relative_path)))


def _compute_files_key(paths: list[Path]) -> str:
    """Compute the content key of `paths`. They are read again only if their file signature has changed."""
    return _compute_memoised_key(compute_file_signature(paths), *paths)


@cache
def _compute_memoised_key(_file_signature: str, *paths: Path) -> str:
    """Compute the content key of `paths`. `_file_signature` serves only to invalidate the memoised value."""
    return compute_content_key(paths)
