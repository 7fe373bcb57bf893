"""Training one fold's network on the labels, and scoring a cohort with the folds' trained networks."""

import shutil

import torch

from brainsweep.execution.job import logger
from brainsweep.execution.jobs.models import AssessNetwork, TrainNetwork
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.execution.readers.dataset import TaskDataset
from brainsweep.execution.readers.manifests import read_volume_keys
from brainsweep.execution.readers.scores import Scores
from brainsweep.execution.stages.export import export_model
from brainsweep.execution.stages.learners import create_learner
from brainsweep.methods.artefacts import Artefacts
from brainsweep.training import supervised
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.files import link_or_copy, read_json, write_json
from brainsweep.utils.hashing import compute_array_key, derive_seed


def train_network(job: TrainNetwork) -> None:
    """Train one fold's network unless the stored one is current, and write its metadata to the manifest.

    Training resumes from a checkpoint if there is one. If the method's pretraining was infeasible, the manifest gives
    only the reason.
    """
    dataset = TaskDataset(job.plan, job.task)
    dataset.validate(job.input_level)
    manifest_path = job.get_output_path()
    artefacts = read_artefacts(job.plan, job.training_cohort, job.method, job.level)
    if artefacts.infeasible:
        write_json(manifest_path, {"infeasible": artefacts.infeasible})
        return

    learner = create_learner(job, dataset, artefacts, job.fold, dataset.get_training_cases(job.fold))
    fit_key = _compute_fit_key(artefacts, job.fold)
    cache_key = job.compute_cache_key(artefacts.revision, fit_key, learner.get_training_signature())
    checkpoint_path = paths.get_training_state_path(manifest_path)

    def compute_weights() -> tuple[store.Arrays, dict[str, object]]:
        """Train the network, and return its trained arrays and the metadata of the training."""
        seed = derive_seed(job.study.seed, job.fold) % 2**63
        torch.manual_seed(seed)  # before the objective is created, since that initialises the weights
        result = supervised.train_network(learner.create_objective(), seed, checkpoint_path, cache_key)
        logger.info("made fold %d from %d cases", job.fold, len(learner.cases))
        return result.arrays, result.metadata | hardware.describe_hardware() | {"precision": artefacts.precision}

    network_path = store.get_or_compute(paths.get_network_path(manifest_path), cache_key, compute_weights)
    write_json(manifest_path, store.read_metadata(network_path))
    checkpoint_path.unlink(missing_ok=True)


def assess_network(job: AssessNetwork) -> None:
    """Score a cohort with each fold's trained network, write the scores, and export the model.

    If `job.source` names an external or a simulated cohort, that one is scored and nothing is exported. The cohort's
    earlier predicted masks are deleted first. If any fold is infeasible, the scores give only the reason.
    """
    dataset = TaskDataset(job.plan, job.task, job.source)
    dataset.validate(job.input_level)
    if dataset.is_simulated:
        batches = job.plan.cohorts[dataset.source].batches
        dataset.drop_failed_simulations(read_volume_keys(job.plan, dataset.source, job.level, batches))

    # An earlier run's masks of subjects who have since left the test set would be mistaken for this run's.
    shutil.rmtree(paths.get_masks_directory(job.task, job.method, job.level) / dataset.source, ignore_errors=True)

    (probe,) = job.plan.list_probes(job.task, job.method)
    infeasible = _read_infeasible_reason(job)
    scores = Scores(infeasible=infeasible) if infeasible else _score_folds(job, dataset, probe)
    scores.save(job.get_output_path())
    if job.source is None:
        export_model(dataset, job.method, job.level, probe, scores)


def _compute_fit_key(artefacts: Artefacts, fold: int) -> str | None:
    """Compute a digest of the fit or the 3D encoder that a fold's network starts from, if the method has one."""
    fit_path = artefacts.fits.get(artefacts.method.get_fold_key(fold))
    if fit_path is None:
        return None
    return compute_array_key(*store.load_arrays(fit_path).values())


def _read_infeasible_reason(job: AssessNetwork) -> str | None:
    """Return the reason why the first fold without a trained network has none, or None if every fold has one."""
    for training_job in job.list_training_jobs():
        reason = read_json(training_job.get_output_path())["infeasible"]
        if reason:
            return reason
    return None


def _score_folds(job: AssessNetwork, dataset: TaskDataset, probe: str) -> Scores:
    """Apply each fold's network to the cases that it predicts, and return the scores. Skip a fold without test cases.

    Unless `job.source` is set, also link the networks of the first repeat into the model's directory.
    """
    artefacts = read_artefacts(job.plan, job.training_cohort, job.method, job.level)
    scores = Scores()
    total_seconds = 0.0
    scan_count = 0
    for training_job in job.list_training_jobs():
        fold = training_job.fold
        if not dataset.get_test_cases(fold):
            continue
        network_path = store.require_cached(paths.get_network_path(training_job.get_output_path()), "train")
        trained_arrays = store.load_arrays(network_path)
        precision = store.read_metadata(network_path)["precision"]
        scores.precisions[job.method] = precision

        cases = dataset.get_predicted_cases(fold)
        learner = create_learner(job, dataset, artefacts.with_precision(precision), fold, cases)
        prediction = learner.predict(trained_arrays)
        scores.add_fold(dataset, probe, fold, prediction.outputs, trained_arrays)
        total_seconds += prediction.seconds
        scan_count += len(cases) * len(learner.modalities)

        if job.source is None and fold in dataset.saved_folds:
            link_or_copy(network_path, paths.get_fold_model_path(job.task, job.method, job.level, probe, fold))

    if scan_count > 0:
        scores.seconds = total_seconds / scan_count
    return scores
