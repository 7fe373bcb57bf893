"""Reading of the user's atlas: an image of numbered brain regions, and a table of their names."""

from pathlib import Path
from typing import NamedTuple, cast

import nibabel as nib
import numpy as np

from brainsweep.tables.table import read_table
from brainsweep.utils.errors import UserError


class Atlas(NamedTuple):
    """A parcellation of the brain, in the space of the template.

    Attributes
    ----------
    labels : int32 ndarray of shape (x, y, z)
        The region number of each voxel. The background is 0.
    affine : ndarray of shape (4, 4)
        The transform from voxel indices to the template's RAS coordinates, in mm.
    names
        The name of each region by its number, without the background.
    """

    labels: np.ndarray
    affine: np.ndarray
    names: dict[int, str]


def read_atlas(image_path: Path, names_path: Path) -> Atlas:
    """Read and validate an atlas.

    Parameters
    ----------
    image_path
        A NIfTI file with one volume of integer region numbers.
    names_path
        A table with the columns `index` and `name`.

    Returns
    -------
    Atlas
        The atlas, at the resolution of its file.

    Raises
    ------
    UserError
        If a file is unreadable, if the image is not one volume of integers, or if it has none of the named regions.
    """
    table = read_table(names_path, ["index", "name"])
    names = {int(index): row.cells["name"] for row, index in table.parse_numbers("index").items() if index != 0}
    try:
        image = nib.squeeze_image(cast(nib.Nifti1Image, nib.load(image_path)))
        voxels = np.asarray(image.dataobj)
    except (OSError, EOFError, nib.filebasedimages.ImageFileError) as error:
        raise UserError(f"The atlas {image_path} cannot be read: {error}") from None
    if voxels.ndim != 3 or not np.allclose(voxels, voxels.round(), atol=1e-3):
        raise UserError(f"The atlas {image_path} must be one volume of whole numbers, and not of probabilities.")
    labels = voxels.round().astype(np.int32)
    if not np.isin(labels, list(names)).any():
        raise UserError(f"No voxel of {image_path} has one of the numbers in the column 'index' of {names_path}.")
    return Atlas(labels, image.affine, names)
