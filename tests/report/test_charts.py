"""What the charts draw."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

from brainsweep.report.charts import draw_cost_frontier
from brainsweep.report.figures import FigureWriter
from brainsweep.report.task_plots import PredictionPanel, plot_predictions, plot_reliability_curve
from tests.analysis.support import AGE_TASK, SEX_TASK
from tests.report.test_answer import RECOMMENDATION
from tests.studies import skip_figure_rendering


def test_roc_curve_weights_subjects_as_the_score_does():
    subjects = np.concatenate([np.zeros(20, int), np.arange(1, 41)])  # subject 0 has 20 visits
    targets = subjects % 2
    weights = np.where(subjects == 0, 1 / 20, 1)
    scores = (0.3 * targets + 0.7 * np.random.default_rng(0).random(60)).round(1)
    panel = PredictionPanel(
        targets=targets,
        outputs=np.column_stack([1 - scores, scores]),
        subjects=subjects,
        fold_indices=[np.arange(60)],
        threshold=0.5,
        is_external=False,
    )
    axes = Figure().add_subplot()
    plot_predictions(axes, SEX_TASK, panel)

    _, curve, operating_point = axes.lines  # the first is the diagonal
    false_positive_rates, true_positive_rates = curve.get_data()
    expected_area = roc_auc_score(targets, scores, sample_weight=weights)
    assert np.trapezoid(true_positive_rates, false_positive_rates) == pytest.approx(expected_area)

    expected_rates = [
        np.average(scores[targets == label] >= 0.5, weights=weights[targets == label]) for label in (0, 1)
    ]
    assert np.ravel(operating_point.get_data()) == pytest.approx(expected_rates)

    band = axes.collections[0].get_paths()[0]
    assert band.contains_point((0.2, np.interp(0.2, false_positive_rates, true_positive_rates)))


@pytest.mark.parametrize("expected_slope", [1, 2], ids=["true probabilities", "halved probabilities"])
def test_reliability_curve_has_the_slope_of_the_miscalibration(expected_slope):
    rng = np.random.default_rng(0)
    probabilities = rng.random((5000, 1))
    observed = (rng.random(probabilities.shape) < probabilities).astype(float)
    axes = Figure().add_subplot()
    plot_reliability_curve(axes, observed, probabilities / expected_slope, np.ones(5000), label="")
    (line,) = axes.lines
    assert line.get_ydata() == pytest.approx(expected_slope * line.get_xdata(), abs=0.06)


def test_recommended_point_is_drawn_above_all_others(tmp_path):
    ranking = pd.DataFrame({"method": ["voxels", "mvr"], "level": "P2", "seconds_per_scan": 1, "score": 5})
    ranking = ranking.assign(score_ci_low=4, score_ci_high=6, on_frontier=False)  # as when a table of features wins
    figures = FigureWriter(tmp_path, ["voxels", "mvr"])
    with skip_figure_rendering() as save_figure:
        draw_cost_frontier(figures, AGE_TASK, ranking, RECOMMENDATION | {"task": "age", "score": 5, "subjects": 9})
    _, figure = save_figure.call_args.args
    top_line = sorted(figure.axes[0].lines, key=lambda line: line.zorder)[-1]
    assert top_line.get_color() == figures.method_styles["voxels"]["color"]
