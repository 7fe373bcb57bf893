"""Pretraining beside the plain dense model: at full size on a GPU, and at a smaller size on a CPU."""

from itertools import cycle, islice

import numpy as np
import torch

from benchmarks.dense_vit import compute_dense_loss, create_dense_batch
from benchmarks.timing import ComparisonRow
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.methods.vit import JepaSettings, MaeSettings
from brainsweep.methods.vit.tokens import PATCH_INDICES_KEY, Tokeniser
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.pipeline import preprocess_scan
from brainsweep.preprocess.source import ScanSource
from brainsweep.training.pretraining.trainer import Pretrainer, PretrainingConfig
from brainsweep.utils import hardware, store
from brainsweep.utils.timing import clock

# The paper's 12³ patches of 16 mm, at half its resolution and a quarter of its width.
CPU_NETWORK = {"patch": 8, "width": 192, "depth": 6, "heads": 3, "head_width": 128, "head_depth": 3, "head_heads": 4}
PAPER_CORPUS_SIZE = 20_000  # which makes the run long enough to be compiled

# By device type. On a GPU, the warm-up also captures a CUDA graph for each common shape of batch.
WARM_UP_STEP_COUNTS = {"cuda": 60, "cpu": 1}
TIMED_STEP_COUNTS = {"cuda": 100, "cpu": 2}
TIMED_DENSE_STEP_COUNTS = {"cuda": 20, "cpu": 2}


def measure_pretraining(scans, directory):
    """Yield the seconds per volume of MAE and JEPA, at P2 and at P7.

    brainsweep's time includes reading its tokens from disk. The dense model is given a batch that is already loaded.
    """
    if hardware.get_device().type == "cuda":
        preprocessing = PreprocessingSettings()
        method_settings = {"batch_size": 10}
        corpus_size = PAPER_CORPUS_SIZE
    else:
        preprocessing = PreprocessingSettings(size=96, spacing=2)
        method_settings = CPU_NETWORK | {"batch_size": 4}
        corpus_size = method_settings["batch_size"]
    batch_scans = scans[: method_settings["batch_size"]]
    patch_size = MaeSettings(**method_settings).patch
    unused_path = directory / "unused"

    for level in ("P2", "P7"):
        volumes_by_patch_indices, token_paths = write_tokens(batch_scans, directory, preprocessing, level, patch_size)
        for settings_class in (MaeSettings, JepaSettings):
            config = PretrainingConfig(
                settings=settings_class(**method_settings),
                volume_size=preprocessing.size,
                precision="auto",
                token_paths=list(islice(cycle(token_paths), corpus_size)),
                cache_key="",
                encoder_path=unused_path,
                outcome_path=unused_path,
                checkpoint_path=unused_path,
                encoder_metadata={},
            )
            yield compare_with_dense_model(config, level, volumes_by_patch_indices)
            hardware.release_gpu_memory()


def write_tokens(scans, directory, preprocessing, level, patch_size):
    """Preprocess and tokenise `scans`. Return their volumes by foreground patch indices, and their token files."""
    volume_path = directory / "volume.nii.gz"
    volumes_by_patch_indices = {}
    token_paths = []
    for index, scan in enumerate(scans):
        preprocess_scan(ScanSource(scan, directory / f"volumes{index}", preprocessing), level, volume_path)
        volume = read_volume(volume_path).data
        token_arrays = Tokeniser(patch_size).summarise(volume, 0)
        token_path = directory / f"tokens{index}.safetensors"
        store.save_arrays(token_path, "", token_arrays)
        token_paths.append(token_path)
        volumes_by_patch_indices[tuple(token_arrays[PATCH_INDICES_KEY])] = volume
    return volumes_by_patch_indices, token_paths


def compare_with_dense_model(config, level, volumes_by_patch_indices):
    """Time the steps of a run, and then dense steps of the same networks, and return the table row."""
    settings = config.settings
    batch_size = settings.batch_size
    trainer = Pretrainer(config)
    step_seconds = time_packed_steps(trainer)

    batch = trainer.loader.load_batch(range(batch_size))
    batch_volumes = [
        volumes_by_patch_indices[tuple(indices.tolist())] for indices in batch.patch_indices.split(batch.lengths)
    ]
    dense_step_seconds = time_dense_steps(trainer, create_dense_batch(batch_volumes, batch, settings.patch))

    patch_counts = f"{len(batch.patch_indices) / batch_size:.0f} of {trainer.loader.grid_size**3:,} patches"
    return ComparisonRow(
        f"{settings.kind.upper()} training at {level}",
        "the dense model",
        dense_step_seconds / batch_size,
        step_seconds / batch_size,
        f"{batch_size / step_seconds:.3g} volumes/s; {patch_counts}",
    )


def time_packed_steps(trainer):
    """Return the mean seconds of one of the trainer's own steps, with the loading of its batch."""
    device_type = hardware.get_device().type
    warm_up_count = WARM_UP_STEP_COUNTS[device_type]
    timed_count = TIMED_STEP_COUNTS[device_type]
    numbered_batches = enumerate(trainer.load_data(range(warm_up_count + timed_count)))
    losses = []

    def run_step():
        """Train on the next batch."""
        step, micro_batches = next(numbered_batches)
        losses.append(trainer.run_iteration(step, micro_batches).loss)

    seconds = time_repeated_calls(run_step, warm_up_count, timed_count)
    assert np.isfinite(losses).all()
    return seconds


def time_dense_steps(trainer, dense_batch):
    """Return the mean seconds of a step that computes every patch of `dense_batch`."""
    patches, is_foreground, is_hidden = dense_batch

    def run_step():
        """Train on `dense_batch`."""
        trainer.optimiser.zero_grad()
        with hardware.create_autocast("auto"):
            loss = compute_dense_loss(trainer.objective, patches, is_foreground, is_hidden) / len(patches)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainer.objective.parameters(), 1.0)
        trainer.optimiser.step()
        trainer.objective.update_after_step(trainer.schedule.step_count)

    return time_repeated_calls(run_step, 1, TIMED_DENSE_STEP_COUNTS[hardware.get_device().type])


def time_repeated_calls(function, warm_up_count, timed_count):
    """Return the mean seconds of `timed_count` calls of `function`, after `warm_up_count` untimed calls."""
    for _ in range(warm_up_count):
        function()
    start_time = clock.read_seconds()
    for _ in range(timed_count):
        function()
    return (clock.read_seconds() - start_time) / timed_count
