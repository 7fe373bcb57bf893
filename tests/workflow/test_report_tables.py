"""What the report says of gaps, classes, permutations, exclusions, comparisons and the recommendation."""

import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from brainsweep.cli.app import app
from brainsweep.utils import paths
from tests.studies import SHORT_PRETRAINING, SmallStudy, read_result_table
from tests.table_studies import TableStudy, create_cohort, set_features


@pytest.mark.parametrize(("noise_sd", "is_corrected"), [(1000, False), (33, False), (28, True)])
def test_corrected_gap_is_given_for_all_folds_or_none(tmp_path, noise_sd, is_corrected):
    """At the two lower levels of noise, the slope is clear in some folds only."""
    cohort = create_cohort()
    study = TableStudy(tmp_path, {"main": set_features(cohort, cohort.age, noise_sd)}, task="train_on", repeats=2)
    assert set(study.read_table("predictions").corrected_gap.notna()) == {is_corrected}
    patients = study.read_table("gaps").query("group == 'AD'")
    assert ("corrected_gap" in set(patients.measure)) == is_corrected
    assert ((patients.ci_low < patients.difference) & (patients.difference < patients.ci_high)).all()
    assert ("The gap was corrected" in study.read_page()) == is_corrected


def test_three_classes_have_a_bias_each_and_an_external_verdict(tmp_path):
    tables = {"main": create_cohort(), "same": create_cohort("same", seed=1), "high": create_cohort("high", seed=2)}
    for name, cohort in tables.items():
        set_features(cohort, cohort.stage.map({"CN": 0, "MCI": 1, "AD": 2}) + (name == "high"), 0.3)
    study = TableStudy(tmp_path, tables, task="three classes", external=["same", "high"])
    external = study.read_table("external").set_index("cohort")
    assert external.verdict["same"] == "holds"
    assert external.verdict["high"] == "degraded"  # two of its classes are beyond the training range, and saturate
    assert external.adapted_score["high"] < 0.7
    biases = external.loc["high", ["bias_CN", "bias_MCI", "bias_AD", "bias"]].tolist()
    assert biases == pytest.approx([-1 / 3, 0, 1 / 3, 1 / 3], abs=0.02)
    assert "CN: −0.333" in study.read_page()


def test_printed_commands_run_as_they_are_and_verdicts_have_reasons(tmp_path, monkeypatch):
    tables = {"main": create_cohort(), "high": create_cohort("high", seed=1)}
    for name, cohort in tables.items():
        set_features(cohort, cohort.age + 15 * (name == "high"), noise_sd=8)
    study = TableStudy(tmp_path, tables, task="regression", external=["high"])
    recommendation = study.read_table("recommendations").iloc[0]
    assert recommendation.model == "results/models/task/features/none/linear"
    assert "ci_low" not in recommendation
    external = study.read_table("external").iloc[0]
    assert external.verdict == "shifted"

    answer = (tmp_path / paths.ANSWER_PATH).read_text()
    commands = [line.strip() for line in answer.splitlines() if line.strip().startswith("brainsweep ")]
    for text in [recommendation.model, external.reason, *commands]:
        assert text in answer
        assert text in study.read_page()

    monkeypatch.chdir(tmp_path)
    tables["high"][:3].to_csv("new.tsv", sep="\t", index=False)
    tables["high"][:10].to_csv("local.tsv", sep="\t", index=False)
    results = [CliRunner().invoke(app, shlex.split(command.partition(" > ")[0])[1:]) for command in commands]
    assert [result.exit_code for result in results] == [0, 0]
    assert len(results[0].stdout.splitlines()) == 1 + 3
    assert (tmp_path / "task-adapted" / "model.json").exists()


@pytest.mark.parametrize("split_by", [None, "family"])
def test_perfect_model_beats_permutations_of_families_and_visits(tmp_path, split_by):
    """The class is constant in a family, and patients have more visits than any control."""
    cohort = create_cohort(has_families=True, max_visits=3)
    is_ill = cohort.family.str[-1].astype(int) % 2 == 1
    cohort = cohort.assign(diagnosis=np.where(is_ill, "ill", "well"))
    visit_counts = cohort.groupby("subject").session.transform("size")
    cohort = cohort[np.where(is_ill, visit_counts > 1, cohort.session == 1)].drop(columns="site")
    set_features(cohort, cohort.diagnosis == "ill", 0.1)
    study = TableStudy(tmp_path, {"main": cohort}, split_by=split_by, visits="all", permutations=5)
    row = study.read_table("permutations").iloc[0]
    assert row.p == pytest.approx(1 / 6)
    assert row.shuffled_score == pytest.approx(0.5, abs=0.15)


def test_labels_that_cannot_be_permuted_have_a_reason(tmp_path):
    cohort = create_cohort(subject_count=30)
    cohort["diagnosis"] = np.where(cohort.site == "main-0", "ill", "well")
    row = TableStudy(tmp_path, {"main": cohort}, permutations=1).read_table("permutations").iloc[0]
    assert row.p == 1
    assert "do not vary within a site" in row.reason


@pytest.mark.parametrize("visits", ["first", "all"])
def test_subjects_are_counted_once_however_many_visits(tmp_path, visits):
    cohort = create_cohort(subject_count=30, max_visits=3)
    unlabelled_subject = cohort.subject[cohort.session == 3].iloc[0]
    cohort.loc[cohort.subject == unlabelled_subject, "diagnosis"] = None
    study = TableStudy(tmp_path, {"main": cohort}, visits=visits)
    counts = study.read_counts()
    assert {name: count for name, count in counts.items() if "left out" in name} == {"left out with no diagnosis": 1}
    assert counts["visits or scans dropped with no diagnosis"] == 3
    assert counts["class ill"] + counts["class well"] == counts["subjects"] == 29
    assert (
        study.read_table("recommendations").counts.item() == f"ill: {counts['class ill']}, well: {counts['class well']}"
    )
    assert "<td>main</td><td>29</td><td>1</td>" in study.read_page()


def test_patients_with_a_gap_are_not_left_out(tmp_path):
    cohort = create_cohort(subject_count=30, max_visits=3)
    counts = TableStudy(tmp_path, {"main": cohort}, task="train_on", visits="all").read_counts()
    assert counts["outside train_on"] == cohort.subject[cohort.group == "AD"].nunique()
    assert not any("left out" in name for name in counts)


def test_comparisons_and_recommendations_agree_with_the_scores(tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=42)
    for index, row in enumerate(study.tables["main"]):
        row["noise"] = np.random.default_rng(index).normal()
    study.settings["tasks"]["noise"] = {"cohort": "main", "target": "noise", "kind": "regression"}
    study.settings["tasks"]["group"]["margin"] = 0.2
    study.settings |= {
        "levels": ["P0", "P1", "P2"],
        "methods": ["voxels"],
        "report": {"units": ["subject", "fold", "sample"]},
    }
    study.run_in_process(tmp_path)
    comparisons, summary, recommendations, ranking = (
        read_result_table(tmp_path, paths.get_report_table_path(name))
        for name in ("comparisons", "summary", "recommendations", "ranking")
    )

    expected_columns = ["task", "method", "probe", "level", "baseline", "unit", "gain", "ci_low", "ci_high", "p", "q"]
    assert comparisons.columns[:11].tolist() == expected_columns
    assert comparisons.groupby(["unit", "task"]).size().tolist() == [1, 1, 1, 2, 2]
    errors = summary.query("metric == 'mae'").set_index("level")["mean"]  # the folds are equally large
    for row in comparisons.query("task == 'noise'").itertuples():
        assert row.gain == pytest.approx(errors["P2"] - errors[row.level], abs=1e-8)
        assert row.ci_low <= row.gain

    assert recommendations.beats_chance.tolist() == [True, False]
    assert recommendations.seconds_per_scan[0] == ranking.query("task == 'group'").seconds_per_scan.min()
    assert recommendations.best_score[1] == pytest.approx(errors.min())
    assert recommendations.best_corrected_score[1] > recommendations.best_score[1]
    assert "No method is shown to beat guessing the training mean" in (tmp_path / paths.INDEX_PATH).read_text()


def test_page_explains_a_task_with_no_recommendation_and_a_cohort_with_one_class(tmp_path):
    study = SmallStudy(tmp_path, "unused/model")
    study.add_corpus()
    study.add_subject("x101", 101, cohort="pilot")
    study.settings["tasks"]["group"] |= {"confounds": ["age"], "external": ["pilot"]}
    study.settings |= {"methods": {"mae": SHORT_PRETRAINING | {"corpus": ["corpus"]}}, "probes": ["fewshot"]}
    page = (study.run_in_process(tmp_path) / paths.INDEX_PATH).read_text()
    assert "There is nothing to recommend" in page
    assert "This cohort lacks a class" in page
