"""Version numbers of the pipeline's stages, of the stored formats, and of the installed libraries.

Snakemake does not detect edits to an imported package. Increment a stage's version when a change alters what the
stage computes: that stage and all later ones then run again.
"""

import platform
from collections.abc import Iterable
from functools import cache
from importlib.metadata import PackageNotFoundError, version

STAGE_VERSIONS = {
    "synthetic": 1,
    "preprocess": 2,
    "simulate": 1,
    "summarise": 1,
    "fit": 1,
    "pretrain": 2,
    "encode": 1,
    "probe": 6,
    "train": 2,
    "duplicates": 1,
    "report": 7,
}

# Incrementing either format version needs a tested migration.
STORE_FORMAT = 1  # folds, fits, checkpoints and every other file of arrays
MODEL_FORMAT = 4  # the directory of a saved model

RECORDED_PACKAGES = (
    "brainsweep",
    "snakemake",
    "torch",
    "numpy",
    "scipy",
    "scikit-learn",
    "transformers",
    "nibabel",
    "nilearn",
    "deepbet",
    "antspyx",
    "simpleitk",
    "pydicom",
    "monai",
    "peft",
)


@cache
def format_installed_versions() -> str:
    """Return the versions of Python and of `RECORDED_PACKAGES`, as "python 3.14.0, brainsweep 0.3.0, ...".

    Every stored result records this string, because the report may be written after an upgrade.
    """
    entries = [f"python {platform.python_version()}"]
    entries += [f"{package} {_get_package_version(package)}" for package in RECORDED_PACKAGES]
    return ", ".join(entries)


def _get_package_version(package: str) -> str:
    """Return the installed version of `package`, or "absent", as for antspyx on a Python that it has no build for."""
    try:
        return version(package)
    except PackageNotFoundError:
        return "absent"


def merge_version_records(records: Iterable[str | None]) -> dict[str, str]:
    """Collect the library versions that several stored results were computed with.

    Parameters
    ----------
    records
        Strings from `format_installed_versions`, or None for a result that recorded no versions.

    Returns
    -------
    dict
        For Python and each of `RECORDED_PACKAGES`, its distinct versions, joined with " and ".
    """
    versions_by_package: dict[str, set[str]] = {package: set() for package in ("python", *RECORDED_PACKAGES)}
    for record in set(records):
        recorded_versions = dict(entry.split() for entry in record.split(", ")) if record else {}
        for package, versions in versions_by_package.items():
            versions.add(recorded_versions.get(package, "not recorded"))
    return {package: " and ".join(sorted(versions)) for package, versions in versions_by_package.items()}
