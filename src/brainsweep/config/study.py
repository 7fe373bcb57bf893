"""The study: everything that the user asks for, with its defaults and its validation.

A *cohort* is a set of scans with labels, and a *task* is a label to predict in one cohort. A *level* is a sequence of
preprocessing steps, and a *method* is a representation of the preprocessed scan. A method's *fit* is what it learns
without labels, and its *corpus* is the cohorts that it learns that from.
"""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from brainsweep.config.base import (
    EncoderSettings,
    Name,
    PreprocessingSettings,
    Settings,
    UniqueList,
    UserPath,
    register_sections,
    restrict_to,
)
from brainsweep.config.cohorts import CohortSettings
from brainsweep.config.levels import Level
from brainsweep.config.methods.base import FitMode, MethodSettings, StudyContext, TrainingSettings
from brainsweep.config.methods.planar import MvrSettings
from brainsweep.config.methods.registry import AnyMethodSettings
from brainsweep.config.methods.tabular import CONFOUNDS, CovariatesSettings
from brainsweep.config.methods.vit import JepaSettings, MaeSettings
from brainsweep.config.probes import LINEAR_PROBE, PROBES
from brainsweep.config.tasks import (
    TASK_SETTINGS,
    AnyTaskSettings,
    DecoderSettings,
    MethodCapabilities,
    SegmentationSettings,
    TaskSettings,
)
from brainsweep.utils.text import format_suggestion

ComparisonUnit = Literal["subject", "fold", "sample", "case"]
SubjectGroup = Annotated[UniqueList[str], Field(min_length=2)]  # names of the form "cohort/subject"


class EncoderSource(NamedTuple):
    """The method that pretrains an encoder, and the level at which it does so."""

    method: str
    level: str


class AtlasSettings(Settings):
    """The files of an atlas, by whose regions the brain maps are summarised."""

    image: UserPath
    """A NIfTI file of integer region numbers, in the template's space and at any resolution."""
    names: UserPath
    """A table with the columns `index` and `name`."""


class ReportSettings(Settings):
    """The settings of the statistics and the report."""

    units: UniqueList[ComparisonUnit] = Field(default=["subject"], min_length=1)
    """The units that comparisons.tsv pairs: `subject`, and the paper's `fold`, `sample` and `case`."""
    by: UniqueList[str] | None = None
    """Columns to break the scores down by. By default `split_by`, `site` and `source`, where the cohort has them."""
    atlas: AtlasSettings | None = None
    """The regions by which to name and test the brain maps: `{image:, names:}`. By default, the regions network's
    labels of the template."""


class RobustnessSettings(Settings):
    """The numbers of scans that are simulated as if they came from other scanners."""

    scans: int | None = Field(default=None, ge=0)
    """The number of held-out subjects who are tested on three simulated scanners each. By default a fifth of them, and
    at most 24. 0 turns the test off."""
    copies: int | None = Field(default=None, ge=1, le=2000)
    """The number of simulated copies that invariant probes learn from. By default one for each subject, and at most
    120."""


class Study(Settings):
    """The top level of a study file, validated and with its defaults filled in."""

    cohorts: dict[Name, CohortSettings] = Field(min_length=1)
    """The cohorts, by name."""
    tasks: dict[Name, AnyTaskSettings] = {}
    """The tasks, by name. With none, a run ends at the volumes, their cost and their quality."""
    levels: UniqueList[Level] = Field(default=["P7"], min_length=1)
    """The preprocessing levels to compare."""
    methods: dict[Name, AnyMethodSettings] = Field(default={"mvr": MvrSettings()}, min_length=1, validate_default=True)
    """The representations to compare, by name."""
    probes: UniqueList[Annotated[str, restrict_to(PROBES)]] = Field(default=[LINEAR_PROBE], min_length=1)
    """The models to fit on the features: `linear`, `knn`, `adamw` and `fewshot`."""
    folds: int = Field(default=5, ge=2, le=100)
    """The number of cross-validation folds. A table's `fold` column overrides it."""
    repeats: int = Field(default=1, ge=1, le=20)
    """The number of cross-validations, each with different folds. Subjects still count once, and a saved model keeps
    the folds of the first."""
    permutations: int = Field(default=0, ge=0, le=100_000)
    """The number of times to shuffle the labels, refit the probes and choose again, for a p-value of the best score."""
    seed: int = Field(default=0, ge=0)
    """The random seed of the folds, the inner folds and MVR's sampling."""
    encoder: EncoderSettings = EncoderSettings()
    """The frozen 2D encoder."""
    preprocessing: PreprocessingSettings = PreprocessingSettings()
    """The preprocessing settings that all levels share."""
    on_failure: Literal["stop", "exclude"] = "stop"
    """Whether a scan that fails ends the run with an error, or is left out at every level and listed."""
    overlap: Literal["remove", "keep"] = "remove"
    """Whether scans of evaluation subjects are removed from a pretraining corpus, or stay and are noted beside each
    figure."""
    same_person: list[SubjectGroup] = []
    """Lists of names that belong to one person, such as `[[ixi/IXI012, pilot/sub-03]]`. The first name of each list
    stands for the rest."""
    different_people: list[SubjectGroup] = []
    """Lists of names whose scans look alike but belong to different people, such as twins."""
    robustness: RobustnessSettings = RobustnessSettings()
    """The settings of the simulated scanners."""
    report: ReportSettings = ReportSettings()
    """The settings of the statistics and the report."""

    # Cohorts

    @property
    def corpus_cohorts(self) -> set[str]:
        """The cohorts that any method uses as its corpus."""
        return {cohort_name for method in self.methods.values() for cohort_name in method.corpora}

    @property
    def evaluated_cohorts(self) -> list[str]:
        """The cohorts that any task scores, including the external ones, in sorted order."""
        return sorted({source for cohort_name in self.cohorts for source in self.list_scored_cohorts(cohort_name)})

    def list_scored_cohorts(self, cohort_name: str) -> list[str]:
        """List the cohorts whose scans are scored by models that are trained on one cohort.

        Parameters
        ----------
        cohort_name
            The training cohort.

        Returns
        -------
        list of str
            That cohort, and then the external cohorts of its tasks. The list is empty if the cohort has no task.
        """
        source_names = []
        for task in self.tasks.values():
            if task.cohort == cohort_name:
                source_names += [cohort_name, *task.external]
        return list(dict.fromkeys(source_names))

    # Methods and tasks

    def can_serve(self, method_name: str, task_name: str) -> bool:
        """Return whether a method is used for a task.

        That requires that the method and each of its members is compatible with the task, and that none of them has a
        `tasks` list without it.

        Parameters
        ----------
        method_name
            A key of `methods`.
        task_name
            A key of `tasks`.
        """
        task = self.tasks[task_name]
        for name in (method_name, *self.list_members(method_name)):
            method = self.methods[name]
            if method.tasks and task_name not in method.tasks:
                return False
            if not (method.can_serve(task) and task.supports_method(_get_capabilities(method))):
                return False
        return True

    def list_unsupported_methods(self, task_name: str) -> list[str]:
        """List the methods that have no `tasks` list of their own, and yet cannot serve the task `task_name`."""
        return [
            name for name, method in self.methods.items() if not method.tasks and not self.can_serve(name, task_name)
        ]

    def list_members(self, method_name: str) -> list[str]:
        """List the methods whose features the probes of `method_name` read: an ensemble's members, or else itself."""
        return self.methods[method_name].get_member_names(method_name)

    def get_fit_owner(self, method_name: str) -> str:
        """Return the name under which the fit or the encoder of a method is computed and stored.

        Parameters
        ----------
        method_name
            A key of `methods`.

        Returns
        -------
        str
            `method_name`, unless the method is a variant, which only changes how a fit is used. A variant reuses the
            fit of the first method with equal fit parameters, preferring one that is not a variant.
        """
        method = self.methods[method_name]
        if not method.is_variant or method.fit_mode is FitMode.NONE:
            return method_name
        fit_parameters = method.fit_parameters
        candidate_names = [name for name, other in self.methods.items() if other.fit_parameters == fit_parameters]
        return min(candidate_names, key=lambda name: self.methods[name].is_variant)

    # Pretraining

    @property
    def pretraining_methods(self) -> dict[str, MaeSettings | JepaSettings]:
        """The self-supervised methods, by name."""
        return {name: method for name, method in self.methods.items() if isinstance(method, MaeSettings | JepaSettings)}

    @property
    def transferred_encoders(self) -> dict[str, EncoderSource]:
        """The source of the encoder, for each method that only applies another's frozen encoder at other levels."""
        sources = {}
        for name, method in self.pretraining_methods.items():
            if not method.pretrained_at or method.trains_network:
                continue
            owner_name = self.get_fit_owner(name)
            owner = self.methods[owner_name]
            if not owner.is_variant and method.pretrained_at in (owner.levels or self.levels):
                sources[name] = EncoderSource(owner_name, method.pretrained_at)
        return sources

    def keeps_overlap(self, method_name: str) -> bool:
        """Return whether the corpus of `method_name` may keep scans of evaluated subjects."""
        method = self.pretraining_methods.get(method_name)
        overlap = method.overlap if method and method.overlap else self.overlap
        return overlap == "keep"

    def list_held_out_cohorts(self, method_name: str) -> list[str]:
        """List the evaluated cohorts whose subjects are removed from the corpus of `method_name`."""
        if not self.keeps_overlap(method_name):
            return self.evaluated_cohorts
        method = self.pretraining_methods.get(method_name)
        return method.apart_from if method else []

    # Parsing and validation

    @field_validator("tasks", mode="before")
    @classmethod
    def _allow_empty_tasks(cls, raw_tasks: Any) -> Any:
        """Read a `tasks:` key with nothing beneath it as no tasks."""
        return raw_tasks or {}

    @field_validator("methods", mode="before")
    @classmethod
    def _expand_method_shorthands(cls, raw_methods: Any) -> Any:
        """Accept a name or a list of names in place of a mapping, and default each method's `kind` to its name."""
        if isinstance(raw_methods, str):
            raw_methods = [raw_methods]
        if isinstance(raw_methods, list):
            raw_methods = dict.fromkeys(map(str, raw_methods))
        if not isinstance(raw_methods, dict):
            return raw_methods
        expanded_methods = dict(raw_methods)
        for name, raw_settings in raw_methods.items():
            if isinstance(raw_settings, dict | None):
                expanded_methods[name] = {"kind": name, **(raw_settings or {})}
        return expanded_methods

    @field_validator("methods")
    @classmethod
    def _add_derived_methods(
        cls, methods: dict[str, MethodSettings], validation_info: ValidationInfo
    ) -> dict[str, MethodSettings]:
        """Add the methods that the listed ones imply, and a baseline of the confounds if any task has some."""
        levels = validation_info.data.get("levels", [])
        tasks = validation_info.data.get("tasks", {})
        all_methods: dict[str, MethodSettings] = {}
        for name, method in methods.items():
            for derived_name, derived_method in method.get_derived_methods(name, levels).items():
                # The user's own settings for a derived method take precedence.
                is_listed_separately = derived_name != name and derived_name in methods
                all_methods[derived_name] = methods[derived_name] if is_listed_separately else derived_method
        if any(task.confounds for task in tasks.values()):
            confounds_method = all_methods.setdefault(CONFOUNDS, CovariatesSettings())
            if confounds_method != CovariatesSettings():
                raise ValueError(f"the name '{CONFOUNDS}' is taken by the tasks' confounds. Choose another.")
        return all_methods

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        """Check that the sections of the study are consistent with each other."""
        _validate_cohorts(self)
        _validate_subject_names(self)
        _validate_pool_members(self)
        _validate_same_person_lists(self)
        context = _create_study_context(self)
        for name in self.methods:
            _validate_method(self, name, context)
        for name in self.tasks:
            _validate_task(self, name)
        return self


def _get_capabilities(method: MethodSettings) -> MethodCapabilities:
    """Collect the facts about `method` from which a task decides whether it can use the method."""
    return MethodCapabilities(
        is_trained=method.trains_network,
        has_dense_features=method.has_dense_features,
        has_pretraining_level="pretraining_level" in method.get_report_columns(),
    )


def _create_study_context(study: Study) -> StudyContext:
    """Collect the facts about `study` against which each method validates itself."""
    volume_size = study.preprocessing.size
    return StudyContext(
        volume_size=volume_size,
        levels=study.levels,
        methods=study.methods,
        evaluated_cohorts=study.evaluated_cohorts,
        crop_sizes=[task.get_crop_size(volume_size) for task in study.tasks.values()],
        has_confounds=any(task.confounds for task in study.tasks.values()),
    )


def _validate_cohort_names(study: Study, cohort_names: list[str], used_by: str) -> None:
    """Reject a name that is not one of the study's cohorts. `used_by` starts the error message."""
    for name in cohort_names:
        if name not in study.cohorts:
            raise ValueError(f"{used_by} names no known cohort, '{name}'. {format_suggestion(name, study.cohorts)}")


def _validate_cohorts(study: Study) -> None:
    """Reject a cohort that refers to an unknown cohort, and a pool that contains a pool."""
    for name, cohort in study.cohorts.items():
        _validate_cohort_names(study, [*cohort.pool, *cohort.shares_sites_with], used_by=f"cohort '{name}'")
        if any(study.cohorts[member_name].pool for member_name in cohort.pool):
            raise ValueError(f"cohort '{name}' pools a pool. List the cohorts themselves.")


def _list_subject_names(study: Study) -> list[str]:
    """List every name in `same_person` and `different_people`."""
    return [name for group in (*study.same_person, *study.different_people) for name in group]


def _validate_subject_names(study: Study) -> None:
    """Require the names in `same_person` and `different_people` to be "cohort/subject", with a known cohort."""
    for name in _list_subject_names(study):
        cohort_name, separator, _ = name.partition("/")
        if not separator:
            raise ValueError(f"write the person '{name}' as cohort/subject.")
        _validate_cohort_names(study, [cohort_name], used_by=f"'{name}'")


def _validate_pool_members(study: Study) -> None:
    """Reject settings that would be ignored because they refer to a cohort that is used only through a pool.

    These are the cohort's `split_by` and `stratify`, and its subjects' names in `same_person` or `different_people`.
    """
    directly_used_cohorts = {*study.evaluated_cohorts, *study.corpus_cohorts}
    for pool_name, pool in study.cohorts.items():
        for member_name in pool.pool:
            if member_name in directly_used_cohorts:
                continue
            member = study.cohorts[member_name]
            if member.split_by or member.stratify:
                raise ValueError(
                    f"'{member_name}' is only pooled. Move its `split_by` and `stratify` to '{pool_name}'."
                )
            for name in _list_subject_names(study):
                cohort_name, _, subject = name.partition("/")
                if cohort_name == member_name:
                    raise ValueError(f"write '{name}' as '{pool_name}/{member_name}-{subject}'.")


def _validate_same_person_lists(study: Study) -> None:
    """Reject a name that is in more than one list of `same_person`."""
    names = [name for group in study.same_person for name in group]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"`same_person` has '{name}' in two lists. Put all of a person's names in one.")


def _validate_method(study: Study, name: str, context: StudyContext) -> None:
    """Reject the method `name` if its settings conflict with the study's cohorts, levels or tasks.

    Also reject `invariant` on a method that has no fixed image features.
    """
    method = study.methods[name]
    _validate_cohort_names(study, method.corpora, used_by=f"method '{name}'")
    first_error = next(method.find_study_errors(context), None)
    if first_error is not None:
        raise ValueError(f"method '{name}' {first_error}")
    for level in method.levels:
        if level not in study.levels:
            raise ValueError(f"method '{name}' lists {level}. Add that to the study's `levels`.")
    if method.invariant and (method.trains_network or not method.uses_images):
        raise ValueError(f"method '{name}' has no fixed features of the images, so it cannot be `invariant`.")
    for task_name, task in study.tasks.items():
        corrects_features = task.harmonise or task.adjust
        if corrects_features and method.trains_network and study.can_serve(name, task_name):
            raise ValueError(
                f"method '{name}' trains a network, so the `harmonise` and `adjust` of task '{task_name}' cannot reach "
                "it. Give the method its own `tasks`."
            )
    for task_name in method.tasks:
        if task_name not in study.tasks or not study.can_serve(name, task_name):
            raise ValueError(f"method '{name}' lists '{task_name}', which is no task that it can serve.")


def _validate_task(study: Study, name: str) -> None:
    """Reject the task `name` if a cohort is unknown, if it tests on its training data, or if no method serves it."""
    task = study.tasks[name]
    _validate_cohort_names(study, [task.cohort, *task.external], used_by=f"task '{name}'")
    training_cohorts = _expand_pool(study, task.cohort)
    for source in task.external:
        if _expand_pool(study, source) & training_cohorts:
            raise ValueError(f"task '{name}' lists its own cohort as external. Remove '{source}' from there.")
    if any(study.can_serve(method_name, name) for method_name in study.methods):
        return
    if isinstance(task, SegmentationSettings):
        suitable_method = "a 3D encoder, such as `scratch` or `mae`"
    else:
        suitable_method = "one with fixed features, such as `tissue`"
    raise ValueError(f"no method serves task '{name}'. Add {suitable_method}.")


def _expand_pool(study: Study, cohort_name: str) -> set[str]:
    """Return the members of a pool, or else the cohort itself."""
    return set(study.cohorts[cohort_name].pool or [cohort_name])


register_sections(
    {
        "study": Study,
        "cohort": CohortSettings,
        "task": TaskSettings,
        **TASK_SETTINGS,
        "encoder": EncoderSettings,
        "preprocessing": PreprocessingSettings,
        "training": TrainingSettings,
        "decoder": DecoderSettings,
        "robustness": RobustnessSettings,
        "report": ReportSettings,
    }
)
