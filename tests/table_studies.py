"""Running simulated studies of `features` tables, and reading their reports."""

from html import unescape

import numpy as np

from benchmarks.table_studies import DEFAULT_OPTIONS, run_study, simulate_cohort, write_study
from brainsweep.utils import paths
from tests.studies import read_result_table, skip_figure_rendering


class TableStudy:
    """A study of `tables` that runs when it is created. `options` are those of `benchmarks.table_studies.OPTIONS`."""

    def __init__(self, directory, tables, **options):
        self.directory = directory
        with skip_figure_rendering():
            run_study(write_study(directory, tables, DEFAULT_OPTIONS | options))

    def read_table(self, name):
        return read_result_table(self.directory, paths.get_report_table_path(name))

    def read_page(self):
        return " ".join(unescape((self.directory / paths.INDEX_PATH).read_text()).split())

    def read_counts(self, cohort="main"):
        rows = self.read_table("subjects")
        return rows[rows.cohort == cohort].set_index("counted")["count"].to_dict()


def create_cohort(name="main", subject_count=60, seed=0, effect=1.0, **design):
    """Simulate a cohort's table. `design` is passed to `simulate_cohort`."""
    return simulate_cohort(name, subject_count, np.random.default_rng(seed), effect=effect, **design)


def set_features(cohort, signal, noise_sd):
    """Replace every feature by `signal` plus Gaussian noise."""
    names = cohort.filter(regex=r"^f\d").columns
    noise = np.random.default_rng(1).normal(0, noise_sd, (len(cohort), len(names)))
    cohort[names] = np.asarray(signal, float)[:, None] + noise
    return cohort
