"""The contrasts that a scan can be identified as. This module does not import torch, unlike `contrast`."""

import re

T1 = "T1"
T2 = "T2"
FLAIR = "FLAIR"
CT = "CT"

CONTRAST_VERSION = 1  # in the cache key of an identified contrast; raise it when `identify_contrast` changes
MAX_CONTRAST_VOXEL_MM = 5  # along the finest axis; a coarser scan does not resolve grey and white matter

# Whole names only: a T1map, a T2starw or a T1-FLAIR has none of these contrasts, or not the one that its name suggests.
MODALITY_PATTERNS = {
    T1: re.compile(r"(inplane)?t1w?(c|ce|gd|n)?|mprage"),
    T2: re.compile(r"(inplane)?t2w?"),
    FLAIR: re.compile(r"(t2w?)?flair|t2f"),
    CT: re.compile(r"(nc)?ct"),
}


def get_named_contrast(modality: str) -> str | None:
    """Return the contrast that the name `modality` stands for, such as `T1` for "T1w", or None if it is unknown."""
    name = re.sub(r"[^a-z0-9]", "", modality.casefold())
    return next((contrast for contrast, pattern in MODALITY_PATTERNS.items() if pattern.fullmatch(name)), None)
