"""How a study's time grows from 200 to 2,000 synthetic heads: a whole study first, and then further analyses.

Usage: `python -m benchmarks.scaling DIRECTORY`.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.timing import measure_command, measure_python_process
from brainsweep.utils import paths

SMALL_SCAN_COUNT = 200
LARGE_SCAN_COUNT = 2_000
AGE_TASK = {"cohort": "heads", "target": "age", "kind": "regression"}
GROUP_TASK = {"cohort": "heads", "target": "group", "kind": "classification", "positive": "patient"}
COMMON_SETTINGS = {"levels": ["P5"], "preprocessing": {"size": 48, "spacing": 4}}
FIRST_RUN_SETTINGS = {"tasks": {"age": AGE_TASK, "group": GROUP_TASK | {"confounds": ["age"]}}, "methods": ["voxels"]}
COARSE_VOXELS = {"spacing": 8}
ANALYSIS_SETTINGS = {
    "a new method and task": {"tasks": {"plain": AGE_TASK}},
    "train_on": {"tasks": {"gap": AGE_TASK | {"train_on": {"group": ["control"]}}}},
    "survival": {"tasks": {"life": AGE_TASK | {"kind": "survival", "target": "months", "event": "died"}}},
    "harmonise and adjust": {"tasks": {"sites": GROUP_TASK | {"harmonise": "site", "adjust": ["age"]}}},
    "invariant": {"tasks": {"steady": AGE_TASK}, "methods": {"voxels": COARSE_VOXELS | {"invariant": True}}},
    "repeats: 2": {"tasks": {"again": AGE_TASK}, "repeats": 2},
    "permutations: 9": {"tasks": {"shuffled": AGE_TASK}, "permutations": 9},
}
RESULTS_SCRIPT = """
import brainsweep
results = brainsweep.Results('results')
results.table('predictions')
results.features('heads', 'voxels', 'P5')
"""


def write_study(directory, cohort, settings):
    """Write a study.yaml whose only cohort is `heads`."""
    (directory / "study.yaml").write_text(yaml.safe_dump(COMMON_SETTINGS | {"cohorts": {"heads": cohort}} | settings))


def time_run(directory):
    """Run the study in `directory` on one core, and return the seconds that it took."""
    return measure_command(directory, "run", "study.yaml", "--cores", "1").seconds


def measure_whole_study(directory, scan_count):
    """Run a study of `scan_count` synthetic heads in a new `directory`, and return the seconds of each rule."""
    directory.mkdir(parents=True)
    write_study(directory, {"synthetic": scan_count}, FIRST_RUN_SETTINGS)
    total_seconds = time_run(directory)

    seconds_by_rule = defaultdict(float)
    for log_path in (directory / paths.RESULTS_DIRECTORY).glob("logs/*/*.log"):
        match = re.search(r"done in ([\d.]+) s", log_path.read_text())
        seconds_by_rule[log_path.parent.name] += float(match[1]) if match else 0
    return {**seconds_by_rule, "between jobs": total_seconds - sum(seconds_by_rule.values()), "in all": total_seconds}


def write_extra_labels(directory, scan_count):
    """Write more.tsv, with a random site and an age-dependent survival time for each synthetic head."""
    heads = pd.read_csv(directory / paths.get_synthetic_table_path("heads"), sep="\t")
    rng = np.random.default_rng(0)
    survival_months = rng.exponential(60 / 2 ** ((heads.age - 50) / 8))
    follow_up_months = rng.exponential(100, scan_count)
    labels = heads[["subject"]].assign(
        site=rng.choice(["A", "B", "C", "D"], scan_count),
        months=np.minimum(survival_months, follow_up_months),
        died=survival_months < follow_up_months,
    )
    labels.to_csv(directory / "more.tsv", sep="\t", index=False)


def measure_analyses(directory, scan_count):
    """Run each further analysis from the existing volumes to a new report, and return the seconds of each."""
    write_extra_labels(directory, scan_count)
    cohort = {"table": str(paths.get_synthetic_table_path("heads")), "join": [{"table": "more.tsv"}]}
    seconds_by_analysis = {}
    for name, settings in ANALYSIS_SETTINGS.items():
        write_study(directory, cohort, {"methods": {"voxels": COARSE_VOXELS}} | settings)
        seconds_by_analysis[name] = time_run(directory)
    seconds_by_analysis["nothing to do"] = time_run(directory)
    seconds_by_analysis["Results, in Python"] = measure_python_process(directory, "-c", RESULTS_SCRIPT).seconds
    return seconds_by_analysis


def print_tables(directory):
    """Print, for the whole study and for the analyses, the seconds at both sizes and their ratio."""
    scan_counts = (SMALL_SCAN_COUNT, LARGE_SCAN_COUNT)
    for measure in (measure_whole_study, measure_analyses):
        seconds = pd.DataFrame({count: measure(directory / str(count), count) for count in scan_counts})
        seconds["growth"] = seconds[LARGE_SCAN_COUNT] / seconds[SMALL_SCAN_COUNT]
        print(seconds.round(1), flush=True)


if __name__ == "__main__":
    print_tables(Path(sys.argv[1]))
