"""The plan is the study with its tables resolved. Jobs read the plan, never the user's study file or tables.

The plan uses these terms:

- A *level* is a preprocessing pipeline, such as P7.
- A *visit* is one session of one subject. It has one or more scans.
- A *case* is a visit that a task predicts, with its true value.
- An *anchor* is the scan through which the other modalities of a visit are aligned.
- A *batch* is the group of scans that one job processes.
- A *signature* is a digest that changes whenever a file may have changed. It is computed without reading the file.
- A *simulated cohort* holds copies of another cohort's scans, as other scanners might have acquired them.
"""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from brainsweep.cohorts.variables import Variable
from brainsweep.config.base import NATIVE_LEVEL, NO_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.cohorts import ColumnType
from brainsweep.config.levels import uses_template
from brainsweep.config.methods.tabular import CONFOUNDS, CovariatesSettings
from brainsweep.config.probes import DECODER_PROBE, HEAD_PROBE, LINEAR_PROBE
from brainsweep.config.study import Study
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.preprocess.source import SimulatedScanner
from brainsweep.tasks.base import Task
from brainsweep.tasks.factory import create_task
from brainsweep.utils import paths

# The names below contain a plus sign, which no name in a study may, so they cannot collide with the user's.
CONFOUND_PROBE = "linear+confounds"  # the linear probe on a method's features together with the task's confounds
COPIES_SUFFIX = "+copies"  # of the simulated cohort that invariant probes are fitted on
TRIALS_SUFFIX = "+trials"  # of the simulated cohort that models are tested on
# The columns of a task's `adjust` and `harmonise` are stored like a tabular method's features, under these names.
ADJUST_METHOD = "+adjust"
HARMONISE_METHOD = "+harmonise"
NUISANCE_METHODS = (ADJUST_METHOD, HARMONISE_METHOD)

FINGERPRINT_LEVELS = ("P7", "P5", "P6")  # in order of preference
# A quantitative map, such as BIDS's `T1map` or `T1rho`, is not T1-weighted.
T1_MODALITY_PATTERN = re.compile("t1(?![-_]?(map|rho))|mp2?-?rage|spgr", re.IGNORECASE)

# The keys of plan.json, where they differ from the field names. They also enter cache keys, so they must not change.
STORED_FIELD_NAMES = {
    "exclusions": "left_out",
    "file_signature": "stamp",
    "global_subject": "person",
    "is_alias": "alias",
    "label_variables": "labels",
    "mask_signature": "stamp",
    "method_levels": "levels",
    "original_scan": "original",
    "other_class_values": "others",
    "signatures": "stamps",
    "simulated_from": "simulates",
    "unsampled_scans": "unsampled",
}

Exclusions = dict[str, list[str]]  # reason -> the subjects, visits or scans that were excluded for that reason


class MethodLevel(NamedTuple):
    """A method at a preprocessing level."""

    method: str
    level: str


class ModelKey(NamedTuple):
    """The task, method and level that identify a model."""

    task: str
    method: str
    level: str


class EncodingKey(NamedTuple):
    """The features of the cohort `source`, computed by a method that is fitted to the cohort `cohort`."""

    cohort: str
    method: str
    level: str
    source: str


class _PlanModel(BaseModel):
    """A part of the plan, which is serialised under `STORED_FIELD_NAMES`."""

    model_config = ConfigDict(
        alias_generator=lambda field_name: STORED_FIELD_NAMES.get(field_name, field_name),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Scan(_PlanModel):
    """A scan is one image of one visit.

    Attributes
    ----------
    name
        The scan's identifier within its cohort, which is also safe as a file name.
    subject, session, run, modality
        The scan's position in the cohort. `session` and `run` may be empty.
    image
        The path of the raw file or DICOM directory.
    series
        The series to read from a DICOM directory, or "".
    file_signature
        A value that changes whenever the files, or the choice of series, may have changed.
    source
        The table's `source` column. In a pool, this is the member cohort.
    global_subject
        The subject's name in other cohorts, or "" if that is `subject`.
    is_alias
        Whether the table lists the scan under another name of the same person.
    anchor
        The scan of the same visit that this scan is aligned to, if any.
    batch
        The index of the scan's batch.
    original_scan
        For a simulated copy, the name of the scan that was copied.
    scanner
        For a simulated copy, the simulated scanner.
    """

    name: str
    subject: str
    session: str
    run: str
    modality: str
    image: str
    series: str = ""
    file_signature: str = ""
    source: str = ""
    global_subject: str = ""
    is_alias: bool = False
    anchor: str | None = None
    batch: int = 0
    original_scan: str = ""
    scanner: SimulatedScanner | None = None

    @property
    def person_key(self) -> str:
        """The case-folded name by which the subject is matched across cohorts."""
        return (self.global_subject or self.subject).casefold()

    @property
    def is_segmentable(self) -> bool:
        """Whether the scan gives its visit's regional volumes: it is T1-weighted, and has no anchor but itself."""
        return self.anchor is None and bool(T1_MODALITY_PATTERN.search(self.modality))


class Case(_PlanModel):
    """A case is one visit that a task predicts.

    Attributes
    ----------
    subject, session
        The visit.
    scans
        The name of one scan for each of the task's modalities.
    truth
        The true value of the target. For a segmentation, the path of the mask.
    mask_signature
        For a segmentation, the signature of the mask.
    group
        The group of a visit outside the task's `train_on`, or "". Such a case is predicted, but neither fitted nor
        scored.
    stratum
        The subject's values in the cohort's `stratify` columns: the texts joined by tabs, and the numbers.
    """

    subject: str
    session: str
    scans: list[str]
    truth: str | float
    mask_signature: str = ""
    group: str = ""
    stratum: tuple[str, tuple[float, ...]] = ("", ())


class CohortCases(_PlanModel):
    """The cases that one task takes from one cohort.

    Attributes
    ----------
    cases
        The cases, in the order of the cohort's scans.
    exclusions
        The visits or scans that the task does not use, by reason.
    excluded_subjects
        The cohort's subjects who have no case, by reason.
    site_columns
        The columns that the task treats as sites.
    warnings
        Messages about the columns that the task reads.
    """

    cases: list[Case]
    exclusions: Exclusions
    excluded_subjects: Exclusions = {}
    site_columns: list[str] = []
    warnings: list[str] = []

    def add_warning(self, warning: str) -> None:
        """Record a warning once, however many methods read the column that it describes."""
        if warning not in self.warnings:
            self.warnings.append(warning)


class TaskPlan(_PlanModel):
    """The parts of a task that are resolved from the tables.

    Attributes
    ----------
    modalities
        The modalities of each case, spelled as in the training cohort.
    classes
        The class names, if the target is categorical. Of two classes, the positive one is last.
    other_class_values
        The table values that fall in the class declared as `other`.
    cohorts
        The cases of the training cohort, and then of each external cohort.
    label_variables
        The schema of the target, and then of the `train_on` columns.
    adjusted_volumes
        The names in `adjust` that are regional volumes to measure from the scans, and not table columns.
    """

    modalities: list[str]
    classes: list[str]
    other_class_values: list[str] = []
    cohorts: dict[str, CohortCases]
    label_variables: list[Variable] = []
    adjusted_volumes: list[str] = []


class CohortPlan(_PlanModel):
    """The scans, folds and batches of one cohort.

    Methods that take a `fold` number the folds consecutively through the repeats of the cross-validation: with five
    folds, fold 5 is the first fold of the second repeat.

    Attributes
    ----------
    scans
        The scans to preprocess, by name.
    folds
        Each subject's fold in the first repeat. Empty if no task cross-validates the cohort.
    repeats
        Each subject's fold in each further repeat.
    levels
        The levels at which the cohort is preprocessed.
    groups
        Each subject's value in the `split_by` column.
    exclusions
        The subject of each excluded row, or the excluded scans, by reason.
    excluded_subjects
        The subjects who have no scan left, by reason.
    column_types
        The type of each column, if a task evaluates the cohort.
    simulated_from
        For a simulated cohort, the cohort whose scans were copied.
    unsampled_count
        For a corpus, the number of scans that no method's `corpus_size` draws.
    unsampled_scans
        The scans that are not drawn although another scan of their subject is.
    """

    scans: dict[str, Scan]
    folds: dict[str, int]
    repeats: list[dict[str, int]] = []
    levels: list[str]
    groups: dict[str, str] = {}
    exclusions: Exclusions = {}
    excluded_subjects: Exclusions = {}
    column_types: dict[str, ColumnType] = {}
    simulated_from: str | None = None
    unsampled_count: int = 0
    unsampled_scans: dict[str, Scan] = {}

    @cached_property
    def fold_count(self) -> int:
        """The number of folds in one repeat."""
        return 1 + max(self.folds.values(), default=-1)

    @cached_property
    def batches(self) -> dict[int, list[Scan]]:
        """The scans of each batch, in ascending order of batch index."""
        batches: dict[int, list[Scan]] = {}
        for scan in self.scans.values():
            batches.setdefault(scan.batch, []).append(scan)
        return dict(sorted(batches.items()))

    def get_scan(self, name: str) -> Scan:
        """Return the scan called `name`, which may be an unsampled scan that serves as another's anchor."""
        return self.scans.get(name) or self.unsampled_scans[name]

    def get_anchor_scan(self, case: Case) -> Scan:
        """Return the anchor of the visit of `case`, which is the case's first scan unless that has an anchor."""
        first_scan = self.scans[case.scans[0]]
        return self.get_scan(first_scan.anchor) if first_scan.anchor else first_scan

    def get_available_level(self, level: str) -> str:
        """Return `level` if the cohort is preprocessed at that level, and otherwise the cohort's first level.

        Use this to read facts about the raw scans, which the records of every level contain.
        """
        return level if level in self.levels else self.levels[0]

    def get_split_group(self, subject: str) -> str:
        """Return the unit that is held out whole: the subject's `split_by` group, or else the subject."""
        return self.groups.get(subject, subject)

    def is_held_out(self, fold: int, subject: str) -> bool:
        """Return whether `subject` is in the test set of `fold`."""
        repeat, fold_in_repeat = divmod(fold, self.fold_count)
        folds = self.repeats[repeat - 1] if repeat else self.folds
        return folds[subject] == fold_in_repeat

    def list_training_batches(self, fold: int) -> list[int]:
        """List the indices of the batches that contain at least one training scan of `fold`."""
        return [
            batch
            for batch, scans in self.batches.items()
            if not all(self.is_held_out(fold, scan.subject) for scan in scans)
        ]

    def list_held_out_scans(self, fold: int) -> list[str]:
        """List the names of the held-out scans that lie inside the training batches of `fold`.

        Batches follow only the folds of the first repeat, so those of a later repeat mix training and test scans.
        """
        scans = (scan for batch in self.list_training_batches(fold) for scan in self.batches[batch])
        return [scan.name for scan in scans if self.is_held_out(fold, scan.subject)]


class Plan(_PlanModel):
    """The study with its tables resolved.

    The methods take the names of tasks, methods, levels and cohorts, as they are written in the study.

    Attributes
    ----------
    study
        The validated settings.
    cohorts
        The plan of each real or simulated cohort.
    tasks
        The plan of each task.
    method_levels
        The levels of each method: the study's, or those at which the method's checkpoint was trained.
    signatures
        The signatures of the atlas, the template, a local encoder and the checkpoints, and the digests of the
        tables' columns.
    corpus_samples
        The names of the sampled scans, by a method's `corpus_sample_key` and then by cohort.
    """

    study: Study
    cohorts: dict[str, CohortPlan]
    tasks: dict[str, TaskPlan]
    method_levels: dict[str, list[str]]
    signatures: dict[str, str]
    corpus_samples: dict[str, dict[str, list[str]]] = {}

    @classmethod
    def load(cls, path: Path = paths.PLAN_PATH) -> Self:
        """Load the plan that a run saved at `path`."""
        return cls.model_validate_json(path.read_bytes())

    @property
    def unsimulated_cohorts(self) -> dict[str, CohortPlan]:
        """The cohorts that are not simulated copies, by name."""
        return {name: cohort for name, cohort in self.cohorts.items() if not cohort.simulated_from}

    @property
    def uses_2d_encoder(self) -> bool:
        """Whether any model needs the frozen 2D encoder."""
        return any(self.study.methods[model.method].uses_2d_encoder for model in self.list_model_keys())

    @property
    def preprocessed_levels(self) -> list[str]:
        """The sorted levels at which at least one cohort is preprocessed."""
        return sorted({level for cohort in self.cohorts.values() for level in cohort.levels})

    @property
    def fingerprint_level(self) -> str | None:
        """The level at which scans are compared to find one person under two names, if the study has such a level."""
        return next((level for level in FINGERPRINT_LEVELS if level in self.study.levels), None)

    @property
    def fingerprinted_cohorts(self) -> list[str]:
        """The sorted names of the cohorts that are searched for one person under two names."""
        if not self.tasks:
            return []
        return [
            name
            for name in sorted({*self.study.evaluated_cohorts, *self.study.corpus_cohorts})
            if not self.study.cohorts[name].synthetic and self.fingerprint_level in self.cohorts[name].levels
        ]

    @cached_property
    def encodings(self) -> dict[EncodingKey, None]:
        """The sets of image features that encoding jobs compute for the probes, as an ordered set."""
        encodings: dict[EncodingKey, None] = {}
        for task, method, level in self.list_model_keys():
            if self.is_trained_on_labels(task, method):
                continue
            training_cohort = self.study.tasks[task].cohort
            simulated_cohorts = [self.get_copies_cohort(task, method), self.get_trials_cohort(task, method)]
            sources = [*self.tasks[task].cohorts, *filter(None, simulated_cohorts)]
            for block in self.list_encoded_blocks(method, level):
                for source in sources:
                    encodings[EncodingKey(training_cohort, block.method, block.level, source)] = None
        return encodings

    @cached_property
    def mappable_models(self) -> list[ModelKey]:
        """The models that can have a brain map: those in the template's space, except segmentations."""
        return [
            model
            for model in self.list_model_keys()
            if uses_template(model.level) and not self._is_segmentation(model.task)
        ]

    def get_task(self, name: str) -> Task:
        """Return the task called `name`, with the class names that were resolved from the tables."""
        return create_task(self.study.tasks[name], self.tasks[name].classes)

    def get_corpus_sample(self, method: str) -> dict[str, list[str]] | None:
        """Return the names of the scans drawn for `method`, by cohort, or None if it uses its whole corpus."""
        settings = self.study.pretraining_methods.get(method)
        return self.corpus_samples.get(settings.corpus_sample_key) if settings else None

    def list_candidates(self, task: str) -> list[MethodLevel]:
        """List the combinations of method and level that are scored on `task`.

        A segmentation of native images has the same input at every level. There, the level of a pretrained method is
        that of its pretraining, and any other method is scored once.
        """
        uses_native_images = self.study.tasks[task].uses_native_images
        candidates = []
        for method, levels in self.method_levels.items():
            if not self.study.can_serve(method, task):
                continue
            if uses_native_images and method not in self.study.pretraining_methods:
                candidates.append(MethodLevel(method, NATIVE_LEVEL))
            else:
                candidates += [MethodLevel(method, level) for level in levels]
        return candidates

    def list_model_keys(self) -> list[ModelKey]:
        """List the task, method and level of every model that the study scores."""
        return [ModelKey(task, method, level) for task in self.tasks for method, level in self.list_candidates(task)]

    def list_probes(self, task: str, method: str) -> list[str]:
        """List the names of the probes that are fitted for `method` on `task`.

        A network that is trained on the labels has its own head or decoder in place of the study's probes.
        """
        if self._is_segmentation(task):
            return [DECODER_PROBE]
        if self.is_trained_on_labels(task, method):
            return [HEAD_PROBE]
        if self.study.methods[method].linear_probe_only or self.study.tasks[task].supports_only_linear_probe:
            return [LINEAR_PROBE]
        return list(self.study.probes)

    def list_feature_blocks(self, method: str, level: str) -> list[MethodLevel]:
        """List the sets of features that the probes of `method` read at `level`: one for each member of an ensemble."""
        return [
            MethodLevel(member, self.study.methods[member].fixed_level or level)
            for member in self.study.list_members(method)
        ]

    def list_encoded_blocks(self, method: str, level: str) -> list[MethodLevel]:
        """List the feature blocks that need encoding jobs: all but table columns and regional volumes."""
        blocks = self.list_feature_blocks(method, level)
        return [block for block in blocks if block.level not in (NO_LEVEL, SEGMENTED_LEVEL)]

    def list_input_levels(self, task: str, method: str, level: str) -> list[str]:
        """List the levels through which a new scan must pass for one prediction of a model.

        `SEGMENTED_LEVEL` is among them if the model has regional volumes as features, or is adjusted for some. The list
        is empty for a model that reads only tables.
        """
        blocks = self.list_feature_blocks(method, level)
        levels = [self.study.tasks[task].get_input_level(block.level) for block in blocks if block.level != NO_LEVEL]
        if self.tasks[task].adjusted_volumes and not isinstance(self.study.methods[method], CovariatesSettings):
            levels.append(SEGMENTED_LEVEL)
        return list(dict.fromkeys(levels))

    def is_trained_on_labels(self, task: str, method: str) -> bool:
        """Return whether a network is trained on the labels of `task`, as opposed to a probe on fixed features."""
        return self._is_segmentation(task) or self.study.methods[method].trains_network

    def is_scored_with_confounds(self, task: str, method: str) -> bool:
        """Return whether the features of `method` are also scored together with the confounds of `task`."""
        if self.is_trained_on_labels(task, method) or isinstance(self.study.methods[method], CovariatesSettings):
            return False
        return CONFOUNDS in self.method_levels and self.study.can_serve(CONFOUNDS, task)

    def get_copies_cohort(self, task: str, method: str) -> str | None:
        """Return the name of the simulated cohort that the probes are fitted on, if `method` is `invariant`."""
        if self.study.methods[method].invariant and not self.is_trained_on_labels(task, method):
            return self.study.tasks[task].cohort + COPIES_SUFFIX
        return None

    def get_trials_cohort(self, task: str, method: str) -> str | None:
        """Return the name of the simulated cohort that tests the robustness of `method` on `task`, if there is one."""
        name = self.study.tasks[task].cohort + TRIALS_SUFFIX
        if name in self.cohorts and self.study.methods[method].uses_images and not self._is_segmentation(task):
            return name
        return None

    def get_fit_owner(self, method: str, level: str) -> MethodLevel:
        """Return the method and level under which the fit or encoder that `method` uses at `level` is stored.

        A variant, such as a method with `lora`, reuses the fit of another method. See `Study.get_fit_owner`.
        """
        return MethodLevel(self.study.get_fit_owner(method), self.study.methods[method].get_fit_level(level))

    def get_test_folds(self, task: str, *, include_repeats: bool = True) -> range:
        """Return the folds on which `task` is tested.

        Parameters
        ----------
        task
            The task's name. A segmentation has a single split, and is tested on fold 0 only.
        include_repeats
            Whether to include the folds of the repeats after the first.
        """
        cohort = self.cohorts[self.study.tasks[task].cohort]
        if self._is_segmentation(task):
            return range(1)
        repeat_count = 1 + len(cohort.repeats) if include_repeats else 1
        return range(cohort.fold_count * repeat_count)

    def get_fitted_folds(self, cohort: str) -> range:
        """Return the folds of `cohort` that need a fit, because at least one task is tested on them."""
        test_folds = [self.get_test_folds(task) for task in self.tasks if self.study.tasks[task].cohort == cohort]
        return max(test_folds, key=len, default=range(0))

    def _is_segmentation(self, task: str) -> bool:
        """Return whether `task` has a target for each voxel."""
        return isinstance(self.study.tasks[task], SegmentationSettings)
