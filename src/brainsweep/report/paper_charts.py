"""Draw the two papers' own figures from a study's results.

The papers are arXiv 2606.08164, on the cost and utility of preprocessing, and arXiv 2609.35405, on MVR.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from brainsweep.analysis.baselines import EITHER_OBJECTIVE
from brainsweep.analysis.metrics import get_metric_labels
from brainsweep.config.base import NATIVE_LEVEL, SEGMENTED_LEVEL
from brainsweep.config.methods.planar import VIEW_NAMES
from brainsweep.report.figures import ACCENT_COLOUR, NEUTRAL_COLOUR, FigureWriter
from brainsweep.report.formatting import format_number

ROW_HEIGHT_INCHES = 0.24
MAX_COMPONENTS_SHOWN = 5


def draw_utility_gap(
    figures: FigureWriter, utility: pd.DataFrame, sensitivity: pd.DataFrame, method_names: Collection[str]
) -> None:
    """Draw figure 1 of arXiv 2606.08164: what the best level adds, and the sensitivity in each evaluation unit.

    Parameters
    ----------
    figures
        Saves the figure as `utility-gap`, unless none of the methods has a utility.
    utility, sensitivity
        The rows of utility.tsv and sensitivity.tsv.
    method_names
        The methods to draw.
    """
    best = utility[utility.best.eq(True) & utility.method.isin(method_names)]
    if best.empty:
        return
    positions = np.arange(len(best))
    baseline_percentages = 100 * (best.utility - best.gain)
    gain_labels = [f"{row.baseline} → {row.level}: {100 * row.gain:+.1f}" for row in best.itertuples()]
    gains = ", ".join(f"{row.method} {100 * row.gain:+.1f} points at {row.level}" for row in best.itertuples())
    alt_text = f"Bar chart of the utility that the best level adds ({gains}), and box plots of the worst level's loss."

    with figures.create_figure("utility-gap", 3.3, 2.7, 2, alt_text=alt_text) as (gain_axes, loss_axes):
        gain_axes.bar(positions, baseline_percentages, 0.6, color=NEUTRAL_COLOUR)
        gain_bars = gain_axes.bar(positions, 100 * best.gain, 0.6, bottom=baseline_percentages, color=ACCENT_COLOUR)
        gain_axes.bar_label(gain_bars, gain_labels)
        gain_axes.set(title="What the best level adds", ylabel="Total utility (%)", ylim=(0, 110))

        for position, method in enumerate(best.method):
            losses = 100 * sensitivity.loss[sensitivity.method == method].to_numpy(float)
            jitter = np.linspace(-0.15, 0.15, len(losses))
            loss_axes.boxplot(losses, positions=[position], widths=0.5, showfliers=False, medianprops={"color": "k"})
            loss_axes.plot(position + jitter, losses, ls="", ms=3, **figures.method_styles[method])
        loss_axes.set(title="Sensitivity in each unit", ylabel="Loss at the worst level (%)")

        for axes in (gain_axes, loss_axes):
            axes.set_xticks(positions, list(best.method))


def draw_level_gains(figures: FigureWriter, level_gains: pd.DataFrame, cost: pd.DataFrame) -> None:
    """Draw figure 3 of arXiv 2606.08164: each level's relative cost, and the best level's gain in each protocol.

    Parameters
    ----------
    figures
        Saves the figure as `level-gains`, unless there are no gains.
    level_gains, cost
        The rows of level_gains.tsv and cost.tsv.
    """
    rows = level_gains[level_gains.method == EITHER_OBJECTIVE]
    if rows.empty:
        return
    baseline = rows.baseline.iloc[0]
    seconds = cost.dropna(subset="seconds_per_scan").set_index("level").seconds_per_scan
    cost_ratios = seconds.drop([NATIVE_LEVEL, SEGMENTED_LEVEL], errors="ignore") / seconds[baseline]
    gain_percentages = (100 * rows.relative_gain.astype(float).fillna(0)).set_axis(_label_protocols(rows))
    gain_labels = [f"{level}, {gain:.1f}" for level, gain in zip(rows.level, gain_percentages, strict=True)]
    height = 1 + ROW_HEIGHT_INCHES * max(len(rows), len(cost_ratios))
    alt_text = (
        f"Bar charts of each level's cost, up to {cost_ratios.max():.1f} times that of {baseline}, and of the best "
        f"level's gain, up to {gain_percentages.max():.1f} %."
    )

    with figures.create_figure("level-gains", 3.7, height, 2, alt_text=alt_text) as (cost_axes, gain_axes):
        _plot_horizontal_bars(cost_axes, cost_ratios, [f"{ratio:.2f}×" for ratio in cost_ratios], NEUTRAL_COLOUR)
        cost_axes.set(title="(a) Cost", xlabel=f"Preprocessing time, relative to {baseline}")
        _plot_horizontal_bars(gain_axes, gain_percentages, gain_labels, ACCENT_COLOUR)
        gain_axes.set(title="(b) The best level", xlabel=f"Gain over the best model at {baseline} (%)")


def draw_objectives(figures: FigureWriter, level_gains: pd.DataFrame) -> None:
    """Draw figure 4 of arXiv 2606.08164: each pretraining objective's score at the baseline and at its best level.

    Parameters
    ----------
    figures
        Saves the figure as `objectives`, unless there are no gains.
    level_gains
        The rows of level_gains.tsv.
    """
    rows = level_gains[level_gains.method != EITHER_OBJECTIVE]
    if rows.empty:
        return
    rows = rows.assign(protocol=_label_protocols(rows))
    height = 0.9 + ROW_HEIGHT_INCHES * rows.method.nunique()
    alt_text = (
        f"Dot plots of the scores of {', '.join(rows.method.unique())} at the baseline level and at the best level, "
        "with a panel for each task and probe."
    )

    with figures.create_figure("objectives", 2.5, height, rows.protocol.nunique(), alt_text=alt_text) as panels:
        for axes, (protocol, objectives) in zip(panels, rows.groupby("protocol", sort=False), strict=True):
            for position, row in enumerate(objectives.itertuples()):
                style = figures.method_styles[row.method]
                axes.plot([row.baseline_score, row.score], [position, position], markevery=[1], lw=1, **style)
                axes.plot(row.baseline_score, position, mfc="white", zorder=1.9, ms=8, **style)
                text = f"{row.level}, {format_number(row.score)}"
                axes.annotate(text, (row.score, position), (0, 5), textcoords="offset points", ha="center", fontsize=7)
            metric_label = get_metric_labels()[objectives.metric.iloc[0]]
            axes.set_yticks(range(len(objectives)), list(objectives.method))
            axes.set(title=protocol, xlabel=metric_label, ylim=(len(objectives) - 0.5, -0.9), xmargin=0.3)


def draw_scale_space(figures: FigureWriter, smoothed: np.ndarray, scales_mm: Sequence[float]) -> None:
    """Draw figure 3a of arXiv 2609.35405: a slice at each scale of smoothing, and the differences between scales.

    Parameters
    ----------
    figures
        Saves the figure as `mvr-scales`.
    smoothed : ndarray of shape (1 + len(scales_mm), x, y)
        An axial slice, and then the same slice at each scale.
    scales_mm
        The standard deviations of the Gaussian kernels.
    """
    smoothed_images = colormaps["gray"]((smoothed - smoothed.min()) / np.ptp(smoothed))
    differences = np.concatenate([np.zeros_like(smoothed[:1]), smoothed[:-1] - smoothed[1:]])
    difference_ranges = 2 * np.abs(differences).max(axis=(1, 2), keepdims=True) + 1e-12
    difference_images = colormaps["bwr"](0.5 + differences / difference_ranges)
    column_labels = ["slice", *(f"σ = {scale:g} mm" for scale in scales_mm)]
    images = np.stack([smoothed_images, difference_images])
    alt_text = (
        f"An axial brain slice that is smoothed by {', '.join(f'{scale:g}' for scale in scales_mm)} mm in turn, above "
        "the detail that each step removes."
    )
    _draw_mosaic(figures, "mvr-scales", images, ["smoothed", "taken away"], column_labels, alt_text)


def draw_components(figures: FigureWriter, components: np.ndarray) -> None:
    """Draw figure 3b of arXiv 2609.35405: the first images that MVR gives the encoder, in each view.

    Parameters
    ----------
    figures
        Saves the figure as `mvr-components`.
    components : ndarray of shape (view_count, component_count, height, width)
        Intensities in [0, 1].
    """
    components = components[:, :MAX_COMPONENTS_SHOWN]
    column_labels = ["base", *(f"detail {index}" for index in range(1, components.shape[1]))]
    alt_text = (
        f"A grid of grey images of one brain: its base image and then its details, by view ({', '.join(VIEW_NAMES)})."
    )
    _draw_mosaic(figures, "mvr-components", colormaps["gray"](components), VIEW_NAMES, column_labels, alt_text)


def _label_protocols(rows: pd.DataFrame) -> list[str]:
    """Label each row by its task, and by its probe or its number of shots."""
    labels = []
    for row in rows.itertuples():
        probe = row.probe if pd.isna(row.shots) else f"{row.shots:.0f}-shot"
        labels.append(f"{row.task}, {probe}")
    return labels


def _plot_horizontal_bars(axes: Axes, values: pd.Series, bar_labels: list[str], colour: str) -> None:
    """Plot a labelled bar for each of `values`, from the top down, with their index as the tick labels."""
    bars = axes.barh(range(len(values)), values, 0.7, color=colour)
    axes.bar_label(bars, bar_labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(values)), list(values.index))
    axes.set(ylim=(len(values) - 0.5, -0.5), xlim=(0, 1.35 * values.max() or 1))


def _draw_mosaic(
    figures: FigureWriter,
    name: str,
    images: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    alt_text: str,
) -> None:
    """Draw a grid of RGBA `images`, which have the shape (row_count, column_count, x, y, 4)."""
    upright_images = np.rot90(images, axes=(2, 3))
    mosaic = np.vstack([np.hstack(list(row)) for row in upright_images])
    width = 0.3 + 1.1 * len(column_labels)
    height = 0.3 + 1.1 * len(row_labels)
    with figures.create_figure(name, width, height, alt_text=alt_text) as (axes,):
        axes.imshow(mosaic, interpolation="none", extent=(0, len(column_labels), len(row_labels), 0))
        axes.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels)
        axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels, rotation=90, va="center")
        axes.tick_params(length=0, labeltop=True, labelbottom=False, labelsize=8)
        axes.spines[:].set_visible(False)
