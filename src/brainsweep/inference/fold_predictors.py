"""A saved model's folds, applied to a visit that has just been preprocessed."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from brainsweep.cohorts.variables import Variable
from brainsweep.config.methods.regions import RegionsSettings
from brainsweep.inference.column_encoding import encode_columns
from brainsweep.inference.description import ModelDescription
from brainsweep.inference.fold_model import FeatureBlock, FoldModel, FoldPrediction
from brainsweep.inference.regions import VolumeBlock
from brainsweep.inference.visit_preprocessing import PreprocessedVisit
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Tensors
from brainsweep.methods.factory import create_extractor
from brainsweep.methods.volume import Volume
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.training.labels import PredictionNetwork
from brainsweep.utils.store import Arrays


class FoldPredictor(Protocol):
    """All the folds of a saved model that predicts one label per visit."""

    def predict(self, visit: PreprocessedVisit) -> list[FoldPrediction]:
        """Return each fold's prediction for `visit`."""
        ...


class ScanBlock:
    """A feature block that computes one method's features from preprocessed volumes.

    A *fold key* names the unsupervised fit that a fold uses. Folds that share a fit share their features.

    Parameters
    ----------
    artefacts
        The method, with its weights and fits.
    fold_count
        The number of folds in the model.
    """

    is_corrected = True

    def __init__(self, artefacts: Artefacts, fold_count: int) -> None:
        self.method = artefacts.method
        self.has_common_scale = artefacts.method.has_common_scale
        self.fold_keys = list(dict.fromkeys(self.method.get_fold_key(fold) for fold in range(fold_count)))
        self.extractor = create_extractor(artefacts)
        self.extractor.load_networks()

    def get_features(self, cases: Sequence[PreprocessedVisit], fold: int) -> np.ndarray:
        """Return the features of `cases` under the fit of `fold`, with shape (n_cases, n_features)."""
        for case in cases:
            if self not in case.feature_cache:
                case.feature_cache[self] = self._compute_features(case.volumes)
        fold_key_index = self.fold_keys.index(self.method.get_fold_key(fold))
        return np.stack([case.feature_cache[self][fold_key_index] for case in cases])

    def _compute_features(self, volumes: Sequence[Volume]) -> np.ndarray:
        """Return the concatenated features of a visit's volumes, with shape (n_fold_keys, n_features)."""
        features_by_volume = []
        for volume in volumes:
            features = self.extractor.extract_features(volume, self.fold_keys)
            features_by_volume.append(features.reshape(len(features), -1))
        return np.hstack(features_by_volume)


class ColumnBlock:
    """A feature block that encodes a visit's table values.

    Parameters
    ----------
    variables
        The schema of the columns.
    is_corrected
        Whether the task's `harmonise` and `adjust` apply to them.
    """

    has_common_scale = False

    def __init__(self, variables: Sequence[Variable], *, is_corrected: bool = False) -> None:
        self.variables = variables
        self.is_corrected = is_corrected

    def get_features(self, cases: Sequence[PreprocessedVisit], fold: int) -> np.ndarray:
        """Return the encoded values of `cases`, with shape (n_cases, n_features). They are the same in every fold."""
        rows = [[case.visit.values[variable.column] for variable in self.variables] for case in cases]
        return encode_columns(self.variables, rows)


class ProbePredictor:
    """The folds of a model that applies a probe to fixed features.

    Parameters
    ----------
    description
        The model's description.
    task
        The model's task.
    fold_arrays
        The fitted arrays of each fold.
    """

    def __init__(self, description: ModelDescription, task: ScanLevelTask, fold_arrays: Sequence[Arrays]) -> None:
        blocks: list[FeatureBlock] = []
        for block_index, source in enumerate(description.blocks):
            if isinstance(source, Artefacts) and isinstance(source.method, RegionsSettings):
                blocks.append(VolumeBlock(source.method.list_volumes(description.adjusted_volumes)))
            elif isinstance(source, Artefacts):
                blocks.append(ScanBlock(source, len(fold_arrays)))
            else:
                blocks.append(ColumnBlock(source, is_corrected=block_index not in description.uncorrected))
        nuisance_blocks: list[FeatureBlock | None] = [
            ColumnBlock(variables) if variables else None for variables in description.nuisances
        ]
        if description.adjusted_volumes:
            nuisance_blocks[0] = VolumeBlock(description.adjusted_volumes, nuisance_blocks[0])
        self.fold_models = [
            FoldModel(task, blocks, nuisance_blocks, description.probe, fold).load_arrays(arrays)
            for fold, arrays in enumerate(fold_arrays)
        ]

    def predict(self, visit: PreprocessedVisit) -> list[FoldPrediction]:
        """Return each fold's prediction for `visit`."""
        return [fold_model.predict([visit]) for fold_model in self.fold_models]


class NetworkPredictor:
    """The folds of a model whose network was trained on the labels.

    Parameters
    ----------
    description
        The model's description, whose only block is the network's method.
    task
        The model's task.
    fold_arrays
        The trained arrays of each fold.
    """

    def __init__(self, description: ModelDescription, task: ScanLevelTask, fold_arrays: Sequence[Arrays]) -> None:
        artefacts = description.blocks[0]
        assert isinstance(artefacts, Artefacts)
        self.fold_networks = [
            PredictionNetwork(artefacts, fold, description.modalities, task.family).load_arrays(arrays)
            for fold, arrays in enumerate(fold_arrays)
        ]

    @torch.no_grad()
    def predict(self, visit: PreprocessedVisit) -> list[FoldPrediction]:
        """Return each fold's prediction for `visit`. A network has no blocks, and so no distances."""
        input_cache: dict[tuple[str, str], Tensors] = {}  # folds with equal input parameters share their inputs
        predictions = []
        for model in self.fold_networks:
            inputs = []
            for volume in visit.volumes:
                input_key = (volume.modality, str(model.network.get_input_parameters(volume.modality)))
                if input_key not in input_cache:
                    input_cache[input_key] = model.network.prepare_inputs(volume.data, volume.modality)
                inputs.append(input_cache[input_key])
            outputs = model.compute_outputs([model.compute_features(inputs)])
            predictions.append(FoldPrediction(outputs, distances=np.zeros((0, 1))))
        return predictions
