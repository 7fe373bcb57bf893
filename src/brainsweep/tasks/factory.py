"""The creation of tasks from their settings."""

from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name

from brainsweep.config.tasks import TASK_SETTINGS, TaskSettings
from brainsweep.tasks.base import Task


def create_task(settings: TaskSettings, class_names: Sequence[str] = ()) -> Task:
    """Create the task that `settings` describe.

    Parameters
    ----------
    settings
        The task as a study or a saved model states it.
    class_names
        For a categorical task, the classes that planning resolved, in the order of the outputs. By default, those that
        `settings` name. Other tasks ignore them.

    Returns
    -------
    Task
        An instance of the class that `settings.implementation` names.
    """
    return _import_task_class(settings.implementation)(settings, class_names)


def list_task_classes() -> list[type[Task]]:
    """Return the implementation of every registered kind of task."""
    return [_import_task_class(settings_class.implementation) for settings_class in TASK_SETTINGS.values()]


@cache
def _import_task_class(import_path: str) -> type[Task]:
    """Import a class that is named as "module:Class"."""
    return resolve_name(import_path)
