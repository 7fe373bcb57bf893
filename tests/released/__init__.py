"""Models as each format saved them, fitted on synthetic scans. They are never edited.

`format-N` holds the models that `python -m tests.released` saved while `MODEL_FORMAT` was N. Release 0.3.0 saved the
models of table columns in `tables-format-3`, and those at level P7 in `p7-format-3`. `folds-VERSION` holds the
folds that a release saved for `tests.cohorts.support.CLEAN_TABLE`.
"""

from pathlib import Path

RELEASED_DIRECTORY = Path(__file__).parent
