"""Small runs of every code path that can use a GPU, on a synthetic head and small random networks.

`brainsweep doctor` runs them on each device and in each precision, and compares the results with the CPU's in float32.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import DINOv3ViTConfig, DINOv3ViTModel
from transformers.utils import logging as transformers_logging

from brainsweep.config.base import EncoderSettings, PreprocessingSettings
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.config.methods.vit import JepaSettings, MaeSettings, ScratchSettings
from brainsweep.config.tasks import DecoderSettings
from brainsweep.estimators.families import GaussianFamily
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.factory import create_reduction
from brainsweep.methods.planar.encoder import ImageEncoder
from brainsweep.methods.vit.tokens import Tokeniser
from brainsweep.preprocess.io.volumes import read_volume, write_volume
from brainsweep.preprocess.phantom import make_head
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.training.decoder import Segmenter
from brainsweep.training.labels import PredictionNetwork
from brainsweep.training.pretraining.trainer import Pretrainer, PretrainingConfig
from brainsweep.training.segmentation import compute_segmentation_loss
from brainsweep.utils import hardware, store

PREPROCESSING_SETTINGS = PreprocessingSettings(size=96, spacing=2.0)
NETWORK_SETTINGS = {"patch": 8, "width": 192, "depth": 4, "heads": 3}
HEAD_SETTINGS = {"head_width": 96, "head_depth": 2, "head_heads": 3}
# The first step must leave the weights almost unchanged, or its rounding errors would alter the second's gradients.
LEARNING_RATE_SETTINGS = {"learning_rate": 1e-9, "start_rate": 0}
ENCODER_IMAGE_SIZE = 224


class DiagnosticResult(NamedTuple):
    """The output of one code path, and the seconds that it took once it was loaded and compiled."""

    values: np.ndarray
    seconds: float


def run_diagnostics(directory: Path, precision: str) -> dict[str, DiagnosticResult]:
    """Run and time each code path on this process's device.

    Parameters
    ----------
    directory
        A working directory. The first call writes the inputs there, so that every later call has the same ones.
    precision
        "float32" or "bfloat16". The code paths that have no network run only for "float32".

    Returns
    -------
    dict
        The result of each code path, by the name that `brainsweep doctor` prints.
    """
    suite = DiagnosticSuite(directory, precision)
    diagnostics: dict[str, Callable[[], np.ndarray]] = {}
    if precision == "float32":
        diagnostics["preprocessing"] = suite.run_preprocessing
        diagnostics["MVR"] = suite.run_mvr
    diagnostics["encoder"] = suite.run_encoder
    diagnostics["pretraining step"] = suite.run_pretraining_step
    diagnostics["training step"] = suite.run_training_step

    results = {}
    for name, run_diagnostic in diagnostics.items():
        run_diagnostic()  # untimed, since the first call loads and compiles
        start_time = time.perf_counter()
        values = run_diagnostic()
        results[name] = DiagnosticResult(values, time.perf_counter() - start_time)
    return results


class DiagnosticSuite:
    """The code paths and their shared inputs. Each `run_` method returns an array that all devices must agree on.

    Parameters
    ----------
    directory, precision
        As for `run_diagnostics`.
    """

    def __init__(self, directory: Path, precision: str) -> None:
        self.directory = directory
        self.precision = precision
        self.scan_path = directory / "head.nii.gz"
        self.volume_path = directory / "volume.nii.gz"
        self.tokens_path = directory / "tokens"
        if not self.scan_path.exists():
            self._write_inputs()
        self.volume = read_volume(self.volume_path).data
        self.image_encoder = ImageEncoder(directory, ENCODER_IMAGE_SIZE, precision)
        if hardware.get_device().type == "cuda" and precision == "bfloat16":
            self.image_encoder.compile_layers()

    def run_preprocessing(self) -> np.ndarray:
        """Return the synthetic head, preprocessed at P7."""
        return hardware.to_numpy(read_volume(self._preprocess_scan()).data)

    def run_mvr(self) -> np.ndarray:
        """Return MVR's images as distances from mid-grey, since the sign of a component is arbitrary."""
        reduction = create_reduction(MvrSettings(components=4), PREPROCESSING_SETTINGS.spacing)
        summary = reduction.summarise(self.volume, 0)
        fitted_arrays = reduction.fit(lambda: [summary])
        images = reduction.compute_images(self.volume, [fitted_arrays])
        return np.abs(hardware.to_numpy(images) - 0.5)

    def run_encoder(self) -> np.ndarray:
        """Return the 2D encoder's features of sixteen slices."""
        return self.image_encoder.encode(self.volume[16:80:4].sigmoid())

    def run_pretraining_step(self) -> np.ndarray:
        """Return MAE's and JEPA's gradients in a second step, which on a GPU replays the CUDA graph of the first."""
        unused_path = self.directory / "unused"
        steps = range(2)
        gradients = []
        for settings_class in (MaeSettings, JepaSettings):
            config = PretrainingConfig(
                settings=settings_class.model_validate(NETWORK_SETTINGS | HEAD_SETTINGS | LEARNING_RATE_SETTINGS),
                volume_size=PREPROCESSING_SETTINGS.size,
                precision=self.precision,
                token_paths=[self.tokens_path, self.tokens_path],
                cache_key="",
                encoder_path=unused_path,
                outcome_path=unused_path,
                checkpoint_path=unused_path,
                encoder_metadata={},
            )
            trainer = Pretrainer(config)
            if trainer.graphed_pass is not None:
                trainer.compile_layers()
            for step, micro_batches in zip(steps, trainer.load_data(steps), strict=True):
                trainer.run_iteration(step, micro_batches)
            parameters = trainer.objective.parameters()
            parameter_gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            gradients.append(_normalise_gradients(parameter_gradients))
        return np.concatenate(gradients)

    def run_training_step(self) -> np.ndarray:
        """Return the gradients of a network's loss on a label, and of a segmenter's loss on a mask."""
        artefacts = Artefacts(
            method=ScratchSettings.model_validate(NETWORK_SETTINGS),
            preprocessing=PREPROCESSING_SETTINGS,
            encoder=EncoderSettings.model_validate({"precision": self.precision}),
        )
        torch.default_generator.manual_seed(0)  # weights are drawn on the CPU, whatever the device
        label_model = PredictionNetwork(artefacts, 0, ["T1w"], GaussianFamily())
        segmenter = Segmenter(artefacts, 1, DecoderSettings(crop=PREPROCESSING_SETTINGS.size))

        features = label_model.compute_features([label_model.network.prepare_inputs(self.volume, "T1w")])
        label_loss = (features[::2].mean() - 1) ** 2
        logits = segmenter(self.volume[None, None], self.volume.amin()[None])
        mask_loss = compute_segmentation_loss(logits, (self.volume[None] > 0.5).float())
        return np.concatenate([_compute_gradient(label_loss, label_model), _compute_gradient(mask_loss, segmenter)])

    def _preprocess_scan(self) -> Path:
        """Preprocess the synthetic head at P7 in a new directory, so that no step is cached, and return the output."""
        cache_directory = Path(mkdtemp(dir=self.directory))
        output_path = cache_directory / "volume.nii.gz"
        preprocess_scan(ScanSource(self.scan_path, cache_directory, PREPROCESSING_SETTINGS), "P7", output_path)
        return output_path

    def _write_inputs(self) -> None:
        """Write the synthetic head, its preprocessed volume and tokens, and a 2D encoder with random weights."""
        head, _ = make_head(50, False, seed=0)
        write_volume(self.scan_path, head)
        self._preprocess_scan().replace(self.volume_path)
        volume = read_volume(self.volume_path).data
        store.save_arrays(self.tokens_path, "", Tokeniser(NETWORK_SETTINGS["patch"]).summarise(volume, 0))
        transformers_logging.disable_progress_bar()
        DINOv3ViTModel(DINOv3ViTConfig(num_hidden_layers=4, num_register_tokens=4)).save_pretrained(self.directory)


def _compute_gradient(loss: torch.Tensor, model: nn.Module) -> np.ndarray:
    """Return the gradient of `loss` with respect to the trainable parameters of `model`, as one unit vector."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return _normalise_gradients(torch.autograd.grad(loss, parameters))


def _normalise_gradients(gradients: Sequence[torch.Tensor]) -> np.ndarray:
    """Concatenate `gradients` into one unit vector, so that every model has the same weight in a comparison."""
    flat_gradient = torch.cat([gradient.flatten() for gradient in gradients])
    return hardware.to_numpy(nn.functional.normalize(flat_gradient, dim=0))
