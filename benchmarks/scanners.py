"""Measure on real scans how a model transfers to other scanners: `python -m benchmarks.scanners DATA RESULTS`.

RESULTS is the results directory of benchmarks/ixi-sites.yaml. DATA holds ixi/, sites/ and ds000011/.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.processing import resample_to_output, smooth_image

from brainsweep import Model, Results
from brainsweep.inference.visit_preprocessing import preprocess_visit
from brainsweep.inference.visits import create_visits_from_scans


def predict_by_fold(model, scan_path):
    """Return the age that each fold's model predicts for a scan."""
    (visit,) = create_visits_from_scans([scan_path], model.inputs, [])
    with preprocess_visit(model.description, visit) as preprocessed_visit:
        return np.array([prediction.outputs.item() for prediction in model.predictor.predict_folds(preprocessed_visit)])


def load_held_out_predictions(results_directory):
    """Load the ensemble's cross-validated predictions of age in IXI, indexed by subject."""
    predictions = Results(results_directory).table("predictions")
    predictions = predictions.query("task == 'age' and cohort == 'ixi' and method == 'ensemble'")
    return predictions.set_index("subject").astype({"truth": float, "prediction": float})


def print_coarse_scan_shifts(model, held_out, data_directory):
    """Print how far the held-out predictions move on coarser copies of the same scans."""
    rows = pd.read_csv(data_directory / "sites/ixi-coarse.tsv", sep="\t").join(held_out, on="subject")
    shifts = [
        predict_by_fold(model, data_directory / "sites" / row.image)[row.fold] - row.prediction
        for row in rows.itertuples()
    ]
    rms_shift = round(float(np.sqrt(np.mean(np.square(shifts)))), 2)
    print(f"{len(shifts)} people at a coarser resolution, by the fold that held each out: {rms_shift} years RMS")


def print_resampling_shifts(model, data_directory):
    """Print how far the prediction for each scan of ds000011 moves when the scan is resampled to 2 mm."""
    with TemporaryDirectory() as directory:
        for scan_path in sorted(data_directory.glob("ds000011/sub-*/anat/*_T1w.nii.gz")):
            copy_path = Path(directory, scan_path.name)
            nib.save(resample_to_output(smooth_image(nib.load(scan_path), 1.7), 2, order=1), copy_path)
            original_age, resampled_age = (row["prediction"] for row in model.predict([scan_path, copy_path]))
            print(f"{scan_path.name} and its 2 mm copy differ by {resampled_age - original_age:+.1f} years", flush=True)


def compute_cross_validated_coverage(model, held_out):
    """Compute the fraction of true ages inside their intervals, calibrating each fold on the other folds' errors."""
    outputs = held_out.prediction.to_numpy()[:, None]
    true_ages = held_out.truth.to_numpy()
    is_covered = []
    for fold in held_out.fold.unique():
        is_in_fold = (held_out.fold == fold).to_numpy()
        weights = np.ones((~is_in_fold).sum())
        calibration = model.task.fit_calibration(outputs[~is_in_fold], true_ages[~is_in_fold], weights)
        for output, true_age in zip(outputs[is_in_fold], true_ages[is_in_fold], strict=True):
            row = model.task.format_prediction(output[None], None, calibration, 1.0)
            is_covered.append(row["low"] <= true_age <= row["high"])
    return np.mean(is_covered)


def print_interval_coverage(model, held_out, data_directory):
    """Print the coverage of the 90 % prediction intervals in the training cohort and at two other sites."""
    coverage = compute_cross_validated_coverage(model, held_out)
    print(f"The 90 % intervals cover {coverage:.1%} in the training cohort", flush=True)
    for site in ("mit", "guys"):
        rows = pd.read_csv(data_directory / f"sites/{site}.tsv", sep="\t")
        predictions = pd.DataFrame(model.predict(data_directory / "sites" / image for image in rows.image))
        coverage = rows.age.between(predictions.low, predictions.high).mean()
        print(f"and {coverage:.1%} of {len(rows)} at {site}", flush=True)


def main(data_directory, results_directory):
    """Print all three measurements."""
    model = Model(results_directory / "models/age/ensemble/P7/linear")
    held_out = load_held_out_predictions(results_directory)
    print_coarse_scan_shifts(model, held_out, data_directory)
    print_resampling_shifts(model, data_directory)
    print_interval_coverage(model, held_out, data_directory)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
