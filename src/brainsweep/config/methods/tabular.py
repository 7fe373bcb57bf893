"""Settings of the methods that read their features from a table, and use no image."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, override

from pydantic import BeforeValidator, Field

from brainsweep.config.base import NO_LEVEL, UniqueList, UserPath
from brainsweep.config.methods.base import MethodSettings, StudyContext, TaskColumns

CONFOUNDS = "confounds"  # the name of the method that scores a task's confounds alone


def _wrap_single_path(value: object) -> object:
    """Wrap a single `Path` in a list, as `UniqueList` does with a single string."""
    return [value] if isinstance(value, Path) else value


class TabularSettings(MethodSettings):
    """Base class of the methods whose features are table columns."""

    columns: UniqueList[str] = []
    """The columns to use. By default, for `covariates` the task's `confounds`, and for `features` all."""

    uses_images = False
    fixed_level = NO_LEVEL


class CovariatesSettings(TabularSettings):
    """The linear probe on columns of the cohort's table."""

    kind: Literal["covariates"] = "covariates"

    linear_probe_only = True

    def get_columns(self, task: TaskColumns) -> list[str]:
        """Return the columns that are the features for `task`. They never include the task's label columns."""
        columns = self.columns or task.confounds
        return [column for column in columns if not task.is_label_column(column)]

    @override
    def describe(self) -> str:
        return "columns of the table, with no image"

    @override
    def can_serve(self, task: TaskColumns) -> bool:
        return bool(self.get_columns(task))

    @override
    def find_study_errors(self, context: StudyContext) -> Iterator[str]:
        if not self.columns and not context.has_confounds:
            yield "needs `columns`, such as [age, sex]."


class FeatureTableSettings(TabularSettings):
    """The probes on features that the user computed elsewhere."""

    kind: Literal["features"] = "features"
    table: Annotated[UniqueList[UserPath], Field(min_length=1), BeforeValidator(_wrap_single_path)]
    """A table with `subject`, optionally `session` and `cohort`, and a column of numbers for each feature; or what
    FreeSurfer's `asegstats2table` or `aparcstats2table` wrote. Several tables are put side by side."""
    row_names: str = ""
    """How its rows are named, filled from the cohort's columns: `"{subject}_MR_{session}"`. By default, as the scan,
    the visit or the subject is."""

    @override
    def describe(self) -> str:
        return "features computed elsewhere"
