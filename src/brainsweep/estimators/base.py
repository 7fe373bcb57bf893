"""The base class of estimators whose fitted state is a dictionary of arrays, so that saving one needs no pickle."""

from typing import ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator

from brainsweep.utils.store import Arrays


class LinearModel(NamedTuple):
    """The parameters of the map `X @ coefficients + intercepts`.

    Attributes
    ----------
    coefficients : ndarray of shape (n_features, n_outputs)
    intercepts : ndarray of shape (n_outputs,)
    """

    coefficients: np.ndarray
    intercepts: np.ndarray


class ArrayEstimator(BaseEstimator):
    """An estimator that is saved as its fitted attributes.

    Each attribute that ends in "_" is stored under its name without that underscore. It must be an array or a number,
    and renaming it breaks the models that are already saved.

    Attributes
    ----------
    unsaved_attributes
        The fitted attributes that `to_arrays` leaves out.
    """

    unsaved_attributes: ClassVar[frozenset[str]] = frozenset()

    def to_arrays(self) -> Arrays:
        """Return the fitted state, as arrays by name."""
        return {
            name.removesuffix("_"): np.asarray(value)
            for name, value in vars(self).items()
            if name.endswith("_") and name not in self.unsaved_attributes
        }

    def load_arrays(self, arrays: Arrays) -> Self:
        """Restore the fitted state.

        Parameters
        ----------
        arrays
            The result of `to_arrays`. Names that contain "/" belong to nested estimators, and are skipped here.

        Returns
        -------
        self
        """
        for name, array in arrays.items():
            if "/" not in name:
                setattr(self, f"{name}_", np.asarray(array))
        return self


def add_prefix(prefix: str | int, arrays: Arrays) -> Arrays:
    """Rename each array to "prefix/name", which nests one estimator's state inside another's."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str | int, arrays: Arrays) -> Arrays:
    """Return the arrays that are named "prefix/name", by `name`. This is the inverse of `add_prefix`."""
    return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}
