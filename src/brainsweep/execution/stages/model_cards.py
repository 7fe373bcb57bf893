"""Write the card of every saved model. The report's job does this, since only it has the scores of every cohort."""

from collections.abc import Mapping, Sequence

import pandas as pd

from brainsweep.analysis.inputs import TaskResults
from brainsweep.cohorts.plan import Plan
from brainsweep.inference.card import write_card
from brainsweep.inference.description import read_description
from brainsweep.report.card_scores import ModelEvidence
from brainsweep.report.model_card import build_model_card
from brainsweep.report.tables import convert_to_records
from brainsweep.utils import paths

CARD_TABLES = ("external", "participants", "ranking", "recommendations", "scores", "subjects", "summary")


def write_model_cards(plan: Plan, task_results: Sequence[TaskResults], tables: Mapping[str, pd.DataFrame]) -> None:
    """Write the files that `jobs.cards.list_card_paths` lists.

    Parameters
    ----------
    plan
        The resolved study.
    task_results
        The loaded results of each task.
    tables
        The report's tables, by name.
    """
    for results in task_results:
        task_tables = {
            name: convert_to_records(tables[name][tables[name].task == results.name]) for name in CARD_TABLES
        }
        for result in results.held_out.results:
            for probe, inputs in result.model_inputs.items():
                directory = paths.get_model_description_path(results.name, result.method, result.level, probe).parent
                configuration = {"method": result.method, "level": result.level, "probe": probe}
                evidence = ModelEvidence(results, configuration, task_tables)
                write_card(directory, build_model_card(plan.study, read_description(directory), inputs, evidence))
