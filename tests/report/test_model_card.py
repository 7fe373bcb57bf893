"""The cards of a study's models, and the page of `predict --report`, for each kind of task."""

import json
import re
from html import unescape
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.table_studies import DEFAULT_OPTIONS, TASKS, run_study, write_study
from brainsweep.cli.app import app
from brainsweep.cohorts.resolve import resolve_study
from brainsweep.config.loading import load_study
from brainsweep.execution.graph import JobGraph
from brainsweep.execution.jobs.cards import list_card_paths
from brainsweep.inference.adaptation import adapt_model
from brainsweep.inference.card import CardSection, ModelCard, format_markdown
from brainsweep.inference.description import read_description
from brainsweep.inference.distributions import PERCENTILES
from brainsweep.preprocess.io.volumes import write_volume
from brainsweep.report.card_scores import ModelEvidence, list_score_warnings, summarise_score
from brainsweep.report.model_card import _summarise_column
from brainsweep.report.position_chart import build_position_chart, describe_position
from brainsweep.utils import paths
from tests.preprocess.contrast_heads import make_head_with_contrast
from tests.released import RELEASED_DIRECTORY
from tests.studies import read_result_table, skip_figure_rendering
from tests.support import make_ellipsoid, save_nifti
from tests.table_studies import create_cohort

STUDY_TASKS = {
    "age": TASKS["train_on"] | {"unit": "years"},
    "diagnosis": TASKS["two classes"],
    "stage": TASKS["three classes"],
    "life": TASKS["survival"],
}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Run a study of a table with `STUDY_TASKS` and the external cohort `other`, and write new.csv for `predict`."""
    directory = tmp_path_factory.mktemp("cards")
    tables = {"main": create_cohort(), "other": create_cohort("other", 40, seed=1)}
    study_path = write_study(directory, tables, DEFAULT_OPTIONS)
    settings = yaml.safe_load(study_path.read_text())
    settings["tasks"] = {name: task | {"cohort": "main", "external": ["other"]} for name, task in STUDY_TASKS.items()}
    settings["tasks"]["life"]["external"] = []
    study_path.write_text(yaml.safe_dump(settings))
    with skip_figure_rendering():
        run_study(study_path)
    tables["other"][:2].assign(subject=["<b>first</b>", "second"], f0=[0, None]).to_csv(
        directory / "new.csv", index=False
    )
    tables["other"].query("group == 'CN'").assign(site="x").to_csv(directory / "local.csv", index=False)
    return directory


def get_model_directory(study_directory, task):
    return study_directory / paths.get_model_description_path(task, "features", "none", "linear").parent


def read_card_text(model_directory):
    return (model_directory / "README.md").read_text(encoding="utf-8")


def read_rows(study_directory, table_name, task):
    table = read_result_table(study_directory, paths.get_report_table_path(table_name))
    return table[(table.task == task) & (table.probe == "linear")]


def predict_with_report(report_directory, *arguments):
    """Run `predict --report`, and return the result, its rows, and the page's text in each visit's section."""
    result = CliRunner().invoke(app, ["predict", *map(str, arguments), "--report", str(report_directory)])
    header, *lines = (line.split("\t") for line in result.stdout.splitlines())
    html = (report_directory / "index.html").read_text(encoding="utf-8")
    assert "This is research software" in html
    assert not re.search(r'(src|href)="(?!data:|#)', html)
    sections = re.findall(r'<section class="visit".*?</section>', html, re.DOTALL)
    texts = [" ".join(unescape(re.sub(r"<(?!img)[^>]*>", "", section)).split()) for section in sections]
    return result, [dict(zip(header, line, strict=True)) for line in lines], texts


@pytest.mark.parametrize("task", STUDY_TASKS)
def test_card_has_the_scores_of_the_tables_and_no_subject(study_directory, task):
    card = read_card_text(get_model_directory(study_directory, task))
    expected = {"main": read_rows(study_directory, "ranking", task).iloc[0][["score", "score_ci_low", "score_ci_high"]]}
    for _, row in read_rows(study_directory, "external", task).iterrows():
        expected[row.cohort] = row[["score", "ci_low", "ci_high"]]
        assert f"- other: {row.verdict}, because {row.reason}." in card
    assert ("It was not tested outside main" in card) == (task == "life")
    for cohort, values in expected.items():
        actual = re.search(rf"\| {cohort} \(.*?\| ([\d.]+) \(([\d.]+) to ([\d.]+)\)", card).groups()
        assert list(map(float, actual)) == pytest.approx(values.tolist(), abs=0.005 if task == "age" else 0.0005)
    assert "research software" in card
    assert not re.search(r"(main|other)(\d{3}|-f\d)", card)


def test_card_describes_only_the_controls_that_the_model_was_fitted_on(study_directory):
    controls = pd.read_csv(study_directory / "main.csv").query("group == 'CN'")
    card = read_card_text(get_model_directory(study_directory, "age"))
    assert f"gave {len(controls)} subjects. They were its controls, whose group was CN." in card
    assert f"{controls.age.mean():.2f} ± {controls.age.std():.2f}" in card
    assert "predicts “age”, in years" in card


def test_card_has_the_sensitivities_of_the_table(study_directory):
    card = read_card_text(get_model_directory(study_directory, "stage"))
    rows = read_rows(study_directory, "classes", "stage").query("metric == 'sensitivity'")
    assert len(rows) == 6
    for _, row in rows.iterrows():
        assert re.search(rf"\| {row.cohort} +\| {row['class']} +\| {row.value:.3f} \({row.ci_low:.3f} to", card)


def test_few_shot_score_is_that_of_the_most_shots_with_its_spread():
    task = read_description(RELEASED_DIRECTORY / "format-3/ensemble").create_task()
    configuration = {"method": "mvr", "level": "P2", "probe": "fewshot"}
    row = configuration | {"cohort": "main", "metric": "auroc", "sd": 0.05}
    summary = [row | {"shots": 8, "mean": 0.8}, row | {"shots": 1, "mean": 0.6}]
    tables = {"summary": summary, "ranking": [], "external": [], "recommendations": []}
    assert ModelEvidence(SimpleNamespace(task=task), configuration, tables).format_score("main") == "0.800 ± 0.050"


def test_card_warns_of_pretraining_on_an_external_cohort_and_claims_no_absent_interval():
    task = read_description(RELEASED_DIRECTORY / "format-3/ensemble").create_task()
    configuration = {"method": "encoder", "level": "P2", "probe": "linear"}
    cohorts = [SimpleNamespace(cohort=SimpleNamespace(name=name)) for name in ("main", "other")]
    tables = {
        "summary": [configuration | {"cohort": "other", "pretrained_on": 12.0}],
        "ranking": [configuration | {"cohort": "main", "score": 0.8, "score_ci_low": None, "score_ci_high": None}],
        "subjects": [{"cohort": "main", "counted": "subjects", "count": 9}],
        "external": [],
        "recommendations": [],
    }
    evidence = ModelEvidence(SimpleNamespace(task=task, all_cohorts=cohorts), configuration, tables)
    (warning,) = list_score_warnings(evidence)
    assert "pretrained on 12 of the scans that it was scored on in other" in warning
    assert summarise_score(evidence) == "On 9 held-out subjects of main, its AUROC was 0.800."


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"group": None, "count": 2, "mean": 65, "sd": 7.1, "min": 60, "max": 70}], "too few to show"),
        ([{"group": "F", "count": 1}, {"group": "no value", "count": 9}], "too few to show"),
        ([{"group": f"family {index}", "count": 1} for index in range(6)], "6 different values"),
        ([{"group": "F", "count": 2}, {"group": "M", "count": 3}], "F: 2, M: 3"),
    ],
)
def test_card_does_not_disclose_the_values_of_a_few_subjects(rows, expected):
    assert _summarise_column([{"mean": None} | row for row in rows]) == expected


def test_added_external_cohort_outdates_the_cards_and_no_model(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)
    settings = yaml.safe_load(Path("study.yaml").read_text())
    settings["tasks"]["life"]["external"] = ["other"]
    Path("extended.yaml").write_text(yaml.safe_dump(settings))
    plan, extended_plan = (resolve_study(load_study([Path(name)])).plan for name in ("study.yaml", "extended.yaml"))
    keys = JobGraph(plan).get_published_keys()
    extended_keys = JobGraph(extended_plan).get_published_keys()

    card_paths = set(map(str, list_card_paths(plan)))
    assert {path for path in keys if "models" in path and keys[path] != extended_keys[path]} == card_paths
    assert all(Path(path).exists() for path in card_paths)


def test_adapted_copy_has_one_section_on_its_latest_adaptation(study_directory, tmp_path):
    model_directory = get_model_directory(study_directory, "age")
    original_card = read_card_text(model_directory)
    local_table = pd.read_csv(study_directory / "local.csv")
    local_table[:7].to_csv(tmp_path / "fewer.csv", index=False)
    adapt_model(model_directory, study_directory / "local.csv", tmp_path / "first")
    adapt_model(tmp_path / "first", tmp_path / "fewer.csv", tmp_path / "second")

    card = read_card_text(tmp_path / "second")
    (adaptation,) = re.findall(r"## Adaptation\n.*?(?=## )", card, re.DOTALL)
    assert "fitted on 7 people" in adaptation
    assert "the rest of this card describes the original model" in adaptation
    assert card.replace(adaptation, "") == original_card == read_card_text(model_directory)


def test_users_names_stay_text_in_markdown():
    section = CardSection(heading="a_b", paragraphs=["<img> *x* `c_*`"], tables=[[["a|b"], ["[x](y)\nz"]]])
    lines = format_markdown(ModelCard(title="_t_", purpose=section)).splitlines()
    assert [line for line in lines if line] == [
        r"# \_t\_",
        "## a_b",
        r"\<img\> \*x\* `c_*`",
        r"| a\|b       |",
        "| ---------- |",
        r"| \[x\](y) z |",
    ]


def test_model_stores_the_percentiles_of_its_held_out_predictions(study_directory):
    description = json.loads((get_model_directory(study_directory, "diagnosis") / "model.json").read_text())
    predictions = read_result_table(study_directory, paths.PREDICTIONS_PATH)
    predictions = predictions.query("task == 'diagnosis' and cohort == 'main' and probe == 'linear'")
    assert [distribution["group"] for distribution in description["output_distributions"]] == ["ill", "well"]
    for distribution in description["output_distributions"]:
        scores = predictions[predictions.truth == distribution["group"]].prediction.astype(float)
        expected = np.percentile(scores, PERCENTILES, method="inverted_cdf")
        assert distribution["percentiles"][1] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("task", "format_phrases"),
    [
        (
            "age",
            lambda row: [
                f"Predicted age: {float(row['prediction']):.1f} years",
                f"90 % interval: {float(row['low']):.1f} to {float(row['high']):.1f} years",
                f"is {float(row['gap']):+.1f} years".replace("-", "−"),
            ],
        ),
        (
            "diagnosis",
            lambda row: [f"Predicted diagnosis: {row['class']}", f"is {float(row['prediction']):.3f}", "the threshold"],
        ),
        ("stage", lambda row: [f"Predicted stage: {row['class']}", "of the “MCI” subjects", "Probabilities"]),
        ("life", lambda row: [f"Risk group for “died”: {row['risk_group']}", "is not a probability"]),
    ],
)
def test_page_states_each_prediction_as_the_table_does(study_directory, tmp_path, task, format_phrases):
    model_directory = get_model_directory(study_directory, task)
    result, rows, texts = predict_with_report(tmp_path, model_directory, "--table", study_directory / "new.csv")
    assert result.exit_code == 0
    assert result.stdout.startswith("subject\t")
    assert texts[0].startswith("<b>first</b>")
    assert "This prediction may be wrong, because:it has no f0" in texts[1]
    for row, text in zip(rows, texts, strict=True):
        for phrase in [*format_phrases(row), "th percentile"]:
            assert phrase in text


def test_page_shows_masks_and_failed_and_refused_scans(tmp_path):
    usual_path = save_nifti(tmp_path / "usual.nii", make_ellipsoid(77, spot_intensity=5))
    write_volume(tmp_path / "ct.nii.gz", make_head_with_contrast("CT"))
    (tmp_path / "bad.nii").write_bytes(b"no image")
    scan_paths = [usual_path, tmp_path / "ct.nii.gz", tmp_path / "bad.nii"]
    result, _, texts = predict_with_report(tmp_path / "report", RELEASED_DIRECTORY / "format-2/adapted", *scan_paths)
    assert result.exit_code == 1
    assert ["<img" in text for text in texts] == [True, True, False]
    assert "saved without an interval" in texts[0]
    assert "There is no prediction, because:it has the contrast of a CT scan" in texts[1]
    assert "There is no prediction" in texts[2]

    arguments = [RELEASED_DIRECTORY / "format-4/decoder", usual_path, "--out", tmp_path]
    _, (row,), (text,) = predict_with_report(tmp_path / "report", *arguments)
    assert float(re.search(r"predicted mask: ([\d.]+) ml", text)[1]) == pytest.approx(float(row["ml"]), rel=0.01)
    assert "The red line is the predicted mask" in text


def test_scans_with_one_file_name_have_distinct_titles(tmp_path):
    scan_paths = [save_nifti(tmp_path / name / "T1.nii", make_ellipsoid(77)) for name in ("first", "second")]
    _, _, texts = predict_with_report(tmp_path / "report", RELEASED_DIRECTORY / "format-2/adapted", *scan_paths)
    for scan_path, text in zip(scan_paths, texts, strict=True):
        assert text.startswith(f"T1.nii ({scan_path})")


def test_page_never_replaces_a_study_report(study_directory):
    page_path = study_directory / paths.INDEX_PATH
    expected = page_path.read_bytes()
    arguments = [get_model_directory(study_directory, "age"), "--table", study_directory / "new.csv"]
    result = CliRunner().invoke(app, ["predict", *map(str, arguments), "--report", str(page_path.parent)])
    assert "is not a page of predictions" in result.stderr
    assert page_path.read_bytes() == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, "below the 5th"), (2.5, "between the 25th and the 50th"), (4, "at the 75th"), (6, "above the 95th")],
)
def test_position_is_named_and_drawn_on_one_scale(value, expected):
    assert describe_position(value, [1, 2, 3, 4, 5]) == f"{expected} percentile"
    chart = build_position_chart("age", {"all": [1, 2, 3, 4, 5]}, value)
    first, second = chart.boxes["all"][:2]
    assert chart.value == pytest.approx(first + (value - 1) * (second - first), abs=0.05)
    assert chart.ticks["2"] == second
    assert 0 < chart.value < 100
