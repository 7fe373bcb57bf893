"""The input of a probe: features, with the variation that the probe should ignore in them."""

from typing import NamedTuple

import numpy as np


class Nuisance(NamedTuple):
    """The variables whose effects are removed from the features. Each is None if the task does not use it.

    Attributes
    ----------
    covariates : ndarray of shape (n_rows, n_covariates)
        The columns of the task's `adjust`, with NaN for a missing value.
    sites : ndarray of shape (n_rows, n_sites)
        The one-hot indicators of the task's `harmonise` column.
    """

    covariates: np.ndarray | None = None
    sites: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to remove."""
        return self.covariates is None and self.sites is None

    def select_rows(self, rows: np.ndarray) -> "Nuisance":
        """Return the variables of the rows with the indices `rows`."""
        return Nuisance(
            covariates=None if self.covariates is None else self.covariates[rows],
            sites=None if self.sites is None else self.sites[rows],
        )


class ProbeInput(NamedTuple):
    """One method's features for several cases.

    Attributes
    ----------
    features : ndarray of shape (n_rows, n_features)
        One row per case.
    nuisance
        The variables to remove from `features`.
    copies : ndarray of shape (n_copies, n_features), or None
        For fitting an invariant probe: the features of simulated copies, which are training scans as another scanner
        might have recorded them. `TrainingSet.copied_rows` gives the row that each was made from.
    """

    features: np.ndarray
    nuisance: Nuisance = Nuisance()
    copies: np.ndarray | None = None


def as_probe_input(X: np.ndarray | ProbeInput) -> ProbeInput:
    """Wrap a plain feature matrix in a `ProbeInput`, and return a `ProbeInput` as it is."""
    return ProbeInput(X) if isinstance(X, np.ndarray) else X
