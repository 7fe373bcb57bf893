"""Measure the rate of false findings over every pair of options: `python -m benchmarks.false_findings [ROUNDS]`.

A round runs each study of the covering array once, on new data. The sites differ in the labels and in the features,
and within a site the features say nothing about the labels. In every second round of a `train_on` task they do follow
age, so that there is a corrected gap. Only the groups' differences are then counted.
"""

import argparse
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from scipy.stats import binomtest

from benchmarks.table_studies import build_covering_array, run_study, simulate_study, write_study
from brainsweep.analysis.study import analyse_study
from brainsweep.execution.stages.report_inputs import load_task_results
from brainsweep.utils import hardware
from brainsweep.utils.errors import UserError

SIGNIFICANCE_LEVEL = 0.05


def find_claims(tables, *, has_signal):
    """Yield (kind, is_claimed) for each test in the report's tables whose null hypothesis is true."""
    gaps = tables.get("gaps", pd.DataFrame(columns=["cohort", "controls"]))
    for _, row in gaps[~gaps.controls.astype(bool)].drop_duplicates("cohort").iterrows():
        if pd.notna(row.get("p")):
            yield "a group's gap differs", row.p < SIGNIFICANCE_LEVEL
    if has_signal:
        return
    yield "a method beats chance", tables["recommendations"].beats_chance.item()
    for row in tables["permutations"].itertuples():
        yield "the permutation test", row.p <= SIGNIFICANCE_LEVEL
    for row in tables["confounds"].itertuples():
        yield "the features add to the confounds", row.ci_low > 0 and not row.explained_by_site
    for row in tables.get("external", pd.DataFrame()).itertuples():
        if row.recommended:
            yield "an external cohort holds, or is only shifted", row.verdict in ("holds", "shifted")


def run_null_study(options, seed, *, has_signal):
    """Return the study's claims, or None if the simulated table is refused, as when a site lacks a class."""
    with TemporaryDirectory() as directory, chdir(directory):
        tables = simulate_study(options, seed, effect=float(has_signal))
        try:
            plan = run_study(write_study(Path(directory), tables, options), with_report=False)
        except UserError:
            return None
        analysis = analyse_study(plan, load_task_results(plan), level_costs={}, encoding=pd.DataFrame())
        return list(find_claims(analysis.tables, has_signal=has_signal))


def format_rate(name, claims):
    """Format the fraction of true values in a boolean Series, and its interval, as a row of a Markdown table."""
    low, high = binomtest(int(claims.sum()), len(claims)).proportion_ci()
    return f"| {name} | {claims.sum()} of {len(claims)} | {claims.mean():.1%} | {low:.1%} to {high:.1%} |"


def main():
    """Run the rounds, and print the rate of each kind of false finding."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", nargs="?", type=int, default=30)
    round_count = parser.parse_args().rounds
    hardware.configure_process(thread_count=1)
    covering_array = build_covering_array()
    rows = []
    refused_count = 0
    for round_index in range(round_count):
        for index, options in enumerate(covering_array):
            has_signal = options["task"] == "train_on" and round_index % 2 == 1
            claims = run_null_study(options, [round_index, index], has_signal=has_signal)
            if claims is None:
                refused_count += 1
            else:
                rows += [((round_index, index), kind, bool(is_claimed)) for kind, is_claimed in claims]
    table = pd.DataFrame(rows, columns=["study", "kind", "is_claimed"])
    print(f"{round_count} rounds of {len(covering_array)} studies; {refused_count} were refused")
    print("| False finding | Count | Rate | 95 % interval |\n|---|--:|--:|--:|")
    for kind, claims in table.groupby("kind").is_claimed:
        print(format_rate(kind, claims))
    print(format_rate("all tests", table.is_claimed))
    print(format_rate("studies with any", table.groupby("study").is_claimed.any()))


if __name__ == "__main__":
    main()
