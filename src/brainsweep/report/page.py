"""Assemble and render the report's two pages. Each is one HTML file that opens offline.

index.html is the whole report. cost.html has only the sections on cost and quality, and needs no model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jinja2 import Environment

from brainsweep.analysis.baselines import get_encoder_types
from brainsweep.analysis.maps import VoxelMap
from brainsweep.analysis.metrics import MACRO_TASK, get_metric_labels
from brainsweep.analysis.robustness import MIN_UNSTEADY_SHIFT
from brainsweep.analysis.study import TaskAnalysis
from brainsweep.analysis.training_runs import PretrainingRun
from brainsweep.analysis.verdicts import ADAPTATION_SUBJECT_COUNT
from brainsweep.cohorts.plan import Plan
from brainsweep.config.base import SEGMENTED_LEVEL
from brainsweep.config.probes import DECODER_PROBE, HEAD_PROBE
from brainsweep.estimators.harmonisation import MIN_SUBJECTS_PER_SITE
from brainsweep.report import charts, paper_charts
from brainsweep.report.answer import VERDICT_TEXTS, format_answer_text, list_pretraining_warnings
from brainsweep.report.environment import create_environment
from brainsweep.report.figures import FigureWriter
from brainsweep.report.map_figures import draw_maps
from brainsweep.report.methods_text import compose_methods_text
from brainsweep.report.pictures import render_slices
from brainsweep.report.quality import QualitySection, list_scan_warnings
from brainsweep.report.tables import convert_to_records
from brainsweep.report.task_plots import get_calibration_caption, get_prediction_caption
from brainsweep.report.task_section import SegmentationExample, build_score_rows, build_task_section


@dataclass(frozen=True)
class PreprocessingContent:
    """What both pages show of the preprocessing.

    Attributes
    ----------
    cost
        The rows of cost.tsv.
    steps
        The names of the steps that were timed.
    quality
        The section on quality.
    """

    cost: pd.DataFrame
    steps: list[str]
    quality: QualitySection


class MvrExample(NamedTuple):
    """What MVR makes of one held-out scan.

    Attributes
    ----------
    method, level, scan_name
        The method, its level and the scan.
    components : ndarray of shape (view_count, component_count, height, width)
        The images that the 2D encoder is given.
    scales_mm
        The scales of smoothing. There may be none.
    smoothed_slices : ndarray of shape (1 + len(scales_mm), x, y)
        An axial slice, and then the same slice at each scale.
    """

    method: str
    level: str
    scan_name: str
    components: np.ndarray
    scales_mm: Sequence[float]
    smoothed_slices: np.ndarray


@dataclass(frozen=True)
class ReportContent:
    """Everything that index.html is made from.

    Attributes
    ----------
    preprocessing
        The cost and the quality of the volumes.
    tables
        Every table in `TABLE_COLUMNS`, with at least its leading columns.
    task_analyses
        What the analysis found for each task.
    pretraining_runs, voxel_maps
        One item for each row of pretraining.tsv, and of maps.tsv.
    segmentation_examples
        The scans to picture, by the name of a segmentation task.
    mvr_example
        None if the study has no MVR method.
    encoder_type
        The `model_type` of the 2D encoder. Empty if it is unknown or unused.
    provenance
        The contents of provenance.json.
    """

    preprocessing: PreprocessingContent
    tables: Mapping[str, pd.DataFrame]
    task_analyses: Sequence[TaskAnalysis]
    pretraining_runs: Sequence[PretrainingRun]
    voxel_maps: Sequence[VoxelMap]
    segmentation_examples: Mapping[str, Sequence[SegmentationExample]]
    mvr_example: MvrExample | None
    encoder_type: str
    provenance: dict[str, Any]


class RenderedReport(NamedTuple):
    """The contents of index.html and of answer.txt."""

    html: str
    answer_text: str


def render_report(plan: Plan, content: ReportContent, figure_directory: Path, qc_path: Path) -> RenderedReport:
    """Draw every figure, and render the whole report.

    Parameters
    ----------
    plan
        The resolved study.
    content
        The results to show.
    figure_directory
        Where the figures' files are saved.
    qc_path
        The path of qc.tsv, which a warning may refer to.

    Returns
    -------
    RenderedReport
        The page, and the answer for the terminal.
    """
    tables = _prepare_page_tables(content)
    figures = FigureWriter(figure_directory, list(plan.study.methods))
    tables["maps"] = draw_maps(figures, tables["maps"], content.voxel_maps, plan.study.preprocessing.template)
    _draw_study_figures(plan, content, figures)
    sections = []
    for analysis in content.task_analyses:
        examples = content.segmentation_examples.get(analysis.results.name, [])
        sections.append(build_task_section(plan, analysis, tables, examples, figures))

    records = {name: convert_to_records(table) for name, table in tables.items()}
    quality = content.preprocessing.quality
    pretraining_warnings = list_pretraining_warnings(records["pretraining"])
    answer_text = format_answer_text(
        {section.name: section.answer for section in sections},
        [*pretraining_warnings, *list_scan_warnings(plan, quality, qc_path)],
    )

    version = content.provenance["versions"]["brainsweep"]
    macro_summary = tables["summary"][tables["summary"].task == MACRO_TASK]
    html = _render_page(
        plan,
        content.preprocessing,
        is_full_report=True,
        sections=sections,
        tables=records,
        figures=figures.saved,
        pretraining_warnings=pretraining_warnings,
        macro_rows=build_score_rows(macro_summary, pd.DataFrame()),
        mvr_example=content.mvr_example,
        methods_text=compose_methods_text(plan, version, content.encoder_type, quality.status_counts, sections),
        provenance=content.provenance,
    )
    return RenderedReport(html, answer_text)


def render_cost_page(plan: Plan, preprocessing: PreprocessingContent) -> str:
    """Render cost.html, which shows only the cost and the quality of the `preprocessing`."""
    return _render_page(plan, preprocessing, is_full_report=False, sections=[])


def _prepare_page_tables(content: ReportContent) -> dict[str, pd.DataFrame]:
    """Drop metrics.tsv, which is long and is not shown, and add a `picture` to each pretraining run."""
    tables = {name: table for name, table in content.tables.items() if name != "metrics"}

    sample_slices = [run.history.sample_slices if run.history else None for run in content.pretraining_runs]
    sample_pictures = [None if slices is None else render_slices(slices) for slices in sample_slices]
    tables["pretraining"] = tables["pretraining"].assign(picture=sample_pictures)
    return tables


def _draw_study_figures(plan: Plan, content: ReportContent, figures: FigureWriter) -> None:
    """Draw the figures that belong to no single task."""
    tables = content.tables
    charts.draw_utility(figures, tables["utility"])
    charts.draw_learning_curves(figures, tables["curves"])

    pretrained_methods = [name for name, kind in get_encoder_types(plan.study).items() if kind == "ours"]
    paper_charts.draw_utility_gap(figures, tables["utility"], tables["sensitivity"], pretrained_methods)
    paper_charts.draw_level_gains(figures, tables["level_gains"], content.preprocessing.cost)
    paper_charts.draw_objectives(figures, tables["level_gains"])

    example = content.mvr_example
    if example is not None:
        paper_charts.draw_components(figures, example.components)
        if example.scales_mm:
            paper_charts.draw_scale_space(figures, example.smoothed_slices, example.scales_mm)


def _render_page(plan: Plan, preprocessing: PreprocessingContent, **variables: object) -> str:
    """Render page.html with the variables that both pages have, and the further `variables`."""
    template = _create_report_environment().get_template("page.html")
    return template.render(
        study=plan.study,
        cost=convert_to_records(preprocessing.cost),
        steps=preprocessing.steps,
        quality=preprocessing.quality,
        **variables,
    )


def _create_report_environment() -> Environment:
    """Create the Jinja environment, with the filters and the constants that only the report's templates use."""
    environment = create_environment()
    filters = [get_calibration_caption, get_prediction_caption]
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals |= {
        "ADAPTATION_SUBJECT_COUNT": ADAPTATION_SUBJECT_COUNT,
        "MAX_COMPONENTS_SHOWN": paper_charts.MAX_COMPONENTS_SHOWN,
        "MAX_POINTS_PER_GROUP": charts.MAX_POINTS_PER_GROUP,
        "METRIC_LABELS": get_metric_labels(),
        "MIN_SUBJECTS_PER_SITE": MIN_SUBJECTS_PER_SITE,
        "MIN_UNSTEADY_SHIFT": MIN_UNSTEADY_SHIFT,
        "NETWORK_PROBES": (HEAD_PROBE, DECODER_PROBE),
        "SEGMENTED_LEVEL": SEGMENTED_LEVEL,
        "VERDICT_TEXTS": VERDICT_TEXTS,
    }
    return environment
