"""Write the shell commands that apply a recommended model, for the page and the terminal."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from brainsweep.analysis.inputs import SavedModelInputs
from brainsweep.report.tables import Record
from brainsweep.tasks.base import Task
from brainsweep.tasks.capabilities import AdaptableTask
from brainsweep.utils.text import format_truncated_list, join_with_and

MAX_LISTED_COLUMNS = 8


class Command(NamedTuple):
    """A shell command's `text`, and the `description` of what it does and needs."""

    description: str
    text: str


def list_model_commands(
    task: Task, recommendation: Record, inputs: SavedModelInputs, external: Sequence[Record]
) -> list[Command]:
    """Write the `predict` command of the recommended model, and its `adapt` command if the task can be adapted.

    Parameters
    ----------
    task
        The task.
    recommendation
        Its row of recommendations.tsv. The commands run in the directory that its `model` is relative to.
    inputs
        What that model needs.
    external
        The recommended configuration's rows of external.tsv.

    Returns
    -------
    list of Command
        In which only the names of the user's own files remain to be replaced.
    """
    model = shlex.quote(recommendation["model"])
    options = " --trust-code" if inputs.calls_user_code else ""

    description = "Predict new scans"
    if inputs.columns:
        description = f"Predict from a table with the columns {_list_columns(inputs)}"
        source = "--table new.tsv"
    elif len(inputs.modalities) == 1:
        source = "new/*.nii.gz"
    else:
        description += f", giving each visit's {join_with_and(inputs.modalities)} in that order"
        source = shlex.join(f"new/{modality}.nii.gz" for modality in inputs.modalities)
    if inputs.writes_masks:
        source += " --out masks"
    commands = [Command(description, f"brainsweep predict {model} {source}{options} > predictions.tsv")]

    if isinstance(task, AdaptableTask):
        columns = _list_columns(inputs, ["subject", task.settings.target, *task.settings.controls])
        subjects = "controls" if task.settings.controls else "subjects"
        description = (
            f"Correct another scanner's offset, from a table of about ten {subjects} with the columns {columns}"
            f"{_describe_adaptation_tests(external)}"
        )
        output_directory = shlex.quote(f"{recommendation['task']}-adapted")
        text = f"brainsweep adapt {model} --table local.tsv --out {output_directory}{options}"
        commands.append(Command(description, text))
    return commands


def _list_columns(inputs: SavedModelInputs, leading_columns: Sequence[str] = ()) -> str:
    """List the columns of a table for the model: `leading_columns`, the scans' columns, and then the model's own."""
    scan_columns = ["image"] if len(inputs.modalities) == 1 else inputs.modalities
    columns = list(dict.fromkeys([*leading_columns, *scan_columns, *inputs.columns]))
    if len(columns) > MAX_LISTED_COLUMNS:
        return format_truncated_list(columns, MAX_LISTED_COLUMNS)
    return join_with_and(columns)


def _describe_adaptation_tests(external: Sequence[Record]) -> str:
    """Say in brackets on which cohorts adapting helped, and on which it did not. Empty if none was tested."""
    clauses = []
    for helps, effect in {True: "helped", False: "did not clearly help"}.items():
        cohorts = [row["cohort"] for row in external if row["adapting_helps"] == helps]
        if cohorts:
            clauses.append(f"{effect} on {join_with_and(cohorts)}")
    return f" (this {', and '.join(clauses)})" if clauses else ""
