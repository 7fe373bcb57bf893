"""Fitting each probe in each fold on stored features, and scoring a cohort with the fitted models.

A probe is an estimator on fixed features. A block is one method's feature matrix, and a probe reads one or several.
Copies are simulated scans of the training subjects, from which an invariant probe learns to ignore the scanner.
Nuisance blocks hold the table columns that the task's `adjust` and `harmonise` name, such as age and site. A fold's
model uses them to correct the other blocks.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from brainsweep.cohorts.plan import CONFOUND_PROBE, Case
from brainsweep.execution.job import logger
from brainsweep.execution.jobs.models import FitProbes
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.features import (
    EncodedBlock,
    ImageBlock,
    StoredBlock,
    TableBlock,
    read_block,
    read_nuisance_blocks,
)
from brainsweep.execution.readers.scores import Scores
from brainsweep.execution.stages.export import export_model
from brainsweep.inference.fold_model import BlockFitData, FoldModel
from brainsweep.tasks.capabilities import ScanLevelTask
from brainsweep.utils import paths, store
from brainsweep.utils.store import Arrays
from brainsweep.utils.timing import track_progress


class ProbeFitter:
    """The stored features of one probe job, from which it creates and fits each fold's models.

    Parameters
    ----------
    job
        The job that names the task, the method, the level and the scored cohort.

    Attributes
    ----------
    dataset : TaskDataset
        The scored cohort's cases.
    task : ScanLevelTask
        The task.
    blocks : dict
        The features of those cases, by method.
    infeasible : str or None
        The reason why one of the methods has no features, if its pretraining failed.

    Raises
    ------
    UserError
        If the cohort fails `TaskDataset.validate`.
    """

    def __init__(self, job: FitProbes) -> None:
        self.dataset = TaskDataset(job.plan, job.task, job.source)
        self.dataset.validate(job.level)
        assert isinstance(self.dataset.task, ScanLevelTask)  # any other task trains a network
        self.task = self.dataset.task
        self._blocks_by_probe = job.blocks_by_probe
        self._nuisance_blocks = read_nuisance_blocks(self.dataset)
        for nuisance_block in self._nuisance_blocks:
            if nuisance_block and nuisance_block.volume_block:
                self.dataset.drop_failed_simulations(nuisance_block.volume_block.scan_names)
        self.blocks = self._read_blocks(self.dataset)
        self.infeasible = next((block.infeasible for block in self.blocks.values() if block.infeasible), None)

        self._copies: TaskDataset | None = None
        self._copy_blocks: dict[str, ImageBlock] = {}
        if job.copies_cohort and not job.source:
            self._copies = TaskDataset(job.plan, job.task, job.copies_cohort)
            for name, block in self._read_blocks(self._copies).items():
                if not isinstance(block, TableBlock):
                    self._copy_blocks[name] = block

    def create_model(self, probe: str, fold: int) -> FoldModel:
        """Create the unfitted model of `probe` in `fold`."""
        blocks = [self.blocks[method] for method in self._list_methods(probe)]
        return FoldModel(self.task, blocks, self._nuisance_blocks, probe, fold, self.dataset.plan.study.seed)

    def get_fit_signature(self, probe: str, fold: int) -> object:
        """Return the labels and the feature keys that `probe` is fitted on in `fold`, for the model's cache key."""
        cases = self.dataset.get_training_cases(fold)
        methods = self._list_methods(probe)
        blocks = [self.blocks[method] for method in methods]
        blocks += [block for block in self._nuisance_blocks if block is not None]
        block_keys = [(block.has_common_scale, block.get_cache_keys(cases, fold)) for block in blocks]

        copy_cases = self._copies.get_training_cases(fold) if self._copies else []
        copy_keys = [
            self._copy_blocks[method].get_cache_keys(copy_cases, fold)
            for method in methods
            if method in self._copy_blocks
        ]
        return [self.dataset.get_label_signature(cases), block_keys, copy_keys]

    def load_fit_data(
        self, probe: str, fold: int, cases: Sequence[Case] | None = None
    ) -> tuple[list[BlockFitData], dict[str, Any]]:
        """Load what the fit of `probe` in `fold` needs, besides the training cases' features and targets.

        `cases` is a subset of the fold's training cases to fit on. By default, all of them.

        Returns
        -------
        fit_data : list of BlockFitData
            For each block: the features of the copies, and the mask of the features that a scan may lack.
        metadata : dict
            The keyword arguments of the estimator's `fit`. `copied_rows` gives each copy's original training case.
        """
        if cases is None:
            cases = self.dataset.get_training_cases(fold)
        copy_cases = []
        copied_rows = []
        if self._copies:
            row_indices = {case.scans[0]: index for index, case in enumerate(cases)}
            for case in self._copies.get_training_cases(fold):
                original_scan = self._copies.get_original_scan(case)
                if original_scan in row_indices:
                    copy_cases.append(case)
                    copied_rows.append(row_indices[original_scan])

        fit_data = []
        for method in self._list_methods(probe):
            copy_features = None
            if copy_cases and method in self._copy_blocks:
                copy_features = self._copy_blocks[method].get_features(copy_cases, fold)
            block = self.blocks[method]
            optional_mask = block.get_optional_mask(cases, fold) if isinstance(block, EncodedBlock) else None
            fit_data.append(BlockFitData(copy_features, optional_mask))
        return fit_data, self.dataset.get_fit_metadata(cases) | {"copied_rows": copied_rows}

    def fit_model(self, probe: str, fold: int) -> tuple[Arrays, dict[str, Any]]:
        """Fit `probe` on the training cases of `fold`, and return the model's arrays and an empty dict.

        The empty dict is the file's metadata, which `store.get_or_compute` requires of its callback.
        """
        cases = self.dataset.get_training_cases(fold)
        fit_data, fit_metadata = self.load_fit_data(probe, fold)
        logger.info("made fold %d of %s from %d cases", fold, probe, len(cases))
        model = self.create_model(probe, fold)
        return model.fit(cases, self.dataset.get_targets(cases), fit_data, **fit_metadata), {}

    def _list_methods(self, probe: str) -> list[str]:
        """List the methods whose blocks `probe` reads."""
        return [block.method for block in self._blocks_by_probe[probe]]

    def _read_blocks(self, dataset: TaskDataset) -> dict[str, StoredBlock]:
        """Open every block that any probe reads, by method.

        This modifies a simulated `dataset`: it removes each case whose features are missing from a block.
        """
        all_blocks = max(self._blocks_by_probe.values(), key=len)  # the longest list contains the others
        blocks = {method: read_block(dataset, method, level) for method, level in all_blocks}
        for block in blocks.values():
            if not isinstance(block, TableBlock):
                dataset.drop_failed_simulations(block.scan_names)
        return blocks


def fit_probes(job: FitProbes) -> None:
    """Fit each probe in each fold, write the scores of the held-out cases, and export the models.

    A stored model is reused if its cache key, a digest of the settings, labels and features, is unchanged. A fold
    without test cases is skipped. If the method is infeasible, the scores and the exported models give only the reason.

    If `job.source` names an external or a simulated cohort, nothing is fitted or exported. The models that the job for
    the training cohort stored are applied to that cohort, and its scores are written.
    """
    fitter = ProbeFitter(job)
    dataset = fitter.dataset
    precisions = {method: block.precision for method, block in fitter.blocks.items()}
    scores = Scores(infeasible=fitter.infeasible, precisions=precisions)

    if not fitter.infeasible:
        folds = [fold for fold in dataset.folds if dataset.get_test_cases(fold)]
        for fold in track_progress(folds, len(folds), f"{job.task} {job.method} {job.level} probes", "fold"):
            if not job.source:
                _fit_fold(job, fitter, fold)
            _score_fold(job, fitter, fold, scores)
    scores.save(job.get_output_path())

    if not job.source:
        for probe in job.plan.list_probes(job.task, job.method):
            export_model(dataset, job.method, job.level, probe, scores)


def _fit_fold(job: FitProbes, fitter: ProbeFitter, fold: int) -> None:
    """Fit and store each probe's model of `fold`, unless a stored model has the same cache key."""
    for probe in job.blocks_by_probe:
        cache_key = job.compute_cache_key(probe, fitter.get_fit_signature(probe, fold))
        store.get_or_compute(_get_model_path(job, probe, fold), cache_key, partial(fitter.fit_model, probe, fold))


def _score_fold(job: FitProbes, fitter: ProbeFitter, fold: int, scores: Scores) -> None:
    """Apply each probe's stored model of `fold`, and add its outputs, metrics and distances to `scores`.

    The predicted cases are the fold's test cases, followed by its held-out cases outside the task's `train_on`. Only
    the test cases enter the metrics and the distances from the training cases.
    """
    dataset = fitter.dataset
    test_case_count = len(dataset.get_test_cases(fold))
    for probe in job.blocks_by_probe:
        model_arrays = store.load_arrays(store.require_cached(_get_model_path(job, probe, fold), "probe"))
        model = fitter.create_model(probe, fold).load_arrays(model_arrays)
        prediction = model.predict(dataset.get_predicted_cases(fold))
        scores.add_fold(dataset, probe, fold, prediction.outputs, model_arrays)
        scores.distances.setdefault(probe, []).append(prediction.distances[:, :test_case_count])


def _get_model_path(job: FitProbes, probe: str, fold: int) -> Path:
    """Return the file that stores the fitted `probe` of `fold`.

    The folds of the first cross-validation repeat are stored in the model's directory, which `predict` reads. Later
    repeats and `CONFOUND_PROBE` are only scored, so they are stored in the work directory.
    """
    is_exported = probe != CONFOUND_PROBE and fold in job.plan.get_test_folds(job.task, include_repeats=False)
    get_path = paths.get_fold_model_path if is_exported else paths.get_unexported_model_path
    return get_path(job.task, job.method, job.level, probe, fold)
