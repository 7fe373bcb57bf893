"""Reading a method's artefacts: the weights and fits that it has before it sees any label."""

from pathlib import Path

from brainsweep.cohorts.plan import Plan
from brainsweep.config.methods.base import FitMode
from brainsweep.execution.jobs.fitting import get_fit_jobs
from brainsweep.methods.artefacts import Artefacts
from brainsweep.utils import paths, store
from brainsweep.utils.files import read_json

# The rule that a user must rerun if a stored fit is missing.
FIT_RULES = {
    FitMode.FIT_PER_FOLD: "fit",
    FitMode.FIT_ON_CORPUS: "fit_corpus",
    FitMode.PRETRAIN_ON_CORPUS: "pretrain",
    FitMode.PRETRAIN_PER_FOLD: "pretrain_fold",
    FitMode.IMPORTED: "import_encoder",
}


def get_fit_manifests(plan: Plan, cohort: str, method: str, level: str) -> dict[str, Path]:
    """Return the paths of the manifests of a method's fits or 3D encoders.

    Parameters
    ----------
    plan
        The run's plan.
    cohort
        The cross-validated cohort.
    method, level
        The method, and the level of the volumes that it encodes.

    Returns
    -------
    dict
        The path for each fold key: one per fold, or one that all folds share.
    """
    fit_jobs = get_fit_jobs(plan, cohort, method, level)
    return {fold_key: job.get_output_path() for fold_key, job in fit_jobs.items()}


def read_artefacts(plan: Plan, cohort: str, method: str, level: str, folds: range | None = None) -> Artefacts:
    """Collect the weights and fits that a method's preparation jobs stored.

    Parameters
    ----------
    plan, cohort, method, level
        As for `get_fit_manifests`.
    folds
        The folds whose fits are needed. By default, all.

    Returns
    -------
    Artefacts
        If the pretraining of any fold failed to converge, it has no fits, and `infeasible` gives the reason.

    Raises
    ------
    UserError
        If a stored fit was deleted or truncated.
    """
    study = plan.study
    settings = study.methods[method]
    artefacts = Artefacts(method=settings, preprocessing=study.preprocessing, encoder=study.encoder)
    if settings.uses_2d_encoder:
        weights_manifest = read_json(paths.WEIGHTS_PATH)
        artefacts.weights = Path(weights_manifest["folder"])
        artefacts.revision = weights_manifest["revision"]

    manifest_paths = get_fit_manifests(plan, cohort, method, level)
    for manifest_path in manifest_paths.values():
        manifest = read_json(manifest_path)
        if manifest.get("status") == "infeasible":
            artefacts.infeasible = f"at step {manifest['step']} of {manifest['steps']}, {manifest['evidence']}"
            return artefacts

    if folds:
        fold_keys = [settings.get_fold_key(fold) for fold in folds]
        manifest_paths = {fold_key: manifest_paths[fold_key] for fold_key in fold_keys if fold_key in manifest_paths}
    get_fit_path = paths.get_reduction_path if settings.fit_mode.is_reduction else paths.get_encoder_path
    artefacts.fits = {
        fold_key: store.require_cached(get_fit_path(manifest_path), FIT_RULES[settings.fit_mode])
        for fold_key, manifest_path in manifest_paths.items()
    }
    return artefacts
