"""Build predictions.tsv in blocks of one model and fold, because a large study has millions of rows.

A *variant* is one of a probe's several models in a fold, such as one draw of a few-shot probe. A *gap* is a
prediction minus its target, in a task that is fitted on controls.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from typing import Any, NamedTuple

from brainsweep.analysis.gaps import compute_fold_gaps
from brainsweep.analysis.inputs import Configuration, Fold, TaskCohort, TaskResults
from brainsweep.utils.files import FormattedCells, format_tsv_cells

LEADING_COLUMNS = ("task", "cohort", "method", "level", "probe", "fold", "subject", "truth", "prediction")

Block = dict[str, Any]  # column → a `FormattedCells` with one cell per row, or one value for all rows


class PredictionsTable(NamedTuple):
    """The column names of predictions.tsv, and its rows as blocks that are computed when they are consumed."""

    columns: list[str]
    blocks: Iterator[Block]


def build_predictions_table(task_results: Sequence[TaskResults]) -> PredictionsTable:
    """Build predictions.tsv: every model's prediction of every case.

    Parameters
    ----------
    task_results
        The results of each task.

    Returns
    -------
    PredictionsTable
        The arguments of `write_tsv_blocks`.
    """
    format_case_columns = cache(_format_case_columns)  # the same for every model of a cohort and fold

    def iterate_blocks(configuration: Configuration, held_out: Configuration) -> Iterator[Block]:
        """Yield a block for each fold and variant of one configuration."""
        cohort = configuration.cohort
        for fold in cohort.folds:
            for variant_columns, prediction_columns in _format_output_columns(configuration, held_out, fold):
                key_columns = configuration.key_columns | fold.key_columns | variant_columns
                yield key_columns | format_case_columns(cohort, fold) | prediction_columns

    pairs = [pair for results in task_results for pair in _pair_with_cross_validation(results)]
    columns = list(LEADING_COLUMNS)
    for pair in pairs:
        first_block = next(iterate_blocks(*pair), {})  # a configuration's blocks all have the same columns
        columns += first_block.keys()
    if any(_has_sessions(cohort.cohort) for results in task_results for cohort in results.all_cohorts):
        columns.append("session")
    blocks = chain.from_iterable(iterate_blocks(*pair) for pair in pairs)
    return PredictionsTable(list(dict.fromkeys(columns)), blocks)


def _pair_with_cross_validation(task_results: TaskResults) -> Iterator[tuple[Configuration, Configuration]]:
    """Yield each cohort's configurations, each with its counterpart of cross-validated training-cohort predictions."""
    for cohort_results in task_results.all_cohorts:
        for result, held_out_result in zip(cohort_results.results, task_results.held_out.results, strict=True):
            for probe in result.outputs:
                yield Configuration(result, probe), Configuration(held_out_result, probe)


def _has_sessions(cohort: TaskCohort) -> bool:
    """Return whether any of the cohort's cases names its session."""
    return any(case.session for case in (*cohort.cases, *cohort.unscored_cases))


def _format_case_columns(cohort: TaskCohort, fold: Fold) -> dict[str, FormattedCells]:
    """Format the columns that describe the cases that `fold` predicts."""
    cases = fold.predicted_cases
    columns: dict[str, Sequence[Any]] = {"subject": [case.subject for case in cases]}
    columns |= cohort.task.get_truth_columns([case.truth for case in cases])
    if cohort.task.settings.controls:
        columns["group"] = [case.group for case in cases]
    if any(case.session for case in cases):
        columns["session"] = [case.session for case in cases]
    return {name: format_tsv_cells(values) for name, values in columns.items()}


def _format_output_columns(
    configuration: Configuration, held_out: Configuration, fold: Fold
) -> Iterator[tuple[dict[str, int], dict[str, FormattedCells]]]:
    """Yield, for each variant on `fold`, the columns that name the variant and those that hold its predictions.

    `held_out` has the cross-validated predictions that the gaps' age bias is estimated from.
    """
    task = configuration.cohort.task
    variant_gaps = compute_fold_gaps(configuration, held_out, fold) if task.settings.controls else repeat({})
    for variant, gap_columns in zip(configuration.get_variants(fold), variant_gaps, strict=False):
        columns = task.get_output_columns(variant.predicted_outputs, variant.threshold) | gap_columns
        if "prediction" not in columns:  # a segmentation: the path of the mask of each test case
            columns["prediction"] = [str(configuration.result.mask_paths[case.scans[0]]) for case in fold.test_cases]
        yield variant.variant_columns, {name: format_tsv_cells(values) for name, values in columns.items()}
