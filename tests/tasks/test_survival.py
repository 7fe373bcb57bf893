"""The events, the C-index and the Kaplan–Meier curves of a survival task."""

from pathlib import Path

import numpy as np
import pytest
from lifelines.utils import concordance_index
from matplotlib.figure import Figure
from statsmodels.duration.survfunc import SurvfuncRight

from brainsweep.config.tasks import SurvivalSettings
from brainsweep.report.task_plots import PredictionPanel, plot_predictions
from brainsweep.tables.table import Row, Table
from brainsweep.tasks.survival import SurvivalTask
from brainsweep.utils.errors import UserError
from tests.estimators.support import simulate_survival_dataset

TASK = SurvivalTask(SurvivalSettings(cohort="a", target="months", event="died"))


def read_event_flags(column, values, times=(3, 4, 5), **settings):
    """Read a table whose event column holds `values`, and return 1 or 0 for each row that has a truth."""
    path = Path("a.csv")
    rows = [Row(path, index, {"months": str(times[index]), column: value}) for index, value in enumerate(values)]
    task = SurvivalTask(SurvivalSettings(cohort="a", target="months", event=column, **settings))
    truths = task.read_truths(Table(path, ["months", column], rows), "life")
    return task.encode_targets(list(truths.values()))[:, 1].tolist()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("died", ["1.0", "0", "NA"]),
        ("died", ["Yes", "no"]),
        ("event", ["True", "False"]),
        ("censored", ["Dead", "alive"]),
        ("os_status", ["1:DECEASED", "0:LIVING"]),
        ("os_status", ["0:DECEASED", "1:LIVING"]),
        ("dfs_status", ["1:Recurred/Progressed", "0:DiseaseFree"]),
        ("1-dead 0-alive", ["1", "0"]),
    ],
)
def test_read_truths_infers_unambiguous_events(column, values):
    assert read_event_flags(column, values) == [1, 0]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("status", ["2", "1"]),
        ("status", ["2", "1", "0"]),
        ("status", ["relapsed", "dead", "alive"]),
        ("censored", ["0", "1"]),
        ("cnsr", ["0", "1"]),
        ("is_alive", ["no", "yes"]),
        ("survived", ["0", "1"]),
        ("0-dead 1-alive", ["0", "1"]),
        ("alive=1 dead=0", ["0", "1"]),
    ],
)
def test_read_truths_requires_event_values_for_ambiguous_events(column, values):
    with pytest.raises(UserError, match="event_values"):
        read_event_flags(column, values)
    assert read_event_flags(column, values, event_values=values[0])[:2] == [1, 0]


def test_read_truths_rejects_missing_codes_typos_and_negative_times():
    with pytest.raises(UserError, match="may mean no value"):
        read_event_flags("died", ["dead", "alive", "unknown"], event_values="dead")
    with pytest.raises(UserError, match="lacks 'daed'"):
        read_event_flags("died", ["dead", "alive"], event_values=["dead", "daed"])
    with pytest.raises(UserError, match="negative"):
        read_event_flags("died", ["1", "0"], times=(3, -2.5))


def test_c_index_matches_lifelines():
    X, targets = simulate_survival_dataset()
    risks = X[:, :1].round()  # so that risks are tied, as the times are
    counts = 1 + np.arange(len(X)) % 3

    actual = TASK.compute_metrics(targets, risks, counts.astype(float), None, np.zeros(1))["c_index"]

    times, events = targets.repeat(counts, 0).T
    assert actual == pytest.approx(concordance_index(times, -risks[:, 0].repeat(counts), events))


def test_standard_errors_match_the_spread_over_samples():
    c_indices = []
    c_index_errors = []
    null_associations = []
    for seed in range(300):
        X, targets = simulate_survival_dataset(120, seed=seed)
        case_scores = TASK.compute_case_scores(targets, X[:, :1], np.full(120, 1 / 120))
        c_indices.append(case_scores.mean())
        c_index_errors.append(case_scores.std() / 120**0.5)
        null_associations.append(TASK.compute_rank_association(targets, X[:, 1:2], np.ones(120)))

    assert np.mean(c_index_errors) == pytest.approx(np.std(c_indices), rel=0.15)
    null_values, null_errors = np.transpose(null_associations)
    assert null_errors.mean() == pytest.approx(null_values.std(), rel=0.15)


def test_c_index_is_undefined_without_a_comparable_pair():
    targets = TASK.encode_targets(["1+", "2+", 3.0])

    assert TASK.count_limiting_subjects(targets, np.arange(3)) == 0
    assert TASK.compute_metrics(targets, np.arange(3.0)[:, None], np.ones(3), None, np.zeros(1)) == {}


def test_prediction_shift_is_the_fraction_of_reordered_pairs():
    perturbed_outputs = np.array([[0], [-1.5], [9]])
    held_out_outputs = np.arange(5.0)[:, None]

    actual = TASK.compute_prediction_shifts(np.zeros((3, 1)), perturbed_outputs, held_out_outputs, None)

    assert actual == pytest.approx([0, 4 / 20, 10 / 20])


def test_kaplan_meier_curve_matches_statsmodels():
    X, targets = simulate_survival_dataset(120)
    rows = np.arange(120)
    panel = PredictionPanel(
        targets=targets, outputs=X[:, :1], subjects=rows, fold_indices=[rows], threshold=None, is_external=False
    )
    axes = Figure().subplots()

    plot_predictions(axes, TASK, panel)

    (line,) = (line for line in axes.lines if line.get_label() == "high risk")
    survival_by_time = dict(line.get_xydata())
    high_risk_rows = X[:, 0].argsort()[80:]
    expected = SurvfuncRight(*targets[high_risk_rows].T)
    assert [survival_by_time[time] for time in expected.surv_times] == pytest.approx(expected.surv_prob)
