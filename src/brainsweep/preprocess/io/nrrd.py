"""Read NRRD files with SimpleITK."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk  # noqa: N813
from nibabel.affines import from_matvec

from brainsweep.preprocess.io.header import LPS_TO_RAS, NO_ORIENTATION_WARNING, Header

sitk.ProcessObject.SetGlobalWarningDisplay(False)


def read_nrrd_header(path: Path) -> Header:
    """Read the header of a .nrrd or .nhdr file. It carries a warning if the file names no anatomical space."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()

    space = reader.GetMetaData("NRRD_space") if reader.HasMetaDataKey("NRRD_space") else ""
    warnings = [] if space.startswith(("left", "right")) else [NO_ORIENTATION_WARNING]
    shape = reader.GetSize()
    if reader.GetNumberOfComponents() > 1:
        shape = (*shape, reader.GetNumberOfComponents())
    affine = _build_affine(reader) if reader.GetDimension() >= 3 else np.eye(4)
    return Header(shape, affine, lambda: sitk.GetArrayFromImage(reader.Execute()).T, warnings)


def _build_affine(reader: sitk.ImageFileReader) -> np.ndarray:
    """Build the (4, 4) affine from voxel indices to RAS mm, from ITK's LPS direction, spacing and origin."""
    axes = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    return LPS_TO_RAS @ from_matvec(axes[:3, :3], reader.GetOrigin()[:3])
