"""Tests of reading FreeSurfer's tables as features, and of matching their rows to cases."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from brainsweep.utils import paths
from brainsweep.utils.errors import UserError
from tests.cohorts.support import AGE_TASK, CLEAN_TABLE, VISITS_TABLE, read_table_features, resolve_table
from tests.studies import SmallStudy, read_result_table

ASEG_HEADER = ["Measure:volume", "Left-Hippocampus", "EstimatedTotalIntraCranialVol"]
SUBJECT_NAMES = [f"sub-{index:02}" for index in range(12)]  # match `CLEAN_TABLE`
VISIT_NAMES = [f"sub-s{index}_ses-{session}" for index in range(6) for session in ("v2", "v10")]  # match `VISITS_TABLE`


def write_stats_table(row_names, header=ASEG_HEADER, delimiter="\t", path="aseg.txt", transpose=False):
    """Write a table in which row i has the values 4000.5 + i and 1500000.25 + i."""
    rows = [header]
    rows += [[name, f"{4000 + index}.5", f"{1500000 + index}.25"] for index, name in enumerate(row_names)]
    if transpose:
        rows = zip(*rows, strict=True)
    Path(path).write_text("".join(delimiter.join(row) + "\n" for row in rows))


def resolve_features(text=CLEAN_TABLE, task=None, method_name="features", **method_settings):
    """Resolve a study with a `features` method, and return the inputs of `method_name` by scan and then by column."""
    tasks = {"t": AGE_TASK | {"visits": "all"} | (task or {})}
    result = resolve_table(text, tasks=tasks, methods={"features": {"table": "aseg.txt"} | method_settings})
    features = read_table_features(result, method_name)
    columns = [variable.column for variable in features.variables]
    return {scan: dict(zip(columns, values, strict=True)) for scan, values in features.values["a"].items()}


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("delimiter", ["\t", " ", ",", ";"])
def test_every_freesurfer_layout_is_read(delimiter, transpose):
    write_stats_table(SUBJECT_NAMES[::-1], delimiter=delimiter, transpose=transpose)
    assert resolve_features()["001_T1w"] == {"left-hippocampus": 4010.5, "estimatedtotalintracranialvol": 1500010.25}


@pytest.mark.parametrize(
    "template", ["{}", "{}_T1w", "{}.long.base", "/data/fs/{}/", "fs/{}.long.base/stats/aseg.stats"]
)
def test_rows_named_by_visit_are_matched(template):
    write_stats_table([*map(template.format, VISIT_NAMES), "s1"])
    features = resolve_features(VISITS_TABLE.replace("\ns", "\nsub-s"))
    assert features["sub-s1_v2_T1w"]["left-hippocampus"] == 4002.5
    assert features["sub-s1_v10_T1w"]["left-hippocampus"] == 4003.5


def test_rows_with_custom_names_need_row_names_setting():
    write_stats_table([name.replace("_ses-", "_MR_") for name in VISIT_NAMES])
    with pytest.raises(UserError, match=r"lacks s0 \(v2\).*named sub-s0_MR_v2.*`row_names`"):
        resolve_features(VISITS_TABLE)
    features = resolve_features(VISITS_TABLE, row_names="{subject}_MR_{session}")
    assert features["s1_v10_T1w"]["left-hippocampus"] == 4003.5


@pytest.mark.parametrize(
    ("row_names", "text", "message"),
    [
        ([f"s{index}" for index in range(6)], VISITS_TABLE, "fits several visits"),
        (["s0", *VISIT_NAMES[1:]], VISITS_TABLE, r"lacks s0 \(v2\) of"),
        ([*SUBJECT_NAMES, "first.long.sub-03"], CLEAN_TABLE, "lacks 003 of"),
        ([*VISIT_NAMES, "sub-s0_ses-v2.long.s0"], VISITS_TABLE, "Lines 2 and 14 .* are one visit's, and disagree"),
        (list(map(str, range(13))), CLEAN_TABLE.replace("000,", "012,"), "counted from 0, not named"),
    ],
)
def test_ambiguous_row_match_is_refused(row_names, text, message):
    write_stats_table(row_names)
    with pytest.raises(UserError, match=message):
        resolve_features(text)


def test_several_tables_are_merged_and_can_supply_adjust_column():
    write_stats_table(SUBJECT_NAMES)
    for side in ("lh", "rh"):
        write_stats_table(SUBJECT_NAMES, [f"{side}.aparc.a2009s.area", f"{side}_G_cuneus_area", "eTIV"], path=side)
    tables = ["aseg.txt", "lh", "rh"]
    assert list(resolve_features(table=tables)["001_T1w"]).count("etiv") == 1

    task = {"adjust": ["eTIV", "sex"]}
    expected_columns = ["left-hippocampus", "lh_g_cuneus_area", "rh_g_cuneus_area"]
    assert list(resolve_features(task=task, table=tables)["001_T1w"]) == expected_columns
    nuisances = resolve_features(task=task, method_name="+adjust", table=tables)
    assert nuisances["001_T1w"] == {"sex": "M", "etiv": 1500001.25}
    with pytest.raises(UserError, match="Did you mean 'etiv'"):
        resolve_features(task={"adjust": "eTV"}, table=tables)


def test_one_column_name_for_two_measures_is_refused():
    write_stats_table(SUBJECT_NAMES)
    write_stats_table(SUBJECT_NAMES, ["Measure:mean", ASEG_HEADER[2], ASEG_HEADER[1]], path="means")
    with pytest.raises(UserError, match=r"Line 2 of means has .* and an earlier table has 4000\.5"):
        resolve_features(table=["aseg.txt", "means"])


def test_unknown_header_gets_advice_for_feature_tables():
    write_stats_table(SUBJECT_NAMES, ["name", *ASEG_HEADER[1:]])
    with pytest.raises(UserError, match=r"header has: name, .*vol\. Name one `subject`, or keep FreeSurfer's"):
        resolve_features()


def test_text_column_is_skipped_and_malformed_number_is_refused():
    text = "Measure:volume;CSF;remarks\n" + "".join(f"{name};4000.5;moved 2 mm\n" for name in SUBJECT_NAMES)
    Path("aseg.txt").write_text(text)
    assert resolve_features()["001_T1w"] == {"csf": 4000.5}
    Path("aseg.txt").write_text(text.replace("4000.5", "4,000.5"))
    with pytest.raises(UserError, match=r"no number in csf, but '4,000\.5'"):
        resolve_features()


def test_adjust_removes_head_size_from_scores(tmp_path):
    study = SmallStudy(tmp_path, "unused/model", subject_count=30)
    subjects = pd.DataFrame(study.tables["main"])
    age_sd = subjects.age.std()
    head_size = 1.5e6 + 1e5 * (subjects.age - subjects.age.mean()) / age_sd
    volumes = {
        "Measure:volume": subjects.subject,
        "CSF": head_size / 1000 + np.random.default_rng(0).normal(size=30),
        "5th-Ventricle": 0.0,
        "eTIV": head_size,
    }
    pd.DataFrame(volumes).to_csv(tmp_path / "aseg.txt", sep=" ", index=False)
    task = AGE_TASK | {"cohort": "main"}
    study.settings["tasks"] = {"raw": task, "adjusted": task | {"adjust": "eTIV"}}
    study.settings["methods"] = {"freesurfer": {"kind": "features", "table": str(tmp_path / "aseg.txt")}}

    summary = read_result_table(study.run_in_process(tmp_path), paths.get_report_table_path("summary"))
    errors = summary.query("metric == 'mae'").groupby("task")["mean"].min()
    assert errors["raw"] < 0.2 * age_sd
    assert errors["adjusted"] > 0.6 * age_sd


@pytest.mark.parametrize("cohort", [{}, {"where": {"age": {"min": 70}}}])
def test_row_named_by_subject_is_refused_if_subject_has_several_visits(cohort):
    write_stats_table([f"s{index}" for index in range(6)])
    settings = {"tasks": {"age": AGE_TASK}, "methods": {"features": {"table": "aseg.txt"}}}
    with pytest.raises(UserError, match=r"row for s0 in aseg\.txt fits several visits \(2\)"):
        resolve_table(VISITS_TABLE, cohort, **settings)
    assert resolve_table(VISITS_TABLE, {"where": {"session": "v2"}}, **settings).plan.tasks
    settings["methods"]["features"]["row_names"] = "{subject}"
    assert resolve_table(VISITS_TABLE, cohort, **settings).plan.tasks


def test_row_serves_two_cohorts_only_for_one_person():
    write_stats_table(SUBJECT_NAMES)
    tasks = {"age": AGE_TASK, "other": AGE_TASK | {"cohort": "b"}}
    settings = {"tasks": tasks, "methods": {"features": {"table": "aseg.txt"}}}
    table_with_other_images = CLEAN_TABLE.replace("scan.nii", "6.nii")
    with pytest.raises(UserError, match=r"aseg\.txt \(sub-00\) fits a subject of 'a' and one of 'b'"):
        resolve_table(external=table_with_other_images, **settings)
    assert len(resolve_table(external=CLEAN_TABLE, **settings).plan.tasks) == 2
    same_person = [[f"a/{index:03}", f"b/{index:03}"] for index in range(12)]
    assert len(resolve_table(external=table_with_other_images, same_person=same_person, **settings).plan.tasks) == 2


def test_freesurfer_zero_is_missing_except_where_it_is_measurement():
    columns = ["lh_entorhinal_thickness", "Left-Hippocampus", "WM-hypointensities", "5th-Ventricle"]
    values = 2.5 + np.arange(48).reshape(12, 4) / 100
    stats = pd.DataFrame(values, pd.Index(SUBJECT_NAMES, name="Measure:volume"), columns)
    stats.iloc[1] = [0, 2.5, 0, 0]
    stats.to_csv("aseg.txt", sep="\t")
    assert list(resolve_features()["001_T1w"].values()) == [None, 2.5, 0, 0]

    stats.iloc[1] = 0
    stats.iloc[:, :2].to_csv("aseg.txt", sep="\t")
    with pytest.raises(UserError, match="features of 001_T1w have 0 in lh_entorhinal_thickness"):
        resolve_features()


def test_site_codes_are_refused_as_features():
    write_stats_table(SUBJECT_NAMES, ["subject", "site", "Left-Hippocampus"])
    with pytest.raises(UserError, match="'site' holds codes of categories"):
        resolve_features()
