"""Read the headers of NIfTI files, and of the other formats that nibabel reads: Analyze, MGZ, MINC and PAR/REC."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.parrec import PARRECHeader, PARRECImage

from brainsweep.preprocess.io.header import CHECK_SIDES_ADVICE, NO_ORIENTATION_WARNING, Header, is_invertible
from brainsweep.preprocess.io.nibabel_adapter import read_proxy_voxels, silence_header_repairs
from brainsweep.utils.errors import ScanError

MM_PER_UNIT_BY_CODE = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
TEMPLATE_SPACE_CODES = (3, 4, 5)  # NIfTI's codes for Talairach, MNI and any other template
PARREC_MAGNITUDE_CODE = 0
VOXEL_SIZE_RELATIVE_TOLERANCE = 0.01

MIRRORED_FORMS_WARNING = f"its qform and sform disagree on left and right, and the sform was used. {CHECK_SIDES_ADVICE}"
CHECK_SIZE_ADVICE = "Check the size against the scan's protocol"

silence_header_repairs()


def read_nibabel_header(path: Path) -> Header:
    """Read the header of a file with nibabel, and check its geometry for contradictions.

    Parameters
    ----------
    path
        A file in any format that `nibabel.load` reads.

    Returns
    -------
    Header
        The header, with its affine in mm whatever the file's units.

    Raises
    ------
    ScanError
        If a NIfTI file states two voxel sizes, and nothing shows which is right.
    """
    image: Any = nib.load(path, mmap=False)
    shape = tuple(map(int, image.shape))
    header = Header(shape, image.affine.astype(float), partial(read_proxy_voxels, image.dataobj))
    if isinstance(image, nib.Nifti1Pair):
        header = _reconcile_forms(header, image.header)
        return _convert_to_millimetres(header, image.header)
    if isinstance(image, nib.AnalyzeImage):
        return _add_analyze_warnings(header, image)
    if isinstance(image, PARRECImage) and len(header.shape) == 4:
        return _select_parrec_magnitude(header, image.header)
    return header


def _convert_to_millimetres(header: Header, nifti_header: nib.Nifti1Header) -> Header:
    """Scale the affine of `header` from the spatial unit that `nifti_header` states to mm."""
    unit_code = int(nifti_header["xyzt_units"]) % 8  # the higher bits are the unit of time
    mm_per_unit = MM_PER_UNIT_BY_CODE.get(unit_code, 1.0)
    return replace(header, affine=from_matvec(mm_per_unit * np.eye(3)) @ header.affine)


def _add_analyze_warnings(header: Header, image: nib.AnalyzeImage) -> Header:
    """Add a warning to `header` if the Analyze image has no .mat file, or one that contradicts pixdim."""
    if not Path(str(image.file_map["mat"].filename)).exists():
        return replace(header, warnings=[NO_ORIENTATION_WARNING])
    conflict = _describe_size_conflict(header.affine, image.header, ".mat file")
    if conflict:
        return replace(header, warnings=[f"{conflict}. The .mat file was used. {CHECK_SIZE_ADVICE}"], revision=1)
    return header


def _select_parrec_magnitude(header: Header, parrec_header: PARRECHeader) -> Header:
    """Reduce a 4D PAR/REC header to its magnitude volume, if it has exactly one."""
    image_types = parrec_header.get_volume_labels().get("image_type_mr", [])
    magnitude_indices = np.flatnonzero(np.equal(image_types, PARREC_MAGNITUDE_CODE))
    if len(magnitude_indices) != 1:
        return header
    return Header(header.shape[:3], header.affine, lambda: header.read_voxels()[..., magnitude_indices[0]])


def _reconcile_forms(header: Header, nifti_header: nib.Nifti1Header) -> Header:
    """Check the sform, which nibabel prefers, against the qform and pixdim, and return the header to use.

    The sform is kept, with a warning for any contradiction, unless its voxel size contradicts pixdim and there is a
    qform. The qform is then used if only the sform maps to a template and the two agree on left and right. Otherwise a
    ScanError is raised.
    """
    sform, sform_code = nifti_header.get_sform(coded=True)
    qform, qform_code = nifti_header.get_qform(coded=True)
    if not sform_code:
        return header if qform_code else replace(header, warnings=[NO_ORIENTATION_WARNING])

    is_mirrored = qform_code and np.linalg.det(sform) * np.linalg.det(qform) < 0
    conflict = _describe_size_conflict(sform, nifti_header, "sform")
    if not conflict:
        return replace(header, warnings=[MIRRORED_FORMS_WARNING]) if is_mirrored else header
    if not qform_code:
        return replace(header, warnings=[f"{conflict}. The sform was used. {CHECK_SIZE_ADVICE}"], revision=1)
    if sform_code in TEMPLATE_SPACE_CODES and qform_code not in TEMPLATE_SPACE_CODES and not is_mirrored:
        # Such an sform scales the head to the template's size, and the qform holds the true size.
        warning = f"{conflict}. The qform was used, since the sform maps to a template. {CHECK_SIZE_ADVICE}"
        return replace(header, affine=qform, warnings=[warning], revision=1)
    raise ScanError(
        f"{conflict}, as in its qform. Find the true size in the scan's protocol, and correct a copy of the file, "
        "for example with `fslorient -copyqform2sform` or `-copysform2qform`"
    )


def _describe_size_conflict(affine: np.ndarray, file_header: nib.AnalyzeHeader, affine_name: str) -> str:
    """Describe how the voxel size of `affine` contradicts pixdim, or return "" if it does not."""
    if not is_invertible(affine):
        return ""  # `validate_header` rejects it
    pixdim = np.abs(file_header["pixdim"][1:4])
    step_lengths = voxel_sizes(affine)
    # With a gantry tilt, pixdim may be the distance between the slices' planes, which is shorter than the step.
    plane_distances = 1 / np.linalg.norm(np.linalg.inv(affine[:3, :3]), axis=1)
    nearest_sizes = np.clip(pixdim, plane_distances, step_lengths)
    if np.allclose(nearest_sizes, pixdim, rtol=VOXEL_SIZE_RELATIVE_TOLERANCE, atol=0):
        return ""
    return (
        f"its voxel size is {_format_voxel_size(step_lengths)} in its {affine_name}, "
        f"but {_format_voxel_size(pixdim)} in pixdim"
    )


def _format_voxel_size(sizes: np.ndarray) -> str:
    """Format the three sides of a voxel, as in "1 × 1 × 1.2"."""
    return " × ".join(f"{size:.3g}" for size in sizes)
