"""Download the weights of the network that names a map's regions, before a run is planned."""

from brainsweep.config.levels import uses_template
from brainsweep.config.study import Study
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.preprocess.regions.weights import fetch_weights, is_network_disabled
from brainsweep.utils.errors import UserError, print_message


def fetch_map_weights(study: Study) -> None:
    """Download the weights if `study` can have a map and has no `atlas`, unless the user has disabled them.

    A failure only prints a message, because the maps are valid without names. Call this before `resolve_study`: the
    keys of the report and of the maps depend on whether the weights are present.
    """
    if is_network_disabled():
        return
    has_mappable_task = any(not isinstance(task, SegmentationSettings) for task in study.tasks.values())
    if study.report.atlas or not has_mappable_task or not any(map(uses_template, study.levels)):
        return
    try:
        fetch_weights()
    except UserError as error:
        print_message(f"The maps can name their regions only with these weights. {error}")
