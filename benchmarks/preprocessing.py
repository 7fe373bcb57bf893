"""Time the preprocessing steps and levels beside the stock tools. Times are means over the scans."""

from collections import defaultdict
from statistics import fmean

import ants
import numpy as np
import pandas as pd
import SimpleITK as sitk  # noqa: N813

from benchmarks.timing import ComparisonRow, time_call
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.levels import LEVELS
from brainsweep.preprocess.assets import locate_mni152
from brainsweep.preprocess.io.volumes import read_image, read_scan
from brainsweep.preprocess.pipeline import preload_level, preprocess_scan, run_steps
from brainsweep.preprocess.resample import SamplingGrid
from brainsweep.preprocess.source import ScanSource
from brainsweep.preprocess.steps import brain_extraction, deformable, n4, stock_tools
from brainsweep.preprocess.steps.alignment import align_to_target
from brainsweep.preprocess.steps.antspy import convert_to_ants, read_transform
from brainsweep.preprocess.template import load_template
from brainsweep.utils import hardware


def measure_steps(scans, directory):
    """Compare N4, the affine and P7 with antspyx's defaults.

    The stock P7 is a plain script: read, N4, deepbet, `Affine`, normalise and write.
    """
    _preload_networks_and_template()
    records = []
    for index, path in enumerate(scans):
        image, read_seconds = time_call(_read_in_ras_order, path)
        ants_field, stock_n4_seconds = time_call(
            ants.n4_bias_field_correction, convert_to_ants(image), return_bias_field=True
        )
        field, n4_seconds = time_call(_estimate_bias_field, image)
        record, aligned_image = _compare_alignments(image, ants_field.numpy(), "Affine", directory)
        _, write_seconds = time_call(_normalise_and_write, aligned_image, directory / "stock.nii.gz")
        record["stock_n4_seconds"] = stock_n4_seconds
        record["n4_seconds"] = n4_seconds
        record["stock_io_seconds"] = read_seconds + write_seconds
        record["p7_seconds"] = _time_p7(path, directory / f"steps{index}")
        record["log_field_error"] = np.sqrt(np.mean(np.log(hardware.to_numpy(field) / ants_field.numpy()) ** 2))
        records.append(record)

    table = pd.DataFrame(records)
    means = table.mean()
    quality = f"log field within {table.log_field_error.max():.0e} RMS"
    yield ComparisonRow("N4", "antspyx's defaults", means.stock_n4_seconds, means.n4_seconds, quality)
    worst_difference = (table.dice - table.stock_dice).min()
    quality = f"Dice {means.dice:.4f} against {means.stock_dice:.4f}; worst difference {worst_difference:+.4f}"
    yield ComparisonRow("Affine", "antspyx `Affine`", means.stock_affine_seconds, means.affine_seconds, quality)
    stock_seconds = (
        means.stock_io_seconds + means.stock_n4_seconds + means.stock_brain_seconds + means.stock_affine_seconds
    )
    yield ComparisonRow("P7, file to file", "antspyx N4, deepbet, antspyx `Affine`", stock_seconds, means.p7_seconds)


def measure_quickest(scans, directory):
    """Compare with the stock tools' quickest settings: SimpleITK's N4 on a scan shrunk by four, and `AffineFast`."""
    _preload_networks_and_template()
    records = []
    # On both sides, a network's first pass prepares its kernels. So one extra scan comes first, and is not counted.
    for index, path in enumerate([scans[-1], *scans]):
        image = _read_in_ras_order(path)
        stock_field, stock_n4_seconds = time_call(_estimate_bias_field_with_simpleitk, image)
        record, _ = _compare_alignments(image, stock_field, "AffineFast", directory)
        _, n4_seconds = time_call(_estimate_bias_field, image)
        record["stock_n4_seconds"] = stock_n4_seconds
        record["n4_seconds"] = n4_seconds
        record["p7_seconds"] = _time_p7(path, directory / f"quick{index}")
        records.append(record)

    means = pd.DataFrame(records[1:]).mean()
    yield ComparisonRow("N4", "SimpleITK, shrunk by four", means.stock_n4_seconds, means.n4_seconds)
    quality = f"Dice {means.dice:.3f} against {means.stock_dice:.3f}"
    yield ComparisonRow("Affine", "antspyx `AffineFast`", means.stock_affine_seconds, means.affine_seconds, quality)
    stock_seconds = means.stock_n4_seconds + means.stock_brain_seconds + means.stock_affine_seconds
    yield ComparisonRow("P7, file to file", "those two and deepbet, with no files", stock_seconds, means.p7_seconds)


def measure_extraction(scans, directory):
    """Compare the quick brain extraction with stock deepbet."""
    stock_tools.load_networks()
    brain_extraction.load_networks()
    records = []
    for path in scans:
        image = _read_in_ras_order(path)
        stock_mask, stock_seconds = time_call(stock_tools.extract_brain, image)
        mask, seconds = time_call(brain_extraction.extract_brain, image)
        records.append({"stock_seconds": stock_seconds, "seconds": seconds, "dice": _compute_dice(mask, stock_mask)})
    table = pd.DataFrame(records)
    quality = f"Dice {table.dice.min():.3f} or more"
    yield ComparisonRow("Brain extraction", "deepbet", table.stock_seconds.mean(), table.seconds.mean(), quality)


def measure_levels(scans, directory):
    """Compare the two engines on each level as if it ran alone, and on all eight with their shared steps run once."""
    level_seconds = defaultdict(list)
    total_seconds = defaultdict(float)
    for engine in ("itk", "torch"):
        settings = PreprocessingSettings(engine=engine)
        preload_level("P7", settings)
        for index, path in enumerate(scans):
            source = ScanSource(path, directory / f"{engine}{index}", settings)
            for level in LEVELS:
                sidecar, seconds = time_call(preprocess_scan, source, level, directory / "volume.nii.gz")
                level_seconds[engine, level].append(sum(sidecar["seconds"].values()))
                total_seconds[engine] += seconds / len(scans)
    for level in ("P3", "P4", "P5", "P6", "P7"):
        stock_seconds = fmean(level_seconds["itk", level])
        seconds = fmean(level_seconds["torch", level])
        yield ComparisonRow(f"{level}, file to file", "`engine: itk`", stock_seconds, seconds)
    yield ComparisonRow("All eight levels", "`engine: itk`", total_seconds["itk"], total_seconds["torch"])


def measure_deformation(scans, directory):
    """Compare P6's registration with antspyx's `SyN`, by white-matter overlap, which neither optimises.

    SyN gets the easier input: a brain with no skull.
    """
    fixed = convert_to_ants(load_template().image)
    preload_level("P7", PreprocessingSettings())
    records = []
    for index, path in enumerate(scans):
        source = ScanSource(path, directory / f"deformation{index}", PreprocessingSettings())
        p6_state = run_steps(source, "P6")
        p7_state = run_steps(source, "P7")
        image = p7_state.image
        brain = convert_to_ants(image.with_data(image.data * p7_state.foreground.data))
        syn_result, stock_seconds = time_call(ants.registration, fixed, brain, "SyN", outprefix=f"{directory}/ants")
        stock_voxels = ants.apply_transforms(fixed, convert_to_ants(image), syn_result["fwdtransforms"]).numpy()
        voxels = _resample_to_template(image, p6_state.grid.to_scan, p6_state.grid.warp)
        records.append(
            {
                "stock_seconds": stock_seconds,
                "seconds": sum(p6_state.step_seconds[step] for step in ("head", "affine", "bspline")),
                "stock_dice": _compute_white_matter_dice(stock_voxels),
                "dice": _compute_white_matter_dice(voxels),
                "min_jacobian": float(deformable.compute_jacobians(p6_state.grid.warp, 1.0).amin()),
            }
        )

    table = pd.DataFrame(records)
    means = table.mean()
    quality = (
        f"white-matter Dice {means.dice:.3f} against {means.stock_dice:.3f}; "
        f"worst difference {(table.dice - table.stock_dice).min():+.3f}; least Jacobian {table.min_jacobian.min():.2f}"
    )
    yield ComparisonRow("Affine and B-spline", "antspyx `SyN`", means.stock_seconds, means.seconds, quality)


def _preload_networks_and_template():
    """Load what P7 and stock deepbet share between scans, so that no timing includes it."""
    preload_level("P7", PreprocessingSettings())
    stock_tools.load_networks()


def _read_in_ras_order(path):
    """Read a scan, and reorient it to RAS order."""
    return read_scan(path).image.reorient()


def _time_p7(path, cache_directory):
    """Return the seconds that P7 takes for a scan, from file to file."""
    source = ScanSource(path, cache_directory, PreprocessingSettings())
    _, seconds = time_call(preprocess_scan, source, "P7", cache_directory.parent / "P7.nii.gz")
    return seconds


def _estimate_bias_field(image):
    """Estimate the multiplicative bias field at every voxel, with brainsweep's N4."""
    return n4.evaluate_log_field(n4.estimate_bias(image), image.shape).exp()


def _estimate_bias_field_with_simpleitk(image):
    """Estimate the multiplicative bias field at every voxel, with SimpleITK's N4 on the image shrunk by four."""
    sitk_image = sitk.GetImageFromArray(hardware.to_numpy(image.data).T)
    sitk_image.SetSpacing(image.spacing.tolist())
    shrunk_image = sitk.Shrink(sitk_image, [4] * 3)
    corrector = sitk.N4BiasFieldCorrectionImageFilter()
    corrector.Execute(shrunk_image, sitk.OtsuThreshold(shrunk_image, 0, 1))
    return np.exp(sitk.GetArrayFromImage(corrector.GetLogBiasFieldAsImage(sitk_image)).T)


def _compare_alignments(image, bias_field, ants_transform_type, directory):
    """Extract the brain with stock deepbet, and align it with ANTs and with brainsweep.

    Return a record of the times and the Dice overlaps with the template's brain, and the image that ANTs aligned.
    """
    template = load_template()
    mask, stock_brain_seconds = time_call(stock_tools.extract_brain, image)
    brain_mask = image.with_data(mask)
    brain = image.with_data(image.data * mask / hardware.to_tensor(bias_field))
    ants_result, stock_affine_seconds = time_call(
        ants.registration,
        convert_to_ants(template.image),
        convert_to_ants(brain),
        ants_transform_type,
        outprefix=f"{directory}/ants",
    )
    alignment, affine_seconds = time_call(align_to_target, brain, brain_mask, template.target)
    record = {
        "stock_brain_seconds": stock_brain_seconds,
        "stock_affine_seconds": stock_affine_seconds,
        "affine_seconds": affine_seconds,
        "stock_dice": _compute_template_dice(brain_mask, read_transform(ants_result["fwdtransforms"][0])),
        "dice": _compute_template_dice(brain_mask, alignment.to_scan),
    }
    return record, ants_result["warpedmovout"]


def _resample_to_template(image, to_scan, warp=None):
    """Resample an image onto the template's voxels, as an array. `to_scan` maps template mm to the image's mm."""
    template_image = load_template().image
    grid = SamplingGrid(template_image.data.shape, template_image.affine, to_scan, warp)
    return hardware.to_numpy(grid.resample(image).data)


def _compute_template_dice(brain_mask, to_scan):
    """Compute the Dice overlap of an aligned brain mask with the template's."""
    aligned_mask = _resample_to_template(brain_mask, to_scan) > 0.5
    return _compute_dice(aligned_mask, hardware.to_numpy(load_template().mask.data))


def _compute_white_matter_dice(voxels):
    """Compute the Dice overlap of the template's white matter with the same number of the brightest of `voxels`."""
    is_brain = hardware.to_numpy(load_template().mask.data)
    probabilities = hardware.to_numpy(read_image(locate_mni152("wm")).image.data)[is_brain]
    is_white_matter = probabilities > probabilities.max() / 2
    intensities = voxels[is_brain]
    return _compute_dice(intensities > np.quantile(intensities, 1 - is_white_matter.mean()), is_white_matter)


def _compute_dice(first_mask, second_mask):
    """Compute the Dice overlap of two boolean masks."""
    return float(2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum()))


def _normalise_and_write(ants_image, path):
    """Clip and z-score the positive voxels of an ANTs image, and write it to `path`."""
    voxels = ants_image.numpy()
    is_foreground = voxels > 0
    values = voxels[is_foreground].clip(*np.percentile(voxels[is_foreground], [0.5, 99.5]))
    voxels[is_foreground] = (values - values.mean()) / values.std()
    ants.image_write(ants_image.new_image_like(voxels), str(path))
