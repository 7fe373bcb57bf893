"""Table columns as a numeric matrix. A study and a saved model both encode through this module."""

from collections.abc import Sequence

import numpy as np
from sklearn.preprocessing import OneHotEncoder

from brainsweep.cohorts.variables import CellValue, Variable
from brainsweep.tables.cells import normalise_label


def encode_columns(variables: Sequence[Variable], rows: Sequence[Sequence[CellValue]]) -> np.ndarray:
    """Encode numeric variables as they are, and categorical variables as indicators.

    Parameters
    ----------
    variables
        The schema of each column.
    rows
        One value per variable in each row, or None for a missing value.

    Returns
    -------
    ndarray of shape (n_rows, n_features)
        NaN marks a missing value, which the estimators replace with the training mean. An unknown category has no
        indicator set, or NaN if the variable has only one indicator.
    """
    encoded_columns = []
    for index, variable in enumerate(variables):
        values = [row[index] for row in rows]
        # In models of formats 2 and 3, a variable can be both numeric and categorical.
        if variable.is_numeric:
            encoded_columns.append(np.array(values, float)[:, None])
        if variable.categories:
            encoded_columns.append(_encode_categories(variable, values))
    return np.hstack(encoded_columns)


def _encode_categories(variable: Variable, values: Sequence[CellValue]) -> np.ndarray:
    """Return the indicators of a categorical variable's `values`, with shape (n_rows, n_indicators)."""
    if values:
        labels = np.array([[normalise_label(str(value))] for value in values], object)
        encoder = OneHotEncoder(categories=[variable.categories], handle_unknown="ignore", sparse_output=False)
        indicators = encoder.fit_transform(labels)
    else:
        indicators = np.empty((0, len(variable.categories)))
    is_missing = [value is None for value in values]
    indicators[is_missing] = np.nan
    if not variable.drop_first:
        return indicators
    # Without its first indicator, an unknown category would be encoded as the first category.
    is_unknown = ~indicators.any(axis=1)
    indicators[is_unknown] = np.nan
    return indicators[:, 1:]
