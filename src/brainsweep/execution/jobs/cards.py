"""List the model cards. They hold the scores of every cohort, so they are outputs of the report's job."""

from pathlib import Path

from brainsweep.cohorts.plan import Plan
from brainsweep.utils import paths
from brainsweep.utils.model_layout import CARD_DATA_FILE_NAME, CARD_FILE_NAME


def list_card_paths(plan: Plan) -> list[Path]:
    """List the two files of the card of each model in `plan`."""
    card_paths = []
    for task, method, level in plan.list_model_keys():
        for probe in plan.list_probes(task, method):
            directory = paths.get_model_description_path(task, method, level, probe).parent
            card_paths += [directory / CARD_FILE_NAME, directory / CARD_DATA_FILE_NAME]
    return card_paths
