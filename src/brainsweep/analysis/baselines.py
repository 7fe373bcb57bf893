"""Compare MAE and JEPA with other encoders, and with themselves at the baseline level.

These are tables 1 and A8–A12, and figures 3 and 4, of arXiv 2606.08164. They apply to a study that pretrains. A
*protocol* is a task, a probe and a number of shots. An encoder's *type* is `ours` if the study pretrained it,
`external` if it was published, and `scratch` if it was trained on the labels alone.
"""

from collections.abc import Iterator, Mapping

import pandas as pd
from scipy.stats import false_discovery_control

from brainsweep.analysis.comparisons import select_baseline_level
from brainsweep.analysis.inputs import TableRow
from brainsweep.analysis.leaderboard import LevelCosts
from brainsweep.analysis.metrics import MACRO_TASK, is_segmentation, select_held_out_rows
from brainsweep.config.methods.external import ExternalSettings
from brainsweep.config.probes import HEAD_PROBE
from brainsweep.config.study import Study
from brainsweep.tasks.base import Task

PROTOCOL_COLUMNS = ["task", "probe", "shots"]
ENCODER_TYPES = ("ours", "external", "scratch")
EITHER_OBJECTIVE = "(either)"  # the `method` of a row that takes the better of the pretraining objectives


def get_encoder_types(study: Study) -> dict[str, str]:
    """Return the type of each method that the tables compare. Only the first method of each objective is `ours`."""
    first_by_objective: dict[str, str] = {}
    for name, pretraining in study.pretraining_methods.items():
        if pretraining.epochs and not pretraining.is_variant:
            first_by_objective.setdefault(pretraining.kind, name)

    encoder_types = dict.fromkeys(first_by_objective.values(), "ours")
    for name, method in study.methods.items():
        if method.kind == "scratch":
            encoder_types[name] = "scratch"
        elif isinstance(method, ExternalSettings) and not method.trains_network:
            encoder_types[name] = "external"
    return encoder_types


def select_encoder_scores(summary: pd.DataFrame, study: Study, tasks: Mapping[str, Task]) -> pd.DataFrame | None:
    """Tabulate the held-out scores of the encoders that have a type.

    Parameters
    ----------
    summary
        The rows of summary.tsv without the confound probe.
    study
        Defines the methods.
    tasks
        The study's tasks, by name.

    Returns
    -------
    DataFrame or None
        A row for each protocol, method and level, best first, with a column for each metric. `score` is the primary
        metric, and `signed_score` is turned so that higher is better. None if no encoder of type `ours` was scored.
    """
    rows = pd.concat([select_held_out_rows(summary, tasks), summary[summary.task == MACRO_TASK]])
    rows = rows.assign(type=rows.method.map(get_encoder_types(study))).dropna(subset="type")
    if not (rows.type == "ours").any():
        return None

    keys = [*PROTOCOL_COLUMNS, "type", "method", "level"]
    if "pretrained_on" in rows:
        keys.append("pretrained_on")
    scores = rows.pivot(index=keys, columns="metric", values="mean").reset_index()

    primary_metrics = {name: task.primary_metric for name, task in tasks.items()}
    primary_metrics[MACRO_TASK] = max(tasks.values(), key=is_segmentation).primary_metric
    metric_names = [primary_metrics[name].name for name in scores.task]
    values = [row.get(name) for row, name in zip(scores.to_dict("records"), metric_names, strict=True)]
    scores = scores.assign(metric=metric_names, score=values).dropna(subset="score")
    scores["signed_score"] = scores.score * [primary_metrics[name].direction for name in scores.task]
    return scores.sort_values("signed_score", ascending=False, kind="stable")


def build_baselines_table(scores: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Build baselines.tsv: for each protocol, the best of ours, and each other encoder at one level.

    An external encoder is at its native level if it was scored there. Any other encoder is at its best level.

    Parameters
    ----------
    scores
        The result of `select_encoder_scores`.
    study
        Defines the methods.

    Returns
    -------
    DataFrame
        Ordered by protocol and type. An external encoder that cannot serve a task has a `reason` in place of a score.
        `signed_score` is kept for `build_best_baselines_table`, and is not written.
    """
    native_levels = scores.method.map(lambda name: study.methods[name].get_report_columns().get("native_level"))
    is_native = scores.level == native_levels
    by_preference = pd.concat([scores[is_native], scores[~is_native]])
    competitors = by_preference.method.where(by_preference.type != "ours", "")  # all of ours compete for one row
    selected = by_preference[~by_preference.assign(method=competitors).duplicated([*PROTOCOL_COLUMNS, "method"])]

    encoder_types = get_encoder_types(study)
    unsupported = []
    for task_name in study.tasks:
        for name in study.list_unsupported_methods(task_name):
            if encoder_types.get(name) == "external":
                reason = "it gives no dense features: see `dense`"
                unsupported.append({"task": task_name, "type": "external", "method": name, "reason": reason})

    table = pd.concat([selected, pd.DataFrame(unsupported)]).astype({"type": pd.CategoricalDtype(ENCODER_TYPES)})
    return table.sort_values([*PROTOCOL_COLUMNS, "type", "method"], na_position="first").astype({"type": str})


def build_best_baselines_table(baselines: pd.DataFrame) -> pd.DataFrame:
    """Build best_baselines.tsv: for each protocol, the best encoder of each type.

    Parameters
    ----------
    baselines
        The result of `build_baselines_table`.

    Returns
    -------
    DataFrame
        A row for each protocol. A network trained from scratch has no probe, so it appears in each of its task's rows.
    """
    ranked = baselines.dropna(subset="score").sort_values("signed_score", ascending=False, kind="stable")
    rows = []
    for _, encoders in ranked[ranked.probe != HEAD_PROBE].groupby(PROTOCOL_COLUMNS, dropna=False):
        from_scratch = ranked[(ranked.task == encoders.task.iloc[0]) & (ranked.type == "scratch")]
        row = encoders.iloc[0][[*PROTOCOL_COLUMNS, "metric"]].to_dict()
        row |= encoders.filter(["pretrained_on"]).max().to_dict()
        for best in pd.concat([encoders, from_scratch]).drop_duplicates("type").itertuples():
            row |= {best.type: best.score, f"{best.type}_method": best.method, f"{best.type}_level": best.level}
        rows.append(row)
    return pd.DataFrame(rows)


def build_level_gains_table(scores: pd.DataFrame, comparisons: pd.DataFrame, level_costs: LevelCosts) -> pd.DataFrame:
    """Build level_gains.tsv: what the best level gains over the baseline level, for each of our encoders.

    Parameters
    ----------
    scores
        The result of `select_encoder_scores`. Of the few-shot protocols, only that with the most shots is taken.
    comparisons
        The rows of comparisons.tsv.
    level_costs
        Seconds per scan of each level.

    Returns
    -------
    DataFrame
        A row for each protocol and objective, and for `EITHER_OBJECTIVE`. Where the paper's test ran, the row has that
        test in its finest unit, with `q` corrected over these rows alone.
    """
    gains = pd.DataFrame(_compute_level_gains(scores[scores.type == "ours"], level_costs))
    if gains.empty or comparisons.empty:
        return gains

    keys = [*PROTOCOL_COLUMNS, "method", "level"]
    tests = comparisons[comparisons.unit != "subject"]
    tests = tests.sort_values("unit", key=lambda units: units == "fold", kind="stable")  # the coarsest unit comes last
    tests = tests.reindex(columns=[*keys, "unit", "gain", "ci_low", "ci_high", "p"]).astype({"shots": float})
    table = gains.astype({"shots": float}).merge(tests.drop_duplicates(keys), how="left", on=keys)
    table.loc[table.p.notna(), "q"] = false_discovery_control(table.p.dropna())
    return table


def correct_table_a12_separately(comparisons: pd.DataFrame, level_gains: pd.DataFrame) -> pd.DataFrame:
    """Make the comparisons of table A12 a family of their own, so that both tables give them the paper's `q`.

    A *family* is a set of comparisons whose p-values are corrected together for the false discovery rate, giving `q`.

    Parameters
    ----------
    comparisons
        The rows of comparisons.tsv.
    level_gains
        The rows of level_gains.tsv. Those with a `p` are table A12's: 24 in the paper's study.

    Returns
    -------
    DataFrame
        `comparisons`, with `family` changed for those rows, and `q` corrected within each family.
    """
    if "p" not in level_gains:
        return comparisons
    keys = [*PROTOCOL_COLUMNS, "method", "level", "unit"]
    comparison_keys = comparisons.reindex(columns=keys).astype({"shots": float})
    matches = comparison_keys.merge(level_gains.dropna(subset="p")[keys], how="left", indicator=True)
    table = comparisons.reset_index(drop=True)
    table.loc[matches["_merge"] == "both", "family"] = "table A12"
    return table.assign(q=table.groupby("family").p.transform(false_discovery_control))


def _compute_level_gains(scores: pd.DataFrame, level_costs: LevelCosts) -> Iterator[TableRow]:
    """Yield the best level against the baseline level, for each protocol and method in `scores` (best first).

    A method with one level is skipped, and so is a few-shot protocol that does not have its task's most shots. The rows
    of all methods are also compared together, under the name `EITHER_OBJECTIVE`.
    """
    has_most_shots = scores.shots == scores.groupby("task").shots.transform("max")
    scores = scores[scores.shots.isna() | has_most_shots]
    scores = pd.concat([scores, scores.assign(method=EITHER_OBJECTIVE)])
    for _, rows in scores.groupby([*PROTOCOL_COLUMNS, "method"], dropna=False):
        if rows.level.nunique() < 2:
            continue
        baseline = rows[rows.level == select_baseline_level(set(rows.level), level_costs)].iloc[0]
        best = rows.iloc[0] if rows.signed_score.iloc[0] > baseline.signed_score else baseline
        gain = best.signed_score - baseline.signed_score
        has_costs = best.level in level_costs and baseline.level in level_costs
        key_columns = baseline.filter([*PROTOCOL_COLUMNS, "method", "metric", "pretrained_on"]).to_dict()
        yield key_columns | {
            "baseline": baseline.level,
            "baseline_score": baseline.score,
            "level": best.level,
            "score": best.score,
            "relative_gain": gain / abs(baseline.signed_score) if baseline.signed_score else None,
            "cost_ratio": level_costs[best.level] / level_costs[baseline.level] if has_costs else None,
        }
