"""What every registered method, task and probe must do, and adding one of each as docs/extending.md says."""

import pickle
import re
import shutil
from typing import get_args

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.base import clone

from brainsweep.config.base import EncoderSettings, PreprocessingSettings
from brainsweep.config.methods.base import EncoderShape
from brainsweep.config.methods.registry import METHOD_SETTINGS
from brainsweep.config.probes import PROBES
from brainsweep.config.tasks import TASK_SETTINGS
from brainsweep.estimators.factory import get_probe_class
from brainsweep.report.task_plots import PredictionPanel, plot_predictions
from brainsweep.tasks.factory import create_task
from brainsweep.utils import paths
from tests.estimators.support import create_family, simulate_dataset
from tests.studies import REPOSITORY, SmallStudy, read_result_table

REQUIRED_METHOD_FIELDS = {"weights": "weights.pt", "build": "a:b", "table": "features.tsv"}
CASE_COUNT = 20
TRUTHS_BY_KIND = {
    "classification": ["a", "b"] * (CASE_COUNT // 2),
    "regression": list(range(CASE_COUNT)),
    "segmentation": ["mask.nii"] * CASE_COUNT,
    "survival": [f"{time}+" if time % 3 else time for time in range(CASE_COUNT)],
}


@pytest.mark.parametrize("settings_class", METHOD_SETTINGS, ids=lambda settings_class: settings_class.__name__)
def test_method_settings_meet_the_contract(settings_class):
    fields = {name: value for name, value in REQUIRED_METHOD_FIELDS.items() if name in settings_class.model_fields}
    kind = get_args(settings_class.model_fields["kind"].annotation)[0]
    settings = settings_class(kind=kind, **fields)
    assert settings_class.model_validate_json(settings.model_dump_json()) == settings
    assert settings.describe()
    if settings.uses_network:
        assert settings.estimate_operations(PreprocessingSettings(), EncoderSettings(), EncoderShape()) > 0

    next_version_class = type(
        "NextVersion", (settings_class,), {"version": settings.version + 1, "__module__": __name__}
    )
    next_version = next_version_class(**settings.model_dump())
    assert next_version.parameters != settings.parameters
    assert next_version.fit_parameters != settings.fit_parameters
    assert next_version.feature_parameters != settings.feature_parameters


@pytest.mark.parametrize("kind", TASK_SETTINGS)
def test_task_meets_the_contract(kind):
    settings_class = TASK_SETTINGS[kind]
    fields = {name: name for name, field in settings_class.model_fields.items() if field.is_required()}
    task = create_task(settings_class.model_validate(fields), ["a", "b"] if kind == "classification" else [])
    targets = task.encode_targets(TRUTHS_BY_KIND[kind])
    weights = np.full(CASE_COUNT, 1 / CASE_COUNT)
    baseline_output = task.compute_baseline_output(targets, weights)
    outputs = np.random.default_rng(0).random((CASE_COUNT, len(baseline_output)))

    metrics = task.compute_metrics(targets, outputs, weights, None, baseline_output)
    assert {metric.name for metric in task.metrics} <= metrics.keys()
    mean_case_score = task.compute_case_scores(targets, outputs, weights) @ weights
    assert mean_case_score == pytest.approx(metrics[task.primary_metric.name])
    assert {len(values) for values in task.get_output_columns(outputs, None).values()} == {CASE_COUNT}

    axes = Figure().subplots()
    cases = np.arange(CASE_COUNT)
    panel = PredictionPanel(
        targets=targets, outputs=outputs, subjects=cases, fold_indices=[cases], threshold=None, is_external=False
    )
    plot_predictions(axes, task, panel)
    assert axes.has_data()
    assert axes.get_xlabel()


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("probe_name", PROBES)
def test_probe_meets_the_contract(probe_name, class_count):
    X, y = simulate_dataset(class_count, 90, 20)
    X[:, 1:] += 10 * np.outer(y - y.mean(), np.linspace(-1, 1, 19))  # so strong that one subject per class shows it
    X_original = X.copy()
    X_train, X_test = np.split(X, [60])
    y_train, y_test = np.split(y, [60])
    probe = get_probe_class(probe_name)(create_family(class_count))

    outputs = clone(probe).fit(X_train, y_train).predict_variants(X_test)
    assert outputs.shape[1:] == (30, class_count or 1)
    if class_count:
        assert np.allclose(outputs.sum(axis=2), 1)

    unpickled_probe = pickle.loads(pickle.dumps(probe.fit(X_train, y_train)))
    reloaded_probe = clone(probe).load_arrays(unpickled_probe.to_arrays())
    np.testing.assert_array_equal(reloaded_probe.predict_variants(X_test), outputs)
    assert np.corrcoef(probe.predict(X_test), y_test)[0, 1] > 0.7
    np.testing.assert_array_equal(X, X_original)
    assert probe.description


def apply_extension_guide(package_directory):
    """Make the edits of docs/extending.md in a copy of the package."""
    guide = (REPOSITORY / "docs/extending.md").read_text()
    code_block = r":\n\n```python\n(.*?)```"
    for file_name, code in re.findall(rf"Write `(\S+)`{code_block}", guide, re.DOTALL):
        (package_directory / file_name).write_text(code)
    for variable, file_name, code in re.findall(rf"Above `(\w+)` in `(\S+)`, insert{code_block}", guide, re.DOTALL):
        path = package_directory / file_name
        path.write_text(path.read_text().replace(f"\n{variable}", f"\n{code}\n{variable}", 1))
    for line, variable, file_name in re.findall(r"Add `(.*?)` to `(\w+)` in `(\S+)`", guide):
        path = package_directory / file_name
        path.write_text(re.sub(rf"(?m)^{variable}\b.* = .$", rf"\g<0>\n    {line}", path.read_text()))


def test_documented_method_probe_level_and_task_run_in_a_study(tmp_path):
    package_directory = shutil.copytree(REPOSITORY / "src/brainsweep", tmp_path / "src/brainsweep")
    apply_extension_guide(package_directory)
    study = SmallStudy(tmp_path / "study", "unused/model")
    study.environment["PYTHONPATH"] = str(package_directory.parent)
    study.settings |= {"folds": 2, "levels": ["P8"], "methods": ["histogram"], "probes": ["tree"]}
    for row in study.tables["main"]:
        row["lesions"] = 30 if row["group"] == "ill" else 1
    study.settings["tasks"]["lesions"] = {"cohort": "main", "target": "lesions", "kind": "count"}
    study.run_snakemake()

    ranking = read_result_table(study.directory, paths.get_report_table_path("ranking")).set_index("task")
    assert ranking[["method", "level", "probe"]].to_numpy().tolist() == [["histogram", "P8", "tree"]] * 2
    assert ranking.score["group"] > 0.8
    baseline_error = (np.log1p(30) - np.log1p(1)) / 2
    assert ranking.score["lesions"] < baseline_error / 2
    page = (study.directory / paths.INDEX_PATH).read_text()
    for expected in ("a histogram of 16 bins", "a decision stump", "P2 + smoothing", "log count"):
        assert expected in page
