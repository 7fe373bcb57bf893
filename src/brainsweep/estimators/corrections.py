"""The sequence of corrections that features pass through before a probe sees them."""

from typing import Self

import numpy as np

from brainsweep.estimators.base import add_prefix, select_prefix
from brainsweep.estimators.harmonisation import ComBat
from brainsweep.estimators.inputs import ProbeInput
from brainsweep.estimators.invariance import InvarianceTransformer
from brainsweep.estimators.residualisation import Residualiser
from brainsweep.estimators.training_set import TrainingSet
from brainsweep.utils.store import Arrays

Correction = Residualiser | ComBat | InvarianceTransformer

# The corrections in the order in which they are applied, by the prefix under which each is stored.
CORRECTION_CLASSES: dict[str, type[Correction]] = {
    "adjust": Residualiser,
    "harmonise": ComBat,
    "invariance": InvarianceTransformer,
}


class CorrectionPipeline:
    """The fitted corrections of one probe. A new pipeline has none, and leaves features unchanged.

    Attributes
    ----------
    steps
        The fitted corrections, by their key in `CORRECTION_CLASSES`.
    """

    def __init__(self) -> None:
        self.steps: dict[str, Correction] = {}

    def fit_nuisance_steps(self, X: ProbeInput, training_set: TrainingSet, rows: np.ndarray) -> ProbeInput:
        """Fit the removal of the covariates and the sites that `X` has, and apply it to all rows and copies.

        The fitted corrections are added to `steps`. If `X` has neither, its features are returned unchanged.

        Parameters
        ----------
        X
            The features of the whole training set.
        training_set
            The targets and subjects of those rows.
        rows
            The indices of the rows to fit on. Of each subject, only the first is used.

        Returns
        -------
        ProbeInput
            `X` with corrected features and copies.
        """
        new_steps: dict[str, Residualiser | ComBat] = {}
        if X.nuisance.covariates is not None:
            new_steps["adjust"] = Residualiser()
        if X.nuisance.sites is not None:
            new_steps["harmonise"] = ComBat()

        rows = training_set.select_first_visits(rows)
        features, nuisance, copies = X
        for step in new_steps.values():
            targets = training_set.family.encode_targets(training_set.targets[rows])
            step.fit(features[rows], targets, nuisance.select_rows(rows))
            features = step.transform(features, nuisance)
            if copies is not None:
                copies = step.transform(copies, nuisance.select_rows(training_set.copied_rows))
        self.steps.update(new_steps)
        return ProbeInput(features, nuisance, copies)

    def fit_all_steps(self, X: ProbeInput, training_set: TrainingSet, rows: np.ndarray) -> np.ndarray:
        """Fit the nuisance steps and then, if `X` has copies, the invariance step.

        Parameters
        ----------
        X, training_set, rows
            As for `fit_nuisance_steps`.

        Returns
        -------
        ndarray of shape (n_rows, n_features)
            The corrected features of all rows.
        """
        features, _, copies = self.fit_nuisance_steps(X, training_set, rows)
        if copies is None:
            return features
        differences = training_set.compute_copy_differences(features, copies, rows)
        invariance = InvarianceTransformer(training_set.family.invariance_strength).fit(differences)
        self.steps["invariance"] = invariance
        return invariance.transform(features)

    def transform(self, X: ProbeInput) -> np.ndarray:
        """Return the corrected features of `X`, with the shape (n_rows, n_features)."""
        features = X.features
        for step in self.steps.values():
            features = step.transform(features, X.nuisance)
        return features

    def to_arrays(self) -> Arrays:
        """Return the fitted state of every step, with each name prefixed by the step's key."""
        arrays: Arrays = {}
        for name, step in self.steps.items():
            arrays |= add_prefix(name, step.to_arrays())
        return arrays

    def load_arrays(self, arrays: Arrays) -> Self:
        """Restore the steps whose state is in `arrays`, and ignore all other entries."""
        self.steps = {}
        for name, correction_class in CORRECTION_CLASSES.items():
            step_arrays = select_prefix(name, arrays)
            if step_arrays:
                self.steps[name] = correction_class().load_arrays(step_arrays)
        return self
