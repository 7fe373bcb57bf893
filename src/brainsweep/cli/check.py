"""`brainsweep check`: read every table and image header of a study, and report all of its errors at once."""

from pathlib import Path

from brainsweep.cli.plan_summary import describe_costs, describe_plan
from brainsweep.cohorts.plan import CohortPlan, Plan
from brainsweep.cohorts.resolve import resolve_partial_study
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.loading import load_study
from brainsweep.config.methods.base import EncoderShape, MethodSettings
from brainsweep.config.methods.external import ExternalSettings
from brainsweep.config.tasks import SegmentationSettings
from brainsweep.execution.encoder_weights import fetch_encoder_weights, read_encoder_shape
from brainsweep.execution.map_weights import fetch_map_weights
from brainsweep.preprocess.assets import require_engine
from brainsweep.preprocess.io.formats import read_header
from brainsweep.preprocess.regions.weights import fetch_weights
from brainsweep.utils.errors import ErrorCollector, ScanError
from brainsweep.utils.processes import map_with_prefetch
from brainsweep.utils.timing import track_progress

HEADER_THREAD_COUNT = 8  # on network storage, reading a header is dominated by latency
MAX_LISTED_SCAN_ERRORS = 20


def check_study(study_path: Path) -> None:
    """Print what a study will run, validate its inputs, and print an estimate of its cost.

    The weights of the 2D encoder and of the region network are downloaded if the study needs them, as in a run.

    Parameters
    ----------
    study_path
        The study's YAML file.

    Raises
    ------
    UserError
        If the study cannot run. The message lists every error that was found.
    """
    errors = ErrorCollector()
    study = load_study([study_path])
    fetch_map_weights(study)
    planning_result = resolve_partial_study(study, errors)
    plan = planning_result.plan
    print("\n".join(describe_plan(planning_result)), flush=True)

    with errors.collect():
        require_engine(plan.study.preprocessing)
    _validate_image_paths_are_unique(plan, errors)
    _validate_image_headers(plan, errors)
    _validate_masks(plan, errors)
    encoder_shape = _fetch_2d_encoder_shape(plan, errors)
    if SEGMENTED_LEVEL in plan.preprocessed_levels:
        with errors.collect():
            fetch_weights()
    _validate_external_encoders(plan, errors)
    errors.raise_collected()

    print("\nRoughly, on one CPU core:", *describe_costs(plan, encoder_shape), sep="\n  ")
    print("The study can run.")


def _validate_image_paths_are_unique(plan: Plan, errors: ErrorCollector) -> None:
    """Record an error for each path that two subjects have, within a cohort or in it and one of its external cohorts.

    A run also detects copies of a scan by their voxels.
    """
    for cohort_name, cohort in plan.unsimulated_cohorts.items():
        first_subject_by_path: dict[str, str] = {}
        for scan in cohort.scans.values():
            first_subject_by_path.setdefault(scan.image, scan.subject)
        for source in plan.cohorts.keys() & {cohort_name, *plan.study.list_scored_cohorts(cohort_name)}:
            for scan in plan.cohorts[source].scans.values():
                first_subject = first_subject_by_path.get(scan.image)
                is_same_subject = source == cohort_name and scan.subject == first_subject
                if first_subject is not None and not is_same_subject:
                    errors.messages.append(f"{scan.image} is listed for both {first_subject} and {scan.subject}.")


def _validate_image_headers(plan: Plan, errors: ErrorCollector) -> None:
    """Record an error for each cohort with unusable headers, or only print it if the study excludes failed scans."""
    for cohort_name, cohort in plan.unsimulated_cohorts.items():
        if plan.study.cohorts[cohort_name].synthetic:
            continue
        header_errors = _list_header_errors(cohort_name, cohort)
        if not header_errors:
            continue
        heading = f"{len(header_errors)} scans of the cohort '{cohort_name}' cannot be used:"
        message = "\n  ".join([heading, *header_errors[:MAX_LISTED_SCAN_ERRORS]])
        if plan.study.on_failure == "stop":
            errors.messages.append(f"{message}\nReplace or exclude them, or set `on_failure: exclude`.")
        else:
            print(f"{message}\nThe run will go on without them.")


def _list_header_errors(cohort_name: str, cohort: CohortPlan) -> list[str]:
    """Read the header of every existing image of a cohort, and return a message for each that is unusable."""

    def find_header_error(image: tuple[str, str]) -> str | None:
        image_path, series = image
        try:
            read_header(Path(image_path), series=series)
        except ScanError as error:
            return str(error)
        return None

    images = sorted({(scan.image, scan.series) for scan in cohort.scans.values() if scan.file_signature})
    messages = map_with_prefetch(find_header_error, images, HEADER_THREAD_COUNT)
    return [message for message in track_progress(messages, len(images), f"{cohort_name} headers") if message]


def _validate_masks(plan: Plan, errors: ErrorCollector) -> None:
    """Record an error for each cohort, unless it is synthetic, in which a segmentation task's masks are unusable."""
    for task_name, task_plan in plan.tasks.items():
        if not isinstance(plan.study.tasks[task_name], SegmentationSettings):
            continue
        for source, cohort_cases in task_plan.cohorts.items():
            if plan.study.cohorts[source].synthetic:
                continue
            from brainsweep.execution.stages.mask_validation import validate_masks  # imports torch

            with errors.collect():
                validate_masks(plan, task_name, source, cohort_cases.cases)


def _get_active_methods(plan: Plan) -> dict[str, MethodSettings]:
    """Return the settings of the methods that a run would compute, which are none if the study has no task."""
    if not plan.study.tasks:
        return {}
    return {name: plan.study.methods[name] for name in plan.method_levels}


def _fetch_2d_encoder_shape(plan: Plan, errors: ErrorCollector) -> EncoderShape:
    """Download the 2D encoder and return its shape. Return the default shape if it is unused or if that fails.

    A failure is recorded in `errors`.
    """
    encoder_shape = EncoderShape()
    if any(method.uses_2d_encoder for method in _get_active_methods(plan).values()):
        with errors.collect():
            encoder_shape = read_encoder_shape(fetch_encoder_weights(plan.study).directory)
    return encoder_shape


def _validate_external_encoders(plan: Plan, errors: ErrorCollector) -> None:
    """Record an error for each published or custom 3D encoder that cannot be built from its checkpoint."""
    for method_name, method in _get_active_methods(plan).items():
        if isinstance(method, ExternalSettings):
            from brainsweep.methods.external.checkpoint import load_published_encoder  # imports torch

            with errors.collect():
                load_published_encoder(method_name, method)
