"""Measure how far each simulated change of scanner moves a configuration's predictions."""

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import Configuration
from brainsweep.tasks.capabilities import ScanLevelTask

# A smaller shift never makes a classifier unsteady, since one that makes no error in a small cohort may make a few.
MIN_UNSTEADY_SHIFT = 0.05


def build_robustness_table(configuration: Configuration) -> pd.DataFrame:
    """Build a configuration's rows of robustness.tsv.

    Parameters
    ----------
    configuration
        A configuration in the training cohort.

    Returns
    -------
    DataFrame
        A row for each kind of `change`, with the mean `shift` of a prediction and the number of `scans`. `error` is the
        configuration's held-out error, and the row is `unsteady` if the shift exceeds it. A classifier's shift must
        also exceed `MIN_UNSTEADY_SHIFT`. Empty if robustness was not tested.
    """
    task = configuration.cohort.task
    simulated_outputs = configuration.result.simulated_outputs
    if simulated_outputs is None or not isinstance(task, ScanLevelTask):
        return pd.DataFrame()

    rows: list[tuple[str, float]] = []
    for fold_index, simulated in simulated_outputs.get(configuration.probe, {}).items():
        fold = configuration.cohort.folds[fold_index]
        held_out = configuration.get_outputs(fold)
        test_scans = [case.scans[0] for case in fold.test_cases]
        original_outputs = held_out.test_outputs[
            np.array([test_scans.index(scan) for scan in simulated.original_scans])
        ]
        shifts = task.compute_prediction_shifts(
            original_outputs, simulated.outputs, held_out.test_outputs, held_out.threshold
        )
        rows += zip(simulated.changes, shifts, strict=True)

    shifts_by_change = pd.DataFrame(rows, columns=["change", "shift"]).groupby("change")["shift"]
    table = shifts_by_change.agg(shift="mean", scans="size").reset_index()
    error = configuration.pool_predictions().compute_error()
    max_shift = max(error, MIN_UNSTEADY_SHIFT) if task.class_names else error
    return table.assign(**configuration.key_columns, error=error, unsteady=table["shift"] > max_shift)
