"""Write the report: load the stored results, pass them to `analysis` and then to `report`, and save what comes back."""

import gc
import platform
import shutil
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from brainsweep.analysis.cost import build_encoding_table
from brainsweep.analysis.maps import VoxelMap, build_maps_table, select_models_to_map
from brainsweep.analysis.prediction_table import build_predictions_table
from brainsweep.analysis.study import analyse_study
from brainsweep.analysis.training_runs import (
    PretrainingRun,
    TrainingRun,
    build_corpus_table,
    build_curves_table,
    build_overlap_table,
    build_pretraining_table,
    build_training_table,
)
from brainsweep.cohorts.plan import Plan
from brainsweep.execution.jobs.reports import WriteCostPage, WriteReport
from brainsweep.execution.readers.artefacts import read_artefacts
from brainsweep.execution.readers.volumes import create_scan_source, get_or_rebuild_volume
from brainsweep.execution.stages.model_cards import write_model_cards
from brainsweep.execution.stages.report_examples import load_mvr_example, load_segmentation_examples
from brainsweep.execution.stages.report_inputs import (
    load_feature_metadata,
    load_pretraining_runs,
    load_task_results,
    load_training_runs,
)
from brainsweep.execution.stages.report_learning_curve import get_or_compute_subset_outputs
from brainsweep.execution.stages.report_maps import write_model_maps
from brainsweep.execution.stages.report_qc import VolumeSummary, load_volume_summary
from brainsweep.preprocess.image import Image
from brainsweep.preprocess.io.volumes import read_volume
from brainsweep.preprocess.state import PreprocessingState
from brainsweep.report.page import PreprocessingContent, ReportContent, render_cost_page, render_report
from brainsweep.report.quality import build_quality_section
from brainsweep.report.tables import TABLE_COLUMNS, convert_to_records, order_columns, write_table
from brainsweep.utils import paths, store
from brainsweep.utils.files import read_json, write_json, write_text, write_tsv_blocks
from brainsweep.utils.versions import STAGE_VERSIONS, STORE_FORMAT, format_installed_versions, merge_version_records


def write_report(job: WriteReport) -> None:
    """Write the report's tables, provenance, figures and page, and the recommended models' maps.

    It also writes answer.txt, predictions.tsv and the model cards.
    The figures' directory is deleted before the figures are drawn.
    """
    gc.freeze()  # nilearn runs the garbage collector for each picture, over every object that the imports made
    plan = job.plan
    volumes = load_volume_summary(plan)
    feature_metadata = load_feature_metadata(plan)
    task_results = load_task_results(plan)
    pretraining_runs = load_pretraining_runs(plan)

    level_costs = {row.level: row.seconds_per_scan for row in volumes.cost.itertuples() if row.scans}
    encoding = build_encoding_table(feature_metadata)
    analysis = analyse_study(plan, task_results, level_costs, encoding, partial(get_or_compute_subset_outputs, plan))
    _add_model_directories(analysis.tables)
    voxel_maps, map_tables = _write_recommended_maps(plan, analysis.tables)
    training_tables = _build_training_tables(pretraining_runs, load_training_runs(plan))

    tables = _write_tables(analysis.tables | map_tables | training_tables)
    write_model_cards(plan, task_results, tables)
    predictions = build_predictions_table(task_results)
    write_tsv_blocks(paths.PREDICTIONS_PATH, predictions.blocks, predictions.columns)
    provenance = _collect_provenance(plan, volumes, feature_metadata, tables["encoding"])
    write_json(paths.PROVENANCE_PATH, provenance)

    content = ReportContent(
        preprocessing=_load_preprocessing_content(plan, volumes),
        tables=tables,
        task_analyses=analysis.tasks,
        pretraining_runs=pretraining_runs,
        voxel_maps=voxel_maps,
        segmentation_examples={
            task.results.name: load_segmentation_examples(plan, task.recommended[0])
            for task in analysis.tasks
            if task.recommended
        },
        mvr_example=load_mvr_example(plan),
        encoder_type=_read_encoder_type(plan),
        provenance=provenance,
    )
    shutil.rmtree(paths.FIGURES_DIRECTORY, ignore_errors=True)
    report = render_report(plan, content, paths.FIGURES_DIRECTORY, paths.QC_PATH)
    write_text(paths.ANSWER_PATH, report.answer_text)
    write_text(paths.INDEX_PATH, report.html)


def write_cost_page(job: WriteCostPage) -> None:
    """Write cost.html."""
    preprocessing = _load_preprocessing_content(job.plan, load_volume_summary(job.plan))
    write_text(paths.COST_PAGE_PATH, render_cost_page(job.plan, preprocessing))


def _write_recommended_maps(
    plan: Plan, tables: Mapping[str, pd.DataFrame]
) -> tuple[list[VoxelMap], dict[str, pd.DataFrame]]:
    """Write each task's recommended map. Return the maps, and the tables `maps`, `peaks` and `regions`."""
    if "recommendations" not in tables:
        return [], {}
    models = select_models_to_map(plan.mappable_models, tables["ranking"], tables["recommendations"])
    if not models:
        return [], {}
    model_maps = [write_model_maps(plan, model) for model in models]
    voxel_maps = [voxel_map for maps in model_maps for voxel_map in maps.voxel_maps]
    map_tables = {
        "maps": build_maps_table(voxel_maps),
        "peaks": pd.concat([maps.peaks for maps in model_maps]),
        "regions": pd.concat([maps.regions for maps in model_maps]),
    }
    return voxel_maps, map_tables


def _build_training_tables(
    pretraining_runs: Sequence[PretrainingRun], training_runs: Sequence[TrainingRun]
) -> dict[str, pd.DataFrame]:
    """Build the tables on pretraining and on training, by name."""
    return {
        "pretraining": build_pretraining_table(pretraining_runs),
        "corpus": build_corpus_table(pretraining_runs),
        "overlap": build_overlap_table(pretraining_runs),
        "training": build_training_table(training_runs),
        "curves": build_curves_table(pretraining_runs, training_runs),
    }


def _write_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Write every table, an absent one too, so that none remains from an earlier study. Return them all, by name."""
    complete_tables = {}
    for name, leading_columns in TABLE_COLUMNS.items():
        complete_tables[name] = order_columns(tables.get(name, pd.DataFrame()), leading_columns)
        write_table(paths.get_report_table_path(name), complete_tables[name], leading_columns)
    return complete_tables


def _load_preprocessing_content(plan: Plan, volumes: VolumeSummary) -> PreprocessingContent:
    """Assemble what both pages show of the preprocessing, reading the volumes that are pictured.

    A pictured volume that is no longer stored is rebuilt.
    """

    def load_volume(cohort: str, level: str, scan: str) -> Image:
        """Read one preprocessed volume, rebuilding it if it is no longer stored."""
        volume_key = volumes.sidecars[cohort, level, scan]["key"]
        return read_volume(get_or_rebuild_volume(plan, cohort, level, scan, volume_key))

    def load_scan(cohort: str, scan: str) -> Image:
        """Read one raw scan, as the regions network took it."""
        return PreprocessingState(create_scan_source(plan, cohort, scan)).raw

    steps = dict.fromkeys(step for sidecar in volumes.sidecars.values() for step in sidecar["seconds"])
    quality = build_quality_section(plan, volumes.qc, load_volume, load_scan, paths.get_volume_path)
    return PreprocessingContent(volumes.cost, list(steps), quality)


def _add_model_directories(tables: dict[str, pd.DataFrame]) -> None:
    """Add the column `model`, the recommended model's directory, to the table of recommendations if there is one."""
    recommendations = tables.get("recommendations")
    if recommendations is None or recommendations.empty:
        return
    recommendations["model"] = [
        paths.get_model_description_path(row.task, row.method, row.level, row.probe).parent.as_posix()
        for row in recommendations.itertuples()
    ]


def _read_encoder_type(plan: Plan) -> str:
    """Read the `model_type` of the 2D encoder. It is empty if the study uses none, or its config.json is missing."""
    if not plan.uses_2d_encoder:
        return ""
    config_path = Path(read_json(paths.WEIGHTS_PATH)["folder"]) / "config.json"
    return read_json(config_path)["model_type"] if config_path.exists() else ""


def _collect_provenance(
    plan: Plan, volumes: VolumeSummary, feature_metadata: pd.DataFrame, encoding: pd.DataFrame
) -> dict[str, Any]:
    """Collect the contents of provenance.json: the resolved study, the versions, the weights and the hardware."""
    stored_metadata = [
        *volumes.sidecars.values(),
        *convert_to_records(feature_metadata.filter(["versions"]).drop_duplicates()),
        *_read_model_metadata(plan),
    ]
    weights = None
    if plan.uses_2d_encoder:
        weights_record = read_json(paths.WEIGHTS_PATH)
        weights = {"model": weights_record["model"], "revision": weights_record["revision"]}
    return {
        "written": datetime.now(UTC).isoformat(timespec="seconds"),
        "study": plan.study.model_dump(mode="json"),
        "seed": plan.study.seed,
        "weights": weights,
        "versions": merge_version_records(metadata.get("versions") for metadata in stored_metadata),
        "page_versions": merge_version_records([format_installed_versions()]),
        "stages": STAGE_VERSIONS,
        "format": STORE_FORMAT,
        "system": platform.platform(),
        "preprocessing": convert_to_records(volumes.cost.filter(["level", "engine", "device", "hardware", "threads"])),
        "encoding": convert_to_records(encoding),
    }


def _read_model_metadata(plan: Plan) -> Iterator[dict[str, Any]]:
    """Yield the metadata of every stored fit and of every saved fold's model."""
    for task, method, level in plan.list_model_keys():
        artefacts = read_artefacts(plan, plan.study.tasks[task].cohort, method, level)
        yield from map(store.read_metadata, artefacts.fits.values())
        for probe in plan.list_probes(task, method):
            model_directory = paths.get_model_description_path(task, method, level, probe).parent
            yield from map(store.read_metadata, model_directory.glob("fold-*"))
