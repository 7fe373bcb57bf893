"""`predict --table` and `adapt` read a table with the study's schema."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import brainsweep
from brainsweep.inference.adaptation import adapt_model
from brainsweep.utils.errors import UserError
from tests.inference.feature_studies import FEATURES, fit_models, simulate_subjects

pytestmark = pytest.mark.usefixtures("working_directory")

TASKS = {
    "score": {"target": "score", "kind": "regression"},
    "adjusted": {"target": "score", "kind": "regression", "adjust": ["age", "sex", "site"]},
    # The classes' names are also values of the column, with another meaning.
    "dx": {"target": "code", "kind": "classification", "classes": {"0": ["1"], "1": ["2"]}},
}


def simulate_coded_subjects(seed, count, **scanner_settings):
    table = simulate_subjects(np.random.default_rng(seed), count, **scanner_settings)
    return table.assign(code=table.dx.map({"CN": 1, "AD": 2}))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the model directory of each of `TASKS`."""
    directory = tmp_path_factory.mktemp("models")
    table = simulate_coded_subjects(0, 48)
    table.loc[0, ["score", "code"]] = [99, 3]
    fit_models(directory, table, TASKS, {"missing": ["99"], "recode": {"sex": {"female": "F"}}})
    return {task: directory / f"results/models/{task}/features/none/linear" for task in TASKS}


def predict_table(model_directory, table):
    table.to_csv("new.csv", index=False)
    return pd.DataFrame(brainsweep.predict(model_directory, table="new.csv"))


def adapt_to_table(model_directory, table, output_directory="adapted"):
    """Adapt a model to the subjects of `table`, and return the summary."""
    table.to_csv("local.csv", index=False)
    return adapt_model(Path(model_directory), Path("local.csv"), Path(output_directory))


def test_predict_applies_recode_and_missing_codes(models):
    table = simulate_coded_subjects(1, 2)
    expected = predict_table(models["adjusted"], table.assign(sex="F", age=[70, None]))
    actual = predict_table(models["adjusted"], table.assign(sex="Female", age=[70, 99]))
    assert actual.equals(expected)


def test_predict_flags_unseen_site_codes_without_extrapolating(models):
    table = simulate_coded_subjects(1, 3)
    site_4_rows = predict_table(models["adjusted"], table.assign(site=4))
    site_9_rows = predict_table(models["adjusted"], table.assign(site=9))
    assert site_4_rows.prediction.equals(site_9_rows.prediction)
    assert site_9_rows.reason.str.contains("never saw the site '9'").all()


@pytest.mark.parametrize(
    ("cells", "expected_reason"),
    [
        ({"age": 840}, "its age of 840 is far outside"),
        ({"age": 7}, "its age of 7 is far outside"),
        ({"f1": 0.04}, "its f1 of 0.04 is far outside"),
        ({"sex": "male"}, "never saw the sex 'male'"),
        ({"lh_cuneus_thickness": 0}, "it has no lh_cuneus_thickness"),
    ],
)
def test_predict_flags_values_outside_the_schema(models, cells, expected_reason):
    row = simulate_coded_subjects(1, 1).assign(age=70, **dict.fromkeys(FEATURES, 39))
    usual_row, unusual_row = predict_table(models["adjusted"], pd.concat([row, row.assign(**cells)])).itertuples()
    assert usual_row.qc == "ok"
    assert unusual_row.qc == "flagged"
    assert expected_reason in unusual_row.reason


def test_adapt_leaves_out_rows_with_the_study_missing_code(models):
    table = simulate_coded_subjects(1, 10).assign(site=1)
    table.loc[0, "score"] = 99
    assert "line 2.\nOn these 9 people" in adapt_to_table(models["score"], table)
    assert abs(brainsweep.Model("adapted").description.offset[0]) < 1


@pytest.mark.parametrize(
    ("task", "edit_table", "message"),
    [
        ("score", lambda table: table.assign(f1=table.f1.mask(table.index == 3)), "line 5: it has no f1"),
        ("score", lambda table: table.assign(f1=table.f1 / 1000), "f1 may be in another unit"),
        ("score", lambda table: table.assign(score=table.score * 12), "Convert it to the training cohort's unit"),
        ("score", lambda table: table.assign(score=table.score.mask(table.index == 3, 88)), "'score' on line 5"),
        ("adjusted", lambda table: table.assign(sex="w"), "never saw the sex 'w'"),
        ("adjusted", lambda table: table.assign(site=[4, 5] * 5), "one offset suits one scanner"),
        ("dx", lambda table: table.assign(code="AD"), "the model knows only 0, 1"),
    ],
)
def test_adapt_rejects_rows_that_would_bias_the_offset(models, task, edit_table, message):
    with pytest.raises(UserError, match=message):
        adapt_to_table(models[task], edit_table(simulate_coded_subjects(1, 10)))
    assert not Path("adapted").exists()


def test_adapted_model_flags_other_sites(models):
    table = simulate_coded_subjects(1, 10, offset=25).assign(site=7)
    adapt_to_table(models["adjusted"], table)
    row = table.assign(**dict.fromkeys(FEATURES, 64))[:1]
    local_site_row, other_site_row = predict_table("adapted", pd.concat([row, row.assign(site=1)])).itertuples()
    assert local_site_row.qc == "ok"
    assert "the model's offset is for the site 7" in other_site_row.reason


def test_adapted_interval_keeps_its_coverage_on_a_noisier_scanner(models):
    coverages = []
    for seed in range(20):
        adapted_directory = f"adapted-{seed}"
        adapt_to_table(models["score"], simulate_coded_subjects(seed + 1, 10, noise_sd=4, offset=2), adapted_directory)
        new_table = simulate_coded_subjects(100 + seed, 30, noise_sd=4, offset=2)
        rows = predict_table(adapted_directory, new_table)
        coverages.append(new_table.score.between(rows.low, rows.high).mean())
    assert 0.85 < np.mean(coverages) < 0.98


@pytest.mark.parametrize("local_codes", [[1], [1, 2, 3]])
def test_adapt_improves_a_classifier_with_or_without_patients(models, local_codes):
    local_table = simulate_coded_subjects(1, 24, offset=-6)
    local_table.loc[0, "code"] = 3  # in no class
    adapt_to_table(models["dx"], local_table[local_table.code.isin(local_codes)])

    new_table = simulate_coded_subjects(2, 40, offset=-6)
    true_classes = (new_table.code - 1).astype(str)
    accuracy_before = (predict_table(models["dx"], new_table)["class"] == true_classes).mean()
    accuracy_after = (predict_table("adapted", new_table)["class"] == true_classes).mean()
    assert accuracy_before < 0.65
    assert accuracy_after > 0.75


def test_patients_are_not_flagged_after_adapting_on_controls(models):
    adapt_to_table(models["dx"], simulate_coded_subjects(1, 24, offset=-6).query("code == 1"))
    patients = simulate_coded_subjects(2, 40, offset=-6).query("code == 2")
    assert predict_table("adapted", patients).reason.str.contains("unlike those").mean() < 0.15


def test_adapting_twice_equals_adapting_the_original(models):
    local_table = simulate_coded_subjects(2, 10)
    summary = adapt_to_table(models["score"], local_table, "direct")
    assert "The column 'site' has the values 1, 2, 3" in summary
    adapt_to_table(models["score"], simulate_coded_subjects(1, 10, noise_sd=4, offset=2), "first")
    adapt_to_table("first", local_table, "second")
    new_table = simulate_coded_subjects(3, 10)
    assert predict_table("second", new_table).equals(predict_table("direct", new_table))


def test_adapting_twice_forgets_the_first_scanners_sites_and_ranges(models):
    first_table = simulate_coded_subjects(1, 10, offset=25).assign(site=7)
    adapt_to_table(models["adjusted"], first_table, "first")
    assert brainsweep.Model("first").description.adapted_ranges

    local_table = simulate_coded_subjects(2, 10).assign(site=8)
    adapt_to_table(models["adjusted"], local_table, "direct")
    adapt_to_table("first", local_table, "second")
    assert brainsweep.Model("second").description == brainsweep.Model("direct").description
    with pytest.raises(UserError, match="one offset suits one scanner"):
        adapt_to_table("first", local_table.assign(site=[1, 7] * 5), "mixed")


def test_classifier_without_class_means_needs_every_class(models):
    description_path = shutil.copytree(models["dx"], Path("model")) / "model.json"
    description = json.loads(description_path.read_text())
    del description["class_means"]
    del description["labels"]
    description_path.write_text(json.dumps(description))
    with pytest.raises(UserError, match="has none of '1'"):
        adapt_to_table("model", simulate_coded_subjects(1, 12).query("code == 1"))
