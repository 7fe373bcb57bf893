"""A method's network with a linear head, trained on one label per case.

A *case* is one visit of one subject, with one scan for each of the task's modalities.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self, override

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from brainsweep.config.methods.base import TrainingSettings
from brainsweep.estimators.families import Family
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.methods.artefacts import Artefacts
from brainsweep.methods.base import Tensors
from brainsweep.methods.factory import create_network
from brainsweep.training.supervised import (
    ParameterGroup,
    StepLosses,
    SupervisedConfig,
    SupervisedObjective,
    ValidationResult,
    load_trained_tensors,
)
from brainsweep.utils import hardware
from brainsweep.utils.folds import sample_evenly
from brainsweep.utils.store import Arrays

MAX_INITIALISATION_SAMPLES = 64  # training scans from which a network may initialise itself


class PredictionNetwork(nn.Module):
    """A network that encodes each modality separately, and a linear head on the concatenated features.

    The head exists only after `add_head` or `load_arrays`, since its width depends on the network's output.

    Parameters
    ----------
    artefacts
        The method, with its pretrained weights and unsupervised fits.
    fold
        The fold whose fit or pretrained encoder is used.
    modalities
        The modalities of a case, in the order in which their features are concatenated.
    family
        The task's loss and link function.

    Attributes
    ----------
    network
        The method's network. It stays in evaluation mode during training.
    head
        The linear layer from the standardised features to the outputs.
    fitted_features : Tensor of shape (2, n_features)
        The offset and the scale that standardise the features.
    fitted_target : Tensor of shape (2,)
        The offset and the scale that standardise the target.
    """

    def __init__(self, artefacts: Artefacts, fold: int, modalities: Sequence[str], family: Family) -> None:
        super().__init__()
        network = create_network(artefacts, artefacts.method.get_fold_key(fold), modalities)
        self.network = network.eval().to(hardware.get_device())
        self.modalities = modalities
        self.precision = artefacts.precision
        self.family = family

    def add_head(self, feature_count: int, output_count: int) -> None:
        """Create the head with zero weights, and the standardisation buffers with the identity transform."""
        device = hardware.get_device()
        self.head = nn.Linear(feature_count, output_count, device=device)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.fitted_features = nn.Buffer(torch.tensor([[0.0], [1.0]], device=device).repeat(1, feature_count))
        self.fitted_target = nn.Buffer(torch.tensor([0.0, 1.0], device=device))

    def load_arrays(self, arrays: Arrays) -> Self:
        """Create the head, load the `arrays` that training returned, and return this network."""
        output_count, feature_count = arrays["head.weight"].shape
        self.add_head(feature_count, output_count)
        load_trained_tensors(self, arrays)
        return self

    def compute_features(self, inputs: Sequence[Tensors]) -> torch.Tensor:
        """Encode one case.

        Parameters
        ----------
        inputs
            The result of the network's `prepare_inputs` for each modality.

        Returns
        -------
        Tensor of shape (n_features,), float32
        """
        with hardware.create_autocast(self.precision):
            features_by_modality = [
                self.network(modality_inputs, modality).flatten()
                for modality_inputs, modality in zip(inputs, self.modalities, strict=True)
            ]
            return torch.cat(features_by_modality).float()

    def forward(self, features: torch.Tensor, dropout: float = 0.0) -> torch.Tensor:
        """Apply the head to one case's features, and return logits or a standardised value.

        `dropout` is the probability of dropping each standardised feature. It applies in evaluation mode too.
        """
        offset, scale = self.fitted_features
        return self.head(F.dropout((features - offset) / scale, dropout))

    @torch.no_grad()
    def compute_outputs(self, features: Iterable[torch.Tensor]) -> np.ndarray:
        """Predict for several cases, in the layout of a probe's outputs.

        Parameters
        ----------
        features
            The result of `compute_features` for each case.

        Returns
        -------
        ndarray of shape (1, n_cases, n_outputs)
            Class scores, or values in the target's unit.
        """
        offset, scale = self.fitted_target
        linear_outputs = torch.stack([self(case_features) for case_features in features]) * scale + offset
        return self.family.apply_inverse_link(hardware.to_numpy(linear_outputs).astype(float))[None]


class LabelObjective(SupervisedObjective[PredictionNetwork]):
    """The loss of a `PredictionNetwork` on a task's labels.

    Construction initialises the network, adds its head and fits the standardisation. Only the head is trained during
    the warm-up, so one pass over the cases gives the features of all those epochs.

    Parameters
    ----------
    model
        The network, without a head.
    settings
        The method's `training` settings.
    training_set
        The fold's targets and weights. Part of its subjects are held out for validation.
    input_paths
        For each row of `training_set`, the file of each modality's prepared inputs.
    """

    def __init__(
        self,
        model: PredictionNetwork,
        settings: TrainingSettings,
        training_set: TrainingSet,
        input_paths: Sequence[Sequence[Path]],
    ) -> None:
        self.model = model
        self.settings = settings
        self.training_set = training_set
        self.input_paths = input_paths
        self.training_rows, self.validation_rows = training_set.split_for_validation()
        weights = training_set.compute_weights(self.training_rows)
        self.loss_weights = dict(zip(self.training_rows.tolist(), (weights / weights.mean()).tolist(), strict=True))

        model.network.initialise_from_samples(self._load_initialisation_samples)
        with torch.no_grad():
            self.initial_features = torch.stack(list(self._compute_features(range(len(input_paths)))))
        model.add_head(self.initial_features.shape[1], training_set.family.output_count)
        self._fit_standardisation()
        self.config = SupervisedConfig(
            parameter_groups=self._group_parameters(),
            max_epochs=settings.epochs,
            weight_decay=settings.weight_decay,
            max_gradient_norm=settings.clip,
            warm_up_epochs=settings.warm_up,
            early_stopping_epochs=settings.patience,
        )

    @override
    def iterate_steps(self, epoch: int, rng: np.random.Generator) -> Iterator[StepLosses]:
        """Yield the loss terms of each batch of shuffled training rows, one term per row.

        The batches share one iterator of features, so each must be consumed completely before the next. Every term is
        divided by `batch_size`, also in a shorter final batch.
        """
        batch_size = self.settings.batch_size
        shuffled_rows = rng.permutation(self.training_rows).tolist()
        features = self._iterate_epoch_features(epoch, shuffled_rows)
        for start in range(0, len(shuffled_rows), batch_size):
            batch_rows = shuffled_rows[start : start + batch_size]
            yield (self._compute_loss(row, next(features)) / batch_size for row in batch_rows)

    @override
    def validate(self, epoch: int) -> ValidationResult:
        """Return the error on the validation rows, with any decision threshold that is fitted on those rows."""
        family = self.training_set.family
        outputs = self.model.compute_outputs(self._iterate_epoch_features(epoch, self.validation_rows.tolist()))
        targets, weights = self.training_set.get_targets_and_weights(self.validation_rows)
        thresholds = family.fit_thresholds(outputs, targets, weights) if np.isfinite(outputs).all() else {}
        error = family.compute_validation_error(outputs, targets, weights)[0]
        return ValidationResult(float(error), thresholds)

    def _load_initialisation_samples(self, modality: str) -> Iterator[Tensors]:
        """Yield the prepared inputs of `modality` for evenly spaced training rows."""
        sample_count = min(MAX_INITIALISATION_SAMPLES, len(self.training_rows))
        modality_index = self.model.modalities.index(modality)
        for row in sample_evenly(self.training_rows.tolist(), sample_count):
            yield load_network_inputs(self.input_paths[row])[modality_index]

    def _fit_standardisation(self) -> None:
        """Set the model's offsets and scales from the training rows."""
        # Pooled features are dominated by a common offset, whose dropout would mask the differences between cases.
        # They are also scaled to unit norm, so that one learning rate suits both 768 and 73,728 features.
        deviation, mean = torch.std_mean(self.initial_features[self.training_rows], 0)
        scale = (deviation + 0.1 * deviation.mean() + 1e-12) * len(mean) ** 0.5
        self.model.fitted_features.copy_(torch.stack([mean, scale]))

        targets = self.training_set.targets[self.training_rows]
        target_scaling = self.training_set.family.compute_target_scaling(targets, np.ones(len(targets)))
        self.model.fitted_target.copy_(torch.tensor(target_scaling))

    def _group_parameters(self) -> list[ParameterGroup]:
        """Return the parameters that are trained at the head's rate, and those trained at the encoder's."""
        head_parameters = [*self.model.head.parameters(), *self.model.network.get_head_parameters()]
        head_parameter_ids = {id(parameter) for parameter in head_parameters}
        encoder_parameters = [
            parameter
            for parameter in self.model.network.parameters()
            if parameter.requires_grad and id(parameter) not in head_parameter_ids
        ]
        return [
            ParameterGroup(head_parameters, self.settings.head_rate),
            ParameterGroup(encoder_parameters, self.settings.encoder_rate),
        ]

    def _compute_loss(self, row: int, features: torch.Tensor) -> torch.Tensor:
        """Return the weighted loss of one training row."""
        offset, scale = self.model.fitted_target
        output = self.model(features, self.settings.dropout)
        standardised_target = (self.training_set.targets[row].item() - offset) / scale
        return self.loss_weights[row] * self.training_set.family.compute_torch_loss(output, standardised_target)

    def _iterate_epoch_features(self, epoch: int, rows: Sequence[int]) -> Iterator[torch.Tensor]:
        """Yield the features of `rows`: the initial ones during the warm-up, and otherwise newly computed ones."""
        if epoch < self.settings.warm_up:
            return iter(self.initial_features[rows])
        return self._compute_features(rows)

    def _compute_features(self, rows: Sequence[int]) -> Iterator[torch.Tensor]:
        """Yield the features of `rows` under the current weights."""
        inputs = self.prefetch(load_network_inputs, [self.input_paths[row] for row in rows])
        return map(self.model.compute_features, inputs)


def load_network_inputs(paths: Sequence[Path]) -> list[Tensors]:
    """Load one case's prepared inputs onto the device.

    Parameters
    ----------
    paths
        The safetensors file of each modality.

    Returns
    -------
    list of Tensors
        The argument of `PredictionNetwork.compute_features`.
    """
    device_name = str(hardware.get_device())
    return [load_file(path, device_name) for path in paths]
