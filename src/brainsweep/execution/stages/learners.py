"""Learners, which connect one fold's trainable network to the scans and labels of a list of cases.

A learner builds the training objective, or predicts with trained weights. The network's inputs are prepared once and
stored, for all folds, epochs and tasks that can share them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, override

import numpy as np
import torch

from brainsweep.cohorts.plan import Case
from brainsweep.config.methods.base import TrainableSettings
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.estimators.families import Family
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.execution.jobs.models import NetworkJob
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.manifests import read_volume_keys
from brainsweep.execution.readers.volumes import create_scan_source, get_or_rebuild_volume
from brainsweep.execution.stages.mask_validation import get_mask_path, validate_masks
from brainsweep.methods.artefacts import Artefacts
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.masks import get_volume_grid, read_mask, write_predicted_mask
from brainsweep.preprocess.source import ScanSource
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.training.decoder import Segmenter
from brainsweep.training.labels import LabelObjective, PredictionNetwork, load_network_inputs
from brainsweep.training.segmentation import (
    SegmentationObjective,
    build_training_pair,
    compute_overlap,
    stack_modalities,
)
from brainsweep.training.supervised import SupervisedObjective, load_trained_tensors
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.errors import add_scan_context
from brainsweep.utils.hashing import compute_content_key, compute_digest, derive_seed
from brainsweep.utils.store import Arrays
from brainsweep.utils.timing import clock, track_progress
from brainsweep.utils.versions import STAGE_VERSIONS

SEGMENTATION_VALIDATION_FRACTION = 1 / 8  # of the 80 % of subjects that are not tested


class TimedOutputs(NamedTuple):
    """A network's outputs, of shape (1, case_count, output_count), and the seconds that all of them took."""

    outputs: np.ndarray
    seconds: float


class Learner(ABC):
    """One fold's network on a list of cases.

    Parameters
    ----------
    job
        The job that names the task, the method and the level.
    dataset
        The task in the cohort that the cases belong to.
    artefacts
        The method's weights and fits, from which the network is initialised.
    fold
        The fold whose fit the network uses.
    cases
        The cases to train on, or to predict.

    Attributes
    ----------
    modalities : list of str
        The modality of each of a case's scans.
    volume_keys : dict
        The cache key of each scan's volume.
    """

    def __init__(
        self, job: NetworkJob, dataset: TaskDataset, artefacts: Artefacts, fold: int, cases: Sequence[Case]
    ) -> None:
        self.job = job
        self.dataset = dataset
        self.artefacts = artefacts
        self.fold = fold
        self.cases = cases
        self.modalities = job.plan.tasks[job.task].modalities
        scans = job.plan.cohorts[dataset.source].scans
        batches = sorted({scans[scan].batch for case in cases for scan in case.scans})
        self.volume_keys = read_volume_keys(job.plan, dataset.source, job.input_level, batches)

    @abstractmethod
    def create_objective(self) -> SupervisedObjective:
        """Prepare the inputs of the cases, and return the objective that trains a new network on them."""

    @abstractmethod
    def predict(self, trained_arrays: Arrays) -> TimedOutputs:
        """Apply the network whose trained weights are `trained_arrays` to the cases."""

    def get_training_signature(self) -> object:
        """Return the labels and the volume keys of the cases, for the trained network's cache key."""
        volume_keys = [self.volume_keys[scan] for case in self.cases for scan in case.scans]
        return [self._get_label_signature(), volume_keys]

    @abstractmethod
    def _get_label_signature(self) -> object:
        """Return what identifies the labels of the cases."""

    def _track_cases(self, activity: str) -> Iterator[Case]:
        """Iterate over the cases, and report the progress of `activity`."""
        return track_progress(self.cases, len(self.cases), f"{self.job.task} {self.job.method} {activity}", "case")

    def _load_volume(self, scan: str) -> Image:
        """Load a scan's preprocessed volume."""
        job = self.job
        volume_key = self.volume_keys[scan]
        return read_volume(get_or_rebuild_volume(job.plan, self.dataset.source, job.input_level, scan, volume_key))

    def _get_or_compute_input(
        self, scan: str, parameters: object, compute_arrays: Callable[[], Arrays], scan_signature: object = None
    ) -> Path:
        """Return the path of a scan's prepared input, and call `compute_arrays` for it unless it is current.

        `parameters` are the same for all scans, and name the directory. `scan_signature` identifies whatever this
        scan's input depends on besides its volume.
        """
        level = self.job.input_level

        def compute_timed_arrays() -> tuple[Arrays, dict[str, float]]:
            """Compute the input, and the metadata that records its cost."""
            start_seconds = clock.read_seconds()
            with add_scan_context(scan, level):
                arrays = compute_arrays()
            return arrays, {"seconds": clock.read_seconds() - start_seconds}

        path = paths.get_network_input_path(self.dataset.source, level, compute_digest(parameters)[:8], scan)
        cache_key = compute_digest(STAGE_VERSIONS["train"], parameters, scan_signature, self.volume_keys[scan])
        return store.get_or_compute(path, cache_key, compute_timed_arrays)


class LabelLearner(Learner):
    """A learner for a task with one target per case: classification, regression or survival."""

    @property
    def family(self) -> Family:
        """The task's loss family."""
        assert isinstance(self.dataset.task, ScanLevelTask)
        return self.dataset.task.family

    @override
    def create_objective(self) -> SupervisedObjective:
        settings = self.artefacts.method
        assert isinstance(settings, TrainableSettings)
        model = self._create_model()
        targets = self.dataset.get_targets(self.cases)
        fit_metadata = self.dataset.get_fit_metadata(self.cases)
        training_set = TrainingSet(self.family, targets, self.job.study.seed, **fit_metadata)
        return LabelObjective(model, settings.training, training_set, self._prepare_inputs(model))

    @override
    @torch.no_grad()
    def predict(self, trained_arrays: Arrays) -> TimedOutputs:
        """Predict the cases. The time includes that of preparing their inputs, even if those were already stored."""
        model = self._create_model().load_arrays(trained_arrays)
        input_paths = self._prepare_inputs(model)

        start_seconds = clock.read_seconds()
        features = (model.compute_features(load_network_inputs(case_paths)) for case_paths in input_paths)
        outputs = model.compute_outputs(features)
        network_seconds = clock.read_seconds() - start_seconds

        input_seconds = sum(store.read_metadata(path)["seconds"] for case_paths in input_paths for path in case_paths)
        return TimedOutputs(outputs, network_seconds + input_seconds)

    @override
    def _get_label_signature(self) -> object:
        return self.dataset.get_label_signature(self.cases)

    def _create_model(self) -> PredictionNetwork:
        """Create the fold's network with an untrained head."""
        return PredictionNetwork(self.artefacts, self.fold, self.modalities, self.family)

    @torch.no_grad()
    def _prepare_inputs(self, model: PredictionNetwork) -> list[list[Path]]:
        """Store the network's input of each scan, and return the paths by case and then by modality."""
        input_paths = []
        for case in self._track_cases("inputs"):
            scans_and_modalities = zip(case.scans, self.modalities, strict=True)
            input_paths.append([self._prepare_input(model, scan, modality) for scan, modality in scans_and_modalities])
        return input_paths

    def _prepare_input(self, model: PredictionNetwork, scan: str, modality: str) -> Path:
        """Store the network's input of one scan unless it is current, and return its path."""

        def compute_arrays() -> Arrays:
            """Apply the network's fixed preparation to the volume."""
            tensors = model.network.prepare_inputs(self._load_volume(scan).data, modality)
            return {name: hardware.to_numpy(tensor) for name, tensor in tensors.items()}

        return self._get_or_compute_input(scan, model.network.get_input_parameters(modality), compute_arrays)


class MaskLearner(Learner):
    """A learner for a segmentation task, which trains a decoder on a frozen encoder."""

    @property
    def task_settings(self) -> SegmentationSettings:
        """The task's settings."""
        assert isinstance(self.dataset.task.settings, SegmentationSettings)
        return self.dataset.task.settings

    @override
    def create_objective(self) -> SupervisedObjective:
        validate_masks(self.job.plan, self.job.task, self.dataset.source, self.cases)
        model = self._create_model()
        validation_groups = self._select_validation_groups()
        training_paths = []
        validation_paths = []
        for case in self._track_cases("inputs"):
            pair_path = self._prepare_training_pair(model, case)
            if self._get_split_group(case) in validation_groups:
                validation_paths.append(pair_path)
            else:
                training_paths.append(pair_path)
        return SegmentationObjective(model, training_paths, validation_paths)

    @override
    def predict(self, trained_arrays: Arrays) -> TimedOutputs:
        """Write each case's predicted mask, and compare it with the true mask.

        The comparison is on the raw scan's grid, where the masks of all levels are comparable. A case's outputs are
        its Dice score, its intersection over union, and the true and the predicted volume in ml.
        """
        job = self.job
        validate_masks(job.plan, job.task, self.dataset.source, self.cases)
        model = self._create_model()
        load_trained_tensors(model, trained_arrays)

        outputs = []
        seconds = 0.0
        for case in self._track_cases("masks"):
            volumes = self._load_volumes(case)
            start_seconds = clock.read_seconds()
            probabilities = volumes[0].with_data(model.predict_probabilities(stack_modalities(volumes)))
            seconds += clock.read_seconds() - start_seconds

            mask_path = paths.get_predicted_mask_path(
                job.task, job.method, job.level, self.dataset.source, case.scans[0]
            )
            threshold = self.task_settings.decoder.threshold
            scan_source = self._create_first_scan_source(case)
            mask = write_predicted_mask(mask_path, scan_source, job.input_level, probabilities, threshold)
            true_mask = self._load_true_mask(case)
            overlap = compute_overlap(mask.reorient().data, true_mask.data)
            outputs.append([overlap.dice, overlap.iou, true_mask.nonzero_volume_ml, mask.nonzero_volume_ml])
        return TimedOutputs(np.array(outputs)[None], seconds)

    @override
    def _get_label_signature(self) -> object:
        return [(self._get_split_group(case), compute_content_key([get_mask_path(case)])) for case in self.cases]

    def _create_model(self) -> Segmenter:
        """Create the encoder with an untrained decoder."""
        return Segmenter(self.artefacts, len(self.modalities), self.task_settings.decoder)

    def _get_split_group(self, case: Case) -> str:
        """Return the `split_by` group of the case's subject, or the subject's name if it has none."""
        return self.dataset.training_cohort_plan.get_split_group(case.subject)

    def _select_validation_groups(self) -> set[str]:
        """Select `SEGMENTATION_VALIDATION_FRACTION` of the split groups, and at least one, by the study's seed."""
        groups = sorted({self._get_split_group(case) for case in self.cases})
        groups.sort(key=lambda group: derive_seed(self.job.study.seed, group))
        validation_count = max(1, round(SEGMENTATION_VALIDATION_FRACTION * len(groups)))
        return set(groups[:validation_count])

    def _prepare_training_pair(self, model: Segmenter, case: Case) -> Path:
        """Store a case's input and its resampled mask unless they are current, and return the file's path."""

        def compute_arrays() -> Arrays:
            """Resample the true mask to the volumes' grid, and pair it with the volumes."""
            volumes = self._load_volumes(case)
            grid = get_volume_grid(self._create_first_scan_source(case), self.job.input_level, volumes[0])
            mask = grid.resample_mask(self._load_true_mask(case))
            return build_training_pair(model, stack_modalities(volumes), mask.data)

        parameters = ["pair", self.job.task, model.encoder.input_parameters]
        case_signature = [
            compute_content_key([get_mask_path(case)]),
            self.task_settings.labels,
            [self.volume_keys[scan] for scan in case.scans],
        ]
        return self._get_or_compute_input(case.scans[0], parameters, compute_arrays, case_signature)

    def _load_volumes(self, case: Case) -> list[Image]:
        """Load a case's preprocessed volume of each modality."""
        return [self._load_volume(scan) for scan in case.scans]

    def _load_true_mask(self, case: Case) -> Image:
        """Load a case's binary ground-truth mask, on the raw scan's grid."""
        return read_mask(get_mask_path(case), self.task_settings.labels).mask

    def _create_first_scan_source(self, case: Case) -> ScanSource:
        """Create the ScanSource of `case.scans[0]`, on whose grid the true and predicted masks lie."""
        return create_scan_source(self.job.plan, self.dataset.source, case.scans[0])


def create_learner(
    job: NetworkJob, dataset: TaskDataset, artefacts: Artefacts, fold: int, cases: Sequence[Case]
) -> Learner:
    """Create the learner that suits the dataset's task. The parameters are those of `Learner`."""
    learner_class = LabelLearner if isinstance(dataset.task, ScanLevelTask) else MaskLearner
    return learner_class(job, dataset, artefacts, fold, cases)
