"""The layout of the results directory: every path under results/, relative to the working directory.

The functions share these parameters. Snakemake rules pass wildcards, such as "{cohort}", where jobs pass values.

cohort, task, method, probe
    Names from the study.
level
    A preprocessing level, such as "P7".
source
    The cohort that a scan belongs to: the training cohort itself, or an external one.
scan
    The name of a scan within its cohort.
batch
    The identifier of the group of scans that one job processes.
fold
    The index of a cross-validation fold.
manifest_path
    A job's manifest: the small JSON file that the job writes last, and the only output that Snakemake tracks.
"""

import time
from pathlib import Path
from urllib.parse import quote

from brainsweep.utils.model_layout import DESCRIPTION_FILE_NAME, FOLD_FILE_NAME_TEMPLATE

RESULTS_DIRECTORY = Path("results")
VOLUMES_DIRECTORY = RESULTS_DIRECTORY / "volumes"
MODELS_DIRECTORY = RESULTS_DIRECTORY / "models"
MAPS_DIRECTORY = RESULTS_DIRECTORY / "maps"
OUTDATED_DIRECTORY = RESULTS_DIRECTORY / "outdated"

# Intermediate files that jobs pass to each other.
WORK_DIRECTORY = RESULTS_DIRECTORY / "work"
RECEIPTS_DIRECTORY = WORK_DIRECTORY / "receipts"
ERRORS_DIRECTORY = WORK_DIRECTORY / "errors"
PROGRESS_DIRECTORY = WORK_DIRECTORY / "progress"
PLAN_PATH = WORK_DIRECTORY / "plan.json"
LAST_RUN_PATH = WORK_DIRECTORY / "last-run"
PUBLISHED_PATH = WORK_DIRECTORY / "published.json"
RUN_LOCK_PATH = WORK_DIRECTORY / "run.lock"
SCREENED_PATH = WORK_DIRECTORY / "screened.json"
DUPLICATES_PATH = WORK_DIRECTORY / "duplicates.json"
WEIGHTS_PATH = WORK_DIRECTORY / "weights.json"
TEMPLATE_REGIONS_PATH = WORK_DIRECTORY / "template-regions.safetensors"

REPORT_DIRECTORY = RESULTS_DIRECTORY / "report"
FIGURES_DIRECTORY = REPORT_DIRECTORY / "figures"
INDEX_PATH = REPORT_DIRECTORY / "index.html"
ANSWER_PATH = REPORT_DIRECTORY / "answer.txt"
METRICS_PATH = REPORT_DIRECTORY / "metrics.tsv"
PREDICTIONS_PATH = REPORT_DIRECTORY / "predictions.tsv"
COST_PATH = REPORT_DIRECTORY / "cost.tsv"
COST_PAGE_PATH = REPORT_DIRECTORY / "cost.html"
QC_PATH = REPORT_DIRECTORY / "qc.tsv"
REGIONAL_VOLUMES_PATH = REPORT_DIRECTORY / "regional_volumes.tsv"
PRETRAINING_PATH = REPORT_DIRECTORY / "pretraining.tsv"
PROVENANCE_PATH = REPORT_DIRECTORY / "provenance.json"


def escape_file_name(text: str) -> str:
    """Percent-encode `text`, so that it is a single path component that does not start with a dot."""
    escaped = quote(text, safe="+")
    return f"%2E{escaped[1:]}" if escaped.startswith(".") else escaped


def format_fold_name(fold: int | str) -> str:
    """Return the name of a fold's file or directory, such as "fold-0"."""
    return f"fold-{fold}"


# Logs and bookkeeping


def get_log_path(rule: str, *wildcard_values: str) -> Path:
    """Return the log file of the job of `rule` that has these wildcard values."""
    stem = ".".join(wildcard_values) or rule
    return RESULTS_DIRECTORY / "logs" / rule / f"{stem}.log"


def get_outdated_path(path: Path, timestamp: float) -> Path:
    """Return the location to which an obsolete result is moved.

    Parameters
    ----------
    path
        A file or directory under results/.
    timestamp
        The time at which the result was written, in seconds since the epoch, which names the archive's directory.
    """
    archive_name = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(timestamp))
    return OUTDATED_DIRECTORY / archive_name / path.relative_to(RESULTS_DIRECTORY)


def get_completed_directory(output_path: Path) -> Path | None:
    """Return the directory that is complete once a job has written `output_path`, or None if there is no such one."""
    if output_path.name in (DESCRIPTION_FILE_NAME, "fit.json", "training.json"):
        return output_path.parent
    if output_path == INDEX_PATH:
        return FIGURES_DIRECTORY
    if output_path == WEIGHTS_PATH:
        return RESULTS_DIRECTORY / "weights"
    return None


# Cohorts and tables


def get_synthetic_table_path(cohort: str) -> Path:
    """Return the table that lists the generated scans of a synthetic cohort."""
    return RESULTS_DIRECTORY / "synthetic" / cohort / "scans.tsv"


def get_folds_path(cohort: str) -> Path:
    """Return the table of a cohort's folds, which is written for the user."""
    return RESULTS_DIRECTORY / "folds" / f"{cohort}.tsv"


def get_ledger_path(cohort: str) -> Path:
    """Return a cohort's ledger, which keeps each subject's fold and each scan's batch between runs."""
    return RESULTS_DIRECTORY / "folds" / f"{cohort}.ledger.json"


def get_columns_path(cohort: str) -> Path:
    """Return the file of the values in a cohort's table columns, which planning saves for the report."""
    return WORK_DIRECTORY / "tables" / f"{cohort}.json"


def get_table_features_path(task: str, method: str) -> Path:
    """Return the file of a task's features for a method that reads a table and no image."""
    return WORK_DIRECTORY / "tables" / task / f"{method}.json"


def get_report_table_path(name: str) -> Path:
    """Return the report's TSV file whose name, without the extension, is `name`."""
    return REPORT_DIRECTORY / f"{name}.tsv"


# Preprocessing


def get_steps_directory(cohort: str, scan: str) -> Path:
    """Return the directory that caches the results of a scan's preprocessing steps, which several levels share."""
    return WORK_DIRECTORY / "steps" / cohort / scan


def get_volume_path(cohort: str, level: str, scan: str) -> Path:
    """Return the NIfTI file of a preprocessed scan."""
    return VOLUMES_DIRECTORY / cohort / level / f"{scan}.nii.gz"


def get_preprocess_manifest_path(cohort: str, level: str, batch: int | str) -> Path:
    """Return the manifest of the job that preprocesses a batch."""
    return VOLUMES_DIRECTORY / cohort / level / "batches" / f"{batch}.json"


def get_fingerprints_path(cohort: str, batch: int | str) -> Path:
    """Return the file of a batch's image fingerprints, which are compared to find duplicate subjects."""
    return WORK_DIRECTORY / "fingerprints" / cohort / f"{batch}.safetensors"


# Fitting and pretraining without labels


def get_summary_path(cohort: str, level: str, parameters_key: str, scan: str) -> Path:
    """Return the file of a scan's statistics for fitting. Methods with the same `parameters_key` share it."""
    return WORK_DIRECTORY / "summaries" / cohort / level / parameters_key / f"{scan}.safetensors"


def get_summary_manifest_path(cohort: str, method: str, level: str, batch: int | str) -> Path:
    """Return the manifest of the job that computes the summaries of a batch."""
    return WORK_DIRECTORY / "summaries" / cohort / level / "batches" / method / f"{batch}.json"


def get_fit_path(cohort: str, method: str, level: str, fold: int | str) -> Path:
    """Return the file of the arrays that a method fitted on one fold's training scans."""
    return RESULTS_DIRECTORY / "fits" / cohort / method / level / format_fold_name(fold) / "fit.safetensors"


def get_fit_manifest_path(cohort: str, method: str, level: str, fold: int | str) -> Path:
    """Return the manifest of the job that fits or pretrains a method for one fold.

    If Snakemake tracked the fit itself, a failed job could leave an old fit that appears up to date.
    """
    return get_fit_path(cohort, method, level, fold).with_suffix(".json")


def get_corpus_fit_manifest_path(method: str, level: str) -> Path:
    """Return the manifest of the job that fits a method once, on a corpus, for all folds."""
    return get_pretraining_manifest_path(method, level).with_name("fit.json")


def get_pretraining_manifest_path(method: str, level: str) -> Path:
    """Return the manifest of an encoder that all folds share. For a fold's own, see `get_fit_manifest_path`."""
    return RESULTS_DIRECTORY / "pretrained" / method / level / "training.json"


def get_reduction_path(manifest_path: Path) -> Path:
    """Return the file of the fitted arrays that belong to a fit's manifest."""
    return manifest_path.with_suffix(".safetensors")


def get_encoder_path(manifest_path: Path) -> Path:
    """Return the file of the 3D encoder's weights that belong to a manifest."""
    return manifest_path.with_name("encoder.safetensors")


def get_training_outcome_path(manifest_path: Path) -> Path:
    """Return the file that records the outcome of the finished training that belongs to a manifest."""
    return manifest_path.with_name("outcome.safetensors")


def get_training_state_path(manifest_path: Path) -> Path:
    """Return the checkpoint from which the interrupted training that belongs to a manifest resumes."""
    return manifest_path.with_name("state.safetensors")


def get_weights_directory(model_name: str) -> Path:
    """Return the directory for the weights of a 2D encoder, given its name on the hub or its local path."""
    flat_name = model_name.strip("/").replace("/", "--")
    return RESULTS_DIRECTORY / "weights" / escape_file_name(flat_name)[-200:]


# Features


def get_features_path(cohort: str, method: str, level: str, source: str, fold_key: str, scan: str) -> Path:
    """Return the features of one scan of `source`, computed with a method that was fitted to `cohort`.

    `fold_key` names the fit: either one fold's, or the one that all folds share.
    """
    directory = RESULTS_DIRECTORY / "features" / cohort / method / level
    if source != cohort:
        directory = directory / "external" / source
    return directory / fold_key / f"{scan}.safetensors"


def get_features_manifest_path(cohort: str, method: str, level: str, source: str, batch: int | str) -> Path:
    """Return the manifest of the job that computes the features of a batch of `source`."""
    return RESULTS_DIRECTORY / "features" / cohort / method / level / "batches" / source / f"{batch}.json"


def list_encoded_methods(cohort: str) -> list[str]:
    """List the methods, of this or any earlier run, that have features of `cohort` on disk."""
    return sorted(directory.name for directory in (RESULTS_DIRECTORY / "features" / cohort).glob("*/"))


# Models and their evaluation


def get_model_description_path(task: str, method: str, level: str, probe: str) -> Path:
    """Return the model.json in the directory of a saved model."""
    return MODELS_DIRECTORY / task / method / level / probe / DESCRIPTION_FILE_NAME


def get_fold_model_path(task: str, method: str, level: str, probe: str, fold: int) -> Path:
    """Return the file of one fold's probe, in the directory of a saved model."""
    description_path = get_model_description_path(task, method, level, probe)
    return description_path.with_name(FOLD_FILE_NAME_TEMPLATE.format(fold=fold))


def get_unexported_model_path(task: str, method: str, level: str, probe: str, fold: int) -> Path:
    """Return the file of one fold's fitted probe that is cached, but not exported in a saved model's directory.

    These are the probes of the cross-validation's repeats after the first, and the probe `CONFOUND_PROBE`.
    """
    return WORK_DIRECTORY / "probes" / task / method / level / f"{probe}-{fold}.safetensors"


def get_shared_part_path(key: str) -> Path:
    """Return the single copy of a model file, named by its cache `key`, that several saved models hard-link to."""
    return WORK_DIRECTORY / "parts" / key


def get_permutations_path(task: str, method: str, level: str) -> Path:
    """Return the file of the results that were obtained with permuted labels."""
    return WORK_DIRECTORY / "permutations" / task / method / f"{level}.safetensors"


def get_learning_curve_path(task: str, method: str, level: str, probe: str) -> Path:
    """Return the file of the held-out outputs of a probe that was fitted on subsets of the training subjects."""
    return WORK_DIRECTORY / "learning_curves" / task / method / level / f"{probe}.safetensors"


def list_map_paths(task: str, method: str, level: str) -> list[Path]:
    """List the files of a brain map: the thresholded image, the unthresholded image, the peaks and the regions."""
    suffixes = (".nii.gz", "_unthresholded.nii.gz", "_peaks.tsv", "_regions.tsv")
    return [MAPS_DIRECTORY / task / method / f"{level}{suffix}" for suffix in suffixes]


def get_network_input_path(source: str, level: str, parameters_key: str, scan: str) -> Path:
    """Return the file of a scan's cached input for a trained network. Methods with equal `parameters_key` share it."""
    return WORK_DIRECTORY / "inputs" / source / level / parameters_key / f"{scan}.safetensors"


def get_training_manifest_path(task: str, method: str, level: str, fold: int | str) -> Path:
    """Return the manifest of the job that trains one fold's network on the labels."""
    return WORK_DIRECTORY / "training" / task / method / level / format_fold_name(fold) / "training.json"


def get_network_path(manifest_path: Path) -> Path:
    """Return the file of the trained network's weights that belong to a manifest."""
    return manifest_path.with_name("network.safetensors")


def get_masks_directory(task: str, method: str, level: str) -> Path:
    """Return the directory of the masks that a segmentation task predicts."""
    return RESULTS_DIRECTORY / "masks" / task / method / level


def get_predicted_mask_path(task: str, method: str, level: str, source: str, scan: str) -> Path:
    """Return the NIfTI file of one scan's predicted mask."""
    return get_masks_directory(task, method, level) / source / f"{scan}.nii.gz"


def get_scores_path(task: str, method: str, level: str, source: str | None, *, is_trained: bool) -> Path:
    """Return the file of a method's predictions for one set of test subjects.

    Parameters
    ----------
    task, method, level
        The combination that is evaluated.
    source
        An external cohort, or None for the held-out subjects of the cross-validation.
    is_trained
        Whether the predictions come from a network that was trained on the labels, and not from probes.
    """
    directory = WORK_DIRECTORY / ("assessments" if is_trained else "scores") / task / method / level
    if source:
        return directory / "external" / f"{source}.safetensors"
    return directory / "held-out.safetensors"
