"""Test what each preprocessing level gains over the baseline level, for each task, method and probe.

The *unit* of a comparison is what is paired. By `subject`, every level is tested, with `PairedComparison`. The other
units (folds, or cases that have a score of their own) are those of arXiv 2606.08164. They test only the best level, as
that paper's table A12 does, with a bootstrap and a sign-flip test.

A *family* is a set of comparisons whose p-values are corrected together for the false discovery rate, giving `q`. A
*transferred encoder* is a method that applies the frozen encoder of another method, its *owner*, at other levels.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from brainsweep.analysis.inputs import TableRow
from brainsweep.analysis.leaderboard import Leaderboard, LevelCosts
from brainsweep.analysis.metrics import MACRO_TASK, TransferredEncoders, add_transferred_rows, is_segmentation
from brainsweep.analysis.resampling import compute_bootstrap_interval, compute_sign_flip_p_value

DEFAULT_BASELINE_LEVEL = "P2"
FALSE_DISCOVERY_RATE = 0.05

LevelIndices = dict[str, int]  # level → index on the leaderboard


def select_baseline_level(levels: Collection[str], level_costs: LevelCosts) -> str:
    """Return `DEFAULT_BASELINE_LEVEL` if it is among the feasible `levels`, or else the cheapest of them."""
    if DEFAULT_BASELINE_LEVEL in levels:
        return DEFAULT_BASELINE_LEVEL
    return min(levels, key=lambda level: (level_costs.get(level, 0), level))


def build_comparisons_table(
    leaderboards: Sequence[Leaderboard],
    summary: pd.DataFrame,
    level_costs: LevelCosts,
    units: Collection[str],
    transferred_encoders: TransferredEncoders | None = None,
) -> pd.DataFrame:
    """Build comparisons.tsv: the gain of each level over its method's baseline level.

    `baselines.correct_table_a12_separately` afterwards moves some rows into a family of their own.

    Parameters
    ----------
    leaderboards
        One for each task.
    summary
        The rows of summary.tsv without the confound probe. Only the unit `fold` reads them.
    level_costs
        Seconds per scan of each level.
    units
        The units to pair by, from the study's `report: units`.
    transferred_encoders
        The methods whose score at one level is stored under another method's name.

    Returns
    -------
    DataFrame
        A row for each comparison. `p` and the interval are the row's own. Only `q` is corrected for the rest of its
        `family`. By subject, `inferior_index` is the leaderboard index of the level that scored worse.
    """
    transferred_encoders = transferred_encoders or {}
    subject_rows: list[TableRow] = []
    if "subject" in units:
        for leaderboard in leaderboards:
            subject_rows += _compare_by_subject(leaderboard, level_costs, transferred_encoders)
    paper_rows = list(_compare_by_paper_units(leaderboards, summary, level_costs, units, transferred_encoders))

    families = []
    for family, rows in {"subject": subject_rows, "other units": paper_rows}.items():
        if rows:
            family_table = pd.DataFrame(rows)
            families.append(family_table.assign(q=false_discovery_control(family_table.p), family=family))
    if not families:
        return pd.DataFrame()
    table = pd.concat(families)
    return table.assign(cost_ratio=table.level.map(level_costs) / table.baseline.map(level_costs))


def find_beaten_indices(comparisons: pd.DataFrame, task_name: str) -> list[int]:
    """List the configurations on a task's leaderboard that another level is shown to beat in `comparisons`.

    Only comparisons by subject count, and only if their `q` is below `FALSE_DISCOVERY_RATE`.
    """
    if "inferior_index" not in comparisons:
        return []
    is_significant = (comparisons.task == task_name) & (comparisons.q < FALSE_DISCOVERY_RATE)
    return comparisons.inferior_index[is_significant].dropna().tolist()


def _index_levels(
    leaderboard: Leaderboard, transferred_encoders: TransferredEncoders
) -> dict[tuple[str, str], LevelIndices]:
    """Map each (method, probe) that was scored at several levels to those levels' indices on the leaderboard.

    At the level that a transferred encoder was pretrained at, the index is that of its owner's entry.
    """
    groups = leaderboard.standalone_entries.sort_index().groupby(["method", "probe"], sort=False)
    indices = {key: dict(zip(entries.level, entries.index, strict=True)) for key, entries in groups}
    for (method, probe), level_indices in indices.items():
        if method not in transferred_encoders:
            continue
        owner, level = transferred_encoders[method]
        owner_indices = indices.get((owner, probe), {})
        if level in owner_indices:
            level_indices[level] = owner_indices[level]
    return {key: level_indices for key, level_indices in indices.items() if len(level_indices) > 1}


def _compare_by_subject(
    leaderboard: Leaderboard, level_costs: LevelCosts, transferred_encoders: TransferredEncoders
) -> list[TableRow]:
    """Compare every level with its baseline, pairing the subjects."""
    methods = []
    indices = []
    baseline_indices = []
    is_best_level = []
    for (method, _), level_indices in _index_levels(leaderboard, transferred_encoders).items():
        baseline = select_baseline_level(level_indices, level_costs)
        best_index = min(level_indices.values(), key=leaderboard.standalone_entries.index.get_loc)
        for level, index in level_indices.items():
            if level != baseline:
                methods.append(method)
                indices.append(index)
                baseline_indices.append(level_indices[baseline])
                is_best_level.append(index == best_index)

    tests = leaderboard.comparison.compare_separately(indices, baseline_indices).reset_index(drop=True)
    table = tests.join(leaderboard.key_columns.loc[indices].reset_index(drop=True)).assign(
        method=methods,
        baseline=leaderboard.key_columns.level[baseline_indices].array,
        unit="subject",
        best=is_best_level,
        inferior_index=np.where(tests.gain < 0, indices, baseline_indices),
    )
    return table.to_dict("records")


def _compare_by_paper_units(
    leaderboards: Sequence[Leaderboard],
    summary: pd.DataFrame,
    level_costs: LevelCosts,
    units: Collection[str],
    transferred_encoders: TransferredEncoders,
) -> Iterator[TableRow]:
    """Compare each best level with its baseline, in each of `units` other than the subject.

    A segmentation is not compared by fold. By case, two or more segmentations are also compared together, as
    `MACRO_TASK`.
    """
    if "fold" in units:
        summary = add_transferred_rows(summary, transferred_encoders)
        for leaderboard in leaderboards:
            if not is_segmentation(leaderboard.task):
                yield from _compare_by_fold(leaderboard, summary, level_costs)

    for leaderboard in leaderboards:
        if leaderboard.task.paired_unit in units:
            yield from _compare_by_case([leaderboard], level_costs, transferred_encoders)

    segmentations = [leaderboard for leaderboard in leaderboards if is_segmentation(leaderboard.task)]
    if "case" in units and len(segmentations) > 1:
        for row in _compare_by_case(segmentations, level_costs, transferred_encoders):
            yield row | {"task": MACRO_TASK, "cohort": MACRO_TASK, "unit": "task-stratified case"}


def _compare_by_fold(leaderboard: Leaderboard, summary: pd.DataFrame, level_costs: LevelCosts) -> Iterator[TableRow]:
    """Compare each best level with its baseline, pairing the folds of the first repeat."""
    held_out = summary.merge(leaderboard.key_columns.iloc[:1][["task", "cohort", "metric"]])
    fold_count = leaderboard.cases.table.fold.nunique()
    direction = leaderboard.metric.direction
    for _, rows in held_out.groupby(["method", "probe", "shots"], sort=False, dropna=False):
        scores = {row.level: [direction * np.array(row.fold_values[:fold_count])] for row in rows.itertuples()}
        if len(scores) > 1:
            key_columns = rows.iloc[0].filter(["task", "method", "probe", "metric", "shots", "pretrained_on"]).to_dict()
            yield key_columns | {"unit": "fold"} | _compare_best_level(scores, level_costs, leaderboard.seed)


def _compare_by_case(
    leaderboards: Sequence[Leaderboard], level_costs: LevelCosts, transferred_encoders: TransferredEncoders
) -> Iterator[TableRow]:
    """Compare each best level with its baseline, pairing each subject's mean case score. Each task is a stratum."""
    first_leaderboard = leaderboards[0]
    indices_by_task = [_index_levels(leaderboard, transferred_encoders) for leaderboard in leaderboards]
    for (method, probe), first_indices in indices_by_task[0].items():
        level_indices = [task_indices.get((method, probe), {}) for task_indices in indices_by_task]
        shared_levels = [level for level in first_indices if all(level in indices for indices in level_indices)]
        if len(shared_levels) < 2:
            continue
        scores = {}
        for level in shared_levels:
            scores[level] = [
                _average_by_subject(leaderboard, indices[level])
                for leaderboard, indices in zip(leaderboards, level_indices, strict=True)
            ]
        row = first_leaderboard.key_columns.loc[first_indices[shared_levels[0]]].to_dict()
        row |= {"method": method, "unit": first_leaderboard.task.paired_unit}
        yield row | _compare_best_level(scores, level_costs, first_leaderboard.seed)


def _average_by_subject(leaderboard: Leaderboard, index: int) -> np.ndarray:
    """Average a configuration's case scores within each subject."""
    subjects = leaderboard.cases.table.subject.array
    return pd.Series(leaderboard.case_scores[index]).groupby(subjects).mean().to_numpy()


def _compare_best_level(scores: Mapping[str, Sequence[np.ndarray]], level_costs: LevelCosts, seed: int) -> TableRow:
    """Test the best level against the baseline, from each level's paired scores in each stratum.

    The scores must be signed so that higher is better. If no level beats the baseline, the baseline is compared with
    itself, and `gain` is zero.
    """
    means = {level: float(np.mean([stratum.mean() for stratum in strata])) for level, strata in scores.items()}
    baseline = select_baseline_level(scores, level_costs)
    best_level = max(scores, key=lambda level: (means[level], level == baseline))
    differences = [
        best_scores - baseline_scores
        for best_scores, baseline_scores in zip(scores[best_level], scores[baseline], strict=True)
    ]
    low, high = compute_bootstrap_interval(differences, seed)
    return {
        "level": best_level,
        "baseline": baseline,
        "best": True,
        "gain": means[best_level] - means[baseline],
        "ci_low": low,
        "ci_high": high,
        "p": compute_sign_flip_p_value(differences, seed),
    }
