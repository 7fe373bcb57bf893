"""The linear probe against scikit-learn, and sliding-window inference against MONAI."""

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.timing import ComparisonRow, time_call
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.methods.vit import ScratchSettings
from brainsweep.config.tasks import DecoderSettings
from brainsweep.estimators.families import GaussianFamily, MultinomialFamily
from brainsweep.estimators.linear import PENALTIES_PER_FEATURE, LinearProbe
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.methods.artefacts import Artefacts
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.training.decoder import WINDOW_BATCH_SIZES, Segmenter
from brainsweep.utils import hardware

FEATURE_COUNT = 36_864  # that of MVR with DINOv2-S
FACTOR_COUNT = 30
TEST_ROW_COUNT = 200
WINDOW_SIZE = 128


def measure_probes(scans, directory):
    """Yield the times of one fold's fit on simulated features, with the same penalties in both implementations."""
    for subject_count in (60, 600):
        features, values = simulate_dataset(subject_count + TEST_ROW_COUNT)
        yield compare_probes(GaussianFamily(), features, values, values, subject_count)
        yield compare_probes(MultinomialFamily(2), features, (values > 0).astype(int), values, subject_count)


def simulate_dataset(row_count):
    """Simulate features that share a few latent factors, and a continuous target that depends on the first."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(row_count, FACTOR_COUNT))
    signal = factors @ rng.normal(size=(FACTOR_COUNT, FEATURE_COUNT)) / 8
    features = (signal + rng.normal(size=(row_count, FEATURE_COUNT))).astype(np.float32)
    return features, factors[:, 0] + rng.normal(size=row_count)


def compare_probes(family, features, targets, values, subject_count):
    """Fit both implementations on the first `subject_count` rows, and test them on the others against `values`."""
    X_train, X_test = np.split(features, [subject_count])
    y_train = targets[:subject_count]
    penalties = PENALTIES_PER_FEATURE * FEATURE_COUNT
    is_classification = isinstance(family, MultinomialFamily)
    if is_classification:
        estimator = LogisticRegressionCV(
            alphas=penalties,
            cv=list(TrainingSet(family, y_train).iter_inner_splits()),
            class_weight="balanced",
            scoring="neg_log_loss",
            l1_ratios=[0],
            use_legacy_attributes=False,
        )
    else:
        estimator = RidgeCV(penalties)

    pipeline, stock_seconds = time_call(make_pipeline(StandardScaler(), estimator).fit, X_train, y_train)
    probe, probe_seconds = time_call(LinearProbe(family).fit, X_train, y_train)

    stock_outputs = pipeline.decision_function(X_test) if is_classification else pipeline.predict(X_test)
    stock_correlation = correlate_ranks(stock_outputs, values[subject_count:])
    probe_correlation = correlate_ranks(probe.predict_variants(X_test)[0, :, -1], values[subject_count:])
    return ComparisonRow(
        f"Linear probe, {subject_count} subjects",
        f"`{type(estimator).__name__}`",
        stock_seconds,
        probe_seconds,
        f"held-out correlation {probe_correlation:.2f} against {stock_correlation:.2f}",
    )


def correlate_ranks(outputs, values):
    """Return Pearson's correlation between the ranks of `outputs` and `values`."""
    return np.corrcoef(outputs.argsort().argsort(), values)[0, 1]


@torch.no_grad()
def measure_windows(scans, directory):
    """Yield the times of table A7's decoder on a small encoder, over a whole head and over its brain alone."""
    artefacts = Artefacts(method=ScratchSettings(width=192, depth=4, heads=3), preprocessing={}, encoder={})
    model = Segmenter(artefacts, 1, DecoderSettings())
    warm_up_crops = hardware.to_tensor(np.zeros((1, 1, WINDOW_SIZE, WINDOW_SIZE, WINDOW_SIZE)))
    model(warm_up_crops, hardware.to_tensor(np.zeros(1)))

    volume_path = directory / "windows.nii.gz"
    for level, content in (("native", "a head"), ("P4", "a brain")):
        source = ScanSource(scans[0], directory / "windows", PreprocessingSettings(size=240))
        preprocess_scan(source, level, volume_path)
        volumes = read_volume(volume_path).data[None]
        _, stock_seconds = time_call(predict_with_monai, model, volumes)
        _, model_seconds = time_call(model.predict_probabilities, volumes)
        yield ComparisonRow(
            f"Sliding windows over {content}", "MONAI's, on the same model", stock_seconds, model_seconds
        )


def predict_with_monai(model, volumes):
    """Apply a Segmenter to `volumes`, of shape (modalities, x, y, z), with MONAI's sliding windows."""
    background_values = volumes.amin((1, 2, 3))
    batch_size = WINDOW_BATCH_SIZES[hardware.get_device().type]
    return sliding_window_inference(
        volumes[None], WINDOW_SIZE, batch_size, lambda crops: model(crops, background_values)[:, None], overlap=0.5
    )
