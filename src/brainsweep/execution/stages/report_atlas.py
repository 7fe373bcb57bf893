"""Load the regions that name a study's maps: its `atlas`, or else the region network's labels of its template."""

from functools import partial
from typing import Any, NamedTuple

from brainsweep.analysis.maps import NETWORK_ATLAS, STUDY_ATLAS
from brainsweep.config.base import PreprocessingSettings
from brainsweep.config.regions import REGION_LABELS, SEGMENTATION_VERSION, WEIGHTS_SHA256
from brainsweep.config.study import Study
from brainsweep.preprocess.assets import compute_template_key
from brainsweep.preprocess.regions import weights
from brainsweep.preprocess.regions.quality import TEMPLATE_SPACE_FLAG
from brainsweep.preprocess.regions.segmentation import segment_regions
from brainsweep.preprocess.template import load_template
from brainsweep.tables.atlas import Atlas, read_atlas
from brainsweep.utils import hardware, paths, store
from brainsweep.utils.errors import ScanError, convert_numerical_errors
from brainsweep.utils.hashing import compute_digest

MISSING_WEIGHTS_REASON = (
    f"The weights of the regions network were not found. Download {weights.WEIGHTS_URL}, save it as "
    f"`{weights.RELATIVE_PATH}` in a directory that `${weights.WEIGHTS_VARIABLE}` names, and run the study again. "
    "On a cluster, the nodes must see that directory."
)
DISABLED_NETWORK_REASON = (
    f"`${weights.WEIGHTS_VARIABLE}` is `{weights.DISABLED_VALUE}`, which disables the regions network. "
    "Unset it, or give the study a `report.atlas`."
)


class MapAtlas(NamedTuple):
    """The regions of a study's maps.

    Attributes
    ----------
    atlas
        None if there are no regions.
    source, reason
        The columns `atlas` and `reason` of maps.tsv: where the regions come from, or else why there are none.
    """

    atlas: Atlas | None
    source: str = ""
    reason: str = ""


def load_map_atlas(study: Study) -> MapAtlas:
    """Read the atlas of `study`, or else segment its template unless the labels are cached. Nothing is downloaded."""
    if study.report.atlas:
        return MapAtlas(read_atlas(study.report.atlas.image, study.report.atlas.names), STUDY_ATLAS)
    if weights.is_network_disabled():
        return MapAtlas(None, reason=DISABLED_NETWORK_REASON)

    cache_path = paths.TEMPLATE_REGIONS_PATH
    template_key = compute_template_key(study.preprocessing)
    cache_key = compute_digest(template_key, WEIGHTS_SHA256, SEGMENTATION_VERSION)
    if not store.is_cached(cache_path, cache_key) and weights.find_weights() is None:
        return MapAtlas(None, reason=MISSING_WEIGHTS_REASON)
    store.get_or_compute(cache_path, cache_key, partial(_segment_template, study.preprocessing))

    problems = store.read_metadata(cache_path)["problems"]
    if problems:
        reason = f"The regions network could not label the template ({problems}). Give the study a `report.atlas`."
        return MapAtlas(None, reason=reason)
    arrays = store.load_arrays(cache_path)
    names = {label: name for name, label in REGION_LABELS.items()}
    return MapAtlas(Atlas(arrays["labels"], arrays["affine"], names), NETWORK_ATLAS)


def _segment_template(settings: PreprocessingSettings) -> tuple[store.Arrays, dict[str, Any]]:
    """Segment the template, and return the arrays and the metadata to cache.

    A user's template is not used if its labels are flagged, because a wrong name is worse than none. MNI152 is known to
    be labelled well, though it is larger than a typical brain.
    """
    try:
        with convert_numerical_errors():
            segmentation = segment_regions(load_template(settings.template).image)
    except ScanError as error:
        return {}, {"problems": str(error).rstrip(".")}
    arrays = {"labels": hardware.to_numpy(segmentation.labels.data), "affine": segmentation.labels.affine}
    # `TEMPLATE_SPACE_FLAG` concerns a subject's volumes. Most templates are in MNI space, and so would have it.
    flags = [flag for flag in segmentation.flags if flag != TEMPLATE_SPACE_FLAG] if settings.template else []
    return arrays, {"problems": "; ".join(flag.rstrip(".") for flag in flags)}
