"""Load the stored scores, features' metadata and training records into the types that `brainsweep.analysis` takes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from brainsweep.analysis.inputs import (
    CaseAttributes,
    CohortResults,
    Fold,
    MethodResult,
    ModelOutputs,
    SavedModelInputs,
    SimulatedOutputs,
    TableRow,
    TaskCohort,
    TaskResults,
    list_first_visits,
    list_scored_cases_by_fold,
)
from brainsweep.analysis.metrics import is_segmentation
from brainsweep.analysis.participants import find_unharmonised_cases
from brainsweep.analysis.training_runs import PretrainingHistory, PretrainingRun, TrainingRun
from brainsweep.cohorts.plan import HARMONISE_METHOD, Case, Plan
from brainsweep.config.methods.external import CustomEncoderSettings
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.encoding import list_encoding_jobs
from brainsweep.execution.jobs.fitting import ImportEncoder, PretrainEncoder
from brainsweep.execution.jobs.models import list_permutation_jobs
from brainsweep.execution.jobs.reports import create_scoring_job
from brainsweep.execution.readers.artefacts import get_fit_manifests
from brainsweep.execution.readers.columns import read_clustering, read_columns
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.features import TableBlock
from brainsweep.execution.readers.scores import Scores, iterate_variants
from brainsweep.inference.description import read_description
from brainsweep.methods.artefacts import Artefacts
from brainsweep.utils import paths, store
from brainsweep.utils.files import read_json


def load_task_results(plan: Plan) -> list[TaskResults]:
    """Load every task's cases and scores, in each of its cohorts."""
    task_results = []
    for task_name, task_plan in plan.tasks.items():
        task = plan.get_task(task_name)
        cohorts = {name: _load_cohort_results(TaskDataset(plan, task_name, name)) for name in task_plan.cohorts}
        held_out = cohorts.pop(task.settings.cohort)
        permutation_scores = _load_permutation_scores(plan, task_name)
        task_results.append(TaskResults(task_name, task, held_out, list(cohorts.values()), permutation_scores))
    return task_results


def load_feature_metadata(plan: Plan) -> pd.DataFrame:
    """Load the metadata of every stored feature vector, with a row for each scan, method, level and fold key."""
    rows = []
    for encoding in plan.encodings:
        for job in list_encoding_jobs(plan, *encoding):
            key_columns = {"method": job.method, "level": job.level}
            for metadata_by_fold_key in read_json(job.get_output_path())["rows"].values():
                rows += [metadata | key_columns for metadata in metadata_by_fold_key.values()]
    return pd.DataFrame(rows)


def load_pretraining_runs(plan: Plan) -> list[PretrainingRun]:
    """Load the manifest and the history of each pretrained or imported encoder.

    An encoder that was imported from a checkpoint has no `history`. A method with `epochs: 0` is skipped.
    """
    runs = []
    for job in JobGraph(plan).list_jobs():
        if not isinstance(job, PretrainEncoder | ImportEncoder):
            continue
        settings = plan.study.pretraining_methods.get(job.method)
        if settings is None or not settings.epochs:
            continue
        manifest_path = job.get_output_path()
        manifest = read_json(manifest_path)
        history = None
        if manifest["status"] != "checkpoint":
            outcome_path = paths.get_training_outcome_path(manifest_path)
            arrays = store.load_arrays(store.require_cached(outcome_path, "pretrain pretrain_fold"))
            history = PretrainingHistory(arrays["losses"], arrays["spreads"], arrays.get("slices"))
        runs.append(PretrainingRun(job.wildcards, manifest, history))
    return runs


def load_training_runs(plan: Plan) -> list[TrainingRun]:
    """Load the record of each fold's network that was trained on the labels."""
    runs = []
    for task, method, level in plan.list_model_keys():
        if not plan.is_trained_on_labels(task, method):
            continue
        for fold in plan.get_test_folds(task):
            manifest = read_json(paths.get_training_manifest_path(task, method, level, fold))
            runs.append(TrainingRun({"task": task, "method": method, "level": level, "fold": fold}, manifest))
    return runs


def _load_cohort_results(dataset: TaskDataset) -> CohortResults:
    """Load one task's cases in one cohort, and every method's result on them."""
    cohort = _load_task_cohort(dataset)
    candidates = dataset.plan.list_candidates(dataset.task_name)
    return CohortResults(cohort, [_load_method_result(dataset, cohort, method, level) for method, level in candidates])


def _load_task_cohort(dataset: TaskDataset) -> TaskCohort:
    """Copy the dataset's cases and folds, and read the table's columns for them."""
    folds = [_build_fold(dataset, index) for index in dataset.folds]
    scored_cases = [case for _, case in list_scored_cases_by_fold(folds, is_external=dataset.is_external)]
    visit_attributes = None
    if dataset.task.settings.controls:
        visit_attributes = _read_case_attributes(dataset, [*dataset.cases, *dataset.unscored_cases])
    return TaskCohort(
        task_name=dataset.task_name,
        task=dataset.task,
        name=dataset.source,
        is_external=dataset.is_external,
        cases=dataset.cases,
        unscored_cases=dataset.unscored_cases,
        folds=folds,
        split_groups=dataset.training_cohort_plan.groups,
        scored_attributes=_read_case_attributes(dataset, scored_cases),
        visit_attributes=visit_attributes,
        first_visit_columns=read_columns(dataset, list_first_visits(dataset.cases)),
        unharmonised_fold_counts=_count_unharmonised_folds(dataset),
    )


def _build_fold(dataset: TaskDataset, index: int) -> Fold:
    """Build the `Fold` for the dataset's fold `index`, with its cases and its baseline output."""
    fold_columns = dataset.get_fold_columns(index)
    return Fold(
        index=index,
        cv_repeat=fold_columns["cv_repeat"],
        index_in_repeat=fold_columns["fold"],
        training_case_count=len(dataset.get_training_cases(index)),
        test_cases=dataset.get_test_cases(index),
        predicted_cases=dataset.get_predicted_cases(index),
        baseline_output=dataset.get_baseline_output(index),
    )


def _read_case_attributes(dataset: TaskDataset, cases: Sequence[Case]) -> CaseAttributes:
    """Read the columns, sites and clusters of `cases`."""
    clustering = read_clustering(dataset, cases)
    return CaseAttributes(read_columns(dataset, cases), clustering.site_columns, clustering.sites, clustering.clusters)


def _count_unharmonised_folds(dataset: TaskDataset) -> Counter[str]:
    """Count, by each case's first scan, the folds whose model predicted the case without harmonising it."""
    counts = Counter[str]()
    if not dataset.task.settings.harmonise:
        return counts
    training_block = TableBlock(TaskDataset(dataset.plan, dataset.task_name), HARMONISE_METHOD)
    predicted_block = TableBlock(dataset, HARMONISE_METHOD)
    for fold in dataset.folds:
        cases = dataset.get_predicted_cases(fold)
        training_sites = training_block.get_features(list_first_visits(dataset.get_training_cases(fold)), fold)
        indices = find_unharmonised_cases(training_sites, predicted_block.get_features(cases, fold))
        counts.update(cases[index].scans[0] for index in indices)
    return counts


def _load_method_result(dataset: TaskDataset, cohort: TaskCohort, method: str, level: str) -> MethodResult:
    """Load the stored scores of one method and level."""
    plan = dataset.plan
    task_name = dataset.task_name
    source = dataset.source if dataset.is_external else None
    scores = Scores.load(create_scoring_job(plan, task_name, method, level, source).get_output_path())
    for fold, scans in scores.scans.items():
        assert scans == [case.scans[0] for case in dataset.get_test_cases(fold)], "the stored scores are of other cases"

    outputs = {}
    for probe, arrays_by_fold in scores.arrays.items():
        outputs[probe] = {fold: _split_variants(arrays) for fold, arrays in arrays_by_fold.items()}

    mask_paths = {}
    if is_segmentation(dataset.task):
        for scans in scores.scans.values():
            for scan in scans:
                mask_paths[scan] = paths.get_predicted_mask_path(task_name, method, level, dataset.source, scan)

    return MethodResult(
        cohort=cohort,
        method=method,
        level=level,
        extra_columns=_read_extra_columns(dataset, method, level),
        outputs=outputs,
        simulated_outputs=None if dataset.is_external else _load_simulated_outputs(plan, task_name, method, level),
        metrics=scores.metrics,
        infeasible_reason=scores.infeasible,
        network_seconds=scores.seconds,
        mask_paths=mask_paths,
        model_inputs={} if dataset.is_external else _load_model_inputs(plan, task_name, method, level),
    )


def _load_model_inputs(plan: Plan, task_name: str, method: str, level: str) -> dict[str, SavedModelInputs]:
    """Read from each probe's model.json what its saved model needs."""
    inputs_by_probe = {}
    for probe in plan.list_probes(task_name, method):
        description = read_description(paths.get_model_description_path(task_name, method, level, probe).parent)
        method_settings = [block.method for block in description.blocks if isinstance(block, Artefacts)]
        inputs_by_probe[probe] = SavedModelInputs(
            modalities=description.inputs,
            columns=list(dict.fromkeys(variable.column for variable in description.get_input_variables())),
            writes_masks=description.decoder is not None,
            calls_user_code=any(isinstance(settings, CustomEncoderSettings) for settings in method_settings),
        )
    return inputs_by_probe


def _split_variants(arrays: store.Arrays) -> list[ModelOutputs]:
    """Split one probe's stored arrays for one fold into the outputs of each variant."""
    variant_pairs = zip(iterate_variants(arrays), iterate_variants(arrays, include_unscored=True), strict=True)
    return [
        ModelOutputs(tested.outputs, predicted.outputs, tested.threshold, tested.columns)
        for tested, predicted in variant_pairs
    ]


def _load_simulated_outputs(
    plan: Plan, task_name: str, method: str, level: str
) -> dict[str, dict[int, SimulatedOutputs]] | None:
    """Load each probe's outputs on the simulated scanners, by fold. None if the method was not tested on any."""
    trials_cohort = plan.get_trials_cohort(task_name, method)
    if trials_cohort is None:
        return None
    scores = Scores.load(create_scoring_job(plan, task_name, method, level, trials_cohort).get_output_path())
    outputs: dict[str, dict[int, SimulatedOutputs]] = {probe: {} for probe in scores.arrays}
    for fold, scan_names in scores.scans.items():
        copies = [plan.cohorts[trials_cohort].scans[name] for name in scan_names]
        changes = [copy.scanner.change for copy in copies if copy.scanner]
        original_scans = [copy.original_scan for copy in copies]
        for probe, arrays_by_fold in scores.arrays.items():
            outputs[probe][fold] = SimulatedOutputs(arrays_by_fold[fold]["outputs"][0], changes, original_scans)
    return outputs


def _read_extra_columns(dataset: TaskDataset, method: str, level: str) -> TableRow:
    """Return `pretrained_on`, and the columns that the method's settings add to the report's tables.

    `pretrained_on` is the number of the cohort's scans that pretraining saw: the maximum over the method's blocks and
    fits. It is omitted if it is zero.
    """
    plan = dataset.plan
    study = plan.study
    overlap_count = 0
    for block in plan.list_feature_blocks(method, level):
        if block.method not in study.pretraining_methods and not study.methods[block.method].corpora:
            continue
        for manifest_path in get_fit_manifests(plan, dataset.training_cohort, block.method, block.level).values():
            overlap = read_json(manifest_path).get("overlap", {}).get(dataset.source, {})
            overlap_count = max(overlap_count, overlap.get("seen", 0))

    columns: TableRow = {"pretrained_on": overlap_count} if overlap_count else {}
    return columns | study.methods[method].get_report_columns()


def _load_permutation_scores(plan: Plan, task_name: str) -> list[np.ndarray]:
    """Load each configuration's scores on the true and the permuted labels."""
    scores: list[np.ndarray] = []
    for job in list_permutation_jobs(plan, task_name):
        scores += store.load_arrays(job.get_output_path()).values()
    return scores
