"""Resolve a study and its tables into a plan.

Nothing is written until `PlanningResult.save` is called, so a dry run leaves no files.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from brainsweep.cohorts.cases import plan_task
from brainsweep.cohorts.column_types import list_cohort_tasks
from brainsweep.cohorts.columns import read_descriptive_columns
from brainsweep.cohorts.feature_tables import RowOwners
from brainsweep.cohorts.fold_assignments import FoldAssignments
from brainsweep.cohorts.listing import CohortListing, build_listing, is_used_for_pretraining
from brainsweep.cohorts.plan import CohortPlan, Plan
from brainsweep.cohorts.pretraining import (
    draw_corpus_samples,
    find_checkpoint_levels,
    select_used_scans,
    validate_corpus,
)
from brainsweep.cohorts.regions import add_segmented_level
from brainsweep.cohorts.scans import compute_path_signature
from brainsweep.cohorts.simulated import add_simulated_cohorts
from brainsweep.cohorts.sites import find_cohort_site_columns
from brainsweep.cohorts.splits import split_cohort
from brainsweep.cohorts.table_features import TableFeatureReader, get_nuisance_columns
from brainsweep.config.base import NATIVE_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.methods.external import ExternalSettings
from brainsweep.config.methods.vit import PretrainingSettings
from brainsweep.config.regions import SEGMENTATION_VERSION, WEIGHTS_SHA256
from brainsweep.config.study import Study
from brainsweep.preprocess.regions.weights import find_weights
from brainsweep.tables.cells import normalise_column_name
from brainsweep.utils import paths
from brainsweep.utils.errors import ErrorCollector, UserError
from brainsweep.utils.files import write_text
from brainsweep.utils.hashing import compute_digest, compute_file_signature
from brainsweep.utils.text import format_suggestion


@dataclass(frozen=True)
class PlanningResult:
    """A plan that has not been saved yet, with the files that accompany it.

    Attributes
    ----------
    plan
        The resolved study.
    fold_assignments
        The folds and batches of each cohort, which persist between runs.
    table_files
        The parts of the user's tables that only a few jobs need, as JSON text by output path.
    cohort_messages
        The messages that `brainsweep check` prints about each cohort.
    """

    plan: Plan
    fold_assignments: dict[str, FoldAssignments] = field(default_factory=dict)
    table_files: dict[Path, str] = field(default_factory=dict)
    cohort_messages: dict[str, list[str]] = field(default_factory=dict)

    def save(self) -> None:
        """Write the fold assignments, the table files and the plan under results/."""
        for cohort_name, assignments in self.fold_assignments.items():
            assignments.save(cohort_name, self.plan.cohorts[cohort_name].folds)
        for path, text in self.table_files.items():
            write_text(path, text)
        write_text(paths.PLAN_PATH, self.plan.model_dump_json())


def resolve_study(study: Study) -> PlanningResult:
    """Resolve a study into a plan. Paths are relative to the working directory, and no file is written.

    Parameters
    ----------
    study
        The validated settings.

    Returns
    -------
    PlanningResult
        The complete plan.

    Raises
    ------
    UserError
        If the study cannot run. The message lists every error that was found.
    """
    errors = ErrorCollector()
    result = resolve_partial_study(study, errors)
    errors.raise_collected()
    return result


def resolve_partial_study(study: Study, errors: ErrorCollector) -> PlanningResult:
    """Resolve as much of a study as possible, so that all of its errors can be reported together.

    Parameters
    ----------
    study
        The validated settings.
    errors
        Collects the errors.

    Returns
    -------
    PlanningResult
        A plan that may lack the cohorts, tasks and methods that have errors. It must not be run unless `errors` is
        empty.
    """
    plan = Plan(study=study, cohorts={}, tasks={}, method_levels={}, signatures={})
    result = PlanningResult(plan)
    cohort_names = _list_used_cohorts(study)
    listings: dict[str, CohortListing] = {}
    for cohort_name in cohort_names:
        with errors.collect():
            listings[cohort_name] = build_listing(study, cohort_name, errors)
    for task_name, task in study.tasks.items():
        if {task.cohort, *task.external} <= listings.keys():
            with errors.collect():
                plan.tasks[task_name] = plan_task(study, task_name, listings)

    plan.corpus_samples = draw_corpus_samples(study, {name: listing.scans for name, listing in listings.items()})
    for cohort_name, listing in listings.items():
        _add_cohort(result, cohort_name, listing, errors)
    _add_descriptive_columns(result, listings, errors)
    _add_table_features(result, listings, errors)
    with errors.collect():
        plan.signatures |= _compute_asset_signatures(study)
    _add_method_levels(plan, errors, has_all_cohorts=len(listings) == len(cohort_names))
    add_segmented_level(plan, errors)
    for cohort_name in listings:
        add_simulated_cohorts(plan, cohort_name)
    return result


def _list_used_cohorts(study: Study) -> list[str]:
    """List the cohorts to plan. A cohort that is only a member of a pool is preprocessed as part of that pool."""
    members = {member for cohort in study.cohorts.values() for member in cohort.pool}
    directly_used = {*study.evaluated_cohorts, *study.corpus_cohorts}
    return [name for name in study.cohorts if name not in members or name in directly_used]


def _add_cohort(result: PlanningResult, cohort_name: str, listing: CohortListing, errors: ErrorCollector) -> None:
    """Add one cohort to `result`: its plan, its messages and its fold assignments.

    Folds are assigned only if a task trains on the cohort. An error in the folds is added to `errors`, and the cohort
    stays in the plan.
    """
    plan = result.plan
    study = plan.study
    used_scans = select_used_scans(study, cohort_name, listing.scans, plan.corpus_samples)
    scans = {scan.name: scan for scan in used_scans}
    subjects = {scan.subject for scan in used_scans}
    unsampled_scans = [scan for scan in listing.scans if scan.name not in scans]
    cohort = CohortPlan(
        scans=scans,
        folds={},
        levels=_list_cohort_levels(study, cohort_name),
        exclusions=listing.exclusions,
        excluded_subjects=listing.excluded_subjects,
        column_types=listing.column_types if cohort_name in study.evaluated_cohorts else {},
        unsampled_count=len(unsampled_scans),
        unsampled_scans={scan.name: scan for scan in unsampled_scans if scan.subject in subjects},
    )
    plan.cohorts[cohort_name] = cohort
    result.cohort_messages[cohort_name] = listing.messages  # not a copy: `split_cohort` appends to it

    task_plans = {name: task_plan for name, task_plan in plan.tasks.items() if study.tasks[name].cohort == cohort_name}
    with errors.collect():
        assignments = FoldAssignments.load(cohort_name)
        result.fold_assignments[cohort_name] = assignments
        if task_plans:
            split_cohort(study, cohort_name, listing, task_plans, assignments, cohort, errors)
        assignments.assign_batches(used_scans, cohort.folds)


def _list_cohort_levels(study: Study, cohort_name: str) -> list[str]:
    """List the levels at which a cohort is preprocessed: the study's, the native level, or both."""
    tasks = list_cohort_tasks(study, cohort_name)
    has_only_native_tasks = bool(tasks) and all(task.uses_native_images for task in tasks)
    levels: list[str] = []
    if not has_only_native_tasks or is_used_for_pretraining(study, cohort_name):
        levels += sorted(study.levels)
    if any(task.uses_native_images for task in tasks):
        levels.append(NATIVE_LEVEL)
    return levels


def _add_descriptive_columns(
    result: PlanningResult, listings: Mapping[str, CohortListing], errors: ErrorCollector
) -> None:
    """Add each evaluated cohort's descriptive columns to `result.table_files`, and their digest to the plan.

    Add an error to `errors` for each name under `report: by` that is a column of no evaluated cohort.
    """
    plan = result.plan
    study = plan.study
    known_columns: set[str] = set()
    for cohort_name, listing in listings.items():
        if cohort_name not in study.evaluated_cohorts:
            continue
        columns = read_descriptive_columns(study, cohort_name, listing)
        site_columns = sorted(find_cohort_site_columns(study, cohort_name, listing))
        result.table_files[paths.get_columns_path(cohort_name)] = json.dumps(columns)
        plan.signatures[f"columns {cohort_name}"] = compute_digest(columns, site_columns)
        known_columns.update(listing.table.columns)
    if not known_columns:
        return
    for name in study.report.by or []:
        if normalise_column_name(name) not in known_columns:
            suggestion = format_suggestion(name, sorted(known_columns))
            errors.messages.append(f"`report: by` names no column, '{name}'. {suggestion}")


def _add_table_features(result: PlanningResult, listings: Mapping[str, CohortListing], errors: ErrorCollector) -> None:
    """Add each task's tabular inputs to `result.table_files`, and their digests to the plan's `signatures`.

    These are the columns of `adjust` and `harmonise`, and the features of each method that uses no image.
    """
    plan = result.plan
    study = plan.study
    row_owners = RowOwners(study, listings)
    tabular_methods = [name for name, method in study.methods.items() if not method.uses_images]
    for task_name, task_plan in plan.tasks.items():
        reader = TableFeatureReader(study, task_name, task_plan, listings, row_owners)
        method_names = [name for name in tabular_methods if study.can_serve(name, task_name)]
        for method_name in (*method_names, *get_nuisance_columns(study.tasks[task_name])):
            with errors.collect():
                features = reader.read_features(method_name)
                result.table_files[paths.get_table_features_path(task_name, method_name)] = features.model_dump_json()
                schema = [variable.model_dump() for variable in features.variables]
                for cohort_name, values in features.values.items():
                    plan.signatures[f"table {task_name} {method_name} {cohort_name}"] = compute_digest(schema, values)


def _add_method_levels(plan: Plan, errors: ErrorCollector, *, has_all_cohorts: bool) -> None:
    """Set the plan's `method_levels`, in the study's order of methods, and validate each method's corpus.

    The signatures of checkpoints are added to the plan too. A method that has an error is omitted. Corpora are
    validated only if `has_all_cohorts`, which means that every cohort was listed without an error.
    """
    study = plan.study
    # An ensemble's levels depend on its members', so ensembles are resolved last.
    for method_name in sorted(study.methods, key=lambda name: len(study.list_members(name))):
        with errors.collect():
            plan.method_levels[method_name] = _resolve_method_levels(plan, method_name, has_all_cohorts=has_all_cohorts)
    plan.method_levels = {name: plan.method_levels[name] for name in study.methods if name in plan.method_levels}


def _resolve_method_levels(plan: Plan, method_name: str, *, has_all_cohorts: bool) -> list[str]:
    """Return the levels at which a method is scored, and add the signature of its checkpoint to the plan.

    An ensemble gets only the levels that all its members without a `fixed_level` have, so resolve the members first.
    If it has no such member, it reads regional volumes. The method's corpus is validated if `has_all_cohorts` is true.
    """
    study = plan.study
    method = study.methods[method_name]
    levels: list[str] = [method.fixed_level] if method.fixed_level else sorted(method.levels or study.levels)
    members = study.list_members(method_name)
    if len(members) > 1:
        member_levels = [plan.method_levels.get(name, []) for name in members if not study.methods[name].fixed_level]
        if not member_levels:
            return [SEGMENTED_LEVEL]
        return [level for level in levels if all(level in available_levels for available_levels in member_levels)]
    if isinstance(method, ExternalSettings):
        description = f"Method '{method_name}': the file"
        plan.signatures[f"checkpoint {method_name}"] = _compute_required_signature(method.weights, description)
    if has_all_cohorts and method.corpora:
        validate_corpus(plan, method_name)
    if isinstance(method, PretrainingSettings):
        return _resolve_pretrained_levels(plan, method_name, method, levels)
    return levels


def _resolve_pretrained_levels(
    plan: Plan, method_name: str, method: PretrainingSettings, levels: list[str]
) -> list[str]:
    """Restrict the `levels` of a pretrained method to those that have an encoder and that no other method scores.

    With `pretrained_at`, that one encoder serves all `levels`. The signature of the method's `checkpoint`, if any, is
    added to the plan.
    """
    study = plan.study
    encoder_levels = levels
    if method.checkpoint:
        try:
            encoder_levels = sorted(find_checkpoint_levels(study, method_name, method))
        except UserError:
            # `transfer` derives a method for every level's encoder, and a checkpoint may have only some of them.
            is_derived_method = method.pretrained_at and study.get_fit_owner(method_name) != method_name
            if not is_derived_method:
                raise
            encoder_levels = []
        checkpoint_paths = map(method.get_checkpoint_path, encoder_levels)
        plan.signatures[f"checkpoint {method_name}"] = compute_file_signature(checkpoint_paths)
    if not method.pretrained_at or not encoder_levels:
        return encoder_levels
    if method_name in study.transferred_encoders:  # the encoder's owner is already scored at the level of pretraining
        return [level for level in levels if level != method.pretrained_at]
    return levels


def _compute_asset_signatures(study: Study) -> dict[str, str]:
    """Return the signatures of the user's atlas, template and local encoder, and validate the atlas."""
    atlas = study.report.atlas
    atlas_signatures = []
    if atlas:
        # This imports nibabel, which only studies with an atlas should have to wait for.
        from brainsweep.tables.atlas import read_atlas

        atlas_signatures = [
            _compute_required_signature(path, "The atlas's file") for path in (atlas.image, atlas.names)
        ]
        read_atlas(atlas.image, atlas.names)  # otherwise its errors would appear only at the end of the run
    else:
        # The region network then names the maps' regions, so they are written again when its weights appear.
        atlas_signatures = [str(find_weights()), WEIGHTS_SHA256, str(SEGMENTATION_VERSION)]
    template_path = study.preprocessing.template
    encoder_path = Path(study.encoder.model).expanduser()
    return {
        "atlas": compute_digest(atlas_signatures),
        "template": _compute_required_signature(template_path, "The template") if template_path else "",
        "encoder": compute_path_signature(encoder_path) if encoder_path.is_dir() else "",
    }


def _compute_required_signature(path: Path, description: str) -> str:
    """Return the signature of a file that the study names. Raise UserError, starting with `description`, if absent."""
    if not path.exists():
        raise UserError(f"{description} {path} does not exist. Paths in the study are relative to {Path.cwd()}.")
    return compute_path_signature(path)
