"""Every pair of the options that change the statistics, from a `features` table to the report."""

import re
from itertools import product

import numpy as np
import pytest

from benchmarks.table_studies import OPTIONS, build_covering_array, list_pairs, simulate_study
from brainsweep.report.tables import TABLE_COLUMNS
from tests.table_studies import TableStudy

COVERING_ARRAY = build_covering_array()
MAX_PERMUTATIONS = 2
ESTIMATE_COLUMNS = {
    "scores": ["value"],
    "recommendations": ["score", "best_corrected_score", "best_corrected_ci_low", "best_corrected_ci_high", "chance"],
    "ranking": ["score", "score_ci_low", "score_ci_high", "gain", "gain_ci_low", "gain_ci_high", "p"],
    "external": ["score", "ci_low", "ci_high"],
    "groups": ["score", "ci_low", "ci_high"],
    "confounds": ["score", "gain", "gain_ci_low", "gain_ci_high", "p"],
    "target_ranges": ["score", "bias", "bias_ci_low", "bias_ci_high"],
    "columns": ["score", "p"],
    "permutations": ["score", "shuffled_score", "p"],
    "gaps": ["mean", "difference", "ci_low", "ci_high", "p"],
}


def collect_pairs(option_sets):
    """Return every pair of option values that occurs in one of `option_sets`."""
    return set().union(*map(list_pairs, option_sets))


def is_table_expected(table_name, options):
    """Return whether a study with `options` must have rows in the table."""
    if table_name == "gaps":
        return options["task"] == "train_on"
    if table_name == "target_ranges":
        return options["task"] in ("regression", "train_on")
    if table_name in ("external", "confounds", "permutations"):
        return bool(options[table_name])
    return True


def list_methods_clauses(options):
    """Map clauses of the methods text to whether a study with `options` must have them."""
    task = options["task"]
    is_regression = task in ("regression", "train_on")
    is_external = bool(options["external"])
    is_permuted = bool(options["permutations"])
    is_repeated = options["repeats"] == 2 and not options["split_by"]  # the folds of `split_by` are not drawn again
    return {
        "confound": bool(options["confounds"]) or is_external,
        "what it adds to sex and education": bool(options["confounds"]),
        "Features were adjusted for education and sex": bool(options["adjust"]),
        "an intercept for each site": bool(options["adjust"] and options["harmonise"]),
        "ComBat": bool(options["harmonise"]),
        "run 2 times": is_repeated,
        "visits were all used": options["visits"] == "all",
        f"split by {options['split_by'] or 'subject'}": True,
        "were the independent units": bool(options["split_by"]),
        "shuffled 2 times": is_permuted,
        "exchanged whole": is_permuted and options["split_by"] == "family",
        "folds of the first run": is_permuted and is_repeated,
        "threshold": task == "two classes",
        "logistic": task in ("two classes", "three classes"),
        "ridge regression": is_regression,
        "tertiles": is_regression,
        "controls": task == "train_on",
        "Cox": task == "survival",
        "External validation": is_external,
        "was degraded" if task == "survival" else "otherwise degraded": is_external,
        "adapting": is_external and task != "survival",
        "no range of the target": is_external and is_regression,
        "The only candidate configuration": True,
        "cheapest": False,
        "robustness": False,
        "baseline level": False,
        "Maps": False,
    }


def test_covering_array_has_every_pair_of_values():
    all_option_sets = (dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values()))
    assert collect_pairs(COVERING_ARRAY) == collect_pairs(all_option_sets)


@pytest.mark.parametrize("index", range(len(COVERING_ARRAY)))
def test_every_estimate_is_finite_or_has_a_reason(tmp_path, index):
    options = dict(COVERING_ARRAY[index])
    options["permutations"] = min(options["permutations"], MAX_PERMUTATIONS)
    effect = 0.0 if index % 3 == 1 else 1.0

    study = TableStudy(tmp_path, simulate_study(options, index, effect=effect, subject_count=60), **options)

    tables = {name: study.read_table(name) for name in [*TABLE_COLUMNS, "predictions"]}
    for name, table in tables.items():
        assert not np.isinf(table.select_dtypes("number")).any(axis=None), name
    assert tables["predictions"].prediction.notna().all()
    for name, columns in ESTIMATE_COLUMNS.items():
        table = tables[name]
        assert (len(table) > 0) == is_table_expected(name, options), name
        if name == "gaps":
            table = table[~table.controls.astype(bool)]
        if name == "external":  # every verdict has a reason, and only a cohort that is too small may lack a score
            assert table.reason.notna().all()
            table = table[table.verdict != "too small"]
        elif "reason" in table:
            table = table[table.reason.isna()]
        assert table.reindex(columns=columns).notna().all(axis=None), name
        if "ci_low" in columns:
            assert (table.ci_low <= table.ci_high).all(), name
    if effect and options["permutations"]:
        assert tables["permutations"].p.item() == pytest.approx(1 / (1 + MAX_PERMUTATIONS))

    for name, table in tables.items():
        if {"score", "ci_low"} <= set(table):  # beside a `score`, a bare `ci_low` must be of that score
            assert not ((table.score < table.ci_low) | (table.score > table.ci_high)).any(), name
    methods_text = re.search(r'id="methods".*?<h3>References', study.read_page())[0]
    expected = list_methods_clauses(options)
    assert {clause: clause in methods_text for clause in expected} == expected
